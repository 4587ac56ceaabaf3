"""What `invariant=True` costs, beside the same call by default."""

from benchmarks.harness import sets, timed
from benchmarks.harness.suite import Samples, samples, unit


class PrefillGpu(timed.Timed):
    version = "1"
    grid = sets.GRIDS["invariant.PrefillGpu"]
    params = grid.axes

    @unit("time / the default's")
    def track_ratio_to_default(self, case: str, variant: str) -> Samples:
        return samples(self.timing(case, variant).baseline_ratios())


class TrainingGpu(PrefillGpu):
    version = "1"
    grid = sets.GRIDS["invariant.TrainingGpu"]
    params = grid.axes


class CachedGpu(PrefillGpu):
    version = "1"
    grid = sets.GRIDS["invariant.CachedGpu"]
    params = grid.axes
