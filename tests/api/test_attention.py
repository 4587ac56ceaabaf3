"""Every variant against the float64 oracle, on random values."""

import itertools

import pytest
import torch

import attnkern
from benchmarks.harness.oracles import oracle
from tests.support.cases import (
    EVERY_OPTION,
    FORWARD_KERNELS,
    Case,
    assert_identical,
    attend,
    check_case,
    each_variant,
    require,
)
from tests.support.machine import DEVICE, ON_GPU, OTHER_HALF

pytestmark = pytest.mark.as_if_long

GROUPED = {"batch": 2, "heads": 4, "kv_heads": 2}

OPTIONS = [
    Case(inductor=True),
    Case(causal=True, inductor=True),
    Case(64, 200, causal=True),
    Case(200, 64, causal=True),
    Case(scale=0.5),
    Case(scale=1e-3, interpreter=False),
    Case(window=(0, 0)),
    Case(window=(5, 3), inductor=True),
    Case(window=(None, 17)),
    Case(window=(17, None)),
    Case(window=(17, 40), causal=True),
    Case(window=(2**40, 2**40)),
    Case(70, 400, window=(150, 0)),
    Case(260, 70, window=(9, 33)),
    Case(softcap=2.0),
    Case(softcap=50.0, causal=True),
    Case(softcap=30.0, scale=4.0),
    Case(softcap=2.0, scale=-0.2, interpreter=False),
    Case(70, 130, batch=2, alibi="heads"),
    Case(130, 70, batch=2, alibi="heads", causal=True),
    Case(sinks=True),
    Case(200, 70, sinks=True, causal=True),
    Case(70, 150, **GROUPED, **EVERY_OPTION, inductor=True),
    Case(150, 70, **GROUPED, **EVERY_OPTION, causal=True),
]

HEADS = [
    Case(70, 70, heads=1),
    Case(33, 70, heads=6, kv_heads=1, causal=True),
    Case(33, 70, batch=2, heads=6, kv_heads=2, inductor=True),
    Case(1, 300, batch=3, heads=32, kv_heads=8, causal=True, interpreter=False),
    # One compilation serves all head counts, 1 and multiples of 16 among them.
    Case(40, 40, heads=16, kv_heads=1, interpreter=False),
]

DTYPES = [
    Case(16, 16, dtype=OTHER_HALF),
    Case(dtype=OTHER_HALF, causal=True),
    Case(70, 150, dtype=OTHER_HALF, **GROUPED, **EVERY_OPTION, interpreter=False),
    Case(dtype=torch.float32, causal=True),
    Case(70, 100, dtype=torch.float32, **GROUPED, **EVERY_OPTION),
    Case(40, 70, dtype=torch.float32, dim=31, dim_v=100),
    Case(70, 150, dtype=torch.float64, **GROUPED, **EVERY_OPTION),
]

HEAD_DIMS = [(1, 1), (8, 8), (31, 31), (72, 72), (80, 80), (96, 96), (192, 192), (192, 128), (64, 128), (256, 24)]
SHAPES = [
    # A decode step, then several tiles. The scale must come from the true head dim, not the padded one.
    *(Case(1, 140, dim=dim, dim_v=dim_v, inductor=dim == 72) for dim, dim_v in HEAD_DIMS),
    *(Case(140, 140, dim=dim, dim_v=dim_v, causal=True, inductor=dim_v == 128) for dim, dim_v in HEAD_DIMS),
    # Too wide for shared memory: a variant runs it or says why not.
    Case(20, 40, dim=640),
]

# Each side of every tile size. The interpreter is slow, and gets each length twice on either axis.
_EDGES = (1, 15, 17, 63, 65, 127, 129, 257)
LENGTHS = [
    Case(seq_q, seq_k, batch=2, causal=causal, interpreter=(i + j) % len(_EDGES) == (7 if causal else 0))
    for (i, seq_q), (j, seq_k), causal in itertools.product(enumerate(_EDGES), enumerate(_EDGES), (False, True))
]
WHOLE_TILES = [
    Case(seq_q, seq_k, causal=causal, interpreter=causal and seq_q == 128)
    for seq_q, seq_k, causal in itertools.product((64, 128, 256), (64, 128, 256), (False, True))
]
# More than one tile of the `torch` variant on each axis, and more than one part of its batch and heads.
LONG = [
    Case(300, 1100, batch=2, heads=6, kv_heads=3, causal=True, interpreter=False),
    Case(1100, 2100, heads=1, window=(1030, 5), interpreter=False),
    Case(300, 1100, **GROUPED, **EVERY_OPTION, interpreter=False),
]


@each_variant(OPTIONS + HEADS + DTYPES + SHAPES + LONG)
def test_matches_float64(variant, case):
    check_case(variant, case)


# FlexAttention traces each new shape, and shares no tile size with the kernels.
@each_variant(LENGTHS + WHOLE_TILES, (*FORWARD_KERNELS, "torch"))
def test_lengths_around_the_tile_sizes(variant, case):
    check_case(variant, case)


@each_variant([Case(causal=True, inductor=True)])
def test_output_is_the_same_without_the_lse(variant, case):
    q, k, v, options = case.inputs()
    out, _ = attend(variant, q, k, v, **options)
    assert_identical(attnkern.attention(q, k, v, variant=variant, **options), out)


@pytest.mark.skipif(ON_GPU, reason="on a GPU, Inductor runs the cases that ask for it")
def test_inductor_on_the_cpu_matches_float64():
    q, k, v, options = Case(70, 150, **GROUPED, dtype=torch.float32, causal=True).inputs()
    require("flex_inductor", q, k, v, **options)
    oracle.check(attnkern.attention(q, k, v, variant="flex_inductor", **options), None, q, k, v, **options)


@pytest.mark.parametrize("case", [Case(causal=True), Case(dtype=torch.float32, causal=True), Case(dim=512)], ids=str)
def test_default_variant_matches_float64(case):
    q, k, v, options = case.inputs()
    oracle.check(*attnkern.attention(q, k, v, return_lse=True, **options), q, k, v, **options)


@each_variant([Case(dtype=torch.float32, causal=True)])
def test_autocast_does_not_lower_the_precision(variant, case):
    q, k, v, options = case.inputs()
    with torch.autocast(DEVICE, dtype=torch.bfloat16):
        out, lse = attend(variant, q, k, v, **options)
    oracle.check(out, lse, q, k, v, **options)
