"""Where Gluon does not compile, one warning says so and the default falls to Triton."""

import contextlib
import os
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.experimental.gluon.language._semantic import GluonSemantic
from triton.experimental.gluon.language.nvidia.hopper import tma

import attnkern
from attnkern.api.attention import problem_of
from attnkern.dispatch import backends
from attnkern.dispatch.backends import BACKENDS
from attnkern.offline import compile_attention
from attnkern.triton import _compat, portable
from attnkern.triton.hopper import descriptors
from attnkern.triton.kvcache import append
from tests.support.cases import Case, require
from tests.support.child import Child
from tests.support.grading import check, train_and_check
from tests.support.machine import HANG_SECONDS, INTERPRETED, ON_GPU, THIS_CARD
from tests.support.mods import Modded, check_modded, documents
from tests.support.serving import Cached, check_cached, serve_and_check
from tests.support.settings import SM90
from tests.support.training import Result, Step, attend, backward, forward

# `split_kv` may lead for 64 rows or fewer, and `triton` for none of these.
STEP = Step(200, 200, causal=True) if ON_GPU else Step(65, 16, heads=1, dim=16)
APPEND = Cached(40, (70,), append=True, heads=2, kv_heads=1, dim=STEP.dim)
HOPPER = BACKENDS["hopper"]
BREAKAGE = "this release has no such thing"


@contextlib.contextmanager
def _warnings():
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(warning.message) for warning in caught if "hopper" in str(warning.message)]


def _train():
    train_and_check(None, STEP.call())


def _train_compiled():
    torch.compiler.reset()
    compiled = torch.compile(partial(attend, None), fullgraph=True, backend="inductor" if ON_GPU else "aot_eager")
    call = STEP.call().with_leaves()
    # Both are traced before either backward pass can fail.
    for result in [Result(*compiled(call)) for _ in range(2)]:
        check(backward(result, call), call)


def _train_with_mods():
    check_modded(None, Modded(STEP, documents))


def _append():
    with mock.patch.object(append, "plan", wraps=append.plan) as plan:
        check_cached(None, APPEND)
    assert plan.call_count == 1


def _train_by_name():
    call = STEP.call().with_leaves()
    with pytest.raises(attnkern.Unsupported, match=f"'hopper'.*Gluon.*{BREAKAGE}"):
        backward(Result(*attend("hopper", call)), call)


def _check_fallback(use):
    with _warnings() as messages:
        use()
        _train()
        _train_by_name()
    (message,) = messages
    assert BREAKAGE in message
    q, k, v, _ = STEP.inputs()
    (reason,) = attnkern.explain(q, k, v)["hopper"]
    assert reason in message
    assert backends.select(problem_of(q, k, v), None).name == "triton_tma"


USES = [
    ("forward", _train),
    ("backward", _train),
    ("forward", _train_compiled),
    ("backward", _train_compiled),
    ("forward", _append),
    ("forward", _train_by_name),
    ("backward", _train_by_name),
]


def _break_gluon_and_check(broken_pass, use):
    # An earlier run may have left the kernels in the cache on disk.
    triton.knobs.compilation.always_compile = True
    owner, name = (GluonSemantic, "warp_specialize") if broken_pass == "forward" else (tma, "store_wait")

    @triton.language.core.builtin
    def removed(*args, _semantic=None, **kwargs):
        raise NotImplementedError(BREAKAGE)

    setattr(owner, name, removed if owner is tma else removed.__wrapped__)
    _check_fallback(use)


@pytest.mark.gpu
@pytest.mark.skipif(THIS_CARD != SM90, reason="needs an sm_90 GPU")
@pytest.mark.timeout(3 * HANG_SECONDS)
@pytest.mark.parametrize(("broken_pass", "use"), [*USES, ("backward", _train_with_mods)])
def test_a_broken_gluon_gives_way_to_triton(broken_pass, use):
    with Child() as child, mock.patch("tests.support.child.HANG_SECONDS", 3 * HANG_SECONDS):
        child.call(_break_gluon_and_check, broken_pass, use)


@pytest.mark.gpu
@pytest.mark.skipif(THIS_CARD != SM90, reason="needs an sm_90 GPU")
def test_a_sound_gluon_never_reaches_the_other_kernel(monkeypatch):
    monkeypatch.setattr(BACKENDS["triton_tma"], "_kernels", None)
    _train()
    assert HOPPER.failure is None


