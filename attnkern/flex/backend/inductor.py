"""Runs FlexAttention compiled, with one compilation for each kind of problem, whatever its lengths and values."""

import functools
import math
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnkern._torch import FailOnRecompileLimitHit, maybe_mark_dynamic
from attnkern.backend import Unsupported
from attnkern.flex.backend import blocks, sparsity
from attnkern.flex.backend.blocks import BLOCK, BlockLists, Places
from attnkern.flex.backend.mods import Mod
from attnkern.flex.backend.operands import BackwardOperands, FlexResult, Operands
from attnkern.flex.backend.operator import RawGradients, attend, differentiate, finished
from attnkern.mods.ir.program import Program
from attnkern.problem import Gradients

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


_SHORTEST_CPU_TABLE = 1 << 16
_ATOMICS = "variant 'flex_inductor' cannot be deterministic: it sums the gradients of captured tensors with atomics"


def forward(operands: Operands) -> FlexResult:
    if operands.mask is not None:
        operands, _ = _following_the_mask(operands, both_ways=False)
    if operands.shifts is not None:
        operands = operands._replace(blocks=_only_visited(operands.blocks, operands.shifts.is_visited))
    _mark_lengths_dynamic(operands)
    if operands.q.is_cpu:
        operands = _with_fixed_tables(operands)
    options = forward_options(operands) if operands.q.is_cuda else {}
    return run_compiled(_fused_forward, _kind(operands, options), (operands, options))


def backward(operands: Operands, backward: BackwardOperands) -> Gradients:
    if backward.deterministic and operands.score is not None and operands.score.wanted:
        # PyTorch's switch was turned on after the forward pass, which would have objected.
        raise Unsupported(_ATOMICS)
    if operands.mask is not None:
        operands, query_blocks = _following_the_mask(operands, both_ways=True)
        backward = backward._replace(query_blocks=query_blocks)
    _mark_lengths_dynamic(operands)
    _mark_lists_dynamic(backward.query_blocks)
    for tensor in (backward.out, backward.row_max, backward.row_sum, backward.shifts, backward.d_out, backward.d_lse):
        if tensor is not None:
            maybe_mark_dynamic(tensor, (0, 2))
    options = backward_options(operands)
    kind = (_kind(operands, options), backward.d_lse is None, backward.d_out.stride(1) < backward.d_out.stride(2))
    # The kernel then has no atomics. What could vary is the order of earlier sums, which Inductor tunes by timing.
    raw = run_compiled(_fused_backward, kind, (operands, backward, options), backward.deterministic)
    return finished(raw, operands)


def _only_visited(lists: BlockLists, is_visited: Tensor) -> BlockLists:
    """Never compiled: the kernel reads the stride of an axis of size 1, which Inductor would choose freely."""
    partial, full = ((counts * is_visited).flatten().view(counts.shape) for counts in lists[::2])
    return BlockLists(partial, lists[1], full, lists[3])


def _following_the_mask(operands: Operands, both_ways: bool) -> tuple[Operands, BlockLists]:
    """With the mask's lists of keys. With `both_ways`, the second result has those of queries."""
    assert operands.sparsity is not None
    if (mods := operands.sparsity.settled) is not None and mods.grid is not None:
        kinds = sparsity.kinds_of_grid(mods.grid, operands.q.shape[2], operands.k.shape[2])
        lists = sparsity.lists_of(kinds, both_ways)
        # The lists now stand for the grid, which the kernel need not load.
        operands = operands._replace(mask=Mod.of(mods.mask, mods.tensors, None))
    else:
        classify = _classify_compiled if operands.q.is_cuda else sparsity.classify
        lists = blocks.kept(
            _lists_key(operands, both_ways),
            operands.q.device,
            lambda: sparsity.lists_of(sparsity.kinds_of(operands, classify), both_ways),
        )
    # Tensor objects of their own, since Dynamo marks them.
    lists = [BlockLists(*(tensor.detach() for tensor in each)) for each in lists]
    return operands._replace(blocks=lists[0]), lists[-1]


def _lists_key(operands: Operands, both_ways: bool) -> Hashable | None:
    """None unless the lists follow from numbers alone, and so cannot go stale, and are small."""
    assert operands.mask is not None and operands.sparsity is not None
    program, band, (batch, heads) = operands.mask.program, operands.sparsity.band, operands.q.shape[:2]
    if band is None or program.slots:
        return None
    tables = (batch if "b" in program.inputs else 1) * (heads if "h" in program.inputs else 1)
    return (
        (program, band, batch, heads, both_ways)
        if tables * math.prod(band.table_shape) <= blocks.MAX_CACHED_BLOCKS
        else None
    )


def _classify_compiled(lowest: Tensor, highest: Tensor, mask: Mod, pairs: sparsity.Pairs) -> Tensor:
    for tensor in (lowest, highest, pairs.b, pairs.h, pairs.queries, *_vectors(mask)):
        if tensor.ndim:
            maybe_mark_dynamic(tensor, 0)
    maybe_mark_dynamic(pairs.keys, (0, 1))
    kind = (lowest.device, _kind_of_mod(mask), len(pairs.b) == 1, len(pairs.h) == 1)
    return run_compiled(_fused_classify, kind, (lowest, highest, mask, pairs))


