"""With `invariant=True`, a row has the same bits however it is reached."""

import functools
import itertools
import random
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl

from attnkern import replay
from attnkern.triton.common import chunks
from attnkern.triton.config import invariant
from attnkern.triton.scheduler import layout
from benchmarks.harness.oracles import oracle
from tests.support import cuts
from tests.support.cuts import Piece, Sequence
from tests.support.machine import DEVICE, ON_GPU


class Model(NamedTuple):
    dtype: torch.dtype
    heads: int
    kv_heads: int
    dim: int
    dim_v: int
    page_size: int
    causal: bool = True
    window: tuple | None = None
    softcap: float | None = None
    sinks: bool = False
    spread: float = 1  # of the logits


MODELS = {
    "plain": Model(torch.bfloat16, 8, 2, 128, 128, 16),
    "window-and-sinks": Model(
        torch.float16, 16 if ON_GPU else 4, 2, 64, 64, 5, window=(1300 if ON_GPU else 70, 0), sinks=True
    ),
    "capped": Model(torch.bfloat16, 4, 2, 256, 256, 64, softcap=5.0, spread=4),
    "two-parts": Model(torch.float16, 3, 1, 192, 128, 1, spread=8),
    "no-mask": Model(torch.bfloat16, 2, 2, 80, 80, 256, causal=False, spread=1e4),
    "both-sides": Model(torch.float16, 4, 2, 32, 48, 16, causal=False, window=(600 if ON_GPU else 40, 20)),
}
# On a GPU, past the chunks of the least size.
_LONGEST = 40_000 if ON_GPU else 300
_SEEDS = 12 if ON_GPU else 1
# Of a chunk. With fewer it might be a short request.
_LEAST_QUERIES, _MOST_QUERIES = (65, 700) if ON_GPU else (33, 40)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """The interpreter would take minutes over rows that have many of the real ones."""
    if not ON_GPU:
        rows = {dims: row._replace(keys=16, chunk=2) for dims, row in invariant.SM90.items()}
        monkeypatch.setattr(invariant, "SM90", rows)
    replay.forget()


def _sequences(model, lengths, seed):
    generator = torch.Generator(DEVICE).manual_seed(seed)

    def normal(*size, gain=1):
        return (gain * torch.randn(size, generator=generator, device=DEVICE)).to(model.dtype)

    shapes = ((model.heads, model.dim), (model.kv_heads, model.dim), (model.kv_heads, model.dim_v))
    gains = (model.spread, 1, 1)
    return [
        Sequence(*(normal(n, *shape, gain=gain) for shape, gain in zip(shapes, gains, strict=True))) for n in lengths
    ]


