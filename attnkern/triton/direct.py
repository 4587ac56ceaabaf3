"""Launches a compiled kernel without Triton's search for it, which takes longer than the launch."""

import threading
from collections.abc import Callable
from typing import Any

import torch
import triton


class _Thread(threading.local):
    has_context = False


this_thread = _Thread()


def bind_context() -> None:
    """Triton encodes TMA descriptors through the driver, which needs a context. A new thread has none.

    PyTorch's cached allocations bind none either, but any call of the runtime that needs one does.
    """
    torch.cuda.cudart().cudaMemGetInfo(torch.cuda.current_device())
    this_thread.has_context = True


def launcher(kernel: triton.compiler.CompiledKernel, programs: int) -> Callable[..., None]:
    """For the current device. It takes every argument of the kernel, constants too, by position."""
    with_hooks = kernel[programs, 1, 1]  # This also loads the kernel.
    run, function, metadata, device = kernel.run, kernel.function, kernel.packed_metadata, torch.cuda.current_device()
    current_stream, knobs = triton.runtime.driver.active.get_current_stream, triton.knobs.runtime

    def launch(*arguments: Any) -> None:
        if not this_thread.has_context:
            bind_context()
        # Profilers add to a chain of hooks, or put a function in its place.
        before, after = knobs.launch_enter_hook, knobs.launch_exit_hook
        if getattr(before, "calls", before) or getattr(after, "calls", after):
            with_hooks(*arguments)
        else:
            run(programs, 1, 1, current_stream(device), function, metadata, None, None, None, *arguments)

    return launch
