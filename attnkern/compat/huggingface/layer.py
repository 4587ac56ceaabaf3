"""The function that each attention layer of a model calls."""

import inspect
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from attnkern import Unsupported, attention, dispatch, kvcache_attention
from attnkern.api import invariance
from attnkern.api.validation.options import Options, Window
from attnkern.compat.huggingface import paged, sparse
from attnkern.compat.huggingface.packing import also_kept, attend_packed, can_run_packed, keep_within_sequences
from attnkern.compat.huggingface.record import Mask
from attnkern.semantics.dtypes import autocast_input

# Models hand their layers every keyword that they were called with, so most unknown ones are not about attention.
_REFUSED = {
    "output_attentions": "the weights are never stored",
    "head_mask": "it scales the weights, which are never stored",
    "block_table": "it belongs to the paged cache of generate_batch",
}
# With up to so many, listing the blocks of a mask would cost more than it spares.
_FEW_QUERIES = 128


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
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    deterministic: bool | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """From `[batch, heads, seq, dim]` tensors to `[batch, seq_q, heads, dim_v]`, and None for the weights.

    As in eager attention, `is_causal` and `sliding_window` hide no key: that is left to the mask. `s_aux` holds a sink
    for each head, and `sinks` one for each query, as `[batch, heads, seq_q, 1]`.
    """
    is_batching = "write_index" in keywords
    for name, reason in (*_REFUSED.items(), *getattr(module, "attnkern_refused", {}).items()):
        if (
            keywords.get(name) is not None
            and keywords[name] is not False
            and not (is_batching and name == "block_table")
        ):
            raise refusal(name, reason)
    has_offsets = keywords.get("cu_seq_lens_q") is not None or keywords.get("cu_seq_lens_k") is not None
    is_inference = not (torch.is_grad_enabled() or dropout or deterministic or has_offsets or is_batching)
    has_no_extras = sinks is position_bias is indices is block_indices is None
    if is_inference and has_no_extras and isinstance(attention_mask, Mask) and _is_band(attention_mask, query, key):
        band = (attention_mask.keys, attention_mask.spans, attention_mask.causal, attention_mask.window)
        return _attend_to_band(query, key, value, *band, scaling, softcap, s_aux), None
    if position_bias is not None and not isinstance(position_bias, Tensor):
        raise TypeError(f"position_bias is a {type(position_bias).__name__}; expected a torch.Tensor")
    q, k, v = (autocast_input(tensor).transpose(1, 2) for tensor in (query, key, value))
    if q.shape[0] == 1 and k.shape[0] != 1:
        # Learned queries serve the whole batch.
        q = q.expand(k.shape[0], -1, -1, -1)

    options: Options
    if is_batching:
        if any(given is not None for given in (attention_mask, sinks, position_bias, indices, block_indices)):
            raise refusal("continuous batching", "the layer gives a mask, a bias or its own choice of keys")
        # Here there is no mask, and the layer's window counts.
        window = (sliding_window - 1, 0) if isinstance(sliding_window, int) else None
        if window is not None and invariance.is_on:
            raise refusal(
                "invariant=True", "continuous batching drops the keys left of a window, which moves the others"
            )
        options = {"causal": True, "window": window, "scale": scaling, "softcap": softcap, "sinks": s_aux}
        return paged.attend(q, k, v, options, keywords), None
    filled = unpadded = None
    if isinstance(attention_mask, Mask) and attention_mask.was_written:
        attention_mask = attention_mask.dense()
    if isinstance(attention_mask, Mask):
        _check_lengths(attention_mask, q, k)
        if (keys := attention_mask.keys) is not None:
            k, v = k[:, :keys], v[:, :keys]
            position_bias = None if position_bias is None else position_bias[..., :keys]
        options, filled = _from_record(attention_mask, position_bias), attention_mask.filled
        unpadded = attention_mask.offsets if has_no_extras and q.shape[:2] == k.shape[:2] else None
        can_be_packed = attention_mask.causal or attention_mask.mask_mod is not None or q.shape[1] == k.shape[1]
    elif attention_mask is None and block_indices is not None and sparse.TOKEN_COUNTS in keywords:
        options, can_be_packed = sparse.from_token_counts(keywords[sparse.TOKEN_COUNTS], q, k), q.shape[1] == k.shape[1]
    elif attention_mask is None:
        _warn_if_causal(module, is_causal, q)
        options = {"bias": position_bias}
        can_be_packed = hasattr(module, "attnkern_attends_to_text") and q.shape[1] == k.shape[1]
    else:
        options, can_be_packed = _from_users_mask(attention_mask, position_bias), q.shape[1] == k.shape[1]
    if indices is not None:
        sparse.select_keys(options, indices, q, k)
    elif s_aux is not None and q.shape[1] > _FEW_QUERIES and isinstance(attention_mask, Tensor):
        sparse.skip_hidden_blocks(options)
    if block_indices is not None:
        sparse.select_blocks(options, module, block_indices, q, k)
    options.update(
        {
            "scale": scaling,
            "softcap": softcap,
            "sinks": s_aux,
            # Some layers pass their rate in evaluation too.
            "dropout_p": dropout if module.training else 0,
            "deterministic": bool(deterministic),
        }
    )

    # The offsets count the text's tokens, but a model hands them to its vision tower and its cross-attention too.
    if has_offsets and can_be_packed and getattr(module, "attnkern_attends_to_text", True):
        tokens = q.shape[0] * q.shape[1]
        if keywords.get("attnkern_tokens", tokens) != tokens:
            raise refusal("cu_seq_lens_q", "the model adds to the tokens that the offsets count, or drops some")
        if sinks is None and can_run_packed(options):
            return attend_packed(q, k, v, options, keywords), None
        keep_within_sequences(q, k, options, keywords)
        filled = unpadded = None
    if unpadded is not None:
        lengths = dict.fromkeys(("max_length_q", "max_length_k"), q.shape[1])
        offsets = {"cu_seq_lens_q": unpadded[0], "cu_seq_lens_k": unpadded[1], **lengths}
        return attend_packed(q, k, v, options | {"bias": None}, offsets), None
    if sinks is not None:
        out, lse = attention(q, k, v, return_lse=True, **options)
        # A sink's share of the row's weight has no value.
        return (out * (lse[..., None] - sinks).sigmoid().transpose(1, 2)).to(out.dtype), None
    if filled is not None and position_bias is None and not options["dropout_p"] and not torch.is_grad_enabled():
        # The work is then shared out by the tokens in the cache, and not by its capacity.
        options.update({"causal": True, "mask_mod": None})
        return kvcache_attention(q, k, v, filled, **options), None
    return attention(q, k, v, **options), None


