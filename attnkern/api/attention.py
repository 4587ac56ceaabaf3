"""The public functions for batches and for packed sequences, and those that describe the variants."""

from typing import Any, Literal, Unpack, overload

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from attnkern import _torch, dispatch
from attnkern.api.validation import validate, validate_either, validate_packed
from attnkern.api.validation.blocks import BlockSize
from attnkern.api.validation.options import Descale, Options, Window
from attnkern.dispatch import backends
from attnkern.mods.ir.traced import MaskMod, ScoreMod
from attnkern.problem import Problem


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **options: Unpack[Options]
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Unpack[Options]
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: bool = False,
    return_max_scores: Literal[True],
    **options: Unpack[Options],
) -> tuple[Tensor, ...]: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: bool = False,
    return_max_scores: bool = False,
    **options: Unpack[Options],
) -> Tensor | tuple[Tensor, ...]: ...
@dispatch.replayed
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
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    mask_mod: MaskMod | None = None,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | None = None,
    key_indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    block_size: BlockSize = (128, 128),
    dropout_p: float = 0,  # 0.0 would make torch.compile(dynamic=True) trace the call twice
    q_descale: Descale | None = None,
    k_descale: Descale | None = None,
    v_descale: Descale | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    deterministic: bool = False,
    invariant: bool = False,
    return_lse: bool = False,
    return_max_scores: bool = False,
    variant: str | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Softmax attention over `[batch, seq, heads, dim]` tensors with any strides.

    Query `i` sits at position `p = i + seq_k - seq_q`. Query head `h` reads KV head `h // (heads // kv_heads)`.
    A row that sees no key gives zeros. Gradients flow from the output and the lse to `q`, `k`, `v`, `sinks`,
    `alibi_slopes`, `bias` and the tensors that `score_mod` reads.

    Args:
        q: `[batch, seq_q, heads, dim]`.
        k: `[batch, seq_k, kv_heads, dim]`.
        v: `[batch, seq_k, kv_heads, dim_v]`.
        causal: A query sees the keys up to `p`.
        window: `(left, right)`: a query sees keys `p - left` to `p + right`, inclusive. None leaves a side open.
        scale: Multiplies the scores; `dim ** -0.5` by default.
        softcap: A scaled score `s` becomes `softcap * tanh(s / softcap)`.
        alibi_slopes: `[heads]` or `[batch, heads]`. Adds `-slope * abs(p - j)` to the score of key `j`.
        bias: Broadcasts to `[batch, heads, seq_q, seq_k]`. Floats are added to the scores; False hides a key.
        sinks: `[heads]`. One more logit per head in the softmax, with no value.
        mask_mod: `(b, h, q_idx, kv_idx) -> bool`, as for FlexAttention: whether the query sees the key.
        score_mod: `(score, b, h, q_idx, kv_idx) -> score`, applied after the cap, ALiBi and bias.
        block_mask: A FlexAttention `BlockMask` for these lengths, in place of `mask_mod`.
        key_indices: `[batch, seq_q, kv_heads or 1, n]`, int32 or int64: the only keys that each query sees, each at
            most once. -1 is padding.
        block_indices: `[batch or 1, query blocks, heads or kv_heads or 1, n]`: the same for blocks. Each block of
            queries can see only the blocks of keys that it lists.
        block_size: `(queries, keys)` in such a block. Both are multiples of 64, or the first is 1.
        dropout_p: The chance that a weight is dropped after the softmax. Follows `torch.manual_seed`.
        q_descale, k_descale, v_descale: What an fp8 tensor is multiplied by: a number, or float32 with one element or
            `[batch, kv_heads]`. `k` and `v` may be fp8 beside a wider `q`.
        out_dtype: float32, float16, bfloat16 or fp8, which saturates. By default that of `q`, or bfloat16 for fp8.
        out: The tensor to write and return, with any strides. Its dtype is the `out_dtype`. Not with gradients.
        deterministic: Gradients are bit-equal from run to run. `torch.use_deterministic_algorithms` also sets it.
        invariant: A row's output and lse have the same bits in training and in serving, whatever the batch. It
            implies `deterministic`. `set_invariant` also sets it.
        return_lse: Also return each row's natural log-sum-exp, float32 `[batch, heads, seq_q]`.
        return_max_scores: Also return each row's largest logit among the keys that it sees, or `-inf`. It is shaped
            like the lse, counts no sink, and has no gradient.
        variant: One of `variants()`, or None for the fastest that fits.

    Returns:
        The output, `[batch, seq_q, heads, dim_v]`; or a tuple of it, the lse and the max scores, without those not
        asked for.

    Raises:
        TypeError, ValueError: An argument is malformed.
        Unsupported: The named variant, or with no name every variant, cannot run this problem.
    """
    call = validate(
        q,
        k,
        v,
        causal=causal,
        window=window,
        scale=scale,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        bias=bias,
        sinks=sinks,
        mask_mod=mask_mod,
        score_mod=score_mod,
        block_mask=block_mask,
        key_indices=key_indices,
        block_indices=block_indices,
        block_size=block_size,
        dropout_p=dropout_p,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        out_dtype=out_dtype,
        out=out,
        deterministic=deterministic,
        invariant=invariant,
        return_lse=return_lse,
        return_max_scores=return_max_scores,
    )
    return dispatch.run(call, variant)


@overload
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[Options],
) -> Tensor: ...
@overload
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    return_lse: Literal[True],
    **options: Unpack[Options],
) -> tuple[Tensor, Tensor]: ...
@overload
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    return_lse: bool = False,
    return_max_scores: Literal[True],
    **options: Unpack[Options],
) -> tuple[Tensor, ...]: ...
@overload
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    return_lse: bool = False,
    return_max_scores: bool = False,
    **options: Unpack[Options],
) -> Tensor | tuple[Tensor, ...]: ...
@dispatch.replayed
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    mask_mod: MaskMod | None = None,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | None = None,
    key_indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    block_size: BlockSize = (128, 128),
    dropout_p: float = 0.0,
    q_descale: Descale | None = None,
    k_descale: Descale | None = None,
    v_descale: Descale | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    deterministic: bool = False,
    invariant: bool = False,
    return_lse: bool = False,
    return_max_scores: bool = False,
    variant: str | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """`attention` within each of several sequences that are packed end to end in `[tokens, heads, dim]` tensors.

    Sequence `b` has the queries from `cu_seqlens_q[b]` up to `cu_seqlens_q[b + 1]`, and its keys likewise. Either
    may be none. A token outside every sequence sees no key, and its gradients are zero.

    Args:
        q: `[tokens_q, heads, dim]`.
        k: `[tokens_k, kv_heads, dim]`.
        v: `[tokens_k, kv_heads, dim_v]`.
        cu_seqlens_q: `[sequences + 1]` offsets, int32 or int64, on the device of `q`.
        cu_seqlens_k: The same for `k` and `v`.
        max_seqlen_q: At least the number of queries in any one sequence.
        max_seqlen_k: The same for keys.

    The options are those of `attention`, with sequences in place of the batch. The indices of a mod count from the
    start of sequence `b`. `bias` and `block_mask` have the lengths `max_seqlen_q` and `max_seqlen_k`.
    `key_indices` is `[tokens_q, kv_heads or 1, n]`, and also counts from the start of the sequence.
    `block_indices` has the query blocks of `max_seqlen_q`. For blocks of one query it may be `[tokens_q, heads, n]`.

    Returns:
        The output, `[tokens_q, heads, dim_v]`; the lse and the max scores are `[heads, tokens_q]`.

    Raises:
        TypeError, ValueError: An argument is malformed. Offsets on a GPU are read only if `ATTNKERN_CHECK=1`;
            otherwise a sequence with a bad offset gives NaN.
        Unsupported: The named variant, or with no name every variant, cannot run this problem.
    """
    call = validate_packed(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        causal=causal,
        window=window,
        scale=scale,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        bias=bias,
        sinks=sinks,
        mask_mod=mask_mod,
        score_mod=score_mod,
        block_mask=block_mask,
        key_indices=key_indices,
        block_indices=block_indices,
        block_size=block_size,
        dropout_p=dropout_p,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        out_dtype=out_dtype,
        out=out,
        deterministic=deterministic,
        invariant=invariant,
        return_lse=return_lse,
        return_max_scores=return_max_scores,
    )
    return dispatch.run(call, variant)


def variants() -> tuple[str, ...]:
    """The name of every variant, in order of preference, whether or not it can run on this machine."""
    return tuple(backends.BACKENDS)


def explain(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> dict[str, tuple[str, ...]]:
    """For each variant, the reasons why it cannot run `attention(q, k, v, **options)`. No reasons means it can.

    To ask about `varlen_attention` or `kvcache_attention`, give its further arguments as keywords.
    """
    if (name := options.pop("variant", None)) is not None:
        backends.named(name)
    problem, mods, _, _ = validate_either(q, k, v, **options)
    if mods is not None and torch.compiler.is_dynamo_compiling():
        # The answer depends on the traced mods, which Dynamo never sees.
        _torch.graph_break("explain takes a bias or a mod only outside a graph: ask before compiling")
        return torch.compiler.disable(explain)(q, k, v, **options)
    if mods is not None and mods.blocks is not None:
        # The form that they take depends on the variant.
        return {name: row.reasons(dispatch.with_traced(problem, mods, name)) for name, row in backends.BACKENDS.items()}
    problem = dispatch.with_traced(problem, mods)
    return {name: backend.reasons(problem) for name, backend in backends.BACKENDS.items()}


def problem_of(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Problem:
    """What a backend would be handed, for the keywords that `explain` takes. For tools that plan without running."""
    return dispatch.with_traced(*validate_either(q, k, v, **options)[:2])
