"""Merges the results of attention over disjoint sets of keys."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from attnkern.api.validation.tensors import check_tensor
from attnkern.semantics import dtypes


def merge_attention(outs: Tensor | Sequence[Tensor], lses: Tensor | Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The output and lse of attention over all the keys, from those over each part of them.

    Gradients flow to `outs` and `lses`. A part whose lse is `-inf` adds nothing, whatever its output holds.
    Each lse counts its call's sinks, so give the sinks to one part only. Parts made with
    `out_dtype=torch.float32` give a float32 result with no 16-bit rounding in it. fp8 parts are refused.

    Args:
        outs: One output for each part, `[batch, seq, heads, dim]` or packed `[tokens, heads, dim]`: a list, a
            tuple, or a tensor whose first axis is the parts.
        lses: Their lses likewise, `[batch, heads, seq]` or packed `[heads, tokens]`.

    Returns:
        `(output, lse)`, with the shapes and dtypes of one part's. Sums are kept in at least float32.

    Raises:
        TypeError, ValueError: An argument is malformed.
    """
    outs, lses = _parts("outs", outs), _parts("lses", lses)
    _check_pairs(outs, lses)
    dtype = torch.promote_types(outs[0].dtype, torch.float32)
    logits = (lses if isinstance(lses, Tensor) else torch.stack(lses)).to(torch.promote_types(lses[0].dtype, dtype))
    weights, lse = _softmax(logits)
    # From [parts, ..., heads, rows] to [parts, ..., rows, heads, 1].
    weights, is_empty = weights.to(dtype).mT[..., None], (logits == -math.inf).mT[..., None]
    if isinstance(outs, Tensor):
        # A loop would make torch.compile trace again for each number of parts.
        merged = (outs.masked_fill(is_empty, 0) * weights).sum(0)
    else:
        merged = weights.new_zeros(())
        for out, weight, empty in zip(outs, weights, is_empty, strict=True):
            merged = merged + out.masked_fill(empty, 0) * weight
    return merged.to(outs[0].dtype).contiguous(), lse.to(lses[0].dtype)


def _softmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Over the first axis, with its lse. Unlike PyTorch's, neither they nor their gradients make NaN of infinities."""
    is_empty = logits == -math.inf
    row_max = logits.detach().amax(0)
    weights = (logits - row_max).masked_fill(logits == math.inf, 0).masked_fill(is_empty, -math.inf).exp()
    row_sum = weights.sum(0)
    row_sum = row_sum.masked_fill(row_sum == 0, 1)
    # An infinite sink is the whole lse, and takes its gradient.
    infinite = logits.masked_fill(logits != math.inf, 0).sum(0)
    return weights / row_sum, row_max + row_sum.log() + infinite


def _parts(name: str, value: Tensor | Sequence[Tensor]) -> Tensor | list[Tensor]:
    if not isinstance(value, Tensor | Sequence):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a sequence of tensors, or a stacked tensor")
    if isinstance(value, Tensor):
        _check_part(name, value)
        if value.ndim == 0:
            raise ValueError(f"{name} has shape (); expected a first axis for the parts")
    if _count(value) == 0:
        raise ValueError(f"{name} has no parts; expected at least 1")
    if isinstance(value, Tensor):
        return value
    parts = list(value)
    for index, part in enumerate(parts):
        label, first = f"{name}[{index}]", parts[0]
        _check_part(label, part)
        if part.dtype != first.dtype:
            raise TypeError(f"{label} has dtype {part.dtype}; expected {first.dtype}, the dtype of {name}[0]")
        if part.device != first.device:
            raise ValueError(f"{label} is on device {part.device}; expected {first.device}, the device of {name}[0]")
        if part.shape != first.shape:
            raise ValueError(f"{label} has shape {tuple(part.shape)}; expected {tuple(first.shape)}, as {name}[0] has")
    return parts


def _check_part(name: str, part: object) -> None:
    if isinstance(part, Tensor) and part.dtype in dtypes.FP8_DTYPES:
        raise TypeError(
            f"{name} has dtype {part.dtype}; expected 16 bits or more, since a part that saturated cannot be "
            "weighted: make the parts with out_dtype=torch.float32, and cast the merged output"
        )
    check_tensor(name, part)


def _count(parts: Tensor | Sequence[Tensor]) -> int:
    return parts.shape[0] if isinstance(parts, Tensor) else len(parts)


def _check_pairs(outs: Tensor | list[Tensor], lses: Tensor | list[Tensor]) -> None:
    if _count(lses) != _count(outs):
        raise ValueError(f"lses has {len(lses)} parts; expected {len(outs)}, as in outs")
    out, lse = outs[0], lses[0]
    if out.ndim not in (3, 4):
        raise ValueError(
            f"outs[0] has shape {tuple(out.shape)}; expected [batch, seq, heads, dim] or [tokens, heads, dim]"
        )
    if lse.shape != (expected := (*out.shape[:-3], out.shape[-2], out.shape[-3])):
        layout = "[batch, heads, seq]" if out.ndim == 4 else "[heads, tokens]"
        raise ValueError(f"lses[0] has shape {tuple(lse.shape)}; expected {layout} = {expected}")
    if lse.device != out.device:
        raise ValueError(f"lses[0] is on device {lse.device}; expected {out.device}, the device of outs[0]")
