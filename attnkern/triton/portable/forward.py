"""The portable forward kernel and its launcher. Pointers or TMA, and persistent or not, are compile-time switches."""

from functools import partial
from typing import Any

import triton
import triton.language as tl

from attnkern.problem import Problem, Result, has_aligned_rows
from attnkern.triton.block_sparse.device import in_steps, key_at, listed_blocks
from attnkern.triton.block_sparse.host import listed_mods
from attnkern.triton.common.chunks import SUM_COLUMNS, block_sums, loaded_keys, row_sum_of, starts_chunk
from attnkern.triton.common.dropout import Dropout, gain_of, kept, stream_of
from attnkern.triton.common.load_store import Source, load_tile, store_tile
from attnkern.triton.common.mask import Band, mask, position
from attnkern.triton.common.mma import SLICE, pv_mma, qk_mma
from attnkern.triton.common.mods import KernelMods, Site, modify
from attnkern.triton.common.paged_kv import PageTable
from attnkern.triton.common.scoring import Scoring, adjust, load_descale, load_slope, unit_of
from attnkern.triton.common.sequences import first_statistic
from attnkern.triton.common.softmax import add_split, finish, max_score, no_keys, store_stats, update_row_max, weigh
from attnkern.triton.config import invariant, tables
from attnkern.triton.portable.sliced import WIDEST, sliced_forward
from attnkern.triton.runtime.arguments import dropout_of, of_keys, page_table_of, scoring_of, settings_arguments
from attnkern.triton.runtime.launch import Card, Launch, Plan
from attnkern.triton.runtime.tensors import (
    block_width,
    can_address,
    column_parts,
    least_width,
    new_target,
    readable,
    source_of,
)
from attnkern.triton.scheduler.device import Schedule, in_cache, is_spare, step_count, tile_at
from attnkern.triton.scheduler.host import SIZE_PARAMETERS, schedule_tiles
from attnkern.triton.split_kv.launch import short_launches


