"""What PyTorch's autograd lets a user do with any differentiable function."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attnkern
from tests.support.cases import assert_identical, each_variant
from tests.support.grading import check
from tests.support.machine import DEVICE, HALF
from tests.support.training import (
    EVERY_SWITCH,
    EVERY_TERM,
    GROUPED,
    MAIN,
    MAIN_AND_FLEX,
    Packed,
    Result,
    Step,
    attend,
    backward,
    each_of,
    forward,
    require_call,
    train,
)

PLAIN = Step(20, 33, causal=True)
PACKED = Packed((20, 9), (33, 9), causal=True)
WITH_TERMS = Step(20, 33, batch=2, **GROUPED, **EVERY_TERM)
WITH_DROPOUT = Step(20, 33, dropout_p=0.5)
WITH_SWITCHES = Packed((20, 9), (33, 9), **GROUPED, **EVERY_SWITCH)


@each_of(([PLAIN], MAIN_AND_FLEX), ([WITH_DROPOUT, WITH_SWITCHES], MAIN))
def test_retained_graph_gives_gradients_for_another_d_out(variant, case):
    call = case.call().with_leaves()
    result = forward(variant, call)
    other = call._replace(d_out=call.d_out.flip(-1))
    first, second = backward(result, call, retain_graph=True), backward(result, other)
    check(first, call)
    check(second, other)
    with pytest.raises(RuntimeError, match="second time"):
        backward(result, call)


@pytest.mark.parametrize("use_reentrant", [False, True])
@each_of(([PLAIN], ["flex_eager"]), ([WITH_DROPOUT, WITH_SWITCHES], MAIN))
def test_checkpointing_recomputes_the_same_mask(variant, case, use_reentrant):
    call = case.call().with_leaves()
    require_call(variant, call)
    torch.manual_seed(case.seed)
    out, lse = checkpoint(
        lambda *inputs: attend(variant, call.with_inputs(*inputs)), *call.inputs, use_reentrant=use_reentrant
    )
    # Later layers move the generator on.
    torch.rand(9, device=DEVICE)
    torch.autograd.backward(*(([out, lse], [call.d_out, call.d_lse]) if case.d_lse else (out, call.d_out)))
    check(Result(out, lse, *(tensor.grad for tensor in call.inputs)), call)


@each_variant([WITH_DROPOUT], MAIN)
def test_two_calls_keep_their_own_state_until_backward(variant, case):
    calls = [case.call().with_leaves(), case.call().with_each(torch.neg)._replace(seed=1).with_leaves()]
    results = [forward(variant, call) for call in calls]
    for result, call in zip(results, calls, strict=True):
        check(backward(result, call), call)


@each_variant([WITH_SWITCHES], MAIN)
def test_saved_tensors_may_come_back_in_another_layout(variant, case):
    def reversed_axes(tensor):
        return tensor.permute(*reversed(range(tensor.ndim)))

    call = case.call().with_leaves()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: reversed_axes(tensor.detach()).contiguous().cpu(), lambda kept: reversed_axes(kept.to(DEVICE))
    ):
        result = forward(variant, call)
    check(backward(result, call), call)


@pytest.mark.parametrize("wanted", range(4), ids=["q", "k", "v", "sinks"])
@each_variant([WITH_TERMS], MAIN_AND_FLEX)
def test_only_one_input_needs_a_gradient(variant, case, wanted):
    call = case.call()
    others = train("torch", call)
    call.inputs[wanted].requires_grad_()
    out, lse, *_ = forward(variant, call)
    torch.autograd.backward([out, lse], [call.d_out, call.d_lse])
    assert [tensor.grad is not None for tensor in call.inputs] == [index == wanted for index in range(4)]
    check(others._replace(out=out, lse=lse, **{Result._fields[2 + wanted]: call.inputs[wanted].grad}), call)


@each_of(([WITH_TERMS], MAIN_AND_FLEX), ([WITH_SWITCHES], MAIN))
def test_loss_on_the_lse_alone(variant, case):
    call = case.call().with_leaves()
    out, lse, *_ = forward(variant, call)
    result = Result(out, lse, *torch.autograd.grad(lse, call.inputs, call.d_lse))
    check(result, call._replace(d_out=torch.zeros_like(out)))
    assert not result.dv.any()


@each_variant([PLAIN], MAIN_AND_FLEX)
def test_gradients_without_asking_for_the_lse(variant, case):
    call = case.call().with_leaves()
    lse = forward(variant, call).lse
    out = attnkern.attention(*call.inputs, variant=variant, **call.options)
    check(backward(Result(out, lse), call), call)


@each_variant([Step(20, 20, causal=True)], MAIN)
def test_one_tensor_as_q_k_and_v_gets_the_sum_of_their_gradients(variant, case):
    call = case.call()
    x = call.q.requires_grad_()
    call = call.with_inputs(x, x, x)
    parts = torch.stack(train(variant, call)[2:5]).float()
    forward(variant, call).out.backward(call.d_out)
    # Autograd rounds after each of its two additions.
    assert ((x.grad - parts.sum(0)).abs() <= 2 * torch.finfo(HALF).eps * parts.abs().sum(0) + 1e-5).all()


@pytest.mark.parametrize("name", ["k", "out", "cu_seqlens_q"])
@each_variant([PACKED], MAIN_AND_FLEX)
def test_change_in_place_before_backward_is_an_error(variant, case, name):
    call = case.call().with_leaves()
    result = forward(variant, call)
    {"k": call.k, "out": result.out, **call.options}[name].detach().zero_()
    with pytest.raises(RuntimeError, match=r"modified (by an )?inplace"):
        backward(result, call)


@each_variant([PLAIN, PACKED], MAIN_AND_FLEX)
def test_create_graph_keeps_the_gradients_and_lets_them_be_differentiated(variant, case):
    call = case.call().with_leaves()
    result = backward(forward(variant, call), call, create_graph=True)
    check(result, call)
    # dV is linear in d_out, so this derivative is the output for a V of ones.
    d_out = call.d_out.clone().requires_grad_()
    d_v = backward(forward(variant, call), call._replace(d_out=d_out), create_graph=True).dv
    (row_sums,) = torch.autograd.grad(d_v.sum(), d_out)
    torch.testing.assert_close(row_sums, torch.ones_like(row_sums))


@each_variant([Step(20, 33, batch=2, dtype=torch.float32, **EVERY_TERM)], MAIN_AND_FLEX)
def test_autocast_leaves_inputs_of_one_dtype_alone_in_both_passes(variant, case):
    call = case.call()
    with torch.autocast(DEVICE, dtype=torch.bfloat16):
        result = train(variant, call)
    check(result, call)


@each_variant([PLAIN, PACKED], MAIN_AND_FLEX)
def test_autocast_casts_mixed_inputs_to_its_dtype(variant, case):
    call = case.call()
    require_call(variant, call.with_leaves())
    mixed = call.with_inputs(call.q.float(), call.k.float(), call.v).with_leaves()
    with torch.autocast(DEVICE, dtype=HALF):
        result = Result(*attend(variant, mixed))
    result = backward(result, mixed)
    assert [gradient.dtype for gradient in result[2:5]] == [torch.float32, torch.float32, HALF]
    check(result._replace(dq=result.dq.to(HALF), dk=result.dk.to(HALF)), call)


@pytest.mark.parametrize("case", [WITH_TERMS, WITH_SWITCHES], ids=str)
def test_meta_tensors_give_results_and_gradients_of_the_right_form(case):
    real, meta = (train(None, case.call(device)._replace(seed=None)) for device in ("cpu", "meta"))
    assert_identical([(*t.shape, t.element_size()) for t in meta], [(*t.shape, t.element_size()) for t in real])
