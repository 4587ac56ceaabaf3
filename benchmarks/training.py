"""The forward pass and then the backward pass, as in a training step."""

from benchmarks.harness import sets, timed


class Gpu(timed.OnGpu):
    version = "1"
    grid = sets.TRAINING_GPU
    params = grid.axes


class Cpu(timed.OnCpu):
    version = "1"
    grid = sets.TRAINING_CPU
    params = grid.axes
