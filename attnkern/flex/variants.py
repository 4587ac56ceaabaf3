"""The two FlexAttention variants."""

from attnkern.flex import limits, ops
from attnkern.variant import Variant

FLEX_INDUCTOR = Variant("flex_inductor", ops.inductor_forward, limits.inductor_objections)
FLEX_EAGER = Variant("flex_eager", ops.eager_forward, limits.eager_objections)
