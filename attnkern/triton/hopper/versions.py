"""Gluon is experimental and renames things. Every difference between Triton versions is settled here."""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_HOISTS_AND_SPILLS = gl.constexpr(not triton.__version__.startswith("3.6."))


@gluon.jit
def not_hoisted(value: gl.tensor) -> gl.tensor:
    """The same int32. From 3.7 on, Triton would compute what follows from it outside the loop, and then spill that."""
    if _HOISTS_AND_SPILLS:
        value = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], gl.int32, is_pure=False, pack=1)
    return value
