"""The gradient of a bias, which is that of the scores, straight from the registers of the backward kernel."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkern.problem import Gradients, Problem
from attnkern.triton.codegen.dense import added_bias
from attnkern.triton.common.primitives import decode_int, encode_int
from attnkern.triton.common.sequences import Sequence, divide
from attnkern.triton.hopper.intrinsics import opaque
from attnkern.triton.runtime.gradients import scales_of
from attnkern.triton.runtime.launch import Launch, Plan

# The gradient itself; float32 sums in blocks, as `_place` orders them; float32 sums for a bias with one row.
STORED, SUMMED, SUMMED_ROW = map(tl.constexpr, range(3))
_SIDE = tl.constexpr(64)


class BiasGradient(NamedTuple):
    base: gl.tensor
    # Encoded, and counted in planes of queries and keys. They are 0 along an axis that is summed.
    batch_stride: gl.tensor
    head_stride: gl.tensor
    gain: gl.tensor  # undoes the early scale
    form: gl.constexpr


@gluon.jit
def send_bias_gradient(
    target: BiasGradient, d_scores: gl.tensor, sequence: Sequence, head: gl.tensor, row: gl.tensor, key: gl.tensor
) -> None:
    """Of a block whose keys run down."""
    seq_q, seq_k = sequence.queries.length, sequence.keys.length
    plane = (sequence.number * decode_int(target.batch_stride) + head * decode_int(target.head_stride)).to(gl.int64)
    down = gl.arange(0, _SIDE, gl.SliceLayout(1, d_scores.type.layout))
    across = gl.arange(0, _SIDE, gl.SliceLayout(0, d_scores.type.layout))
    if target.form == SUMMED:
        if key < seq_k:
            block = (plane * gl.cdiv(seq_q, _SIDE) + row // _SIDE) * gl.cdiv(seq_k, _SIDE) + key // _SIDE
            _add_in_fours(target.base + block * (_SIDE * _SIDE) + _place(down[:, None], across[None, :]), d_scores)
    elif target.form == SUMMED_ROW:
        sums = gl.sum(d_scores, 1) * target.gain
        gl.atomic_add(target.base + plane * seq_k + key + down, sums, down < seq_k - key, sem="relaxed")
    else:
        corner = target.base + (plane * seq_q + row) * seq_k + key
        addresses = (corner + down)[:, None] + (across.to(gl.int64) * opaque(seq_k))[None, :]
        inside = (down < seq_k - key)[:, None] & (across < seq_q - row)[None, :]
        gl.store(addresses, (d_scores * target.gain).to(target.base.dtype.element_ty), inside)


@triton.jit
def _place(key: tl.tensor, query: tl.tensor) -> tl.tensor:
    """Within a block of sums. A thread's four numbers are neighbours, and a warp's fill four whole cache lines."""
    return (key // 16 * 1024 + key % 8 * 16 + key // 8 % 2 * 2) + (query // 8 * 128 + query // 2 % 4 * 4 + query % 2)


@gluon.jit
def _add_in_fours(addresses: gl.tensor, terms: gl.tensor) -> None:
    ADD: gl.constexpr = "red.relaxed.gpu.global.add.v4.f32 [$4], {$8, $9, $10, $11};"
    operands = [addresses.to(gl.int64), terms]
    gl.inline_asm_elementwise(ADD, "=r,=r,=r,=r,l,l,l,l,f,f,f,f", operands, gl.int32, is_pure=False, pack=4)


@triton.jit(do_not_specialize=("seq_q",))
def finish_bias_gradient(
    gradient: tl.tensor, sums: tl.tensor, gain: tl.tensor, seq_q: tl.tensor, seq_k: tl.tensor
) -> None:
    rest, key_block = divide(tl.program_id(0), tl.cdiv(seq_k, _SIDE))
    plane, row_block = divide(rest, tl.cdiv(seq_q, _SIDE))
    block = tl.load(sums + tl.program_id(0).to(tl.int64) * (_SIDE * _SIDE) + tl.arange(0, _SIDE * _SIDE))
    narrow = (block * gain).to(gradient.dtype.element_ty)
    # The inverse of `_place`.
    values = narrow.reshape(4, 8, 8, 4, 2, 2).permute(1, 3, 5, 0, 4, 2).reshape(_SIDE, _SIDE)
    rows, keys = row_block * _SIDE + tl.arange(0, _SIDE)[:, None], key_block * _SIDE + tl.arange(0, _SIDE)[None, :]
    tl.store(gradient + (plane.to(tl.int64) * seq_q + rows) * seq_k + keys, values, (rows < seq_q) & (keys < seq_k))


class GradientPlan(NamedTuple):
    target: BiasGradient
    launches: tuple[Launch, ...]
    collect: Callable[[], Tensor]

    def after(self, plan: Plan[Gradients]) -> Plan[Gradients]:
        return Plan((*plan.launches, *self.launches), lambda: plan.collect()._replace(captured=(self.collect(),)))


def learned_bias(problem: Problem) -> Tensor | None:
    """With four axes. None if no gradient is wanted, or if it is left to `portable/mod_gradients.py`."""
    found = added_bias(problem)
    # A soft cap comes between the bias and the scores whose gradient the kernel has.
    if found is None or problem.mods is None or problem.mods.wanted != found[:1] or problem.softcap is not None:
        return None
    return None if problem.deterministic and _is_summed(problem, found[1]) else found[1]


def _is_summed(problem: Problem, bias: Tensor) -> bool:
    return tuple(bias.shape[:3]) != (problem.batch, problem.heads, problem.seq_q)


def plan_gradient(problem: Problem, *, skips_blocks: bool) -> GradientPlan | None:
    if problem.mods is None or (bias := learned_bias(problem)) is None:
        return None
    batch, heads, seq_q, seq_k = bias.shape
    shape, gain = problem.mods.tensors[problem.mods.wanted[0]].shape, 1 / (scales_of(problem).early or 1.0)
    numbers = (encode_int(heads if batch > 1 else 0), encode_int(int(heads > 1)), gain)
    if not _is_summed(problem, bias):
        is_whole = not skips_blocks and problem.left is None and problem.right is None
        gradient = (bias.new_empty if is_whole else bias.new_zeros)(shape)
        return GradientPlan(BiasGradient(gradient, *numbers, STORED), (), lambda: gradient)
    if seq_q == 1:
        sums = bias.new_zeros(shape, dtype=torch.float32)
        return GradientPlan(BiasGradient(sums, *numbers, SUMMED_ROW), (), lambda: sums.to(bias.dtype))
    blocks = batch * heads * math.ceil(seq_q / _SIDE.value) * math.ceil(seq_k / _SIDE.value)
    sums, gradient = bias.new_zeros(blocks * _SIDE.value**2, dtype=torch.float32), bias.new_empty(shape)
    arguments = {"gradient": gradient, "sums": sums, "gain": gain, "seq_q": seq_q, "seq_k": seq_k, "num_warps": 4}
    finish = Launch(finish_bias_gradient, blocks, arguments)
    return GradientPlan(BiasGradient(sums, *numbers, SUMMED), (finish,), lambda: gradient)
