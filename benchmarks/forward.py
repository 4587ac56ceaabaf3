"""The forward pass: time, accuracy and memory of each variant and peer."""

from benchmarks.harness import sets, timed


class Gpu(timed.OnGpu):
    # Raise it when the method changes: asv then sets the older results aside.
    version = "1"
    grid = sets.FORWARD_GPU
    params = grid.axes


class Cpu(timed.OnCpu):
    version = "1"
    grid = sets.FORWARD_CPU
    params = grid.axes


class SplitKvGpu(timed.OnGpu):
    """The kernel for few queries, on whole sequences."""

    version = "1"
    grid = sets.GRIDS["forward.SplitKvGpu"]
    params = grid.axes
