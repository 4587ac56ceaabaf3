"""Cases with `key_indices`, and the one way in which tests run and grade them.

Every list has padding of each kind, some have nothing else, and the keys that no query chooses hold NaN.
"""

import itertools
import math

import torch

from benchmarks.harness.oracles import cache_oracle
from tests.support.formats import bits, filled
from tests.support.machine import DEVICE
from tests.support.mods import Modded, check_with, train_with
from tests.support.serving import Cached, only_appending, serve
from tests.support.training import Packed

# Cut to 32 bits, the last two would be keys 1 and 2.
_PADDING = (-1, -1, -7, 2**31 - 1, -(2**31), 2**32 + 1, 2 - 2**32)


class Chosen(Modded):
    """A case of any kind, with `n` entries a query. With `latent`, V is the first columns of K."""

    def __init__(self, case, n, *recipes, by_head=True, index_dtype=torch.int32, latent=False):
        super().__init__(case, *recipes)
        self.n, self.by_head, self.index_dtype, self.latent = n, by_head, index_dtype, latent

    @property
    def _names(self):
        words = ["shared"] * (not self.by_head) + ["int64"] * (self.index_dtype == torch.int64)
        return "+".join(filter(None, [f"top{self.n}", *words, "latent" * self.latent, super()._names]))

    def call_and_mods(self, device=DEVICE):
        call, mods = super().call_and_mods(device)
        indices = self._indices().to(device)
        if isinstance(call, dict):
            return call | {"key_indices": indices}, mods
        call = call._replace(v=call.k[..., : call.v.shape[-1]]) if self.latent else call
        return call.with_options(key_indices=indices), mods

    def _indices(self):
        case, generator = self.case, torch.Generator().manual_seed(self.case.seed)
        lists = (case.kv_heads or case.heads) if self.by_head else 1
        padding = torch.tensor(_PADDING[: None if self.index_dtype == torch.int64 else -2])

        def of_sequence(queries, keys):
            # Keys past the end are padding too, and nobody chooses every fifth key.
            drawn = torch.rand(queries, lists, max(keys + 2, self.n), generator=generator).argsort()[..., : self.n]
            is_padding = (torch.rand(drawn.shape, generator=generator) < 0.1) | (drawn % 5 == 3)
            is_padding[2::7] = True
            return drawn.where(~is_padding, padding[torch.randint(len(padding), drawn.shape, generator=generator)])

        if isinstance(case.seq_q, tuple):
            sequences = zip(case.seq_q, case.seq_k or case.seq_q, strict=True)
            parts = itertools.starmap(of_sequence, [(case.outside[0], 9), *sequences, (case.outside[1], 9)])
            return torch.cat(list(parts)).to(self.index_dtype)
        lengths = case.seq_k if isinstance(case, Cached) else [case.seq_k] * case.batch
        return torch.stack([of_sequence(case.seq_q, keys) for keys in lengths]).to(self.index_dtype)


def check_chosen(variant, case):
    """Both passes, or on a cache the only one."""
    call, mods = case.call_and_mods()
    if not isinstance(call, dict):
        return check_with(train_with(variant, with_nan_in_unchosen_keys(case, call), mods), call, mods)
    names = ("q", "k_cache", "cache_seqlens", "page_table", "k_new", "cu_seqlens_q", "window", "cache_leftpad")
    places = []
    for request in cache_oracle.locate(*map(call.get, names)):
        positions = request.origin.key + torch.arange(max(0, request.seen.shape[1] - request.new.shape[1]))
        places.append(request.seen[:, : len(positions)][:, positions % 5 == 3])
    places = tuple(torch.cat(places, 1).to(DEVICE))
    caches = [bits(call[name]) for name in ("k_cache", "v_cache")]
    held = [cache[places] for cache in caches]
    for cache, rows in zip(caches, held, strict=True):
        cache[places] = bits(filled(rows.view(call["k_cache"].dtype), math.nan))
    with torch.no_grad(), only_appending(call):
        result = serve(variant, call)
    for cache, rows in zip(caches, held, strict=True):
        cache[places] = rows
    with torch.no_grad():
        cache_oracle.check(*result, **call)
    return result


def with_nan_in_unchosen_keys(case, call):
    position = torch.arange(call.k.shape[-3], device=call.k.device)
    if isinstance(case.case, Packed):
        offsets = call.options["cu_seqlens_k"].long()
        position = position - offsets[(torch.searchsorted(offsets, position, right=True) - 1).clamp(min=0)]
    k, v = (tensor.masked_fill((position % 5 == 3)[:, None, None], math.nan) for tensor in (call.k, call.v))
    return call._replace(k=k, v=k[..., : v.shape[-1]] if case.latent else v)
