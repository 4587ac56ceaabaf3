"""Watches what a call launches. It hooks Triton and PyTorch, so it serves every commit and anyone's kernel."""

import contextlib
import functools
import gc
import hashlib
import json
import math
import struct
import sys
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton import knobs
from triton.backends.nvidia.driver import CudaLauncher
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from benchmarks.harness.resources import most_usage
from benchmarks.harness.timer import Call
from tracking.files import digest
from tracking.results.fingerprint import Kernel, Launch, Scalar

_SETTINGS = ("num_warps", "num_stages", "num_ctas", "maxnreg")
# What the driver is told beside the machine code.
_LAUNCH_OPTIONS = ("num_warps", "num_ctas", "shared", "launch_pdl", "launch_cooperative_grid", "tensordesc_meta")
# A launcher takes the grid, the stream, the function, two kinds of metadata and two hooks before the kernel's own.
_LAUNCHER_ARGUMENTS = 9
_SHF_ALLOC, _SHT_NOBITS = 2, 8
_INDUCTOR = "torch._inductor.runtime.triton_heuristics"

_kernels_by_launcher: weakref.WeakValueDictionary[int, CompiledKernel] = weakref.WeakValueDictionary()


class Captured(NamedTuple):
    launch: Launch
    kernel: CompiledKernel
    again: Call | None  # repeats this launch alone, on the same tensors


def launches(call: Call) -> list[Captured]:
    """Makes the call, and returns its Triton launches in order.

    Triton's own hooks are not given the arguments, and a caller that keeps a kernel's launcher can pass them by. While
    there is one, a replay leaves its TMA descriptors for the launcher to encode.
    """
    with _watching(CudaLauncher, "__call__") as seen, contextlib.ExitStack() as stack:
        knobs.runtime.launch_enter_hook.add(hook := lambda _: None)
        stack.callback(knobs.runtime.launch_enter_hook.remove, hook)
        call()
    found, streams = [], list(dict.fromkeys(arguments[4] for arguments, _, _ in seen))
    for (launcher, *arguments), _, _ in seen:
        kernel = _kernel_of(launcher)
        launch = _launch(kernel, arguments[:3], arguments[_LAUNCHER_ARGUMENTS:])
        if len(streams) > 1:
            launch.arguments["CUDA stream"] = streams.index(arguments[3])
        found.append(Captured(launch, kernel, functools.partial(launcher, *arguments)))
    return found


def compiled(call: Call) -> list[Captured]:
    """The same for a call that compiles its kernels and launches none, which needs no GPU."""
    with _watching(JITFunction, "run") as seen:
        call()
    found = []
    for (function, *arguments), keywords, kernel in seen:
        bound = function.signature.bind(
            *arguments, **{key: keywords[key] for key in keywords.keys() & function.arg_names}
        )
        bound.apply_defaults()
        grid = keywords["grid"](bound.arguments) if callable(keywords["grid"]) else keywords["grid"]
        found.append(Captured(_launch(kernel, (*grid, 1, 1)[:3], [*bound.arguments.values()]), kernel, None))
    return found


def operators(call: Call) -> list[Launch]:
    """Makes the call, and returns PyTorch's own work in it: one Launch for each operator or kernel of Inductor's.

    A dispatch mode would send the call down another path, and the profiler would leave CUPTI attached.
    """
    with contextlib.ExitStack() as stack:
        # No call can reach Inductor's kernels before it is imported, which takes seconds.
        inductor = sys.modules.get(_INDUCTOR)
        generated = stack.enter_context(_watching(inductor.CachingAutotuner, "run")) if inductor else []
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "trace.json")
        observer = torch.profiler.ExecutionTraceObserver().register_callback(str(path))
        try:
            observer.start()
            # The observer crashes on autograd's thread unless it has seen an operator on that of the forward pass.
            torch.empty(0)
            call()
        finally:
            observer.unregister_callback()
        nodes = json.loads(path.read_bytes())["nodes"]
    calls = defaultdict(list)
    for node in filter(_does_work, nodes):
        inputs = node["inputs"]
        # The value of a tensor is the number of its object and of its storage.
        values = [value for value, kind in zip(inputs["values"], inputs["types"], strict=True) if "Tensor" not in kind]
        calls[node["name"]].append([inputs["types"], inputs["shapes"], inputs["strides"], values])
    for (kernel, *arguments), _, _ in generated:
        # Inductor names a kernel's file after the hash of its source.
        calls[kernel.fn.__name__].append([kernel.kernel_hash, *map(_plain, arguments)])
    return [
        Launch(Kernel(name, digest(json.dumps([name, each])), {}), (), {"calls": len(each)})
        for name, each in sorted(calls.items())
    ]


