"""The public functions."""

from typing import Any, Literal, TypedDict, Unpack, overload

from torch import Tensor

from attnkern import reference, registry
from attnkern.validation import Window, validate


class _Options(TypedDict, total=False):
    causal: bool
    window: Window | None
    scale: float | None
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    variant: str | None


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **options: Unpack[_Options]
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Unpack[_Options]
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **options: Unpack[_Options]
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    variant: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Softmax attention over `[batch, seq, heads, dim]` tensors with any strides.

    Query `i` sits at position `p = i + seq_k - seq_q`. Query head `h` reads KV head `h // (heads // kv_heads)`.
    A row that sees no key gives zeros.

    Args:
        q: `[batch, seq_q, heads, dim]`.
        k: `[batch, seq_k, kv_heads, dim]`.
        v: `[batch, seq_k, kv_heads, dim_v]`.
        causal: A query sees the keys up to `p`.
        window: `(left, right)`: a query sees keys `p - left` to `p + right`, inclusive. None leaves a side open.
        scale: Multiplies the scores; `dim ** -0.5` by default.
        softcap: A scaled score `s` becomes `softcap * tanh(s / softcap)`.
        alibi_slopes: `[heads]` or `[batch, heads]`. Adds `-slope * abs(p - j)` to the score of key `j`.
        sinks: `[heads]`. One more logit per head in the softmax, with no value.
        return_lse: Also return each row's natural log-sum-exp, float32 `[batch, heads, seq_q]`.
        variant: One of `variants()`, or None for the fastest that fits.

    Returns:
        The output, `[batch, seq_q, heads, dim_v]` in the dtype of `q`; with `return_lse`, `(output, lse)`.

    Raises:
        TypeError, ValueError: An argument is malformed.
        Unsupported: The named variant, or with no name every variant, cannot run this problem.
    """
    problem = validate(
        q,
        k,
        v,
        causal=causal,
        window=window,
        scale=scale,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        return_lse=return_lse,
    )
    chosen = registry.select(problem, variant)
    out, lse = reference.without_keys(problem) if problem.is_empty else chosen.forward(problem)
    if not return_lse:
        return out
    assert lse is not None
    return out, lse


def variants() -> tuple[str, ...]:
    """The name of every variant, in order of preference, whether or not it can run on this machine."""
    return tuple(variant.name for variant in registry.VARIANTS)


def explain(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> dict[str, tuple[str, ...]]:
    """For each variant, the reasons why it cannot run `attention(q, k, v, **options)`. No reasons means it can."""
    if (name := options.pop("variant", None)) is not None:
        registry.named(name)
    problem = validate(q, k, v, **options)
    return {variant.name: variant.reasons(problem) for variant in registry.VARIANTS}
