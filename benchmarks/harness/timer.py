"""Times calls side by side, so that whatever drifts (clocks, heat, other load) moves them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

Call = Callable[[], object]

# A sample is the median of a burst of calls that lasts about this long, or of one call where that is longer.
_BURST_SECONDS = 2e-3
_MOST_CALLS = 8
# Five times the L2 of an H100 or H200.
_FLUSH_BYTES = 256 << 20
# The top clock of those cards. A slower clock only makes the head start longer.
_CYCLES_PER_SECOND = 2e9


class HeadStart(NamedTuple):
    """Bounds on the seconds for which the GPU spins before a burst."""

    # The host is slow to resume after waiting for the GPU.
    shortest: float
    # A call that waits for the GPU can never be queued ahead, so there is no use in waiting long for it.
    longest: float


FOR_PLAIN_CALLS = HeadStart(0.5e-3, 10e-3)
# Autograd queues a GPU's work from a thread that has to wake first, and a call launches several kernels. It returns
# once they are queued, on the stream of the forward pass, so the two events still enclose them.
FOR_AUTOGRAD = HeadStart(3e-3, 50e-3)


class _Burst(NamedTuple):
    seconds: float  # the median call
    launch_seconds: float  # host time to queue one call


_RunBurst = Callable[[Call, int, float], _Burst]


def side_by_side(
    calls: Mapping[str, Call],
    *,
    device: str = "cuda",
    rounds: int = 10,
    head_start: HeadStart = FOR_PLAIN_CALLS,
    clean_l2: bool = False,
) -> dict[str, list[float]]:
    """Seconds per call, one sample a round. Each round runs every call, and starts one further along."""
    run_burst = burst_runner(device, clean_l2)
    warm = {name: WarmCall(call, run_burst, head_start) for name, call in calls.items()}

    names = list(calls)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(warm[name].sample(warm[name].count))
    return samples


def burst_runner(device: str, clean_l2: bool) -> _RunBurst:
    """L2 is flushed by a write, or with `clean_l2` by a read.

    A write leaves it dirty, and the call then pays for storing up to 50 MB: little beside a prefill, and as much as
    the whole of a short decode.
    """
    return _GpuBursts(clean_l2) if device == "cuda" else _cpu_burst


class WarmCall:
    def __init__(self, call: Call, run_burst: _RunBurst, head_start: HeadStart) -> None:
        self._call, self._run_burst, self._head_start = call, run_burst, head_start
        run_burst(call, 1, 0.0)  # The first call may compile, load or allocate.
        seconds, self._launch_seconds = run_burst(call, 1, head_start.longest / 5)
        self.count = max(1, min(_MOST_CALLS, int(_BURST_SECONDS / seconds)))  # the calls that make a burst

    def sample(self, count: int) -> float:
        spin = min(self._head_start.shortest + 2 * count * self._launch_seconds, self._head_start.longest)
        return self._run_burst(self._call, count, spin).seconds


class _GpuBursts:
    """Device time between two events, with a cold L2 and without the cost of launching."""

    def __init__(self, clean_l2: bool) -> None:
        buffer = torch.empty(_FLUSH_BYTES, dtype=torch.int8, device="cuda")
        # A sum of int8 would first write a wider copy.
        self._flush: Call = buffer.view(torch.float32).sum if clean_l2 else buffer.zero_

    def __call__(self, call: Call, count: int, head_start: float) -> _Burst:
        events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(count)]
        # The GPU spins while the host queues the burst, so it never waits for a launch between two events.
        torch.cuda._sleep(int(head_start * _CYCLES_PER_SECOND))
        began = time.perf_counter()
        for start, end in events:
            self._flush()
            start.record()
            call()
            end.record()
        queued = time.perf_counter()
        torch.cuda.synchronize()
        milliseconds = statistics.median(start.elapsed_time(end) for start, end in events)
        return _Burst(milliseconds / 1e3, (queued - began) / count)


def _cpu_burst(call: Call, count: int, head_start: float) -> _Burst:
    seconds = []
    for _ in range(count):
        began = time.perf_counter()
        waited_before = _seconds_waiting_for_a_core()
        call()
        waited = _seconds_waiting_for_a_core() - waited_before
        seconds.append(time.perf_counter() - began - waited)
    return _Burst(statistics.median(seconds), 0.0)


def _seconds_waiting_for_a_core() -> float:
    """Time that other processes took from this thread. CPU time would leave that out too, but also a call's sleeps."""
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as counters:
            return int(counters.read().split()[1]) / 1e9
    except OSError:
        return 0.0
