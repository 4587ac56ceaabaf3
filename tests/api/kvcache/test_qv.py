"""`qv`, whose product with the values is added to the scores, against the float64 oracle."""

import pytest
import torch

import attnkern
from tests.support.cases import each_variant
from tests.support.formats import E4M3, SPLITTING
from tests.support.machine import ON_GPU
from tests.support.serving import Cached, for_explain, only_appending, serve, serve_and_check

TAKERS = (*SPLITTING, "hopper")
DECODE = Cached(1, (70, 1, 33), dim_v=256, append=True)
MIXED = Cached((1, 0, 20), (33, 20, 45), dim=24, dim_v=40, causal=True, scale=0.1, softcap=4.0, page_size=None)
MLA = Cached(2, (3000, 70) if ON_GPU else (40,), heads=16, kv_heads=1, dim_v=512, causal=True)


def _with_qv(case):
    call = case.call()
    q = call["q"]
    qv = torch.randn(*q.shape[:-1], case.dim_v, generator=torch.Generator().manual_seed(1))
    return call | {"qv": qv.to(q.device, q.dtype)}


@each_variant([DECODE, MIXED, MLA], TAKERS)
def test_each_request_matches_float64(variant, case):
    serve_and_check(variant, _with_qv(case))


def test_the_portable_kernel_does_not_take_it():
    *tensors, options = for_explain(_with_qv(DECODE))
    reasons = attnkern.explain(*tensors, **options)
    assert {name for name, own in reasons.items() if not own} - {"hopper", "split_kv"} == {"torch"}
    assert "takes no qv without key_indices" in reasons["triton"]
    *tensors, options = for_explain(_with_qv(Cached(1, (5,), dim=72, dim_v=300)))
    assert any("not 640" in reason for reason in attnkern.explain(*tensors, **options)["split_kv"])


@pytest.mark.parametrize(
    ("change", "error"),
    [(lambda qv: qv[..., :64], ValueError), (torch.Tensor.double, TypeError), (torch.Tensor.tolist, TypeError)],
)
def test_bad_qv_is_named_and_nothing_is_written(change, error):
    call = _with_qv(DECODE)
    with only_appending(call, writes=False), pytest.raises(error, match=r"^qv .*; expected "):
        serve(None, call | {"qv": change(call["qv"])})


@each_variant([Cached(2, (70, 3), heads=8, kv_heads=1, dim_v=512 if ON_GPU else 64, kv_dtype=E4M3)], TAKERS)
def test_an_fp8_cache_has_one_descale(variant, case):
    call = _with_qv(case)
    with pytest.raises(ValueError, match=r"^v_descale is not k_descale"):
        serve(None, call)
    serve_and_check(variant, call | {"v_descale": call["k_descale"]})


def test_qv_gets_no_gradient():
    call = _with_qv(DECODE)
    with pytest.raises(attnkern.Unsupported, match="no gradient"):
        serve(None, call | {"qv": call["qv"].requires_grad_()})
