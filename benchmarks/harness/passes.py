"""Turns a forward call of a variant or peer into the call of a pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import kernels, peers, subject
from benchmarks.harness.cases import Pass
from benchmarks.harness.inputs import Inputs, make_output_gradient


def make_call(variant: str, inputs: Inputs, pass_: Pass) -> Callable[[], Any]:
    """A call that returns the output, or dq, dk and dv. For the backward pass alone, the forward pass runs here."""
    if pass_ is Pass.FORWARD:
        return _forward(variant, inputs)
    q, k, v = (tensor.detach().requires_grad_() for tensor in (inputs.q, inputs.k, inputs.v))
    forward, d_out = _forward(variant, Inputs(q, k, v, inputs.options)), make_output_gradient(inputs)
    key = peers.plan_key(f"{variant}, backward", inputs)

    def differentiate(out: Tensor) -> tuple[Tensor, ...]:
        with peers.cudnn_refusals_as_skips(key):
            return torch.autograd.grad(out, (q, k, v), d_out, retain_graph=pass_ is Pass.BACKWARD)

    if variant == "fa4":
        # Its backward pass takes fewer head dims and options than its forward pass.
        peers.tried("FlashAttention-4's backward pass", lambda: differentiate(forward()))
    if pass_ is Pass.BOTH:
        return lambda: differentiate(forward())
    out = forward()
    return lambda: differentiate(out)


def _forward(variant: str, inputs: Inputs) -> peers.Call:
    if variant in kernels.PEERS:
        return kernels.peer_function(variant, is_cached=inputs.is_cached)(inputs)
    return subject.attention(variant, inputs)
