"""Records what a mod does to torch.fx proxies.

A mod is recorded at every call, which is what keeps it from going stale. So the record is a tuple that is quick to make
and to hash, where an fx Graph would take a millisecond.
"""

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.fx.proxy import Proxy, TracerBase

from attnkern._torch import OPERATORS, is_forward_grad_enabled
from attnkern.mods.ir.program import INPUTS

# An int is an earlier value, counted from the INPUTS. Anything else is a tuple that starts with its kind.
Argument = Any
# The function or the method's name, its arguments, and its keywords as pairs.
Entry = tuple[Callable[..., Any] | str, tuple[Argument, ...], tuple[tuple[str, Argument], ...]]

# Each augmented assignment, and the operator that leaves its operands as they are.
_AUGMENTED = {
    f"__i{name}__": f"__{name}__"
    for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
}
# attention-gym's op for the tanh instruction, which the kernels use anyway. Its Function only adds tanh's derivative.
_APPROXIMATE_TANH = "approx.tanh"


class Untraceable(Exception):
    def __init__(self, operation: str) -> None:
        super().__init__(f"a mod uses {operation}, which cannot be traced")
        self.operation = operation


class TensorType(NamedTuple):
    """All that a Program knows of a captured tensor."""

    dtype: torch.dtype
    axes: int
    is_single: bool


class Symbol(Proxy):
    """Stands for a tensor without axes. Its `node` is its position on the tape."""

    node: Any
    tracer: "Tracer"
    # A NumPy number on the left of an operator then leaves it to this, and does not take it for an array.
    __array_ufunc__ = None

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A method of a real tensor arrives as a function. Its name tells whether it works in place.
        is_method = getattr(Tensor, getattr(function, "__name__", ""), None) is function
        tracer = _tracer_of((*args, *kwargs.values()))
        return tracer.create_proxy("", function.__name__ if is_method else function, args, kwargs)

    @property
    def dtype(self) -> torch.dtype:
        return self.tracer.dtype_of(self)

    @property
    def device(self) -> torch.device:
        return self.tracer.like.device

    @property
    def shape(self) -> torch.Size:
        self.tracer.dtype_of(self)
        return torch.Size()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return self.ndim

    def size(self) -> torch.Size:
        return self.shape

    def __repr__(self) -> str:
        return f"Symbol({self.node})"


def _augmented(name: str) -> Callable[[Symbol, Any], Any]:
    return lambda symbol, other: symbol.tracer.create_proxy("", name, (symbol, other), {})


for _name in _AUGMENTED:
    setattr(Symbol, _name, _augmented(_name))


