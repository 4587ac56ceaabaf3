"""What is particular to the `torch` variant: its tiles, float64, and its two ways to batch packed sequences."""

import itertools
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import attnkern
from attnkern.api.attention import problem_of
from attnkern.api.validation import validate_packed
from attnkern.dispatch.backends import BACKENDS
from attnkern.problem import Outcome
from attnkern.reference import passes, tiles, varlen
from attnkern.semantics import dropout
from benchmarks.harness.oracles import gradient_oracle
from tests.support.cases import Case, assert_identical
from tests.support.machine import DEVICE

EVERY_OPTION = {"window": (7, 2), "scale": -0.6, "softcap": 2.0, "alibi": "batch", "sinks": True}
# Empty sides, more queries than keys and the reverse, and tokens before the first sequence and after the last.
OFFSETS_Q, OFFSETS_K, TOKENS = [2, 2, 7, 16, 19, 59, 60], [1, 8, 8, 12, 30, 67, 68], 72


@pytest.fixture
def small_tiles(monkeypatch):
    """Lets small inputs cross the edges of tiles and parts."""
    monkeypatch.setattr(tiles, "TILE_KEYS", 5)
    monkeypatch.setattr(passes, "TILE_ROWS", 6)
    for budget in ("_CPU_BUDGET", "_DEVICE_BUDGET"):
        monkeypatch.setattr(tiles, budget, 1)


@pytest.fixture(params=["lengths read", "lengths unread"])
def either_batching(request, monkeypatch):
    monkeypatch.setattr(varlen, "can_read", lambda tensor: request.param == "lengths read")
    monkeypatch.setattr("attnkern.api.validation.check_values", lambda problem: None)


def _inputs(seq_q, seq_k, **fields):
    return Case(
        seq_q, seq_k, **{"heads": 4, "kv_heads": 2, "dim": 3, "dim_v": 5, "dtype": torch.float64} | fields
    ).inputs()


def _randn(*shape, dtype):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(DEVICE, dtype)


def _both_passes(attend, q, k, v, d_out=None, **options):
    """The output, the lse, and the gradients of q, k, v and any sinks for a loss that uses both."""
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    if "sinks" in options:
        leaves.append(options["sinks"].detach().to(q.dtype).requires_grad_())
        options["sinks"] = leaves[3]
    torch.manual_seed(0)
    out, lse = attend(*leaves[:3], **options)
    d_out = _randn(*out.shape, dtype=out.dtype) if d_out is None else d_out
    return out, lse, *torch.autograd.grad((out, lse), leaves, (d_out, _randn(*lse.shape, dtype=lse.dtype)))


def _dense(q, k, v, **options):
    return attnkern.attention(q, k, v, variant="torch", return_lse=True, **options)


def _packed(q, k, v, offsets=(OFFSETS_Q, OFFSETS_K), longest=40, **options):
    offsets = (torch.tensor(side, device=DEVICE) for side in offsets)
    return attnkern.varlen_attention(q, k, v, *offsets, longest, longest, variant="torch", return_lse=True, **options)


