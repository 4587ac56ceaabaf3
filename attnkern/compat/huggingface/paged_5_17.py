"""`generate_batch` in transformers 5.17, where a layer hands its attention function the whole cache.

That release runs it under an implementation of its own, "paged|NAME", for which a model makes no mask.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.generation.continuous_batching import cache as cache_module
from transformers.generation.continuous_batching import continuous_api, initialization

from attnkern import Unsupported
from attnkern.compat.huggingface import NAME, is_ours, layer, paged

_PAGED_NAME = f"paged|{NAME}"


def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **step: Any) -> tuple[Tensor, None]:
    """Does what later releases do before they call `layer.attend`."""
    if (cache := step.pop("cache", None)) is None:
        raise Unsupported(f'"{_PAGED_NAME}" has no mask, and runs only continuous batching. Stop its manager first')
    index = module.layer_idx
    window, offsets, longest = cache.sliding_windows[index], step["cu_seq_lens_k"], step["max_seqlen_k"]
    if isinstance(offsets, dict):
        kind = "full_attention" if window == 1 else "sliding_attention"
        offsets, longest = offsets[kind], longest[kind]
    step.update(cu_seq_lens_k=offsets, max_length_q=step["max_seqlen_q"], max_length_k=longest)
    step["sliding_window"] = None if window == 1 else window
    if step["block_table"] is None:
        rows = cache.update(key, value, index, step["read_index"], step["write_index"])
        key, value = (each[None].transpose(1, 2) for each in rows)
    else:
        group, place = cache.layer_index_to_group_indices[index]
        step["block_table"] = step["block_table"][group]
        for name, pools in (("k_cache", cache.key_cache), ("v_cache", cache.value_cache)):
            step[name] = pools[place].unflatten(0, (-1, cache.block_size))
    return layer.attend(module, query, key, value, *args, **step)


@functools.cache
def install() -> None:
    manager, names = continuous_api.ContinuousBatchingManager, vars(initialization)
    switch, ensure = manager.switch_to_cb_friendly_attn, names["ensure_decode_fast_path_is_available"]
    is_flash, create = names["is_flash_attention_requested"], manager._create_batch_processor

    @functools.wraps(switch)
    def switch_to_cb_friendly_attn(self: Any, model: Any) -> None:
        if is_ours(model.config):
            paged.check_needs_no_mask(model)
            model.set_attn_implementation(_PAGED_NAME)
            self._original_attn_impl = NAME
        switch(self, model)

    @functools.wraps(ensure)
    def ensure_decode_fast_path_is_available(config: Any, *args: Any, **kwargs: Any) -> None:
        # The cache itself gives up its table if a layer slides.
        if config._attn_implementation != _PAGED_NAME:
            ensure(config, *args, **kwargs)

    @functools.wraps(create)
    def create_batch_processor(self: Any) -> Any:
        processor = create(self)
        # It has queued the clearing of its inputs on this stream, and copies the first step's on another one.
        if self.model.device.type == "cuda":
            torch.cuda.current_stream(self.model.device).synchronize()
        return processor

    def needs_no_mask(config: Any, **kwargs: Any) -> bool:
        return config._attn_implementation == _PAGED_NAME or is_flash(config, **kwargs)

    AttentionInterface.register(_PAGED_NAME, attend)
    manager.switch_to_cb_friendly_attn = switch_to_cb_friendly_attn
    manager._create_batch_processor = create_batch_processor
    names["ensure_decode_fast_path_is_available"] = ensure_decode_fast_path_is_available
    # That turns on CUDA graphs, and leaves the masks' memory to the cache.
    names["is_flash_attention_requested"] = vars(cache_module)["is_flash_attention_requested"] = needs_no_mask
