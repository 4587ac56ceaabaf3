"""The command line of `nox -s cliffs`."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence

from benchmarks.harness.cases import Pass
from benchmarks.harness.kernels import PEERS
from benchmarks.harness.sets import DEFAULT, GRIDS
from tracking import SetupError, options
from tracking.analysis.rates import LIMIT_SUITES
from tracking.bench.__main__ import measure
from tracking.bench.choice import Choice, points_of
from tracking.bench.table import figure
from tracking.cliffs import draws, report
from tracking.runner.interpreter import interpreter
from tracking.runner.points import Point, Readings, has_failed
from tracking.text import quiet_on_closed_pipe, say, terminal_text

_INTERRUPTED = 130
_MOST_DRAWS = 10_000
_USUAL_PEERS = {
    ("serving", "cuda"): ("fa3",),
    ("training", "cuda"): ("cudnn", "fa2", "fa4", "efficient", "flex"),
    ("serving", "cpu"): ("sdpa",),
    ("training", "cpu"): ("sdpa",),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nox -s cliffs --",
        description="Times the default kernel beside the best peer on seeded random calls, and prints the worst.",
    )
    add = parser.add_argument
    add("kind", nargs="?", choices=draws.KINDS, default="serving", help="training times both passes (default: serving)")
    add("--seed", type=int, default=0)
    add("--count", type=_count, default=20, help="how many calls to draw (default: 20)")
    add("--peers", nargs="+", action="extend", default=[], metavar="NAME", help=f"of {', '.join(PEERS)}")
    add("--worst", type=_count, default=10, metavar="N", help="how many of the slowest to print (default: 10)")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= _MOST_DRAWS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {_MOST_DRAWS}")
    return int(text)


def _points(given: argparse.Namespace, peers: Sequence[str], device: str) -> list[Point]:
    shapes = draws.shapes(given.kind, given.seed, given.count, device)
    variants = [DEFAULT, *(peers or _USUAL_PEERS[given.kind, device])]
    calls = Choice(shapes, variants, [Pass.BOTH if given.kind == "training" else Pass.FORWARD]).points(device, say)
    # No draw is in fp8.
    suite = LIMIT_SUITES[device]
    limits = points_of([(suite, case, "torch") for case in GRIDS[suite].cases if "e4m3" not in case])
    return [dataclasses.replace(point, index=index) for index, point in enumerate([*limits, *calls])]


@quiet_on_closed_pipe()
def main(arguments: Sequence[str] | None = None) -> int:
    given = _parser().parse_intermixed_args(arguments)
    measured: dict[Point, Readings] = {}
    status = 0
    try:
        peers = list(dict.fromkeys(options.listed(given.peers)))
        for name in peers:
            if name not in PEERS:
                raise options.unknown("peer", name, PEERS)
        measure(_points(given, peers, interpreter().device), measured)
    except (SetupError, OSError) as error:
        options.fail(error)
    except KeyboardInterrupt:
        if not measured:
            return _INTERRUPTED
        status = _INTERRUPTED
    print(f"{given.kind.capitalize()} calls of seed {given.seed} on {interpreter().machine_name}")
    for line in report.lines(measured, interpreter().device, given.worst):
        print(terminal_text(line))
    timed = {point.variant for point, readings in measured.items() if figure(point, readings, "seconds")}
    return status or int(not timed >= {DEFAULT, *peers} or any(map(has_failed, measured.values())))


if __name__ == "__main__":
    sys.exit(main())
