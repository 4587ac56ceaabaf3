"""Runs a mod that has no Program under vmap, finds what it reads, and notices if it changes."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attnkern._torch import TorchDispatchMode, is_mapped, pytree
from attnkern.mods.ir.traced import DirectIndex
from attnkern.mods.trace.modes import InsideMod


def mapped(mod: Callable[..., Any], *inputs: Tensor) -> Tensor:
    """The inputs have equally many axes, and broadcast. What depends on few of them is computed at that size."""
    if inputs[0].ndim == 0:
        with InsideMod(torch.empty((), device=inputs[0].device)):
            result = mod(*inputs)
        return result if isinstance(result, Tensor) else torch.full((), result, device=inputs[0].device)
    varies = [bool(x.shape[0] != 1) for x in inputs]
    if not any(varies):
        varies[0] = True
    inner = [x if maps else x[0] for x, maps in zip(inputs, varies, strict=True)]
    in_dims = tuple(0 if maps else None for maps in varies)
    return torch.vmap(lambda *each: mapped(mod, *each), in_dims)(*inner)


class Watch(TorchFunctionMode):
    """Notes the tensors that come from outside, and puts stand-ins in the place of some."""

    def __init__(self, originals: Sequence[Tensor] = (), stand_ins: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self._stand_ins = {id(original): stand_in for original, stand_in in zip(originals, stand_ins, strict=True)}
        # By id. Holding them keeps an id from being used again.
        self._made: dict[int, Tensor] = {}
        self.read: dict[int, Tensor] = {}
        self.indexed: list[DirectIndex] = []
        self._indices: dict[int, str] = {}

    def around(self, mod: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*inputs: Tensor) -> Any:
            self._indices = dict(zip(map(id, inputs[-4:]), ("b", "h", "q_idx", "kv_idx"), strict=True))
            with self:
                return mod(*inputs)

        return watched

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(Tensor, self._seen, (args, kwargs or {}))
        result = func(*args, **kwargs)
        if func is Tensor.__getitem__:
            self._note_indices(args[0].shape, args[1] if isinstance(args[1], tuple) else (args[1],))
        elif func in (Tensor.long, Tensor.int) and id(args[0]) in self._indices:
            self._indices[id(result)] = self._indices[id(args[0])]
        if not self._stand_ins:
            made = [x for x in pytree.tree_leaves(result) if isinstance(x, Tensor) and id(x) not in self.read]
            self._made.update((id(x), x) for x in made)
        return result

    def _note_indices(self, shape: Sequence[int], key: tuple[Any, ...]) -> None:
        items, axis = [item for item in key if item is not None], 0
        for item in items:
            if id(item) in self._indices:
                self.indexed.append((shape, axis, self._indices[id(item)]))
            axis += len(shape) - len(items) + 1 if item is Ellipsis else 1

    def _seen(self, tensor: Tensor) -> Tensor:
        if not is_mapped(tensor) and id(tensor) not in self._made:
            self.read[id(tensor)] = tensor
        return self._stand_ins.get(id(tensor), tensor)


class _Outside:
    """A tensor that a mod reads. FSDP moves a parameter's memory, and a view may be made anew: neither is a change."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.address, self.layout = (
            tensor,
            tensor.data_ptr(),
            (tensor.shape, tensor.stride(), tensor.dtype),
        )

    def __eq__(self, other: Any) -> bool:
        is_alike = isinstance(other, _Outside) and self.layout == other.layout
        return is_alike and (self.tensor is other.tensor or self.address == other.address)


class _Log(TorchDispatchMode):
    """Writes down each operation with its numbers, and where each of its tensors came from."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.entries: list[Any] = []
        # Holding the tensors keeps an id from being used again.
        self._origins: dict[int, tuple[Any, Tensor]] = {id(x): (f"input {n}", x) for n, x in enumerate(inputs)}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A tensor that the mod builds from a list is a new one each time.
        is_literal = func is torch.ops.aten.lift_fresh.default
        leaves = [args[0].tolist()] if is_literal else pytree.tree_leaves((args, kwargs))
        given = [self._origin(x) if isinstance(x, Tensor) else repr(x) for x in leaves]
        result = func(*args, **kwargs or {})
        # Autograd detaches more or less often, as hooks come and go.
        if func is torch.ops.aten.detach.default:
            self._origins[id(result)] = given[0], result
        else:
            self.entries.append((func, given))
            made = enumerate(x for x in pytree.tree_leaves(result) if isinstance(x, Tensor))
            self._origins.update((id(x), ((len(self.entries), n), x)) for n, x in made)
        return result

    def _origin(self, tensor: Tensor) -> Any:
        return self._origins[id(tensor)][0] if id(tensor) in self._origins else _Outside(tensor)


def change_detector(name: str, mod: Callable[..., Any], inputs: Sequence[Tensor]) -> Callable[[], None]:
    """For a mod that could not be frozen. The result raises unless the mod, and its derivative, still do the same."""

    def log() -> list[Any]:
        own = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in inputs]
        # Hooks such as a checkpoint's must not count what this saves.
        unhooked = torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach(), lambda tensor: tensor)
        with torch.enable_grad(), torch.autocast(own[0].device.type, enabled=False), unhooked, _Log(own) as logged:
            result = mapped(mod, *own)
            if result.requires_grad and own[0].requires_grad:
                with contextlib.suppress(NotImplementedError):
                    torch.autograd.grad(result.sum(), own[0], allow_unused=True)
        return logged.entries

    before = log()

    def check() -> None:
        if log() != before:
            raise RuntimeError(
                f"{name} has changed since the forward pass, and the backward pass must call it again because it "
                "cannot be traced. Bind what it reads when you make it, as with functools.partial"
            )

    return check
