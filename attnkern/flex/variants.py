"""The two FlexAttention variants. Their code is imported at first use, because Dynamo takes seconds to import."""

from torch import Tensor

from attnkern.flex import limits
from attnkern.ops import as_op
from attnkern.problem import Problem
from attnkern.variant import Result, Variant


def _compiled(problem: Problem) -> tuple[Tensor, Tensor]:
    """An op always returns both tensors. The lse is left unwritten if nobody asked for it."""
    from attnkern.flex import inductor

    out, lse = inductor.forward(problem)
    return out, problem.new_lse() if lse is None else lse


def _eager(problem: Problem) -> Result:
    from attnkern.flex import eager

    return eager.forward(problem)


FLEX_INDUCTOR = Variant("flex_inductor", as_op("flex_inductor", _compiled), limits.inductor_objections)
FLEX_EAGER = Variant("flex_eager", _eager, limits.eager_objections)
