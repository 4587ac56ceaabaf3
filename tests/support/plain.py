"""Attention as a few lines of PyTorch, for tests of transforms that the oracles have no notion of."""

import math

import torch

from tests.support.machine import DEVICE


def draw(*shapes, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(DEVICE, dtype) for shape in shapes]


def attention(q, k, v, *, causal=False, bias=None, sinks=None, return_lse=False):
    """In the layout of `attnkern.attention`. Every row must see a key."""
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[3] ** -0.5 + (0 if bias is None else bias)
    if causal:
        is_seen = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).tril(k.shape[1] - q.shape[1])
        scores = scores.masked_fill(~is_seen, -math.inf)
    lse = scores.logsumexp(3) if sinks is None else scores.logsumexp(3).logaddexp(sinks[:, None])
    out = torch.einsum("bhqk,bkhd->bqhd", (scores - lse[..., None]).exp(), v)
    return (out, lse) if return_lse else out


def packed_attention(q, k, v, offsets, **options):
    lengths = offsets.diff().tolist()
    sequences = zip(*(x[None].split(lengths, 1) for x in (q, k, v)), strict=True)
    return torch.cat([attention(*each, **options)[0] for each in sequences])


def both_passes(function, *tensors, dtype=None):
    """The result, and the gradient of each tensor after its cast to `dtype`."""
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in tensors]
    out = function(*leaves)
    return out, *torch.autograd.grad(out, leaves, draw(out.shape, seed=1)[0].to(out.dtype))


def assert_as_float64(actual, exact):
    """With PyTorch's own tolerance for float32."""
    torch.testing.assert_close(actual, exact, rtol=1.3e-6, atol=1e-5, check_dtype=False)
