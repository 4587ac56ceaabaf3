"""The offsets of packed sequences: their form, and their values where those can be read without waiting."""

import numbers
import os

import torch
from torch import Tensor

from attnkern.problem import Problem

CHECK_VARIABLE = "ATTNKERN_CHECK"


def check_offsets(name: str, offsets: object, q: Tensor) -> None:
    if not isinstance(offsets, Tensor):
        raise TypeError(f"{name} is a {type(offsets).__name__}; expected a torch.Tensor")
    if offsets.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} has dtype {offsets.dtype}; expected torch.int32 or torch.int64")
    if offsets.device != q.device:
        raise ValueError(f"{name} is on device {offsets.device}; expected {q.device}, the device of q")
    if offsets.ndim != 1 or offsets.shape[0] == 0:
        raise ValueError(f"{name} has shape {tuple(offsets.shape)}; expected [sequences + 1]")


def longest(name: str, value: int, tokens: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral | torch.SymInt):
        raise TypeError(f"{name} is {value!r}; expected an integer")
    if value < 0:
        raise ValueError(f"{name} is {value}; expected at least 0")
    return min(value if isinstance(value, torch.SymInt) else int(value), tokens)


def check_values(problem: Problem) -> None:
    """Does nothing where it would have to wait for a GPU unasked, or where the tensors have no values yet."""
    if problem.cu_seqlens_q is None or problem.cu_seqlens_k is None or torch.compiler.is_compiling():
        return
    if not (problem.q.is_cpu or os.environ.get(CHECK_VARIABLE) == "1") or _has_no_values(problem.cu_seqlens_q):
        return
    _check_side("q", problem.cu_seqlens_q.cpu(), problem.seq_q, problem.max_seqlen_q)
    _check_side("k", problem.cu_seqlens_k.cpu(), problem.seq_k, problem.max_seqlen_k)


def _has_no_values(tensor: Tensor) -> bool:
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
