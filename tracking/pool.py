"""Shares the points of a commit among worker processes, which prepare them at once and measure them in turn."""

import contextlib
import math
import os
import time
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path

from tracking import demands
from tracking.interpreter import Interpreter, SetupError
from tracking.messages import Point, Readings, Step
from tracking.process import WorkerProcess
from tracking.supervised import wait_for_any

WORKERS_VARIABLE = "ATTNKERN_BENCH_WORKERS"
# A CUDA context and a case of the usual size. Larger ones wait their turn. A card of 80 GB has room for 16.
_GPU_BYTES_PER_WORKER = 4864 << 20
_GPU_BYTES_PER_CONTEXT = 1 << 30
# An interruption loses about this much preparing. Each wave ends with idle workers, so shorter ones would cost time.
_WAVE_SECONDS = 150.0


def measure(
    points: Sequence[Point],
    python: Interpreter,
    package_root: Path,
    on_prepared: Callable[[Point], None] = lambda _: None,
) -> Generator[tuple[Point, Readings], None, None]:
    """Yields each point as soon as it is known.

    Importing, compiling and checking take most of the time, so the workers do that all at once. After each wave of
    it the points that are ready are measured one at a time, each by the worker that prepared it.
    """
    crew = Crew(points, python, package_root, worker_limit(python))
    with dismissing([crew]):
        while crew.has_work:
            ready = {}
            for _, point, readings in prepare([crew], "prepare", python, seconds=_WAVE_SECONDS):
                if readings:
                    yield point, readings
                else:
                    ready[point] = crew.worker_of[point]
                    on_prepared(point)
            for point in filter(ready.__contains__, points):
                yield point, ready[point].call("measure", point)


def worker_limit(python: Interpreter) -> int:
    if chosen := os.environ.get(WORKERS_VARIABLE):
        if not chosen.isdecimal() or int(chosen) < 1:
            raise SetupError(f"{WORKERS_VARIABLE} is {chosen!r}; expected a positive integer")
        return int(chosen)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if python.device == "cuda":
        return max(1, min(cores, python.setup["gpu_bytes"] // _GPU_BYTES_PER_WORKER))
    return cores


class Crew:
    """The workers of one commit, and the points that they have yet to prepare.

    A worker takes a whole team, and so imports and compiles once what its points have in common.
    """

    def __init__(self, points: Sequence[Point], python: Interpreter, package_root: Path, limit: int) -> None:
        self.gpu_bytes = {point: demands.gpu_bytes(point) for point in points}
        teams = defaultdict(list)
        # Large points go first, and small ones then fill the room that is left.
        for point in sorted(points, key=self.gpu_bytes.__getitem__, reverse=True):
            teams[demands.team(point)].append(point)
        self._teams = deque(sorted(teams.values(), key=len, reverse=True))
        self._queues: dict[WorkerProcess, list[Point]] = {
            WorkerProcess(python, package_root): [] for _ in range(min(limit, len(teams)))
        }
        self.worker_of: dict[Point, WorkerProcess] = {}

    @property
    def workers(self) -> list[WorkerProcess]:
        return list(self._queues)

    @property
    def has_work(self) -> bool:
        return bool(self._teams) or any(self._queues.values())

    def next_for(self, worker: WorkerProcess, room: float) -> Point | None:
        """A point of the worker's team, or of a new one, that fits in `room` bytes of the card."""
        queue = self._queues[worker]
        if not queue and self._teams:
            queue.extend(self._teams.popleft())
        if point := next((point for point in queue if self.gpu_bytes[point] <= room), None):
            queue.remove(point)
            self.worker_of[point] = worker
        return point


def prepare(
    crews: Sequence[Crew], step: Step, python: Interpreter, seconds: float = math.inf
) -> Iterator[tuple[Crew, Point, Readings]]:
    """Takes points through `step`, as many at a time as fit on the card, and at least one.

    After `seconds` it starts no more of them. When it ends, every worker is idle.
    """
    workers = {worker: crew for crew in crews for worker in crew.workers}
    room = python.setup.get("gpu_bytes", math.inf) - len(workers) * _GPU_BYTES_PER_CONTEXT
    busy: dict[WorkerProcess, Point] = {}

    def start_idle_workers() -> None:
        for worker, crew in workers.items():
            left = room - sum(workers[other].gpu_bytes[point] for other, point in busy.items()) if busy else math.inf
            if worker not in busy and (point := crew.next_for(worker, left)):
                worker.ask(step, point)
                busy[worker] = point

    deadline = time.monotonic() + seconds
    start_idle_workers()
    while busy:
        wait_for_any(busy)
        for worker, point in list(busy.items()):
            if (readings := worker.answer(point)) is not None:
                del busy[worker]
                yield workers[worker], point, readings
        if time.monotonic() < deadline:
            start_idle_workers()


@contextlib.contextmanager
def dismissing(crews: Sequence[Crew]) -> Iterator[None]:
    try:
        yield
    finally:
        workers = [worker for crew in crews for worker in crew.workers]
        # A CUDA context takes a while to go, so they all go together.
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.stop()
