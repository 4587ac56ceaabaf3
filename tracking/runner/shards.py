"""Splits a set of points by cases, so that several cards can measure it at once."""

import functools
import hashlib
import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness.sets import GRIDS
from tracking import SetupError
from tracking.files import ROOT

SHARD_VARIABLE = "ATTNKERN_BENCH_SHARD"
# Not tracked. Each shard has a directory here that is laid out like results/.
SHARDS = ROOT / "shards"


class Shard(NamedTuple):
    number: int  # from 1
    total: int

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"

    @property
    def directory(self) -> Path:
        return SHARDS / f"{self.number}-of-{self.total}"

    def cases(self, set_name: str, device: str) -> frozenset[str]:
        """They depend on neither a filter nor what is stored, so that no two tasks can disagree."""
        return _split_set(set_name, device, self.total)[self.number - 1]


def parse_shard(text: str) -> Shard:
    found = re.fullmatch(r"([0-9]{1,4})/([0-9]{1,4})", text.strip())
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise SetupError(f"{text!r} is not a shard; expected I/N with 1 <= I <= N < 10000, such as 1/8")
    return Shard(int(found[1]), int(found[2]))


def chosen_shard() -> Shard | None:
    text = os.environ.get(SHARD_VARIABLE)
    try:
        return parse_shard(text) if text else None
    except SetupError as error:
        raise SetupError(f"{SHARD_VARIABLE}: {error}") from None


def split(weights: Mapping[str, int], total: int) -> list[frozenset[str]]:
    """Gives each case to the shard that its name picks, or else to the next with room, so a new case moves few others.

    No shard weighs a whole case more than the mean.
    """
    shards: list[set[str]] = [set() for _ in range(total)]
    loads = [0] * total
    mean = sum(weights.values()) / total
    for case in sorted(weights, key=lambda case: (-weights[case], _hash(case))):
        first = _hash(case) % total
        order = [*range(first, total), *range(first)]
        with_room = (index for index in order if loads[index] + weights[case] <= mean)
        chosen = next(with_room, min(order, key=loads.__getitem__))
        shards[chosen].add(case)
        loads[chosen] += weights[case]
    return list(map(frozenset, shards))


@functools.cache
def _split_set(set_name: str, device: str, total: int) -> list[frozenset[str]]:
    return split(Counter(case for grid in GRIDS.values() for case, _ in grid.points(set_name, device)), total)


def _hash(name: str) -> int:
    """Python's own differs from one process to the next."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8])
