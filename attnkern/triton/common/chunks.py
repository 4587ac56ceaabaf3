"""The order of the sums with `invariant=True`, which every forward kernel follows to the bit.

A row takes its keys in rising blocks, which lie at fixed positions. Runs of blocks are chunks. Each chunk has an online
softmax of its own, and `add_split` adds it to those before it, in the same program or in the combine kernel. A block or
a chunk that a row does not see changes none of its bits, so the other rows of its tile have no say.

The first 32 chunks have CHUNK blocks. From there on, each doubling of the position has 16, so that a long row has few
to add. The kernels are compiled without contraction, so an fma is one only where the source says so.
"""

import triton
import triton.language as tl

from attnkern.triton.common.sequences import Sequence, Span

# A row's weights are summed in so many columns until the chunk ends. In an MMA, four threads share a row.
SUM_COLUMNS = tl.constexpr(4)
_LOG_PER_DOUBLING = tl.constexpr(4)


@triton.jit
def starts_chunk(block: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """False for block 0."""
    lowest_bit = block & -block
    return (lowest_bit >= CHUNK) & (lowest_bit > block >> (_LOG_PER_DOUBLING + 1))


@triton.jit
def chunk_of(block: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    least_chunks = block // CHUNK
    log = (least_chunks.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
    doublings = tl.maximum(log - _LOG_PER_DOUBLING, 0)
    return (least_chunks >> doublings) + (doublings << _LOG_PER_DOUBLING)


@triton.jit
def first_block_of(chunk: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    doublings = tl.maximum((chunk >> _LOG_PER_DOUBLING) - 1, 0)
    return ((chunk - (doublings << _LOG_PER_DOUBLING)) << doublings) * CHUNK


def count_chunks(keys: int, chunk_keys: int) -> int:
    """Of so many keys, from position 0."""
    last = max(0, keys - 1) // chunk_keys
    doublings = int(max(0, last.bit_length() - 1 - _LOG_PER_DOUBLING.value))
    return last // 2**doublings + (doublings << _LOG_PER_DOUBLING.value) + 1


@triton.jit
def block_sums(weights: tl.tensor) -> tl.tensor:
    """SUM_COLUMNS for each row. Each step adds two numbers, so no layout changes the order.

    Under 64 rows, warps have different keys. Where sums over them would each synchronise, `split` does so once.
    """
    pairs = _add_pairs(weights, 1)
    return _tree_sum(pairs.reshape(pairs.shape[0], pairs.shape[1] // SUM_COLUMNS, SUM_COLUMNS).permute(0, 2, 1))


@triton.jit
def _tree_sum(terms: tl.tensor) -> tl.tensor:
    """Along the last of three axes."""
    ROWS: tl.constexpr = terms.shape[0]
    HALF: tl.constexpr = terms.shape[2] // 2
    if HALF == 1:
        even, odd = tl.split(terms)
        return even + odd
    else:
        even, odd = tl.split(terms.reshape(ROWS, SUM_COLUMNS, HALF, 2))
        return _tree_sum(even + odd)


@triton.jit
def row_sum_of(sums: tl.tensor) -> tl.tensor:
    return tl.sum(_add_pairs(sums, 2), 1)


@triton.jit
def _add_pairs(terms: tl.tensor, APART: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = terms.shape[0]
    HALF: tl.constexpr = terms.shape[1] // 2
    return tl.sum(terms.reshape(ROWS, HALF // APART, 2, APART), 2).reshape(ROWS, HALF)


@triton.jit
def loaded_keys(sequence: Sequence, left: "tl.tensor | None", SKIPS: tl.constexpr) -> tuple[Span, tl.tensor]:
    """A cache's keys from the first that a query sees, and how many lie before that.

    Blocks count from position 0 here, so the first may begin in slots that hold anything, or in pages that were freed.
    """
    keys, skipped = sequence.keys, 0
    if SKIPS:
        skipped = tl.maximum(keys.length - sequence.queries.length - left, 0)
        keys = Span(keys.batch, keys.start + skipped, keys.length - skipped)
    return keys, skipped
