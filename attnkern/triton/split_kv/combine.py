"""The kernel that combines the splits of a tile, and the writing of finished rows."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from attnkern.triton.common.load_store import Pointers, locate_rows, rounded
from attnkern.triton.common.scoring import Scoring, load_descale, load_value_descale, unit_of
from attnkern.triton.common.sequences import Rows, Sequence, Tile, divide, first_statistic, rows_at
from attnkern.triton.common.softmax import finish, max_score, no_keys, rescale_to, split_factors, store_stats
from attnkern.triton.scheduler.partials import EXTRA_COLUMNS, Header, read_header, row_at


class Results(NamedTuple):
    out: Pointers
    lse: tl.tensor | None
    stats: tl.tensor | None
    max_scores: tl.tensor | None
    heads: tl.tensor
    group: tl.tensor
    seq_q: tl.tensor
    width: tl.constexpr  # of `out`, padded


RESULT_PARAMETERS = ("heads", "group", "seq_q")
THREADS = tl.constexpr(128)


@triton.jit(do_not_specialize=(*RESULT_PARAMETERS, "parts"))
def combine_splits(
    out: Pointers,
    lse: "tl.tensor | None",
    stats: "tl.tensor | None",
    max_scores: "tl.tensor | None",
    heads: tl.tensor,
    group: tl.tensor,
    seq_q: tl.tensor,
    scoring: Scoring,
    partials: tl.tensor,
    parts: tl.tensor,  # programs for each header
    AT_ONCE: tl.constexpr,  # rows of the partials
    IN_ORDER: tl.constexpr,  # whether the splits must be summed one by one
    OVERLAPS: tl.constexpr,
) -> None:
    index, part = divide(tl.program_id(0), parts)
    if OVERLAPS:
        # Even a program with nothing to do waits, or later work could overtake the kernel before.
        gdc_wait()
    header = read_header(partials, index, out.block_dim)
    each, _ = divide(tl.maximum(header.rows, 0) + parts - 1, parts)
    span = (part * each, tl.minimum(part * each + each, header.rows))
    if span[0] < span[1]:
        _combine_rows(
            Results(out, lse, stats, max_scores, heads, group, seq_q, out.block_dim),
            scoring,
            partials,
            header,
            span,
            AT_ONCE,
            IN_ORDER,
        )


@triton.jit
def _combine_rows(
    results: Results,
    scoring: Scoring,
    partials: tl.tensor,
    header: Header,
    span: tl.tuple,
    AT_ONCE: tl.constexpr,
    IN_ORDER: tl.constexpr,
) -> None:
    """Few splits leave a program many rows, and many splits few. Either way, the time goes in waiting for loads."""
    if header.splits <= 4:
        _combine(results, scoring, partials, header, span, 4 if IN_ORDER else 2, AT_ONCE // 4, IN_ORDER)
    elif header.splits <= 16:
        _combine(results, scoring, partials, header, span, 16, AT_ONCE // 16, IN_ORDER)
    else:
        _combine(results, scoring, partials, header, span, AT_ONCE, 1, IN_ORDER)


@triton.jit
def _combine(
    results: Results,
    scoring: Scoring,
    partials: tl.tensor,
    header: Header,
    span: tl.tuple,  # of the header's rows
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    IN_ORDER: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = results.width
    unit = unit_of(scoring, load_descale(scoring, header.sequence, header.kv_head))
    v_descale = load_value_descale(scoring, header.sequence, header.kv_head)
    for first_row in range(span[0], span[1], ROWS):
        down = first_row + tl.arange(0, ROWS)
        row_max, row_sum, acc = no_keys(ROWS, WIDTH)
        if SPLITS == 2:
            row_max, row_sum, acc = _sum_in_pairs(partials, header, tl.minimum(down, span[1] - 1), unit, WIDTH)
        else:
            for first in range(0, header.splits, SPLITS):
                splits = first + tl.arange(0, SPLITS)[None, :]
                starts = row_at(partials, header.slot + splits * header.slot_rows + down[:, None], WIDTH)
                exists = (down < span[1])[:, None] & (splits < header.splits)
                maxima, sums = tl.load(starts + WIDTH, exists, float("-inf")), tl.load(starts + WIDTH + 1, exists, 0.0)
                values = tl.load(starts[:, :, None] + tl.arange(0, WIDTH)[None, None, :], exists[:, :, None], other=0.0)
                new_max = tl.maximum(row_max, tl.max(maxima, 1))
                if IN_ORDER:
                    earlier = starts - header.slot_rows * (WIDTH + EXTRA_COLUMNS)
                    before = tl.load(earlier + WIDTH, exists & (splits > first), float("-inf"))
                    before = tl.maximum(tl.associative_scan(before, 1, _larger), row_max[:, None])
                    # The steps of `add_split`. Only its sums need wait for each other.
                    _, rescales, weights = split_factors(before, maxima, unit)
                    rescales = tl.where(exists, rescales, 1.0)[:, None, :]
                    row_sum = tl.sum(_add_in_order(row_sum[:, None], rescales, (sums * weights)[:, None, :]), 1)
                    acc = _add_in_order(acc, rescales, (values * weights[:, :, None]).permute(0, 2, 1))
                else:
                    weights, rescale = rescale_to(new_max[:, None], maxima, unit), rescale_to(new_max, row_max, unit)
                    row_sum = row_sum * rescale + tl.sum(weights * sums, 1)
                    acc = acc * rescale[:, None] + tl.sum(weights[:, :, None] * values, 1)
                row_max = new_max
        query, head, _ = rows_at(header.sequence, header.kv_head, results.group, header.row + down)
        own = Rows(query, head, down < span[1])
        write_rows(results, scoring, header.sequence, own, header.kv_head, v_descale, (row_max, row_sum, acc))


@triton.jit
def _add_in_order(total: tl.tensor, rescales: tl.tensor, terms: tl.tensor) -> tl.tensor:
    """Along the last of three axes."""
    rescales, terms = tl.broadcast(rescales, terms)
    if terms.shape[2] == 2:
        for step in tl.static_range(2):
            total = tl.fma(total, tl.split(rescales)[step], tl.split(terms)[step])
    else:
        for half in tl.static_range(2):
            total = _add_in_order(total, _halves(rescales)[half], _halves(terms)[half])
    return total


@triton.jit
def _halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(x.reshape(x.shape[0], x.shape[1], 2, x.shape[2] // 2).permute(0, 1, 3, 2))


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _sum_in_pairs(
    partials: tl.tensor, header: Header, down: tl.tensor, unit: tl.tensor, WIDTH: tl.constexpr
) -> tl.tuple:
    """In this shape each thread has one row, and works out the weights of no other."""
    ROWS: tl.constexpr = down.shape[0]
    RUN: tl.constexpr = min(WIDTH, 4 * THREADS // ROWS)
    columns = (tl.arange(0, WIDTH // RUN)[:, None] * RUN + tl.arange(0, RUN)[None, :])[None, :, :]
    row_max, row_sum, acc = no_keys(ROWS, WIDTH)
    acc = acc.reshape(ROWS, WIDTH // RUN, RUN)
    for split in range(0, header.splits, 2):
        has_pair = split + 1 < header.splits
        one = row_at(partials, header.slot + split * header.slot_rows + down, WIDTH)
        other = row_at(partials, header.slot + (split + has_pair) * header.slot_rows + down, WIDTH)
        values = tl.load(one[:, None, None] + columns), tl.load(other[:, None, None] + columns)
        maxima = tl.load(one + WIDTH), tl.load(other + WIDTH)
        sums = tl.load(one + WIDTH + 1), tl.load(other + WIDTH + 1)
        new_max = tl.maximum(row_max, tl.maximum(*maxima))
        # A last split that has no pair is read twice.
        rescale, share = rescale_to(new_max, row_max, unit), tl.where(has_pair, 1.0, 0.5)
        weight, other_weight = (
            share * rescale_to(new_max, maxima[0], unit),
            share * rescale_to(new_max, maxima[1], unit),
        )
        row_max, row_sum = new_max, row_sum * rescale + weight * sums[0] + other_weight * sums[1]
        acc = acc * rescale[:, None, None] + weight[:, None, None] * values[0] + other_weight[:, None, None] * values[1]
    return row_max, row_sum, acc.reshape(ROWS, WIDTH)


@triton.jit
def write_rows(
    results: Results,
    scoring: Scoring,
    sequence: Sequence,
    rows: Rows,
    kv_head: tl.tensor,
    v_descale: tl.tensor,  # loaded early, or the last step would wait for memory
    state: tl.tuple,
) -> None:
    row_max, row_sum, acc = state
    tile = Tile(sequence, rows.head, rows.query)
    factor, row_lse = finish(row_max, row_sum, scoring, tile, kv_head, v_descale)
    queries = sequence.queries
    addresses, inside = locate_rows(results.out, queries.batch, queries.start + rows.query, rows.head, rows.inside)
    tl.store(addresses, rounded(acc * factor[:, None], results.out.base.dtype.element_ty), inside)
    write_statistics(results, scoring, sequence, rows, kv_head, (row_max, row_sum, row_lse))


@triton.jit
def write_statistics(
    results: Results, scoring: Scoring, sequence: Sequence, rows: Rows, kv_head: tl.tensor, statistics: tl.tuple
) -> None:
    row_max, row_sum, row_lse = statistics
    tile = Tile(sequence, rows.head, rows.query)
    first_row = first_statistic(sequence.queries, rows.head, results.heads, results.seq_q)
    if results.lse is not None:
        tl.store(results.lse + first_row + rows.query, row_lse, rows.inside)
    if results.stats is not None:
        store_stats(results.stats + 2 * (first_row + rows.query), rows.inside, row_max, row_sum, scoring, tile)
    if results.max_scores is not None:
        largest = max_score(row_max, row_sum, scoring, tile, kv_head)
        tl.store(results.max_scores + first_row + rows.query, largest, rows.inside)
