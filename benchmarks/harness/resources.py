"""Reads a kernel's use of the chip from its compiled code."""

import functools
import importlib.util
import re
import subprocess
import tempfile
from typing import Any, NamedTuple

from benchmarks.harness import subject
from benchmarks.harness.cases import AnyCase, Pass
from benchmarks.harness.inputs import make_inputs
from benchmarks.harness.suite import Skip


class Resources(NamedTuple):
    registers: int  # per thread, at launch
    spill_bytes: int  # the stack frame of a thread: these kernels have no other use for one
    shared_bytes: int
    instructions: int  # in the SASS, without padding


@functools.cache
def resources(case: AnyCase, variant: str, pass_: Pass) -> Resources:
    """Over the kernels of one pass: the most that any of them holds, and the instructions of them all."""
    if importlib.util.find_spec("triton") is None:
        raise Skip("Triton is not installed")
    each = [read_resources(kernel) for kernel in subject.compiled_kernels(variant, make_inputs(case, "cpu"), pass_)]
    registers, spill_bytes, shared_bytes, instructions = zip(*each, strict=True)
    return Resources(max(registers), max(spill_bytes), max(shared_bytes), sum(instructions))


def read_resources(kernel: Any) -> Resources:
    """The resources of a `triton.compiler.CompiledKernel`."""
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin.name]
        listing = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    usage = re.search(r"REG:(\d+) STACK:(\d+)", listing)
    if usage is None:
        raise RuntimeError(f"cuobjdump printed no resource usage for {kernel.name}")
    opcodes = re.findall(r"^\s+/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?(\w+)", listing, flags=re.MULTILINE)
    return Resources(int(usage[1]), int(usage[2]), kernel.metadata.shared, sum(code != "NOP" for code in opcodes))
