"""What attention to a cache should return: each request's keys are gathered, and graded as a dense batch of one.

Nothing here imports the package under test, so no commit grades itself.
"""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.harness.oracles import oracle
from benchmarks.harness.oracles.mod_oracle import Origin

# These say how to compute, and do not change what is right.
_HINTS = ("max_seqlen_q", "num_splits", "deterministic", "invariant", "return_lse", "variant")
_PER_REQUEST = ("alibi_slopes", "q_descale", "k_descale", "v_descale")
# A GPU's division may be two steps of float32 off.
_DIVISION = 4 * torch.finfo(torch.float32).eps


class Request(NamedTuple):
    rows: tuple[int, slice] | tuple[slice]  # indexes its part of q, and likewise of the output and of k_new
    seen: Tensor  # [2, keys]: the page and the slot of each key that one of its queries sees
    new: Tensor  # [2, keys]: the same for its new keys, of which one with a page outside the pool is not written
    fits: bool  # whether its offsets and its length are sound. If not, it has no keys
    origin: Origin  # what mods are told of its first query, and of the first key that it sees


def check(
    out: Tensor,
    lse: Tensor | None,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor,
    *,
    requests: Iterable[int] | None = None,
    rows: Mapping[int, Tensor] | None = None,
    page_table: Tensor | None = None,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    qv: Tensor | None = None,
    **options: Any,
) -> float:
    """Raises AssertionError unless `out` and `lse` are right. Returns the relative L2 error of `out`.

    The arguments are those of `kvcache_attention`, with the caches as they are after the call. Right means what it
    does in `oracle.check`, that the new tokens are in the cache, and that a request with a bad length, offset or page
    gives NaN. With `requests`, the others are only checked for NaN and infinity. So are the other queries of a request
    that has an entry in `rows`.
    """
    options = {name: value for name, value in options.items() if name not in _HINTS}
    out_dtype = oracle.result_dtype(q, options.get("out_dtype"))
    oracle.check_form("out", out, (*q.shape[:-1], v_cache.shape[3]), out_dtype, q.device)
    if lse is not None:
        oracle.check_form("lse", lse, (*q.shape[:-3], q.shape[-2], q.shape[-3]), torch.float32, q.device)
    every = locate(q, k_cache, cache_seqlens, page_table, k_new, cu_seqlens_q, options.get("window"), cache_leftpad)
    chosen = set(range(len(every)) if requests is None else (index % len(every) for index in requests))
    # Once for all: each answer from a GPU that other processes share can take milliseconds.
    is_finite, distances = bool(oracle.widened(out).isfinite().all()), []
    for index, request in enumerate(every):
        own = options | {name: _row_of(options.get(name), index) for name in _PER_REQUEST}
        own["origin"] = request.origin
        if own.get("key_indices") is not None:
            own["key_indices"] = own["key_indices"][request.rows][None]
        result = _cut(out, lse, request.rows)
        try:
            if index in chosen and k_new is not None and v_new is not None:
                _check_written("k", k_cache, k_new, own["k_descale"], request)
                _check_written("v", v_cache, v_new, own["v_descale"], request)
            if not (request.fits and _in_pool(request.seen, k_cache).all()):
                is_nan = all(bool(oracle.widened(part).isnan().all()) for part in result if part is not None)
                oracle.require(is_nan, "it has a bad length, offset or page, and its result is not all NaN")
            elif index in chosen:
                k, v = (_gather(cache, request.seen)[None] for cache in (k_cache, v_cache))
                queries = q[request.rows][None]
                if qv is not None:
                    queries, k = torch.cat([queries, qv[request.rows][None]], 3), torch.cat([k, v], 3)
                distances.append(oracle.measure(*result, queries, k, v, rows=(rows or {}).get(index), **own))
            elif not is_finite:
                oracle.require(bool(oracle.widened(result[0]).isfinite().all()), "out holds NaN or infinity")
        except AssertionError as error:
            raise AssertionError(f"request {index}, which sees {request.seen.shape[1]} keys: {error}") from None
    if cu_seqlens_q is not None:
        offsets = _repaired(cu_seqlens_q.tolist(), q.shape[0])
        for outside in (slice(0, offsets[0]), slice(offsets[-1], None)):
            _check_outside(*_cut(out, lse, (outside,)), options.get("sinks"))
    exact = math.hypot(*(distance.exact for distance in distances))
    return math.hypot(*(distance.error for distance in distances)) / max(exact, torch.finfo(torch.float32).tiny)


