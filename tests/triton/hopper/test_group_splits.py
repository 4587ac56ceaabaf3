"""`hopper` splits a group of query heads among tiles where the card would otherwise stand idle."""

import random

import pytest
import torch

from attnkern.api.attention import problem_of
from attnkern.api.validation import validate_packed
from attnkern.triton.hopper.backward.launch import group_splits
from tests.support.cases import each_variant
from tests.support.grading import check_step
from tests.support.training import Step


def _splits(batch, heads, kv_heads, seq_q, seq_k, **options):
    q, k = (torch.empty(128).expand(batch, *shape, 128) for shape in ((seq_q, heads), (seq_k, kv_heads)))
    return group_splits(problem_of(q, k, k, **options), 128, 132)


@pytest.mark.parametrize(
    ("batch", "heads", "kv_heads", "seq", "options", "expected"),
    [
        # 256 tiles fill two waves, and 272 begin a third.
        (1, 32, 8, 4096, {}, 1),
        (1, 32, 8, 4300, {}, 4),
        (3, 28, 4, 3000, {"causal": True}, 7),
        (1, 32, 1, 5000, {"causal": True, "deterministic": True}, 32),
        # Short tiles do not repay their parts.
        (7, 12, 4, 1300, {"causal": True}, 1),
        (1, 32, 8, 4300, {"window": (64, 64)}, 1),
        # Many tiles end together anyway.
        (1, 32, 8, 131072, {"causal": True}, 1),
    ],
)
def test_groups_are_split_where_few_long_tiles_would_end_apart(batch, heads, kv_heads, seq, options, expected):
    assert _splits(batch, heads, kv_heads, seq, seq, **options) == expected


def test_empty_sequences_do_not_hide_a_long_one():
    q, k = (torch.empty(128).expand(4096, heads, 128) for heads in (8, 1))
    offsets = torch.tensor([0] + [4096] * 64)
    assert group_splits(validate_packed(q, k, k, offsets, offsets, 4096, 4096, causal=True).problem, 128, 132) == 8


@pytest.mark.parametrize(
    ("heads", "kv_heads", "causal", "expected"), [(8, 1, True, 8), (8, 1, False, 4), (32, 8, True, 1)]
)
def test_few_causal_packed_tiles_are_split_until_they_end_together(heads, kv_heads, causal, expected):
    q, k = (torch.empty(128).expand(15000, count, 128) for count in (heads, kv_heads))
    offsets = torch.tensor([0, 12000, 14000, 15000])
    problem = validate_packed(q, k, k, offsets, offsets, 12000, 12000, causal=causal).problem
    assert group_splits(problem, 128, 132) == expected


def test_splits_divide_the_group_for_any_shape():
    draw = random.Random(0)
    for _ in range(500):
        group, kv_heads, batch = draw.randint(1, 48), draw.randint(1, 8), draw.randint(1, 5)
        lengths = [int(2 ** draw.uniform(0, 15)) for _ in range(2)]
        window = tuple(draw.choice((None, 0, 300)) for _ in range(2))
        assert group % _splits(batch, group * kv_heads, kv_heads, *lengths, window=window) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("splits", [1, 2, 6])
@each_variant([Step(300, 200, batch=2, heads=12, kv_heads=2, causal=True)], ["hopper"])
def test_any_split_gives_the_gradients(monkeypatch, variant, case, splits):
    monkeypatch.setattr("attnkern.triton.hopper.backward.launch.group_splits", lambda *arguments: splits)
    check_step(variant, case)
