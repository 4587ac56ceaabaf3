"""The host's part of splitting keys: the grid, the partials, and the `Work` that describes them. It reads no length."""

import math
from typing import NamedTuple

import torch
import triton.language as tl

from attnkern.problem import Problem
from attnkern.semantics.offsets import covered_lengths
from attnkern.triton.common.chunks import count_chunks
from attnkern.triton.common.primitives import encode_int
from attnkern.triton.config import invariant
from attnkern.triton.runtime.arguments import cache_of
from attnkern.triton.runtime.launch import Card
from attnkern.triton.runtime.tensors import block_width, least_width
from attnkern.triton.scheduler.partials import EXTRA_COLUMNS
from attnkern.triton.scheduler.stream_k import PADDED_FROM
from attnkern.triton.scheduler.work import Sizes, Work

# With `deterministic=True` nothing but a tile's own length may decide its splits.
FIXED_SPLITS, _FIXED_LEAST_KEYS = 16, 512
# With `invariant=True`, for the results of chunks. A program that runs out of them does less than its share.
_CHUNK_BYTES = 256 << 20
# With fewer, too many programs would be left over from the last gang.
_LEAST_GANGS = 16
# Equal splits are kept if the longest is at most this many times a share, plus the blocks that Stream-K takes to start.
_SLACK = 1.1


class Kernel(NamedTuple):
    """What the scheduler must know of the kernel that takes the splits."""

    block_m: int
    block_n: int
    resident: int  # programs on an SM
    enough: int  # programs on each that keep the card busy
    gang: int  # the most programs in one
    least_blocks: int  # for which a program is worth starting
    overhead_blocks: int  # as long as it takes to start and end a tile
    start_blocks: int  # as long as Stream-K takes to find the first
    combine_blocks: int  # as long as it takes to write splits and combine them
    half_cost: float = 1  # of a tile with at most half its rows
    gathers: bool = True  # Otherwise TMA loads the keys
    rounds_shares: bool = False  # up to whole tiles, where those are alike and that costs less than splits would


class Layout(NamedTuple):
    work: Work
    programs: int
    is_split: bool  # whether any tile can be


