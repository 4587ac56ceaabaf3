"""What a worker does with a candidate on one shape: plans it, checks it against the float64 oracles, and times it."""

import contextlib
import functools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from attnkern.api.attention import problem_of
from attnkern.dispatch.backends import BACKENDS
from attnkern.problem import Outcome
from attnkern.triton import _compat
from attnkern.triton.backend import TritonBackend
from attnkern.triton.config import overrides
from attnkern.triton.runtime.launch import Plan, card_of
from benchmarks.harness import timer
from benchmarks.harness.cases import Case, grammar
from benchmarks.harness.cases.cache import CacheCase
from benchmarks.harness.inputs import PACKING, make_inputs, make_output_gradient
from benchmarks.harness.oracles import cache_oracle, gradient_oracle, oracle
from benchmarks.harness.oracles.mod_oracle import Origin
from tracking.tune.rows import Point, Row
from tracking.tune.workers import ending_if_hung

_CHECKED_ROWS = 96
# The slowest call takes a fraction of a second, but every worker may be using the card.
_HUNG_AFTER_SECONDS = 20.0


class Workload:
    """Plans come from the launchers themselves, so nothing that a public call remembers can stand in for them."""

    def __init__(self, row: Row, point: Point, device: str) -> None:
        self.row, self.case = row, grammar.parse(point.shape)
        # Only the gradients of q, k and v are checked.
        self.inputs = make_inputs(self.case, device).for_inference()
        # The lse of a forward pass is checked too.
        return_lse = row.use.has_lse and not row.use.is_backward
        self._problem = problem_of(*self.inputs[:3], return_lse=return_lse, **self.inputs.options)
        backend = BACKENDS[point.variant]
        assert isinstance(backend, TritonBackend)
        self._backend, self._card = backend, card_of(self.inputs.q.device)

    @functools.cached_property
    def d_out(self) -> Tensor:
        return make_output_gradient(self.inputs)

    def selects_row(self) -> bool:
        problem, backend = self._problem, self._backend
        if [*backend.compile_objections(problem, self._card.capability), *backend.row_objections(problem)]:
            return False
        out = problem.new_out()
        if self.row.use.is_backward and (problem.is_cached or problem.k.itemsize == 1 or out.dtype != problem.q.dtype):
            return False
        with overrides.trying(self.row.name, self.row.current) as trial:
            self._plan(Outcome(out, problem.new_stats(), out, None))
        return trial.was_read

    def plan(self, settings: Any) -> Plan[Any]:
        outcome = self._outcome if self.row.use.is_backward else None
        with overrides.trying(self.row.name, settings):
            return self._plan(outcome)

    def _plan(self, outcome: Outcome | None) -> Plan[Any]:
        if not self.row.use.is_backward:
            return self._backend.plan_forward(self._problem, self._card)
        assert outcome is not None
        return self._backend.plan_backward(self._problem, outcome, self._card)

    @functools.cached_property
    def _outcome(self) -> Outcome:
        # It runs on every card, and compiles soonest.
        out, _, stats, _ = BACKENDS["triton"].forward(self._problem._replace(return_stats=True))
        assert stats is not None
        return Outcome(out, stats, self.d_out.view(out.shape), None)


def selects_row(row: Row, point: Point, device: str) -> bool:
    selects = Workload(row, point, device).selects_row()
    torch.cuda.empty_cache()
    return selects


def run_plan(plan: Plan[Any]) -> Any:
    for launch in plan.launches:
        launch.run()
    return plan.collect()


def fault_of(row: Row, settings: Any, points: Sequence[Point], device: str) -> str | None:
    """Why the settings are of no use, or None. An error that may have corrupted the process is raised instead."""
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
            results = run_plan(plan)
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
    options = {name: value for name, value in options.items() if name not in (*PACKING, "deterministic", "invariant")}
    for index in {0, case.batch - 1}:
        check(workload, case, index, results, options)


def _check_output(workload: Workload, case: Case, index: int, found: Sequence[Tensor], options: dict[str, Any]) -> None:
    lse_like_out = found[1].transpose(1, 2)[..., None]
    q, out, lse = (_sequence(tensor, case.lengths, index) for tensor in (workload.inputs.q, found[0], lse_like_out))
    k, v = (_sequence(tensor, case.key_lengths, index) for tensor in (workload.inputs.k, workload.inputs.v))
    sample = torch.randperm(q.shape[1], generator=torch.Generator().manual_seed(index))[:_CHECKED_ROWS]
    rows = torch.cat([sample, torch.tensor([0, q.shape[1] - 1])]).unique()
    checked_lse = lse[..., 0].transpose(1, 2) if workload.row.use.has_lse else None
    oracle.check(out, checked_lse, q, k, v, rows=rows, origin=Origin(index), **options)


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
    gradient_oracle.check((dq, dk, dv), q, k, v, d_out, origin=Origin(index, heads.start), **own)


def _sequence(tensor: Tensor, lengths: Sequence[int], index: int) -> Tensor:
    """As a batch of one, from a dense or a packed tensor."""
    tokens = tensor.flatten(0, 1) if tensor.ndim == 4 else tensor
    return tokens[None, sum(lengths[:index]) : sum(lengths[: index + 1])]


def speeds_on(row: Row, point: Point, settings: Sequence[Any], device: str) -> list[float]:
    """Of each of the settings but the first, over that of the first: the median of the rounds' ratios."""
    workload = Workload(row, point, device)
    calls = {str(place): functools.partial(run_plan, workload.plan(each)) for place, each in enumerate(settings)}
    base, *others = timer.side_by_side(calls, device=device, clean_l2=workload.inputs.is_cached).values()
    del calls, workload
    torch.cuda.empty_cache()
    return [statistics.median(old / new for old, new in zip(base, seconds, strict=True)) for seconds in others]
