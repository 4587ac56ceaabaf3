"""Which points of each suite a run measures. The runner imports this, so it must not import torch.

A suite's axes are the same on every machine and commit, or asv would drop stored results from the site.
"""

import os
from dataclasses import replace

from benchmarks.harness import cache_cases, cases
from benchmarks.harness.cases import Pass
from benchmarks.harness.full_set import FULL_GRIDS
from benchmarks.harness.grid import DEFAULT as DEFAULT
from benchmarks.harness.grid import Grid as Grid
from benchmarks.harness.grid import Point as Point
from benchmarks.harness.grid import cross
from benchmarks.harness.limit_cases import LIMITS

SET_VARIABLE = "ATTNKERN_BENCH_SET"
SET_NAMES = ("default", "large", "full")


def chosen_set() -> str:
    name = os.environ.get(SET_VARIABLE) or "default"
    if name not in SET_NAMES:
        raise ValueError(f"{SET_VARIABLE} is {name!r}; expected one of {', '.join(SET_NAMES)}")
    return name


def _is_long(name: str) -> bool:
    case = cases.CASES[name]
    return isinstance(case, cases.Case) and case.seq > 2048


_KERNELS = ("hopper", "triton", "triton_tma", "triton_persistent", "triton_persistent_tma")
_GPU_CASES = (*cases.HEADLINE, *cases.FLASH, *cases.GROUPED, *cases.HEAD_DIMS, *cases.OPTIONS)

FORWARD_GPU = Grid(
    device="cuda",
    cases=_GPU_CASES,
    variants=(*_KERNELS, "flex_inductor", "flex_eager", "torch", "cudnn", "fa2", "fa4"),
    default=(
        cross(
            ("headline-1024", "headline-4096", "headline-16384"),
            (*_KERNELS, "flex_inductor", "flex_eager", "cudnn", "fa2"),
        )
        | cross(["headline-1024"], ["torch"])
        | cross(["flash-full-4096"], (*_KERNELS, "cudnn", "fa2"))
        | cross(("flash-causal-1024", "flash-causal-4096", "gqa-4096"), ("hopper", "cudnn"))
    ),
    # Nobody picks the plain variant for speed, and at these lengths it would take most of the run.
    only_full=cross((name for name in _GPU_CASES if _is_long(name)), ["torch"]),
)

FORWARD_CPU = Grid(
    device="cpu",
    cases=tuple(cases.SMALL),
    variants=("torch", "flex_eager", "flex_inductor", "sdpa"),
    default=cross(("small-causal-256", "small-causal-1024", "small-full-512"), ("torch", "flex_eager", "sdpa")),
)

COMPILED_SM90 = Grid(
    device="cpu",
    cases=(*cases.KERNELS, *cases.MOD_KERNELS),
    variants=_KERNELS,
    default=cross(["bf16-dim128"], _KERNELS),
)

_GRADIENT_CASES = (*_GPU_CASES, *cases.DROPOUT, *cases.LONG)

BACKWARD_GPU = Grid(
    device="cuda",
    pass_=Pass.BACKWARD,
    cases=_GRADIENT_CASES,
    variants=FORWARD_GPU.variants,
    default=(
        cross(("headline-1024", "headline-4096", "flash-causal-4096"), ["hopper"])
        | cross(["headline-4096"], ["triton_tma"])
    ),
    only_full=cross((name for name in _GRADIENT_CASES if _is_long(name)), ("torch", "flex_eager")),
)

BACKWARD_CPU = replace(FORWARD_CPU, pass_=Pass.BACKWARD, default=cross(["small-causal-256"], ("torch", "sdpa")))

DETERMINISTIC_GPU = Grid(
    device="cuda",
    pass_=Pass.BACKWARD,
    cases=tuple(cases.DETERMINISTIC),
    variants=(*_KERNELS, "flex_inductor", "fa4"),
    default=cross(["deterministic-headline-4096"], ["hopper"]),
)

TRAINING_GPU = replace(BACKWARD_GPU, pass_=Pass.BOTH, default=cross(["headline-4096"], ["hopper"]))
TRAINING_CPU = replace(FORWARD_CPU, pass_=Pass.BOTH, default=cross(["small-causal-256"], ["torch"]))

PACKED_FORWARD_GPU = Grid(
    device="cuda",
    cases=tuple(cases.PACKED),
    variants=(*_KERNELS, "flex_inductor", "cudnn", "fa2", "fa4"),
    default=cross(["packed-cv1"], ["hopper"]),
)

