"""`split_kv` shares out its splits by length: every place in the grid is one split, and the result is the same."""

from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from attnkern.triton.common.paged_kv import Cache
from attnkern.triton.common.sequences import Offsets
from attnkern.triton.split_kv import config
from attnkern.triton.split_kv.scheduler import MOST_SHARING, Splitting, find_slot, slots_of
from tests.support.cases import require
from tests.support.machine import DEVICE, HALF
from tests.support.serving import Cached, check_cached


@triton.jit(do_not_specialize=("requests", "shared_slots"))
def _list_slots(table, lengths, requests, shared_slots):
    splitting, cache, offsets = Splitting(2, 1, 1, shared_slots), Cache(lengths, 1, 0, 0), Offsets(None, 0, 1, requests)
    slots, split = find_slot(splitting, cache, offsets, None, tl.program_id(0))
    combined = slots_of(splitting, cache, offsets, None, slots.entry)
    fields = (slots.entry, split, slots.first, slots.count, combined.first, combined.count)
    for index in tl.static_range(6):
        tl.store(table + 6 * tl.program_id(0) + index, fields[index])


def _counts(lengths, shared_slots):
    """The slots of each request, after checking that they fill the grid and that both kernels agree on them."""
    require("split_kv", *[torch.empty(1, 1, 1, 16, dtype=HALF, device=DEVICE)] * 3)
    table = torch.empty(len(lengths) + shared_slots, 6, dtype=torch.int32, device=DEVICE)
    _list_slots[(len(table),)](table, torch.tensor(lengths, device=DEVICE), len(lengths), shared_slots)
    counts = table[:, 0].bincount(minlength=len(lengths)).tolist()
    runs = [(sum(counts[:entry]), count) for entry, count in enumerate(counts)]
    assert table.tolist() == [[entry, split, *run, *run] for entry, run in enumerate(runs) for split in range(run[1])]
    assert len(counts) == len(lengths)
    assert min(counts) >= 1
    return counts


@pytest.mark.parametrize(("requests", "splits"), [(3, 7), (MOST_SHARING.value - 2, 2)])
def test_equal_requests_get_equal_slots(requests, splits):
    assert _counts([2**29 - 1] * requests, requests * (splits - 1)) == [splits] * requests


@pytest.mark.parametrize("seed", range(4))
def test_no_split_is_longer_than_a_shared_slots_worth(seed):
    lengths = (torch.rand(8, generator=torch.Generator().manual_seed(seed)) * 16).exp2().int().tolist()
    counts = _counts(lengths, 16)
    assert max(length / count for length, count in zip(lengths, counts, strict=True)) <= (sum(lengths) + 8 * 64) / 16


def test_bad_lengths_still_leave_every_request_a_slot():
    assert _counts([-(2**63), 2**63 - 1, -1, 0], 8) == [1, 9, 1, 1]


UNEVEN = Cached(1, (700, 0, 3, 130), causal=True)


@pytest.mark.parametrize(
    "case",
    [
        UNEVEN,
        replace(UNEVEN, seq_q=2, seq_k=(2, 700, 90), window=(400, 0), append=True, page_size=None),
        replace(UNEVEN, seq_q=(1, 40, 0, 2), seq_k=(500, 200, 9, 70), outside=(1, 2)),
    ],
    ids=str,
)
def test_shared_slots_give_the_right_result(monkeypatch, case):
    monkeypatch.setattr(config, "_SHORT_KEYS", 0)
    monkeypatch.setattr(config, "_usual_splits", lambda *arguments: 3)
    check_cached("split_kv", case)


@pytest.mark.gpu
@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.parametrize("lengths", [(1513, 4100, 530, 123, 4803, 434, 3015, 34), (1513, 0, 530, 123) * 8], ids=len)
def test_an_uneven_batch_as_the_card_splits_it(lengths, page_size):
    check_cached("split_kv", replace(UNEVEN, seq_k=lengths, page_size=page_size))
