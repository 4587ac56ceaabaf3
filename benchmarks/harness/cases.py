"""Every shape that is measured, by name. A name is a key of the stored results: add names, never change one."""

import enum
from dataclasses import dataclass, replace

from benchmarks.harness.cache_cases import CACHE_CASES, CONSTANT_TOKENS, E4M3, E5M2, CacheCase
from benchmarks.harness.documents import document_lengths
from benchmarks.harness.mod_cases import CUSTOM_MASKS, DOCUMENT, FLEX_MODS, Mod, triangle

_VARIATION_UNDER_A_MASK = 0.5


class Pass(enum.Enum):
    """What is timed. The value is its FLOPs over those of the forward pass."""

    FORWARD = 1.0
    BACKWARD = 2.5
    BOTH = 3.5


@dataclass(frozen=True, kw_only=True)
class Case:
    """Self-attention: as many keys as queries."""

    batch: int
    heads: int
    kv_heads: int
    seq: int
    dim: int
    dim_v: int
    dtype: str = "bfloat16"
    out_dtype: str | None = None
    causal: bool = True
    # How many keys to the left of its own a query sees.
    left: int | None = None
    softcap: float | None = None
    alibi: bool = False
    sinks: bool = False
    dropout_p: float = 0.0
    deterministic: bool = False
    # Packs `batch` documents end to end. Their lengths have the mean `seq` and this coefficient of variation.
    variation: float | None = None
    # Takes the place of `causal` and the other options.
    mod: Mod | None = None
    # The same call with `causal=True` in place of the mod is timed in the same rounds, and FlexAttention is not.
    beside_built_in: bool = False

    @property
    def is_packed(self) -> bool:
        return self.variation is not None

    @property
    def has_documents(self) -> bool:
        """Whether `batch` documents of the mean length `seq` lie in one row, where only a mask parts them."""
        return self.mod == DOCUMENT

    @property
    def lengths(self) -> tuple[int, ...]:
        if self.has_documents:
            return document_lengths(self.batch, self.seq, _VARIATION_UNDER_A_MASK)
        if self.variation is None:
            return (self.seq,) * self.batch
        return document_lengths(self.batch, self.seq, self.variation)

    @property
    def twin(self) -> "Case | None":
        """The case that shows what packing, determinism, another dtype or a mod costs: the same without them."""
        if self.mod is not None:
            return replace(self, mod=None, causal=True, beside_built_in=False) if self.beside_built_in else None
        plain = replace(self, variation=None, deterministic=False, dtype="bfloat16", out_dtype=None)
        return None if plain == self else plain

    @property
    def for_reference(self) -> "Case":
        """In a dtype that the reference takes."""
        return replace(self, dtype="bfloat16", out_dtype=None) if self.dtype in (E4M3, E5M2) else self

    @property
    def flops(self) -> int:
        """The two matrix products of the forward pass, over visible pairs only."""
        return 2 * self.heads * sum(map(self.visible_pairs, self.lengths)) * (self.dim + self.dim_v)

    @property
    def elements(self) -> int:
        """In q, k, v and the output together."""
        return self.batch * self.seq * (self.heads + self.kv_heads) * (self.dim + self.dim_v)

    def visible_pairs(self, length: int) -> int:
        if self.mod is not None:
            return self.mod.visible_pairs(length)
        ahead = triangle(length - 1) if self.causal else 0
        behind = 0 if self.left is None else triangle(length - 1 - self.left)
        return length**2 - ahead - behind


AnyCase = Case | CacheCase


def shape(batch: int, heads: int, seq: int, dim: int, *, causal: bool = True) -> Case:
    return Case(batch=batch, heads=heads, kv_heads=heads, seq=seq, dim=dim, dim_v=dim, causal=causal)


_LENGTHS = (128, 256, 512, 1024, 2048, 4096, 8192, 16384)

HEADLINE = {f"headline-{seq}": shape(8, 16, seq, 128) for seq in _LENGTHS}
FLASH = {
    **{f"flash-causal-{seq}": shape(4, 48, seq, 64) for seq in _LENGTHS},
    **{f"flash-full-{seq}": shape(4, 48, seq, 64, causal=False) for seq in _LENGTHS},
}
GROUPED = {f"gqa-{seq}": replace(shape(8, 32, seq, 128), kv_heads=8) for seq in _LENGTHS}
HEAD_DIMS = {
    f"{name}-{seq}": replace(shape(4, 16, seq, dim), dim_v=dim_v)
    for name, dim, dim_v in (("dim96", 96, 96), ("dim192", 192, 192), ("dim192v128", 192, 128), ("dim256", 256, 256))
    for seq in (1024, 4096)
}
OPTIONS = {
    "window-4096": replace(HEADLINE["headline-4096"], left=1024),
    "window-16384": replace(HEADLINE["headline-16384"], left=1024),
    "softcap-4096": replace(HEADLINE["headline-4096"], softcap=20.0),
    "alibi-4096": replace(HEADLINE["headline-4096"], alibi=True),
}
# A multiple of 1/16, so that a peer with few random bits a weight drops the same share.
DROPOUT = {"dropout-4096": replace(HEADLINE["headline-4096"], dropout_p=0.125)}
# Ten times the tokens should take about ten times the memory.
LONG = {f"long-{seq}": shape(1, 4, seq, 128) for seq in (13107, 131072)}
DETERMINISTIC = {
    f"deterministic-{name}": replace((HEADLINE | FLASH | GROUPED)[name], deterministic=True)
    for name in (
        *(f"headline-{seq}" for seq in (1024, 4096, 16384)),
        *(f"{grid}-{seq}" for grid in ("flash-causal", "flash-full", "gqa") for seq in (1024, 4096)),
    )
}
PACKED = {f"packed-cv{cv:g}": replace(shape(256, 8, 1129, 64), variation=cv) for cv in (0.5, 1.0, 2.0, 5.0)}
FP8 = {f"fp8-{name}": replace(case, dtype=E4M3) for name, case in (HEADLINE | FLASH).items()}
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "e4m3": E4M3, "e5m2": E5M2}
DTYPE_PAIRS = {
    f"{source}-to-{target}-dim{dim}": replace(
        shape(batch, heads, seq, dim), dtype=_DTYPES[source], out_dtype=_DTYPES[target]
    )
    for batch, seq, heads, dim in ((4, 1024, 48, 64), (8, 1024, 32, 96), (16, 2048, 8, 128))
    for source in ("bf16", "fp16", "e4m3", "e5m2")
    for target in (source, "fp32")
}


