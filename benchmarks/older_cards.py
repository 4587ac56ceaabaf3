"""The kernels for sm_80 beside FlashAttention-2, which is `mma.sync` code too. A newer card stands in for that one."""

from benchmarks.harness import sets, timed
from benchmarks.harness.suite import Samples, unit


class ForwardGpu(timed.OnGpu):
    version = "1"
    grid = sets.GRIDS["older_cards.ForwardGpu"]
    params = grid.axes

    @unit("time / FlashAttention-2's")
    def track_ratio(self, case: str, variant: str) -> Samples:
        return super().track_ratio(case, variant)


class BackwardGpu(ForwardGpu):
    version = "1"
    grid = sets.GRIDS["older_cards.BackwardGpu"]
    params = grid.axes
