"""The ways from a public function to dispatch: straight, through the compiler's graph, or not at all in a replay."""

import os
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from torch import Tensor

from attnkern import dispatch, replay
from attnkern.problem import NewTokens, Problem
from attnkern.validation.values import CHECK_VARIABLE

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def replayed(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    return replay.replayed(function, in_place_of=function, unless=_needs_every_step)


def _needs_every_step(keywords: dict[str, Any]) -> bool:
    """Lists of blocks and checks go by what tensors hold, and Flex would compile again under the recorder."""
    variant = keywords.get("variant")
    is_flex = isinstance(variant, str) and variant.startswith("flex")
    return is_flex or keywords.get("bias") is not None or os.environ.get(CHECK_VARIABLE) == "1"


def run(problem: Problem, variant: str | None, new: NewTokens | None = None) -> Tensor | tuple[Tensor, Tensor]:
    if problem.mods is None or problem.mods.pending is None:
        return dispatch.run(problem, variant, new)
    # This import loads Dynamo, which an eager call must not wait for.
    from attnkern import dynamo

    return dynamo.run(problem, problem.mods.pending, variant, new)
