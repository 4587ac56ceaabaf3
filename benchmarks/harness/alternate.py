"""Times a call one burst at a time, so that a process with another commit can take the bursts in between."""

from benchmarks.harness import measure
from benchmarks.harness.cases import case_named
from benchmarks.harness.sets import Grid


class Alternation:
    """The steps of one point of a timed suite, in the order in which the gate asks for them."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    def check(self, case: str, variant: str) -> None:
        measure.check_alone(case_named(case), variant, self._grid.device, self._grid.pass_)

    def hold(self, case: str, variant: str) -> int:
        """Returns the number of calls that it would put in a burst."""
        self._held = measure.warm_call(case_named(case), variant, self._grid.device, self._grid.pass_)
        return self._held.count

    def burst(self, case: str, variant: str, count: int) -> float:
        return self._held.sample(count)

    def release(self, case: str, variant: str) -> None:
        del self._held
