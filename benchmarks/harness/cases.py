"""Every shape that is measured, by name. A name is a key of the stored results: add names, never change one."""

from dataclasses import dataclass, replace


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
    causal: bool = True
    # How many keys to the left of its own a query sees.
    left: int | None = None
    softcap: float | None = None
    alibi: bool = False
    sinks: bool = False

    @property
    def visible_pairs(self) -> int:
        """The query-key pairs of one head of one sequence that no mask hides."""
        ahead = _triangle(self.seq - 1) if self.causal else 0
        behind = 0 if self.left is None else _triangle(self.seq - 1 - self.left)
        return self.seq**2 - ahead - behind

    @property
    def flops(self) -> int:
        """The two matrix products of the forward pass, over visible pairs only."""
        return 2 * self.batch * self.heads * self.visible_pairs * (self.dim + self.dim_v)


def _triangle(side: int) -> int:
    return side * (side + 1) // 2 if side > 0 else 0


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

SMALL = {
    "small-causal-256": shape(2, 4, 256, 64),
    "small-causal-1024": shape(1, 2, 1024, 128),
    "small-full-512": shape(1, 4, 512, 64, causal=False),
    "small-gqa-512": replace(shape(1, 8, 512, 64), kv_heads=2),
    "small-window-1024": replace(shape(1, 2, 1024, 128), left=128),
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

CASES = HEADLINE | FLASH | GROUPED | HEAD_DIMS | OPTIONS | SMALL | KERNELS
