"""The tensors and keywords of a case."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.harness.cases import Case


class Inputs(NamedTuple):
    q: Tensor  # [batch, seq, heads, dim]
    k: Tensor
    v: Tensor
    # Only the keywords that the case needs, so that a commit from before the others can run it.
    options: dict[str, Any]


def make_inputs(case: Case, device: str) -> Inputs:
    """Seeded normal values. Constant data draws less power, and would run faster than real data does."""
    generator = torch.Generator(device).manual_seed(0)

    def normal(*size: int, dtype: str = case.dtype) -> Tensor:
        return torch.randn(size, generator=generator, device=device, dtype=getattr(torch, dtype))

    q = normal(case.batch, case.seq, case.heads, case.dim)
    k = normal(case.batch, case.seq, case.kv_heads, case.dim)
    v = normal(case.batch, case.seq, case.kv_heads, case.dim_v)
    options: dict[str, Any] = {"causal": True} if case.causal else {}
    if case.left is not None:
        options["window"] = (case.left, None)
    if case.softcap is not None:
        options["softcap"] = case.softcap
    if case.alibi:
        options["alibi_slopes"] = torch.exp2(-8 * torch.arange(1, case.heads + 1, device=device) / case.heads)
    if case.sinks:
        options["sinks"] = normal(case.heads, dtype="float32")
    return Inputs(q, k, v, options)
