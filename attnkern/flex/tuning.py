"""The options of FlexAttention's GPU kernels."""

import functools
from typing import Any

import torch

from attnkern.flex.blocks import BLOCK
from attnkern.flex.operands import Operands
from attnkern.mods.program import Program

KernelOptions = dict[str, Any]

_FORWARD_TILE = ("BLOCK_M", "BLOCK_N", "num_stages", "num_warps")
_BACKWARD_TILE = ("BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2", "num_stages", "num_warps")


def forward_options(operands: Operands) -> KernelOptions:
    q, v = operands.q, operands.v
    # Without the bounds checks, the compiler fuses the change of base with the subtraction of the row's maximum.
    # What is left of its rounding then overflows the exponential when the logits are huge.
    options = {**_shared_options(q.dtype), "IS_DIVISIBLE": False}
    if tile := _forward_tile(q.dtype, q.shape[3], v.shape[3], _loads_tiles(operands)):
        options.update(zip(_FORWARD_TILE, tile, strict=True))
    return options


def backward_options(operands: Operands) -> KernelOptions:
    q, v = operands.q, operands.v
    # Inductor drops the bounds checks by itself only for lengths that are compiled in.
    options = {**_shared_options(q.dtype), "IS_DIVISIBLE": q.shape[2] % BLOCK == 0 and v.shape[2] % BLOCK == 0}
    if tile := _backward_tile(q.dtype, q.shape[3], v.shape[3], _loads_tiles(operands)):
        options.update(zip(_BACKWARD_TILE, tile, strict=True))
    return options


def _shared_options(dtype: torch.dtype) -> KernelOptions:
    # The other choice, the decoding kernel, is compiled for one batch size.
    options = {"BACKEND": "TRITON"}
    if dtype == torch.float32:
        options["FLOAT32_PRECISION"] = "'ieee'"
    return options


def _loads_tiles(operands: Operands) -> bool:
    """Whether a mod loads a value for each pair. Those are staged in shared memory, beside K and V."""
    mods = [mod for mod in (operands.mask, operands.score) if mod is not None]
    return any(_loads_by_pair(mod.program, mod.places is not None) for mod in mods)


@functools.lru_cache(maxsize=256)
def _loads_by_pair(program: Program, is_packed: bool) -> bool:
    """In a packed call a key's own index depends on the query."""
    loads = (names for step, names in zip(program.steps, program.depends, strict=True) if step.op == "load")
    return any("score" in names or ("kv_idx" in names and (is_packed or names & {"q_idx", "row"})) for names in loads)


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