class _Trial:
    """Some sequences, and the bits that their last rows have in a training call of their own."""

    def __init__(self, model, seed):
        self.model, self.rng = model, random.Random(seed)
        lengths = [self.rng.randrange(_LONGEST // share, 2 * _LONGEST // share) for share in (2, 16, 60)]
        self.sequences = _sequences(model, lengths, seed)
        self.options = {"causal": model.causal, "window": model.window, "softcap": model.softcap}
        self.options["sinks"] = torch.linspace(-2, 6, model.heads, device=DEVICE) if model.sinks else None
        self.whole = [Piece(n, 0 if ON_GPU else max(0, each - _MOST_QUERIES), each) for n, each in enumerate(lengths)]
        keywords = {"with_gradients": True, "invariant": True, "variant": None if ON_GPU else "triton", **self.options}
        self.expected = [cuts.dense(self.sequences, [piece], **keywords)[0] for piece in self.whole]

    def pieces(self, count, sizes):
        found = []
        for number, first, end in self.rng.choices(self.whole, k=count):
            size = min(self.rng.choice(sizes), end - first)
            # Without a causal mask, an earlier piece would see fewer keys.
            stop = self.rng.randint(first + size, end) if self.model.causal else end
            found.append(Piece(number, stop - size, stop))
        return found

    def check(self, call, pieces, *arguments, heads=None, **keywords):
        own, kv = heads or cuts.Heads()
        sequences = [Sequence(q[:, own], k[:, kv], v[:, kv]) for q, k, v in self.sequences]
        options = self.options | ({"sinks": self.options["sinks"][own]} if self.model.sinks else {})
        results = call(sequences, pieces, *arguments, invariant=True, **options, **keywords)
        for piece, (out, lse) in zip(pieces, results, strict=True):
            (expected_out, expected_lse), first = self.expected[piece.number], self.whole[piece.number].start
            rows = slice(piece.start - first, piece.stop - first)
            counts = cuts.differing(out, expected_out[rows, own]), cuts.differing(lse, expected_lse[own, rows])
            assert counts == (0, 0), f"{piece} of {out.numel()} elements, {call.__name__}, {heads}, {keywords}"

    def on_a_cache(self, pieces, *, paged=True, packs_queries=True, **keywords):
        page_size, splits = self.model.page_size if paged else None, self.rng.choice((None, None, 1, 3))
        with cuts.with_sms(self.rng.choice((5, 31, 132, 132) if ON_GPU else (1, 3, 8))):
            keywords |= {"page_size": page_size, "packs_queries": packs_queries, "num_splits": splits}
            self.check(cuts.cached, pieces, self.rng, **keywords)

    def rank(self):
        """One KV head, with all of its group or the last half."""
        group, kv_head = self.model.heads // self.model.kv_heads, self.rng.randrange(self.model.kv_heads)
        return cuts.Heads(slice(kv_head * group + group // 2, (kv_head + 1) * group), slice(kv_head, kv_head + 1))


def _trial(model, seed):
    """A GPU has no memory to keep them all, and the interpreter no time to make them again."""
    trial = (_Trial if ON_GPU else _kept_trial)(MODELS[model], seed)
    trial.rng.seed(seed)
    return trial


_kept_trial = functools.cache(_Trial)


def _training(trial, variant):
    rng = trial.rng
    trial.check(cuts.packed, rng.sample(trial.whole, 3), with_gradients=True, variant=variant)
    trial.check(cuts.dense, 2 * trial.pieces(1, range(_LEAST_QUERIES, _MOST_QUERIES)), variant=variant)


def _chunks(trial, variant):
    sizes = (1, 1, 3, trial.rng.randrange(_LEAST_QUERIES, _MOST_QUERIES))
    trial.on_a_cache([*trial.pieces(4, sizes), *trial.pieces(1, sizes[-1:])], variant=variant)


def _decodes(trial, variant):
    count = trial.rng.choice((1, 4, 40) if ON_GPU else (3,))
    trial.on_a_cache(trial.pieces(count, (1,)), variant=variant)
    trial.on_a_cache(trial.pieces(count, (1,)), paged=False, packs_queries=False, heads=trial.rank(), variant=variant)


def _drafts(trial, variant):
    trial.on_a_cache(trial.pieces(trial.rng.choice((1, 3, 20) if ON_GPU else (2,)), (8,)), variant=variant)
    trial.check(cuts.dense, trial.pieces(1, (2,)), variant=variant)


_WAYS = {"training": _training, "chunks": _chunks, "decodes": _decodes, "drafts": _drafts}
_PORTABLE = {"training": "triton_persistent_tma", "chunks": "triton", "decodes": "split_kv", "drafts": "split_kv"}


@pytest.mark.gpu
@pytest.mark.parametrize("way", _WAYS)
@pytest.mark.parametrize("model", MODELS)
def test_the_default_kernels_give_the_same_bits(model, way):
    for seed in range(_SEEDS):
        _WAYS[way](_trial(model, seed), None)


@pytest.mark.parametrize(("way", "variant"), _PORTABLE.items())
@pytest.mark.parametrize("model", list(MODELS)[:3] if ON_GPU else ["window-and-sinks"])
def test_the_portable_kernels_give_the_same_bits(model, way, variant):
    for seed in range(_SEEDS):
        _WAYS[way](_trial(model, seed), variant)


def test_so_does_a_head_dim_of_two_parts():
    _drafts(_trial("two-parts", 0), "split_kv")


@pytest.mark.parametrize("model", MODELS if ON_GPU else ["window-and-sinks", "two-parts"])
def test_those_bits_are_right(model):
    trial = _trial(model, 0)
    for (number, _, end), (out, lse) in zip(trial.whole, trial.expected, strict=True):
        q, k, v = trial.sequences[number]
        rows = min(_LEAST_QUERIES, end)
        oracle.check(out[None, -rows:], lse[None, :, -rows:], q[None, -rows:], k[None], v[None], **trial.options)


@triton.jit
def _describe_blocks(chunks_of, first_blocks, are_starts, COUNT: tl.constexpr):
    block = tl.arange(0, COUNT)
    tl.store(chunks_of + block, chunks.chunk_of(block, 4))
    tl.store(first_blocks + block, chunks.first_block_of(chunks.chunk_of(block, 4), 4))
    tl.store(are_starts + block, chunks.starts_chunk(block, 4).to(tl.int32))


def test_the_host_and_the_kernels_agree_on_the_chunks():
    sizes = [4] * 32 + [8] * 16 + [16] * 16 + [32] * 16
    starts = [0, *itertools.accumulate(sizes)]
    expected = [chunk for chunk, size in enumerate(sizes) for _ in range(size)]
    found = torch.empty(3, len(expected), dtype=torch.int32, device=DEVICE)
    _describe_blocks[(1,)](*found, len(expected))
    are_starts = [int(block > 0 and block in starts) for block in range(len(expected))]
    assert found.tolist() == [expected, [starts[chunk] for chunk in expected], are_starts]
    assert [chunks.count_chunks(10 * block + 1, 40) - 1 for block in range(len(expected))] == expected


def test_chunks_that_find_no_slot_go_to_the_first_split(monkeypatch):
    trial = _trial("window-and-sinks", 0)
    piece = Piece(0, trial.whole[0].stop - 1, trial.whole[0].stop)
    monkeypatch.setattr(layout, "_CHUNK_BYTES", 0)
    with cuts.with_sms(2):
        for count in (1, 3):
            trial.check(cuts.cached, [piece] * count, trial.rng, page_size=5, packs_queries=True, variant="split_kv")
