"""fp8 inputs and descales in all three functions, and the values on which fp8 kernels are known to fail."""

import math
from dataclasses import replace

import pytest
import torch

import attnkern
from benchmarks.harness.oracles import cache_oracle, oracle
from tests.support.cases import EVERY_OPTION, attend, attend_and_check, each_variant, require
from tests.support.formats import (
    BF16,
    E4M3,
    E5M2,
    EVERY_SERVING,
    FP32,
    PREFILLING,
    SERVING,
    SPLITTING,
    TUNED,
    TWO_GROUPS,
    Mixed,
    assert_same_bits,
    filled,
    through_bits,
)
from tests.support.layouts import LAYOUTS, stored_as
from tests.support.machine import HALF, ON_GPU, OTHER_HALF
from tests.support.serving import Cached
from tests.support.training import each_of

PLAIN = Mixed(*(140, 200) if ON_GPU else (4, 20), batch=2, **TWO_GROUPS, dtype=E4M3, causal=True)
WIDER_Q = replace(PLAIN, dtype=HALF, kv_dtype=E4M3)
# In float32, so that no rounding of the output hides a fault.
BARE = Mixed(dtype=E4M3, out_dtype=FP32, descales=False)
WITH_FLEX = (*SERVING, "flex_eager")

SMALL = replace(PLAIN, batch=1)
CASES = [
    WIDER_Q,
    replace(PLAIN, **EVERY_OPTION, causal=False),
    replace(SMALL, seq_q=PLAIN.seq_k, seq_k=PLAIN.seq_q),
    replace(SMALL, seq_q=1, seq_k=129, interpreter=False),
]
RARE = [
    replace(SMALL, dim=31, dim_v=59),
    replace(SMALL, dtype=OTHER_HALF, kv_dtype=E5M2, **EVERY_OPTION),
    replace(SMALL, dim=192, dim_v=128),
]
# More tiles than the GPU has programs, and more blocks in a tile than a pipeline has stages.
_MANY = {"seq_q": 900, "seq_k": 1301, "batch": 2, "heads": 32}
LARGE = [
    *(replace(PLAIN, **_MANY, dim=dim) for dim in (64, 128, 256)),
    replace(PLAIN, **_MANY, dim=128, causal=False),
    replace(WIDER_Q, **_MANY, dim=128),
]


def _check(variant, case):
    q, k, v, options = case.inputs()
    result = attend(variant, q, k, v, **options)
    # Weights in e4m3 cost about 0.027. The mean over a whole result shows a smaller fault than its worst value can.
    assert oracle.check(*result, q, k, v, **options) < 0.04
    return result


@each_of(
    ([PLAIN], (*EVERY_SERVING, "flex_eager")),
    (CASES, WITH_FLEX),
    ([replace(PLAIN, dtype=E5M2)], PREFILLING),
    (RARE, (*PREFILLING, "flex_eager")),
    ([replace(SMALL, dtype=FP32, kv_dtype=E4M3)], SPLITTING),
)
def test_matches_float64(variant, case):
    _check(variant, case)


@pytest.mark.gpu
@each_of((LARGE, ["hopper"]), (LARGE[:2], ["triton"]))
def test_many_tiles_match_float64_and_repeat_bit_for_bit(variant, case):
    first = _check(variant, case)
    q, k, v, options = case.inputs()
    for _ in range(10):
        assert_same_bits(attend(variant, q, k, v, **options), first)


@each_variant([PLAIN], SPLITTING)
def test_variants_without_fp8_products_are_as_exact_as_16_bits(variant, case):
    q, k, v, options = case.inputs()
    oracle.check(*attend(variant, q, k, v, **options), q.to(BF16), k, v, **options)


FORMS = {
    "numbers": lambda descale: descale[0, 0].item(),
    "scalar_tensors": lambda descale: descale[0, 0].clone(),
    "one_element": lambda descale: descale[0, :1].clone(),
    "transposed": stored_as(1, 0),
}


@pytest.mark.parametrize("form", FORMS)
@each_variant([replace(PLAIN, seq_q=3, seq_k=20)], SPLITTING)
def test_other_forms_of_the_descales(variant, case, form):
    q, k, v, options = case.inputs()
    descales = {f"{side}_descale": FORMS[form](options[f"{side}_descale"]) for side in "qkv"}
    attend_and_check(variant, q, k, v, **options | descales)


