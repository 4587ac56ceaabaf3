"""The one call of FlexAttention's forward operator. Both variants run this function: one as it stands, one compiled."""

import contextlib
import math
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from attnkern._torch import check, flex_attention
from attnkern.flex import mods
from attnkern.flex.blocks import BLOCK, BlockLists
from attnkern.flex.operands import FlexResult, Operands
from attnkern.flex.scoring import kernel_scale, score_mod

LN2 = math.log(2)
# The public `flex_attention` fills these in, and the kernels' templates have no defaults.
REQUIRED_OPTIONS = {
    "PRESCALE_QK": False,
    "ROWS_GUARANTEED_SAFE": False,
    "BLOCKS_ARE_CONTIGUOUS": False,
    "WRITE_DQ": True,
    "OUTPUT_LOGSUMEXP": True,
    "OUTPUT_MAX": False,
}
# While it traces, PyTorch sets process-wide flags that break compiled calls in other threads.
_LOCK = threading.RLock()


@contextlib.contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Keeps other threads, and the caller's grad and autocast modes, away from FlexAttention."""
    with _LOCK, torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def attend(operands: Operands, kernel_options: dict[str, Any]) -> FlexResult:
    """The public function would compile even an eager call, under one limit on recompilations for every mod."""
    q, k, v, sinks = operands.q, operands.k, operands.v, operands.sinks
    # Inductor then has one variable for both.
    check(q.shape[0] == k.shape[0])
    needs_lse = operands.return_lse or sinks is not None
    mask_mod = mods.mask_mod(operands.lowest, operands.highest, operands.mask)
    blocks, levels = operands.blocks, None
    if operands.levels is not None:
        levels, is_visited = operands.levels
        blocks = BlockLists(blocks[0] * is_visited, blocks[1], blocks[2] * is_visited, blocks[3])
    out, lse_base_2, _ = flex_attention(
        q,
        k,
        v,
        mods.score_mod(score_mod(operands.scoring), operands.score, levels),
        block_mask(q, k, mask_mod, blocks).as_tuple(),
        kernel_scale(operands.scoring, operands.dim),
        {**REQUIRED_OPTIONS, "OUTPUT_LOGSUMEXP": needs_lse, **kernel_options},
    )
    lse = of_keys = lse_base_2 * LN2 if needs_lse else None
    if lse is not None and (operands.score is not None or levels is not None):
        lse = mods.uncompressed(lse)
    if sinks is not None:
        assert lse is not None
        out, lse = _with_sinks(out, lse, sinks[:, None])
    if operands.dim_v != v.shape[3]:
        out = out[..., : operands.dim_v]
    lse = lse.contiguous() if operands.return_lse and lse is not None else None
    return out.transpose(1, 2).contiguous(), lse, None if levels is None else of_keys


def block_mask(
    q: Tensor, k: Tensor, mask_mod: Any, key_blocks: BlockLists, query_blocks: BlockLists | None = None
) -> BlockMask:
    """Only the backward pass reads `query_blocks`."""
    lists: tuple[Any, ...] = (*key_blocks, *((None,) * 4 if query_blocks is None else query_blocks))
    return BlockMask((q.shape[2], k.shape[2]), *lists, BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=mask_mod)  # type: ignore[misc]


def _with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """A sink has no value, so it only takes its share of each row's weight."""
    share_of_keys = torch.where(lse == -math.inf, 0.0, torch.sigmoid(lse - sinks))
    return (out * share_of_keys[..., None]).to(out.dtype), torch.logaddexp(lse, sinks)
