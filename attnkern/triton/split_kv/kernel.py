"""The kernel that attends one tile of rows to one split of a request's keys."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from attnkern.triton.common.load_store import Pointers, load_tile, locate_rows
from attnkern.triton.common.mask import Band, position, seen_keys, sees
from attnkern.triton.common.mma import float16_magnitude, pv_mma, qk_mma, widen
from attnkern.triton.common.mods import KernelMods, any_pairs, modify_pairs
from attnkern.triton.common.paged_kv import Cache, PageTable, page_poison
from attnkern.triton.common.scoring import Scoring, load_descale, load_slope, load_value_descale, scale_and_cap, unit_of
from attnkern.triton.common.sequences import Offsets, Sequence, Tile, divide, exceeds_mods, first_statistic
from attnkern.triton.common.softmax import finish, store_stats, update_row_max, weigh
from attnkern.triton.runtime.arguments import REQUEST_PARAMETERS
from attnkern.triton.split_kv.scheduler import (
    Rows,
    Splitting,
    count_splits,
    find_slot,
    partial_index,
    rows_at,
    sequence_at,
)

SHARED_PARAMETERS = (*REQUEST_PARAMETERS, "kv_heads", "group", "left", *Splitting._fields)


@triton.jit(do_not_specialize=(*SHARED_PARAMETERS, "right", "m_programs", "longest", "covered_q", "covered_k"))
def split_kv_forward(
    q: Pointers,
    q_tail: "Pointers | None",  # the columns past a power of two. With `qv`, all those of q and k
    k: Pointers,
    k_tail: "Pointers | None",
    v: "Pointers | None",  # None if it is `k`
    out: Pointers,
    lse: tl.tensor,
    stats: "tl.tensor | None",
    partial_out: tl.tensor,
    partial_stats: tl.tensor,
    scoring: Scoring,
    mods: "KernelMods | None",
    cache: "Cache | None",
    table: "PageTable | None",
    cu_seqlens_q: "tl.tensor | None",
    stride_q: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    sequences: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    left: "tl.tensor | None",
    splits: tl.tensor,
    least_blocks: tl.tensor,
    most_queries: tl.tensor,
    shared_slots: tl.tensor,
    right: tl.tensor,
    m_programs: tl.tensor,  # programs that share a request's tiles of rows
    longest: tl.tensor,  # A request with more queries is left to another kernel
    covered_q: "tl.tensor | None",
    covered_k: "tl.tensor | None",
    BLOCK_N: tl.constexpr,
    EARLY_COMBINE: tl.constexpr,
) -> None:
    SKIPS: tl.constexpr = mods is not None and mods.has_mask
    if EARLY_COMBINE:
        gdc_launch_dependents()
    # Neighbours read the same keys, and then the other heads of the same tokens.
    rest, m_program = divide(tl.program_id(0), m_programs)
    place, kv_head = divide(rest, kv_heads)
    offsets = Offsets(cu_seqlens_q, stride_q, seq_q, sequences)
    splitting = Splitting(splits, least_blocks, most_queries, shared_slots)
    slots, split = find_slot(splitting, cache, offsets, left, place)
    sequence = sequence_at(cache, offsets, slots.entry, seq_k, left)
    own_splits = count_splits(splitting, slots, sequence, BLOCK_N)
    if (split >= own_splits) | (sequence.queries.length > longest):
        return
    band = Band(sequence.queries.length, sequence.keys.length, left, right)
    descale, v_descale = load_descale(scoring, sequence, kv_head), load_value_descale(scoring, sequence, kv_head)
    down, across = tl.arange(0, q.block_rows), tl.arange(0, BLOCK_N)
    # Around a loop, even of one step, the compiler works out far more before the first load.
    for step in range(
        1 if cu_seqlens_q is None else tl.cdiv(tl.cdiv(band.seq_q * group, q.block_rows) - m_program, m_programs)
    ):
        row = (m_program + step * m_programs) * q.block_rows
        rows = rows_at(sequence, kv_head, group, row + down)
        queries = _load_queries(q, sequence, rows)
        query_tails = queries if q_tail is None else _load_queries(q_tail, sequence, rows)
        if queries.dtype.is_bf16() and k.base.dtype.element_ty.is_fp8():
            # Narrowing the queries once costs less than widening every key beyond float16.
            magnitude = tl.maximum(float16_magnitude(queries), float16_magnitude(query_tails))[:, None]
            queries, query_tails = (queries / magnitude).to(tl.float16), (query_tails / magnitude).to(tl.float16)
        else:
            magnitude = 1.0
        slopes = load_slope(scoring, sequence, rows.head)
        row_max = tl.full([q.block_rows], float("-inf"), tl.float32)
        # Under 64 rows each warp has its own keys, and summing a row would make them synchronise in every block.
        row_sums = tl.zeros([q.block_rows, BLOCK_N if q.block_rows < 64 else 1], tl.float32)
        acc = tl.zeros([q.block_rows, out.block_dim], tl.float32)
        first, end = seen_keys(band, row // group, (row + q.block_rows - 1) // group)
        first_block = split if left is None else split + first // BLOCK_N // own_splits * own_splits
        end_block = tl.cdiv(end, BLOCK_N)
        for run in range(tl.cdiv(end_block - first_block, RUN * own_splits) if SKIPS else 1):
            blocks = (first_block + run * RUN * own_splits, end_block, own_splits)
            if SKIPS:
                marks, count = mark_blocks(mods, sequence, band, rows, blocks, BLOCK_N)
            for block in range(0 if SKIPS else first_block, count if SKIPS else end_block, 1 if SKIPS else own_splits):
                if SKIPS:
                    bit, marks = take_mark(marks)
                key = (blocks[0] + bit * own_splits if SKIPS else block) * BLOCK_N
                keys = load_tile(k, sequence.keys, kv_head, key, table)
                scores = qk_mma(queries, keys)
                if q_tail is not None:
                    scores = qk_mma(query_tails, load_tile(k_tail, sequence.keys, kv_head, key, table), scores)
                scores = scale_and_cap(scores * magnitude, scoring, descale)
                if scoring.slopes is not None:
                    distances = tl.abs(position(band, rows.query)[:, None] - (key + across)[None, :])
                    scores -= slopes[:, None] * distances.to(tl.float32)
                if mods is not None:
                    pairs = any_pairs(mods, sequence, rows.head[:, None], rows.query[:, None], (key + across)[None, :])
                    scores = modify_pairs(scores, mods, pairs)
                scores = tl.where(sees(band, rows.query, key + across), scores, float("-inf"))
                row_max, exponent, rescale = update_row_max(scores, row_max, unit_of(scoring, descale), scoring.boost)
                weights = weigh(scores, exponent)
                row_sums = row_sums * rescale[:, None] + (
                    weights if q.block_rows < 64 else tl.sum(weights, 1, keep_dims=True)
                )
                values = keys if v is None else load_tile(v, sequence.keys, kv_head, key, table)
                acc = pv_mma(weights, values, acc, rescale, queries.dtype)
        row_sum = tl.sum(row_sums, 1) * page_poison(table, sequence.keys, split, own_splits)
        if covered_q is not None:
            is_too_long = exceeds_mods(band.seq_q, sequence.keys.start + band.seq_k, covered_q, covered_k)
            row_sum = tl.where(is_too_long, float("nan"), row_sum)
        if own_splits == 1:
            write_rows(
                out,
                lse,
                stats,
                scoring,
                sequence,
                rows,
                kv_head,
                kv_heads * group,
                seq_q,
                v_descale,
                (row_max, row_sum, acc),
            )
        else:
            index = partial_index(slots.first + split, kv_head, kv_heads, row + down, most_queries * group)
            tl.store(partial_stats + 2 * index, row_max, rows.inside)
            tl.store(partial_stats + 2 * index + 1, row_sum, rows.inside)
            sums = partial_out + index[:, None] * out.block_dim + tl.arange(0, out.block_dim)[None, :]
            tl.store(sums, acc, rows.inside[:, None])


@triton.jit
def _load_queries(q: Pointers, sequence: Sequence, rows: Rows) -> tl.tensor:
    """Memory is the limit, so fp8 tensor cores would gain nothing for their rounding."""
    span = sequence.queries
    addresses, inside = locate_rows(q, span.batch, span.start + rows.query, rows.head, rows.inside)
    queries = tl.load(addresses, inside, other=0.0)
    return widen(queries, tl.float16 if queries.dtype.is_fp8() else queries.dtype)


RUN = tl.constexpr(31)  # blocks, each with a bit of an int32


@triton.jit
def mark_blocks(
    mods: KernelMods, sequence: Sequence, band: Band, rows: Rows, blocks: tl.tuple, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A bit for each block of a run in which a row sees a key, and how many are set. `blocks` is a range."""
    first, end, step = blocks
    marks = tl.zeros([rows.query.shape[0], BLOCK_N], tl.int32)
    for bit in range(tl.minimum(tl.cdiv(end - first, step), RUN)):
        keys = (first + tl.cast(bit, tl.int32) * step) * BLOCK_N + tl.arange(0, BLOCK_N)
        pairs = any_pairs(mods, sequence, rows.head[:, None], rows.query[:, None], keys[None, :])
        is_seen = sees(band, rows.query, keys) & rows.inside[:, None]
        for clause in tl.static_range(mods.clause_count):
            is_seen &= mods.mask(pairs, mods.captured, clause)
        marks |= is_seen.to(tl.int32) << bit
    marks = tl.reduce_or(tl.reduce_or(marks, 1), 0)
    return marks, tl.sum((marks >> tl.arange(0, 32)) & 1)


