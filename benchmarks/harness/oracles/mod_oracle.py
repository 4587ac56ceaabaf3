"""What `mask_mod`, `score_mod`, `block_mask`, `bias` and chosen keys or blocks mean, for the other oracles.

Mods are never traced. They are called on whole tensors of indices, so each must work element by element.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map


class Origin(NamedTuple):
    """The indices that mods get for the first sequence, head, query and key, where these are cut from a larger call."""

    batch: int = 0
    head: int = 0
    query: int = 0
    key: int = 0


class Pairs(NamedTuple):
    """int32 indices that broadcast to `[batch, heads, rows, keys]`."""

    b: Tensor
    h: Tensor
    q_idx: Tensor
    kv_idx: Tensor
    row: Tensor  # the query's own index, by which a bias is read


class Mods(NamedTuple):
    mask_mod: Callable[..., Tensor] | None = None
    score_mod: Callable[..., Tensor] | None = None
    block_mask: Any = None
    bias: Tensor | None = None
    origin: Origin = Origin()
    # [batch, seq_q, kv_heads or 1, n], cut like the queries and the KV heads. Its entries are values of kv_idx.
    key_indices: Tensor | None = None
    # [batch or 1, query blocks, lists, n], with the whole batch, and cut like the heads.
    block_indices: Tensor | None = None
    block_size: tuple[int, int] = (128, 128)

    @property
    def changes_scores(self) -> bool:
        return self.score_mod is not None or (self.bias is not None and self.bias.is_floating_point())

    def pairs(self, sequences: range, heads: int, rows: Tensor, seq_k: int) -> Pairs:
        def count(first: int, length: int) -> Tensor:
            return torch.arange(first, first + length, dtype=torch.int32, device=rows.device)

        b = count(self.origin.batch + sequences.start, len(sequences))[:, None, None, None]
        h, row = count(self.origin.head, heads)[:, None, None], rows.int()[:, None]
        return Pairs(b, h, row + self.origin.query, count(self.origin.key, seq_k), row)

    def hide(self, hidden: Tensor, pairs: Pairs) -> Tensor:
        if self.mask_mod is not None:
            hidden = hidden | _refused(self.mask_mod, pairs)
        if self.block_mask is not None:
            hidden = hidden | _hidden_by_blocks(self.block_mask, pairs)
        if self.bias is not None and not self.bias.is_floating_point():
            hidden = hidden | ~_entries(self.bias, pairs)
        if self.key_indices is not None:
            hidden = hidden | ~_is_chosen(self.key_indices, pairs, self.origin)
        if self.block_indices is not None:
            hidden = hidden | ~_is_in_chosen_block(self.block_indices, *self.block_size, pairs)
        return hidden

    def logits(self, scores: Tensor, hidden: Tensor, pairs: Pairs) -> Tensor:
        """In float32 at least, and -inf where hidden. The mod never meets a hidden pair, whatever it would return."""
        seen = ~hidden.expand_as(scores)
        pairs = Pairs(*(index.expand_as(seen).flatten()[seen.flatten()] for index in pairs))
        values = scores.flatten()[seen.flatten()].to(dtype := torch.promote_types(scores.dtype, torch.float32))
        logits = values
        if self.bias is not None and self.bias.is_floating_point():
            logits = logits + _entries(self.bias, pairs).to(dtype)
        if self.score_mod is not None:
            logits = self.score_mod(logits, *pairs[:4])
        # A mod may ignore the score, and autograd must still reach it.
        logits = torch.where(torch.ones_like(values, dtype=torch.bool), logits, values).to(dtype)
        return values.new_full((seen.numel(),), -math.inf).masked_scatter(seen.flatten(), logits).view_as(scores)

    def slopes(self, scores: Tensor, hidden: Tensor, pairs: Pairs) -> Tensor:
        """How many times an error in each score shows in its logit."""
        with torch.enable_grad():
            scores = scores.detach().requires_grad_()
            logits = self.logits(scores, hidden, pairs)
            return torch.autograd.grad(logits, scores, torch.ones_like(logits))[0].abs().nan_to_num(nan=0)


def split_options(options: dict[str, Any]) -> tuple[Mods, dict[str, Any]]:
    others = {name: value for name, value in options.items() if name not in Mods._fields}
    return Mods(**{name: value for name, value in options.items() if name in Mods._fields}), others


def standing_in(tensors: Sequence[Tensor], stand_ins: Sequence[Tensor]) -> contextlib.AbstractContextManager[Any]:
    """Within it, PyTorch reads a stand-in wherever it is given one of `tensors`: a closure cannot be handed others."""
    return _StandIns(dict(zip(map(id, tensors), stand_ins, strict=True))) if tensors else contextlib.nullcontext()


class _StandIns(TorchFunctionMode):
    def __init__(self, by_id: dict[int, Tensor]) -> None:
        super().__init__()
        self._by_id = by_id

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(lambda value: self._by_id.get(id(value), value), (args, kwargs or {}))
        return func(*args, **kwargs)


def _refused(mask_mod: Callable[..., Tensor], pairs: Pairs) -> Tensor:
    return ~torch.as_tensor(mask_mod(*pairs[:4]), device=pairs.b.device)


def _entries(bias: Tensor, pairs: Pairs) -> Tensor:
    return _broadcast_read(bias[(None,) * (4 - bias.ndim)], pairs.b, pairs.h, pairs.row, pairs.kv_idx)


def _broadcast_read(tensor: Tensor, *indices: Tensor) -> Tensor:
    return tensor[tuple(index * (size > 1) for index, size in zip(indices, tensor.shape, strict=True))]


def _is_chosen(key_indices: Tensor, pairs: Pairs, origin: Origin) -> Tensor:
    """The whole mask, which the package never makes."""
    lists = key_indices[pairs.b.view(-1, 1) - origin.batch, pairs.row.flatten()].transpose(1, 2).long() - origin.key
    keys = len(pairs.kv_idx)
    # The last column takes the padding.
    columns = lists.where((lists >= 0) & (lists < keys), keys)
    chosen = lists.new_zeros((*lists.shape[:3], keys + 1), dtype=torch.bool).scatter_(3, columns, True)[..., :keys]
    return chosen if chosen.shape[1] == 1 else chosen.repeat_interleave(len(pairs.h) // chosen.shape[1], 1)


def _is_in_chosen_block(block_indices: Tensor, rows: int, keys: int, pairs: Pairs) -> Tensor:
    """Each block is compared with each entry, where the package scatters the entries."""
    lists = block_indices[pairs.b.flatten() * (len(block_indices) > 1)][:, pairs.row.flatten() // rows].transpose(1, 2)
    blocks, of_key = (pairs.kv_idx // keys).unique(return_inverse=True)
    chosen = (lists[..., None] == blocks).any(3)[..., of_key]
    return chosen if chosen.shape[1] == 1 else chosen.repeat_interleave(len(pairs.h) // chosen.shape[1], 1)


def _hidden_by_blocks(block_mask: Any, pairs: Pairs) -> Tensor:
    """As in compiled FlexAttention: the lists decide, and leave only partial blocks to the function."""
    rows, keys = block_mask.BLOCK_SIZE
    columns = -(-block_mask.seq_lengths[1] // keys)

    def is_listed(counts: Tensor, indices: Tensor) -> Tensor:
        in_use = torch.arange(indices.shape[-1], device=counts.device) < counts[..., None]
        # The last column takes the entries that are not in use.
        grid = in_use.new_zeros((*counts.shape, columns + 1)).scatter_(-1, indices.long().where(in_use, columns), True)
        return _broadcast_read(
            grid[(None,) * (4 - grid.ndim)], pairs.b, pairs.h, pairs.q_idx // rows, pairs.kv_idx // keys
        )

    seen = is_listed(block_mask.kv_num_blocks, block_mask.kv_indices) & ~_refused(block_mask.mask_mod, pairs)
    if block_mask.full_kv_num_blocks is not None:
        seen = seen | is_listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)
    return ~seen
