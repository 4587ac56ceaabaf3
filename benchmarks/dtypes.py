"""The forward pass from and to other dtypes, beside the same variant in bf16."""

from benchmarks.harness import sets, timed
from benchmarks.harness.suite import Samples, samples, unit


class Fp8Gpu(timed.OnGpu):
    version = "1"
    grid = sets.FP8_GPU
    params = grid.axes

    @unit("time / the same in bf16")
    def track_ratio_to_bf16(self, case: str, variant: str) -> Samples:
        return samples(self.timing(case, variant).baseline_ratios())


class PairsGpu(Fp8Gpu):
    version = "1"
    grid = sets.DTYPE_PAIRS_GPU
    params = grid.axes


class Cpu(timed.OnCpu):
    version = "1"
    grid = sets.DTYPES_CPU
    params = grid.axes

    @unit("time / the same in bf16")
    def track_ratio_to_bf16(self, case: str, variant: str) -> Samples:
        return samples(self.timing(case, variant).baseline_ratios())
