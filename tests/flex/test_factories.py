"""The named mods, each against a definition written out pair by pair."""

import itertools
import math
import re

import pytest
import torch

from attnkern.flex import masks, scores
from docs import draw_mods

BATCH, HEADS, TOKENS = 2, 3, 35
IDS = torch.tensor([[0] * 9 + [7] * 1 + [3] * 25, [1] * 20 + [2] * 15])
SIZES = torch.tensor([4, 11])
SLOPES = scores.alibi_slopes(HEADS)


def square(centre, size):
    """The three nearest of `size` places."""
    return sorted(range(size), key=lambda place: abs(place - centre))[:3]


MASKS = {
    "noop": (masks.noop(), lambda b, i, j: True),
    "causal": (masks.causal(), lambda b, i, j: j in range(i + 1)),
    "sliding_window": (masks.sliding_window(4), lambda b, i, j: j in range(i - 4, i + 1)),
    "window of 0": (masks.sliding_window(torch.tensor(0)), lambda b, i, j: j == i),
    "windows": (masks.sliding_window(SIZES), lambda b, i, j: j in range(i - (4, 11)[b], i + 1)),
    "prefix_lm": (masks.prefix_lm(6), lambda b, i, j: j in range(max(6, i + 1))),
    "prefixes": (masks.prefix_lm(SIZES), lambda b, i, j: j in range(max((4, 11)[b], i + 1))),
    "chunked": (masks.chunked(8), lambda b, i, j: i // 8 == j // 8 and j <= i),
    "document_mask": (masks.document_mask(IDS[0]), lambda b, i, j: IDS[0, i] == IDS[0, j] and j <= i),
    "documents, both ways": (masks.document_mask(IDS, causal=False), lambda b, i, j: IDS[b, i] == IDS[b, j]),
    "natten": (masks.natten(5, 7, 3), lambda b, i, j: j // 7 in square(i // 7, 5) and j % 7 in square(i % 7, 7)),
    "band": (masks.band(torch.tensor(-2), torch.tensor(1)), lambda b, i, j: -2 <= j - i <= 1),
}
SCORES = {
    "noop": (scores.noop(), lambda s, h, i, j: s),
    "rel": (scores.rel(), lambda s, h, i, j: s + i - j),
    "head_bias": (scores.head_bias(), lambda s, h, i, j: s + 2 * h),
    "softcap": (scores.softcap(2.0), lambda s, h, i, j: 2 * math.tanh(s / 2)),
    "alibi": (scores.alibi(SLOPES), lambda s, h, i, j: s - 2 ** (-8 * (h + 1) / HEADS) * abs(i - j)),
    "shifted": (scores.alibi(torch.ones(BATCH, HEADS), torch.tensor(3)), lambda s, h, i, j: s - abs(i + 3 - j)),
    "chain": (scores.chain([scores.rel(), scores.scaled(0.5)]), lambda s, h, i, j: (s + i - j) / 2),
}
SHAPE = (BATCH, HEADS, TOKENS, TOKENS)
INDICES = torch.meshgrid(*(torch.arange(size, dtype=torch.int32) for size in SHAPE), indexing="ij")
PAIRS = list(itertools.product(*map(range, SHAPE)))


@pytest.mark.parametrize("name", MASKS)
def test_masks(name):
    mask_mod, sees = MASKS[name]
    assert mask_mod(*INDICES).flatten().tolist() == [bool(sees(b, i, j)) for b, _, i, j in PAIRS]


@pytest.mark.parametrize("name", SCORES)
def test_scores(name):
    score_mod, logit = SCORES[name]
    score = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))
    expected = [logit(s, h, i, j) for s, (_, h, i, j) in zip(score.flatten().tolist(), PAIRS, strict=True)]
    torch.testing.assert_close(score_mod(score, *INDICES).flatten(), torch.tensor(expected))


@pytest.mark.parametrize(
    ("factory", "arguments", "error", "message"),
    [
        (masks.sliding_window, (-1,), ValueError, "reach is -1"),
        (masks.sliding_window, (2.5,), TypeError, "reach is 2.5"),
        (masks.prefix_lm, (IDS,), ValueError, "length has shape"),
        (masks.chunked, (0,), ValueError, "size is 0"),
        (masks.document_mask, ([0, 1],), TypeError, "ids is a list"),
        (masks.document_mask, (IDS[None],), ValueError, "ids has shape"),
        (masks.natten, (8, 8, 4), ValueError, "kernel is 4"),
        (masks.natten, (8, 4, 5), ValueError, "kernel is 5"),
        (scores.softcap, (0,), ValueError, "cap is 0"),
        (scores.alibi, (16,), TypeError, "slopes is 16"),
        (scores.alibi, (torch.tensor(1.0),), ValueError, "slopes has shape"),
        (scores.alibi_slopes, (0,), ValueError, "heads is 0"),
    ],
)
def test_bad_arguments_are_named(factory, arguments, error, message):
    with pytest.raises(error, match=message):
        factory(*arguments)


def test_the_committed_pictures_are_current():
    committed = {path.name: path.read_text() for path in draw_mods.FOLDER.iterdir()}
    assert committed == draw_mods.drawn(), "run `nox -s pictures`"


def test_the_manual_shows_every_picture_and_its_examples_run(capsys):
    manual = (draw_mods.FOLDER.parent / "mods.md").read_text()
    assert set(re.findall(r"\(pictures/(.+?)\)", manual)) == set(draw_mods.drawn())
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), names)
    assert names["table"].grad.any() and "i0" in capsys.readouterr().out
