"""One or four queries a request, on a contiguous cache."""

from benchmarks.harness import sets, timed
from benchmarks.harness.suite import Samples, samples, unit


class Gpu(timed.OnGpu):
    version = "1"
    grid = sets.DECODE_GPU
    params = grid.axes


class Cpu(timed.OnCpu):
    version = "1"
    grid = sets.DECODE_CPU
    params = grid.axes


class DimsGpu(timed.OnGpu):
    """Head dims 64 and 256."""

    version = "1"
    grid = sets.DECODE_DIMS_GPU
    params = grid.axes


class Fp8Gpu(timed.OnGpu):
    """bf16 queries on an fp8 cache."""

    version = "1"
    grid = sets.DECODE_FP8_GPU
    params = grid.axes

    @unit("time / the bf16 cache's")
    def track_ratio_to_bf16(self, case: str, variant: str) -> Samples:
        return samples(self.timing(case, variant).baseline_ratios())


class Fp8Cpu(timed.OnCpu):
    version = "1"
    grid = sets.DECODE_FP8_CPU
    params = grid.axes

    @unit("time / the bf16 cache's")
    def track_ratio_to_bf16(self, case: str, variant: str) -> Samples:
        return samples(self.timing(case, variant).baseline_ratios())


class BandwidthGpu(timed.OnGpu):
    """Beside a copy that moves as many bytes."""

    version = "1"
    grid = sets.DECODE_BANDWIDTH_GPU
    params = grid.axes

    @unit("time / a copy's")
    def track_ratio_to_copy(self, case: str, variant: str) -> Samples:
        return samples(self.timing(case, variant).copy_ratios())


class Fp16Gpu(timed.OnGpu):
    version = "1"
    grid = sets.GRIDS["decode.Fp16Gpu"]
    params = grid.axes
