"""The tensors and keywords of a case."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.harness.cases import Case

# A packed case has these among its options.
PACKING = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")


class Inputs(NamedTuple):
    q: Tensor  # [batch, seq, heads, dim], or packed [tokens, heads, dim]
    k: Tensor
    v: Tensor
    # Only the keywords that the case needs, so that a commit from before the others can run it.
    options: dict[str, Any]

    @property
    def is_packed(self) -> bool:
        return self.q.ndim == 3


def make_inputs(case: Case, device: str) -> Inputs:
    """Seeded normal values. Constant data draws less power, and would run faster than real data does."""
    generator = torch.Generator(device).manual_seed(0)

    def normal(*size: int, dtype: str = case.dtype) -> Tensor:
        return torch.randn(size, generator=generator, device=device, dtype=getattr(torch, dtype))

    tokens = (case.batch * case.seq,) if case.is_packed else (case.batch, case.seq)
    q = normal(*tokens, case.heads, case.dim)
    k = normal(*tokens, case.kv_heads, case.dim)
    v = normal(*tokens, case.kv_heads, case.dim_v)
    options: dict[str, Any] = {"causal": True} if case.causal else {}
    if case.left is not None:
        options["window"] = (case.left, None)
    if case.softcap is not None:
        options["softcap"] = case.softcap
    if case.alibi:
        options["alibi_slopes"] = torch.exp2(-8 * torch.arange(1, case.heads + 1, device=device) / case.heads)
    if case.sinks:
        options["sinks"] = normal(case.heads, dtype="float32")
    if case.dropout_p:
        options["dropout_p"] = case.dropout_p
    if case.deterministic:
        options["deterministic"] = True
    if case.is_packed:
        offsets = torch.tensor([0, *itertools.accumulate(case.lengths)], dtype=torch.int32, device=device)
        options |= zip(PACKING, (offsets, offsets, max(case.lengths), max(case.lengths)), strict=True)
    return Inputs(q, k, v, options)


def make_output_gradient(inputs: Inputs) -> Tensor:
    q = inputs.q
    generator = torch.Generator(q.device).manual_seed(1)
    return torch.randn((*q.shape[:-1], inputs.v.shape[-1]), generator=generator, device=q.device, dtype=q.dtype)
