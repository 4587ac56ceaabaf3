"""What attention's gradients should be, and how far from them a result may be.

Nothing here imports the package under test, so no commit grades itself.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.harness.oracles import oracle
from benchmarks.harness.oracles.gradient_rounding import Rounding, Step
from benchmarks.harness.oracles.mod_oracle import Mods, split_options, standing_in

# Batch and rows are cut so that a float64 temporary holds about this many elements.
_BUDGET = 1 << 25
_NAMES = ("dq[batch, row, head, dim]", "dk[batch, key, head, dim]", "dv[batch, key, head, dim]", "d_sinks[head]")

Gradients = tuple[Tensor, Tensor, Tensor, Tensor | None]


class _Options(NamedTuple):
    causal: bool = False
    window: oracle.Window | None = None
    scale: float | None = None
    softcap: float | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    keep: Tensor | None = None
    dropout_p: float = 0.0
    mods: Mods = Mods()


class Share(NamedTuple):
    """What some sequences add to the gradient of a bias or of a captured tensor."""

    exact: Tensor
    plain: Tensor
    rounding: Tensor


def gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None = None,
    *,
    dtype: torch.dtype = torch.float64,
    **options: Any,
) -> Gradients:
    """dq, dk, dv and d_sinks of plain dense attention, by autograd, with every intermediate tensor in `dtype`.

    `options` are those of `oracle.attention`. d_sinks is None where there are no sinks.
    """
    return _differentiate(q, k, v, d_out, d_lse, dtype, _parsed(options))


def check(
    grads: Sequence[Tensor | None],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None = None,
    **options: Any,
) -> float:
    """Raises AssertionError unless `grads` are right. Returns the worst of their relative L2 errors.

    `grads` is dq, dk, dv and perhaps d_sinks. Right means: within twice the error of plain PyTorch in the dtype of
    `q`, plus a rounding term, both measured against float64. Errors are relative to the size of their row before its
    terms cancel: see `gradient_rounding`.
    """
    given = _parsed(options)
    actual = _well_formed(grads, (q, k, v, given.sinks))
    if q.numel() == 0 or k.numel() == 0:
        return _check_without_pairs(actual, _differentiate(q, k, v, d_out, d_lse, torch.float64, given))

    rounding = Rounding(q, k, v, given.sinks, _scale(q, given), given.softcap)
    exact = _differentiate(q, k, v, d_out, d_lse, torch.float64, given, rounding)
    plain = _differentiate(q, k, v, d_out, d_lse, q.dtype, given)
    if not all(gradient is None or gradient.isfinite().all() for gradient in plain):
        # An overflow of the dtype excuses nothing: kernels keep scores and sums in float32.
        plain = _differentiate(q, k, v, d_out, d_lse, oracle.wide(q.dtype), given)

    errors = []
    for name, found, expected, baseline, size in zip(_NAMES, actual, exact, plain, rounding.sizes(exact), strict=False):
        assert expected is not None and baseline is not None
        oracle.require(not bool(((size == 0) & (found != 0)).any()), f"{name} is not 0 where nothing adds to it")
        # A result this small underflows, and its error no longer shrinks with it.
        size = size.clamp(min=rounding.underflow(found.dtype))
        oracle.check_within(name, found, expected, baseline, size, rounding.unit)
        # A gradient whose terms cancel to nothing has no relative error, so its rounding term stands in for it.
        norm = torch.maximum(expected.norm(), (rounding.unit * size).expand_as(expected).norm())
        errors.append(float((found - expected).norm() / norm.clamp(min=math.ulp(0))))
    return max(errors)


def sinks_gradient(
    q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, d_lse: Tensor | None = None, **options: Any
) -> tuple[Tensor, Tensor]:
    """d_sinks in float64, and its rounding term. Packed sequences share their sinks, so both are summed over them."""
    given = _parsed(options)
    has_pairs = q.numel() > 0 and k.numel() > 0
    rounding = Rounding(q, k, v, given.sinks, _scale(q, given), given.softcap) if has_pairs else None
    exact = _differentiate(q, k, v, d_out, d_lse, torch.float64, given, rounding)
    assert exact[3] is not None
    if rounding is not None:
        return exact[3], rounding.unit * rounding.sizes(exact)[3]
    return exact[3], torch.zeros_like(exact[3]) if d_lse is None else 2**-20 * d_lse.double().abs().sum((0, 2))


def captured_shares(
    captured: Sequence[Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None = None,
    **options: Any,
) -> list[Share]:
    """One for each of `captured`: the very tensors that the score mod reads, or the bias."""
    given = _parsed(options)

    def differentiate(dtype: torch.dtype, rounding: Rounding | None = None) -> list[Tensor]:
        leaves = [tensor.detach().to(oracle.wide(dtype)).requires_grad_() for tensor in captured]
        with standing_in(captured, leaves):
            _differentiate(q, k, v, d_out, d_lse, dtype, given, rounding, leaves)
        return [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]

    if q.numel() == 0 or k.numel() == 0:
        return [Share(*tensor.new_zeros((3, *tensor.shape), dtype=torch.float64)) for tensor in captured]
    rounding = Rounding(q, k, v, given.sinks, _scale(q, given), given.softcap)
    exact, plain = differentiate(torch.float64, rounding), differentiate(q.dtype)
    return list(map(Share, exact, plain, (rounding.unit * size for size in rounding.captured_sizes())))


def check_captured(name: str, gradient: Tensor | None, tensor: Tensor, shares: Sequence[Share]) -> None:
    """Raises AssertionError unless `gradient` is the sum of `shares`, in the sense of `check`."""
    oracle.require(gradient is not None, f"{name} is missing")
    assert gradient is not None
    oracle.check_form(name, gradient, tuple(tensor.shape), tensor.dtype, tensor.device)
    oracle.require(bool(gradient.isfinite().all()), f"{name} holds NaN or infinity")
    if gradient.numel() == 0:
        return
    exact, plain, rounding = (torch.stack([part.double() for part in parts]) for parts in zip(*shares, strict=True))
    # The sequences round independently of each other.
    exact, plain, rounding = exact.sum(0), plain.sum(0), rounding.norm(dim=0)
    oracle.require(not bool(((rounding == 0) & (gradient != 0)).any()), f"{name} is not 0 where nothing adds to it")
    stored = torch.finfo(tensor.dtype)
    # A sum that does not depend on its order is in fixed point, where the largest terms set the last bit of all.
    rounding += stored.eps * exact.abs().clamp(min=stored.tiny) + 2**-30 * exact.abs().max()
    oracle.check_within(name, gradient.detach(), exact, plain, rounding, 1.0)


def _parsed(options: dict[str, Any]) -> _Options:
    mods, others = split_options(options)
    return _Options(**others, mods=mods)


def _well_formed(grads: Sequence[Tensor | None], inputs: Sequence[Tensor | None]) -> list[Tensor]:
    oracle.require(len(grads) in (3, 4), f"there are {len(grads)} gradients; expected dq, dk, dv and perhaps d_sinks")
    found = []
    for label, gradient, tensor in zip(_NAMES, grads, inputs, strict=False):
        name = label.partition("[")[0]
        oracle.require((gradient is None) == (tensor is None), f"{name} is missing, or has no input")
        if gradient is not None and tensor is not None:
            oracle.check_form(name, gradient, tuple(tensor.shape), tensor.dtype, tensor.device)
            oracle.require(bool(gradient.isfinite().all()), f"{name} holds NaN or infinity")
            found.append(gradient.detach())
    return found


def _check_without_pairs(actual: Sequence[Tensor], exact: Gradients) -> float:
    """Only the sinks can have a gradient: the sum of d_lse."""
    for name, found, expected in zip(_NAMES, actual, exact, strict=False):
        assert expected is not None
        torch.testing.assert_close(found, expected.to(found.dtype), msg=f"{name} is wrong, with no query-key pair")
    return 0.0


def _scale(q: Tensor, options: _Options) -> float:
    return q.shape[3] ** -0.5 if options.scale is None else options.scale


def _differentiate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
    dtype: torch.dtype,
    options: _Options,
    rounding: Rounding | None = None,
    captured: Sequence[Tensor] = (),
) -> Gradients:
    """The gradients of the `captured` leaves are added to their `grad`."""
    oracle.require(options.keep is not None or not options.dropout_p, "dropout_p is given without keep")
    (batch, _, heads, _), kv_heads = q.shape, k.shape[2]
    # From here on tensors are [batch, heads, seq, dim], and each query head has its own copy of k and v.
    q, k, v, d_out = (tensor.detach().to(dtype).transpose(1, 2) for tensor in (q, k, v, d_out))
    k, v = (tensor.repeat_interleave(heads // kv_heads, 1) for tensor in (k, v))
    sinks = q.new_full((heads,), -math.inf) if options.sinks is None else options.sinks.detach().to(dtype)
    dq, dk, dv, d_sinks = (tensor.new_zeros(tensor.shape, dtype=oracle.wide(dtype)) for tensor in (q, k, v, sinks))

    for some, rows in _spans(batch, heads, q.shape[2], k.shape[2]):
        leaves = [tensor.detach().requires_grad_() for tensor in (q[some, :, rows], k[some], v[some], sinks)]
        d_results = (d_out[some, :, rows], None if d_lse is None else d_lse.detach()[some, :, rows])
        with torch.enable_grad(), torch.autocast(q.device.type, enabled=False):
            step = _attend(leaves, d_results, q, some, rows, options)._replace(captured=captured)
            ends = [(step.out, step.d_out)] + ([] if step.d_lse is None else [(step.lse, step.d_lse)])
            outputs, d_outputs = zip(*ends, strict=True)
            torch.autograd.backward(outputs, d_outputs, retain_graph=bool(captured), inputs=[*leaves, *captured])
        parts = [leaf.grad for leaf in leaves if leaf.grad is not None]
        for total, part in zip((dq[some, :, rows], dk[some], dv[some], d_sinks), parts, strict=True):
            total += part
        if rounding is not None:
            rounding.add(step, parts, some, rows)

    dk, dv = (tensor.unflatten(1, (kv_heads, heads // kv_heads)).sum(2) for tensor in (dk, dv))
    dq, dk, dv = (tensor.transpose(1, 2).to(dtype) for tensor in (dq, dk, dv))
    return dq, dk, dv, None if options.sinks is None else d_sinks.to(dtype)


def _spans(batch: int, heads: int, seq_q: int, seq_k: int) -> Iterator[tuple[slice, slice]]:
    rows = max(1, _BUDGET // max(1, heads * seq_k))
    sequences = max(1, rows // max(1, seq_q))
    for first, row in itertools.product(range(0, batch, sequences), range(0, seq_q, rows)):
        yield slice(first, first + sequences), slice(row, row + rows)


def _attend(
    leaves: Sequence[Tensor],
    d_results: tuple[Tensor, Tensor | None],
    whole_q: Tensor,
    some: slice,
    rows: slice,
    options: _Options,
) -> Step:
    q, k, v, sinks = leaves
    (batch, heads, seq_q, _), seq_k = whole_q.shape, k.shape[2]
    own_rows, mods = torch.arange(seq_q, device=q.device)[rows], options.mods
    ahead = torch.arange(seq_k, device=q.device) - (own_rows[:, None] + seq_k - seq_q)
    pairs = mods.pairs(range(batch)[some], heads, own_rows, seq_k)
    hidden = mods.hide(oracle.hidden_keys(ahead, options.causal, options.window), pairs)

    scores, tanh = q @ k.mT * _scale(q, options), None
    if options.softcap is not None:
        tanh = torch.tanh(scores / options.softcap)
        scores = options.softcap * tanh
    if options.alibi_slopes is not None:
        slopes = options.alibi_slopes.detach().expand(batch, heads)[some, :, None, None]
        scores = scores - (slopes.to(oracle.wide(q.dtype)) * ahead.abs()).to(q.dtype)
    logits, mod_slopes = scores, None
    if mods.changes_scores:
        logits = mods.logits(scores, hidden, pairs)
        hidden = logits == -math.inf
        mod_slopes = mods.slopes(scores, hidden, pairs) if q.dtype == torch.float64 else None
    # A sink of -inf has no gradient, where autograd would find NaN in an empty row.
    weights, lse = oracle.softmax(logits, hidden, sinks.masked_fill(sinks == -math.inf, -math.inf))
    weights = weights.to(q.dtype)
    factor = None if options.keep is None else options.keep[some, :, rows].to(q.dtype) / (1 - options.dropout_p)
    out = (weights if factor is None else weights * factor) @ v
    d_out, d_lse = d_results
    d_lse = None if d_lse is None else d_lse.to(lse.dtype)
    return Step(q, k, v, sinks, hidden, tanh, weights, factor, out, lse, d_out, d_lse, logits, mod_slopes, ())
