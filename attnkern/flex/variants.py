"""The two FlexAttention rows. Their code is imported at first use, because Dynamo takes seconds to import."""

from attnkern.flex import limits
from attnkern.problem import Problem
from attnkern.variant import Result, Variant


def _compiled(problem: Problem) -> Result:
    from attnkern.flex import inductor

    return inductor.forward(problem)


def _eager(problem: Problem) -> Result:
    from attnkern.flex import eager

    return eager.forward(problem)


FLEX_INDUCTOR = Variant("flex_inductor", _compiled, limits.inductor_objections)
FLEX_EAGER = Variant("flex_eager", _eager, limits.eager_objections)
