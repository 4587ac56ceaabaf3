"""Blocks of keys that are chosen anew for each call, beside compiled FlexAttention and beside no mask at all.

Every time includes the listing of the blocks.
"""

from benchmarks.harness import sets, timed
from benchmarks.harness.suite import Samples, samples, unit


class ForwardGpu(timed.OnGpu):
    version = "1"
    grid = sets.BLOCKS_FORWARD_GPU
    params = grid.axes
    timeout = 300

    @unit("time / compiled FlexAttention's")
    def track_ratio(self, case: str, variant: str) -> Samples:
        return super().track_ratio(case, variant)

    @unit("time / that of as many FLOPs over all blocks")
    def track_ratio_to_all_blocks(self, case: str, variant: str) -> Samples:
        return samples(self.timing(case, variant).baseline_ratios())


class TrainingGpu(ForwardGpu):
    version = "1"
    grid = sets.BLOCKS_TRAINING_GPU
    params = grid.axes
