"""The one call of FlexAttention's forward operator, and that of its backward operator.

Both backends run them: one as they stand, and one compiled. Autograd would reach the second only from a forward pass
of its own. Called directly, it starts from an Outcome.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from attnkern._torch import check, flex_attention, flex_attention_backward, pytree, vmap_enabled
from attnkern.flex.backend import mods
from attnkern.flex.backend.blocks import BLOCK, BlockLists, Places
from attnkern.flex.backend.mods import Mod, Scoring, Table, built_in_mod, derivative, kernel_scale
from attnkern.flex.backend.operands import BackwardOperands, FlexResult, Operands
from attnkern.mods.ir.program import Program
from attnkern.problem import Gradients
from attnkern.semantics.stats import has_weights, sink_terms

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
    shifts = None if operands.shifts is None else operands.shifts.values
    out, lse_base_2, _ = flex_attention(
        q,
        k,
        v,
        mods.score_mod(built_in_mod(operands.scoring), operands.score, shifts),
        block_mask(q, k, mask_mod, operands.blocks).as_tuple(),
        kernel_scale(operands.scoring, operands.dim),
        {**REQUIRED_OPTIONS, "OUTPUT_LOGSUMEXP": needs_lse, **kernel_options},
    )
    lse = of_keys = lse_base_2 * LN2 if needs_lse else None
    if lse is not None and (operands.score is not None or shifts is not None):
        lse = mods.uncompressed(lse)
    if sinks is not None:
        assert lse is not None
        out, lse = _with_sinks(out, lse, sinks[:, None])
    if operands.dim_v != v.shape[3]:
        out = out[..., : operands.dim_v]
    lse = lse.contiguous() if operands.return_lse and lse is not None else None
    return out.transpose(1, 2).contiguous(), lse, None if shifts is None else of_keys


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
        backward.shifts,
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
    shifts: Tensor,
    scale: float,
    kernel_options: dict[str, Any],
) -> tuple[Tensor, ...]:
    """The gradients of q, k and v, and then of each of `mods.learned_views`."""
    score = _as_mod(score_lists)
    learned = mods.learned_views(score)
    mask_tensors, bind_mask = _lifted([*masking[:2], _as_mod(masking[2])])
    score_tensors, bind_score = _lifted([Scoring(*scoring), score, shifts])
    positions = [next(at for at, tensor in enumerate(score_tensors) if tensor is view) for view in learned]
    # A mod can use a size that varies only if it is handed that too.
    score_arguments = (*score_tensors, *(view.shape[0] for view in learned if isinstance(view.shape[0], torch.SymInt)))

    def mask(*arguments: Tensor) -> Tensor:
        return mods.mask_mod(*bind_mask(arguments[4:]))(*arguments[:4])

    def modify(*arguments: Tensor) -> Tensor:
        built_in, mod, its_shifts = bind_score(arguments[5:])
        return mods.score_mod(built_in_mod(built_in), mod, its_shifts)(*arguments[:5])

    def gradients(*arguments: Tensor) -> list[Tensor | None]:
        """One for each argument of `modify`."""
        built_in, mod, _ = bind_score(arguments[6:])
        (raw, b, h, q_idx, kv_idx, gradient), sums = arguments[:6], {}
        pair = raw, b, h, q_idx, kv_idx
        if mod is not None:
            gradient, found = mods.gradients(mod, built_in_mod(built_in)(*pair), pair[1:], gradient)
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


def forward_unfused(operands: Operands) -> FlexResult:
    with vmap_enabled():
        out, lse, of_keys = attend(operands, {})
    # Autograd forbids a change in place to a view that an op returns.
    return out.detach(), None if lse is None else lse.detach(), of_keys


def backward_unfused(operands: Operands, backward: BackwardOperands) -> Gradients:
    with vmap_enabled():
        return finished(differentiate(operands, backward, {}), operands)
