"""Stand-ins for the interfaces of other attention libraries. Each is a thin layer over the public functions."""

from typing import TYPE_CHECKING

from torch.nn.attention import register_flash_attention_impl

if TYPE_CHECKING:
    from attnkern.compat.switch import Switch

__all__ = ["activate"]


def activate(*, always: bool = False, invariant: bool = False) -> "Switch":
    """Sends other code's attention to attnkern, in every thread, until `remove()` or the end of a `with` block.

    That covers `scaled_dot_product_attention`, `nn.MultiheadAttention`, `flex_attention`, `varlen_attn`, and imports of
    `flash_attn` and `flash_attn_interface`. A call that no kernel takes goes to the function that was replaced. So
    does a kind of call that it runs faster, unless `always` is True.

    `invariant` also does `set_invariant(True)`. A call that cannot be invariant then raises `Unsupported`.
    """
    # `import attnkern` must not wait for the adapters.
    from attnkern.compat.switch import Switch

    return Switch(always=always, invariant=invariant)


register_flash_attention_impl("attnkern", register_fn=activate)
