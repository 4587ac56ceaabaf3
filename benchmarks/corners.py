"""Calls off the main grids: float32, tiny windows, a learned bias, dropout, dense masks, long rows and few heads."""

from benchmarks.harness import sets, timed
from benchmarks.harness.suite import Samples, unit


class ForwardGpu(timed.OnGpu):
    version = "1"
    grid = sets.GRIDS["corners.ForwardGpu"]
    params = grid.axes

    @unit("time / SDPA's")
    def track_ratio(self, case: str, variant: str) -> Samples:
        return super().track_ratio(case, variant)


class TrainingGpu(ForwardGpu):
    version = "1"
    grid = sets.GRIDS["corners.TrainingGpu"]
    params = grid.axes


class InferenceGpu(ForwardGpu):
    version = "1"
    grid = sets.GRIDS["corners.InferenceGpu"]
    params = grid.axes