@pytest.mark.parametrize("side", "qkv")
@each_variant([SMALL], SERVING)
def test_descale_of_zero_is_a_tensor_of_zeros(variant, case, side):
    q, k, v, options = case.inputs()
    options[f"{side}_descale"][:, 1] = 0
    attend_and_check(variant, q, k, v, **options)


@each_variant([replace(SMALL, descales=False)], PREFILLING)
def test_descale_that_is_left_out_is_one(variant, case):
    q, k, v, options = case.inputs()
    oracle.check(*attend(variant, q, k, v, **options, k_descale=0.5), q, k, v, **options, q_descale=0.5, v_descale=1.0)


@pytest.mark.parametrize("layout", ["heads_before_rows", "offset_by_one_element"])
@each_variant([SMALL], PREFILLING)
def test_other_layouts(variant, case, layout):
    *tensors, options = case.inputs()
    attend_and_check(variant, *map(through_bits, LAYOUTS[layout], tensors), **options)


@each_variant([replace(BARE, seq_q=256 if ON_GPU else 2, seq_k=256 if ON_GPU else 20, batch=2, heads=3)], SERVING)
def test_each_head_returns_its_own_values(variant, case):
    q, k, v, options = case.inputs()
    constants = torch.arange(1.0, 7).view(2, 1, 3, 1)
    out, _ = attend_and_check(variant, q, k, filled(v, constants), **options)
    assert (out.cpu().round() == constants).all()


@pytest.mark.parametrize("key", [0, 4096])
@each_variant([replace(BARE, seq_q=2, seq_k=4097, heads=1, interpreter=False)], SERVING)
def test_small_weights_do_not_underflow(variant, case, key):
    q, k, v, options = case.inputs()
    # One logit is 8 and the others 0. They have 58% of the weight, and e4m3 holds nothing as small as exp(-8).
    peak = torch.zeros(4097, 1, 1)
    peak[key] = 1
    out, _ = attend_and_check(variant, filled(q, 1), filled(k, peak), filled(v, 1), **options)
    torch.testing.assert_close(out, torch.ones_like(out), rtol=torch.finfo(E4M3).eps / 2, atol=0)


@each_variant(
    [replace(BARE, seq_q=2, seq_k=seq_k, heads=1, interpreter=False) for seq_k in (1 << 10, 1 << 17)], SERVING
)
def test_long_sums_do_not_drift(variant, case):
    q, k, v, options = case.inputs()
    v = filled(v, 0.5 + torch.rand(v.shape, generator=torch.Generator().manual_seed(0)))
    out, _ = attend_and_check(variant, filled(q, 0), k, v, **options)
    # The sum of a block of these fits 13 bits, and that of 1024 keys does not.
    torch.testing.assert_close(out.double(), v.double().mean(1, keepdim=True).expand_as(out), rtol=2**-13, atol=0)


@pytest.mark.parametrize("sign", [1, -1])
@each_of(([SMALL, replace(WIDER_Q, batch=1)], SERVING), ([replace(SMALL, dtype=E5M2)], PREFILLING))
def test_largest_values_do_not_overflow(variant, case, sign):
    q, k, v, options = case.inputs()
    largest = torch.finfo(k.dtype).max
    for name in ("q_descale", "k_descale"):
        if name in options:
            options[name].fill_(1)
    out, _ = attend(variant, filled(q, largest), filled(k, sign * largest), filled(v, largest), **options)
    expected = largest * options["v_descale"].repeat_interleave(2, 1)[:, None, :, None]
    # Half a step for the weights, which all round the same way, and less for the sums and the output.
    torch.testing.assert_close(out.float(), expected.expand_as(out), rtol=torch.finfo(E4M3).eps, atol=0)


@each_variant([replace(SMALL, causal=False)], SERVING)
def test_nan_in_one_head_stays_there(variant, case):
    q, k, v, options = case.inputs()
    clean, _ = attend(variant, q, k, v, **options)
    corrupted = k.float()
    corrupted[0, 5, 1, 3] = math.nan
    out, _ = attend(variant, q, filled(k, corrupted), v, **options)
    assert out[:, :, 2:].isnan().all()
    assert_same_bits([out[:, :, :2]], [clean[:, :, :2]])


@each_variant([replace(SMALL, seq_k=0), replace(SMALL, seq_q=0), replace(WIDER_Q, seq_k=0, sinks=True)], TUNED)
def test_empty_tensors(variant, case):
    q, k, v, options = case.inputs()
    out, _ = attend_and_check(variant, q, k, v, **options)
    assert (out == 0).all()


