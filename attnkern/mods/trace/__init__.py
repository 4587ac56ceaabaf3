"""From the callables and the bias of a call to its TracedMods."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkern._torch import is_fake, is_traced
from attnkern.mods.ir.program import Program
from attnkern.mods.ir.tape import Argument, Tracer, Untraceable, replayed
from attnkern.mods.ir.traced import FULL, PARTIAL, BlockGrid, DirectIndex, Opaque, TracedMods, UserMods
from attnkern.mods.lower import Trace, lowered
from attnkern.mods.lower.rows import LONGEST, Axis
from attnkern.mods.trace import opaque
from attnkern.mods.trace.modes import InsideMod

Mod = Callable[..., Any]
_PARAMETERS = {"mask_mod": "b, h, q_idx, kv_idx", "score_mod": "score, b, h, q_idx, kv_idx"}
_CHANGE_NOTHING = ("const bool True; return %0", "score float32; return %0", "score float64; return %0")


class _Traced(NamedTuple):
    program: Program | None = None
    # Of a mod without a Program:
    reason: str | None = None
    callable: Mod | None = None
    read: tuple[Tensor, ...] = ()
    indexed: tuple[DirectIndex, ...] = ()
    checks: tuple[Callable[[], None], ...] = ()


def trace(mods: UserMods, q: Tensor) -> TracedMods | None:
    """None if the mods change nothing. Raises TypeError or ValueError for one that is malformed."""
    bias, mask_mod, score_mod, grid, blocks = mods
    assert blocks is None
    keep, term = (bias, None) if bias is not None and bias.dtype == torch.bool else (None, bias)
    if keep is not None and grid is not None:
        # The bias decides in full blocks too, where mask_mod still must not.
        mask_mod = mask_mod if mask_mod is None or grid.chosen else _unless_full(mask_mod, grid)
        grid = grid._replace(kinds=grid.kinds.clamp(max=PARTIAL))
    tensors: list[Tensor] = []
    mask = _trace("mask_mod", mask_mod, keep, q, tensors)
    score = _trace("score_mod", score_mod, term, q, tensors)
    reasons = [traced.reason for traced in (mask, score) if traced.reason is not None]
    if reasons:
        learned = tuple(tensor for tensor in score.read if tensor.requires_grad)
        of_both = (mask.read + score.read, mask.indexed + score.indexed, mask.checks + score.checks)
        rest = Opaque("; ".join(reasons), mask.callable, score.callable, learned, *of_both)
    elif mask.program is None and score.program is None and grid is None:
        return None
    differentiable = () if score.program is None else score.program.slots
    readable = (
        placed(x if slot in differentiable or not x.requires_grad else x.detach(), q) for slot, x in enumerate(tensors)
    )
    return TracedMods(mask.program, score.program, tuple(readable), grid, opaque=rest if reasons else None)


def check_sizes(mods: TracedMods, ends: Mapping[str, int]) -> None:
    """`ends` has one more than the largest value of each input for which that is known."""
    for tensor in mods.tensors:
        if tensor.numel() == 0:
            raise ValueError(
                f"bias or a mod reads a tensor of shape {tuple(tensor.shape)}; expected at least one element"
            )
    for shape, axis, name in mods.direct_indices():
        if name in ends and _surely(shape[axis] < ends[name]) and shape[axis] != 1:
            raise ValueError(
                f"a mod indexes axis {axis} of a tensor of shape {tuple(shape)} by {name}; "
                f"expected a size of at least {ends[name]} there, or of 1"
            )


def _surely(condition: bool) -> bool:
    if not isinstance(condition, torch.SymBool):
        return bool(condition)  # a tensor under torch.jit.trace
    # This import loads sympy, which an eager call must not wait for.
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def score_dtype(q: Tensor) -> torch.dtype:
    return torch.float64 if q.dtype == torch.float64 else torch.float32


def new_tracer(q: Tensor, tensors: list[Tensor]) -> Tracer:
    return Tracer(q, tensors, _dtype_of)


def _trace(name: str, mod: Mod | None, bias: Tensor | None, q: Tensor, tensors: list[Tensor]) -> _Traced:
    if mod is None and bias is None:
        return _Traced()
    outcome = _lower(name, mod, bias, q, tensors)
    if isinstance(outcome, str):
        # It may need its constants to be real tensors, as `torch.tensor(2.0).log().item()` does.
        outcome = _lower(name, mod, bias, q, tensors, anchor=torch.empty((), device="cpu"))
    if isinstance(outcome, Program):
        if name == "mask_mod":
            _check_mask_dtype(outcome.steps[outcome.results[0]].dtype)
        return _Traced(None if outcome.text in _CHANGE_NOTHING else outcome)
    assert mod is not None
    frozen = _frozen(name, mod, q)
    reason = f"{name} uses {outcome}, which cannot be lowered into a kernel"
    watch = _probe(name, frozen, q)
    may_change = frozen is mod and torch.is_grad_enabled() and not (is_traced() or is_fake(q) or q.is_meta)
    checks = (opaque.change_detector(name, mod, _one_pair(name, q)),) if may_change else ()
    return _Traced(
        _trace(name, None, bias, q, tensors).program,
        reason,
        frozen,
        tuple(watch.read.values()),
        tuple(watch.indexed),
        checks,
    )


def _lower(
    name: str, mod: Mod | None, bias: Tensor | None, q: Tensor, tensors: list[Tensor], anchor: Tensor | None = None
) -> Program | str:
    """Without a Program, it names the obstacle and leaves `tensors` as they were."""
    known, tracer = len(tensors), new_tracer(q, tensors)
    try:
        result = tracer.encode(_record(name, mod, bias, tracer, anchor))
        outcome = _lowered(tracer, result, score_dtype(q) if name == "score_mod" else None)
    except Exception as error:
        # It may only have minded the proxies. If it fails on tensors too, the caller hears of that.
        outcome = error.operation if isinstance(error, Untraceable) else f"what torch.fx cannot trace ({error})"
    if isinstance(outcome, str):
        del tensors[known:]
    return outcome


def _record(name: str, mod: Mod | None, bias: Tensor | None, tracer: Tracer, anchor: Tensor | None) -> Any:
    score, b, h, q_idx, kv_idx, row = tracer.new_inputs()
    element = None
    if bias is not None:
        place = zip((b, h, row, kv_idx)[4 - bias.ndim :], bias.shape, strict=True)
        key = tuple(0 if size == 1 else index for index, size in place)
        element = tracer.create_proxy("", "__getitem__", (bias, key), {})
    if name == "score_mod" and element is not None:
        score = score + element.to(score_dtype(tracer.like))
    if mod is None:
        return score if name == "score_mod" else element
    with InsideMod(b if anchor is None else anchor):
        result = mod(score, b, h, q_idx, kv_idx) if name == "score_mod" else mod(b, h, q_idx, kv_idx)
    return result if name == "score_mod" or element is None else element & result


def _lowered(tracer: Tracer, result: Argument, dtype: torch.dtype | None) -> Program | str:
    recorded = Trace(
        tuple(tracer.tape), result, tracer.tensor_types(), score_dtype(tracer.like), torch.get_default_dtype()
    )
    while isinstance(outcome := lowered(recorded, dtype), Axis):
        size = tracer.tensors[outcome.slot].shape[outcome.number]
        # A compiler then guards on the size only if the row is unrolled.
        length = LONGEST + 1 if size > LONGEST else int(size)
        recorded = recorded._replace(row_lengths=(*recorded.row_lengths, (outcome, length)))
    return outcome


def _dtype_of(tracer: Tracer, position: int) -> torch.dtype:
    outcome = _lowered(tracer, position, None)
    if isinstance(outcome, str):
        raise Untraceable(outcome)
    return outcome.steps[outcome.results[0]].dtype


def _frozen(name: str, mod: Mod, q: Tensor) -> Mod:
    """A backward pass must get the mod as it is now, and a closure may change before then."""
    tracer = new_tracer(q, [])
    try:
        return replay_of(name, tracer, _record(name, mod, None, tracer, anchor=q))
    except Exception:
        return mod


def replay_of(name: str, tracer: Tracer, result: Any, *, keeps_symbols: bool = False) -> Mod:
    """Without `keeps_symbols` it holds each symbolic integer as a tensor."""
    encoded = tracer.encode(result)
    symbols = tracer.symbols if keeps_symbols else {}
    captured = tuple(symbols.get(slot, tensor) for slot, tensor in enumerate(tracer.tensors))
    return replayed(tuple(tracer.tape), encoded, captured, first=int(name == "mask_mod"))


def _one_pair(name: str, q: Tensor) -> list[Tensor]:
    """Inputs of a mod, each with an axis to map."""
    inputs = [q.new_zeros(1, dtype=score_dtype(q)), *[q.new_zeros(1, dtype=torch.int32) for _ in range(4)]]
    return inputs[name == "mask_mod" :]


def _probe(name: str, mod: Mod, q: Tensor) -> opaque.Watch:
    """Runs the mod on one pair, to check it and to learn what it reads."""
    watch = opaque.Watch()
    try:
        # With an axis to map, no input can be read on the host.
        result = torch.vmap(lambda *each: opaque.mapped(watch.around(mod), *each))(*_one_pair(name, q))
    except Exception as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(
            f"{name} raised {error!r}; expected a function of ({_PARAMETERS[name]}) that computes with "
            "tensors alone, with torch.where, & and | in place of if, and, or"
        ) from error
    if result.ndim != 1:
        raise ValueError(f"{name} returns shape {tuple(result.shape[1:])} for one pair; expected a single element")
    if name == "mask_mod":
        _check_mask_dtype(result.dtype)
    return watch


def _check_mask_dtype(dtype: torch.dtype) -> None:
    if dtype != torch.bool:
        raise TypeError(f"mask_mod returns {dtype}; expected torch.bool")


def placed(tensor: Tensor, q: Tensor) -> Tensor:
    if tensor.device != q.device:
        if not (tensor.is_cpu and tensor.ndim == 0):
            raise ValueError(f"a mod reads a tensor on device {tensor.device}; expected {q.device}, the device of q")
        # PyTorch lets such a tensor meet any other. A copy would wait for the device, where a fill does not.
        return q.new_empty((), dtype=tensor.dtype).fill_(tensor)
    if tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError(f"a mod reads a {'nested' if tensor.is_nested else tensor.layout} tensor; expected a dense one")
    return tensor


def _unless_full(mask_mod: Mod, grid: BlockGrid) -> Mod:
    return lambda b, h, q_idx, kv_idx: (grid.kind_of(b, h, q_idx, kv_idx) == FULL) | mask_mod(b, h, q_idx, kv_idx)