def _plain(q, k, v, *, first_sequence=0, seed=None, dropout_p=0.0, **options):
    """Whole score matrices, left to autograd."""
    problem = problem_of(q, k, v, **options)
    batch, head, query, key = torch.meshgrid(
        *(torch.arange(n, device=DEVICE).int() for n in (problem.batch, problem.heads, problem.seq_q, problem.seq_k)),
        indexing="ij",
    )
    k, v = (x.repeat_interleave(problem.group, 2) for x in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * problem.scale
    ahead = key - query - (problem.seq_k - problem.seq_q)
    if problem.softcap is not None:
        scores = problem.softcap * (scores / problem.softcap).tanh()
    if problem.alibi_slopes is not None:
        scores = scores - problem.alibi_slopes[..., None, None].double() * ahead.abs()
    left, right = (math.inf if side is None else side for side in (problem.left, problem.right))
    hidden = (ahead < -left) | (ahead > right)
    # A constant far below every logit stands in for a missing sink, so that no row is empty.
    sinks = q.new_full((problem.heads,), -1e4) if problem.sinks is None else problem.sinks
    logits = torch.cat([scores.masked_fill(hidden, -math.inf), sinks[:, None, None].expand(*key.shape[:3], 1)], 3)
    weights, lse = logits.softmax(3)[..., :-1], logits.logsumexp(3)
    if dropout_p:
        seed = dropout.draw_seed(q) if seed is None else seed
        weights = weights * dropout.kept(seed, dropout_p, batch + first_sequence, head, query, key) / (1 - dropout_p)
    return torch.einsum("bhij,bjhd->bihd", weights, v), lse.masked_fill(lse == -1e4, -math.inf).float()


def _plain_packed(q, k, v, alibi_slopes=None, **options):
    out, lse = (x[0].clone() for x in _plain(q[None], k[None, :0], v[None, :0], sinks=options.get("sinks")))
    seed = dropout.draw_seed(q)
    for index, sides in enumerate(zip(itertools.pairwise(OFFSETS_Q), itertools.pairwise(OFFSETS_K), strict=True)):
        rows, keys = (slice(*side) for side in sides)
        slopes = None if alibi_slopes is None else alibi_slopes[index]
        out[None, rows], lse[None, :, rows] = _plain(
            q[None, rows], k[None, keys], v[None, keys], first_sequence=index, seed=seed, alibi_slopes=slopes, **options
        )
    return out, lse


def _packed_inputs(**fields):
    q, k, v, options = _inputs(TOKENS, TOKENS, batch=len(OFFSETS_Q) - 1, **fields)
    return q[0], k[0], v[0], options


def _assert_same(actual, expected):
    torch.testing.assert_close(actual[1], expected[1])  # the lse is float32
    torch.testing.assert_close([actual[0], *actual[2:]], [expected[0], *expected[2:]], rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
@pytest.mark.parametrize("fields", [{}, {"causal": True}, EVERY_OPTION], ids=["plain", "causal", "every option"])
@pytest.mark.parametrize("lengths", [(13, 22), (22, 13)], ids=str)
def test_tiles_add_up_to_the_whole(small_tiles, lengths, fields, dropout_p):
    q, k, v, options = _inputs(*lengths, batch=2, **fields)
    _assert_same(*(_both_passes(attend, q, k, v, dropout_p=dropout_p, **options) for attend in (_dense, _plain)))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [1, 100])
def test_gradients_over_several_whole_tiles_pass_the_oracle(dtype, size):
    q, k, v, options = _inputs(300, 1100, dim=32, dtype=dtype, causal=True, alibi="heads", sinks=True)
    q, k, options["sinks"] = q * size, k * size, options["sinks"].to(dtype)
    out, lse, *gradients = _both_passes(_dense, q, k, v, **options)
    gradient_oracle.check(gradients, q, k, v, *(_randn(*x.shape, dtype=x.dtype) for x in (out, lse)), **options)


def test_gradcheck():
    q, k, v, options = _inputs(5, 4, **EVERY_OPTION)

    def attend(q, k, v, sinks):
        torch.manual_seed(0)
        return _dense(q, k, v, dropout_p=0.2, **options | {"sinks": sinks})[0]

    assert torch.autograd.gradcheck(attend, [x.double().requires_grad_() for x in (q, k, v, options["sinks"])])


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
@pytest.mark.parametrize("fields", [{}, {"causal": True}, EVERY_OPTION], ids=["plain", "causal", "every option"])
def test_packed_sequences_are_attended_one_by_one(request, either_batching, fields, dropout_p, tiled):
    if tiled:
        request.getfixturevalue("small_tiles")
    q, k, v, options = _packed_inputs(**fields)
    results = (_both_passes(attend, q, k, v, dropout_p=dropout_p, **options) for attend in (_packed, _plain_packed))
    _assert_same(*results)


def test_garbage_that_takes_no_part_changes_nothing(either_batching):
    q, k, v, options = _packed_inputs(causal=True, sinks=True)
    d_out = _randn(TOKENS, 4, 5, dtype=q.dtype)
    clean = _both_passes(_packed, q, k, v, d_out, **options)
    # Besides the tokens outside: queries that see no key, and the keys of a sequence without queries.
    q[:12] = q[60:] = d_out[:12] = d_out[60:] = k[:8] = k[68:] = v[:8] = v[68:] = math.nan
    assert_identical(_both_passes(_packed, q, k, v, d_out, **options), clean)


def _assert_nan_only_in(actual, clean, rows, keys):
    for index, tokens in enumerate((rows, rows, rows, keys, keys)):
        got, expected = (results[index].mT if index == 1 else results[index] for results in (actual, clean))
        expected = expected.detach().clone()
        expected[tokens] = math.nan
        torch.testing.assert_close(got, expected, equal_nan=True)


def test_nan_stays_in_its_sequence(either_batching):
    q, k, v, _ = _packed_inputs()
    clean = _both_passes(_packed, q, k, v)
    k[8:12] = math.nan
    _assert_nan_only_in(_both_passes(_packed, q, k, v), clean, slice(7, 16), slice(8, 12))


@pytest.mark.parametrize(
    ("offsets", "rows", "keys"),
    [
        (([-3, 10, 40, 72], [0, 20, 50, 72]), slice(0, 10), slice(0, 20)),
        (([0, 10, 40, 72], [0, 20, 50, 2**40]), slice(40, 72), slice(50, 72)),
        (([0, 10, 5, 72], [0, 20, 50, 72]), slice(10, 72), slice(20, 72)),
    ],
    ids=["negative", "past the end", "falling"],
)
def test_an_invalid_sequence_gives_nan_and_touches_nothing_else(either_batching, offsets, rows, keys):
    q, k, v, options = _packed_inputs(sinks=True)
    clean = _both_passes(_packed, q, k, v, offsets=([0, 10, 40, 72], [0, 20, 50, 72]), **options)
    actual = _both_passes(_packed, q, k, v, offsets=offsets, **options)
    _assert_nan_only_in(actual, clean, rows, keys)
    assert actual[5].isfinite().all()


@pytest.mark.parametrize("either_batching", ["lengths unread"], indirect=True)
def test_a_sequence_longer_than_promised_gives_nan(either_batching):
    q, k, v, _ = _packed_inputs()
    actual, clean = (_both_passes(_packed, q, k, v, longest=longest) for longest in (39, 40))
    _assert_nan_only_in(actual, clean, slice(19, 59), slice(30, 67))


def test_no_value_is_read_off_the_cpu():
    """Meta tensors have no values, so whatever would wait for a GPU raises on them."""
    q, offsets = torch.empty(50, 2, 8, device="meta"), torch.empty(4, dtype=torch.int32, device="meta")
    options = {"causal": True, "alibi_slopes": q[0, :, 0], "sinks": q[0, :, 0], "dropout_p": 0.1}
    problem = validate_packed(q, q, q, offsets, offsets, 30, 30, **options).problem._replace(dropout_seed=offsets[:2])
    out, lse, *_ = BACKENDS["torch"].forward(problem)
    assert BACKENDS["torch"].backward(problem, Outcome(out, lse, out, lse)).q.shape == problem.q.shape


@pytest.mark.gpu
def test_a_graph_follows_offsets_changed_in_place():
    q, k, v, _ = _packed_inputs(dtype=torch.float32)
    leaves, offsets = [x.requires_grad_() for x in (q, k, v)], torch.tensor([0, 30, 40, 72], device=DEVICE)

    def step():
        out = attnkern.varlen_attention(*leaves, offsets, offsets, 40, 40, causal=True, variant="torch")
        return out.detach(), *torch.autograd.grad(out, leaves, out.detach())

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    offsets.copy_(torch.tensor([0, 1, 41, 60]))
    graph.replay()
    torch.testing.assert_close(captured, step())


class _Meter(TorchDispatchMode):
    """Counts the elements of the largest result, and of all products."""

    largest = products = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.largest = max([self.largest, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))])
        self.products += result.numel() if op is torch.ops.aten.bmm.default else 0
        return result


