"""Block lists name exactly the blocks that a mask leaves, and are kept only while they are right."""

import itertools
import threading

import pytest
import torch
import triton
import triton.language as tl
from torch.nn.attention.flex_attention import create_block_mask

import attnkern
from attnkern.api.attention import problem_of
from attnkern.triton.block_sparse import host, reuse
from attnkern.triton.block_sparse.device import FIRST_ROW, block_at, listed_blocks, write_order
from attnkern.triton.common.mask import Band, transposed
from attnkern.triton.common.sequences import Sequence, Span
from attnkern.triton.runtime.launch import card_of
from attnkern.triton.scheduler.host import schedule_key_tiles, schedule_tiles
from benchmarks.harness.oracles import oracle
from tests.support.machine import DEVICE, INTERPRETED, ON_GPU

pytestmark = [
    pytest.mark.skipif(not (ON_GPU or INTERPRETED), reason="needs a GPU or the interpreter"),
    pytest.mark.usefixtures("no_block_lists"),
]
BLOCK_M, BLOCK_N, HEADS = 16, 32, 2
UNCOUNTED = tl.constexpr(-7)


@triton.jit(do_not_specialize=("number", "q_start", "k_start", "seq_q", "seq_k", "left", "right"))
def _read(mods, found, number, q_start, k_start, seq_q, seq_k, left, right, DOWN: tl.constexpr, ACROSS: tl.constexpr):
    """Writes the clauses and the turn of each listed block, to `[heads, tiles, blocks, 2]`."""
    sequence = Sequence(number, Span(number, q_start, seq_q), Span(number, k_start, seq_k), 1.0)
    band = transposed(Band(seq_q, seq_k, left, right)) if mods.keys_down else Band(seq_q, seq_k, left, right)
    head, tile = tl.program_id(0), tl.program_id(1)
    own = found + (head * tl.num_programs(1) + tile) * tl.cdiv(band.seq_k, ACROSS) * 2
    first, end = listed_blocks(mods, sequence, head, band, tile * DOWN, DOWN, ACROSS)
    for entry in range(first, end):
        block, clauses = block_at(mods, tl.cast(entry, tl.int32))
        tl.store(own + 2 * block, clauses)
        if mods.keys_down:
            tl.store(own + 2 * block + 1, write_order(mods, first, block, UNCOUNTED))


def _dense(seq_q, seq_k, batch=1, **options):
    q, k = (torch.zeros(batch, seq, heads, 16, device=DEVICE) for seq, heads in ((seq_q, HEADS), (seq_k, 1)))
    return problem_of(q, k, k, **options)


def _plan(problem, of_keys=False):
    card = card_of(problem.q.device)
    schedule = (
        schedule_key_tiles(problem, BLOCK_N, 1, 2, "sections")
        if of_keys
        else schedule_tiles(problem, BLOCK_M, 2, "pairs")
    )
    return schedule, host.listed_mods(problem, card, schedule, BLOCK_M, BLOCK_N, of_keys=of_keys, ordered=of_keys)


def _build(problem, of_keys=False):
    schedule, listed = _plan(problem, of_keys)
    for launch in (*schedule.preparation, *listed.launches):
        launch.run()
    return listed


def _table(problem, mods, number=0, spans=None):
    """For each head, tile and block: its clauses, or -1 if it is not listed; and its turn."""
    q_start, k_start, seq_q, seq_k = spans or (0, 0, problem.seq_q, problem.seq_k)
    sides = [(seq_q, BLOCK_M), (seq_k, BLOCK_N)][:: -1 if mods.keys_down else 1]
    found = torch.full((HEADS, *itertools.starmap(triton.cdiv, sides), 2), -1, dtype=torch.int32, device=DEVICE)
    right = problem.seq_q if problem.right is None else problem.right
    lengths = (number, q_start, k_start, seq_q, seq_k, problem.left, right)
    _read[found.shape[:2]](mods, found, *lengths, sides[0][1], sides[1][1])
    return found.cpu().unbind(-1)


