"""Steers the compiler, where it has no option for that."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkern.triton._compat import HOISTS_AND_SPILLS, gluon_names

_names = gluon_names()
tma_load, tma_add, copy_to_shared = _names.tma_load, _names.tma_add, _names.copy_to_shared
meet, reinterpret = _names.sync_role, _names.reinterpret


@gluon.jit
def opaque(value: gl.tensor) -> gl.tensor:
    """The same int32. What follows from it is computed here: not before the loop, and not while compiling."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], gl.int32, is_pure=False, pack=1)


@gluon.jit
def not_hoisted(value: gl.tensor) -> gl.tensor:
    """The same int32, for the versions of Triton that would compute what follows from it outside the loop."""
    return opaque(value) if HOISTS_AND_SPILLS else value
