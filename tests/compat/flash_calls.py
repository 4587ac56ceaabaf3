"""Writes a test's call in FlashAttention's words, and says in ours what the oracles should expect of it."""

import itertools
import math
from dataclasses import dataclass

import torch

from benchmarks.harness.oracles import cache_oracle
from tests.support import grading
from tests.support.formats import bits
from tests.support.machine import DEVICE
from tests.support.serving import Cached
from tests.support.training import Result, backward

_NAMES = {"scale": "softmax_scale", "k_new": "k", "v_new": "v"}


def keywords(options, **names):
    """Leaves out what is off, so that the adapter's own defaults are used."""
    given = {name: value for name, value in options.items() if not (value is None or value is False)}
    if "window" in given:
        given["window_size"] = tuple(-1 if side is None else side for side in given.pop("window"))
    if not given.get("dropout_p"):
        given.pop("dropout_p", None)
    return {(_NAMES | names).get(name, name): value for name, value in given.items()}


def train_and_check(attend, call, expected=None):
    """`attend` takes the leaves and FlashAttention's keywords. `expected` has more options for the oracles."""
    call = call.with_leaves()
    if call.seed is not None:
        torch.manual_seed(call.seed)
    result = backward(Result(*attend(call.q, call.k, call.v, **keywords(call.options))), call)
    grading.check(result, call.with_options(**expected or {}))
    return result


def with_negative_infinity(lse):
    """FlashAttention-2's lse as ours."""
    assert not (lse == -math.inf).any()
    return lse.masked_fill(lse == math.inf, -math.inf)


def chunk_mask(size, lengths_q, lengths_k, pads=None, width=None):
    """`[sequences, 1, queries, keys]`, built pair by pair."""
    mask = torch.zeros(len(lengths_q), 1, max(lengths_q), width or max(lengths_k), dtype=torch.bool)
    for b, (seq_q, seq_k, pad) in enumerate(zip(lengths_q, lengths_k, pads or itertools.repeat(0), strict=False)):
        for i in range(seq_q):
            if (position := i + seq_k - seq_q - pad) >= 0:
                first = pad + position - position % size
                mask[b, 0, i, first : first + size] = True
    return mask.to(DEVICE)


def turned(x, cos, sin, positions, interleaved):
    """A rotary embedding of `[..., heads, dim]`, as a product of complex numbers in float64."""
    wide, pairs = x.double(), cos.shape[1]
    first = torch.arange(pairs) * 2 if interleaved else torch.arange(pairs)
    second = first + (1 if interleaved else pairs)
    turn = torch.complex(cos.double(), sin.double())[positions][..., None, :]
    product = torch.complex(wide[..., first], wide[..., second]) * turn
    wide[..., first], wide[..., second] = product.real, product.imag
    return wide.float().to(x.dtype)


def tables(rows, pairs, dtype):
    angles = 2 * math.pi * torch.rand(rows, pairs, generator=torch.Generator().manual_seed(2))
    return angles.cos().to(DEVICE, dtype), angles.sin().to(DEVICE, dtype)


