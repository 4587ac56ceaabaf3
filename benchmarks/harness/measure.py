"""Measures the forward pass of one variant or peer on one case: first checked, then timed."""

import contextlib
import functools
import time
from typing import NamedTuple

import torch

from benchmarks.harness import oracle, subject
from benchmarks.harness.cases import Case
from benchmarks.harness.inputs import Inputs, make_inputs
from benchmarks.harness.peers import PEERS, Call
from benchmarks.harness.suite import Skip
from benchmarks.harness.timer import side_by_side

REFERENCES = {"cuda": "cudnn", "cpu": "sdpa"}

_CHECKED_ROWS = 64
# The slowest call that is measured takes well under a second.
_HUNG_AFTER_SECONDS = 20.0


class Trial(NamedTuple):
    error: float  # relative L2, against float64
    peak_bytes: int | None  # allocated during a call, the output included; None on the CPU


class Timing(NamedTuple):
    seconds: list[float]
    reference_seconds: list[float] | None  # of the same rounds; None where the reference cannot run

    def ratios(self) -> list[float]:
        if self.reference_seconds is None:
            raise Skip("the reference cannot run this case")
        return [ours / theirs for ours, theirs in zip(self.seconds, self.reference_seconds, strict=True)]


def prepare(case: Case, variant: str, device: str) -> None:
    """Compiles and checks, which other processes may be doing at the same time. `timing` needs the machine alone."""
    if device == "cuda" and _fills_the_card(case, variant):
        return
    # What does not fit beside the other processes is tried again when they are idle.
    with contextlib.suppress(torch.OutOfMemoryError):
        trial(case, variant, device)


@functools.cache
def trial(case: Case, variant: str, device: str) -> Trial:
    """Runs the call and checks its result. Raises AssertionError if that is wrong."""
    inputs, call = _set_up(case, variant, device)
    out = call()
    if device == "cuda":
        _wait_for_gpu()
    error = oracle.check(out, None, inputs.q, inputs.k, inputs.v, rows=checked_rows(case.seq), **inputs.options)
    del out
    # The reference builds its plan for this shape now, rather than while the machine is kept idle for it.
    _reference(inputs, device)
    return Trial(error, _peak_bytes(call) if device == "cuda" else None)


@functools.cache
def timing(case: Case, variant: str, device: str) -> Timing:
    trial(case, variant, device)  # A wrong result is never a time.
    inputs, call = _set_up(case, variant, device)
    calls = {"measured": call}
    if reference := _reference(inputs, device):
        calls["reference"] = reference
    samples = side_by_side(calls, device=device)
    return Timing(samples["measured"], samples.get("reference"))


def checked_rows(seq: int) -> torch.Tensor:
    """The first and last query rows, and a seeded sample between them: all of float64 would take minutes."""
    sample = torch.randperm(seq, generator=torch.Generator().manual_seed(0))[: _CHECKED_ROWS - 2]
    return torch.cat([sample, torch.tensor([0, seq - 1])]).unique()


def _set_up(case: Case, variant: str, device: str) -> tuple[Inputs, Call]:
    if device == "cpu":
        # One thread gives the same figure whatever the number of cores, and suffers least from other load.
        torch.set_num_threads(1)
    inputs = make_inputs(case, device)
    return inputs, PEERS[variant](inputs) if variant in PEERS else subject.attention(variant, inputs)


def _reference(inputs: Inputs, device: str) -> Call | None:
    """The fixed reference on the same tensors. It keeps causality, and leaves out the options that it lacks."""
    plain = inputs._replace(options={"causal": inputs.options.get("causal", False)})
    try:
        call = PEERS[REFERENCES[device]](plain)
        call()
    except Skip:
        return None
    return call


def _peak_bytes(call: Call) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    torch.cuda.synchronize()
    return torch.cuda.max_memory_allocated() - before


def _wait_for_gpu() -> None:
    """Gives up on a deadlocked kernel long before the timeout does, which has to allow for compiling."""
    done = torch.cuda.Event()
    done.record()
    deadline = time.monotonic() + _HUNG_AFTER_SECONDS
    while not done.query():
        if time.monotonic() > deadline:
            raise TimeoutError(f"the kernel is still running after {_HUNG_AFTER_SECONDS:.0f} s")
        time.sleep(1e-3)


def _fills_the_card(case: Case, variant: str) -> bool:
    """Eager FlexAttention holds several float32 copies of the scores. It refuses a case that cannot fit at all."""
    scores_bytes = 4 * case.batch * case.heads * case.seq**2
    return variant == "flex_eager" and scores_bytes > torch.cuda.get_device_properties(0).total_memory / 64
