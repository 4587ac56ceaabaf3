"""What attention should return, and how far from it a result may be.

Nothing here imports the package under test, so no commit grades itself.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.harness.oracles.mod_oracle import Mods, split_options

Window = tuple[int | None, int | None]
Descale = Tensor | float | None

# The batch and the rows are cut so that a float64 temporary holds about this many elements.
_BUDGET = 1 << 25
# K and V are widened again for each part of the rows.
_FEWEST_ROWS = 256
_FLOAT32 = torch.finfo(torch.float32)
# With fp8 queries a row's weights are scaled so that the largest is this, and rounded to e4m3.
_TOP_WEIGHT = 256
_E4M3 = torch.finfo(torch.float8_e4m3fn)
# Hopper's fp8 products cut each term off at this fraction of their running sum, or of the largest term.
_LAST_BIT = 2.0**-13
# After so many keys at the most, the running sum of values moves to float32.
_KEYS_A_SUM = 128


class _Dense(NamedTuple):
    out: Tensor  # [batch, rows, heads, dim_v]
    lse: Tensor  # [batch, heads, rows]
    # [batch, rows, heads, 1]: how large a row's output is before its terms cancel. Rounding errors grow with it.
    size: Tensor
    # [batch, heads, rows]: how far fp8 products, or the rounding of what a mod adds, may move a row's logits, as a
    # mean under its weights. Otherwise 0.
    drift: Tensor


class Distance(NamedTuple):
    """L2 norms."""

    error: float
    exact: float


def attention(
    q: Tensor, k: Tensor, v: Tensor, *, dtype: torch.dtype = torch.float64, rows: Tensor | None = None, **options: Any
) -> tuple[Tensor, Tensor]:
    """Output and log-sum-exp of plain dense attention, with every intermediate tensor in `dtype`.

    `options` are `causal`, `window`, `scale`, `softcap`, `alibi_slopes`, `sinks` and the three descales, and for
    dropout `dropout_p` with `keep`, a boolean `[batch, heads, seq_q, seq_k]`. An fp8 `out_dtype` saturates the output,
    and none rounds it. `rows` keeps only those queries. The lse is at least float32. So are logits after a
    `score_mod` or a `bias`; these, `mask_mod`, `block_mask`, `key_indices` and `origin` are in `mod_oracle`.

    An fp8 `dtype` means float32, but for the weights: they are summed, and then rounded to e4m3.
    """
    dense = _dense(q, k, v, dtype, rows, **options)
    return dense.out, dense.lse


def check(
    out: Tensor, lse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, *, rows: Tensor | None = None, **options: Any
) -> float:
    """Raises AssertionError unless `out` and `lse` are right. Returns the relative L2 error of `out`.

    Right means: within twice the error of plain PyTorch in the dtype of `q`, plus a rounding term, both measured
    against float64. Errors are relative to the size of their row: in a long causal sequence the first rows are a
    hundred times larger than the last, and an absolute bound would accept anything there. For fp8 queries the
    rounding term also holds what the short running sums of fp8 tensor cores lose.

    `out` and `lse` are whole. With `rows`, the other rows are only checked for NaN and infinity, and a message
    counts rows along the sample.
    """
    error, exact = measure(out, lse, q, k, v, rows=rows, **options)
    return error / max(exact, torch.finfo(_unless_fp8(q.dtype, torch.float32)).tiny)


def measure(
    out: Tensor, lse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, *, rows: Tensor | None = None, **options: Any
) -> Distance:
    """`check`, for a caller that adds up the errors of several parts."""
    batch, seq_q, heads, _ = q.shape
    out_dtype = result_dtype(q, options.get("out_dtype"))
    check_form("out", out, (batch, seq_q, heads, v.shape[3]), out_dtype, q.device)
    out = widened(out.detach())
    require(bool(out.isfinite().all()), "out holds NaN or infinity")
    if lse is not None:
        check_form("lse", lse, (batch, heads, seq_q), torch.float32, q.device)
        require(bool((lse < math.inf).all()), "lse holds NaN or +inf")
    if rows is not None:
        rows = rows.to(q.device)
        out, lse = out[:, rows], None if lse is None else lse[:, :, rows]
    if out.numel() == 0:
        return Distance(0.0, 0.0)

    exact = _dense(q, k, v, torch.float64, rows, **options)
    plain = _dense(q, k, v, q.dtype, rows, **options)
    if not plain.out.isfinite().all():
        # The scores overflowed the dtype, which excuses nothing: kernels keep them in float32.
        plain = _dense(q, k, v, wide(q.dtype), rows, **options)
    # Roundings in the accumulator: a few for exp, log and the scale, and a random walk along each of the two sums.
    steps = 16 + math.sqrt(q.shape[3]) + math.sqrt(k.shape[1])
    _check_out(out, exact, plain, steps, k.shape[1], q.dtype, out_dtype)
    if lse is not None:
        # A kernel may also widen fp8 to 16 bits.
        _check_lse(lse, exact, plain, steps, _unless_fp8(q.dtype, torch.bfloat16))
    return Distance(float((out - exact.out).norm()), float(exact.out.norm()))


def result_dtype(q: Tensor, out_dtype: torch.dtype | None) -> torch.dtype:
    return out_dtype or _unless_fp8(q.dtype, torch.bfloat16)


def _check_out(
    out: Tensor, exact: _Dense, plain: _Dense, steps: float, seq_k: int, dtype: torch.dtype, out_dtype: torch.dtype
) -> None:
    require(not bool(((exact.size == 0) & (out != 0)).any()), "out is not 0 in a row that has nothing to attend to")
    stored, accumulated = torch.finfo(_unless_fp8(dtype, torch.float32)), torch.finfo(wide(dtype))
    # Below this size weights underflow, and their error no longer shrinks with them.
    underflow = max(stored.tiny, accumulated.tiny / accumulated.eps) * math.sqrt(seq_k + 1)
    size = exact.size.clamp(min=underflow)
    # The weights are rounded to the dtype once, and so is the output.
    rounding: Any = 2 * stored.eps + steps * accumulated.eps
    # A weight moves with its own logit and against the lse.
    rounding = rounding + 2 * exact.drift.transpose(1, 2)[..., None]
    if dtype.itemsize == 1:
        rounding = rounding + _fp8_rounding(seq_k)
    if out_dtype != dtype or dtype.itemsize == 1:
        # Half a step at each value. Half a step at the size of the row would let an fp8 output hide much.
        result = torch.finfo(out_dtype)
        rounding = rounding + result.eps / 2 * out.abs().double().clamp(min=result.tiny) / size
    check_within("out[batch, row, head, dim]", out, exact.out, plain.out, size, rounding)


def _fp8_rounding(seq_k: int) -> float:
    """What fp8 tensor cores may add to plain PyTorch's error, relative to the size of each row."""
    # A kernel scales a weight by the largest so far, so it rounds other numbers, and equal ones all the same way.
    weights = _E4M3.eps / 2
    # Each key loses less than the last bit of its block's sum. The blocks add up like the output, so no more is lost
    # in a longer row.
    values = min(seq_k, _KEYS_A_SUM) * _LAST_BIT
    return weights + values


