"""A Problem as FlexAttention takes it: heads before tokens, few layouts, and every free number in a tensor."""

from typing import NamedTuple

import torch
from torch import Tensor

from attnkern.flex import constants
from attnkern.flex.blocks import Band, BlockLists
from attnkern.problem import Problem


class Operands(NamedTuple):
    q: Tensor  # [batch, heads, seq_q, padded dim]
    k: Tensor  # [batch, kv_heads, seq_k, padded dim]
    v: Tensor  # [batch, kv_heads, seq_k, padded dim_v]
    blocks: BlockLists
    lowest: Tensor  # the visible diagonals, as in Band
    highest: Tensor
    scale: Tensor | None  # None is the default scale, which needs no score mod
    softcap: Tensor | None
    slopes: Tensor | None  # [heads] or [batch, heads]
    first_position: Tensor | None  # of query 0 among the keys; given with the slopes
    sinks: Tensor | None
    dim: int  # before padding
    dim_v: int
    return_lse: bool

    @classmethod
    def of(cls, problem: Problem) -> "Operands":
        device, band, slopes = problem.q.device, Band.of(problem), problem.alibi_slopes
        if slopes is not None and (problem.batch == 1 or slopes.stride(0) == 0):
            slopes = slopes[0]
        shift = problem.seq_k - problem.seq_q
        default_scale = problem.scale == problem.dim**-0.5
        # Each tensor is detached into an object of its own: Dynamo recompiles when two inputs become the same one.
        return cls(
            # The output takes the layout of q, and must have its tokens outermost.
            q=_heads_first(problem.q, may_stay_head_major=False),
            k=_heads_first(problem.k, may_stay_head_major=True),
            v=_heads_first(problem.v, may_stay_head_major=True),
            blocks=constants.block_lists(band, device),
            lowest=constants.integer(band.lowest, device).detach(),
            highest=constants.integer(band.highest, device).detach(),
            scale=None if default_scale else constants.real(problem.scale, device).detach(),
            softcap=None if problem.softcap is None else constants.real(problem.softcap, device).detach(),
            slopes=None if slopes is None else _dense(slopes.float()).detach(),
            first_position=None if slopes is None else constants.integer(shift, device).detach(),
            sinks=None if problem.sinks is None else _dense(problem.sinks.float()).detach(),
            dim=problem.dim,
            dim_v=problem.dim_v,
            return_lse=problem.return_lse,
        )


def padded_dim(dim: int) -> int:
    """The GPU's matrix instructions need 16 columns, and its wide loads need rows of a multiple of 16 bytes."""
    return max(16, -(-dim // 8) * 8)


def _heads_first(tensor: Tensor, may_stay_head_major: bool) -> Tensor:
    """A dense `[batch, heads, seq, padded dim]` tensor, copied only if `tensor` is not dense already.

    Free strides would reach the kernel as symbols of unknown alignment, which costs it its wide loads.
    """
    batch, seq, heads, dim = tensor.shape
    if (width := padded_dim(dim)) != dim:
        tensor = torch.nn.functional.pad(tensor, (0, width - dim))
    if may_stay_head_major and not tensor.is_contiguous() and _is_dense(tensor.transpose(1, 2)):
        head_stride, token_stride = seq * width, width
    else:
        tensor = _dense(tensor)
        head_stride, token_stride = width, heads * width
    # Spelt out because an axis of size 1 may carry any stride; detached so that Dynamo ignores the base of the view.
    return tensor.as_strided((batch, heads, seq, width), (seq * heads * width, head_stride, token_stride, 1)).detach()


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.storage_offset() == 0


def _dense(tensor: Tensor) -> Tensor:
    return tensor if _is_dense(tensor) else tensor.clone(memory_format=torch.contiguous_format)
