"""A malformed argument gets an error that names it, says what it was and says what was expected."""

import math

import numpy
import pytest
import torch

import attnkern
from tests.support.cases import Case, assert_identical

Q, K, V = torch.zeros(2, 5, 4, 8), torch.zeros(2, 7, 2, 8), torch.zeros(2, 7, 2, 16)

# The argument, its value, the error, and how the message shows the value.
MALFORMED = [
    ("q", Q.numpy(), TypeError, "ndarray"),
    ("q", Q[0], ValueError, "(5, 4, 8)"),
    ("q", Q.long(), TypeError, "int64"),
    ("q", Q.to(torch.complex64), TypeError, "complex64"),
    ("q", Q.to_sparse(), TypeError, "sparse"),
    ("q", torch.nested.nested_tensor([Q[0], Q[1, :3]], layout=torch.jagged), TypeError, "nested"),
    ("q", Q[..., :0], ValueError, "head dim 0"),
    ("k", None, TypeError, "None"),
    ("k", K[None], ValueError, "(1, 2, 7, 2, 8)"),
    ("k", K.half(), TypeError, "float16"),
    ("k", K.to("meta"), ValueError, "meta"),
    ("k", K[:1], ValueError, "batch size 1"),
    ("k", K[..., :4], ValueError, "head dim 4"),
    ("k", K[:, :, :0], ValueError, "0 heads"),
    ("k", torch.zeros(2, 7, 3, 8), ValueError, "3 heads"),
    ("k", K.transpose(1, 2), ValueError, "7 heads"),
    ("v", V.tolist(), TypeError, "list"),
    ("v", V.bfloat16(), TypeError, "bfloat16"),
    ("v", V.to("meta"), ValueError, "meta"),
    ("v", V[:1], ValueError, "(1, 7, 2, 16)"),
    ("v", V[:, :6], ValueError, "(2, 6, 2, 16)"),
    ("v", V[:, :, :1], ValueError, "(2, 7, 1, 16)"),
    ("v", V[..., :0], ValueError, "head dim 0"),
    ("causal", "no", TypeError, "'no'"),
    ("causal", None, TypeError, "None"),
    ("return_lse", 1, TypeError, "1"),
    ("window", 4, TypeError, "4"),
    ("window", (1, 2, 3), ValueError, "(1, 2, 3)"),
    ("window", (-1, -1), ValueError, "(-1, -1)"),
    ("window", (None, -2), ValueError, "-2"),
    ("window", (1.5, 0), TypeError, "1.5"),
    ("window", (True, 0), TypeError, "True"),
    ("scale", "0.1", TypeError, "'0.1'"),
    ("scale", True, TypeError, "True"),
    ("scale", torch.tensor(0.5), TypeError, "tensor"),
    ("scale", math.nan, ValueError, "nan"),
    ("scale", -math.inf, ValueError, "-inf"),
    ("scale", 1e39, ValueError, "1e+39"),
    ("softcap", 0, ValueError, "0"),
    ("softcap", -30.0, ValueError, "-30"),
    ("softcap", 1e-40, ValueError, "1e-40"),
    ("softcap", math.inf, ValueError, "inf"),
    ("softcap", math.nan, ValueError, "nan"),
    ("softcap", [30], TypeError, "[30]"),
    ("alibi_slopes", [0.5] * 4, TypeError, "list"),
    ("alibi_slopes", torch.ones(2), ValueError, "(2,)"),
    ("alibi_slopes", torch.ones(4, 2), ValueError, "(4, 2)"),
    ("alibi_slopes", torch.ones(4, dtype=torch.int32), TypeError, "int32"),
    ("alibi_slopes", torch.ones(4, device="meta"), ValueError, "meta"),
    ("sinks", 0.5, TypeError, "float"),
    ("sinks", torch.ones(()), ValueError, "()"),
    ("sinks", torch.ones(2, 4), ValueError, "(2, 4)"),
    ("sinks", torch.ones(4, dtype=torch.bool), TypeError, "bool"),
    ("sinks", torch.ones(4, device="meta"), ValueError, "meta"),
    ("dropout_p", None, TypeError, "None"),
    ("dropout_p", True, TypeError, "True"),
    ("dropout_p", torch.tensor(0.5), TypeError, "tensor"),
    ("dropout_p", -0.1, ValueError, "-0.1"),
    ("dropout_p", 1, ValueError, "1"),
    ("dropout_p", math.nan, ValueError, "nan"),
    ("deterministic", "yes", TypeError, "'yes'"),
    ("deterministic", None, TypeError, "None"),
    ("variant", "fastest", ValueError, "'fastest'"),
    ("variant", 3, TypeError, "3"),
]
ENTRY_POINTS = pytest.mark.parametrize("function", [attnkern.attention, attnkern.explain])


@ENTRY_POINTS
@pytest.mark.parametrize(
    ("name", "value", "error", "shown"), MALFORMED, ids=[f"{name}-{shown}" for name, _, _, shown in MALFORMED]
)
def test_error_names_the_argument(function, name, value, error, shown):
    with pytest.raises(error, match=rf"^{name} .*; expected ") as raised:
        function(**{"q": Q, "k": K, "v": V, name: value})
    assert shown in str(raised.value).partition("; expected ")[0]


@ENTRY_POINTS
def test_unknown_keyword_is_named(function):
    with pytest.raises(TypeError, match="is_causal"):
        function(Q, K, V, is_causal=True)


@ENTRY_POINTS
def test_options_are_keyword_only(function):
    with pytest.raises(TypeError, match="positional"):
        function(Q, K, V, True)


@pytest.mark.parametrize("variant", attnkern.variants())
def test_malformed_comes_before_unsupported(variant):
    with pytest.raises(ValueError, match=r"^softcap "):
        attnkern.attention(Q.double(), K.double(), V.double(), softcap=-1, variant=variant)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["k", "v", "alibi_slopes", "sinks"])
def test_tensor_left_on_the_cpu_is_named(name):
    q, k, v, options = Case(alibi="heads", sinks=True).inputs()
    arguments = {"q": q, "k": k, "v": v, **options}
    with pytest.raises(ValueError, match=rf"^{name} is on device cpu"):
        attnkern.attention(**{**arguments, name: arguments[name].cpu()})


@pytest.mark.parametrize(
    ("spelling", "plain"),
    [
        ({"window": [3, numpy.int64(1)]}, {"window": (3, 1)}),
        ({"window": (None, None)}, {}),
        ({"window": (None, 0)}, {"causal": True}),
        ({"window": (10**30, 10**30)}, {}),
        ({"dropout_p": 0, "deterministic": True}, {}),
        ({"scale": 1, "softcap": numpy.float32(2)}, {"scale": 1.0, "softcap": 2.0}),
    ],
    ids=str,
)
def test_other_spellings_mean_the_same(spelling, plain):
    q, k, v, _ = Case(9, 12).inputs("cpu")
    assert_identical(attnkern.attention(q, k, v, **spelling), attnkern.attention(q, k, v, **plain))
