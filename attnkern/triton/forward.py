"""The portable forward kernel and its launcher. Pointers or TMA, and persistent or not, are compile-time switches."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from attnkern.problem import Problem
from attnkern.triton import tma, tuning
from attnkern.triton.card import Card
from attnkern.triton.device.masking import Band, key_blocks, mask, position
from attnkern.triton.device.schedule import Schedule, numbered_tile, step_count, tile_at
from attnkern.triton.device.scoring import Scoring, adjust, load_slope
from attnkern.triton.device.softmax import finish, raise_top, weigh
from attnkern.triton.device.tiles import Pointers, Source, load_tile, store_tile
from attnkern.triton.launch import SIZE_PARAMETERS, Launch, block_width, deal_tiles, register_limit, scoring_of


@triton.jit(do_not_specialize=SIZE_PARAMETERS)
def portable_forward(
    q: "Source",
    k: "Source",
    v: "Source",
    out: "Source",
    lse: tl.tensor,
    scoring: Scoring,
    heads: tl.tensor,
    all_heads: tl.tensor,
    tiles_per_head: tl.tensor,
    pairs: tl.tensor,
    sorted_heads: tl.tensor,
    group: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    left: "tl.tensor | None",
    right: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIM_V: tl.constexpr,
    PERSISTENT: tl.constexpr,
) -> None:
    schedule = Schedule(heads, all_heads, tiles_per_head, pairs, sorted_heads)
    band = Band(seq_q, seq_k, left, right)
    down, across = tl.arange(0, ROWS), tl.arange(0, KEYS)
    for step in range(step_count(schedule) if PERSISTENT else 1):
        batch, head, row = (
            tile_at(schedule, step, ROWS) if PERSISTENT else numbered_tile(schedule, tl.program_id(0), ROWS)
        )
        kv_head = head // group
        slope = load_slope(scoring, batch, head)
        queries = load_tile(q, batch, head, row, seq_q)
        top = tl.full([ROWS], float("-inf"), tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        acc = tl.zeros([ROWS, DIM_V], tl.float32)
        first, end = key_blocks(band, row, ROWS, KEYS)
        for key in range(first * KEYS, end * KEYS, KEYS):
            # "ieee" matters only to float32 inputs, which Triton would otherwise round to TF32.
            scores = tl.dot(queries, load_tile(k, batch, kv_head, key, seq_k).T, input_precision="ieee")
            scores = adjust(scores, scoring, slope, position(band, row) - key, down, across)
            scores = mask(scores, band, row, key, down, across)
            top, exponent, decay = raise_top(scores, top, scoring.unit)
            weights = weigh(scores, exponent)
            total = total * decay + tl.sum(weights, 1)
            values = load_tile(v, batch, kv_head, key, seq_k)
            acc = tl.dot(weights.to(values.dtype), values, acc * decay[:, None], input_precision="ieee")
        factor, row_lse = finish(top, total, scoring, head)
        store_tile(out, batch, head, row, seq_q, (acc * factor[:, None]).to(queries.dtype))
        tl.store(lse + (batch.to(tl.int64) * heads + head) * seq_q + row + down, row_lse, down < seq_q - row)


def plan(problem: Problem, card: Card, *, use_tma: bool, persistent: bool) -> Launch:
    settings = tuning.portable_settings(problem, card, persistent=persistent)
    resident = card.multiprocessors * settings.resident
    programs, sizes = deal_tiles(problem, settings.rows, resident, persistent=persistent)
    out, lse = tma.writable_out(problem) if use_tma else problem.new_out(), problem.new_lse()
    source = _descriptor if use_tma else _pointers
    arguments = {
        "q": source(problem.q, settings.rows),
        "k": source(problem.k, settings.keys),
        "v": source(problem.v, settings.keys),
        "out": source(out, settings.rows),
        "lse": lse,
        "scoring": scoring_of(problem),
        **sizes,
        "ROWS": settings.rows,
        "KEYS": settings.keys,
        "DIM_V": block_width(problem.dim_v),
        "PERSISTENT": persistent,
        "num_warps": settings.warps,
        "num_stages": settings.stages,
        "maxnreg": register_limit(settings.resident * settings.warps) if persistent else None,
    }
    return Launch(portable_forward, programs, arguments, out, lse)


def _descriptor(tensor: Tensor, rows: int) -> TensorDescriptor:
    tensor = tma.readable(tensor)
    return TensorDescriptor(tensor, *tma.shape_and_strides(tensor), [1, 1, rows, block_width(tensor.shape[3])])


def _pointers(tensor: Tensor, rows: int) -> Pointers:
    batch_stride, row_stride, head_stride, dim_stride = tensor.stride()
    multiple = 8 if (batch_stride | row_stride | head_stride) % 8 == 0 else 1
    constants = map(tl.constexpr, (tensor.shape[3], multiple, rows, block_width(tensor.shape[3])))
    return Pointers(tensor, batch_stride, row_stride, head_stride, dim_stride, *constants)
