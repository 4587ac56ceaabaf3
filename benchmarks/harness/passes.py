"""Turns a forward call of a variant, a peer or an outside kernel into the call of a pass."""

import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import kernels, peers, subject
from benchmarks.harness.cases import Pass
from benchmarks.harness.inputs import Inputs, make_output_gradient
from benchmarks.harness.sets import AMPERE
from benchmarks.harness.suite import NotInCommit, Skip


def make_call(variant: str, inputs: Inputs, pass_: Pass) -> Callable[[], Any]:
    """A call that returns the output, or the gradients of q, k, v and a learned bias.

    For the backward pass alone, the forward pass runs here.
    """
    if variant == AMPERE and inputs.q.is_cuda and torch.cuda.get_device_capability() >= (9, 0):
        subject.require_support(variant, inputs)
        as_sm80 = subject.standing_in((8, 0))
        return as_sm80(as_sm80(_call)(variant, inputs, pass_))
    return _call(variant, inputs, pass_)


def _call(variant: str, inputs: Inputs, pass_: Pass) -> Callable[[], Any]:
    if pass_ is Pass.FORWARD:
        return _forward(variant, inputs if inputs.q.requires_grad else inputs.for_inference())
    q, k, v = (tensor.detach().requires_grad_() for tensor in (inputs.q, inputs.k, inputs.v))
    forward, d_out = _forward(variant, Inputs(q, k, v, inputs.options)), make_output_gradient(inputs)
    key = peers.plan_key(f"{variant}, backward", inputs)

    def differentiate(out: Tensor) -> tuple[Tensor, ...]:
        with peers.cudnn_refusals_as_skips(key):
            return torch.autograd.grad(out, (q, k, v, *inputs.learned), d_out, retain_graph=pass_ is Pass.BACKWARD)

    def call_of(forward: peers.Call) -> Callable[[], Any]:
        if pass_ is Pass.BOTH:
            return lambda: differentiate(forward())
        out = forward()
        return lambda: differentiate(out)

    if variant == "fa4":
        # Its backward pass takes fewer head dims and options than its forward pass.
        peers.tried("FlashAttention-4's backward pass", lambda: differentiate(forward()))
    if isinstance(forward, peers.Settings):
        return peers.taken(f"{kernels.PEERS[variant].label}, backward,", [*map(call_of, forward.calls)])
    return call_of(forward)


def _forward(variant: str, inputs: Inputs) -> peers.Call:
    if variant in kernels.PEERS:
        return kernels.peer_function(variant, is_cached=inputs.is_cached)(inputs)
    if variant in kernels.outside():
        return _outside(variant, inputs)
    return subject.attention(variant, inputs)


def _outside(name: str, inputs: Inputs) -> peers.Call:
    """What the function lacks is a skip: an option, a backward pass, or whatever it raises NotImplementedError for."""
    q, k, v, options = inputs
    try:
        function = pkgutil.resolve_name(kernels.outside()[name])
    except NotInCommit as error:
        raise Skip(f"this commit has no module {error.name}") from None
    try:
        inspect.signature(function).bind(q, k, v, **options)
    except TypeError as error:
        raise Skip(f"{name} does not take this call: {error}") from None
    except ValueError:
        pass  # A compiled extension need not have a signature.

    def call() -> Tensor:
        try:
            out = function(q, k, v, **options)
        except NotImplementedError as refusal:
            raise Skip(f"{name} does not take this call: {refusal}") from None
        except TypeError as error:
            # It may hand its `**options` on.
            if not any(f"unexpected keyword argument {option!r}" in str(error) for option in options):
                raise
            raise Skip(f"{name} does not take this call: {error}") from None
        if not isinstance(out, Tensor):
            raise TypeError(f"{name} returned a {type(out).__name__}; expected the output tensor alone")
        if q.requires_grad and not out.requires_grad:
            raise Skip(f"{name} has no backward pass")
        return out

    return call
