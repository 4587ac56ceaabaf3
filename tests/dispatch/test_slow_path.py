"""A default call that no kernel takes warns once, with the reason."""

import warnings

import pytest
import torch
from torch.nn import functional

import attnkern
from attnkern.dispatch import backends, slow_path
from tests.compat.test_switch import either_way
from tests.support.machine import DEVICE
from tests.support.plain import draw


@pytest.fixture
def caught(monkeypatch):
    """Gives the warnings so far, with this device as the GPU."""
    monkeypatch.setattr(backends, "KERNEL_DEVICE", DEVICE)
    monkeypatch.setattr(slow_path, "_warned", set())
    torch.compiler.reset()
    with warnings.catch_warnings(record=True) as every:
        warnings.simplefilter("always")
        yield lambda: [str(warning.message) for warning in every if "plain PyTorch" in str(warning.message)]


@pytest.mark.usefixtures("replays_on_this_device")
@either_way
def test_each_reason_is_given_once(caught, wrap):
    attend = wrap(lambda q: attnkern.attention(q, q, q))
    for length in (3, 3, 3, 3, 4):
        attend(*draw((1, length, 1, 16), dtype=torch.float64))
    attend(*draw((1, 3, 1, 1024)))
    dtype, dim = caught()
    assert "not torch.float64" in dtype and "not 1024" in dim and "float" not in dim


def test_a_call_that_could_be_no_faster_is_quiet(caught, monkeypatch):
    (q,) = draw((1, 3, 1, 16), dtype=torch.float64)
    attnkern.attention(q, q, q, variant="torch")
    attnkern.attention(q[:0], q[:0], q[:0])
    attnkern.attention(*[q.float()] * 3)
    monkeypatch.setattr(backends, "KERNEL_DEVICE", "cuda")
    attnkern.attention(*[q.cpu()] * 3)
    assert not caught()


def test_the_switch_hands_such_calls_back_in_silence(caught, monkeypatch):
    # It cannot tell this from the dtype and the head dims, which are all that it asks about beforehand.
    monkeypatch.setattr("attnkern.triton.backend._MAX_LENGTH", 2)
    (q,) = draw((1, 1, 3, 16))
    with attnkern.compat.activate(always=True) as switch:
        for x in (q, q.double()):
            functional.scaled_dot_product_attention(x, x, x)
        assert not caught()
        attnkern.attention(*[q.transpose(1, 2)] * 3)
    assert [route.is_ours for route in switch.counts] == [False, False]
    assert "lengths up to 2" in switch.report() and len(caught()) == 1
