"""Halves the time of Triton's interpreter, which patches all of `triton.language` again at every jit function call."""

import triton.language as tl
from triton.runtime import interpreter


def patch_once_a_launch():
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
