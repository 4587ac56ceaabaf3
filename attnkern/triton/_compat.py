"""Every difference between the versions of Triton, and every private name of it that the package uses."""

import ast
import contextlib
import copy
import functools
import inspect
import traceback
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy
import triton
import triton.language as tl
from numpy.lib import NumpyVersion

VERSION: str = triton.__version__
_RELEASE = tuple(map(int, VERSION.split(".")[:2]))
# Triton reads the switch when a kernel is defined, so it cannot change after import.
INTERPRETED: bool = triton.knobs.runtime.interpret
IS_INTERPRETED = tl.constexpr(INTERPRETED)  # for device code
INTERPRETER_OBJECTION = (
    f"the interpreter of Triton 3.6 needs NumPy below 2.4, not {numpy.__version__}"
    if _RELEASE == (3, 6) and NumpyVersion(numpy.__version__) >= "2.4.0"
    else None
)
# From 3.7 on the compiler hoists more out of a loop, and computes a tile again as one vector for a branch. Both spill.
HOISTS_AND_SPILLS = tl.constexpr(_RELEASE >= (3, 7))
VECTORISES_TILES = tl.constexpr(_RELEASE >= (3, 7) and not INTERPRETED)
# Triton 3.9 sums a thread's elements as a tree, which leaves more additions for after the last exponential.
SUMS_AS_A_TREE = tl.constexpr(_RELEASE >= (3, 9))
# With 3.9 the Hopper backward kernel spills more on blocks of 128 queries, unless LLVM and ptxas are both held back.
SPILLS_LONG_BLOCKS = tl.constexpr(_RELEASE >= (3, 9))
# Triton 3.9 warns unless it is told whether to fuse a product with a sum, and later releases will not fuse.
COMPILE_OPTIONS = {"enable_fp_fusion": True}
_MESSAGE_CHARACTERS = 300


class DescriptorError(Exception):
    """Gluon refused a description of a tensor, so its interface on the host has changed."""


def gluon_names() -> SimpleNamespace:
    """What Gluon has renamed. It is experimental, so only a Gluon backend imports it."""
    from triton._C.libtriton import ir
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language._core import builtin
    from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

    @builtin
    def tma_add(descriptor: Any, corner: Any, source: Any, _semantic: Any = None) -> None:
        """Before 3.8 the compiler has this operation, but Gluon has no name for it."""
        coordinates = _semantic._convert_to_ir_values(corner, require_i64=False)
        kind = ir.DESCRIPTOR_REDUCE_KIND.ADD
        _semantic.builder.create_async_tma_reduce(kind, descriptor.handle, coordinates, source.handle)

    shared = gl.shared_memory_descriptor
    return SimpleNamespace(
        tma_load=getattr(tma, "async_load", None) or tma.async_copy_global_to_shared,
        tma_store=getattr(tma, "async_store", None) or tma.async_copy_shared_to_global,
        tma_add=getattr(tma, "async_atomic_add", tma_add),
        copy_to_shared=getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared,
        sync_role=getattr(gl, "barrier", None) or gl.thread_barrier,
        reinterpret=getattr(shared, "reinterpret", None) or shared._reinterpret,
    )


def is_compile_error(error: Exception) -> bool:
    """Goes by where the error arose, since the compiler and a launch both raise plain RuntimeErrors."""
    if isinstance(error, MemoryError | OSError):
        return False
    if isinstance(error, DescriptorError | triton.OutOfResources):
        return True
    compiler = inspect.unwrap(triton.compile).__code__
    return any(frame.f_code is compiler for frame, _ in traceback.walk_tb(error.__traceback__))


def cause_of(error: BaseException) -> str:
    """The innermost, since the compiler wraps it in the source of each calling function."""
    while error.__cause__ is not None:
        error = error.__cause__
    message = " ".join((getattr(error, "error_message", None) or str(error)).split())
    return f"{type(error).__name__}: {message[:_MESSAGE_CHARACTERS]}"


def settle_cache_key(function: Any) -> None:
    """Hashes a kernel's callees before it, so that its key in Triton's cache on disk is the same in every process.

    Triton counts a callee's constants only if another kernel has had it hashed already. A process that launched
    its kernels in a new order would compile them all again.
    """
    if isinstance(function, triton.runtime.jit.JITCallable) and function.hash is None:
        for node in ast.walk(function.parse()):
            if isinstance(node, ast.Name) and node.id != function.__name__:
                settle_cache_key(function.__globals__.get(node.id))
        function.cache_key  # noqa: B018


def encoding_apart(kernel: Any) -> tuple[Callable[..., None], dict[int, Callable[[Any], list[Any]]]]:
    """A loaded kernel's `run`, less its search of the arguments for TMA descriptors.

    With it come the descriptors' places, each with the function that gives the arguments to put in that place.
    """
    places = [place for place, kind in enumerate(kernel.src.signature.values()) if str(kind).startswith("tensordesc")]
    metadata = getattr(kernel.metadata, "tensordesc_meta", None)
    if not (places and metadata and _RELEASE <= (3, 7)):  # Later releases search in C++.
        return kernel.run, {}
    from triton.backends.nvidia.driver import make_tensordesc_arg

    run = copy.copy(kernel.run)
    run.launch = inspect.getclosurevars(run.launch).nonlocals["launcher"]
    encoders = (functools.partial(make_tensordesc_arg, metadata=each) for each in metadata)
    return run, dict(zip(places, encoders, strict=True))


@contextlib.contextmanager
def active_driver(driver: Any) -> Iterator[None]:
    # The public `active` would start the real driver, and raise where there is no GPU.
    before = triton.runtime.driver._active
    triton.runtime.driver.set_active(driver)
    try:
        yield
    finally:
        triton.runtime.driver.set_active(before)


def _keep_boolean_splats() -> None:
    """The interpreter broadcasts a scalar comparison in its operands' dtype, and from 3.9 on refuses such a mask."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    splat = InterpreterBuilder.create_splat

    def mended(builder: Any, block_type: Any, scalar: Any) -> Any:
        is_boolean = scalar.data.dtype == numpy.bool_
        return splat(builder, block_type, TensorHandle(scalar.data, tl.int1) if is_boolean else scalar)

    InterpreterBuilder.create_splat = mended


if INTERPRETED and _RELEASE >= (3, 9):
    _keep_boolean_splats()
