"""DTensors: each rank attends over its own batch entries and heads. Any other axis is gathered first."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from attnkern import dispatch
from attnkern.backend import Unsupported
from attnkern.mods.ir.traced import UserMods
from attnkern.problem import Call, NewTokens, Problem
from attnkern.semantics import block_indices
from attnkern.semantics.key_indices import check_distinct

# The axes of the batch and of the heads in a tensor. None where it has no such axis, or one that broadcasts.
Axes = tuple[int | None, int | None]
_BATCH, _HEADS = 0, 1
_TOKENS: Axes = (0, 2)
_AXES: dict[str, Axes] = {
    **dict.fromkeys(("q", "k", "v", "qv", "key_indices"), _TOKENS),
    **dict.fromkeys(("alibi_slopes", "q_descale", "k_descale", "v_descale"), (0, 1)),
    **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k", "cache_seqlens", "page_table", "cache_leftpad"), (None, None)),
    "sinks": (None, 0),
}


class _Split:
    """What each axis of the mesh divides: what it divides in q, if that is the batch or the KV heads, and evenly."""

    def __init__(self, problem: Any) -> None:
        self.mesh = problem.q.device_mesh
        self.roles: list[int | None] = []
        # This rank's first batch entry and query head.
        self.first = [0, 0]
        left = [1 if problem.is_packed or problem.is_cached else problem.batch, problem.kv_heads]
        for axis, placement in enumerate(problem.q.placements):
            role = _BATCH if placement.is_shard(0) else _HEADS if placement.is_shard(2) else None
            if role is None or type(placement) is not Shard or left[role] % self.mesh.size(axis):
                self.roles.append(None)
                continue
            left[role] //= self.mesh.size(axis)
            self.first[role] += self.mesh.get_local_rank(axis) * left[role] * (problem.group if role == _HEADS else 1)
            self.roles.append(role)

    def placements(self, axes: Axes, otherwise: Placement) -> list[Placement]:
        """`otherwise` is for where the mesh divides an axis that the tensor lacks."""
        divided = [otherwise if axis is None else Shard(axis) for axis in axes]
        return [Replicate() if role is None else divided[role] for role in self.roles]

    def local(self, tensor: Any, axes: Axes) -> Any:
        """A plain tensor counts as replicated. What the ranks share gets the sum of their gradients."""
        if tensor is None or (axes == (None, None) and not (isinstance(tensor, DTensor) or tensor.requires_grad)):
            return tensor
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, self.mesh, [Replicate() for _ in self.roles], run_check=False)
        tensor = tensor.redistribute(self.mesh, self.placements(axes, Replicate()))
        return tensor.to_local(grad_placements=self.placements(axes, Partial()))

    def broadcast_local(self, tensor: Tensor) -> Tensor:
        """For one that broadcasts to `[batch, heads, ...]`, with four axes in all."""
        tensor = tensor[(None,) * (4 - tensor.ndim)]
        return self.local(tensor, (None if tensor.shape[0] == 1 else 0, None if tensor.shape[1] == 1 else 1))

    def whole(self, tensor: Tensor, axes: Axes) -> DTensor:
        return DTensor.from_local(tensor, self.mesh, self.placements(axes, Replicate()), run_check=False)

    def shifted(self, mod: Any) -> Any:
        """It still gets the indices of the whole batch and of all the heads."""
        first_b, first_h = self.first

        def with_whole_indices(*inputs: Tensor) -> Tensor:
            *score, b, h, q_idx, kv_idx = inputs
            return mod(*score, b + first_b, h + first_h, q_idx, kv_idx)

        return None if mod is None else with_whole_indices


def run(call: Call, variant: str | None, run_locally: Callable[[Call, str | None], Any]) -> Any:
    problem, mods, new, out = call
    if out is not None:
        raise Unsupported("out cannot be given beside DTensors")
    split = _Split(problem)
    if new is not None:
        for cache in (problem.k, problem.v):
            if list(getattr(cache, "placements", ())) != split.placements(_TOKENS, Replicate()):
                raise Unsupported("a cache that is written must be a DTensor that is sharded by heads as q is")
        new = NewTokens(split.local(new.k, _TOKENS), split.local(new.v, _TOKENS))
    fields = {name: split.local(getattr(problem, name), axes) for name, axes in _AXES.items()}
    local = Problem(*problem._replace(**fields))
    check_distinct(local)
    if problem.dropout_p:
        # The mask hashes the first word plus the sequence, and the second plus the head. So it is that of one process.
        seed = dispatch.new_seed(local.q)
        local = local._replace(dropout_seed=torch.stack((seed[0] + split.first[0], seed[1] + split.first[1])))
    if mods is not None:
        bias = None if mods.bias is None else split.broadcast_local(mods.bias)
        grid = None if mods.grid is None else mods.grid._replace(kinds=split.broadcast_local(mods.grid.kinds))
        if (blocks := mods.blocks) is not None:
            blocks = blocks._replace(indices=split.local(blocks.indices, _axes_of_blocks(blocks.indices)))
            block_indices.check_distinct(local, blocks)
        mods = UserMods(bias, split.shifted(mods.mask_mod), split.shifted(mods.score_mod), grid, blocks)
    if mods is None or mods.score_mod is None:
        result = run_locally(Call(local, mods, new), variant)
    else:
        result = _run_with_shared_tensors(split, Call(local, mods, new), variant)
    out_axes, lse_axes = ((None, 1), (None, 0)) if problem.is_packed else (_TOKENS, (0, 1))
    if isinstance(result, tuple):
        return split.whole(result[0], out_axes), *(split.whole(by_row, lse_axes) for by_row in result[1:])
    return split.whole(result, out_axes)


def _axes_of_blocks(indices: Tensor) -> Axes:
    has_batch = indices.ndim == 4 and indices.shape[0] != 1
    return 0 if has_batch else None, None if indices.shape[-2] == 1 else indices.ndim - 2


@torch.compiler.disable(reason="the ranks sum the gradients of what a score_mod reads, which Dynamo cannot see")
def _run_with_shared_tensors(split: _Split, call: Call, variant: str | None) -> Any:
    problem = dispatch.with_traced(call.problem, call.mods, variant)
    if (mods := problem.mods) is not None:
        assert call.mods is not None
        if mods.opaque is not None and mods.opaque.learned:
            raise Unsupported(f"{mods.opaque.reason}, and so its tensors get no gradients beside DTensors")
        tensors = tuple(x if x is call.mods.bias else split.local(x, (None, None)) for x in mods.tensors)
        problem = problem._replace(mods=mods._replace(tensors=tensors))
    return dispatch.execute(problem, variant, call.new)
