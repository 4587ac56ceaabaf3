"""Ways to store a tensor, and guards on the memory around it."""

import contextlib
import math
from unittest import mock

import torch

from attnkern.problem import Gradients, Problem
from tests.support.replays import unreplayed

_MARGIN = 1 << 16


def stored_as(*order):
    return lambda tensor: torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(
        tensor
    )


def every_second(axis):
    return lambda tensor: torch.stack([tensor, -tensor], axis + 1).select(axis + 1, 0)


def _expanded(axis):
    return lambda tensor: tensor.narrow(axis, 0, 1).expand_as(tensor)


def _offset_by_one(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)


def _in_a_wider_row(tensor):
    return torch.nn.functional.pad(tensor, (0, 1))[..., :-1]


def _overlapping_rows(tensor):
    return tensor.as_strided(tensor.shape, (tensor.stride(0), 16, tensor.stride(2), 1))


def _same(tensor):
    return tensor


# How q, k and v are stored.
LAYOUTS = {
    "heads_before_rows": [stored_as(0, 2, 1, 3)] * 3,
    "rows_before_batch": [stored_as(1, 0, 2, 3)] * 3,
    "every_second_batch_row_head": [every_second(0), every_second(1), every_second(2)],
    "k_expanded_over_batch": [_same, _expanded(0), _same],
    "expanded_over_heads_and_rows": [_expanded(2), _expanded(2), _expanded(1)],
    "overlapping_rows": [_overlapping_rows] * 3,
    "offset_by_one_element": [_offset_by_one] * 3,
    "sliced_from_width_65": [_in_a_wider_row] * 3,
    "strided_head_dim": [every_second(3), stored_as(0, 2, 3, 1), stored_as(3, 2, 1, 0)],
}


def surrounded(tensor, filler):
    """The same values, aligned, with `filler` on both sides along every axis."""
    batch, seq, heads, dim = tensor.shape
    buffer = tensor.new_full((batch + 2, seq + 2, heads + 2, 128), filler)
    return buffer[1:-1, 1:-1, 1:-1, 16 : 16 + dim].copy_(tensor)


@contextlib.contextmanager
def guarded_results(filler=math.nan):
    """Results are allocated full of `filler` and between margins of it, which must stay intact. Yields the buffers."""
    buffers = []

    def guard(like):
        if like is None:
            return None
        buffers.append(like.new_full((_MARGIN + like.numel() + _MARGIN,), filler))
        return buffers[-1][_MARGIN:-_MARGIN].view_as(like)

    new_out, new_lse, new_stats = Problem.new_out, Problem.new_lse, Problem.new_stats
    new_gradients = Problem.new_gradients
    with (
        unreplayed(),
        mock.patch.multiple(
            Problem,
            new_out=lambda problem: guard(new_out(problem)) if problem.out is None else problem.out,
            new_lse=lambda problem: guard(new_lse(problem)),
            new_stats=lambda problem: guard(new_stats(problem)),
            new_gradients=lambda problem: Gradients(*map(guard, new_gradients(problem)[:4])),
        ),
    ):
        yield buffers
    for buffer in buffers:
        margins = torch.cat([buffer[:_MARGIN], buffer[-_MARGIN:]])
        torch.testing.assert_close(margins, torch.full_like(margins, filler), rtol=0, atol=0, equal_nan=True)
