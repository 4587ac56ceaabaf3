"""What attention should return, and how far from it a result may be.

Nothing here imports the package under test, so no commit grades itself.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

Window = tuple[int | None, int | None]

# The batch and the rows are cut so that a float64 temporary holds about this many elements.
_BUDGET = 1 << 25
# K and V are widened again for each part of the rows.
_FEWEST_ROWS = 256
_FLOAT32 = torch.finfo(torch.float32)


class _Dense(NamedTuple):
    out: Tensor  # [batch, rows, heads, dim_v]
    lse: Tensor  # [batch, heads, rows]
    # [batch, rows, heads, 1]: how large a row's output is before its terms cancel. Rounding errors grow with it.
    size: Tensor


def attention(
    q: Tensor, k: Tensor, v: Tensor, *, dtype: torch.dtype = torch.float64, rows: Tensor | None = None, **options: Any
) -> tuple[Tensor, Tensor]:
    """Output and log-sum-exp of plain dense attention, with every intermediate tensor in `dtype`.

    `options` are `causal`, `window`, `scale`, `softcap`, `alibi_slopes` and `sinks`, and for dropout `dropout_p` with
    `keep`, a boolean `[batch, heads, seq_q, seq_k]`. `rows` keeps only those queries. The lse is at least float32.
    """
    dense = _dense(q, k, v, dtype, rows, **options)
    return dense.out, dense.lse


def check(
    out: Tensor, lse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, *, rows: Tensor | None = None, **options: Any
) -> float:
    """Raises AssertionError unless `out` and `lse` are right. Returns the relative L2 error of `out`.

    Right means: within twice the error of plain PyTorch in the dtype of `q`, plus a rounding term, both measured
    against float64. Errors are relative to the size of their row: in a long causal sequence the first rows are a
    hundred times larger than the last, and an absolute bound would accept anything there.

    `out` and `lse` are whole. With `rows`, the other rows are only checked for NaN and infinity, and a message
    counts rows along the sample.
    """
    batch, seq_q, heads, _ = q.shape
    check_form("out", out, (batch, seq_q, heads, v.shape[3]), q.dtype, q.device)
    require(bool(out.isfinite().all()), "out holds NaN or infinity")
    if lse is not None:
        check_form("lse", lse, (batch, heads, seq_q), torch.float32, q.device)
        require(bool((lse < math.inf).all()), "lse holds NaN or +inf")
    if rows is not None:
        rows = rows.to(q.device)
        out, lse = out[:, rows], None if lse is None else lse[:, :, rows]
    if out.numel() == 0:
        return 0.0

    exact = _dense(q, k, v, torch.float64, rows, **options)
    plain = _dense(q, k, v, q.dtype, rows, **options)
    if not plain.out.isfinite().all():
        # The scores overflowed the dtype, which excuses nothing: kernels keep them in float32.
        plain = _dense(q, k, v, torch.promote_types(q.dtype, torch.float32), rows, **options)
    # Roundings in the accumulator: a few for exp, log and the scale, and a random walk along each of the two sums.
    steps = 16 + math.sqrt(q.shape[3]) + math.sqrt(k.shape[1])
    _check_out(out, exact, plain, steps, k.shape[1])
    if lse is not None:
        _check_lse(lse, exact, plain, steps, q.dtype)
    return float((out - exact.out).norm() / exact.out.norm().clamp(min=torch.finfo(q.dtype).tiny))


def _check_out(out: Tensor, exact: _Dense, plain: _Dense, steps: float, seq_k: int) -> None:
    require(not bool(((exact.size == 0) & (out != 0)).any()), "out is not 0 in a row that has nothing to attend to")
    stored, accumulated = torch.finfo(out.dtype), torch.finfo(torch.promote_types(out.dtype, torch.float32))
    # Below this size weights underflow, and their error no longer shrinks with them.
    underflow = max(stored.tiny, accumulated.tiny / accumulated.eps) * math.sqrt(seq_k + 1)
    size = exact.size.clamp(min=underflow)
    # The weights are rounded to the dtype once, and so is the output.
    rounding = 2 * stored.eps + steps * accumulated.eps
    check_within("out[batch, row, head, dim]", out, exact.out, plain.out, size, rounding)


def _check_lse(lse: Tensor, exact: _Dense, plain: _Dense, steps: float, dtype: torch.dtype) -> None:
    empty = exact.lse == -math.inf
    require(torch.equal(lse == -math.inf, empty), "lse is not -inf in exactly the rows that see no key and no sink")
    actual, expected, baseline = (tensor.masked_fill(empty, 0) for tensor in (lse, exact.lse, plain.lse))
    size = expected.abs().clamp(min=1)
    # Rounding the weights changes their sum by a factor, and so its logarithm by a term that does not grow with it.
    rounding = torch.finfo(dtype).eps / 2 / size + steps * _FLOAT32.eps
    check_within("lse[batch, head, row]", actual, expected, baseline, size, rounding)


def check_within(
    name: str, actual: Tensor, exact: Tensor, plain: Tensor, size: Tensor, rounding: Tensor | float
) -> None:
    plain_error = float(((plain - exact).abs() / size).nan_to_num(nan=0, posinf=0).max())
    allowed = ((2 * plain_error + rounding) * size).expand_as(exact)
    excess = (actual - exact).abs() / allowed
    if not bool((excess <= 1).all()):
        worst = tuple(int(index) for index in torch.unravel_index(excess.argmax().cpu(), excess.shape))
        raise AssertionError(
            f"{name} at {list(worst)} is {float(actual[worst]):.8g}; expected {float(exact[worst]):.8g} within "
            f"{float(allowed[worst]):.3g}. {int((excess > 1).sum())} of {excess.numel()} values are out of bounds; "
            f"plain PyTorch's relative error is {plain_error:.3g}"
        )


def check_form(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    require(tensor.shape == shape, f"{name} has shape {tuple(tensor.shape)}; expected {shape}")
    require(tensor.dtype == dtype, f"{name} has dtype {tensor.dtype}; expected {dtype}")
    require(tensor.device == device, f"{name} is on device {tensor.device}; expected {device}")


def require(condition: bool, message: str) -> None:
    """Unlike `assert`, survives `python -O`."""
    if not condition:
        raise AssertionError(message)


@torch.no_grad()
def _dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dtype: torch.dtype,
    rows: Tensor | None,
    **options: Any,
) -> _Dense:
    rows = torch.arange(q.shape[1], device=q.device) if rows is None else rows.to(q.device)
    step = max(_FEWEST_ROWS, _BUDGET // max(1, q.shape[2] * k.shape[1]))
    outs, lses, sizes = zip(*(_dense_rows(q, k, v, dtype, some, **options) for some in rows.split(step)), strict=True)
    return _Dense(torch.cat(outs, 1), torch.cat(lses, 2), torch.cat(sizes, 1))


def _dense_rows(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dtype: torch.dtype,
    rows: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    keep: Tensor | None = None,
    dropout_p: float = 0.0,
) -> _Dense:
    require(keep is not None or not dropout_p, "dropout_p is given without keep")
    batch, seq_q, heads, dim = q.shape
    _, seq_k, kv_heads, dim_v = v.shape
    ahead = torch.arange(seq_k, device=q.device) - (rows[:, None] + seq_k - seq_q)
    hidden = hidden_keys(ahead, causal, window)

    parts = []
    for some in _batch_spans(batch, heads * seq_k * max(len(rows), dim, dim_v)):
        queries = q[some, rows].to(dtype).unflatten(2, (kv_heads, heads // kv_heads))
        scores = torch.einsum("bikgd,bjkd->bkgij", queries, k[some].to(dtype)).flatten(1, 2)
        scores = scores * (dim**-0.5 if scale is None else scale)
        if softcap is not None:
            scores = softcap * torch.tanh(scores / softcap)
        if alibi_slopes is not None:
            slopes = alibi_slopes.expand(batch, heads)[some, :, None, None]
            scores = scores - (slopes.to(wide(dtype)) * ahead.abs()).to(dtype)
        weights, lse = softmax(scores, hidden, sinks)
        if keep is not None:
            weights = weights * keep[some][:, :, rows] / (1 - dropout_p)
        values = v[some].to(dtype)
        out = _weighted_sum(weights, values)
        size = torch.maximum(out.abs(), _weighted_sum(weights.square(), values.square()).sqrt())
        parts.append((out, lse, size.amax(3, keepdim=True)))
    return _Dense(*(torch.cat(pieces) for pieces in zip(*parts, strict=True)))


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _batch_spans(batch: int, elements_each: int) -> Iterator[slice]:
    step = max(1, _BUDGET // max(1, elements_each))
    return (slice(first, first + step) for first in range(0, max(1, batch), step))


def hidden_keys(ahead: Tensor, causal: bool, window: Window | None) -> Tensor:
    """Which keys a query cannot see, given how far each is ahead of it."""
    left, right = window or (None, None)
    hidden = ahead > 0 if causal else torch.zeros_like(ahead, dtype=torch.bool)
    if left is not None:
        hidden |= ahead < -left
    if right is not None:
        hidden |= ahead > right
    return hidden


def softmax(scores: Tensor, hidden: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """The keys' weights and the lse. The sink is one more column, of -inf where there is none."""
    sink = scores.new_full((*scores.shape[:3], 1), -math.inf)
    if sinks is not None:
        sink.copy_(sinks[:, None, None])
    logits = torch.cat([scores.masked_fill(hidden, -math.inf), sink], dim=3)
    # Emptiness is read from the mask and not from the scores, so that an overflow shows as NaN.
    weights = logits.softmax(3)[..., :-1].masked_fill(hidden.all(1, keepdim=True), 0)
    return weights, logits.to(wide(scores.dtype)).logsumexp(3)


def _weighted_sum(weights: Tensor, values: Tensor) -> Tensor:
    kv_heads = values.shape[2]
    grouped = weights.unflatten(1, (kv_heads, weights.shape[1] // kv_heads))
    return torch.einsum("bkgij,bjkd->bikgd", grouped, values).flatten(2, 3)
