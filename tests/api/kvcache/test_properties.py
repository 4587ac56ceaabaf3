"""Attention to caches that Hypothesis draws. The draws are the same in every run."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.draws import LONGEST, QUICK
from tests.support.formats import SERVING
from tests.support.machine import ON_GPU
from tests.support.serving import Cached, check_cached


@st.composite
def _cases(draw, is_fast):
    """Only what shares a compilation varies freely: dense queries may have a left window, and packed ones none."""
    requests = draw(st.integers(1, 6 if is_fast else 2))
    counts = st.integers(0, 4) | st.integers(0, 200 if is_fast else 9)
    seq_q = draw(counts | st.tuples(*[counts] * requests))
    is_packed, append = isinstance(seq_q, tuple), draw(st.booleans())
    queries = seq_q if is_packed else [seq_q] * requests
    sides = st.none() | st.integers(0, LONGEST)
    return Cached(
        seq_q,
        tuple(draw(st.integers(0, LONGEST)) + append * count for count in queries),
        causal=draw(st.booleans()),
        window=(None if is_packed else draw(sides), draw(sides)),
        append=append,
        outside=draw(st.tuples(*[st.integers(0, 3 * is_packed)] * 2)),
        num_splits=draw(st.none() | st.integers(1, 9 if is_fast else 3)),
        seed=draw(st.integers(0, 1 << 30)),
    )


@pytest.mark.parametrize("variant", SERVING)
def test_matches_float64_and_writes_only_the_new_tokens(variant):
    is_fast = ON_GPU or variant == "torch"

    @settings(QUICK, max_examples=40 if is_fast else 6)
    @given(case=_cases(is_fast))
    def check(case):
        check_cached(variant, case)

    check()
