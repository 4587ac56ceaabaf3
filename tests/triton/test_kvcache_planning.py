"""The choice of a kernel and the size of its launch, for a GPU that need not be there."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from attnkern.api.attention import problem_of
from attnkern.api.validation import validate_cached, validate_packed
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


@pytest.mark.parametrize("options", [{}, {"num_splits": 4}, {"deterministic": True}], ids=str)
@pytest.mark.parametrize(("tokens", "heads"), [(128, 128), (128 + 2048, 16)])
def test_one_long_request_does_not_size_the_launch_for_all(tokens, heads, options):
    attend, *_ = launch.plan(_cached(128, tokens, heads, 576, 512, **options), H100).launches
    assert attend.arguments["partial_out"].nbytes < 600 << 20
    assert attend.programs < 300_000


@pytest.mark.parametrize(("keys", "kernels"), [(2048, 1), (2049, 2)])
def test_a_short_cache_that_half_fills_the_card_needs_no_merge(keys, kernels):
    q, k = _empty(8, 1, 32, 128), _empty(8, keys, 8, 128)
    problem, *_ = validate_cached(q, k, _empty(*k.shape), _empty(8, dtype=torch.int32))
    assert len(launch.plan(problem, H100).launches) == kernels


def test_a_huge_packed_batch_fits_a_grid():
    problem = _cached(1 << 20, 1 << 21, 128, 64, deterministic=True)
    assert all(launch.programs < 2**31 for launch in launch.plan(problem, H100).launches)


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
