"""A flash backward pass in dense PyTorch, with all of a kernel's roundings, and faults that can be planted in it."""

import math

import torch

from benchmarks.harness.oracles import oracle


def backward(q, k, v, d_out, d_lse=None, *, fault=None, keep=None, dropout_p=0.0, **options):
    """dq, dk, dv and d_sinks. `fault(name, tensor)` may return another value for an intermediate tensor."""
    dtype, kv_heads, group = q.dtype, k.shape[2], q.shape[2] // k.shape[2]
    scale = q.shape[3] ** -0.5 if options.get("scale") is None else options["scale"]
    fault = fault or (lambda name, tensor: tensor)

    def rounded(tensor):
        return tensor.to(dtype).float()

    q, k, v, d_out = (tensor.float().transpose(1, 2) for tensor in (q, k, v, d_out))
    k, v = (tensor.repeat_interleave(group, 1) for tensor in (k, v))
    scores, slope = _scores(q @ k.mT * scale, dtype, **options)
    sinks = options.get("sinks")
    sink = torch.full((q.shape[1],), -math.inf) if sinks is None else sinks.float()
    lse = torch.logaddexp(scores.logsumexp(3), sink[:, None])[..., None]
    lse = lse.masked_fill(lse == -math.inf, math.inf)
    factor = 1 if keep is None else keep / (1 - dropout_p)
    weights = (scores - lse).exp()
    out = rounded(rounded(weights * factor) @ v)

    delta = fault("delta", (d_out * out).sum(3, keepdim=True)) - (0 if d_lse is None else d_lse[..., None])
    weights = fault("weights", weights)
    d_scores = rounded(fault("d_scores", weights * (d_out @ v.mT * factor - delta)) * fault("slope", slope))
    dq = fault("dq_scores", d_scores) @ k * scale
    parts = (d_scores.mT @ q * scale, rounded(weights * factor).mT @ d_out)
    dk, dv = (rounded(part).unflatten(1, (kv_heads, group)).sum(2) for part in parts)
    d_sinks = None if sinks is None else -((sink[:, None, None] - lse).exp() * delta).sum((0, 2, 3)).to(sinks.dtype)
    return (*(tensor.transpose(1, 2).to(dtype) for tensor in (dq, dk, dv)), d_sinks)


def _scores(scores, dtype, *, causal=False, window=None, softcap=None, alibi_slopes=None, **_):
    """The final scores, and their derivative by the scaled ones."""
    batch, heads, seq_q, seq_k = scores.shape
    ahead = torch.arange(seq_k) - (torch.arange(seq_q)[:, None] + seq_k - seq_q)
    slope = torch.ones(())
    if softcap is not None:
        tanh = torch.tanh(scores / softcap)
        tanh = tanh.half().float() if dtype.itemsize == 2 else tanh
        scores, slope = softcap * tanh, 1 - tanh.square()
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.expand(batch, heads)[..., None, None] * ahead.abs()
    return scores.masked_fill(oracle.hidden_keys(ahead, causal, window), -math.inf), slope