PACKED = Cached((17, 0, 3, 5), (20, 9, 0, 33), **TWO_GROUPS, dtype=E4M3, causal=True, page_size=None, outside=(1, 2))


@each_of(
    ([PACKED], ["hopper", "triton", "torch", "flex_eager"]),
    ([replace(PACKED, dtype=HALF, kv_dtype=E4M3)], PREFILLING),
)
def test_packed_sequences_have_descales_of_their_own(variant, case):
    # A contiguous cache holds the same sequences, and its oracle grades each alone.
    call = case.call()
    is_key = torch.arange(call["k_cache"].shape[1], device=call["q"].device) < call["cache_seqlens"][:, None]
    k, v = (oracle.take(call[name], is_key) for name in ("k_cache", "v_cache"))
    options = {name: value for name, value in call.items() if name.endswith(("descale", "causal", "_q"))}
    options["cu_seqlens_k"] = torch.nn.functional.pad(call["cache_seqlens"].cumsum(0), (1, 0)).int()
    options["max_seqlen_k"] = max(case.seq_k)
    require(variant, call["q"], k, v, return_lse=True, **options)
    result = attnkern.varlen_attention(call["q"], k, v, variant=variant, return_lse=True, **options)
    assert cache_oracle.check(*result, **call) < 0.04


@each_variant([replace(PLAIN, interpreter=False)], TUNED)
def test_traces_as_one_graph(variant, case):
    q, k, v, options = case.inputs()
    expected = attend(variant, q, k, v, **options)

    def model(q, k, v):
        return attnkern.attention(q, k, v, variant=variant, return_lse=True, **options)

    assert_same_bits(torch.compile(model, fullgraph=True, backend="aot_eager")(q, k, v), expected)


@pytest.mark.parametrize("variant", [None, *attnkern.variants()])
@pytest.mark.parametrize("name", ["q", "k_descale"])
def test_gradient_is_refused(variant, name):
    q, k, v, options = WIDER_Q.inputs()
    (options | {"q": q})[name].requires_grad_()
    with pytest.raises(attnkern.Unsupported, match="fp8 has no gradient"):
        attnkern.attention(q, k, v, **options, variant=variant)


Q, K = torch.zeros(3, 5, 4, 8).to(E4M3), torch.zeros(3, 7, 2, 8).to(E4M3)
# The argument, its value, the error, and how the message shows the value.
MALFORMED = [
    ("k", K.to(BF16), TypeError, "bfloat16"),
    ("k", K.to(E5M2), TypeError, "e5m2"),
    ("v", K.to(E5M2), TypeError, "e5m2"),
    ("q", Q.to(torch.float8_e4m3fnuz), TypeError, "fnuz"),
    ("q_descale", "1", TypeError, "'1'"),
    ("q_descale", -0.5, ValueError, "-0.5"),
    ("q_descale", math.inf, ValueError, "inf"),
    ("q_descale", torch.ones(3, 4), ValueError, "(3, 4)"),
    ("k_descale", torch.ones(2), ValueError, "(2,)"),
    ("k_descale", torch.ones(3, 2).half(), TypeError, "float16"),
    ("k_descale", torch.ones((), device="meta"), ValueError, "meta"),
    ("v_descale", torch.tensor(math.nan), ValueError, "nan"),
    ("v_descale", -torch.ones(3, 2), ValueError, "-1"),
    ("out_dtype", "float32", TypeError, "'float32'"),
    ("out_dtype", torch.float64, ValueError, "float64"),
    ("out_dtype", torch.int8, ValueError, "int8"),
]


@pytest.mark.parametrize("function", [attnkern.attention, attnkern.explain])
@pytest.mark.parametrize(
    ("name", "value", "error", "shown"), MALFORMED, ids=[f"{name}-{shown}" for name, _, _, shown in MALFORMED]
)
def test_error_names_the_argument(function, name, value, error, shown):
    with pytest.raises(error, match=rf"^{name} .*; expected ") as raised:
        function(**{"q": Q, "k": K, "v": K, name: value})
    assert shown in str(raised.value).partition("; expected ")[0]


def test_descale_of_a_wider_tensor_is_an_error():
    with pytest.raises(ValueError, match=r"^q_descale .*; expected None"):
        attnkern.attention(Q.to(BF16), K, K, q_descale=0.5)
