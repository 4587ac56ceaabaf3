"""Masks and score functions, given as plain callables, beside PyTorch's compiled FlexAttention."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask

from benchmarks.harness import checks, measure, sets, timed, timer
from benchmarks.harness.cases import MOD_CASES, Case, Pass
from benchmarks.harness.inputs import Inputs, document_ids, document_mask, make_inputs, make_output_gradient
from benchmarks.harness.passes import make_call
from benchmarks.harness.peers import compiled_flex
from benchmarks.harness.suite import Samples, samples, unit

# Two CUDA events cannot tell less apart.
_RESOLUTION_SECONDS = 0.5e-6
# Tokens in the row. At 16384, a point with compiled `create_block_mask` was not ready after four minutes.
_LONGEST_WITH_REFERENCE = 8192
_spare_ids = itertools.count(1)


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
        return samples(self.timing(case, variant).baseline_ratios())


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
        prepare_build(MOD_CASES[case], variant, "cuda")

    @unit("seconds")
    def track_build_seconds(self, case: str, variant: str) -> Samples:
        return samples(build_timing(MOD_CASES[case], variant, "cuda").seconds)

    @unit("time / compiled create_block_mask's")
    def track_ratio(self, case: str, variant: str) -> Samples:
        return samples(build_timing(MOD_CASES[case], variant, "cuda").ratios())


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
        return extra_bytes(MOD_CASES[case], variant, Pass.FORWARD)

    @unit("bytes")
    def track_training_memory(self, case: str, variant: str) -> int:
        return extra_bytes(MOD_CASES[case], variant, Pass.BOTH)


@functools.cache
def prepare_build(case: Case, variant: str, device: str) -> None:
    for call in _calls(case, variant, device).values():
        call()
    narrow, inputs, _ = _changeable(case, device)
    checks.gradient_error(narrow, variant, inputs)


@functools.cache
def build_timing(case: Case, variant: str, device: str) -> measure.Timing:
    """A training step whose mask has changed, less one whose mask has not, beside compiled `create_block_mask`.

    Both sides list the blocks for both passes.
    """
    prepare_build(case, variant, device)
    samples = timer.side_by_side(_calls(case, variant, device), device=device, head_start=timer.FOR_AUTOGRAD)
    steps = zip(samples["changed"], samples["unchanged"], strict=True)
    seconds = [max(changed - unchanged, _RESOLUTION_SECONDS) for changed, unchanged in steps]
    return measure.Timing(seconds, samples.get("reference"), None, None)


def _changeable(case: Case, device: str) -> tuple[Case, Inputs, Tensor]:
    """One head, which needs the same lists and little other work, and a captured number on which no pair depends."""
    narrow = replace(case, batch=case.batch if case.has_documents else 1, heads=1, kv_heads=1)
    inputs, count = make_inputs(narrow, device), torch.zeros((), dtype=torch.int32, device=device)
    mask_mod = inputs.options["mask_mod"]
    # Unless it meets an index, the number is compared while tracing, and only the unchanging answer is captured.
    inputs.options["mask_mod"] = lambda b, h, q_idx, kv_idx: mask_mod(b, h, q_idx, kv_idx) & (q_idx + count >= 0)
    return narrow, inputs, count


def _calls(case: Case, variant: str, device: str) -> dict[str, timer.Call]:
    _, inputs, count = _changeable(case, device)
    step, length = make_call(variant, inputs, Pass.BOTH), inputs.q.shape[1]

    def after_adding(increment: int) -> Callable[[], Any]:
        return lambda: (count.add_(increment), step())

    def reference() -> Any:
        return compiled_flex.compiled(create_block_mask)(inputs.options["mask_mod"], None, None, length, length, device)

    steps = {"changed": after_adding(1), "unchanged": after_adding(0)}
    return steps | {"reference": reference} if length <= _LONGEST_WITH_REFERENCE else steps


@functools.cache
def extra_bytes(case: Case, variant: str, pass_: Pass) -> int:
    """The peak of the first call with a document mask, beyond its inputs and results."""
    inputs = make_inputs(case, "cuda")
    ids = document_ids(case, inputs.q.device)
    # Ids of a new size are a new mask, whatever this process has met before.
    inputs.options["mask_mod"] = document_mask(torch.cat([ids, ids[: next(_spare_ids)]]))
    call = make_call(variant, inputs, pass_)
    results = [make_output_gradient(inputs)] + ([] if pass_ is Pass.FORWARD else [inputs.q, inputs.k, inputs.v])
    extra = measure.peak_bytes(call) - sum(tensor.nbytes for tensor in results)
    (checks.output_error if pass_ is Pass.FORWARD else checks.gradient_error)(case, variant, inputs)
    return extra
