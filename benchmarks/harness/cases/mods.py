"""The masks and score functions that are measured, and how many pairs each lets through. `inputs.py` has their code."""

import functools
from typing import NamedTuple

# NATTEN's image is a square of this side, filled row by row as far as the tokens go.
CANVAS = 128


class Mod(NamedTuple):
    mask: str | None = None
    score: str | None = None
    size: int = 0  # of the window, the prefix, the neighbourhood, the page or the cap

    def visible_pairs(self, length: int) -> int:
        """In one sequence, or in one document."""
        causal = triangle(length)
        match self.mask:
            case None | "pages":
                return length**2
            case "causal" | "document":
                return causal
            case "window":
                return causal - triangle(length - 1 - self.size)
            case "prefix":
                return causal + triangle(min(self.size, length) - 1)
            case "natten":
                return _neighbouring_pairs(self.size, length)
        raise ValueError(f"there is no mask {self.mask!r}")


@functools.cache
def _neighbouring_pairs(size: int, length: int) -> int:
    def neighbours(token: int) -> int:
        top, left = (min(max(at - size // 2, 0), CANVAS - size) for at in divmod(token, CANVAS))
        return sum(min(max(length - row * CANVAS - left, 0), size) for row in range(top, top + size))

    return sum(map(neighbours, range(length)))


def triangle(side: int) -> int:
    return side * (side + 1) // 2 if side > 0 else 0


DOCUMENT = Mod("document")
PAGES = Mod("pages", size=64)
FLEX_MODS = {
    "noop": Mod(score="noop"),
    "causal": Mod("causal"),
    "rel": Mod(score="rel"),
    "head_bias": Mod(score="head_bias"),
    "alibi": Mod("causal", "alibi"),
    "window128": Mod("window", size=128),
    "window4096": Mod("window", size=4096),
    "document": DOCUMENT,
    "prefix_lm": Mod("prefix", size=128),
    "softcap": Mod("causal", "softcap", size=20),
}
CUSTOM_MASKS = {
    "natten": Mod("natten", size=13),
    "alibi": Mod(score="alibi"),
    "softcap": Mod(score="softcap", size=50),
}
