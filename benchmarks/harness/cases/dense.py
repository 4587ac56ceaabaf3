"""A call without a cache: its shape, its options and the work that it does."""

import functools
import math
import random
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from benchmarks.harness.cases.dtypes import E4M3, E5M2, ITEMSIZE, result_itemsize
from benchmarks.harness.cases.mods import DOCUMENT, PAGES, Mod, triangle

_VARIATION_UNDER_A_MASK = 0.5
_HALVINGS = 30
_WIDEST_SIGMA = 8.0


class Blocks(NamedTuple):
    """For each KV head, each block of `rows` queries sees `chosen` blocks of `keys` keys, drawn at random."""

    rows: int
    keys: int
    chosen: int


@dataclass(frozen=True, kw_only=True)
class Case:
    batch: int
    heads: int
    kv_heads: int
    seq: int
    dim: int
    dim_v: int
    # Where there are not as many keys as queries. Masks then align at the bottom right.
    seq_k: int | None = None
    dtype: str = "bfloat16"
    out_dtype: str | None = None
    causal: bool = True
    # How many keys to the left of its own a query sees.
    left: int | None = None
    softcap: float | None = None
    alibi: bool = False
    sinks: bool = False
    # A learned bias, `[1, heads, seq, seq_k]`, which gets its gradient. Only in a dense batch without a mask.
    bias: bool = False
    # "float" or "bool": in such a batch, a mask `[batch, 1, seq, seq_k]` hides all but the `unpadded_lengths` of keys.
    padding: str | None = None
    # Each query chooses this many of the keys that it could see, or all if they are fewer.
    chosen: int | None = None
    # Only in a dense batch without a mask, whose length is a multiple of twice their keys.
    blocks: Blocks | None = None
    # V is a view of the first `dim_v` columns of K.
    latent: bool = False
    dropout_p: float = 0.0
    deterministic: bool = False
    # Its baseline is the same call by default, and no reference is timed.
    invariant: bool = False
    # Packs `batch` documents end to end. Their lengths have the mean `seq` and this coefficient of variation.
    variation: float | None = None
    # Those lengths are normal, and not log-normal.
    normal_lengths: bool = False
    # Packs sequences with these numbers of queries and keys. `seq` and `seq_k` are the largest.
    listed: tuple[tuple[int, int], ...] = ()
    # Takes the place of `causal` and the other options.
    mod: Mod | None = None
    # The same call with `causal=True` in place of the mod is timed in the same rounds, and FlexAttention is not.
    beside_built_in: bool = False
    # The reference is FlashAttention-2, and not cuDNN, which would use Hopper's instructions.
    beside_fa2: bool = False
    # Whether `baseline` is checked and timed too, which about doubles the cost of a point.
    with_baseline: bool = True

    @property
    def is_packed(self) -> bool:
        return self.variation is not None or bool(self.listed)

    @property
    def has_documents(self) -> bool:
        """Whether `batch` documents of the mean length `seq` lie in one row, where only a mask parts them."""
        return self.mod == DOCUMENT

    @property
    def has_pages(self) -> bool:
        """Whether `batch` sequences lie in one row, with their keys on shuffled pages that only a mask tells apart."""
        return self.mod == PAGES

    @property
    def is_one_row(self) -> bool:
        return self.has_documents or self.has_pages

    @property
    def lengths(self) -> tuple[int, ...]:
        """The queries of each sequence."""
        return tuple(queries for queries, _ in self.listed) or self._lengths_around(self.seq)

    @property
    def key_lengths(self) -> tuple[int, ...]:
        return tuple(keys for _, keys in self.listed) or self._lengths_around(self.seq_k or self.seq)

    @property
    def unpadded_lengths(self) -> tuple[int, ...]:
        """The keys of each sequence that are no padding. With it, they fall evenly to half in the last sequence."""
        if self.padding is None:
            return self.key_lengths
        return tuple(keys - keys // 2 * rank // self.batch for rank, keys in enumerate(self.key_lengths, 1))

    @property
    def bias_bytes(self) -> int:
        """Of the learned bias, or of the mask of padding."""
        planes = self.heads if self.bias else self.batch if self.padding else 0
        return planes * self.seq * (self.seq_k or self.seq) * (1 if self.padding == "bool" else ITEMSIZE[self.dtype])

    @property
    def baseline(self) -> "Case | None":
        """The case that shows what packing, equal bits, another dtype, a mod or blocks cost: the same without them."""
        if self.invariant:
            return replace(self, invariant=False, with_baseline=False)
        if self.mod is not None:
            return replace(self, mod=None, causal=True, beside_built_in=False) if self.beside_built_in else None
        plain = replace(self, variation=None, deterministic=False, dtype="bfloat16", out_dtype=None, blocks=None)
        return plain if self.with_baseline and plain != self else None

    @property
    def for_reference(self) -> "Case":
        """In a dtype that the reference takes."""
        return replace(self, dtype="bfloat16", out_dtype=None) if self.dtype in (E4M3, E5M2) else self

    @property
    def flops(self) -> int:
        """The two matrix products of the forward pass, over visible pairs only."""
        sequences = Counter(zip(self.lengths, self.unpadded_lengths, strict=True))
        pairs = sum(count * self.visible_pairs(*lengths) for lengths, count in sequences.items())
        return 2 * self.heads * pairs * (self.dim + self.dim_v)

    @property
    def bytes_moved(self) -> int:
        """The forward pass reads q, a bias and the keys that some query sees once, and writes the output once."""
        query = self.dim * ITEMSIZE[self.dtype] + self.dim_v * result_itemsize(self.dtype, self.out_dtype)
        key = (self.dim + (0 if self.latent else self.dim_v)) * ITEMSIZE[self.dtype]
        seen = sum(
            keys_in_band(*lengths, self.left, self.chosen)
            for lengths in zip(self.lengths, self.unpadded_lengths, strict=True)
        )
        return sum(self.lengths) * self.heads * query + seen * self.kv_heads * key + self.bias_bytes

    @property
    def bytes_held(self) -> int:
        return self.elements * ITEMSIZE[self.dtype] + self.bias_bytes

    @property
    def elements(self) -> int:
        """In q, k, v and the output together."""
        return (sum(self.lengths) * self.heads + sum(self.key_lengths) * self.kv_heads) * (self.dim + self.dim_v)

    def visible_pairs(self, queries: int, keys: int | None = None) -> int:
        """In one sequence."""
        if self.mod is not None:
            return self.mod.visible_pairs(queries)
        if self.blocks is not None:
            return queries * self.blocks.chosen * self.blocks.keys
        return pairs_in_band(queries, keys or queries, self.causal, self.left, self.chosen)

    def _lengths_around(self, mean: int) -> tuple[int, ...]:
        if self.has_documents:
            return document_lengths(self.batch, mean, _VARIATION_UNDER_A_MASK)
        if self.variation is None:
            return (mean,) * self.batch
        return document_lengths(self.batch, mean, self.variation, normal=self.normal_lengths)


def pairs_in_band(queries: int, keys: int, causal: bool, left: int | None, chosen: int | None = None) -> int:
    if chosen is not None:
        ends = (
            (0 if left is None else max(0, p - left), p + 1 if causal else keys) for p in range(keys - queries, keys)
        )
        return sum(min(chosen, max(0, end - first)) for first, end in ends)

    def at_least_behind(distance: int) -> int:
        return triangle(keys - distance) - triangle(keys - queries - distance)

    outside_the_window = 0 if left is None else at_least_behind(left + 1)
    return (at_least_behind(0) if causal else queries * keys) - outside_the_window


def keys_in_band(queries: int, keys: int, left: int | None, chosen: int | None = None) -> int:
    """Those that some query sees, or with `chosen` the most that they can."""
    seen = keys if left is None else min(keys, queries + left)
    return seen if chosen is None else min(seen, queries * chosen)


def shape(batch: int, heads: int, seq: int, dim: int, *, causal: bool = True) -> Case:
    return Case(batch=batch, heads=heads, kv_heads=heads, seq=seq, dim=dim, dim_v=dim, causal=causal)


def packed(listed: Sequence[tuple[int, int]], **fields: Any) -> Case:
    seq, seq_k = map(max, zip(*listed, strict=True))
    return Case(batch=len(listed), seq=seq, seq_k=seq_k, listed=tuple(listed), **fields)


@functools.cache
def document_lengths(count: int, mean: int, variation: float, *, normal: bool = False) -> tuple[int, ...]:
    """Shuffled quantiles of a log-normal, or of a normal cut off at one token, with that mean and deviation ÷ mean.

    The mean is exact. A random sample would miss a high coefficient of variation by far, since its few longest
    documents decide it.
    """
    scores = [statistics.NormalDist().inv_cdf((rank + 0.5) / count) for rank in range(count)]
    low, high = 0.0, _WIDEST_SIGMA
    for _ in range(_HALVINGS):
        sigma = (low + high) / 2
        shares = [max(0.0, 1 + sigma * score) if normal else math.exp(sigma * score) for score in scores]
        if statistics.pstdev(shares) < variation * statistics.fmean(shares):
            low = sigma
        else:
            high = sigma
    if high == _WIDEST_SIGMA:
        raise ValueError(f"lengths cannot reach a coefficient of variation of {variation:g} in a batch of {count}")
    tokens_per_share = mean / statistics.fmean(shares)
    lengths = [max(1, round(share * tokens_per_share)) for share in shares]
    lengths[-1] += count * mean - sum(lengths)
    # Of this generator's methods, Python promises only of `random` that it never changes.
    generator = random.Random(0)
    return tuple(sorted(lengths, key=lambda _: generator.random()))
