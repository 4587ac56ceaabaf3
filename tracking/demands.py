"""What preparing a point asks of the machine, so that the pool can share the points out."""

from benchmarks.harness.cache_cases import CacheCase
from benchmarks.harness.cases import CASES, Pass
from benchmarks.harness.sets import GRIDS
from tracking.messages import Point

_BYTES_PER_ELEMENT = 2
# How many times q, k, v and the output are held. A backward pass adds their gradients and float32 accumulators.
_FORWARD_COPIES, _BACKWARD_COPIES = 2, 6
_GRADIENT_CHECK_BYTES = 3 << 30
_CACHE_CHECK_BYTES = 2 << 30
_BLOCK_MASK_BYTES = 1 << 30


def team(point: Point) -> tuple[str, ...]:
    """Points of one team share compilations or checks, and other teams can be prepared meanwhile."""
    case = CASES[point.case]
    if isinstance(case, CacheCase):
        # Heads and queries decide the kernel, and there are too many shapes for one worker to build cuDNN's plans.
        return point.variant, f"{max(case.queries)} queries of {case.heads} heads on {case.kv_heads}"
    if case.mod is not None:
        # FlexAttention is compiled for each case, once for all variants, and our kernels for each mod.
        return point.case.rpartition("-")[0], "lists" if GRIDS[point.suite].pass_ is Pass.BOTH else "passes"
    if GRIDS[point.suite].pass_ is Pass.FORWARD and not case.is_packed:
        return (point.variant,)
    # A backward kernel is slow to compile, and so is cuDNN's plan for each shape: one grid is enough for a worker.
    return point.variant, point.case.rpartition("-")[0]


def gpu_bytes(point: Point) -> int:
    """A generous estimate of the most that the point holds on the card."""
    case = CASES[point.case]
    if isinstance(case, CacheCase):
        # An fp8 tensor is drawn in 16 bits first.
        largest = case.for_reference.bytes_held
        return largest + _FORWARD_COPIES * case.bytes_held + _CACHE_CHECK_BYTES
    tensors = case.elements * _BYTES_PER_ELEMENT
    if GRIDS[point.suite].pass_ is Pass.FORWARD:
        return _FORWARD_COPIES * tensors + (0 if case.mod is None else _BLOCK_MASK_BYTES)
    return _BACKWARD_COPIES * tensors + _GRADIENT_CHECK_BYTES
