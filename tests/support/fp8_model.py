"""A flash forward pass on fp8 in dense PyTorch, with the roundings of Hopper's tensor cores."""

import math

import torch

from benchmarks.harness.oracles import oracle

_TERMS_AN_INSTRUCTION = 32
_BITS = 13


def forward(q, k, v, *, q_descale=1.0, k_descale=1.0, v_descale=1.0, causal=False, block=128, top_weight=256):
    """The float32 output and the lse. The heads are not grouped, and each descale is a number."""
    q, k, v = (tensor.double().transpose(1, 2) for tensor in (q, k, v))
    seq_q, seq_k = q.shape[2], k.shape[2]
    scores = short_product(q, k.mT) * (q_descale * k_descale * q.shape[3] ** -0.5)
    ahead = torch.arange(seq_k) - (torch.arange(seq_q)[:, None] + seq_k - seq_q)
    scores = scores.masked_fill(oracle.hidden_keys(ahead, causal, None), -math.inf)
    top, total, out = torch.full_like(q[..., :1], -math.inf), 0, 0
    for some, values in zip(scores.split(block, 3), v.split(block, 2), strict=True):
        new_top = torch.maximum(top, some.amax(3, keepdim=True))
        decay, weights, top = (top - new_top).exp(), (some - new_top).exp() * top_weight, new_top
        total = total * decay + weights.sum(3, keepdim=True)
        out = out * decay + short_product(weights.to(torch.float8_e4m3fn).double(), values)
    return (out / total * v_descale).transpose(1, 2).float(), (top + (total / top_weight).log())[..., 0].float()


def short_product(a, b):
    """`a @ b`. An instruction lines its terms and the running sum up with the largest, and drops what falls off."""
    running = a.new_zeros(*a.shape[:-1], 1, b.shape[-1])
    for left, right in zip(a.split(_TERMS_AN_INSTRUCTION, -1), b.split(_TERMS_AN_INSTRUCTION, -2), strict=True):
        terms = torch.cat([running, left[..., None] * right[..., None, :, :]], -2)
        running = _cut(terms, terms.abs().amax(-2, keepdim=True)).sum(-2, keepdim=True)
        running = _cut(running, running)
    return running[..., 0, :]


def _cut(values, largest):
    last_bit = torch.exp2(largest.frexp().exponent.double() - 1 - _BITS)
    return (values / last_bit).trunc() * last_bit
