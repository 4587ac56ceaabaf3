"""Dropout, with the mask read from the output: it is random, follows the seed, and is the same in both passes."""

import math

import pytest
import torch

from tests.support.cases import assert_identical, each_variant
from tests.support.grading import check, check_step, read_mask
from tests.support.machine import ON_GPU
from tests.support.training import (
    EVERY_SWITCH,
    GROUPED,
    MAIN,
    MAIN_KERNELS,
    UNCOMPILED,
    Packed,
    Step,
    each_of,
    forward,
    train,
)

SMALL = Step(20, 70, dropout_p=0.5)


@each_of(
    (
        [
            Step(70, 140, **GROUPED, causal=True, dropout_p=0.1),
            Step(33, 20, batch=2, dropout_p=0.5),
            # Most rows lose every key.
            Step(70, 3, heads=1, causal=True, dropout_p=0.9),
            Step(300, 1100, batch=2, **GROUPED, dropout_p=0.3, interpreter=False),
            Step(270, 300, **GROUPED, dim=128, causal=True, dropout_p=0.1, interpreter=False),
        ],
        MAIN,
    ),
    (
        [
            Step(33, 70, batch=2, **GROUPED, **EVERY_SWITCH),
            Step(20, 33, dim=31, dim_v=100, dtype=torch.float32, dropout_p=0.2),
            Packed((20, 0, 33), (70, 5, 9), dropout_p=0.5, outside=(3, 3)),
        ],
        UNCOMPILED,
    ),
)
def test_both_passes_match_float64_under_the_mask_of_the_torch_variant(variant, case):
    check_step(variant, case)


@pytest.mark.gpu
@each_variant([Step(520, 520, batch=8, heads=16, kv_heads=8, causal=True, dropout_p=0.2)], MAIN_KERNELS)
def test_mask_does_not_depend_on_which_program_takes_a_tile(variant, case):
    check_step(variant, case)


@each_variant([Step(70, 130, batch=1 + ON_GPU, dropout_p=0.5), Step(9, 9, dropout_p=0.03, seed=7)], MAIN_KERNELS)
def test_variants_keep_the_same_weights(variant, case):
    call = case.call()
    assert_identical(read_mask(variant, call), read_mask("torch", call))


@each_variant([SMALL], MAIN)
def test_calls_differ_until_the_seed_is_set_again(variant, case):
    call = case.call()
    first, second = forward(variant, call), forward(variant, call._replace(seed=None))
    assert (first.out != second.out).any(3).all()
    assert_identical(first.lse, second.lse)
    assert_identical((forward(variant, call), forward(variant, call._replace(seed=None))), (first, second))


@each_variant([Step(20, 70)], MAIN)
def test_no_dropout_draws_no_random_numbers(variant, case):
    call = case.call()
    generator = torch.cuda if ON_GPU else torch.random
    before = generator.get_rng_state()
    train(variant, call)
    assert_identical(generator.get_rng_state(), before)


@each_variant([SMALL], MAIN)
def test_tiny_probability_drops_nothing(variant, case):
    call = case.call().with_options(dropout_p=1e-12)
    check(train(variant, call), call.with_options(dropout_p=0.0))


@each_variant([Step(40, 64, dropout_p=0.5)], MAIN)
def test_mask_is_not_saved_for_backward(variant, case):
    call, saved = case.call().with_leaves(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.nbytes), lambda _: None):
        out, lse, *_ = forward(variant, call)
    # Room for a seed. A mask of one bit a weight would take 640 bytes.
    assert 0 < sum(saved) <= sum(tensor.nbytes for tensor in (*call.inputs, out, lse)) + 64


# The variants share one mask, so the quickest stands for all in its statistics. Each bound is five standard deviations.


def _centred_mask(p, seed=0):
    """`[batch, heads, seq_q, seq_k]`, with mean 0 and variance 1 if all is well."""
    keep = read_mask("torch", Step(256, 256, batch=4, heads=4, kv_heads=2, dropout_p=p).call()._replace(seed=seed))
    return (keep.double() - (1 - p)) / math.sqrt(p * (1 - p))


def _assert_mean_is_zero(values, axes=(0, 1, 2, 3)):
    means = values.mean(axes)
    assert means.abs().max() * math.sqrt(values.numel() / means.numel()) < 5


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9])
def test_rate_is_p_in_every_batch_head_row_and_column(p):
    mask = _centred_mask(p)
    for axes in [(0, 1, 2, 3), (2, 3), (0, 1, 2), (0, 1, 3)]:
        _assert_mean_is_zero(mask, axes)


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_no_shift_of_the_mask_is_correlated_with_it(p):
    mask = _centred_mask(p)
    shifts = [(batch, head, 0, 0) for batch in (0, 1) for head in (0, 1, -1) if batch or head]
    shifts += [(0, 0, row, key) for row in (0, 1, 2, 8, 64) for key in (0, 1, -1, 2, 8, 64) if row or key]
    shifts += [(1, 0, -1, 0), (0, 1, -1, 0), (0, 1, 0, -1)]
    for shift in shifts:
        _assert_mean_is_zero(mask * mask.roll(shift, (0, 1, 2, 3)))
    _assert_mean_is_zero((mask * mask.mT).triu(1) * math.sqrt(2))
    # A row's bits and a column's, joined by xor, would pass all of the above.
    _assert_mean_is_zero(mask * mask.roll(1, 2) * mask.roll(1, 3) * mask.roll((1, 1), (2, 3)))


@pytest.mark.parametrize("axis", [2, 3], ids=["rows", "columns"])
def test_no_two_rows_or_columns_are_alike(axis):
    lines = _centred_mask(0.5).movedim(axis, 0).flatten(1)
    correlations = (lines @ lines.mT).triu(1) / math.sqrt(lines.shape[1])
    # The largest of 32,640.
    assert correlations.abs().max() < 6


def test_masks_of_neighbouring_seeds_and_of_later_calls_are_unrelated():
    first = _centred_mask(0.5, seed=0)
    _assert_mean_is_zero(first * _centred_mask(0.5, seed=1))
    _assert_mean_is_zero(first * _centred_mask(0.5, seed=None))


def test_packed_sequences_have_unrelated_masks():
    keep = read_mask("torch", Packed((128,) * 8, heads=4, dropout_p=0.5).call())
    mask = 2 * keep.double().unflatten(1, (8, 128)) - 1
    _assert_mean_is_zero(mask)
    _assert_mean_is_zero(mask * mask.roll(1, 1))
