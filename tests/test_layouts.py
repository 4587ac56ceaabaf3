"""Strides, alignment, and the memory around a tensor."""

import math

import pytest
import torch

from attnkern.problem import Problem
from benchmarks.harness import oracle
from tests.support.cases import EVERY_OPTION, KERNELS, Case, assert_identical, attend, attend_and_check, each_variant
from tests.support.machine import HALF

PLAIN = Case(70, 97, batch=2, causal=True)
WITH_OPTIONS = Case(70, 97, batch=2, heads=4, kv_heads=2, **EVERY_OPTION)


def _stored_as(*order):
    return lambda tensor: torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(
        tensor
    )


def _every_second(axis):
    return lambda tensor: torch.stack([tensor, -tensor], axis + 1).select(axis + 1, 0)


def _expanded(axis):
    return lambda tensor: tensor.narrow(axis, 0, 1).expand_as(tensor)


def _offset_by_one(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)


def _in_a_wider_row(tensor):
    return torch.nn.functional.pad(tensor, (0, 1))[..., :-1]


def _overlapping_rows(tensor):
    return tensor.as_strided(tensor.shape, (tensor.stride(0), 16, tensor.stride(2), 1))


def _same(tensor):
    return tensor


# How q, k and v are stored.
LAYOUTS = {
    "heads_before_rows": [_stored_as(0, 2, 1, 3)] * 3,
    "rows_before_batch": [_stored_as(1, 0, 2, 3)] * 3,
    "every_second_batch_row_head": [_every_second(0), _every_second(1), _every_second(2)],
    "k_expanded_over_batch": [_same, _expanded(0), _same],
    "expanded_over_heads_and_rows": [_expanded(2), _expanded(2), _expanded(1)],
    "overlapping_rows": [_overlapping_rows] * 3,
    "offset_by_one_element": [_offset_by_one] * 3,
    "sliced_from_width_65": [_in_a_wider_row] * 3,
    "strided_head_dim": [_every_second(3), _stored_as(0, 2, 3, 1), _stored_as(3, 2, 1, 0)],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@each_variant([PLAIN])
def test_any_layout(variant, case, layout):
    *tensors, options = case.inputs()
    attend_and_check(variant, *(store(t) for store, t in zip(LAYOUTS[layout], tensors, strict=True)), **options)


@each_variant([Case(70, 70, batch=2, causal=True, inductor=True)])
def test_views_of_one_fused_projection(variant, case):
    *tensors, options = case.inputs()
    attend_and_check(variant, *torch.stack(tensors, 2).unbind(2), **options)


@each_variant([Case(1, 1, heads=1)])
def test_stride_of_an_axis_of_size_one_is_ignored(variant, case):
    *tensors, _ = case.inputs()
    attend_and_check(variant, *(tensor.as_strided(tensor.shape, (3, 5, 7, 1)) for tensor in tensors))


@each_variant([WITH_OPTIONS])
def test_slopes_and_sinks_may_be_strided_and_16_bit(variant, case):
    q, k, v, options = case.inputs()
    options["alibi_slopes"] = _stored_as(1, 0)(options["alibi_slopes"].to(HALF))
    options["sinks"] = _every_second(0)(options["sinks"].to(HALF))
    attend_and_check(variant, q, k, v, **options)


def _surrounded(tensor, filler):
    """The same values, aligned, with `filler` on both sides along every axis."""
    batch, seq, heads, dim = tensor.shape
    buffer = tensor.new_full((batch + 2, seq + 2, heads + 2, 128), filler)
    return buffer[1:-1, 1:-1, 1:-1, 16 : 16 + dim].copy_(tensor)


@each_variant([Case(13, 17, batch=2), Case(70, 97, dim=59, causal=True)])
def test_memory_around_the_inputs_has_no_effect(variant, case):
    *tensors, options = case.inputs()
    expected = attend_and_check(variant, *(_surrounded(tensor, 0) for tensor in tensors), **options)
    for garbage in (math.nan, math.inf):
        assert_identical(attend(variant, *(_surrounded(tensor, garbage) for tensor in tensors), **options), expected)


@each_variant([PLAIN, Case(70, 97, dim=59, causal=True), Case(1, 140, dim=72), Case(130, 1, causal=True)], KERNELS)
def test_kernel_writes_all_of_its_results_and_nothing_around_them(variant, case, monkeypatch):
    margin, guarded = 1 << 16, []

    def between_guards(allocate):
        def allocate_guarded(problem):
            like = allocate(problem)
            guarded.append(like.new_full((margin + like.numel() + margin,), math.nan))
            return guarded[-1][margin:-margin].view_as(like)

        return allocate_guarded

    for name in ("new_out", "new_lse"):
        monkeypatch.setattr(Problem, name, between_guards(getattr(Problem, name)))
    q, k, v, options = case.inputs()
    oracle.check(*attend(variant, q, k, v, **options), q, k, v, **options)
    assert guarded
    for buffer in guarded:
        assert buffer[:margin].isnan().all()
        assert buffer[-margin:].isnan().all()


@each_variant([WITH_OPTIONS, Case(70, 97, dim=59, causal=True), Case(dtype=torch.float32, causal=True)])
def test_inputs_are_left_alone_and_results_are_contiguous(variant, case):
    q, k, v, options = case.inputs()
    inputs = [q, k, v, *filter(torch.is_tensor, options.values())]
    before = [tensor.clone() for tensor in inputs]
    out, lse = attend(variant, q, k, v, **options)
    assert out.is_contiguous()
    assert lse.is_contiguous()
    # A result that shared memory with an input would show here.
    out.zero_(), lse.zero_()
    assert_identical(inputs, before)
