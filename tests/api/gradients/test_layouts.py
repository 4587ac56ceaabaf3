"""Strides and alignment in the backward pass, and the memory around its tensors."""

import math

import pytest
import torch

from tests.support.cases import KERNELS, assert_identical, each_variant
from tests.support.grading import check, train_and_check
from tests.support.layouts import LAYOUTS, every_second, guarded_results, stored_as, surrounded
from tests.support.machine import HALF, ON_GPU
from tests.support.training import (
    EVERY_TERM,
    GROUPED,
    MAIN,
    MAIN_AND_FLEX,
    MAIN_KERNELS,
    UNCOMPILED,
    Result,
    Step,
    each_of,
    forward,
    train,
)

PLAIN = Step(97, 97, batch=2, causal=True) if ON_GPU else Step(20, 33, batch=2, causal=True)
WITH_TERMS = Step(40, 70, batch=2, **GROUPED, **EVERY_TERM)
ODD_DIM = Step(70, 97, **GROUPED, dim=31, causal=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@each_variant([PLAIN], (*MAIN_AND_FLEX, "triton_tma"))
def test_gradients_from_any_layout(variant, case, layout):
    call, (store_q, store_k, store_v) = case.call(), LAYOUTS[layout]
    train_and_check(
        variant, call._replace(q=store_q(call.q), k=store_k(call.k), v=store_v(call.v), d_out=store_q(call.d_out))
    )


D_OUT_LAYOUTS = {
    "heads_before_rows": stored_as(0, 2, 1, 3),
    "every_second_batch": every_second(0),
    "expanded_over_rows": lambda d_out: d_out[:, :1].expand_as(d_out),
}


@pytest.mark.parametrize("layout", D_OUT_LAYOUTS)
@each_variant([PLAIN], (*MAIN_AND_FLEX, "triton_tma"))
def test_d_out_may_be_stored_unlike_the_output(variant, case, layout):
    call = case.call()
    train_and_check(variant, call._replace(d_out=D_OUT_LAYOUTS[layout](call.d_out)))


@each_variant([PLAIN], (*MAIN_AND_FLEX, "triton_tma"))
def test_backward_from_the_sum_of_the_output(variant, case):
    call = case.call().with_leaves()
    out, lse, *_ = forward(variant, call)
    out.sum().backward()
    check(Result(out, lse, call.q.grad, call.k.grad, call.v.grad), call._replace(d_out=torch.ones_like(out)))


@pytest.mark.parametrize(
    "store", [stored_as(2, 0, 1), lambda d_lse: d_lse[0, 0, 0].expand_as(d_lse)], ids=["strided", "expanded"]
)
@each_variant([WITH_TERMS], MAIN_AND_FLEX)
def test_d_lse_may_be_strided_or_expanded(variant, case, store):
    call = case.call()
    train_and_check(variant, call._replace(d_lse=store(call.d_lse)))


@each_variant([WITH_TERMS], UNCOMPILED)
def test_strided_16_bit_sinks_get_a_16_bit_gradient(variant, case):
    call = case.call()
    sinks, slopes = (call.options[name].to(HALF) for name in ("sinks", "alibi_slopes"))
    call = call.with_options(sinks=every_second(0)(sinks), alibi_slopes=stored_as(1, 0)(slopes))
    assert train_and_check(variant, call).d_sinks.dtype == HALF


@each_variant([PLAIN], MAIN_AND_FLEX)
def test_gradient_reaches_one_fused_projection(variant, case):
    call = case.call()
    call = call._replace(k=call.k[:, : case.seq_q], v=call.v[:, : case.seq_q])
    fused = torch.stack(call.inputs, 2).requires_grad_()
    out, lse, *_ = forward(variant, call.with_inputs(*fused.unbind(2)))
    out.backward(call.d_out)
    check(Result(out, lse, *fused.grad.unbind(2)), call)


@each_variant([Step(1, 1, heads=1)], MAIN)
def test_backward_ignores_the_stride_of_an_axis_of_size_one(variant, case):
    train_and_check(variant, case.call().with_each(lambda tensor: tensor.as_strided(tensor.shape, (3, 5, 7, 1))))


@pytest.mark.parametrize("garbage", [math.nan, math.inf])
@each_variant([Step(13, 17, batch=2), Step(33, 70, dim=31, causal=True)], MAIN)
def test_memory_around_the_inputs_has_no_effect_on_gradients(variant, case, garbage):
    train_and_check(variant, case.call().with_each(lambda tensor: surrounded(tensor, garbage)))


@each_of(
    ([PLAIN], KERNELS),
    ([ODD_DIM, Step(1, 140, dim=80), Step(130, 1, causal=True), Step(3, 300, window=(9, 0)), WITH_TERMS], MAIN_KERNELS),
)
def test_kernels_write_all_of_the_gradients_and_nothing_around_them(variant, case):
    call = case.call()
    with guarded_results() as guarded:
        result = train(variant, call)
    check(result, call)
    assert {gradient.untyped_storage().data_ptr() for gradient in result[2:5]} <= {x.data_ptr() for x in guarded}


@each_variant([WITH_TERMS], MAIN_AND_FLEX)
def test_backward_leaves_its_inputs_alone_and_returns_contiguous_gradients(variant, case):
    call = case.call()
    inputs = [*call[:5], *filter(torch.is_tensor, call.options.values())]
    before = [tensor.clone() for tensor in inputs]
    result = train_and_check(variant, call)
    for gradient in result[2:]:
        assert gradient.is_contiguous()
        # A gradient that shared memory with an input would show here.
        gradient.zero_()
    assert_identical(inputs, before)
