"""Watches one call, and writes what it asks of PyTorch and Triton into a Script.

Anything unforeseen makes a recording invalid. Where a size varies, the call gets a `Size` in its place. If something
then depends on sizes in a way that cannot be followed, the recording holds only for the sizes of this call.
"""

import contextlib
import inspect
import math
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor
from torch.overrides import TorchFunctionMode

from attnkern._torch import allocator_for, without_function_mode
from attnkern.problem import ALIGNMENT
from attnkern.replay import layouts
from attnkern.replay.layouts import Layout
from attnkern.replay.script import ForSizes, Script, with_sizes_replaced
from attnkern.replay.signature import with_sizes_mapped
from attnkern.replay.sizes import Arithmetic, Size, pinned

_Result = TypeVar("_Result")
_Found = TypeVar("_Found", bound=tuple[Any, ...])

# A signature settles their answers, so a replay need not ask.
_QUESTIONS = {
    *("ndim", "layout", "is_nested", "data_ptr", "requires_grad"),
    *("dtype", "itemsize", "element_size", "device", "get_device", "is_cpu", "is_cuda", "is_floating_point"),
}
# So it does theirs, but for the sizes that vary.
_ABOUT_SIZES: Mapping[str, Callable[..., Any]] = {
    "shape": lambda layout: layout.shape,
    "stride": lambda layout, *axis: layout.strides[axis[0]] if axis else layout.strides,
    "numel": lambda layout: math.prod(layout.shape),
    "is_contiguous": lambda layout: layout.is_contiguous(),
}
# It also settles the shapes and strides of their results.
_VIEWS = {
    *("__getitem__", "as_strided", "expand", "squeeze", "transpose", "permute", "unflatten", "view", "detach"),
    "flatten",  # or a copy
}
_COPIES = {"contiguous", "to", "float"}  # or their tensor itself
_STEPS = {
    *_VIEWS,
    *_COPIES,
    *("new_empty", "new_full", "new_zeros", "zeros", "zero_", "randint"),
    *("copy_", "__setitem__", "sum", "mul_", "div_"),
}


class Recording(NamedTuple):
    for_sizes: ForSizes
    is_general: bool  # whether it may be asked about other sizes than it was made with


class _Recorder(TorchFunctionMode):
    def __init__(self, given: Sequence[Any], varying: Sequence[int]) -> None:
        super().__init__()
        self.has_own_steps = False
        self.arithmetic = Arithmetic()
        self.arithmetic.is_open = bool(varying)
        self._layouts: dict[int, Layout] = {}  # by the id of a tensor, which the script keeps alive

        def as_size(place: int, value: int) -> Any:
            return self.arithmetic.computed(f"sizes[{place}]", value) if place in varying else value

        self.given = with_sizes_mapped(given, as_size, self._layouts) if varying else given
        self.script = Script(self.given, self.arithmetic)

    def fix_sizes(self) -> None:
        self.arithmetic.is_open = False

    def invalidate(self) -> None:
        self.script.invalidate()
        self.fix_sizes()

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        self.arithmetic.drop_index_guards(sys._getframe(1))
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        # If this is an op, what happens inside it is no step of the recording.
        with _recording_with(None):
            result = function(*plain(arguments), **{key: plain(value) for key, value in keywords.items()})
        # A script keeps its tensors alive, and the `torch` variant makes one for each tile of scores.
        if self.script.is_invalid or name in _QUESTIONS:
            return result
        if name in _ABOUT_SIZES:
            if self.arithmetic.is_open and id(arguments[0]) in self._layouts and not keywords:
                return _ABOUT_SIZES[name](self._layouts[id(arguments[0])], *arguments[1:])
            self.fix_sizes()
        elif name in _STEPS:
            self._add_step(name, function, arguments, keywords, result)
        else:
            self.invalidate()
        return result

    def _add_step(self, name: str, function: Any, arguments: Any, keywords: dict[str, Any], result: Any) -> None:
        tensor = arguments[0]
        if name == "contiguous" and self.arithmetic.is_open:
            # Whether it copies depends on the sizes, so the question is asked for the sake of its guards.
            known = self._layouts.get(id(tensor))
            if known is None or keywords or known.is_contiguous() != (result is tensor):
                self.fix_sizes()
        if name in _COPIES and result is tensor:
            return
        layout = self._layout_of(name, arguments, keywords, result) if self.arithmetic.is_open else None
        if layout is not None:
            self._layouts[id(result)] = layout
            # Kernels are compiled for the alignment of an address, and a plan may compare two.
            if layout.offset:
                pinned(layout.offset * result.itemsize % ALIGNMENT)
        elif name in ("new_empty", "__getitem__", "as_strided", "flatten"):
            self.fix_sizes()
        if name == "new_empty":
            shape, strides, _ = layout or (tuple(result.shape), result.stride(), 0)
            self.script.add_allocation(allocator_for(result.device), shape, strides, result)
            return
        if name in ("transpose", "detach") and not keywords and self.script.allocate_as(result, *arguments):
            return
        self.script.add(function, arguments, keywords, result, is_pure=name in _VIEWS)
        if name in _VIEWS and result.dtype == tensor.dtype and result.data_ptr() == tensor.data_ptr() != 0:
            self.script.note_same_address(result, tensor)

    def _layout_of(self, name: str, arguments: Any, keywords: dict[str, Any], result: Any) -> Layout | None:
        known = self._layouts.get(id(arguments[0]))
        rule = layouts.FROM_ARGUMENTS.get(name) or (known and layouts.FROM_LAYOUT.get(name))
        if not rule:
            return None
        others = arguments if name == "zeros" else arguments[1:]
        try:
            inspect.signature(rule).bind(known, *others, **keywords)
        except TypeError:
            return None
        layout = rule(known, *others, **keywords)
        return layout if layout is not None and plain(layout[:2]) == (result.shape, result.stride()) else None