@dataclass(frozen=True)
class FlashCached(Cached):
    chunk: int = 0
    qv: bool = False
    shuffled: bool = False  # whether `cache_batch_idx` picks the rows
    new: tuple[int, ...] | int | None = None  # tokens that are not cut like the queries. A tuple packs them
    pairs: int = 0  # that a rotary embedding turns
    interleaved: bool = True
    rotary_seqlens: tuple[int, ...] | None = None

    def serve_and_check(self, attend, table_name):
        """`attend` takes FlashAttention's keywords, and returns the output and the lse."""
        call = self.call()
        if self.qv:
            qv = torch.randn(*call["q"].shape[:-1], self.dim_v, generator=torch.Generator().manual_seed(1))
            call["qv"] = qv.to(DEVICE, self.dtype)
        given = keywords(call, page_table=table_name)
        if self.shuffled:
            given |= self._shuffled(call, table_name)
        new = self._new_tokens(call, given)
        if self.pairs:
            call["q"], new = self._rotated(call, given, new)
        if self.chunk:
            given["attention_chunk"] = self.chunk
            call["bias"] = chunk_mask(self.chunk, self._queries, self.seq_k, self.leftpad, self.slots)

        out, lse = attend(**given)

        assert not out.requires_grad
        rows = given["cache_batch_idx"] if self.shuffled and self.page_size is None else slice(None)
        call |= {name: bits(given[name])[rows].view(given[name].dtype) for name in ("k_cache", "v_cache")}
        self._check_written(call, new)
        call = {name: value for name, value in call.items() if name not in ("k_new", "v_new")}
        cache_oracle.check(out, lse, **call | {"cache_seqlens": torch.tensor(self.seq_k)})

    @property
    def _queries(self):
        return self.seq_q if self.is_packed else (self.seq_q,) * len(self.seq_k)

    def _shuffled(self, call, table_name):
        """UserMods `b` moves to row `2 * (batch - b) - 1`."""
        index = torch.arange(2 * len(self.seq_k) - 1, 0, -2, dtype=torch.int32, device=DEVICE)
        moved = {"cache_batch_idx": index}
        for ours, theirs in (
            {"page_table": table_name}.items() if self.page_size else [("k_cache",) * 2, ("v_cache",) * 2]
        ):
            rows = bits(call[ours]).repeat_interleave(2, 0).flip(0)
            rows[::2] = -1
            moved[theirs] = rows.view(call[ours].dtype)
        return moved

    def _new_tokens(self, call, given):
        """Each request's new keys and values. With `self.new`, they are first taken out of the cache."""
        if self.new is None:
            if not self.append:
                return []
            if self.is_packed:
                given["cu_seqlens_k_new"] = given["cu_seqlens_q"]
            offsets = call["cu_seqlens_q"].tolist() if self.is_packed else None
            rows = [slice(*ends) for ends in itertools.pairwise(offsets)] if offsets else range(len(self.seq_k))
            return [(call["k_new"][own], call["v_new"][own]) for own in rows]
        assert not self.shuffled
        counts = self.new if isinstance(self.new, tuple) else (self.new,) * len(self.seq_k)
        new = []
        for request, count in enumerate(counts):
            places = self._places(call, request, count)
            new.append(tuple(call[name][places].clone() for name in ("k_cache", "v_cache")))
            call["k_cache"][places] = call["v_cache"][places] = math.nan
        join = torch.cat if isinstance(self.new, tuple) else torch.stack
        given["k"], given["v"] = (join(side) for side in zip(*new, strict=True))
        given["cache_seqlens"] = call["cache_seqlens"] - torch.tensor(counts, dtype=torch.int32, device=DEVICE)
        if isinstance(self.new, tuple):
            given["cu_seqlens_k_new"] = torch.tensor([0, *itertools.accumulate(counts)], device=DEVICE).int()
        return new

    def _rotated(self, call, given, new):
        cos, sin = tables(2 * self.slots, self.pairs, self.dtype)
        given |= {"rotary_cos": cos, "rotary_sin": sin} | ({} if self.interleaved else {"rotary_interleaved": False})
        starts = self.rotary_seqlens or given["cache_seqlens"].tolist()
        if self.rotary_seqlens:
            given["rotary_seqlens"] = torch.tensor(starts, dtype=torch.int32, device=DEVICE)
        step = int(bool(self.causal or self.window or self.chunk))
        positions = [start + step * torch.arange(count) for start, count in zip(starts, self._queries, strict=True)]
        positions = (torch.cat if self.is_packed else torch.stack)(positions)
        keys = [
            (turned(k, cos, sin, start + torch.arange(len(k)), self.interleaved), v)
            for start, (k, v) in zip(starts, new, strict=True)
        ]
        return turned(call["q"], cos, sin, positions, self.interleaved), keys

    def _check_written(self, call, new):
        for request, tokens in enumerate(new):
            places = self._places(call, request, len(tokens[0]))
            for name, expected in zip(("k_cache", "v_cache"), tokens, strict=True):
                assert torch.equal(bits(call[name])[places], bits(expected)), f"{name} of request {request}"

    def _places(self, call, request, count):
        """Of the last tokens of a request."""
        tokens = torch.arange(self.seq_k[request] - count, self.seq_k[request], device=DEVICE)
        if self.page_size is None:
            return request, tokens
        return call["page_table"][request, tokens // self.page_size].long(), tokens % self.page_size
