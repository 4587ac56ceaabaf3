"""Every variant, in order of preference, and the choice among them."""

from attnkern import reference
from attnkern.flex import variants as flex
from attnkern.problem import Problem
from attnkern.triton import variants as triton
from attnkern.variant import Unsupported, Variant

VARIANTS: tuple[Variant, ...] = (
    triton.HOPPER,
    triton.TRITON_TMA,
    triton.TRITON,
    triton.TRITON_PERSISTENT_TMA,
    triton.TRITON_PERSISTENT,
    triton.SPLIT_KV,
    reference.TORCH,
    flex.FLEX_INDUCTOR,
    flex.FLEX_EAGER,
)
_BY_NAME = {variant.name: variant for variant in VARIANTS}
_DEFAULTS = tuple(triton.HOPPER_BY_DEFAULT if variant is triton.HOPPER else variant for variant in VARIANTS)


def named(name: str) -> Variant:
    if not isinstance(name, str):
        raise TypeError(f"variant is {name!r}; expected a name or None")
    if name not in _BY_NAME:
        raise ValueError(f"variant is {name!r}; expected one of {', '.join(_BY_NAME)}")
    return _BY_NAME[name]


def select(problem: Problem, name: str | None) -> Variant:
    """The named variant, or with no name the first that fits. Raises Unsupported rather than fall back."""
    if name is None:
        device_type = problem.q.device.type
        candidates = [variant for variant in _DEFAULTS if variant.default_on in (None, device_type)]
        candidates = [variant for variant in candidates if variant.leads(problem)] + candidates
        if device_type == "cuda" and problem.mods is not None and problem.mods.opaque is not None:
            # No kernel of ours can run such a mod, and `torch` is far slower than compiled Flex.
            candidates = [flex.FLEX_INDUCTOR, reference.TORCH]
    else:
        candidates = [named(name)]
    refusals = {}
    for variant in candidates:
        reasons = variant.reasons(problem)
        if not reasons:
            return variant
        refusals[variant.name] = f"variant {variant.name!r} cannot run this problem: {'; '.join(reasons)}"
    raise Unsupported("\n".join(refusals.values()))
