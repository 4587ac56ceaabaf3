"""Runs fp8 inputs and other output dtypes in float32.

FlexAttention takes q, k and v in one dtype, has no descales, and rounds its output to that dtype.
"""

import torch
from torch import Tensor

from attnkern import fp8
from attnkern.problem import Problem
from attnkern.spans import locate, repaired


def is_needed(problem: Problem) -> bool:
    return problem.k.dtype in fp8.DTYPES or problem.out_dtype is not None


def in_float32(problem: Problem) -> Problem:
    return problem._replace(
        q=_real(problem.q, problem.q_descale, problem.cu_seqlens_q),
        k=_real(problem.k, problem.k_descale, problem.cu_seqlens_k),
        v=_real(problem.v, problem.v_descale, problem.cu_seqlens_k),
        q_descale=None,
        k_descale=None,
        v_descale=None,
        out_dtype=None,
    )


def _real(tensor: Tensor, descale: Tensor | None, offsets: Tensor | None) -> Tensor:
    tensor = tensor.to(torch.float32, memory_format=torch.contiguous_format)
    if descale is None:
        return tensor
    if offsets is None:
        by_token = descale[:, None]
    else:
        starts, lengths, _ = repaired(offsets, tensor.shape[1])
        sequence, _ = locate(torch.arange(tensor.shape[1], device=tensor.device), starts, starts + lengths)
        by_token = descale[None, sequence]
    # Only fp8 has a descale, so this is a copy.
    tensor.unflatten(2, (descale.shape[1], -1)).mul_(by_token[..., None, None])
    return tensor
