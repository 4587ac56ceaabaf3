"""The kernel that writes new keys and values into a cache, and its launcher."""

import math

import triton
import triton.language as tl
from torch import Tensor

from attnkern.problem import NewTokens, Problem
from attnkern.triton.common.load_store import Pointers, load_tile, store_tile
from attnkern.triton.common.paged_kv import Cache, PageTable, new_slots
from attnkern.triton.common.scoring import PerHead
from attnkern.triton.common.sequences import Offsets, Span
from attnkern.triton.runtime.arguments import REQUEST_PARAMETERS, page_table_of, per_head, request_arguments
from attnkern.triton.runtime.launch import Launch, Plan
from attnkern.triton.runtime.tensors import block_width, pointers_to

_ROWS = 16
# Programs for one head of one request. A batch of decodes beside one long prefill launches them all for each.
_MOST_PROGRAMS = 16


@triton.jit(do_not_specialize=(*REQUEST_PARAMETERS, "kv_heads", "programs"))
def append_tokens(
    k_new: Pointers,
    v_new: Pointers,
    k: Pointers,
    v: Pointers,
    k_descale: "PerHead | None",
    v_descale: "PerHead | None",
    cache: Cache,
    table: "PageTable | None",
    cu_seqlens_q: "tl.tensor | None",
    stride_q: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    sequences: tl.tensor,
    kv_heads: tl.tensor,
    programs: tl.tensor,
) -> None:
    head, rest = tl.program_id(0) % kv_heads, tl.program_id(0) // kv_heads
    request = new_slots(cache, Offsets(cu_seqlens_q, stride_q, seq_q, sequences), rest // programs, seq_k)
    tokens = Span(request.queries.batch, request.queries.start, request.keys.length)
    for row in range(rest % programs * k_new.block_rows, tokens.length, programs * k_new.block_rows):
        keys, values = load_tile(k_new, tokens, head, row), load_tile(v_new, tokens, head, row)
        store_tile(k, request.keys, head, row, _quantised(keys, k_descale, request.number, head), table)
        store_tile(v, request.keys, head, row, _quantised(values, v_descale, request.number, head), table)


@triton.jit
def _quantised(tile: tl.tensor, descales: "PerHead | None", request: tl.tensor, head: tl.tensor) -> tl.tensor:
    if descales is not None:
        offset = request.to(tl.int64) * descales.sequence_stride + head.to(tl.int64) * descales.head_stride
        tile = descaled(tile, tl.load(descales.base + offset))
    return tile


@triton.jit
def descaled(tile: tl.tensor, descale: tl.tensor) -> tl.tensor:
    """What an fp8 cache is to hold, before it is rounded."""
    return tl.where(descale == 0, 0.0, tl.div_rn(tile.to(tl.float32), descale))


def plan(problem: Problem, new: NewTokens) -> Plan[None]:
    def descale(tensor: Tensor | None, tokens: Tensor) -> PerHead | None:
        return None if tokens.itemsize == 1 else per_head(tensor)

    longest = problem.max_seqlen_q if problem.is_packed else problem.seq_new
    programs = max(1, min(_MOST_PROGRAMS, math.ceil(longest / _ROWS)))
    width, width_v = block_width(problem.dim), block_width(problem.dim_v)
    arguments = {
        "k_new": pointers_to(new.k, _ROWS, width),
        "v_new": pointers_to(new.v, _ROWS, width_v),
        "k": pointers_to(problem.k, _ROWS, width),
        "v": pointers_to(problem.v, _ROWS, width_v),
        "k_descale": descale(problem.k_descale, new.k),
        "v_descale": descale(problem.v_descale, new.v),
        **request_arguments(problem),
        "table": page_table_of(problem),
        "kv_heads": problem.kv_heads,
        "programs": programs,
        "num_warps": 4 if width <= 256 else 8,
        "num_stages": 1,
    }
    return Plan((Launch(append_tokens, problem.sequences * programs * problem.kv_heads, arguments),), lambda: None)
