"""Launches a compiled kernel without Triton's search for it, which takes longer than the launch."""

from collections.abc import Callable
from typing import Any

import torch
import triton


def launcher(kernel: triton.compiler.CompiledKernel, programs: int) -> Callable[..., None]:
    """For the current device. It takes every argument of the kernel, constants too, by position."""
    with_hooks = kernel[programs, 1, 1]  # This also loads the kernel.
    run, function, metadata, device = kernel.run, kernel.function, kernel.packed_metadata, torch.cuda.current_device()
    current_stream, knobs = triton.runtime.driver.active.get_current_stream, triton.knobs.runtime

    def launch(*arguments: Any) -> None:
        # Profilers add to a chain of hooks, or put a function in its place.
        before, after = knobs.launch_enter_hook, knobs.launch_exit_hook
        if getattr(before, "calls", before) or getattr(after, "calls", after):
            with_hooks(*arguments)
        else:
            run(programs, 1, 1, current_stream(device), function, metadata, None, None, None, *arguments)

    return launch
