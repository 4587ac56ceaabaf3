"""Both passes over a dense batch, by the online softmax.

The backward pass reads neither the saved output nor any statistics, because both were rounded. Each tile of queries
walks its keys twice: for the softmax and the mean gradient of its weights, and then for the gradients.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attnkern.problem import Gradients, Problem, Result
from attnkern.reference.mods import differentiated
from attnkern.reference.paged_kv import Pool
from attnkern.reference.tiles import TILE_ROWS, Padding, QueryTile, grouped_matmul, parts_of, slices, working_dtype


class Softmax(NamedTuple):
    """Each field is `[batch, heads, rows, 1]`. Their sum, the lse, would lose `row_sum` beside a huge `row_max`."""

    row_max: Tensor  # the largest logit; -inf in a row that has none
    row_sum: Tensor  # the sum of exp(logit - row_max); 1 in a row that has none
    key_max: Tensor  # the largest logit but for the sink

    def weights(self, logits: Tensor) -> Tensor:
        """In place."""
        return logits.sub_(_finite(self.row_max)).exp_().div_(self.row_sum)

    def stats(self) -> Tensor:
        return torch.cat((self.row_max, self.row_sum.masked_fill(self.row_max == -math.inf, 0)), 3)


def sink_logits(tile: QueryTile) -> Tensor:
    """For each row; -inf where there is no sink. Never +inf, which could not be subtracted from itself."""
    logits = tile.q.new_full((*tile.q.shape[:3], 1), -math.inf)
    if tile.problem.sinks is not None:
        logits.copy_(tile.problem.sinks[:, None, None]).clamp_(max=torch.finfo(tile.dtype).max)
    return logits


def weighted_mean(
    tile: QueryTile, weighted_sum: Callable[[Tensor, slice], Tensor], width: int
) -> tuple[Tensor, Softmax]:
    """`weighted_sum(weights, keys)` gives `[batch, heads, rows, width]`, and may overwrite the weights."""
    # The sink is the first logit that every row meets. With none, its weight vanishes at the first key.
    row_max = sink_logits(tile)
    row_sum, key_max = torch.ones_like(row_max), torch.full_like(row_max, -math.inf)
    accumulated = row_max.new_zeros((*row_max.shape[:3], width))
    for keys in tile.key_tiles():
        logits = tile.to_logits(tile.scores(keys), keys)
        key_max = torch.maximum(key_max, logits.amax(3, keepdim=True))
        old_max, row_max = row_max, torch.maximum(row_max, key_max)
        finite_max = _finite(row_max)
        weights, rescale = logits.sub_(finite_max).exp_(), (old_max - finite_max).exp_()
        row_sum.mul_(rescale).add_(weights.sum(3, keepdim=True))
        if (factors := tile.dropout_factors(keys)) is not None:
            weights.mul_(factors)
        accumulated.mul_(rescale).add_(weighted_sum(weights, keys))
    row_sum.masked_fill_(row_sum == 0, 1)
    return accumulated.div_(row_sum), Softmax(row_max, row_sum, key_max)


def _finite(row_max: Tensor) -> Tensor:
    return row_max.masked_fill(row_max == -math.inf, 0)


def attend_dense(problem: Problem, padding: Padding | None = None, pool: Pool | None = None) -> Result:
    out, lse, stats, max_scores = result = problem.new_result()
    for part in parts_of(problem, padding, pool):
        for rows in slices(0, problem.seq_q, TILE_ROWS):
            out[part.batches, rows, part.heads], row_lse, softmax = attend_tile(QueryTile(part, rows))
            lse[part.batches, part.heads, rows] = row_lse
            if stats is not None:
                stats[part.batches, part.heads, rows] = softmax.stats()
            if max_scores is not None:
                max_scores[part.batches, part.heads, rows] = softmax.key_max.squeeze(3)
    return result


def attend_tile(tile: QueryTile) -> tuple[Tensor, Tensor, Softmax]:
    dim_v, sinks = tile.problem.dim_v, tile.problem.sinks
    out, softmax = weighted_mean(tile, lambda weights, keys: grouped_matmul(weights, tile.values(keys)), dim_v)
    lse = (softmax.row_max + softmax.row_sum.log()).squeeze(3)
    if sinks is not None:
        lse = torch.maximum(lse, sinks[:, None])  # the softmax clamped an infinite sink
    return tile.descaled(out, tile.problem.v_descale).transpose(1, 2), lse, softmax


class TokenGradients(NamedTuple):
    """Gradients, with that of the sinks still apart for each query."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor  # [batch, seq_q, heads], in the working dtype

    def summed(self, problem: Problem, captured_sums: Sequence[Tensor]) -> Gradients:
        sinks = None
        if problem.sinks is not None:
            # A sink of -inf is no sink, even in a row that has nothing else.
            sinks = self.sinks.sum((0, 1)).masked_fill(problem.sinks == -math.inf, 0).to(problem.sinks.dtype)
        captured = (summed.to(x.dtype) for summed, x in zip(captured_sums, differentiated(problem.mods), strict=True))
        return Gradients(self.q, self.k, self.v, sinks, tuple(captured))


