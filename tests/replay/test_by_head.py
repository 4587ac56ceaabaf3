"""The SDPA adapter has a link to autograd of its own, which must do all that the usual one does."""

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from attnkern import replay
from attnkern.compat.sdpa import scaled_dot_product_attention
from attnkern.dispatch import backends
from tests.support import plain
from tests.support.machine import DEVICE, HALF, ON_GPU
from tests.support.replays import only_replays, until_recorded

SHAPES = [(2, 150, heads, 64) if ON_GPU else (1, 5, heads, 16) for heads in (2, 1, 1)]
DTYPE = HALF if ON_GPU else torch.float32


def _ours(*tensors):
    by_head = (tensor.transpose(1, 2) for tensor in tensors)
    return scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True).transpose(1, 2)


def _exact(*tensors):
    return plain.attention(*tensors, causal=True)


def _gradients(attend, tensors, **options):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    out = attend(*leaves)
    return leaves, (out, *torch.autograd.grad(out, leaves, out.detach().flip(-1), **options))


def _assert_close(ours, exact):
    for found, truth in zip(ours, exact, strict=True):
        assert (found - truth).norm() <= 8 * torch.finfo(DTYPE).eps * truth.norm()


@pytest.fixture
def tensors(replays_on_this_device, monkeypatch):
    """Others than those of the recording."""
    monkeypatch.setattr(backends, "KERNEL_DEVICE", DEVICE)
    drawn = plain.draw(*SHAPES, *SHAPES, dtype=DTYPE)
    until_recorded(lambda: _gradients(_ours, drawn[:3]))
    return drawn[3:]


def test_gradients_of_the_first_and_second_order(tensors):
    with only_replays():
        _, found = _gradients(_ours, tensors)
    assert "ByHead" in found[0].grad_fn.next_functions[0][0].name()
    leaves, exact = _gradients(_exact, [tensor.double() for tensor in tensors], create_graph=True)
    _assert_close(found, exact)
    ours, found = _gradients(_ours, tensors, create_graph=True)
    _assert_close(
        torch.autograd.grad(found[1].square().sum(), ours), torch.autograd.grad(exact[1].square().sum(), leaves)
    )


def test_saved_tensors_may_come_back_in_another_layout_or_be_computed_again(tensors):
    _, exact = _gradients(_exact, [tensor.double() for tensor in tensors])
    with saved_tensors_hooks(torch.Tensor.contiguous, lambda tensor: tensor):
        _assert_close(_gradients(_ours, tensors)[1], exact)
    replay.forget()
    _gradients(_ours, tensors)  # The next call is the last that is planned, and the checkpoint's second is recorded.
    _assert_close(_gradients(lambda *leaves: checkpoint(_ours, *leaves, use_reentrant=False), tensors)[1], exact)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        _gradients(lambda *leaves: _ours(*leaves).mul_(2), tensors)
