"""What holds for any input, on inputs that Hypothesis draws. The draws are the same in every run."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings

from benchmarks.harness.oracles import oracle
from tests.support.cases import FORWARD_KERNELS, ONE_SWITCH, assert_identical, attend, check_case
from tests.support.draws import QUICK, cases
from tests.support.machine import ON_GPU

pytestmark = pytest.mark.parametrize(
    "variant", [name for name in (*FORWARD_KERNELS, "torch") if ON_GPU or name not in ONE_SWITCH]
)


@settings(QUICK, max_examples=3 * QUICK.max_examples)
@given(case=cases())
def test_matches_float64(variant, case):
    check_case(variant, case)


@QUICK
@given(case=cases(windowed=True))
def test_hidden_keys_have_no_effect(variant, case):
    q, k, v, options = case.inputs()
    row = case.seed % case.seq_q
    position = row + case.seq_k - case.seq_q
    left, right = case.window
    right = 0 if case.causal else case.seq_q if right is None else right
    keys = torch.arange(case.seq_k, device=k.device)[:, None, None]
    hidden = (keys < position - left) | (keys > position + right)
    out, lse = attend(variant, q, k, v, **options)
    other_out, other_lse = attend(variant, q, torch.where(hidden, 30 * k, k), v.masked_fill(hidden, 1000), **options)
    assert_identical((other_out[:, row], other_lse[..., row]), (out[:, row], lse[..., row]))


@QUICK
@given(case=cases())
def test_last_queries_alone_give_the_last_rows(variant, case):
    # What lets a cache be filled in chunks: positions count back from the last key.
    q, k, v, options = case.inputs()
    first = case.seed % case.seq_q
    out, lse = attend(variant, q, k, v, **options)
    out[:, first:], lse[..., first:] = attend(variant, q[:, first:], k, v, **options)
    oracle.check(out, lse, q, k, v, **options)


@QUICK
@given(case=cases())
def test_lse_merges_results_over_disjoint_keys(variant, case):
    q, k, v, _ = replace(case, seq_k=case.seq_k + 1).inputs()
    cut = 1 + case.seed % case.seq_k
    outs, lses = zip(
        *(attend(variant, q, k[:, keys], v[:, keys]) for keys in (slice(cut), slice(cut, None))), strict=True
    )
    lses = torch.stack(lses)
    merged = (torch.stack(outs) * lses.softmax(0).transpose(2, 3)[..., None]).sum(0)
    oracle.check(merged.to(q.dtype), lses.logsumexp(0), q, k, v)
