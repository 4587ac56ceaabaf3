"""What forward mode should return: PyTorch's own tangents of the plain attention in `oracle.py`."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness.oracles import oracle


@torch.no_grad()
def check(
    t_out: Tensor,
    t_lse: Tensor | None,
    inputs: Sequence[Tensor],
    tangents: Sequence[Tensor],
    *,
    rows: Tensor | None = None,
    **options: Any,
) -> float:
    """As `oracle.check`, given the tangents of q, k and v. Returns the relative L2 error of `t_out`."""
    q, k, v = inputs
    oracle.check_form("t_out", t_out, (*q.shape[:3], v.shape[3]), options.get("out_dtype") or q.dtype, q.device)
    oracle.require(bool(t_out.isfinite().all()), "t_out holds NaN or infinity")
    if rows is not None:
        rows = rows.to(q.device)
        t_out, t_lse = t_out[:, rows], None if t_lse is None else t_lse[:, :, rows]
    out, exact_out, exact_lse = _tangents(inputs, tangents, torch.float64, rows, options)
    _, plain_out, plain_lse = _tangents(inputs, tangents, q.dtype, rows, options)
    steps = 16 + math.sqrt(q.shape[3]) + math.sqrt(k.shape[1])
    rounding = 2 * torch.finfo(q.dtype).eps + steps * torch.finfo(torch.float32).eps
    # The terms of a logit's tangent are rounded at about this size, even in a row where they cancel.
    moved = exact_lse.abs().max().clamp(min=torch.finfo(torch.float32).tiny)
    size = exact_out.abs().amax(3, keepdim=True) + moved * out.abs().amax(3, keepdim=True)
    size = size.clamp(min=torch.finfo(torch.float64).tiny)
    oracle.check_within("t_out[batch, row, head, dim]", t_out, exact_out, plain_out, size, rounding)
    if t_lse is not None:
        oracle.check_within("t_lse[batch, head, row]", t_lse, exact_lse, plain_lse, moved, rounding)
    return float((t_out - exact_out).norm() / exact_out.norm().clamp(min=torch.finfo(torch.float64).tiny))


def _tangents(
    inputs: Sequence[Tensor], tangents: Sequence[Tensor], dtype: torch.dtype, rows: Tensor | None, options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, its tangent and the lse's, which is 0 in a row that has nothing to attend to."""
    attend = partial(oracle.attention, dtype=dtype, rows=rows, **options)
    (out, lse), (t_out, t_lse), *_ = torch.func.jvp(attend, tuple(inputs), tuple(tangents))
    return out, t_out, t_lse.masked_fill(lse == -math.inf, 0)