PACKED_FORWARD_CPU = Grid(
    device="cpu",
    cases=tuple(cases.SMALL_PACKED),
    variants=FORWARD_CPU.variants,
    default=cross(["small-packed-cv2"], ["torch"]),
)

# The packed `cudnn` only skips here: see `peers.py`.
PACKED_BACKWARD_GPU = replace(PACKED_FORWARD_GPU, pass_=Pass.BACKWARD, only_full=cross(cases.PACKED, ["cudnn"]))
PACKED_BACKWARD_CPU = replace(PACKED_FORWARD_CPU, pass_=Pass.BACKWARD)

COMPILED_BACKWARD_SM90 = Grid(
    device="cpu",
    pass_=Pass.BACKWARD,
    cases=(*cases.KERNELS, *cases.TRAINING_KERNELS, *cases.MOD_KERNELS),
    variants=_KERNELS,
    default=cross(["bf16-dim128"], ["hopper"]),
)

# A result file has a slot for every case and variant of every figure, so these axes of variants are short.
_CACHE_PEERS = ("cudnn", "fa2", "fa4", "flex")

DECODE_GPU = Grid(
    device="cuda",
    cases=tuple(cache_cases.DECODE),
    variants=(DEFAULT, "split_kv", "hopper", *_CACHE_PEERS),
    default=cross(("decode-32on8-b1-32768", "decode-32on8-b16-4096"), [DEFAULT]),
)

DECODE_FP8_GPU = Grid(
    device="cuda",
    cases=tuple(cache_cases.FP8_CACHE),
    variants=(DEFAULT,),
    default=cross(["fp8kv-decode-32on8-b16-4096"], [DEFAULT]),
)

DECODE_BANDWIDTH_GPU = Grid(device="cuda", cases=tuple(cache_cases.BANDWIDTH), variants=(DEFAULT,))

APPEND_GPU = Grid(
    device="cuda",
    cases=tuple(cache_cases.APPEND),
    variants=(DEFAULT, "split_kv", "hopper", "triton", *_CACHE_PEERS),
)

PAGED_GPU = Grid(
    device="cuda",
    cases=tuple(cache_cases.PAGED),
    variants=(DEFAULT, "triton", "fa4", "flex"),
    default=cross(["page16-decode-32on8-b16-4096"], [DEFAULT]),
)

FP8_GPU = Grid(
    device="cuda",
    cases=tuple(cases.FP8),
    variants=_KERNELS,
    default=cross(["fp8-headline-4096"], ["hopper"]),
)

DTYPE_PAIRS_GPU = Grid(device="cuda", cases=tuple(cases.DTYPE_PAIRS), variants=("hopper", "triton_tma"))

DECODE_CPU = Grid(device="cpu", cases=tuple(cache_cases.SMALL_DECODE), variants=(DEFAULT, "sdpa", "flex"))
DECODE_FP8_CPU = Grid(device="cpu", cases=tuple(cache_cases.SMALL_FP8_CACHE), variants=(DEFAULT,))
APPEND_CPU = replace(DECODE_CPU, cases=tuple(cache_cases.SMALL_APPEND))
DTYPES_CPU = Grid(device="cpu", cases=tuple(cases.SMALL_DTYPES), variants=("torch",))

PAGED_CPU = Grid(
    device="cpu",
    cases=tuple(cache_cases.SMALL_PAGED),
    variants=(DEFAULT, "flex"),
    default=cross(["small-page16-decode"], [DEFAULT]),
)

COMPILED_DECODE_SM90 = Grid(
    device="cpu",
    cases=tuple(cache_cases.DECODE_KERNELS),
    variants=("split_kv",),
    default=cross(["bf16-decode-page16"], ["split_kv"]),
)

COMPILED_PREFILL_SM90 = Grid(
    device="cpu",
    cases=(*cache_cases.PREFILL_KERNELS, *cases.DTYPE_KERNELS),
    variants=("hopper", "triton", "triton_tma"),
)

MODS_FORWARD_GPU = Grid(
    device="cuda",
    cases=tuple(cases.MODS),
    variants=(DEFAULT, "triton_tma", "flex_inductor", "flex_eager", "flex"),
    default=cross(["mod-document-4096"], [DEFAULT]),
)

MODS_BACKWARD_GPU = replace(
    MODS_FORWARD_GPU, pass_=Pass.BACKWARD, only_full=cross(filter(_is_long, cases.MODS), ["flex_eager"])
)

