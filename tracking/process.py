"""The runner's hold on one worker: starting it, asking it, and outliving whatever a point does to it."""

import contextlib
import dataclasses
import multiprocessing.connection
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from tracking.interpreter import Interpreter
from tracking.messages import Missing, Point, Readings, Step, all_missing, has_failed

# Importing torch from a cold network disk. It does not count against a point's timeout.
_START_SECONDS = 600.0


class WorkerProcess:
    """A worker process, replaced after any failure: a CUDA error stays with its process."""

    def __init__(self, python: Interpreter, package_root: Path) -> None:
        self._python, self._package_root = python, package_root
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, step: Step, point: Point, *arguments: int) -> None:
        if self._process is None or self._process.poll() is not None:
            self.stop()
            self._start()
        self._output.truncate(0)
        self._deadline = time.monotonic() + _START_SECONDS
        self.connection.send((step, point, arguments))

    def answer(self, point: Point) -> Readings | None:
        """None while the worker is still at it."""
        assert self._process is not None
        try:
            if self.connection.poll():
                readings = self.connection.recv()
                if readings is None:  # It has taken the point up.
                    self._deadline = time.monotonic() + point.timeout
                    return None
            elif self._process.poll() is not None:
                raise EOFError
            elif time.monotonic() > self._deadline:
                readings = all_missing(point, Missing("failed", f"timed out after {point.timeout:g} s"))
            else:
                return None
        except (EOFError, ConnectionError):
            readings = all_missing(point, Missing("failed", _cause_of_death(self._process)))
        if has_failed(readings):
            self._output.seek(0)
            output = self._output.read().decode(errors="replace")
            readings = {name: dataclasses.replace(missing, output=output) for name, missing in readings.items()}
            self.stop()
        return readings

    def call(self, step: Step, point: Point, *arguments: int) -> Readings:
        self.ask(step, point, *arguments)
        while (readings := self.answer(point)) is None:
            wait_for_any([self])
        return readings

    def kill(self) -> None:
        if self._process is not None:
            # The whole group: a compiler that the worker started may be what hangs.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def stop(self) -> None:
        if self._process is not None:
            self.kill()
            self._process.wait()
            self._process = None
            self._resources.close()

    def _start(self) -> None:
        self._resources = contextlib.ExitStack()
        self._output = self._resources.enter_context(tempfile.TemporaryFile("a+b", buffering=0))  # noqa: SIM115
        scratch = self._resources.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        self.connection, theirs = multiprocessing.connection.Pipe()
        self._resources.enter_context(self.connection)
        with theirs:
            arguments = [str(os.getpid()), str(theirs.fileno()), str(self._package_root)]
            self._process = subprocess.Popen(
                [self._python.python, "-P", "-u", "-X", "faulthandler", "-m", "tracking.worker", *arguments],
                env=self._python.environment(self._package_root),
                cwd=scratch,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )


def wait_for_any(workers: Iterable[WorkerProcess]) -> None:
    """Returns at the first message, or soon enough to notice a timeout."""
    multiprocessing.connection.wait([worker.connection for worker in workers], timeout=0.25)


def _cause_of_death(process: subprocess.Popen[bytes]) -> str:
    try:
        status = process.wait(timeout=10)
    except subprocess.TimeoutExpired:
        return "the worker stopped answering"
    return f"the worker died: {signal.strsignal(-status) if status < 0 else f'exit status {status}'}"
