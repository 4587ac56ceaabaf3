"""What a call launched, as plain data: when two calls count as the same, and how they differ if not."""

import difflib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tracking.files import digest

Scalar = bool | int | float | str | None

# Of a result that differs from call to call, as a sum by atomics does, and relative to its norm. Reordered sums move
# a few elements by one rounding of bf16, and all of them moving would make 0.004.
_RESULT_TOLERANCE = 1e-3
_RESOURCES = {"registers": "registers", "spill_bytes": "spilled bytes", "shared_bytes": "shared memory"}


class Kernel(NamedTuple):
    """A Triton kernel, or all the calls of one of PyTorch's operators."""

    name: str
    code: str  # a hash of the machine code and its threads, or of the operator's name and arguments
    settings: dict[str, Scalar]  # constexprs that are not None, warps and stages
    registers: int | None = None  # per thread, at launch
    spill_bytes: int | None = None
    shared_bytes: int | None = None

    @property
    def id(self) -> str:
        return digest(json.dumps(self))


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, ...]  # empty for an operator
    arguments: dict[str, Scalar]  # a tensor is its dtype, shape and strides

    @property
    def id(self) -> str:
        return digest(json.dumps(self))


class Checksum(NamedTuple):
    """Of a tensor that the call returned."""

    is_exact: bool  # two calls gave the same
    norm: float
    sums: tuple[float, ...]  # of its elements, each times a seeded normal weight

    def agrees(self, other: "Checksum") -> bool:
        tolerance = 0 if self.is_exact and other.is_exact else _RESULT_TOLERANCE * self.norm
        pairs = zip((self.norm, *self.sums), (other.norm, *other.sums), strict=False)
        return all(abs(ours - theirs) <= tolerance for ours, theirs in pairs)


class Trace(NamedTuple):
    """What one point ran, and what came of it. A kernel that was only compiled has no results."""

    fingerprint: str
    launches: tuple[str, ...]  # their ids
    results: tuple[Checksum, ...] = ()
    peak_bytes: int | None = None


class Difference(NamedTuple):
    kernel: str
    what: str  # the name of a setting or an argument, or "grid", "registers", "launches" and the like
    before: Scalar
    after: Scalar


def fingerprint(launches: Sequence[Launch]) -> str:
    """Names do not count, and constexprs only through the code that they make."""
    return digest(json.dumps([(each.kernel.code, each.grid, [*each.arguments.values()]) for each in launches]))


def differences(before: Sequence[Launch], after: Sequence[Launch]) -> list[Difference]:
    """Kernel by kernel, causes first: settings, then the grid and the resources, then arguments and machine code."""
    old, new = ([launch.kernel.name for launch in launches] for launches in (before, after))
    found: list[Difference] = []
    for action, start, end, new_start, new_end in difflib.SequenceMatcher(None, old, new, False).get_opcodes():
        gone, come = before[start:end], after[new_start:new_end]
        # A kernel may have been renamed. An operator in the place of another is different work.
        if action == "equal" or (len(gone) == len(come) and all(launch.grid for launch in (*gone, *come))):
            found += (each for pair in zip(gone, come, strict=True) for each in _of_launch(*pair))
        else:
            names = (launch.kernel.name for launch in (*gone, *come))
            found += (Difference(name, "launches", old.count(name), new.count(name)) for name in names)
    return list(dict.fromkeys(found))


def _of_launch(before: Launch, after: Launch) -> Iterator[Difference]:
    if fingerprint([before]) == fingerprint([after]):
        return
    old, new = _facts(before), _facts(after)
    for what in new | old:
        if old.get(what) != new.get(what):
            yield Difference(after.kernel.name, what, old.get(what), new.get(what))


def _facts(launch: Launch) -> dict[str, Scalar]:
    kernel = launch.kernel
    resources = {label: getattr(kernel, field) for field, label in _RESOURCES.items()}
    code = {"machine code" if launch.grid else "arguments": kernel.code}
    return kernel.settings | {"grid": " x ".join(map(str, launch.grid))} | resources | launch.arguments | code


def to_stored(traces: Mapping[str, Trace], launches: Mapping[str, Launch]) -> dict[str, dict[str, Any]]:
    """The three tables of the notes. Many points share a kernel, and some a launch."""
    used = {key: launches[key] for trace in traces.values() for key in trace.launches if key in launches}
    kernel_ids = {key: launch.kernel.id for key, launch in used.items()}
    return {
        "traces": {point: trace._asdict() for point, trace in traces.items()},
        "launches": {key: launch._asdict() | {"kernel": kernel_ids[key]} for key, launch in used.items()},
        "kernels": {kernel_ids[key]: launch.kernel._asdict() for key, launch in used.items()},
    }


def from_stored(notes: Mapping[str, Any]) -> tuple[dict[str, Trace], dict[str, Launch]]:
    """Raises KeyError, TypeError or AttributeError unless the tables have the shape that `to_stored` gives them."""
    kernels = {
        key: Kernel(
            _of(str, kernel["name"]),
            _of(str, kernel["code"]),
            _scalars(kernel["settings"]),
            *(_of(int | None, kernel[field]) for field in _RESOURCES),
        )
        for key, kernel in notes["kernels"].items()
    }
    launches = {
        key: Launch(kernels[each["kernel"]], _all_of(int, each["grid"]), _scalars(each["arguments"]))
        for key, each in notes["launches"].items()
    }
    traces = {
        point: Trace(
            _of(str, trace["fingerprint"]),
            _all_of(str, trace["launches"]),
            tuple(
                Checksum(_of(bool, is_exact), _of(int | float, norm), _all_of(int | float, sums))
                for is_exact, norm, sums in trace["results"]
            ),
            _of(int | None, trace["peak_bytes"]),
        )
        for point, trace in notes["traces"].items()
    }
    return traces, launches


def _scalars(values: Any) -> dict[str, Scalar]:
    return {_of(str, name): _of(Scalar, value) for name, value in values.items()}


def _all_of(kind: Any, values: Any) -> tuple[Any, ...]:
    return tuple(_of(kind, value) for value in _of(list, values))


def _of(kind: Any, value: Any) -> Any:
    """These go into a page, which can hold neither NaN nor half a surrogate pair."""
    if not isinstance(value, kind) or (isinstance(value, float) and not math.isfinite(value)):
        raise TypeError
    if isinstance(value, str):
        value.encode()
    return value
