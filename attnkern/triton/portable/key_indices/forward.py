"""The forward pass over chosen keys. Where there are few tiles, their lists are split and a second kernel combines."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnkern.problem import Problem, Result
from attnkern.triton.codegen.functions import mods_of
from attnkern.triton.common.dropout import Dropout, gain_of, kept, stream_of
from attnkern.triton.common.load_store import Pointers
from attnkern.triton.common.mma import pv_mma, qk_mma, widen
from attnkern.triton.common.mods import KernelMods, any_pairs, modify_pairs
from attnkern.triton.common.paged_kv import Cache, PageTable, find_pages
from attnkern.triton.common.primitives import decode_int
from attnkern.triton.common.scoring import Scoring, load_descale, load_slope, load_value_descale, unit_of
from attnkern.triton.common.sequences import Rows, divide
from attnkern.triton.common.softmax import no_keys, rescale_to, update_row_max, weigh
from attnkern.triton.portable.key_indices import config
from attnkern.triton.portable.key_indices.gather import (
    Choices,
    Place,
    Query,
    capped_and_sloped,
    choices_of,
    chosen_keys,
    heads_at,
    load_columns,
    place_of,
    query_at,
)
from attnkern.triton.runtime.arguments import cache_of, dropout_of, page_table_of, scoring_of
from attnkern.triton.runtime.launch import Card, Launch, Plan
from attnkern.triton.runtime.tensors import block_width, column_parts, least_width, pointers_to, starts_with
from attnkern.triton.split_kv.combine import Results, write_rows

_MOST_SPLITS = tl.constexpr(16)
# With fewer blocks, a split would cost more to combine than it saves.
_LEAST_BLOCKS = 2
# A row of partial results holds its weighted values, its row max and its row sum, and stays aligned.
_STATISTICS = tl.constexpr(16)


@triton.jit(do_not_specialize=("splits",))
def chosen_forward(
    q: Pointers,
    q_tail: "Pointers | None",  # the columns past a power of two. With `qv`, all those of q and k
    k: Pointers,
    k_tail: "Pointers | None",
    v: "Pointers | None",  # None if it is `k`
    table: "PageTable | None",
    mods: "KernelMods | None",
    out: Pointers,
    lse: "tl.tensor | None",
    stats: "tl.tensor | None",
    max_scores: "tl.tensor | None",
    partials: "tl.tensor | None",  # [lists, group, splits] rows
    choices: Choices,
    cache: "Cache | None",
    scoring: Scoring,
    dropout: "Dropout | None",
    splits: tl.tensor,
) -> None:
    BLOCK_M: tl.constexpr = q.block_rows
    BLOCK_N: tl.constexpr = k.block_rows
    group = decode_int(choices.group)
    # The tiles of one list are neighbours, so that its keys come from memory once.
    rest, part = divide(tl.program_id(0), tl.cdiv(group, BLOCK_M))
    number, split = divide(rest, splits)
    place, members = place_of(choices, number), part * BLOCK_M + tl.arange(0, BLOCK_M)
    query = query_at(choices, cache, place)
    sequence, heads = query.sequence, heads_at(choices, place, query.row, members)
    queries = _load_queries(q, place, heads)
    query_tails = queries if q_tail is None else _load_queries(q_tail, place, heads)
    descale, slopes = load_descale(scoring, sequence, place.kv_head), load_slope(scoring, sequence, heads.head)
    streams = stream_of(dropout, sequence.number, heads.head[:, None])
    row_max, row_sum, acc = no_keys(BLOCK_M, out.block_dim)
    lacks_page = tl.zeros([BLOCK_N], tl.int32)
    blocks = tl.cdiv(decode_int(choices.entries), BLOCK_N)
    each = tl.cdiv(blocks, splits)
    for block in range(split * each, tl.minimum(split * each + each, blocks)):
        keys, is_seen = chosen_keys(choices, place, query, tl.arange(0, BLOCK_N) + block * BLOCK_N)
        if table is None:
            page, slot, exists = sequence.keys.batch, sequence.keys.start + keys, is_seen
        else:
            page, slot, exists = find_pages(table, sequence.keys.batch, sequence.keys.start + keys, is_seen)
            lacks_page |= (is_seen & ~exists).to(tl.int32)
        gathered = load_columns(k, page, slot, place.kv_head, exists)
        scores = qk_mma(queries, gathered)
        if q_tail is not None:
            scores = qk_mma(query_tails, load_columns(k_tail, page, slot, place.kv_head, exists), scores)
        _capped, scores = capped_and_sloped(scores, scoring, descale, slopes, query, keys)
        if mods is not None:
            scores = modify_pairs(
                scores, mods, any_pairs(mods, sequence, heads.head[:, None], query.row, keys[None, :])
            )
        scores = tl.where(is_seen[None, :], scores, float("-inf"))
        row_max, exponent, rescale = update_row_max(scores, row_max, unit_of(scoring, descale), 0)
        weights = weigh(scores, exponent)
        row_sum = row_sum * rescale + tl.sum(weights, 1)
        if dropout is not None:
            weights = tl.where(kept(dropout, streams, query.row, keys[None, :]), weights, 0.0)
        values = gathered if v is None else load_columns(v, page, slot, place.kv_head, exists)
        acc = pv_mma(weights, values, acc, rescale, queries.dtype)
    if table is not None:
        row_sum *= tl.where(tl.max(lacks_page) == 0, 1.0, float("nan"))
    if dropout is not None:
        acc *= gain_of(dropout)
    if partials is None:
        _write(out, lse, stats, max_scores, choices, scoring, place, query, heads, (row_max, row_sum, acc))
    else:
        starts = _partial_rows(partials, (number * group + members) * splits + split, out.block_dim)
        tl.store(starts[:, None] + tl.arange(0, out.block_dim)[None, :], acc, heads.inside[:, None])
        tl.store(starts + out.block_dim, row_max, heads.inside)
        tl.store(starts + out.block_dim + 1, row_sum, heads.inside)


@triton.jit(do_not_specialize=("splits",))
def combine_chosen(
    out: Pointers,
    lse: "tl.tensor | None",
    stats: "tl.tensor | None",
    max_scores: "tl.tensor | None",
    partials: tl.tensor,
    choices: Choices,
    cache: "Cache | None",
    scoring: Scoring,
    splits: tl.tensor,
) -> None:
    """A program has one row."""
    number, member = divide(tl.program_id(0), decode_int(choices.group))
    place, each = place_of(choices, number), tl.arange(0, _MOST_SPLITS)
    starts, exists = _partial_rows(partials, tl.program_id(0) * splits + each, out.block_dim), each < splits
    values = tl.load(starts[:, None] + tl.arange(0, out.block_dim)[None, :], exists[:, None], other=0.0)
    maxima = tl.load(starts + out.block_dim, exists, other=float("-inf"))
    sums = tl.load(starts + out.block_dim + 1, exists, other=0.0)
    query = query_at(choices, cache, place)
    row_max = tl.max(maxima, 0, keep_dims=True)
    shares = rescale_to(row_max, maxima, unit_of(scoring, load_descale(scoring, query.sequence, place.kv_head)))
    state = row_max, tl.sum(shares * sums, 0, keep_dims=True), tl.sum(shares[:, None] * values, 0, keep_dims=True)
    heads = heads_at(choices, place, query.row, member + tl.arange(0, 1))
    _write(out, lse, stats, max_scores, choices, scoring, place, query, heads, state)


@triton.jit
def _load_queries(q: Pointers, place: Place, heads: Rows) -> tl.tensor:
    """Gathering is the limit, so fp8 tensor cores would gain nothing for their rounding."""
    queries = load_columns(q, place.batch, place.token, heads.head, None)
    return widen(queries, tl.float16 if queries.dtype.is_fp8() else queries.dtype)


@triton.jit
def _partial_rows(partials: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return partials + rows.to(tl.int64) * (WIDTH + _STATISTICS)


@triton.jit
def _write(
    out: Pointers,
    lse: "tl.tensor | None",
    stats: "tl.tensor | None",
    max_scores: "tl.tensor | None",
    choices: Choices,
    scoring: Scoring,
    place: Place,
    query: Query,
    heads: Rows,
    state: tl.tuple,
) -> None:
    group, seq_q = decode_int(choices.group), decode_int(choices.seq_q)
    write_rows(
        Results(out, lse, stats, max_scores, decode_int(choices.kv_heads) * group, group, seq_q, out.block_dim),
        scoring,
        query.sequence,
        heads,
        place.kv_head,
        load_value_descale(scoring, query.sequence, place.kv_head),
        state,
    )


def plan(problem: Problem, card: Card) -> Plan[Result]:
    result, least = problem.new_result(), least_width(problem)
    width, (main, *tail) = block_width(problem.dim_v, least), _column_blocks(problem, least)
    shares_keys = starts_with(main[1], problem.v) and width == block_width(main[1].shape[3], least)
    settings = config.forward_settings(problem, card, shares_keys)
    lists = problem.batch * problem.seq_q * problem.kv_heads
    tiles = lists * math.ceil(problem.group / settings.rows)
    splits = _splits(problem, card, tiles, math.ceil(problem.chosen_keys / settings.keys))
    rows, partials = lists * problem.group, None
    if splits > 1:
        partials = problem.q.new_empty(rows * splits * (width + _STATISTICS.value), dtype=torch.float32)
    shared = {
        **result._asdict(),
        "out": pointers_to(result.out, 1, width),
        # A replay then need not allocate it.
        "lse": result.lse if problem.return_lse else None,
        "partials": partials,
        "choices": choices_of(problem),
        "cache": cache_of(problem),
        "scoring": scoring_of(problem),
        "splits": splits,
    }
    # Triton shares the stages out between the loads of entries, of page ids, and of keys.
    chain = 2 if problem.page_table is None else 3
    arguments = {
        **shared,
        "q_tail": None,
        "k_tail": None,
        "v": None if shares_keys else pointers_to(problem.v, settings.keys, width),
        "table": page_table_of(problem),
        "mods": mods_of(problem),
        "dropout": dropout_of(problem),
        "num_warps": settings.warps,
        "num_stages": 1 + chain * (settings.stages - 1),
    }
    for suffix, (q, k) in zip(("", "_tail"), (main, *tail), strict=False):
        columns = block_width(q.shape[3], least)
        arguments[f"q{suffix}"] = pointers_to(q, settings.rows, columns)
        arguments[f"k{suffix}"] = pointers_to(k, settings.keys, columns)
    combine = () if partials is None else (Launch(combine_chosen, rows, shared),)
    return Plan((Launch(chosen_forward, tiles * splits, arguments), *combine), lambda: result)


def _column_blocks(problem: Problem, least: int) -> list[tuple[Tensor, Tensor]]:
    """The one or two pairs whose products add up to a score."""
    q, k, (cut, *rest) = problem.q, problem.k, column_parts(problem.dim, least)
    if problem.qv is not None:
        return [(problem.qv, problem.v), (q, k)]
    return [(q[..., :cut], k[..., :cut]), (q[..., cut:], k[..., cut:])] if rest else [(q, k)]


def _splits(problem: Problem, card: Card, tiles: int, blocks: int) -> int:
    """Splits sum in another order, so with `deterministic=True` the batch has no say."""
    if problem.deterministic:
        return 1
    return max(1, min(problem.num_splits or card.sms // tiles, blocks // _LEAST_BLOCKS, _MOST_SPLITS.value))
