"""Shares the points of a commit among worker processes, which prepare them at once and measure them in turn."""

import contextlib
import dataclasses
import errno
import math
import os
import time
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path

from tracking import SetupError
from tracking.runner import estimates
from tracking.runner.interpreter import Interpreter
from tracking.runner.points import Action, Missing, Point, Readings, all_missing, first_missing, has_failed
from tracking.runner.supervised import Lost, Supervised, wait_for_any

WORKERS_VARIABLE = "ATTNKERN_BENCH_WORKERS"
# A CUDA context and a case of the usual size. Larger ones wait their turn. A card of 80 GB has room for 16.
_GPU_BYTES_PER_WORKER = 4864 << 20
_GPU_BYTES_PER_CONTEXT = 1 << 30
# An interruption loses about this much preparing. Each phase ends with idle workers, so shorter ones would cost time.
_PHASE_SECONDS = 150.0
_SECONDS_BETWEEN_LINES = 5.0


class WorkerProcess(Supervised):
    """A worker process, replaced after any failure: a CUDA error stays with its process."""

    def __init__(self, python: Interpreter, package_root: Path) -> None:
        super().__init__(python.server, python.worker("tracking.runner.worker", package_root))

    def ask(self, action: Action, point: Point, *arguments: int) -> None:
        self.send((action, point, arguments))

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

    def call(self, action: Action, point: Point, *arguments: int) -> Readings:
        self.ask(action, point, *arguments)
        while (readings := self.answer(point)) is None:
            wait_for_any([self])
        return readings


def measure(
    points: Sequence[Point],
    python: Interpreter,
    package_root: Path,
    on_prepared: Callable[[Point], None] = lambda _: None,
) -> Generator[tuple[Point, Readings], None, None]:
    """Yields each point as soon as it is known."""
    pool = Pool(points, python, package_root, worker_limit(python))
    with stopping([pool]):
        yield from measure_on(pool, points, python, "prepare", on_prepared)


def measure_on(
    pool: "Pool",
    points: Sequence[Point],
    python: Interpreter,
    preparation: Action,
    on_prepared: Callable[[Point], None],
) -> Iterator[tuple[Point, Readings]]:
    """Importing, compiling and checking take most of the time, so the workers do that all at once.

    After each phase of it the points that are ready are measured one at a time, each by the worker that prepared it.
    """
    pool.assign(points)
    while pool.has_work:
        ready = {}
        for _, point, readings in prepare([pool], preparation, python, seconds=_PHASE_SECONDS):
            if readings:
                yield point, readings
            else:
                ready[point] = pool.worker_of[point]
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


class Pool:
    """The workers of one commit, and the points that they have yet to prepare.

    A worker takes a whole group, and so imports and compiles once what its points have in common.
    """

    def __init__(self, points: Sequence[Point], python: Interpreter, package_root: Path, limit: int) -> None:
        self.gpu_bytes = {point: estimates.gpu_bytes(point) for point in points}
        count = min(limit, len(set(map(estimates.group, points))))
        # A process starts with its first request.
        self._queues: dict[WorkerProcess, list[Point]] = {WorkerProcess(python, package_root): [] for _ in range(count)}
        self.worker_of: dict[Point, WorkerProcess] = {}
        self.assign(points)

    def assign(self, points: Sequence[Point]) -> None:
        """Makes these the points that are yet to come. A group stays with the worker that has compiled for it."""
        groups = defaultdict(list)
        # Large points go first, and small ones then fill the room that is left.
        for point in sorted(points, key=self.gpu_bytes.__getitem__, reverse=True):
            groups[estimates.group(point)].append(point)
        self._groups: deque[list[Point]] = deque()
        self._queues = {worker: [] for worker in self._queues}
        for group in sorted(groups.values(), key=len, reverse=True):
            if worker := next(filter(None, map(self.worker_of.get, group)), None):
                self._queues[worker] += group
            else:
                self._groups.append(group)

    @property
    def workers(self) -> list[WorkerProcess]:
        return list(self._queues)

    @property
    def has_work(self) -> bool:
        return bool(self._groups) or any(self._queues.values())

    def next_for(self, worker: WorkerProcess, room: float) -> Point | None:
        """A point of the worker's group, or of a new one, that fits in `room` bytes of the card."""
        queue = self._queues[worker]
        if not queue and self._groups:
            queue.extend(self._groups.popleft())
        if point := next((point for point in queue if self.gpu_bytes[point] <= room), None):
            queue.remove(point)
            self.worker_of[point] = worker
        return point


def prepare(
    pools: Sequence[Pool], action: Action, python: Interpreter, seconds: float = math.inf
) -> Iterator[tuple[Pool, Point, Readings]]:
    """Takes points through `action`, as many at a time as fit on the card, and at least one.

    After `seconds` it starts no more of them. When it ends, every worker is idle.
    """
    workers = {worker: pool for pool in pools for worker in pool.workers}
    room = python.setup.get("gpu_bytes", math.inf) - len(workers) * _GPU_BYTES_PER_CONTEXT
    busy: dict[WorkerProcess, Point] = {}

    def start_idle_workers() -> None:
        for worker, pool in workers.items():
            left = room - sum(workers[other].gpu_bytes[point] for other, point in busy.items()) if busy else math.inf
            if worker not in busy and (point := pool.next_for(worker, left)):
                worker.ask(action, point)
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
def stopping(pools: Sequence[Pool]) -> Iterator[None]:
    try:
        yield
    finally:
        workers = [worker for pool in pools for worker in pool.workers]
        # A CUDA context takes a while to go, so they all go together.
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.stop()


class Progress:
    def __init__(self, total: int, say: Callable[[str], None]) -> None:
        self.total, self.done = total, 0
        self._say = say
        self._prepared: set[Point] = set()
        self._said_at = time.monotonic()
        say(f"Preparing {total} point{'s' * (total != 1)}: compiling and checking")

    def prepared(self, point: Point) -> None:
        self._prepared.add(point)
        if len(self._prepared) == self.total or time.monotonic() > self._said_at + _SECONDS_BETWEEN_LINES:
            self._say(f"Prepared {len(self._prepared)} of {self.total}")
            self._said_at = time.monotonic()

    def finished(self, point: Point) -> str:
        """The count, to start the point's line with."""
        self._prepared.add(point)  # One that was skipped, or failed its check, is over without being prepared.
        self.done += 1
        return f"[{self.done:{len(str(self.total))}}/{self.total}]"
