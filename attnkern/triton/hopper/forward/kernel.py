"""The Hopper forward kernel, which lays out shared memory and hands out the roles, and its launcher."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from attnkern.problem import Problem
from attnkern.triton import tuning
from attnkern.triton.card import Card
from attnkern.triton.dealing import SIZE_PARAMETERS, deal_tiles
from attnkern.triton.device.dropout import Dropout
from attnkern.triton.device.schedule import Schedule
from attnkern.triton.device.scoring import Scoring
from attnkern.triton.hopper.barriers import K_FREE, Q_FREE, V_FREE
from attnkern.triton.hopper.descriptors import descriptors, parts
from attnkern.triton.hopper.forward.consumer import consume
from attnkern.triton.hopper.forward.producer import produce
from attnkern.triton.hopper.forward.work import Work
from attnkern.triton.hopper.products import WARPGROUP_ROWS
from attnkern.triton.hopper.ring import allocate_ring
from attnkern.triton.hopper.stores import Target
from attnkern.triton.launch import Launch, Plan, dropout_of, register_limit, scoring_of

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
    dropout: "Dropout | None",
    heads: gl.tensor,
    all_heads: gl.tensor,
    tiles_per_head: gl.tensor,
    pairs: gl.tensor,
    sorted_heads: gl.tensor,
    seq_q: gl.tensor,
    seq_k: gl.tensor,
    directory: "gl.tensor | None",
    group: gl.tensor,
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
            q=allocate_ring(parts(q, q_tail), SLOTS=CONSUMERS, READERS=1, FIRST_FREE=Q_FREE),
            k=allocate_ring(parts(k, k_tail), SLOTS=STAGES, READERS=CONSUMERS, FIRST_FREE=K_FREE),
            v=allocate_ring(parts(v, v_tail), SLOTS=STAGES, READERS=CONSUMERS, FIRST_FREE=V_FREE),
            out=Target(out, seq_q, heads, DIM_V),
            lse=lse,
            scoring=scoring,
            dropout=dropout,
            schedule=Schedule(heads, all_heads, tiles_per_head, pairs, sorted_heads, seq_q, seq_k, directory),
            group=group,
            left=left,
            right=right,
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


def plan(problem: Problem, card: Card) -> Plan[tuple[Tensor, Tensor]]:
    settings = tuning.hopper_settings(problem)
    deal = deal_tiles(problem, settings.consumers * WARPGROUP_ROWS.value, card.multiprocessors, "pairs")
    out, lse = problem.new_out(), problem.new_lse()
    arguments = {
        **descriptors("q", problem.q, WARPGROUP_ROWS.value, problem.dim, problem.is_packed),
        **descriptors("k", problem.k, settings.keys, problem.dim, problem.is_packed),
        **descriptors("v", problem.v, settings.keys, problem.dim_v, problem.is_packed),
        "out": out,
        "lse": lse,
        "scoring": scoring_of(problem),
        "dropout": dropout_of(problem),
        **deal.arguments,
        "DIM_V": problem.dim_v,
        "KEYS": settings.keys,
        "CONSUMERS": settings.consumers,
        "QUERIES_IN_REGISTERS": settings.queries_in_registers,
        "num_warps": 4,
        "maxnreg": register_limit(4 * (settings.consumers + 1)),  # the producer counts as a whole warpgroup
    }
    return Plan((*deal.preparation, Launch(hopper_forward, deal.programs, arguments)), lambda: (out, lse))