def _measure(problem):
    with _Meter() as meter:
        out, lse, *_ = BACKENDS["torch"].forward(problem)
        BACKENDS["torch"].backward(problem, Outcome(out, lse, out, lse))
    return meter


def test_no_temporary_grows_with_the_square_of_the_length():
    q = torch.empty(1, 5000, 1, 8, device="meta")
    assert _measure(problem_of(q, q, q)).largest == tiles.TILE_ROWS * tiles.TILE_KEYS


def test_padding_is_no_larger_than_the_inputs():
    q, offsets = torch.empty(600, 1, 512, device="meta"), torch.empty(21, dtype=torch.int32, device="meta")
    assert _measure(validate_packed(q, q, q, offsets, offsets, 200, 200).problem).largest == q.numel() + 512


def test_short_sequences_beside_a_long_one_cost_little_on_a_cpu():
    q, offsets = torch.zeros(700, 1, 8), torch.tensor([0, *range(500, 701, 2)])
    alone, together = (
        _measure(validate_packed(q, q, q, x, x, 500, 500).problem).products for x in (offsets[:2], offsets)
    )
    assert alone < together < 1.1 * alone


@pytest.mark.parametrize("sink", [math.inf, 200.0])
def test_a_huge_sink_takes_all_the_weight(sink):
    q, k, v, _ = _inputs(9, 9, dtype=torch.float32)
    out, lse, *d_qkv, d_sinks = _both_passes(_dense, q, k, v, sinks=q.new_full((4,), sink))
    assert (lse == sink).all() and not any(x.any() for x in (out, *d_qkv))
    torch.testing.assert_close(d_sinks, _randn(*lse.shape, dtype=lse.dtype).sum((0, 2)))