CAUSAL_MOD_FORWARD_GPU = Grid(
    device="cuda",
    cases=tuple(cases.CAUSAL_MOD),
    variants=(DEFAULT, "triton_tma"),
    default=cross(["causal-mod-4096"], [DEFAULT]),
)

CAUSAL_MOD_BACKWARD_GPU = replace(CAUSAL_MOD_FORWARD_GPU, pass_=Pass.BACKWARD, default=frozenset())
MODS_PAGED_GPU = Grid(device="cuda", cases=tuple(cache_cases.PAGED_PREFILL), variants=(DEFAULT, "flex"))
MODS_CPU = Grid(device="cpu", cases=tuple(cases.SMALL_MODS), variants=("torch", "flex_eager", "flex"))

MODS_BUILD_GPU = Grid(
    device="cuda",
    pass_=Pass.BOTH,
    cases=tuple(
        f"{mask}-{seq}"
        for mask in ("mod-causal", "mod-window128", "mod-document", "custom-natten-16x128")
        for seq in (1024, 4096, 16384)
    ),
    variants=(DEFAULT,),
)

MODS_MEMORY_GPU = Grid(device="cuda", pass_=Pass.BOTH, cases=("mod-document-16384",), variants=(DEFAULT, "triton_tma"))

HOST_FORWARD_GPU = Grid(
    device="cuda",
    cases=("small-causal-256", "small-causal-1024", "small-decode", "small-mod-document-256"),
    variants=(DEFAULT,),
    default=cross(["small-causal-256"], [DEFAULT]),
)

HOST_TRAINING_GPU = Grid(device="cuda", pass_=Pass.BOTH, cases=("small-causal-256",), variants=(DEFAULT,))

LIMITS_GPU, LIMITS_CPU = (
    Grid(device=device, cases=tuple(LIMITS[device]), variants=("torch",), default=cross(LIMITS[device], ["torch"]))
    for device in ("cuda", "cpu")
)

# By the name that asv gives the suite's class.
GRIDS = {
    "forward.Gpu": FORWARD_GPU,
    "forward.Cpu": FORWARD_CPU,
    "backward.Gpu": BACKWARD_GPU,
    "backward.Cpu": BACKWARD_CPU,
    "deterministic.Gpu": DETERMINISTIC_GPU,
    "training.Gpu": TRAINING_GPU,
    "training.Cpu": TRAINING_CPU,
    "packed.ForwardGpu": PACKED_FORWARD_GPU,
    "packed.ForwardCpu": PACKED_FORWARD_CPU,
    "packed.BackwardGpu": PACKED_BACKWARD_GPU,
    "packed.BackwardCpu": PACKED_BACKWARD_CPU,
    "decode.Gpu": DECODE_GPU,
    "decode.Cpu": DECODE_CPU,
    "decode.Fp8Gpu": DECODE_FP8_GPU,
    "decode.Fp8Cpu": DECODE_FP8_CPU,
    "decode.BandwidthGpu": DECODE_BANDWIDTH_GPU,
    "append.Gpu": APPEND_GPU,
    "append.Cpu": APPEND_CPU,
    "paged.Gpu": PAGED_GPU,
    "paged.Cpu": PAGED_CPU,
    "dtypes.Fp8Gpu": FP8_GPU,
    "dtypes.PairsGpu": DTYPE_PAIRS_GPU,
    "dtypes.Cpu": DTYPES_CPU,
    "mods.ForwardGpu": MODS_FORWARD_GPU,
    "mods.BackwardGpu": MODS_BACKWARD_GPU,
    "mods.CausalForwardGpu": CAUSAL_MOD_FORWARD_GPU,
    "mods.CausalBackwardGpu": CAUSAL_MOD_BACKWARD_GPU,
    "mods.PagedGpu": MODS_PAGED_GPU,
    "mods.BuildGpu": MODS_BUILD_GPU,
    "mods.MemoryGpu": MODS_MEMORY_GPU,
    "mods.Cpu": MODS_CPU,
    "host.ForwardGpu": HOST_FORWARD_GPU,
    "host.TrainingGpu": HOST_TRAINING_GPU,
    "compiled.Sm90": COMPILED_SM90,
    "compiled.BackwardSm90": COMPILED_BACKWARD_SM90,
    "compiled.DecodeSm90": COMPILED_DECODE_SM90,
    "compiled.PrefillSm90": COMPILED_PREFILL_SM90,
    "limits.Gpu": LIMITS_GPU,
    "limits.Cpu": LIMITS_CPU,
    **FULL_GRIDS,
}
