"""The gradients of captured tensors and of a bias, from a kernel of their own that follows any backward pass.

Many programs add to one element. With `deterministic=True` they add integers, whose sum does not depend on their
order; a first launch finds the scale at which those cannot overflow.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnkern.mods.ir.derivative import load_gradients
from attnkern.mods.ir.traced import TracedMods
from attnkern.problem import Gradients, Outcome, Problem
from attnkern.triton.block_sparse.device import block_at, listed_blocks
from attnkern.triton.block_sparse.host import listed_mods
from attnkern.triton.codegen.functions import lower, share_function
from attnkern.triton.common.dropout import Dropout, kept, stream_of
from attnkern.triton.common.load_store import Pointers, load_tile
from attnkern.triton.common.mask import Band, position
from attnkern.triton.common.mma import qk_mma
from attnkern.triton.common.mods import KernelMods, Site, tile_pairs
from attnkern.triton.common.scoring import Scoring, adjust, load_slope
from attnkern.triton.common.sequences import Tile, first_statistic
from attnkern.triton.common.softmax_backward import RowTerms, Scales, delta_of, load_row_terms, weigh_again
from attnkern.triton.config import tables
from attnkern.triton.portable.streaming import streamed_delta_factors, streamed_mma
from attnkern.triton.runtime.arguments import dropout_of, scoring_of
from attnkern.triton.runtime.gradients import scales_of
from attnkern.triton.runtime.launch import Card, Launch, Plan
from attnkern.triton.runtime.tensors import source_of
from attnkern.triton.scheduler.device import Schedule, is_spare, tile_at
from attnkern.triton.scheduler.host import SIZE_PARAMETERS, schedule_tiles

_INTEGER_BITS = 62
_WIDE_STEP = 64


class Sums(NamedTuple):
    """Where the shares of a block are added, and what they are made from."""

    gradients: tl.tuple
    peaks: tl.tuple | None
    units: tl.tensor
    weights: tl.tensor
    d_logits: tl.tensor
    finds_peaks: tl.constexpr


@triton.jit(do_not_specialize=SIZE_PARAMETERS)
def captured_gradients(
    q: Pointers,
    k: Pointers,
    v: Pointers,
    out: Pointers,
    d_out: Pointers,
    stats: tl.tensor,
    d_lse: "tl.tensor | None",
    sums: tl.tuple,  # the gradient of each wanted tensor
    peaks: "tl.tuple | None",  # and the most that one block adds to that in all. None unless the sums are integers
    units: tl.tensor,  # how many of them a peak is
    scales: Scales,
    scoring: Scoring,
    dropout: "Dropout | None",
    mods: KernelMods,
    heads: tl.tensor,
    all_heads: tl.tensor,
    tiles_per_head: tl.tensor,
    pairs: tl.tensor,
    sorted_heads: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    metadata: "tl.tensor | None",
    group: tl.tensor,
    left: "tl.tensor | None",
    right: tl.tensor,
    SHARES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    FINDS_PEAKS: tl.constexpr,
    STEP: tl.constexpr,  # columns of a wide head at a time. None takes whole rows
) -> None:
    schedule = Schedule(heads, all_heads, tiles_per_head, pairs, sorted_heads, seq_q, seq_k, metadata)
    if is_spare(schedule):
        return
    down, across = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    tile = tile_at(schedule, 0, BLOCK_M, PERSISTENT=False)
    sequence, head, row = tile
    band = Band(sequence.queries.length, sequence.keys.length, left, right)
    slope, stream = load_slope(scoring, sequence, head), stream_of(dropout, sequence.number, head)
    if STEP is None:
        queries, d_outputs = load_tile(q, sequence.queries, head, row), load_tile(d_out, sequence.queries, head, row)
    index, inside = first_statistic(sequence.queries, head, heads, seq_q) + row + down, down < band.seq_q - row
    own = load_row_terms(stats, index, inside, scoring.unit)
    if STEP is None:
        outputs = load_tile(out, sequence.queries, head, row)
    else:
        outputs, d_outputs = streamed_delta_factors(out, d_out, tile, v.dim, BLOCK_M, STEP)
    delta, _ = delta_of(outputs, d_outputs, own, scales, d_lse, index, inside, tile)
    by_row = RowTerms(own.row_max[:, None], own.offset[:, None])
    first, end = listed_blocks(mods, sequence, head, band, row, BLOCK_M, BLOCK_N)
    for entry in range(first, end):
        block, clauses = block_at(mods, tl.cast(entry, tl.int32))
        key, site = block * BLOCK_N, Site(sequence, head, clauses)
        if STEP is None:
            qk = qk_mma(queries, load_tile(k, sequence.keys, head // group, key))
            d_weights = qk_mma(d_outputs, load_tile(v, sequence.keys, head // group, key))
        else:
            qk = streamed_mma(q, k, tile, head // group, key, q.dim, BLOCK_M, BLOCK_N, STEP)
            d_weights = streamed_mma(d_out, v, tile, head // group, key, v.dim, BLOCK_M, BLOCK_N, STEP)
        weights, _sensitivity = weigh_again(qk, by_row, scoring, slope, band, row, key, down, across, mods, site, True)
        if dropout is not None:
            is_kept = kept(dropout, stream, (row + down)[:, None], (key + across)[None, :])
            d_weights = tl.where(is_kept, d_weights * dropout.gain, 0.0)
        d_logits = weights * (d_weights - delta[:, None])
        add_shares(SHARES, qk, Sums(sums, peaks, units, weights, d_logits, FINDS_PEAKS), tile, band, key, scoring, mods)


@triton.jit
def add_shares(
    SHARES: tl.constexpr,
    qk: tl.tensor,
    sums: Sums,
    tile: Tile,
    band: Band,
    key: tl.tensor,
    scoring: Scoring,
    mods: KernelMods,
) -> None:
    """All those of a block."""
    sequence, head, row = tile
    down, across = tl.arange(0, qk.shape[0]), tl.arange(0, qk.shape[1])
    scores = adjust(qk, scoring, 1.0, load_slope(scoring, sequence, head), position(band, row) - key, down, across)
    SHARES(scores, tile_pairs(mods, sequence, head, row, key, down, across), mods.captured, add_share, sums)


@triton.jit
def add_share(sums: Sums, TENSOR: tl.constexpr, factors: tl.tensor, places: tl.tensor) -> None:
    terms = _sum_to_shape(tl.where(sums.weights == 0, 0.0, sums.d_logits * factors.to(tl.float32)), places)
    if sums.peaks is None:
        _add(sums.gradients[TENSOR] + places, terms)
    elif sums.finds_peaks:
        # As integers, magnitudes keep their order and NaN is the largest.
        total = tl.abs(tl.sum(tl.abs(terms))).to(tl.int32, bitcast=True)
        tl.atomic_max(sums.peaks[TENSOR], total, sem="relaxed")
    else:
        peak = tl.load(sums.peaks[TENSOR]).to(tl.float32, bitcast=True).to(tl.float64)
        whole = tl.floor(terms.to(tl.float64) * (sums.units / peak) + 0.5)
        _add(sums.gradients[TENSOR] + places, tl.where(whole == whole, whole, 0.0).to(tl.int64))


@triton.jit
def _sum_to_shape(terms: tl.tensor, places: tl.tensor) -> tl.tensor:
    """Over the axes along which the place stays the same."""
    for axis in tl.static_range(2):
        if _is_constant_along(places.shape, axis):
            terms = tl.sum(terms, axis, keep_dims=True)
    return terms


@triton.constexpr_function
def _is_constant_along(shape: tuple[int, ...], axis: int) -> bool:
    return len(shape) == 0 or shape[axis] == 1


@triton.jit
def _add(addresses: tl.tensor, terms: tl.tensor) -> None:
    addresses, terms = tl.broadcast(addresses, terms)
    if len(terms.shape) == 2:
        # Triton cannot tell that a clamped index runs along the keys, and would give each thread of a warp its own row.
        addresses, terms = addresses.reshape(terms.numel), terms.reshape(terms.numel)
    tl.atomic_add(addresses, terms, terms != 0, sem="relaxed")


def units_for(terms: int) -> float:
    """How many units the largest of so many terms can be, if their sum is to fit an int64."""
    return 2.0 ** (_INTEGER_BITS - int(terms).bit_length())


class CapturedSums:
    """The gradients of the wanted tensors, while a kernel adds the shares of so many blocks to them."""

    def __init__(self, problem: Problem, blocks: int) -> None:
        self._problem, self._mods = problem, problem.mods or TracedMods()
        score, wanted, zeros = self._mods.score, self._mods.wanted, problem.q.new_zeros
        shares = len(load_gradients(score, wanted)[1]) if score is not None and wanted else 0
        self.has_shares, self._units = shares > 0, units_for(blocks * shares) if shares else 1.0
        self._tensors = [self._mods.tensors[slot] for slot in wanted]
        dtype = torch.int64 if problem.deterministic else torch.float32
        self._sums = tuple(zeros(tensor.shape, dtype=dtype) for tensor in self._tensors)
        self._peaks = tuple(zeros((), dtype=torch.int32) for _ in wanted) if problem.deterministic else None

    def arguments(self, rows: int = 0, keys: int = 0) -> dict[str, Any]:
        """For blocks as `lower` takes them."""
        if not self.has_shares:
            return {"sums": None, "peaks": None, "units": 1.0, "SHARES": None}
        function = share_function(self._mods.score, self._mods.wanted, lower(self._problem, rows, keys).context)
        return {"sums": self._sums, "peaks": self._peaks, "units": self._units, "SHARES": function}

    def collect(self) -> tuple[Tensor, ...]:
        totals = self._sums
        if self._peaks is not None:
            both = zip(totals, self._peaks, strict=True)
            totals = tuple(total.float().div_(self._units).mul_(peak.view(torch.float32)) for total, peak in both)
        return tuple(total.to(tensor.dtype) for total, tensor in zip(totals, self._tensors, strict=True))


def with_captured_gradients(plan: Plan[Gradients], problem: Problem, outcome: Outcome, card: Card) -> Plan[Gradients]:
    """A backward pass, followed by what it takes to fill `Gradients.captured`."""
    if problem.mods is None or not problem.mods.wanted:
        return plan
    own = _plan(problem, outcome, card)
    return Plan((*plan.launches, *own.launches), lambda: plan.collect()._replace(captured=own.collect()))


def _plan(problem: Problem, outcome: Outcome, card: Card) -> Plan[tuple[Tensor, ...]]:
    settings = tables.captured_gradient_settings(problem, card)
    rows, keys = settings.rows, settings.keys
    schedule = schedule_tiles(problem, rows, card.sms * settings.resident, "singles")
    sums = CapturedSums(problem, schedule.tiles * math.ceil(problem.seq_k / keys))
    if not sums.has_shares:
        return Plan((), sums.collect)
    listed = listed_mods(problem, card, schedule, rows, keys)
    step = _WIDE_STEP if tables.is_wide(problem) or tables.is_sliced(problem) else None
    source = partial(source_of, use_tma=False, is_packed=problem.is_packed, width=step)
    arguments = {
        "q": source(problem.q, rows),
        "k": source(problem.k, keys),
        "v": source(problem.v, keys),
        "out": source(outcome.out, rows),
        "d_out": source(outcome.d_out, rows),
        "stats": outcome.stats,
        "d_lse": outcome.d_lse,
        **sums.arguments(rows, keys),
        "scales": scales_of(problem)._replace(early=None),
        "scoring": scoring_of(problem),
        "dropout": dropout_of(problem),
        "mods": listed.mods,
        **schedule.arguments,
        "BLOCK_M": rows,
        "BLOCK_N": keys,
        "STEP": step,
        "num_warps": settings.warps,
        "num_stages": settings.stages,
    }
    passes = (True, False) if problem.deterministic else (False,)
    launches = (Launch(captured_gradients, schedule.programs, {**arguments, "FINDS_PEAKS": finds}) for finds in passes)
    return Plan((*schedule.preparation, *listed.launches, *launches), sums.collect)
