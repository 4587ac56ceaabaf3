"""The launch settings of a call that may have a bias: those of the rest of the call, if they leave it room.

Where no settings do, the bias stays a load in its Program.
"""

import torch

from attnkern.problem import Problem
from attnkern.triton.config import tables
from attnkern.triton.hopper.backward.workspace import CONSUMERS, PIECE, SIDE, TERMS
from attnkern.triton.hopper.bias.device import STAGES
from attnkern.triton.hopper.bias.gradient import learned_bias
from attnkern.triton.hopper.bias.host import DenseBias, box_of
from attnkern.triton.runtime.tensors import column_parts

# Of an SM. The system takes 1 KiB for each program, and its barriers take less than another.
_SHARED_BYTES, _RESERVED_BYTES = 228 << 10, 2 << 10


def forward_settings(problem: Problem) -> tuple[tables.HopperSettings, DenseBias | None]:
    if (bias := DenseBias.of(problem)) is not None:
        usual, of_two = tables.hopper_settings(bias.rest), tables.look_up(problem, tables.HOPPER)
        if max(problem.dim, problem.dim_v) <= SIDE.value and not problem.dropout_p:
            # The softmax is the limit here. Three consumers would spill, and three programs hide as much of it.
            usual = tables.look_up(problem, tables.HOPPER_SHORT)
        columns, columns_v = (sum(column_parts(dim)) for dim in (problem.dim, problem.dim_v))
        for settings in (usual, of_two, of_two._replace(keys=64)):
            settings = settings._replace(queries_in_registers=False)  # They would spill.
            numbers = settings.consumers * SIDE.value * columns + STAGES.value * settings.keys * (columns + columns_v)
            if _fits(bias, settings.consumers, settings.keys, numbers * problem.q.itemsize, settings.resident):
                return settings, bias
    return tables.hopper_settings(problem), None


def backward_settings(problem: Problem) -> tuple[tables.HopperBackwardSettings, DenseBias | None]:
    """The boxes of a bias, and the blocks of its gradient, have 64 queries."""
    rows = SIDE.value
    if (bias := DenseBias.of(problem)) is not None:
        settings = tables.hopper_backward_settings(bias.rest)._replace(rows=rows, keys_in_registers=False)
        q_and_k = (STAGES.value * rows + settings.keys) * settings.columns
        d_out_and_v = (settings.d_out_stages * rows + settings.keys) * settings.columns_v
        d_scores = STAGES.value * settings.keys * rows
        floats = CONSUMERS.value * PIECE.value + STAGES.value * TERMS.value * rows
        others = (q_and_k + d_out_and_v + d_scores) * problem.q.itemsize + floats * torch.float32.itemsize
        if _fits(bias, settings.keys // SIDE.value, SIDE.value, others):
            return settings, bias
    settings = tables.hopper_backward_settings(problem)
    return settings if learned_bias(problem) is None else settings._replace(rows=rows), None


def _fits(bias: DenseBias, boxes: int, box_keys: int, other_bytes: int, resident: int = 1) -> bool:
    rows, keys = box_of(bias, box_keys)
    own = STAGES.value * boxes * rows * keys * bias.tensor.itemsize
    return resident * (own + other_bytes + _RESERVED_BYTES) <= _SHARED_BYTES
