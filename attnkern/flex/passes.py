"""From a Problem to Operands and back, for either variant."""

from attnkern import fp8
from attnkern.flex import mods, packed, widening
from attnkern.flex.attend import isolated
from attnkern.flex.operands import Attend, BackwardOperands, Differentiate, Operands
from attnkern.problem import Gradients, Outcome, Problem, Result


def forward(attend: Attend, problem: Problem) -> Result:
    """An op always returns both tensors. The lse is left unwritten if nobody asked for it."""
    if widening.is_needed(problem):
        wide_out, wide_lse = forward(attend, widening.in_float32(problem))
        return Result(fp8.cast(wide_out, problem.result_dtype), wide_lse)
    with isolated(problem.q.device):
        out, lse = packed.forward(attend, problem) if problem.is_packed else attend(Operands.of(problem))
    return Result(out, problem.new_lse() if lse is None else lse)


def backward(attend: Attend, differentiate: Differentiate, problem: Problem, outcome: Outcome) -> Gradients:
    if not problem.return_lse:
        # Only if the call was traced without gradients, as by torch.export, and is now being trained through.
        outcome = outcome._replace(lse=forward(attend, problem._replace(return_lse=True))[1])
    with isolated(problem.q.device):
        if problem.is_packed:
            gradients = packed.backward(differentiate, problem, outcome)
        else:
            gradients = differentiate(Operands.of(problem), BackwardOperands.of(problem, outcome))
        if problem.mods is not None:
            gradients = gradients._replace(captured=mods.summed(problem.mods, gradients.captured))
        if gradients.sinks is not None and problem.sinks is not None:
            gradients = gradients._replace(sinks=gradients.sinks.to(problem.sinks.dtype))
        return gradients
