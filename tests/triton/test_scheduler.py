"""Every tile is computed exactly once, and the programs get about the same work."""

import itertools
import operator

import pytest
import torch
import triton
import triton.language as tl

from attnkern.api.attention import problem_of
from attnkern.api.validation import validate_packed
from attnkern.triton.scheduler.device import (
    Schedule,
    is_spare,
    step_count,
    tile_at,
    tile_count,
    tile_in_sections,
    tile_with_last_section,
)
from attnkern.triton.scheduler.host import schedule_tiles
from tests.support.cases import require
from tests.support.machine import DEVICE, HALF

BLOCK_M = 128
ORDERS = ["pairs", "singles", "sections"]


@triton.jit(do_not_specialize=(*Schedule._fields[:-1], "first_head"))
def _list_tiles(
    table,
    heads,
    all_heads,
    tiles_per_head,
    pairs,
    sorted_heads,
    seq_q,
    seq_k,
    metadata,
    first_head,
    ORDER: tl.constexpr,
):
    schedule = Schedule(heads, all_heads, tiles_per_head, pairs, sorted_heads, seq_q, seq_k, metadata)
    if is_spare(schedule):
        return
    for step in range(step_count(schedule) if ORDER == "pairs" else 1):
        if ORDER == "sections":
            tile = tile_in_sections(schedule, tl.program_id(0), 1, first_head)
        else:
            tile = tile_at(schedule, step, 1, ORDER == "pairs")
        row = table + 4 + 4 * tl.atomic_add(table, 1)
        tl.store(row, tile.sequence.number)
        tl.store(row + 1, tile.head)
        tl.store(row + 2, tile.row)
        tl.store(row + 3, tl.program_id(0))
        tl.store(table + 1, tile_count(schedule))


def _visits(problem, resident, order, part=None):
    """The sequence, head, index and program of each tile that is visited."""
    require("triton_persistent", problem.q, problem.k, problem.v)
    schedule = schedule_tiles(problem, BLOCK_M, resident, order)
    for launch in schedule.preparation:
        launch.run()
    table = torch.zeros(1024, 4, dtype=torch.int32, device=DEVICE)
    programs, of_part = schedule.of_heads(*part) if part else (schedule.programs, {"first_head": 0})
    # The interpreter of Triton 3.7 cannot add a constexpr to a tensor.
    of_part["first_head"] = operator.index(of_part["first_head"])
    _list_tiles[(programs,)](
        table, **{name: schedule.arguments[name] for name in Schedule._fields} | of_part, ORDER=order
    )
    visits, counted, *_ = table[0].tolist()
    assert visits == counted
    return [tuple(row) for row in table[1 : 1 + visits].tolist()]


def _dense(batch, heads, tiles_per_head, causal=True):
    q = torch.empty(batch, tiles_per_head * BLOCK_M, heads, 16, dtype=HALF, device=DEVICE)
    return problem_of(q, q, q, causal=causal)


def _packed(heads, lengths):
    q = torch.empty(sum(lengths), heads, 16, dtype=HALF, device=DEVICE)
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], device=DEVICE)
    return validate_packed(q, q, q, offsets, offsets, max(lengths), max(lengths), causal=True).problem


def _most_work_above_the_mean(visits):
    """In blocks of keys, under a causal mask."""
    _, _, indices, programs = torch.tensor(visits).T
    work = torch.bincount(programs, weights=indices + 1.0)
    return work.max() - work.mean()


@pytest.mark.parametrize(("order", "causal"), [("pairs", True), ("pairs", False), ("sections", True)])
def test_every_tile_is_visited_once(order, causal):
    for (batch, heads), tiles_per_head, resident in itertools.product([(1, 1), (1, 4), (3, 3)], (1, 2, 5), (1, 3, 4)):
        visits = _visits(_dense(batch, heads, tiles_per_head, causal), resident, order)
        expected = itertools.product(range(batch), range(heads), range(tiles_per_head))
        assert sorted(visit[:3] for visit in visits) == list(expected)


@pytest.mark.parametrize(("first", "heads"), [(0, 9), (0, 4), (4, 4), (8, 1)])
def test_a_part_of_the_heads_has_their_tiles_alone(first, heads):
    visits = _visits(_dense(3, 3, 2), 3, "sections", (first, heads))
    expected = [(*divmod(head, 3), index) for head in range(first, first + heads) for index in range(2)]
    assert sorted(visit[:3] for visit in visits) == expected


@triton.jit(do_not_specialize=["last_heads"])
def _list_with_last_section(table, last_heads):
    """Heads 1 to 7 of three sequences of three, with two tiles each, in sections of two heads."""
    one = tl.full((), 1, tl.int32)
    schedule = Schedule(3 * one, 7 * one, 2 * one, 0 * one, 2 * one, one, one, None)
    tile = tile_with_last_section(schedule, tl.program_id(0), 1, one, last_heads)
    tl.store(table + tl.program_id(0), 10 * (3 * tile.sequence.number + tile.head) + tile.row)


@pytest.mark.parametrize(
    "sections", [[[1], [2, 3], [4, 5], [6, 7]], [[1, 2], [3, 4, 5, 6, 7]], [[1, 2, 3, 4, 5, 6, 7]]], ids=str
)
def test_the_last_section_may_be_longer(sections):
    problem = _dense(1, 1, 1)
    require("triton_persistent", problem.q, problem.k, problem.v)
    table = torch.zeros(14, dtype=torch.int32, device=DEVICE)
    _list_with_last_section[(14,)](table, len(sections[-1]))
    assert table.tolist() == [10 * head + index for heads in sections for index in (1, 0) for head in heads]


@pytest.mark.parametrize("order", ORDERS)
def test_every_packed_tile_is_visited_once(order):
    lengths, heads = (300, 0, 1, 640, 128, 129, 300, 0, 50), 3
    tiles = [range(triton.cdiv(length, BLOCK_M)) for length in lengths]
    expected = [(b, h, index) for b in range(len(lengths)) for h in range(heads) for index in tiles[b]]
    assert sorted(visit[:3] for visit in _visits(_packed(heads, lengths), 4, order)) == expected


@pytest.mark.parametrize("is_packed", [False, True])
def test_sections_give_out_the_tiles_of_a_head_from_long_to_short(is_packed):
    # The deterministic backward pass would deadlock in any other order.
    visits = _visits(_packed(5, (600, 200, 900)) if is_packed else _dense(2, 5, 4), 6, "sections")
    by_head = sorted(visits, key=lambda visit: (*visit[:2], visit[3]))
    for _, own in itertools.groupby(by_head, key=lambda visit: visit[:2]):
        indices = [visit[2] for visit in own]
        assert indices == sorted(indices, reverse=True)


@pytest.mark.parametrize(("heads", "tiles_per_head"), [(3, 9), (5, 10), (9, 11)])
def test_no_program_is_half_a_long_tile_above_the_mean(heads, tiles_per_head):
    assert _most_work_above_the_mean(_visits(_dense(1, heads, tiles_per_head), 12, "pairs")) < tiles_per_head / 2


def test_very_uneven_sequences_leave_no_program_a_long_tile_above_the_mean():
    lengths = (100, 700, 30, 250, 20 * BLOCK_M, 400, 5, 1200, 130)
    assert _most_work_above_the_mean(_visits(_packed(3, lengths), 12, "pairs")) < 20
