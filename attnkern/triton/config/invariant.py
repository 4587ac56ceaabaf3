"""Launch settings with `invariant=True`. The size of a block and of a chunk decide the bits, so no file tunes them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from attnkern.backend import HeadDims
from attnkern.problem import Problem
from attnkern.triton.config import tables
from attnkern.triton.config.tables import HopperSettings, PortableSettings
from attnkern.triton.runtime.launch import Card


class InvariantSettings(NamedTuple):
    keys: int  # in a block
    chunk: int  # blocks in each of the first chunks. Longer ones cost a prefill less, and leave a decode fewer splits
    stages: int  # of the portable kernel
    split_stages: int  # these two are of `split_kv`
    split_resident: int


SM90: Mapping[HeadDims, InvariantSettings] = {
    (64, 64): InvariantSettings(keys=128, chunk=8, stages=2, split_stages=3, split_resident=2),
    (128, 128): InvariantSettings(keys=128, chunk=4, stages=2, split_stages=2, split_resident=2),
    (192, 128): InvariantSettings(keys=128, chunk=4, stages=1, split_stages=2, split_resident=1),
    (256, 256): InvariantSettings(keys=64, chunk=8, stages=2, split_stages=3, split_resident=1),
}
# Sized for the 99 KiB of shared memory that sm_86 gives a program.
OTHER: Mapping[HeadDims, InvariantSettings] = {
    (128, 128): InvariantSettings(keys=64, chunk=8, stages=2, split_stages=3, split_resident=2),
    (256, 256): InvariantSettings(keys=32, chunk=16, stages=2, split_stages=2, split_resident=2),
}
# In place of the tables of those names, whose blocks are smaller.
HOPPER_SHORT: Mapping[HeadDims, HopperSettings] = {
    (64, 64): HopperSettings(keys=128, queries_in_registers=True, consumers=1, resident=2),
}
HOPPER_FEW_ROWS: Mapping[HeadDims, HopperSettings] = {
    (64, 64): HopperSettings(keys=128, queries_in_registers=True, consumers=1, producer_registers=56, resident=2),
    (128, 128): HopperSettings(keys=128, queries_in_registers=True, consumers=1, producer_registers=56),
}


def settings_of(problem: Problem, card: Card) -> InvariantSettings:
    return tables.look_up(problem, SM90 if card.capability == (9, 0) else OTHER)


def chunk_blocks(problem: Problem, card: Card) -> int:
    """0 switches the mode off."""
    return settings_of(problem, card).chunk if problem.invariant else 0


def compile_options(problem: Problem) -> dict[str, Any]:
    """Each kernel would otherwise choose for itself which products to fuse with a sum."""
    return {"enable_fp_fusion": False} if problem.invariant else {}


def portable_settings(problem: Problem, card: Card) -> PortableSettings:
    own = settings_of(problem, card)
    return PortableSettings(rows=64, keys=own.keys, warps=4, stages=own.stages, resident=2)


def hopper_settings(problem: Problem, card: Card, default: HopperSettings, *, stream_k: bool) -> HopperSettings:
    """The default's serve where its blocks are as large, as they are but for few keys or few rows."""
    if not problem.invariant or default.keys == (keys := settings_of(problem, card).keys):
        return default
    if stream_k:
        return tables.look_up(problem, HOPPER_FEW_ROWS, tables.HOPPER_CACHED)._replace(keys=keys)
    return tables.look_up(problem, HOPPER_SHORT, tables.HOPPER)._replace(keys=keys)
