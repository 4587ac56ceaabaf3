"""The portable kernel of forward mode: the forward pass and its tangents, in one walk over the keys.

With weights P and the logits' tangent tS = scale * (tQ Kᵀ + Q tKᵀ), the lse's tangent is rowsum(P ∘ tS), and the
output's is P tV + (P ∘ tS) V - tLSE ∘ O. The online softmax rescales these sums as it does the forward pass's own.
"""

from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from attnkern.problem import DualResult, Problem, Tangents
from attnkern.triton.block_sparse.device import in_steps, key_at, listed_blocks
from attnkern.triton.block_sparse.host import listed_mods
from attnkern.triton.common.dropout import Dropout, gain_of, kept, stream_of
from attnkern.triton.common.load_store import Source, load_tile, store_tile
from attnkern.triton.common.mask import Band, mask, position
from attnkern.triton.common.mma import mma, pv_mma, qk_mma
from attnkern.triton.common.mods import KernelMods, Site, hide, modify, tile_pairs
from attnkern.triton.common.scoring import Scoring, add_alibi, load_slope, scale_and_cap, through_cap
from attnkern.triton.common.sequences import first_statistic
from attnkern.triton.common.softmax import finish, max_score, store_stats, update_row_max, weigh
from attnkern.triton.config import tables
from attnkern.triton.runtime.arguments import dropout_of, scoring_of
from attnkern.triton.runtime.launch import Card, Launch, Plan
from attnkern.triton.runtime.tensors import block_width, source_of
from attnkern.triton.scheduler.device import Schedule, is_spare, tile_at
from attnkern.triton.scheduler.host import SIZE_PARAMETERS, schedule_tiles


