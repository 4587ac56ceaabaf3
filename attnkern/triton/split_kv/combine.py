"""The kernel that combines the splits of one row, always in the same order."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from attnkern.triton.common.load_store import Pointers
from attnkern.triton.common.paged_kv import Cache
from attnkern.triton.common.scoring import Scoring, load_descale, load_value_descale, unit_of
from attnkern.triton.common.sequences import Offsets, divide
from attnkern.triton.common.softmax import update_row_max, weigh
from attnkern.triton.split_kv.kernel import SHARED_PARAMETERS, write_rows
from attnkern.triton.split_kv.scheduler import Splitting, count_splits, partial_index, rows_at, sequence_at, slots_of

_SPLITS = tl.constexpr(16)  # read at a time


@triton.jit(do_not_specialize=SHARED_PARAMETERS)
def combine_splits(
    out: Pointers,
    lse: tl.tensor,
    stats: "tl.tensor | None",
    partial_out: tl.tensor,
    partial_stats: tl.tensor,
    scoring: Scoring,
    cache: "Cache | None",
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
    BLOCK_N: tl.constexpr,
    EARLY_COMBINE: tl.constexpr,
) -> None:
    entry_head, row = divide(tl.program_id(0), most_queries * group)
    entry, kv_head = divide(entry_head, kv_heads)
    offsets = Offsets(cu_seqlens_q, stride_q, seq_q, sequences)
    splitting = Splitting(splits, least_blocks, most_queries, shared_slots)
    slots, sequence = slots_of(splitting, cache, offsets, left, entry), sequence_at(cache, offsets, entry, seq_k, left)
    own_splits = count_splits(splitting, slots, sequence, BLOCK_N)
    unit = unit_of(scoring, load_descale(scoring, sequence, kv_head))
    v_descale = load_value_descale(scoring, sequence, kv_head)
    if EARLY_COMBINE:
        # Even a program with nothing to do waits, or later work could overtake the first kernel.
        gdc_wait()
    if (own_splits == 1) | (row >= sequence.queries.length * group):
        return
    row_max, row_sum = tl.full([1], float("-inf"), tl.float32), tl.zeros([1], tl.float32)
    acc = tl.zeros([1, out.block_dim], tl.float32)
    for first in range(0, own_splits, _SPLITS):
        split = first + tl.arange(0, _SPLITS)
        index, exists = (
            partial_index(slots.first + split, kv_head, kv_heads, row, most_queries * group),
            split < own_splits,
        )
        split_max = tl.load(partial_stats + 2 * index, exists, other=float("-inf"))[None, :]
        split_sum = tl.load(partial_stats + 2 * index + 1, exists, other=0.0)[None, :]
        addresses = partial_out + index[:, None] * out.block_dim + tl.arange(0, out.block_dim)[None, :]
        sums = tl.load(addresses, exists[:, None], other=0.0)
        # A split weighs as much as its largest score would.
        row_max, exponent, rescale = update_row_max(split_max, row_max, unit, scoring.boost)
        weights = weigh(split_max, exponent)
        row_sum = row_sum * rescale + tl.sum(weights * split_sum, 1)
        acc = acc * rescale[:, None] + tl.sum(weights.T * sums, 0)[None, :]
    rows = rows_at(sequence, kv_head, group, row + tl.arange(0, 1))
    write_rows(
        out, lse, stats, scoring, sequence, rows, kv_head, kv_heads * group, seq_q, v_descale, (row_max, row_sum, acc)
    )
