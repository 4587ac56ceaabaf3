"""Command-line options that several commands share, and their errors."""

import argparse
import difflib
from collections.abc import Collection

from benchmarks.harness import sets
from tracking.interpreter import SetupError
from tracking.shards import Shard, parse_shard


def add_set_and_shard(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--set", choices=sets.SET_NAMES, help="the set of points")
    parser.add_argument("--shard", type=_shard, metavar="I/N", help="only the I-th of N parts of the cases, from 1")


def unknown(kind: str, name: str, known: Collection[str]) -> SetupError:
    near = difflib.get_close_matches(name, known, n=5)
    if near:
        return SetupError(f"there is no {kind} {name!r}; did you mean {', '.join(near)}?")
    return SetupError(f"there is no {kind} {name!r}" + (f"; there are {', '.join(known)}" * (0 < len(known) <= 20)))


def _shard(text: str) -> Shard:
    try:
        return parse_shard(text)
    except SetupError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
