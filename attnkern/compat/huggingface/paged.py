"""`generate_batch`: a step of decoding reads and writes the paged cache in place, and any other step is packed.

transformers keeps that path for FlashAttention, by name. So three of the functions that decide it are wrapped.
"""

import functools
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation.continuous_batching import continuous_api, initialization

from attnkern import Unsupported, kvcache_attention
from attnkern.api.validation.options import Options
from attnkern.compat.huggingface import is_ours
from attnkern.compat.huggingface.packing import attend_packed


def attend(q: Tensor, k: Tensor, v: Tensor, options: Options, keywords: dict[str, Any]) -> Tensor:
    """On `[1, tokens, heads, dim]`. With a table, `k` and `v` are the new tokens, and otherwise every key."""
    if (table := keywords.get("block_table")) is None:
        return attend_packed(q, k, v, options, keywords)
    offsets = keywords["cu_seq_lens_q"]
    # The requests that pad the batch of a CUDA graph have neither queries nor keys.
    cached = torch.diff(keywords["cu_seq_lens_k"] - offsets)
    paging = {"page_table": table, "k_new": k[0], "v_new": v[0], "cu_seqlens_q": offsets, "max_seqlen_q": 1}
    arguments: dict[str, Any] = {**paging, **options}
    return kvcache_attention(q[0], keywords["k_cache"], keywords["v_cache"], cached, **arguments)[None]


@functools.cache
def install() -> None:
    manager, names = continuous_api.ContinuousBatchingManager, vars(initialization)
    switch = manager.switch_to_cb_friendly_attn

    @functools.wraps(switch)
    def switch_to_cb_friendly_attn(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if not is_ours(model.config):
            switch(self, model, *args, **kwargs)
        elif "ensure_block_table_is_available" in names:
            check_needs_no_mask(model)
        else:
            # From 5.18 to 5.26 the cache, and the way to reach it, changed several times.
            raise Unsupported(
                f"attnkern cannot run continuous batching with transformers {transformers.__version__}. "
                "Install 5.17, or 5.27 or later"
            )

    manager.switch_to_cb_friendly_attn = switch_to_cb_friendly_attn
    if "ensure_block_table_is_available" not in names:
        return
    ensure, is_flash = names["ensure_block_table_is_available"], names["is_flash_attention_requested"]

    @functools.wraps(ensure)
    def ensure_block_table_is_available(config: Any, cb_config: Any, *args: Any, **kwargs: Any) -> None:
        if not is_ours(config):
            ensure(config, cb_config, *args, **kwargs)
            return
        allocators = (names["ATTN_TYPE_TO_ALLOCATOR"][kind] for kind in names["group_layers_by_attn_type"](config))
        if not all(allocator.supports_block_table for allocator in allocators):
            cb_config.max_blocks_per_request = 0

    names["ensure_block_table_is_available"] = ensure_block_table_is_available
    # There it means that no mask is needed, which turns on CUDA graphs.
    names["is_flash_attention_requested"] = lambda config, **kwargs: is_ours(config) or is_flash(config, **kwargs)


def check_needs_no_mask(model: Any) -> None:
    if not model._supports_flash_attn:
        raise Unsupported(
            f"attnkern cannot run continuous batching for {type(model).__name__}, which needs its masks. "
            'Use attn_implementation="sdpa"'
        )
