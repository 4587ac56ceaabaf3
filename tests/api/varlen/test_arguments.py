"""A malformed argument of `varlen_attention` gets an error that names it, its value and what was expected."""

import numpy
import pytest
import torch

import attnkern
from tests.support.cases import assert_identical
from tests.support.training import PACKING, Packed

Q, K, V = torch.zeros(5, 4, 8), torch.zeros(7, 2, 8), torch.zeros(7, 2, 16)
OFFSETS = torch.tensor([0, 2, 5], dtype=torch.int32)
WELL_FORMED = {
    "q": Q,
    "k": K,
    "v": V,
    "cu_seqlens_q": OFFSETS,
    "cu_seqlens_k": OFFSETS + 2,
    "max_seqlen_q": 3,
    "max_seqlen_k": 3,
}

# The argument, its value, the error, and how the message shows the value.
MALFORMED = [
    ("q", Q[None], ValueError, "(1, 5, 4, 8)"),
    ("k", K[0], ValueError, "(2, 8)"),
    ("k", K.half(), TypeError, "float16"),
    ("k", K[..., :4], ValueError, "head dim 4"),
    ("k", torch.zeros(7, 3, 8), ValueError, "3 heads"),
    ("v", V[:6], ValueError, "(6, 2, 16)"),
    ("cu_seqlens_q", [0, 2, 5], TypeError, "list"),
    ("cu_seqlens_q", OFFSETS.float(), TypeError, "float32"),
    ("cu_seqlens_q", OFFSETS.to_sparse(), TypeError, "sparse"),
    ("cu_seqlens_q", torch.nested.nested_tensor([OFFSETS, OFFSETS[:2]], layout=torch.jagged), TypeError, "nested"),
    ("cu_seqlens_q", OFFSETS[None], ValueError, "(1, 3)"),
    ("cu_seqlens_q", OFFSETS[:0], ValueError, "(0,)"),
    ("cu_seqlens_q", OFFSETS[0], ValueError, "()"),
    ("cu_seqlens_k", None, TypeError, "None"),
    ("cu_seqlens_k", OFFSETS.short(), TypeError, "int16"),
    ("cu_seqlens_k", OFFSETS.to("meta"), ValueError, "meta"),
    ("cu_seqlens_k", OFFSETS[:2], ValueError, "2 offsets"),
    ("max_seqlen_q", None, TypeError, "None"),
    ("max_seqlen_q", 3.0, TypeError, "3.0"),
    ("max_seqlen_q", True, TypeError, "True"),
    ("max_seqlen_k", torch.tensor(3), TypeError, "tensor"),
    ("max_seqlen_k", -1, ValueError, "-1"),
    ("alibi_slopes", torch.ones(1, 4), ValueError, "(1, 4)"),
    ("sinks", torch.ones(2, 4), ValueError, "(2, 4)"),
    ("window", (-1, -1), ValueError, "(-1, -1)"),
    ("dropout_p", 1.0, ValueError, "1.0"),
    ("deterministic", 1, TypeError, "1"),
    ("variant", "fastest", ValueError, "'fastest'"),
]


@pytest.mark.parametrize("function", [attnkern.varlen_attention, attnkern.explain])
@pytest.mark.parametrize(
    ("name", "value", "error", "shown"), MALFORMED, ids=[f"{name}-{shown}" for name, _, _, shown in MALFORMED]
)
def test_error_names_the_argument(function, name, value, error, shown):
    with pytest.raises(error, match=rf"^{name} .*; expected ") as raised:
        function(**WELL_FORMED | {name: value})
    assert shown in str(raised.value).partition("; expected ")[0]


def test_options_are_keyword_only():
    with pytest.raises(TypeError, match="positional"):
        attnkern.varlen_attention(*WELL_FORMED.values(), 0.1)


@pytest.mark.parametrize("name", PACKING)
def test_explain_names_a_missing_part_of_the_packing(name):
    with pytest.raises(TypeError, match=rf"^{name} .*; expected "):
        attnkern.explain(**{key: value for key, value in WELL_FORMED.items() if key != name})


def test_explain_takes_a_packing_of_none_as_dense():
    dense = Q[None], K[None], V[None]
    assert attnkern.explain(*dense, cu_seqlens_q=None) == attnkern.explain(*dense)


def test_explain_lists_the_keywords_that_it_knows():
    with pytest.raises(TypeError, match=r"^is_causal .*; expected one of causal, "):
        attnkern.explain(**WELL_FORMED, is_causal=True)


@pytest.mark.gpu
def test_offsets_left_on_the_cpu_are_named():
    with pytest.raises(ValueError, match=r"^cu_seqlens_q is on device cpu"):
        attnkern.varlen_attention(**WELL_FORMED | {"q": Q.cuda(), "k": K.cuda(), "v": V.cuda()})


def test_longest_length_may_be_a_numpy_integer():
    call = Packed((9, 12)).call("cpu")
    spelt = call.with_options(max_seqlen_q=numpy.int32(12), max_seqlen_k=numpy.int64(12))
    assert_identical(*(attnkern.varlen_attention(*each[:3], **each.options) for each in (spelt, call)))
