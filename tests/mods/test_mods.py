"""Masks and score functions in both passes, dense and packed, against float64."""

import math
from dataclasses import replace

import pytest
import torch

from benchmarks.harness.oracles import oracle
from tests.support.cases import VARIANTS, assert_identical, attend, each_variant
from tests.support.formats import E4M3, SERVING, TUNED, TWO_GROUPS, Mixed
from tests.support.grading import check
from tests.support.machine import DEVICE, ON_GPU
from tests.support.mods import (
    EVERY_MOD,
    MAIN_AND_EAGER,
    ONE_KERNEL,
    Bias,
    Modded,
    Mods,
    check_modded,
    check_with,
    checkers,
    curved,
    documents,
    learned,
    masking_score,
    train_with,
    undefined_ahead,
)
from tests.support.training import (
    EVERY_SWITCH,
    EVERY_TERM,
    GROUPED,
    MAIN,
    MAIN_KERNELS,
    OWN,
    UNCOMPILED,
    Packed,
    Step,
    each_of,
    forward,
)


def _capped_with_a_gain(extent):
    """The scale takes over its division, also for the gradient of the gain."""
    gain = (3 + extent.normal(extent.heads) / 4).requires_grad_()
    return Mods({"score_mod": lambda score, b, h, q_idx, kv_idx: gain[h] * torch.tanh(score / 3)}, {"gain": gain})


ON_ITS_OWN = [
    Modded(Step(150 if ON_GPU else 20, 290, **GROUPED, inductor=True), checkers),
    Modded(Step(40, 70, **GROUPED, inductor=True), learned),
]
# These share the compilations of `documents`.
IN_DOCUMENTS = [
    Modded(Step(seq_q, seq_k, batch=2, causal=causal, **GROUPED, interpreter=seq_q == 1), documents)
    for seq_q, seq_k in ((1, 1), (1, 129), (17, 257), (63, 15), (127, 65), (256, 256), (513, 1025), (1100, 700))
    for causal in (False, True)
    if ON_GPU or (seq_k < 200 and causal)
]
WITH_EVERY_TERM = Modded(Step(40, 70, batch=2, **GROUPED, **EVERY_TERM, inductor=True), *EVERY_MOD)
# One switch at a time, for the variant that compiles nothing.
WITH_ONE_OPTION = [
    Modded(Step(20, 30, batch=2, **option), *EVERY_MOD)
    for option in (
        *({"causal": True}, {"window": (5, 3)}, {"scale": -0.2}, {"scale": 0.0}, {"softcap": 2.0}),
        *({"alibi": "batch"}, {"sinks": True}, {"d_lse": True}, {"dropout_p": 0.25}, {"dtype": torch.float64}),
    )
]
WIDE = Modded(Step(300, 520, batch=2, **GROUPED, dim=128, causal=True), documents, curved)
IN_FLOAT32 = Modded(Step(20, 40, heads=1, dtype=torch.float32), documents, learned)
ODD_HEAD_DIMS = Modded(Step(20, 40, heads=1, dim=31, dim_v=72, scale=-0.2), documents, curved)


@each_of(
    ([Modded(Step(70, 70, **GROUPED, causal=True, inductor=True), documents)], VARIANTS),
    ([*ON_ITS_OWN, WITH_EVERY_TERM], (*MAIN_AND_EAGER, *(["flex_inductor"] * ON_GPU))),
    ([WITH_EVERY_TERM] * ON_GPU, ["triton_persistent_tma"]),
    (IN_DOCUMENTS, OWN if ON_GPU else MAIN),
    ([WIDE] * ON_GPU, MAIN),
    ([IN_FLOAT32], MAIN),
    ([Modded(Step(40, 70, causal=True), _capped_with_a_gain)], MAIN),
    ([ODD_HEAD_DIMS], ONE_KERNEL),
    ([Modded(Step(40, 70, batch=2, **GROUPED), curved)], (*UNCOMPILED, "flex_eager")),
    (WITH_ONE_OPTION, ["torch"]),
)
def test_both_passes_match_float64(variant, case):
    check_modded(variant, case)


@each_of(
    ([Modded(Packed((20, 0, 1, 40), (33, 5, 0, 70), **GROUPED, outside=(3, 9)), documents, curved)], MAIN_AND_EAGER),
    ([Modded(Packed((300, 1, 520, 129), **GROUPED, causal=True), documents, curved)] * ON_GPU, MAIN),
    ([Modded(Packed((20, 0, 40), (33, 5, 70), **GROUPED, **EVERY_SWITCH), *EVERY_MOD)], MAIN),
)
def test_packed_sequences_count_from_their_own_start(variant, case):
    check_modded(variant, case)


@each_variant([Modded(Packed((150, 20), (290, 33), **GROUPED, interpreter=False), documents, curved)], MAIN)
def test_a_max_seqlen_that_is_too_small_hides_no_key(variant, case):
    call, _ = case.call_and_mods()
    try:
        result = forward(variant, call.with_options(max_seqlen_q=64, max_seqlen_k=64))
    except ValueError as error:
        assert "max_seqlen" in str(error)
    else:
        check(result, call, ignored=[0] if result.out[:150].isnan().all() else [])


