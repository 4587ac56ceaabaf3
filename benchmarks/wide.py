"""Head dims above 256, which neither cuDNN nor FlashAttention takes."""

from benchmarks.harness import sets, timed
from benchmarks.harness.suite import Samples, unit


class ForwardGpu(timed.OnGpu):
    version = "1"
    grid = sets.WIDE_FORWARD_GPU
    params = grid.axes

    @unit("time / memory-efficient SDPA's")
    def track_ratio(self, case: str, variant: str) -> Samples:
        return super().track_ratio(case, variant)


class BackwardGpu(ForwardGpu):
    version = "1"
    grid = sets.WIDE_BACKWARD_GPU
    params = grid.axes
