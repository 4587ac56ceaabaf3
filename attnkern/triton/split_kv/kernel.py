"""The kernel for short requests. Each program attends tiles of rows to its splits of their keys."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from attnkern.triton._compat import INTERPRETED
from attnkern.triton.common.chunks import SUM_COLUMNS, block_sums, loaded_keys, row_sum_of, starts_chunk
from attnkern.triton.common.load_store import Pointers, load_tile, locate_rows
from attnkern.triton.common.mask import Band, position, sees
from attnkern.triton.common.mma import float16_magnitude, pv_mma, qk_mma, widen
from attnkern.triton.common.mods import KernelMods, any_pairs, modify_pairs
from attnkern.triton.common.paged_kv import PageTable, page_poison
from attnkern.triton.common.scoring import Scoring, load_descale, load_slope, load_value_descale, scale_and_cap, unit_of
from attnkern.triton.common.sequences import Rows, Sequence, rows_at
from attnkern.triton.common.softmax import add_split, no_keys, update_row_max, weigh
from attnkern.triton.scheduler.partials import row_at, store_statistics
from attnkern.triton.scheduler.splits import for_each_split
from attnkern.triton.scheduler.work import CONTINUED, WHOLE, Split, Work, block_of, slot_of
from attnkern.triton.split_kv.combine import RESULT_PARAMETERS, Results, write_rows

# Requests that the scheduler reads at a time. The interpreter scans element by element.
_LANES = tl.constexpr(4 if INTERPRETED else 128)
_RUN = tl.constexpr(31)  # blocks, each with a bit of an int32


class Params(NamedTuple):
    q: Pointers
    q_tail: Pointers | None  # the columns past a power of two. With `qv`, all those of q and k
    k: Pointers
    k_tail: Pointers | None
    v: Pointers | None  # None if it is `k`
    results: Results
    scoring: Scoring
    mods: KernelMods | None
    table: PageTable | None
    left: tl.tensor | None
    right: tl.tensor
    work: Work
    block_m: tl.constexpr
    block_n: tl.constexpr
    warp_keys: tl.constexpr


@triton.jit(do_not_specialize=(*RESULT_PARAMETERS, "left", "right"))
def split_kv_forward(
    q: Pointers,
    q_tail: "Pointers | None",
    k: Pointers,
    k_tail: "Pointers | None",
    v: "Pointers | None",
    out: Pointers,
    lse: "tl.tensor | None",
    stats: "tl.tensor | None",
    max_scores: "tl.tensor | None",
    heads: tl.tensor,
    group: tl.tensor,
    seq_q: tl.tensor,
    scoring: Scoring,
    mods: "KernelMods | None",
    table: "PageTable | None",
    left: "tl.tensor | None",
    right: tl.tensor,
    work: Work,
    WARP_KEYS: tl.constexpr,  # that all the warps take in one MMA each
    OVERLAPS: tl.constexpr,  # with the kernel after it
) -> None:
    if OVERLAPS:
        gdc_launch_dependents()
    for_each_split(
        work,
        tl.arange(0, _LANES),
        _attend,
        Params(
            q,
            q_tail,
            k,
            k_tail,
            v,
            Results(out, lse, stats, max_scores, heads, group, seq_q, work.width),
            scoring,
            mods,
            table,
            left,
            right,
            work,
            work.block_m,
            work.block_n,
            WARP_KEYS,
        ),
        no_keys(work.block_m, work.width),
    )


@triton.jit
def _attend(params: Params, split: Split, so_far: tl.tuple) -> tl.tuple:
    """With fixed splits, `so_far` is the sum of those that this one continues."""
    sequence, kv_head = split.sequence, split.kv_head
    down = tl.arange(0, params.block_m)
    rows = rows_at(sequence, kv_head, params.work.group, split.row + down)
    descale = load_descale(params.scoring, sequence, kv_head)
    v_descale = load_value_descale(params.scoring, sequence, kv_head)
    state = _softmax_over(params, split, rows, descale)
    if params.work.is_fixed:
        state = add_split(so_far, state, unit_of(params.scoring, descale))
        so_far = state
        if split.slot != CONTINUED:
            so_far = no_keys(params.block_m, params.results.width)
    if split.slot == WHOLE:
        write_rows(params.results, params.scoring, sequence, rows, kv_head, v_descale, state)
    elif params.work.chunk:
        _store_split(params, slot_of(params.work, split, split.first_block + split.stop - 1), rows, state)
    elif split.slot != CONTINUED:
        _store_split(params, split.slot, rows, state)
    return so_far


@triton.jit
def _store_split(params: Params, slot: tl.tensor, rows: Rows, state: tl.tuple) -> None:
    own = slot + tl.arange(0, params.block_m)
    store_statistics(params.work.partials, own, rows.inside, params.results.width, *state[:2])
    starts = row_at(params.work.partials, own, params.results.width)
    tl.store(starts[:, None] + tl.arange(0, params.results.width)[None, :], state[2], rows.inside[:, None])


@triton.jit
def _softmax_over(params: Params, split: Split, rows: Rows, descale: tl.tensor) -> tl.tuple:
    """The row max, the row sum and the weighted values."""
    BLOCK_M: tl.constexpr = params.block_m
    BLOCK_N: tl.constexpr = params.block_n
    CHUNK: tl.constexpr = params.work.chunk
    SKIPS: tl.constexpr = params.mods is not None and params.mods.has_mask
    sequence, kv_head, across = split.sequence, split.kv_head, tl.arange(0, BLOCK_N)
    band = Band(sequence.queries.length, sequence.keys.length, params.left, params.right)
    queries = _load_queries(params.q, sequence, rows)
    query_tails = queries if params.q_tail is None else _load_queries(params.q_tail, sequence, rows)
    # This also brings the page ids near, while the queries are on their way.
    portion = (split.start, split.stop, split.blocks)
    loaded, skipped = loaded_keys(sequence, params.left, params.k.may_start_early)
    poison = sequence.poison * page_poison(params.table, loaded, tl.arange(0, _LANES), portion)
    if queries.dtype.is_bf16() and params.k.base.dtype.element_ty.is_fp8():
        # Narrowing the queries once costs less than widening every key beyond float16.
        magnitude = tl.maximum(float16_magnitude(queries), float16_magnitude(query_tails))[:, None]
        queries, query_tails = (queries / magnitude).to(tl.float16), (query_tails / magnitude).to(tl.float16)
    else:
        magnitude = 1.0
    slopes = load_slope(params.scoring, sequence, rows.head)
    row_max, _, acc = no_keys(BLOCK_M, params.results.width)
    # Under 64 rows each warp has its own keys, and summing a row would make them synchronise in every block.
    SUMS: tl.constexpr = SUM_COLUMNS if CHUNK else min(BLOCK_N, params.warp_keys) if BLOCK_M < 64 else 1
    row_sums = tl.zeros([BLOCK_M, SUMS], tl.float32)
    total = no_keys(BLOCK_M, params.results.width)
    for run in range(split.start if SKIPS else 0, split.stop if SKIPS else 1, _RUN):
        if SKIPS:
            marks, count = _mark_blocks(params, params.mods, split, band, rows, run)
        for step in range(0 if SKIPS else split.start, count if SKIPS else split.stop):
            if SKIPS:
                bit, marks = _take_mark(marks)
            block = block_of(params.work, split, run + bit if SKIPS else step)
            if CHUNK and (step > split.start) & starts_chunk(block, CHUNK):
                chunk = (row_max, row_sum_of(row_sums), acc)
                if split.start == 0:
                    total = add_split(total, chunk, unit_of(params.scoring, descale))
                else:
                    _store_split(params, slot_of(params.work, split, block - 1), rows, chunk)
                row_max, _, acc = no_keys(BLOCK_M, params.results.width)
                row_sums = tl.zeros_like(row_sums)
            key = block * BLOCK_N
            keys = load_tile(params.k, loaded, kv_head, key - skipped, params.table)
            scores = qk_mma(queries, keys, None, params.q_tail is not None)
            if params.q_tail is not None:
                scores = qk_mma(
                    query_tails, load_tile(params.k_tail, loaded, kv_head, key - skipped, params.table), scores
                )
            scores = scale_and_cap(scores * magnitude, params.scoring, descale)
            if params.scoring.slopes is not None:
                distances = tl.abs(position(band, rows.query)[:, None] - (key + across)[None, :])
                scores -= slopes[:, None] * distances.to(tl.float32)
            if params.mods is not None:
                columns = (key + across)[None, :]
                pairs = any_pairs(params.mods, sequence, rows.head[:, None], rows.query[:, None], columns)
                scores = modify_pairs(scores, params.mods, pairs)
            scores = tl.where(sees(band, rows.query, key + across), scores, float("-inf"))
            row_max, exponent, rescale = update_row_max(scores, row_max, unit_of(params.scoring, descale), 0)
            weights = weigh(scores, exponent)
            row_sums *= rescale[:, None]
            row_sums += block_sums(weights) if CHUNK else tl.sum(weights.reshape(BLOCK_M, BLOCK_N // SUMS, SUMS), 1)
            values = keys if params.v is None else load_tile(params.v, loaded, kv_head, key - skipped, params.table)
            acc = pv_mma(weights, values, acc, rescale, queries.dtype)
    if CHUNK:
        return add_split(total, (row_max, row_sum_of(row_sums) * poison, acc), unit_of(params.scoring, descale))
    else:
        return row_max, tl.sum(row_sums, 1) * poison, acc


@triton.jit
def _load_queries(q: Pointers, sequence: Sequence, rows: Rows) -> tl.tensor:
    """Memory is the limit, so fp8 tensor cores would gain nothing for their rounding."""
    span = sequence.queries
    addresses, inside = locate_rows(q, span.batch, span.start + rows.query, rows.head, rows.inside)
    queries = tl.load(addresses, inside, other=0.0)
    return widen(queries, tl.float16 if queries.dtype.is_fp8() else queries.dtype)


@triton.jit
def _mark_blocks(
    params: Params, mods: KernelMods, split: Split, band: Band, rows: Rows, first: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A bit for each of the split's steps from `first` on in whose block a row sees a key, and how many are set."""
    BLOCK_N: tl.constexpr = params.block_n
    marks = tl.zeros([rows.query.shape[0], BLOCK_N], tl.int32)
    # Unrolled, the loads of several blocks are on their way at once.
    for bit in tl.range(tl.minimum(split.stop - first, _RUN), loop_unroll_factor=8):
        keys = block_of(params.work, split, first + tl.cast(bit, tl.int32)) * BLOCK_N + tl.arange(0, BLOCK_N)
        pairs = any_pairs(mods, split.sequence, rows.head[:, None], rows.query[:, None], keys[None, :])
        is_seen = sees(band, rows.query, keys) & rows.inside[:, None]
        for clause in tl.static_range(mods.clause_count):
            is_seen &= mods.mask(pairs, mods.captured, clause)
        marks |= is_seen.to(tl.int32) << bit
    marks = tl.reduce_or(tl.reduce_or(marks, 1), 0)
    return marks, tl.sum((marks >> tl.arange(0, 32)) & 1)


@triton.jit
def _take_mark(marks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The number of the lowest bit, and the other bits."""
    lowest = marks & -marks
    return (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127, marks ^ lowest
