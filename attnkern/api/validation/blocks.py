"""Checks of `block_indices` and `block_size`."""

import numbers

import torch
from torch import Tensor

from attnkern.api.validation.tensors import INDEX_DTYPES, check_tensor
from attnkern.dispatch import is_sharded
from attnkern.mods.ir.traced import ChosenBlocks
from attnkern.problem import Problem
from attnkern.replay import as_constant
from attnkern.semantics.block_indices import check_distinct

BlockSize = tuple[int, int]  # queries, keys
BLOCK_SIZE = (128, 128)
_MULTIPLE = 64
# Positions are 32-bit.
_LARGEST = 1 << 29


def checked_blocks(indices: Tensor, size: BlockSize, problem: Problem, lengths: tuple[int, int]) -> ChosenBlocks:
    """`lengths` has the queries and the keys of the longest sequence."""
    rows, keys = _checked_size(size)
    check_tensor("block_indices", indices, problem.q, INDEX_DTYPES)
    heads, query_blocks = (problem.heads, problem.kv_heads, 1), (lengths[0] + rows - 1) // rows
    may_be_by_token = problem.is_packed and rows == 1
    if indices.ndim == 3 and may_be_by_token:
        fits = indices.shape[0] == problem.seq_q
    else:
        fits = (
            indices.ndim == 4 and _is_any(indices.shape[0], problem.sequences, 1) and indices.shape[1] == query_blocks
        )
    if not (fits and _is_any(indices.shape[-2], *heads)):
        lists = " or ".join(dict.fromkeys(map(str, heads)))
        by_token = f", or [tokens, heads, n] = ({problem.seq_q}, {lists}, n)" if may_be_by_token else ""
        raise ValueError(
            f"block_indices has shape {tuple(indices.shape)}; expected [batch or 1, query blocks, heads, n] = "
            f"({problem.sequences}, {query_blocks}, {lists}, n) for blocks of {rows} queries{by_token}"
        )
    blocks = ChosenBlocks(indices, rows, keys, lengths[1])
    # Each rank checks its own part of a DTensor.
    if not is_sharded(problem.q):
        check_distinct(problem, blocks)
    return blocks


def _is_any(size: int, *choices: int) -> bool:
    """Unlike `in`, Dynamo can follow this for symbolic sizes."""
    return any(size == choice for choice in choices)


def _checked_size(size: BlockSize) -> BlockSize:
    is_pair = isinstance(size, tuple | list) and len(size) == 2
    if not is_pair or any(isinstance(side, bool) or not isinstance(side, numbers.Integral) for side in size):
        raise TypeError(f"block_size is {size!r}; expected a pair of integers (queries, keys)")
    rows, keys = map(int, size if torch.compiler.is_compiling() else as_constant(size))
    if not all(0 < side <= _LARGEST for side in (rows, keys)) or keys % _MULTIPLE or (rows != 1 and rows % _MULTIPLE):
        raise ValueError(
            f"block_size is {(rows, keys)}; expected 1 or a multiple of {_MULTIPLE} for the queries, and a multiple of "
            f"{_MULTIPLE} for the keys, from {_MULTIPLE} to {_LARGEST}"
        )
    return rows, keys