def differentiate_dense(
    problem: Problem,
    d_out: Tensor,
    d_lse: Tensor | None,
    captured_sums: Sequence[Tensor],
    padding: Padding | None = None,
) -> TokenGradients:
    dtype = working_dtype(problem)
    d_q, d_k, d_v = problem.new_gradients()[:3]
    d_sinks = d_q.new_empty(d_q.shape[:3], dtype=dtype)
    d_lse = d_sinks.new_zeros(()).expand_as(d_sinks) if d_lse is None else d_lse.mT
    for part in parts_of(problem, padding):
        key_sums = [x.new_zeros(x.transpose(1, 2).shape, dtype=dtype) for x in (part.problem.k, part.problem.v)]
        for rows in slices(0, problem.seq_q, TILE_ROWS):
            tile, place = QueryTile(part, rows), (part.batches, rows, part.heads)
            its_d_out, its_d_lse = (tile.load(x[part.batches, :, part.heads], rows) for x in (d_out, d_lse[..., None]))
            d_q[place], d_sinks[place] = differentiate_tile(tile, its_d_out, its_d_lse, key_sums, captured_sums)
        d_k[part.batches, :, part.kv_heads], d_v[part.batches, :, part.kv_heads] = (x.transpose(1, 2) for x in key_sums)
    return TokenGradients(d_q, d_k, d_v, d_sinks)


def differentiate_tile(
    tile: QueryTile, d_out: Tensor, d_lse: Tensor, key_sums: Sequence[Tensor], captured_sums: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of these queries and their shares of the sinks'. Adds to the sums."""
    problem, is_empty, (d_k, d_v) = tile.problem, tile.sees_no_key(), key_sums
    if problem.mods is not None:
        tile.hide_rows(is_empty)
    # A weight of zero would not stop a NaN.
    tile.q, d_out = tile.q.masked_fill(is_empty, 0), d_out.masked_fill(is_empty, 0).contiguous()

    def d_weights(keys: slice) -> Tensor:
        return grouped_matmul(d_out, tile.values(keys).mT)

    # This equals d_out · out. Summed from the very terms that it is taken from, it cancels a lone key's exactly.
    mean, softmax = weighted_mean(tile, lambda weights, keys: weights.mul_(d_weights(keys)).sum(3, keepdim=True), 1)
    mean.masked_fill_(is_empty, 0)
    d_sinks = softmax.weights(sink_logits(tile)) * (d_lse - mean)
    d_lse = d_lse.masked_fill(is_empty, 0)

    d_q = torch.zeros_like(tile.q)
    for keys in tile.key_tiles():
        scores = tile.scores(keys)
        slope = problem.scale if problem.softcap is None else cap_slope(scores, problem.softcap).mul_(problem.scale)
        scores, mods = tile.capped_and_sloped(scores, keys), tile.mods(keys)
        weights = softmax.weights(tile.modded_and_masked(scores if mods is None else scores.clone(), keys))
        d_scores, kept_weights = d_weights(keys), weights
        if (factors := tile.dropout_factors(keys)) is not None:
            d_scores, kept_weights = d_scores.mul_(factors), weights * factors
        d_scores.sub_(mean).add_(d_lse).mul_(weights)
        if mods is not None:
            d_scores = mods.pull_back(scores, d_scores, weights == 0, captured_sums)
        # A graph with symbolic sizes passes its scale as a descale.
        tile.descaled(d_scores.mul_(slope), problem.q_descale)
        d_q += grouped_matmul(d_scores, tile.keys(keys))
        d_k[:, :, keys] += _sum_over_queries(d_scores, tile.q, problem.kv_heads)
        d_v[:, :, keys] += _sum_over_queries(kept_weights, d_out, problem.kv_heads)
    return d_q.masked_fill_(is_empty, 0).transpose(1, 2), d_sinks.squeeze(3).mT


def cap_slope(scores: Tensor, softcap: float) -> Tensor:
    """Unlike 1 - tanh², this stays accurate where the cap is reached."""
    return (scores / softcap).cosh_().pow_(-2)


def _sum_over_queries(per_key: Tensor, per_query: Tensor, kv_heads: int) -> Tensor:
    """`per_key.mT @ per_query`, summed over the heads of each group."""
    per_key, per_query = (x.view(x.shape[0], kv_heads, -1, x.shape[3]) for x in (per_key, per_query))
    return per_key.mT @ per_query


def attend_to_nothing(problem: Problem) -> Result:
    lse = problem.new_lse().fill_(-math.inf)
    if problem.sinks is not None:
        lse.copy_(problem.sinks[:, None])
    max_scores = torch.full_like(lse, -math.inf) if problem.return_max_scores else None
    return Result(problem.new_out().zero_(), lse, None, max_scores)


def gradients_without_keys(problem: Problem, d_lse: Tensor | None) -> TokenGradients:
    d_q, d_k, d_v = (gradient.zero_() for gradient in problem.new_gradients()[:3])
    d_sinks = torch.zeros_like(d_q[..., 0], dtype=working_dtype(problem))
    return TokenGradients(d_q, d_k, d_v, d_sinks if d_lse is None else d_sinks.copy_(d_lse.mT))
