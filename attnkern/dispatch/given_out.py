"""`out=`: a backend writes the caller's tensor itself where it can, and otherwise its output is copied there."""

import torch
from torch import Tensor

from attnkern import _torch, replay
from attnkern.backend import Backend
from attnkern.problem import Problem, Result


def with_out(problem: Problem, out: Tensor) -> Problem:
    """For a Problem whose mods are traced, since their tensors may want gradients too."""
    if problem.needs_gradient:
        raise ValueError("out is given, and an input requires grad; expected no out, or a call under torch.no_grad()")
    return problem._replace(out=out[None] if problem.is_packed else out)


def forward(backend: Backend, problem: Problem) -> Result:
    """It runs inside the op, since a compiler may hand that another tensor than the caller's."""
    if (out := problem.out) is None:
        return backend.forward(problem)
    is_direct = backend.can_write(problem) and not replay.asked(_overlaps_any, out, *_inputs(problem))
    result = backend.forward(problem if is_direct else problem._replace(out=None))
    if result.out is not out:
        out.copy_(result.out)
    # Autograd cannot see a kernel's writes, and may have saved the tensor for some other gradient.
    replay.as_one_step(torch.autograd.graph.increment_version, out)
    return result._replace(out=out)


def _inputs(problem: Problem) -> list[Tensor]:
    """Without the dropout seed, which is ours."""
    own = [field for field in problem._replace(out=None, dropout_seed=None) if isinstance(field, Tensor)]
    return own if problem.mods is None else [*own, *problem.mods.tensors]


def _overlaps_any(out: Tensor, *inputs: Tensor) -> bool:
    """Also true of tensors that only interleave. One program could overwrite what another has yet to read."""
    for tensor in inputs:
        if _torch.shares_storage(out, tensor) and out.data_ptr() < _end(tensor) and tensor.data_ptr() < _end(out):
            return True
    return False


def _end(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize
