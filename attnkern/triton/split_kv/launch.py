"""The launches of the kernel for short requests, and of the combine kernel."""

from typing import Any, NamedTuple

from torch import Tensor

from attnkern.problem import Problem, Result
from attnkern.triton._compat import INTERPRETED
from attnkern.triton.codegen.functions import mods_of
from attnkern.triton.common.load_store import Pointers
from attnkern.triton.config import invariant
from attnkern.triton.runtime.arguments import leaves_short_requests, of_keys, page_table_of, scoring_of
from attnkern.triton.runtime.launch import Card, Launch, Plan, register_limit
from attnkern.triton.runtime.tensors import block_width, column_parts, least_width, pointers_to, starts_with
from attnkern.triton.scheduler.layout import Layout, layout_for
from attnkern.triton.split_kv import config
from attnkern.triton.split_kv.combine import combine_splits
from attnkern.triton.split_kv.kernel import split_kv_forward

# What a program of the combine kernel loads at a time.
_COMBINED_NUMBERS = 8192
# A sum in order holds each number twice, and would leave an SM room for only two programs.
_NUMBERS_IN_ORDER, _REGISTERS_IN_ORDER = 4096, 128


class _Factors(NamedTuple):
    q: Tensor
    k: Tensor
    width: int


def plan(problem: Problem, card: Card) -> Plan[Result]:
    result = problem.new_result()
    return Plan(_launches(problem, card, result, short_only=False), lambda: result)


def short_launches(problem: Problem, card: Card, result: Result) -> tuple[Launch, ...]:
    """Those for the short requests of a batch whose others go to a kernel that does not split."""
    return _launches(problem, card, result, short_only=True) if leaves_short_requests(problem) else ()


def _launches(problem: Problem, card: Card, result: Result, *, short_only: bool) -> tuple[Launch, ...]:
    main, tail = _factors(problem)
    queries = max(1, min(problem.short_queries, problem.longest_q) if short_only else problem.longest_q)
    shares_keys = starts_with(main.k, problem.v) and _width(problem) == main.width
    settings = config.settings_for(problem, card, queries, shares_keys)
    layout = layout_for(problem, card, config.kernel_for(problem, card, settings), short_only=short_only)
    arguments = {
        **_pointers("", problem, main, settings),
        **_pointers("_tail", problem, tail, settings),
        "v": None if shares_keys else of_keys(problem, pointers_to(problem.v, settings.keys, _width(problem))),
        **_result_arguments(problem, card, result),
        "mods": mods_of(problem),
        "table": page_table_of(problem),
        "left": problem.left,
        "right": problem.seq_q if problem.right is None else problem.right,
        "work": layout.work,
        "WARP_KEYS": 8 * settings.warps,
        "num_warps": settings.warps,
        "maxnreg": register_limit(settings.resident * settings.warps),
        # Triton shares the stages out between the loads of page ids and the loads that depend on them.
        "num_stages": settings.stages if problem.page_table is None else 2 * settings.stages - 1,
    }
    return Launch(split_kv_forward, layout.programs, arguments), *combine_launches(problem, card, result, layout)


def combine_launches(problem: Problem, card: Card, result: Result, layout: Layout) -> tuple[Launch, ...]:
    if not layout.is_split:
        return ()
    numbers = max(_NUMBERS_IN_ORDER, 16 * _width(problem)) if problem.deterministic else _COMBINED_NUMBERS
    parts = max(1, layout.work.block_m.value * _width(problem) * 4 // numbers)
    if _width(problem) > 256:
        parts = min(parts, 4)  # More would not fit an SM at once.
    arguments = _result_arguments(problem, card, result)
    arguments |= {
        "partials": layout.work.partials,
        "parts": parts,
        "AT_ONCE": min(64, numbers // _width(problem)),
        "IN_ORDER": problem.deterministic,
        "launch_pdl": arguments["OVERLAPS"],
        "num_stages": 1,
        "maxnreg": _REGISTERS_IN_ORDER if numbers == _NUMBERS_IN_ORDER else None,
    }
    return (Launch(combine_splits, layout.programs * parts, arguments),)


def _result_arguments(problem: Problem, card: Card, result: Result) -> dict[str, Any]:
    return {
        "out": pointers_to(result.out, 1, _width(problem)),
        # A replay then need not allocate it.
        "lse": result.lse if problem.return_lse else None,
        "stats": result.stats,
        "max_scores": result.max_scores,
        "heads": problem.heads,
        "group": problem.group,
        "seq_q": problem.seq_q,
        "scoring": scoring_of(problem),
        "OVERLAPS": card.capability >= (9, 0) and not INTERPRETED,
        **invariant.compile_options(problem),
    }


def _width(problem: Problem) -> int:
    return block_width(problem.dim_v, least_width(problem))


def _factors(problem: Problem) -> tuple[_Factors, _Factors | None]:
    """A score is the sum of one or two products, each over a power of two of columns."""
    q, k = problem.q, problem.k
    if problem.qv is not None:
        return _Factors(problem.qv, problem.v, block_width(problem.dim_v)), _Factors(q, k, block_width(problem.dim))
    main, *tail = column_parts(problem.dim, least_width(problem))
    if not tail:
        return _Factors(q, k, main), None
    return _Factors(q[..., :main], k[..., :main], main), _Factors(q[..., main:], k[..., main:], *tail)


def _pointers(
    suffix: str, problem: Problem, factors: _Factors | None, settings: config.SplitSettings
) -> dict[str, Pointers | None]:
    return {
        f"q{suffix}": factors and pointers_to(factors.q, settings.rows, factors.width),
        f"k{suffix}": factors and of_keys(problem, pointers_to(factors.k, settings.keys, factors.width)),
    }
