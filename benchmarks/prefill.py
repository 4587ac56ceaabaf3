"""Further grids of whole sequences, most from public benchmark suites. Only the `full` set measures them."""

from benchmarks.harness import sets, timed
from benchmarks.harness.suite import Samples, unit


class OddGpu(timed.OnGpu):
    """Lengths that fill no tile."""

    version = "1"
    grid = sets.GRIDS["prefill.OddGpu"]
    params = grid.axes


class ConstantForwardGpu(timed.OnGpu):
    """The same number of tokens in ever longer sequences."""

    version = "1"
    grid = sets.GRIDS["prefill.ConstantForwardGpu"]
    params = grid.axes


class ConstantBackwardGpu(timed.OnGpu):
    version = "1"
    grid = sets.GRIDS["prefill.ConstantBackwardGpu"]
    params = grid.axes


class LlmForwardGpu(timed.OnGpu):
    """Prompts of about a thousand tokens in ever larger batches."""

    version = "1"
    grid = sets.GRIDS["prefill.LlmForwardGpu"]
    params = grid.axes


class LlmBackwardGpu(timed.OnGpu):
    version = "1"
    grid = sets.GRIDS["prefill.LlmBackwardGpu"]
    params = grid.axes


class ModelsForwardGpu(timed.OnGpu):
    """The heads of six models."""

    version = "1"
    grid = sets.GRIDS["prefill.ModelsForwardGpu"]
    params = grid.axes


class ModelsBackwardGpu(timed.OnGpu):
    version = "1"
    grid = sets.GRIDS["prefill.ModelsBackwardGpu"]
    params = grid.axes


class BetweenForwardGpu(timed.OnGpu):
    """Lengths, batches and heads between those of the other grids."""

    version = "1"
    grid = sets.GRIDS["prefill.BetweenForwardGpu"]
    params = grid.axes


class BetweenBackwardGpu(timed.OnGpu):
    version = "1"
    grid = sets.GRIDS["prefill.BetweenBackwardGpu"]
    params = grid.axes


class DtypesGpu(timed.OnGpu):
    """Each pair of dtypes at each head dim, causal or not, with fixed or variable lengths."""

    version = "1"
    grid = sets.GRIDS["prefill.DtypesGpu"]
    params = grid.axes

    @unit("time / the reference's")
    def track_ratio(self, case: str, variant: str) -> Samples:
        return super().track_ratio(case, variant)


class DiffusionGpu(DtypesGpu):
    """Head dims 40, 80 and 160."""

    version = "1"
    grid = sets.GRIDS["prefill.DiffusionGpu"]
    params = grid.axes
