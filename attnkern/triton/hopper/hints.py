"""Steers the compiler, where it has no option for that."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def opaque(value: gl.tensor) -> gl.tensor:
    """The same int32. What follows from it is computed here: not before the loop, and not while compiling."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], gl.int32, is_pure=False, pack=1)