def _with_mod(case: Case, mod: Mod) -> Case:
    return replace(case, causal=False, mod=mod)


MODS = {
    f"mod-{name}-{seq}": _with_mod(HEADLINE[f"headline-{seq}"], mod)
    for name, mod in FLEX_MODS.items()
    for seq in _LENGTHS
} | {
    f"custom-{name}-{heads}x{dim}-{seq}": _with_mod(replace(shape(batch, heads, seq, dim), dtype="float16"), mod)
    for name, mod in CUSTOM_MASKS.items()
    for batch, heads, seq, dim in CONSTANT_TOKENS
}
CAUSAL_MOD = {f"causal-mod-{seq}": replace(MODS[f"mod-causal-{seq}"], beside_built_in=True) for seq in _LENGTHS}

SMALL = {
    "small-causal-256": shape(2, 4, 256, 64),
    "small-causal-1024": shape(1, 2, 1024, 128),
    "small-full-512": shape(1, 4, 512, 64, causal=False),
    "small-gqa-512": replace(shape(1, 8, 512, 64), kv_heads=2),
    "small-window-1024": replace(shape(1, 2, 1024, 128), left=128),
}
SMALL_PACKED = {f"small-packed-cv{cv:g}": replace(shape(16, 2, 64, 64), variation=cv) for cv in (0.5, 2.0)}
SMALL_MODS = {
    f"small-mod-{name}-256": _with_mod(shape(4, 2, 256, 64), FLEX_MODS[name]) for name in ("document", "softcap")
}
SMALL_DTYPES = {
    "small-fp8-256": replace(SMALL["small-causal-256"], dtype=E4M3),
    "small-bf16-to-fp32-256": replace(SMALL["small-causal-256"], out_dtype="float32"),
}

# One case for each way in which a kernel is specialised. Lengths and causality are not among them.
_KERNEL = shape(2, 16, 1024, 128)
KERNELS = {
    **{f"bf16-dim{dim}": replace(_KERNEL, dim=dim, dim_v=dim) for dim in (64, 96, 128, 192, 256)},
    "bf16-dim192v128": replace(_KERNEL, dim=192),
    "fp16-dim128": replace(_KERNEL, dtype="float16"),
    "bf16-dim128-window": replace(_KERNEL, left=256),
    "bf16-dim128-softcap": replace(_KERNEL, softcap=20.0),
    "bf16-dim128-alibi": replace(_KERNEL, alibi=True),
    "bf16-dim128-sinks": replace(_KERNEL, sinks=True),
}
TRAINING_KERNELS = {
    "bf16-dim128-deterministic": replace(_KERNEL, deterministic=True),
    "bf16-dim128-dropout": replace(_KERNEL, dropout_p=0.125),
}
MOD_KERNELS = {
    f"bf16-dim128-mod-{name}": _with_mod(_KERNEL, FLEX_MODS[name]) for name in ("causal", "alibi", "softcap")
}
MOD_CASES = MODS | CAUSAL_MOD | SMALL_MODS | MOD_KERNELS
DTYPE_KERNELS = {
    "e4m3-dim64": replace(_KERNEL, dtype=E4M3, dim=64, dim_v=64),
    "e4m3-dim128": replace(_KERNEL, dtype=E4M3),
    "e5m2-dim128": replace(_KERNEL, dtype=E5M2),
    "e4m3-dim128-to-e4m3": replace(_KERNEL, dtype=E4M3, out_dtype=E4M3),
    "bf16-dim128-to-fp32": replace(_KERNEL, out_dtype="float32"),
}

_WITHOUT_A_CACHE = (
    (HEADLINE | FLASH | GROUPED | HEAD_DIMS | OPTIONS | DROPOUT | LONG | DETERMINISTIC | PACKED)
    | (FP8 | DTYPE_PAIRS | MOD_CASES)
    | (SMALL | SMALL_PACKED | SMALL_DTYPES)
    | (KERNELS | TRAINING_KERNELS | DTYPE_KERNELS)
)
CASES: dict[str, AnyCase] = {**_WITHOUT_A_CACHE, **CACHE_CASES}


def case_named(name: str) -> AnyCase:
    if name not in CASES:
        raise ValueError(f"there is no case {name!r}")
    return CASES[name]
