"""In a worker: what a point launches and what it returns, without the cost of a check or a timing."""

import functools
import hashlib
import importlib
import math
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import kernels, measure, subject
from benchmarks.harness.cases import AnyCase, Pass, case_named
from benchmarks.harness.inputs import make_inputs
from benchmarks.harness.passes import make_call
from benchmarks.harness.sets import GRIDS
from benchmarks.harness.suite import Skip
from benchmarks.harness.timer import Call
from tracking.results.fingerprint import Checksum, Kernel, Launch, Trace, fingerprint
from tracking.runner import capture
from tracking.runner.points import Missing, Point, Traced

# By then the kernels are compiled, a mask's block lists are built, and the call is replayed.
_WARM_CALLS = 3
_MOST_OPERATORS = 8
_LARGEST_SOURCE = 1 << 20
_CHUNK, _SUMS = 1 << 22, 2


def trace(point: Point, *, is_alone: bool) -> Traced | Missing | None:
    """None if the point must wait until the other workers are idle."""
    on_card = GRIDS[point.suite].device == "cuda"
    if not is_alone and on_card and measure.fills_the_card(case_named(point.case), point.variant):
        return None
    try:
        return _remembered(point.suite, point.case, point.variant)
    except torch.OutOfMemoryError:
        return Missing("failed", "out of memory") if is_alone else None


@functools.cache
def _remembered(suite: str, case_name: str, variant: str) -> Traced | Missing:
    """An error here is no failure of the point: measuring it will tell."""
    case, grid = case_named(case_name), GRIDS[suite]
    try:
        if suite.startswith("compiled."):
            inputs = make_inputs(case, "cpu")
            found = capture.compiled(lambda: subject.compiled_kernels(variant, inputs, grid.pass_))
            return _traced([each.launch for each in found])
        return _run(case, variant, grid.device, grid.pass_)
    except Skip as skip:
        return Missing("skipped", str(skip))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        traceback.print_exc()
        if grid.device == "cuda":
            # After a fault of the card this raises too, and the worker is replaced before it spoils another point.
            torch.cuda.synchronize()
        return Missing("failed", f"{type(error).__name__}: {error}".strip().splitlines()[0])


def _run(case: AnyCase, variant: str, device: str, pass_: Pass) -> Traced:
    """A baseline is our own call too, and a ratio depends on it."""
    launches: list[Launch] = []
    results: list[Checksum] = []
    peak_bytes = None
    for each in filter(None, (case, case.baseline)):
        torch.manual_seed(0)  # For dropout.
        call = make_call(variant, make_inputs(each, device), pass_)
        for _ in range(_WARM_CALLS):
            call()
        if each is case and device == "cuda":
            peak_bytes = measure.peak_bytes(call)
        (first, first_sums), (second, second_sums) = _watched(call), _watched(call)
        if [(at.kernel, at.grid) for at in first] != [(at.kernel, at.grid) for at in second]:
            raise RuntimeError("two calls launched different kernels")
        launches += (*map(_without_counters, first, second), *_briefly(capture.operators(call)))
        results += (Checksum(a == b, a[0], tuple(a[1:])) for a, b in zip(first_sums, second_sums, strict=True))
    if variant in kernels.outside():
        launches.append(_source(kernels.top_module(variant)))
    return _traced(launches, results, peak_bytes)


@functools.cache
def _source(name: str) -> Launch:
    """An outside kernel may launch code that is neither Triton's nor PyTorch's, so its files count as a launch."""
    module, hashed = importlib.import_module(name), hashlib.sha256()
    folders = getattr(module, "__path__", ())
    for path in sorted(path for folder in folders for path in Path(folder).rglob("*")) or [Path(str(module.__file__))]:
        if path.is_file() and path.suffix != ".pyc":
            stat = path.stat()
            # A built library can take a gigabyte.
            hashed.update(path.read_bytes() if stat.st_size <= _LARGEST_SOURCE else str(stat.st_mtime_ns).encode())
    return Launch(Kernel(f"the files of {name}", hashed.hexdigest()[:12], {}), (), {})


def _traced(launches: list[Launch], results: Sequence[Checksum] = (), peak_bytes: int | None = None) -> Traced:
    if not launches:
        raise RuntimeError("no launch was seen")
    ids = tuple(launch.id for launch in launches)
    return Traced(Trace(fingerprint(launches), ids, tuple(results), peak_bytes), dict(zip(ids, launches, strict=True)))


def _watched(call: Call) -> tuple[list[Launch], list[list[float]]]:
    returned: list[Any] = []
    torch.manual_seed(0)
    launches = [each.launch for each in capture.launches(lambda: returned.append(call()))]
    return launches, [_sums(tensor) for tensor in (returned if isinstance(returned[0], Tensor) else returned[0])]


def _without_counters(launch: Launch, again: Launch) -> Launch:
    """An argument that counts the calls would give each process another fingerprint."""
    others = again.arguments
    return launch._replace(
        arguments={name: value if value == others.get(name) else "varies" for name, value in launch.arguments.items()}
    )


def _briefly(operators: list[Launch]) -> list[Launch]:
    """A variant in plain PyTorch calls dozens, which would fill the notes."""
    own = [launch for launch in operators if launch.kernel.name.startswith("aten::")]
    if len(own) <= _MOST_OPERATORS:
        return operators
    together = Launch(Kernel("PyTorch's operators", fingerprint(own), {}), (), {"operators": len(own)})
    return [together, *(launch for launch in operators if launch not in own)]


def _sums(tensor: Tensor) -> list[float]:
    """The norm, and then the sums of a Checksum."""
    generator = torch.Generator(tensor.device).manual_seed(0)
    totals = torch.zeros(1 + _SUMS, dtype=torch.float64, device=tensor.device)
    for chunk in tensor.detach().reshape(-1).split(_CHUNK):
        values = chunk.float().double()
        weights = torch.randn((_SUMS, len(values)), generator=generator, dtype=torch.float64, device=tensor.device)
        totals += (torch.cat([values[None], weights]) * values).sum(1)
    squares, *sums = totals.tolist()
    if not math.isfinite(squares):
        raise RuntimeError("the result is not finite")
    return [math.sqrt(squares), *sums]
