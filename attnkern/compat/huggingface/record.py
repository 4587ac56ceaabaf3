"""What a model carries from its mask function to its layers, where it expects a 4-D tensor."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attnkern import Unsupported
from attnkern._torch import pytree, was_written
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
    build: Callable[[], Tensor]
    keys: int | None = None  # The first so many: the rest of a static cache is empty
    causal: bool = False
    window: Window | None = None
    kept: Tensor | None = None  # bool, [batch, 1, 1, keys]
    mask_mod: MaskMod | None = None
    filled: Tensor | None = None  # [batch]. Given if `mask_mod` is just causal within so many keys
    spans: tuple[Tensor, Tensor] | None = None  # Given if `kept` hides only padding on the left: its end, and the keys'
    offsets: tuple[Tensor, Tensor] | None = None  # Given if those of a packed call can take the place of `kept`
    built: Tensor | None = None

    ndim = 4

    @property
    def hides_keys(self) -> bool:
        return self.causal or self.window is not None or self.kept is not None or self.mask_mod is not None

    @property
    def was_written(self) -> bool:
        """Whether the model has changed the tensor in place, so that the other fields no longer describe it."""
        return not torch.compiler.is_compiling() and self.built is not None and was_written(self.built)

    def dense(self) -> Tensor:
        if torch.compiler.is_compiling():
            # A checkpointed layer may not change the record.
            return self.build()
        if self.built is None:
            # An inference tensor does not count the writes to it.
            with torch.inference_mode(False):
                self.built = self.build()
        return self.built

    def contiguous(self) -> "Mask":
        return self

    def to(self, *args: Any, **kwargs: Any) -> "Mask | Tensor":
        """A model that is spread over several devices moves its mask to each."""
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if like.dtype == self.dtype and like.device == self.device:
            return self
        if like.dtype != self.dtype or self.mask_mod is not None or self.was_written:
            # The tensors in a closure cannot be moved.
            return self.dense().to(like)
        kept = None if self.kept is None else self.kept.to(like.device)
        spans, offsets = (pair and tuple(x.to(like.device) for x in pair) for pair in (self.spans, self.offsets))
        moved: dict[str, Any] = {"kept": kept, "spans": spans, "offsets": offsets}
        return replace(self, device=like.device, build=lambda: self.build().to(like), built=None, **moved)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = as_tensors((args, kwargs or {}))
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"attnkern's attention mask has no attribute {name!r}")
        return getattr(self._writable() if name.endswith("_") else self.dense(), name)

    def __setitem__(self, index: Any, value: Any) -> None:
        self._writable()[index] = value

    def _writable(self) -> Tensor:
        if torch.compiler.is_compiling():
            raise Unsupported("attnkern's attention mask cannot be changed in place under torch.compile: clone it")
        return self.dense()


def as_tensors(arguments: Any) -> Any:
    return pytree.tree_map_only(Mask, lambda mask: mask.dense(), arguments)


def _on_dense(name: str) -> Callable[..., Any]:
    return lambda mask, *others: getattr(mask.dense(), name)(*others)


# Python looks for operators on the class, without asking `__getattr__`.
for _name in "getitem add radd sub rsub mul rmul truediv neg eq ne lt le gt ge".split():  # noqa: SIM905
    setattr(Mask, f"__{_name}__", _on_dense(f"__{_name}__"))
