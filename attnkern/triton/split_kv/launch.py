"""Chooses how to split a problem for the card, and launches the two kernels."""

from typing import NamedTuple

from torch import Tensor

from attnkern.problem import Problem, Result
from attnkern.semantics.offsets import covered_lengths
from attnkern.triton._compat import INTERPRETED
from attnkern.triton.codegen.functions import mods_of
from attnkern.triton.common.load_store import Pointers
from attnkern.triton.runtime.arguments import leaves_short_requests, page_table_of, request_arguments, scoring_of
from attnkern.triton.runtime.launch import Card, Launch, Plan, register_limit
from attnkern.triton.runtime.tensors import block_width, column_parts, least_width, pointers_to
from attnkern.triton.split_kv import config
from attnkern.triton.split_kv.combine import combine_splits
from attnkern.triton.split_kv.kernel import split_kv_forward

# Of a row that is combined. With more warps, they would have to synchronise to sum the splits.
_WARP_COLUMNS = 128


class _Factors(NamedTuple):
    q: Tensor
    k: Tensor
    width: int


def plan(problem: Problem, card: Card) -> Plan[Result]:
    result = problem.new_result()
    return Plan(_launches(problem, card, result, problem.seq_q), lambda: result)


def short_launches(problem: Problem, card: Card, result: Result) -> tuple[Launch, ...]:
    """Those for the short requests of a batch whose others go to a prefill kernel."""
    return _launches(problem, card, result, problem.short_queries) if leaves_short_requests(problem) else ()


def _launches(problem: Problem, card: Card, result: Result, longest: int) -> tuple[Launch, ...]:
    out, lse, stats = result
    queries = max(1, min(longest, problem.longest_q))
    width_v, factors = block_width(problem.dim_v, least_width(problem)), _factors(problem)
    shares_keys = _starts_with(factors[0].k, problem.v) and width_v == factors[0].width
    settings = config.settings_for(problem, card, queries, shares_keys)
    m_programs = config.m_programs_for(problem, card, settings, queries)
    splitting = config.splitting_for(problem, card, settings, queries, m_programs)
    entries = problem.sequences + 2 * problem.is_packed
    slots = entries + splitting.shared_slots if splitting.shared_slots else entries * splitting.splits
    rows = problem.kv_heads * splitting.most_queries * problem.group if splitting.splits > 1 else 0  # of each slot
    early_combine = card.capability >= (9, 0) and not INTERPRETED
    shared = {
        "out": pointers_to(out, 1, width_v),
        "lse": lse,
        "stats": stats,
        "partial_out": lse.new_empty((slots, rows, width_v)),
        "partial_stats": lse.new_empty((slots, rows, 2)),
        "scoring": scoring_of(problem),
        **request_arguments(problem),
        "kv_heads": problem.kv_heads,
        "group": problem.group,
        "left": problem.left,
        **splitting._asdict(),
        "BLOCK_N": settings.keys,
        "EARLY_COMBINE": early_combine,
    }
    covered_q, covered_k = (None, None) if problem.mods is None else covered_lengths(problem)
    attending = {
        **shared,
        **_pointers("", factors[0], settings),
        **_pointers("_tail", factors[1], settings),
        "v": None if shares_keys else pointers_to(problem.v, settings.keys, width_v),
        "mods": mods_of(problem),
        "table": page_table_of(problem),
        "right": problem.seq_q if problem.right is None else problem.right,
        "m_programs": m_programs,
        "longest": longest,
        "covered_q": covered_q,
        "covered_k": covered_k,
        "num_warps": settings.warps,
        "maxnreg": register_limit(settings.resident * settings.warps),
        # Triton shares the stages out between the loads of page ids and the loads that depend on them.
        "num_stages": settings.stages if problem.page_table is None else 2 * settings.stages - 1,
    }
    attend = Launch(split_kv_forward, slots * problem.kv_heads * m_programs, attending)
    if not rows:
        return (attend,)
    combining = {**shared, "launch_pdl": early_combine, "num_stages": 1, "num_warps": max(1, width_v // _WARP_COLUMNS)}
    return attend, Launch(combine_splits, entries * rows, combining)


def _factors(problem: Problem) -> tuple[_Factors, _Factors | None]:
    """A score is the sum of one or two products, each over a power of two of columns."""
    q, k = problem.q, problem.k
    if problem.qv is not None:
        return _Factors(problem.qv, problem.v, block_width(problem.dim_v)), _Factors(q, k, block_width(problem.dim))
    main, *tail = column_parts(problem.dim, least_width(problem))
    if not tail:
        return _Factors(q, k, main), None
    return _Factors(q[..., :main], k[..., :main], main), _Factors(q[..., main:], k[..., main:], *tail)


def _pointers(suffix: str, factors: _Factors | None, settings: config.SplitSettings) -> dict[str, Pointers | None]:
    return {
        f"q{suffix}": factors and pointers_to(factors.q, settings.rows, factors.width),
        f"k{suffix}": factors and pointers_to(factors.k, settings.keys, factors.width),
    }


def _starts_with(k: Tensor, v: Tensor) -> bool:
    """Whether V is a view of the first columns of K, as in MLA."""
    return v.data_ptr() == k.data_ptr() and v.stride() == k.stride() and v.shape[3] <= k.shape[3]
