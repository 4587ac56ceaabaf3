"""Launch settings. An SM of sm_80 has 164 KiB of shared memory, and a SMALL one, of sm_86 or sm_89, has 100."""

from collections.abc import Mapping
from typing import NamedTuple

from attnkern.backend import HeadDims
from attnkern.problem import Problem
from attnkern.triton.config import overrides
from attnkern.triton.config.tables import look_up
from attnkern.triton.runtime.launch import Card


class ForwardSettings(NamedTuple):
    rows: int  # queries in a tile. With 32 for each warp, a fragment of K or V serves two MMAs
    keys: int  # keys in a block
    warps: int
    resident: int  # programs on an SM


FORWARD: Mapping[HeadDims, ForwardSettings] = {
    (64, 64): ForwardSettings(rows=128, keys=128, warps=4, resident=2),
    (128, 128): ForwardSettings(rows=128, keys=64, warps=4, resident=2),
    (192, 192): ForwardSettings(rows=64, keys=64, warps=4, resident=2),
    (256, 256): ForwardSettings(rows=128, keys=64, warps=8, resident=1),
}
FORWARD_SMALL: Mapping[HeadDims, ForwardSettings] = {
    (64, 64): FORWARD[64, 64],
    (96, 96): FORWARD[128, 128],
    (128, 128): ForwardSettings(rows=128, keys=32, warps=4, resident=2),
    (192, 192): FORWARD[256, 256],
    (256, 256): ForwardSettings(rows=64, keys=64, warps=4, resident=1),
}


class BackwardSettings(NamedTuple):
    rows: int  # queries in a block
    keys: int  # keys in a tile
    warps: int
    # The warps that lie along the rows of each result. The rest share its columns.
    score_warps: int
    key_warps: int  # of dK and dV
    query_warps: int  # of dQ
    resident: int = 1


BACKWARD: Mapping[HeadDims, BackwardSettings] = {
    (32, 32): BackwardSettings(rows=64, keys=128, warps=4, score_warps=4, key_warps=4, query_warps=2, resident=2),
    (64, 64): BackwardSettings(rows=32, keys=128, warps=4, score_warps=4, key_warps=4, query_warps=1, resident=2),
    (128, 128): BackwardSettings(rows=64, keys=128, warps=8, score_warps=4, key_warps=4, query_warps=2),
    (256, 256): BackwardSettings(rows=64, keys=64, warps=8, score_warps=2, key_warps=2, query_warps=2),
}
BACKWARD_SMALL: Mapping[HeadDims, BackwardSettings] = {
    (32, 32): BACKWARD[32, 32],
    (64, 64): BACKWARD[64, 64],
    (96, 96): BackwardSettings(rows=64, keys=128, warps=8, score_warps=8, key_warps=8, query_warps=2),
    (128, 128): BackwardSettings(rows=64, keys=64, warps=4, score_warps=2, key_warps=2, query_warps=2),
    (192, 192): BackwardSettings(rows=32, keys=64, warps=8, score_warps=4, key_warps=2, query_warps=1),
    (256, 256): BackwardSettings(rows=16, keys=64, warps=8, score_warps=4, key_warps=2, query_warps=1),
}
overrides.register(
    "ampere.", FORWARD=FORWARD, FORWARD_SMALL=FORWARD_SMALL, BACKWARD=BACKWARD, BACKWARD_SMALL=BACKWARD_SMALL
)


def forward_settings(problem: Problem, card: Card) -> ForwardSettings:
    settings = look_up(problem, FORWARD if card.capability == (8, 0) else FORWARD_SMALL, capability=card.capability)
    # With 32 rows for each warp, a whole block of scores leaves no registers for dropout's hash.
    is_crowded = problem.dropout_p and settings.rows >= 32 * settings.warps
    return settings._replace(keys=max(32, settings.keys // 2)) if is_crowded else settings


def backward_settings(problem: Problem, card: Card) -> BackwardSettings:
    return look_up(problem, BACKWARD if card.capability == (8, 0) else BACKWARD_SMALL, capability=card.capability)
