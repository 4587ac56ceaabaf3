"""The first two kernels of a round of the backward pass, which fill its workspace. They alone know of the options."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.triton.common.dropout import Dropout, kept, stream_of
from attnkern.triton.common.load_store import Pointers
from attnkern.triton.common.mma import qk_mma
from attnkern.triton.common.mods import KernelMods, any_pairs, modify_pairs
from attnkern.triton.common.primitives import decode_int
from attnkern.triton.common.scoring import Scoring, load_slope, through_cap
from attnkern.triton.common.sequences import Rows, Tile, divide
from attnkern.triton.common.softmax import LOG2_E
from attnkern.triton.common.softmax_backward import Scales, delta_of, load_row_terms
from attnkern.triton.portable.key_indices.gather import (
    Choices,
    Place,
    capped_and_sloped,
    chosen_keys,
    heads_at,
    load_columns,
    place_of,
    query_at,
)
from attnkern.triton.portable.mod_gradients import Sums, add_share

# A list is padded to a multiple of every block of keys, so no load or store of the workspace needs a mask.
PADDED_ENTRIES = tl.constexpr(128)
# So many entries at a time are sorted by the part of the sequence that they name.
_SORTED_ENTRIES, _BUCKETS = tl.constexpr(2048), tl.constexpr(16)


class Workspace(NamedTuple):
    """For the lists of one round."""

    rows: tl.tensor  # int32 [lists, entries]: the row of k that each entry names, or -1 if it is not seen
    deltas: tl.tensor  # float32 [lists, heads]
    weights: tl.tensor  # [lists, entries / PADDED_ENTRIES, heads, PADDED_ENTRIES], in the dtype of q. After dropout
    d_scores: tl.tensor  # likewise, and times the early scale
    heads: tl.constexpr  # of a group, padded


@triton.jit
def padded_entries(choices: Choices) -> tl.tensor:
    return tl.cdiv(decode_int(choices.entries), PADDED_ENTRIES) * PADDED_ENTRIES


@triton.jit
def rows_at(workspace: Workspace, choices: Choices, own: tl.tensor, first: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """The addresses of a block of rows of the round's list number `own`."""
    return workspace.rows + own.to(tl.int64) * padded_entries(choices) + first + tl.arange(0, KEYS)


@triton.jit
def pairs_at(
    workspace: Workspace, choices: Choices, own: tl.tensor, members: tl.tensor, first: tl.tensor, KEYS: tl.constexpr
) -> tl.tensor:
    """The offsets of a tile of the weights, with its heads down."""
    within = tl.cast(first, tl.int32) % PADDED_ENTRIES
    start = (own.to(tl.int64) * padded_entries(choices) + (first - within)) * workspace.heads + within
    return tl.multiple_of(start, KEYS) + (members[:, None] * PADDED_ENTRIES + tl.arange(0, KEYS)[None, :])


@triton.jit
def statistics_at(choices: Choices, place: Place, heads: Rows) -> tl.tensor:
    """The index of each row in a contiguous `[batch, heads, seq_q]` tensor."""
    all_heads = decode_int(choices.kv_heads) * decode_int(choices.group)
    return (place.batch * all_heads + heads.head) * decode_int(choices.seq_q) + place.token


