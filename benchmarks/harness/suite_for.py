"""Finds the suite that can time a case, for commands that take any case by name."""

from benchmarks.harness.cache_cases import CacheCase
from benchmarks.harness.cases import Pass, case_named
from benchmarks.harness.dtypes import ITEMSIZE

_MODULES = {Pass.FORWARD: "forward", Pass.BACKWARD: "backward", Pass.BOTH: "training"}


def suite_for(case_name: str, pass_: Pass, device: str) -> str:
    """As in "forward.Gpu". Raises ValueError, with the reason, for a bad name or a pass that the case lacks.

    The suite takes any variant or peer, and the case need not be on its axes. It has the readings of every
    timed suite: seconds, the ratio to the case's reference, error and, on a GPU, peak memory.
    """
    case, kind = case_named(case_name), "Gpu" if device == "cuda" else "Cpu"
    if isinstance(case, CacheCase):
        if pass_ is not Pass.FORWARD:
            raise ValueError(f"{case_name} has only a forward pass: a call on a cache has no gradients")
        return f"decode.{kind}" if case.is_limited_by_memory else f"append.{kind}"
    if pass_ is Pass.FORWARD and case.dropout_p:
        raise ValueError(f"{case_name} is timed only with gradients, whose check reads dropout's mask")
    if pass_ is not Pass.FORWARD and ITEMSIZE[case.dtype] == 1:
        raise ValueError(f"{case_name} has only a forward pass: fp8 has no gradients")
    if pass_ is not Pass.FORWARD and case.out_dtype not in (None, case.dtype):
        raise ValueError(f"{case_name} is timed only forward, since its output has another dtype")
    return f"{_MODULES[pass_]}.{kind}"
