"""Compares attnkern with eager attention on a tiny model of every architecture in transformers."""

import argparse
import collections
import json
import resource
import signal
import sys
import time
from pathlib import Path

import transformers

from attnkern.compat import huggingface
from tests.compat.architectures.compare import FAULTS, compare
from tests.compat.architectures.configs import ARCHITECTURES

_SECONDS = 300
_BYTES = 12 << 30


class _TimeIsUp(BaseException):
    """No `except Exception` catches it."""


def _time_is_up(*_):
    raise _TimeIsUp


def _within_limits(name):
    """A size that was not shrunk must not take the machine's memory, or hours."""
    signal.alarm(_SECONDS)
    try:
        return compare(name)
    except _TimeIsUp:
        return {"outcome": "crashed", "reason": f"it took over {_SECONDS} s", "cases": {}}
    finally:
        signal.alarm(0)


def main():
    parser = argparse.ArgumentParser(prog="nox -s architectures --", description=__doc__)
    parser.add_argument("names", nargs="*", help="model types, such as llama; by default all")
    default = Path(".nox", f"architectures-{transformers.__version__}.jsonl")
    parser.add_argument("--output", type=Path, default=default, help="gets a line of JSON for each architecture")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(ARCHITECTURES):
        parser.error(f"transformers {transformers.__version__} has no model type {', '.join(sorted(unknown))}")

    huggingface.register()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    signal.signal(signal.SIGALRM, _time_is_up)
    resource.setrlimit(resource.RLIMIT_DATA, (_BYTES, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    outcomes = collections.Counter()
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    with arguments.output.open("w", encoding="utf-8") as output:
        for name in arguments.names or ARCHITECTURES:
            start = time.monotonic()
            result = _within_limits(name)
            print(
                json.dumps({"name": name, **result, "seconds": round(time.monotonic() - start, 1)}),
                file=output,
                flush=True,
            )
            print(f"{name}: {result['outcome']}. {result['reason']}", flush=True)
            outcomes[result["outcome"]] += 1
    print(f"transformers {transformers.__version__}:", ", ".join(f"{n} {kind}" for kind, n in outcomes.most_common()))
    return any(outcomes[fault] for fault in FAULTS)


if __name__ == "__main__":
    sys.exit(main())
