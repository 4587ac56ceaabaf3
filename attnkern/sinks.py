"""The gradient of the sinks, for the variants whose backward pass starts from the saved lse."""

import math

import torch
from torch import Tensor


def sink_terms(sinks: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    """Each row's part in the gradient of its sink, a score whose value is 0.

    The result, `lse` and `delta` are `[batch, heads, seq_q]`. `delta` is `rowsum(d_out * out) - d_lse`, and must be
    0 in a broken sequence.
    """
    logits = sinks.float()[:, None]
    weights = torch.where(logits == math.inf, 1.0, (logits - lse).exp())
    # A sink of -inf is no sink, and a broken sequence may have NaN for its lse.
    return (weights * delta).neg_().masked_fill_((delta == 0) | (logits == -math.inf), 0)
