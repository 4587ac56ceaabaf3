"""Reads a kernel's use of the chip from its compiled code."""

import functools
import importlib.util
import re
import subprocess
import tempfile
from collections.abc import Iterable
from typing import Any, NamedTuple

from benchmarks.harness import subject
from benchmarks.harness.cases import AnyCase, Pass
from benchmarks.harness.inputs import make_inputs
from benchmarks.harness.suite import Skip


class Usage(NamedTuple):
    registers: int  # per thread, at launch
    spill_bytes: int  # the stack frame of a thread: these kernels have no other use for one
    shared_bytes: int


class Resources(NamedTuple):
    usage: Usage
    instructions: int  # in the SASS, without padding


@functools.cache
def resources(case: AnyCase, variant: str, pass_: Pass) -> Resources:
    """Over the kernels of one pass: the most that any of them holds, and the instructions of them all."""
    if importlib.util.find_spec("triton") is None:
        raise Skip("Triton is not installed")
    kernels = subject.compiled_kernels(variant, make_inputs(case, "cpu"), pass_)
    return Resources(most_usage(kernels), sum(map(_instructions, kernels)))


def most_usage(kernels: Iterable[Any]) -> Usage:
    return Usage(*map(max, zip(*map(_usage, kernels), strict=True)))


def _usage(kernel: Any) -> Usage:
    """Of a `triton.compiler.CompiledKernel`."""
    usage = re.search(r"REG:(\d+) STACK:(\d+)", dump(kernel, "-res-usage"))
    if usage is None:
        raise RuntimeError(f"cuobjdump printed no resource usage for {kernel.name}")
    return Usage(int(usage[1]), int(usage[2]), kernel.metadata.shared)


def _instructions(kernel: Any) -> int:
    opcodes = re.findall(r"^\s+/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?(\w+)", dump(kernel, "-sass"), flags=re.MULTILINE)
    return sum(code != "NOP" for code in opcodes)


def dump(kernel: Any, flag: str) -> str:
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, flag, cubin.name]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
