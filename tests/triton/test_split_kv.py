"""The scheduler of splits, on a card with many SMs: it visits each block once, evenly, and has every row combined."""

import collections
import itertools
import random

import pytest
import torch
import triton
import triton.language as tl

from attnkern.api.validation import validate_cached, values
from attnkern.triton.runtime.launch import Card
from attnkern.triton.scheduler.layout import Kernel, layout_for
from attnkern.triton.scheduler.splits import for_each_split
from attnkern.triton.scheduler.work import WHOLE
from tests.support.cases import require
from tests.support.machine import DEVICE, HALF

ROWS, KEYS, GROUP = 16, 64, 4
CARD = Card((9, 0), 32)
KERNEL = Kernel(
    ROWS, KEYS, resident=1, enough=1, gang=2, least_blocks=1, overhead_blocks=1, start_blocks=3, combine_blocks=0
)
Visit = collections.namedtuple("Visit", "program number kv_head row start stop slot")
_MOST_VISITS = tl.constexpr(64)


@triton.jit
def _note(table, split, state):
    steps = (split.first_block + split.start, split.first_block + split.stop)
    fields = (tl.program_id(0), split.sequence.number, split.kv_head, split.row, steps[0], steps[1], split.slot)
    for index in tl.static_range(7):
        tl.store(table + (tl.program_id(0) * _MOST_VISITS + state[0]) * 7 + index, fields[index])
    return (state[0] + 1,)


@triton.jit
def _list_splits(table, work):
    for_each_split(work, tl.arange(0, 8), _note, table, (tl.cast(0, tl.int32),))


def _schedule(requests, kv_heads=2, capacity=1 << 16, kernel=KERNEL, **options):
    """The visits, after checking them against the requests. Only the lengths and offsets have any storage."""
    require("split_kv", *[torch.empty(1, 1, 1, 16, dtype=HALF, device=DEVICE)] * 3)
    queries, keys = zip(*requests, strict=True)
    one = torch.empty(16, dtype=HALF, device=DEVICE)
    q, cache = one.expand(sum(queries), kv_heads * GROUP, 16), one.expand(len(requests), capacity, kv_heads, 16)
    lengths, offsets = (torch.tensor(n, device=DEVICE) for n in (keys, [0, *itertools.accumulate(queries)]))
    options = {"causal": True, "max_seqlen_q": max(queries)} | options
    problem = validate_cached(q, cache, cache, lengths, cu_seqlens_q=offsets, **options).problem
    layout = layout_for(problem, CARD, kernel)
    table = torch.full((layout.programs * _MOST_VISITS.value, 7), -1, dtype=torch.int32, device=DEVICE)
    _list_splits[(layout.programs,)](table, layout.work)
    visits = [Visit(*fields) for fields in table.tolist() if fields[0] >= 0]
    _check(visits, requests, kv_heads, layout, options.get("window", (None,))[0])
    return visits


