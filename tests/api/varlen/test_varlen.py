"""`varlen_attention` in both passes, against the oracles on one sequence at a time."""

import math
import random

import pytest
import torch

import attnkern
from tests.support.cases import KERNELS, VARIANTS, assert_identical, each_variant
from tests.support.grading import check, check_step, cut, spans, train_and_check
from tests.support.layouts import every_second, guarded_results, stored_as
from tests.support.machine import ON_GPU, OTHER_HALF
from tests.support.training import (
    EVERY_SWITCH,
    EVERY_TERM,
    GROUPED,
    MAIN,
    MAIN_AND_FLEX,
    MAIN_KERNELS,
    OWN,
    PACKING,
    UNCOMPILED,
    Packed,
    each_of,
    forward,
    train,
)

FLEX = tuple(name for name in VARIANTS if name.startswith("flex"))

UNEVEN = Packed((70, 0, 1, 130), (33, 5, 140, 130), heads=1 + ON_GPU, causal=True, outside=(3, 7))
WITH_SWITCHES = Packed((70, 0, 33, 5), (40, 9, 100, 0), **GROUPED, **EVERY_SWITCH, outside=(3, 7))
WITH_TERMS = Packed((70, 0, 33, 5), (40, 9, 100, 0), **GROUPED, **EVERY_TERM, outside=(3, 7), inductor=True)

LENGTHS = [
    Packed((0, 5, 4), (7, 0, 5)),
    Packed((70,)),
    Packed((1, 1, 1), (1, 129, 17), causal=True),
    Packed((17, 65, 15), **GROUPED, causal=True),
    Packed((0, 0, 20, 0, 0), outside=(0, 140)),
    Packed((64, 128, 256, 128), causal=True, interpreter=False),
    Packed((63, 65, 127, 129, 257, 1), (257, 1, 129, 63, 127, 65), **GROUPED, interpreter=False),
    Packed((63, 65, 127, 129, 257, 1), (257, 1, 129, 63, 127, 65), causal=True, interpreter=False),
    Packed((200, 300), window=(None, 17), outside=(300, 300), interpreter=False),
]
OTHER_KERNELS = [
    Packed((130, 300, 17), (200, 300, 1), **GROUPED, dim=128, causal=True, outside=(0, 5), interpreter=False),
    Packed((130, 300, 17), (200, 300, 1), dim=192, dim_v=128, causal=True, interpreter=False),
    Packed((300, 500, 17), (500, 300, 200), **GROUPED, **EVERY_SWITCH, causal=True, interpreter=False),
]
RARE = [
    Packed((20, 70), (70, 20), heads=1, window=(5, 3)),
    Packed((20, 33), (33, 20), alibi="heads", causal=True),
    Packed((20, 33), (33, 0), sinks=True, outside=(2, 2)),
    Packed((20, 33), dim=31, dim_v=59, scale=-0.2, causal=True),
    Packed((20, 33), dtype=OTHER_HALF, softcap=3.0),
    Packed((20, 33), dtype=torch.float32, d_lse=True),
    Packed((20, 33), dtype=torch.float64),
]


@each_of(
    ([UNEVEN], VARIANTS),
    ([WITH_SWITCHES], OWN),
    ([WITH_TERMS], (*FLEX, *UNCOMPILED)),
    (LENGTHS, MAIN_AND_FLEX),
    (OTHER_KERNELS, MAIN),
    (RARE, (*UNCOMPILED, "flex_eager")),
)
def test_each_sequence_matches_float64(variant, case):
    check_step(variant, case)


@each_of(([UNEVEN], VARIANTS), ([WITH_TERMS], ["flex_eager"]))
def test_forward_alone_matches_float64_with_or_without_the_lse(variant, case):
    call = case.call()
    result = forward(variant, call)
    check(result, call)
    packing = [call.options.pop(name) for name in PACKING]
    assert_identical(attnkern.varlen_attention(*call[:3], *packing, variant=variant, **call.options), result.out)


def _lengths(count, longest, seed):
    draw = random.Random(seed)
    return tuple(draw.randint(0, longest) for _ in range(count))


MANY_TILES = [
    Packed(_lengths(40, 400, seed=0), heads=24, kv_heads=8, causal=True),
    Packed(_lengths(40, 400, seed=1), _lengths(40, 400, seed=2), heads=16, kv_heads=8, **EVERY_SWITCH),
    # One long sequence among short ones.
    Packed((*_lengths(70, 9, seed=3), 5000, *_lengths(70, 9, seed=4)), heads=4, kv_heads=1, causal=True),
]


