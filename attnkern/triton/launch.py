"""Kernels with their arguments, and the arguments that every attention kernel takes."""

import functools
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnkern import dropout, replay
from attnkern.problem import Problem
from attnkern.triton import direct
from attnkern.triton._compat import COMPILE_OPTIONS, INTERPRETED
from attnkern.triton.device.dropout import Dropout
from attnkern.triton.device.scoring import LEAST_UNIT, PerHead, Scoring
from attnkern.triton.mods.analysis import divisor_in_scale
from attnkern.triton.tuning import PortableSettings

_REGISTERS = 1 << 16  # of a multiprocessor, handed to each thread in eights
_FOLDABLE_SCALES = (LEAST_UNIT.value, 1 / LEAST_UNIT.value)
# The largest weight is then 256, and e4m3 reaches 448.
_FP8_BOOST = 8

Results = TypeVar("Results")


class Launch(NamedTuple):
    """Ready to run, or to be compiled for a card that is not there."""

    kernel: triton.JITFunction
    programs: int
    arguments: dict[str, Any]
    then: Callable[[], None] | None = None  # called once it is launched

    def run(self) -> None:
        if not (INTERPRETED or direct.this_thread.has_context):
            direct.bind_context()
        if replay.is_recording():
            replay.as_one_step(self._launcher(), *(self.arguments[name] for name in self.kernel.arg_names))
        else:
            self.kernel[(self.programs,)](**COMPILE_OPTIONS, **self.arguments)
        if self.then is not None:
            replay.as_one_step(self.then)

    def compile(self) -> triton.compiler.CompiledKernel:
        return self.kernel.run(grid=(self.programs,), warmup=True, **COMPILE_OPTIONS, **self.arguments)

    def _launcher(self) -> Callable[..., None]:
        return self.kernel[(self.programs,)] if INTERPRETED else direct.launcher(self.compile(), self.programs)


class Plan(NamedTuple, Generic[Results]):
    launches: tuple[Launch, ...]
    collect: Callable[[], Results]  # called after them

    def run(self, on_device_of: Tensor) -> Results:
        # Triton launches on the current device, whichever one the tensors are on.
        with torch.cuda.device_of(on_device_of):
            for launch in self.launches:
                launch.run()
        return self.collect()


def block_width(dim: int, least: int = 16) -> int:
    """The narrowest power of two that holds a head dim and that the tensor cores take."""
    return max(least, 1 << (dim - 1).bit_length())


@functools.cache
def column_parts(columns: int, least: int = 16) -> tuple[int, ...]:
    """The one or two powers of two that cover the columns with the least padding."""
    main = block_width(columns, least) // 2
    tail = block_width(columns - main, least)
    return (main, tail) if main >= 64 and tail < main else (2 * main,)


def least_width(problem: Problem) -> int:
    """A step of the tensor cores takes 32 bytes of a row."""
    return 32 if problem.k.itemsize == 1 else 16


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


def _folds_scale(problem: Problem) -> bool:
    return not problem.changes_scores and _FOLDABLE_SCALES[0] < problem.scale < _FOLDABLE_SCALES[1]


def score_unit(problem: Problem) -> float:
    """See `Scoring`."""
    return problem.scale if _folds_scale(problem) else 1.0


def scoring_of(problem: Problem, *, fp8_weights: bool = False) -> Scoring:
    slopes, sinks = problem.alibi_slopes, problem.sinks
    plain = _folds_scale(problem)
    return Scoring(
        unit=score_unit(problem),
        scale=None if plain else problem.scale / divisor_in_scale(problem),
        softcap=problem.softcap,
        slopes=per_head(slopes),
        sinks=sinks,
        sink_stride=None if sinks is None else sinks.stride(0),
        q_descale=per_head(problem.q_descale),
        k_descale=per_head(problem.k_descale),
        v_descale=per_head(problem.v_descale),
        fast_tanh=tl.constexpr(problem.q.dtype != torch.float32 and not INTERPRETED),
        boost=tl.constexpr(_FP8_BOOST if fp8_weights else 0),
    )


def per_head(tensor: Tensor | None) -> PerHead | None:
    return None if tensor is None else PerHead(tensor, *tensor.stride())


def dropout_of(problem: Problem) -> Dropout | None:
    if problem.dropout_seed is None:
        return None
    return Dropout(problem.dropout_seed, dropout.threshold(problem.dropout_p), 1 / (1 - problem.dropout_p))
