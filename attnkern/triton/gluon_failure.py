"""Whether Gluon has failed in this process. It is experimental, and a release of Triton may break `hopper` alone."""

import inspect
import threading
import traceback
import warnings

import triton

from attnkern import replay

# Why `hopper` cannot run. torch.compile guards on it, and so traces again once it is set.
reason: str | None = None

_MESSAGE_CHARACTERS = 300
_lock = threading.Lock()


class DescriptorError(Exception):
    """Gluon refused a description of a tensor, so its interface on the host has changed."""


def is_from_compiling(error: Exception) -> bool:
    """Goes by where the error arose, since the compiler and a launch both raise plain RuntimeErrors."""
    if isinstance(error, MemoryError | OSError):
        return False
    if isinstance(error, DescriptorError | triton.OutOfResources):
        return True
    compiler = inspect.unwrap(triton.compile).__code__
    return any(frame.f_code is compiler for frame, _ in traceback.walk_tb(error.__traceback__))


def described(error: BaseException) -> str:
    """The innermost cause, since the compiler wraps it in the source of each calling function."""
    while error.__cause__ is not None:
        error = error.__cause__
    message = " ".join((getattr(error, "error_message", None) or str(error)).split())
    return f"{type(error).__name__}: {message[:_MESSAGE_CHARACTERS]}"


def record(description: str) -> None:
    """Keeps the first failure, and warns of that alone."""
    global reason
    with _lock:
        if reason is not None:
            return
        reason = f"its Gluon kernels do not compile with Triton {triton.__version__} ({description})"
    replay.forget()
    warnings.warn(
        f"attnkern cannot use variant 'hopper': {reason}. Calls that name no variant use the portable Triton kernels",
        RuntimeWarning,
        stacklevel=2,
    )
