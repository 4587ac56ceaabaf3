"""Watches one call, and writes down what it asks of PyTorch and Triton. Anything unforeseen spoils the recording."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch.overrides import TorchFunctionMode

from attnkern._torch import allocator_for, without_function_mode
from attnkern.replay.script import Script

_Result = TypeVar("_Result")
_Found = TypeVar("_Found", bound=tuple[Any, ...])

# A signature settles their answers, so a replay need not ask.
_QUESTIONS = {
    *("shape", "stride", "ndim", "numel", "layout", "is_nested", "data_ptr", "requires_grad"),
    *("dtype", "itemsize", "element_size", "device", "get_device", "is_cpu", "is_cuda"),
}
# It also settles the shapes and strides of their results.
_STEPS = {
    *("new_full", "new_zeros", "zeros", "randint", "contiguous", "to", "float", "copy_", "__setitem__"),
    *("__getitem__", "as_strided", "expand", "squeeze", "unflatten", "view", "detach", "sum", "mul_", "div_"),
}


class _Recorder(TorchFunctionMode):
    def __init__(self, script: Script) -> None:
        super().__init__()
        self.script = script
        self.has_own_steps = False

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        # If this is an op, what happens inside it is no step of the recording.
        with _recording_with(None):
            result = function(*arguments, **keywords)
        if self.script.is_spoilt:
            # A script keeps its tensors alive, and the `torch` variant makes one for each tile of scores.
            return result
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if name == "new_empty":
            allocate = allocator_for(result.device)
            self.script.add(allocate, (tuple(result.shape), result.stride(), result.dtype), {}, result)
        elif name in _STEPS:
            self.script.add(function, arguments, keywords, result)
        elif name not in _QUESTIONS:
            self.script.is_spoilt = True
        return result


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
    function: Callable[..., _Result], arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[_Result, Callable[..., _Result] | None]:
    """The call's result, and if possible a function that repeats it. That takes the keywords' values by position."""
    recorder = _Recorder(Script((*arguments, *keywords.values())))
    with _recording_with(recorder), recorder:
        result = function(*arguments, **keywords)
    # Without a step of its own, the call ran on plain PyTorch, whose links to autograd no mode can see.
    return result, recorder.script.finish(result) if recorder.has_own_steps else None


def is_recording() -> bool:
    return _current.recorder is not None


def looked_up(find: Callable[..., _Found | None], *constants: Any) -> _Found | None:
    """Asks for what earlier calls have left. Only a call that finds it is recorded, and only such a one is replayed.

    The items of the answer may differ from call to call, and so must not decide what the call goes on to do.
    """
    if (recorder := _current.recorder) is None:
        return find(*constants)
    if (found := find(*constants)) is None:
        recorder.script.is_spoilt = True
    else:
        recorder.script.add_lookup(find, constants, found)
    return found


def as_one_step(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Calls a function that a replay must call too. It may reach tensors only through its arguments."""
    if (recorder := _current.recorder) is None:
        return function(*arguments)
    with _recording_with(None), without_function_mode():
        result = function(*arguments)
    recorder.has_own_steps = True
    recorder.script.add(function, arguments, {}, result)
    return result
