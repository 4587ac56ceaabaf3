"""What random shapes seldom reach: splits, rounds, strides, equal bits, and values that are invalid."""

import math

import pytest
import torch

import attnkern
from attnkern.triton.portable.key_indices import backward, config
from tests.support.cases import assert_identical
from tests.support.grading import check, cut, spans
from tests.support.key_indices import Chosen, check_chosen
from tests.support.machine import ON_GPU, with_peak_bytes
from tests.support.mods import Bias, train_with
from tests.support.serving import Cached, serve, serve_and_check
from tests.support.training import MAIN, MAIN_KERNELS, Packed, Step, forward, train

each_variant = pytest.mark.parametrize("variant", MAIN)
each_kernel = pytest.mark.parametrize("variant", MAIN_KERNELS)
GROUP = {"heads": 2, "kv_heads": 1}


def _call(case):
    return case.call_and_mods()[0]


@pytest.fixture
def unchecked(monkeypatch):
    """As on a GPU."""
    monkeypatch.setattr("attnkern.api.validation.check_values", lambda problem: None)


@each_kernel
def test_split_lists_are_combined(variant):
    check_chosen(variant, Chosen(Cached(1, (500,), sinks=True, num_splits=3, **GROUP), 390))


@each_kernel
def test_the_backward_pass_in_rounds(variant, monkeypatch):
    monkeypatch.setattr(backward, "WORKSPACE_BYTES", 1 << 15)
    check_chosen(variant, Chosen(Step(3, 170, **GROUP), 130))


@each_kernel
def test_lists_that_the_backward_pass_sorts(variant, monkeypatch):
    monkeypatch.setattr(config, "CACHED_SUM_BYTES", 0)
    queries, keys, n = (9, 5000, 2300) if ON_GPU else (1, 90, 50)
    check_chosen(variant, Chosen(Step(queries, keys, dim=256, alibi="heads", **GROUP), n))


@each_variant
def test_qv_and_strided_indices(variant):
    call = _call(Chosen(Cached(1, (30, 70), dim=16, dim_v=32, **GROUP), 20))
    call["key_indices"] = call["key_indices"].permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0)
    serve_and_check(variant, call | {"qv": torch.cat([call["q"].flip(3), call["q"]], 3)})


@each_variant
def test_max_scores_are_of_the_chosen_keys(variant):
    q, k, v, _, _, options, _ = call = _call(Chosen(Step(3, 40, **GROUP), 9))
    out = forward(variant, call).out
    given = torch.empty_like(out.mT.contiguous()).mT
    _, largest = attnkern.attention(q, k, v, **options, out=given, return_max_scores=True, variant=variant)
    is_chosen = (options["key_indices"][..., None] == torch.arange(40, device=q.device)).any(3)
    logits = (q.double() @ k[0, :, 0].double().T / 8).masked_fill(~is_chosen, -math.inf)
    torch.testing.assert_close(largest, logits.amax(3).mT.float(), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(given, out)


@each_variant
def test_a_bad_page_gives_nan_only_to_the_queries_that_choose_it(variant, unchecked):
    call = _call(Chosen(Cached(2, (40,), **GROUP), 2))
    call["key_indices"][0, :, 0] = torch.tensor([[1, 35], [1, 17]])
    clean = serve_and_check(variant, call)[0]
    call["page_table"][0, 1] = 1 << 30
    out, lse = serve(variant, call)
    assert out[0, 1].isnan().all() and lse[..., 1].isnan().all()
    assert_identical(out[0, 0], clean[0, 0])


@each_variant
@pytest.mark.parametrize("deterministic", [False, True][: 1 + ON_GPU])
def test_a_bad_offset_gives_nan_only_to_its_sequence(variant, deterministic, unchecked):
    call = _call(Chosen(Packed((1, 1), (9, 6), deterministic=deterministic, **GROUP), 5))
    _, (_, rows, keys), *_ = spans(call)
    offsets = call.options["cu_seqlens_k"].clone()
    offsets[2] = 1 << 30
    result = train(variant, call.with_options(cu_seqlens_k=offsets))
    assert all(tensor.isnan().all() for tensor in cut(result, rows, keys)[:5])
    check(result, call, ignored=(1,))


@each_variant
def test_a_row_that_a_mask_leaves_empty_may_hold_nan(variant):
    call = _call(Chosen(Step(1, 9, **GROUP), 6)).with_options(mask_mod=lambda b, h, q_idx, kv_idx: h == 0)
    holes = call._replace(q=call.q.clone(), d_out=call.d_out.clone())
    holes.q[:, :, 1] = holes.d_out[:, :, 1] = math.nan
    check(train(variant, holes), call)


@pytest.mark.gpu
@each_variant
def test_deterministic_gradients_have_equal_bits(variant):
    case = Chosen(Step(300, 90, heads=16, kv_heads=1, deterministic=True), 70, Bias("1k"))
    first, *others = (train_with(variant, *case.call_and_mods()) for _ in range(3))
    for result, learned in others:
        assert_identical((result[:5], learned), (first[0][:5], first[1]))


@pytest.mark.gpu
@each_variant
def test_a_deterministic_request_ignores_its_batch(variant):
    call = _call(Chosen(Cached(1, (900,) * 140, deterministic=True, **GROUP), 600))
    alone = call | {name: call[name][:1] for name in ("q", "key_indices", "cache_seqlens", "page_table")}
    assert_identical(serve(variant, alone)[0], serve(variant, call)[0][:1])


@pytest.mark.gpu
@each_kernel
def test_memory_is_the_gradients_and_a_bounded_workspace(variant):
    call = Step(8192, 8192, heads=16, kv_heads=1).call()
    call = call.with_options(key_indices=torch.arange(2048, device="cuda").expand(1, 8192, 1, 2048))
    _, peak = with_peak_bytes(lambda: train(variant, call))
    assert peak < 1.1 * backward.WORKSPACE_BYTES + 3 * call.q.nbytes + 8 * call.k.nbytes
