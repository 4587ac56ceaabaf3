"""What counts as a change, for every tool. Each adds the test of noise that suits its data.

The dashboard has a series of commits, `asv compare` two stored runs, and the gate rounds that were timed in pairs.
"""

import math

# The least step in a series, by device and kind of figure. On H100s a peer's ratio, whose code never changes, has
# shifted by 2% between groups of runs. Bare times also move with clocks and heat, and a CPU is shared.
STEP_FLOORS = {("cuda", "ratio"): 0.025, ("cuda", "time"): 0.06, ("cpu", "ratio"): 0.10, ("cpu", "time"): 0.30}
# These figures have no noise, but small changes in some are of no interest. In the others any change counts.
EXACT_FLOORS = {"memory": 0.02, "error": 0.25, "instructions": 0.02}
# For `asv find`. Ratios on an idle card repeat to about one per cent.
FIND_FLOOR = 0.02
# By device. Two processes of one commit differ by less than this in nearly every trial of the gate.
GATE_PERCENT = {"cuda": 1.5, "cpu": 20.0}
# Figures of the compiler, and the rise that the gate allows each. Code grows with features, so only a leap counts.
GATE_COMPILED = {"track_spills": 0.0, "track_instructions": 0.25}

HOST_TIME, _HOST_RATIO = "track_host_seconds", "track_ratio_to_sdpa"


def direction(before: float, after: float, floor: float) -> int:
    """1 for a rise by more than `floor`, which is always for the worse, and -1 for as large a fall. Otherwise 0."""
    return (after > before * (1 + floor)) - (before > after * (1 + floor))


def judge_of(method: str) -> str:
    """The ratio that must agree with a change in this time, since clocks, heat and load move the reference too.

    It also judges a ratio to another call of ours, which rises when that call gets faster.
    """
    return _HOST_RATIO if method in (HOST_TIME, _HOST_RATIO) else "track_ratio"


def is_host_drift(time_factor: float, ratio_factor: float) -> bool:
    """Whether the host's speed explains why our host time, and its ratio to SDPA's, moved by these factors.

    A slow or busy host costs our call more than it costs SDPA, so the ratio drifts too. In the stored H100 results
    it drifts by less than SDPA's own time does.
    """
    return abs(math.log(ratio_factor)) <= abs(math.log(time_factor / ratio_factor))
