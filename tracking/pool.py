"""Gets the points of one commit measured by worker processes, whatever those points do to them."""

import contextlib
import dataclasses
import math
import multiprocessing.connection
import os
import signal
import subprocess
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path

from tracking import demands
from tracking.interpreter import Interpreter, SetupError
from tracking.messages import Missing, Point, Readings, Step, all_missing, has_failed

WORKERS_VARIABLE = "ATTNKERN_BENCH_WORKERS"
# A CUDA context and a case of the usual size. Larger ones wait their turn. A card of 80 GB has room for 16.
_GPU_BYTES_PER_WORKER = 4864 << 20
_GPU_BYTES_PER_CONTEXT = 1 << 30
# Importing torch from a cold network disk. It does not count against a point's timeout.
_START_SECONDS = 600.0


def measure(
    points: Sequence[Point],
    python: Interpreter,
    package_root: Path,
    on_prepared: Callable[[Point], None] = lambda _: None,
) -> Generator[tuple[Point, Readings], None, None]:
    """Yields each point as soon as it is known.

    Importing, compiling and checking take most of the time, so the workers do that all at once. Then the points
    are measured one at a time, each by the worker that prepared it.
    """
    shares = _share_out(points, worker_limit(python))
    workers = {_Worker(python, package_root): share for share in shares}
    room = python.setup.get("gpu_bytes", math.inf) - len(workers) * _GPU_BYTES_PER_CONTEXT
    try:
        ready = {point: worker for worker, share in workers.items() for point in share}
        for point, readings in _run("prepare", {worker: deque(share) for worker, share in workers.items()}, room):
            if readings:
                del ready[point]
                yield point, readings
            else:
                on_prepared(point)
        for point in points:
            if point in ready:
                yield from _run("measure", {ready[point]: deque([point])}, room)
    finally:
        # A CUDA context takes a while to go, so they all go together.
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.stop()


def worker_limit(python: Interpreter) -> int:
    if chosen := os.environ.get(WORKERS_VARIABLE):
        if not chosen.isdecimal() or int(chosen) < 1:
            raise SetupError(f"{WORKERS_VARIABLE} is {chosen!r}; expected a positive integer")
        return int(chosen)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if python.device == "cuda":
        return max(1, min(cores, python.setup["gpu_bytes"] // _GPU_BYTES_PER_WORKER))
    return cores


def _share_out(points: Sequence[Point], limit: int) -> list[list[Point]]:
    """A team stays with one worker, which then imports and compiles once what its points have in common."""
    teams = defaultdict(list)
    for point in points:
        teams[demands.team(point)].append(point)
    shares: list[list[Point]] = [[] for _ in range(min(limit, len(teams)))]
    # The largest teams go first, each to the worker with the fewest points so far.
    for team in sorted(teams.values(), key=len, reverse=True):
        min(shares, key=len).extend(team)
    return shares


def _run(step: Step, queues: dict["_Worker", deque[Point]], room: float) -> Iterator[tuple[Point, Readings]]:
    """Takes every worker through its queue, as many at a time as fit in `room` bytes of the card, and at least one."""
    busy: dict[_Worker, int] = {}  # the bytes that each may hold
    while any(queues.values()):
        for worker, queue in queues.items():
            if queue and worker not in busy:
                needed = demands.gpu_bytes(queue[0])
                if not busy or sum(busy.values()) + needed <= room:
                    worker.ask(step, queue[0])
                    busy[worker] = needed
        multiprocessing.connection.wait([worker.connection for worker in busy], timeout=0.25)
        for worker in list(busy):
            if (readings := worker.answer(queues[worker][0])) is not None:
                del busy[worker]
                yield queues[worker].popleft(), readings


class _Worker:
    """A worker process, replaced after any failure: a CUDA error stays with its process."""

    def __init__(self, python: Interpreter, package_root: Path) -> None:
        self._python, self._package_root = python, package_root
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, step: Step, point: Point) -> None:
        if self._process is None or self._process.poll() is not None:
            self.stop()
            self._start()
        self._output.truncate(0)
        self._deadline = time.monotonic() + _START_SECONDS
        self.connection.send((step, point))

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


def _cause_of_death(process: subprocess.Popen[bytes]) -> str:
    try:
        status = process.wait(timeout=10)
    except subprocess.TimeoutExpired:
        return "the worker stopped answering"
    return f"the worker died: {signal.strsignal(-status) if status < 0 else f'exit status {status}'}"
