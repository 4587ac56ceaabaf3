"""Turns `block_indices` into what a backend reads, before any op, so that every way into one honours them.

A tile of queries shares its blocks of keys, so blocks of many queries become a grid. Single queries share none, and
become `key_indices` wherever that is less work.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnkern import replay
from attnkern.dispatch import backends
from attnkern.mods.ir.traced import FULL, PARTIAL, BlockGrid, ChosenBlocks, MaskMod, UserMods
from attnkern.problem import Problem
from attnkern.replay import layouts
from attnkern.semantics.block_indices import by_sequence, by_token, keys_of, kinds_of

# The rows of a tile under a mask: its queries, times the heads that share their keys.
_TILE_ROWS = 128
_MOST_PADDING = 4


def lowered(problem: Problem, mods: UserMods | None, variant: str | None) -> tuple[Problem, UserMods | None]:
    """The same call, without `mods.blocks`."""
    if mods is None or (blocks := mods.blocks) is None:
        return problem, mods
    (indices, rows, keys, seq_k), (bias, mask_mod, score_mod, grid, _) = blocks, mods
    needs_grid = not problem.is_empty
    # A decode's block has one query too. `split_kv` would look for its keys among all the others.
    is_decode = variant is None and not (problem.is_packed or problem.deterministic) and problem.seq_q == 1
    is_single = rows == 1 or (is_decode and indices.shape[-2] <= problem.kv_heads)
    if needs_grid and is_single and problem.key_indices is None and _takes_keys(problem, blocks, variant):
        problem = _with_keys(problem, indices, keys)
        # The heads of a group share their keys, and the grid then tells each of them its own.
        needs_grid = indices.shape[-2] > problem.kv_heads
    if needs_grid:
        problem, indices, rows, keys, seq_k = _fixed((problem, indices, rows, keys, seq_k))
        kinds = _step(_kinds, problem, indices, max(1, -(-seq_k // keys)))
        mask_mod = mask_mod if grid is None else _within(grid, mask_mod)
        grid = BlockGrid(kinds, rows, keys, max(1, indices.shape[-1]))
    if bias is None and mask_mod is None and score_mod is None and grid is None:
        return problem, None
    return problem, UserMods(bias, mask_mod, score_mod, grid)


def gathering_pays(chosen: int, group: int, seq_q: int, seq_k: int) -> bool:
    """Whether `key_indices` with `chosen` keys for a `group` of heads beat a mask over all the keys.

    A gathered key serves one query, and a key under a mask a whole tile of them. On an H200 at head dim 128, the
    two take equally long where this says, for groups of 4 and of 16.
    """
    holds: Callable[[Any], bool] = bool
    if torch.compiler.is_compiling():
        # This import loads sympy, which an eager call must not wait for.
        from torch.fx.experimental.symbolic_shapes import guard_or_false as holds
    return holds(chosen * seq_q < seq_k) or holds(chosen * max(1, _TILE_ROWS // group) < seq_k)


def _takes_keys(problem: Problem, blocks: ChosenBlocks, variant: str | None) -> bool:
    """Otherwise the blocks become a grid, which every variant takes."""
    indices = blocks.indices if blocks.indices.ndim == 4 else blocks.indices[None]
    asked = problem._replace(key_indices=indices)
    if variant is not None:
        return not backends.named(variant).reasons(asked)
    if problem.q.device.type != backends.KERNEL_DEVICE:
        return True
    chosen = max(1, indices.shape[2] // problem.kv_heads) * indices.shape[3] * blocks.keys
    # The other requests and the capacity must not choose a deterministic request's kernel.
    is_fixed = problem.deterministic and problem.is_cached
    # A grid pads every packed sequence to the longest, which in an uneven batch would take too much memory.
    padded_keys = blocks.seq_k * problem.sequences * problem.longest_q // (problem.batch * problem.seq_q)
    pays = partial(gathering_pays, chosen, problem.group, problem.longest_q)
    if not (is_fixed or pays(blocks.seq_k) or pays(padded_keys // _MOST_PADDING)):
        return False
    return any(row.cards is not None and not row.reasons(asked) for row in backends.BACKENDS.values())


def _with_keys(problem: Problem, indices: Tensor, keys: int) -> Problem:
    batch, lists = 1 if problem.is_packed else indices.shape[0], min(indices.shape[-2], problem.kv_heads)
    chosen = _step(_keys, problem, indices, keys)
    if not torch.compiler.is_compiling() and replay.is_recording():
        # With its layout stated, one recording serves every length.
        shape = (batch, problem.seq_q, lists, indices.shape[-2] // lists * indices.shape[-1] * keys)
        chosen = chosen.as_strided(shape, layouts.contiguous(shape).strides)
    chosen = chosen.expand(problem.batch, problem.seq_q, problem.kv_heads, chosen.shape[3])
    # A new Problem, as in `with_mods`.
    return Problem(*problem._replace(key_indices=chosen))


def _keys(problem: Problem, indices: Tensor, keys: int) -> Tensor:
    return keys_of(by_token(problem, indices), keys, problem.kv_heads)


def _kinds(problem: Problem, indices: Tensor, columns: int) -> Tensor:
    return kinds_of(by_sequence(problem, indices), columns, problem.heads)


def _step(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    return function(*arguments) if torch.compiler.is_compiling() else replay.as_one_step(function, *arguments)


def _fixed(values: Any) -> Any:
    return values if torch.compiler.is_compiling() else replay.with_fixed_sizes(values)


def _within(grid: BlockGrid, mask_mod: MaskMod | None) -> MaskMod:
    """A whole BlockMask as a function, since a call has one grid."""
    assert mask_mod is not None

    def allows(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        kind = grid.kind_of(b, h, q_idx, kv_idx)
        return (kind == FULL) | ((kind == PARTIAL) & mask_mod(b, h, q_idx, kv_idx))

    return allows
