"""The one call of `flex_attention`. Both variants run this function: one as it stands, one compiled."""

import contextlib
import math
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from attnkern.flex import masks
from attnkern.flex.blocks import BLOCK, BlockLists
from attnkern.flex.operands import Operands
from attnkern.flex.scoring import kernel_scale, score_mod
from attnkern.variant import Result

# While it traces, PyTorch sets process-wide flags that break compiled calls in other threads. Eager Flex traces too.
_LOCK = threading.RLock()


@contextlib.contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Keeps other threads, and the caller's grad and autocast modes, away from FlexAttention."""
    with _LOCK, torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def attend(operands: Operands, kernel_options: Any = None) -> Result:
    q, k, v, sinks = operands.q, operands.k, operands.v, operands.sinks
    out, aux = flex_attention(
        q,
        k,
        v,
        score_mod=score_mod(operands.scoring),
        block_mask=block_mask(q, k, masks.band(operands.lowest, operands.highest), operands.blocks),
        scale=kernel_scale(operands.scoring, operands.dim),
        enable_gqa=q.shape[1] != k.shape[1],
        kernel_options=kernel_options,
        return_aux=AuxRequest(lse=operands.return_lse or sinks is not None),
    )
    lse = aux.lse
    if sinks is not None:
        assert lse is not None
        out, lse = _with_sinks(out, lse, sinks[:, None])
    if operands.dim_v != v.shape[3]:
        out = out[..., : operands.dim_v]
    return out.transpose(1, 2).contiguous(), lse.contiguous() if operands.return_lse and lse is not None else None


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
