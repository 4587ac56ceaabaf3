"""The rows that can be tuned, the calls that select each, and how a winner is stored in its card's file."""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from attnkern.backend import Capability, HeadDims
from attnkern.dispatch.backends import BACKENDS
from attnkern.triton.config import overrides
from attnkern.triton.split_kv.config import LARGE_CARDS
from tracking.files import to_json, write_atomically
from tracking.tune import shapes
from tracking.tune.shapes import Shapes


class Point(NamedTuple):
    shape: str
    variant: str


class Use(NamedTuple):
    """Of a table."""

    serves: Callable[[Capability], bool]
    variants: tuple[str, ...]  # The first that the card can run is timed, and the others are checked.
    shapes: Shapes
    words: tuple[str, ...] = ()  # without which no shape selects the table
    is_backward: bool = False
    fixed: tuple[str, ...] = ()  # fields that are not swept unless they are named
    has_lse: bool = True  # whether it serves forward passes that return one


class Row(NamedTuple):
    table: str
    dims: HeadDims
    capability: Capability

    @property
    def name(self) -> str:
        return overrides.row_name(self.table, self.dims)

    @property
    def use(self) -> Use:
        return USES[self.table]

    @property
    def untuned(self) -> Any:
        return overrides.TABLES[self.table][self.dims]

    @property
    def current(self) -> Any:
        return overrides.settings_of(overrides.TABLES[self.table], self.dims, self.capability)

    @property
    def variants(self) -> list[str]:
        return [
            variant
            for variant in self.use.variants
            if (cards := BACKENDS[variant].cards) and cards.has(self.capability)
        ]

    def timed_points(self, own_shapes: Sequence[str] = ()) -> list[Point]:
        if own_shapes:
            chosen = [shapes.completed(shape, (*self.use.words, *_words(self.dims))) for shape in own_shapes]
        else:
            # A row also serves narrower heads, unless an earlier row takes them.
            usual = self.use.shapes.timed
            chosen = [*map(self._shape, usual), self._shape(usual[1], share=0.5)]
        return [Point(shape, self.variants[0]) for shape in dict.fromkeys(chosen)]

    def checked_points(self) -> list[Point]:
        timed, checked = self.use.shapes
        chosen = [*map(self._shape, checked), *(self._shape(timed[0], share) for share in (1.0, 0.75, 0.5))]
        return [Point(shape, variant) for variant in self.variants for shape in dict.fromkeys(chosen)]

    def _shape(self, shape: str, share: float = 1.0) -> str:
        dim, dim_v = (max(1, int(dim * share) // 16) * 16 for dim in self.dims)
        return shapes.forced(shape, (*self.use.words, *_words((dim, dim_v))))


def rows_for(capability: Capability) -> list[Row]:
    tables = (table for table, use in USES.items() if use.serves(capability))
    return [Row(table, dims, capability) for table in tables for dims in overrides.TABLES[table]]


def _words(dims: HeadDims) -> tuple[str, str]:
    return f"d{dims[0]}", f"v{dims[1]}"


def _sm90(capability: Capability) -> bool:
    return capability == (9, 0)


def _not_sm90(capability: Capability) -> bool:
    return capability != (9, 0)


def _sm80(capability: Capability) -> bool:
    return capability == (8, 0)


def _sm86_to_sm89(capability: Capability) -> bool:
    return (8, 0) < capability <= (8, 9)


def _large(capability: Capability) -> bool:
    return capability in LARGE_CARDS


def _small(capability: Capability) -> bool:
    return capability not in LARGE_CARDS


def _any(capability: Capability) -> bool:
    return True


_HOPPER, _AMPERE, _SPLIT = ("hopper",), ("ampere",), ("split_kv",)
_GRID, _PERSISTENT = ("triton_tma", "triton"), ("triton_persistent_tma", "triton_persistent")
_PORTABLE = (*_GRID, *_PERSISTENT)
# A producer that gathers or converts leaves no registers for a third consumer, or a second program.
_CONSUMERS = ("consumers", "resident")
# Two programs of several consumers would spill, and a portable kernel that is timed on a grid does not read it.
_RESIDENT = ("resident",)

USES = {
    "HOPPER": Use(_sm90, _HOPPER, shapes.FORWARD, fixed=_RESIDENT),
    "HOPPER_LONG": Use(_sm90, _HOPPER, shapes.FORWARD, fixed=_RESIDENT),
    "HOPPER_SHORT": Use(_sm90, _HOPPER, shapes.SHORT, fixed=("consumers",)),
    "HOPPER_CACHED": Use(_sm90, _HOPPER, shapes.PREFILL, fixed=_CONSUMERS),
    "HOPPER_FEW_ROWS": Use(_sm90, _HOPPER, shapes.DRAFTS, fixed=_CONSUMERS),
    "HOPPER_FP8": Use(_sm90, _HOPPER, shapes.FP8, ("e4m3",), fixed=_CONSUMERS),
    "HOPPER_FP8_DENSE": Use(_sm90, _HOPPER, shapes.FORWARD, ("e4m3",), fixed=_CONSUMERS),
    "HOPPER_FP8_LONG": Use(_sm90, _HOPPER, shapes.FORWARD, ("e4m3",), fixed=_CONSUMERS, has_lse=False),
    "HOPPER_WIDENING": Use(_sm90, _HOPPER, shapes.PREFILL, ("cache=e4m3",), fixed=_CONSUMERS),
    "HOPPER_BACKWARD": Use(_sm90, _HOPPER, shapes.BACKWARD, is_backward=True, fixed=("keys_in_registers",)),
    "PORTABLE_SM90": Use(_sm90, _GRID, shapes.FORWARD, fixed=_RESIDENT),
    "PERSISTENT_SM90": Use(_sm90, _PERSISTENT, shapes.FORWARD),
    "FP8_SM90": Use(_sm90, _PORTABLE, shapes.FORWARD, ("e4m3",), fixed=_RESIDENT),
    "PORTABLE_OTHER": Use(_not_sm90, _PORTABLE, shapes.FORWARD, fixed=_RESIDENT),
    "PORTABLE_FLOAT32": Use(_any, _PORTABLE, shapes.FORWARD_FLOAT32, ("fp32",), fixed=_RESIDENT),
    "BACKWARD_SM90": Use(_sm90, _PORTABLE, shapes.BACKWARD, is_backward=True, fixed=_RESIDENT),
    "BACKWARD_OTHER": Use(_not_sm90, _PORTABLE, shapes.BACKWARD, is_backward=True, fixed=_RESIDENT),
    "BACKWARD_FLOAT32": Use(_any, _PORTABLE, shapes.LONG_BACKWARD, ("fp32",), is_backward=True, fixed=_RESIDENT),
    "WIDE_BACKWARD_SM90": Use(_sm90, _GRID, shapes.BACKWARD, is_backward=True),
    "WIDE_BACKWARD_OTHER": Use(_not_sm90, _GRID, shapes.BACKWARD, is_backward=True),
    "WIDE_BACKWARD_FLOAT32": Use(_any, _GRID, shapes.BACKWARD_FLOAT32, ("fp32",), is_backward=True),
    "ampere.FORWARD": Use(_sm80, _AMPERE, shapes.HALF_ONLY),
    "ampere.FORWARD_SMALL": Use(_sm86_to_sm89, _AMPERE, shapes.HALF_ONLY),
    "ampere.BACKWARD": Use(_sm80, _AMPERE, shapes.HALF_ONLY, is_backward=True, fixed=_RESIDENT),
    "ampere.BACKWARD_SMALL": Use(_sm86_to_sm89, _AMPERE, shapes.HALF_ONLY, is_backward=True, fixed=_RESIDENT),
    "split.LARGE": Use(_large, _SPLIT, shapes.DECODE),
    "split.LARGE_LATENT": Use(_large, _SPLIT, shapes.LATENT, ("mla",)),
    "split.LARGE_UNCUT": Use(_large, _SPLIT, shapes.UNCUT, fixed=("rows",)),
    "split.LARGE_FP8": Use(_large, _SPLIT, shapes.DECODE, ("cache=e4m3",)),
    "split.SMALL": Use(_small, _SPLIT, shapes.DECODE),
    "split.FLOAT32": Use(_any, _SPLIT, shapes.DECODE, ("fp32",)),
}


def store(row: Row, settings: Any, notes: Mapping[str, str]) -> Path:
    """Keeps every other row. Raises ValueError rather than replace a file that it cannot read."""
    path = overrides.path_for(row.capability)
    with _alone_in(path.parent):
        # Read now: a sweep on another card may have added rows since this one began.
        entries = {name: entry for name, (_, entry) in overrides.read(path).items()}
        entries.pop(row.name, None)
        # An entry that repeated the table would hide later changes to it.
        if settings != row.untuned:
            entries[row.name] = {"settings": as_objects(settings), **notes}
        write_atomically(path, to_json(entries))
    return path


def as_objects(value: Any) -> Any:
    """Settings as the file has them."""
    return {name: as_objects(part) for name, part in value._asdict().items()} if hasattr(value, "_fields") else value


@contextlib.contextmanager
def _alone_in(directory: Path) -> Iterator[None]:
    """The file itself is replaced by each write, and its lock would go with it."""
    directory.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        # Some network file systems cannot lock a directory.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
