"""Outputs in another dtype than the queries."""

import math
from dataclasses import replace

import pytest
import torch

import attnkern
from attnkern.api.attention import problem_of
from attnkern.dispatch.ops import arguments_of
from benchmarks.harness.oracles import gradient_oracle, oracle
from tests.support.cases import EVERY_OPTION, attend, attend_and_check, each_variant, require
from tests.support.formats import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    PREFILLING,
    SERVING,
    TUNED,
    TWO_GROUPS,
    Mixed,
    filled,
)
from tests.support.grading import check
from tests.support.layouts import guarded_results
from tests.support.machine import HALF, ON_GPU, OTHER_HALF
from tests.support.serving import Cached, check_cached
from tests.support.training import MAIN, Packed, each_of, forward

SMALL = Mixed(*(140, 200) if ON_GPU else (9, 20), heads=2 if ON_GPU else 1, causal=True, descales=False)
WITH_FLEX = (*SERVING, "flex_eager")


def _pair(dtype, out_dtype, **changes):
    return replace(SMALL, dtype=dtype, out_dtype=out_dtype, **changes)


TO_FP32 = [_pair(dtype, FP32) for dtype in (BF16, FP16, E4M3, E5M2)]
TO_FP8 = [_pair(dtype, dtype, descales=True) for dtype in (E4M3, E5M2)]
OTHERS = [_pair(HALF, OTHER_HALF), _pair(HALF, E4M3), _pair(FP32, HALF)]
# A wider output needs more shared memory, if it passes through there.
WIDE = [_pair(HALF, FP32, dim=dim) for dim in (128, 256)]


@each_of(
    ([_pair(BF16, BF16), _pair(FP16, FP16), *TO_FP32, *TO_FP8], WITH_FLEX),
    ([_pair(HALF, FP32)], ["triton_tma"]),
    (OTHERS + WIDE, PREFILLING),
    ([_pair(torch.float64, FP32), _pair(E4M3, FP16), _pair(FP32, E5M2, **EVERY_OPTION)], ["torch", "flex_eager"]),
)
def test_matches_float64(variant, case):
    q, k, v, options = case.inputs()
    attend_and_check(variant, q, k, v, **options)


@each_variant(TO_FP32, WITH_FLEX)
def test_float32_output_is_no_rounded_result(variant, case):
    q, k, v, options = case.inputs()
    # Equal weights are exact in any format, and so are sums of these values, so only the output could be rounded.
    q, v = filled(q, 0), filled(v, 0.5 + torch.rand(v.shape, generator=torch.Generator().manual_seed(0)))
    out, _ = attend(variant, q, k, v, **options)
    torch.testing.assert_close(out.double(), oracle.attention(q, k, v, **options)[0], rtol=1e-5, atol=0)


@each_of((TO_FP8, WITH_FLEX), ([_pair(HALF, E4M3)], PREFILLING))
def test_fp8_output_saturates_and_keeps_nan(variant, case):
    q, k, v, options = case.inputs()
    largest = torch.finfo(case.out_dtype).max
    values = torch.ones(case.dim)
    values[:4] = torch.tensor([2, -2, 0, math.nan])
    if case.descales:
        options["v_descale"].fill_(largest)
    else:
        values *= largest
    out, _ = attend(variant, q, k, filled(v, values), **options | {"causal": False})
    expected = torch.tensor([largest, -largest, 0, math.nan], device=out.device).expand_as(out[..., :4])
    torch.testing.assert_close(out.float()[..., :4], expected, rtol=0, atol=0, equal_nan=True)


@each_variant([_pair(HALF, FP32, dim=59)], [name for name in PREFILLING if name != "torch"])
def test_kernel_writes_all_of_a_wider_output_and_nothing_around_it(variant, case):
    q, k, v, options = case.inputs()
    with guarded_results() as guarded:
        attend_and_check(variant, q, k, v, **options)
    assert guarded


@each_variant([_pair(HALF, dtype, seq_k=0) for dtype in (FP32, E4M3)], TUNED)
def test_no_keys(variant, case):
    q, k, v, options = case.inputs()
    out, _ = attend_and_check(variant, q, k, v, **options)
    assert (out.float() == 0).all()


@each_variant([Cached((1, 36), (300, 40), out_dtype=FP32, num_splits=3, outside=(0, 1), interpreter=False)], TUNED)
def test_cache_with_float32_output(variant, case):
    out, _ = check_cached(variant, case)
    for rows in (out[0], out[1:37]):
        assert (rows != rows.to(HALF)).float().mean() > 0.9


@each_variant([Packed((20, 0, 3), (33, 9, 5), causal=True)], PREFILLING)
def test_packed_sequences_with_float32_output(variant, case):
    call = case.call().with_options(out_dtype=FP32)
    result = forward(variant, call)
    check(result, call)
    assert (result.out != result.out.to(HALF)).float().mean() > 0.9


@each_of(
    ([_pair(HALF, FP32, **TWO_GROUPS), _pair(HALF, OTHER_HALF)], (*MAIN, "flex_eager")),
    ([_pair(FP32, HALF), _pair(HALF, FP32, sinks=True), _pair(HALF, FP32, seq_k=0)], ["torch", "flex_eager"]),
)
def test_gradients_have_the_dtype_and_precision_of_the_inputs(variant, case):
    q, k, v, options = case.inputs()
    inputs = [tensor.requires_grad_() for tensor in (q, k, v, options.get("sinks")) if tensor is not None]
    out, _ = attend_and_check(variant, q, k, v, **options)
    # Exact in every dtype.
    d_out = (torch.randint(-64, 64, out.shape, generator=torch.Generator().manual_seed(1)) / 32).to(out.device)
    gradients = torch.autograd.grad(out, inputs, d_out.to(out.dtype))
    del options["out_dtype"]
    gradient_oracle.check(gradients, q, k, v, d_out.to(q.dtype), **options)


@pytest.mark.parametrize("variant", [None, *attnkern.variants()])
def test_gradient_of_an_fp8_output_is_refused(variant):
    q, k, v, options = _pair(HALF, E4M3).inputs()
    with pytest.raises(attnkern.Unsupported, match="fp8 has no gradient"):
        attnkern.attention(q.requires_grad_(), k, v, **options, variant=variant)


@each_variant([_pair(HALF, FP32)], SERVING)
def test_registered_op_describes_its_output(variant, case):
    q, k, v, options = case.inputs()
    require(variant, q, k, v, **options)
    op = getattr(torch.ops.attnkern, f"{variant}_forward")
    arguments = arguments_of(problem_of(q, k, v, causal=True, return_lse=True, out_dtype=FP32))
    outcome = torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))
    assert set(outcome.values()) == {"SUCCESS"}
