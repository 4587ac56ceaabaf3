"""The choice of a kernel and the size of its launch, for a GPU that need not be there."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from triton._C.libtriton import native_specialize_impl as specialize_impl
from triton.backends.compiler import BaseBackend

from attnkern.api.attention import problem_of
from attnkern.api.validation import validate_cached, validate_packed
from attnkern.triton.hopper.forward import launch as hopper
from attnkern.triton.runtime.launch import Card
from attnkern.triton.split_kv import launch
from tests.support.settings import preferred

H100 = Card((9, 0), 132)


def _empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def _cached(requests, tokens, heads, dim, dim_v=None, **options):
    pool = _empty(64, 16, 1, dim)
    lengths, offsets, table = (_empty(*s, dtype=torch.int32) for s in ([requests], [requests + 1], [requests, 8192]))
    arguments = (_empty(tokens, heads, dim), pool, pool[..., :dim_v], lengths)
    return validate_cached(*arguments, page_table=table, cu_seqlens_q=offsets, **options)[0]


@pytest.mark.parametrize(
    ("plan", "dims", "options"),
    [
        (hopper.plan, (128,), {}),
        *((launch.plan, (576, 512), options) for options in ({}, {"num_splits": 4}, {"deterministic": True})),
    ],
)
def test_neither_the_grid_nor_the_workspace_grows_with_the_batch(plan, dims, options):
    def sizes(requests):
        attend, combine = plan(_cached(requests, requests + 2048, 16, *dims, **options), H100).launches
        return attend.programs, combine.programs, combine.arguments["partials"].nbytes

    assert sizes(4) == sizes(1 << 20)
    assert sizes(4)[2] < (150 if options.get("deterministic") else 20) << 20


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "is_split"),
    [
        (1, 256, 65536, True),
        (2, 16, 32768, True),
        (1, 512, 65536, True),
        (1, 2048, 8192, False),
        (4, 4096, 4096, False),
    ],
)
def test_a_dense_call_is_split_only_if_whole_tiles_would_leave_sms_idle(batch, queries, keys, is_split):
    q, k = _empty(batch, queries, 8, 128), _empty(batch, keys, 1, 128)
    assert hopper.uses_stream_k(problem_of(q, k, k, causal=True), H100) == is_split


def test_a_growing_batch_and_cache_need_only_two_kernels():
    def kernel(batch, pages):
        pool, table = _empty(64, 16, 8, 128), _empty(batch, pages, dtype=torch.int32)
        call = validate_cached(
            _empty(batch, 1, 32, 128), pool, _empty(*pool.shape), _empty(batch, dtype=torch.int32), page_table=table
        )
        arguments = launch.plan(call.problem, H100).launches[0].arguments
        return str([specialize_impl(BaseBackend, arguments[name], False, True, True) for name in ("work", "table")])

    assert len({kernel(batch, pages) for batch in (1, 2, 16, 33, 200) for pages in (1, 4, 5, 16, 129, 2048)}) == 2


def test_drafts_go_to_hopper():
    assert preferred(_cached(9, 27, 8, 128, max_seqlen_q=3)) == "hopper"
    assert preferred(_cached(9, 18, 8, 128, max_seqlen_q=2)) == "split_kv"
    assert preferred(_cached(9, 27, 0, 128, max_seqlen_q=3)) == "split_kv"
    assert preferred(_cached(9, 27, 8, 256, max_seqlen_q=3)) == "split_kv"


@pytest.mark.parametrize(
    ("batch", "keys", "is_surveyed", "kernels"),
    [(64, 1024, False, 1), (64, 4096, True, 2), (2, 1024, False, 2), (2, 8192, True, 2), (1, 65536, False, 2)],
)
def test_lengths_are_surveyed_wherever_they_could_matter(batch, keys, is_surveyed, kernels):
    q, k = _empty(batch, 1, 32, 128), _empty(batch, keys, 8, 128)
    problem, *_ = validate_cached(q, k, _empty(*k.shape), _empty(batch, dtype=torch.int32))
    launches = launch.plan(problem, H100).launches
    assert (launches[0].arguments["work"].has_stream_k.value, len(launches)) == (is_surveyed, kernels)


def test_a_cache_that_hopper_would_copy_goes_to_triton():
    assert preferred(_cached(2, 500, 4, 64)) == "hopper"
    assert preferred(_cached(2, 500, 4, 60)) == "triton"
    assert preferred(_cached(2, 2, 4, 60)) == "split_kv"


def test_deterministic_attention_keeps_the_kernel_that_has_gradients():
    q, k = _empty(1, 1, 4, 64), _empty(1, 99, 4, 64)
    assert preferred(problem_of(q, k, k)) == "split_kv"
    assert preferred(problem_of(q, k, k, deterministic=True)) == "hopper"


def test_a_traced_length_is_left_free_without_a_cache():
    shapes = ShapeEnv()
    q = FakeTensorMode(shape_env=shapes).from_tensor(torch.empty(1, 9, 4, 64), static_shapes=False)
    problem = problem_of(q, q, q)
    guards = len(shapes.guards)
    assert preferred(problem) == "hopper"
    assert len(shapes.guards) == guards


def test_a_longest_length_that_a_graph_reads_from_a_tensor_needs_no_value():
    longest, q, offsets = ShapeEnv().create_unbacked_symint(), _empty(512, 4, 64), _empty(3, dtype=torch.int32)
    assert preferred(validate_packed(q, q, q, offsets, offsets, longest, longest).problem) == "hopper"
    assert preferred(_cached(2, 512, 4, 64, max_seqlen_q=longest)) == "hopper"
