"""Spares Triton's interpreter work that has no effect, which is most of its time."""

import dataclasses
import functools

import triton.language as tl
from triton.runtime import interpreter


def speed_up():
    _patch_once_a_launch()
    _skip_unread_overflow_checks()
    _remember_numpy_dtypes()


def _skip_unread_overflow_checks():
    """It repeats each integer operation in 64 bits, for an assertion that it makes only when debugging."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _remember_numpy_dtypes():
    """It builds its table of dtypes anew for each look-up."""
    look_up = functools.cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda dtype: look_up(tl.uint64 if dtype.scalar.is_ptr() else dtype.scalar)


def _patch_once_a_launch():
    """It patches all of `triton.language` again at every call of a jit function."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_unless_done(function):
        # What is patched depends only on which of the two modules the function sees.
        seen = frozenset(value for value in function.__globals__.values() if value is tl or value is tl.core)
        if seen in patched:
            return None
        patched.add(seen)
        return patch(function)

    def launch_afresh(*args, **kwargs):
        # Each launch ends by undoing its patches.
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_unless_done, launch_afresh
