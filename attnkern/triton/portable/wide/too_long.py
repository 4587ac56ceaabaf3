"""The gradients of a packed sequence with more keys than `max_seqlen_k`, for which the workspace has no room.

This kernel stores nothing, and computes the weights again for every STEP columns. That is slow, but right. Where the
caller's bound holds, each of its programs returns at once.
"""

import triton
import triton.language as tl

from attnkern.triton.common.dropout import Dropout, gain_of
from attnkern.triton.common.load_store import Pointers, load_tile, store_tile
from attnkern.triton.common.mask import Band, seen_blocks, transposed
from attnkern.triton.common.mma import mma
from attnkern.triton.common.mods import ALL_CLAUSES, KernelMods
from attnkern.triton.common.scoring import Scoring
from attnkern.triton.common.sequences import Tile
from attnkern.triton.common.softmax_backward import Scales, load_row_terms, score_gradient
from attnkern.triton.portable.streaming import streamed_mma
from attnkern.triton.portable.wide.scores import row_statistics, weights_of
from attnkern.triton.scheduler.device import Schedule, is_spare, tile_at
from attnkern.triton.scheduler.host import SIZE_PARAMETERS


@triton.jit(do_not_specialize=(*SIZE_PARAMETERS, "longest_k", "splits"))
def too_long_gradients(
    q: Pointers,
    k: Pointers,
    v: Pointers,
    d_out: Pointers,
    dq_or_dk: Pointers,
    dv: "Pointers | None",  # None for tiles of queries
    stats: tl.tensor,
    deltas: tl.tensor,
    scales: Scales,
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
    metadata: tl.tensor,
    group: tl.tensor,
    left: "tl.tensor | None",
    right: tl.tensor,
    longest_k: tl.tensor,
    splits: tl.tensor,  # heads of the targets for each one here. The first gets the whole sum
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    schedule = Schedule(heads, all_heads, tiles_per_head, pairs, sorted_heads, seq_q, seq_k, metadata)
    if is_spare(schedule):
        return
    sequence, own_head, own_row = tile_at(schedule, 0, BLOCK, PERSISTENT=False)
    if (sequence.keys.length <= longest_k) | (sequence.queries.length == 0):
        return
    OF_KEYS: tl.constexpr = dv is not None
    band = Band(sequence.queries.length, sequence.keys.length, left, right)
    first, end = seen_blocks(transposed(band) if OF_KEYS else band, own_row, BLOCK, BLOCK)
    members, kv_head = group if OF_KEYS else 1, own_head if OF_KEYS else own_head // group
    for column in range(0, max(q.dim, v.dim) if OF_KEYS else q.dim, STEP):
        acc, value_acc = tl.zeros([BLOCK, STEP], tl.float32), tl.zeros([BLOCK, STEP], tl.float32)
        for step in range(first * members, end * members):
            head, other_row = own_head * members + step % members, step // members * BLOCK
            row, key = other_row if OF_KEYS else own_row, own_row if OF_KEYS else other_row
            tile = Tile(sequence, head, row)
            index, inside = row_statistics(tile, heads * members, seq_q, BLOCK)
            own, delta = load_row_terms(stats, index, inside, scoring.unit), tl.load(deltas + index, inside, other=0.0)
            qk = streamed_mma(q, k, tile, kv_head, key, q.dim, BLOCK, BLOCK, STEP)
            _undropped, weights, sensitivity = weights_of(qk, own, tile, band, key, ALL_CLAUSES, scoring, dropout, mods)
            d_weights = streamed_mma(d_out, v, tile, kv_head, key, v.dim, BLOCK, BLOCK, STEP)
            d_scores = score_gradient(sensitivity, d_weights, delta[:, None], scales, dropout, mods, weights)
            if OF_KEYS:
                queries = load_tile(q, sequence.queries, head, row, None, column)
                d_outputs = load_tile(d_out, sequence.queries, head, row, None, column)
                acc = mma(d_scores.to(queries.dtype).T, queries, acc)
                value_acc = mma(weights.to(queries.dtype).T, d_outputs, value_acc)
            else:
                keys = load_tile(k, sequence.keys, kv_head, key, None, column)
                acc = mma(d_scores.to(keys.dtype), keys, acc)
        span = sequence.keys if OF_KEYS else sequence.queries
        store_tile(dq_or_dk, span, own_head * splits, own_row, acc * scales.late, None, column)
        if OF_KEYS:
            store_tile(dv, span, own_head * splits, own_row, value_acc * gain_of(dropout), None, column)
