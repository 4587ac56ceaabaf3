"""The forward pass over a dense batch."""

import torch
from torch import Tensor

from attnkern.problem import Problem, Result
from attnkern.reference.parts import TILE_ROWS, Padding, cut, parts_of
from attnkern.reference.pool import Pool
from attnkern.reference.softmax import Softmax, weighted_mean
from attnkern.reference.tile import QueryTile, grouped_matmul


def attend(problem: Problem, padding: Padding | None = None, pool: Pool | None = None) -> Result:
    out, lse, stats = result = problem.new_result()
    for part in parts_of(problem, padding, pool):
        for rows in cut(0, problem.seq_q, TILE_ROWS):
            out[part.batches, rows, part.heads], row_lse, softmax = _attend(QueryTile(part, rows))
            lse[part.batches, part.heads, rows] = row_lse
            if stats is not None:
                stats[part.batches, part.heads, rows] = softmax.stats()
    return result


def _attend(tile: QueryTile) -> tuple[Tensor, Tensor, Softmax]:
    dim_v, sinks = tile.problem.dim_v, tile.problem.sinks
    out, softmax = weighted_mean(tile, lambda weights, keys: grouped_matmul(weights, tile.values(keys)), dim_v)
    lse = (softmax.top + softmax.total.log()).squeeze(3)
    if sinks is not None:
        lse = torch.maximum(lse, sinks[:, None])  # the softmax clamped an infinite sink
    return tile.descaled(out, tile.problem.v_descale).transpose(1, 2), lse, softmax
