"""The tile schedule and the arguments of the kernel for wide heads."""

import math
from typing import Any

from torch import Tensor
from triton.experimental.gluon import language as gl

from attnkern.problem import Problem, Result
from attnkern.triton.block_sparse.host import listed_mods
from attnkern.triton.codegen.functions import mods_of
from attnkern.triton.common.load_store import Pointers
from attnkern.triton.common.primitives import encode_int
from attnkern.triton.hopper.descriptors import descriptors
from attnkern.triton.hopper.forward.launch import in_whole_copies
from attnkern.triton.hopper.mma import WARPGROUP_ROWS
from attnkern.triton.hopper.wide.kernel import hopper_wide_forward
from attnkern.triton.hopper.wide.key_indices import KeyIndices
from attnkern.triton.hopper.wide.params import BLOCK_N
from attnkern.triton.runtime.arguments import dropout_of, page_table_of, scoring_of
from attnkern.triton.runtime.launch import Card, Launch, Plan, register_limit
from attnkern.triton.runtime.tensors import block_width, column_parts, least_width, pointers_to, starts_with
from attnkern.triton.scheduler.host import SCHEDULE_PARAMETERS, schedule_tiles
from attnkern.triton.scheduler.layout import Kernel, layout_for
from attnkern.triton.split_kv.launch import combine_launches, short_launches

_ROWS, _KEYS = WARPGROUP_ROWS.value, BLOCK_N.value
# The columns of one MMA's result, and of one TMA copy.
_WIDEST = 256
# From so many waves of whole tiles on, the last one wastes less than splits would cost.
_ENOUGH_WAVES = 4
# The columns of Q, padded, beside which shared memory holds two stages of latent keys.
_LATENT_COLUMNS = 576
_KERNEL = Kernel(
    _ROWS,
    _KEYS,
    resident=1,
    enough=1,
    gang=4,
    least_blocks=2,
    overhead_blocks=2,
    start_blocks=3,
    combine_blocks=8,
    rounds_shares=True,
)


def plan(problem: Problem, card: Card) -> Plan[Result]:
    result = problem.new_result()
    launches = (_with_stream_k if _uses_stream_k(problem, card) else _with_whole_tiles)(problem, card, result)
    return Plan(launches, lambda: result)


def _uses_stream_k(problem: Problem, card: Card) -> bool:
    if problem.key_indices is not None:
        return True
    # Block lists know only whole tiles of one head, the combine kernel no dropout, and splits depend on the batch.
    if problem.has_mask or problem.dropout_p or problem.deterministic:
        return False
    tiles = problem.batch * problem.heads * math.ceil(problem.seq_q / _ROWS)
    return problem.is_cached or problem.longest_q < _ROWS or tiles < _ENOUGH_WAVES * card.sms


def _with_whole_tiles(problem: Problem, card: Card, result: Result) -> tuple[Launch, ...]:
    # Only the lists know what a tile costs under a mask, so each then has a program of its own.
    schedule = schedule_tiles(problem, _ROWS, card.sms, "singles" if problem.has_mask else "pairs")
    listed = listed_mods(problem, card, schedule, _ROWS, _KEYS)
    scheduled = {**schedule.arguments, "mods": listed.mods, "TILE_HEADS": 1, "STREAM_K": False}
    scheduled |= dict.fromkeys(("work", "indices", "sequences"))
    launch = _launch(problem, result, schedule.programs, scheduled)
    return *schedule.preparation, *listed.launches, launch, *short_launches(problem, card, result)


def _with_stream_k(problem: Problem, card: Card, result: Result) -> tuple[Launch, ...]:
    kernel = _KERNEL._replace(gathers=problem.is_cached)
    layout = layout_for(problem if problem.key_indices is None else _by_query(problem), card, kernel)
    chosen: dict[str, Any] = dict.fromkeys(("indices", "sequences"))
    if (indices := problem.key_indices) is not None:
        *outer, entry_stride = indices.stride()
        count, is_cached = encode_int(problem.chosen_keys), gl.constexpr(problem.is_cached)
        chosen["indices"] = KeyIndices._make((indices, *map(encode_int, outer), entry_stride, count, is_cached))
        chosen["sequences"] = layout_for(problem._replace(num_splits=1), card, kernel).work
    scheduled = {
        **chosen,
        **dict.fromkeys(SCHEDULE_PARAMETERS, 0),
        **{name: getattr(problem, name) for name in ("seq_q", "seq_k", "group", "left")},
        "right": problem.seq_q if problem.right is None else problem.right,
        "metadata": None,
        "mods": mods_of(problem),
        "work": layout.work,
        "TILE_HEADS": int(problem.group),
        "STREAM_K": True,
    }
    return _launch(problem, result, layout.programs, scheduled), *combine_launches(problem, card, result, layout)