@triton.jit(do_not_specialize=SIZE_PARAMETERS)
def portable_jvp(
    q: "Source",
    k: "Source",
    v: "Source",
    t_q: "Source | None",
    t_k: "Source | None",
    t_v: "Source | None",
    out: "Source",
    t_out: "Source",
    lse: tl.tensor,
    t_lse: tl.tensor,
    stats: "tl.tensor | None",
    max_scores: "tl.tensor | None",
    scale: tl.tensor,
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
) -> None:
    schedule = Schedule(heads, all_heads, tiles_per_head, pairs, sorted_heads, seq_q, seq_k, metadata)
    if is_spare(schedule):
        return
    down, across = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    tile = tile_at(schedule, 0, BLOCK_M, False)
    sequence, head, row = tile
    band, kv_head = Band(sequence.queries.length, sequence.keys.length, left, right), head // group
    slope, stream = load_slope(scoring, sequence, head), stream_of(dropout, sequence.number, head)
    queries = load_tile(q, sequence.queries, head, row)
    if t_q is not None:
        t_queries = load_tile(t_q, sequence.queries, head, row)
    row_max = tl.full([BLOCK_M], float("-inf"), tl.float32)
    row_sum, t_sum = tl.zeros([BLOCK_M], tl.float32), tl.zeros([BLOCK_M], tl.float32)
    acc, t_acc = tl.zeros([BLOCK_M, DIM_V], tl.float32), tl.zeros([BLOCK_M, DIM_V], tl.float32)
    first, end, stride = in_steps(mods, listed_blocks(mods, sequence, head, band, row, BLOCK_M, BLOCK_N, 1), BLOCK_N)
    for place in range(first, end, stride):
        key, clauses = key_at(mods, place, BLOCK_N)
        keys = load_tile(k, sequence.keys, kv_head, key)
        scores = scale_and_cap(qk_mma(queries, keys), scoring)
        t_scores = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        if t_q is not None:
            t_scores = qk_mma(t_queries, keys, t_scores)
        if t_k is not None:
            t_scores = qk_mma(queries, load_tile(t_k, sequence.keys, kv_head, key), t_scores)
        t_scores = through_cap(t_scores * scale, scores, scoring)
        scores = add_alibi(scores, scoring, slope, position(band, row) - key, down, across)
        if mods is not None and mods.has_slope:
            scores, mod_slope = mods.sloped(
                scores, tile_pairs(mods, sequence, head, row, key, down, across), mods.captured
            )
            scores, t_scores = tl.broadcast(scores, t_scores * mod_slope)
            scores = hide(scores, mods, Site(sequence, head, clauses), row, key, down, across)
        else:
            scores = modify(scores, mods, Site(sequence, head, clauses), row, key, down, across)
        scores = mask(scores, band, row, key, down, across)
        row_max, exponent, rescale = update_row_max(scores, row_max, scoring.unit, 0)
        weights = weigh(scores, exponent)
        t_weights = weights * t_scores
        if mods is not None and mods.has_slope:
            t_weights = tl.where(weights == 0, 0.0, t_weights)  # The slope of a hidden pair may be anything.
        # Summed as the MMA gets them, so that their rounding cancels where one key has all the weight.
        t_weights = t_weights.to(queries.dtype)
        row_sum, t_sum = row_sum * rescale + tl.sum(weights, 1), t_sum * rescale + tl.sum(t_weights.to(tl.float32), 1)
        if dropout is not None:
            is_kept = kept(dropout, stream, (row + down)[:, None], (key + across)[None, :])
            weights, t_weights = tl.where(is_kept, weights, 0.0), tl.where(is_kept, t_weights, 0.0)
        values = load_tile(v, sequence.keys, kv_head, key)
        acc = pv_mma(weights, values, acc, rescale, queries.dtype)
        t_acc = pv_mma(t_weights, values, t_acc, rescale, queries.dtype)
        if t_v is not None:
            t_values = load_tile(t_v, sequence.keys, kv_head, key)
            t_acc = mma(weights.to(t_values.dtype), t_values, t_acc)
    factor, row_lse = finish(row_max, row_sum, scoring, tile, kv_head)
    row_t_lse, factor = t_sum * factor, (factor * gain_of(dropout))[:, None]
    store_tile(out, sequence.queries, head, row, acc * factor)
    store_tile(t_out, sequence.queries, head, row, (t_acc - row_t_lse[:, None] * acc) * factor)
    rows, inside = first_statistic(sequence.queries, head, heads, seq_q) + row + down, down < band.seq_q - row
    tl.store(lse + rows, row_lse, inside)
    tl.store(t_lse + rows, row_t_lse, inside)
    if stats is not None:
        store_stats(stats + 2 * rows, inside, row_max, row_sum, scoring, tile)
    if max_scores is not None:
        tl.store(max_scores + rows, max_score(row_max, row_sum, scoring, tile, kv_head), inside)


def plan(problem: Problem, tangents: Tangents, card: Card, *, use_tma: bool, persistent: bool) -> Plan[DualResult]:
    """It is never persistent: a tile's outputs would need shared memory of their own."""
    settings, result = tables.portable_jvp_settings(problem, card), problem.new_dual_result()
    schedule = schedule_tiles(problem, settings.rows, card.sms * settings.resident, "singles")
    listed = listed_mods(problem, card, schedule, settings.rows, settings.keys)
    source = partial(source_of, use_tma=use_tma, is_packed=problem.is_packed)

    def with_tangent(name: str, rows: int) -> dict[str, Source | None]:
        tangent: Tensor | None = getattr(tangents, name)
        return {
            name: source(getattr(problem, name), rows),
            f"t_{name}": None if tangent is None else source(tangent, rows),
        }

    arguments = {
        **with_tangent("q", settings.rows),
        **with_tangent("k", settings.keys),
        **with_tangent("v", settings.keys),
        **result._asdict(),
        "out": source(result.out, settings.rows, use_tma=False),
        "t_out": source(result.t_out, settings.rows, use_tma=False),
        "scale": problem.scale,
        "scoring": scoring_of(problem),
        "dropout": dropout_of(problem),
        "mods": listed.mods,
        **schedule.arguments,
        "BLOCK_M": settings.rows,
        "BLOCK_N": settings.keys,
        "DIM_V": block_width(problem.dim_v),
        "num_warps": settings.warps,
        "num_stages": settings.stages,
    }
    launch = Launch(portable_jvp, schedule.programs, arguments)
    return Plan((*schedule.preparation, *listed.launches, launch), lambda: result)
