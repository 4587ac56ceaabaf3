"""The batches that an engine makes, beside the peers that engines run."""

from benchmarks.harness import sets, timed
from benchmarks.harness.suite import Samples, unit


class Gpu(timed.OnGpu):
    """The reference reads the same keys packed: it is in every PyTorch, and FlashAttention-3 is not."""

    version = "1"
    grid = sets.SERVING_GPU
    params = grid.axes

    @unit("time / FlashAttention-2's")
    def track_ratio(self, case: str, variant: str) -> Samples:
        return super().track_ratio(case, variant)


class LatentGpu(timed.Timed):
    """MLA, which no reference takes."""

    version = "1"
    grid = sets.SERVING_LATENT_GPU
    params = grid.axes