def _check(visits, requests, kv_heads, layout, left):
    found = collections.defaultdict(list)
    for visit in sorted(visits, key=lambda visit: (visit.start, visit.stop, visit.slot)):
        found[visit.number, visit.kv_head, visit.row].append(visit)
    combined, slots = _combined_rows(layout), [visit.slot for visit in visits if visit.slot != WHOLE.value]
    for number, (queries, keys) in enumerate(requests):
        # A request's keys are counted from the first that it sees.
        keys = keys if left is None else min(keys, queries + left)
        for kv_head, row in itertools.product(range(kv_heads), range(0, queries * GROUP, ROWS)):
            splits = found.pop((number, kv_head, row))
            first = 0 if left is None else max(keys - queries + row // GROUP - left, 0) // KEYS
            end = max(-(-min(keys - queries + (row + ROWS) // GROUP, keys) // KEYS), first + 1)
            assert [first, *(split.stop for split in splits)] == [*(split.start for split in splits), end]
            for down in range(min(ROWS, queries * GROUP - row) if len(splits) > 1 else 0):
                assert combined.pop((number, kv_head, row + down)) == sorted(split.slot + down for split in splits)
            assert (splits[0].slot == WHOLE.value) == (len(splits) == 1)
    assert not found
    assert not combined
    assert len(set(slots)) == len(slots)
    assert all(layout.programs <= slot <= len(layout.work.partials) - min(ROWS, GROUP) for slot in slots)


def _combined_rows(layout):
    """The rows of the partials that the headers name for each row of the result."""
    partials, found = layout.work.partials, {}
    for rows, slot, splits, step, kv_head, row, number in (
        partials[: layout.programs * layout.is_split, :7].view(torch.int32).tolist()
    ):
        for down in range(rows):
            assert (number, kv_head, row + down) not in found
            found[number, kv_head, row + down] = [slot + down + split * step for split in range(splits)]
    return found


def _drawn(seed):
    draw = random.Random(seed)
    queries = [draw.choice([0, 1, 1, 1, 3, 5, 70]) for _ in range(draw.choice([2, 5, 11]))]
    return [(1, 900), *((count, int(2 ** draw.uniform(0, 14))) for count in queries)]


def _loads(visits):
    loads = collections.Counter()
    for visit in visits:
        loads[visit.program] += visit.stop - visit.start + KERNEL.overhead_blocks
    return loads.values()


@pytest.mark.parametrize("seed", range(6))
def test_each_block_of_a_mixed_batch_is_visited_once(seed):
    options = [{}, {"window": (300, 0)}, {"kernel": KERNEL._replace(overhead_blocks=3, half_cost=0.7)}][seed % 3]
    assert _schedule(_drawn(seed), kv_heads=1 + seed % 2, **options)


@pytest.mark.parametrize(
    "requests",
    [[(1, 100)] * 9 + [(1, 60000)], [(40, 30000), (1, 5000)], [(1, 0)] * 3 + [(0, 0)] * 20 + [(2, 50000)]],
    ids=["one long", "a chunk", "empty requests"],
)
def test_no_program_has_much_more_than_its_share(requests):
    loads = _loads(_schedule(requests))
    assert len(loads) >= CARD.sms - 2
    assert max(loads) <= 1.1 * sum(loads) / CARD.sms + 2


def test_a_program_gets_more_blocks_of_tiles_that_cost_less():
    visits = _schedule([(2, 32000), (4, 32000)], kernel=KERNEL._replace(half_cost=0.5), num_splits=30, max_seqlen_q=99)
    longest = [max(visit.stop - visit.start for visit in visits if visit.number == number) for number in range(2)]
    assert longest[0] == pytest.approx(2 * longest[1], abs=2)


def test_few_tiles_that_are_alike_get_a_program_for_each_equal_split():
    visits = _schedule([(1, 6400), (2, 6390), (1, 6399), (4, 6400)])
    assert sorted(visit.program for visit in visits) == list(range(CARD.sms))
    assert {visit.stop - visit.start for visit in visits} == {25}


def test_a_request_with_more_queries_than_max_seqlen_q_is_still_visited(monkeypatch):
    monkeypatch.setattr(values, "may_read", lambda tensor: False)
    assert _schedule([(1, 640), (9, 640)], max_seqlen_q=1)


@pytest.mark.parametrize("num_splits", [1, 3])
def test_no_tile_has_more_than_num_splits(num_splits):
    visits = _schedule([(1, 100), (1, 60000), (6, 9000)], num_splits=num_splits)
    assert max(collections.Counter(visit[1:4] for visit in visits).values()) == num_splits


def test_a_line_too_long_for_32_bits():
    loads = _loads(_schedule([(1, 2**28), (9, 2**28 - 77), (1, 5)], capacity=2**28))
    assert max(loads) <= 1.001 * sum(loads) / CARD.sms
