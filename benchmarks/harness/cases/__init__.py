"""Every shape that is measured, by name. A name is a key of the stored results: add names, never change one."""

import difflib
import enum
import functools
from dataclasses import replace

from benchmarks.harness.cases import grammar
from benchmarks.harness.cases.cache import CACHE_CASES, CONSTANT_TOKENS, DECODE, DECODE_DIMS, CacheCase
from benchmarks.harness.cases.dense import Blocks
from benchmarks.harness.cases.dense import Case as Case
from benchmarks.harness.cases.dense import shape as shape
from benchmarks.harness.cases.dtypes import DTYPES, E4M3, E5M2, PAIRS
from benchmarks.harness.cases.key_indices import CHOSEN, CHOSEN_DECODE
from benchmarks.harness.cases.mods import CUSTOM_MASKS, FLEX_MODS, Mod
from benchmarks.harness.cases.prefill import CONSTANT, MODELS, PREFILL_CASES
from benchmarks.harness.cases.serving import DRAWN, SERVING, SERVING_CASES


class Pass(enum.Enum):
    """What is timed. The value is its FLOPs over those of the forward pass."""

    FORWARD = 1.0
    BACKWARD = 2.5
    BOTH = 3.5


AnyCase = Case | CacheCase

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
WIDE_HEADS = {
    f"wide-{name}": grammar.parse(words)
    for name, words in {
        "16on2-4096": "b2-h16-kv2-s4096-d512-causal",
        "16on2-8192": "h16-kv2-s8192-d512-causal",
        "16on2-16384": "h16-kv2-s16384-d512-causal",
        "8on8-4096": "b2-h8-s4096-d512-causal",
        "32on4-4096": "h32-kv4-s4096-d512-causal",
        "64on1-4096": "h64-kv1-s4096-d512-causal",
        "full-4096": "h16-kv2-s4096-d512",
        "window-8192": "h64-kv1-s8192-d512-causal-window128-sinks",
        "packed-4096": "b4-h16-kv2-s4096-d512-causal-cv0.5",
        "dim576v512-4096": "h16-kv1-s4096-d576-v512-causal",
        "dim320-4096": "b2-h16-kv2-s4096-d320-causal",
    }.items()
}
OPTIONS = {
    "window-4096": replace(HEADLINE["headline-4096"], left=1024),
    "window-16384": replace(HEADLINE["headline-16384"], left=1024),
    "softcap-4096": replace(HEADLINE["headline-4096"], softcap=20.0),
    "alibi-4096": replace(HEADLINE["headline-4096"], alibi=True),
}
# A multiple of 1/16, so that a peer with few random bits a weight drops the same share.
DROPOUT = {"dropout-4096": replace(HEADLINE["headline-4096"], dropout_p=0.125)}
# Calls of models that come from SDPA, and shapes at which a peer is at its best.
CORNERS = {
    f"corner-{name}": grammar.parse(words)
    for name, words in {
        "fp32-1024": "b8-h12-s1024-d64-fp32",
        "windows-49": "b4096-h4-s49-d32",
        "bias12x64-1024": "b16-h12-s1024-d64-bias",
        "bias4x32-384": "b256-h4-s384-d32-bias",
        "dropout-1024": "b16-h12-s1024-d64-causal-dropout0.125",
        "floatpad-512": "b32-h12-s512-d64-pad=float",
        "boolpad-512": "b32-h12-s512-d64-pad=bool",
        "dim256-8192": "b2-h16-kv2-s8192-d256-causal",
        "video-32760": "h12-s32760-d128",
        "8on1-4000": "h8-kv1-s4000-d128-causal",
        "dim192-5731": "h8-kv1-s5731-d192",
        "three-packed": "b3-h8-kv1-s5162-d96-causal-cv1",
        "sinks-3879": "b2-h8-s3879-d64-causal-sinks",
        "dim192-packed": "b4-h16-s1885-d192-cv0.5",
    }.items()
}
# Timed only forward: decodes with a padding mask, an image decoder's one head, and options that take registers.
INFERENCE_CORNERS = {
    f"inference-{name}": grammar.parse(words)
    for name, words in {
        "boolpad64-4096": "b8-h32-kv8-s1-k4096-d64-pad=bool",
        "floatpad64-4096": "b8-h32-kv8-s1-k4096-d64-pad=float",
        "boolpad128-8192": "b4-h32-kv8-s1-k8192-d128-pad=bool",
        "fp32x512-4096": "h1-s4096-d512-fp32",
        "fp32x512-16384": "h1-s16384-d512-fp32",
        "softcap64-4096": "b4-h32-s4096-d64-causal-softcap30",
        "dropout128-4096": "b4-h16-s4096-d128-causal-dropout0.125",
        "fp8alibi128-4096": "b4-h16-s4096-d128-causal-alibi-e4m3",
    }.items()
}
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
FP8 = {f"fp8-{name}": replace(case, dtype=E4M3) for name, case in (HEADLINE | FLASH).items()} | {
    f"fp8-dim{dim}-{mask}-{seq}": replace(
        shape(16384 // seq, 2048 // dim, seq, dim), dtype=E4M3, causal=mask == "causal"
    )
    for dim in (64, 128, 256)
    for mask in ("causal", "full")
    for seq in (1024, 4096, 8192)
}
DTYPE_PAIRS = {
    f"{source}-to-{target}-dim{dim}": replace(
        shape(batch, heads, seq, dim), dtype=DTYPES[source], out_dtype=DTYPES[target]
    )
    for batch, seq, heads, dim in ((4, 1024, 48, 64), (8, 1024, 32, 96), (16, 2048, 8, 128))
    for source, target in PAIRS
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
# The first shape is a video model's, and the last has the heads and blocks of Native Sparse Attention.
_VIDEO = shape(1, 12, 32768, 128, causal=False)
BLOCKS = {
    "blocks-eighth-32768": replace(_VIDEO, blocks=Blocks(128, 128, 32)),
    "blocks-eighth-8192": replace(_VIDEO, seq=8192, blocks=Blocks(128, 128, 8)),
    "blocks-32nd-32768": replace(_VIDEO, blocks=Blocks(128, 128, 8)),
    "blocks-64x64-eighth-32768": replace(_VIDEO, blocks=Blocks(64, 64, 64)),
    "blocks-1x64-16on1-32768": replace(_VIDEO, heads=16, kv_heads=1, blocks=Blocks(1, 64, 16)),
}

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

# One case for each way in which a kernel is specialised, but for those that only long sequences reach.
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

INVARIANT = {
    f"invariant-{name}": replace(case, invariant=True) for name, case in (HEADLINE | FLASH | CONSTANT | MODELS).items()
}
INVARIANT_CACHED = {
    f"invariant-{name}": replace(case, invariant=True)
    for name, case in (DECODE | DECODE_DIMS | SERVING | DRAWN).items()
    if not case.latent
}

_WITHOUT_A_CACHE = (
    (HEADLINE | FLASH | GROUPED | HEAD_DIMS | OPTIONS | DROPOUT | LONG | DETERMINISTIC | PACKED)
    | (WIDE_HEADS | CORNERS | INFERENCE_CORNERS | FP8 | DTYPE_PAIRS | MOD_CASES | BLOCKS | PREFILL_CASES | INVARIANT)
    | (SMALL | SMALL_PACKED | SMALL_DTYPES)
    | (KERNELS | TRAINING_KERNELS | DTYPE_KERNELS)
)
_ON_A_CACHE = CACHE_CASES | SERVING_CASES | INVARIANT_CACHED
CASES: dict[str, AnyCase] = {**_WITHOUT_A_CACHE, **_ON_A_CACHE, **CHOSEN, **CHOSEN_DECODE}


def case_named(name: str) -> AnyCase:
    """One of `CASES`, or a shape in the words of `grammar.GRAMMAR`. Raises ValueError, which says what is wrong."""
    if name in CASES:
        return CASES[name]
    try:
        return grammar.parse(name)
    except ValueError as error:
        if grammar.is_meant_as_a_shape(name):
            raise ValueError(f"cannot read the shape {name!r}: {error}") from None
    close = difflib.get_close_matches(name, CASES)
    hint = f"; did you mean {' or '.join(close)}?" if close else "."
    raise ValueError(f"there is no case {name!r}{hint} A shape of your own reads like b4-h32-kv8-s4096-d128-causal")


@functools.cache
def is_case(name: str) -> bool:
    try:
        case_named(name)
    except ValueError:
        return False
    return True
