"""The card, a kernel with its arguments, and the launches that make up a pass."""

import functools
import threading
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import triton
from torch import Tensor

from attnkern import replay
from attnkern.triton._compat import COMPILE_OPTIONS, INTERPRETED, encoding_apart, settle_cache_key
from attnkern.triton.runtime.specialisation import guarded_arguments


class Card(NamedTuple):
    capability: tuple[int, int]
    sms: int


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        # The interpreter plays a tiny Hopper, so that small inputs give a persistent program several tiles.
        return Card((9, 0), 2)
    properties = torch.cuda.get_device_properties(device)
    return Card((properties.major, properties.minor), properties.multi_processor_count)


class _Thread(threading.local):
    has_context = False


this_thread = _Thread()


def bind_context() -> None:
    """Triton encodes TMA descriptors through the driver, which needs a context. A new thread has none.

    PyTorch's cached allocations bind none either, but any call of the runtime that needs one does.
    """
    torch.cuda.cudart().cudaMemGetInfo(torch.cuda.current_device())
    this_thread.has_context = True


# TMA descriptors, which hold an address and no tensor. PyTorch's allocator gives each step the addresses of the last.
_encoded: dict[tuple[Any, ...], list[Any]] = {}
_MOST_ENCODED = 4096


def launcher(kernel: triton.compiler.CompiledKernel) -> Callable[..., None]:
    """For the current device. It takes the number of programs, and every argument of the kernel by position."""
    kernel[1, 1, 1]  # This loads the kernel.
    function, metadata, device = kernel.function, kernel.packed_metadata, torch.cuda.current_device()
    run, encoders = encoding_apart(kernel)
    last_first = sorted(encoders.items(), reverse=True)
    current_stream, knobs = triton.runtime.driver.active.get_current_stream, triton.knobs.runtime

    def launch(programs: int, *arguments: Any) -> None:
        if not this_thread.has_context:
            bind_context()
        # Profilers add to a chain of hooks, or put a function in its place.
        before, after = knobs.launch_enter_hook, knobs.launch_exit_hook
        if getattr(before, "calls", before) or getattr(after, "calls", after):
            kernel[programs, 1, 1](*arguments)
            return
        values = [*arguments]
        for place, encode in last_first:
            descriptor = values[place]
            key = encode, descriptor.base.data_ptr(), *descriptor.shape, *descriptor.strides
            if (encoded := _encoded.get(key)) is None:
                if len(_encoded) >= _MOST_ENCODED:
                    _encoded.clear()
                encoded = _encoded[key] = encode(descriptor)
            values[place : place + 1] = encoded
        run(programs, 1, 1, current_stream(device), function, metadata, None, None, None, *values)

    return launch


_REGISTERS = 1 << 16  # of an SM, handed to each thread in eights

Results = TypeVar("Results")


class Launch(NamedTuple):
    """Ready to run, or to be compiled for a card that is not there."""

    kernel: triton.JITFunction
    programs: int
    arguments: dict[str, Any]
    then: Callable[[], None] | None = None  # called once it is launched

    def run(self) -> None:
        if not (INTERPRETED or this_thread.has_context):
            bind_context()
        if replay.is_recording():
            self._record()
        else:
            settle_cache_key(self.kernel)
            self.kernel[(self.programs,)](**COMPILE_OPTIONS | self.arguments)
        if self.then is not None:
            replay.as_one_step(self.then)

    def compile(self) -> triton.compiler.CompiledKernel:
        settle_cache_key(self.kernel)
        return self.kernel.run(grid=(self.programs,), warmup=True, **COMPILE_OPTIONS | self.arguments)

    def _record(self) -> None:
        arguments = guarded_arguments(self.kernel, self.arguments)
        plain = Launch(self.kernel, replay.plain(self.programs), {n: replay.plain(x) for n, x in arguments.items()})
        replay.as_launch(plain._launcher, self.programs, *(arguments[name] for name in self.kernel.arg_names))

    def _launcher(self) -> Callable[..., None]:
        if not INTERPRETED:
            return launcher(self.compile())
        kernel = self.kernel
        return lambda programs, *arguments: kernel[(programs,)](*arguments)


class Plan(NamedTuple, Generic[Results]):
    launches: tuple[Launch, ...]
    collect: Callable[[], Results]  # called after them

    def run(self, on_device_of: Tensor) -> Results:
        # Triton launches on the current device, whichever one the tensors are on.
        with torch.cuda.device_of(on_device_of):
            for launch in self.launches:
                launch.run()
        return self.collect()


def register_limit(warps: int) -> int:
    """The most registers a thread may have if an SM is to hold this many warps."""
    return min(255, _REGISTERS // (32 * warps) // 8 * 8)
