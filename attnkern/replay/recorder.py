"""Watches one call, and turns what it asks of PyTorch and Triton into one Python function.

Tensors and what was looked up become variables, and all else constants. Anything unforeseen makes a recording invalid.

def replay(given0, given1, given2):
    made0 = constant0(given0, constant1, dtype=constant2)
    made1 = constant3(given0, given1, given2, made0, constant4)
    return made0
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from torch import Tensor
from torch.overrides import TorchFunctionMode

from attnkern._torch import allocator_for, without_function_mode


class Script:
    def __init__(self, given: Sequence[Any]) -> None:
        self.is_invalid = False
        self._constants: dict[str, Any] = {"with_fields": _with_fields}
        # By id. Each value is kept too, so that its id is not used again.
        self._variables: dict[int, tuple[str, Any]] = {}
        parameters = [f"given{index}" for index in range(len(given))]
        self._lines = [f"def replay({', '.join(parameters)}):"]
        self._checks_end: int | None = None  # among the lines, once something has been done that shows
        self._known_to_checks: set[int] = set()
        for name, value in zip(parameters, given, strict=True):
            self._name(value, name)

    def add(
        self, function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any], result: Any
    ) -> None:
        words = [*map(self._text, arguments), *(f"{name}={self._text(value)}" for name, value in keywords.items())]
        variable = f"made{len(self._lines) - 1}"
        self._lines.append(f"    {variable} = {self._text(function)}({', '.join(words)})")
        self._name(result, variable)

    def end_checks(self) -> None:
        if self._checks_end is None:
            self._checks_end, self._known_to_checks = len(self._lines), set(self._variables)

    def add_question(self, ask: Callable[..., bool], tensors: Sequence[Tensor], answer: bool) -> None:
        """It goes before the first launch, so that a replay that gets another answer has done nothing."""
        self.end_checks()
        assert self._checks_end is not None
        self.is_invalid |= not self._known_to_checks.issuperset(map(id, tensors))
        question = f"{self._constant(ask)}({', '.join(map(self._text, tensors))})"
        self._lines.insert(self._checks_end, f"    if {question} != {answer}: return NotImplemented")

    def add_lookup(self, find: Callable[..., Any], arguments: Sequence[Any], found: tuple[Any, ...]) -> None:
        """It goes first, so that a replay that finds nothing has done nothing."""
        variable, words = f"found{len(self._lines)}", ", ".join(map(self._constant, arguments))
        self._lines.insert(1, f"    if ({variable} := {self._constant(find)}({words})) is None: return NotImplemented")
        if self._checks_end is not None:
            self._checks_end += 1
        for index, item in enumerate(found):
            self._name(item, f"{variable}[{index}]")
            if not isinstance(item, tuple):
                assert type(item) is not int, "it may be the same object as an equal constant"
                self._variables[id(item)] = f"{variable}[{index}]", item

    def finish(self, result: Any) -> Callable[..., Any] | None:
        source = "\n".join((*self._lines, f"    return {self._text(result)}"))
        if self.is_invalid:
            return None
        exec(compile(source, "<attnkern replay>", "exec"), self._constants)
        return self._constants.pop("replay")

    def _name(self, value: Any, variable: str) -> None:
        if isinstance(value, Tensor):
            self._variables[id(value)] = variable, value
        elif isinstance(value, tuple | list):
            for index, item in enumerate(value):
                self._name(item, f"{variable}[{index}]")

    def _text(self, value: Any) -> str:
        if id(value) in self._variables:
            return self._variables[id(value)][0]
        if not self._varies(value):
            return self._constant(value)
        if isinstance(value, list):
            return f"[{', '.join(map(self._text, value))}]"
        if isinstance(value, tuple):
            items = f"({', '.join(map(self._text, value))},)"
            return items if type(value) is tuple else f"tuple.__new__({self._constant(type(value))}, {items})"
        if dataclasses.is_dataclass(value):
            fields = ", ".join(f"{name!r}: {self._text(field)}" for name, field in vars(value).items())
            return f"with_fields({self._constant(type(value))}, {{{fields}}})"
        self.is_invalid = True
        return "None"

    def _constant(self, value: Any) -> str:
        name = f"constant{len(self._constants) - 1}"
        self._constants[name] = value
        return name

    def _varies(self, value: Any) -> bool:
        if isinstance(value, tuple | list):
            return any(map(self._varies, value))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return any(self._varies(getattr(value, field.name)) for field in dataclasses.fields(value))
        return isinstance(value, Tensor) or id(value) in self._variables


def _with_fields(kind: type, fields: dict[str, Any]) -> Any:
    """A dataclass, such as a TMA descriptor, without the checks that it passed when it was recorded."""
    instance: Any = object.__new__(kind)
    instance.__dict__ = fields
    return instance


_Result = TypeVar("_Result")
_Found = TypeVar("_Found", bound=tuple[Any, ...])

# A signature settles their answers, so a replay need not ask.
_QUESTIONS = {
    *("shape", "stride", "ndim", "numel", "layout", "is_nested", "data_ptr", "requires_grad"),
    *("dtype", "itemsize", "element_size", "device", "get_device", "is_cpu", "is_cuda", "is_contiguous"),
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
        if self.script.is_invalid:
            # A script keeps its tensors alive, and the `torch` variant makes one for each tile of scores.
            return result
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if name == "new_empty":
            allocate = allocator_for(result.device)
            self.script.add(allocate, (tuple(result.shape), result.stride(), result.dtype), {}, result)
        elif name in _STEPS:
            self.script.add(function, arguments, keywords, result)
        elif name not in _QUESTIONS:
            self.script.is_invalid = True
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
        recorder.script.is_invalid = True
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
    """Calls a function that a replay must call too. It may reach tensors only through its arguments."""
    if (recorder := _current.recorder) is None:
        return function(*arguments)
    with _recording_with(None), without_function_mode():
        result = function(*arguments)
    recorder.has_own_steps = True
    recorder.script.end_checks()
    recorder.script.add(function, arguments, {}, result)
    return result
