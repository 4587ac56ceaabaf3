"""An H100 that is not there: CPU tensors take its default kernels, whose launches are noted and not run.

It needs a process without Triton's interpreter.
"""

import contextlib
import dataclasses
from types import SimpleNamespace
from unittest import mock

import torch
import triton

from attnkern import offline, replay
from attnkern.dispatch import backends
from attnkern.replay import signature
from attnkern.triton import backend
from attnkern.triton._compat import active_driver
from attnkern.triton.runtime import launch

H100 = launch.Card((9, 0), 132)


def _not_compiled(kernel, *, grid, warmup, **arguments):
    """Stands for the compiled kernel: all that Triton would tell it from others by."""
    bound, specialisation, options = kernel.device_caches["absent"][-1](**arguments)
    compiled = kernel.__name__, str(specialisation), str(options)
    if not warmup:
        launch.launcher(compiled)(*grid, *bound.values())
    return compiled


@contextlib.contextmanager
def absent_card(on_launch, card=H100):
    """Calls `on_launch(compiled, programs, *arguments)`."""
    with (
        active_driver(offline._AbsentDriver(card.capability)),
        mock.patch.object(triton.JITFunction, "run", _not_compiled),
        mock.patch.object(launch, "launcher", lambda compiled: lambda *arguments: on_launch(compiled, *arguments)),
        mock.patch.object(launch, "this_thread", SimpleNamespace(has_context=True)),
        mock.patch.object(backend, "card_of", lambda device: card),
        mock.patch.object(
            backend.TritonBackend, "own_objections", lambda self, call: self.compile_objections(call, card.capability)
        ),
        mock.patch.object(backends, "KERNEL_DEVICE", "cpu"),
        mock.patch.object(signature, "DEVICE_TYPE", "cpu"),
        mock.patch("attnkern.api.validation.check_values", lambda problem: None),
    ):
        try:
            yield
        finally:
            replay.forget()


class Log:
    """Describes launches so that two calls on the same inputs can be compared."""

    def __init__(self):
        self.launches, self._storages = [], {}

    def start(self, inputs):
        self.launches, self._storages = [], {}
        self.described(inputs)

    def __call__(self, *launch):
        self.launches.append(self.described(launch))

    def described(self, value):
        if isinstance(value, torch.Tensor):
            # It is kept, so that its memory is not used again.
            storage = value.untyped_storage()
            number, _ = self._storages.setdefault(storage._cdata, (len(self._storages), storage))
            return number, storage.nbytes(), value.storage_offset(), value.dtype
        if isinstance(value, tuple | list):
            return type(value), [self.described(item) for item in value]
        if dataclasses.is_dataclass(value):
            return type(value), self.described(list(vars(value).items()))
        assert not isinstance(value, replay.Size)
        return type(value), repr(value)
