"""`bias`, `mask_mod`, `score_mod` and `block_mask` as arguments: their checks, the choice of a variant, and `torch`."""

import gc
import math
import weakref
from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from attnkern import Unsupported, attention, explain, kvcache_attention, varlen_attention
from attnkern.api.attention import problem_of
from attnkern.dispatch import backends
from attnkern.dispatch.ops import arguments_of
from attnkern.flex import masks
from attnkern.reference import passes, tiles

BATCH, HEADS, SEQ_Q, SEQ_K = 2, 4, 7, 10


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(tiles, "TILE_KEYS", 6)
    monkeypatch.setattr(passes, "TILE_ROWS", 4)


def _leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def _qkv():
    return _leaf(BATCH, SEQ_Q, HEADS, 8), _leaf(BATCH, SEQ_K, 2, 8), _leaf(BATCH, SEQ_K, 2, 8)


def _plain(q, k, v, logits_of, b=None, first_q_idx=0):
    """`logits_of(score, b, h, q_idx, kv_idx)` gets tensors that broadcast. No row may be without a key."""
    k, v = (x.repeat_interleave(HEADS // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(8)
    batch, h, q_idx, kv_idx = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    logits = logits_of(scores, batch + (b or 0), h, q_idx + first_q_idx, kv_idx)
    return torch.einsum("bhqk,bkhd->bqhd", logits.softmax(3), v)


def _assert_same(out, expected, leaves):
    d_out = torch.randn_like(out)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, leaves, d_out, retain_graph=True) for x in (out, expected)))


