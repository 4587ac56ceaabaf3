"""The kernel that writes keys and values to the slots that a caller names, and its launcher."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnkern.problem import CacheWrite
from attnkern.triton.common.load_store import Pointers, locate_rows, rounded
from attnkern.triton.common.scoring import PerHead
from attnkern.triton.kvcache.append import descaled
from attnkern.triton.runtime.arguments import per_head
from attnkern.triton.runtime.launch import Launch, Plan, card_of
from attnkern.triton.runtime.tensors import block_width, pointers_to

_TILE = 2048  # elements of a program, at the wider head dim
_NUMBERS = ("slot_stride", "tokens", "kv_heads", "pages", "page_size")


@triton.jit(do_not_specialize=_NUMBERS)
def write_slots(
    k: Pointers,
    v: Pointers,
    k_cache: Pointers,
    v_cache: Pointers,
    k_descale: "PerHead | None",
    v_descale: "PerHead | None",
    k_descale_number: "tl.tensor | None",
    v_descale_number: "tl.tensor | None",
    slots: tl.tensor,
    slot_stride: tl.tensor,
    tokens: tl.tensor,
    kv_heads: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
) -> None:
    # A row is one head of one token.
    row = tl.program_id(0).to(tl.int64) * k.block_rows + tl.arange(0, k.block_rows)
    token, head = row // kv_heads, row % kv_heads
    slot = tl.load(slots + token * slot_stride, token < tokens, other=-1).to(tl.int64)
    page, offset = slot // page_size, slot % page_size
    inside = (slot >= 0) & (page < pages)
    keys = _load(k, k_descale, k_descale_number, token, head, inside)
    values = _load(v, v_descale, v_descale_number, token, head, inside)
    _store(k_cache, page, offset, head, inside, keys)
    _store(v_cache, page, offset, head, inside, values)


@triton.jit
def _load(
    source: Pointers,
    descales: "PerHead | None",
    number: "tl.tensor | None",
    token: tl.tensor,
    head: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    addresses, exists = locate_rows(source, tl.zeros_like(token), token, head, inside)
    tile = tl.load(addresses, exists)
    if descales is not None:
        descale = tl.load(descales.base + token * descales.sequence_stride + head * descales.head_stride, inside)
        tile = descaled(tile, descale[:, None])
    if number is not None:
        tile = descaled(tile, number)
    return tile


@triton.jit
def _store(
    cache: Pointers, page: tl.tensor, offset: tl.tensor, head: tl.tensor, inside: tl.tensor, tile: tl.tensor
) -> None:
    """A cast to fp8 saturates."""
    addresses, exists = locate_rows(cache, page, offset, head, inside)
    tl.store(addresses, rounded(tile, addresses.dtype.element_ty), exists)


def can_run(write: CacheWrite) -> bool:
    oldest = (8, 9) if write.k_cache.itemsize == 1 else (8, 0)
    return torch.version.hip is None and card_of(write.k.device).capability >= oldest


def plan(write: CacheWrite) -> Plan[None]:
    (tokens, kv_heads, dim), (pages, page_size, _, dim_v) = write.k.shape, write.v_cache.shape
    rows = max(1, _TILE // block_width(max(dim, dim_v)))

    def pointers(tensor: Tensor) -> Pointers:
        return pointers_to(tensor, rows, block_width(tensor.shape[3]))

    arguments = {
        "k": pointers(write.k[None]),
        "v": pointers(write.v[None]),
        "k_cache": pointers(write.k_cache),
        "v_cache": pointers(write.v_cache),
        "k_descale": per_head(write.k_descale),
        "v_descale": per_head(write.v_descale),
        "k_descale_number": write.k_descale_number,
        "v_descale_number": write.v_descale_number,
        "slots": write.slots,
        **dict(zip(_NUMBERS, (write.slots.stride(0), tokens, kv_heads, pages, page_size), strict=True)),
    }
    return Plan((Launch(write_slots, (tokens * kv_heads + rows - 1) // rows, arguments),), lambda: None)
