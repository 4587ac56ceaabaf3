"""How far a measurement has come, in lines that suit a terminal and a log alike."""

import time
from collections.abc import Callable

from tracking.messages import Point

_SECONDS_BETWEEN_LINES = 5.0


class Progress:
    def __init__(self, total: int, say: Callable[[str], None]) -> None:
        self.total, self.done = total, 0
        self._say = say
        self._prepared: set[Point] = set()
        self._said_at = time.monotonic()
        say(f"Preparing {total} point{'s' * (total != 1)}: compiling and checking")

    def prepared(self, point: Point) -> None:
        self._prepared.add(point)
        if len(self._prepared) == self.total or time.monotonic() > self._said_at + _SECONDS_BETWEEN_LINES:
            self._say(f"Prepared {len(self._prepared)} of {self.total}")
            self._said_at = time.monotonic()

    def finished(self, point: Point) -> str:
        """The count, to start the point's line with."""
        self._prepared.add(point)  # One that was skipped, or failed its check, is over without being prepared.
        self.done += 1
        return f"[{self.done:{len(str(self.total))}}/{self.total}]"
