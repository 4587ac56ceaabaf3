"""A call's options and mods as mods of FlexAttention, whose indices run over all the packed tokens."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attnkern._torch import zeros_and_scatter
from attnkern.flex import masks, scores
from attnkern.flex.backend import blocks
from attnkern.flex.backend.blocks import Places
from attnkern.flex.masks import MaskMod
from attnkern.flex.scores import ScoreMod
from attnkern.mods.ir.derivative import load_gradients, with_slope
from attnkern.mods.ir.program import Program, evaluate_with
from attnkern.mods.ir.traced import TracedMods

# Takes a score mod's arguments, then the gradient of its result, and gives that of its score.
Derivative = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


class Scoring(NamedTuple):
    scale: Tensor | None  # None is the default scale, which needs no score mod
    softcap: Tensor | None
    slopes: Tensor | None  # this and the shift are as in `scores.alibi`
    shift: Tensor | None


def kernel_scale(scoring: Scoring, dim: int) -> float:
    """What FlexAttention multiplies by before the score mod. It is compiled in."""
    return dim**-0.5 if scoring.scale is None else 1.0


def built_in_mod(scoring: Scoring) -> scores.ScoreMod:
    mods = []
    if scoring.scale is not None:
        mods.append(scores.scaled(scoring.scale))
    if scoring.softcap is not None:
        mods.append(scores.softcap(scoring.softcap))
    if scoring.slopes is not None and scoring.shift is not None:
        mods.append(scores.alibi(scoring.slopes, scoring.shift))
    return scores.chain(mods)


def derivative(scoring: Scoring) -> Derivative:
    """Written out, because autograd is switched off inside an op. ALiBi only adds, so it has no part here."""
    scale, cap = scoring.scale, scoring.softcap

    def d_score(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor, gradient: Tensor) -> Tensor:
        if cap is not None:
            tanh = torch.tanh((score if scale is None else score * scale) / cap)
            gradient = gradient * (1 - tanh * tanh)
        return gradient if scale is None else gradient * scale

    return d_score


class Table(NamedTuple):
    # The same elements, once for each load that gets a gradient: Inductor cannot add two gradients to one tensor.
    views: list[Tensor]
    sizes: list[Tensor]
    strides: list[Tensor]

    @classmethod
    def of(cls, tensor: Tensor, views: int = 1) -> "Table":
        # An axis of size 1 may carry any stride, even one beyond int32.
        steps = [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, steps, strict=True))
        flat = tensor.as_strided((span,), (1,))
        dtype = torch.int64 if max((span, *tensor.shape)) >= 2**31 else torch.int32
        sizes, strides = (
            [blocks.integer(number, tensor.device, dtype).detach() for number in numbers]
            for numbers in (tensor.shape, steps)
        )
        return cls([flat.detach() for _ in range(views)], sizes, strides)

    def offset(self, indices: Sequence[Tensor], zero: Tensor) -> Tensor:
        """A negative index counts from the end, and one that is still outside is clamped."""
        offset = zero
        for index, size, stride in zip(indices, self.sizes, self.strides, strict=True):
            offset = offset + torch.minimum(index + (index < 0) * size, size - 1).clamp(min=0) * stride
        return offset


def tables_of(program: Program, tensors: Sequence[Tensor], wanted: Sequence[int]) -> list[Table]:
    """One for each tensor; empty if the program does not load from it. A gradient is laid out like its Table."""
    tables = []
    for slot, tensor in enumerate(tensors):
        loads = sum(step.op == "load" and step.constant == slot for step in program.steps)
        if not loads:
            tables.append(Table([], [], []))
        elif slot in wanted:
            tables.append(Table.of(tensor.contiguous(), views=loads))
            # The unfused operator returns only the gradients that are asked for so.
            for view in tables[-1].views:
                view.requires_grad_()
        else:
            tables.append(Table.of(tensor))
    return tables


def loader(tables: Sequence[Table], zero: Tensor) -> Callable[[int, list[Tensor]], Tensor]:
    """For one evaluation of a program."""
    loads: dict[int, int] = collections.defaultdict(int)

    def load(slot: int, indices: list[Tensor]) -> Tensor:
        table = tables[slot]
        loads[slot] += 1
        return table.views[loads[slot] % len(table.views)][table.offset(indices, zero)]

    return load


# FlexAttention multiplies a logit by log2(e), and `finfo.min` would overflow. So below -2**126 they are compressed.
_COMPRESSION = 0.75 * 2.0**126


class Mod(NamedTuple):
    """A mask or a score function."""

    program: Program
    tables: list[Table]
    places: Places | None  # None unless packed
    wanted: tuple[int, ...]

    @classmethod
    def of(
        cls, program: Program | None, tensors: Sequence[Tensor], places: Places | None, wanted: tuple[int, ...] = ()
    ) -> "Mod | None":
        return None if program is None else cls(program, tables_of(program, tensors, wanted), places, wanted)


def mask_mod(lowest: Tensor, highest: Tensor, mask: Mod | None) -> MaskMod:
    """The band of the built-in options, and within it the caller's mask."""
    band = masks.band(lowest, highest)
    if mask is None:
        return band

    def both(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        (seen,) = _run(mask.program, mask.tables, _own_indices(mask.places, b, h, q_idx, kv_idx))
        return band(b, h, q_idx, kv_idx) & seen

    return both


def score_mod(built_in: ScoreMod, mod: Mod | None, shifts: Tensor | None) -> ScoreMod:
    """`shifts` are subtracted last, one from each row."""
    if mod is None and shifts is None:
        return built_in

    def all_steps(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        # FlexAttention traces a mod with a score in the dtype of q, though it runs it on float32.
        logit = score = built_in(score, b, h, q_idx, kv_idx).float()
        if mod is not None:
            (logit,) = _run(mod.program, mod.tables, _own_indices(mod.places, b, h, q_idx, kv_idx), score)
            # Never the score, but it gives its shape to a result that ignores it.
            logit = torch.where(score > math.inf, score, logit)
        # This also keeps a product from being fused with the subtraction, which must see the rounded logit.
        logit = torch.maximum(logit, logit * 0.25 - _COMPRESSION)
        return logit if shifts is None else logit - shifts[b, h, q_idx]

    return all_steps


def uncompressed(lse: Tensor) -> Tensor:
    restored = torch.minimum(lse, (lse + _COMPRESSION) * 4).clamp(min=torch.finfo(torch.float32).min)
    return torch.where(lse == -math.inf, lse, restored)


def gradients(mod: Mod, score: Tensor, indices: tuple[Tensor, ...], d_logit: Tensor) -> tuple[Tensor, list[Tensor]]:
    """That of the score which the built-in options made, and one for each of `learned_views`."""
    # Inductor's atomic addition needs an offset for every pair, even where they are all the same.
    zeros = (torch.minimum(indices[2], indices[3]) < 0).int()
    indices, score, d_logit = _own_indices(mod.places, *indices), score.float(), d_logit.float()

    def times(factor: Tensor) -> Tensor:
        # A hidden pair has a gradient of 0, and its factor may be NaN.
        return torch.where(d_logit == 0, 0.0, d_logit * factor.float())

    program, shares = load_gradients(mod.program, mod.wanted)
    results, sums = _run(program, mod.tables, indices, score) if shares else [], []
    for share in shares:
        table = mod.tables[share.slot]
        offset = table.offset([results[index] for index in share.indices], zeros)
        sums.append(zeros_and_scatter(list(table.views[0].shape), [offset], times(results[share.factor])))
    return times(_run(with_slope(mod.program), mod.tables, indices, score)[1]), sums


def learned_views(mod: Mod | None) -> list[Tensor]:
    """For each load that adds to a gradient, a view that is its alone."""
    if mod is None:
        return []
    remaining = {slot: iter(mod.tables[slot].views) for slot in mod.wanted}
    return [next(remaining[share.slot]) for share in load_gradients(mod.program, mod.wanted)[1]]


def summed(mods: TracedMods, d_views: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The gradient of each wanted tensor, from those of `learned_views`."""
    shares = () if mods.score is None else load_gradients(mods.score, mods.wanted)[1]
    sums = []
    for slot in mods.wanted:
        tensor = mods.tensors[slot]
        parts = [part.view(tensor.shape) for share, part in zip(shares, d_views, strict=True) if share.slot == slot]
        sums.append(sum(parts[1:], parts[0]) if parts else tensor.new_zeros(tensor.shape))
    return tuple(sums)


def _run(
    program: Program, tables: list[Table], indices: tuple[Tensor, ...], score: Tensor | None = None
) -> list[Tensor]:
    b, h, q_idx, kv_idx = indices
    inputs = {"b": b, "h": h, "q_idx": q_idx, "kv_idx": kv_idx, "row": q_idx}
    if score is not None:
        inputs["score"] = score
    return evaluate_with(program, loader(tables, torch.zeros_like(b)), inputs)


def _own_indices(places: Places | None, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> tuple[Tensor, ...]:
    """As int32, and counted within the query's sequence."""
    if places is not None:
        b, q_idx, kv_idx = places.sequence[q_idx], places.row[q_idx], kv_idx - places.first_key[q_idx]
    # Inductor's CPU template traces int32 indices and passes int64 ones, so a plain cast would be traced away.
    return tuple(index.long().int() for index in (b, h, q_idx, kv_idx))
