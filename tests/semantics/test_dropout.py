"""The weights of a patch share a hash, and must still be dropped independently. Bounds are in standard deviations."""

import functools
import itertools
import math

import pytest
import torch

from attnkern.semantics import dropout

IN_A_PATCH = [index for index in range(32) if index & dropout.IN_PATCH == index]


@functools.cache
def _dropped(p, seed=(5, -77)):
    """`[heads, queries, keys]`."""
    head, query, key = (torch.arange(size, dtype=torch.int32) for size in (8, 512, 1024))
    seed = torch.tensor(seed, dtype=torch.int32)
    return ~dropout.kept(seed, p, torch.tensor(3, dtype=torch.int32), head[:, None, None], query[:, None], key)


def _centred(dropped, p):
    return (dropped.float() - p) / math.sqrt(p * (1 - p))


def _squares(mask):
    """`[squares, 32, 32]`. Each holds 16 whole patches."""
    return mask.unflatten(1, (-1, 32)).unflatten(3, (-1, 32)).transpose(2, 3).flatten(0, 2)


def _deviations(values):
    return abs(values.sum(dtype=torch.float64).item()) / math.sqrt(values.numel())


@pytest.mark.parametrize("p", [1e-4, 0.003, 0.1, 1 / 3, 0.999])
def test_rate_is_p(p):
    assert _deviations(_centred(_dropped(p), p)) < 4
    assert abs((dropout.threshold(p) + 2**31) / 2**32 - p) <= 2**-25


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_every_place_in_a_square_has_the_rate_and_is_unrelated_to_every_other(p):
    places = _squares(_centred(_dropped(p), p)).flatten(1)
    assert places.sum(0).abs().max() / math.sqrt(len(places)) < 5
    # The largest of half a million, whose tail is long where p is small.
    assert (places.T @ places).triu(1).abs().max() / math.sqrt(len(places)) < 6.5


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_the_corners_of_rectangles_are_unrelated(p):
    squares = _squares(_centred(_dropped(p), p))
    for down, across in itertools.product((1, 2, 8, 9, 16, 25), repeat=2):
        sides = squares[:, down:] * squares[:, :-down]
        assert _deviations(sides[..., across:] * sides[..., :-across]) < 5


@pytest.mark.parametrize("p", [0.1, 0.5])
@pytest.mark.parametrize("axes", [(-1,), (-2,), (-2, -1)], ids=["rows", "columns", "patches"])
def test_the_number_dropped_in_a_patch_is_binomial(p, axes):
    squares, members = _squares(_dropped(p)), torch.tensor(IN_A_PATCH) + torch.tensor([0, 2, 4, 6])[:, None]
    patches = squares[:, members[:, None, :, None], members[None, :, None, :]]
    counts, size = patches.sum(axes).flatten(), len(IN_A_PATCH) ** len(axes)
    chances = torch.tensor([math.comb(size, n) * p**n * (1 - p) ** (size - n) for n in range(size + 1)])
    expected, found = len(counts) * chances, counts.bincount(minlength=size + 1)
    assert ((found - expected).abs() < 5 * expected.sqrt() + 2).all()


@pytest.mark.parametrize("seed", [(6, -77), (5, -76), (5 + 2**16, -77), (-77, 5)])
def test_no_head_of_one_seed_is_like_a_head_of_another(seed):
    first, second = (_centred(mask, 0.5).flatten(1) for mask in (_dropped(0.5), _dropped(0.5, seed)))
    # The second word of a seed is added to the head, which lets a rank that has some heads drop what one process would.
    correlations = (first @ second.T).triu() if seed == (5, -76) else first @ second.T
    assert correlations.abs().max() / math.sqrt(first.shape[1]) < 5


def test_no_small_multiples_of_four_multipliers_sum_to_zero():
    """Such weights would depend on one another, in too few places for a sample to show."""
    places = torch.tensor(IN_A_PATCH, dtype=torch.int32)
    by_query, by_key = (dropout.multiplier(places, salt) for salt in (dropout.QUERY_SALT, dropout.KEY_SALT))
    factors = torch.tensor([n for n in range(-5, 6) if n], dtype=torch.int32)
    multiples = (by_query[:, None] * by_key).reshape(-1, 1) * factors
    first, second = torch.triu_indices(len(multiples), len(multiples), 1)
    sums = torch.cat([multiples.flatten(), (multiples[first, :, None] + multiples[second, None]).flatten()])
    assert sums.all()
    assert len(sums.unique()) == len(sums)