@triton.jit(do_not_specialize=("first_list",))
def chosen_rows(
    out: Pointers,
    d_out: Pointers,
    d_lse: "tl.tensor | None",
    sink_delta: "tl.tensor | None",
    scales: Scales,
    scoring: Scoring,
    stats: tl.tensor,
    choices: Choices,
    workspace: Workspace,
    first_list: tl.tensor,
    SORTS: tl.constexpr,
) -> None:
    """Each program has the deltas of some heads of a list, and as large a share of its entries.

    Programs that walk sorted lists side by side add to the same few keys, whose sums then stay in the L2 cache.
    """
    BLOCK_M: tl.constexpr = out.block_rows
    PARTS: tl.constexpr = workspace.heads // BLOCK_M
    own, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    place, members = place_of(choices, first_list + own), part * BLOCK_M + tl.arange(0, BLOCK_M)
    query = query_at(choices, None, place)
    heads = heads_at(choices, place, query.row, members)
    outputs = load_columns(out, place.batch, place.token, heads.head, None)
    d_outputs = load_columns(d_out, place.batch, place.token, heads.head, None)
    index = statistics_at(choices, place, heads)
    terms, tile = load_row_terms(stats, index, heads.inside, scoring.unit), Tile(query.sequence, heads.head, query.row)
    delta, for_sink = delta_of(outputs, d_outputs, terms, scales, d_lse, index, heads.inside, tile)
    tl.store(workspace.deltas + own * workspace.heads + members, delta)
    if sink_delta is not None:
        tl.store(sink_delta + index, for_sink, heads.inside)
    RUN: tl.constexpr = _SORTED_ENTRIES if SORTS else PADDED_ENTRIES
    for first in range(part * RUN, padded_entries(choices), PARTS * RUN):
        entries = tl.arange(0, RUN) + first
        keys, is_seen = chosen_keys(choices, place, query, entries)
        rows = tl.where(is_seen, query.sequence.keys.start + keys, -1)
        addresses = rows_at(workspace, choices, own, first, RUN)
        if SORTS:
            # The padding goes last, so what lies past the end of the list stays there.
            width = tl.cdiv(tl.maximum(query.sequence.keys.length, 1), _BUCKETS)
            addresses += _sorted_places(tl.where(is_seen, keys // width, _BUCKETS - 1)) - tl.arange(0, RUN)
        tl.store(addresses, rows, entries < padded_entries(choices))


@triton.jit
def _sorted_places(buckets: tl.tensor) -> tl.tensor:
    """A stable counting sort, in a fraction of the time of `tl.sort`."""
    places, before = tl.zeros_like(buckets), 0
    for bucket in range(_BUCKETS):
        is_in = (buckets == bucket).to(tl.int32)
        places += is_in * (before + tl.cumsum(is_in, 0) - 1)
        before += tl.sum(is_in)
    return places


@triton.jit(do_not_specialize=("first_list",))
def chosen_weights(
    q: Pointers,
    k: Pointers,
    v: "Pointers | None",  # None if it is the first columns of `k`
    d_out: Pointers,
    sums: "tl.tuple | None",  # These three are those of `mod_gradients.py`. None if no captured tensor has a gradient
    peaks: "tl.tuple | None",
    units: tl.tensor,
    scales: Scales,
    scoring: Scoring,
    dropout: "Dropout | None",
    mods: "KernelMods | None",
    stats: tl.tensor,
    choices: Choices,
    workspace: Workspace,
    first_list: tl.tensor,
    SHARES: tl.constexpr,
    FINDS_PEAKS: tl.constexpr,
) -> None:
    """The weights of one tile and their scores' gradient, by two MMAs that step through the head dim together."""
    BLOCK_M: tl.constexpr = q.block_rows
    BLOCK_N: tl.constexpr = k.block_rows
    END: tl.constexpr = max(q.dim, d_out.dim)
    PARTS: tl.constexpr = workspace.heads // BLOCK_M
    own, block = divide(tl.program_id(0) // PARTS, padded_entries(choices) // BLOCK_N)
    place, members = place_of(choices, first_list + own), tl.program_id(0) % PARTS * BLOCK_M + tl.arange(0, BLOCK_M)
    rows = tl.load(rows_at(workspace, choices, own, block * BLOCK_N, BLOCK_N))
    query = query_at(choices, None, place)
    sequence, heads = query.sequence, heads_at(choices, place, query.row, members)
    terms = load_row_terms(stats, statistics_at(choices, place, heads), heads.inside, scoring.unit)
    delta = tl.load(workspace.deltas + own * workspace.heads + members)
    qk, d_weights = tl.zeros([BLOCK_M, BLOCK_N], tl.float32), tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for first in range(0, END, q.block_dim):
        gathered = load_columns(k, place.batch, rows, place.kv_head, rows >= 0, first, END)
        qk = qk_mma(load_columns(q, place.batch, place.token, heads.head, None, first, END), gathered, qk)
        if v is not None:
            gathered = load_columns(v, place.batch, rows, place.kv_head, rows >= 0, first, END)
        d_outputs = load_columns(d_out, place.batch, place.token, heads.head, None, first, END)
        d_weights = qk_mma(d_outputs, gathered, d_weights)

    keys = tl.maximum(rows - sequence.keys.start, 0)
    capped, scores = capped_and_sloped(qk, scoring, 1.0, load_slope(scoring, sequence, heads.head), query, keys)
    logits = scores
    if mods is not None:
        pairs = any_pairs(mods, sequence, heads.head[:, None], query.row, keys[None, :])
        logits = modify_pairs(scores, mods, pairs)
    exponent = tl.fma(logits - terms.row_max[:, None], scoring.unit * LOG2_E, terms.offset[:, None])
    # A row without weights may hold anything. No weight is above 1, whatever the rounding.
    is_seen = (rows >= 0)[None, :] & (terms.offset != float("-inf"))[:, None]
    if mods is not None:
        is_seen &= logits != float("-inf")
    weights = tl.where(is_seen, tl.exp2(tl.minimum(exponent, 0.0, tl.PropagateNan.ALL)), 0.0)
    kept_weights, early_scale = weights, 1.0 if scales.early is None else scales.early
    if dropout is not None:
        is_kept = kept(dropout, stream_of(dropout, sequence.number, heads.head[:, None]), query.row, keys[None, :])
        kept_weights, d_weights = tl.where(is_kept, weights, 0.0), tl.where(is_kept, d_weights * dropout.gain, 0.0)
    d_scores = weights * (d_weights * early_scale - delta[:, None])
    if mods is not None and sums is not None:
        SHARES(
            scores,
            pairs,
            mods.captured,
            add_share,
            Sums(sums, peaks, units, weights, d_scores / early_scale, FINDS_PEAKS),
        )
    if mods is not None and mods.has_slope:
        d_scores *= mods.sloped(scores, pairs, mods.captured)[1]
    d_scores = tl.where(is_seen, through_cap(d_scores, capped, scoring), 0.0)
    offsets = pairs_at(workspace, choices, own, members, block * BLOCK_N, BLOCK_N)
    tl.store(workspace.weights + offsets, kept_weights.to(q.base.dtype.element_ty))
    tl.store(workspace.d_scores + offsets, d_scores.to(q.base.dtype.element_ty))
