"""Measures one pass of one variant or peer on one case: first checked, then timed."""

import contextlib
import functools
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch

from benchmarks.harness import checks, measure, peers, timer
from benchmarks.harness.cases import AnyCase, Case, Pass, case_named
from benchmarks.harness.cases.cache import CacheCase
from benchmarks.harness.inputs import MODS, PACKING, Inputs, make_inputs
from benchmarks.harness.passes import make_call
from benchmarks.harness.peers import cache as cache_peers
from benchmarks.harness.sets import Grid
from benchmarks.harness.suite import Skip

_REFERENCE_OPTIONS = ("causal", "dropout_p", "bias", "cache_seqlens", *PACKING)


class Checked(NamedTuple):
    error: float  # relative L2, against float64
    peak_bytes: int | None  # allocated during a call, its results included; None on the CPU


class Timing(NamedTuple):
    seconds: list[float]
    reference_seconds: list[float] | None  # of the same rounds; None where the reference cannot run
    # What the case's FLOPs would take at the rate of its baseline, in the same rounds; None where it has no baseline.
    baseline_seconds: list[float] | None
    copy_seconds: list[float] | None  # of a copy that moves as many bytes, where the case asks for one

    def ratios(self) -> list[float]:
        if self.reference_seconds is None:
            raise Skip("the reference cannot run this case")
        return self._over(self.reference_seconds)

    def baseline_ratios(self) -> list[float]:
        assert self.baseline_seconds is not None
        return self._over(self.baseline_seconds)

    def copy_ratios(self) -> list[float]:
        assert self.copy_seconds is not None
        return self._over(self.copy_seconds)

    def _over(self, others: list[float]) -> list[float]:
        return [ours / theirs for ours, theirs in zip(self.seconds, others, strict=True)]


def prepare(case: AnyCase, variant: str, device: str, pass_: Pass) -> None:
    """Compiles and checks, which other processes may be doing at the same time. `timing` needs the machine alone."""
    if device == "cuda" and fills_the_card(case, variant):
        return
    # What does not fit beside the other processes is tried again when they are idle.
    with contextlib.suppress(torch.OutOfMemoryError):
        checked(case, variant, device, pass_)


@functools.cache
def checked(case: AnyCase, variant: str, device: str, pass_: Pass) -> Checked:
    """Runs the call and checks its result. Raises AssertionError if that is wrong."""
    has_gradients = pass_ is not Pass.FORWARD
    error = _error(case, variant, device, has_gradients)
    # After the case itself: by now another worker may have left the baseline's kernels in the compiler's cache.
    if case.baseline:
        _error(case.baseline, variant, device, has_gradients)
    inputs_of = _shared_inputs(device)
    # The reference builds its plan for this shape now, rather than while the machine is kept idle for it.
    _reference(case, inputs_of(case.for_reference), pass_)
    return Checked(error, peak_bytes(make_call(variant, inputs_of(case), pass_)) if device == "cuda" else None)


@functools.cache
def timing(case: AnyCase, variant: str, device: str, pass_: Pass) -> Timing:
    checked(case, variant, device, pass_)  # A wrong result is never a time.
    inputs_of = _shared_inputs(device)
    clean_l2 = isinstance(case, CacheCase)
    time = functools.partial(timer.side_by_side, device=device, head_start=_head_start(pass_), clean_l2=clean_l2)
    calls = {"measured": _fastest(make_call(variant, inputs_of(case), pass_), time)}
    if reference := _reference(case, inputs_of(case.for_reference), pass_):
        calls["reference"] = reference
    if (indices := inputs_of(case).options.get("block_indices")) is not None:
        calls = {name: functools.partial(_on_other_blocks, indices, call) for name, call in calls.items()}
    if baseline := case.baseline:
        calls["baseline"] = _fastest(make_call(variant, inputs_of(baseline), pass_), time)
    if isinstance(case, CacheCase) and case.beside_copy:
        calls["copy"] = _copy(case.bytes_moved, device)
    samples = time(calls)
    baseline_seconds = [seconds * case.flops / baseline.flops for seconds in samples["baseline"]] if baseline else None
    return Timing(samples["measured"], samples.get("reference"), baseline_seconds, samples.get("copy"))


def _on_other_blocks(indices: torch.Tensor, call: timer.Call) -> object:
    """Each block gives way to its neighbour, so that no list of the call before is of any use."""
    indices.bitwise_xor_(1)
    return call()


def _fastest(call: peers.Call, time: Callable[..., dict[str, list[float]]]) -> timer.Call:
    """Of a peer's settings. It is chosen in rounds of its own, so that the samples do not hold the luck that won."""
    calls = {str(index): each for index, each in enumerate(peers.settings_of(call))}
    if len(calls) == 1:
        return call
    samples = time(calls, rounds=len(calls))
    return calls[min(samples, key=lambda name: statistics.median(samples[name]))]