def _in_any_pair(pairs):
    padded = torch.nn.functional.pad(pairs, (0, -pairs.shape[2] % BLOCK_N, 0, -pairs.shape[1] % BLOCK_M))
    return padded.unflatten(2, (-1, BLOCK_N)).unflatten(1, (-1, BLOCK_M)).any(4).any(2).cpu()


def _check(problem, mods, clauses, number=0, spans=None):
    seq_q, seq_k = (problem.seq_q, problem.seq_k) if spans is None else spans[2:]
    h, q, k = torch.meshgrid(*(torch.arange(size, device=DEVICE) for size in (HEADS, seq_q, seq_k)), indexing="ij")
    ahead = k - (q + seq_k - seq_q)
    in_band = (ahead <= (seq_k if problem.right is None else problem.right)) & (
        -ahead <= (problem.left or seq_k + seq_q)
    )
    holding = torch.stack([clause(number, h, q, k) for clause in clauses])
    is_listed = _in_any_pair(in_band & holding.all(0))
    bits = sum(_in_any_pair(in_band & ~holds).int() << bit for bit, holds in enumerate(holding))
    expected = torch.where(is_listed, bits, -1).int()
    found, orders = _table(problem, mods, number, spans)
    if mods.keys_down:
        expected, is_listed = expected.mT, is_listed.mT
        assert torch.equal(orders[is_listed], (is_listed.cumsum(1) - 1)[is_listed].int())
    else:
        # A tile that sees nothing gets its first block, under every clause.
        expected[..., 0] = torch.where(is_listed.any(2), expected[..., 0], 15)
    assert torch.equal(found, expected)


