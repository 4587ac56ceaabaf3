"""Gluon is experimental and renames things. Every difference between Triton versions is settled here."""

from typing import Any

import triton
from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

from attnkern.triton.hopper.hints import opaque

tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
copy_to_shared = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
meet = getattr(gl, "barrier", None) or gl.thread_barrier  # all the threads of one role
_HOISTS_AND_SPILLS = gl.constexpr(not triton.__version__.startswith("3.6."))


@builtin
def _unnamed_tma_add(descriptor: Any, corner: Any, source: Any, _semantic: Any = None) -> None:
    """Before 3.8 the compiler has this operation, but Gluon has no name for it."""
    coordinates = _semantic._convert_to_ir_values(corner, require_i64=False)
    kind = ir.DESCRIPTOR_REDUCE_KIND.ADD
    _semantic.builder.create_async_tma_reduce(kind, descriptor.handle, coordinates, source.handle)


tma_add = getattr(tma, "async_atomic_add", _unnamed_tma_add)
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret


@gluon.jit
def not_hoisted(value: gl.tensor) -> gl.tensor:
    """The same int32. From 3.7 on, Triton would compute what follows from it outside the loop, and then spill that."""
    return opaque(value) if _HOISTS_AND_SPILLS else value