def check_alone(case: AnyCase, variant: str, device: str, pass_: Pass) -> None:
    """As `prepare`, for a call that is timed with no reference or baseline beside it."""
    if device == "cuda" and fills_the_card(case, variant):
        return
    with contextlib.suppress(torch.OutOfMemoryError):
        _error(case, variant, device, pass_ is not Pass.FORWARD)


def warm_call(case: AnyCase, variant: str, device: str, pass_: Pass) -> timer.WarmCall:
    _error(case, variant, device, pass_ is not Pass.FORWARD)
    run_burst = timer.burst_runner(device, clean_l2=isinstance(case, CacheCase))
    return timer.WarmCall(make_call(variant, _inputs(case, device), pass_), run_burst, _head_start(pass_))


def _head_start(pass_: Pass) -> timer.HeadStart:
    return timer.FOR_PLAIN_CALLS if pass_ is Pass.FORWARD else timer.FOR_AUTOGRAD


@functools.cache
def _error(case: AnyCase, variant: str, device: str, has_gradients: bool) -> float:
    if isinstance(case, CacheCase):
        return checks.cached_error(case, variant, _inputs(case, device))
    check = checks.gradient_error if has_gradients else checks.output_error
    return check(case, variant, _inputs(case, device))


def _inputs(case: AnyCase, device: str) -> Inputs:
    if device == "cpu":
        # One thread gives the same figure whatever the number of cores, and suffers least from other load.
        torch.set_num_threads(1)
    return make_inputs(case, device)


def _shared_inputs(device: str) -> Callable[[AnyCase], Inputs]:
    """A case, its baseline and what the reference runs are often one, and may take gigabytes."""
    return functools.cache(lambda case: _inputs(case, device))


def _copy(bytes_moved: int, device: str) -> timer.Call:
    """Reads half of them and writes the other half."""
    source = torch.randn(bytes_moved // 8, dtype=torch.float32, device=device)
    return functools.partial(torch.empty_like(source).copy_, source)


def _reference(case: AnyCase, inputs: Inputs, pass_: Pass) -> timer.Call | None:
    """The fixed reference on the same tensors. It leaves out the options that it lacks."""
    if case.chosen is not None or case.invariant or (isinstance(case, Case) and case.beside_built_in):
        return None
    known: tuple[str, ...] = _REFERENCE_OPTIONS
    if inputs.q.is_cpu:
        peer = "sdpa"
    elif inputs.has_mods:
        peer, known = "flex", MODS
    elif inputs.is_cached:
        peer = cache_peers.gpu_reference(inputs)
    elif isinstance(case, Case) and case.beside_fa2:
        peer = "fa2"
    else:
        peer = peers.gpu_reference(inputs)
    options = {name: value for name, value in inputs.options.items() if name in known}
    try:
        call = make_call(peer, inputs._replace(options=options), pass_)
        call()
    except Skip:
        return None
    return call


def peak_bytes(call: timer.Call) -> int:
    _wait_for_autograd()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    torch.cuda.synchronize()
    return torch.cuda.max_memory_allocated() - before


def _wait_for_autograd() -> None:
    """A card's autograd thread drops a pass's gradients after the call has returned, and late on a busy machine.

    Freed during the next call, they would be taken off its peak. It drops them before it starts another pass.
    """
    nothing = torch.empty(0, device="cuda", requires_grad=True)
    torch.autograd.grad(nothing.clone(), nothing, nothing.detach())


def fills_the_card(case: AnyCase, variant: str) -> bool:
    """Eager FlexAttention holds several float32 copies of the scores. It refuses a case that cannot fit at all."""
    if variant != "flex_eager" or not isinstance(case, Case):
        return False
    keys = sum(case.key_lengths) if case.is_one_row else max(case.key_lengths)
    scores_bytes = 4 * case.batch * case.heads * case.seq * keys
    return scores_bytes > torch.cuda.get_device_properties(0).total_memory / 64


class Alternation:
    """The steps of one point of a timed suite, in the order in which the gate asks for them."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    def check(self, case: str, variant: str) -> None:
        measure.check_alone(case_named(case), variant, self._grid.device, self._grid.pass_)

    def hold(self, case: str, variant: str) -> int:
        """Returns the number of calls that it would put in a burst."""
        self._held = measure.warm_call(case_named(case), variant, self._grid.device, self._grid.pass_)
        return self._held.count

    def burst(self, case: str, variant: str, count: int) -> float:
        return self._held.sample(count)

    def release(self, case: str, variant: str) -> None:
        del self._held