@pytest.fixture
def break_kernel(monkeypatch):
    """The interpreter plays an sm_90 card, and a portable kernel plays `hopper`. The result breaks a pass."""
    if not INTERPRETED:
        pytest.skip("needs TRITON_INTERPRET=1")
    require("triton_tma", *STEP.inputs()[:3])
    monkeypatch.setattr(backends, "KERNEL_DEVICE", "cpu")
    switches = BACKENDS["triton"].switches
    for name, value in {"_kernels": portable, "switches": switches, "is_gluon": False, "failure": None}.items():
        monkeypatch.setattr(HOPPER, name, value)

    def break_pass(name, broken_pass, effect):
        plan = mock.Mock(side_effect=effect)
        monkeypatch.setitem(vars(BACKENDS[name]), f"plan_{broken_pass}", plan)
        return plan

    return break_pass


def _in_the_compiler(error):
    def compile_(*arguments):
        with mock.patch("triton.compiler.compiler.make_backend", side_effect=error):
            triton.compile(None, GPUTarget("cuda", 90, 32))

    return compile_


@pytest.mark.parametrize(("broken_pass", "use"), USES)
def test_a_kernel_that_does_not_compile_gives_way_to_triton(break_kernel, broken_pass, use):
    plan = break_kernel("hopper", broken_pass, _in_the_compiler(RuntimeError(BREAKAGE)))
    _check_fallback(use)
    assert plan.call_count == 1


def test_a_call_that_triton_lacks_gives_way_to_split_kv(break_kernel):
    break_kernel("hopper", "forward", _in_the_compiler(RuntimeError(BREAKAGE)))
    call = APPEND.call()
    qv = torch.randn(call["q"].shape, generator=torch.Generator().manual_seed(0)).to(call["q"].dtype)
    with _warnings() as messages:
        serve_and_check(None, call | {"qv": qv})
    assert len(messages) == 1


def test_a_kernel_that_does_not_fit_the_card_gives_way_to_triton(break_kernel):
    break_kernel("hopper", "forward", triton.OutOfResources(300_000, 232_448, BREAKAGE))
    _check_fallback(_train)


@pytest.mark.parametrize(
    ("error", "is_in_the_compiler"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), False),
        (RuntimeError("Triton Error [CUDA]: an illegal memory access was encountered"), False),
        (ValueError("Pointer argument cannot be accessed from Triton"), False),
        (MemoryError(), True),
        (OSError("No space left on device"), True),
    ],
    ids=repr,
)
def test_other_errors_are_raised_as_they_are(break_kernel, error, is_in_the_compiler):
    break_kernel("hopper", "forward", _in_the_compiler(error) if is_in_the_compiler else error)
    _check_raised_and_forgotten(error)


def test_a_call_that_compiles_nowhere_is_not_blamed_on_gluon(break_kernel):
    error = RuntimeError("this mod is beyond the compiler")
    for name in ("hopper", "triton_tma"):
        break_kernel(name, "forward", _in_the_compiler(error))
    _check_raised_and_forgotten(error)


def _check_raised_and_forgotten(error):
    for variant in (None, "hopper"):
        with _warnings() as messages, pytest.raises(type(error)) as raised:
            forward(variant, STEP.call())
        assert raised.value is error
        assert (messages, HOPPER.failure) == ([], None)


def _diagnosis(is_on_the_host):
    # No other test has this head dim, so no cache holds its kernel.
    q, k, v, _ = Case(dim=200, dim_v=8).inputs("cpu")
    owner, name = (descriptors, "TensorDescriptor") if is_on_the_host else (GluonSemantic, "warp_specialize")
    with mock.patch.object(owner, name, side_effect=TypeError(BREAKAGE)), pytest.raises(Exception) as raised:
        compile_attention(q, k, v, variant="hopper")
    return _compat.is_compile_error(raised.value), _compat.cause_of(raised.value)


@pytest.mark.parametrize("is_on_the_host", [False, True])
def test_a_real_failure_is_recognised_and_described_by_its_cause(without_interpreter, is_on_the_host):
    is_recognised, description = without_interpreter(_diagnosis, is_on_the_host)
    assert is_recognised
    assert BREAKAGE in description
    assert "def " not in description


def test_any_error_in_the_import_gives_one_warning_for_each_gluon_variant():
    script = f"""
from unittest import mock
from triton.experimental import gluon
gluon.jit = mock.Mock(side_effect=ZeroDivisionError({BREAKAGE!r}))

from tests.support.cases import Case, attnkern, oracle
q, k, v, _ = Case().inputs()
for _ in range(2):
    oracle.check(attnkern.attention(q, k, v), None, q, k, v)
assert any({BREAKAGE!r} in reason for reason in attnkern.explain(q, k, v)["hopper"])
"""
    command, environment = [sys.executable, "-Walways", "-c", script], os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count(BREAKAGE) == 2
    assert all(f"variant {name!r}" in result.stderr for name in ("hopper", "ampere"))
