"""The kernel that applies a rotary embedding, and its launcher."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnkern.triton.device.tiles import Pointers, locate_rows
from attnkern.triton.launch import block_width
from attnkern.triton.sources import pointers_to

_HEADS = 8  # of one program


@triton.jit(do_not_specialize=("start_stride", "step", "seq", "heads", "positions"))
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
    batch, row = tl.program_id(0) // seq, tl.program_id(0) % seq
    head = tl.program_id(1) * x.block_rows + tl.arange(0, x.block_rows)
    position = tl.load(starts + batch.to(tl.int64) * start_stride).to(tl.int64) + row * step

    column = tl.arange(0, x.block_dim)[None, :]
    is_second = column % 2 == 1 if INTERLEAVED else column >= PAIRS
    pair = column // 2 if INTERLEAVED else column % PAIRS
    to_partner = tl.where(is_second, -1, 1) * (1 if INTERLEAVED else PAIRS)
    turns = column < 2 * PAIRS
    in_table = (position >= 0) & (position < positions)
    cosine = tl.load(cos + position * cos_strides[0] + pair * cos_strides[1], turns & in_table, other=float("nan"))
    sine = tl.load(sin + position * sin_strides[0] + pair * sin_strides[1], turns & in_table, other=0.0)

    addresses, inside = locate_rows(x, batch, row, head, head < heads)
    own = tl.load(addresses, inside).to(tl.float32)
    partner = tl.load(addresses + to_partner.to(tl.int64) * x.dim_stride, inside & turns).to(tl.float32)
    turned = own * cosine.to(tl.float32) + tl.where(is_second, partner, -partner) * sine.to(tl.float32)
    addresses, inside = locate_rows(out, batch, row, head, head < heads)
    tl.store(addresses, tl.where(turns, turned, own).to(addresses.dtype.element_ty), inside)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, starts: Tensor, step: int, interleaved: bool) -> Tensor:
    out = x.new_empty(x.shape)
    batch, seq, heads, dim = x.shape
    tensors = (pointers_to(tensor, _HEADS, block_width(dim)) for tensor in (x, out))
    tables = (cos, sin, cos.stride(), sin.stride())
    numbers = (starts.stride(0), step, seq, heads, *cos.shape)
    with torch.cuda.device_of(x):
        rotate_heads[batch * seq, triton.cdiv(heads, _HEADS)](*tensors, *tables, starts, *numbers, interleaved)
    return out
