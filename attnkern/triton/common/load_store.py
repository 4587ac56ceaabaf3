"""Loads and stores a tile of rows of one head, through pointers, a page table or a TMA descriptor."""

from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl

from attnkern.triton.common.paged_kv import PageTable, find_pages
from attnkern.triton.common.sequences import Span, tma_corner

_NEVER = tl.constexpr(False)


class Pointers(NamedTuple):
    """A `[batch, seq, heads, dim]` tensor with any strides."""

    base: tl.tensor
    batch_stride: tl.tensor
    row_stride: tl.tensor
    head_stride: tl.tensor
    dim_stride: tl.tensor
    dim: tl.constexpr
    # Divides the three outer strides. Triton itself notices only multiples of 16, and wide loads need just 16 bytes.
    multiple: tl.constexpr
    block_rows: tl.constexpr
    block_dim: tl.constexpr
    may_start_early: tl.constexpr = _NEVER  # A block may begin before its span


# Triton evaluates the annotations of a jit function, and cannot evaluate this one unless it is quoted.
Source: TypeAlias = Pointers | tl.tensor_descriptor


@triton.jit
def load_tile(
    source: "Source",
    span: Span,
    head: tl.tensor,
    row: tl.tensor,
    table: "PageTable | None" = None,
    column: tl.tensor = 0,
) -> tl.tensor:
    """Zeros stand in for what lies past the last row or the head dim. With a table, the batch is a pool of pages."""
    if isinstance(source, tl.tensor_descriptor):
        tile = source.load(tma_corner(span, head, row, column, len(source.block_shape)))
        tile = tile.reshape(tile.shape[-2], tile.shape[-1])
    else:
        addresses, inside = _locate(source, span, head, row, table, column)
        tile = tl.load(addresses, inside, other=0.0)
    return tile


@triton.jit
def store_tile(
    target: "Source",
    span: Span,
    head: tl.tensor,
    row: tl.tensor,
    tile: tl.tensor,
    table: "PageTable | None" = None,
    column: tl.tensor = 0,
) -> None:
    """A cast to fp8 saturates."""
    if isinstance(target, tl.tensor_descriptor):
        target.store(
            tma_corner(span, head, row, column, len(target.block_shape)),
            tile.to(target.dtype).reshape(target.block_shape),
        )
    else:
        addresses, inside = _locate(target, span, head, row, table, column)
        tl.store(addresses, rounded(tile, addresses.dtype.element_ty), inside)


@triton.jit
def rounded(tile: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Before sm_90, Triton truncates float32 to float16 on its way to fp8, and a number just past a tie becomes one.

    Rounding to odd, two bits below those of e4m3, leaves nothing to truncate and changes no correct cast.
    """
    if DTYPE.is_fp8() and tile.dtype.is_fp32():
        LOW: tl.constexpr = (1 << 18) - 1
        bits = tile.to(tl.int32, bitcast=True)
        tile = ((bits | ((bits & LOW) + LOW)) & (-1 - LOW)).to(tl.float32, bitcast=True)
    return tile.to(DTYPE)


@triton.jit
def add_tile(target: Pointers, span: Span, head: tl.tensor, row: tl.tensor, tile: tl.tensor, column: tl.tensor) -> None:
    """Unlike a load and a store, it does not wait for memory."""
    addresses, inside = _locate_in_line(target, span, head, row, column)
    tl.atomic_add(addresses, tile, inside, sem="relaxed")


@triton.jit
def locate_rows(
    tensor: Pointers, batch: tl.tensor, row: tl.tensor, head: tl.tensor, inside: tl.tensor, column: tl.tensor = 0
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of a tile whose rows lie anywhere, and which of them exist."""
    across = column + tl.arange(0, tensor.block_dim)[None, :]
    starts = (tensor.base + row_offsets(tensor, batch, row, head))[:, None]
    return starts + _offset(across, tensor.dim_stride, 1), inside[:, None] & (across < tensor.dim)


@triton.jit
def row_offsets(tensor: Pointers, batch: tl.tensor, row: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Of no use where an index is negative. Without signs, each product is one instruction."""
    offset = _unsigned(head) * _unsigned(tensor.head_stride // tensor.multiple)
    offset += _unsigned(batch) * _unsigned(tensor.batch_stride // tensor.multiple)
    return (offset + _unsigned(row) * _unsigned(tensor.row_stride // tensor.multiple)) * tensor.multiple


@triton.jit
def in_span(tensor: Pointers, span: Span, row: tl.tensor, down: tl.tensor) -> tl.tensor:
    """Which rows of a block."""
    inside = down < span.length - row
    if tensor.may_start_early:
        inside &= down >= -row
    return inside


@triton.jit
def _unsigned(number: tl.tensor) -> tl.tensor:
    number += tl.cast(0, tl.int32)  # A stride of 1 is a constant.
    return number if number.dtype.is_int64() else number.to(tl.uint32).to(tl.int64)


@triton.jit
def _locate(
    source: Pointers, span: Span, head: tl.tensor, row: tl.tensor, table: "PageTable | None", column: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    if table is not None:
        down = tl.arange(0, source.block_rows)
        page, slot, inside = find_pages(table, span.batch, span.start + row + down, in_span(source, span, row, down))
        located = locate_rows(source, page, slot, head, inside, column)
    else:
        located = _locate_in_line(source, span, head, row, column)
    return located


@triton.jit
def _locate_in_line(
    tensor: Pointers, span: Span, head: tl.tensor, row: tl.tensor, column: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    down = tl.arange(0, tensor.block_rows)[:, None]
    across = column + tl.arange(0, tensor.block_dim)[None, :]
    start = tensor.base + _offset(span.batch, tensor.batch_stride, tensor.multiple)
    start += _offset(head, tensor.head_stride, tensor.multiple)
    start += _offset(span.start + row, tensor.row_stride, tensor.multiple)
    within = _offset(down, tensor.row_stride, tensor.multiple) + _offset(across, tensor.dim_stride, 1)
    return start + within, in_span(tensor, span, row, down) & (across < tensor.dim)


@triton.jit
def _offset(index: tl.tensor, stride: tl.tensor, MULTIPLE: tl.constexpr) -> tl.tensor:
    """In 64 bits: even the rows of one tile can lie more than 2**31 elements apart."""
    return tl.cast(index, tl.int64) * (stride // MULTIPLE * MULTIPLE)
