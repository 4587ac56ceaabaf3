"""Which weights dropout keeps. `semantics/dropout.py` computes the same bits in PyTorch."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.semantics import dropout as definition

_FIRST_MULTIPLIER = tl.constexpr(definition.FIRST_MULTIPLIER)
_SECOND_MULTIPLIER = tl.constexpr(definition.SECOND_MULTIPLIER)
_KEY_STEP = tl.constexpr(definition.KEY_STEP)


class Dropout(NamedTuple):
    """A kernel is compiled without dropout when it gets None in place of this."""

    seed: tl.tensor  # pointer
    threshold: tl.tensor
    gain: tl.tensor  # 1 / (1 - p)


@triton.jit
def stream_of(dropout: "Dropout | None", sequence: tl.tensor, head: tl.tensor) -> tl.tensor:
    stream = 0
    if dropout is not None:
        stream = _mix(_mix(tl.load(dropout.seed) + sequence) ^ (tl.load(dropout.seed + 1) + head))
    return stream


@triton.jit
def kept(dropout: Dropout, stream: tl.tensor, query: tl.tensor, key: tl.tensor) -> tl.tensor:
    """One index is a row and the other a column, either way round."""
    return _mix(_mix(stream + query) + key * _KEY_STEP) >= dropout.threshold


@triton.jit
def gain_of(dropout: "Dropout | None") -> tl.tensor:
    return 1.0 if dropout is None else dropout.gain


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ ((x >> 16) & 0xFFFF)) * _FIRST_MULTIPLIER
    return (x ^ ((x >> 15) & 0x1FFFF)) * _SECOND_MULTIPLIER
