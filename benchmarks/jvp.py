"""Forward mode: `torch.func.jvp` with tangents of q, k and v, beside the same variant's forward pass."""

import functools

import torch
from torch import Tensor

from benchmarks.harness import checks, measure, sets, subject, timer
from benchmarks.harness.cases import case_named
from benchmarks.harness.inputs import Inputs, make_inputs
from benchmarks.harness.oracles import oracle, tangent_oracle
from benchmarks.harness.suite import Samples, samples, unit


class Gpu:
    version = "1"
    grid = sets.JVP_GPU
    params = grid.axes
    param_names = ("case", "variant")
    timeout = 180

    def prepare(self, case: str, variant: str) -> None:
        error(case, variant, self.grid.device)

    # Not `track_seconds`, from which the tools would work out the FLOP rate of a forward pass.
    @unit("seconds")
    def track_jvp_seconds(self, case: str, variant: str) -> Samples:
        return samples(timing(case, variant, self.grid.device).seconds)

    @unit("time / the forward pass's")
    def track_ratio_to_forward(self, case: str, variant: str) -> Samples:
        return samples(timing(case, variant, self.grid.device).ratios())

    @unit("relative error")
    def track_error(self, case: str, variant: str) -> float:
        return error(case, variant, self.grid.device)


@functools.cache
def error(case: str, variant: str, device: str) -> float:
    """The relative L2 error of the output's tangent. Raises AssertionError if that or the output is wrong."""
    inputs, tangents = _with_tangents(case, device)
    (out, t_out), rows = subject.jvp(variant, inputs, tangents)(), checks.checked_rows(inputs.q.shape[1])
    oracle.check(out, None, *inputs[:3], rows=rows, **inputs.options)
    # The forward pass compiles now, and not while the machine is kept idle for the timing.
    subject.attention(variant, inputs)()
    return tangent_oracle.check(t_out, None, inputs[:3], tangents, rows=rows, **inputs.options)


@functools.cache
def timing(case: str, variant: str, device: str) -> measure.Timing:
    error(case, variant, device)  # A wrong result is never a time.
    inputs, tangents = _with_tangents(case, device)
    calls = {"jvp": subject.jvp(variant, inputs, tangents), "forward": subject.attention(variant, inputs)}
    seconds = timer.side_by_side(calls, device=device, head_start=timer.FOR_AUTOGRAD)
    return measure.Timing(seconds["jvp"], seconds["forward"], None, None)


def _with_tangents(case: str, device: str) -> tuple[Inputs, tuple[Tensor, ...]]:
    inputs, generator = make_inputs(case_named(case), device), torch.Generator(device).manual_seed(1)
    return inputs, tuple(torch.empty_like(tensor).normal_(generator=generator) for tensor in inputs[:3])
