"""Checks of `bias`, `mask_mod`, `score_mod` and `block_mask`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from attnkern import _torch
from attnkern.api.validation.blocks import BlockSize, checked_blocks
from attnkern.api.validation.tensors import INDEX_DTYPES, broadcasts_to, check_tensor
from attnkern.mods.ir.traced import UserMods, grid_of
from attnkern.problem import Call, NewTokens, Problem
from attnkern.replay import with_fixed_sizes

_BIAS_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool)
# The queries and the keys of the longest sequence. A caller's max_seqlen may be larger than its Problem's.
Lengths = tuple[int, int]


def with_mods(
    problem: Problem,
    lengths: Lengths | None,
    bias: Tensor | None,
    mask_mod: Any,
    score_mod: Any,
    block_mask: Any,
    block_indices: Tensor | None,
    block_size: BlockSize,
    out: Tensor | None,
    new: NewTokens | None = None,
) -> Call:
    slopes = problem.alibi_slopes
    learns_slopes = (
        slopes is not None and torch.is_grad_enabled() and not problem.is_cached and _torch.requires_grad_inside(slopes)
    )
    blocks = None
    if block_indices is not None:
        blocks = checked_blocks(block_indices, block_size, problem, lengths or (problem.longest_q, problem.seq_k))
    if bias is None and mask_mod is None and score_mod is None and block_mask is None and not learns_slopes:
        return Call(problem, None if blocks is None else UserMods(None, None, None, None, blocks), new, out)
    if not torch.compiler.is_compiling():
        problem, lengths, blocks = with_fixed_sizes((problem, lengths, blocks))
    lengths = lengths or (problem.longest_q, problem.seq_k)
    for name, mod in (("mask_mod", mask_mod), ("score_mod", score_mod)):
        if mod is not None and (isinstance(mod, Tensor) or not callable(mod)):
            raise TypeError(f"{name} is a {type(mod).__name__}; expected a function or None")
    if bias is not None:
        _check_bias(bias, problem, lengths)
    grid = None
    if block_mask is not None:
        if mask_mod is not None:
            raise ValueError("mask_mod is given beside block_mask; expected None, since a BlockMask holds its own")
        # In a cache q_idx is a position among the keys.
        _check_block_mask(block_mask, problem, (lengths[1], lengths[1]) if problem.is_cached else lengths)
        mask_mod, grid = block_mask.mask_mod, grid_of(block_mask)
    if learns_slopes:
        problem, score_mod = problem._replace(alibi_slopes=None), _after_alibi(problem, score_mod)
    # A new Problem: torch 2.11 cannot carry the result of `_replace` across a graph break, which a mod may cause.
    return Call(Problem(*problem), UserMods(bias, mask_mod, score_mod, grid, blocks), new, out)


def _after_alibi(problem: Problem, score_mod: Any) -> Any:
    """ALiBi as the first step of a score function, whose tensors get gradients."""
    slopes = problem.alibi_slopes
    assert slopes is not None
    if problem.cu_seqlens_q is None or problem.cu_seqlens_k is None:
        shifts = slopes.new_full((1,), problem.seq_k - problem.seq_q, dtype=torch.int32)
    else:
        shifts = (problem.cu_seqlens_k.diff() - problem.cu_seqlens_q.diff()).int()

    def with_alibi(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        score = score - slopes[b, h].to(score.dtype) * (q_idx + shifts[b] - kv_idx).abs()
        return score if score_mod is None else score_mod(score, b, h, q_idx, kv_idx)

    return with_alibi


def _check_bias(bias: Tensor, problem: Problem, lengths: Lengths) -> None:
    check_tensor("bias", bias, problem.q, _BIAS_DTYPES)
    full = (problem.sequences, problem.heads, *lengths)
    if not broadcasts_to(bias.shape, full):
        raise ValueError(
            f"bias has shape {tuple(bias.shape)}; expected one that broadcasts to [batch, heads, seq_q, seq_k] = {full}"
        )


def _check_block_mask(block_mask: BlockMask, problem: Problem, lengths: Lengths) -> None:
    if not isinstance(block_mask, BlockMask):
        raise TypeError(f"block_mask is a {type(block_mask).__name__}; expected a FlexAttention BlockMask or None")
    (seq_q, seq_k), (rows, keys) = block_mask.seq_lengths, block_mask.BLOCK_SIZE
    if seq_q != lengths[0] or seq_k != lengths[1]:
        raise ValueError(f"block_mask was made for lengths {(seq_q, seq_k)}; expected {lengths}")
    if rows < 1 or keys < 1:
        raise ValueError(f"block_mask has block size {(rows, keys)}; expected at least 1")
    counts = block_mask.kv_num_blocks
    outer = tuple(counts.shape[:-1])
    full = (problem.sequences, problem.heads)
    if not broadcasts_to(outer, full):
        raise ValueError(f"block_mask was made for batch and heads {outer}; expected {full}, or 1 for either")
    shape = (*outer, (seq_q + rows - 1) // rows)
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"):
        if (tensor := getattr(block_mask, name)) is not None:
            check_tensor(f"block_mask.{name}", tensor, problem.q, INDEX_DTYPES)
            if tensor.shape[: -1 if name.endswith("indices") else None] != shape:
                raise ValueError(f"block_mask.{name} has shape {tuple(tensor.shape)}; expected it to start {shape}")
