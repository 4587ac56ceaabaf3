"""The suites that only the `full` set measures.

A result file has a slot for every case and variant of a suite, so each grid has a suite and few variants.
"""

from collections.abc import Iterable

from benchmarks.harness import cache_cases, cases, prefill_cases
from benchmarks.harness.cases import Pass
from benchmarks.harness.grid import DEFAULT, Grid, cross

_WITH_CUDNN = (DEFAULT, "cudnn")
_WITH_FA4 = (*_WITH_CUDNN, "fa4")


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
}
