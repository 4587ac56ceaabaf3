"""Which weights dropout keeps: a pure function of a seed and of a weight's place, so no mask is ever stored.

The kernels compute the same bits, in `triton/common/dropout.py`. Arithmetic is on int32, and wraps.
"""

import torch
from torch import Tensor

# The two multipliers of Wellons's "lowbias32" integer hash, and 2**32 divided by the golden ratio.
FIRST_MULTIPLIER, SECOND_MULTIPLIER = 0x21F0AAAD, 0x735A2D97
KEY_STEP = 0x9E3779B9 - 2**32


def draw_seed(like: Tensor) -> Tensor:
    """From its device's generator, so that it follows `torch.manual_seed`, checkpointing and graph replays."""
    return torch.randint(-(2**31), 2**31 - 1, (2,), dtype=torch.int32, device=like.device)


def threshold(p: float) -> int:
    """A weight is kept if its bits are at least this. It has 24 bits, so Triton specialises all values alike."""
    return (min(round(p * 2**24), 2**24 - 1) << 8) - 2**31


def kept(seed: Tensor, p: float, sequence: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """The four int32 indices broadcast together. `query` and `key` count from the start of their sequence."""
    stream = _mix(_mix(seed[0] + sequence) ^ (seed[1] + head))
    return _mix(_mix(stream + query) + key * KEY_STEP) >= threshold(p)


def _mix(x: Tensor) -> Tensor:
    # The masks make the shifts logical.
    x = (x ^ ((x >> 16) & 0xFFFF)) * FIRST_MULTIPLIER
    return (x ^ ((x >> 15) & 0x1FFFF)) * SECOND_MULTIPLIER
