"""A stand-in for `torch.nn.functional.scaled_dot_product_attention`."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from attnkern import _torch, dispatch, replay
from attnkern.api.attention import attention, varlen_attention
from attnkern.api.validation import validate
from attnkern.api.validation.tensors import broadcasts_to
from attnkern.dispatch import by_head
from attnkern.flex.masks import causal
from attnkern.semantics.dtypes import autocast_input

__all__ = ["scaled_dot_product_attention"]

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# A SymFloat comes from code that Dynamo leaves closed, such as nn.MultiheadAttention.
_AS_FLOAT = (bool, torch.SymFloat)


@dispatch.replayed
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,  # 0.0 would make torch.compile(dynamic=True) trace the call twice
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention with PyTorch's arguments and layout. The axes before `[seq, dim]` broadcast.

    The three may also be jagged nested tensors, `[batch, heads, jagged, dim]`, without an `attn_mask`.

    Args:
        query: `[..., heads, seq_q, dim]`.
        key: `[..., key_heads, seq_k, dim]`.
        value: `[..., value_heads, seq_k, dim_v]`.
        attn_mask: Broadcasts to `[..., heads, seq_q, seq_k]`. False hides a key, and floats are added to the scores.
            It may also be `causal_upper_left` or `causal_lower_right` of `torch.nn.attention.bias`.
        dropout_p: The chance that a weight is dropped, from 0 to 1.
        is_causal: Query `i` sees keys 0 to `i`, whatever the lengths, if `attn_mask` also lets it.
        scale: Multiplies the scores; `dim ** -0.5` by default.
        enable_gqa: `key_heads` and `value_heads` may each be any divisor of `heads`.

    Returns:
        `[..., heads, seq_q, dim_v]`: contiguous if `query` is, and otherwise with the heads of a token together. A row
        that sees no key is 0.

    Raises:
        TypeError, ValueError: An argument is malformed.
    """
    if isinstance(query, Tensor) and query.is_nested:
        return _attend_jagged(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    query, key, value = _checked_inputs(query, key, value)
    dropout_p, scale = _as_number(dropout_p), _as_number(scale)
    _check_options(dropout_p, is_causal, enable_gqa)
    leading = _leading_shape(query, key, value, enable_gqa)
    seq_q, seq_k = query.shape[-2], key.shape[-2]
    top_left, bottom_right = is_causal, False
    if is_causal_bias(attn_mask):
        bottom_right = _is_bottom_right(attn_mask, is_causal, seq_q, seq_k)
        top_left, attn_mask = not bottom_right, None
    elif attn_mask is not None:
        attn_mask = _checked_mask(attn_mask, query, (*leading, seq_q, seq_k))

    out_shape = (*leading, seq_q, value.shape[-1])
    if dropout_p == 1 or seq_k == 0 or math.prod(out_shape) == 0:
        return _zeros(out_shape, query, key, value, attn_mask)
    if query.shape[-1] == 0:
        # Every dot product is 0, which one element of 0 also gives.
        query, key = functional.pad(query, (0, 1)), functional.pad(key, (0, 1))

    q, k, v = _with_seq_before_heads(query, key, value, leading)
    bias = None if attn_mask is None else _as_bias(attn_mask, leading[:-1])
    # attnkern's diagonal ends at the last key. It starts at the first once the keys that no query sees are cut off, or
    # once it is moved right by the queries that there are too many.
    window = (None, 0) if top_left or bottom_right else None
    if top_left and seq_q < seq_k:
        k, v, bias = k[:, :seq_q], v[:, :seq_q], None if bias is None else bias[..., :seq_q]
    elif top_left and seq_q > seq_k:
        window = (None, seq_q - seq_k)
    # The output is laid out like the query. With each head as a batch entry, that takes no copy.
    is_by_head = query.is_contiguous()
    may_join = is_by_head and bias is None and k.shape[2] == q.shape[2]
    # A DTensor would be gathered.
    is_whole = type(q) is Tensor or not dispatch.is_sharded(q)
    joins = may_join and key.is_contiguous() and value.is_contiguous() and is_whole
    # nn.MultiheadAttention has the tokens outermost. With the batch among the heads, neither pass takes a copy.
    is_by_token = not is_by_head and bias is None and is_whole and len(leading) == 2 and _are_by_token(q, k, v)
    if joins:
        q, k, v = _heads_in_batch(q), _heads_in_batch(k), _heads_in_batch(v)
    elif is_by_token:
        q, k, v = (tensor.transpose(0, 1).flatten(1, 2)[None] for tensor in (q, k, v))
    elif not (is_by_head or dropout_p) and bias is None and _links_by_head((query, key, value), (q, k, v)):
        return by_head.attend(validate(q, k, v, window=window, scale=scale), query, key, value)
    out = attention(q, k, v, window=window, scale=scale, bias=bias, dropout_p=dropout_p)
    if is_by_token:
        return out.view(seq_q, *leading, -1).permute(1, 2, 0, 3)
    out = _contiguous(out.transpose(1, 2)) if is_by_head else out.transpose(1, 2)
    # A view costs host time in both passes.
    return out.view(out_shape) if joins or len(leading) != 2 else out


def _attend_jagged(
    query: Any, key: Any, value: Any, mask: object, dropout_p: float, is_causal: bool, scale: Any, enable_gqa: bool
) -> Tensor:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor) or tensor.layout != torch.jagged:
            raise TypeError(f"{name} is no jagged tensor, and query is nested; expected all three in that layout")
        if tensor.ndim != 4 or _torch.ragged_axis(tensor) != 2 or tensor.lengths() is not None:  # type: ignore[attr-defined]
            raise ValueError(f"{name} has shape {tensor.shape}; expected [batch, heads, jagged, dim], without holes")
    if mask is not None:
        raise ValueError("attn_mask is given for jagged tensors; expected None")
    if key.shape[2] != value.shape[2]:
        raise ValueError("value has other offsets than key; expected the same tensor of them")
    if key.shape[1] != query.shape[1] and not enable_gqa:
        raise ValueError(f"key has {key.shape[1]} heads; expected {query.shape[1]}, or enable_gqa=True")
    dropout_p = _as_number(dropout_p)
    _check_options(dropout_p, is_causal, enable_gqa)
    q, k, v = (autocast_input(tensor.transpose(1, 2).values()) for tensor in (query, key, value))
    # The diagonal starts at each sequence's first key, and ours would end at its last.
    is_square = bool(query.shape[2] == key.shape[2])
    masks: Any = {"causal": is_causal} if is_square else {"mask_mod": causal() if is_causal else None}
    (shortest, longest), longest_k = _torch.known_lengths(query), _torch.known_lengths(key)[1]
    bounds = q.shape[0] if longest is None else longest, k.shape[0] if longest_k is None else longest_k
    offsets = query.offsets(), (query if is_square else key).offsets()
    out = varlen_attention(q, k, v, *offsets, *bounds, scale=_as_number(scale), dropout_p=dropout_p, **masks)
    return torch.nested.nested_tensor_from_jagged(out, offsets[0], None, None, shortest, longest).transpose(1, 2)


