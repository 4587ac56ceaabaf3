"""The forward pass over a dense batch."""

import torch
from torch import Tensor

from attnkern.problem import Problem
from attnkern.reference.parts import TILE_ROWS, Padding, cut, parts_of
from attnkern.reference.pool import Pool
from attnkern.reference.softmax import weighted_mean
from attnkern.reference.tile import QueryTile, grouped_matmul


def attend(problem: Problem, padding: Padding | None = None, pool: Pool | None = None) -> tuple[Tensor, Tensor]:
    out, lse = problem.new_out(), problem.new_lse()
    for part in parts_of(problem, padding, pool):
        for rows in cut(0, problem.seq_q, TILE_ROWS):
            out[part.batches, rows, part.heads], lse[part.batches, part.heads, rows] = _attend(QueryTile(part, rows))
    return out, lse


def _attend(tile: QueryTile) -> tuple[Tensor, Tensor]:
    dim_v, sinks = tile.problem.dim_v, tile.problem.sinks
    out, softmax = weighted_mean(tile, lambda weights, keys: grouped_matmul(weights, tile.values(keys)), dim_v)
    lse = (softmax.top + softmax.total.log()).squeeze(3)
    if sinks is not None:
        lse = torch.maximum(lse, sinks[:, None])  # the softmax clamped an infinite sink
    return tile.descaled(out, tile.problem.v_descale).transpose(1, 2), lse
