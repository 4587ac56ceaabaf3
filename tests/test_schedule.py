"""Every tile is computed exactly once, and the programs get about the same work."""

import itertools

import pytest
import torch
import triton
import triton.language as tl

from attnkern.triton.dealing import deal_tiles
from attnkern.triton.device.schedule import Schedule, step_count, tile_at
from attnkern.validation import validate
from tests.support.cases import require
from tests.support.machine import DEVICE, HALF

ROWS = 128


@triton.jit(do_not_specialize=Schedule._fields)
def _mark_tiles(visits, owners, heads, all_heads, tiles_per_head, pairs, sorted_heads, seq_q, seq_k, directory):
    schedule = Schedule(heads, all_heads, tiles_per_head, pairs, sorted_heads, seq_q, seq_k, directory)
    for step in range(step_count(schedule, True)):
        sequence, head, index = tile_at(schedule, step, 1, True)
        number = (sequence.number * heads + head) * tiles_per_head + index
        tl.atomic_add(visits + number, 1)
        tl.store(owners + number, tl.program_id(0))


def _deal(batch, heads, tiles_per_head, resident, causal):
    """How often each tile is visited, and by which program."""
    q = torch.empty(batch, tiles_per_head * ROWS, heads, 16, dtype=HALF, device=DEVICE)
    require("triton_persistent", q, q, q)
    programs, sizes, _ = deal_tiles(validate(q, q, q, causal=causal), ROWS, resident, "pairs")
    visits, owners = torch.zeros(2, batch * heads, tiles_per_head, dtype=torch.int32, device=DEVICE)
    _mark_tiles[(programs,)](visits.flatten(), owners.flatten(), *(sizes[name] for name in Schedule._fields))
    return visits.cpu(), owners.cpu()


@pytest.mark.parametrize("causal", [False, True])
def test_every_tile_is_visited_once(causal):
    for (batch, heads), tiles_per_head, resident in itertools.product([(1, 1), (1, 4), (3, 3)], (1, 2, 5), (1, 3, 4)):
        visits, _ = _deal(batch, heads, tiles_per_head, resident, causal)
        assert (visits == 1).all(), (batch, heads, tiles_per_head, resident)


@pytest.mark.parametrize(("heads", "tiles_per_head"), [(3, 9), (5, 10), (9, 11)])
def test_no_program_is_half_a_long_tile_above_the_mean(heads, tiles_per_head):
    _, owners = _deal(1, heads, tiles_per_head, 12, causal=True)
    key_blocks = torch.arange(1, tiles_per_head + 1).expand_as(owners)
    work = torch.bincount(owners.flatten(), weights=key_blocks.flatten())
    assert work.max() - work.mean() < tiles_per_head / 2
