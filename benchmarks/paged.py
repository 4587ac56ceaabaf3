"""Decode, prefill and both in one batch on shuffled pages, beside the same on a contiguous cache."""

from benchmarks.harness import sets, timed
from benchmarks.harness.suite import Samples, samples, unit


class Gpu(timed.OnGpu):
    version = "1"
    grid = sets.PAGED_GPU
    params = grid.axes

    @unit("time / the reference's")
    def track_ratio(self, case: str, variant: str) -> Samples:
        return super().track_ratio(case, variant)

    @unit("time / the contiguous cache's")
    def track_ratio_to_contiguous(self, case: str, variant: str) -> Samples:
        return samples(self.timing(case, variant).baseline_ratios())


class Cpu(timed.OnCpu):
    version = "1"
    grid = sets.PAGED_CPU
    params = grid.axes

    @unit("time / the contiguous cache's")
    def track_ratio_to_contiguous(self, case: str, variant: str) -> Samples:
        return samples(self.timing(case, variant).baseline_ratios())
