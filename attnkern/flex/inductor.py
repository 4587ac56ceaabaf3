"""Runs FlexAttention compiled, with one compilation for each kind of problem, whatever its lengths and values."""

import types
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch._dynamo import maybe_mark_dynamic
from torch._dynamo.exc import FailOnRecompileLimitHit
from torch.nn.functional import pad

from attnkern.flex import tuning
from attnkern.flex.attend import attend
from attnkern.flex.blocks import BLOCK, BlockLists
from attnkern.flex.differentiate import RawGradients, differentiate, finished
from attnkern.flex.operands import BackwardOperands, Operands
from attnkern.flex.tuning import KernelOptions
from attnkern.problem import Gradients
from attnkern.variant import Result, Unsupported

_SWITCHED_OFF = "variant 'flex_inductor' cannot run: torch.compile is switched off, and would run it unfused"
_SHORTEST_CPU_TABLE = 1 << 16
_COMPILED: dict[Hashable, Callable[..., Any]] = {}


def forward(operands: Operands) -> Result:
    _mark_lengths_dynamic(operands)
    if operands.lowest.ndim and operands.q.is_cpu:
        operands = _with_fixed_tables(operands)
    options = tuning.forward_options(operands) if operands.q.is_cuda else {}
    return _run(_fused_forward, _kind(operands, options), (operands, options))


def backward(operands: Operands, backward: BackwardOperands) -> Gradients:
    _mark_lengths_dynamic(operands)
    _mark_lists_dynamic(backward.query_blocks)
    for tensor in (backward.out, backward.lse, backward.d_out, backward.d_lse):
        if tensor is not None:
            maybe_mark_dynamic(tensor, (0, 2))
    options = tuning.backward_options(operands)
    kind = (_kind(operands, options), backward.d_lse is None, backward.d_out.stride(1) < backward.d_out.stride(2))
    # The kernel has no atomics. What could vary is the order of the sums before it, which Inductor tunes by timing.
    raw = _run(_fused_backward, kind, (operands, backward, options), backward.deterministic)
    return finished(raw, operands)


def _run(function: Any, kind: Hashable, arguments: tuple[Any, ...], deterministic: bool = False) -> Any:
    key = (function, kind, deterministic)
    if (compiled := _COMPILED.get(key)) is None:
        compiled = _COMPILED[key] = _compile_afresh(function, deterministic)
    try:
        return compiled(*arguments)
    except FailOnRecompileLimitHit:
        # Dynamo also recompiles for global state, such as the thread count, and the user may lower its limit.
        compiled = _COMPILED[key] = _compile_afresh(function, deterministic)
        return compiled(*arguments)


def _mark_lengths_dynamic(operands: Operands) -> None:
    """Only the batch size and the lengths vary. These tensor objects are ours, so the caller's stay unmarked."""
    for tensor in (operands.q, operands.k, operands.v):
        maybe_mark_dynamic(tensor, (0, 2))
    _mark_lists_dynamic(operands.blocks)
    slopes = operands.scoring.slopes
    if slopes is not None and slopes.ndim > 1:
        maybe_mark_dynamic(slopes, 0 if slopes.ndim == 2 else 2)
    for per_query in (operands.lowest, operands.highest, operands.scoring.shift):
        if per_query is not None and per_query.ndim:
            maybe_mark_dynamic(per_query, 0)


def _with_fixed_tables(operands: Operands) -> Operands:
    """Inductor's CPU template writes invalid C++ for a mod that reads a tensor whose length varies."""
    seq_q, scoring = operands.q.shape[2], operands.scoring
    padding = (0, max(_SHORTEST_CPU_TABLE, 1 << (seq_q - 1).bit_length()) - seq_q)
    if scoring.slopes is not None and scoring.shift is not None:
        scoring = scoring._replace(slopes=pad(scoring.slopes, padding), shift=pad(scoring.shift, padding))
    return operands._replace(
        lowest=pad(operands.lowest, padding), highest=pad(operands.highest, padding), scoring=scoring
    )


def _mark_lists_dynamic(lists: BlockLists) -> None:
    for tensor in lists:
        maybe_mark_dynamic(tensor, tuple(range(2, tensor.ndim)))


def _kind(operands: Operands, options: KernelOptions) -> Hashable:
    """What PyTorch specialises on. Anything missed here costs a recompilation, never a wrong result."""
    q, k, v, scoring = operands.q, operands.k, operands.v, operands.scoring
    batch, heads, seq_q, _ = q.shape
    return (
        (q.device, q.dtype, heads, k.shape[1], operands.dim, operands.dim_v),
        (batch == 1, seq_q == 1, k.shape[2] == 1, q.is_cuda and seq_q < BLOCK),
        (k.stride(1) < k.stride(2), v.stride(1) < v.stride(2)),
        (scoring.scale is None, scoring.softcap is None, operands.sinks is None, operands.return_lse),
        (operands.lowest.ndim, None if scoring.slopes is None else scoring.slopes.ndim),
        tuple(options.items()),
    )


def _compile_afresh(function: Any, deterministic: bool) -> Callable[..., Any]:
    """Dynamo limits the recompilations of a code object, so each kind gets its own copy of the code."""
    copy = types.FunctionType(function.__code__.replace(), function.__globals__)
    return torch.compile(
        copy, fullgraph=True, dynamic=False, options={"deterministic": True} if deterministic else None
    )


def _fused_forward(operands: Operands, options: KernelOptions) -> Result:
    if not torch.compiler.is_dynamo_compiling():
        raise Unsupported(_SWITCHED_OFF)
    return attend(operands, options)


def _fused_backward(operands: Operands, backward: BackwardOperands, options: KernelOptions) -> RawGradients:
    if not torch.compiler.is_dynamo_compiling():
        raise Unsupported(_SWITCHED_OFF)
    return differentiate(operands, backward, options)
