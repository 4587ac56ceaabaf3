"""Dropout, with the mask read from the output: it is random, follows the seed, and is the same in both passes."""

import math
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import attnkern
from attnkern.compat.sdpa import scaled_dot_product_attention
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
    # A row's maximum and sum are twice its lse. Room for a seed: a mask of one bit a weight would take 640 bytes.
    assert 0 < sum(saved) <= sum(tensor.nbytes for tensor in (*call.inputs, out, lse, lse)) + 64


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


def _checkpointed(function, **options):
    return lambda *tensors: checkpoint(function, *tensors, use_reentrant=False, **options)


def _recomputing_all(function):
    policy = lambda *arguments, **keywords: CheckpointPolicy.MUST_RECOMPUTE  # noqa: E731
    return _checkpointed(function, context_fn=partial(create_selective_checkpoint_contexts, policy))


def _through_sdpa(q, k, v, dropout_p):
    return scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), dropout_p=dropout_p).transpose(1, 2)


def _with_a_mod(q, k, v, dropout_p):
    return attnkern.attention(q, k, v, dropout_p=dropout_p, mask_mod=lambda b, h, i, j: j <= i + 40)


@pytest.mark.parametrize(
    ("budget", "attend", "wrap", "backend"),
    [
        *((budget, attnkern.attention, None, "inductor") for budget in (0.0, 0.5, 1.0)),
        *((budget, _through_sdpa, None, "aot_eager_decomp_partition") for budget in (0.0, 0.01, 0.5)),
        *((budget, _with_a_mod, None, "aot_eager_decomp_partition") for budget in (0.0, 0.5)),
        *((budget, attnkern.attention, _checkpointed, "aot_eager_decomp_partition") for budget in (0.0, 0.5, 1.0)),
        (1.0, attnkern.attention, _recomputing_all, "aot_eager_decomp_partition"),
        (1.0, attnkern.attention, _checkpointed, "aot_eager"),
        (1.0, attnkern.attention, _recomputing_all, None),
    ],
)
def test_both_passes_drop_the_same_weights_whatever_is_recomputed(budget, attend, wrap, backend):
    q, k, _, _ = Step(64, 64, heads=1, dtype=torch.float32).inputs()
    identities = [torch.eye(64, device=q.device)[None, :, None].requires_grad_() for _ in range(2)]

    def two_layers(q, k, v, other_v):
        return attend(q.sin(), k.cos(), v * 1, dropout_p=0.5), attend(q.sin(), k.cos(), other_v * 1, dropout_p=0.5)

    torch.compiler.reset()
    model = two_layers if wrap is None else wrap(two_layers)
    model = model if backend is None else torch.compile(model, fullgraph=True, backend=backend)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        steps = [model(q, k, *identities) for _ in range(2)]
        for outs in steps:
            d_outs = [torch.randn_like(out) for out in outs]
            # With an identity for v, the output is the weights that were kept.
            for out, d_out, d_v in zip(outs, d_outs, torch.autograd.grad(outs, identities, d_outs), strict=True):
                torch.testing.assert_close(d_v[0, :, 0], out[0, :, 0].T @ d_out[0, :, 0], rtol=1e-4, atol=1e-5)
    assert len({tuple((out == 0).flatten().tolist()) for outs in steps for out in outs}) == 4