def _causal(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


def _block_mask(mod=_causal, batch=None, heads=None, lengths=(SEQ_Q, SEQ_K), device="cpu"):
    return create_block_mask(mod, batch, heads, *lengths, device=device, BLOCK_SIZE=(2, 3))


def _branches(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx and kv_idx > 0


_VECTORS, _ELSEWHERE = torch.ones(SEQ_K, 3), torch.ones(SEQ_K, device="meta")
BAD = [
    ({"bias": 1.0}, TypeError, "bias is a float"),
    ({"bias": torch.zeros(SEQ_K, dtype=torch.int64)}, TypeError, "bias has dtype torch.int64"),
    ({"bias": torch.zeros(SEQ_K, SEQ_Q)}, ValueError, r"bias has shape \(10, 7\).*\(2, 4, 7, 10\)"),
    ({"bias": torch.zeros(BATCH, SEQ_Q, SEQ_K)}, ValueError, "bias has shape"),
    ({"bias": torch.zeros(1, 1, 1, 1, 1)}, ValueError, "bias has shape"),
    ({"bias": _ELSEWHERE}, ValueError, "bias is on device meta"),
    ({"mask_mod": torch.ones(SEQ_Q, SEQ_K)}, TypeError, "mask_mod is a Tensor"),
    ({"score_mod": "alibi"}, TypeError, "score_mod is a str"),
    ({"score_mod": _causal}, TypeError, r"score_mod raised TypeError.*\(score, b, h, q_idx, kv_idx\)"),
    ({"score_mod": lambda s, b, h, q, k: None}, TypeError, "score_mod"),
    ({"mask_mod": lambda b, h, q, k: q - k}, TypeError, "mask_mod returns torch.int32"),
    ({"mask_mod": lambda b, h, q, k: q - k, "bias": torch.tensor(True)}, TypeError, "mask_mod returns torch.int32"),
    ({"mask_mod": lambda b, h, q, k: _VECTORS[k].sum()}, TypeError, "mask_mod returns torch.float32"),
    ({"mask_mod": lambda b, h, q, k: (q == k) | (torch.rand(()) < 0.5)}, ValueError, "mask_mod .*random numbers"),
    ({"score_mod": lambda s, b, h, q, k: s + torch.randn(1)}, ValueError, "score_mod .*random numbers"),
    ({"mask_mod": _branches}, ValueError, "mask_mod raised .*torch.where"),
    ({"score_mod": lambda s, b, h, q, k: s + _VECTORS[k]}, ValueError, r"score_mod returns shape \(3,\)"),
    ({"score_mod": lambda s, b, h, q, k: s + _ELSEWHERE[k]}, ValueError, "tensor on device meta"),
    ({"score_mod": lambda s, b, h, q, k: s + torch.empty(0)[k]}, ValueError, r"shape \(0,\)"),
    ({"block_mask": _causal}, TypeError, "block_mask is a function"),
    ({"block_mask": _block_mask(), "mask_mod": _causal}, ValueError, "mask_mod is given beside block_mask"),
    ({"block_mask": _block_mask(lengths=(7, 11))}, ValueError, r"lengths \(7, 11\); expected \(7, 10\)"),
    ({"block_mask": _block_mask(batch=3)}, ValueError, r"batch and heads \(3, 1\)"),
    ({"block_mask": _block_mask(heads=2)}, ValueError, r"batch and heads \(1, 2\)"),
    ({"block_mask": _block_mask().to("meta")}, ValueError, "block_mask.kv_num_blocks is on device meta"),
]


@pytest.mark.parametrize("function", [attention, explain])
@pytest.mark.parametrize(("options", "error", "message"), BAD)
def test_bad_arguments(function, options, error, message):
    with pytest.raises(error, match=message):
        function(*_qkv(), **options)


def _same(x):
    """Changes nothing, and cannot be lowered."""
    return x.sum() if x.ndim == 0 else x


class _Doubled(torch.autograd.Function):
    """Its gradient is not that of its forward pass."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x * 1

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


WRAPPERS = {"lowered": lambda x: x, "opaque": _same, "autograd.Function": _Doubled.apply}


def _mods(wrapper, slopes, table):
    """The logarithm is NaN for hidden pairs."""

    def score_mod(score, b, h, q_idx, kv_idx):
        distance = (q_idx - kv_idx + 1).double()
        return wrapper(score.sin() * (2 * slopes)[h]) + slopes[h] * distance.log() + table[b, q_idx - kv_idx]

    def mask_mod(b, h, q_idx, kv_idx):
        seen = (q_idx >= kv_idx) & ((kv_idx + h + b) % 3 > 0) | (q_idx == kv_idx)
        return seen if wrapper is WRAPPERS["lowered"] else _same(seen) > 0

    def logits_of(score, b, h, q_idx, kv_idx):
        logits = score_mod(score, b, h, q_idx, torch.minimum(q_idx, kv_idx))
        return logits.masked_fill(~mask_mod(b, h, q_idx, kv_idx), -math.inf)

    return {"score_mod": score_mod, "mask_mod": mask_mod}, logits_of


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_torch_runs_any_callable_in_both_passes(wrapper):
    (q, k, v), slopes, table, bias = _qkv(), _leaf(HEADS), _leaf(BATCH, SEQ_K), _leaf(HEADS, 1, SEQ_K)
    mods, logits_of = _mods(WRAPPERS[wrapper], slopes, table * slopes[0])
    out = attention(q, k, v, softcap=2.0, bias=bias, **mods)
    expected = _plain(q, k, v, lambda s, *place: logits_of(2 * torch.tanh(s / 2) + bias, *place))
    _assert_same(out, expected, (q, k, v, slopes, table, bias))


@pytest.mark.parametrize("wrapper", ["lowered", "opaque"])
def test_packed_indices_count_from_the_start_of_each_sequence(wrapper):
    q, k, v = _leaf(12, HEADS, 8), _leaf(15, 2, 8), _leaf(15, 2, 8)
    cuts_q, cuts_k, slopes, table, bias = [0, 5, 5, 8, 12], [0, 6, 7, 10, 15], _leaf(HEADS), _leaf(4, 9), _leaf(20, 6)
    mods, logits_of = _mods(WRAPPERS[wrapper], slopes, table)
    out = varlen_attention(q, k, v, torch.tensor(cuts_q), torch.tensor(cuts_k), 20, 6, bias=bias, **mods)
    pieces = zip(q.tensor_split(cuts_q[1:-1]), *(x.tensor_split(cuts_k[1:-1]) for x in (k, v)), strict=True)
    expected = [
        _plain(*(x[None] for x in piece), lambda s, b, h, i, j: logits_of(s + bias[i, j], b, h, i, j), b)[0]
        for b, piece in enumerate(pieces)
    ]
    _assert_same(out, torch.cat(expected), (q, k, v, slopes, table, bias))


@pytest.mark.parametrize("as_block_mask", [False, True])
@torch.no_grad()
def test_in_a_cache_q_idx_is_the_position_and_the_bias_has_a_row_for_each_query(as_block_mask):
    (q, k, v), lengths, bias = _qkv(), [9, 5], _leaf(2, SEQ_K)
    mods, logits_of = _mods(WRAPPERS["lowered"], _leaf(HEADS), _leaf(BATCH, SEQ_K))
    if as_block_mask:
        mods["block_mask"] = _block_mask(mods.pop("mask_mod"), BATCH, HEADS, (SEQ_K, SEQ_K))
    out = kvcache_attention(q[:, :2], k, v, torch.tensor(lengths), window=(3, None), bias=bias, **mods)

    def windowed(score, b, h, p, j):
        return logits_of(score + bias[:, : score.shape[3]], b, h, p, j).masked_fill(p - j > 3, -math.inf)

    for b, n in enumerate(lengths):
        expected = _plain(q[b, None, :2], k[b, None, :n], v[b, None, :n], windowed, b, n - 2)
        torch.testing.assert_close(out[b, None], expected)


@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("wrapper", ["lowered", "opaque"])
def test_mask_mod_decides_only_in_the_partial_blocks_of_a_block_mask(wrapper, with_bias):
    def lists(counts, indices):
        return torch.tensor([[counts]], dtype=torch.int32), torch.tensor([[indices]], dtype=torch.int32)

    mask = BlockMask.from_kv_blocks(
        *lists([1, 2], [[1, 99, -5], [2, 0, 1]]),
        *lists([1, 1], [[0, 2, 2], [1, 0, 0]]),
        BLOCK_SIZE=4,
        mask_mod=lambda b, h, q_idx, kv_idx: WRAPPERS[wrapper](kv_idx) % 2 == 0,
        seq_lengths=(SEQ_Q, SEQ_K),
        compute_q_blocks=False,
    )
    seen = torch.tensor([[1, 1, 1, 1, 1, 0, 1, 0, 0, 0]] * 4 + [[1, 0, 1, 0, 1, 1, 1, 1, 1, 0]] * 3).bool()
    keep = torch.arange(SEQ_K) % 3 > 0 if with_bias else None
    seen, qkv = seen & keep if with_bias else seen, _qkv()
    out = attention(*qkv, block_mask=mask, bias=keep)
    _assert_same(out, _plain(*qkv, lambda s, *place: s.masked_fill(~seen, -math.inf)), qkv)


def test_a_row_without_weight_gives_zeros_whatever_its_gradients():
    (q, k, v), bias = _qkv(), _leaf(SEQ_Q, 1)
    first = torch.arange(SEQ_Q) == 0
    out, lse = attention(q, k, v, bias=bias.masked_fill(first[:, None], -math.inf), return_lse=True)
    upstream = torch.ones_like(out).masked_fill(first[:, None, None], math.nan), torch.where(first, math.nan, 1.0)
    d_q, *others = torch.autograd.grad((out, lse), (q, k, v, bias), (upstream[0], upstream[1].expand_as(lse)))
    assert not out[:, 0].any() and not d_q[:, 0].any()
    assert (lse[..., 0] == -math.inf).all()
    assert all(gradient.isfinite().all() for gradient in others)


@pytest.mark.parametrize("wrapper", ["lowered", "opaque"])
def test_the_backward_pass_gets_the_closure_as_it_was(wrapper):
    qkv, gain = _qkv(), 2.0
    out = attention(*qkv, score_mod=lambda s, b, h, q, k: WRAPPERS[wrapper](s * gain))
    gain = 3.0
    _assert_same(out, _plain(*qkv, lambda s, *place: s * 2), qkv)


@pytest.mark.parametrize("wrapper", ["lowered", "opaque"])
def test_autograd_refuses_a_changed_tensor_and_an_opaque_second_derivative(wrapper):
    (q, k, v), slopes = _qkv(), _leaf(HEADS).clone()
    out = attention(q, k, v, score_mod=lambda s, b, h, i, j: WRAPPERS[wrapper](s * slopes[h]))
    (d_q,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    if wrapper == "opaque":
        with pytest.raises(Unsupported, match="no second derivative"):
            d_q.sum().backward()
    slopes += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("name", ["mask_mod", "score_mod"])
def test_autograd_refuses_a_changed_tensor_without_a_gradient_in_a_mod_that_cannot_be_lowered(name):
    ends = torch.tensor([3, 8])
    out = attention(*_qkv(), **{name: lambda *inputs: torch.bucketize(inputs[-1], ends) == 1})
    ends += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("shape", [(), (SEQ_K,), (BATCH, 1, SEQ_Q, 1), (BATCH, HEADS, SEQ_Q, SEQ_K)])
def test_the_gradient_of_a_bias_has_its_shape_and_dtype(shape):
    qkv, bias = _qkv(), torch.randn(shape[::-1]).permute(tuple(reversed(range(len(shape))))).requires_grad_()
    out = attention(*qkv, bias=bias, score_mod=lambda s, b, h, q, k: s.tanh())
    _assert_same(out, _plain(*qkv, lambda s, *place: (s + bias).tanh()), (*qkv, bias))


def test_an_empty_problem_gives_the_bias_a_gradient_of_zero():
    q, k, bias = _leaf(1, 3, HEADS, 8), _leaf(1, 0, 2, 8), _leaf(3, 1)
    attention(q, k, k, bias=bias).sum().backward()
    assert torch.equal(bias.grad, torch.zeros_like(bias))


def test_a_tensor_that_only_the_mask_reads_needs_no_gradient():
    limit = _leaf()
    assert not attention(*(x.detach() for x in _qkv()), mask_mod=lambda b, h, q, k: k > limit).requires_grad


@pytest.mark.parametrize("wrapper", ["lowered", "opaque"])
def test_no_tensor_outlives_its_call(wrapper):
    def call():
        q, slopes = _leaf(1, 3, HEADS, 8), _leaf(HEADS)
        attention(q, q, q, score_mod=lambda s, b, h, i, j: WRAPPERS[wrapper](s * slopes[h])).sum().backward()
        return weakref.ref(q), weakref.ref(slopes)

    call()  # an import leaves cycles that hold the frames above it
    gc.disable()
    try:
        assert [reference() for reference in call()] == [None, None]
    finally:
        gc.enable()


def test_explain_names_what_cannot_be_lowered():
    q = torch.zeros(1, 4, 2, 16, dtype=torch.float16)
    reasons = explain(q, q, q, score_mod=lambda s, b, h, i, j: torch.special.i0(s))
    assert not reasons["torch"]
    assert any("score_mod uses i0" in reason for reason in reasons["triton"])


@pytest.mark.parametrize(("device", "expected"), [("cpu", "torch"), ("cuda", "flex_inductor")])
def test_the_default_for_a_mod_that_cannot_be_lowered(device, expected, monkeypatch):
    q = torch.zeros(1, 4, 2, 16, dtype=torch.float16)
    problem = problem_of(q, q, q, score_mod=lambda s, b, h, i, j: torch.special.i0(s))
    if device == "cuda":
        monkeypatch.setattr(type(backends.named(expected)), "reasons", lambda variant, problem: ())
        with FakeTensorMode():
            problem = problem._replace(q=torch.empty(q.shape, device=device))
    assert backends.select(problem, None).name == expected


def test_the_ops_pass_opcheck():
    mods, _ = _mods(WRAPPERS["lowered"], _leaf(HEADS), _leaf(BATCH, SEQ_K))
    problem = problem_of(*_qkv(), score_mod=mods["score_mod"], block_mask=_block_mask(), bias=_leaf(SEQ_K))
    leaves = tuple(x.detach().requires_grad_() for x in problem.mods.tensors)
    arguments = arguments_of(problem._replace(mods=problem.mods._replace(tensors=leaves)))
    assert set(torch.library.opcheck(torch.ops.attnkern.torch_mods_forward, arguments).values()) == {"SUCCESS"}


class _Scaled(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(score, backward_gain):
        return score * 1

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.gain = inputs[1]

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.gain, None


UNTRACEABLE = {
    "a number": lambda score, gain: _Scaled.apply(score, 1.0) * gain[0],
    "a tensor": lambda score, gain: _Scaled.apply(score, 1.0) * gain[1],
    "a list": lambda score, gain: _Scaled.apply(score, 1.0) * torch.tensor([gain[0], 0.0]).sum(),
    "a number in its derivative": lambda score, gain: _Scaled.apply(score, gain[0]),
}


@pytest.mark.parametrize("kind", UNTRACEABLE)
def test_a_mod_that_is_called_again_with_later_values_raises(kind):
    q, k, v = _qkv()
    q.requires_grad_()
    outs, gain = [], None
    for number in (1.0, 3.0):
        gain = number, torch.tensor(number)
        outs.append(attention(q, k, v, score_mod=lambda score, b, h, i, j: UNTRACEABLE[kind](score, gain)))  # noqa: B023
    with pytest.raises(RuntimeError, match="score_mod has changed since the forward pass"):
        torch.autograd.grad(outs[0].square().sum(), q)
    (found,) = torch.autograd.grad(outs[1].square().sum(), q)
    same = (lambda s: s + 2 * (s - s.detach())) if "derivative" in kind else (lambda s: s * 3)
    expected = attention(q, k, v, score_mod=lambda score, b, h, i, j: same(score), variant="torch")
    torch.testing.assert_close(found, torch.autograd.grad(expected.square().sum(), q)[0])


def test_a_checkpoint_and_autocast_do_not_look_like_a_change_of_mod():
    q, k, v = _qkv()

    def attend(q):
        return attention(q, k, v, score_mod=lambda score, b, h, i, j: _Scaled.apply(score.tanh(), 2.0))

    with torch.autocast(q.device.type):
        out = torch.utils.checkpoint.checkpoint(attend, q.requires_grad_(), use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), q), torch.autograd.grad(attend(q).sum(), q))


def _adding(read, is_opaque):
    def score_mod(score, b, h, q_idx, kv_idx):
        return (score.lgamma() if is_opaque else score) + read(b, h, q_idx, kv_idx)

    return score_mod


@pytest.mark.parametrize("is_opaque", [False, True])
@pytest.mark.parametrize(
    ("shape", "read", "message"),
    [
        ((2,), lambda t, b, h, i, j: t[b], r"axis 0 of a tensor of shape \(2,\) by b; expected a size of at least 3"),
        ((3, 2), lambda t, b, h, i, j: t[b, h], "axis 1 .* by h; expected a size of at least 4"),
        ((4, 4), lambda t, b, h, i, j: t[h][i], "by q_idx; expected a size of at least 5"),
        ((2, 5), lambda t, b, h, i, j: t[0, ..., j.long()], "axis 1 .* by kv_idx; expected a size of at least 6"),
    ],
)
def test_a_tensor_that_is_too_short_for_a_direct_index_raises(shape, read, message, is_opaque):
    q, k = torch.ones(3, 5, 4, 16), torch.ones(3, 6, 4, 16)
    for function in (attention, explain):
        with pytest.raises(ValueError, match=message):
            function(q, k, k, score_mod=_adding(partial(read, torch.zeros(shape)), is_opaque))
    for fitting in ([1] * len(shape), [6] * len(shape)):
        attention(q, k, k, score_mod=_adding(partial(read, torch.zeros(fitting)), is_opaque))


def test_too_few_document_ids_raise_under_compile_too():
    q, ids = torch.ones(1, 32, 2, 16), torch.arange(32) // 8

    def attend(ids):
        return attention(q, q, q, mask_mod=masks.document_mask(ids))

    torch.compiler.reset()
    compiled = torch.compile(attend, backend="aot_eager", dynamic=True, fullgraph=True)
    compiled(ids)
    for function in (attend, compiled):
        with pytest.raises(Exception, match=r"by q_idx; expected a size of at least"):
            function(ids[:16].clone())


@pytest.mark.parametrize("is_opaque", [False, True])
def test_a_table_is_clamped_where_the_index_is_computed_or_the_shapes_do_not_tell(is_opaque):
    q, table, offsets = torch.randn(1, 8, 2, 16), torch.randn(4), torch.tensor([0, 4, 8])
    longer = torch.cat([table, table[-1].expand(4)])

    def both(function, read):
        return [function(score_mod=_adding(partial(read, each), is_opaque)) for each in (table, longer)]

    torch.testing.assert_close(*both(partial(attention, q, q, q), lambda t, b, h, i, j: t[j.clamp(min=0)]))
    packed = partial(varlen_attention, q[0], q[0], q[0], offsets, offsets, 8, 8)
    torch.testing.assert_close(*both(packed, lambda t, b, h, i, j: t[j]))
    cached = partial(kvcache_attention, q[:, :1], q, q, torch.tensor([3]))
    torch.testing.assert_close(*both(cached, lambda t, b, h, i, j: t[j]))


@pytest.mark.parametrize("change", ["index", "strides"])
def test_an_untraceable_mod_that_reads_other_values_by_the_same_operations_has_changed(change):
    (q, k, v), outs = _qkv(), []
    square = torch.randn(SEQ_K, SEQ_K, dtype=torch.float64)
    for is_first in (True, False):
        table = square if is_first or change == "index" else square.T

        def score_mod(score, b, h, i, j):
            return _Scaled.apply(score, 2.0) * table[i, j if is_first or change == "strides" else i]  # noqa: B023

        outs.append(attention(q, k, v, score_mod=score_mod))
    with pytest.raises(RuntimeError, match="score_mod has changed since the forward pass"):
        outs[0].sum().backward()


def test_a_parameter_that_is_gathered_into_new_memory_has_not_changed():
    (q, k, v), table = _qkv(), _leaf(SEQ_K)
    first, second = (attention(q, k, v, score_mod=lambda s, b, h, i, j: _Scaled.apply(s, 2.0) + table[j]) for _ in "12")
    expected = torch.autograd.grad(first.square().sum(), (q, table))
    table.data = table.data.clone()
    torch.testing.assert_close(torch.autograd.grad(second.square().sum(), (q, table)), expected)


def test_an_untraceable_mod_runs_on_meta_tensors():
    q = torch.empty(1, 5, 2, 8, device="meta", requires_grad=True)
    assert attention(q, q, q, score_mod=lambda s, b, h, i, j: _Scaled.apply(s, 2.0)).shape == q.shape


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_jit_trace_takes_a_bias():
    (q, k, v), bias = (x.detach() for x in _qkv()), torch.randn(SEQ_Q, SEQ_K, dtype=torch.float64)
    traced = torch.jit.trace(lambda q, bias: attention(q, k, v, bias=bias), (q, bias))
    torch.testing.assert_close(traced(q, 2 * bias), _plain(q, k, v, lambda s, b, h, i, j: s + 2 * bias[i, j]))


def test_a_graph_with_a_dynamic_length_that_was_exported_without_gradients_has_the_right_ones():
    class Attend(torch.nn.Module):
        def forward(self, q, k, v):
            return attention(q, k, v)

    inputs, keys = _qkv(), {1: torch.export.Dim("keys", min=2, max=512)}
    module = torch.export.export(
        Attend(), tuple(x.detach() for x in inputs), dynamic_shapes=(None, keys, keys)
    ).module()
    outs = module(*inputs), _plain(*inputs, lambda score, *indices: score)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), inputs) for out in outs))
