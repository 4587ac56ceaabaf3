"""Runs FlexAttention unfused: it holds every score in memory, and applies its mods with vmap."""

from attnkern._torch import vmap_enabled
from attnkern.flex.attend import attend
from attnkern.flex.differentiate import differentiate, finished
from attnkern.flex.operands import BackwardOperands, FlexResult, Operands
from attnkern.problem import Gradients


def forward(operands: Operands) -> FlexResult:
    with vmap_enabled():
        out, lse, of_keys = attend(operands, {})
    # Autograd forbids a change in place to a view that an op returns.
    return out.detach(), None if lse is None else lse.detach(), of_keys


def backward(operands: Operands, backward: BackwardOperands) -> Gradients:
    with vmap_enabled():
        return finished(differentiate(operands, backward, {}), operands)
