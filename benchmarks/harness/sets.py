"""Which points of each suite a run measures. The runner imports this, so it must not import torch.

A suite's axes are the same on every machine and commit, or asv would drop stored results from the site.
"""

import itertools
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace

from benchmarks.harness import cases
from benchmarks.harness.cases import Pass, case_named
from benchmarks.harness.cases import cache as cache_cases
from benchmarks.harness.cases import prefill as prefill_cases
from benchmarks.harness.cases import serving as serving_cases
from benchmarks.harness.cases.cache import CacheCase
from benchmarks.harness.cases.dtypes import ITEMSIZE
from benchmarks.harness.cases.key_indices import CHOSEN, CHOSEN_DECODE
from benchmarks.harness.cases.limits import LIMITS

# On the axis of variants, this stands for `variant=None`.
DEFAULT = "default"
# The variant for sm_80 to sm_89. A newer card runs it as a stand-in for sm_80.
AMPERE = "ampere"

Point = tuple[str, str]  # case, variant
_WITH_CUDNN = (DEFAULT, "cudnn")
_WITH_FA4 = (*_WITH_CUDNN, "fa4")
_WITH_EFFICIENT = (*_WITH_FA4, "fa2", "efficient")
PASS_NAMES = {Pass.FORWARD: "forward", Pass.BACKWARD: "backward", Pass.BOTH: "training"}
SET_VARIABLE = "ATTNKERN_BENCH_SET"
SET_NAMES = ("default", "large", "full")


@dataclass(frozen=True)
class Grid:
    device: str  # "cuda" runs where there is a GPU, and "cpu" where there is none
    cases: tuple[str, ...]
    variants: tuple[str, ...]
    default: frozenset[Point] = frozenset()
    # `full` holds every point, and `large` all but these.
    only_full: frozenset[Point] = frozenset()
    pass_: Pass = Pass.FORWARD

    @property
    def axes(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return self.cases, self.variants

    def points(self, set_name: str, device: str) -> frozenset[Point]:
        if device != self.device:
            return frozenset()
        if set_name == "default":
            return self.default
        return cross(*self.axes) - (self.only_full if set_name == "large" else frozenset())


def cross(case_names: Iterable[str], variants: Iterable[str]) -> frozenset[Point]:
    return frozenset(itertools.product(case_names, variants))


def _grid(case_names: Iterable[str], variants: tuple[str, ...], pass_: Pass = Pass.FORWARD) -> Grid:
    names = tuple(case_names)
    return Grid(device="cuda", cases=names, variants=variants, only_full=cross(names, variants), pass_=pass_)


FULL_GRIDS = {
    "forward.SplitKvGpu": _grid(cases.HEADLINE | cases.FLASH, ("split_kv",)),
    "prefill.OddGpu": _grid(prefill_cases.ODD_LENGTHS, _WITH_CUDNN),
    "prefill.ConstantForwardGpu": _grid(prefill_cases.CONSTANT, _WITH_FA4),
    "prefill.ConstantBackwardGpu": _grid(prefill_cases.CONSTANT, _WITH_FA4, Pass.BACKWARD),
    "prefill.LlmForwardGpu": _grid(prefill_cases.LLM, _WITH_CUDNN),
    "prefill.LlmBackwardGpu": _grid(prefill_cases.LLM, _WITH_CUDNN, Pass.BACKWARD),
    "prefill.ModelsForwardGpu": _grid(prefill_cases.MODELS, _WITH_FA4),
    "prefill.ModelsBackwardGpu": _grid(prefill_cases.MODELS, _WITH_FA4, Pass.BACKWARD),
    "prefill.BetweenForwardGpu": _grid(prefill_cases.BETWEEN, _WITH_FA4),
    "prefill.BetweenBackwardGpu": _grid(prefill_cases.BETWEEN, _WITH_FA4, Pass.BACKWARD),
    "prefill.DtypesGpu": _grid(prefill_cases.TABLE, _WITH_CUDNN),
    "prefill.DiffusionGpu": _grid(prefill_cases.DIFFUSION, _WITH_CUDNN),
    "packed.Fp16ForwardGpu": _grid(prefill_cases.FP16_PACKED, _WITH_CUDNN),
    "packed.Fp16BackwardGpu": _grid(prefill_cases.FP16_PACKED, _WITH_CUDNN, Pass.BACKWARD),
    "append.Fp16Gpu": _grid(cache_cases.FP16_APPEND, _WITH_CUDNN),
    "decode.Fp16Gpu": _grid(cache_cases.FP16_DECODE, _WITH_CUDNN),
    "mods.PagedBackwardGpu": _grid(prefill_cases.PAGE_MASK, (DEFAULT,), Pass.BACKWARD),
    "older_cards.ForwardGpu": _grid(prefill_cases.OLDER_CARDS, (AMPERE,)),
    "older_cards.BackwardGpu": _grid(prefill_cases.OLDER_CARDS, (AMPERE,), Pass.BACKWARD),
    "invariant.PrefillGpu": _grid(cases.INVARIANT, (DEFAULT,)),
    "invariant.TrainingGpu": _grid(cases.INVARIANT, (DEFAULT,), Pass.BOTH),
    "invariant.CachedGpu": _grid(cases.INVARIANT_CACHED, (DEFAULT,)),
    "corners.ForwardGpu": _grid(cases.CORNERS, _WITH_EFFICIENT),
    "corners.TrainingGpu": _grid(cases.CORNERS, _WITH_EFFICIENT, Pass.BOTH),
    "corners.InferenceGpu": _grid(cases.INFERENCE_CORNERS, (*_WITH_CUDNN, "efficient")),
}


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
    variants=(*_KERNELS, "flex_inductor", "flex_eager", "torch", "cudnn", "fa2", "fa4", "fa3"),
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

_JVP_CASES = tuple(
    f"{name}-{seq}" for name in ("headline", "flash-causal", "flash-full", "dim96", "dim256") for seq in (1024, 4096)
)
_JVP_DEFAULT = cross(["headline-4096"], [DEFAULT])
JVP_GPU = Grid(
    device="cuda",
    cases=_JVP_CASES,
    variants=(DEFAULT, "triton_tma"),
    default=_JVP_DEFAULT,
    only_full=cross(_JVP_CASES, (DEFAULT, "triton_tma")) - _JVP_DEFAULT,
)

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

# The packed `cudnn` only skips here: see `peers/`.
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
_CACHE_PEERS = ("cudnn", "fa2", "fa4", "flex", "fa3")

DECODE_GPU = Grid(
    device="cuda",
    cases=tuple(cache_cases.DECODE),
    variants=(DEFAULT, "split_kv", "hopper", *_CACHE_PEERS),
    default=cross(("decode-32on8-b1-32768", "decode-32on8-b16-4096"), [DEFAULT]),
)

DECODE_DIMS_GPU = Grid(device="cuda", cases=tuple(cache_cases.DECODE_DIMS), variants=(*_WITH_FA4, "fa2", "fa3"))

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
    variants=(DEFAULT, "triton", "fa4", "flex", "fa3"),
    default=cross(["page16-decode-32on8-b16-4096"], [DEFAULT]),
)

