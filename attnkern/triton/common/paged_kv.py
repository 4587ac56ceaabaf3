"""Which keys of a cache a request has, and in which pages. Its length and page ids may be anything.

`semantics/offsets.py` judges a request in the same way.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.triton.common.sequences import BLOCK, Offsets, Sequence, Span, is_real, repaired_span

# A tuple that holds None cannot be compared with None.
_ABSENT = tl.constexpr(False)


class PageTable(NamedTuple):
    base: tl.tensor
    request_stride: tl.tensor
    entry_stride: tl.tensor
    pages: tl.tensor  # in the pool
    page_size: tl.constexpr


class Cache(NamedTuple):
    lengths: tl.tensor  # pointer. They leave out the new tokens
    length_stride: tl.tensor
    # A request has `new + new_per_query * queries` new tokens.
    new: tl.tensor
    new_per_query: tl.tensor
    leftpads: tl.tensor = _ABSENT  # pointer to the count of each request's first slots that hold no key
    leftpad_stride: tl.tensor = _ABSENT
    has_leftpads: tl.constexpr = _ABSENT


@triton.jit
def cached_length(cache: Cache, offsets: Offsets, number: tl.tensor) -> tl.tensor:
    return tl.load(cache.lengths + number.to(tl.int64) * cache.length_stride, is_real(offsets, number), other=0)


@triton.jit
def new_slots(cache: Cache, offsets: Offsets, number: tl.tensor, capacity: tl.tensor) -> Sequence:
    """A request whose `keys` are its new tokens alone. It has none if its offsets, length or padding are bad."""
    cached = cached_length(cache, offsets, number)
    queries, is_valid = repaired_span(offsets, number)
    new = cache.new + cache.new_per_query * queries.length
    fits = is_real(offsets, number) & is_valid & (cached >= 0) & (cached <= capacity - new)
    if cache.has_leftpads:
        fits &= _leftpad(cache, offsets, number) >= 0
    slots = Span(number, tl.where(fits, cached, 0).to(tl.int32), tl.where(fits, new, 0))
    return Sequence(number, queries, slots, tl.where(is_real(offsets, number) & ~fits, float("nan"), 1.0))


@triton.jit
def request_at(
    cache: Cache, offsets: Offsets, number: tl.tensor, capacity: tl.tensor, left: "tl.tensor | None"
) -> Sequence:
    """Its keys start at the first that a query sees, so nothing is loaded from the slots left of the window.

    Masks align at the bottom right, so that changes no distance from a query to a key.
    """
    _, queries, slots, poison = new_slots(cache, offsets, number, capacity)
    end = slots.start + slots.length
    first = tl.cast(0, tl.int32) if left is None else tl.maximum(end - queries.length - left, 0)
    if cache.has_leftpads:
        first = tl.maximum(first, tl.minimum(_leftpad(cache, offsets, number), end)).to(tl.int32)
    return Sequence(number, queries, Span(number, first, end - first), poison)


@triton.jit
def find_pages(
    table: PageTable, request: tl.tensor, keys: tl.tensor, wanted: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The page of each key, its slot there, and whether it is wanted and that page exists."""
    entry = keys.to(tl.uint32) // table.page_size
    page = _load_entries(table, request, entry, wanted)
    return page, keys - entry.to(tl.int32) * table.page_size, wanted & _exists(table, page)


@triton.jit
def page_poison(table: "PageTable | None", keys: Span, share: tl.tensor = 0, shares: tl.tensor = 1) -> tl.tensor:
    """NaN if one of these keys has no page, and otherwise 1. Several programs may each look at a share."""
    bad = 0
    if table is not None:
        end = tl.where(keys.length > 0, tl.cdiv(keys.start + keys.length, table.page_size), 0)
        for first in range(keys.start // table.page_size + share * BLOCK, end, shares * BLOCK):
            entries = first + tl.arange(0, BLOCK)
            pages = _load_entries(table, keys.batch, entries, entries < end)
            bad |= tl.max(tl.where(_exists(table, pages), 0, 1))
    return tl.where(bad == 0, 1.0, float("nan"))


@triton.jit
def _leftpad(cache: Cache, offsets: Offsets, number: tl.tensor) -> tl.tensor:
    return tl.load(cache.leftpads + number.to(tl.int64) * cache.leftpad_stride, is_real(offsets, number), other=0)


@triton.jit
def _exists(table: PageTable, page: tl.tensor) -> tl.tensor:
    return page.to(tl.uint64 if page.dtype.is_int64() else tl.uint32) < table.pages


@triton.jit
def _load_entries(table: PageTable, request: tl.tensor, entries: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    row = table.base + request.to(tl.int64) * table.request_stride
    return tl.load(row + entries.to(tl.int64) * table.entry_stride, wanted, other=0)