@triton.jit(do_not_specialize=SIZE_PARAMETERS)
def portable_forward(
    q: "Source",
    k: "Source",
    q_tail: "Source | None",  # the columns that follow those of `q`, where a power of two would pad a wide head too far
    k_tail: "Source | None",
    v: "Source",
    table: "PageTable | None",
    out: "Source",
    lse: tl.tensor,
    stats: "tl.tensor | None",
    max_scores: "tl.tensor | None",
    scoring: Scoring,
    dropout: "Dropout | None",
    mods: "KernelMods | None",
    heads: tl.tensor,
    all_heads: tl.tensor,
    tiles_per_head: tl.tensor,
    pairs: tl.tensor,
    sorted_heads: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    metadata: "tl.tensor | None",
    group: tl.tensor,
    left: "tl.tensor | None",
    right: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    DIM_V: tl.constexpr,
    PERSISTENT: tl.constexpr,
    CACHED: tl.constexpr,
    PACKED: tl.constexpr,
    CHUNK: tl.constexpr,  # 0 unless the call is invariant
) -> None:
    schedule = Schedule(heads, all_heads, tiles_per_head, pairs, sorted_heads, seq_q, seq_k, metadata)
    if is_spare(schedule):
        return
    down, across = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    for step in range(step_count(schedule) if PERSISTENT else 1):
        tile = tile_at(schedule, step, BLOCK_M, PERSISTENT)
        if CACHED:
            tile = in_cache(tile, PACKED)
        sequence, head, row = tile
        band = Band(sequence.queries.length, sequence.keys.length, left, right)
        kv_head = head // group
        slope, stream = load_slope(scoring, sequence, head), stream_of(dropout, sequence.number, head)
        descale = load_descale(scoring, sequence, kv_head)
        queries = load_tile(q, sequence.queries, head, row)
        if q_tail is not None:
            tail = load_tile(q_tail, sequence.queries, head, row, None, queries.shape[1])
        row_max, row_sum, acc = no_keys(BLOCK_M, DIM_V)
        total, sums = no_keys(BLOCK_M, DIM_V), tl.zeros([BLOCK_M, SUM_COLUMNS], tl.float32)
        loaded, skipped = loaded_keys(sequence, left, CACHED and k.may_start_early)
        first, end, stride = in_steps(
            mods, listed_blocks(mods, sequence, head, band, row, BLOCK_M, BLOCK_N, 1), BLOCK_N
        )
        for place in range(first, end, stride):
            key, clauses = key_at(mods, place, BLOCK_N)
            if CHUNK and starts_chunk(key // BLOCK_N, CHUNK):
                total = add_split(total, (row_max, row_sum_of(sums), acc), unit_of(scoring, descale))
                row_max, row_sum, acc = no_keys(BLOCK_M, DIM_V)
                sums = tl.zeros_like(sums)
            scores = qk_mma(queries, load_tile(k, loaded, kv_head, key - skipped, table), None, q_tail is not None)
            if q_tail is not None:
                scores = qk_mma(tail, load_tile(k_tail, sequence.keys, kv_head, key, table, queries.shape[1]), scores)
            scores = adjust(scores, scoring, descale, slope, position(band, row) - key, down, across)
            scores = modify(scores, mods, Site(sequence, head, clauses), row, key, down, across)
            scores = mask(scores, band, row, key, down, across)
            row_max, exponent, rescale = update_row_max(scores, row_max, unit_of(scoring, descale), scoring.boost)
            weights = weigh(scores, exponent)
            if CHUNK:
                sums = sums * rescale[:, None] + block_sums(weights)
            else:
                row_sum = row_sum * rescale + tl.sum(weights, 1)
            if dropout is not None:
                weights = tl.where(kept(dropout, stream, (row + down)[:, None], (key + across)[None, :]), weights, 0.0)
            values = load_tile(v, loaded, kv_head, key - skipped, table)
            acc = pv_mma(weights, values, acc, rescale, queries.dtype)
        if CHUNK:
            row_max, row_sum, acc = add_split(total, (row_max, row_sum_of(sums), acc), unit_of(scoring, descale))
        factor, row_lse = finish(row_max, row_sum, scoring, tile, kv_head)
        factor *= gain_of(dropout)
        store_tile(out, sequence.queries, head, row, acc * factor[:, None])
        first_row, inside = first_statistic(sequence.queries, head, heads, seq_q), down < band.seq_q - row
        tl.store(lse + first_row + row + down, row_lse, inside)
        if stats is not None:
            store_stats(stats + 2 * (first_row + row + down), inside, row_max, row_sum, scoring, tile)
        if max_scores is not None:
            tl.store(max_scores + first_row + row + down, max_score(row_max, row_sum, scoring, tile, kv_head), inside)


def plan(problem: Problem, card: Card, *, use_tma: bool, persistent: bool) -> Plan[Result]:
    if problem.invariant:
        settings = invariant.portable_settings(problem, card)
    else:
        settings = tables.portable_settings(problem, card, persistent=persistent)
    resident = card.sms * settings.resident
    schedule = schedule_tiles(problem, settings.rows, resident, "pairs" if persistent else "singles")
    listed = listed_mods(problem, card, schedule, settings.rows, settings.keys)
    # TMA stores from shared memory, and the settings leave room only for a tile like that of Q.
    stores_by_tma = use_tma and problem.result_dtype == problem.q.dtype
    if stores_by_tma and problem.out is None:
        out = new_target(problem.q, (*problem.q.shape[:3], problem.dim_v), use_tma=True)
    else:
        out = problem.new_out()
        stores_by_tma = stores_by_tma and can_address(out) and has_aligned_rows(out)
    result = problem._replace(out=out).new_result()
    least = least_width(problem)
    source = partial(source_of, use_tma=use_tma, is_packed=problem.is_packed, least=least)
    # TMA can follow neither small pages nor the length of each request.
    keys = partial(source, rows=settings.keys, use_tma=use_tma and not problem.is_cached)
    # Whatever needs a copy is copied once, for both parts.
    q = readable(problem.q) if use_tma else problem.q
    k = readable(problem.k) if use_tma and not problem.is_cached else problem.k
    own: dict[str, Any]
    programs = schedule.programs
    # The interpreter runs an invariant call of bfloat16 in float32.
    if tables.is_sliced(problem) and not problem.invariant:
        kernel, main, width = sliced_forward, SLICE.value, SLICE.value
        own = {"DIM": problem.dim, "DIM_V": problem.dim_v}
        if not persistent:
            programs *= triton.cdiv(problem.dim_v, WIDEST.value)
    else:
        kernel, width = portable_forward, block_width(problem.dim_v, least)
        main, *tail = column_parts(problem.dim, least) if tables.is_wide(problem) else (None,)
        own = {
            "q_tail": source(q, settings.rows, width=tail[0]) if tail else None,
            "k_tail": keys(k, width=tail[0]) if tail else None,
            "DIM_V": width,
            "CHUNK": invariant.chunk_blocks(problem, card),
        }
    arguments = {
        **own,
        "q": source(q, settings.rows, width=main),
        "k": of_keys(problem, keys(k, width=main)),
        "v": of_keys(problem, keys(problem.v, width=width)),
        "table": page_table_of(problem),
        **result._asdict(),
        "out": source(out, settings.rows, use_tma=stores_by_tma, width=width),
        "scoring": scoring_of(problem, fp8_weights=problem.q.itemsize == 1),
        "dropout": dropout_of(problem),
        "mods": listed.mods,
        **schedule.arguments,
        "CACHED": problem.is_cached,
        "PACKED": problem.is_packed,
        **invariant.compile_options(problem),
        **settings_arguments(settings, persistent=persistent),
    }
    launch = Launch(kernel, programs, arguments)
    launches = (*schedule.preparation, *listed.launches, launch, *short_launches(problem, card, result))
    return Plan(launches, lambda: result if out is problem.out else result._replace(out=out.contiguous()))