@triton.jit
def take_mark(marks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The number of the lowest bit, and the other bits."""
    lowest = marks & -marks
    return (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127, marks ^ lowest


@triton.jit
def write_rows(
    out: Pointers,
    lse: tl.tensor,
    stats: "tl.tensor | None",
    scoring: Scoring,
    sequence: Sequence,
    rows: Rows,
    kv_head: tl.tensor,
    heads: tl.tensor,
    seq_q: tl.tensor,
    v_descale: tl.tensor,  # loaded early, or the last step would wait for memory
    state: tl.tuple,
) -> None:
    row_max, row_sum, acc = state
    tile = Tile(sequence, rows.head, rows.query)
    factor, row_lse = finish(row_max, row_sum, scoring, tile, kv_head, v_descale)
    queries = sequence.queries
    addresses, inside = locate_rows(out, queries.batch, queries.start + rows.query, rows.head, rows.inside)
    tl.store(addresses, (acc * factor[:, None]).to(out.base.dtype.element_ty), inside)
    first_row = first_statistic(queries, rows.head, heads, seq_q)
    tl.store(lse + first_row + rows.query, row_lse, rows.inside)
    if stats is not None:
        store_stats(stats + 2 * (first_row + rows.query), rows.inside, row_max, row_sum, scoring, tile)
