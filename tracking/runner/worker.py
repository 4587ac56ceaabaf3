"""A process that measures points of one commit on request, so that torch and CUDA start once and not per point."""

import functools
import importlib
import json
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any

import torch

from benchmarks.harness import measure, timed
from benchmarks.harness.sets import GRIDS
from benchmarks.harness.suite import NotInCommit, Skip
from tracking.analysis.variants import is_ours
from tracking.files import ROOT
from tracking.git import PACKAGE
from tracking.runner.checkout import measured_modules
from tracking.runner.points import Action, Missing, Point, Readings, all_missing
from tracking.runner.supervised import connect

# On any other device a time is the host's, which a fingerprint says nothing of.
_TRACED_DEVICE = "cuda"


class OnlyFrom:
    """Finds a commit's modules in one directory or not at all. Today's tree is on the path too, and would fill gaps."""

    def __init__(self, package_root: str) -> None:
        self._package_root = package_root
        # The working tree need not be a git repository.
        self._modules = [PACKAGE] if package_root == str(ROOT) else measured_modules()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in self._modules:
            return None
        spec = PathFinder.find_spec(name, [self._package_root] if path is None else path)
        if spec is None:
            raise NotInCommit(f"No module named {name!r}", name=name)
        return spec


def serve(connection: Connection, package_root: str) -> None:
    sys.meta_path.insert(0, OnlyFrom(package_root))
    while True:
        action, point, arguments = connection.recv()
        connection.send(None)  # The point's timeout starts now.
        try:
            readings = _answer(action, point, *arguments)
            # Other workers share the card. Between bursts, though, memory must stay where it is.
            if action not in ("hold", "burst"):
                torch.cuda.empty_cache()
        except Exception as error:
            traceback.print_exc()
            summary = f"{type(error).__name__}: {error}".strip().splitlines()[0]
            readings = all_missing(point, Missing("failed", summary))
        connection.send(readings)


def _answer(action: Action, point: Point, *arguments: int) -> Readings:
    suite = _suite(point.suite)
    if action == "prepare and trace":
        if not (readings := _answer("prepare", point)):
            _answer("trace", point)  # The answer is kept until the point is measured.
        return readings
    if action in ("trace", "trace alone"):
        return _trace(suite, point, is_alone=action == "trace alone")
    if action == "measure":
        return {name: _read(getattr(suite, name.rpartition(".")[2]), point) for name in point.benchmarks}
    # A suite that times nothing is checked by being prepared.
    owner = _alternation(point.suite) if action != "prepare" and hasattr(suite, "track_seconds") else None
    value = _read(getattr(owner, action) if owner else suite.prepare, point, *arguments)
    return {} if value is None else dict.fromkeys(point.benchmarks, value)


def _trace(suite: Any, point: Point, *, is_alone: bool) -> Readings:
    is_device_time = isinstance(suite, timed.Timed) and suite.grid.device == _TRACED_DEVICE
    if not is_ours(point.suite, point.variant) or not (is_device_time or point.suite.startswith("compiled.")):
        return {}
    from tracking.runner import tracing  # The other points need no Triton.

    traced = tracing.trace(point, is_alone=is_alone)
    # In a list, since a Missing among the readings would have this worker replaced.
    return {} if traced is None else {"trace": [traced]}


def _read(method: Callable[..., Any], point: Point, *arguments: int) -> Any:
    try:
        value = method(point.case, point.variant, *arguments)
    except Skip as skip:
        return Missing("skipped", str(skip))
    # Only plain, finite numbers pass: asv would read a NaN as a skip.
    return json.loads(json.dumps(value, allow_nan=False))


@functools.cache
def _suite(name: str) -> Any:
    module, _, class_name = name.rpartition(".")
    return getattr(importlib.import_module(f"benchmarks.{module}"), class_name)()


@functools.cache
def _alternation(suite: str) -> measure.Alternation:
    return measure.Alternation(GRIDS[suite])


if __name__ == "__main__":
    connection, (package_root,) = connect()
    serve(connection, package_root)
