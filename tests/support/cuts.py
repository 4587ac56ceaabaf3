"""Runs the rows of some sequences through calls that are cut at random, for tests of `invariant=True`."""

import contextlib
import itertools
from typing import NamedTuple
from unittest import mock

import torch

import attnkern
from attnkern import replay
from attnkern.triton import backend
from tests.support.machine import DEVICE


class Sequence(NamedTuple):
    q: torch.Tensor  # [tokens, heads, dim]
    k: torch.Tensor
    v: torch.Tensor


class Piece(NamedTuple):
    """The queries from `start` to `stop` of a sequence, on its keys up to `stop`."""

    number: int
    start: int
    stop: int


class Heads(NamedTuple):
    """What one rank holds."""

    q: slice = slice(None)
    kv: slice = slice(None)


def offsets_of(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=DEVICE)


def dense(sequences, pieces, *, with_gradients=False, **options):
    """Pieces of equal sizes. Like the others, it returns each one's output and lse."""
    q, k, v = (torch.stack(each) for each in zip(*(_rows(sequences, piece) for piece in pieces), strict=True))
    out, lse = attnkern.attention(q.requires_grad_(with_gradients), k, v, return_lse=True, **options)
    return list(zip(out.detach(), lse.detach(), strict=True))


def packed(sequences, pieces, *, with_gradients=False, **options):
    q, k, v = (torch.cat(each) for each in zip(*(_rows(sequences, piece) for piece in pieces), strict=True))
    queries, keys = [stop - start for _, start, stop in pieces], [piece.stop for piece in pieces]
    lengths = offsets_of(queries), offsets_of(keys), max(queries), max(keys)
    out, lse = attnkern.varlen_attention(q.requires_grad_(with_gradients), k, v, *lengths, return_lse=True, **options)
    return list(zip(out.detach().split(queries), lse.detach().split(queries, 1), strict=True))


def cached(sequences, pieces, rng, *, page_size, packs_queries, **options):
    """Without pages, each request has padding on its left. Whatever no query sees is NaN, or a page that was freed."""
    queries, left = [stop - start for _, start, stop in pieces], (options.get("window") or (None,))[0]
    pads = [0 if page_size else rng.randrange(200) for _ in pieces]
    ends = [pad + piece.stop for pad, piece in zip(pads, pieces, strict=True)]
    firsts = [0 if left is None else max(0, piece.start - left) for piece in pieces]
    capacity = -(-(max(ends) + rng.choice((0, 3000))) // (page_size or 1)) * (page_size or 1)
    caches = [each.new_full((len(pieces), capacity, *each.shape[1:]), torch.nan) for each in sequences[0][1:]]
    for index, (piece, pad, first) in enumerate(zip(pieces, pads, firsts, strict=True)):
        for cache, rows in zip(caches, sequences[piece.number][1:], strict=True):
            cache[index, pad + first : pad + piece.stop] = rows[first : piece.stop]
    if page_size:
        count = len(pieces) * capacity // page_size
        order = torch.randperm(count, generator=torch.Generator().manual_seed(rng.getrandbits(32))).to(DEVICE)
        caches = [cache.view(count, page_size, *cache.shape[2:])[order] for cache in caches]
        options["page_table"] = order.argsort().view(len(pieces), -1).int()
        for row, first in zip(options["page_table"], firsts, strict=True):
            row[: first // page_size] = -1
    else:
        options["cache_leftpad"] = torch.tensor(pads, dtype=torch.int32, device=DEVICE)
    rows, lengths = [_rows(sequences, piece)[0] for piece in pieces], torch.tensor(ends, device=DEVICE).int()
    if not packs_queries:
        out, lse = attnkern.kvcache_attention(torch.stack(rows), *caches, lengths, return_lse=True, **options)
        return list(zip(out, lse, strict=True))
    options |= {"cu_seqlens_q": offsets_of(queries), "max_seqlen_q": max(queries)}
    out, lse = attnkern.kvcache_attention(torch.cat(rows), *caches, lengths, return_lse=True, **options)
    return list(zip(out.split(queries), lse.split(queries, 1), strict=True))


@contextlib.contextmanager
def with_sms(sms):
    """Plans for a card that has so many."""
    card = backend.card_of(torch.empty(0, device=DEVICE).device)._replace(sms=sms)
    with mock.patch.object(backend, "card_of", lambda device: card):
        replay.forget()
        yield
    replay.forget()


def differing(found, expected):
    """How many elements differ in any bit. Equality of floats would take -0 for 0."""
    kind = {2: torch.int16, 4: torch.int32}[expected.itemsize]
    return int((found.view(kind) != expected.view(kind)).sum())


def _rows(sequences, piece):
    q, k, v = sequences[piece.number]
    return q[piece.start : piece.stop], k[: piece.stop], v[: piece.stop]