def _lost_from_products(queries: Tensor, keys: Tensor) -> Tensor:
    """How far an fp8 tensor core may be from each dot product.

    Each term is cut towards zero, by less than the last bit of the running sum. That sum grows to about the result
    plus a random walk over the terms, so on the way its last bit is half as large. Cuts of opposite signs cancel. That
    leaves half a bit for each term without a partner, and a random walk over the others, whose deviation is below a
    quarter of `sqrt(dim)` bits and is allowed four times.
    """
    queries, keys = queries.float(), keys.float()
    running = _products(queries, keys).abs_() + _products(queries.square(), keys.square()).sqrt_()
    bits = _products(queries.sign(), keys.sign()).abs_() / 2 + math.sqrt(keys.shape[3])
    return _LAST_BIT * running * bits


def _check_lse(lse: Tensor, exact: _Dense, plain: _Dense, steps: float, dtype: torch.dtype) -> None:
    empty = exact.lse == -math.inf
    require(torch.equal(lse == -math.inf, empty), "lse is not -inf in exactly the rows that see no key and no sink")
    actual, expected, baseline = (tensor.masked_fill(empty, 0) for tensor in (lse, exact.lse, plain.lse))
    size = expected.abs().clamp(min=1)
    # Rounding the weights changes their sum by a factor, and so its logarithm by a term that does not grow with it.
    rounding = (torch.finfo(dtype).eps / 2 + exact.drift) / size + steps * _FLOAT32.eps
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
    mods, options = split_options(options)
    parts = [_dense_rows(q, k, v, dtype, some, mods, **options) for some in rows.split(step)]
    outs, lses, sizes, drifts = zip(*parts, strict=True)
    return _Dense(torch.cat(outs, 1), torch.cat(lses, 2), torch.cat(sizes, 1), torch.cat(drifts, 2))


