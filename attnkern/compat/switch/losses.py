"""The kinds of call that the original runs faster. docs/performance.md has the measurements behind them.

A rule gives the reason or None, for a call of the function that it is named after. With dropout, the answer must not
depend on gradients: a checkpoint runs its forward pass without them and then with them, and must drop the same weights.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from attnkern import _torch
from attnkern.compat.sdpa import is_causal_bias
from attnkern.dispatch.backends import BACKENDS

# Queries x keys x head dim, over the batch and the heads. With less, the GPU is done before the host is.
LEAST_WORK = 1 << 34
# With no more queries and keys than this, the forward pass is slower.
SHORT = 256
SMALL = "attnkern's host time would outweigh so small a call"


def sdpa(query: Tensor, value: Tensor, arguments: Sequence[Any], keywords: dict[str, Any]) -> str | None:
    if reason := by_shape(query, query.shape[-2], value.shape[-2]):
        return reason
    given = dict(zip(("attn_mask", "dropout_p"), arguments[3:], strict=False)) | keywords
    mask, dropout_p = given.get("attn_mask"), given.get("dropout_p", 0)
    if not isinstance(dropout_p, int | float) or dropout_p > 0:
        return "a step with dropout is not known to be faster on attnkern"
    if not isinstance(mask, Tensor) or is_causal_bias(mask) or not mask.is_floating_point():
        return None
    is_padding = not mask.requires_grad and (mask.ndim < 2 or mask.shape[-2] == 1)
    return None if is_padding else "a step with such a float mask is not known to be faster on attnkern"


def flex_attention(query: Tensor, value: Tensor, *unused: Any) -> str | None:
    # Unless it is compiled, the original stores every score.
    return by_shape(query, query.shape[-2], value.shape[-2]) if torch.compiler.is_compiling() else None


def flash_attention(query: Tensor, *unused: Any) -> str | None:
    return _by_card(query.device)


def by_shape(query: Tensor, queries: int, keys: int) -> str | None:
    # A guard would cost a graph its range of lengths.
    holds = (
        bool
        if type(work := query.numel() * keys) is int and not torch.compiler.is_compiling()
        else statically_known_true
    )
    if holds(work < LEAST_WORK):
        return SMALL
    if holds(queries <= SHORT) and holds(keys <= SHORT):
        return f"attnkern is slower on sequences of up to {SHORT} tokens"
    if (
        query.dtype == torch.float32
        and holds(query.shape[-1] > 256)
        and not torch.is_autocast_enabled(query.device.type)
    ):
        return "attnkern is slower in float32 at head dims above 256"
    return _by_card(query.device)


def _by_card(device: torch.device) -> str | None:
    if BACKENDS["hopper"].failure is None and _is_hopper(device):
        return None
    return "attnkern is faster only with its Hopper kernels"


@_torch.called_when_traced
def _is_hopper(device: torch.device) -> bool:
    return _capability(device) == (9, 0)


@functools.cache
def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)
