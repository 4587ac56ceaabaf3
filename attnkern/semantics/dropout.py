"""Which weights dropout keeps: a pure function of a seed and of a weight's place, so no mask is ever stored.

A patch of 8 queries and 8 keys shares one hash, all but its last multiplier. That is the product of an odd number for
the query's place in the patch and one for the key's, so a weight costs one multiplication, and its bits are uniform.

The kernels compute the same bits, in `triton/common/dropout.py`. Arithmetic is on int32, and wraps.
"""

import torch
from torch import Tensor

# The two multipliers of Wellons's "lowbias32" integer hash, and 2**32 divided by the golden ratio.
FIRST_MULTIPLIER, SECOND_MULTIPLIER = 0x21F0AAAD, 0x735A2D97
KEY_STEP = 0x9E3779B9 - 2**32
# The bits of an index that vary within a patch. In an MMA's result a thread holds 16 of its weights, either way round.
IN_PATCH = 0b11001
# With these, no small multiples of up to four of the 64 multipliers sum to 0, which would tie their weights together.
QUERY_SALT, KEY_SALT = 32, 64


def draw_seed(like: Tensor) -> Tensor:
    """From its device's generator, so that it follows `torch.manual_seed`, checkpointing and graph replays."""
    return torch.randint(-(2**31), 2**31 - 1, (2,), dtype=torch.int32, device=like.device)


def threshold(p: float) -> int:
    """A weight is kept if its bits are at least this. It has 24 bits, so Triton specialises all values alike."""
    return (min(round(p * 2**24), 2**24 - 1) << 8) - 2**31


def kept(seed: Tensor, p: float, sequence: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """The four int32 indices broadcast together. `query` and `key` count from the start of their sequence."""
    stream = _mix(_mix(seed[0] + sequence) ^ (seed[1] + head))
    patch = _scramble(_mix(stream + (query & ~IN_PATCH)) + (key & ~IN_PATCH) * KEY_STEP)
    return patch * multiplier(query, QUERY_SALT) * multiplier(key, KEY_SALT) >= threshold(p)


def multiplier(index: Tensor, salt: int) -> Tensor:
    return _mix((index & IN_PATCH) + salt) | 1


def _mix(x: Tensor) -> Tensor:
    return _scramble(x) * SECOND_MULTIPLIER


def _scramble(x: Tensor) -> Tensor:
    # The masks make the shifts logical.
    x = (x ^ ((x >> 16) & 0xFFFF)) * FIRST_MULTIPLIER
    return x ^ ((x >> 15) & 0x1FFFF)
