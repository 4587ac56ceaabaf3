"""The README's charts, which git tracks. They depend on nothing but the results of the most measured card."""

import collections
import re
import statistics
from collections.abc import Callable
from pathlib import Path

from benchmarks.harness.sets import DEFAULT
from tracking.analysis import rates
from tracking.analysis.variants import PEERS, colour
from tracking.publish import svg
from tracking.results.history import History
from tracking.results.result_file import ResultFile

DIRECTORY = "charts"

# What `variant=None` runs on Hopper, on the axes that have no `default`.
_KERNEL = "hopper"
_PEER_LABELS = {name: PEERS[name] for name in ("cudnn", "fa4", "fa2")} | {"flex_inductor": "flex_inductor"}
_HEADLINE = "Causal, bf16, batch 8, 16 heads of dim 128"
_TRACKED_LENGTH = 4096
# Below this, a call is too short to say much about a kernel.
_SHORTEST_MOD = 1024
_FORWARD, _BACKWARD = colour(DEFAULT), colour(_KERNEL)


def write(history: History, html_dir: Path) -> None:
    for name, chart in draw(history).items():
        (html_dir / DIRECTORY).mkdir(exist_ok=True)
        (html_dir / DIRECTORY / name).write_bytes(chart.encode())


def draw(history: History) -> dict[str, str]:
    """By file name, each chart that there are results for. A clone that lacks measured commits would draw others."""
    if history.is_shallow and history.off_branch:
        return {}
    points: collections.Counter[str] = collections.Counter()
    for result in history.results:
        points[result.machine] += len(result.readings.get("forward.Gpu.track_seconds", ()))
    card = max(sorted(points), key=points.__getitem__, default=None)
    results = [result for result in history.results if result.machine == card]
    charts = {
        "forward.svg": _throughput(results, "forward.Gpu", "Forward pass, TFLOP/s"),
        "backward.svg": _throughput(results, "backward.Gpu", "Backward pass, TFLOP/s"),
        "mods.svg": _mods(results),
        "history.svg": _history(results),
    }
    return {name: chart for name, chart in charts.items() if chart}


def _throughput(results: list[ResultFile], suite: str, title: str) -> str | None:
    def headline(result: ResultFile, method: str, variant: str) -> dict[str, float]:
        return _figures(result, f"{suite}.{method}", variant, r"headline-\d+")

    result = _newest_of_the_fullest(results, lambda result: len(headline(result, "track_seconds", _KERNEL)))
    if result is None:
        return None
    ours, ratios = headline(result, "track_seconds", _KERNEL), headline(result, "track_ratio", _KERNEL)
    cudnn = {case: ours[case] / ratios[case] for case in ours if case in ratios}
    seconds = {_KERNEL: ours}
    for peer in _PEER_LABELS:
        # The card's clock drifts between points, so a peer is placed by its ratio to cuDNN, and not by its own time.
        theirs = dict.fromkeys(cudnn, 1.0) if peer == "cudnn" else headline(result, "track_ratio", peer)
        seconds[peer] = {case: cudnn[case] * theirs[case] for case in cudnn if case in theirs}
    work = {case: found.amount for case in sorted(ours, key=_length) if (found := rates.work(suite, case))}
    series = [
        svg.Series(
            _PEER_LABELS.get(variant, "attnkern"),
            colour(DEFAULT if variant == _KERNEL else variant),
            [amount / times[case] if case in times else None for case, amount in work.items()],
            is_main=variant == _KERNEL,
        )
        for variant, times in seconds.items()
        if times.keys() & work.keys()
    ]
    if not series:
        return None
    heading = svg.Heading(title, _HEADLINE, _source(result))
    lengths = [str(_length(case)) for case in work]
    return svg.line_chart(heading, lengths, series, axis="Tokens", style="{:.0f}".format, level=_limit(result))


def _limit(result: ResultFile) -> svg.Level | None:
    seconds = _figures(result, "limits.Gpu.track_seconds", "torch", "matmul-bf16")
    work = rates.work("limits.Gpu", "matmul-bf16")
    return svg.Level("A plain matrix product", work.amount / seconds["matmul-bf16"]) if seconds and work else None


