"""The rows of the launch tables, so that a new row is tested without a change here."""

import dataclasses
from typing import NamedTuple
from unittest import mock

import triton

from attnkern.backend import Backend
from attnkern.dispatch import backends
from attnkern.triton.ampere import config as ampere
from attnkern.triton.config import tables
from tests.support.machine import THIS_CARD

SM80, SM86, SM90, SM100 = (8, 0), (8, 6), (9, 0), (10, 0)
# Bytes of shared memory that one program may have, from the CUDA programming guide.
SHARED_MEMORY = {SM80: 163 * 1024, SM86: 99 * 1024, SM90: 227 * 1024, SM100: 227 * 1024}


def spill_limit(pinned, *, is_backward=False):
    """In bytes. `hopper` was fitted to the registers with Triton 3.6 and 3.7, and later compilers spill a little."""
    if triton.__version__.startswith(("3.6.", "3.7.")):
        return pinned
    return 112 if is_backward else 56


class Row(NamedTuple):
    """The largest head dims that select a row."""

    dim: int
    dim_v: int
    float32: bool = False
    extra_keys: int = 0  # that every query must see besides

    def lengthen(self, case):
        """The case with more keys before its first, and a window that reaches them."""
        left, right = case.window or (None, None)
        window = case.window if left is None else (left + self.extra_keys, right)
        return dataclasses.replace(case, seq_k=case.seq_k + self.extra_keys, window=window)


def rows_for(variant, capability=THIS_CARD):
    if variant == "hopper":
        long_rows = (Row(*dims, extra_keys=tables.LONG_ROW_KEYS) for dims in tables.HOPPER_LONG)
        return [*long_rows, *(Row(*dims) for dims in tables.HOPPER)]
    if variant == "ampere":
        return [Row(*dims) for dims in (ampere.FORWARD if capability == SM80 else ampere.FORWARD_SMALL)]
    on_sm90 = tables.PERSISTENT_SM90 if "persistent" in variant else tables.PORTABLE_SM90
    table = on_sm90 if capability == SM90 else tables.PORTABLE_OTHER
    return [*(Row(*dims) for dims in table), *(Row(*dims, float32=True) for dims in tables.PORTABLE_FLOAT32)]


def backward_rows_for(variant, capability=THIS_CARD):
    if variant == "hopper":
        return [Row(*dims) for dims in tables.HOPPER_BACKWARD]
    if variant == "ampere":
        return [Row(*dims) for dims in (ampere.BACKWARD if capability == SM80 else ampere.BACKWARD_SMALL)]
    table = tables.BACKWARD_SM90 if capability == SM90 else tables.BACKWARD_OTHER
    wide = tables.WIDE_BACKWARD_SM90 if capability == SM90 else tables.WIDE_BACKWARD_OTHER
    float32 = (*tables.BACKWARD_FLOAT32, *tables.WIDE_BACKWARD_FLOAT32)
    return [*(Row(*dims) for dims in (*table, *wide)), *(Row(*dims, float32=True) for dims in float32)]


def preferred(problem):
    """The variant that a call without one would get on a GPU, if no backend objected."""
    on_a_gpu = mock.patch.object(backends, "KERNEL_DEVICE", problem.q.device.type)
    with on_a_gpu, mock.patch.object(Backend, "reasons", return_value=()):
        return backends.select(problem, None).name
