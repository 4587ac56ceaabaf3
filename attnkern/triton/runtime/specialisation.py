"""What Triton compiles a kernel for, as guards of a recording whose sizes vary.

A replay launches the kernel that was compiled for its recording. So all that Triton reads from an argument to choose a
kernel must be the same: the value of a constant, the width of an integer, and whether that is 1 or a multiple of 16.
"""

import dataclasses
from typing import Any

import triton
import triton.language as tl

from attnkern.replay import Size, as_constant
from attnkern.replay.script import with_fields, with_items
from attnkern.triton._compat import INTERPRETED

_RUN_TIME_FIELDS = ("base", "shape", "strides")  # of a TMA descriptor


def guarded_arguments(kernel: triton.JITFunction, arguments: dict[str, Any]) -> dict[str, Any]:
    """The same, with plain numbers where Triton wants constants. Options such as `num_warps` are constants too."""
    # The interpreter compiles nothing, and does not say what its parameters are.
    if INTERPRETED:
        specialised = dict.fromkeys(kernel.arg_names, False)
    else:
        specialised = {each.name: not each.do_not_specialize for each in kernel.params if not each.is_constexpr}
    return {
        name: _guarded(value, specialised[name]) if name in specialised else _constant(value)
        for name, value in arguments.items()
    }


def _constant(value: Any) -> Any:
    if not isinstance(value, tl.constexpr):
        return as_constant(value)
    inner = as_constant(value.value)
    return value if inner is value.value else tl.constexpr(inner)


def _guarded(value: Any, is_specialised: bool) -> Any:
    if isinstance(value, tl.constexpr):
        return _constant(value)
    if isinstance(value, tuple):
        # `do_not_specialize` does not reach into a tuple.
        items = [_guarded(item, is_specialised=True) for item in value]
        # What `looked_up` found is known by its identity.
        return value if all(old is new for old, new in zip(value, items, strict=True)) else with_items(value, items)
    if dataclasses.is_dataclass(value):
        fields = {
            name: field if name in _RUN_TIME_FIELDS else as_constant(field) for name, field in vars(value).items()
        }
        return with_fields(type(value), fields)
    if isinstance(value, Size) and isinstance(value.value, int):
        _ask_as_triton_does(value, is_specialised)
    return value


def _ask_as_triton_does(number: Any, is_specialised: bool) -> tuple[bool, ...]:
    """Each comparison leaves a guard."""
    is_narrow = -(2**31) <= number < 2**31
    return is_narrow or number < 2**63, is_specialised and (number % 16 == 0 or number == 1)