SERVING_GPU = Grid(
    device="cuda",
    cases=(*serving_cases.SERVING, *serving_cases.DRAWN),
    variants=(DEFAULT, "fa3"),
    # They share their heads with the other default points on a cache, and so most of their kernels.
    default=cross(("serve-one-long", "serve-uneven", "serve-uneven-and-chunk"), [DEFAULT]),
)

SERVING_LATENT_GPU = Grid(
    device="cuda",
    cases=tuple(serving_cases.LATENT),
    variants=(DEFAULT, "fa3", "flash_mla"),
    default=cross(["latent-uneven-128heads"], [DEFAULT]),
)

WIDE_FORWARD_GPU = Grid(
    device="cuda",
    cases=tuple(cases.WIDE_HEADS),
    variants=(DEFAULT, "triton", "efficient", "flex"),
    default=cross(["wide-16on2-4096"], [DEFAULT]),
)

WIDE_BACKWARD_GPU = replace(WIDE_FORWARD_GPU, pass_=Pass.BACKWARD, variants=(DEFAULT, "efficient", "flex"))

CHOSEN_FORWARD_GPU = Grid(
    device="cuda",
    cases=tuple(CHOSEN),
    variants=(DEFAULT, "triton", "flash_mla", "efficient", "flex"),
    default=cross(["chosen-128heads-1024on16384"], [DEFAULT]),
)

CHOSEN_BACKWARD_GPU = replace(CHOSEN_FORWARD_GPU, pass_=Pass.BACKWARD, variants=(DEFAULT, "efficient", "flex"))
CHOSEN_TRAINING_GPU = _grid(CHOSEN, CHOSEN_BACKWARD_GPU.variants, Pass.BOTH)
CHOSEN_DECODE_GPU = Grid(device="cuda", cases=tuple(CHOSEN_DECODE), variants=(DEFAULT, "triton", "flash_mla"))
GENERATE_GPU = _grid(serving_cases.PROMPTS, (DEFAULT,))

