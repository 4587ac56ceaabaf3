"""Copies 64 rows that lie anywhere to shared memory, and widens fp8 on the way.

`rows` are three indices for each: its sequence or page, its row there, and its head. A negative row does not exist.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from attnkern.triton.common.load_store import Pointers, row_offsets
from attnkern.triton.hopper.descriptors import shared_layout
from attnkern.triton.hopper.forward.load_kv import COPY_BYTES
from attnkern.triton.hopper.intrinsics import copy_to_shared, reinterpret, sync_role
from attnkern.triton.hopper.mma import WARPGROUP_ROWS
from attnkern.triton.hopper.pipeline import Pipeline, commit, stage_of


@gluon.jit
def load_parts(buffers: gl.tuple, pool: Pointers, rows: gl.tuple, FIRST: gl.constexpr) -> gl.tuple:
    """Of the columns from FIRST on, for `store_parts`."""
    offsets = _offsets(pool, rows)
    loaded: gl.tuple = ()
    for part in gl.static_range(len(buffers)):
        loaded += (_load_part(pool, offsets, FIRST + part * buffers[0].shape[-1], buffers[part].shape[-1]),)
    return loaded


@gluon.jit
def _load_part(pool: Pointers, offsets: gl.tensor, FIRST: gl.constexpr, WIDTH: gl.constexpr) -> gl.tuple:
    """Its addresses, and which of them exist. fp8 has nowhere to wait but in registers, so it is read, four to each."""
    DTYPE: gl.constexpr = pool.base.dtype.element_ty
    PACK: gl.constexpr = 4 if DTYPE.is_fp8() else 1
    layout: gl.constexpr = _copy_layout(DTYPE, WIDTH)
    rows = gl.convert_layout(offsets >> 2 if DTYPE.is_fp8() else offsets, gl.SliceLayout(1, layout))
    rows = gl.multiple_of(rows, 4 if DTYPE.is_fp8() else 8)[:, None]
    columns = FIRST // PACK + gl.arange(0, WIDTH // PACK, gl.SliceLayout(0, layout))[None, :]
    inside = (rows >= 0) & (columns < pool.dim // PACK)
    if DTYPE.is_fp8():
        return (
            gl.load(pool.base.to(gl.pointer_type(gl.int32)) + rows + columns, inside, other=0, cache_modifier=".cg"),
        )
    else:
        return pool.base + rows + columns, inside


@gluon.jit
def store_parts(buffers: gl.tuple, pool: Pointers, loaded: gl.tuple) -> None:
    """What does not exist is filled with zeros."""
    for part in gl.static_range(len(buffers)):
        if pool.base.dtype.element_ty.is_fp8():
            _store_widened(buffers[part], loaded[part][0], pool.base.dtype.element_ty)
        else:
            copy_to_shared(buffers[part], *loaded[part])


@gluon.jit
def _store_widened(buffer: gl.shared_memory_descriptor, fours: gl.tensor, FP8: gl.constexpr) -> None:
    PAIRS: gl.constexpr = buffer.shape[1] // 2
    first, second = gl.inline_asm_elementwise(
        _widening(FP8, buffer.dtype), "=r,=r,r", [fours], (gl.int32, gl.int32), is_pure=True, pack=1
    )
    target = reinterpret(buffer, gl.int32, [WARPGROUP_ROWS, PAIRS], shared_layout(PAIRS, 32, 2, 128))
    target.store(gl.join(first, second).reshape([WARPGROUP_ROWS, PAIRS]))


@gluon.constexpr_function
def _widening(source: gl.dtype, target: gl.dtype) -> str:
    """It is exact. A GPU converts fp8 to float16 only, and bfloat16 is the upper half of a float32."""
    pair = "e4m3x2" if source.is_fp8e4nv() else "e5m2x2"
    text = (
        f".reg .b16 a, b; .reg .b32 x, y; mov.b32 {{a, b}}, $2; cvt.rn.f16x2.{pair} $0, a; cvt.rn.f16x2.{pair} $1, b;"
    )
    for result in ("$0", "$1") if target.is_bf16() else ():
        text += f" mov.b32 {{a, b}}, {result}; cvt.f32.f16 x, a; cvt.f32.f16 y, b; prmt.b32 {result}, x, y, 0x7632;"
    return f"{{ {text} }}"


@gluon.jit
def commit_parts(pipeline: Pipeline, iteration: gl.tensor, pool: Pointers) -> None:
    full = pipeline.full.index(stage_of(pipeline.full, iteration))
    if pool.base.dtype.element_ty.is_fp8():
        commit(pipeline, iteration)
    elif len(pipeline.descriptors) == 0:
        async_copy.mbarrier_arrive(full, increment_count=False)
    else:
        # The barrier counts TMA's arrivals, so each thread first raises the count by its own.
        async_copy.mbarrier_arrive(full, increment_count=True)
        sync_role()
        mbarrier.arrive(full, count=len(pipeline.descriptors))


@gluon.jit
def prefetch(pool: Pointers, rows: gl.tuple, FIRST: gl.constexpr, COLUMNS: gl.constexpr) -> None:
    """To the L2 cache, 64 bytes at a time."""
    DTYPE: gl.constexpr = pool.base.dtype.element_ty
    STEP: gl.constexpr = 8 * 64 // DTYPE.primitive_bitwidth
    PREFETCH: gl.constexpr = "{ .reg .pred inside; setp.ne.b32 inside, $2, 0; @inside prefetch.global.L2 [$1]; }"
    layout: gl.constexpr = _prefetch_layout(DTYPE)
    offsets = gl.convert_layout(_offsets(pool, rows), gl.SliceLayout(1, layout), assert_trivial=True)[:, None]
    columns = FIRST + STEP * gl.arange(0, max(1, COLUMNS // STEP), gl.SliceLayout(0, layout))[None, :]
    inside = ((offsets >= 0) & (columns < pool.dim)).to(gl.int32)
    gl.inline_asm_elementwise(
        PREFETCH, "=r,l,r", [pool.base + offsets + columns, inside], gl.int32, is_pure=False, pack=1
    )


@gluon.jit
def _offsets(pool: Pointers, rows: gl.tuple) -> gl.tensor:
    return gl.where(rows[1] >= 0, row_offsets(pool, *rows), -COPY_BYTES)


@gluon.constexpr_function
def _prefetch_layout(dtype: gl.dtype) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 1], _copy_layout(dtype, 64).threads_per_warp, [4, 1], [1, 0])


@gluon.constexpr_function
def _copy_layout(dtype: gl.dtype, width: int) -> gl.BlockedLayout:
    """The threads of a row fill one line of shared memory."""
    across = min(64, width) * dtype.primitive_bitwidth // (8 * COPY_BYTES.value)
    return gl.BlockedLayout([1, 4 if dtype.is_fp8() else 8], [32 // across, across], [4, 1], [1, 0])


@gluon.jit
def own_rows(pool: Pointers) -> gl.tensor:
    """Counts from 0. Each thread has the rows that it copies."""
    return gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(1, _copy_layout(pool.base.dtype.element_ty, 64)))
