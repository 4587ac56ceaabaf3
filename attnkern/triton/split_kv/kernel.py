"""The kernel that attends one tile of rows to one part of a request's keys."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from attnkern.triton.common.load_store import Pointers, load_tile, locate_rows
from attnkern.triton.common.mask import Band, position, seen_keys, sees
from attnkern.triton.common.mma import float16_magnitude, score_product, value_product, widen
from attnkern.triton.common.mods import Mods, any_pairs, modify_pairs
from attnkern.triton.common.paged_kv import Cache, PageTable, page_poison
from attnkern.triton.common.scoring import Scoring, load_descale, load_slope, load_value_descale, scale_and_cap, unit_of
from attnkern.triton.common.sequences import Offsets, Sequence, Tile, divide, first_statistic
from attnkern.triton.common.softmax import finish, raise_top, store_stats, weigh
from attnkern.triton.runtime.arguments import REQUEST_PARAMETERS
from attnkern.triton.split_kv.scheduler import Cutting, Rows, count_parts, find_seat, rows_at, sequence_at, slot_at

SHARED_PARAMETERS = (*REQUEST_PARAMETERS, "kv_heads", "group", "left", *Cutting._fields)


@triton.jit(do_not_specialize=(*SHARED_PARAMETERS, "right", "lanes", "longest"))
def attend_to_part(
    q: Pointers,
    q_tail: "Pointers | None",  # the columns past a power of two. With `qv`, all those of q and k
    k: Pointers,
    k_tail: "Pointers | None",
    v: "Pointers | None",  # None if it is `k`
    out: Pointers,
    lse: tl.tensor,
    stats: "tl.tensor | None",
    part_sums: tl.tensor,
    part_statistics: tl.tensor,
    scoring: Scoring,
    mods: "Mods | None",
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
    parts: tl.tensor,
    least_blocks: tl.tensor,
    most_queries: tl.tensor,
    shared_seats: tl.tensor,
    right: tl.tensor,
    lanes: tl.tensor,  # programs that share a request's tiles of rows
    longest: tl.tensor,  # A request with more queries is left to another kernel
    KEYS: tl.constexpr,
    EARLY_MERGE: tl.constexpr,
) -> None:
    SKIPS: tl.constexpr = mods is not None and mods.has_mask
    if EARLY_MERGE:
        gdc_launch_dependents()
    # Neighbours read the same keys, and then the other heads of the same tokens.
    rest, lane = divide(tl.program_id(0), lanes)
    place, kv_head = divide(rest, kv_heads)
    offsets = Offsets(cu_seqlens_q, stride_q, seq_q, sequences)
    cutting = Cutting(parts, least_blocks, most_queries, shared_seats)
    seats, part = find_seat(cutting, cache, offsets, left, place)
    sequence = sequence_at(cache, offsets, seats.entry, seq_k, left)
    own_parts = count_parts(cutting, seats, sequence, KEYS)
    if (part >= own_parts) | (sequence.queries.length > longest):
        return
    band = Band(sequence.queries.length, sequence.keys.length, left, right)
    descale, v_descale = load_descale(scoring, sequence, kv_head), load_value_descale(scoring, sequence, kv_head)
    down, across = tl.arange(0, q.block_rows), tl.arange(0, KEYS)
    # Around a loop, even of one lap, the compiler works out far more before the first load.
    for lap in range(1 if cu_seqlens_q is None else tl.cdiv(tl.cdiv(band.seq_q * group, q.block_rows) - lane, lanes)):
        row = (lane + lap * lanes) * q.block_rows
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
        top = tl.full([q.block_rows], float("-inf"), tl.float32)
        # Under 64 rows each warp has its own keys, and summing a row would make them meet in every block.
        totals = tl.zeros([q.block_rows, KEYS if q.block_rows < 64 else 1], tl.float32)
        acc = tl.zeros([q.block_rows, out.block_dim], tl.float32)
        first, end = seen_keys(band, row // group, (row + q.block_rows - 1) // group)
        first_block = part if left is None else part + first // KEYS // own_parts * own_parts
        end_block = tl.cdiv(end, KEYS)
        for run in range(tl.cdiv(end_block - first_block, RUN * own_parts) if SKIPS else 1):
            blocks = (first_block + run * RUN * own_parts, end_block, own_parts)
            if SKIPS:
                marks, count = mark_blocks(mods, sequence, band, rows, blocks, KEYS)
            for block in range(0 if SKIPS else first_block, count if SKIPS else end_block, 1 if SKIPS else own_parts):
                if SKIPS:
                    bit, marks = take_mark(marks)
                key = (blocks[0] + bit * own_parts if SKIPS else block) * KEYS
                keys = load_tile(k, sequence.keys, kv_head, key, table)
                scores = score_product(queries, keys)
                if q_tail is not None:
                    scores = score_product(query_tails, load_tile(k_tail, sequence.keys, kv_head, key, table), scores)
                scores = scale_and_cap(scores * magnitude, scoring, descale)
                if scoring.slopes is not None:
                    distances = tl.abs(position(band, rows.query)[:, None] - (key + across)[None, :])
                    scores -= slopes[:, None] * distances.to(tl.float32)
                if mods is not None:
                    pairs = any_pairs(mods, sequence, rows.head[:, None], rows.query[:, None], (key + across)[None, :])
                    scores = modify_pairs(scores, mods, pairs)
                scores = tl.where(sees(band, rows.query, key + across), scores, float("-inf"))
                top, exponent, decay = raise_top(scores, top, unit_of(scoring, descale), scoring.boost)
                weights = weigh(scores, exponent)
                totals = totals * decay[:, None] + (
                    weights if q.block_rows < 64 else tl.sum(weights, 1, keep_dims=True)
                )
                values = keys if v is None else load_tile(v, sequence.keys, kv_head, key, table)
                acc = value_product(weights, values, acc, decay, queries.dtype)
        total = tl.sum(totals, 1) * page_poison(table, sequence.keys, part, own_parts)
        if own_parts == 1:
            write_rows(
                out, lse, stats, scoring, sequence, rows, kv_head, kv_heads * group, seq_q, v_descale, (top, total, acc)
            )
        else:
            slots = slot_at(seats.first + part, kv_head, kv_heads, row + down, most_queries * group)
            tl.store(part_statistics + 2 * slots, top, rows.inside)
            tl.store(part_statistics + 2 * slots + 1, total, rows.inside)
            sums = part_sums + slots[:, None] * out.block_dim + tl.arange(0, out.block_dim)[None, :]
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
    mods: Mods, sequence: Sequence, band: Band, rows: Rows, blocks: tl.tuple, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A bit for each block of a run in which a row sees a key, and how many are set. `blocks` is a range."""
    first, end, step = blocks
    marks = tl.zeros([rows.query.shape[0], KEYS], tl.int32)
    for bit in range(tl.minimum(tl.cdiv(end - first, step), RUN)):
        keys = (first + tl.cast(bit, tl.int32) * step) * KEYS + tl.arange(0, KEYS)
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
    top, total, acc = state
    tile = Tile(sequence, rows.head, rows.query)
    factor, row_lse = finish(top, total, scoring, tile, kv_head, v_descale)
    queries = sequence.queries
    addresses, inside = locate_rows(out, queries.batch, queries.start + rows.query, rows.head, rows.inside)
    tl.store(addresses, (acc * factor[:, None]).to(out.base.dtype.element_ty), inside)
    first_row = first_statistic(queries, rows.head, heads, seq_q)
    tl.store(lse + first_row + rows.query, row_lse, rows.inside)
    if stats is not None:
        store_stats(stats + 2 * (first_row + rows.query), rows.inside, top, total, scoring, tile)
