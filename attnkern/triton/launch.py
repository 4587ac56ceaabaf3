"""Kernels with their arguments, and the arguments that every attention kernel takes."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import triton
import triton.language as tl

from attnkern import dropout
from attnkern.problem import Problem
from attnkern.triton.card import INTERPRETED
from attnkern.triton.device.dropout import Dropout
from attnkern.triton.device.scoring import Scoring
from attnkern.triton.tuning import PortableSettings

_REGISTERS = 1 << 16  # of a multiprocessor, handed to each thread in eights
# Outside this range, scale * log2(e) could leave the normal numbers of float32.
_FOLDABLE_SCALES = (1e-30, 1e30)

Results = TypeVar("Results")


class Launch(NamedTuple):
    """Ready to run, or to be compiled for a card that is not there."""

    kernel: triton.JITFunction
    programs: int
    arguments: dict[str, Any]

    def run(self) -> None:
        self.kernel[(self.programs,)](**self.arguments)

    def compile(self) -> triton.compiler.CompiledKernel:
        return self.kernel.run(grid=(self.programs,), warmup=True, **self.arguments)


class Plan(NamedTuple, Generic[Results]):
    launches: tuple[Launch, ...]
    collect: Callable[[], Results]  # called after them


def block_width(dim: int) -> int:
    """The narrowest power of two that holds a head dim and that the tensor cores take."""
    return max(16, 1 << (dim - 1).bit_length())


def register_limit(warps: int) -> int:
    """The most registers a thread may have if a multiprocessor is to hold this many warps."""
    return min(255, _REGISTERS // (32 * warps) // 8 * 8)


def settings_arguments(settings: PortableSettings, *, persistent: bool) -> dict[str, int | None]:
    return {
        "ROWS": settings.rows,
        "KEYS": settings.keys,
        "PERSISTENT": persistent,
        "num_warps": settings.warps,
        "num_stages": settings.stages,
        "maxnreg": register_limit(settings.resident * settings.warps) if persistent else None,
    }


def scoring_of(problem: Problem) -> Scoring:
    slopes, sinks = problem.alibi_slopes, problem.sinks
    plain = problem.softcap is None and slopes is None and _FOLDABLE_SCALES[0] < problem.scale < _FOLDABLE_SCALES[1]
    return Scoring(
        unit=problem.scale if plain else 1.0,
        scale=None if plain else problem.scale,
        softcap=problem.softcap,
        slopes=slopes,
        slope_batch_stride=None if slopes is None else slopes.stride(0),
        slope_head_stride=None if slopes is None else slopes.stride(1),
        sinks=sinks,
        sink_stride=None if sinks is None else sinks.stride(0),
        fast_tanh=tl.constexpr(problem.q.dtype != torch.float32 and not INTERPRETED),
    )


def dropout_of(problem: Problem) -> Dropout | None:
    if problem.dropout_seed is None:
        return None
    return Dropout(problem.dropout_seed, dropout.threshold(problem.dropout_p), 1 / (1 - problem.dropout_p))
