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
    return replay.replayed(function, in_place_of=function, unless=_cannot_be_replayed)


def _cannot_be_replayed(keywords: dict[str, Any]) -> bool:
    """A mod must be traced first, checks go by what tensors hold, and Flex would compile again under the recorder."""
    if keywords.get("mask_mod") is not None or keywords.get("score_mod") is not None:
        return True
    variant = keywords.get("variant")
    is_flex = isinstance(variant, str) and variant.startswith("flex")
    return is_flex or os.environ.get(CHECK_VARIABLE) == "1"


# Only a trace tells what a mod does, so a call that has one is replayed from here on.
_dispatch_traced = replayed(dispatch.run)


def run(problem: Problem, variant: str | None, new: NewTokens | None = None) -> Tensor | tuple[Tensor, Tensor]:
    if problem.mods is None:
        return dispatch.run(problem, variant, new)
    if problem.mods.pending is None:
        return _dispatch_traced(problem, variant=variant, new=new)
    # This import loads Dynamo, which an eager call must not wait for.
    from attnkern import dynamo

    return dynamo.run(problem, problem.mods.pending, variant, new)
