"""The two fused ops that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` call in inference, on our kernels.

They call SDPA from C++, where it cannot be replaced. With the fast path turned off, an encoder would lose its fused
activation and compute its padding, and a small one would take twice the host time.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from attnkern import _torch
from attnkern.api.attention import attention
from attnkern.compat.switch import losses, routing

_PADDING = 1  # as a `mask_type`: the mask is `[batch, keys]`


def multi_head_attention(
    query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, *rest: Any
) -> tuple[Tensor, None]:
    *weights, mask, _, _, mask_type = rest
    return _self_attention(query, heads, weights, mask, mask_type), None


def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    weights, (has_gelu, is_norm_first, epsilon), first_norm, second_norm = rest[:4], rest[4:7], rest[7:9], rest[9:11]
    up, up_bias, down, down_bias, mask, mask_type = rest[11:]

    def attend(x: Tensor) -> Tensor:
        return _self_attention(x, heads, weights, mask, mask_type)

    def feed_forward(x: Tensor) -> Tensor:
        hidden = _torch.addmm_activation(up_bias, x.flatten(0, 1), up.t(), use_gelu=has_gelu)
        return functional.linear(hidden, down, down_bias).view(x.shape)

    for block, (weight, bias) in ((attend, first_norm), (feed_forward, second_norm)):
        if is_norm_first:
            x = block(functional.layer_norm(x, (width,), weight, bias, epsilon)).add_(x)
        else:
            x = functional.layer_norm(block(x).add_(x), (width,), weight, bias, epsilon)
    return x


def objection_to_attention(*arguments: Any, **keywords: Any) -> str | None:
    if keywords or len(arguments) != 13 or not (arguments[0] is arguments[1] is arguments[2]):
        return "nn.MultiheadAttention did not make this call"
    return "need_weights is True" if arguments[10] else _objection(arguments[0], arguments[4], arguments)


def objection_to_layer(*arguments: Any, **keywords: Any) -> str | None:
    if keywords or len(arguments) != 20:
        return "nn.TransformerEncoderLayer did not make this call"
    return _objection(arguments[0], arguments[2], arguments)


def _objection(x: Tensor, heads: int, arguments: Any) -> str | None:
    if reason := routing.objection_to_tensors(x, x, arguments):
        return reason
    if routing.weighs_speed() and (reason := losses.by_shape(x, x.shape[1], x.shape[1])):
        return reason
    return routing.objection_of_kernels(x, x.shape[2] // heads, x.shape[2] // heads, may_decode=False)


def _self_attention(x: Tensor, heads: int, weights: Any, mask: Tensor | None, mask_type: int | None) -> Tensor:
    q, k, v = functional.linear(x, *weights[:2]).unflatten(2, (3, heads, -1)).unbind(2)
    if mask is not None:
        mask = mask[:, None, None] if mask_type == _PADDING else mask
        # As in the original, any value but 0 hides a key. The module has expanded the mask to every head.
        mask = torch.logical_not(mask[tuple(slice(None if stride else 1) for stride in mask.stride())])
    return functional.linear(attention(q, k, v, bias=mask).flatten(2), *weights[2:])
