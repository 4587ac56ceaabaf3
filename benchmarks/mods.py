"""Masks and score functions, given as plain callables, beside PyTorch's compiled FlexAttention."""

from benchmarks.harness import block_lists, sets, timed
from benchmarks.harness.cases import MOD_CASES, Pass
from benchmarks.harness.suite import Samples, samples, unit


class ForwardGpu(timed.OnGpu):
    version = "1"
    grid = sets.MODS_FORWARD_GPU
    params = grid.axes
    timeout = 300

    @unit("time / compiled FlexAttention's")
    def track_ratio(self, case: str, variant: str) -> Samples:
        return super().track_ratio(case, variant)


class BackwardGpu(ForwardGpu):
    version = "1"
    grid = sets.MODS_BACKWARD_GPU
    params = grid.axes


class CausalForwardGpu(timed.Timed):
    """Causal attention written as a `mask_mod`."""

    version = "1"
    grid = sets.CAUSAL_MOD_FORWARD_GPU
    params = grid.axes

    @unit("time / that with causal=True")
    def track_ratio_to_built_in(self, case: str, variant: str) -> Samples:
        return samples(self.timing(case, variant).twin_ratios())


class CausalBackwardGpu(CausalForwardGpu):
    version = "1"
    grid = sets.CAUSAL_MOD_BACKWARD_GPU
    params = grid.axes


class PagedGpu(timed.OnGpu):
    """Whole sequences on shuffled pages, which FlexAttention reads through a mask."""

    version = "1"
    grid = sets.MODS_PAGED_GPU
    params = grid.axes


class PagedBackwardGpu(ForwardGpu):
    """A cache has no gradients, so here every variant reads the pages through a mask."""

    version = "1"
    grid = sets.GRIDS["mods.PagedBackwardGpu"]
    params = grid.axes


class Cpu(timed.OnCpu):
    version = "1"
    grid = sets.MODS_CPU
    params = grid.axes


class BuildGpu:
    """Listing the blocks of a mask that has changed."""

    version = "1"
    params = sets.MODS_BUILD_GPU.axes
    param_names = ("case", "variant")
    timeout = 300

    def prepare(self, case: str, variant: str) -> None:
        block_lists.prepare(MOD_CASES[case], variant, "cuda")

    @unit("seconds")
    def track_build_seconds(self, case: str, variant: str) -> Samples:
        return samples(block_lists.timing(MOD_CASES[case], variant, "cuda").seconds)

    @unit("time / compiled create_block_mask's")
    def track_ratio(self, case: str, variant: str) -> Samples:
        return samples(block_lists.timing(MOD_CASES[case], variant, "cuda").ratios())


class MemoryGpu:
    """What the first call with a document mask allocates beyond its inputs and results."""

    version = "1"
    params = sets.MODS_MEMORY_GPU.axes
    param_names = ("case", "variant")
    timeout = 300

    def prepare(self, case: str, variant: str) -> None:
        self.track_forward_memory(case, variant)
        self.track_training_memory(case, variant)

    @unit("bytes")
    def track_forward_memory(self, case: str, variant: str) -> int:
        return block_lists.extra_bytes(MOD_CASES[case], variant, Pass.FORWARD)

    @unit("bytes")
    def track_training_memory(self, case: str, variant: str) -> int:
        return block_lists.extra_bytes(MOD_CASES[case], variant, Pass.BOTH)