def _mark_lengths_dynamic(operands: Operands) -> None:
    """Only the batch size and the lengths vary. These tensor objects are ours, so the caller's stay unmarked."""
    for tensor in (operands.q, operands.k, operands.v):
        maybe_mark_dynamic(tensor, (0, 2))
    _mark_lists_dynamic(operands.blocks)
    for tensor in (*_vectors(operands.mask), *_vectors(operands.score)):
        maybe_mark_dynamic(tensor, 0)
    if operands.shifts is not None:
        maybe_mark_dynamic(operands.shifts.values, (0, 2))
    slopes = operands.scoring.slopes
    if slopes is not None and slopes.ndim > 1:
        maybe_mark_dynamic(slopes, 0 if slopes.ndim == 2 else 2)
    for per_query in (operands.lowest, operands.highest, operands.scoring.shift):
        if per_query is not None and per_query.ndim:
            maybe_mark_dynamic(per_query, 0)


def _vectors(mod: Mod | None) -> Iterator[Tensor]:
    if mod is not None:
        yield from (view for table in mod.tables for view in table.views)
        yield from mod.places or ()


def _with_fixed_tables(operands: Operands) -> Operands:
    """Inductor's CPU template writes invalid C++ for a mod that reads a tensor whose length varies."""
    operands = operands._replace(mask=_fixed_mod(operands.mask), score=_fixed_mod(operands.score))
    if not operands.lowest.ndim:
        return operands
    scoring = operands.scoring
    if scoring.slopes is not None and scoring.shift is not None:
        scoring = scoring._replace(slopes=_fixed(scoring.slopes), shift=_fixed(scoring.shift))
    return operands._replace(lowest=_fixed(operands.lowest), highest=_fixed(operands.highest), scoring=scoring)


def _fixed_mod(mod: Mod | None) -> Mod | None:
    if mod is None:
        return None
    tables = [table._replace(views=list(map(_fixed, table.views))) for table in mod.tables]
    return mod._replace(tables=tables, places=None if mod.places is None else Places(*map(_fixed, mod.places)))


def _fixed(tensor: Tensor) -> Tensor:
    length = tensor.shape[-1]
    return pad(tensor, (0, max(_SHORTEST_CPU_TABLE, 1 << (length - 1).bit_length()) - length))


def _mark_lists_dynamic(lists: BlockLists) -> None:
    for tensor in lists:
        maybe_mark_dynamic(tensor, (0, *range(2, tensor.ndim)))


def _kind(operands: Operands, options: KernelOptions) -> Hashable:
    q, k, v, scoring = operands.q, operands.k, operands.v, operands.scoring
    batch, heads, seq_q, _ = q.shape
    return (
        (q.device, q.dtype, heads, k.shape[1], operands.dim, operands.dim_v),
        (batch == 1, seq_q == 1, k.shape[2] == 1, q.is_cuda and seq_q < BLOCK),
        (k.stride(1) < k.stride(2), v.stride(1) < v.stride(2)),
        (scoring.scale is None, scoring.softcap is None, operands.sinks is None, operands.return_lse),
        (operands.shifts is None,),
        (operands.lowest.ndim, None if scoring.slopes is None else scoring.slopes.ndim),
        (_kind_of_mod(operands.mask), _kind_of_mod(operands.score), operands.blocks.partial_counts.shape[0] == 1),
        tuple(options.items()),
    )


def _kind_of_mod(mod: Mod | None) -> Hashable:
    return None if mod is None else (mod.program, mod.places is None, mod.wanted)


def _fused_classify(lowest: Tensor, highest: Tensor, mask: Mod, pairs: sparsity.Pairs) -> Tensor:
    require_dynamo()
    return sparsity.classify(lowest, highest, mask, pairs)


def _fused_forward(operands: Operands, options: KernelOptions) -> FlexResult:
    require_dynamo()
    return attend(operands, options)


def _fused_backward(operands: Operands, backward: BackwardOperands, options: KernelOptions) -> RawGradients:
    require_dynamo()
    return differentiate(operands, backward, options)


_SWITCHED_OFF = "variant 'flex_inductor' cannot run: torch.compile is switched off, and would run it unfused"
_COMPILED: dict[Hashable, Callable[..., Any]] = {}


def run_compiled(function: Any, kind: Hashable, arguments: tuple[Any, ...], deterministic: bool = False) -> Any:
    """`kind` is what PyTorch specialises on. Anything that it misses costs a recompilation, never a wrong result."""
    key = (function, kind, deterministic)
    if (compiled := _COMPILED.get(key)) is None:
        compiled = _COMPILED[key] = _compile_afresh(function, deterministic)
    try:
        return compiled(*arguments)
    except FailOnRecompileLimitHit:
        # Dynamo also recompiles for global state, such as the thread count, and the user may lower its limit.
        compiled = _COMPILED[key] = _compile_afresh(function, deterministic)
        return compiled(*arguments)


def require_dynamo() -> None:
    if not torch.compiler.is_dynamo_compiling():
        raise Unsupported(_SWITCHED_OFF)


def _compile_afresh(function: Any, deterministic: bool) -> Callable[..., Any]:
    """Dynamo limits the recompilations of a code object, so each kind gets its own copy of the code."""
    copy = types.FunctionType(function.__code__.replace(), function.__globals__)
    return torch.compile(
        copy, fullgraph=True, dynamic=False, options={"deterministic": True} if deterministic else None
    )
