"""Gives a kernel its `KernelMods`, with the block lists of the mask and the launches that bring those up to date."""

import functools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from attnkern.mods.ir.builder import Builder
from attnkern.mods.ir.program import Program
from attnkern.mods.ir.traced import kind_at
from attnkern.problem import Problem
from attnkern.replay import looked_up
from attnkern.semantics.offsets import covered_lengths
from attnkern.triton.block_sparse import reuse
from attnkern.triton.block_sparse.build import list_blocks
from attnkern.triton.block_sparse.device import FIRST_ROW, Lists
from attnkern.triton.block_sparse.reuse import watch
from attnkern.triton.codegen.functions import Lowered, index_function, lower
from attnkern.triton.common.mods import KernelMods
from attnkern.triton.common.primitives import encode_int
from attnkern.triton.runtime.arguments import leaves_short_requests
from attnkern.triton.runtime.launch import Card, Launch, register_limit
from attnkern.triton.scheduler.host import SIZE_PARAMETERS, TileSchedule

# Beyond this, comparing the tensors with a snapshot costs about as much as building the lists.
MAX_WATCHED_BYTES = 8 << 20
# Larger lists are not built, and every block is then masked. Their indices must fit 32 bits when encoded.
MAX_LIST_SIZE = 1 << 28
_RESIDENT = 8
# Where a grid alone is read, a tile is little work.
_GRID_RESIDENT, _GRID_WARPS = 32, 2
_PAIRS_OF_A_WARP = 1024


class Listed(NamedTuple):
    mods: KernelMods | None
    launches: tuple[Launch, ...]  # They follow the schedule's preparation
    overlaps: bool = False  # whether the kernel is to be launched with `launch_pdl`


class Shape(NamedTuple):
    """Of the lists. The fields after the first are those of `Lists`."""

    rows: int
    capacity: int
    width: int
    sequence_stride: int
    head_stride: int


_WITHOUT_MODS = Listed(None, ())


