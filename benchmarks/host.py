"""The host time to queue a call, beside SDPA on the backend that PyTorch picks. No other suite counts it."""

import functools
import statistics
import time

import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.harness import measure, sets
from benchmarks.harness.cases import AnyCase, Pass, case_named
from benchmarks.harness.inputs import Inputs, make_inputs, make_output_gradient
from benchmarks.harness.passes import make_call
from benchmarks.harness.suite import Samples, samples, unit
from benchmarks.harness.timer import Call

_ROUNDS = 10
# Few enough that the GPU's queue never fills, which would make the host wait.
_CALLS = 40


class ForwardGpu:
    version = "1"
    grid = sets.HOST_FORWARD_GPU
    params = grid.axes
    param_names = ("case", "variant")
    timeout = 180

    def prepare(self, case: str, variant: str) -> None:
        measure.check_alone(case_named(case), variant, self.grid.device, self.grid.pass_)

    @unit("seconds")
    def track_host_seconds(self, case: str, variant: str) -> Samples:
        return samples(self._timing(case, variant).seconds)

    @unit("host time / SDPA's")
    def track_ratio_to_sdpa(self, case: str, variant: str) -> Samples:
        return samples(self._timing(case, variant).ratios())

    def _timing(self, case: str, variant: str) -> measure.Timing:
        return timing(case_named(case), variant, self.grid.device, self.grid.pass_)


class TrainingGpu(ForwardGpu):
    version = "1"
    grid = sets.HOST_TRAINING_GPU
    params = grid.axes


@functools.cache
def timing(case: AnyCase, variant: str, device: str, pass_: Pass) -> measure.Timing:
    measure.check_alone(case, variant, device, pass_)
    inputs = make_inputs(case, device)
    calls = make_call(variant, inputs, pass_), _sdpa(inputs, pass_)
    # The first round warms both.
    rounds = [[_median_seconds(call, device) for call in calls] for _ in range(1 + _ROUNDS)][1:]
    return measure.Timing([ours for ours, _ in rounds], [theirs for _, theirs in rounds], None, None)


def _median_seconds(call: Call, device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    seconds = []
    for _ in range(_CALLS):
        began = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def _sdpa(inputs: Inputs, pass_: Pass) -> Call:
    """It takes a cache as plain keys, and leaves out a mod. Its tensors are transposed ahead of the call."""
    q, k, v = (tensor.transpose(1, 2).detach().requires_grad_(pass_ is Pass.BOTH) for tensor in inputs[:3])
    causal, grouped = inputs.options.get("causal", False) and not inputs.is_cached, q.shape[1] != k.shape[1]
    forward = functools.partial(scaled_dot_product_attention, q, k, v, is_causal=causal, enable_gqa=grouped)
    if pass_ is Pass.FORWARD:
        return forward
    d_out = make_output_gradient(inputs).transpose(1, 2)
    return lambda: torch.autograd.grad(forward(), (q, k, v), d_out)
