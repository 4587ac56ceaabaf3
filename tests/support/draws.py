"""Cases that Hypothesis draws. The draws are the same in every run."""

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

from tests.support.cases import Case
from tests.support.machine import ON_GPU

# Shrinking would outlast the timeout in the interpreter.
QUICK = settings(
    max_examples=20 if ON_GPU else 4,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.differing_executors],
)
LONGEST = 600 if ON_GPU else 140


@st.composite
def cases(draw, *, windowed=None):
    """Only what shares a compilation varies freely, and there are two compilations: with a left window and without."""
    lengths, sides = st.integers(1, LONGEST), st.integers(0, LONGEST)
    kv_heads, group = draw(st.sampled_from([(1, 1), (2, 1), (1, 3)] + [(3, 4)] * ON_GPU))
    windowed = draw(st.booleans()) if windowed is None else windowed
    return Case(
        draw(lengths),
        draw(lengths),
        batch=draw(st.integers(1, 3 if ON_GPU else 1)),
        heads=kv_heads * group,
        kv_heads=kv_heads,
        causal=draw(st.booleans()),
        window=(draw(sides) if windowed else None, draw(st.none() | sides)),
        scale=draw(st.none() | st.floats(0.01, 0.5)),
        seed=draw(st.integers(0, 1 << 30)),
    )
