import random

import pytest

from tracking.analysis import steps


def noisy(levels, deviation, seed):
    draw = random.Random(seed)
    return [level + draw.gauss(0, deviation) for level in levels]


def places(values, deviation):
    return [step.at for step in steps.find_steps(values, [deviation] * len(values))]


@pytest.mark.parametrize("length", [2, 3, 5, 20, 200])
def test_a_clear_step_is_found_wherever_it_lies(length):
    for seed in range(20):
        at = (1, length - 1, random.Random(seed).randrange(1, length))[seed % 3]
        assert at in places(noisy([0] * at + [0.03] * (length - at), 0.003, seed), 0.003)


@pytest.mark.parametrize("length", [2, 5, 20, 300])
def test_noise_alone_seldom_makes_a_step(length):
    assert sum(bool(places(noisy([0] * length, 0.01, seed), 0.01)) for seed in range(100)) <= 3


def test_a_step_and_its_undoing_are_both_found():
    found = steps.find_steps([0, 0, 0, 0.5, 0, 0], [0.01] * 6)
    assert [(step.start, step.at, step.end) for step in found] == [(0, 3, 4), (3, 4, 6)]
    assert (found[0].before, found[0].after) == pytest.approx((0, 0.5))


def test_a_value_with_a_wide_interval_is_weak_evidence():
    assert not steps.find_steps([0, 0, 0, 0.1], [0.001, 0.001, 0.001, 0.05])


def test_series_without_noise_or_without_neighbours():
    assert places([1.0] * 50, 0) == places([1.0], 0) == places([], 0) == []
    assert places([1.0, 1.0, 1.01], 0) == [2]


def test_scatter_is_the_deviation_in_spite_of_steps():
    values = noisy([index // 50 for index in range(1000)], 0.02, seed=0)
    assert steps.scatter(steps.gaps(values)) == pytest.approx(0.02, rel=0.15)
