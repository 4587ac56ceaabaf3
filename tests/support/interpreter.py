"""Spares Triton's interpreter work that has no effect, which is most of its time."""

import dataclasses
import functools

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter


def speed_up():
    _patch_once_a_launch()
    _skip_unread_overflow_checks()
    _remember_numpy_dtypes()
    _remember_shapes()
    _remember_promotions()


def _skip_unread_overflow_checks():
    """It repeats each integer operation in 64 bits, for an assertion that it makes only when debugging."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _remember_numpy_dtypes():
    """It builds its table of dtypes anew for each look-up."""
    look_up = functools.cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda dtype: look_up(tl.uint64 if dtype.scalar.is_ptr() else dtype.scalar)


def _remember_shapes():
    """For each result it checks, names and wraps the shape anew. Here that is done once, and copied."""
    new_type, new_tensor, broadcast = tl.block_type.__init__, tl.tensor.__init__, TritonSemantic.broadcast_impl_value
    types, tensors = {}, {}

    def make_type(self, element, shape):
        key = type(shape), element.name, getattr(element, "const", None), *(repr(size) for size in shape)
        if key not in types:
            new_type(self, element, shape)
            types[key] = dict(vars(self))
        vars(self).update(types[key], element_ty=element)

    def make_tensor(self, handle, type):
        key = (*type.shape,) if type.is_block() else ()
        if key not in tensors:
            new_tensor(self, None, type)
            tensors[key] = dict(vars(self))
        vars(self).update(tensors[key], handle=handle, type=type, dtype=type.scalar)

    def broadcast_unless_alike(self, left, right):
        return (left, right) if left.shape is right.shape else broadcast(self, left, right)

    tl.block_type.__init__, tl.tensor.__init__ = make_type, make_tensor
    TritonSemantic.broadcast_impl_value = broadcast_unless_alike


def _remember_promotions():
    """Each question about a dtype joins lists of names."""
    TritonSemantic.computation_type_impl = functools.cache(TritonSemantic.computation_type_impl)


def _patch_once_a_launch():
    """It patches all of `triton.language` again at every call of a jit function."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    @functools.cache
    def modules_seen_by(function):
        return frozenset(value for value in function.__globals__.values() if value is tl or value is tl.core)

    def patch_unless_done(function):
        # What is patched depends only on which of the two modules the function sees.
        if (seen := modules_seen_by(function)) in patched:
            return None
        patched.add(seen)
        return patch(function)

    def launch_afresh(*args, **kwargs):
        # Each launch ends by undoing its patches.
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_unless_done, launch_afresh
