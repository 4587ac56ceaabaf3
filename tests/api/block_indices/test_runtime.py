"""Bad `block_indices` raise, and every way into a call honours good ones."""

from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import attnkern
from attnkern.api.attention import problem_of
from attnkern.dispatch import backends
from attnkern.problem import CHECK_VARIABLE
from attnkern.triton.block_sparse import build, reuse
from benchmarks.harness.oracles import oracle
from tests.support import plain
from tests.support.machine import DEVICE, HALF
from tests.support.plain import assert_as_float64, draw
from tests.support.replays import TUNED, only_replays, until_recorded
from tests.support.training import PACKING

each_form = pytest.mark.parametrize("rows", [1, 64])


def lists(values, rows=64, seq_q=3):
    """The same for every block of queries."""
    return torch.tensor(values, device=DEVICE).repeat(1, -(-seq_q // rows), 1, 1)


def tensors(seq_k=130, dtype=torch.float32):
    return draw((1, 3, 2, 16), (1, seq_k, 1, 16), (1, seq_k, 1, 16), dtype=dtype)


def on_block(q, k, v, block):
    return plain.attention(q.double(), *(x[:, 64 * block : 64 * block + 64].double() for x in (k, v)))


@pytest.mark.parametrize(
    ("shape", "dtype", "size", "error", "message"),
    [
        ((1, 1, 1, 2), torch.float32, (64, 64), TypeError, "block_indices has dtype"),
        ((1, 2, 1, 2), torch.int32, (64, 64), ValueError, r"expected .* \(1, 1, 2 or 1, n\)"),
        ((2, 1, 1, 2), torch.int32, (64, 64), ValueError, "block_indices has shape"),
        ((1, 1, 3, 2), torch.int32, (64, 64), ValueError, "block_indices has shape"),
        ((3, 1, 2), torch.int32, (1, 64), ValueError, "block_indices has shape"),
        ((), torch.int32, (1, 64), ValueError, "block_indices has shape"),
        *(((1, 1, 1, 2), torch.int32, size, ValueError, "block_size is") for size in [(32, 64), (64, 1), (0, 64)]),
        *(((1, 1, 1, 2), torch.int32, size, TypeError, "block_size is") for size in [64, (64.0, 64), (True, 64)]),
    ],
)
def test_a_malformed_argument_is_named(shape, dtype, size, error, message):
    with pytest.raises(error, match=message):
        attnkern.attention(*tensors(), block_indices=torch.zeros(shape, dtype=dtype, device=DEVICE), block_size=size)


@each_form
def test_only_a_repeat_inside_the_sequence_raises(rows, monkeypatch):
    monkeypatch.setenv(CHECK_VARIABLE, "1")
    q, k, v = tensors()
    options = {"block_size": (rows, 64), "variant": "torch"}
    short = partial(attnkern.kvcache_attention, q, k, v, torch.tensor([128], device=DEVICE), **options)
    with pytest.raises(ValueError, match=r"block_indices repeats 2 in row \(0, 0, 0\)"):
        attnkern.attention(q, k, v, block_indices=lists([2, 0, 2], rows), **options)
    assert_as_float64(short(block_indices=lists([2, -1, 1, 2, -1], rows)), on_block(q, k, v, 1))


@each_form
@pytest.mark.parametrize(("seq_k", "chosen"), [(130, []), (130, [-1, 3]), (0, [0])])
def test_a_call_that_picks_nothing_gives_zeros(rows, seq_k, chosen):
    options = {"block_indices": lists(chosen, rows).int(), "block_size": (rows, 64)}
    out, lse = attnkern.attention(*tensors(seq_k), return_lse=True, variant="torch", **options)
    assert not out.any() and (lse == -torch.inf).all()


def test_chosen_keys_must_lie_in_chosen_blocks_too():
    q, k, v = tensors()
    keys = torch.arange(40, 128, device=DEVICE).expand(1, 3, 1, -1)
    out = attnkern.attention(q, k, v, key_indices=keys, block_indices=lists([1, 2], 1), block_size=(1, 64))
    assert_as_float64(out, on_block(q, k, v, 1))


@pytest.mark.usefixtures("replays_on_this_device", "no_block_lists")
@each_form
def test_replays_follow_new_blocks_and_keep_no_lists(rows, monkeypatch):
    monkeypatch.setattr("attnkern.api.validation.blocks.check_distinct", lambda *_: None)
    q, k, v = tensors(dtype=HALF)
    attend = partial(attnkern.attention, q, k, v, block_size=(rows, 64), variant=TUNED if rows > 1 else "triton")
    until_recorded(lambda: attend(block_indices=lists([0], rows)))
    with only_replays():
        out = attend(block_indices=lists([1], rows))
    oracle.check(out, None, q, k[:, 64:128], v[:, 64:128])
    assert not reuse._entries


def test_no_mask_function_searches_the_blocks(monkeypatch):
    monkeypatch.setattr(build, "_classify", None)
    q, k, v = tensors(dtype=HALF)
    out = attnkern.attention(q, k, v, block_indices=lists([1]), block_size=(64, 64), variant="triton")
    oracle.check(out, None, q, k[:, 64:128], v[:, 64:128])


def test_single_queries_gather_their_keys_where_that_is_less_work(monkeypatch):
    monkeypatch.setattr(backends, "KERNEL_DEVICE", DEVICE)

    def gathered(seq_q, seq_k, rows=1, sequences=None):
        q, k = (torch.empty(1, *size, 64, dtype=HALF, device=DEVICE) for size in ((seq_q, 16), (seq_k, 1)))
        options = {"block_indices": lists([0, 1], rows, seq_q), "block_size": (rows, 64)}
        if sequences:
            q, k, offsets = q[0], k[0], torch.tensor([0] * sequences + [seq_q], device=DEVICE)
            options |= dict(zip(PACKING, (offsets, offsets, seq_q, seq_k), strict=True))
        problem = problem_of(q, k, k, **options)
        assert (problem.key_indices is None) != (problem.mods is None)
        return problem.key_indices is not None and problem.key_indices.shape[3]

    assert (gathered(1, 256), gathered(256, 256), gathered(256, 16384)) == (128, False, 128)
    assert (gathered(1, 256, rows=64), gathered(2, 256, rows=64)) == (128, False)
    assert (gathered(256, 256, sequences=2), gathered(256, 256, sequences=64)) == (False, 128)


@pytest.mark.parametrize(("queries", "slots"), [(1, 4096), (64, 4096), (1, 128)])
def test_a_deterministic_request_gathers_whatever_its_batch_and_cache(monkeypatch, queries, slots):
    monkeypatch.setattr(backends, "KERNEL_DEVICE", DEVICE)
    q, k = (torch.empty(1, size, 1, 64, dtype=HALF, device=DEVICE) for size in (queries, slots))
    options = {"block_indices": lists([0, 1], 1, queries), "block_size": (1, 64), "deterministic": True}
    lengths = torch.tensor([100], dtype=torch.int32, device=DEVICE)
    assert problem_of(q, k, k, cache_seqlens=lengths, **options).key_indices is not None


@each_form
def test_a_graph_takes_new_blocks_and_lengths(rows):
    @partial(torch.compile, backend="aot_eager", fullgraph=True, dynamic=True)
    def attend(q, k, v, indices):
        return attnkern.attention(q, k, v, block_indices=indices, block_size=(rows, 64), variant="torch")

    torch.compiler.reset()
    for block, seq_k, stance in ((0, 130, "default"), (2, 200, "fail_on_recompile")):
        leaves = [x.requires_grad_() for x in tensors(seq_k)]
        with torch.compiler.set_stance(stance):
            results = attend(*leaves, lists([block, -1, -1, -1], rows)), on_block(*leaves, block)
        actual, expected = ((out, *torch.autograd.grad(out.sin().sum(), leaves)) for out in results)
        assert_as_float64(actual, [x.double() for x in expected])


@each_form
def test_vmap_and_forward_mode(rows):
    q, k, v = tensors()

    def with_tangent(attend):
        return torch.func.jvp(attend, (q,), (q.cos(),))

    def on(indices):
        return with_tangent(lambda q: attnkern.attention(q, k, v, block_indices=indices, block_size=(rows, 64)))

    actual = torch.vmap(on)(torch.stack([lists([block], rows) for block in (2, 0)]))
    expected = [with_tangent(lambda q, block=block: on_block(q, k, v, block)) for block in (2, 0)]
    assert_as_float64(actual, [torch.stack(each) for each in zip(*expected, strict=True)])


@each_form
def test_tools_know_of_the_blocks(rows, tmp_path):
    options = {"block_indices": lists([0, 2], rows), "block_size": (rows, 64), "variant": "torch"}
    with attnkern.record(tmp_path / "calls"), FlopCounterMode(display=False) as counter:
        attnkern.attention(*tensors(300), **options)
    assert counter.get_total_flops() == 4 * 3 * 2 * 128 * 16
    assert "# without block_indices" in (tmp_path / "calls").read_text()
    assert attnkern.explain(*tensors(300), **options)["flex_eager"] == ()
