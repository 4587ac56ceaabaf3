"""The one call of `flex_attention`. Both variants run this function: one as it stands, one compiled."""

import contextlib
import math
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from attnkern.flex import masks, scores
from attnkern.flex.blocks import BLOCK
from attnkern.flex.operands import Operands
from attnkern.variant import Result

# While it traces, PyTorch sets process-wide flags that break compiled calls in other threads. Eager Flex traces too.
_LOCK = threading.RLock()


@contextlib.contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Keeps other threads, and the caller's grad and autocast modes, away from `attend`."""
    with _LOCK, torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def attend(operands: Operands, kernel_options: Any = None) -> Result:
    q, k, v, sinks = operands.q, operands.k, operands.v, operands.sinks
    out, aux = flex_attention(
        q,
        k,
        v,
        score_mod=_score_mod(operands),
        block_mask=_block_mask(operands),
        scale=operands.dim**-0.5 if operands.scale is None else 1.0,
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


def _block_mask(operands: Operands) -> BlockMask:
    return BlockMask.from_kv_blocks(
        *operands.blocks,
        BLOCK_SIZE=BLOCK,
        mask_mod=masks.band(operands.lowest, operands.highest),
        seq_lengths=(operands.q.shape[2], operands.k.shape[2]),
        compute_q_blocks=False,  # only the backward pass reads them
    )


def _score_mod(operands: Operands) -> scores.ScoreMod | None:
    mods = []
    if operands.scale is not None:
        mods.append(scores.scaled(operands.scale))
    if operands.softcap is not None:
        mods.append(scores.softcap(operands.softcap))
    if operands.slopes is not None and operands.first_position is not None:
        mods.append(scores.alibi(operands.slopes, operands.first_position))
    return scores.chain(mods) if mods else None


def _with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """A sink has no value, so it only takes its share of each row's weight."""
    share_of_keys = torch.where(lse == -math.inf, 0.0, torch.sigmoid(lse - sinks))
    return (out * share_of_keys[..., None]).to(out.dtype), torch.logaddexp(lse, sinks)
