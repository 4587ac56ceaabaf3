"""The arguments by which a kernel finds each request of a cache."""

from typing import Any

import triton.language as tl

from attnkern.problem import Problem
from attnkern.triton.device.cache import Cache, PageTable

# Triton would compile again for a value of 1 and for multiples of 16.
REQUEST_PARAMETERS = ("stride_q", "seq_q", "seq_k", "sequences")


def leaves_short_requests(problem: Problem) -> bool:
    """Whether a prefill kernel hands them to `split_kv`. It would give each head of a decode a whole tile."""
    # With `deterministic=True` a request goes to the same kernel whether or not its batch is packed.
    is_all_short = problem.deterministic and problem.seq_q <= problem.short_queries
    return problem.is_cached and (problem.is_packed or is_all_short)


def request_arguments(problem: Problem) -> dict[str, Any]:
    offsets = problem.cu_seqlens_q
    sizes = (0 if offsets is None else offsets.stride(0), problem.seq_q, problem.seq_k, problem.sequences)
    return {"cache": _cache_of(problem), "cu_seqlens_q": offsets, **dict(zip(REQUEST_PARAMETERS, sizes, strict=True))}


def _cache_of(problem: Problem) -> Cache | None:
    if problem.cache_seqlens is None:
        return None
    new = (0, min(1, problem.seq_new)) if problem.is_packed else (problem.seq_new, 0)
    pads = problem.cache_leftpad
    padding = () if pads is None else (pads, pads.stride(0), tl.constexpr(True))
    return Cache(problem.cache_seqlens, problem.cache_seqlens.stride(0), *new, *padding)


def page_table_of(problem: Problem) -> PageTable | None:
    if problem.page_table is None:
        return None
    pages, page_size = problem.k.shape[:2]
    request_stride, entry_stride = problem.page_table.stride()
    return PageTable(problem.page_table, request_stride, entry_stride, pages, tl.constexpr(page_size))
