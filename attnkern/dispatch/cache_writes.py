"""Carries out a checked call of `write_cache`: by a kernel where one can run, and otherwise in plain PyTorch."""

import typing
from typing import Any

import torch

from attnkern import replay
from attnkern.dispatch import backends
from attnkern.dispatch.ops import define, pin_offset
from attnkern.problem import CacheWrite
from attnkern.reference import paged_kv
from attnkern.triton.backend import IS_INSTALLED

if IS_INSTALLED:
    from attnkern.triton.kvcache import slots


def write(call: CacheWrite) -> None:
    (_op if torch.compiler.is_compiling() else _replayed)(*call)


def _write(*fields: Any) -> None:
    call = CacheWrite(*fields)
    if call.slots.shape[0] == 0 or 0 in call.k_cache.shape[:3]:
        return
    if IS_INSTALLED and call.k.device.type == backends.KERNEL_DEVICE and slots.can_run(call):
        slots.plan(call).run(call.k)
    else:
        paged_kv.write_slots(replay.with_fixed_sizes(call))
    # Autograd cannot see a kernel's writes, and may have saved the cache for some other gradient.
    replay.as_one_step(torch.autograd.graph.increment_version, (call.k_cache, call.v_cache))


def _pin_offsets(*fields: Any) -> None:
    call = CacheWrite(*fields)
    pin_offset(call.k_cache)
    pin_offset(call.v_cache)


_TYPES = typing.get_type_hints(CacheWrite) | {"return": None}
_op = define("write_cache", _TYPES, replay.replayed(_write), _pin_offsets, mutates=("k_cache", "v_cache"))
_replayed = replay.replayed(_write, in_place_of=_op)
