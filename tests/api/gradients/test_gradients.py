"""Every variant's gradients against the float64 oracle, on random values."""

import dataclasses
import itertools

import pytest
import torch

from tests.support.cases import KERNELS, VARIANTS, each_variant
from tests.support.grading import check_step
from tests.support.machine import CARD_KERNEL, ON_GPU, OTHER_HALF
from tests.support.training import (
    EVERY_TERM,
    GROUPED,
    MAIN,
    MAIN_AND_FLEX,
    MAIN_KERNELS,
    UNCOMPILED,
    Packed,
    Step,
    attend,
    each_of,
    require_call,
)

FOR_ALL = [
    Step(70, 150, **GROUPED, causal=True),
    Step(70, 150, batch=2, **GROUPED, **EVERY_TERM, inductor=True),
    Step(256, 256, interpreter=False),
    Step(200, 70, batch=2, **GROUPED, **EVERY_TERM, causal=True, interpreter=False),
]

OPTIONS = [
    Step(256, 256, heads=1),
    Step(64, 200, heads=1, causal=True),
    Step(200, 64, heads=1, causal=True),
    Step(70, 70, scale=0.5),
    Step(heads=1, window=(5, 3)),
    Step(heads=1, window=(None, 17)),
    # The first keys are seen by no query, and then the first queries see no key.
    Step(70, 400, heads=1, window=(150, 0)),
    Step(260, 70, heads=1, window=(9, 33)),
    Step(70, 70, softcap=2.0, d_lse=True),
    Step(130, 70, sinks=True, causal=True),
]
MORE_OPTIONS = [
    Step(scale=1e-3, interpreter=False),
    Step(window=(17, None), interpreter=False),
    Step(window=(2**40, 2**40), interpreter=False),
    Step(600, 600, window=(200, 40), causal=True, interpreter=False),
    Step(600, 500, window=(128, 128), interpreter=False),
    Step(softcap=50.0, causal=True, d_lse=True, interpreter=False),
    Step(softcap=30.0, scale=4.0, d_lse=True, interpreter=False),
    Step(batch=3, sinks=True, interpreter=False),
]
RARE_OPTIONS = [
    Step(40, 70, batch=2, alibi="heads"),
    Step(70, 40, softcap=2.0, scale=-0.2),
    Step(70, 70, d_lse=True, causal=True),
    Step(40, 70, **GROUPED, **EVERY_TERM, deterministic=True),
    Step(40, 70, **GROUPED, **EVERY_TERM, dtype=torch.float64),
    Step(40, 70, dtype=torch.float32, dim=31, dim_v=100),
    Step(20, 40, dim=1),
    Step(20, 40, dim=256, dim_v=24),
    Step(20, 40, heads=1, dim=256, dtype=torch.float32),
]

HEADS = [
    Step(33, 70, heads=6, kv_heads=1, causal=True),
    Step(33, 40, batch=2, heads=4, kv_heads=2),
    Step(1, 140, batch=2, heads=32, kv_heads=8, causal=True, interpreter=False),
    Step(40, 40, heads=16, kv_heads=1, interpreter=False),
]

DTYPES = [
    Step(70, 70, dtype=OTHER_HALF, causal=True),
    Step(70, 100, dtype=torch.float32, **GROUPED, **EVERY_TERM),
]


def _at_head_dims(*pairs):
    """A decode step, then several tiles. The scale must come from the true head dim, not the padded one."""
    for dim, dim_v in pairs:
        yield Step(1, 140, dim=dim, dim_v=dim_v, interpreter=False)
        yield Step(70, 140, heads=1, dim=dim, dim_v=dim_v, causal=True)
        yield Step(270, 300, batch=2, **GROUPED, dim=dim, dim_v=dim_v, causal=True, interpreter=False)


HEAD_DIMS = list(_at_head_dims((31, 31), (80, 80), (128, 128), (192, 192), (192, 128), (64, 128), (256, 256)))
MORE_HEAD_DIMS = list(_at_head_dims((8, 8), (72, 72), (96, 96)))


@each_of(
    (FOR_ALL, VARIANTS),
    (OPTIONS + HEADS + DTYPES, MAIN_AND_FLEX),
    (MORE_OPTIONS + HEAD_DIMS, MAIN),
    (MORE_HEAD_DIMS, (CARD_KERNEL, *UNCOMPILED)),
    (RARE_OPTIONS, UNCOMPILED),
    # Too wide for shared memory: a variant runs it or says why not.
    ([Step(20, 40, dim=640)], MAIN_AND_FLEX),
)
def test_gradients_match_float64(variant, case):
    check_step(variant, case)


