"""Named barriers, which Gluon lacks: the hardware's 16 counters at which some threads wait and others only arrive."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

WARP = gl.constexpr(32)
WARPGROUP = gl.constexpr(128)

# The first barrier of each use. Triton numbers its own from 0: one for each consumer, and one for all roles.
TURNS = gl.constexpr(5)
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


@gluon.jit
def sync(barrier: gl.tensor, threads: gl.tensor) -> None:
    """Waits until `threads` threads, the callers among them, have reached the barrier."""
    gl.inline_asm_elementwise("bar.sync $1, $2;", "=r,r,r", [barrier, threads], gl.int32, is_pure=False, pack=1)


@gluon.jit
def arrive(barrier: gl.tensor, threads: gl.tensor) -> None:
    gl.inline_asm_elementwise("bar.arrive $1, $2;", "=r,r,r", [barrier, threads], gl.int32, is_pure=False, pack=1)


@gluon.jit
def take_turn(CONSUMER: gl.constexpr) -> None:
    """Ping-pong: consumers take turns to issue their products, so one's softmax runs under another's products."""
    sync(TURNS + CONSUMER, 2 * WARPGROUP)


@gluon.jit
def give_turn(CONSUMER: gl.constexpr) -> None:
    arrive(TURNS + CONSUMER, 2 * WARPGROUP)