FP8_GPU = Grid(
    device="cuda",
    cases=tuple(cases.FP8),
    variants=_KERNELS,
    default=cross(["fp8-headline-4096", "fp8-dim64-full-4096", "fp8-dim256-full-4096"], ["hopper"]),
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
    variants=(DEFAULT, "triton_tma", "flex_inductor", "flex_eager", "flex", "flex_best"),
    default=cross(["mod-document-4096"], [DEFAULT]),
    only_full=cross(cases.MODS, ["flex_best"]),  # It tunes for each case.
)

MODS_BACKWARD_GPU = replace(
    MODS_FORWARD_GPU,
    pass_=Pass.BACKWARD,
    only_full=MODS_FORWARD_GPU.only_full | cross(filter(_is_long, cases.MODS), ["flex_eager"]),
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

BLOCKS_FORWARD_GPU = Grid(
    device="cuda",
    cases=tuple(cases.BLOCKS),
    variants=(DEFAULT,),
    default=cross(["blocks-eighth-32768"], [DEFAULT]),
)

BLOCKS_TRAINING_GPU = replace(BLOCKS_FORWARD_GPU, pass_=Pass.BOTH)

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
    "jvp.Gpu": JVP_GPU,
    "packed.ForwardGpu": PACKED_FORWARD_GPU,
    "packed.ForwardCpu": PACKED_FORWARD_CPU,
    "packed.BackwardGpu": PACKED_BACKWARD_GPU,
    "packed.BackwardCpu": PACKED_BACKWARD_CPU,
    "decode.Gpu": DECODE_GPU,
    "decode.Cpu": DECODE_CPU,
    "decode.DimsGpu": DECODE_DIMS_GPU,
    "decode.Fp8Gpu": DECODE_FP8_GPU,
    "decode.Fp8Cpu": DECODE_FP8_CPU,
    "decode.BandwidthGpu": DECODE_BANDWIDTH_GPU,
    "append.Gpu": APPEND_GPU,
    "append.Cpu": APPEND_CPU,
    "paged.Gpu": PAGED_GPU,
    "paged.Cpu": PAGED_CPU,
    "serving.Gpu": SERVING_GPU,
    "serving.LatentGpu": SERVING_LATENT_GPU,
    "wide.ForwardGpu": WIDE_FORWARD_GPU,
    "wide.BackwardGpu": WIDE_BACKWARD_GPU,
    "key_indices.ForwardGpu": CHOSEN_FORWARD_GPU,
    "key_indices.BackwardGpu": CHOSEN_BACKWARD_GPU,
    "key_indices.TrainingGpu": CHOSEN_TRAINING_GPU,
    "key_indices.DecodeGpu": CHOSEN_DECODE_GPU,
    "generate.Gpu": GENERATE_GPU,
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
    "block_indices.ForwardGpu": BLOCKS_FORWARD_GPU,
    "block_indices.TrainingGpu": BLOCKS_TRAINING_GPU,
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
# Any other variant, such as an outside kernel, may change while the package stays the same.
LISTED_VARIANTS = frozenset(variant for grid in GRIDS.values() for variant in grid.variants)


def suite_for(case_name: str, pass_: Pass, device: str) -> str:
    """As in "forward.Gpu". Raises ValueError, with the reason, for a bad name or a pass that the case lacks.

    The suite takes any variant or peer, and the case need not be on its axes. It has the readings of every
    timed suite: seconds, the ratio to the case's reference, error and, on a GPU, peak memory.
    """
    case, kind = case_named(case_name), "Gpu" if device == "cuda" else "Cpu"
    if isinstance(case, CacheCase):
        if pass_ is not Pass.FORWARD:
            raise ValueError(f"{case_name} has only a forward pass: a call on a cache has no gradients")
        return f"decode.{kind}" if case.is_limited_by_memory else f"append.{kind}"
    if case.dropout_p and (ITEMSIZE[case.dtype] == 1 or case.out_dtype not in (None, case.dtype)):
        raise ValueError(f"{case_name} is not timed: dropout's mask is read only without fp8 or another output dtype")
    if pass_ is not Pass.FORWARD and ITEMSIZE[case.dtype] == 1:
        raise ValueError(f"{case_name} has only a forward pass: fp8 has no gradients")
    if pass_ is not Pass.FORWARD and case.out_dtype not in (None, case.dtype):
        raise ValueError(f"{case_name} is timed only forward, since its output has another dtype")
    return f"{PASS_NAMES[pass_]}.{kind}"
