"""The Triton and Gluon variants. Where Triton is not installed they still have names, and say so."""

import importlib.util
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy
import torch
from numpy.lib import NumpyVersion

from attnkern.ops import as_append_op, as_op
from attnkern.problem import Problem
from attnkern.variant import Variant

_INSTALLED = importlib.util.find_spec("triton") is not None
if _INSTALLED:
    import triton

    from attnkern.triton import fallback, gluon_failure, tma
    from attnkern.triton.card import INTERPRETED, card_of
    from attnkern.triton.kernels import KERNELS, run_append
    from attnkern.triton.requests import short_queries

    _NUMPY_BREAKS_INTERPRETER = triton.__version__.startswith("3.6.") and NumpyVersion(numpy.__version__) >= "2.4.0"


def _objections(name: str, problem: Problem) -> Iterator[str]:
    if not _INSTALLED:
        yield "Triton is not installed"
        return
    kernel, device = KERNELS[name], problem.q.device
    if INTERPRETED and kernel.sm90_gluon:
        yield "TRITON_INTERPRET is set, and the interpreter cannot run Gluon"
    elif INTERPRETED and _NUMPY_BREAKS_INTERPRETER:
        yield f"the interpreter of Triton 3.6 needs NumPy below 2.4, not {numpy.__version__}"
    if device.type == "cuda" and torch.version.hip is None:
        yield from kernel.card_objections(problem, card_of(device))
    elif kernel.sm90_gluon:
        if gluon_failure.reason is not None:
            yield gluon_failure.reason
        yield f"needs an NVIDIA sm_90 GPU, and the tensors are on {device}"
    elif not (INTERPRETED and device.type == "cpu"):
        yield f"needs an NVIDIA GPU, or CPU tensors with TRITON_INTERPRET=1, and the tensors are on {device}"
    yield from kernel.input_objections(problem)


def _has_few_queries(problem: Problem) -> bool:
    # Without a cache, `deterministic=True` keeps the kernel that the same call would get with gradients.
    if not _INSTALLED or problem.cu_seqlens_k is not None or (problem.deterministic and not problem.is_cached):
        return False
    is_few = problem.longest_q <= short_queries(problem)
    if not (torch.compiler.is_compiling() or isinstance(is_few, torch.SymBool)):
        return is_few
    # This import loads sympy, which an eager call must not wait for.
    from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

    # A guard costs a graph its range of lengths, which only a cache is worth.
    return guard_or_false(is_few) if problem.is_cached else statically_known_true(is_few)


def _has_unaligned_cache(problem: Problem) -> bool:
    """`hopper` would copy all of it."""
    if not (_INSTALLED and problem.is_cached) or _has_few_queries(problem):
        return False
    return not (tma.has_whole_rows(problem.k) and tma.has_whole_rows(problem.v))


_append = as_append_op("triton", lambda problem, new: run_append(problem, new), replays=True)


def _variant(name: str) -> Variant:
    forward = as_op(
        name,
        lambda problem: KERNELS[name].run_forward(problem),
        lambda problem, outcome: KERNELS[name].run_backward(problem, outcome),
        replays=True,
    )
    return Variant(name, forward, partial(_objections, name), default_on="cuda", append=_append)


def _hopper(op_name: str, *, is_named: bool) -> Variant:
    forward = as_op(
        op_name,
        lambda problem: fallback.run_forward(problem, is_named=is_named),
        lambda problem, outcome: fallback.run_backward(problem, outcome, is_named=is_named),
        replays=True,
    )
    return Variant("hopper", forward, partial(_objections, "hopper"), default_on="cuda", append=_append)


HOPPER = _hopper("hopper", is_named=True)
# It has ops of its own, since a graph keeps only the op and must still know whether it may fall back.
HOPPER_BY_DEFAULT = _hopper("hopper_or_triton", is_named=False)
TRITON = replace(_variant("triton"), leads=_has_unaligned_cache)
TRITON_TMA = _variant("triton_tma")
TRITON_PERSISTENT = _variant("triton_persistent")
TRITON_PERSISTENT_TMA = _variant("triton_persistent_tma")
SPLIT_KV = replace(_variant("split_kv"), leads=_has_few_queries)
