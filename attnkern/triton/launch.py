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
SIZE_PARAMETERS = (
    "heads",
    "all_heads",
    "tiles_per_head",
    "pairs",
    "sorted_heads",
    "group",
    "seq_q",
    "seq_k",
    "left",
    "right",
)
# Tiles that each program takes from the sorted heads. More would end more evenly, but share less of the L2 cache.
_SORTED_LAPS = 2
_REGISTERS = 1 << 16  # of a multiprocessor, handed to each thread in eights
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


def block_width(dim: int) -> int:
    """The narrowest power of two that holds a head dim and that the tensor cores take."""
    return max(16, 1 << (dim - 1).bit_length())


def register_limit(warps: int) -> int:
    """The most registers a thread may have if a multiprocessor is to hold this many warps."""
    return min(255, _REGISTERS // (32 * warps) // 8 * 8)


def deal_tiles(problem: Problem, rows: int, resident: int, *, persistent: bool) -> tuple[int, dict[str, int | None]]:
    """How many programs to launch, and the SIZE_PARAMETERS. The card runs `resident` programs at a time."""
    tiles_per_head = math.ceil(problem.seq_q / rows)
    all_heads = problem.batch * problem.heads
    tiles = all_heads * tiles_per_head
    fewest, most = sorted(problem.keys_seen_at_ends)
    pairs = sorted_heads = 0
    if most > 2 * fewest and tiles_per_head > 1:
        sorted_heads = min(all_heads, math.ceil(_SORTED_LAPS * resident / tiles_per_head))
        pairs = (all_heads - sorted_heads) * tiles_per_head // 2 if persistent else 0
    right = problem.seq_q if problem.right is None else problem.right
    schedule = (problem.heads, all_heads, tiles_per_head, pairs, sorted_heads)
    sizes = (*schedule, problem.group, problem.seq_q, problem.seq_k, problem.left, right)
    return min(tiles, resident) if persistent else tiles, dict(zip(SIZE_PARAMETERS, sizes, strict=True))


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
