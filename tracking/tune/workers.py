"""Processes that run jobs under a time limit, and are replaced when one hangs, crashes or raises."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

# Importing torch from a cold network disk. It does not count against a job's limit.
_START_SECONDS = 600.0
_PR_SET_PDEATHSIG = 1

Job = Callable[[], Any]


class Failure(NamedTuple):
    reason: str


@contextlib.contextmanager
def ending_if_hung(seconds: float) -> Iterator[None]:
    """In a job. No handler could interrupt a wait for the GPU, but a signal without one ends the process."""
    before = signal.signal(signal.SIGALRM, signal.SIG_DFL)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, before)
        signal.setitimer(signal.ITIMER_REAL, *timer)


class Workers:
    def __init__(self, count: int, timeout: float) -> None:
        self._workers = [_Worker(timeout) for _ in range(count)]

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *exception: object) -> None:
        # A CUDA context takes a while to go, so they all go together.
        for worker in self._workers:
            worker.kill()
        for worker in self._workers:
            worker.stop()

    def run(self, jobs: Sequence[Job]) -> list[Any]:
        """What each job returns, or a Failure. Afterwards every worker is idle."""
        waiting, results = deque(enumerate(jobs)), {}
        busy: dict[_Worker, int] = {}
        while waiting or busy:
            # One that is running has imported torch already, and may have the kernels.
            for worker in sorted(self._workers, key=lambda worker: not worker.is_running):
                if waiting and worker not in busy:
                    busy[worker], job = waiting.popleft()
                    worker.ask(job)
            wait([worker.connection for worker in busy], timeout=0.1)
            for worker in list(busy):
                if answer := worker.answer():
                    results[busy.pop(worker)] = answer[0]
        return [results[place] for place in range(len(jobs))]


class _Worker:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._process: multiprocessing.process.BaseProcess | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.is_alive()

    def ask(self, job: Job) -> None:
        if not self.is_running:
            self.stop()
            # A fork would inherit CUDA's state, which it cannot use.
            context = multiprocessing.get_context("spawn")
            self.connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs, os.getpid()), daemon=True)
            with theirs:
                self._process.start()
        self._deadline = time.monotonic() + _START_SECONDS
        self.connection.send(job)

    def answer(self) -> tuple[Any] | None:
        """None while the worker is still at it."""
        try:
            if self.connection.poll():
                answer = self.connection.recv()
            elif not self.is_running and not self.connection.poll():
                raise EOFError
            elif time.monotonic() > self._deadline:
                answer = (Failure(f"timed out after {self._timeout:g} s"),)
            else:
                return None
        except (EOFError, ConnectionError):
            answer = (Failure(self._cause_of_death()),)
        if answer is None:  # It has taken the job up.
            self._deadline = time.monotonic() + self._timeout
        elif isinstance(answer[0], Failure):
            self.stop()  # A CUDA error stays with its process.
        return answer

    def kill(self) -> None:
        if self._process is not None and self._process.pid is not None:
            # The whole group: a compiler that the worker started may be what hangs.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()

    def stop(self) -> None:
        if self._process is not None:
            self.kill()
            self._process.join()
            self._process = None
            self.connection.close()

    def _cause_of_death(self) -> str:
        assert self._process is not None
        self._process.join(timeout=10)
        if (status := self._process.exitcode) is None or status == -signal.SIGALRM:
            return "hung"
        return f"crashed: {signal.strsignal(-status) if status < 0 else f'exit status {status}'}"


def _serve(connection: Connection, parent: int) -> None:
    os.setsid()
    if sys.platform == "linux":
        # A hung worker would otherwise hold the GPU after the sweep was killed.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # The workers already fill the cores.
    os.environ["OMP_NUM_THREADS"] = "1"
    # A compiler that refuses a candidate prints all of its code.
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for descriptor in (1, 2):
        os.dup2(nowhere, descriptor)
    while os.getppid() == parent:
        try:
            job = connection.recv()
            connection.send(None)
            connection.send((job(),))
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{os.path.basename(frame.filename)}:{frame.lineno}"
            connection.send((Failure(f"failed in {place}: {type(error).__name__}: {error}".splitlines()[0]),))
