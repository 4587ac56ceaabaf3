"""Many queries a request on a longer contiguous cache, and calls that write to it."""

from benchmarks.harness import sets, timed
from benchmarks.harness.suite import Samples, unit


class Gpu(timed.OnGpu):
    version = "1"
    grid = sets.APPEND_GPU
    params = grid.axes

    @unit("time / the reference's")
    def track_ratio(self, case: str, variant: str) -> Samples:
        return super().track_ratio(case, variant)


class Cpu(timed.OnCpu):
    version = "1"
    grid = sets.APPEND_CPU
    params = grid.axes


class Fp16Gpu(Gpu):
    version = "1"
    grid = sets.GRIDS["append.Fp16Gpu"]
    params = grid.axes