def test_a_sink_of_minus_infinity_is_no_sink():
    q, k, v, _ = _inputs(9, 4)
    *results, d_sinks = _both_passes(_dense, q, k, v, causal=True, sinks=q.new_full((4,), -math.inf))
    assert_identical(results, list(_both_passes(_dense, q, k, v, causal=True)))
    assert not d_sinks.any()


def test_a_lone_huge_logit_has_no_gradient():
    q, k, v = (torch.full((1, 1, 2, 64), 133120.0, device=DEVICE, requires_grad=True) for _ in range(3))
    d_out = _randn(*q.shape, dtype=q.dtype)
    assert_identical(torch.autograd.grad(_dense(q, k, v)[0], (q, k, v), d_out), (0 * q, 0 * k, d_out))


def test_autocast_lowers_neither_pass():
    q, k, v, options = _inputs(20, 20, dtype=torch.float32, **EVERY_OPTION)
    with torch.autocast(DEVICE, torch.bfloat16):
        actual = _both_passes(_dense, q, k, v, **options)
    assert_identical(actual, _both_passes(_dense, q, k, v, **options))


@pytest.mark.parametrize(("batch", "seq_q", "seq_k"), [(2, 3, 0), (2, 0, 3), (0, 3, 3)])
def test_without_keys_only_the_sinks_have_a_gradient(batch, seq_q, seq_k):
    q, k, v, options = _inputs(seq_q, seq_k, batch=batch, sinks=True)
    _, lse, *d_qkv, d_sinks = _both_passes(_dense, q, k, v, **options)
    assert_identical(d_qkv, [torch.zeros_like(x) for x in (q, k, v)])
    torch.testing.assert_close(d_sinks, _randn(*lse.shape, dtype=q.dtype).sum((0, 2)))


def test_one_graph_serves_every_scale_without_gradients():
    def attend(q, scale):
        return attnkern.attention(q, q, q, scale=scale)

    q = torch.randn(1, 9, 2, 16)
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for scale, stance in ((0.1, "default"), (0.2, "fail_on_recompile"), (0.3, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(q, scale), attend(q, scale))


@pytest.mark.parametrize("seq_k", [9, 0])
def test_tracers_see_plain_pytorch_without_gradients(seq_k):
    class Model(torch.nn.Module):
        def forward(self, q, k):
            return attnkern.attention(q, k, k)

    q, k = torch.randn(1, 9, 2, 16), torch.randn(1, seq_k, 2, 16)
    assert "attnkern" not in torch.export.export(Model(), (q, k)).graph_module.code
    with FlopCounterMode(display=False) as counter:
        Model()(q, k)
    assert counter.get_total_flops() == 4 * q.numel() * seq_k
