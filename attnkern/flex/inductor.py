"""Runs FlexAttention compiled, with one compilation for each kind of problem, whatever its lengths and values."""

import types
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch._dynamo import maybe_mark_dynamic
from torch._dynamo.exc import FailOnRecompileLimitHit

from attnkern.flex.attend import attend, isolated
from attnkern.flex.blocks import BLOCK
from attnkern.flex.operands import Operands
from attnkern.problem import Problem
from attnkern.variant import Result, Unsupported

KernelOptions = dict[str, Any]

_COMPILED: dict[Hashable, Callable[[Operands, KernelOptions], Result]] = {}


def forward(problem: Problem) -> Result:
    with isolated(problem.q.device):
        operands = Operands.of(problem)
        _mark_lengths_dynamic(operands)
        options = gpu_options(operands) if problem.q.is_cuda else {}
        kind = _kind(operands, options)
        if kind not in _COMPILED:
            _COMPILED[kind] = _compile_afresh()
        try:
            return _COMPILED[kind](operands, options)
        except FailOnRecompileLimitHit:
            # Dynamo also recompiles for global state, such as the thread count, and the user may lower its limit.
            _COMPILED[kind] = _compile_afresh()
            return _COMPILED[kind](operands, options)


def gpu_options(operands: Operands) -> KernelOptions:
    q, v = operands.q, operands.v
    options: KernelOptions = {
        # The other choice, the decoding kernel, is compiled for one batch size.
        "BACKEND": "TRITON",
        # Without the bounds checks, the compiler fuses the change of base with the subtraction of the row's maximum.
        # What is left of its rounding then overflows the exponential when the logits are huge.
        "IS_DIVISIBLE": False,
    }
    if q.dtype == torch.float32:
        options["FLOAT32_PRECISION"] = "'ieee'"
    if tile := _tile(q.dtype, q.shape[3], v.shape[3]):
        options.update(zip(("BLOCK_M", "BLOCK_N", "num_stages", "num_warps"), tile, strict=True))
    return options


def _tile(dtype: torch.dtype, dim: int, dim_v: int) -> tuple[int, int, int, int] | None:
    """None where Inductor has tuned one. It looks only at `dim`, so elsewhere its choice may overflow shared memory."""
    widest = max(dim, dim_v)
    if dtype == torch.float32:
        return (32, 32, 2, 4) if widest <= 64 else (32, 16, 2, 8)
    if widest <= 64 or (dim == dim_v and dim in (128, 256)):
        return None
    return (128, 64, 3, 8) if widest <= 128 else (64, 32, 3, 4)


def _mark_lengths_dynamic(operands: Operands) -> None:
    """Only the batch size and the lengths vary. These tensor objects are ours, so the caller's stay unmarked."""
    for tensor in (operands.q, operands.k, operands.v):
        maybe_mark_dynamic(tensor, (0, 2))
    for tensor in operands.blocks:
        maybe_mark_dynamic(tensor, tuple(range(2, tensor.ndim)))
    if operands.slopes is not None and operands.slopes.ndim == 2:
        maybe_mark_dynamic(operands.slopes, 0)


def _kind(operands: Operands, options: KernelOptions) -> Hashable:
    """What PyTorch specialises on. Anything missed here costs a recompilation, never a wrong result."""
    q, k, v = operands.q, operands.k, operands.v
    batch, heads, seq_q, _ = q.shape
    return (
        (q.device, q.dtype, heads, k.shape[1], operands.dim, operands.dim_v),
        (batch == 1, seq_q == 1, k.shape[2] == 1, q.is_cuda and seq_q < BLOCK),
        (k.stride(1) < k.stride(2), v.stride(1) < v.stride(2)),
        (operands.scale is None, operands.softcap is None, operands.sinks is None, operands.return_lse),
        None if operands.slopes is None else operands.slopes.ndim,
        tuple(options.items()),
    )


def _compile_afresh() -> Callable[[Operands, KernelOptions], Result]:
    """Dynamo limits the recompilations of a code object, so each kind gets its own copy of the code."""
    copy = types.FunctionType(_fused.__code__.replace(), _fused.__globals__)
    return torch.compile(copy, fullgraph=True, dynamic=False)


def _fused(operands: Operands, options: KernelOptions) -> Result:
    if not torch.compiler.is_dynamo_compiling():
        raise Unsupported("variant 'flex_inductor' cannot run: torch.compile is switched off, and would run it unfused")
    return attend(operands, options)