def _by_query(problem: Problem) -> Problem:
    """What the scheduler shares out for chosen keys. Only its shapes mean anything."""
    tokens = problem.batch * problem.seq_q
    q = problem.q[:1, :1].expand(tokens, -1, -1, -1)
    k, v = (tensor[:1, :1].expand(tokens, problem.chosen_keys, -1, -1) for tensor in (problem.k, problem.v))
    num_splits = 1 if problem.dropout_p or problem.deterministic else problem.num_splits
    return Problem(q, k, v, None, None, None, None, problem.scale, None, False, num_splits=num_splits)


def _launch(problem: Problem, result: Result, programs: int, scheduled: dict[str, Any]) -> Launch:
    width = block_width(problem.dim_v, least_width(problem))
    arguments = {
        **_operands(problem, half=max(32, width // 2)),
        "table": page_table_of(problem),
        **result._asdict(),
        "out": pointers_to(result.out, _ROWS, width),
        "lse": result.lse if problem.return_lse else None,
        "out_heads": problem.heads,
        "scoring": scoring_of(problem),
        "dropout": dropout_of(problem),
        **scheduled,
        "CACHED": problem.is_cached,
        "PACKED": problem.is_packed,
        # fp8 waits in the producer's registers.
        "PRODUCER_REGISTERS": 112 if problem.k.itemsize == 1 and problem.mods is None else 96,
        "num_warps": 4,
        "maxnreg": register_limit(12),
    }
    return Launch(hopper_wide_forward, programs, arguments)


def _operands(problem: Problem, half: int) -> dict[str, Any]:
    q, k, v, qv = problem.q, problem.k, problem.v, problem.qv
    is_latent = qv is None and problem.dim_v == 2 * half and starts_with(k, v)
    if is_latent and 2 * half + sum(column_parts(problem.dim - 2 * half, 32)) <= _LATENT_COLUMNS:
        q, k, qv = q[..., 2 * half :], k[..., 2 * half :], q[..., : 2 * half]
    first, second = _key_widths(k.shape[3], has_stages=qv is not None)
    last = second or first
    is_in_line = problem.key_indices is None and (problem.page_table is None or k.shape[1] % _KEYS == 0)
    use_tma = is_in_line and k.itemsize == 2 and k.shape[3] > 0 and last[0] == first[0] <= _WIDEST
    sources = dict.fromkeys(("k_pool", "v_pool", "k", "k_tail", "v"))
    if problem.is_cached or not use_tma:
        sources |= {"k_pool": _pool(k), "v_pool": _pool(v)}
    if use_tma:
        is_packed = problem.cu_seqlens_k is not None
        sources |= descriptors("k", k, _KEYS, last, is_packed)
        sources["v"] = descriptors("v", v, _KEYS, (half,), is_packed)["v"]
    return {
        "q": _pool(q),
        "qv": None if qv is None else _pool(qv),
        **sources,
        "K_WIDTHS": first,
        "MORE_K_WIDTHS": second,
        "HALF": half,
    }


def _key_widths(dim: int, *, has_stages: bool) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
    """Of the parts of K's pipelines. With a single stage it has two, so that one fills while the other is read."""
    if has_stages or dim <= _WIDEST:
        return column_parts(dim, 32), None
    return (_WIDEST,), (block_width(dim - _WIDEST, 32),) if dim <= 2 * _WIDEST else column_parts(dim - _WIDEST, 64)


def _pool(tensor: Tensor) -> Pointers:
    return pointers_to(in_whole_copies(tensor), _ROWS, block_width(tensor.shape[3]))
