"""Checks of what tensors hold, where that can be read without waiting for a GPU."""

import os

import torch
from torch import Tensor

from attnkern.problem import Problem

CHECK_VARIABLE = "ATTNKERN_CHECK"


def check_values(problem: Problem) -> None:
    """Does nothing where it would have to wait for a GPU unasked, or where a tracer or vmap hides the values."""
    if problem.cu_seqlens_q is None or problem.cu_seqlens_k is None or torch.compiler.is_compiling():
        return
    if not (problem.q.is_cpu or os.environ.get(CHECK_VARIABLE) == "1") or _is_unreadable(problem.cu_seqlens_q):
        return
    _check_side("q", problem.cu_seqlens_q.cpu(), problem.seq_q, problem.max_seqlen_q)
    _check_side("k", problem.cu_seqlens_k.cpu(), problem.seq_k, problem.max_seqlen_k)


def _is_unreadable(tensor: Tensor) -> bool:
    under_make_fx = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    if under_make_fx or torch._C._are_functorch_transforms_active():
        return True
    capturing = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    return capturing or tensor.is_meta or torch._subclasses.fake_tensor.is_fake(tensor)


def _check_side(side: str, offsets: Tensor, tokens: int, most: int) -> None:
    name, lengths = f"cu_seqlens_{side}", offsets.diff()
    if (at := _first((offsets < 0) | (offsets > tokens))) is not None:
        raise ValueError(f"{name} has {offsets[at]} at index {at}; expected 0 to {tokens}, the tokens in {side}")
    if (at := _first(lengths < 0)) is not None:
        raise ValueError(f"{name} falls from {offsets[at]} to {offsets[at + 1]} at index {at + 1}; expected it to rise")
    if (at := _first(lengths > most)) is not None:
        raise ValueError(f"max_seqlen_{side} is {most}; expected at least {lengths[at]}, the length of sequence {at}")


def _first(flags: Tensor) -> int | None:
    return int(flags.nonzero()[0]) if flags.any() else None
