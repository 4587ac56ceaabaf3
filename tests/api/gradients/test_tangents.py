"""The kernels of forward mode: their results and tangents, and the gradients that follow from their statistics."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad

import attnkern
from attnkern.flex import masks
from benchmarks.harness.oracles import tangent_oracle
from tests.support import grading
from tests.support.cases import EVERY_OPTION, require
from tests.support.machine import DEVICE, HALF, ON_GPU, OTHER_HALF, with_peak_bytes
from tests.support.plain import assert_as_float64, draw
from tests.support.training import (
    GROUPED,
    MAIN,
    MAIN_KERNELS,
    UNCOMPILED,
    Packed,
    Result,
    Step,
    backward,
    each_of,
    forward,
)


def _run(variant, call, moved="qkv"):
    """The Result, those of its tangents, and the call with the inputs' tangents in their place."""
    given = dict(zip("qkv", draw(*(x.shape for x in call[:3]), dtype=call.q.dtype, seed=7), strict=True))
    with forward_ad.dual_level():
        duals = {name: forward_ad.make_dual(getattr(call, name), given[name]) for name in moved}
        results, tangents = zip(*map(forward_ad.unpack_dual, forward(variant, call._replace(**duals))[:2]), strict=True)
    return Result(*results), Result(*tangents), call._replace(**{n: x * (n in moved) for n, x in given.items()})


def _check(variant, call, moved="qkv", *, with_gradients=False):
    leaves = call.with_leaves() if with_gradients else call
    result, tangents, twin = _run(variant, leaves, moved)
    grading.check(backward(result, leaves) if with_gradients else result, call)
    grading.check_tangents(tangents, call, twin)


# Several tiles and blocks, of the kernels that run here.
LONG, SHORT = (400, 270) if ON_GPU else (100, 70)
PLAIN = [Step(SHORT, LONG, batch=2, causal=True, **GROUPED), Step(LONG, SHORT, causal=True), Step(3, LONG)]
OTHERS = [
    Step(SHORT, LONG, dim=128, dtype=OTHER_HALF, interpreter=False),
    Step(SHORT, SHORT, dim=72, dim_v=96, window=(40, 20), softcap=4.0, sinks=True),
    Step(20, SHORT, dim=256, dim_v=160, dropout_p=0.25, **EVERY_OPTION),
    Step(40, 70, dim=32, dtype=torch.float32, causal=True, interpreter=False),
    Packed((SHORT, 0, 5, 40), (LONG, 3, 0, 30), outside=(2, 3), causal=True, sinks=True, **GROUPED),
]


@each_of(
    (PLAIN + OTHERS, MAIN),
    (PLAIN[1:2], ["triton_persistent_tma"]),
    # Too wide for a kernel, so they come from PyTorch.
    ([Step(5, 9, heads=1, dim=512)], MAIN_KERNELS),
    ([Step(20, 30, dim=20, scale=-0.3, alibi="batch")], UNCOMPILED),
)
def test_tangents(variant, case):
    _check(variant, case.call())


@each_of((PLAIN[1:2], MAIN_KERNELS))
def test_gradients_of_the_results(variant, case):
    _check(variant, case.call(), with_gradients=True)


@pytest.mark.parametrize("moved", ["q", "v"])
@each_of((PLAIN[1:2], MAIN_KERNELS))
def test_only_some_inputs_have_tangents(variant, case, moved):
    _check(variant, case.call(), moved)


@pytest.mark.parametrize("is_curved", [False, True], ids=["bias", "curved"])
@each_of(([Step(SHORT, SHORT)], MAIN_KERNELS))
def test_mods(variant, case, is_curved):
    mods = {"score_mod": lambda score, *_: 3 * (score / 3).tanh()} if is_curved else {"bias": draw((2, 1, SHORT))[0]}
    documents = (torch.arange(SHORT, device=DEVICE) > SHORT // 2).int()
    _check(variant, case.call().with_options(mask_mod=masks.document_mask(documents), **mods))


@each_of((PLAIN[2:], UNCOMPILED))
def test_max_scores_come_without_a_tangent(variant, case):
    q, k, v, _ = case.inputs()
    require(variant, q, k, v)
    attend = partial(attnkern.attention, k=k, v=v, return_max_scores=True, variant=variant)
    (_, largest), (_, tangent) = torch.func.jvp(attend, (q,), (q,))
    assert_as_float64(largest, torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double()).amax(3) * case.dim**-0.5)
    assert not tangent.any()


@each_of((PLAIN[2:], MAIN_KERNELS))
def test_a_key_with_all_the_weight_leaves_no_rounding_in_the_tangent(variant, case):
    """Its logit's tangent is large here, and has no effect."""
    call = case.call()
    _, tangents, _ = _run(variant, call._replace(q=16 * call.k[:, 62:65]), "k")
    assert tangents.lse.abs().max() > 10
    assert tangents.out.abs().max() < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("variant", MAIN_KERNELS)
def test_many_tiles_in_linear_memory(variant):
    call = Step(4000, 4000, batch=2, heads=8, causal=True, dtype=HALF).call()
    (_, tangents, twin), peak = with_peak_bytes(lambda: _run(variant, call))
    # Three tangents and their twins, two outputs, and the lse.
    assert peak < 9 * call.q.nbytes
    tangent_oracle.check(*tangents[:2], call[:3], twin[:3], rows=torch.arange(0, 4000, 37), causal=True)
