"""What PyTorch must do differently while a mod runs, be it on proxies, under vmap or in Dynamo."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.overrides import TorchFunctionMode

from attnkern.mods.ir.program import inside

_FROM_NUMBERS = (torch.tensor, torch.as_tensor, torch.scalar_tensor)
_FROM_SHAPES = (torch.full, torch.zeros, torch.ones)
_RANDOM = (torch.rand, torch.randn, torch.randint, torch.normal, torch.bernoulli)


def index(tensor: Tensor, key: tuple[Any, ...]) -> Tensor:
    """`tensor[key]`. PyTorch would read an index without axes on the host; this keeps it a tensor, and in bounds."""
    if isinstance(tensor, Proxy) or any(isinstance(item, Proxy | list) for item in key):
        return tensor[key]
    if not all(_is_scalar_index(item) for item in key if isinstance(item, Tensor)):
        return tensor[key]
    spare = tensor.ndim - sum(item is not None and item is not Ellipsis for item in key)
    rest = tensor[tuple(slice(None) if isinstance(item, Tensor) else item for item in key)]
    indices: list[Tensor | None] = []
    for item in key:
        if isinstance(item, Tensor):
            indices += inside([item], [rest.shape[len(indices)]])
        elif item is None or item is Ellipsis or isinstance(item, slice):
            indices += [None] * (spare if item is Ellipsis else 1)
    return torch.ops.aten.index(rest, indices)


def _is_scalar_index(item: Any) -> bool:
    return isinstance(item, Tensor) and item.ndim == 0 and item.dtype in (torch.int32, torch.int64)


class InsideMod(TorchFunctionMode):
    """Makes constants from `anchor`, so that none is copied to a device. Those of a proxy are part of the tape."""

    def __init__(self, anchor: Any, index: Callable[[Tensor, tuple[Any, ...]], Tensor] = index) -> None:
        super().__init__()
        self.anchor, self.index = anchor, index

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _RANDOM:
            # A trace would hold one draw, and give it to every pair.
            raise ValueError("a mod cannot draw random numbers")
        if func is Tensor.__getitem__:
            key = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(_is_scalar_index(item) for item in key):
                return self.index(args[0], key)
        elif func in _FROM_NUMBERS and len(args) == 1:
            if isinstance(args[0], Proxy):
                same = args[0].detach() if func is torch.tensor else args[0]
                return same if kwargs.get("dtype") is None else same.to(kwargs["dtype"])
            if isinstance(args[0], int | float):
                return self._constant(args[0], func is torch.scalar_tensor, kwargs)
        elif func in _FROM_SHAPES and args and isinstance(args[0], tuple | list) and len(args[0]) == 0:
            if func is torch.full:
                return self._constant(args[1] if len(args) > 1 else kwargs["fill_value"], False, kwargs)
            return self._constant(1 if func is torch.ones else 0, True, kwargs)
        return func(*args, **kwargs)

    def _constant(self, number: Any, is_float: bool, kwargs: dict[str, Any]) -> Any:
        dtype = kwargs.get("dtype")
        if dtype is None and (is_float or isinstance(number, float)):
            dtype = torch.get_default_dtype()
        elif dtype is None:
            dtype = torch.bool if isinstance(number, bool) else torch.int64
        return self.anchor.new_full((), number, dtype=dtype)
