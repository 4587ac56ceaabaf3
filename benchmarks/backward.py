"""The backward pass alone: all that `torch.autograd.grad` runs on a retained graph."""

from benchmarks.harness import sets, timed


class Gpu(timed.OnGpu):
    version = "1"
    grid = sets.BACKWARD_GPU
    params = grid.axes


class Cpu(timed.OnCpu):
    version = "1"
    grid = sets.BACKWARD_CPU
    params = grid.axes
