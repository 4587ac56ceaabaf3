"""A call of `kvcache_attention` as a record, and the one way in which tests make and grade one.

A call is a dict of arguments. Every slot and table entry that it must not use holds garbage.
"""

import contextlib
import dataclasses
import itertools
import math
from dataclasses import dataclass, field

import torch

import attnkern
from benchmarks.harness.oracles import cache_oracle
from tests.support.cases import Case, require
from tests.support.formats import Mixed, bits, filled, on_device
from tests.support.machine import DEVICE, ON_GPU

CACHES = ("k_cache", "v_cache")
# On both sides of a pool.
_GUARD_PAGES = 2


@dataclass(frozen=True)
class Cached(Mixed):
    """`seq_k` holds the keys of each request, the new ones included. A tuple for `seq_q` packs the queries."""

    seq_q: int | tuple[int, ...] = 1
    seq_k: tuple[int, ...] = ()
    batch: int = field(default=1, init=False, repr=False)
    heads: int = 4 if ON_GPU else 2
    kv_heads: int = 2 if ON_GPU else 1
    page_size: int | None = 16  # None is a contiguous cache
    capacity: int | None = None  # whole pages; by default a little more than the longest request needs
    pool: str | None = None  # K and V are "stacked" in each page of one pool, or V is a part of a "latent" K
    append: bool | int = False  # True is a new token for each query
    new_dtype: torch.dtype | None = None
    outside: tuple[int, int] = (0, 0)  # packed tokens before the first request, and after the last
    num_splits: int | None = None
    deterministic: bool = False
    leftpad: tuple[int, ...] | None = None

    def __str__(self):
        sides = (self.seq_q if self.is_packed else (self.seq_q,), self.seq_k)
        names = ["+".join(map(str, side)) if len(side) < 9 else f"{sum(side)}in{len(side)}" for side in sides]
        return Case.__str__(dataclasses.replace(self, seq_q=names[0], seq_k=names[1]))

    @property
    def is_packed(self):
        return isinstance(self.seq_q, tuple)

    @property
    def compilation(self):
        return f"{super().compilation}{self.page_size}{self.is_packed}{self.leftpad is not None}"

    def call(self, device=DEVICE, filler=math.nan):
        queries = self.seq_q if self.is_packed else (self.seq_q,) * len(self.seq_k)
        new = queries if self.append is True else (int(self.append),) * len(self.seq_k)
        capacity = self.slots
        shared = {f.name: getattr(self, f.name) for f in dataclasses.fields(Mixed)}
        sizes = {"seq_q": max(queries, default=0), "seq_k": capacity, "batch": len(self.seq_k)}
        q, k, v, call = Mixed(**shared | sizes).inputs("cpu")
        call |= {"num_splits": self.num_splits, "deterministic": self.deterministic}

        ends = torch.tensor(self.seq_k, dtype=torch.int32)
        call["cache_seqlens"] = cached = ends - torch.tensor(new, dtype=torch.int32)
        assert (cached >= 0).all()
        call["q"] = self._joined([q[index, :count] for index, count in enumerate(queries)], filler) if queries else q
        if self.is_packed:
            offsets = list(itertools.accumulate(queries, initial=self.outside[0]))
            call |= {"cu_seqlens_q": torch.tensor(offsets, dtype=torch.int32), "max_seqlen_q": max(queries)}
        if self.append:
            call["k_new"], call["v_new"] = (self._new(tensor, cached, ends, filler) for tensor in (k, v))

        position, (left, _) = torch.arange(capacity), self.window or (None, None)
        counts = torch.tensor(queries)
        first = torch.where(counts == 0, ends, 0 if left is None else ends - counts - left)
        if self.leftpad is not None:
            call["cache_leftpad"] = torch.tensor(self.leftpad, dtype=torch.int32)
            first = torch.maximum(first, call["cache_leftpad"])
        is_held = (position >= first[:, None]) & (position < cached[:, None])
        is_new = (position >= cached[:, None]) & (position < ends[:, None])
        k, v = (bits(t).where(is_held[..., None, None], bits(filled(t, filler))).view(t.dtype) for t in (k, v))
        if self.page_size is not None:
            k, v, call["page_table"] = self._paged(k, v, is_held | is_new)
        call = on_device(call, device)
        call["k_cache"], call["v_cache"] = self._stored(k, v, filler, device)
        if self.pool == "latent" and self.append:
            call["v_new"] = call["k_new"][..., : v.shape[3]]
        return call

    @property
    def slots(self):
        """Of each request."""
        if self.capacity is not None:
            return self.capacity
        # Triton compiles again for a stride of 1 and for multiples of 16, so tables are 3, 5, 7... pages wide.
        page_size = self.page_size or 1
        return (max(self.seq_k, default=0) // page_size + 2 | 1) * page_size

    def _joined(self, parts, filler):
        """Each request's tokens in one tensor."""
        if not self.is_packed:
            return torch.stack([bits(part) for part in parts]).view(parts[0].dtype)
        before, after = (filled(parts[0].new_empty(count, *parts[0].shape[1:]), filler) for count in self.outside)
        return torch.cat([bits(part) for part in (before, *parts, after)]).view(parts[0].dtype)

    def _new(self, tensor, cached, ends, filler):
        if self.new_dtype is not None:
            generator = torch.Generator().manual_seed(self.seed + int(bits(tensor).sum()))
            tensor = torch.randn(tensor.shape, generator=generator).to(self.new_dtype)
        return self._joined([row[start:end] for row, start, end in zip(tensor, cached, ends, strict=True)], filler)

    def _paged(self, k, v, is_used):
        pages = (k.shape[0], k.shape[1] // self.page_size)
        order = torch.randperm(math.prod(pages), generator=torch.Generator().manual_seed(self.seed))
        table = order.argsort().view(pages).where(is_used.view(*pages, self.page_size).any(2), -1).int()
        k, v = (bits(t).view(len(order), self.page_size, *t.shape[2:])[order].view(t.dtype) for t in (k, v))
        return k, v, table

    def _stored(self, k, v, filler, device):
        def guarded(tensor):
            guard = bits(filled(k.new_empty(_GUARD_PAGES, *tensor.shape[1:]), filler))
            return torch.cat([guard, tensor, guard]).to(device).view(k.dtype)[_GUARD_PAGES:-_GUARD_PAGES]

        if self.pool == "stacked":
            return guarded(torch.stack([bits(k), bits(v)], 1)).unbind(1)
        k_cache = guarded(bits(k))
        return k_cache, k_cache[..., : v.shape[3]] if self.pool == "latent" else guarded(bits(v))


def tensors_of(call):
    return {name: value for name, value in call.items() if torch.is_tensor(value)}


def for_explain(call):
    """q, k, v and the keywords."""
    names = ("q", *CACHES)
    return *(call[name] for name in names), {name: value for name, value in call.items() if name not in names}


def require_call(variant, call):
    if variant is not None:
        *tensors, options = for_explain(call)
        require(variant, *tensors, return_lse=True, **options)


def attend(variant, call):
    """The output and the lse, with nothing else that a compiler or a CUDA graph would have to capture."""
    return attnkern.kvcache_attention(**call, variant=variant, return_lse=True)


def serve(variant, call):
    require_call(variant, call)
    return attend(variant, call)


def serve_and_check(variant, call, **keywords):
    with only_appending(call):
        result = serve(variant, call)
    cache_oracle.check(*result, **call, **keywords)
    return result


def check_cached(variant, case):
    return serve_and_check(variant, case.call())


@contextlib.contextmanager
def only_appending(call, *, writes=True):
    """No byte of any argument's storage, guards included, may change but in the slots of the new tokens."""
    tensors = tensors_of(call)
    before = {tensor.untyped_storage().data_ptr(): _bytes_of(tensor).clone() for tensor in tensors.values()}
    yield
    if writes and "k_new" in call:
        names = ("q", "k_cache", "cache_seqlens", "page_table", "k_new", "cu_seqlens_q", "window", "cache_leftpad")
        places = torch.cat([request.new for request in cache_oracle.locate(*map(call.get, names))], 1)
        places = tuple(places[:, (places[0] >= 0) & (places[0] < len(call["k_cache"]))].to(call["q"].device))
        for cache in (bits(call[name]) for name in CACHES):
            old = before[cache.untyped_storage().data_ptr()].view(cache.dtype)
            old.as_strided(cache.shape, cache.stride(), cache.storage_offset())[places] = cache[places]
    for name, tensor in tensors.items():
        changed = int((_bytes_of(tensor) != before[tensor.untyped_storage().data_ptr()]).sum())
        assert changed == 0, f"{changed} bytes in or around {name} changed, and hold no new token"


def _bytes_of(tensor):
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def overwrite(call, other):
    """Gives the tensors of `call` the values of `other`, as a kernel would: their version counters stay."""
    for name, tensor in tensors_of(call).items():
        bits(tensor.data).copy_(bits(other[name]))
