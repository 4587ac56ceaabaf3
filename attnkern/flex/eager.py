"""Runs FlexAttention unfused: it holds every score in memory."""

import contextlib

import torch
from torch._C import DispatchKey

from attnkern.flex.attend import attend
from attnkern.flex.differentiate import differentiate, finished
from attnkern.flex.operands import BackwardOperands, Operands
from attnkern.problem import Gradients
from attnkern.variant import Result

_VMAP_KEYS = (
    DispatchKey.FuncTorchDynamicLayerFrontMode,
    DispatchKey.FuncTorchDynamicLayerBackMode,
    DispatchKey.FuncTorchVmapMode,
    DispatchKey.FuncTorchBatched,
)


def forward(operands: Operands) -> Result:
    with _vmap_switched_on():
        out, lse = attend(operands, {})
    # Autograd forbids a change in place to a view that an op returns.
    return out.detach(), None if lse is None else lse.detach()


def backward(operands: Operands, backward: BackwardOperands) -> Gradients:
    with _vmap_switched_on():
        return finished(differentiate(operands, backward, {}), operands)


def _vmap_switched_on() -> contextlib.AbstractContextManager[object]:
    """Eager Flex applies its mods with vmap, which is off inside an op that a dispatch mode has called."""
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in _VMAP_KEYS:
        excluded = excluded.remove(key)
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)
