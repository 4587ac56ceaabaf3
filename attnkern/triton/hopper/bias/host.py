"""Takes a bias out of its Program where a Hopper kernel can load it by TMA, and makes the arguments for that."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from attnkern.mods.ir.traced import BlockGrid, TracedMods
from attnkern.problem import ALIGNMENT, Problem
from attnkern.triton.codegen.dense import dense_mod
from attnkern.triton.common.primitives import encode_int
from attnkern.triton.hopper.bias.device import BiasOptions
from attnkern.triton.hopper.bias.scan import scan_bias
from attnkern.triton.hopper.descriptors import descriptor_of
from attnkern.triton.hopper.mma import WARPGROUP_ROWS
from attnkern.triton.runtime import tensors
from attnkern.triton.runtime.arguments import score_unit
from attnkern.triton.runtime.launch import Launch

_BOX_ALIGNMENT = 128
# On fewer blocks of keys, two more launches cost more than a mask can save.
_LEAST_SCANNED_KEYS = 257
_COPIED_BLOCK = (32, 128)


class DenseBias(NamedTuple):
    """A bias that is the only mod of its call."""

    tensor: Tensor  # with four axes, none of them expanded. A boolean one is viewed as bytes
    scale: float
    rest: Problem  # what is left for the kernel to do

    @classmethod
    def of(cls, problem: Problem) -> "DenseBias | None":
        if (tensor := dense_mod(problem)) is None or problem.k.itemsize != 2:
            return None
        if problem.softcap is not None or problem.alibi_slopes is not None:
            return None
        if problem.q_descale is not None or problem.k_descale is not None:
            return None
        if not problem.has_mask:
            rest = problem._replace(mods=None, scale=1.0)
            if tensor.dtype not in (torch.float16, torch.bfloat16, torch.float32):
                return None
        elif score_unit(problem) == problem.scale:
            tensor, rest = tensor.view(torch.uint8), problem._replace(mods=None)
        else:
            return None
        tensor = tensor[tuple(slice(1 if stride == 0 else None) for stride in tensor.stride()[:3])]
        # A copy of rows that overlap could be far larger than they are.
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return cls(tensor, problem.scale, rest) if tensor.numel() <= span else None

    def options(self, *, by_head: bool) -> BiasOptions:
        batch, heads, rows, _ = self.tensor.shape
        is_shared = batch == 1 and heads > 1 and rows > 1
        return BiasOptions(self.scale, encode_int(self.rest.batch if by_head and is_shared else 1))


def box_of(bias: DenseBias, keys: int) -> tuple[int, int]:
    """What TMA loads for a consumer that has so many keys. A single row may need padding."""
    if bias.tensor.shape[2] == 1:
        return 1, max(keys, _BOX_ALIGNMENT // bias.tensor.itemsize)
    return WARPGROUP_ROWS.value, keys


class Loaded(NamedTuple):
    """A call as the kernel sees it."""

    problem: Problem  # A grid in it marks as partial the blocks in which the bias is read
    descriptor: TensorDescriptor | None = None
    launches: tuple[Launch, ...] = ()


def loaded(problem: Problem, bias: DenseBias | None, rows: int, keys: int, box_keys: int) -> Loaded:
    """For blocks of `rows` queries and `keys` keys, of which a consumer has 64 and `box_keys`."""
    if bias is None:
        return Loaded(problem)
    tensor, rest, launches = bias.tensor, bias.rest, []
    batch, heads, own_rows, seq_k = tensor.shape
    copy = None if tensors.can_address(tensor) else tensor.new_empty((batch, heads, own_rows, seq_k + -seq_k % 16))
    if _is_scanned(bias):
        blocks = (math.ceil(rest.seq_q / rows), math.ceil(seq_k / keys))
        kinds = tensor.new_empty((batch, heads, *blocks), dtype=torch.int8)
        rest = rest._replace(mods=TracedMods(grid=BlockGrid(kinds, rows, keys)))
        launches.append(_scan(rest, tensor, kinds, copy if own_rows > 1 else None, rest.seq_q, (rows, keys)))
    if copy is not None and (own_rows == 1 or not launches):
        launches.append(_scan(rest, tensor, None, copy, own_rows, _COPIED_BLOCK))
    source, box = tensor if copy is None else copy, [1, 1, *box_of(bias, box_keys)]
    strides = [ALIGNMENT if source.shape[axis] == 1 else source.stride(axis) for axis in range(3)]
    descriptor = descriptor_of(source, list(tensor.shape), [*strides, 1], box, swizzle=128 if own_rows > 1 else 0)
    return Loaded(rest, descriptor, tuple(launches))


def _is_scanned(bias: DenseBias) -> bool:
    """Floats that differ by head are seldom a mask, and reading them twice would cost too much."""
    is_mask = bias.tensor.dtype == torch.uint8 or bias.tensor.shape[1] < bias.rest.heads
    return is_mask and bias.rest.seq_k >= _LEAST_SCANNED_KEYS


def _scan(
    problem: Problem, tensor: Tensor, kinds: Tensor | None, copy: Tensor | None, seq_q: int, block: tuple[int, int]
) -> Launch:
    batch, heads, _, seq_k = tensor.shape
    strides = [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    vector = ALIGNMENT // tensor.itemsize
    arguments = {
        "bias": tensor,
        "kinds": kinds,
        "copy": copy,
        **dict(zip(("batch_stride", "head_stride", "row_stride", "key_stride"), strides, strict=True)),
        "copy_width": 0 if copy is None else copy.shape[3],
        "heads": heads,
        "seq_q": seq_q,
        "seq_k": seq_k,
        "left": problem.left,
        "right": problem.seq_q if problem.right is None else problem.right,
        "ROWS": block[0],
        "KEYS": block[1],
        "MULTIPLE": vector if math.gcd(seq_k, *strides[:3]) % vector == 0 else 1,
        "num_warps": 8,
    }
    return Launch(scan_bias, batch * heads * math.ceil(seq_q / block[0]) * math.ceil(seq_k / block[1]), arguments)
