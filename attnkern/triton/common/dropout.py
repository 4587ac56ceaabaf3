"""Which weights dropout keeps. `semantics/dropout.py` computes the same bits in PyTorch."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.semantics import dropout as definition
from attnkern.triton._compat import IS_INTERPRETED

_FIRST_MULTIPLIER = tl.constexpr(definition.FIRST_MULTIPLIER)
_SECOND_MULTIPLIER = tl.constexpr(definition.SECOND_MULTIPLIER)
_KEY_STEP = tl.constexpr(definition.KEY_STEP)
_IN_PATCH, _OF_PATCH = tl.constexpr(definition.IN_PATCH), tl.constexpr(~definition.IN_PATCH)
_QUERY_SALT, _KEY_SALT = tl.constexpr(definition.QUERY_SALT), tl.constexpr(definition.KEY_SALT)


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
    """One index is a row and the other a column, either way round.

    Where the compiler sees that a tile starts at a multiple of 32, it computes a patch's hash once, and the multipliers
    across the tile are constants.
    """
    patch = _scramble(_mix(stream + (query & _OF_PATCH)) + (key & _OF_PATCH) * _KEY_STEP)
    down, across = _multiplier(query, _QUERY_SALT), _multiplier(key, _KEY_SALT)
    if len(key.shape) == 2 and key.shape[1] == 1:
        down, across = across, down
    if IS_INTERPRETED:
        is_kept = patch * down * across >= dropout.threshold
    else:
        # LLVM would keep every `down * across` in a register, and pack the predicates into words.
        REACHES: tl.constexpr = "{ .reg .b32 bits; mul.lo.s32 bits, $1, $2; setp.ge.s32 $0, bits, $3; }"
        terms = (patch * down, across, dropout.threshold)
        is_kept = tl.inline_asm_elementwise(REACHES, "=b,r,r,r", terms, tl.int1, is_pure=True, pack=1)
    return is_kept


@triton.jit
def gain_of(dropout: "Dropout | None") -> tl.tensor:
    return 1.0 if dropout is None else dropout.gain


@triton.jit
def _multiplier(index: tl.tensor, SALT: tl.constexpr) -> tl.tensor:
    return _mix((index & _IN_PATCH) + SALT) | 1


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    return _scramble(x) * _SECOND_MULTIPLIER


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ ((x >> 16) & 0xFFFF)) * _FIRST_MULTIPLIER
    return x ^ ((x >> 15) & 0x1FFFF)
