"""What FlexAttention cannot run, and why."""

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from attnkern.flex.backend.blocks import BLOCK
from attnkern.mods.ir.tape import Untraceable
from attnkern.mods.ir.traced import with_grid_in_mask
from attnkern.problem import Problem
from attnkern.semantics import dtypes

_MAX_GPU_DIM = 256
_MAX_GRID = 65535
_MAX_ELEMENTS = 2**31 - 1
_MAX_BLOCKS = 1 << 28  # 8 bytes each; about two million tokens square
_MAX_MASK_BLOCKS = 1 << 26  # sorted into place, in int64
_COPIES_FOR_MODS = 4  # of the scores: a guess at what an eager mod holds
_ASSUMED_HOST_MEMORY = 16 << 30
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def eager_objections(problem: Problem) -> Iterator[str]:
    yield from _shared_objections(problem)
    yield from _mod_objections(problem, is_fused=False)
    if problem.q.is_cuda or problem.q.is_cpu:
        needed, budget = eager_bytes(problem), _memory_budget(problem.q.device)
        if needed > budget:
            # Dynamo cannot apply a format to a symbolic number.
            needed_gib, budget_gib = round(needed / 2**30, 1), round(budget / 2**30, 1)
            yield (
                f"its {problem.batch} x {problem.heads} x {problem.seq_q} x {problem.seq_k} scores need about "
                f"{needed_gib} GiB of memory, and it may use {budget_gib} GiB on {problem.q.device}"
            )


def inductor_objections(problem: Problem) -> Iterator[str]:
    yield from _shared_objections(problem)
    yield from _mod_objections(problem, is_fused=True)
    if _blocks(problem) > _MAX_BLOCKS:
        yield f"its block lists for {problem.seq_q} x {problem.seq_k} tokens would take over {_MAX_BLOCKS >> 27} GiB"
    if problem.q.is_cuda:
        yield from _gpu_kernel_objections(problem)
    elif problem.q.is_cpu:
        if problem.return_lse or problem.sinks is not None:
            yield "compiled FlexAttention gives no lse on a CPU, and return_lse and sinks need it"
        if problem.needs_gradient:
            yield "compiled FlexAttention has no backward pass on a CPU, so it gives no gradients there"
        yield from _CPU_TOOLCHAIN_OBJECTIONS


def padded_dim(dim: int) -> int:
    """The GPU's matrix instructions need 16 columns, and its wide loads need rows of a multiple of 16 bytes."""
    return max(16, -(-dim // 8) * 8)


def eager_bytes(problem: Problem) -> int:
    """The peak of an eager call: float32 copies of the scores, int64 distances, and K and V for every head."""
    scores, operands = (9, 4) if problem.needs_gradient else (5, 2)
    scores += 0 if problem.mods is None else _COPIES_FOR_MODS
    operands += 1 if needs_float32(problem) else 0
    pairs, heads = problem.seq_q * problem.seq_k, problem.batch * problem.heads
    rows = heads * (problem.seq_q + problem.seq_k)
    return pairs * (scores * 4 * heads + 2 * 8) + rows * operands * 4 * (
        padded_dim(problem.dim) + padded_dim(problem.dim_v)
    )


def _mod_objections(problem: Problem, is_fused: bool) -> Iterator[str]:
    if (mods := problem.mods) is None:
        return
    if mods.opaque is not None:
        # Only such a call waits for this import.
        from attnkern.flex.backend import foreign

        try:
            mods = foreign.as_programs(mods, problem.q)
        except Untraceable as error:
            yield f"a mod uses {error.operation}, and FlexAttention takes only arithmetic on single elements"
            return
        for operation in dict.fromkeys(foreign.unfusable(mods, problem.needs_gradient) if is_fused else ()):
            yield f"Inductor cannot compile {operation} into its kernel"
    if not is_fused:
        return
    learns = mods.score is not None and any(mods.tensors[slot].requires_grad for slot in mods.score.slots)
    if learns and problem.needs_gradient and (problem.deterministic or torch.are_deterministic_algorithms_enabled()):
        yield "it sums the gradient of a bias or a captured tensor with atomics, so it cannot be deterministic"
    if (mask := with_grid_in_mask(mods).mask) is not None:
        tables = (problem.batch if "b" in mask.inputs else 1) * (problem.heads if "h" in mask.inputs else 1)
        if (blocks := tables * _blocks(problem)) > _MAX_MASK_BLOCKS:
            yield f"its mask has {blocks} blocks, and listing over {_MAX_MASK_BLOCKS} would take gigabytes"


def _blocks(problem: Problem) -> int:
    return (problem.seq_q // BLOCK + 1) * (problem.seq_k // BLOCK + 1)


def _shared_objections(problem: Problem) -> Iterator[str]:
    if not (problem.q.is_cuda or problem.q.is_cpu):
        yield f"it needs a CUDA or CPU device, not {problem.q.device.type}"


def _gpu_kernel_objections(problem: Problem) -> Iterator[str]:
    widest = padded_dim(max(problem.dim, problem.dim_v))
    if widest > _MAX_GPU_DIM:
        yield f"head dim {max(problem.dim, problem.dim_v)} is over {_MAX_GPU_DIM}, the most its GPU tiles are sized for"
    if max(problem.batch, problem.heads) > _MAX_GRID:
        yield f"batch size {problem.batch} or {problem.heads} heads is over {_MAX_GRID}, the limit of its CUDA grid"
    elements = problem.batch * max(problem.seq_q * problem.heads, problem.seq_k * problem.kv_heads) * widest
    if elements > _MAX_ELEMENTS:
        yield f"a tensor of up to {elements} elements is past the reach of its 32-bit key offsets"


def _cpu_toolchain_objections() -> tuple[str, ...]:
    reasons = []
    if sys.platform == "darwin" or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        reasons.append("compiled FlexAttention on a CPU needs AVX2, and not macOS")
    compiler = os.environ.get("CXX", "cl" if sys.platform == "win32" else "g++")
    if shutil.which(compiler) is None:
        reasons.append(f"compiled FlexAttention on a CPU needs a C++ compiler, and {compiler} was not found")
    return tuple(reasons)


def _memory_budget(device: torch.device) -> int:
    """A share of all the memory rather than what is free, so that the answer is the same from run to run."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory) * 3 // 4
    return _HOST_MEMORY // 2


def _host_memory() -> int:
    if not hasattr(os, "sysconf"):
        return _ASSUMED_HOST_MEMORY
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in map(Path, _CGROUP_LIMITS):
        if os.access(path, os.R_OK) and (limit := path.read_text().strip()).isdigit():
            sizes.append(int(limit))
    return min(sizes)


# Asked once, at import: objections run on every call, and inside the caller's torch.compile.
_CPU_TOOLCHAIN_OBJECTIONS = _cpu_toolchain_objections()
_HOST_MEMORY = _host_memory()


def needs_float32(problem: Problem) -> bool:
    return problem.k.dtype in dtypes.FP8_DTYPES or problem.out_dtype is not None
