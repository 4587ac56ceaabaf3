"""The oracle for caches, on a call that is small enough to work out by hand, and on planted faults."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.harness.oracles import cache_oracle
from tests.support.formats import E4M3
from tests.support.serving import only_appending

NAN = math.nan


def _tokens(*values):
    return torch.tensor(values)[..., None, None]


def _served():
    """A call after it has run, with its result. Scores are equal, so a query gives the mean of the values it sees.

    Request 0 holds 1, 2 and the new 3. Request 1 has no query. Request 2 holds garbage, 10, and the new 20 and 30.
    """
    v_cache = _tokens([20.0, 30], [3, NAN], [NAN, 10], [1, 2])
    call = {
        "q": _tokens(0.0, 0, 0, NAN),
        "k_cache": v_cache * 0,
        "v_cache": v_cache,
        "cache_seqlens": torch.tensor([2, 1, 2]),
        "page_table": torch.tensor([[3, 1], [-1, -1], [2, 0]]),
        "k_new": _tokens(0.0, 0, 0, NAN),
        "v_new": _tokens(3.0, 20, 30, NAN),
        "cu_seqlens_q": torch.tensor([0, 1, 1, 3]),
        "window": (1, 0),
    }
    return _tokens(2.5, 15, 25, 0), torch.tensor([[2, 2, 2, 0]]).log(), call


def test_accepts_the_right_result_and_returns_its_error():
    out, lse, call = _served()
    assert cache_oracle.check(out, lse, **call, num_splits=3, variant="torch", max_seqlen_q=2) < 1e-15
    out[1] += 2**-17
    assert cache_oracle.check(out, None, **call) == pytest.approx(2**-17 / math.hypot(2.5, 15, 25))


# A tensor, an index, what is put there, and the message.
CORRUPTED = [
    ("out", 2, 20, r"^request 2, .*out\["),
    ("out", 0, NAN, r"^request 0, .*out holds NaN"),
    ("out", 3, 1, "^out is not 0 for a token outside"),
    ("lse", (0, 1), 0, r"^request 2, .*lse\["),
    ("lse", (0, 3), 0, "^lse is not the sink"),
    ("v_new", 0, 4, "^request 0, .*v_cache does not hold v_new"),
    ("k_cache", (0, 1), -0.0, "^request 2, .*k_cache does not hold k_new"),
]
# The same, with the rows that must then be NaN.
INVALID = [
    ("cache_seqlens", 0, -1, [0]),
    ("cache_seqlens", 2, 3, [1, 2]),
    ("page_table", (0, 0), 4, [0]),
    ("page_table", (2, 1), -1, [1, 2]),
    ("cu_seqlens_q", 0, -1, [0]),
    ("cu_seqlens_q", 2, 0, [1, 2]),
    ("cu_seqlens_q", 3, 5, [1, 2, 3]),
]


@pytest.mark.parametrize(("name", "index", "value", "message"), CORRUPTED)
def test_rejects_a_corrupted_result(name, index, value, message):
    out, lse, call = _served()
    (call | {"out": out, "lse": lse})[name][index] = value
    with pytest.raises(AssertionError, match=message):
        cache_oracle.check(out, lse, **call)


@pytest.mark.parametrize(("name", "index", "value", "rows"), INVALID)
def test_broken_request_must_be_nan(name, index, value, rows):
    out, lse, call = _served()
    call[name][index] = value
    for tensor in (out, lse.T):
        with pytest.raises(AssertionError, match="not all NaN"):
            cache_oracle.check(out, lse, **call)
        tensor[rows] = NAN
    cache_oracle.check(out, lse, **call)


def test_requests_that_are_not_chosen_need_only_be_finite():
    out, lse, call = _served()
    out[0] = 9
    cache_oracle.check(out, lse, **call, requests=[-1])
    out[0] = NAN
    with pytest.raises(AssertionError, match=r"^request 0, .*out holds NaN"):
        cache_oracle.check(out, lse, **call, requests=[-1])


def test_fp8_cache_must_hold_the_rounded_quotient():
    out, lse, call = _served()
    call |= {name: (call[name] * 2).to(E4M3) for name in ("k_cache", "v_cache")} | {"v_descale": 0.5}
    call["v_new"] *= 1.01
    cache_oracle.check(out, lse, **call)
    call["v_new"] *= 1.1
    with pytest.raises(AssertionError, match="v_cache does not hold v_new"):
        cache_oracle.check(out, lse, **call)


@pytest.mark.parametrize(("name", "index"), [("v_cache", (3, 1)), ("k_cache", (1, 1)), ("cache_seqlens", 1)])
def test_a_stray_write_is_noticed(name, index):
    *_, call = _served()
    with only_appending(call):
        call["v_cache"][0] = 5
    with pytest.raises(AssertionError, match=f"around {name} changed"), only_appending(call):
        call[name][index] = 3


def test_does_not_import_what_it_grades():
    script = "import sys, benchmarks.harness.oracles.cache_oracle; assert 'attnkern' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[3])
