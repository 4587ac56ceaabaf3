"""Both passes under `torch.compile`, and the ops that make that work."""

from dataclasses import replace

import pytest
import torch

import attnkern
from attnkern.api.attention import problem_of
from attnkern.dispatch.ops import fields_of
from attnkern.reference import passes as reference_backward
from tests.support.cases import each_variant
from tests.support.grading import check
from tests.support.machine import DEVICE
from tests.support.training import (
    EVERY_SWITCH,
    EVERY_TERM,
    GROUPED,
    MAIN,
    OWN,
    Packed,
    Result,
    Step,
    attend,
    backward,
    forward,
    require_call,
)

# No two sizes are equal, or Dynamo would take them for one.
DENSE = Step(19, 33, batch=3, **GROUPED, **EVERY_TERM)
PACKED = Packed((11, 0, 7, 1, 2, 3), (20, 5, 13, 0, 1, 1), **GROUPED, **EVERY_SWITCH)


@pytest.fixture(autouse=True)
def _forget_compiled_functions():
    """Every test compiles the same function, and Dynamo allows it eight compilations."""
    yield
    torch._dynamo.reset_code(attend.__code__)


def _train_compiled(compiled, variant, call):
    call = call.with_leaves()
    require_call(variant, call)
    torch.manual_seed(0)
    return backward(Result(*compiled(variant, call)), call)


def _longer(case):
    if isinstance(case, Packed):
        return replace(case, seq_q=(13, 3, 7, 0, 8), seq_k=(17, 0, 22, 2, 1))
    return replace(case, seq_q=23, seq_k=41, batch=5)


@each_variant([replace(DENSE, window=(9, 5)), replace(PACKED, window=(9, 5))], MAIN)
def test_one_graph_trains_at_any_length(variant, case):
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for call, stance in ((case.call(), "default"), (_longer(case).call(), "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            result = _train_compiled(compiled, variant, call)
        check(result, call)


@pytest.mark.gpu
def test_inductor_trains_packed_sequences_with_dropout():
    # Inductor draws its own random numbers, so the mask is read from this very call: v is an identity.
    call = Packed((70, 0, 33), (64, 0, 64), **GROUPED, **EVERY_SWITCH).call()
    call.v.copy_(torch.eye(64).repeat(2, 1)[:, None])
    result = _train_compiled(torch.compile(attend, fullgraph=True), None, call)
    keep = result.out.transpose(0, 1) != 0
    check(result, call, keep=keep)
    visible = forward("torch", call.with_options(dropout_p=0.0)).out.transpose(0, 1) != 0
    assert keep[visible].float().mean().item() == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_deterministic_switch_of_pytorch_reaches_the_backward_pass(is_compiled, monkeypatch):
    seen, differentiate = [], reference_backward.differentiate_dense

    def watched(problem, *rest):
        seen.append(problem.deterministic)
        return differentiate(problem, *rest)

    monkeypatch.setattr(reference_backward, "differentiate_dense", watched)
    function = torch.compile(attend, fullgraph=True, backend="aot_eager") if is_compiled else attend
    try:
        for is_on in (True, False):
            torch.use_deterministic_algorithms(is_on)
            _train_compiled(function, "torch", Step(5, 9).call("cpu"))
    finally:
        torch.use_deterministic_algorithms(False)
    assert seen == [True, False]


def _problem(variant, call):
    require_call(variant, call.with_leaves())
    problem = problem_of(*call[:3], return_lse=True, **call.options)
    seed = torch.tensor([1, 2], dtype=torch.int32, device=DEVICE)
    return problem._replace(dropout_seed=seed if problem.dropout_p else None)


OP_CASES = [replace(DENSE, batch=2, seq_q=5, seq_k=9), replace(PACKED, seq_q=(3, 5), seq_k=(9, 0))]


@each_variant(OP_CASES, OWN)
def test_forward_op_passes_opcheck(variant, case):
    problem = _problem(variant, case.call())
    leaves = {name: getattr(problem, name).detach().requires_grad_() for name in ("q", "k", "v", "sinks")}
    op = getattr(torch.ops.attnkern, f"{variant}_forward")
    assert set(torch.library.opcheck(op, fields_of(problem._replace(**leaves))).values()) == {"SUCCESS"}


@each_variant(OP_CASES, OWN)
def test_backward_op_passes_opcheck(variant, case):
    call = case.call()
    problem = _problem(variant, call)._replace(return_stats=variant != "torch")
    out, lse, stats, _ = getattr(torch.ops.attnkern, f"{variant}_forward")(*fields_of(problem))
    arguments = (out, stats, call.d_out.view_as(out), call.d_lse.view_as(lse), *fields_of(problem))
    op = getattr(torch.ops.attnkern, f"{variant}_backward")
    assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def test_mixed_dtypes_under_autocast_trace_as_one_graph():
    q = torch.randn(1, 9, 2, 16, requires_grad=True)

    def attend(q):
        with torch.autocast("cpu", torch.bfloat16):
            return attnkern.attention(q, q, q.bfloat16())

    out = torch.compile(attend, fullgraph=True, backend="aot_eager")(q)
    assert out.dtype == torch.bfloat16
    assert torch.equal(out, attend(q))


jit_warns = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)


@jit_warns
@pytest.mark.usefixtures("replays_on_this_device")
@pytest.mark.parametrize(
    "options", [{}, {"mask_mod": lambda b, h, q_idx, kv_idx: q_idx < kv_idx}], ids=["plain", "mod"]
)
@each_variant([Step(5, 7, heads=1)], MAIN)
def test_a_jit_trace_follows_its_inputs(variant, case, options):
    example, call = (replace(case, seed=seed).call().with_leaves().with_options(**options) for seed in (0, 1))
    require_call(variant, call)
    traced = torch.jit.trace(lambda *qkv: attend(variant, call.with_inputs(*qkv)), example.inputs, check_trace=False)
    check(backward(Result(*traced(*call.inputs)), call), call)


@jit_warns
def test_a_jit_trace_refuses_the_gradient_of_a_mod_that_is_no_program():
    call = Step(5, 7, heads=1).call().with_leaves().with_options(score_mod=lambda score, *indices: score.lgamma())
    with pytest.raises(attnkern.Unsupported, match=r"lgamma.* no gradient under torch\.jit\.trace"):
        torch.jit.trace(lambda *qkv: attend("torch", call.with_inputs(*qkv)), call.inputs, check_trace=False)
