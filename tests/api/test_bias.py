"""A bias, float or boolean, in both passes."""

import itertools
import math

import pytest
import torch

from tests.support.cases import each_variant
from tests.support.machine import DEVICE, HALF, ON_GPU, with_peak_bytes
from tests.support.mods import (
    MAIN_AND_EAGER,
    ONE_KERNEL,
    Bias,
    Modded,
    Mods,
    check_modded,
    check_with,
    checkers,
    train_with,
)
from tests.support.training import GROUPED, MAIN, MAIN_KERNELS, UNCOMPILED, Packed, Step, each_of

SMALL = Step(5, 7, batch=2)
TILES = Step(150, 290, batch=2, **GROUPED, inductor=True) if ON_GPU else Step(20, 70, batch=2, **GROUPED)
EVERY_SHAPE = ["".join(axes) for axes in itertools.product("b1", "h1", "q1", "k1")] + ["hqk", "1q1", "qk", "k", ""]
# Each is a compilation, and sums its gradient over other axes.
KERNEL_SHAPES = ("bhqk", "qk", "b11k", "hq1")
FULL, FULL_MASK = Bias(), Bias(dtype=torch.bool)


@each_of(
    ([Modded(SMALL, Bias(axes, dtype)) for axes in EVERY_SHAPE for dtype in (torch.float32, torch.bool)], ["torch"]),
    ([Modded(TILES if ON_GPU else SMALL, Bias(axes)) for axes in KERNEL_SHAPES[1:]], ONE_KERNEL[:1]),
    ([Modded(TILES, FULL)], (*MAIN_AND_EAGER, *(["flex_inductor"] * ON_GPU))),
    ([Modded(TILES, FULL_MASK)], MAIN_AND_EAGER),
    ([Modded(SMALL, Bias("hqk", HALF))], (*UNCOMPILED, "flex_eager")),
    ([Modded(TILES, checkers, Bias("b11k", torch.bool))], ONE_KERNEL),
    ([Modded(Packed((20, 0, 9), (33, 5, 70), **GROUPED, outside=(2, 3)), Bias("b1qk"))], (*ONE_KERNEL, "flex_eager")),
)
def test_both_passes_match_float64(variant, case):
    check_modded(variant, case)


@each_of(
    ([Modded(Step(150, 150, dim=dim, interpreter=False), Bias("qk", HALF)) for dim in (128, 192)], ONE_KERNEL),
    ([Modded(Step(150, 150, dim=256, interpreter=False), Bias("qk", HALF))], MAIN),
    ([Modded(Step(70, 70, dim=256, dtype=torch.float32, interpreter=False), Bias("qk"))], MAIN),
)
def test_a_bias_fits_in_shared_memory_beside_wide_heads(variant, case):
    check_modded(variant, case)


def _check(variant, case, bias):
    call, mods = case.call().with_options(bias=bias), Mods({}, {"bias": bias})
    return check_with(train_with(variant, call, mods), call, mods)


LAYOUTS = {
    "transposed": lambda bias: bias.mT.contiguous().mT,
    "sliced": lambda bias: torch.stack([torch.full_like(bias, math.nan), bias], -1)[..., 1],
    "expanded": lambda bias: bias[:1, :, :1].expand_as(bias),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@each_variant([Modded(SMALL, FULL)], ONE_KERNEL)
def test_any_layout(variant, case, layout):
    _check(variant, case, LAYOUTS[layout](case.mods().tensors["bias"].detach()).requires_grad_())


@pytest.mark.parametrize("lowest", [-math.inf, torch.finfo(torch.float32).min])
@each_variant([Modded(Step(5, 150, batch=2, heads=1 + ON_GPU), FULL)], MAIN_AND_EAGER)
def test_padding_written_as_a_float_bias_gets_no_weight_and_no_gradient(variant, case, lowest):
    bias = case.mods().tensors["bias"]
    # The padding comes first and fills a block, so a row starts with nothing but it.
    bias.data[0, :, :, :140] = lowest
    bias.data[1, :, 3] = -math.inf
    result, (d_bias,) = _check(variant, case, bias)
    for nothing in (result.dv[0, :140], d_bias[0, :, :, :140], result.out[1, 3], d_bias[1, :, 3]):
        assert (nothing == 0).all()


@each_variant([Modded(SMALL, FULL_MASK)], MAIN)
def test_a_boolean_bias_that_changes_in_place_is_followed(variant, case):
    bias = case.mods().tensors["bias"]
    for value in (False, True):
        bias.data[0] = value
        _check(variant, case, bias)


@pytest.mark.gpu
@each_variant([Modded(Step(8192, 8192, batch=2, **GROUPED), Bias("b11k"))], ONE_KERNEL)
def test_neither_a_bias_nor_its_gradient_is_expanded(variant, case):
    call, mods = case.call_and_mods()
    _, peak = with_peak_bytes(lambda: train_with(variant, call, mods))
    # A byte for each pair of each head.
    assert peak < case.batch * case.heads * case.seq_q * case.seq_k


@pytest.mark.gpu
@each_variant([Modded(Step(130, 130, batch=2), FULL_MASK)], MAIN_KERNELS)
def test_offsets_into_a_bias_beyond_int32(variant, case, much_gpu_memory):
    bias = case.mods().tensors["bias"]
    storage = torch.empty(130 << 24, dtype=torch.bool, device=DEVICE)
    _check(variant, case, storage.as_strided(bias.shape, (260, 130, 1 << 24, 1)).copy_(bias))
