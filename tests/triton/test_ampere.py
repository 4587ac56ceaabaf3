"""The kernels for sm_80 to sm_89, and the stand-in for those cards. `nox -s older_cards` tests far more of them."""

import re

import pytest
import torch
import triton

from attnkern.api.attention import problem_of
from attnkern.dispatch import backends
from attnkern.offline import compile_attention, compile_backward
from attnkern.triton.ampere import config
from attnkern.triton.config import tables
from attnkern.triton.runtime.launch import Card
from benchmarks.harness.resources import most_usage
from benchmarks.harness.subject import standing_in
from tests.support.cases import EVERY_OPTION, Case, assert_identical
from tests.support.formats import E4M3
from tests.support.grading import check_step
from tests.support.machine import THIS_CARD
from tests.support.settings import SHARED_MEMORY, SM80, SM86, SM90, backward_rows_for, rows_for, spill_limit
from tests.support.training import EVERY_TERM, GROUPED, Packed, Step, train

SM89 = (8, 9)


def _usage(compile_pass, capability, case):
    q, k, v, options = case.inputs("cpu")
    kernels = compile_pass(q, k, v, variant="ampere", capability=capability, **options)
    assert all(kernel.name.startswith("ampere_") for kernel in kernels)
    settings = config.forward_settings if compile_pass is compile_attention else config.backward_settings
    return most_usage(kernels), settings(problem_of(q, k, v), Card(capability, 1)).resident


def _builds():
    for compile_pass, rows_of in ((compile_attention, rows_for), (compile_backward, backward_rows_for)):
        for capability in (SM80, SM86):
            for row in rows_of("ampere", capability):
                for options in ({}, EVERY_OPTION):
                    case = Case(dim=row.dim, dim_v=row.dim_v, dtype=torch.bfloat16, **options)
                    is_first = row.dim == 128 and capability == SM80 and not options
                    yield pytest.param(
                        compile_pass, capability, case, marks=() if is_first else pytest.mark.cross_product
                    )


@pytest.mark.parametrize(
    ("compile_pass", "capability", "case"), list(_builds()), ids=lambda x: getattr(x, "__name__", str(x))
)
def test_each_row_fits_its_card(without_interpreter, compile_pass, capability, case):
    usage, resident = without_interpreter(_usage, compile_pass, capability, case)
    # The driver takes 1 KiB for each program. Hopper has room for more, which would flatter the stand-in.
    assert 0 < resident * (usage.shared_bytes + 1024) <= SHARED_MEMORY[capability] + 1024
    if case.window is None:
        # The tiles for small heads are faster with a few spills than smaller ones without.
        pinned = 64 if case.dim <= 64 else 16
        assert usage.spill_bytes <= spill_limit(pinned, is_backward=compile_pass is compile_backward)


def _kernels_with_odd_strides():
    q = torch.zeros(64, dtype=torch.bfloat16).as_strided((1, 1, 1, 64), (3, 5, 7, 1))
    return [kernel.name for kernel in compile_attention(q, q, q, variant="ampere", capability=SM80)]


def test_an_axis_of_one_may_have_any_stride(without_interpreter):
    assert without_interpreter(_kernels_with_odd_strides) == ["ampere_forward"]


@pytest.mark.parametrize(
    ("case", "options", "reason"),
    [
        (Case(dtype=torch.float16, dim=256, **EVERY_OPTION), {"dropout_p": 0.1, "deterministic": True}, None),
        (Case(dtype=torch.bfloat16, dim=31, dim_v=59), {"return_max_scores": True, "out_dtype": torch.float32}, None),
        (Case(dtype=torch.float32), {}, "float32"),
        (Case(dim=264), {}, "up to 256"),
        (Case(), {"out_dtype": E4M3}, "fp8"),
        (Case(), {"invariant": True}, "invariant"),
    ],
    ids=str,
)
def test_what_it_takes(case, options, reason):
    q, k, v, own = case.inputs("cpu")
    reasons = "; ".join(backends.BACKENDS["ampere"].row_objections(problem_of(q, k, v, **own, **options)))
    assert re.search(reason or "^$", reasons)


@pytest.fixture(params=[SM80, SM89], ids=str)
def older_card(request):
    if THIS_CARD != SM90:
        pytest.skip("needs an sm_90 GPU")
    with standing_in(request.param):
        yield request.param


@pytest.mark.gpu
@pytest.mark.usefixtures("older_card")
@pytest.mark.parametrize(
    "case",
    [
        Step(700, 450, batch=2, dim=128, causal=True, **GROUPED),
        Packed((300, 0, 65, 1), (200, 300, 0, 130), dropout_p=0.25, **GROUPED, **EVERY_TERM),
    ],
    ids=str,
)
def test_it_is_the_default_and_matches_float64(case):
    q, k, v, _ = Case().inputs()
    assert backends.select(problem_of(q, k, v), None).name == "ampere"
    check_step(None, case)


@pytest.mark.gpu
@pytest.mark.usefixtures("older_card")
def test_deterministic_gradients_have_equal_bits():
    case = Step(900, 2000, deterministic=True)
    assert_identical(check_step("ampere", case), train("ampere", case.call()))


@pytest.mark.gpu
def test_the_stand_in_refuses_what_its_card_could_not_hold(older_card, monkeypatch):
    # Five stages of K and V take 128 KiB, and Q takes 16.
    settings = tables.PortableSettings(rows=64, keys=64, warps=4, stages=5, resident=1)
    monkeypatch.setattr(tables, "portable_settings", lambda *arguments, **keywords: settings)
    q, k, v, _ = Case(dim=128).inputs()
    plan = backends.BACKENDS["triton"].plan_forward
    (launch,) = plan(problem_of(q, k, v), Card(older_card, 1)).launches
    kernel = launch.compile()
    assert SHARED_MEMORY[SM86] < kernel.metadata.shared <= SHARED_MEMORY[SM80]
    assert "mma.sync" in kernel.asm["ptx"] and not re.search("wgmma|stmatrix", kernel.asm["ptx"])
    if older_card == SM80:
        launch.run()
    else:
        with pytest.raises(triton.OutOfResources, match="shared memory"):
            launch.run()
