"""A process that imports torch once, and forks every process of the tracker's that needs it.

Imports would be half the cost of a commit that changes no kernel. multiprocessing's server would not do: a process has
only one, with its own Python and variables.
"""

import contextlib
import ctypes
import functools
import gc
import importlib
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import IO, NamedTuple, NoReturn
from unittest import mock

_PYTHON_OPTIONS = ("-P", "-u", "-X", "faulthandler")
_PR_SET_PDEATHSIG = 1


class Command(NamedTuple):
    arguments: Sequence[str]  # Python's: a script, -m and a module, or -c and code, and then its own
    environment: Mapping[str, str]  # What torch reads as it is imported must be as in the server's
    directory: str = "."
    compiles_for_gpu: bool = False


class Forked:
    """As a Popen. The process has a parent of its own, which reports on it."""

    def __init__(self, reports: Connection) -> None:
        self._reports = reports
        self._status: int | None = None
        self.pid: int = reports.recv()

    def poll(self, timeout: float | None = 0) -> int | None:
        if self._status is None and self._reports.poll(timeout):
            with self._reports:
                try:
                    self._status = self._reports.recv()
                except (EOFError, ConnectionError):  # It dies with its parent.
                    self._status = -signal.SIGKILL
        return self._status

    def wait(self, timeout: float | None = None) -> int:
        if (status := self.poll(timeout)) is None:
            raise subprocess.TimeoutExpired("a worker", timeout or 0)
        return status


class ForkServer:
    """It starts with its first command, and ends with this process."""

    def __init__(self, python: str, environment: Mapping[str, str]) -> None:
        self._python, self._environment = python, environment
        self._process: subprocess.Popen[bytes] | None = None

    def __reduce__(self) -> tuple[type["ForkServer"], tuple[str, Mapping[str, str]]]:
        """asv pickles its environments. A copy gets a process of its own."""
        return ForkServer, (self._python, self._environment)

    def start(self, command: Command, stdout: IO[bytes], stderr: IO[bytes], line: Connection | None = None) -> Forked:
        """With a `line`, the command's own arguments begin with its descriptor."""
        if self._process is None or self._process.poll() is not None:
            self._start()
        reports, theirs = Pipe()
        try:
            with theirs:
                descriptors = [each.fileno() for each in (theirs, stdout, stderr, line) if each is not None]
                socket.send_fds(self._socket, [b"."], descriptors)
            reports.send(tuple(command._replace(directory=os.path.abspath(command.directory))))
            return Forked(reports)
        except (EOFError, ConnectionError):
            raise ChildProcessError(f"The process that imports torch has died.\n{_text(self._errors)}") from None

    def run(self, command: Command) -> subprocess.CompletedProcess[str]:
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            status = self.start(command, stdout, stderr).wait()
            return subprocess.CompletedProcess([self._python, *command.arguments], status, _text(stdout), _text(stderr))

    def _start(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [self._python, *_PYTHON_OPTIONS, "-m", __name__, str(os.getpid()), str(theirs.fileno())],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=self._errors,
                stderr=self._errors,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )


def _die_with(parent: int) -> None:
    """A hung worker would otherwise hold the GPU after its owner was killed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        sys.exit()


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")


def _serve(owner: socket.socket) -> None:
    """It imports nothing of a commit's, and never starts CUDA, which a forked process could then not use."""
    importlib.import_module("torch")
    server = os.getpid()
    while descriptors := socket.recv_fds(owner, 1, 4)[1]:
        with Connection(descriptors.pop(0)) as reports:
            command = Command(*reports.recv())
            if command.compiles_for_gpu:
                _import_compilers()
            # Each collection would walk through torch, and so copy its pages.
            gc.freeze()
            if not os.fork():
                owner.close()
                _die_with(server)
                _watch(command, reports, descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


@functools.cache
def _import_compilers() -> None:
    importlib.import_module("torch._dynamo")
    # Inductor asks as it is imported, and the real answer would start CUDA.
    with mock.patch("torch.cuda.is_available", lambda: True):
        importlib.import_module("torch._inductor.compile_fx")
    # Each hashes its library's files, for the keys of its cache.
    importlib.import_module("torch._inductor.codecache").torch_key()
    importlib.import_module("triton.runtime.cache").triton_key()


def _watch(command: Command, reports: Connection, descriptors: list[int]) -> NoReturn:
    parent = os.getpid()
    if not (child := os.fork()):
        _die_with(parent)
        os.setsid()
        reports.send(os.getpid())  # Only now is there a group of that id to kill.
        reports.close()
        _become(command, *descriptors)
    for descriptor in descriptors:
        os.close(descriptor)
    with contextlib.suppress(ConnectionError):
        reports.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os._exit(0)


def _become(command: Command, stdout: int, stderr: int, line: int | None = None) -> NoReturn:
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    os.chdir(command.directory)
    os.environ.clear()
    os.environ.update(command.environment)
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    importlib.invalidate_caches()
    option = command.arguments[0]
    name, *arguments = command.arguments[option in ("-m", "-c") :]
    sys.argv[1:] = arguments if line is None else [str(line), *arguments]
    if option == "-c":
        exec(name, {"__name__": "__main__"})
    elif option == "-m":
        runpy.run_module(name, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(name, run_name="__main__")
    sys.exit()


if __name__ == "__main__":
    _die_with(int(sys.argv[1]))
    _serve(socket.socket(fileno=int(sys.argv[2])))