def _are_by_token(*tensors: Tensor) -> bool:
    return all(each.stride(1) > each.stride(0) and each.transpose(0, 1).is_contiguous() for each in tensors)


def _links_by_head(given: tuple[Tensor, ...], made: tuple[Tensor, ...]) -> bool:
    """No tensor may have been expanded or cut short."""
    if torch.compiler.is_compiling() or not by_head.takes(*given):
        return False
    return all(old.ndim == 4 and old.shape == new.transpose(1, 2).shape for old, new in zip(given, made, strict=True))


def _heads_in_batch(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).flatten(0, 1)[:, :, None]


def _contiguous(out: Tensor) -> Tensor:
    """A recording does not know the layout of what autograd returns, and would otherwise serve only these lengths."""
    return out.contiguous() if torch.compiler.is_compiling() else replay.as_one_step(Tensor.contiguous, out)


def _as_number(number: Any) -> Any:
    """PyTorch reads a tensor without axes wherever it wants a float."""
    if type(number) is replay.Size:
        return replay.as_constant(number)
    is_number = isinstance(number, Tensor) and number.ndim == 0 and not number.requires_grad
    return number.item() if is_number else float(number) if isinstance(number, _AS_FLOAT) else number


def _check_options(dropout_p: float, is_causal: bool, enable_gqa: bool) -> None:
    for name, flag in (("is_causal", is_causal), ("enable_gqa", enable_gqa)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} is {flag!r}; expected True or False")
    if not isinstance(dropout_p, numbers.Real):
        raise TypeError(f"dropout_p is {dropout_p!r}; expected a number")
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p is {dropout_p}; expected 0 to 1")


def is_causal_bias(mask: object) -> bool:
    # Importing the class would load Dynamo, which an eager call must not wait for.
    return type(mask) is not Tensor and hasattr(mask, "seq_len_kv")


def _is_bottom_right(mask: Any, is_causal: bool, seq_q: int, seq_k: int) -> bool:
    if is_causal:
        raise ValueError("is_causal is True beside a CausalBias in attn_mask; expected False")
    if mask.variant.name == "UPPER_LEFT" or mask.seq_len_q == mask.seq_len_kv:
        return False
    if mask.seq_len_q != seq_q or mask.seq_len_kv != seq_k:
        raise ValueError(
            f"attn_mask was made for lengths {(mask.seq_len_q, mask.seq_len_kv)}; expected {(seq_q, seq_k)}"
        )
    return True


def _zeros(shape: tuple[int, ...], query: Tensor, *others: Tensor | None) -> Tensor:
    """Every input still gets a gradient, of zeros."""
    out = query.new_zeros(shape)
    for tensor in (query, *others):
        if tensor is not None and tensor.requires_grad:
            out = out + tensor[None][:0].sum()
    return out


