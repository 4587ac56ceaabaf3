"""The function that each attention layer of a model calls."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from attnkern.api.attention import attention
from attnkern.api.kvcache import kvcache_attention
from attnkern.api.validation.options import Options, Window
from attnkern.backend import Unsupported
from attnkern.compat.huggingface.packing import also_kept, attend_packed
from attnkern.compat.huggingface.record import Mask
from attnkern.semantics.dtypes import autocast_input

# Models hand their layers every keyword that they were called with, so most unknown ones are not about attention.
_REFUSED = {
    "output_attentions": "the weights are never stored",
    "head_mask": "it scales the weights, which are never stored",
    "indices": "it picks keys for each query",
    "block_indices": "it picks blocks of keys for each query",
    "sinks": "it holds a sink for each query, where s_aux holds one for each head",
    "block_table": "it belongs to the paged cache of continuous batching",
}


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | BlockMask | None = None,
    dropout: float = 0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    deterministic: bool | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """From `[batch, heads, seq, dim]` tensors to `[batch, seq_q, heads, dim_v]`, and None for the weights.

    A mask says all there is to say of which keys are seen, as in eager attention. `is_causal` and `sliding_window`
    count only without one.
    """
    for name, reason in _REFUSED.items():
        if keywords.get(name) is not None and keywords[name] is not False:
            raise Unsupported(f'attnkern cannot honour {name}: {reason}. Use attn_implementation="eager"')
    if position_bias is not None and not isinstance(position_bias, Tensor):
        raise TypeError(f"position_bias is a {type(position_bias).__name__}; expected a torch.Tensor")
    q, k, v = (autocast_input(tensor).transpose(1, 2) for tensor in (query, key, value))
    if q.shape[0] == 1 and k.shape[0] != 1:
        # Learned queries serve the whole batch.
        q = q.expand(k.shape[0], -1, -1, -1)

    options: Options
    filled = None
    if isinstance(attention_mask, Mask):
        _check_lengths(attention_mask, q, k)
        if (keys := attention_mask.keys) is not None:
            k, v = k[:, :keys], v[:, :keys]
            position_bias = None if position_bias is None else position_bias[..., :keys]
        options, filled = _from_record(attention_mask, position_bias), attention_mask.filled
    elif attention_mask is None:
        causal = bool(getattr(module, "is_causal", False) if is_causal is None else is_causal)
        options = {"causal": causal, "window": _window(sliding_window), "bias": position_bias}
    elif isinstance(attention_mask, BlockMask):
        options = {"block_mask": attention_mask, "bias": position_bias}
    else:
        options = {"bias": _from_tensor(attention_mask, position_bias)}
    options.update(
        {
            "scale": scaling,
            "softcap": softcap,
            "sinks": s_aux,
            "dropout_p": dropout,
            "deterministic": bool(deterministic),
        }
    )

    if keywords.get("cu_seq_lens_q") is not None or keywords.get("cu_seq_lens_k") is not None:
        return attend_packed(q, k, v, options, keywords), None
    if filled is not None and position_bias is None and not dropout and not torch.is_grad_enabled():
        # The work is then shared out by the tokens in the cache, and not by its capacity.
        options.update({"causal": True, "mask_mod": None})
        return kvcache_attention(q, k, v, filled, **options), None
    return attention(q, k, v, **options), None


def _check_lengths(mask: Mask, q: Tensor, k: Tensor) -> None:
    _, _, seq_q, seq_k = mask.shape
    if mask.hides_keys and (seq_k != k.shape[1] or (seq_q != 1 and seq_q != q.shape[1])):
        raise ValueError(f"attention_mask was made for lengths {(seq_q, seq_k)}; expected {(q.shape[1], k.shape[1])}")


def _from_record(mask: Mask, position_bias: Tensor | None) -> Options:
    bias, mask_mod = mask.kept, mask.mask_mod
    if position_bias is not None:
        bias, mask_mod = position_bias, mask_mod if mask.kept is None else also_kept(mask_mod, mask.kept)
    return {"causal": mask.causal, "window": mask.window, "bias": bias, "mask_mod": mask_mod}


def _from_tensor(mask: Tensor, position_bias: Tensor | None) -> Tensor:
    if not isinstance(mask, Tensor):
        raise TypeError(f"attention_mask is a {type(mask).__name__}; expected a torch.Tensor, a BlockMask or None")
    if not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise TypeError(f"attention_mask has dtype {mask.dtype}; expected torch.bool, or floats to add to the scores")
    if position_bias is not None:
        mask = position_bias + mask if mask.is_floating_point() else torch.where(mask, position_bias, -torch.inf)
    return mask[(None,) * (4 - mask.ndim)]


def _window(sliding_window: int | tuple[int, int] | None) -> Window | None:
    """A single size counts the query's own key. A pair is FlashAttention's, where -1 leaves a side open."""
    if sliding_window is None:
        return None
    left, right = (sliding_window - 1,) * 2 if isinstance(sliding_window, int) else sliding_window
    return None if left < 0 else left, None if right < 0 else right
