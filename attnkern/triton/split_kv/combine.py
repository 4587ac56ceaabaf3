"""The kernel that joins the parts of one row, always in the same order."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from attnkern.triton.common.load_store import Pointers
from attnkern.triton.common.paged_kv import Cache
from attnkern.triton.common.scoring import Scoring, load_descale, load_value_descale, unit_of
from attnkern.triton.common.sequences import Offsets, divide
from attnkern.triton.common.softmax import raise_top, weigh
from attnkern.triton.split_kv.kernel import SHARED_PARAMETERS, write_rows
from attnkern.triton.split_kv.scheduler import Cutting, count_parts, rows_at, seats_of, sequence_at, slot_at

_PARTS = tl.constexpr(16)  # read at a time


@triton.jit(do_not_specialize=SHARED_PARAMETERS)
def merge_parts(
    out: Pointers,
    lse: tl.tensor,
    stats: "tl.tensor | None",
    part_sums: tl.tensor,
    part_statistics: tl.tensor,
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
    parts: tl.tensor,
    least_blocks: tl.tensor,
    most_queries: tl.tensor,
    shared_seats: tl.tensor,
    KEYS: tl.constexpr,
    EARLY_MERGE: tl.constexpr,
) -> None:
    entry_head, row = divide(tl.program_id(0), most_queries * group)
    entry, kv_head = divide(entry_head, kv_heads)
    offsets = Offsets(cu_seqlens_q, stride_q, seq_q, sequences)
    cutting = Cutting(parts, least_blocks, most_queries, shared_seats)
    seats, sequence = seats_of(cutting, cache, offsets, left, entry), sequence_at(cache, offsets, entry, seq_k, left)
    own_parts = count_parts(cutting, seats, sequence, KEYS)
    unit = unit_of(scoring, load_descale(scoring, sequence, kv_head))
    v_descale = load_value_descale(scoring, sequence, kv_head)
    if EARLY_MERGE:
        # Even a program with nothing to do waits, or later work could overtake the first kernel.
        gdc_wait()
    if (own_parts == 1) | (row >= sequence.queries.length * group):
        return
    top, total = tl.full([1], float("-inf"), tl.float32), tl.zeros([1], tl.float32)
    acc = tl.zeros([1, out.block_dim], tl.float32)
    for first in range(0, own_parts, _PARTS):
        part = first + tl.arange(0, _PARTS)
        slots, exists = slot_at(seats.first + part, kv_head, kv_heads, row, most_queries * group), part < own_parts
        tops = tl.load(part_statistics + 2 * slots, exists, other=float("-inf"))[None, :]
        totals = tl.load(part_statistics + 2 * slots + 1, exists, other=0.0)[None, :]
        addresses = part_sums + slots[:, None] * out.block_dim + tl.arange(0, out.block_dim)[None, :]
        sums = tl.load(addresses, exists[:, None], other=0.0)
        # A part weighs as much as its largest score would.
        top, exponent, decay = raise_top(tops, top, unit, scoring.boost)
        weights = weigh(tops, exponent)
        total = total * decay + tl.sum(weights * totals, 1)
        acc = acc * decay[:, None] + tl.sum(weights.T * sums, 0)[None, :]
    rows = rows_at(sequence, kv_head, group, row + tl.arange(0, 1))
    write_rows(out, lse, stats, scoring, sequence, rows, kv_head, kv_heads * group, seq_q, v_descale, (top, total, acc))
