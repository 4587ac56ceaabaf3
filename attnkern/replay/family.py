"""The recordings for calls that differ only in their sizes, and the choice among them.

They form a tree. If sizes fail a guard of one recording, the next to try is the one that was made when sizes last
failed that guard.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from attnkern.replay.script import ForSizes, Replay

# Beyond these, a plan has most likely turned a length into a constant, and searching would take as long as planning.
MOST_RECORDINGS, MOST_TRIED = 256, 16


@dataclass(eq=False)
class Node:
    depth: int
    for_sizes: ForSizes | None = None
    calls: int = 0  # that have come here and found no recording
    after_guard: dict[int, "Node"] = field(default_factory=dict)


class Family:
    def __init__(self, sizes: Sequence[int], varying: Sequence[int] = ()) -> None:
        self.varying = varying  # places among the sizes. The others have had one value in every call
        self._fixed = [(place, size) for place, size in enumerate(sizes) if place not in varying]
        self._root = Node(depth=0)
        self._last: ForSizes | None = None
        self._recordings = 0

    def including(self, sizes: Sequence[int]) -> "Family":
        """Itself, unless a further size varies. Its recordings have that one as a constant."""
        changed = [place for place, size in self._fixed if sizes[place] != size]
        return Family(sizes, (*self.varying, *changed)) if changed else self

    def find(self, sizes: Sequence[int]) -> Replay | Node | None:
        """A replay for these sizes. Otherwise the empty place for their recording, if they are to get one."""
        # Lengths mostly change a little at a time.
        if self._last is not None and not isinstance(found := self._last(sizes), int):
            return found
        node = self._root
        while node.for_sizes is not None:
            if not isinstance(found := node.for_sizes(sizes), int):
                self._last = node.for_sizes
                return found
            node = node.after_guard.get(found) or node.after_guard.setdefault(found, Node(node.depth + 1))
        return node if self.varying and node.depth < MOST_TRIED and self._recordings < MOST_RECORDINGS else None

    def add(self, node: Node, for_sizes: ForSizes) -> None:
        node.for_sizes = self._last = for_sizes
        self._recordings += 1
