"""The runner's hold on one worker: asking it for a point, and turning its loss into that point's failure."""

import dataclasses
import errno
import os
from pathlib import Path

from tracking.interpreter import Interpreter, SetupError
from tracking.messages import Missing, Point, Readings, Step, all_missing, first_missing, has_failed
from tracking.supervised import Lost, Supervised, wait_for_any


class WorkerProcess(Supervised):
    """A worker process, replaced after any failure: a CUDA error stays with its process."""

    def __init__(self, python: Interpreter, package_root: Path) -> None:
        super().__init__(python.python, "tracking.worker", [str(package_root)], python.environment(package_root))

    def ask(self, step: Step, point: Point, *arguments: int) -> None:
        self.send((step, point, arguments))

    def answer(self, point: Point) -> Readings | None:
        """None while the worker is still at it."""
        if (readings := self.receive(point.timeout)) is None:
            return None
        if isinstance(readings, Lost):
            readings = all_missing(point, Missing("failed", readings.reason))
        if has_failed(readings):
            output, why = self.output(), first_missing(readings)
            # That is no fault of the commit, and must not be stored as one.
            if why and any(os.strerror(code) in why.reason for code in (errno.ENOSPC, errno.EDQUOT)):
                raise SetupError(f"Cannot measure {point}: {why.reason}")
            readings = {name: dataclasses.replace(missing, output=output) for name, missing in readings.items()}
            self.stop()
        return readings

    def call(self, step: Step, point: Point, *arguments: int) -> Readings:
        self.ask(step, point, *arguments)
        while (readings := self.answer(point)) is None:
            wait_for_any([self])
        return readings
