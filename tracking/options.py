"""Command-line options that several commands share, and their errors."""

import argparse
import difflib
import sys
from collections.abc import Collection, Iterable
from typing import NoReturn

from benchmarks.harness import sets
from benchmarks.harness.cases import Pass
from tracking import SetupError
from tracking.runner.shards import Shard, parse_shard
from tracking.text import terminal_text

_PASSES = {name: pass_ for pass_, name in sets.PASS_NAMES.items()}
_SHORT_PASSES = {"fwd": Pass.FORWARD, "bwd": Pass.BACKWARD}
_MOST_LISTED = 20


def add_set_and_shard(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--set", choices=sets.SET_NAMES, help="the set of points")
    parser.add_argument("--shard", type=_shard, metavar="I/N", help="only the I-th of N parts of the cases, from 1")


def add_passes(parser: argparse.ArgumentParser, default: str) -> None:
    text = f"forward, backward, or training for one after the other (default: {default})"
    parser.add_argument("--passes", "--pass", nargs="+", action="extend", default=[], metavar="PASS", help=text)


def passes_named(names: Iterable[str]) -> list[Pass]:
    passes = []
    for name in listed(names):
        if (pass_ := (_PASSES | _SHORT_PASSES).get(name)) is None:
            raise unknown("pass", name, _PASSES)
        passes.append(pass_)
    return list(dict.fromkeys(passes))


def listed(values: Iterable[str]) -> list[str]:
    """A list may be parted by commas as well as spaces."""
    return [name.strip() for value in values for name in value.strip(",").split(",")]


def unknown(kind: str, name: str, known: Collection[str]) -> SetupError:
    hint = f"; expected one of {', '.join(known)}" if 0 < len(known) <= _MOST_LISTED else ""
    if near := difflib.get_close_matches(name, known):
        hint = f"; did you mean {' or '.join(near)}?"
    return SetupError(f"there is no {kind} {name!r}{hint}")


def fail(error: SetupError | OSError) -> NoReturn:
    """Exits as argparse does for a mistake, without its page of usage."""
    if isinstance(error, BrokenPipeError):
        raise error
    print("error:", "\n".join(map(terminal_text, str(error).splitlines())), file=sys.stderr)
    sys.exit(2)


def _shard(text: str) -> Shard:
    try:
        return parse_shard(text)
    except SetupError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