def locate(
    q: Tensor,
    k_cache: Tensor,
    cache_seqlens: Tensor,
    page_table: Tensor | None = None,
    k_new: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    window: oracle.Window | None = None,
    cache_leftpad: Tensor | None = None,
) -> list[Request]:
    """Where each request lies, worked out on the host. A contiguous cache has one page for each."""
    lengths, page_size = cache_seqlens.tolist(), k_cache.shape[1]
    table = torch.arange(len(lengths))[:, None] if page_table is None else page_table.cpu().long()
    given = [] if cu_seqlens_q is None else cu_seqlens_q.tolist()
    offsets = _repaired(given, q.shape[0])
    left, _ = window or (None, None)
    pads = [0] * len(lengths) if cache_leftpad is None else cache_leftpad.tolist()
    found = []
    for index, cached in enumerate(lengths):
        rows: tuple[int, slice] | tuple[slice]
        if cu_seqlens_q is None:
            rows, seq_q, new = (index, slice(None)), q.shape[1], 0 if k_new is None else k_new.shape[1]
        else:
            start, end = offsets[index : index + 2]
            rows, seq_q, new = (slice(start, end),), end - start, 0 if k_new is None else end - start
        fits = offsets[index : index + 2] == given[index : index + 2] and cached >= 0 and pads[index] >= 0
        fits = fits and cached + new <= table.shape[1] * page_size
        tokens = torch.arange(cached + new if fits else 0)
        places = torch.stack([table[index][tokens // max(1, page_size)], tokens % max(1, page_size)])
        first = len(tokens) if seq_q == 0 else 0 if left is None else max(0, len(tokens) - seq_q - left)
        first = max(first, min(pads[index], len(tokens)))
        origin = Origin(batch=index, query=len(tokens) - seq_q, key=first)
        found.append(Request(rows, places[:, first:], places[:, cached if fits else 0 :], fits, origin))
    return found


def quantised(new: Tensor, descale: oracle.Descale, dtype: torch.dtype, error: float = 0.0) -> Tensor:
    """What an fp8 cache gets for one request's wider `[tokens, kv_heads, dim]`, if division has a relative `error`."""
    divisor = torch.as_tensor(1.0 if descale is None else descale, dtype=torch.float32, device=new.device).view(-1, 1)
    quotient = torch.where(divisor == 0, 0, new.float() / divisor * (1 + error))
    return quotient.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


def _check_written(side: str, cache: Tensor, new: Tensor, descale: oracle.Descale, request: Request) -> None:
    if not request.fits:
        return
    has_page = _in_pool(request.new, cache)
    stored, new = _gather(cache, request.new[:, has_page]), oracle.take(new[request.rows], has_page.to(new.device))
    if new.dtype == cache.dtype:
        is_right = torch.equal(*(tensor.flatten().contiguous().view(torch.uint8) for tensor in (stored, new)))
    else:
        low, high = (quantised(new, descale, cache.dtype, error).float() for error in (-_DIVISION, _DIVISION))
        stored = stored.float()
        is_right = bool(((stored == low) | (stored == high) | (stored.isnan() & low.isnan())).all())
    oracle.require(is_right, f"{side}_cache does not hold {side}_new after the cached tokens")


def _check_outside(out: Tensor, lse: Tensor | None, sinks: Tensor | None) -> None:
    oracle.require(bool((oracle.widened(out) == 0).all()), "out is not 0 for a token outside every request")
    if lse is not None:
        expected = lse.new_full((), -math.inf) if sinks is None else sinks.float()[:, None]
        # A kernel may pass the sink through exp and log.
        is_right = torch.isclose(lse, expected, rtol=_DIVISION, atol=_DIVISION).all()
        oracle.require(bool(is_right), "lse is not the sink, or -inf, for a token outside every request")


def _cut(out: Tensor, lse: Tensor | None, rows: tuple[int, slice] | tuple[slice]) -> tuple[Tensor, Tensor | None]:
    return out[rows][None], None if lse is None else lse.mT[rows].mT[None]


def _repaired(offsets: list[int], tokens: int) -> list[int]:
    return list(itertools.accumulate((min(max(offset, 0), tokens) for offset in offsets), max))


def _row_of(value: Any, index: int) -> Any:
    return value[index : index + 1] if isinstance(value, Tensor) and value.ndim == 2 else value


def _in_pool(places: Tensor, cache: Tensor) -> Tensor:
    return (places[0] >= 0) & (places[0] < cache.shape[0])


def _gather(cache: Tensor, places: Tensor) -> Tensor:
    return oracle.take(cache, *places.to(cache.device))
