"""The keys that a sparse layer selects for each query, as options of a call.

transformers' eager attention makes a mask of them, in which an entry outside the keys is padding and a repeat counts
once.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional

from attnkern import Unsupported
from attnkern.api.validation.options import Options
from attnkern.compat.huggingface.packing import also_kept
from attnkern.dispatch.chosen_blocks import gathering_pays

# What the keys in a block of `block_indices` are a multiple of.
_BLOCK_MULTIPLE = 64
TOKEN_COUNTS = "attnkern_token_counts"


def select_keys(options: Options, indices: Tensor, q: Tensor, k: Tensor) -> None:
    """`indices` is `[batch, seq_q, n]`. Where a model has expanded its latent keys, no two heads share a gather."""
    _, seq_q, heads, _ = q.shape
    if gathering_pays(indices.shape[-1], heads // k.shape[2], seq_q, k.shape[1]):
        options["key_indices"] = _distinct(indices)[:, :, None]
    else:
        _hide_all_but(options, _selected(indices[:, None], k.shape[1]))


def select_blocks(options: Options, module: Module, indices: Tensor, q: Tensor, k: Tensor) -> None:
    """`indices` is `[batch, groups of heads, seq_q, n]`."""
    if (size := block_size_of(module)) is None:
        raise Unsupported("attnkern cannot honour block_indices: the layer has no indexer.block_size")
    groups, heads, seq_k = indices.shape[1], q.shape[2], k.shape[1]
    if size % _BLOCK_MULTIPLE:
        seen = _selected(indices, -(-seq_k // size)).repeat_interleave(size, -1)[..., :seq_k]
        _hide_all_but(options, seen.repeat_interleave(heads // groups, 1))
        return
    lists = groups if groups == 1 else k.shape[2] if k.shape[2] % groups == 0 else heads
    blocks = _distinct(indices).transpose(1, 2)
    options["block_indices"] = blocks if lists == groups else blocks.repeat_interleave(lists // groups, 2)
    options["block_size"] = (1, size)


def block_size_of(module: Module) -> int | None:
    return getattr(getattr(module, "indexer", None), "block_size", None)


def pass_on_token_counts(module: Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """A hook. Later releases give such a layer running counts of tokens, and it then gives its attention no mask."""
    counts = kwargs.get("attention_mask")
    is_counts = isinstance(counts, Tensor) and counts.ndim == 2 and not counts.is_floating_point()
    return (args, {**kwargs, TOKEN_COUNTS: counts}) if is_counts else None


def from_token_counts(counts: Tensor, q: Tensor, k: Tensor) -> Options:
    """Causality and padding. The counts end at the last query, and start below 0 by a static cache's empty slots."""
    seq_q, start = q.shape[1], counts[:, :1]
    keys = torch.arange(k.shape[1], device=counts.device)
    kept = counts.diff().gather(1, (keys - start).clamp(max=counts.shape[1] - 2)) > 0
    first = (start + (counts.shape[1] - 1 - seq_q)).int()
    if seq_q == 1:
        return {"bias": (kept & (keys <= first))[:, None, None]}
    return {"bias": kept[:, None, None], "mask_mod": lambda b, h, q_idx, kv_idx: kv_idx <= first[b, 0] + q_idx}


def skip_hidden_blocks(options: Options) -> None:
    """Beside a sink, the lowest float gives a weight of 0 even in a row that has nothing else. So it hides its key."""
    bias = options.get("bias")
    if bias is not None and bias.is_floating_point() and options.get("block_mask") is None:
        _hide_all_but(options, ~(bias <= torch.finfo(bias.dtype).min))


def _hide_all_but(options: Options, kept: Tensor) -> None:
    bias = options.get("bias")
    if bias is None or not bias.is_floating_point():
        options["bias"] = kept if bias is None else bias & kept
    elif options.get("block_mask") is None:
        # Unlike a float bias, a mask lets blocks be skipped.
        options["mask_mod"] = also_kept(options.get("mask_mod"), kept)
    else:
        options["bias"] = torch.where(kept, bias, -torch.inf)


def _selected(indices: Tensor, count: int) -> Tensor:
    """`[..., n]` indices as `[..., count]` booleans."""
    places = torch.where((indices >= 0) & (indices < count), indices, count).long()
    return indices.new_zeros((*indices.shape[:-1], count + 1), dtype=torch.bool).scatter(-1, places, True)[..., :count]


def _distinct(indices: Tensor) -> Tensor:
    ordered = indices.sort().values
    return ordered.masked_fill(ordered == functional.pad(ordered, (1, 0), value=-1)[..., :-1], -1)