@each_of(
    ([Modded(Mixed(40, 150, batch=2, **TWO_GROUPS, dtype=E4M3), documents, curved)], SERVING),
    ([Modded(Mixed(900, 1301, heads=32, kv_heads=8, dim=128, dtype=E4M3), documents)] * ON_GPU, ["hopper"]),
    ([Modded(Mixed(20, 70, **TWO_GROUPS, kv_dtype=E4M3, out_dtype=torch.float32), *EVERY_MOD)], TUNED),
)
def test_a_score_is_descaled_before_its_mod(variant, case):
    q, k, v, options = case.inputs()
    options |= case.mods().options
    with torch.no_grad():
        oracle.check(*attend(variant, q, k, v, **options), q, k, v, **options)


@each_of(
    ([Modded(Step(20, 20, **GROUPED), checkers)], MAIN_AND_EAGER),
    ([Modded(Step(150, 150, heads=1), masking_score)], MAIN_AND_EAGER),
)
def test_a_row_without_weight_gives_zero_and_minus_infinity(variant, case):
    result, _ = check_modded(variant, case)
    assert (result.out[:, 7] == 0).all()
    assert (result.dq[:, 7] == 0).all()
    assert (result.lse[:, :, 7] == -math.inf).all()


@each_variant([Modded(Step(40, 70), Bias(dtype=torch.bool))], MAIN_AND_EAGER)
def test_a_mask_that_hides_everything(variant, case):
    call, mods = case.call_and_mods()
    mods.tensors["bias"].zero_()
    result, _ = train_with(variant, call, mods)
    assert (result.lse == -math.inf).all()
    assert all((tensor == 0).all() for tensor in (result.out, *result[2:5]))


@each_variant([Modded(Step(70, 70, causal=True), undefined_ahead)], MAIN_AND_EAGER)
def test_what_a_mod_returns_for_hidden_pairs_reaches_nothing(variant, case):
    check_modded(variant, case)


@each_variant([Modded(Step(20, 1024, heads=1), documents)], MAIN_KERNELS)
def test_keys_in_empty_blocks_are_never_read(variant, case):
    call, mods = case.call_and_mods()
    mods.tensors["ids"].copy_(torch.arange(1024) // 30)
    # Beyond the widest tile. A masked block would still multiply its values by 0.
    k, v = (tensor.index_fill(1, torch.arange(512, 1024, device=DEVICE), math.nan) for tensor in (call.k, call.v))
    check_with(train_with(variant, call._replace(k=k, v=v), mods), call, mods)


@each_variant([Modded(Step(20, 30, **GROUPED), learned)], ONE_KERNEL)
def test_only_what_a_mod_reads_needs_a_gradient(variant, case):
    call, mods = case.call_and_mods()
    mods.tensors["gain"].requires_grad_(False)
    forward(variant, call).out.backward(call.d_out)
    check_with((forward(variant, call), [mods.tensors["table"].grad]), call, mods)
    assert mods.tensors["gain"].grad is None


def _through_views(extent):
    weights = extent.normal(2, extent.heads, 5).requires_grad_()

    def score_mod(score, b, h, q_idx, kv_idx):
        return score * weights[0].exp().mean(1)[h] + weights[1].T[kv_idx % 5, h] * weights[1, 0, 0]

    return Mods({"score_mod": score_mod}, {"weights": weights})


@each_variant([Modded(Step(20, 30), _through_views)], ONE_KERNEL)
def test_a_gradient_passes_through_what_the_mod_does_to_a_whole_tensor(variant, case):
    check_modded(variant, case)


@each_variant([Step(20, 30)], MAIN_KERNELS)
def test_an_index_outside_a_captured_tensor_is_clamped(variant, case):
    guarded = torch.full((200,), math.nan, device=DEVICE)
    table = guarded[96:104].normal_(generator=torch.Generator(DEVICE).manual_seed(0)).detach().requires_grad_()
    call, mods = case.call(), Mods({}, {"table": table})

    def reading(index):
        return call.with_options(score_mod=lambda score, b, h, q_idx, kv_idx: score + table[index(q_idx - kv_idx)])

    check_with(train_with(variant, reading(lambda at: at), mods), reading(lambda at: at.clamp(-8, 7)), mods)


DETERMINISTIC = Step(520, 600, batch=3, heads=4, kv_heads=2, deterministic=True)


@each_variant(
    [Modded(DETERMINISTIC if ON_GPU else replace(DETERMINISTIC, seq_q=20, seq_k=30, batch=1, heads=2), *EVERY_MOD)],
    MAIN,
)
def test_deterministic_gradients_are_bit_equal(variant, case):
    call, mods = case.call_and_mods()
    first = check_with(train_with(variant, call, mods), call, mods)
    for _ in range(20 if ON_GPU and variant != "torch" else 1):
        assert_identical(train_with(variant, call, mods), first)


@pytest.mark.gpu
@each_variant([Modded(Step(1000, 1100, batch=3, heads=24, kv_heads=6), checkers)], MAIN_KERNELS)
def test_many_tiles_with_lists_of_different_lengths_repeat_exactly(variant, case):
    # A persistent program takes several tiles, and a missing barrier shows as a rare difference.
    call, _ = case.call_and_mods()
    first, _ = check_modded(variant, case)
    for _ in range(20):
        assert_identical(forward(variant, call)[:2], first[:2])
