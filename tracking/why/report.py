"""What `why` prints for one call: the launches first, and then each kernel that changed."""

import statistics
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmarks.harness.suite import median_interval
from tracking.results import fingerprint
from tracking.results.fingerprint import Kernel
from tracking.runner.inspection import Code, Listing, Multiprocessor
from tracking.text import duration, table
from tracking.why import loops, sass
from tracking.why.counters import METRICS, STALL, Counters
from tracking.why.loops import arrow

_MOST_DIFFERENCES, _MOST_STALLS = 8, 4
# An SM has four register files, each of which serves whole warps. A program also gets 1 KiB for the system.
_PARTITIONS, _FILE_REGISTERS, _REGISTER_UNIT, _SYSTEM_BYTES, _MOST_PROGRAMS = 4, 1 << 14, 256, 1024, 32
_IN_THE_TABLE = ("registers", "spilled bytes", "shared memory", "machine code")


class Observed(NamedTuple):
    """Of one side."""

    listing: Listing
    samples: Sequence[Sequence[float]] = ()  # of each round: the seconds of the call, and then of each launch
    counters: Counters | None = None


class Launched(NamedTuple):
    code: Code
    seconds: list[float]
    counters: dict[str, float]
    multiprocessor: Multiprocessor

    @property
    def kernel(self) -> Kernel:
        return self.code.launch.kernel


Pair = tuple[Launched | None, Launched | None]


def lines(base: Observed, head: Observed, *, full: bool = False) -> Iterator[str]:
    pairs = _paired(_launches(base), _launches(head))
    if base.samples:
        yield f"The call: {_times(*([sample[0] for sample in side.samples] for side in (base, head)))}"
    if pairs:
        header = ["launch", "machine code", "registers", "spilled bytes", "shared bytes", "programs/SM", "code bytes"]
        yield table([*header, *["time"] * bool(base.samples)], map(_row, pairs))
    else:
        yield "Neither side launches a Triton kernel."
    for name, what, before, after in fingerprint.differences(base.listing.operators, head.listing.operators):
        yield f"PyTorch's {name}: {'other arguments' if what == 'arguments' else f'{what} {arrow(before, after)}'}"
    both = [(old, new) for old, new in pairs if old and new]
    longest = max(both, key=lambda pair: sum(pair[1].seconds), default=None)
    for old, new in both:
        is_same = fingerprint.fingerprint([old.code.launch]) == fingerprint.fingerprint([new.code.launch])
        has_counters = old.counters and new.counters and (full or not is_same or (old, new) == longest)
        if has_counters or full or not is_same:
            yield from ("", f"== {new.kernel.name}")
            yield from _settings(old, new, full)
            if has_counters:
                yield _counters(old.counters, new.counters, full)
            if full or old.kernel.code != new.kernel.code:
                yield from loops.compared(old.code, new.code, full=full)


def occupancy(kernel: Kernel, multiprocessor: Multiprocessor) -> int:
    """The programs that an SM holds at once."""
    warps = int(kernel.settings["num_warps"] or 1)
    per_warp = -(-32 * (kernel.registers or 1) // _REGISTER_UNIT) * _REGISTER_UNIT
    by_registers = _FILE_REGISTERS // per_warp * _PARTITIONS // warps
    by_memory = multiprocessor.shared_bytes // ((kernel.shared_bytes or 0) + _SYSTEM_BYTES)
    return min(by_registers, by_memory, multiprocessor.warps // warps, _MOST_PROGRAMS)


def _launches(side: Observed) -> list[Launched]:
    left = {name: iter(each) for name, each in (side.counters or {}).items()}
    return [
        Launched(
            code,
            [sample[index] for sample in side.samples],
            next(left.get(code.launch.kernel.name, iter(())), {}),
            side.listing.multiprocessor,
        )
        for index, code in enumerate(side.listing.codes, 1)
    ]


def _paired(before: Sequence[Launched], after: Sequence[Launched]) -> list[Pair]:
    """By name. As many left over on one side as on the other were renamed, or replaced."""
    old, new = (_numbered(side) for side in (before, after))
    gone, come = ([key for key in ours if key not in theirs] for ours, theirs in ((old, new), (new, old)))
    renamed = dict(zip(come, gone, strict=True)) if len(gone) == len(come) else {}
    pairs: list[Pair] = [(old.pop(renamed.get(key, key), None), launched) for key, launched in new.items()]
    return pairs + [(launched, None) for launched in old.values()]


def _numbered(launches: Sequence[Launched]) -> dict[tuple[str, int], Launched]:
    seen, found = Counter[str](), {}
    for launched in launches:
        seen[launched.kernel.name] += 1
        found[launched.kernel.name, seen[launched.kernel.name]] = launched
    return found


def _row(pair: Pair) -> list[str]:
    old, new = pair
    sides = [side for side in pair if side]
    code = (
        "gone" if new is None else "new" if old is None else "same" if old.kernel.code == new.kernel.code else "differs"
    )
    name, *figures = (arrow(values[0], values[-1]) for values in zip(*map(_figures, sides), strict=True))
    return [name, code, *figures, *([_times(*(side.seconds for side in sides))] if sides[0].seconds else [])]


def _figures(launched: Launched) -> list[object]:
    kernel = launched.kernel
    size = 16 * sum(each.name != "NOP" for each in sass.parse(launched.code.stages["sass"])[0])
    programs = occupancy(kernel, launched.multiprocessor)
    return [kernel.name, kernel.registers, kernel.spill_bytes, kernel.shared_bytes, programs, size]


def _times(*sides: Sequence[float]) -> str:
    text = " -> ".join(duration(statistics.median(side)) for side in sides)
    if len(sides) == 1:
        return text
    changes = [after / before - 1 for before, after in zip(*sides, strict=True)]
    low, high = median_interval(changes)
    return f"{text}, {statistics.median(changes):+.1%} ({low:+.1%} to {high:+.1%})"


def _settings(old: Launched, new: Launched, full: bool) -> Iterator[str]:
    found = [at for at in fingerprint.differences([old.code.launch], [new.code.launch]) if at.what not in _IN_THE_TABLE]
    # A name that only one side has is most often a renaming, so those come last.
    found.sort(key=lambda at: None in (at.before, at.after))
    changes = {at.what: arrow(at.before, at.after) for at in found[: None if full else _MOST_DIFFERENCES]}
    items = [f"{what} {value}" for what, value in ((new.kernel.settings if full else {}) | changes).items()]
    items += [f"and {len(found) - len(changes)} more"] * (len(found) > len(changes))
    yield from textwrap.wrap(f"Settings and arguments: {'; '.join(items) or 'the same'}", 118, subsequent_indent="  ")


def _counters(old: dict[str, float], new: dict[str, float], full: bool) -> str:
    shared = [label for label in new if label in old]
    stalls = sorted((label for label in shared if label.startswith(STALL)), key=lambda at: -abs(new[at] - old[at]))
    labels = [*(label for label in METRICS.values() if label in shared), *stalls[: None if full else _MOST_STALLS]]
    rows = ([label, f"{old[label]:.2f}", f"{new[label]:.2f}", f"{new[label] - old[label]:+.2f}"] for label in labels)
    return table(["counter (a stall is in cycles per instruction)", "base", "head", "change"], rows)