def _mods(results: list[ResultFile]) -> str | None:
    def ratios(result: ResultFile, suite: str) -> dict[str, float]:
        found = _figures(result, f"mods.{suite}.track_ratio", DEFAULT, r"mod-\w+-\d+")
        return {case: ratio for case, ratio in found.items() if _length(case) >= _SHORTEST_MOD}

    result = _newest_of_the_fullest(results, lambda at: len(ratios(at, "ForwardGpu")) + len(ratios(at, "BackwardGpu")))
    if result is None:
        return None
    passes = {"Forward": ratios(result, "ForwardGpu"), "Backward": ratios(result, "BackwardGpu")}
    cases = [case for found in passes.values() for case in found]
    mods = sorted({_mod(case) for case in cases})

    def speed(found: dict[str, float], mod: str) -> float | None:
        own = [ratio for case, ratio in found.items() if _mod(case) == mod]
        return 1 / statistics.geometric_mean(own) if own else None

    mods.sort(key=lambda mod: -(speed(passes["Forward"], mod) or 0))
    series = [
        svg.Series(label, shade, [speed(found, mod) for mod in mods], is_main=True)
        for (label, found), shade in zip(passes.items(), (_FORWARD, _BACKWARD), strict=True)
        if found
    ]
    shortest, longest = min(map(_length, cases)), max(map(_length, cases))
    lengths = f"{longest}" if shortest == longest else f"geometric mean over {shortest} to {longest}"
    subtitle = f"bf16, batch 8, 16 heads of dim 128; {lengths} tokens"
    heading = svg.Heading("Masks and score functions, speed against FlexAttention", subtitle, _source(result))
    return svg.bar_chart(heading, mods, series, style=_times, level=svg.Level("Dotted: compiled FlexAttention", 1))


def _history(results: list[ResultFile]) -> str | None:
    case = f"headline-{_TRACKED_LENGTH}"
    curves = [
        ("Hopper forward", _FORWARD, "forward.Gpu", _KERNEL),
        ("Hopper backward", _BACKWARD, "backward.Gpu", _KERNEL),
        ("Portable forward", colour("triton"), "forward.Gpu", "triton_tma"),
        ("Portable backward", colour("triton_persistent_tma"), "backward.Gpu", "triton_tma"),
    ]
    # An upgrade of torch must not pass for a commit's work, so one environment is drawn.
    rows: dict[str, list[tuple[ResultFile, list[float | None]]]] = {}
    for result in results:
        ratios = [_figures(result, f"{suite}.track_ratio", variant, case).get(case) for *_, suite, variant in curves]
        if any(ratios):
            rows.setdefault(result.environment, []).append((result, [ratio and 1 / ratio for ratio in ratios]))
    if not rows:
        return None
    measured, speeds = zip(*max(rows.values(), key=len), strict=True)
    series = [
        svg.Series(label, shade, values, is_main=variant == _KERNEL)
        for (label, shade, _, variant), values in zip(curves, zip(*speeds, strict=True), strict=True)
        if any(values)
    ]
    heading = svg.Heading(
        "Speed against cuDNN, commit by commit",
        f"{_HEADLINE}, {_TRACKED_LENGTH} tokens",
        _source(measured[-1], "up to"),
    )
    hashes, level = [result.commit[:8] for result in measured], svg.Level("cuDNN", 1)
    return svg.line_chart(heading, hashes, series, axis="Measured commits", style=_times, level=level, from_zero=False)


def _newest_of_the_fullest(results: list[ResultFile], count: Callable[[ResultFile], int]) -> ResultFile | None:
    """A whole grid stays on show until another whole grid is measured."""
    return max(filter(count, reversed(results)), key=count, default=None)


def _figures(result: ResultFile, benchmark: str, variant: str, cases: str) -> dict[str, float]:
    return {
        case: reading.value
        for (case, name), reading in result.readings.get(benchmark, {}).items()
        if name == variant and reading.value and re.fullmatch(cases, case)
    }


def _source(result: ResultFile, preposition: str = "at") -> str:
    return f"{result.machine.replace('-', ' ')}, {preposition} commit {result.commit[:8]}"


def _length(case: str) -> int:
    return int(case.rpartition("-")[2])


def _mod(case: str) -> str:
    return case.split("-")[1]


def _times(speed: float) -> str:
    return f"{speed:.2f}\N{MULTIPLICATION SIGN}"
