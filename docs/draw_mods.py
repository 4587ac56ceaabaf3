"""Draws the picture of each named mod for mods.md: `nox -s pictures`. Queries run down, and keys across."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from attnkern.flex import masks, scores

FOLDER = Path(__file__).parent / "pictures"
_TOKENS = 36
_GAP = 2  # cells between two heads
_PIXELS = 3  # a cell's side
_HIDDEN = "#e6e6e6"
# From the lowest logit of a picture to the highest.
_SHADES = ("#cfe1f5", "#b1cdee", "#93b8e5", "#75a2da", "#598ccd", "#4176bd", "#2d60a8", "#1e4b8e", "#133770")
_FLAT = _SHADES[5]


class Picture(NamedTuple):
    mask_mod: masks.MaskMod = masks.noop()
    score_mod: scores.ScoreMod = scores.noop()
    heads: int = 1
    steepest_score: float = 0.0  # across the keys, the scores rise from minus this to this


PICTURES = {
    "noop": Picture(),
    "causal": Picture(masks.causal()),
    "sliding_window": Picture(masks.sliding_window(8)),
    "prefix_lm": Picture(masks.prefix_lm(12)),
    "chunked": Picture(masks.chunked(9)),
    "document_mask": Picture(masks.document_mask(torch.repeat_interleave(torch.tensor([7, 18, 11])))),
    "natten": Picture(masks.natten(6, 6, 3)),
    "rel": Picture(score_mod=scores.rel()),
    "head_bias": Picture(score_mod=scores.head_bias(), heads=2),
    "alibi": Picture(masks.causal(), scores.alibi(torch.tensor([0.5, 0.25])), heads=2),
    "softcap": Picture(masks.causal(), scores.softcap(20.0), steepest_score=60.0),
}


def drawn() -> dict[str, str]:
    """Each file's name and text."""
    return {f"{name}.svg": _svg(name, picture) for name, picture in PICTURES.items()}


def _svg(name: str, picture: Picture) -> str:
    width = picture.heads * (_TOKENS + _GAP) - _GAP
    strokes = defaultdict(list)
    for colour, stroke in _runs(*_logits(picture)):
        strokes[colour].append(stroke)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width * _PIXELS}" height="{_TOKENS * _PIXELS}"'
        f' viewBox="0 -0.5 {width} {_TOKENS}" shape-rendering="crispEdges">',
        f"<title>{name}</title>",
        *(f'<path stroke="{colour}" d="{"".join(strokes[colour])}"/>' for colour in sorted(strokes)),
        "</svg>\n",
    ]
    return "\n".join(lines)


def _logits(picture: Picture) -> tuple[Tensor, Tensor]:
    """`[heads, queries, keys]`: each pair's logit, and whether it is seen."""
    axes = (torch.arange(size, dtype=torch.int32) for size in (picture.heads, _TOKENS, _TOKENS))
    h, q_idx, kv_idx = torch.meshgrid(*axes, indexing="ij")
    indices = torch.zeros_like(h), h, q_idx, kv_idx
    score = picture.steepest_score * (kv_idx.double() * 2 / (_TOKENS - 1) - 1)
    return picture.score_mod(score, *indices), picture.mask_mod(*indices)


def _runs(logits: Tensor, seen: Tensor) -> Iterator[tuple[str, str]]:
    """A colour and a horizontal stroke for each run of equal cells."""
    lowest, highest = logits[seen].min().item(), logits[seen].max().item()

    def colour_of(cell: tuple[float, bool]) -> str:
        logit, is_seen = cell
        if not is_seen:
            return _HIDDEN
        return (
            _FLAT if lowest == highest else _SHADES[round((logit - lowest) / (highest - lowest) * (len(_SHADES) - 1))]
        )

    for head, row in itertools.product(range(logits.shape[0]), range(_TOKENS)):
        column = head * (_TOKENS + _GAP)
        cells = zip(logits[head, row].tolist(), seen[head, row].tolist(), strict=True)
        for colour, run in itertools.groupby(cells, colour_of):
            length = len(list(run))
            yield colour, f"M{column} {row}h{length}"
            column += length


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for old in FOLDER.glob("*.svg"):
        old.unlink()
    for file, text in drawn().items():
        (FOLDER / file).write_bytes(text.encode())
