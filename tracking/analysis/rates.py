"""Turns seconds into the rate that a case is judged by. Only seconds are stored, since asv reads a rise as a loss.

Every function takes a suite, which gives the pass and the device, and a case's name. For a suite or case that today's
harness lacks it gives nothing: a file may come from newer suites.
"""

import functools
from typing import Any, NamedTuple

from benchmarks.harness.cases import AnyCase, Case, Pass, case_named
from benchmarks.harness.cases.cache import CacheCase
from benchmarks.harness.cases.dtypes import ITEMSIZE
from benchmarks.harness.cases.limits import LIMITS, Limit, Matmul, Stream
from benchmarks.harness.sets import GRIDS

# By device.
LIMIT_SUITES = {"cuda": "limits.Gpu", "cpu": "limits.Cpu"}
PLAINER_NOTE = "† The reference runs a plainer call, without the options that it lacks."
# The backward pass reads q, k, v, the output and its gradient, and writes three gradients: each size twice.
_BYTES_OVER_THE_FORWARD_PASS = {Pass.FORWARD: 1, Pass.BACKWARD: 2, Pass.BOTH: 3}


class Work(NamedTuple):
    """What one call does, in the unit's numerator. Divided by its seconds, `amount` is the rate."""

    amount: float
    unit: str  # "TFLOP/s", "GFLOP/s" on a CPU, or "GB/s" where memory is the limit


class Counts(NamedTuple):
    """Of one call."""

    flops: int
    bytes_moved: int


@functools.cache
def counts(suite: str, case_name: str) -> Counts | None:
    if (case := _case(suite, case_name)) is None:
        return None
    pass_ = GRIDS[suite].pass_
    return Counts(round(pass_.value * case.flops), _BYTES_OVER_THE_FORWARD_PASS[pass_] * case.bytes_moved)


def work(suite: str, case_name: str) -> Work | None:
    if (counted := counts(suite, case_name)) is None:
        return None
    if _is_limited_by_memory(_case(suite, case_name)):
        return Work(counted.bytes_moved / 1e9, "GB/s")
    if GRIDS[suite].device == "cuda":
        return Work(counted.flops / 1e12, "TFLOP/s")
    return Work(counted.flops / 1e9, "GFLOP/s")


def limit_cases(suite: str, case_name: str) -> tuple[str, ...]:
    """The cases of the device's suite of limits that bound this one, in its unit. The limit is their best rate."""
    if (case := _case(suite, case_name)) is None:
        return ()
    if isinstance(case, Stream) or _is_limited_by_memory(case):
        return "copy", "read"
    if GRIDS[suite].device == "cpu":
        return "matmul-bf16", "matmul-fp32"
    # Only fp8 queries reach the fp8 tensor cores. An fp8 cache alone is widened first.
    return ("matmul-e4m3",) if ITEMSIZE[case.dtype] == 1 else ("matmul-bf16",)


def plainer_mark(suite: str, case_name: str) -> str:
    """A dagger if the reference leaves out options that it lacks. It then shows drift, and is no fair comparison."""
    case = _case(suite, case_name)
    if not isinstance(case, Case | CacheCase):
        return ""
    is_plainer = case.for_reference != case
    if isinstance(case, Case):
        is_plainer |= case.left is not None or case.out_dtype not in (None, case.dtype)
        is_plainer |= bool(_in_use(case, "softcap", "alibi", "sinks", "deterministic"))
        is_plainer |= case.mod is not None and GRIDS[suite].device == "cpu"
    return "†" * is_plainer


def params(suite: str, case_name: str) -> dict[str, Any] | None:
    """The shape, then the options that are in use, as values that JSON takes."""
    case = _case(suite, case_name)
    if case is None or isinstance(case, Matmul | Stream):
        return None if case is None else case._asdict()
    if isinstance(case, CacheCase):
        seq_q, seq_k = max(case.queries), max(case.keys)
        in_use = _in_use(case, "page_size", "latent", "through_qv", "writes", "softcap", "sinks", "chosen", "invariant")
        options = {"cache_dtype": case.cache_dtype} | in_use
        if case.left is not None:
            options["window"] = case.left
        if len(set(case.queries)) > 1 or len(set(case.keys)) > 1:
            options |= {"total_q": sum(case.queries), "total_k": sum(case.keys)}
    else:
        seq_q, seq_k, options = case.seq, case.seq_k or case.seq, _dense_options(case)
    heads = {"heads": case.heads, "kv_heads": case.kv_heads, "dim": case.dim, "dim_v": case.dim_v}
    shape = {"batch": case.batch, "seq_q": seq_q, "seq_k": seq_k, **heads}
    return shape | {"dtype": case.dtype, "causal": case.causal} | options


def _dense_options(case: Case) -> dict[str, Any]:
    options = _in_use(case, "out_dtype", "softcap", "alibi", "sinks", "dropout_p", "deterministic", "invariant")
    options |= _in_use(case, "variation", "normal_lengths", "latent", "chosen", "blocks", "bias", "padding")
    if case.left is not None:
        options["window"] = case.left
    if case.mod is not None:
        named = zip(("mask_mod", "score_mod", "mod_size"), case.mod, strict=True)
        options |= {name: value for name, value in named if value}
    return options


def _in_use(case: AnyCase, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(case, name))}


def _is_limited_by_memory(case: AnyCase | Limit | None) -> bool:
    """Without a cache the unit is FLOP/s at every length, so that a grid has one curve."""
    return isinstance(case, Stream) or (isinstance(case, CacheCase) and case.is_limited_by_memory)


@functools.cache
def _case(suite: str, case_name: str) -> AnyCase | Limit | None:
    if suite not in GRIDS:
        return None
    if suite in LIMIT_SUITES.values():
        return LIMITS[GRIDS[suite].device].get(case_name)
    try:
        return case_named(case_name)
    except ValueError:
        return None
