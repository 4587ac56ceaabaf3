"""What Gluon lacks or has renamed: named barriers, and ways to steer the compiler.

A named barrier is one of the hardware's 16 counters, at which some threads wait and others only arrive.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkern.triton._compat import HOISTS_AND_SPILLS, gluon_names

_names = gluon_names()
tma_load, tma_store, tma_add = _names.tma_load, _names.tma_store, _names.tma_add
copy_to_shared, sync_role, reinterpret = _names.copy_to_shared, _names.sync_role, _names.reinterpret


@gluon.jit
def opaque(value: gl.tensor) -> gl.tensor:
    """The same int32. What follows from it is computed here: not before the loop, and not while compiling."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], gl.int32, is_pure=False, pack=1)


@gluon.jit
def not_hoisted(value: gl.tensor) -> gl.tensor:
    """The same int32, for the versions of Triton that would compute what follows from it outside the loop."""
    return opaque(value) if HOISTS_AND_SPILLS else value


WARP = gl.constexpr(32)
WARPGROUP = gl.constexpr(128)

# The first barrier of each use. Triton numbers its own from 0: one for each consumer, and one for all roles.
PING_PONG = gl.constexpr(5)
Q_FREE = gl.constexpr(8)
# Forward only.
K_FREE = gl.constexpr(12)
V_FREE = gl.constexpr(14)
# Backward only.
TILE_K_FREE = gl.constexpr(3)
TILE_V_FREE = gl.constexpr(4)
NUMBER_FREE = gl.constexpr(7)
D_OUT_FREE = gl.constexpr(10)
DQ_FULL = gl.constexpr(12)
DQ_FREE = gl.constexpr(14)
# Wide heads only.
WEIGHTS_FULL = gl.constexpr(5)
WEIGHTS_READ = gl.constexpr(6)
WIDE_Q_FREE = gl.constexpr(7)
WIDE_K_FREE = gl.constexpr(8)
WIDE_V_FREE = gl.constexpr(10)


@gluon.jit
def sync(barrier: gl.tensor, threads: gl.tensor) -> None:
    """Waits until `threads` threads, the callers among them, have reached the barrier."""
    gl.inline_asm_elementwise("bar.sync $1, $2;", "=r,r,r", [barrier, threads], gl.int32, is_pure=False, pack=1)


@gluon.jit
def arrive(barrier: gl.tensor, threads: gl.tensor) -> None:
    gl.inline_asm_elementwise("bar.arrive $1, $2;", "=r,r,r", [barrier, threads], gl.int32, is_pure=False, pack=1)


@gluon.jit
def ping_pong_wait(CONSUMER: gl.constexpr) -> None:
    """Ping-pong: consumers take turns to issue their MMAs, so one's softmax runs under another's MMAs."""
    sync(PING_PONG + CONSUMER, 2 * WARPGROUP)


@gluon.jit
def ping_pong_signal(CONSUMER: gl.constexpr) -> None:
    arrive(PING_PONG + CONSUMER, 2 * WARPGROUP)


@gluon.jit
def any_above(values: gl.tensor, bounds: gl.tensor) -> gl.tensor:
    """Within each warp, where a thread holds two values. Gluon would reduce over all warps, in shared memory."""
    # An assembly's result is a tensor if its input is. So a second one reads the predicate, in the scope of the first.
    COMPARE: gl.constexpr = "{ .reg .pred above; setp.gt.f32 above, $2, $4; setp.gt.or.f32 above, $3, $5, above;"
    gl.inline_asm_elementwise(COMPARE, "=r,=r,f,f,f,f", [values, bounds], gl.int32, is_pure=False, pack=2)
    return gl.inline_asm_elementwise("vote.sync.any.pred $0, above, -1; }", "=b", [], gl.int1, is_pure=False, pack=1)
