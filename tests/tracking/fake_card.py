"""Stands in for a GPU's driver. Triton compiles for sm_90 and takes its usual way to the launch, which calls Python."""

import contextlib
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaLauncher


def driver(on_launch=lambda kernel_metadata: None):
    class Launcher(CudaLauncher):
        def __init__(self, src, metadata):
            self.launch = lambda *_: on_launch(metadata)

        def __getattr__(self, name):
            return 0  # No scratch memory, and no special kind of launch.

    return SimpleNamespace(
        launcher_cls=Launcher,
        get_current_device=lambda: "fake",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        utils=SimpleNamespace(
            load_binary=lambda *_: ("module", "function", 0, 0, 1024),
            unload_module=lambda _: None,
            get_device_properties=lambda _: {"max_shared_mem": 227 << 10},
        ),
    )


@contextlib.contextmanager
def active():
    before = triton.runtime.driver._active
    triton.runtime.driver.set_active(driver())
    try:
        yield
    finally:
        triton.runtime.driver.set_active(before)
