"""`flash_attn.layers.rotary`: rotary embeddings with gradients, on the op that `flash_attn_with_kvcache` uses."""

from typing import Any

import torch
from torch import Tensor

from attnkern.api.validation.tensors import check_axes, check_offsets, check_per_sequence
from attnkern.compat.flash.rotary import Rotary, rotate, rotated

__all__ = [
    "RotaryEmbedding",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, starts: Tensor, offsets: Tensor | None, interleaved: bool
    ) -> Tensor:
        ctx.save_for_backward(cos, sin, starts, offsets)
        ctx.interleaved = interleaved
        return rotated("x", x, offsets, Rotary(cos, sin, interleaved), starts, is_consecutive=True)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin, starts, offsets = ctx.saved_tensors
        return rotate(d_out, cos, -sin, starts, offsets, 1, ctx.interleaved), None, None, None, None, None


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """`x` is `[batch, seq, heads, dim]`, or packed at `cu_seqlens`. The tables are `[positions, pairs]`.

    A sequence's first token has the position `seqlen_offsets`: a number, or `[batch]`.
    """
    check_axes("x", x, x, ("batch", "seq", "heads", "dim") if cu_seqlens is None else ("tokens", "heads", "dim"))
    if cu_seqlens is not None:
        check_offsets("cu_seqlens", cu_seqlens, x)
    sequences = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    if not isinstance(seqlen_offsets, Tensor):
        seqlen_offsets = x.new_full((sequences,), seqlen_offsets, dtype=torch.int32)
    check_per_sequence("seqlen_offsets", seqlen_offsets, x, sequences)
    out = _Rotation.apply(x, cos, sin, seqlen_offsets, cu_seqlens, bool(interleaved))
    return x.copy_(out) if inplace else out


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """That of `flash_attn.ops.triton.rotary`. Callers wrap it in a Function of their own, so autograd sees nothing."""
    # Through `data`, since such a Function does not mark what it writes.
    sin = -sin if conjugate else sin
    out = apply_rotary_emb(x.data, cos, sin, interleaved, inplace, seqlen_offsets, cu_seqlens)
    return x if inplace else out


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """In place, on `[batch, seq, 3, heads, dim]` or on `[batch, seq, num_heads_q + 2 * kv_heads, dim]`."""
    parts: tuple[int | slice, int | slice]
    if qkv.ndim == 5 and qkv.shape[2] == 3:
        parts = 0, 1
    elif qkv.ndim == 4 and num_heads_q is not None and (qkv.shape[2] - num_heads_q) % 2 == 0:
        parts = slice(num_heads_q), slice(num_heads_q, (qkv.shape[2] + num_heads_q) // 2)
    else:
        raise ValueError(
            f"qkv has shape {tuple(qkv.shape)}; "
            "expected [batch, seq, 3, heads, dim], or [batch, seq, num_heads_q + 2 * kv_heads, dim]"
        )
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    apply_rotary_emb(qkv[:, :, parts[0]], cos, sin, interleaved, True, seqlen_offsets)
    apply_rotary_emb(qkv[:, :, parts[1]], cos_k, sin_k, interleaved, True, seqlen_offsets)
    return qkv


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """In place, on the keys of `[batch, seq, 2, heads, dim]`."""
    apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, True, seqlen_offsets)
    return kv


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair by a right angle."""
    axis = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack((-second, first), axis).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """With a row of the tables for each token, and in the dtype that PyTorch promotes to."""
    cos, sin = (
        torch.stack((table, table), -1 if interleaved else -2).flatten(-2)[..., None, :] for table in (cos, sin)
    )
    turning, rest = x.tensor_split([cos.shape[-1]], -1)
    return torch.cat((turning * cos + rotate_half(turning, interleaved) * sin, rest), -1)


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables, under the private names that models read. `scale_base` adds XPos."""

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        scale = None if scale_base is None else (self._fractions(device) + 0.4) / 1.4
        self.register_buffer("scale", scale, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """In place. With `kv`, `qkv` holds only the queries. A tensor for `seqlen_offset` needs `max_seqlen`."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        for_q = self._cos_cached, self._sin_cached
        for_k = for_q if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *for_q, *for_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *for_q, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *for_k, self.interleaved, seqlen_offset)

    def _fractions(self, device: torch.device | str | None) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return (self.base ** self._fractions(device)).reciprocal()

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        kept = self._cos_cached
        fits = kept is not None and seqlen <= self._seq_len_cached and (kept.device, kept.dtype) == (device, dtype)
        # Autograd cannot save a tensor that was made in inference mode.
        if fits and not (self.training and kept.is_inference()):
            return
        # A model's cast to 16 bits has rounded the buffer.
        frequencies = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        angles = positions * frequencies.to(positions.device)
        tables = [angles.cos(), angles.sin()]
        if self.scale is not None and self.scale_base is not None:
            decay = self.scale.to(positions.device) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = ((table / decay).to(dtype) for table in tables)
            tables = [table * decay for table in tables]
        self._cos_cached, self._sin_cached = (table.to(dtype) for table in tables)
        self._seq_len_cached = seqlen
