"""`asv run` with more options, as variables. asv reads its arguments before it loads a plugin, so it takes none."""

import argparse
import os
import sys

from benchmarks.harness.sets import SET_VARIABLE
from tracking import SetupError, choice
from tracking.options import add_set_and_shard, fail
from tracking.runner.shards import SHARD_VARIABLE


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="nox -s measure --",
        description="Measures HEAD, or a range of commits, and stores the results.",
        epilog="Other arguments go to `asv run`, such as -b REGEX, or a range, which goes first.",
        allow_abbrev=False,
    )
    add_set_and_shard(parser)
    choice.add_own(parser)
    options, others = parser.parse_known_args()
    try:
        choice.chosen_own(options)
    except SetupError as error:
        fail(error)
    chosen = {SET_VARIABLE: options.set, SHARD_VARIABLE: options.shard}
    os.environ.update({name: str(value) for name, value in chosen.items() if value})
    os.execv(sys.executable, [sys.executable, "-m", "asv", "run", *others])


if __name__ == "__main__":
    main()
