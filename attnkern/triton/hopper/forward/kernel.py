"""The Hopper forward kernel, which lays out shared memory and hands out the roles, and its launcher."""

import functools

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from attnkern.problem import Problem
from attnkern.triton import tma, tuning
from attnkern.triton.card import Card
from attnkern.triton.device.masking import Band
from attnkern.triton.device.schedule import Schedule
from attnkern.triton.device.scoring import Scoring
from attnkern.triton.hopper.barriers import K_FREE, Q_FREE, V_FREE
from attnkern.triton.hopper.forward.consumer import consume
from attnkern.triton.hopper.forward.producer import produce
from attnkern.triton.hopper.forward.work import Work
from attnkern.triton.hopper.products import WARPGROUP_ROWS
from attnkern.triton.hopper.ring import allocate_ring
from attnkern.triton.launch import SIZE_PARAMETERS, Launch, block_width, deal_tiles, register_limit, scoring_of

# Blocks of K, and of V, in shared memory. A third is no faster where it fits, and needs two more named barriers.
STAGES = gl.constexpr(2)


@gluon.jit(do_not_specialize=SIZE_PARAMETERS)
def hopper_forward(
    q: gl.tensor,
    q_tail: "gl.tensor | None",
    k: gl.tensor,
    k_tail: "gl.tensor | None",
    v: gl.tensor,
    v_tail: "gl.tensor | None",
    out: gl.tensor,
    lse: gl.tensor,
    scoring: Scoring,
    heads: gl.tensor,
    all_heads: gl.tensor,
    tiles_per_head: gl.tensor,
    pairs: gl.tensor,
    sorted_heads: gl.tensor,
    group: gl.tensor,
    seq_q: gl.tensor,
    seq_k: gl.tensor,
    left: "gl.tensor | None",
    right: gl.tensor,
    DIM_V: gl.constexpr,
    KEYS: gl.constexpr,
    CONSUMERS: gl.constexpr,
    QUERIES_IN_REGISTERS: gl.constexpr,
) -> None:
    # Not assigned to a name first: Triton would turn its constants into run-time values.
    _run_roles(
        Work(
            q=allocate_ring(_parts(q, q_tail), SLOTS=CONSUMERS, READERS=1, FIRST_FREE=Q_FREE),
            k=allocate_ring(_parts(k, k_tail), SLOTS=STAGES, READERS=CONSUMERS, FIRST_FREE=K_FREE),
            v=allocate_ring(_parts(v, v_tail), SLOTS=STAGES, READERS=CONSUMERS, FIRST_FREE=V_FREE),
            out=out,
            lse=lse,
            scoring=scoring,
            schedule=Schedule(heads, all_heads, tiles_per_head, pairs, sorted_heads),
            band=Band(seq_q, seq_k, left, right),
            group=group,
            dim_v=DIM_V,
            keys=KEYS,
            consumers=CONSUMERS,
            queries_in_registers=QUERIES_IN_REGISTERS,
        )
    )


@gluon.jit
def _run_roles(work: Work) -> None:
    fence_async_shared()
    # The first role runs on the launched warps and keeps the registers that the others leave.
    if work.consumers == 2:
        gl.warp_specialize(
            [(consume, (work, 0)), (consume, (work, 1)), (produce, (work,))],
            worker_num_warps=[4, 1],
            worker_num_regs=[240, 24],
        )
    else:
        gl.warp_specialize(
            [(consume, (work, 0)), (consume, (work, 1)), (consume, (work, 2)), (produce, (work,))],
            worker_num_warps=[4, 4, 1],
            worker_num_regs=[160, 160, 32],
        )


@gluon.jit
def _parts(main: gl.tensor, tail: "gl.tensor | None") -> gl.tuple:
    return (main,) if tail is None else (main, tail)


def plan(problem: Problem, card: Card) -> Launch:
    settings = tuning.hopper_settings(problem)
    programs, sizes = deal_tiles(
        problem, settings.consumers * WARPGROUP_ROWS.value, card.multiprocessors, persistent=True
    )
    out, lse = problem.new_out(), problem.new_lse()
    arguments = {
        **_descriptors("q", problem.q, WARPGROUP_ROWS.value),
        **_descriptors("k", problem.k, settings.keys),
        **_descriptors("v", problem.v, settings.keys),
        "out": out,
        "lse": lse,
        "scoring": scoring_of(problem),
        **sizes,
        "DIM_V": problem.dim_v,
        "KEYS": settings.keys,
        "CONSUMERS": settings.consumers,
        "QUERIES_IN_REGISTERS": settings.queries_in_registers,
        "num_warps": 4,
        "maxnreg": register_limit(4 * (settings.consumers + 1)),  # the producer counts as a whole warpgroup
    }
    return Launch(hopper_forward, programs, arguments, out, lse)


def _descriptors(name: str, tensor: Tensor, rows: int) -> dict[str, TensorDescriptor | None]:
    """The kernel's two arguments for one tensor. Triton cannot launch with descriptors inside a tuple."""
    tensor = tma.readable(tensor)
    shape, strides = tma.shape_and_strides(tensor)
    main, *tail = (
        TensorDescriptor(tensor, shape, strides, [1, 1, rows, width], _layout(width)) for width in _widths(shape[3])
    )
    return {name: main, f"{name}_tail": tail[0] if tail else None}


@functools.cache
def _widths(dim: int) -> tuple[int, ...]:
    """The one or two powers of two that cover a head dim with the least padding."""
    main = block_width(dim) // 2
    tail = block_width(dim - main)
    return (main, tail) if main >= 64 and tail < main else (2 * main,)


@functools.cache
def _layout(width: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=min(128, 2 * width), element_bitwidth=16, rank=4)
