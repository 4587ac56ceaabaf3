"""Processes that run jobs under a time limit, and are replaced when one hangs, crashes or raises."""

import contextlib
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tracking.supervised import Lost, Supervised, wait_for_any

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
        # The workers already fill the cores, and must find every module that a job names.
        environment = os.environ | {
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        self._workers = [Supervised(sys.executable, "tracking.tune.worker", (), environment) for _ in range(count)]
        self._timeout = timeout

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
        busy: dict[Supervised, int] = {}
        while waiting or busy:
            # One that is running has imported torch already, and may have the kernels.
            for worker in sorted(self._workers, key=lambda worker: not worker.is_running):
                if waiting and worker not in busy:
                    busy[worker], job = waiting.popleft()
                    worker.send(job)
            wait_for_any(busy)
            for worker in list(busy):
                if (answer := worker.receive(self._timeout)) is not None:
                    results[busy.pop(worker)] = result = _result(answer)
                    if isinstance(result, Failure):
                        worker.stop()  # A CUDA error stays with its process.
        return [results[place] for place in range(len(jobs))]


def _result(answer: tuple[Any] | Lost) -> Any:
    if isinstance(answer, Lost):
        return Failure("hung" if answer.status == -signal.SIGALRM else answer.reason)
    return answer[0]
