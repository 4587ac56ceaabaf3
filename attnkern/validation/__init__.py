"""Turns a caller's arguments into a Problem, or says which of them is wrong."""

from typing import Any

from torch import Tensor

from attnkern.problem import Problem
from attnkern.validation.options import OPTIONS, longest, with_options
from attnkern.validation.tensors import check_offsets, checked_qkv
from attnkern.validation.values import check_values

_PACKING = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")


def validate(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Problem:
    q, k, v = checked_qkv(q, k, v, ("batch", "seq", "heads", "dim"))
    return with_options(q, k, v, q.shape[0], **options)


def validate_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    **options: Any,
) -> Problem:
    q, k, v = checked_qkv(q, k, v, ("tokens", "heads", "dim"))
    check_offsets("cu_seqlens_q", cu_seqlens_q, q)
    check_offsets("cu_seqlens_k", cu_seqlens_k, q)
    if cu_seqlens_k.shape != cu_seqlens_q.shape:
        raise ValueError(
            f"cu_seqlens_k has {cu_seqlens_k.shape[0]} offsets; expected {cu_seqlens_q.shape[0]}, as in cu_seqlens_q"
        )
    dense = with_options(q[None], k[None], v[None], cu_seqlens_q.shape[0] - 1, **options)
    problem = dense._replace(
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=longest("max_seqlen_q", max_seqlen_q, q.shape[0]),
        max_seqlen_k=longest("max_seqlen_k", max_seqlen_k, k.shape[0]),
    )
    check_values(problem)
    return problem


def validate_either(q: Tensor, k: Tensor, v: Tensor, **arguments: Any) -> Problem:
    """For keywords that no public signature has checked. The call is dense if all of the packing is None."""
    parts = {name: arguments.pop(name, None) for name in _PACKING}
    for name in arguments:
        if name not in OPTIONS:
            raise TypeError(f"{name} is an unknown keyword; expected one of {', '.join(OPTIONS + _PACKING)}")
    missing = [name for name, part in parts.items() if part is None]
    if len(missing) == len(_PACKING):
        return validate(q, k, v, **arguments)
    if missing:
        raise TypeError(f"{missing[0]} is None or left out; expected all of {', '.join(_PACKING)}, or none of them")
    return validate_packed(q, k, v, **parts, **arguments)
