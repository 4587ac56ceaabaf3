"""The options of FlexAttention's GPU kernels."""

import functools
from typing import Any

import torch

from attnkern.flex.blocks import BLOCK
from attnkern.flex.mods import Mod
from attnkern.flex.operands import Operands
from attnkern.mods.program import Program

KernelOptions = dict[str, Any]

_FORWARD_TILE = ("BLOCK_M", "BLOCK_N", "num_stages", "num_warps")
_BACKWARD_TILE = ("BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2", "num_stages", "num_warps")


def forward_options(operands: Operands) -> KernelOptions:
    q, v = operands.q, operands.v
    # Without the bounds checks, the compiler fuses the change of base with the subtraction of the row's maximum.
    # What is left of its rounding then overflows the exponential when the logits are huge.
    # A call with mods gets FlexAttention's own choice, unless it may add a bias, where -1e30 is an everyday logit.
    has_mods = operands.mask is not None or operands.score is not None
    drops_checks = has_mods and not _may_load(operands.score, "kv_idx") and _is_divisible(operands)
    options = {**_shared_options(q.dtype), "IS_DIVISIBLE": drops_checks}
    if tile := _forward_tile(q.dtype, q.shape[3], v.shape[3], _loads_tiles(operands)):
        options.update(zip(_FORWARD_TILE, tile, strict=True))
    return options


def backward_options(operands: Operands) -> KernelOptions:
    q, v = operands.q, operands.v
    # Inductor drops the bounds checks by itself only for lengths that are compiled in.
    options = {**_shared_options(q.dtype), "IS_DIVISIBLE": _is_divisible(operands)}
    if tile := _backward_tile(q.dtype, q.shape[3], v.shape[3], _loads_tiles(operands)):
        options.update(zip(_BACKWARD_TILE, tile, strict=True))
    return options


def _shared_options(dtype: torch.dtype) -> KernelOptions:
    # The other choice, the decoding kernel, is compiled for one batch size.
    options = {"BACKEND": "TRITON"}
    if dtype == torch.float32:
        options["FLOAT32_PRECISION"] = "'ieee'"
    return options


def _is_divisible(operands: Operands) -> bool:
    return bool(operands.q.shape[2] % BLOCK == 0 and operands.v.shape[2] % BLOCK == 0)


def _loads_tiles(operands: Operands) -> bool:
    """Whether a mod may load a value for each pair. Those are staged in shared memory, beside K and V."""
    return _may_load(operands.mask, "q_idx", "kv_idx") or _may_load(operands.score, "q_idx", "kv_idx")


def _may_load(mod: Mod | None, *indices: str) -> bool:
    """Whether one of its loads may depend on all of these."""
    return mod is not None and _loads(mod.program, indices)


@functools.lru_cache(maxsize=256)
def _loads(program: Program, indices: tuple[str, ...]) -> bool:
    stands_for = {"row": {"q_idx"}, "score": {"q_idx", "kv_idx"}}
    return any(
        step.op == "load" and set(indices) <= {index for name in names for index in stands_for.get(name, {name})}
        for step, names in zip(program.steps, program.depends, strict=True)
    )


def _is_tuned(dim: int, dim_v: int) -> bool:
    """Whether Inductor has a 16-bit tile. It looks only at `dim`, so its other choices may overflow shared memory."""
    return max(dim, dim_v) <= 64 or (dim == dim_v and dim in (128, 256))


def _forward_tile(dtype: torch.dtype, dim: int, dim_v: int, loads_tiles: bool) -> tuple[int, ...] | None:
    widest = max(dim, dim_v)
    if dtype == torch.float32:
        return (32, 32, 2, 4) if widest <= 64 else (32, 16, 2, 8)
    if loads_tiles:
        return (128, 64, 2, 8) if widest <= 128 else (64, 32, 2, 4)
    if _is_tuned(dim, dim_v):
        return None
    return (128, 64, 3, 8) if widest <= 128 else (64, 32, 3, 4)


def _backward_tile(dtype: torch.dtype, dim: int, dim_v: int, loads_tiles: bool) -> tuple[int, ...] | None:
    if dtype == torch.float32:
        return (16, 16, 16, 16, 1, 4)
    if _is_tuned(dim, dim_v) and not loads_tiles:
        return None
    return (64, 64, 64, 64, 2, 4) if max(dim, dim_v) <= 128 else (32, 32, 32, 32, 1, 4)
