"""What holds for any training step, on inputs that Hypothesis draws."""

from dataclasses import asdict, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.cases import assert_identical
from tests.support.draws import LONGEST, QUICK, cases
from tests.support.grading import check_step, cut, spans
from tests.support.machine import ON_GPU
from tests.support.training import EVERY_SWITCH, MAIN, Packed, Step, train

pytestmark = pytest.mark.parametrize("variant", MAIN)


@st.composite
def packed_cases(draw):
    """There are two compilations: the plain one, and the one with every switch."""
    lengths = st.integers(0, LONGEST // 2) | st.sampled_from([0, 1, 64])
    seq_q, seq_k = zip(
        *draw(st.lists(st.tuples(lengths, lengths), min_size=1, max_size=8 if ON_GPU else 3)), strict=True
    )
    dense = draw(cases(windowed=draw(st.booleans())))
    shared = {name: getattr(dense, name) for name in ("heads", "kv_heads", "causal", "window", "seed")}
    switches = {} if dense.window[0] is None else EVERY_SWITCH
    return Packed(seq_q, seq_k, **switches | shared, outside=draw(st.tuples(lengths, lengths)))


@settings(QUICK, max_examples=2 * QUICK.max_examples)
@given(case=cases())
def test_gradients_match_float64(variant, case):
    check_step(variant, Step(**asdict(case)))


@QUICK
@given(case=packed_cases())
def test_packed_sequences_match_float64(variant, case):
    check_step(variant, case)


@settings(QUICK, max_examples=QUICK.max_examples // 2)
@given(case=packed_cases())
def test_a_sequence_does_not_depend_on_the_values_of_the_others(variant, case):
    case = replace(case, deterministic=True)
    call, other = case.call(), replace(case, seed=case.seed + 1).call()
    _, rows, keys = list(spans(call))[case.seed % len(case.seq_q)]
    for name, tokens in (("q", rows), ("d_out", rows), ("k", keys), ("v", keys)):
        getattr(other, name)[tokens] = getattr(call, name)[tokens]
    mixed = call._replace(q=other.q, k=other.k, v=other.v, d_out=other.d_out)
    assert_identical(cut(train(variant, mixed), rows, keys), cut(train(variant, call), rows, keys))
