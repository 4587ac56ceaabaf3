"""What a model carries from its mask function to its layers, where it expects a 4-D tensor."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from attnkern.api.validation.options import Window
from attnkern.mods.ir.traced import MaskMod


@dataclass(eq=False)
class Mask:
    """A key is seen if `keys`, `causal`, `window`, `kept` and `mask_mod` all allow it.

    Some models compute with their mask, or attend by themselves. To them this is the additive tensor that eager
    attention would get, which is built only then.
    """

    shape: torch.Size  # [batch, 1, seq_q, seq_k]
    dtype: torch.dtype
    device: torch.device
    dense: Callable[[], Tensor]
    keys: int | None = None  # The first so many: the rest of a static cache is empty
    causal: bool = False
    window: Window | None = None
    kept: Tensor | None = None  # bool, [batch, 1, 1, keys]
    mask_mod: MaskMod | None = None
    filled: Tensor | None = None  # [batch]. Given if `mask_mod` is just causal within so many keys

    ndim = 4

    @property
    def hides_keys(self) -> bool:
        return self.causal or self.window is not None or self.kept is not None or self.mask_mod is not None

    def contiguous(self) -> "Mask":
        return self

    def to(self, *args: Any, **kwargs: Any) -> "Mask | Tensor":
        """A model that is spread over several devices moves its mask to each."""
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if like.dtype == self.dtype and like.device == self.device:
            return self
        if like.dtype != self.dtype or self.mask_mod is not None:
            # The tensors in a closure cannot be moved.
            return self.dense().to(like)
        kept = None if self.kept is None else self.kept.to(like.device)
        return replace(self, device=like.device, kept=kept, dense=lambda: self.dense().to(like))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Mask, lambda mask: mask.dense(), (args, kwargs or {}))
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # A change in place would be made to a temporary, and lost.
        if name.startswith("_") or name.endswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"attnkern's attention mask has no attribute {name!r}")
        return getattr(self.dense(), name)


def _on_dense(name: str) -> Callable[..., Any]:
    return lambda mask, *others: getattr(mask.dense(), name)(*others)


# Python looks for operators on the class, without asking `__getattr__`.
for _name in "getitem add radd sub rsub mul rmul truediv neg eq ne lt le gt ge".split():  # noqa: SIM905
    setattr(Mask, f"__{_name}__", _on_dense(f"__{_name}__"))
