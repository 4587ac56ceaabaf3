"""The further grids of the `full` set, by name. Add names, never change one.

None has a baseline: these grids are large, and hold their own plain cases to compare with.
"""

import itertools
from collections.abc import Iterable
from dataclasses import replace

from benchmarks.harness.cases.cache import CONSTANT_TOKENS
from benchmarks.harness.cases.dense import Case, shape
from benchmarks.harness.cases.dtypes import DTYPES, PAIRS
from benchmarks.harness.cases.mods import PAGES

_MASKS = {"causal": True, "full": False}
_BATCHES = (1, 2, 4, 8, 16, 32, 64)


def _alone(batch: int, heads: int, seq: int, dim: int, dtype: str = "bfloat16") -> Case:
    return replace(shape(batch, heads, seq, dim), dtype=dtype, with_baseline=False)


ODD_LENGTHS = {
    f"odd-{mask}-{seq}": replace(_alone(4, 32, seq, 128), causal=causal)
    for mask, causal in _MASKS.items()
    for seq in (1, 19, 511)
}
CONSTANT = {
    f"constant-{mask}-{heads}x{dim}-{seq}": replace(_alone(batch, heads, seq, dim, "float16"), causal=causal)
    for mask, causal in _MASKS.items()
    for batch, heads, seq, dim in CONSTANT_TOKENS
}
LLM = {
    f"llm-{heads}x{dim}-b{batch}-{seq}": _alone(batch, heads, seq, dim, "float16")
    for heads, dim in ((8, 128), (32, 96), (4, 128))
    for batch in _BATCHES
    for seq in (1024, 1088, 1664)
    if batch < 64 or seq == 1024
}
MODELS = {
    f"model-{model}-b{batch}-1024": replace(_alone(batch, heads, 1024, dim, "float16"), kv_heads=kv_heads, dim_v=dim_v)
    for model, heads, kv_heads, dim, dim_v in (
        ("32on32d96", 32, 32, 96, 96),
        ("32on32", 32, 32, 128, 128),
        ("128on128d192v128", 128, 128, 192, 128),
        ("32on8", 32, 8, 128, 128),
        ("24on8", 24, 8, 128, 128),
        ("40on8", 40, 8, 128, 128),
    )
    for batch in (1, 16)
}
BETWEEN = {
    f"between-{mask}-{heads}on{kv_heads}x{dim}-b{batch}-{seq}": replace(
        _alone(batch, heads, seq, dim), kv_heads=kv_heads, causal=causal
    )
    for mask, causal in _MASKS.items()
    for heads, kv_heads, dim, batch, seq in (
        *((20, 20, 64, 11, 200), (12, 12, 128, 7, 300), (10, 10, 128, 24, 400), (32, 8, 128, 3, 450)),
        *((10, 10, 64, 6, 1500), (14, 14, 128, 5, 1500), (48, 8, 128, 2, 2700), (12, 12, 64, 5, 3000)),
        *((20, 20, 128, 3, 3000), (28, 4, 128, 3, 3000), (32, 8, 128, 1, 4300), (40, 8, 128, 1, 5000)),
        *((14, 2, 64, 3, 6000), (9, 9, 128, 3, 7000), (16, 1, 128, 1, 7000), (18, 18, 64, 2, 11000)),
    )
}
# 16384 tokens of width 2048. They are for the kernels of sm_80, whose peer is FlashAttention-2.
OLDER_CARDS = {
    f"sm80-{mask}-dim{dim}-{seq}": replace(_alone(16384 // seq, 2048 // dim, seq, dim), causal=causal, beside_fa2=True)
    for mask, causal in _MASKS.items()
    for dim in (64, 128, 256)
    for seq in (512, 2048, 8192)
}
FP16_PACKED = {
    f"fp16-packed-cv{cv:g}": replace(_alone(256, 8, 1129, 64, "float16"), variation=cv) for cv in (0.5, 1.0, 2.0, 5.0)
}
PAGE_MASK = {
    f"custom-pagemask-{heads}x{dim}-{seq}": replace(_alone(batch, heads, seq, dim, "float16"), causal=False, mod=PAGES)
    for batch, heads, seq, dim in CONSTANT_TOKENS
}


def _crossed(prefix: str, shapes: Iterable[tuple[str, Case]]) -> dict[str, Case]:
    """Causal or not, with fixed or variable lengths. One sequence alone has nothing to vary from."""
    return {
        f"{prefix}-{mask}-{'varlen-' * varies}{name}": replace(
            case, causal=causal, variation=0.5 if varies else None, normal_lengths=varies
        )
        for (name, case), (mask, causal), varies in itertools.product(shapes, _MASKS.items(), (False, True))
        if case.batch > 1 or not varies
    }


_BY_HEAD_DIM = [
    (f"{heads}x{dim}-{seq}", _alone(batch, heads, seq, dim))
    for dim, sizes in (
        (64, ((32, 512, 32), (4, 1024, 48), (32, 2048, 8))),
        (96, ((8, 1024, 32),)),
        (128, ((32, 512, 16), (16, 2048, 8), (16, 8192, 2))),
        (192, ((16, 1024, 128),)),
    )
    for batch, seq, heads in sizes
]


def _on_more_keys(*dims: int) -> list[tuple[str, Case]]:
    return [(f"32on8x{dim}-1024on2048", replace(_alone(8, 32, 1024, dim), kv_heads=8, seq_k=2048)) for dim in dims]


def _pair(source: str, target: str) -> dict[str, Case]:
    shapes = _BY_HEAD_DIM + (_on_more_keys(64, 96, 128, 192) if source == target == "bf16" else _on_more_keys(128))
    # 16-bit inputs give their own dtype unasked, which is the only way to ask a peer for it.
    out_dtype = None if source == target and source in ("bf16", "fp16") else DTYPES[target]
    typed = ((name, replace(case, dtype=DTYPES[source], out_dtype=out_dtype)) for name, case in shapes)
    return _crossed(f"{source}-to-{target}", typed)


TABLE = {name: case for pair in PAIRS for name, case in _pair(*pair).items()}
DIFFUSION = _crossed(
    "diffusion",
    (
        (f"dim{dim}-b{batch}-{seq}", _alone(batch, 8, seq, dim))
        for seq, dim in ((4096, 40), (1024, 80), (256, 160), (64, 160))
        for batch in _BATCHES
    ),
)

PREFILL_CASES = (
    ODD_LENGTHS | CONSTANT | LLM | MODELS | BETWEEN | OLDER_CARDS | FP16_PACKED | PAGE_MASK | TABLE | DIFFUSION
)
