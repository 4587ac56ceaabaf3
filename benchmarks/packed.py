"""Packed documents of uneven lengths, beside the same variant on a dense batch of their mean length."""

from benchmarks.harness import sets, timed
from benchmarks.harness.suite import Samples, samples, unit


class ForwardGpu(timed.OnGpu):
    version = "1"
    grid = sets.PACKED_FORWARD_GPU
    params = grid.axes

    @unit("time / FlashAttention-2's")
    def track_ratio(self, case: str, variant: str) -> Samples:
        return super().track_ratio(case, variant)

    @unit("time a FLOP / the dense batch's")
    def track_ratio_to_dense(self, case: str, variant: str) -> Samples:
        return samples(self.timing(case, variant).baseline_ratios())


class BackwardGpu(ForwardGpu):
    version = "1"
    grid = sets.PACKED_BACKWARD_GPU
    params = grid.axes


class ForwardCpu(timed.OnCpu):
    version = "1"
    grid = sets.PACKED_FORWARD_CPU
    params = grid.axes

    @unit("time a FLOP / the dense batch's")
    def track_ratio_to_dense(self, case: str, variant: str) -> Samples:
        return samples(self.timing(case, variant).baseline_ratios())


class BackwardCpu(ForwardCpu):
    version = "1"
    grid = sets.PACKED_BACKWARD_CPU
    params = grid.axes


class Fp16ForwardGpu(timed.OnGpu):
    """In fp16, and without the dense batch."""

    version = "1"
    grid = sets.GRIDS["packed.Fp16ForwardGpu"]
    params = grid.axes

    @unit("time / FlashAttention-2's")
    def track_ratio(self, case: str, variant: str) -> Samples:
        return super().track_ratio(case, variant)


class Fp16BackwardGpu(Fp16ForwardGpu):
    version = "1"
    grid = sets.GRIDS["packed.Fp16BackwardGpu"]
    params = grid.axes
