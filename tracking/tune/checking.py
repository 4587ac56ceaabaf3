"""Compiles a candidate, runs it and holds its results to the float64 oracles. This runs in a worker."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from attnkern.triton import _compat
from benchmarks.harness.cases import Case
from benchmarks.harness.cases.cache import CacheCase
from benchmarks.harness.inputs import PACKING
from benchmarks.harness.oracles import cache_oracle, gradient_oracle, oracle
from tracking.tune.rows import Point, Row
from tracking.tune.workers import ending_if_hung
from tracking.tune.workload import Workload, carry_out

_CHECKED_ROWS = 96
# The slowest call takes a fraction of a second, but every worker may be using the card.
_HUNG_AFTER_SECONDS = 20.0


def fault_of(row: Row, settings: Any, points: Sequence[Point], device: str) -> str | None:
    """Why the settings are of no use, or None. An error that may have spoilt the process is raised instead."""
    try:
        for point in points:
            if fault := _fault_on(Workload(row, point, device), settings):
                return f"{fault} (on {point.shape}, {point.variant})"
        return None
    finally:
        # Other workers share the card.
        torch.cuda.empty_cache()


def _fault_on(workload: Workload, settings: Any) -> str | None:
    try:
        with _new_tensors_full_of_nan():
            plan = workload.plan(settings)
        for launch in plan.launches:
            launch.compile()
        with ending_if_hung(_HUNG_AFTER_SECONDS):
            results = carry_out(plan)
            if workload.inputs.q.is_cuda:
                torch.cuda.synchronize()
    except triton.OutOfResources as error:
        return f"does not fit: it needs {error.required} of {error.name}, and the card has {error.limit}"
    except Exception as error:
        if not _compat.is_compile_error(error):
            raise
        return f"does not compile: {_compat.cause_of(error)}"
    try:
        _check(workload, results)
    except AssertionError as error:
        return f"wrong: {error}"
    return None


@contextlib.contextmanager
def _new_tensors_full_of_nan() -> Iterator[None]:
    """A kernel that wrote nothing could otherwise pass on what the candidate before it left in that memory."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def _check(workload: Workload, results: Any) -> None:
    case, (q, k, v, options) = workload.case, workload.inputs
    if isinstance(case, CacheCase):
        cache_oracle.check(results[0], results[1], q, k, v, requests={0, case.batch - 1}, **options)
        return
    check, whole = (_check_gradients, results[:3]) if workload.row.use.is_backward else (_check_output, results[:1])
    for tensor in whole:
        oracle.require(bool(oracle.widened(tensor).isfinite().all()), "a result holds NaN or infinity")
    options = {name: value for name, value in options.items() if name not in (*PACKING, "deterministic")}
    for index in {0, case.batch - 1}:
        check(workload, case, index, results, options)


def _check_output(workload: Workload, case: Case, index: int, found: Sequence[Tensor], options: dict[str, Any]) -> None:
    lse_like_out = found[1].transpose(1, 2)[..., None]
    q, out, lse = (_sequence(tensor, case.lengths, index) for tensor in (workload.inputs.q, found[0], lse_like_out))
    k, v = (_sequence(tensor, case.key_lengths, index) for tensor in (workload.inputs.k, workload.inputs.v))
    sample = torch.randperm(q.shape[1], generator=torch.Generator().manual_seed(index))[:_CHECKED_ROWS]
    rows = torch.cat([sample, torch.tensor([0, q.shape[1] - 1])]).unique()
    oracle.check(out, lse[..., 0].transpose(1, 2), q, k, v, rows=rows, **options)


def _check_gradients(
    workload: Workload, case: Case, index: int, found: Sequence[Tensor], options: dict[str, Any]
) -> None:
    """Of one KV head with its query heads: all of float64 would take minutes."""
    kv_head, group = case.kv_heads - 1 if index else 0, case.heads // case.kv_heads
    heads, kv_heads = slice(kv_head * group, (kv_head + 1) * group), slice(kv_head, kv_head + 1)
    inputs = workload.inputs
    q, d_out, dq = (_sequence(each, case.lengths, index)[:, :, heads] for each in (inputs.q, workload.d_out, found[0]))
    k, v, dk, dv = (
        _sequence(each, case.key_lengths, index)[:, :, kv_heads] for each in (inputs.k, inputs.v, *found[1:3])
    )
    own = {name: value[heads] if name in ("alibi_slopes", "sinks") else value for name, value in options.items()}
    own.pop("out_dtype", None)  # With gradients it is that of q.
    gradient_oracle.check((dq, dk, dv), q, k, v, d_out, **own)


def _sequence(tensor: Tensor, lengths: Sequence[int], index: int) -> Tensor:
    """As a batch of one, from a dense or a packed tensor."""
    tokens = tensor.flatten(0, 1) if tensor.ndim == 4 else tensor
    return tokens[None, sum(lengths[:index]) : sum(lengths[: index + 1])]
