"""The kernel that applies a rotary embedding, and its launcher."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnkern.triton.common.load_store import Pointers, locate_rows, rounded
from attnkern.triton.common.sequences import divide
from attnkern.triton.runtime.launch import Launch
from attnkern.triton.runtime.tensors import block_width, pointers_to

_HEADS = 8  # of one program
_NUMBERS = ("start_stride", "step", "seq", "heads", "positions")


@triton.jit(do_not_specialize=_NUMBERS)
def rotate_heads(
    x: Pointers,
    out: Pointers,
    cos: tl.tensor,
    sin: tl.tensor,
    cos_strides: tl.tuple,
    sin_strides: tl.tuple,
    starts: tl.tensor,
    start_stride: tl.tensor,
    step: tl.tensor,
    seq: tl.tensor,
    heads: tl.tensor,
    positions: tl.tensor,  # rows of the tables
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    token, part = divide(tl.program_id(0), tl.cdiv(heads, x.block_rows))
    batch, row = divide(token, seq)
    head = part * x.block_rows + tl.arange(0, x.block_rows)
    position = tl.load(starts + batch.to(tl.int64) * start_stride).to(tl.int64) + row * step

    column = tl.arange(0, x.block_dim)[None, :]
    is_second = column % 2 == 1 if INTERLEAVED else column >= PAIRS
    pair = column // 2 if INTERLEAVED else column % PAIRS
    to_partner = tl.where(is_second, -1, 1) * (1 if INTERLEAVED else PAIRS)
    is_rotated = column < 2 * PAIRS
    in_table = (position >= 0) & (position < positions)
    cosine = tl.load(cos + position * cos_strides[0] + pair * cos_strides[1], is_rotated & in_table, other=float("nan"))
    sine = tl.load(sin + position * sin_strides[0] + pair * sin_strides[1], is_rotated & in_table, other=0.0)

    addresses, inside = locate_rows(x, batch, row, head, head < heads)
    own = tl.load(addresses, inside).to(tl.float32)
    partner = tl.load(addresses + to_partner.to(tl.int64) * x.dim_stride, inside & is_rotated).to(tl.float32)
    rotated = own * cosine.to(tl.float32) + tl.where(is_second, partner, -partner) * sine.to(tl.float32)
    addresses, inside = locate_rows(out, batch, row, head, head < heads)
    tl.store(addresses, rounded(tl.where(is_rotated, rotated, own), addresses.dtype.element_ty), inside)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, starts: Tensor, step: int, interleaved: bool) -> Tensor:
    out = x.new_empty(x.shape)
    with torch.cuda.device_of(x):
        launch_of(x, out, cos, sin, starts, step, interleaved).run()
    return out


def launch_of(x: Tensor, out: Tensor, cos: Tensor, sin: Tensor, starts: Tensor, step: int, interleaved: bool) -> Launch:
    batch, seq, heads, dim = x.shape
    arguments = {
        "x": pointers_to(x, _HEADS, block_width(dim)),
        "out": pointers_to(out, _HEADS, block_width(dim)),
        "cos": cos,
        "sin": sin,
        "cos_strides": cos.stride(),
        "sin_strides": sin.stride(),
        "starts": starts,
        **dict(zip(_NUMBERS, (starts.stride(0), step, seq, heads, cos.shape[0]), strict=True)),
        "PAIRS": cos.shape[1],
        "INTERLEAVED": interleaved,
    }
    return Launch(rotate_heads, batch * seq * math.ceil(heads / _HEADS), arguments)
