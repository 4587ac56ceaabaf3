"""attnkern as an attention implementation of Hugging Face's transformers, with the values of its eager attention.

When a model is built, `models` checks that it can use attnkern. Once in each forward pass, `masks.describe` turns the
model's mask into a `Mask`. In each layer, `layer.attend` hands that to the kernels.
"""

from typing import Any

__all__ = ["register"]

NAME = "attnkern"
_OLDEST = (5, 17)


def register() -> None:
    """Lets models take `attn_implementation="attnkern"`. Calling it again changes nothing.

    Raises:
        ImportError: transformers is missing or older than 5.17.
    """
    import transformers

    if release() < _OLDEST:
        raise ImportError(f"transformers is {transformers.__version__}; expected {_OLDEST[0]}.{_OLDEST[1]} or later")

    from attnkern.compat.huggingface import layer, masks, models, paged, paged_5_17

    transformers.AttentionInterface.register(NAME, layer.attend)
    # Without a mask function of the same name, every layer would get None for its mask, padded or not.
    transformers.AttentionMaskInterface.register(NAME, masks.describe)
    models.install_checks()
    (paged_5_17 if release() == (5, 17) else paged).install()


def release() -> tuple[int, ...]:
    import transformers

    return tuple(map(int, transformers.__version__.split(".")[:2]))


def is_ours(config: Any) -> bool:
    return getattr(config, "_attn_implementation", None) == NAME