def _with_seq_before_heads(
    query: Tensor, key: Tensor, value: Tensor, leading: tuple[int, ...]
) -> tuple[Tensor, Tensor, Tensor]:
    """`[batch, seq, heads, dim]`, with as many heads in V as in K."""
    batch, heads = leading[:-1], leading[-1] if leading else 1
    query, key, value = _in_one_batch(query, batch), _in_one_batch(key, batch), _in_one_batch(value, batch)
    fewer, more = min(key.shape[1], value.shape[1]), max(key.shape[1], value.shape[1])
    kv_heads = heads if more % fewer else more
    q, k, v = _with_heads(query, heads), _with_heads(key, kv_heads), _with_heads(value, kv_heads)
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


def _with_heads(tensor: Tensor, heads: int) -> Tensor:
    if tensor.shape[1] == heads:
        return tensor
    return tensor[:, :, None].expand(-1, -1, heads // tensor.shape[1], -1, -1).flatten(1, 2)


def _in_one_batch(tensor: Tensor, batch: tuple[int, ...]) -> Tensor:
    if tensor.ndim == 4 and tensor.shape[:1] == batch:
        return tensor
    last = (1, 1, 1, *tensor.shape)[-3:]
    return tensor.expand(*batch, *last).reshape(math.prod(batch), *last)


def _as_bias(mask: Tensor, batch: tuple[int, ...]) -> Tensor:
    """With four axes. One that the whole batch shares is not expanded, or its gradient would be."""
    own = mask.shape[:-3]
    return _in_one_batch(mask, tuple(own) if math.prod(own) == 1 else batch)


def _checked_inputs(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        _check_dense(name, tensor, query)
        if tensor.ndim < 2:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected [..., seq, dim]")
    query, key, value = autocast_input(query), autocast_input(key), autocast_input(value)
    if query.dtype not in _DTYPES:
        raise TypeError(f"query has dtype {query.dtype}; expected one of {', '.join(map(str, _DTYPES))}")
    for name, tensor in (("key", key), ("value", value)):
        if tensor.dtype != query.dtype:
            raise TypeError(f"{name} has dtype {tensor.dtype}; expected {query.dtype}, the dtype of query")
    if key.shape[-1] != query.shape[-1]:
        raise ValueError(f"key has head dim {key.shape[-1]}; expected {query.shape[-1]}, the head dim of query")
    if value.shape[-2] != key.shape[-2]:
        raise ValueError(f"value has length {value.shape[-2]}; expected {key.shape[-2]}, the length of key")
    return query, key, value


def _checked_mask(mask: Tensor, query: Tensor, scores: tuple[int, ...]) -> Tensor:
    _check_dense("attn_mask", mask, query)
    mask = autocast_input(mask)
    if mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise TypeError(f"attn_mask has dtype {mask.dtype}; expected torch.bool, torch.float32 or the dtype of query")
    if not broadcasts_to(mask.shape, scores):
        raise ValueError(f"attn_mask has shape {tuple(mask.shape)}; expected one that broadcasts to {scores}")
    return mask


def _leading_shape(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[int, ...]:
    """The output's axes before `[seq, dim]`."""
    if enable_gqa and min(query.ndim, key.ndim, value.ndim) < 3:
        raise ValueError("enable_gqa is True for a tensor without heads; expected [..., heads, seq, dim]")
    axes = max(query.ndim, key.ndim, value.ndim) - 2
    shape = _leading(query, axes)
    for name, tensor in (("key", key), ("value", value)):
        own = _leading(tensor, axes)
        if enable_gqa:
            if own[-1] != shape[-1] and (own[-1] == 0 or shape[-1] % own[-1]):
                raise ValueError(f"{name} has {own[-1]} heads; expected a divisor of the {shape[-1]} heads of query")
            own[-1] = shape[-1]
        for axis in range(axes):
            if shape[axis] == 1:
                shape[axis] = own[axis]
            elif own[axis] != 1 and own[axis] != shape[axis]:
                hint = ", or enable_gqa=True for fewer heads" if axis == axes - 1 else ""
                raise ValueError(
                    f"{name} has shape {tuple(tensor.shape)}; "
                    f"expected leading axes that broadcast with {tuple(shape)}{hint}"
                )
    return tuple(shape)


def _leading(tensor: Tensor, axes: int) -> list[int]:
    return [1] * (axes + 2 - tensor.ndim) + list(tensor.shape[:-2])


def _check_dense(name: str, tensor: Tensor, query: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; expected a torch.Tensor")
    if tensor.is_nested:
        raise TypeError(f"{name} is a nested tensor; expected a dense one, as query is")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} is a {tensor.layout} tensor; expected a dense one")
    if tensor.device != query.device:
        raise ValueError(f"{name} is on device {tensor.device}; expected {query.device}, the device of query")