class Tracer(TracerBase):
    """`like` gives the device. `tensors` is the call's list of captured tensors, to which this adds."""

    def __init__(self, like: Tensor, tensors: list[Tensor], dtype_of: Callable[["Tracer", int], torch.dtype]) -> None:
        self.like, self.tensors, self._dtype_of = like, tensors, dtype_of
        self.tape: list[Entry] = []
        self.symbols: dict[int, torch.SymInt] = {}  # by the slots of the tensors that hold them
        self._tracks_gradients = torch.is_grad_enabled()

    def new_inputs(self) -> list[Symbol]:
        """They are not kept: a cycle would hold the call's tensors until the next garbage collection."""
        return [Symbol(position, self) for position in range(len(INPUTS))]  # type: ignore[arg-type]

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, *unused: Any, **named: Any) -> Any:
        is_in_place = type(target) is str and target[-1] == "_" and target[-2] != "_"
        if is_in_place and not hasattr(Tensor, target := target[:-1]):
            raise Untraceable(f"{target}_")
        if type(target) is str and target in _AUGMENTED:
            is_in_place, target = True, _AUGMENTED[target]
        if is_tanh := isinstance(target, OPERATORS) and name_of(target) == _APPROXIMATE_TANH:
            target = "tanh"
        keywords = tuple((name, self.encode(value)) for name, value in kwargs.items()) if kwargs else ()
        self.tape.append((target, tuple(map(self.encode, args)), keywords))
        if self._tracks_gradients and not torch.is_grad_enabled():
            if is_forward_grad_enabled():
                self.tape.append(("detach", (len(self.tape) + len(INPUTS) - 1,), ()))
            elif not is_tanh:
                raise Untraceable("a torch.autograd.Function")
        result = Symbol(len(self.tape) + len(INPUTS) - 1, self)  # type: ignore[arg-type]
        if (is_in_place or (keywords and kwargs.get("inplace"))) and isinstance(args[0], Symbol):
            args[0].node = result.node
        return result

    def encode(self, value: Any) -> Argument:
        kind = type(value)
        if kind is Symbol and value.tracer is self:
            return value.node
        if kind is int or kind is bool:
            return kind, value
        if kind is float:
            return float, value.hex()  # 0.0 and -0.0 are equal, and NaN equals nothing
        if isinstance(value, Tensor):
            return Tensor, self._slot(value)
        if isinstance(value, tuple | list):
            return list if kind is list else tuple, *map(self.encode, value)
        if kind is slice:
            return slice, *map(self.encode, (value.start, value.stop, value.step))
        if isinstance(value, torch.SymInt):
            slot = self._slot(self.like.new_full((), value, dtype=torch.int64))  # type: ignore[arg-type]
            self.symbols[slot] = value
            return torch.SymInt, slot
        if isinstance(value, numbers.Real | torch.SymFloat | torch.SymBool):
            plain: Any = (
                int if isinstance(value, numbers.Integral) else bool if isinstance(value, torch.SymBool) else float
            )
            return self.encode(plain(value))
        if isinstance(value, Proxy):
            raise Untraceable(f"the attribute {value.attr}" if "attr" in vars(value) else "a value of another call")
        return object, value

    def dtype_of(self, symbol: Symbol) -> torch.dtype:
        return self._dtype_of(self, symbol.node)

    def tensor_types(self) -> tuple[TensorType, ...]:
        # A symbolic size is never 1, and asking would add a guard.
        return tuple(TensorType(x.dtype, x.ndim, type(size := x.numel()) is int and size == 1) for x in self.tensors)

    def to_bool(self, obj: Proxy) -> NoReturn:
        raise Untraceable("Python control flow")

    def _slot(self, tensor: Tensor) -> int:
        for slot, known in enumerate(self.tensors):
            if known is tensor:
                return slot
        self.tensors.append(tensor)
        return len(self.tensors) - 1


def _tracer_of(values: Sequence[Any]) -> Any:
    for value in values:
        if isinstance(value, Proxy):
            return value.tracer
        if isinstance(value, tuple | list) and (tracer := _tracer_of(value)) is not None:
            return tracer
    return None


def decode(argument: Argument, values: Sequence[Any], captured: Callable[[type, int], Any]) -> Any:
    """`captured(kind, slot)` gives what stands for a Tensor or a SymInt."""
    if type(argument) is int:
        return values[argument]
    kind, parts = argument[0], argument[1:]
    if kind is Tensor or kind is torch.SymInt:
        return captured(kind, parts[0])
    if kind is tuple or kind is list or kind is slice:
        items = [decode(part, values, captured) for part in parts]
        return slice(*items) if kind is slice else kind(items)
    return float.fromhex(parts[0]) if kind is float else parts[0]


def name_of(target: Callable[..., Any] | str) -> str:
    """One name for an operator, a method and a function. What is not PyTorch's own keeps its prefix."""
    if isinstance(target, str):
        return target.strip("_")
    if isinstance(target, OPERATORS):
        return ".".join(str(target).split(".")[:2]).removeprefix("aten.")
    name, module = getattr(target, "__name__", repr(target)), getattr(target, "__module__", None) or "torch"
    is_known = getattr(operator, name, None) is target or module.split(".")[0] == "torch"
    return name.strip("_").removeprefix("special_") if is_known else f"{module}.{name}"


def replayed(tape: tuple[Entry, ...], result: Argument, tensors: Sequence[Any], first: int) -> Callable[..., Tensor]:
    """The mod as it was when recorded, whatever becomes of its closure. It takes the INPUTS from number `first`."""

    def captured(kind: type, slot: int) -> Tensor:
        return tensors[slot]

    def replay(*inputs: Tensor) -> Tensor:
        values: list[Any] = [*[None] * first, *inputs, None]
        for target, arguments, keywords in tape:
            args = [decode(argument, values, captured) for argument in arguments]
            kwargs = {name: decode(argument, values, captured) for name, argument in keywords}
            if isinstance(target, str):
                values.append(getattr(args[0], target)(*args[1:], **kwargs))
            else:
                values.append(target(*args, **kwargs))
        return decode(result, values, captured)

    # Flex tells a mask from a score function by the number of its parameters.
    if first:
        return lambda b, h, q_idx, kv_idx: replay(b, h, q_idx, kv_idx)
    return lambda score, b, h, q_idx, kv_idx: replay(score, b, h, q_idx, kv_idx)
