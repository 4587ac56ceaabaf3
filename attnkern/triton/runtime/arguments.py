"""A Problem's options, and the requests of its cache, as the arguments that kernels share."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from attnkern.problem import Problem
from attnkern.semantics import dropout
from attnkern.triton._compat import INTERPRETED
from attnkern.triton.codegen.analysis import divisor_in_scale
from attnkern.triton.common.dropout import Dropout
from attnkern.triton.common.paged_kv import Cache, PageTable
from attnkern.triton.common.primitives import encode_int
from attnkern.triton.common.scoring import LEAST_UNIT, PerHead, Scoring
from attnkern.triton.config.tables import PortableSettings
from attnkern.triton.runtime.launch import register_limit

# Triton would compile again for a value of 1 and for multiples of 16.
REQUEST_PARAMETERS = ("stride_q", "seq_q", "seq_k", "sequences")


def leaves_short_requests(problem: Problem) -> bool:
    """Whether a prefill kernel hands them to `split_kv`. It would give each head of a decode a whole tile."""
    # With `deterministic=True` a request goes to the same kernel whether or not its batch is packed.
    is_all_short = problem.has_fixed_splits and problem.seq_q <= problem.short_queries
    return problem.is_cached and (problem.is_packed or is_all_short)


def request_arguments(problem: Problem) -> dict[str, Any]:
    offsets = problem.cu_seqlens_q
    sizes = (0 if offsets is None else offsets.stride(0), problem.seq_q, problem.seq_k, problem.sequences)
    return {"cache": cache_of(problem), "cu_seqlens_q": offsets, **dict(zip(REQUEST_PARAMETERS, sizes, strict=True))}


def cache_of(problem: Problem) -> Cache | None:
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
    return PageTable(problem.page_table, encode_int(request_stride), entry_stride, pages, tl.constexpr(page_size))


def of_keys(problem: Problem, source: Any) -> Any:
    """A source of K or V. See `chunks.loaded_keys`."""
    may_start_early = problem.invariant and problem.is_cached and problem.left is not None
    return source._replace(may_start_early=tl.constexpr(True)) if may_start_early else source


_FOLDABLE_SCALES = (LEAST_UNIT.value, 1 / LEAST_UNIT.value)


# The largest weight is then 256, and e4m3 reaches 448.
_FP8_BOOST = 8


def _folds_scale(problem: Problem) -> bool:
    return not problem.changes_scores and _FOLDABLE_SCALES[0] < problem.scale < _FOLDABLE_SCALES[1]


def score_unit(problem: Problem) -> float:
    """See `Scoring`."""
    return problem.scale if _folds_scale(problem) else 1.0


def scoring_of(problem: Problem, *, fp8_weights: bool = False) -> Scoring:
    slopes, sinks = problem.alibi_slopes, problem.sinks
    plain = _folds_scale(problem)
    return Scoring(
        unit=score_unit(problem),
        scale=None if plain else problem.scale / divisor_in_scale(problem),
        softcap=problem.softcap,
        slopes=per_head(slopes),
        sinks=sinks,
        sink_stride=None if sinks is None else sinks.stride(0),
        q_descale=per_head(problem.q_descale),
        k_descale=per_head(problem.k_descale),
        v_descale=per_head(problem.v_descale),
        fast_tanh=tl.constexpr(problem.q.dtype != torch.float32 and not INTERPRETED),
        boost=tl.constexpr(_FP8_BOOST if fp8_weights else 0),
    )


def per_head(tensor: Tensor | None) -> PerHead | None:
    return None if tensor is None else PerHead(tensor, *tensor.stride())


def dropout_of(problem: Problem) -> Dropout | None:
    if problem.dropout_seed is None:
        return None
    return Dropout(problem.dropout_seed, dropout.threshold(problem.dropout_p), 1 / (1 - problem.dropout_p))


def settings_arguments(settings: PortableSettings, *, persistent: bool) -> dict[str, int | None]:
    return {
        "BLOCK_M": settings.rows,
        "BLOCK_N": settings.keys,
        "PERSISTENT": persistent,
        "num_warps": settings.warps,
        "num_stages": settings.stages,
        "maxnreg": register_limit(settings.resident * settings.warps) if persistent else None,
    }
