"""The one call of FlexAttention's backward operator. Both variants run it: one as it stands, one compiled.

Autograd would reach that operator only from a forward pass of its own. Called directly, it starts from an Outcome.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.flex_attention import flex_attention_backward

from attnkern.flex import masks
from attnkern.flex.attend import block_mask
from attnkern.flex.blocks import BlockLists
from attnkern.flex.operands import BackwardOperands, Operands
from attnkern.flex.scoring import Scoring, derivative, kernel_scale, score_mod
from attnkern.problem import Gradients
from attnkern.sinks import sink_terms

_LN2 = math.log(2)
# `flex_attention` fills these in, and the kernel's template has no defaults.
_REQUIRED_OPTIONS = {
    "PRESCALE_QK": False,
    "ROWS_GUARANTEED_SAFE": False,
    "BLOCKS_ARE_CONTIGUOUS": False,
    "WRITE_DQ": True,
    "OUTPUT_LOGSUMEXP": True,
    "OUTPUT_MAX": False,
}

# Those of q, k and v, shaped like the Operands, and each row's part in that of its sink.
RawGradients = tuple[Tensor, Tensor, Tensor, Tensor | None]


def differentiate(operands: Operands, backward: BackwardOperands, kernel_options: dict[str, Any]) -> RawGradients:
    """The output and the lse already count the sinks, so the operator needs to know nothing of them."""
    # The operator's lse is in base 2.
    lse, d_lse = backward.lse / _LN2, None if backward.d_lse is None else backward.d_lse * _LN2
    # It only sums `out * d_out`, and would round that sum to the dtype of the two. Compiled, the cast copies nothing.
    out = backward.out.float()
    d_q, d_k, d_v = _call_operator(
        [operands.q, operands.k, operands.v, out, lse, backward.d_out, d_lse],
        [*operands.blocks],
        [*backward.query_blocks],
        [operands.lowest, operands.highest],
        [*operands.scoring],
        kernel_scale(operands.scoring, operands.dim),
        kernel_options,
    )
    return d_q, d_k, d_v, None if operands.sinks is None else sink_terms(operands.sinks, backward.lse, _delta(backward))


def finished(raw: RawGradients, operands: Operands) -> Gradients:
    """Never compiled: the order of a compiled sum is tuned by timing, and so may differ from run to run."""
    d_q, d_k, d_v, terms = raw
    return Gradients(
        q=d_q[..., : operands.dim].transpose(1, 2).contiguous(),
        k=d_k[..., : operands.dim].transpose(1, 2).contiguous(),
        v=d_v[..., : operands.dim_v].transpose(1, 2).contiguous(),
        sinks=d_q.new_empty(0) if terms is None else terms.sum((0, 2)),
    )


# Dynamo cannot trace the operator with functions for mods. The tracer after it can, and Inductor fuses what it finds.
@torch.compiler.allow_in_graph
def _call_operator(
    tensors: Sequence[Any],
    key_blocks: Sequence[Tensor],
    query_blocks: Sequence[Tensor],
    diagonals: Sequence[Tensor],
    scoring: Sequence[Tensor | None],
    scale: float,
    kernel_options: dict[str, Any],
) -> tuple[Tensor, Tensor, Tensor]:
    score_tensors = tuple(tensor for tensor in scoring if tensor is not None)

    # The operator's mods capture nothing: it hands them their tensors as further arguments.
    def bound(factory: Callable[[Scoring], Any], handed: Sequence[Tensor]) -> Any:
        remaining = iter(handed)
        return factory(Scoring(*(None if tensor is None else next(remaining) for tensor in scoring)))

    def mask(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor, lowest: Tensor, highest: Tensor) -> Tensor:
        return masks.band(lowest, highest)(b, h, q_idx, kv_idx)

    def modify(*arguments: Tensor) -> Tensor:
        return bound(score_mod, arguments[5:])(*arguments[:5])

    def gradients(*arguments: Tensor) -> list[Tensor | None]:
        """One for each argument of `modify`. Only the score has any."""
        return [bound(derivative, arguments[6:])(*arguments[:6]), *[None] * (4 + len(score_tensors))]

    blocks = block_mask(tensors[0], tensors[1], mask, BlockLists(*key_blocks), BlockLists(*query_blocks)).as_tuple()
    options = {**_REQUIRED_OPTIONS, **kernel_options}
    arguments: tuple[Any, ...] = (*tensors, modify, gradients, blocks, scale, options, score_tensors, tuple(diagonals))
    return flex_attention_backward(*arguments)[:3]


def _delta(backward: BackwardOperands) -> Tensor:
    # Where the lse is infinite no key has any weight, whatever the output and its gradient hold.
    delta = torch.where(backward.lse.abs() == math.inf, 0.0, (backward.out.float() * backward.d_out.float()).sum(-1))
    return delta if backward.d_lse is None else delta - backward.d_lse
