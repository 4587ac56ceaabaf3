"""The card that is tuned, and processes that run jobs on it. One is replaced when a job hangs, crashes or raises."""

import contextlib
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from attnkern.backend import Capability
from attnkern.triton._compat import INTERPRETED
from tracking import SetupError
from tracking.runner.fork_server import Command, ForkServer
from tracking.runner.supervised import Lost, Supervised, wait_for_any

OLDEST = (8, 0)
# A CUDA context, the largest shape and the oracle's float64.
_BYTES_PER_WORKER = 4864 << 20
Job = Callable[[], Any]


class Machine(NamedTuple):
    device: str
    name: str
    uuid: str
    capability: Capability
    workers: int  # as many as its cores and the card's memory have room for


def has_gpu() -> bool:
    return torch.cuda.is_available() and torch.version.hip is None


def this_machine() -> Machine:
    if not has_gpu():
        raise SetupError(f"tuning needs an NVIDIA GPU, and torch {torch.__version__} finds none. --list needs no GPU")
    if INTERPRETED:
        raise SetupError("TRITON_INTERPRET is set, and the interpreter's time is not the card's")
    card = torch.cuda.get_device_properties(0)
    if (card.major, card.minor) < OLDEST:
        raise SetupError(f"the kernels need sm_80 or later, and {card.name} is sm_{card.major}{card.minor}")
    workers = max(1, min(len(os.sched_getaffinity(0)), card.total_memory // _BYTES_PER_WORKER))
    return Machine("cuda", card.name, str(card.uuid), (card.major, card.minor), workers)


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
        server, command = ForkServer(sys.executable, environment), Command(["-m", "tracking.tune.worker"], environment)
        self._workers = [Supervised(server, command) for _ in range(count)]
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
