"""`block_indices` in the two forms that backends read: a grid of blocks, and `key_indices`.

A block counts from the start of its sequence, and is padding if the sequence has no key in it.
"""

import torch
from torch import Tensor
from torch.nn import functional

from attnkern.mods.ir.traced import PARTIAL, ChosenBlocks
from attnkern.problem import Problem
from attnkern.semantics.key_indices import queries_of
from attnkern.semantics.offsets import may_read, requests_of, spans_of

# No sequence is this long, and the keys of a block that starts here still fit 32 bits.
_PAST_EVERY_KEY = 1 << 30


def kinds_of(indices: Tensor, columns: int, heads: int) -> Tensor:
    """Those of a `BlockGrid`, for `indices` with four axes. A chosen block is still subject to the mask."""
    batch, query_blocks, lists, _ = indices.shape
    # Padding lands in a spare column on either side. Loads clamp their indices, so no axis may be empty.
    kinds = indices.new_zeros((batch, lists, max(1, query_blocks), columns + 2), dtype=torch.int8)
    kinds = kinds.scatter(3, (indices.transpose(1, 2).clamp(-1, columns) + 1).long(), PARTIAL)[..., 1:-1]
    return kinds.contiguous() if lists in (1, heads) else kinds.repeat_interleave(heads // lists, 1)


def keys_of(indices: Tensor, keys: int, kv_heads: int) -> Tensor:
    """Of `[batch, queries, lists, n]` blocks, as int32. A KV head gets every key that one of its heads has chosen."""
    blocks = indices.clamp(-1, _PAST_EVERY_KEY // keys).int()
    if blocks.shape[2] > kv_heads:
        blocks = blocks.unflatten(2, (kv_heads, blocks.shape[2] // kv_heads)).flatten(3).sort().values
        blocks = blocks.masked_fill(blocks == functional.pad(blocks, (1, 0), value=-1)[..., :-1], -1)
    within = torch.arange(keys, dtype=torch.int32, device=blocks.device)
    return torch.add(within, blocks[..., None], alpha=keys).flatten(3).contiguous()


def by_token(problem: Problem, indices: Tensor) -> Tensor:
    """Lists of single queries, with the first two axes of `problem.q`, or with a batch of one."""
    if indices.ndim == 3:
        return indices[None]
    if not problem.is_packed:
        return indices
    queries = queries_of(problem)
    # A query beyond `max_seqlen_q` has no list.
    indices = functional.pad(indices, (0, 0, 0, 0, 0, 1), value=-1)
    return indices[None, queries.sequence.clamp(max=indices.shape[0] - 1), queries.row.clamp(0, indices.shape[1] - 1)]


def by_sequence(problem: Problem, indices: Tensor) -> Tensor:
    """`[sequences or 1, query blocks, lists, n]`."""
    if indices.ndim == 4:
        return indices
    assert problem.cu_seqlens_q is not None
    tokens = problem.cu_seqlens_q[:-1, None] + torch.arange(problem.longest_q, device=indices.device)
    return indices[tokens.clamp(0, problem.seq_q - 1)]


def check_distinct(problem: Problem, blocks: ChosenBlocks) -> None:
    """Does nothing where it would have to wait for a GPU unasked."""
    if problem.is_empty or not may_read(blocks.indices):
        return
    ordered = blocks.indices.sort().values
    if ordered.ndim == 3:
        end_key = queries_of(problem).end_key
    else:
        queries, keys = _lengths(problem)
        first_row = torch.arange(ordered.shape[1], device=ordered.device) * blocks.rows
        end_key = keys[:, None] * (first_row < queries[:, None])
    later, end = ordered[..., 1:], -(-end_key[..., None, None] // blocks.keys)
    if (repeated := (later == ordered[..., :-1]) & (later >= 0) & (later < end)).any():
        place = tuple(repeated.nonzero()[0].tolist())
        block = later.expand_as(repeated)[place]
        raise ValueError(f"block_indices repeats {block} in row {place[:-1]}; expected each block at most once")


def _lengths(problem: Problem) -> tuple[Tensor, Tensor]:
    """The queries and the keys of each sequence, or of all."""
    if problem.is_cached:
        requests = requests_of(problem)
        return requests.length_q, requests.end_key
    if problem.is_packed:
        spans = spans_of(problem)
        return spans.length_q, spans.length_k
    queries, keys = torch.tensor([[problem.seq_q], [problem.seq_k]], device=problem.q.device)
    return queries, keys
