"""`asv run` with `--set` and `--shard`. asv reads its arguments before it loads a plugin, so it cannot take them."""

import argparse
import os
import sys

from benchmarks.harness.sets import SET_VARIABLE
from tracking.options import add_set_and_shard
from tracking.runner.shards import SHARD_VARIABLE


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="nox -s measure --",
        description="Measures HEAD, or a range of commits, and stores the results.",
        epilog="Other arguments go to `asv run`, such as a range or -b REGEX.",
        allow_abbrev=False,
    )
    add_set_and_shard(parser)
    options, others = parser.parse_known_args()
    chosen = {SET_VARIABLE: options.set, SHARD_VARIABLE: options.shard}
    os.environ.update({name: str(value) for name, value in chosen.items() if value})
    os.execv(sys.executable, [sys.executable, "-m", "asv", "run", *others])


if __name__ == "__main__":
    main()