class _Current(threading.local):
    recorder: _Recorder | None = None


_current = _Current()


@contextlib.contextmanager
def _recording_with(recorder: _Recorder | None) -> Iterator[None]:
    before, _current.recorder = _current.recorder, recorder
    try:
        yield
    finally:
        _current.recorder = before


def record(
    function: Callable[..., _Result], arguments: tuple[Any, ...], keywords: dict[str, Any], varying: Sequence[int] = ()
) -> tuple[_Result, Recording | None]:
    """The call's result, and if possible a way to repeat it. A replay takes the keywords' values by position.

    `varying` has places among the sizes of the call's signature.
    """
    recorder = _Recorder((*arguments, *keywords.values()), varying)
    given, count = recorder.given, len(arguments)
    try:
        with _recording_with(recorder), recorder:
            result = function(*given[:count], **dict(zip(keywords, given[count:], strict=True)))
        is_general = recorder.arithmetic.is_open
    finally:
        recorder.fix_sizes()
    # Without a step of its own, the call ran on plain PyTorch, whose links to autograd no mode can see.
    for_sizes = recorder.script.finish(result) if recorder.has_own_steps else None
    return plain(result), None if for_sizes is None else Recording(for_sizes, is_general)


def is_recording() -> bool:
    return _current.recorder is not None


def plain(value: _Result) -> _Result:
    """With the number of each Size in its place, and no guard: only for what the recording is told of as well."""
    return with_sizes_replaced(value, operator.attrgetter("value"))


def as_constant(value: _Result) -> _Result:
    """With the number of each Size in its place. Only a call that has the same numbers is replayed."""
    return with_sizes_replaced(value, Size.pinned)


def with_fixed_sizes(value: _Result) -> _Result:
    """For code that cannot take a Size. From here on the call sees none, and is replayed only for these sizes."""
    if (recorder := _current.recorder) is None:
        return value
    recorder.fix_sizes()
    return plain(value)


def looked_up(find: Callable[..., _Found | None], *constants: Any) -> _Found | None:
    """Asks for what earlier calls have left. Only a call that finds it is recorded, and only such a one is replayed.

    The items of the answer may differ from call to call, and so must not decide what the call goes on to do.
    """
    if (recorder := _current.recorder) is None:
        return find(*constants)
    constants = with_fixed_sizes(constants)
    if (found := find(*constants)) is None:
        recorder.invalidate()
    else:
        recorder.script.add_lookup(find, constants, found)
    return found


def asked(ask: Callable[..., bool], *tensors: Tensor) -> bool:
    """For what no signature settles, such as where tensors lie. Only a call that gets the same answer is replayed."""
    if (recorder := _current.recorder) is None:
        return ask(*tensors)
    with without_function_mode():
        answer = ask(*tensors)
    recorder.script.add_question(ask, tensors, answer)
    return answer


def as_one_step(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Calls a function that a replay calls too. It reaches tensors only through its arguments, and gives no numbers."""
    if (recorder := _current.recorder) is None:
        return function(*arguments)
    with _recording_with(None), without_function_mode():
        result = function(*plain(arguments))
    recorder.has_own_steps = True
    recorder.script.end_checks()
    recorder.script.add(function, arguments, {}, result)
    return result


def as_launch(get_launcher: Callable[[], Callable[..., None]], *arguments: Any) -> None:
    """The same, only while recording, for a kernel's launcher: it reads nothing of a tensor but its address."""
    recorder = _current.recorder
    assert recorder is not None
    with _recording_with(None), without_function_mode():
        launch = get_launcher()
        launch(*plain(arguments))
    recorder.has_own_steps = True
    recorder.script.add_launch(launch, arguments)