@pytest.mark.gpu
@each_of((MANY_TILES, MAIN_KERNELS), (MANY_TILES[:1], [name for name in KERNELS if name not in MAIN_KERNELS]))
def test_more_tiles_than_sms(variant, case):
    check_step(variant, case)


@each_variant([Packed((0, 5, 4), (7, 0, 5))], MAIN_AND_FLEX)
def test_sequence_without_queries_or_without_keys_gives_zeros(variant, case):
    result = train(variant, case.call())
    for zeros in (result.dk[:7], result.dv[:7], result.out[:5], result.dq[:5]):
        assert not zeros.any()
    assert (result.lse[:, :5] == -math.inf).all()


@each_variant(
    [
        Packed((), outside=(0, 5)),
        Packed((), outside=(2, 3), sinks=True, d_lse=True),
        Packed((0, 0)),
        Packed((3, 4), (0, 0)),
        Packed((0, 0), (3, 4)),
        Packed((0, 0), outside=(4, 5)),
        Packed((3, 0), (0, 4)),
    ],
    MAIN_AND_FLEX,
)
def test_no_query_meets_a_key(variant, case):
    result = check_step(variant, case)
    for zeros in (result.out, *result[2:5]):
        assert not zeros.any()


def _fill(call, indices, value):
    """Overwrites the tokens of those sequences."""
    for index, rows, keys in spans(call):
        if index in indices:
            call.q[rows] = call.d_out[rows] = call.k[keys] = call.v[keys] = value
    return call


@each_of(
    ([Packed((20, 33), (33, 9), causal=True, outside=(5, 70))], MAIN_AND_FLEX),
    ([WITH_SWITCHES], MAIN),
    ([WITH_TERMS], ["flex_eager"]),
)
def test_tokens_outside_every_sequence_see_no_key_whatever_they_hold(variant, case):
    call = _fill(case.call(), [None], math.nan)
    result = train_and_check(variant, call)
    before, after = case.outside
    for tensor in (result.out, *result[2:5]):
        assert not tensor[:before].any()
        assert not tensor[-after:].any()
    sinks = call.options.get("sinks", result.lse.new_tensor([-math.inf] * case.heads))
    torch.testing.assert_close(result.lse[:, -after:], sinks[:, None].expand(-1, after))


@each_of(
    ([Packed((13, 70, 17), (17, 33, 1), heads=1 + ON_GPU, deterministic=True)], MAIN_AND_FLEX),
    ([Packed((13, 130, 17), (17, 200, 1), **GROUPED, **EVERY_SWITCH, interpreter=False)], OWN),
)
def test_garbage_in_the_neighbours_changes_no_bit(variant, case):
    call = case.call()
    _, rows, keys = list(spans(call))[1]
    expected = cut(train_and_check(variant, _fill(call, [0, 2], 0)), rows, keys)
    for garbage in (math.nan, math.inf):
        assert_identical(cut(train(variant, _fill(call, [0, 2], garbage)), rows, keys), expected)


@each_variant([Packed((13, 70, 17), (17, 33, 1), heads=1 + ON_GPU, causal=True)], MAIN_AND_FLEX)
def test_garbage_in_one_sequence_stays_there(variant, case):
    # Without `deterministic`, a tile of dq that is added whole would reach into the next sequence.
    call = _fill(case.call(), [1], math.nan)
    check(train(variant, call), call, ignored=[1])


@each_variant([Packed((20, 65), (65, 20), heads=1)], MAIN)
def test_keys_of_the_next_sequence_get_no_weight(variant, case):
    # They would outscore every real key by 256.
    call = case.call()
    call.q.fill_(4), call.k[:65].fill_(-4), call.k[65:].fill_(4)
    train_and_check(variant, call)


LAYOUTS = {
    "heads_before_tokens": stored_as(1, 0, 2),
    "every_second_token": every_second(0),
    "offset_by_one_element": lambda tensor: tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@each_variant([Packed((20, 33), (33, 9), causal=True)], MAIN_AND_FLEX)
def test_packed_tensors_in_any_layout(variant, case, layout):
    train_and_check(variant, case.call().with_each(LAYOUTS[layout]))


@each_of(([UNEVEN], MAIN_KERNELS), ([Packed((70, 5), (1, 140), **GROUPED, interpreter=False)], KERNELS))
def test_kernels_write_every_token_and_nothing_around_them(variant, case):
    call = case.call()
    with guarded_results() as guarded:
        result = train(variant, call)
    check(result, call)
    assert guarded


def test_packed_call_with_the_default_variant():
    check_step(None, UNEVEN)
