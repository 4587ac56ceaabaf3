"""The forward kernel and its launcher.

K and V have one stage each: V loads under the scores' MMA, and the next K under the softmax and the values' MMA. That
leaves shared memory for a second program on the SM, whose MMAs run under this one's softmax.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from attnkern.problem import Problem, Result
from attnkern.triton.ampere import config
from attnkern.triton.ampere.tiles import (
    STEP,
    copy_tile,
    in_steps,
    mma_layout,
    new_tile,
    opaque,
    scores_mma,
    store_tile,
    values_step,
    zeros,
)
from attnkern.triton.common.dropout import Dropout, gain_of, kept, stream_of
from attnkern.triton.common.load_store import Pointers
from attnkern.triton.common.mask import Band, mask, position, seen_blocks
from attnkern.triton.common.scoring import Scoring, adjust, load_slope
from attnkern.triton.common.sequences import Span, first_statistic
from attnkern.triton.common.softmax import finish, max_score, store_stats, update_row_max, weigh
from attnkern.triton.runtime.arguments import dropout_of, scoring_of
from attnkern.triton.runtime.launch import Card, Launch, Plan, register_limit
from attnkern.triton.runtime.tensors import block_width, pointers_to
from attnkern.triton.scheduler.device import Schedule, is_spare, tile_in_pairs
from attnkern.triton.scheduler.host import SIZE_PARAMETERS, schedule_tiles


@gluon.jit(do_not_specialize=SIZE_PARAMETERS)
def ampere_forward(
    q: Pointers,
    k: Pointers,
    v: Pointers,
    out: Pointers,
    lse: gl.tensor,
    stats: "gl.tensor | None",
    max_scores: "gl.tensor | None",
    scoring: Scoring,
    dropout: "Dropout | None",
    heads: gl.tensor,
    all_heads: gl.tensor,
    tiles_per_head: gl.tensor,
    pairs: gl.tensor,
    sorted_heads: gl.tensor,
    seq_q: gl.tensor,
    seq_k: gl.tensor,
    metadata: "gl.tensor | None",
    group: gl.tensor,
    left: "gl.tensor | None",
    right: gl.tensor,
) -> None:
    BLOCK_M: gl.constexpr = q.block_rows
    BLOCK_N: gl.constexpr = k.block_rows
    layout: gl.constexpr = mma_layout(gl.num_warps(), gl.num_warps())
    schedule = Schedule(heads, all_heads, tiles_per_head, pairs, sorted_heads, seq_q, seq_k, metadata)
    if is_spare(schedule):
        return
    tile = tile_in_pairs(schedule, gl.program_id(0), BLOCK_M)
    sequence, head, row = tile
    band, kv_head = Band(sequence.queries.length, sequence.keys.length, left, right), head // group
    first, end = seen_blocks(band, row, BLOCK_M, BLOCK_N)
    # The copy that follows the last block then reads nothing.
    seen = Span(sequence.keys.batch, sequence.keys.start, gl.minimum(band.seq_k, end * BLOCK_N))
    queries, keys, values = new_tile(q), new_tile(k), new_tile(v)
    copy_tile(queries, q, sequence.queries, head, row)
    copy_tile(keys, k, seen, kv_head, first * BLOCK_N)
    async_copy.commit_group()

    down, across = gl.arange(0, BLOCK_M, gl.SliceLayout(1, layout)), gl.arange(0, BLOCK_N, gl.SliceLayout(0, layout))
    slope, stream = load_slope(scoring, sequence, head), stream_of(dropout, sequence.number, head)
    row_max = gl.full_like(down, float("-inf"), dtype=gl.float32)
    lane_sums, acc = _by_lane(gl.zeros([BLOCK_M, STEP], gl.float32, layout)), zeros(BLOCK_M, values, layout)
    for block in range(first, end):
        key = opaque(block) * BLOCK_N
        # Triton puts a barrier after each wait. That also frees the other tile for its next copy.
        async_copy.wait_group(0)
        copy_tile(values, v, seen, kv_head, key)
        async_copy.commit_group()
        scores = scores_mma(queries, keys, layout)
        async_copy.wait_group(0)
        copy_tile(keys, k, seen, kv_head, key + BLOCK_N)
        async_copy.commit_group()

        scores = adjust(scores, scoring, 1.0, slope, position(band, row) - key, down, across)
        scores = mask(scores, band, row, key, down, across)
        row_max, exponent, rescale = update_row_max(scores, row_max, scoring.unit, scoring.boost)
        acc = [part * rescale[:, None] for part in acc]
        lane_sums *= gl.convert_layout(rescale, gl.SliceLayout(1, lane_sums.type.layout), assert_trivial=True)[:, None]
        steps = in_steps(scores)
        for step in gl.static_range(len(steps)):
            weights = weigh(steps[step], exponent)
            lane_sums += _by_lane(weights)
            if dropout is not None:
                columns = key + step * STEP + gl.arange(0, STEP, across.type.layout)
                weights = gl.where(kept(dropout, stream, (row + down)[:, None], columns[None, :]), weights, 0.0)
            acc = values_step(weights.to(values[0].dtype), values, step, acc)
    # The stores below pass through the same shared memory.
    async_copy.wait_group(0)

    row, row_sum = opaque(row), gl.convert_layout(gl.sum(lane_sums, 1), row_max.type.layout, assert_trivial=True)
    factor, row_lse = finish(row_max, row_sum, scoring, tile, kv_head)
    store_tile(out, sequence.queries, head, row, acc, (factor * gain_of(dropout))[:, None])
    index, inside = first_statistic(sequence.queries, head, heads, seq_q) + row + down, down < band.seq_q - row
    gl.store(lse + index, row_lse, inside)
    if stats is not None:
        store_stats(stats + 2 * index, inside, row_max, row_sum, scoring, tile)
    if max_scores is not None:
        gl.store(max_scores + index, max_score(row_max, row_sum, scoring, tile, kv_head), inside)


@gluon.jit
def _by_lane(weights: gl.tensor) -> gl.tensor:
    """A row's sum as the four parts that its lanes hold, which takes no shuffle."""
    return gl.sum(gl.sum(weights.reshape([weights.shape[0], weights.shape[1] // 8, 4, 2]), 3), 1)


def plan(problem: Problem, card: Card) -> Plan[Result]:
    settings = config.forward_settings(problem, card)
    schedule = schedule_tiles(problem, settings.rows, card.sms * settings.resident, "singles")
    result = problem.new_result()
    width, width_v = block_width(problem.dim), block_width(problem.dim_v)
    arguments = {
        **result._asdict(),
        "q": pointers_to(problem.q, settings.rows, width),
        "k": pointers_to(problem.k, settings.keys, width),
        "v": pointers_to(problem.v, settings.keys, width_v),
        "out": pointers_to(result.out, settings.rows, width_v),
        "scoring": scoring_of(problem),
        "dropout": dropout_of(problem),
        **schedule.arguments,
        "num_warps": settings.warps,
        "maxnreg": register_limit(settings.resident * settings.warps),
    }
    return Plan((*schedule.preparation, Launch(ampere_forward, schedule.programs, arguments)), lambda: result)
