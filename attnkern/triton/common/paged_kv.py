"""Which keys of a cache a request has, and in which pages. Its length and page ids may be anything.

`semantics/offsets.py` judges a request in the same way.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.triton.common.primitives import decode_int
from attnkern.triton.common.sequences import Offsets, Sequence, Span, divide, is_real, repaired_span

# A tuple that holds None cannot be compared with None.
_ABSENT = tl.constexpr(False)


class PageTable(NamedTuple):
    base: tl.tensor
    request_stride: tl.tensor  # encoded, since the table's width changes from step to step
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
def new_slots(
    cache: Cache, offsets: Offsets, number: tl.tensor, capacity: tl.tensor, start: "tl.tensor | None" = None
) -> Sequence:
    """A request whose `keys` are its new tokens alone. It has none if its offsets, length or padding are bad."""
    cached = cached_length(cache, offsets, number)
    queries, is_valid = repaired_span(offsets, number, start)
    new = cache.new + cache.new_per_query * queries.length
    fits = is_real(offsets, number) & is_valid & (cached >= 0) & (cached <= capacity - new)
    if cache.has_leftpads:
        fits &= _leftpad(cache, offsets, number) >= 0
    slots = Span(number, tl.where(fits, cached, 0).to(tl.int32), tl.where(fits, new, 0))
    return Sequence(number, queries, slots, tl.where(is_real(offsets, number) & ~fits, float("nan"), 1.0))


@triton.jit
def request_at(
    cache: Cache,
    offsets: Offsets,
    number: tl.tensor,
    capacity: tl.tensor,
    left: "tl.tensor | None",
    start: "tl.tensor | None" = None,  # as for `repaired_span`
) -> Sequence:
    """Its keys start at the first that a query sees, so nothing is loaded from the slots left of the window.

    Masks align at the bottom right, so that changes no distance from a query to a key.
    """
    _, queries, slots, poison = new_slots(cache, offsets, number, capacity, start)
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
    return in_pages(table, pages_of(table, request, keys, wanted), keys, wanted)


@triton.jit
def pages_of(table: PageTable, request: tl.tensor, keys: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """The first half of `find_pages`, which does not wait for its load."""
    return _load_entries(table, request, keys.to(tl.uint32) // table.page_size, wanted)


@triton.jit
def in_pages(
    table: PageTable, page: tl.tensor, keys: tl.tensor, wanted: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    entry = keys.to(tl.uint32) // table.page_size
    return page, keys - entry.to(tl.int32) * table.page_size, wanted & _exists(table, page)


@triton.jit
def page_poison(
    table: "PageTable | None", keys: Span, lanes: tl.tensor, portion: tl.tuple, LOADS: tl.constexpr = 4
) -> tl.tensor:
    """NaN if one of these keys has no page, and otherwise 1. It reads LOADS times the `lanes` at a time.

    Several programs may each look at a `portion`: from, to, and out of how many.
    """
    poison = tl.cast(1.0, tl.float32)
    if table is not None:
        start = keys.start // table.page_size
        count = tl.where(keys.length > 0, tl.cdiv(keys.start + keys.length, table.page_size) - start, 0)
        step, _ = divide(count + portion[2] - 1, portion[2])
        end, bad = start + tl.minimum(portion[1] * step, count), lanes * 0
        for first in range(start + portion[0] * step, end, LOADS * lanes.shape[0]):
            for load in tl.static_range(LOADS):
                entries = first + load * lanes.shape[0] + lanes
                bad |= tl.where(_exists(table, _load_entries(table, keys.batch, entries, entries < end)), 0, 1)
        poison = tl.where(tl.max(bad) == 0, 1.0, float("nan"))
    return poison


@triton.jit
def _leftpad(cache: Cache, offsets: Offsets, number: tl.tensor) -> tl.tensor:
    return tl.load(cache.leftpads + number.to(tl.int64) * cache.leftpad_stride, is_real(offsets, number), other=0)


@triton.jit
def _exists(table: PageTable, page: tl.tensor) -> tl.tensor:
    return page.to(tl.uint64 if page.dtype.is_int64() else tl.uint32) < table.pages


@triton.jit
def _load_entries(table: PageTable, request: tl.tensor, entries: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    row = table.base + request.to(tl.int64) * decode_int(table.request_stride, tl.int64)
    return tl.load(row + entries.to(tl.int64) * table.entry_stride, wanted, other=0)
