"""Strides, alignment, and the memory around a tensor."""

import math

import pytest
import torch

from benchmarks.harness.oracles import oracle
from tests.support.cases import (
    EVERY_OPTION,
    FORWARD_KERNELS,
    Case,
    assert_identical,
    attend,
    attend_and_check,
    each_variant,
)
from tests.support.layouts import LAYOUTS, every_second, guarded_results, stored_as, surrounded
from tests.support.machine import HALF

pytestmark = pytest.mark.as_if_long

PLAIN = Case(70, 97, batch=2, causal=True)
WITH_OPTIONS = Case(70, 97, batch=2, heads=4, kv_heads=2, **EVERY_OPTION)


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
    options["alibi_slopes"] = stored_as(1, 0)(options["alibi_slopes"].to(HALF))
    options["sinks"] = every_second(0)(options["sinks"].to(HALF))
    attend_and_check(variant, q, k, v, **options)


@each_variant([Case(13, 17, batch=2), Case(70, 97, dim=59, causal=True)])
def test_memory_around_the_inputs_has_no_effect(variant, case):
    *tensors, options = case.inputs()
    expected = attend_and_check(variant, *(surrounded(tensor, 0) for tensor in tensors), **options)
    for garbage in (math.nan, math.inf):
        assert_identical(attend(variant, *(surrounded(tensor, garbage) for tensor in tensors), **options), expected)


@each_variant(
    [PLAIN, Case(70, 97, dim=59, causal=True), Case(1, 140, dim=72), Case(130, 1, causal=True)], FORWARD_KERNELS
)
def test_kernel_writes_all_of_its_results_and_nothing_around_them(variant, case):
    q, k, v, options = case.inputs()
    with guarded_results() as guarded:
        oracle.check(*attend(variant, q, k, v, **options), q, k, v, **options)
    assert guarded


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