def machine_code(cubin: bytes) -> str:
    """A hash of the ELF sections that the card loads. Names, paths, line numbers and debug data are in the others."""
    table, size, count = struct.unpack_from("<Q10xHH", cubin, 0x28)
    hashed = hashlib.sha256()
    for index in range(count):
        kind, flags, offset, length = struct.unpack_from("<4xIQ8xQQ", cubin, table + index * size)
        if flags & _SHF_ALLOC:
            hashed.update(length.to_bytes(8) + (b"" if kind == _SHT_NOBITS else cubin[offset : offset + length]))
    return hashed.hexdigest()[:12]


@contextlib.contextmanager
def _watching(owner: type, name: str) -> Iterator[list[tuple[tuple[Any, ...], dict[str, Any], Any]]]:
    """The arguments, keywords and result of each call of that method, from any thread."""
    method, seen = getattr(owner, name), []

    def watched(*arguments: Any, **keywords: Any) -> Any:
        result = method(*arguments, **keywords)
        seen.append((arguments, keywords, result))
        return result

    setattr(owner, name, watched)
    try:
        yield seen
    finally:
        setattr(owner, name, method)


def _kernel_of(launcher: CudaLauncher) -> CompiledKernel:
    """A launcher has no way back to its kernel, and Triton keeps no list of them."""
    if id(launcher) not in _kernels_by_launcher:
        kernels = (each for each in gc.get_objects() if type(each) is CompiledKernel)
        _kernels_by_launcher.update((id(kernel._run), kernel) for kernel in kernels)
    return _kernels_by_launcher[id(launcher)]


def _launch(kernel: CompiledKernel, grid: Sequence[int], values: Sequence[Any]) -> Launch:
    settings: dict[str, Scalar] = {}
    arguments: dict[str, Scalar] = {}

    def add(name: str, kind: Any, value: Any) -> None:
        if isinstance(kind, tuple):
            for field, *item in zip(getattr(value, "_fields", range(len(kind))), kind, value, strict=True):
                add(f"{name}.{field}", *item)
        elif (plain := _plain(value)) is not None:
            (settings if kind == "constexpr" else arguments)[name] = plain

    for (name, kind), value in zip(kernel.src.signature.items(), values, strict=True):
        add(name, kind, value)
    settings |= {name: value for name in _SETTINGS if (value := getattr(kernel.metadata, name)) is not None}
    code, usage = _compiled_facts(kernel)
    return Launch(Kernel(kernel.name, code, settings, *usage), tuple(map(int, grid)), arguments)


@functools.cache
def _compiled_facts(kernel: CompiledKernel) -> tuple[str, tuple[int, int, int]]:
    options = [getattr(kernel.metadata, name, None) for name in _LAUNCH_OPTIONS]
    return digest(json.dumps([machine_code(kernel.asm["cubin"]), options])), most_usage([kernel])


def _plain(value: Any) -> Scalar:
    """No address may get in, since the next process has others."""
    if isinstance(value, tl.constexpr):
        return _plain(value.value)
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, tuple | list):
        return f"({', '.join(str(_plain(item)) for item in value)})"
    if isinstance(value, torch.Tensor):
        return _layout(value.dtype, value.shape, () if value.is_contiguous() else value.stride())
    if hasattr(value, "block_shape") and hasattr(value, "base"):  # A TMA descriptor, of Triton's or of Gluon's.
        return _layout(value.base.dtype, value.shape, value.strides)
    return str(value) if isinstance(value, tl.dtype) else getattr(value, "__name__", type(value).__name__)


def _layout(dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> str:
    text = f"{str(dtype).removeprefix('torch.')}[{','.join(map(str, shape))}]"
    return f"{text} strides {','.join(map(str, strides))}" if strides else text


def _does_work(node: dict[str, Any]) -> bool:
    """Views and allocations launch nothing. An operator that may return its input calls another if it does not."""
    schema = next(attribute["value"] for attribute in node["attrs"] if attribute["name"] == "op_schema")
    return schema.startswith("aten::") and "empty" not in node["name"] and "(a)" not in schema.rpartition("->")[2]
