"""The mods of one call, as its variant receives them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from attnkern.mods.program import Program

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
# The shape of a tensor, an axis, and the input of the mod that indexes it.
DirectIndex = tuple[Sequence[int], int, str]

EMPTY, PARTIAL, FULL = 0, 1, 2


class BlockGrid(NamedTuple):
    """A BlockMask. A pair is seen if its block is FULL, or is PARTIAL and the mask allows it."""

    kinds: Tensor  # contiguous int8 [sequences or 1, heads or 1, q_idx // rows, kv_idx // keys]
    rows: int
    keys: int


class Opaque(NamedTuple):
    """The callables that have no Program. Each is applied after the Program of its kind, if there is one."""

    reason: str  # an objection in full, which names the operation
    mask_mod: MaskMod | None
    score_mod: ScoreMod | None
    learned: tuple[Tensor, ...]  # what score_mod reads that requires grad
    read: tuple[Tensor, ...]  # all that either reads
    indexed: tuple[DirectIndex, ...] = ()
    checks: tuple[Callable[[], None], ...] = ()  # raise if a mod that could not be frozen has changed since


class UserMods(NamedTuple):
    """The caller's arguments, checked but not yet traced. The mask_mod may be that of a BlockMask."""

    bias: Tensor | None
    mask_mod: MaskMod | None
    score_mod: ScoreMod | None
    grid: BlockGrid | None


class TracedMods(NamedTuple):
    mask: Program | None = None  # one bool result. It holds a boolean bias
    score: Program | None = None  # one result, in the dtype of its score. It holds a float bias
    tensors: tuple[Tensor, ...] = ()  # what both load from. On the device of q, with any strides
    grid: BlockGrid | None = None
    wanted: tuple[int, ...] = ()  # in a backward pass, the numbers of the tensors that need a gradient
    opaque: Opaque | None = None  # never crosses an op
