"""A process that answers requests under a time limit, and whose owner outlives whatever a request does to it."""

import contextlib
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from tracking.runner.fork_server import Command, Forked, ForkServer

# Imports from a cold network disk. It does not count against a request's limit.
_START_SECONDS = 600.0


class Lost(NamedTuple):
    """In place of the answer of a process that ran out of time or died."""

    reason: str
    status: int | None = None


class Supervised:
    """Runs a module that calls `connect`. That answers a request with None as it takes it up, and then in full."""

    def __init__(self, server: ForkServer, command: Command) -> None:
        """The command runs in a scratch directory."""
        self._server, self._command = server, command
        self._process: Forked | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def send(self, request: Any) -> None:
        if not self.is_running:
            self.stop()
            self._start()
        self._output.truncate(self._output.seek(0))
        self._deadline = time.monotonic() + _START_SECONDS
        self.connection.send(request)

    def receive(self, timeout: float) -> Any:
        """The answer, Lost, or None while the process is still at it."""
        assert self._process is not None
        try:
            # Asked first, since a process may answer and then die.
            is_running = self.is_running
            if self.connection.poll():
                if (answer := self.connection.recv()) is None:
                    self._deadline = time.monotonic() + timeout
                return answer
            if not is_running:
                raise EOFError
        except (EOFError, ConnectionError):
            return _cause_of_death(self._process)
        return Lost(f"timed out after {timeout:g} s") if time.monotonic() > self._deadline else None

    def output(self) -> str:
        """What it has printed since the last request."""
        self._output.seek(0)
        return self._output.read().decode(errors="replace")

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
            command = self._command._replace(directory=scratch)
            self._process = self._server.start(command, self._output, self._output, theirs)


def wait_for_any(workers: Iterable[Supervised]) -> None:
    """Returns at the first message, or soon enough to notice a timeout."""
    multiprocessing.connection.wait([worker.connection for worker in workers], timeout=0.25)


def connect() -> tuple[multiprocessing.connection.Connection, list[str]]:
    """In the supervised process: the line to its owner, and its arguments."""
    descriptor, *arguments = sys.argv[1:]
    return multiprocessing.connection.Connection(int(descriptor)), arguments


def _cause_of_death(process: Forked) -> Lost:
    try:
        status = process.wait(timeout=10)
    except subprocess.TimeoutExpired:
        return Lost("the worker stopped answering")
    return Lost(f"the worker died: {signal.strsignal(-status) if status < 0 else f'exit status {status}'}", status)
