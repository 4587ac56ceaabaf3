"""The shapes of serving, by name. Add names, never change one."""

from dataclasses import dataclass, replace

from benchmarks.harness.cases.dense import Case, keys_in_band, packed, pairs_in_band
from benchmarks.harness.cases.dtypes import E4M3 as E4M3
from benchmarks.harness.cases.dtypes import E5M2 as E5M2
from benchmarks.harness.cases.dtypes import ITEMSIZE, result_itemsize

# An H100's peak FLOP/s over its peak bytes a second.
_FLOPS_A_BYTE = 300
# Batch, heads, length and head dim, with 16,384 tokens in all but the last.
CONSTANT_TOKENS = [
    (batch, heads, 16384 // batch, dim) for heads, dim in ((16, 128), (32, 64)) for batch in (32, 16, 8, 4, 2, 1)
] + [(4, 48, 1024, 64)]


@dataclass(frozen=True, kw_only=True)
class CacheCase:
    """Requests whose queries are their last tokens."""

    queries: tuple[int, ...]  # of each request
    keys: tuple[int, ...]  # of each request, those of its queries included
    heads: int
    kv_heads: int
    dim: int = 128
    dim_v: int = 128
    dtype: str = "bfloat16"
    cache_dtype: str = "bfloat16"
    causal: bool = True
    # How many keys to the left of its own a query sees.
    left: int | None = None
    softcap: float | None = None
    sinks: bool = False
    # Each query chooses this many of the keys that it could see, or all if they are fewer.
    chosen: int | None = None
    page_size: int | None = None
    # The queries lie end to end even if every request has as many, as an engine passes them.
    packs_queries: bool = False
    # MLA: V is a view of the first `dim_v` columns of K.
    latent: bool = False
    # MLA on two caches: V's columns of Q are passed as `qv`, and Q and K have only the others.
    through_qv: bool = False
    # The call writes the keys and values of its queries to the cache.
    writes: bool = False
    # Its baseline is the same call by default, and no reference is timed.
    invariant: bool = False
    # A copy that moves as many bytes is timed in the same rounds.
    beside_copy: bool = False
    # Whether `baseline` is checked and timed too, which about doubles the cost of a point.
    with_baseline: bool = True

    @property
    def batch(self) -> int:
        return len(self.keys)

    @property
    def is_packed(self) -> bool:
        return self.packs_queries or len(set(self.queries)) > 1

    @property
    def requests(self) -> tuple[tuple[int, int], ...]:
        return tuple(zip(self.queries, self.keys, strict=True))

    @property
    def baseline(self) -> "CacheCase | None":
        """The case that shows what pages cost or, on a contiguous cache, what fp8 gains."""
        if self.invariant:
            return replace(self, invariant=False, with_baseline=False)
        if not self.with_baseline:
            return None
        if self.page_size is not None:
            return replace(self, page_size=None)
        return None if self.cache_dtype == "bfloat16" else replace(self, dtype="bfloat16", cache_dtype="bfloat16")

    @property
    def for_reference(self) -> "CacheCase | Case":
        """Without what the reference lacks."""
        plain = replace(self, left=None, softcap=None, sinks=False)
        if self.page_size is None and ITEMSIZE[self.cache_dtype] == 2 and not self.writes:
            return plain
        if self.with_baseline or not (self.is_packed or len(set(self.keys)) > 1):
            return replace(plain, page_size=None, dtype="bfloat16", cache_dtype="bfloat16", writes=False)
        # Packed keys: a contiguous cache would give every request the room of the longest.
        heads = {name: getattr(self, name) for name in ("heads", "kv_heads", "dim", "dim_v", "causal")}
        return packed(self.requests, **heads, with_baseline=False)

    @property
    def flops(self) -> int:
        """The two matrix products, over visible pairs only."""
        pairs = sum(pairs_in_band(*request, self.causal, self.left, self.chosen) for request in self.requests)
        return 2 * self.heads * pairs * (self.dim + self.dim_v)

    @property
    def bytes_moved(self) -> int:
        """q and the keys in use are read once, and the output and new keys written once. Indices are left out."""
        seen = sum(keys_in_band(*request, self.left, self.chosen) for request in self.requests)
        return self._bytes_with(seen + (sum(self.queries) if self.writes else 0))

    @property
    def bytes_held(self) -> int:
        """With the slots that no request uses."""
        if self.page_size is None:
            return self._bytes_with(self.batch * max(self.keys))
        return self._bytes_with(sum(self.pages) * self.page_size)

    @property
    def is_limited_by_memory(self) -> bool:
        return self.flops < _FLOPS_A_BYTE * self.bytes_moved

    @property
    def pages(self) -> tuple[int, ...]:
        assert self.page_size is not None
        return tuple(-(-keys // self.page_size) for keys in self.keys)

    def _bytes_with(self, slots: int) -> int:
        query = self.heads * (self.dim * ITEMSIZE[self.dtype] + self.dim_v * result_itemsize(self.dtype))
        slot = self.kv_heads * (self.dim + (0 if self.latent else self.dim_v)) * ITEMSIZE[self.cache_dtype]
        return sum(self.queries) * query + slots * slot


def _model(heads: int, kv_heads: int, dim: int = 128) -> CacheCase:
    return CacheCase(queries=(), keys=(), heads=heads, kv_heads=kv_heads, dim=dim, dim_v=dim)


_MODELS = {
    **{
        f"{heads}on{kv_heads}": _model(heads, kv_heads)
        for heads, kv_heads in ((5, 1), (8, 2), (16, 2), (16, 16), (24, 8), (28, 4), (32, 8), (40, 8), (64, 8))
    },
    "32on32d96": _model(32, 32, 96),
    **{
        f"{heads}on{kv_heads}d{dim}": _model(heads, kv_heads, dim)
        for heads, kv_heads, dim in ((64, 8, 64), (32, 8, 64), (16, 8, 256), (16, 2, 256))
    },
    **{f"mla{heads}": replace(_model(heads, 1, 576), dim_v=512, latent=True) for heads in (16, 128)},
}


def even(model: str, batch: int, queries: int, keys: int) -> CacheCase:
    return replace(_MODELS[model], queries=(queries,) * batch, keys=(keys,) * batch)


def _decodes(model: str, *sizes: tuple[int, int]) -> dict[str, CacheCase]:
    return {f"decode-{model}-b{batch}-{keys}": even(model, batch, 1, keys) for batch, keys in sizes}


_FIVE_MODELS = ("32on32d96", "32on8", "24on8", "40on8", "mla128")
_ONE_KV_HEAD = [(batch, keys) for batch in (16, 32, 64, 128) for keys in (1024, 2048, 4096, 8190, 32760)]
_LONG = _decodes("32on8", (1, 32768), (16, 4096), (64, 8192))
_TRITONBENCH = _decodes("5on1", *_ONE_KV_HEAD) | {
    # No mask: PyTorch gives cuDNN a causal one only top-left, and it would hide just six pairs of a head's thousands.
    f"decode4-5on1-b{batch}-{keys}": replace(even("5on1", batch, 4, keys), causal=False)
    for batch, keys in _ONE_KV_HEAD
}
_MODEL_DECODES = {
    f"decode-{model}-b{batch}-{keys}": even(model, batch, 1, keys)
    for models, keys in ((_FIVE_MODELS, 1088), (("16on16", "16on2"), 1024))
    for model in models
    for batch in (1, 16, 64)
}

DECODE = _LONG | _MODEL_DECODES | _TRITONBENCH
DECODE_DIMS = {
    name: case
    for model in ("64on8d64", "32on8d64", "16on8d256", "16on2d256")
    for name, case in _decodes(model, (1, 32768), (16, 1024), (64, 4096)).items()
}
FP8_CACHE = {f"fp8kv-{name}": replace(case, cache_dtype=E4M3) for name, case in (_LONG | _TRITONBENCH).items()}
BANDWIDTH = {
    f"bandwidth-{model}-b64-8192": replace(even(model, 64, 1, 8192), beside_copy=True) for model in ("mla16", "32on8")
}
_MODEL_APPENDS = {
    f"append-{model}-b{batch}": even(model, batch, 512, 1664) for model in _FIVE_MODELS for batch in (1, 16)
}
APPEND = {
    **_MODEL_APPENDS,
    "write-append-32on8-b16": replace(even("32on8", 16, 512, 1664), writes=True),
    "write-decode-32on8-b16-4096": replace(even("32on8", 16, 1, 4096), writes=True),
}
FP16_DECODE, FP16_APPEND = (
    {
        f"fp16-{name}": replace(case, dtype="float16", cache_dtype="float16", with_baseline=False)
        for name, case in grid.items()
    }
    for grid in (_MODEL_DECODES, _MODEL_APPENDS)
)

_UNEVEN = (1513, 4100, 530, 123, 4803, 434, 3015, 34)
# Queries and keys of each request. In `mixed`, every 31 decodes are followed by a prefill.
_BATCHES = {
    "uneven": [(1, keys) for keys in _UNEVEN],
    "prefill": [(4096, 4096)],
    "mixed": [(256, 256) if index % 32 == 31 else (1, _UNEVEN[(index - index // 32) % 8]) for index in range(256)],
}
_SERVING = {
    f"{name}-{model}": replace(_MODELS[model], queries=tuple(q for q, _ in batch), keys=tuple(k for _, k in batch))
    for name, batch in _BATCHES.items()
    for model in ("32on8", "64on8", "28on4")
}
_FP8_SERVING = {f"fp8-{name}": replace(case, dtype=E4M3, cache_dtype=E4M3) for name, case in _SERVING.items()}
PAGED = {
    f"page{size}-{name}": replace(case, page_size=size)
    for size in (16, 64)
    for name, case in (_LONG | _SERVING | _FP8_SERVING).items()
}
PAGED_PREFILL = {
    f"custom-paged-{heads}x{dim}-{seq}": CacheCase(
        queries=(seq,) * batch,
        keys=(seq,) * batch,
        heads=heads,
        kv_heads=heads,
        dim=dim,
        dim_v=dim,
        dtype="float16",
        cache_dtype="float16",
        causal=False,
        page_size=64,
        with_baseline=False,
    )
    for batch, heads, seq, dim in CONSTANT_TOKENS
}

SMALL_DECODE = {"small-decode": even("8on2", 4, 1, 1024), "small-decode-mla": even("mla16", 2, 1, 512)}
SMALL_FP8_CACHE = {"small-fp8kv-decode": replace(SMALL_DECODE["small-decode"], cache_dtype=E4M3)}
SMALL_APPEND = {
    "small-append": even("8on2", 2, 64, 320),
    "small-write-append": replace(even("8on2", 2, 64, 320), writes=True),
}
SMALL_PAGED = {
    "small-page16-decode": replace(SMALL_DECODE["small-decode"], page_size=16),
    "small-page16-mixed": replace(_MODELS["8on2"], queries=(1, 64, 1, 1), keys=(530, 64, 123, 34), page_size=16),
}

# One case for each way in which a kernel is specialised.
_DECODE_KERNEL, _PREFILL_KERNEL = even("32on8", 2, 1, 1024), even("32on8", 2, 256, 1024)
DECODE_KERNELS = {
    "bf16-decode": _DECODE_KERNEL,
    "bf16-decode-page16": replace(_DECODE_KERNEL, page_size=16),
    "bf16-decode-mla": even("mla16", 2, 1, 1024),
    "fp8kv-decode": replace(_DECODE_KERNEL, cache_dtype=E4M3),
}
PREFILL_KERNELS = {
    "bf16-prefill": _PREFILL_KERNEL,
    "bf16-prefill-page16": replace(_PREFILL_KERNEL, page_size=16),
    "fp8kv-prefill": replace(_PREFILL_KERNEL, cache_dtype=E4M3),
    "e4m3-prefill-page16": replace(_PREFILL_KERNEL, dtype=E4M3, cache_dtype=E4M3, page_size=16),
}

CACHE_CASES = (
    (DECODE | DECODE_DIMS | FP8_CACHE | BANDWIDTH | APPEND | PAGED | PAGED_PREFILL | FP16_DECODE | FP16_APPEND)
    | (SMALL_DECODE | SMALL_FP8_CACHE | SMALL_APPEND | SMALL_PAGED)
    | (DECODE_KERNELS | PREFILL_KERNELS)
)