def _dense_rows(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dtype: torch.dtype,
    rows: Tensor,
    mods: Mods,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    keep: Tensor | None = None,
    dropout_p: float = 0.0,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    out_dtype: torch.dtype | None = None,
) -> _Dense:
    require(keep is not None or not dropout_p, "dropout_p is given without keep")
    batch, seq_q, heads, dim = q.shape
    _, seq_k, kv_heads, dim_v = v.shape
    ahead = torch.arange(seq_k, device=q.device) - (rows[:, None] + seq_k - seq_q)
    outside_the_band = hidden_keys(ahead, causal, window)
    scale = dim**-0.5 if scale is None else scale
    rounds_weights, dtype = dtype.itemsize == 1, _unless_fp8(dtype, torch.float32)
    # Descales apply to the products. Applied to the inputs they would round values that 16 bits hold exactly.
    q_factor, k_factor, v_factor = (_per_head(descale, q, kv_heads) for descale in (q_descale, k_descale, v_descale))
    score_factor = (scale * q_factor * k_factor)[:, :, None, None]

    parts = []
    for some in _batch_spans(batch, heads * seq_k * max(len(rows), dim, dim_v)):
        queries, keys = take(q, some, rows).to(dtype), k[some].to(dtype)
        scores = _products(queries, keys)
        scores = scores * scale if q_descale is None and k_descale is None else (scores * score_factor[some]).to(dtype)
        if softcap is not None:
            scores = softcap * torch.tanh(scores / softcap)
        if alibi_slopes is not None:
            slopes = alibi_slopes.expand(batch, heads)[some, :, None, None]
            scores = scores - (slopes.to(wide(dtype)) * ahead.abs()).to(dtype)
        pairs = mods.pairs(range(batch)[some], heads, rows, seq_k)
        hidden, logits = mods.hide(outside_the_band, pairs), scores
        if mods.changes_scores:
            logits = mods.logits(scores, hidden, pairs)
            hidden = logits == -math.inf
        weights, lse = softmax(logits, hidden, sinks)
        drift = torch.zeros_like(lse)
        if mods.changes_scores:
            # Float32 rounds a large logit in the mod, in the change of base, and against the row's largest.
            drift += 2 * _FLOAT32.eps * (weights * logits.masked_fill(hidden, 0).abs()).sum(3)
        if q.itemsize == 1 and dtype == torch.float64:
            slopes = mods.slopes(scores, hidden, pairs) if mods.changes_scores else weights.new_ones(())
            drift += (weights * slopes * _lost_from_products(queries, keys) * score_factor[some].abs()).sum(3)
        weights = weights.to(dtype)
        if rounds_weights:
            weights = _rounded_to_e4m3(weights)
        if keep is not None:
            weights = weights * keep[some][:, :, rows] / (1 - dropout_p)
        values = v[some].to(dtype)
        out = _weighted_sum(weights, values)
        size = torch.maximum(out.abs(), _weighted_sum(weights.square(), values.square()).sqrt())
        if v_descale is not None:
            out, size = ((tensor * v_factor[some, None, :, None]).to(dtype) for tensor in (out, size))
        if out_dtype is not None and out_dtype.itemsize == 1:
            out = out.clamp(-torch.finfo(out_dtype).max, torch.finfo(out_dtype).max)
        parts.append((out, lse, size.amax(3, keepdim=True), drift))
    return _Dense(*(torch.cat(pieces) for pieces in zip(*parts, strict=True)))


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(_unless_fp8(dtype, torch.float32), torch.float32)


def widened(tensor: Tensor) -> Tensor:
    """The same values in a dtype that PyTorch can compute with."""
    return tensor.to(_unless_fp8(tensor.dtype, torch.float32))


def take(tensor: Tensor, *index: Any) -> Tensor:
    """`tensor[index]`, which not every version of PyTorch has for fp8."""
    return tensor.view(torch.uint8)[index].view(tensor.dtype) if tensor.itemsize == 1 else tensor[index]


def _unless_fp8(dtype: torch.dtype, otherwise: torch.dtype) -> torch.dtype:
    return otherwise if dtype.itemsize == 1 else dtype


def _per_head(descale: Descale, q: Tensor, kv_heads: int) -> Tensor:
    """`[batch, heads]`."""
    factor = torch.as_tensor(1.0 if descale is None else descale, dtype=torch.float32, device=q.device)
    return factor.double().expand(q.shape[0], kv_heads).repeat_interleave(q.shape[2] // kv_heads, 1)


def _rounded_to_e4m3(weights: Tensor) -> Tensor:
    if weights.numel() == 0:
        return weights
    top = weights.amax(3, keepdim=True).clamp(min=_FLOAT32.tiny)
    return (weights / top * _TOP_WEIGHT).to(torch.float8_e4m3fn).float() / _TOP_WEIGHT * top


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
    weights = logits.softmax(3)[..., :-1].masked_fill(hidden.all(-1, keepdim=True), 0)
    return weights, logits.to(wide(scores.dtype)).logsumexp(3)


def _products(queries: Tensor, keys: Tensor) -> Tensor:
    kv_heads = keys.shape[2]
    grouped = queries.unflatten(2, (kv_heads, queries.shape[2] // kv_heads))
    return torch.einsum("bikgd,bjkd->bkgij", grouped, keys).flatten(1, 2)


def _weighted_sum(weights: Tensor, values: Tensor) -> Tensor:
    kv_heads = values.shape[2]
    grouped = weights.unflatten(1, (kv_heads, weights.shape[1] // kv_heads))
    return torch.einsum("bkgij,bjkd->bikgd", grouped, values).flatten(2, 3)
