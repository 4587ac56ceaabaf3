"""A tower's packed windows, or its images or sounds, in one call.

Such a layer calls attention once for each window, unless it is told that the implementation is FlashAttention. Then it
hands over its offsets. So it is told that, for the configs of these towers alone.
"""

import inspect
from typing import Any

from torch.nn import Module
from transformers.utils import generic

from attnkern.compat.huggingface import is_ours

_QUESTION = "is_flash_attention_requested"
_OF_THE_TEXT = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "attnkern_tokens")
_is_flash = generic.is_flash_attention_requested
_towers: set[type] = set()


def has_windows(layer: Module) -> bool:
    forward = inspect.unwrap(type(layer).forward)
    code = getattr(forward, "__code__", None)
    return code is not None and _QUESTION in code.co_names and "cu_seqlens" in code.co_varnames


def pack(layer: Module) -> None:
    _towers.add(type(layer.config))
    inspect.unwrap(type(layer).forward).__globals__[_QUESTION] = _takes_offsets
    # The tower then finds its longest window, once for all layers. Short windows have faster tiles.
    vars(generic)[_QUESTION] = _takes_offsets


def drop_texts_offsets(layer: Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """A model hands them to its towers too, where they would clash with the layer's own."""
    if not is_ours(layer.config):
        return None
    return args, {name: value for name, value in kwargs.items() if name not in _OF_THE_TEXT}


def _takes_offsets(config: Any = None, *args: Any, **kwargs: Any) -> bool:
    is_tower = type(config) in _towers and is_ours(config) and not (args or kwargs)
    return is_tower or _is_flash(config, *args, **kwargs)
