"""A warpgroup that computes 64 rows of each tile in fp8, where the softmax takes longer than the products.

The turns are those of `mainloop.py`, but each lasts until the scores' maximum is known, so that the two consumers
never want exponentials at once. The values' product has a result of its own, and the decay waits a turn, to be
applied as that result is added. Where V is too wide for that result to lie beside the scores, it comes first.

A block of V is published only when the turn's K has landed too, and the last consumer waits for it on behalf of all.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from attnkern.triton.block_sparse.device import block_at
from attnkern.triton.common.scoring import unit_of
from attnkern.triton.common.softmax import raise_top, weigh
from attnkern.triton.hopper.forward.epilogue import write_tile
from attnkern.triton.hopper.forward.mainloop import after_dropout, indices, receive_queries, rows_of, to_scores
from attnkern.triton.hopper.forward.params import Work
from attnkern.triton.hopper.forward.scheduler import has_blocks, no_strip, read
from attnkern.triton.hopper.intrinsics import give_turn, take_turn
from attnkern.triton.hopper.mma import (
    WARPGROUP_ROWS,
    finish_scores,
    finish_values,
    lane_sums,
    operand_layout,
    scale_rows,
    start_scores,
    zero_accumulator,
    zeros,
)
from attnkern.triton.hopper.pipeline import release, tile_of, wait

_WIDEST_BESIDE_SCORES = gl.constexpr(128)


@gluon.jit
def consume_fp8(work: Work, INDEX: gl.constexpr) -> None:
    NEXT: gl.constexpr = (INDEX + 1) % work.consumers
    IN_SERIES: gl.constexpr = work.out.dim > _WIDEST_BESIDE_SCORES
    down, across = indices(work)
    no_top, no_total = gl.full_like(down, float("-inf"), dtype=gl.float32), lane_sums(zeros(work.keys))
    tile, top, total, acc = no_strip(work.schedule), no_top, no_total, zero_accumulator(work.v.buffers)
    weights, late_decay, ticket = pack_weights(zeros(work.keys)), gl.zeros_like(no_top), 0
    if NEXT == 0:
        _pass_turn(work, ticket - 1, NEXT)
    q_ticket = gl.to_tensor(INDEX)
    note = read(work.notes, q_ticket, work.schedule)
    while has_blocks(note):
        rows = rows_of(work, note, q_ticket, down, across)
        finished, finished_top, tile, top = tile, top, rows.tile, no_top
        queries = receive_queries(work, rows)
        for entry in range(rows.end - 1, rows.first - 1, -1):
            block, clauses = block_at(work.mods, entry)
            take_turn(INDEX)
            if IN_SERIES:
                acc = add_values_now(weights, tile_of(work.v, ticket), acc, late_decay)
                release(work.v, ticket)
                started_scores, started_values = start_scores(queries, tile_of(work.k, ticket)), ()
                _pass_turn(work, ticket, NEXT)
            else:
                started_scores = start_scores(queries, tile_of(work.k, ticket))
                started_values = start_fp8_values(weights, tile_of(work.v, ticket))

            products = finish_scores(started_scores, started_values)
            scores = to_scores(work, rows, products, entry, block, clauses, ticket)
            unit = unit_of(work.scoring, rows.descale)
            top, exponent, decay = raise_top(maxima(scores), top, unit, work.scoring.boost)
            if not IN_SERIES:
                _pass_turn(work, ticket, NEXT)
                acc = add_values(started_values, weights, acc, late_decay)
                release(work.v, ticket)
            # One basic block with the sum above, which hides behind the slow exponentials.
            wide_weights = weigh(scores, exponent)
            sums = lane_sums(wide_weights)
            weights, late_decay = pack_weights(after_dropout(work, rows, wide_weights, block)), decay

            if entry == rows.end - 1:
                write_tile(work, finished, acc, finished_top, total)
                total, acc = no_total, zero_accumulator(work.v.buffers)
            total = scale_rows(total, decay) + sums
            ticket += 1
        q_ticket += work.consumers
        note = read(work.notes, q_ticket, work.schedule)

    wait(work.v, ticket)
    write_tile(work, tile, add_values_now(weights, tile_of(work.v, ticket), acc, late_decay), top, total)


@gluon.jit
def _pass_turn(work: Work, ticket: gl.tensor, NEXT: gl.constexpr) -> None:
    """Even where the wait is already satisfied, it ends the basic block, so that ptxas cannot pass the turn early."""
    wait(work.v, ticket + 1 if NEXT == 0 else ticket)
    give_turn(NEXT)


@gluon.jit
def pack_weights(weights: gl.tensor) -> gl.tensor:
    """Rounds each four to e4m3, into the int32 of the first. Bytes that cross a loop's end would be taken apart."""
    KEYS: gl.constexpr = weights.shape[1]
    # A thread holds keys 0, 1, 8 and 9 of a result, and must hold 0 to 3 of an operand. V's keys are moved to suit.
    weights = weights.reshape([WARPGROUP_ROWS, KEYS // 16, 2, 4, 2]).permute((0, 1, 3, 2, 4))
    weights = gl.convert_layout(weights.reshape([WARPGROUP_ROWS, KEYS]), operand_layout(KEYS, 8), assert_trivial=True)
    return gl.inline_asm_elementwise(
        """{ .reg .b16 low, high;
        cvt.rn.satfinite.e4m3x2.f32 low, $5, $4; cvt.rn.satfinite.e4m3x2.f32 high, $7, $6;
        mov.b32 $0, {low, high}; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0; }""",
        "=r,=r,=r,=r,f,f,f,f",
        [weights],
        gl.int32,
        is_pure=True,
        pack=4,
    )


@gluon.jit
def maxima(scores: gl.tensor) -> gl.tensor:
    """A column. Each thread follows several maxima in a row at once, or each step would wait for the one before."""
    several = gl.max(scores.reshape([WARPGROUP_ROWS, scores.shape[1] // 16, 16]), 1)
    return gl.convert_layout(gl.max(several, 1), gl.SliceLayout(1, scores.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def start_fp8_values(packed_weights: gl.tensor, values: gl.tuple) -> gl.tuple:
    """An fp8 product keeps about 13 bits of its running sum, so each block is summed alone and then added."""
    weights = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [packed_weights], gl.int8, True, pack=4)
    started: gl.tuple = ()
    for part in gl.static_range(len(values)):
        started += (_start_part(weights.to(gl.float8e4nv, bitcast=True), values[part]),)
    return started


@gluon.jit
def add_values(started: gl.tuple, packed_weights: gl.tensor, acc: gl.tuple, decay: gl.tensor) -> gl.tuple:
    products = finish_values(started, packed_weights)
    sums: gl.tuple = ()
    for part in gl.static_range(len(acc)):
        sums += (gl.fma(*_terms(acc[part], decay, products[part])),)
    return sums


@gluon.jit
def add_values_now(packed_weights: gl.tensor, values: gl.tuple, acc: gl.tuple, decay: gl.tensor) -> gl.tuple:
    """A part at a time, which takes the fewest registers."""
    sums: gl.tuple = ()
    for part in gl.static_range(len(acc)):
        product = warpgroup_mma_wait(0, deps=start_fp8_values(packed_weights, (values[part],)))
        # Not pure, or the compiler would put it off until after the next product.
        terms = _terms(acc[part], decay, product)
        sums += (gl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", terms, gl.float32, False, 1),)
    return sums


@gluon.jit
def _start_part(weights: gl.tensor, values: gl.shared_memory_descriptor) -> gl.tensor:
    COLUMNS: gl.constexpr = values.shape[1]
    weights = gl.convert_layout(weights, operand_layout(COLUMNS, 8), assert_trivial=True)
    return warpgroup_mma(weights, values, zeros(COLUMNS, 8), use_acc=False, is_async=True)


@gluon.jit
def _terms(acc: gl.tensor, decay: gl.tensor, product: gl.tensor) -> gl.tuple:
    decay = gl.convert_layout(decay, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)[:, None]
    return acc, decay, gl.convert_layout(product, acc.type.layout, assert_trivial=True)
