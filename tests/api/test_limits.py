"""Sizes past 32-bit offsets and 16-bit grids. A kernel that gets them wrong faults, so they run in a child."""

import pytest
import torch

from tests.support.cases import (
    FORWARD_KERNELS,
    KERNELS,
    Case,
    assert_identical,
    attend,
    attend_and_check,
    check_case,
    each_variant,
)

OWN_VARIANTS = (*FORWARD_KERNELS, "torch")


def _attend_far_apart(variant, case, axis):
    *tensors, options = case.inputs()
    expected = attend_and_check(variant, *tensors, **options)
    # Each stride fits 32 bits, or Triton would type it as 64 and hide the fault. The last offset does not fit.
    steps = tensors[0].shape[axis] - 1
    stride = 1 << 24 if axis == 1 else (1 << 31) // steps + 1024
    dense = tensors[0].numel()
    # 4 GiB, of which a CPU commits only the pages that are touched.
    storage = tensors[0].new_empty(steps * stride + 3 * dense)
    strides = [stride if index == axis else value for index, value in enumerate(tensors[0].stride())]
    views = [storage.as_strided(t.shape, strides, index * dense).copy_(t) for index, t in enumerate(tensors)]
    assert_identical(attend(variant, *views, **options), expected)
    del storage, views
    torch.cuda.empty_cache()


@pytest.mark.parametrize("variant", OWN_VARIANTS)
@pytest.mark.parametrize(
    ("axis", "case"),
    [
        pytest.param(0, Case(20, 20, batch=3, heads=1), id="batch"),
        pytest.param(1, Case(heads=1), id="row"),
        pytest.param(2, Case(20, 20, heads=3), id="head"),
    ],
)
def test_offsets_past_32_bits(in_child, variant, case, axis):
    in_child(_attend_far_apart, variant, case, axis)


def _check_case(variant, case):
    check_case(variant, case)


GRIDS = [
    Case(seq_q, 2, batch=batch, heads=heads, dim=16, interpreter=False)
    for seq_q, batch, heads in [(2, 65536, 1), (2, 1, 65536), (2, 10923, 6), (1, 65536, 1)]
]


@each_variant(GRIDS, OWN_VARIANTS)
def test_more_than_65535_batches_or_heads(in_child, variant, case):
    in_child(_check_case, variant, case)


def _write_far(variant):
    q, k, v, _ = Case(130, 3, dim_v=128).inputs()
    expected_out, expected_lse = attend_and_check(variant, q, k, v)
    batch = (1 << 31) // expected_out.numel() + 2
    # Only the outputs are large: the inputs are expanded, or copied if the variant cannot take that.
    out, lse = attend(variant, *(tensor.expand(batch, -1, -1, -1) for tensor in (q, k, v)))
    for index in (0, batch // 2, batch - 1):
        assert_identical((out[index], lse[index]), (expected_out[0], expected_lse[0]))
    del out, lse
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.parametrize("variant", KERNELS)
@pytest.mark.usefixtures("much_gpu_memory")
def test_output_of_more_than_2_to_the_31_elements(in_child, variant):
    in_child(_write_far, variant)
