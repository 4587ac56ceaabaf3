"""`out=`: the caller's tensor is written and returned, whatever its strides, and nothing around it is touched."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

import attnkern
from attnkern.api.attention import problem_of
from attnkern.dispatch.ops import fields_of
from benchmarks.harness.oracles import cache_oracle, oracle
from tests.support import serving
from tests.support.cases import FORWARD_KERNELS, QUICK_VARIANTS, Case, assert_identical, attend, each_variant
from tests.support.formats import E4M3
from tests.support.machine import CARD_KERNEL, DEVICE, HALF, ON_GPU
from tests.support.replays import TUNED, only_replays, until_recorded
from tests.support.serving import Cached
from tests.support.training import Packed

SMALL = Case(70 if ON_GPU else 5, 90 if ON_GPU else 7, batch=2, dim=64 if ON_GPU else 16, causal=True)
FILLER = 3.0
# From a shape to a larger one, and the view of that which has the shape.
LAYOUTS = {
    "contiguous": (lambda *shape: shape, lambda buffer: buffer),
    "wide rows": (lambda *shape: (*shape[:-1], shape[-1] + 16), lambda buffer: buffer[..., 8:-8]),
    "unaligned": (lambda *shape: (*shape[:-1], shape[-1] + 3), lambda buffer: buffer[..., 1:-2]),
    "transposed": (lambda *shape: shape[::-1], lambda buffer: buffer.permute(*range(buffer.ndim)[::-1])),
}


def _out(shape, layout="contiguous", dtype=HALF):
    larger, view = LAYOUTS[layout]
    buffer = torch.full(larger(*shape), FILLER, device=DEVICE).to(dtype)
    return view(buffer), buffer


def _assert_only_out_is_written(out, buffer):
    assert (out.copy_(torch.tensor(FILLER)).float() == FILLER).all() and (buffer.float() == FILLER).all()


@pytest.mark.parametrize("layout", LAYOUTS)
@each_variant([SMALL], QUICK_VARIANTS)
def test_any_strides(variant, case, layout):
    q, k, v, options = case.inputs()
    out, buffer = _out(q.shape, layout)
    returned, lse = attend(variant, q, k, v, out=out, **options)
    assert returned is out and out._version > 0
    oracle.check(out.contiguous(), lse, q, k, v, **options)
    _assert_only_out_is_written(out, buffer)


@each_variant([SMALL], FORWARD_KERNELS)
def test_kernels_make_no_copy(variant, case):
    q, k, v, options = case.inputs()
    out, _ = _out(q.shape, "contiguous" if variant == CARD_KERNEL else "unaligned")
    with mock.patch.object(torch.Tensor, "copy_", side_effect=AssertionError):
        attend(variant, q, k, v, out=out, **options)


@pytest.mark.parametrize("dtype", [torch.float32, E4M3])
@each_variant([SMALL, replace(SMALL, seq_k=0)], (TUNED, "torch"))
def test_its_dtype_is_the_out_dtype(variant, case, dtype):
    q, k, v, options = case.inputs()
    out, _ = _out(q.shape, "wide rows", dtype)
    attend(variant, q, k, v, out=out, **options)
    assert_identical(out.float(), attend(variant, q, k, v, out_dtype=dtype, **options)[0].float())


@pytest.mark.parametrize("layout", ["contiguous", "wide rows"])
@pytest.mark.parametrize("variant", [TUNED, "torch"])
def test_packed_sequences(variant, layout):
    call = Packed((3, 0, 9), heads=2, dim=SMALL.dim).call()
    out, buffer = _out(call.q.shape, layout)
    assert attnkern.varlen_attention(*call[:3], **call.options, variant=variant, out=out) is out
    assert_identical(out, attnkern.varlen_attention(*call[:3], **call.options, variant=variant))
    _assert_only_out_is_written(out, buffer)


@pytest.mark.parametrize("layout", ["contiguous", "wide rows"])
@each_variant([Cached((1, 70), (20, 80), append=True, outside=(0, 2), dim=SMALL.dim)], (TUNED, "split_kv", "torch"))
def test_a_cache(variant, case, layout):
    call = case.call()
    out, buffer = _out(call["q"].shape, layout)
    returned, lse = serving.attend(variant, call | {"out": out})
    assert returned is out
    cache_oracle.check(out.contiguous(), lse, **call)
    _assert_only_out_is_written(out, buffer)


@pytest.mark.usefixtures("replays_on_this_device")
def test_a_replay_writes_its_own_out_and_notices_one_that_overlaps_an_input():
    q, k, v, options = replace(SMALL, seq_q=SMALL.seq_k).inputs()
    expected, _ = attend(TUNED, q, k, v, **options)
    until_recorded(lambda: attend(TUNED, q, k, v, out=torch.empty_like(q), **options))
    with only_replays():
        assert_identical(attend(TUNED, q, k, v, out=torch.empty_like(q), **options)[0], expected)
    # The first sequence's output lands on the second one's values.
    shared = torch.cat([v, v[:1]])
    assert_identical(attend(TUNED, q, k, shared[:2], out=shared[1:], **options)[0], expected)
    assert_identical(attend(TUNED, q, k, v, out=q, **options)[0], expected)


def _hides_the_first_key(b, h, q_idx, kv_idx):
    return kv_idx > 0


@pytest.mark.parametrize(
    ("variant", "compiler", "mask_mod"),
    [(TUNED, "inductor" if ON_GPU else "aot_eager", None), ("torch", "aot_eager", _hides_the_first_key)],
)
def test_a_compiled_call_writes_a_view(variant, compiler, mask_mod):
    def into_second(q, k, v, buffer):
        out = buffer[1]
        return attnkern.attention(q, k, v, out=out, mask_mod=mask_mod, variant=variant) is out

    torch._dynamo.reset_code(into_second.__code__)
    q, k, v, _ = SMALL.inputs()
    buffer = q.new_zeros(2, *q.shape)
    assert torch.compile(into_second, fullgraph=True, dynamic=True, backend=compiler)(q, k, v, buffer)
    assert_identical(buffer[1], attnkern.attention(q, k, v, mask_mod=mask_mod, variant=variant))
    assert not buffer[0].any()


def test_its_op_passes_opcheck():
    q, k, v, _ = SMALL.inputs()
    arguments = (torch.zeros_like(q), *fields_of(problem_of(q, k, v, return_lse=True)))
    assert set(torch.library.opcheck(torch.ops.attnkern.torch_forward_out, arguments).values()) == {"SUCCESS"}


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["contiguous", "unaligned"])
def test_a_cuda_graph_writes_it_again(layout):
    q, k, v, options = SMALL.inputs()
    out, _ = _out(q.shape, layout)
    until_recorded(lambda: attend(TUNED, q, k, v, out=out, **options))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _, lse = attend(TUNED, q, k, v, out=out, **options)
    v.neg_()
    graph.replay()
    oracle.check(out.contiguous(), lse, q, k, v, **options)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda q: {"out": q.tolist()}, TypeError, "out is a list"),
        (lambda q: {"out": q.int()}, TypeError, "out has dtype torch.int32"),
        (lambda q: {"out": q.double()}, TypeError, "out has dtype torch.float64"),
        (lambda q: {"out": q.to("meta")}, ValueError, "out is on device meta"),
        (lambda q: {"out": q[0].clone()}, ValueError, "out has shape"),
        (lambda q: {"out_dtype": torch.float32}, ValueError, "the dtype of out"),
        (lambda q: {"out": q[:1].clone().expand_as(q)}, ValueError, "out has strides"),
        (lambda q: {"out": q.clone().as_strided(q.shape, (8, 8, 8, 1))}, ValueError, "out has strides"),
        (lambda q: {"out": q.clone().requires_grad_()}, ValueError, "out requires grad"),
        (lambda q: {"q": q.requires_grad_()}, ValueError, "an input requires grad"),
        (lambda q: {"bias": q.new_zeros(1).requires_grad_()}, ValueError, "an input requires grad"),
    ],
)
def test_a_bad_out_is_refused_before_the_cache_is_written(change, error, message):
    call = Cached(2, (20, 3), append=True).call()
    before = call["k_cache"].clone()
    with pytest.raises(error, match=message):
        attnkern.kvcache_attention(**call | {"out": torch.empty_like(call["q"])} | change(call["q"]))
    torch.testing.assert_close(call["k_cache"], before, rtol=0, atol=0, equal_nan=True)
