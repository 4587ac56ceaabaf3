"""Mends Triton's interpreter, which spreads the result of a scalar comparison over a block in its operands' dtype.

From 3.9 on its loads and stores refuse such a mask. Compiled kernels are not affected.
"""

from typing import Any

import numpy
import triton.language as tl


def keep_booleans() -> None:
    # Not at the top: only the interpreter needs this module.
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    splat = InterpreterBuilder.create_splat

    def mended(builder: Any, block_type: Any, scalar: Any) -> Any:
        is_boolean = scalar.data.dtype == numpy.bool_
        return splat(builder, block_type, TensorHandle(scalar.data, tl.int1) if is_boolean else scalar)

    InterpreterBuilder.create_splat = mended
