"""The few words that suites, the harness and the runner share."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, TypeVar

_Method = TypeVar("_Method", bound=Callable[..., Any])

# In the reason for a skip, these words blame the host and not the point. Stored notes hold them.
NOT_INSTALLED = "is not installed"
_CONFIDENCE = 0.99


class Skip(Exception):
    """This point cannot exist here, and the message says why. Any other exception is a failure."""


class NotInCommit(ModuleNotFoundError):
    """A module that is taken from the commit being measured, which lacks it."""


class Samples(TypedDict):
    """The form in which asv takes repeated measurements, to give them a median and a confidence interval."""

    samples: list[float]
    number: int


def samples(values: Sequence[float]) -> Samples:
    # Digits past the fifth are noise, and would double the size of the committed results.
    return {"samples": [float(f"{value:.5g}") for value in values], "number": 1}


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """Order statistics that enclose the median with 99% confidence, whatever the distribution. Under 8, the range."""
    ordered, size = sorted(values), len(values)
    cut, tail = 0, 1
    # As a quotient, since a thousand values have more subsets than a float can count.
    while 2 * (tail := tail + math.comb(size, cut + 1)) / 2**size <= 1 - _CONFIDENCE:
        cut += 1
    return ordered[cut], ordered[-1 - cut]


def unit(name: str) -> Callable[[_Method], _Method]:
    """Gives a `track_` method its unit. asv reads any rise as a regression, so lower must be better."""

    def decorate(method: _Method) -> _Method:
        vars(method)["unit"] = name
        return method

    return decorate
