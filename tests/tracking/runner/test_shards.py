"""Splitting a set into shards, and keeping two runs off one card."""

import itertools
import random
from collections import Counter

import pytest

from benchmarks.harness.sets import GRIDS, SET_NAMES
from tracking import SetupError, files
from tracking.runner import checkout, shards
from tracking.runner.interpreter import Interpreter


@pytest.mark.parametrize("seed", range(20))
def test_a_split_is_whole_balanced_and_blind_to_order(seed):
    draw = random.Random(seed)
    weights = {f"case-{draw.random()}": draw.randint(1, 33) for _ in range(draw.randint(1, 200))}
    total = draw.randint(1, 40)
    parts = shards.split(weights, total)
    assert len(parts) == total
    assert Counter(itertools.chain(*parts)) == Counter(list(weights))
    assert max(sum(map(weights.get, part)) for part in parts) <= sum(weights.values()) / total + max(weights.values())
    assert shards.split(dict(draw.sample(list(weights.items()), len(weights))), total) == parts


def test_a_split_is_the_same_everywhere_and_a_new_case_moves_few_others():
    assert shards.split(dict.fromkeys("abcdef", 1), 3) == [{"f", "e"}, {"a", "b"}, {"c", "d"}]
    weights = {f"case-{number}": 1 + number % 11 for number in range(400)}
    before, after = shards.split(weights, 8), shards.split(weights | {"new": 11}, 8)
    assert sum(len(old - new) for old, new in zip(before, after, strict=True)) < 40


@pytest.mark.parametrize(("set_name", "device"), list(itertools.product(SET_NAMES, ("cpu", "cuda"))))
def test_the_shards_of_a_set_hold_each_of_its_cases_once(set_name, device):
    cases = {case for grid in GRIDS.values() for case, _ in grid.points(set_name, device)}
    parts = [shards.Shard(number, 5).cases(set_name, device) for number in range(1, 6)]
    assert Counter(itertools.chain(*parts)) == Counter(cases)


@pytest.mark.parametrize("text", ["0/4", "5/4", "1/0", "1", "-1/4", "1/4/2", "a/b", "/4", "1/99999999999"])
def test_a_bad_shard_is_named(text):
    with pytest.raises(SetupError, match="is not a shard; expected I/N"):
        shards.parse_shard(text)


def test_a_card_takes_one_run_whatever_its_number_or_clone_and_another_card_is_free(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def claim(uuid, number, shard):
        python = Interpreter("python")
        vars(python)["setup"] = {"gpu": "Card", "gpu_uuid": uuid}
        monkeypatch.setattr(checkout, "interpreter", lambda: python)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", number)
        monkeypatch.setenv(shards.SHARD_VARIABLE, shard)
        return checkout.lock_device.__wrapped__(), checkout.directory()

    (first, here), (second, there) = claim("a", "0", "1/3"), claim("b", "0", "2/3")
    monkeypatch.setattr(files, "STATE", files.STATE / "of another clone")
    with first, second, pytest.raises(SetupError, match="on this card"):
        claim("a", "1", "3/3")
    assert here != there
