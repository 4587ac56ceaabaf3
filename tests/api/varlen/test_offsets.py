"""Offsets of any form work. Wrong ones raise where they can be read, and elsewhere give their own sequences NaN."""

import itertools
import math
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import attnkern
from attnkern.api import validation
from tests.support.cases import each_variant
from tests.support.grading import check, cut, spans, train_and_check
from tests.support.layouts import every_second, guarded_results
from tests.support.machine import ON_GPU
from tests.support.training import MAIN, MAIN_AND_FLEX, PACKING, Packed, Result, train

SMALL = Packed((20, 33, 9, 18), (33, 9, 20, 18), heads=1 + ON_GPU, causal=True)
# A result that was never written must not pass for the NaN of an invalid sequence.
UNWRITTEN = 1234.0


def _with_offsets(call, change):
    return call.with_options(**{name: change(call.options[name]) for name in PACKING[:2]})


FORMS = {
    "int64": lambda call: _with_offsets(call, torch.Tensor.long),
    "strided": lambda call: _with_offsets(call, every_second(0)),
    "misaligned": lambda call: _with_offsets(call, lambda offsets: torch.cat([offsets[:1], offsets])[1:]),
    "one_of_each_dtype": lambda call: call.with_options(cu_seqlens_k=call.options["cu_seqlens_k"].long()),
    "generous_max_seqlen": lambda call: call.with_options(max_seqlen_q=2**40, max_seqlen_k=2**40),
}


@pytest.mark.parametrize("form", FORMS)
@each_variant([SMALL], MAIN_AND_FLEX)
def test_other_forms_of_the_offsets(variant, case, form):
    train_and_check(variant, FORMS[form](case.call()))


# The argument, its value, and the sequences that it breaks. SMALL has 80 tokens on each side.
WRONG_OFFSETS = {
    "falling": ("cu_seqlens_q", [0, 20, 53, 40, 80], [2, 3]),
    "negative": ("cu_seqlens_k", [-5, 33, 42, 62, 80], [0]),
    "past_the_end": ("cu_seqlens_q", [0, 20, 53, 62, 81], [3]),
    "far_past_the_end": ("cu_seqlens_k", [0, 33, 42, 2**31 - 1, 80], [2, 3]),
    "far_below_zero": ("cu_seqlens_q", [0, -(2**31), 53, 62, 80], [0, 1]),
    "right_in_the_low_32_bits": ("cu_seqlens_k", [0, 33, 42, 62, 2**32 + 80], [3]),
}


def _corrupted(call, fault):
    name, values, _ = WRONG_OFFSETS[fault]
    dtype = torch.int32 if max(values) < 2**31 else torch.int64
    offsets = torch.tensor(values, dtype=dtype, device=call.q.device)
    return call.with_options(**{name: offsets}, max_seqlen_q=80, max_seqlen_k=80)


@pytest.mark.parametrize("function", [attnkern.varlen_attention, attnkern.explain])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("fault", [*WRONG_OFFSETS, *PACKING[2:]])
def test_wrong_values_raise_on_a_cpu_or_when_asked(function, device, fault, monkeypatch):
    monkeypatch.setenv("ATTNKERN_CHECK", "1" if device == "cuda" else "0")
    call = SMALL.call(device)
    call, name = (call.with_options(**{fault: 32}), fault) if fault in PACKING else (_corrupted(call, fault), None)
    with pytest.raises(ValueError, match=rf"^{name or WRONG_OFFSETS[fault][0]} .*; expected "):
        function(*call[:3], **call.options)


def _train_unchecked(variant, call):
    """As on a GPU, with NaN around the inputs and guards around the results."""

    def between_nans(tensor):
        margin = tensor.new_full((256, *tensor.shape[1:]), math.nan)
        return torch.cat([margin, tensor, margin])[256:-256]

    with mock.patch.object(validation, "check_values"), guarded_results(UNWRITTEN):
        return train(variant, call.with_each(between_nans))


def _check_wrong_offsets(variant, case, fault):
    call, (*_, invalid) = _corrupted(case.call(), fault), WRONG_OFFSETS[fault]
    result = _train_unchecked(variant, call)
    repaired = _with_offsets(call, lambda offsets: offsets.clamp(0, 80).cummax(0).values)
    check(result, repaired, ignored=invalid)
    for index, rows, keys in spans(repaired):
        if index in invalid:
            for name, tensor in zip(Result._fields[:5], cut(result, rows, keys), strict=False):
                assert tensor.isnan().all(), f"{name} of sequence {index}"


@pytest.mark.parametrize("fault", WRONG_OFFSETS)
@each_variant([SMALL], MAIN_AND_FLEX)
def test_unchecked_wrong_offset_gives_nan_in_its_sequences_only(in_child, variant, case, fault):
    in_child(_check_wrong_offsets, variant, case, fault)


def _check_short_limits(variant, case, limits):
    call = case.call()
    result = _train_unchecked(variant, call.with_options(**dict(zip(PACKING[2:], limits, strict=True))))
    for index, rows, keys in itertools.islice(spans(call), len(case.seq_q)):
        if case.seq_q[index] <= limits[0] and case.seq_k[index] <= limits[1]:
            assert not any(tensor.isnan().any() for tensor in cut(result, rows, keys)[:5])
    right = train("torch", call)
    check(Result(*(found.where(~found.isnan(), other) for found, other in zip(result[:5], right, strict=False))), call)


@pytest.mark.parametrize("limits", [(64, 200), (200, 64), (0, 0)], ids=str)
@each_variant([Packed((9, 200, 20), (20, 200, 9), heads=1, causal=True)], MAIN_AND_FLEX)
def test_unchecked_short_max_seqlen_gives_the_right_answer_or_nan(in_child, variant, case, limits):
    in_child(_check_short_limits, variant, case, limits)


@each_variant([SMALL], MAIN)
def test_offsets_are_read_anew_in_each_call(variant, case):
    call = case.call().with_options(max_seqlen_q=80, max_seqlen_k=80)
    train(variant, call)
    # Through `data`, as a kernel would, so that the tensors' version counters stay.
    call.options["cu_seqlens_q"].data[1:3] += 7
    call.options["cu_seqlens_k"].data[-1] -= 5
    train_and_check(variant, call)


def _self_attention(q, offsets, longest=5):
    return attnkern.varlen_attention(q, q, q, offsets, offsets, longest, longest)


def test_longest_length_may_be_read_from_the_offsets_inside_a_graph():
    def attend(q, offsets):
        return _self_attention(q, offsets, offsets.diff().max().item())

    q = torch.randn(9, 2, 16, requires_grad=True)
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        for offsets in torch.tensor([[0, 4, 9], [0, 8, 9]]):
            found, expected = (function(q, offsets.clone()) for function in (compiled, attend))
            torch.testing.assert_close(found, expected)
            torch.testing.assert_close(*(torch.autograd.grad(out.sum(), q) for out in (found, expected)))


@pytest.mark.skipif(torch.__version__ >= "2.14", reason="the module of BlockMask loads it")
def test_an_eager_call_loads_no_sympy():
    script = (
        "import sys, torch, attnkern; q, offsets = torch.ones(1, 1, 16), torch.arange(2);"
        "attnkern.varlen_attention(q, q, q, offsets, offsets, 1, 1); assert 'sympy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[3])


def test_make_fx_keeps_the_offsets_as_an_input():
    q, other = torch.randn(9, 2, 16), torch.tensor([0, 5, 9])
    graph = make_fx(lambda q, offsets: _self_attention(q, offsets))(q, torch.tensor([0, 4, 9]))
    torch.testing.assert_close(graph(q, other), _self_attention(q, other))
