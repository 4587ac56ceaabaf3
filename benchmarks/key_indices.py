"""Queries that each choose some keys. No kernel in PyTorch does that, so there is no reference."""

from benchmarks.harness import sets, timed
from benchmarks.harness.suite import unit


class ForwardGpu(timed.Timed):
    version = "1"
    grid = sets.CHOSEN_FORWARD_GPU
    params = grid.axes

    @unit("bytes")
    def track_peak_memory(self, case: str, variant: str) -> int | None:
        return self.checked(case, variant).peak_bytes


class BackwardGpu(ForwardGpu):
    version = "1"
    grid = sets.CHOSEN_BACKWARD_GPU
    params = grid.axes


class TrainingGpu(ForwardGpu):
    version = "1"
    grid = sets.CHOSEN_TRAINING_GPU
    params = grid.axes


class DecodeGpu(ForwardGpu):
    version = "1"
    grid = sets.CHOSEN_DECODE_GPU
    params = grid.axes
