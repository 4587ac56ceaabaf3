"""A kernel with its arguments, and the arguments that every forward kernel takes."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnkern.problem import Problem
from attnkern.triton.card import INTERPRETED
from attnkern.triton.device.scoring import Scoring

# Triton would compile again for a value of 1 and for multiples of 16. Inside a tuple it always does.
SIZE_PARAMETERS = ("heads", "tiles_per_head", "tiles", "paired", "group", "seq_q", "seq_k", "left", "right")
# Outside this range, scale * log2(e) could leave the normal numbers of float32.
_FOLDABLE_SCALES = (1e-30, 1e30)


class Launch(NamedTuple):
    """Ready to run, or to be compiled for a card that is not there."""

    kernel: triton.JITFunction
    programs: int
    arguments: dict[str, Any]
    out: Tensor  # may be a view of wider rows
    lse: Tensor

    def run(self) -> None:
        self.kernel[(self.programs,)](**self.arguments)

    def compile(self) -> triton.compiler.CompiledKernel:
        return self.kernel.run(grid=(self.programs,), warmup=True, **self.arguments)


def deal_tiles(problem: Problem, rows: int, resident: int | None) -> tuple[int, dict[str, int | None]]:
    """How many programs to launch, and the SIZE_PARAMETERS. With `resident` None, each tile gets its own program."""
    seq_q, seq_k = problem.seq_q, problem.seq_k
    right = seq_q if problem.right is None else problem.right
    tiles_per_head = math.ceil(seq_q / rows)
    tiles = problem.batch * problem.heads * tiles_per_head
    programs = min(tiles, resident or tiles)
    first_row_keys = min(seq_k, seq_k - seq_q + right + 1)
    last_row_keys = seq_k if problem.left is None else min(seq_k, problem.left + 1)
    uneven = max(first_row_keys, last_row_keys) > 2 * min(first_row_keys, last_row_keys)
    paired = int(uneven and tiles > programs and tiles_per_head > 1)
    sizes = (problem.heads, tiles_per_head, tiles, paired, problem.group, seq_q, seq_k, problem.left, right)
    return programs, dict(zip(SIZE_PARAMETERS, sizes, strict=True))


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
