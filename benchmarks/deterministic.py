"""The backward pass with `deterministic=True`, beside the same variant's default one."""

from benchmarks.harness import sets, timed
from benchmarks.harness.suite import Samples, samples, unit


class Gpu(timed.OnGpu):
    version = "1"
    grid = sets.DETERMINISTIC_GPU
    params = grid.axes

    @unit("time / the default backward's")
    def track_ratio_to_default(self, case: str, variant: str) -> Samples:
        return samples(self.timing(case, variant).baseline_ratios())
