"""For calls without a backward pass. The originals run them on inputs that require grad, and so must we."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnkern.backend import Unsupported
from attnkern.compat.flash.options import Returned
from attnkern.dispatch.ops import define


def forward_only(feature: str, inputs: Sequence[Tensor | None], attend: Callable[[], Returned]) -> Returned:
    """A backward pass through a result raises. Were they detached, a model would train without its attention."""
    results = without_gradients(attend)
    learning = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    if learning and torch.is_grad_enabled():
        return _each(lambda result: _tie(result, learning, feature), results)
    return results


def without_gradients(attend: Callable[[], Returned]) -> Returned:
    with torch.no_grad():
        results = attend()
    # Packed results are views, and autograd forbids a change in place to one that was made without it.
    return _each(lambda result: result.detach(), results)


def _each(change: Callable[[Tensor], Tensor], results: Returned) -> Returned:
    return tuple([change(result) for result in results]) if isinstance(results, tuple) else change(results)


def _refuse(d_out: Tensor, inputs: list[Tensor], feature: str) -> list[Tensor]:
    raise Unsupported(f"attention with {feature} has no backward pass")


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, learning, ctx.feature = inputs
    ctx.save_for_backward(*learning)


def _copy(out: Tensor, inputs: list[Tensor], feature: str) -> Tensor:
    return out.clone()


_tie = define("tie", _copy.__annotations__, _copy, _copy)
# An op of its own, so that it raises when it is run and not when a compiler traces it.
_refusal = define(
    "tie_backward",
    _refuse.__annotations__,
    _refuse,
    lambda d_out, inputs, feature: [tensor.new_empty(tensor.shape) for tensor in inputs],
)
torch.library.register_autograd(
    _tie,
    lambda ctx, d_out: (None, _refusal(d_out, ctx.saved_tensors, ctx.feature), None),
    setup_context=_save,
)