def equal_splits(tiles: int, enough: int, resident: int) -> int:
    """The fewest that give four fifths of enough programs, or else the most that are resident."""
    splits = max(1, enough // tiles)
    return splits if 5 * splits * tiles >= 4 * enough else max(1, resident // tiles)


def layout_for(problem: Problem, card: Card, kernel: Kernel, *, short_only: bool = False) -> Layout:
    resident = card.sms * kernel.resident
    queries = min(problem.seq_q, problem.short_queries) if short_only else problem.seq_q
    keys = problem.seq_k if problem.left is None else min(problem.seq_k, problem.left + queries + kernel.block_n)
    least_blocks, most_splits = _limits(problem, kernel, keys, resident)
    per_head = math.ceil(min(queries, max(1, problem.longest_q)) * problem.group / kernel.block_m)
    tiles = max(1, problem.sequences * problem.kv_heads * per_head)
    gang = min(kernel.gang, 1 << (max(1, resident // _LEAST_GANGS).bit_length() - 1))
    most_tiles = _most_tiles(problem, kernel, gang)

    width, slot_rows = block_width(problem.dim_v, least_width(problem)), min(kernel.block_m, queries * problem.group)
    slots = most_splits if problem.has_fixed_splits else 2
    if chunk := invariant.chunk_blocks(problem, card):
        # A window's first and last keys may each lie in a chunk that it does not fill.
        chunks = min(count_chunks(problem.seq_k, chunk * kernel.block_n), keys // (chunk * kernel.block_n) + 2)
        # With shares of any size, Stream-K spreads the chunks over all the programs.
        least_blocks, most_splits = 1, min(problem.num_splits or resident, chunks)
        slot_bytes = max(1, slot_rows) * (width + EXTRA_COLUMNS.value) * torch.float32.itemsize
        slots = min(chunks, max(slots, _CHUNK_BYTES // (resident * slot_bytes)))

    may_be_equal = not (problem.has_fixed_splits or short_only) and problem.sequences > 0
    splits = _settled_splits(problem, card, kernel, (tiles, keys, most_splits)) if may_be_equal else 0
    has_stream_k = bool(splits == 0)
    if has_stream_k:
        programs = min(resident // gang, math.ceil(most_tiles * most_splits / gang)) * gang
        splits = min(programs // tiles, most_splits) if may_be_equal else 0
    else:
        programs, most_splits, slots = tiles * splits, splits, slots if chunk else 1
    is_split = bool(most_splits > 1)
    shape = (programs * (1 + slots * slot_rows) if is_split else 1, width + EXTRA_COLUMNS.value)

    offsets = (problem.cu_seqlens_q, problem.cu_seqlens_k)
    stride_q, stride_k = (0 if tensor is None else tensor.stride(0) for tensor in offsets)
    covered_q, covered_k = covered_lengths(problem)
    sizes = Sizes(
        stride_q=stride_q,
        stride_k=stride_k,
        seq_q=problem.seq_q,
        seq_k=problem.seq_k,
        sequences=problem.sequences,
        kv_heads=problem.kv_heads,
        left=problem.left or 0,
        right=problem.seq_q if problem.right is None else problem.right,
        covered_q=covered_q,
        covered_k=covered_k,
        short=problem.short_queries,
        least_blocks=least_blocks,
        slot_rows=slot_rows,
        tiles_per_head=per_head,
        splits=splits,
        spare=kernel.start_blocks * kernel.block_n,
        gang=gang,
        most_splits=most_splits,
        overhead=kernel.overhead_blocks * kernel.block_n,
        half_block=round(kernel.half_cost * kernel.block_n),
    )
    # The shares may reach past the last tile.
    is_wide = has_stream_k and (most_tiles + 2 * programs) * (problem.seq_k + 8 * kernel.block_n) >= 2**30
    constants = {
        "group": int(problem.group),
        "tile_queries": max(1, kernel.block_m // int(problem.group)),
        "block_m": kernel.block_m,
        "block_n": kernel.block_n,
        "width": width,
        "is_wide": bool(is_wide),
        "has_window": problem.left is not None,
        # Outside a cache, mods count the keys from the start of their span.
        "starts_at_window": not chunk and (problem.is_cached or (kernel.gathers and problem.mods is None)),
        "has_mods": problem.mods is not None,
        "is_short_only": short_only,
        "is_one_tile": bool(queries * problem.group <= kernel.block_m and (short_only or not problem.is_packed)),
        "is_fixed": problem.has_fixed_splits,
        "chunk": chunk,
        "interleaves": problem.has_mask,
        "has_equal_splits": bool(may_be_equal),
        "has_stream_k": has_stream_k,
        "rounding": kernel.combine_blocks if kernel.rounds_shares else 0,
    }
    work = Work(
        cache_of(problem),
        *offsets,
        partials=problem.q.new_empty(shape, dtype=torch.float32),
        sizes=Sizes(*map(encode_int, sizes)),
        slots=encode_int(slots) if chunk else None,
        share=_SLACK * problem.kv_heads / resident,
        **{name: tl.constexpr(value) for name, value in constants.items()},
    )
    return Layout(work, programs, is_split)


def _limits(problem: Problem, kernel: Kernel, keys: int, resident: int) -> tuple[int, int]:
    """The fewest blocks in a split, and the most splits of a tile."""
    least_blocks, most_splits = kernel.least_blocks, problem.num_splits or resident
    if problem.has_fixed_splits:
        least_blocks = 1 if problem.num_splits else math.ceil(_FIXED_LEAST_KEYS / kernel.block_n)
        most_splits = min(problem.num_splits or FIXED_SPLITS, FIXED_SPLITS)
    return least_blocks, min(most_splits, math.ceil(keys / (least_blocks * kernel.block_n)))


def _settled_splits(problem: Problem, card: Card, kernel: Kernel, counts: tuple[int, int, int]) -> int:
    """Of every tile, where no lengths could repay the survey, and otherwise 0."""
    if problem.is_packed:
        return 0
    tiles, keys, most_splits = counts
    enough, resident = card.sms * kernel.enough, card.sms * kernel.resident
    splits = min(equal_splits(tiles, enough, resident), most_splits)
    is_alike = not problem.is_cached or problem.sequences == 1
    is_one_full_wave = tiles <= resident and (5 * tiles * splits >= 4 * enough or splits == most_splits)
    # Even the longest split may end before Stream-K has started and, unlike whole tiles, combined.
    spare = kernel.start_blocks + (kernel.combine_blocks if splits == 1 else 0)
    return splits if (is_alike and is_one_full_wave) or keys <= splits * spare * kernel.block_n else 0


def _most_tiles(problem: Problem, kernel: Kernel, gang: int) -> int:
    """With those that pad requests to whole gangs."""
    if problem.is_packed:
        tiles = (problem.seq_q * problem.group // kernel.block_m + problem.sequences + 2) * problem.kv_heads
    else:
        tiles = problem.sequences * problem.kv_heads * math.ceil(problem.seq_q * problem.group / kernel.block_m)
    return tiles + tiles // PADDED_FROM.value