# Each side of every tile size. The interpreter is slow, and gets each length once on either axis.
_EDGES = (1, 15, 17, 63, 65, 127, 129, 257)
LENGTHS = [
    Step(seq_q, seq_k, batch=2, heads=1 + ON_GPU, causal=causal, interpreter=i + j == 7 and causal == i % 2)
    for (i, seq_q), (j, seq_k), causal in itertools.product(enumerate(_EDGES), enumerate(_EDGES), (False, True))
]
WHOLE_TILES = [
    Step(seq_q, seq_k, causal=causal, interpreter=causal and seq_q == seq_k == 128)
    for seq_q, seq_k, causal in itertools.product((64, 128, 256), (64, 128, 256), (False, True))
]


@each_variant(LENGTHS + WHOLE_TILES, MAIN)
def test_gradients_at_lengths_around_the_tile_sizes(variant, case):
    check_step(variant, case)


# With this many tiles of keys one program takes a whole group of heads, and a persistent one takes several tiles.
MANY_TILES = [
    Step(520, 520, batch=8, heads=24, kv_heads=8, causal=True),
    Step(300, 700, batch=8, heads=16, kv_heads=8, **EVERY_TERM),
]
WIDE_OR_LONG = [
    Step(1024, 1024, batch=5, heads=32, kv_heads=8, dim=128, causal=True),
    Step(600, 600, batch=4, heads=16, kv_heads=8, dim=192, dim_v=128, causal=True),
    Step(600, 600, batch=4, heads=16, kv_heads=8, dim=256),
    Step(16384, 16384, heads=4, kv_heads=1, dim=128, causal=True),
    Step(9000, 130, heads=4, kv_heads=1),
    # A group that does not divide evenly among the programs that share it.
    Step(300, 1100, batch=2, heads=21, kv_heads=3, causal=True),
]


@pytest.mark.gpu
@each_of((MANY_TILES, KERNELS), (WIDE_OR_LONG, MAIN_KERNELS))
def test_gradients_with_more_work_than_sms(variant, case):
    check_step(variant, case)


@each_variant([Step(300, 1100, batch=2, heads=4, kv_heads=2, **EVERY_TERM), Step(1100, 2100, heads=1)], ["torch"])
def test_gradients_over_several_tiles_of_the_torch_variant(variant, case):
    check_step(variant, case)


@pytest.mark.parametrize("case", [Step(causal=True), Step(20, 40, dim=512), Step(dtype=torch.float64)], ids=str)
def test_gradients_of_the_default_variant(case):
    check_step(None, case)


def _slope_gradient(q, k, v, d_out, slopes, softcap):
    """Of one causal sequence, in float64."""
    slopes = slopes.detach().double().requires_grad_()
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    behind = torch.arange(len(k) - len(q), len(k), device=q.device)[:, None] - torch.arange(len(k), device=q.device)
    scores = softcap * (torch.einsum("ihd,jhd->hij", q, k) * q.shape[2] ** -0.5 / softcap).tanh()
    weights = (scores - slopes[:, None, None] * behind).masked_fill(behind < 0, -torch.inf).softmax(2)
    return torch.autograd.grad(torch.einsum("hij,jhd->ihd", weights, v), slopes, d_out.double())[0]


@pytest.mark.parametrize("alibi", ["heads", "batch"])
@pytest.mark.parametrize("is_compiled", [False, True])
@each_variant([Step(20, 33, batch=2, **GROUPED), Packed((20, 7), (33, 9), **GROUPED)], MAIN_AND_FLEX)
def test_alibi_slopes_get_their_gradient(variant, case, alibi, is_compiled):
    if is_compiled and variant not in MAIN:
        pytest.skip("the ops of Flex are traced like the others")
    call = dataclasses.replace(case, alibi=alibi, causal=True, softcap=4.0).call()
    slopes = call.options["alibi_slopes"].requires_grad_()
    require_call(variant, call)
    torch.compiler.reset()
    run = torch.compile(attend, backend="aot_eager", fullgraph=True) if is_compiled else attend
    (found,) = torch.autograd.grad(run(variant, call)[0], slopes, call.d_out)
    places = [(slice(0, 20), slice(0, 33)), (slice(20, 27), slice(33, 42))] if call.is_packed else [(0, 0), (1, 1)]
    expected = torch.stack(
        [
            _slope_gradient(call.q[rows], call.k[keys], call.v[keys], call.d_out[rows], slopes.expand(2, -1)[b], 4.0)
            for b, (rows, keys) in enumerate(places)
        ]
    ).sum_to_size(slopes.shape)
    # The error of delta, from the rounded output, is weighted by distances of up to 32.
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=0.03 * expected.abs().max().item())