def listed_mods(
    problem: Problem,
    card: Card,
    schedule: TileSchedule,
    rows: int,
    keys: int,
    *,
    of_keys: bool = False,
    ordered: bool = False,
    marks_only: bool = False,
    waits: bool = False,
) -> Listed:
    """For a kernel with blocks of `rows` queries and `keys` keys, whose tiles are those of `schedule`.

    With `ordered`, lists of key tiles also serve `write_order`. With `marks_only`, the partial blocks of a grid
    get every clause, and the kernel itself decides what to do in them. A kernel that `waits` calls `gdc_wait` before it
    reads memory. Where tensors are watched it can then start early, beside two launches that mostly find nothing to do.
    """
    if problem.mods is None:
        return _WITHOUT_MODS
    lowered = lower(problem, rows, keys, keys_down=of_keys)
    if (mask := lowered.traced.mask) is None:
        return Listed(lowered.mods, ())
    down, across = (keys, rows) if of_keys else (rows, keys)
    shape = _shape(problem, mask, down, across, of_keys, ordered)
    lengths = (problem.cu_seqlens_q, problem.cu_seqlens_k, problem.cache_seqlens, problem.cache_leftpad)
    watched = [*(lowered.traced.tensors[slot] for slot in mask.slots), *(t for t in lengths if t is not None)]
    # Reading a grid takes no longer than comparing it with a snapshot.
    has_function = problem.mods.mask is not None
    key = _key(problem, watched, mask, shape, down, across, of_keys) if has_function else None
    found = None if key is None else looked_up(reuse.find, key, problem.q.device)
    size = FIRST_ROW.value + shape.rows * shape.width
    lists = found.lists if found else problem.q.new_empty(size, dtype=torch.int32)
    use = found or (None if key is None else reuse.begin(key, lists, watched))
    mods = lowered.mods._replace(lists=Lists(lists, *map(encode_int, shape[1:])))
    if found and not watched:
        return Listed(mods, ())

    overlaps = waits and key is not None and bool(watched)
    launches = [watch(watched, use.snapshots, lists, use.call, overlaps)] if use and watched else []
    arguments = {
        "mods": mods,
        "call": found.call if found else 0,
        **{name: schedule.arguments[name] for name in (*SIZE_PARAMETERS, "metadata")},
        "DOWN": down,
        "ACROSS": across,
        "PACKED": problem.is_packed,
        **_grid_arguments(lowered, down, across, of_keys),
        "HAS_FUNCTION": has_function,
        "MARKS_PARTIAL": has_function or marks_only,
        "HAS_ORDER": ordered,
        "OVERLAPS": overlaps,
        "launch_pdl": overlaps,
        "num_warps": min(16, max(4, down * across // _PAIRS_OF_A_WARP)) if has_function else _GRID_WARPS,
        "num_stages": 1,
    }
    if has_function and problem.mods.grid is not None:
        # Left to itself, ptxas gives this kernel half as many, and spills.
        arguments["maxnreg"] = register_limit(arguments["num_warps"])
    for counts_order in (False, True) if ordered else (False,):
        programs = min(schedule.tiles, (_RESIDENT if has_function else _GRID_RESIDENT) * card.sms)
        launches.append(Launch(list_blocks, programs, {**arguments, "COUNTS_ORDER": counts_order}))
    if marks_only or (of_keys and not has_function and _lists_whole_blocks(problem, shape, rows, keys)):
        # Even a branch that is never taken costs registers. A forward kernel needs it for its empty tiles.
        mods = mods._replace(clause_count=tl.constexpr(0))
    if use:
        launches[-1] = launches[-1]._replace(then=use.keep)
    return Listed(mods, tuple(launches), overlaps)


def _shape(problem: Problem, mask: Program, down: int, across: int, of_keys: bool, ordered: bool) -> Shape:
    longest_k = problem.seq_k if problem.cu_seqlens_k is None else problem.max_seqlen_k
    tokens, longest = (problem.seq_k, problem.longest_q) if of_keys else (problem.seq_q, longest_k)
    if problem.is_packed:
        sequence_stride, rows = 1, tokens // down + problem.sequences
    else:
        tiles = math.ceil(tokens / down)
        differs = problem.is_cached or "b" in mask.inputs
        sequence_stride, rows = (tiles, tiles * problem.sequences) if differs else (0, tiles)
    head_stride, rows = (rows, rows * problem.heads) if "h" in mask.inputs else (0, rows)
    capacity = math.ceil(longest / across)
    width = 1 + capacity * (2 if ordered else 1)
    if rows * width > MAX_LIST_SIZE:
        return Shape(0, 0, 0, 0, 0)
    return Shape(rows, capacity, width, sequence_stride, head_stride)


def _lists_whole_blocks(problem: Problem, shape: Shape, rows: int, keys: int) -> bool:
    """Whether every sequence has lists, and each of their blocks lies within one of the grid."""
    assert problem.mods is not None and problem.mods.grid is not None
    grid = problem.mods.grid
    return shape.rows > 0 and not problem.is_packed and grid.rows % rows == grid.keys % keys == 0


def _key(problem: Problem, watched: list[Tensor], *settings: Hashable) -> Hashable | None:
    """All that the lists depend on but the values of the watched tensors. None if they are never kept."""
    if sum(tensor.numel() * tensor.itemsize for tensor in watched) > MAX_WATCHED_BYTES:
        return None
    band = (problem.seq_q, problem.seq_k, problem.left, problem.right)
    untiled = problem.short_queries if leaves_short_requests(problem) else 0
    layout = (problem.is_packed, problem.is_cached, problem.seq_new, untiled, covered_lengths(problem))
    return settings, band, layout, tuple((tensor.shape, tensor.dtype) for tensor in watched)


def _grid_arguments(lowered: Lowered, down: int, across: int, of_keys: bool) -> dict[str, Any]:
    if (grid := lowered.traced.grid) is None:
        return {"KIND": None, "GRID_STEPS": None, "SAMPLES": None}
    context, program = lowered.context, _kind(len(lowered.traced.tensors) - 1, grid.query_input, grid.rows, grid.keys)
    # Its indices span many blocks, so they have no tile in common.
    kind = index_function(program, context._replace(rows=0, keys=0))
    steps = (grid.keys, grid.rows) if of_keys else (grid.rows, grid.keys)
    samples = tuple(_samples(side, step, context.is_cached) for side, step in zip((down, across), steps, strict=True))
    return {"KIND": kind, "GRID_STEPS": steps, "SAMPLES": samples}


def _samples(side: int, step: int, starts_anywhere: bool) -> int:
    """The most blocks of the grid that one of the lists overlaps, along one axis."""
    is_aligned = not starts_anywhere and 0 in (side % step, step % side)
    return math.ceil(side / step) if is_aligned else math.ceil((side - 1) / step) + 1


@functools.lru_cache(64)
def _kind(slot: int, query_input: str, rows: int, keys: int) -> Program:
    """Reads the grid. An axis of one serves every sequence or head, since indices are clamped."""
    builder = Builder()
    b, h = (builder.step(name, torch.int32) for name in ("b", "h"))
    return builder.program(kind_at(builder, slot, [b, h], query_input, rows, keys))
