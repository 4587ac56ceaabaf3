"""The tangents of the output and the lse, for every call that has a gradient, a bounded tile at a time.

The tangents of the inputs form a second Problem, which is then padded and divided exactly as the first.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from attnkern.problem import Problem, Result, Tangents
from attnkern.reference import key_indices, passes, varlen
from attnkern.reference.tiles import TILE_ROWS, Padding, QueryTile, grouped_matmul, parts_of, slices
from attnkern.semantics import dtypes
from attnkern.semantics.offsets import spans_of


def tangents_of(problem: Problem, tangents: Tangents) -> Result:
    q, k, v = (
        x.new_zeros(()).expand_as(x) if tangent is None else tangent
        for x, tangent in zip((problem.q, problem.k, problem.v), tangents[:3], strict=True)
    )
    sinks = q.new_zeros(problem.heads)
    if problem.sinks is not None and tangents.sinks is not None:
        sinks = tangents.sinks.masked_fill(problem.sinks == -math.inf, 0)  # A sink of -inf is no sink.
    twin = problem._replace(q=q, k=k, v=v, sinks=sinks, alibi_slopes=tangents.alibi_slopes, return_max_scores=False)
    if problem.is_empty:
        return passes.attend_to_nothing(twin)
    with dtypes.autocast_off(q.device.type):
        if problem.key_indices is not None:
            return _of_chosen_keys(problem, twin, tangents.captured)
        if not problem.is_packed:
            return _of_dense(problem, twin, tangents.captured)

        def of_batch(batch: varlen.Batch) -> varlen.BatchResult:
            (dense, padding, queries, _), (its_twin, *_) = (varlen.padded(x, spans, batch) for x in (problem, twin))
            return queries, _of_dense(dense, its_twin, tangents.captured, padding)

        spans, batches = varlen.plan_batches(problem, spans_of(problem))
        return varlen.assemble(twin, spans, map(of_batch, batches))


def _of_dense(problem: Problem, twin: Problem, captured: Sequence[Tensor], padding: Padding | None = None) -> Result:
    t_out, t_lse = problem.new_out(), problem.new_lse()
    for part, its_twin in zip(parts_of(problem, padding), parts_of(twin, padding), strict=True):
        for rows in slices(0, problem.seq_q, TILE_ROWS):
            both = _of_tile(QueryTile(part, rows), QueryTile(its_twin, rows), captured)
            t_out[part.batches, rows, part.heads], t_lse[part.batches, part.heads, rows] = both
    return Result(t_out, t_lse)


def _of_chosen_keys(problem: Problem, twin: Problem, captured: Sequence[Tensor]) -> Result:
    t_out, t_lse = problem.new_out(), problem.new_lse()
    for tile, its_twin in zip(key_indices.tiles_of(problem), key_indices.tiles_of(twin), strict=True):
        rows, row_lse = _of_tile(tile, its_twin, captured)
        tile.store(t_out, rows)
        tile.store(t_lse.mT[..., None], row_lse[:, None])
    return Result(t_out, t_lse)


def _of_tile(tile: QueryTile, twin: QueryTile, captured: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """It walks the keys twice: for the softmax and the output, and then for the tangents."""
    problem = tile.problem
    out, softmax = passes.weighted_mean(tile, lambda x, keys: grouped_matmul(x, tile.values(keys)), problem.dim_v)
    t_out, t_lse = torch.zeros_like(out), softmax.weights(passes.sink_logits(tile)) * passes.sink_logits(twin)
    for keys in tile.key_tiles():
        scores = tile.scores(keys)
        t_scores = grouped_matmul(twin.q, tile.keys(keys).mT).add_(grouped_matmul(tile.q, twin.keys(keys).mT))
        t_scores.mul_(problem.scale)
        if problem.softcap is not None:
            t_scores.mul_(passes.cap_slope(scores, problem.softcap))
        scores, t_scores = tile.capped_and_sloped(scores, keys), twin.sloped(t_scores, keys)
        if (mods := tile.mods(keys)) is not None:
            t_scores = mods.push_forward(scores, t_scores, captured)
        weights = softmax.weights(tile.modded_and_masked(scores, keys))
        # A weight of zero would not stop a NaN.
        t_weights = (weights * t_scores).masked_fill_(weights == 0, 0)
        t_lse += t_weights.sum(3, keepdim=True)
        if (factors := tile.dropout_factors(keys)) is not None:
            weights, t_weights = weights.mul_(factors), t_weights.mul_(factors)
        t_out += grouped_matmul(t_weights, tile.values(keys)) + grouped_matmul(weights, twin.values(keys))
    return t_out.sub_(t_lse * out).transpose(1, 2), t_lse.squeeze(3)