def _stripes(b, h, q, k):
    return ((q // 40 + k // 70 + h + b) % 3 != 1) & ((q < 16) | (q >= 32))


def _causal(b, h, q, k):
    return q >= k


STRIPES = (lambda b, h, q, k: (q // 40 + k // 70 + h + b) % 3 != 1, lambda b, h, q, k: (q < 16) | (q >= 32))


@pytest.mark.parametrize("of_keys", [False, True])
@pytest.mark.parametrize("options", [{}, {"window": (50, 3)}])
def test_lists_hold_the_seen_blocks_and_the_clauses_that_matter(options, of_keys):
    problem = _dense(70, 100, batch=2, mask_mod=_stripes, **options)
    _check(problem, _build(problem, of_keys).mods, STRIPES, number=1)


def test_write_orders_are_counted_across_many_tiles():
    problem = _dense(16, 20 * BLOCK_N, mask_mod=lambda b, h, q, k: k // 64 % 3 != 1)
    _check(problem, _build(problem, of_keys=True).mods, [lambda b, h, q, k: k // 64 % 3 != 1])


def _packed(lengths, longest, **options):
    offsets = torch.tensor([3, *lengths], device=DEVICE).cumsum(0).int()
    q = torch.zeros(sum(lengths) + 5, HEADS, 16, device=DEVICE)
    packing = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": longest, "max_seqlen_k": longest}
    spans = [(start, start, length, length) for start, length in zip(offsets.tolist(), lengths, strict=False)]
    return problem_of(q, q[:, :1], q[:, :1], **packing, **options), spans


@pytest.mark.parametrize("of_keys", [False, True])
def test_packed_sequences_have_lists_of_their_own(of_keys):
    problem, spans = _packed([33, 1, 0, 65], 65, mask_mod=_stripes)
    mods = _build(problem, of_keys).mods
    for number in (0, 1, 3):
        _check(problem, mods, STRIPES, number, spans[number])


def test_a_sequence_beyond_max_seqlen_masks_every_block_and_invalidates_no_other():
    problem, spans = _packed([70, 30], 70, mask_mod=_causal)
    problem = problem._replace(max_seqlen_q=30, max_seqlen_k=30)
    mods = _build(problem, of_keys=True).mods
    clauses, orders = _table(problem, mods, 0, spans[0])
    assert (clauses == 15).all()
    assert (orders == UNCOUNTED.value).all()
    _check(problem, mods, [_causal], 1, spans[1])


@pytest.mark.parametrize("block_size", [32, 8, 40])
def test_a_block_mask_of_any_size_lists_the_blocks_of_its_mask(block_size):
    block_mask = create_block_mask(_stripes, 1, HEADS, 70, 100, DEVICE, block_size)
    problem, plain = _dense(70, 100, block_mask=block_mask), _dense(70, 100, mask_mod=_stripes)
    found, expected = (_table(one, _build(one).mods)[0] for one in (problem, plain))
    assert torch.equal(found.sign(), expected.sign())


def test_lists_have_no_axis_that_the_mask_ignores():
    def size(mask_mod):
        return _plan(_dense(64, 64, batch=3, mask_mod=mask_mod))[1].mods.lists.base.numel() - FIRST_ROW.value

    assert size(lambda b, h, q, k: q + b >= k) == 3 * size(_causal)
    assert size(lambda b, h, q, k: q + h >= k) == HEADS * size(_causal)


def test_lists_that_would_be_too_large_are_done_without(monkeypatch):
    monkeypatch.setattr(host, "MAX_LIST_SIZE", 1)
    q = torch.randn(1, 70, 1, 16, device=DEVICE)
    oracle.check(attnkern.attention(q, q, q, mask_mod=_stripes, variant="triton"), None, q, q, q, mask_mod=_stripes)


def test_a_mask_without_tensors_is_listed_once_it_has_run():
    problem = _dense(40, 40, mask_mod=_causal)
    assert _plan(problem)[1].launches
    assert _build(problem).launches
    assert not _plan(problem)[1].launches
    assert _plan(_dense(40, 40, mask_mod=_causal, window=(5, 0)))[1].launches


def _documents(end):
    ids = (torch.arange(64, device=DEVICE) >= end).int()

    def mask_mod(b, h, q, k):
        return ids[q] == ids[k]

    return ids, mask_mod, _dense(64, 64, mask_mod=mask_mod)


def test_lists_are_built_again_only_for_new_values():
    ids, mask_mod, problem = _documents(32)
    first = _build(problem).mods.lists.base
    # A build would repair the first row. Before it, new memory may hold the number of the next call.
    first[: FIRST_ROW.value + 1] = 0
    assert _build(_documents(32)[2]).mods.lists.base is first
    assert first[FIRST_ROW.value] == 0
    ids.data[5] = 1
    _check(problem, _build(problem).mods, [mask_mod])


def test_a_call_that_stops_after_noticing_a_change_leaves_it_to_the_next():
    ids, mask_mod, problem = _documents(32)
    _build(problem)
    ids[5] = 1
    _plan(problem)[1].launches[0].run()
    _check(problem, _build(problem).mods, [mask_mod])


def test_large_tensors_get_no_snapshot(monkeypatch):
    monkeypatch.setattr(host, "MAX_WATCHED_BYTES", 255)
    assert len(_build(_documents(32)[2]).launches) == 1
    assert not reuse._entries


def test_each_thread_has_its_own_lists():
    problem, others = _documents(32)[2], []
    own = _build(problem).mods.lists.base
    thread = threading.Thread(target=lambda: others.append(_plan(problem)[1].mods.lists.base))
    thread.start()
    thread.join()
    assert others[0] is not own


@pytest.mark.parametrize(("limit", "value"), [("MAX_ENTRIES", 2), ("MAX_BYTES", 32)])
def test_the_least_recently_used_lists_go_first(monkeypatch, limit, value):
    monkeypatch.setattr(reuse, limit, value)
    problems = [_dense(length, length, mask_mod=_causal) for length in (8, 9, 10)]
    for number in (0, 1, 0, 2):
        _build(problems[number])
    assert [bool(_plan(problem)[1].launches) for problem in problems] == [False, True, False]