KEYWORDS = {*inspect.signature(attend).parameters, *_REFUSED}


def refusal(name: str, reason: str | None = None) -> Unsupported:
    return Unsupported(f'attnkern cannot honour {name}: {reason or _REFUSED[name]}. Use attn_implementation="eager"')


def _is_band(mask: Mask, query: Tensor, key: Tensor) -> bool:
    """Whether it fits these tensors, and needs no mod."""
    is_plain = mask.mask_mod is None and mask.built is None and (mask.kept is None or mask.spans is not None)
    (batch, _, seq_q, _), (key_batch, _, seq_k, _) = query.shape, key.shape
    return is_plain and batch == key_batch and mask.shape == (batch, 1, seq_q, seq_k)


@dispatch.replayed
def _attend_to_band(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: int | None,
    spans: tuple[Tensor, Tensor] | None,
    causal: bool,
    window: Window | None,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Every step of `generate` comes here, and is limited by the host. A replay does not even make the views."""
    q, k, v = (autocast_input(tensor).transpose(1, 2) for tensor in (query, key, value))
    if keys is not None:
        k, v = k[:, :keys], v[:, :keys]
    options: Options = {"causal": causal, "window": window, "scale": scale, "softcap": softcap, "sinks": sinks}
    if spans is None:
        return attention(q, k, v, **options)
    return kvcache_attention(q, k, v, spans[1], cache_leftpad=spans[0], **options)


def _warn_if_causal(module: torch.nn.Module, is_causal: bool | None, q: Tensor) -> None:
    claims_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    is_turned_off = not getattr(getattr(module, "config", None), "is_causal", True)
    if claims_causal and not is_turned_off and not torch.compiler.is_compiling() and q.shape[1] > 1:
        warnings.warn(
            f'{type(module).__name__} is marked causal but has no attention mask. As with "eager", and unlike "sdpa", '
            "every query sees every key. To hide later keys, pass it the result of create_causal_mask",
            stacklevel=3,
        )


def _check_lengths(mask: Mask, q: Tensor, k: Tensor) -> None:
    _, _, seq_q, seq_k = mask.shape
    if mask.hides_keys and (seq_k != k.shape[1] or (seq_q != 1 and seq_q != q.shape[1])):
        raise ValueError(f"attention_mask was made for lengths {(seq_q, seq_k)}; expected {(q.shape[1], k.shape[1])}")


def _from_record(mask: Mask, position_bias: Tensor | None) -> Options:
    bias, mask_mod = mask.kept, mask.mask_mod
    if position_bias is not None:
        bias, mask_mod = position_bias, mask_mod if mask.kept is None else also_kept(mask_mod, mask.kept)
    return {"causal": mask.causal, "window": mask.window, "bias": bias, "mask_mod": mask_mod}


def _from_users_mask(mask: Tensor | BlockMask, position_bias: Tensor | None) -> Options:
    if isinstance(mask, BlockMask):
        return {"block_mask": mask, "bias": position_bias}
    if not isinstance(mask, Tensor):
        raise TypeError(f"attention_mask is a {type(mask).__name__}; expected a torch.Tensor, a BlockMask or None")
    if not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise TypeError(f"attention_mask has dtype {mask.dtype}; expected torch.bool, or floats to add to the scores")
    if position_bias is not None:
        mask = position_bias + mask if mask.is_floating_point() else torch.where(mask, position_bias, -torch.inf)
    return {"bias": mask[(None,) * (4 - mask.ndim)]}
