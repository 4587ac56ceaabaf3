"""The one call of FlexAttention's backward operator. Both variants run it: one as it stands, one compiled.

Autograd would reach that operator only from a forward pass of its own. Called directly, it starts from an Outcome.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnkern._torch import flex_attention_backward, pytree
from attnkern.flex import mods
from attnkern.flex.attend import LN2, REQUIRED_OPTIONS, block_mask
from attnkern.flex.blocks import BlockLists
from attnkern.flex.documents import Places
from attnkern.flex.mods import Mod
from attnkern.flex.operands import BackwardOperands, Operands
from attnkern.flex.scoring import Scoring, derivative, kernel_scale, score_mod
from attnkern.flex.tables import Table
from attnkern.mods.program import Program
from attnkern.problem import Gradients
from attnkern.stats import has_weights, sink_terms

# Those of q, k and v, shaped like the Operands; each row's part in that of its sink; and those of the learned views.
RawGradients = tuple[Tensor, Tensor, Tensor, Tensor | None, list[Tensor]]


def differentiate(operands: Operands, backward: BackwardOperands, kernel_options: dict[str, Any]) -> RawGradients:
    """The output and the statistics already count the sinks, so the operator needs to know nothing of them."""
    stats = torch.stack((backward.row_max, backward.row_sum), -1)
    is_weighted = has_weights(stats)
    # The operator's lse is in base 2. Logits of -inf may empty a row in full blocks, where nothing would stop a NaN.
    lse = backward.row_sum.log2().where(is_weighted, math.inf)
    d_lse = None if backward.d_lse is None else backward.d_lse.where(is_weighted, 0) * LN2
    # It only sums `out * d_out`, and would round that sum to the dtype of the two. Compiled, the cast copies nothing.
    out = backward.out.float()
    d_q, d_k, d_v, *d_views = _call_operator(
        [operands.q, operands.k, operands.v, out, lse, backward.d_out, d_lse],
        [*operands.blocks],
        [*backward.query_blocks],
        [operands.lowest, operands.highest, _as_lists(operands.mask)],
        [*operands.scoring],
        _as_lists(operands.score),
        backward.row_max.where(is_weighted, 0),
        kernel_scale(operands.scoring, operands.dim),
        kernel_options,
    )
    if operands.sinks is None:
        return d_q, d_k, d_v, None, d_views
    delta = (out * backward.d_out.float()).sum(-1).where(is_weighted, 0)
    delta = delta if backward.d_lse is None else delta - backward.d_lse
    return d_q, d_k, d_v, sink_terms(operands.sinks, stats, 1.0, delta), d_views


def finished(raw: RawGradients, operands: Operands) -> Gradients:
    """Never compiled: the order of a compiled sum is tuned by timing, and so may differ from run to run."""
    d_q, d_k, d_v, terms, d_views = raw
    return Gradients(
        q=d_q[..., : operands.dim].transpose(1, 2).contiguous(),
        k=d_k[..., : operands.dim].transpose(1, 2).contiguous(),
        v=d_v[..., : operands.dim_v].transpose(1, 2).contiguous(),
        sinks=None if terms is None else terms.sum((0, 2)),
        captured=tuple(d_views),  # still to be summed for each tensor
    )


def _as_lists(mod: Mod | None) -> list[Any] | None:
    """A graph's node can hold neither a Program nor a NamedTuple."""
    if mod is None:
        return None
    places = None if mod.places is None else [*mod.places]
    return [mod.program.text, [[*table] for table in mod.tables], places, mod.wanted]


def _as_mod(lists: Sequence[Any] | None) -> Mod | None:
    if lists is None:
        return None
    text, tables, places, wanted = lists
    return Mod(Program.parse(text), [Table(*table) for table in tables], places and Places(*places), tuple(wanted))


# Dynamo cannot trace the operator with functions for mods. The tracer after it can, and Inductor fuses what it finds.
@torch.compiler.allow_in_graph
def _call_operator(
    tensors: Sequence[Any],
    key_blocks: Sequence[Tensor],
    query_blocks: Sequence[Tensor],
    masking: Sequence[Any],
    scoring: Sequence[Tensor | None],
    score_lists: Sequence[Any] | None,
    levels: Tensor,
    scale: float,
    kernel_options: dict[str, Any],
) -> tuple[Tensor, ...]:
    """The gradients of q, k and v, and then of each of `mods.learned_views`."""
    score = _as_mod(score_lists)
    learned = mods.learned_views(score)
    mask_tensors, bind_mask = _lifted([*masking[:2], _as_mod(masking[2])])
    score_tensors, bind_score = _lifted([Scoring(*scoring), score, levels])
    positions = [next(at for at, tensor in enumerate(score_tensors) if tensor is view) for view in learned]
    # A mod can use a size that varies only if it is handed that too.
    score_arguments = (*score_tensors, *(view.shape[0] for view in learned if isinstance(view.shape[0], torch.SymInt)))

    def mask(*arguments: Tensor) -> Tensor:
        return mods.mask_mod(*bind_mask(arguments[4:]))(*arguments[:4])

    def modify(*arguments: Tensor) -> Tensor:
        built_in, mod, its_levels = bind_score(arguments[5:])
        return mods.score_mod(score_mod(built_in), mod, its_levels)(*arguments[:5])

    def gradients(*arguments: Tensor) -> list[Tensor | None]:
        """One for each argument of `modify`."""
        built_in, mod, _ = bind_score(arguments[6:])
        (raw, b, h, q_idx, kv_idx, gradient), sums = arguments[:6], {}
        pair = raw, b, h, q_idx, kv_idx
        if mod is not None:
            gradient, found = mods.gradients(mod, score_mod(built_in)(*pair), pair[1:], gradient)
            sums = dict(zip(positions, found, strict=True))
        return [derivative(built_in)(*pair, gradient), *[None] * 4, *map(sums.get, range(len(score_arguments)))]

    blocks = block_mask(tensors[0], tensors[1], mask, BlockLists(*key_blocks), BlockLists(*query_blocks)).as_tuple()
    options = {**REQUIRED_OPTIONS, **kernel_options}
    arguments: tuple[Any, ...] = (*tensors, modify, gradients, blocks, scale, options, score_arguments, mask_tensors)
    results: tuple[Any, ...] = flex_attention_backward(*arguments)
    return *results[:3], *(results[3][position] for position in positions)


def _lifted(tree: Any) -> tuple[tuple[Tensor, ...], Callable[[Sequence[Tensor]], Any]]:
    """The operator's mods capture nothing. So: the tensors to hand them, and how to rebuild `tree` from those."""
    leaves, shape = pytree.tree_flatten(tree)

    def bind(handed: Sequence[Tensor]) -> Any:
        remaining = iter(handed)
        return pytree.tree_unflatten([next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in leaves], shape)

    return tuple(leaf for leaf in leaves if isinstance(leaf, Tensor)), bind
