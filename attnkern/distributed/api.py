"""The public function, and the checks that it adds to those of `attention`."""

from typing import Any, Literal, TypedDict, Unpack, overload

import torch
import torch.distributed as dist
from torch import Tensor

from attnkern import _torch, dispatch
from attnkern.api.validation import validate
from attnkern.api.validation.blocks import BLOCK_SIZE
from attnkern.api.validation.options import OPTIONS, Window
from attnkern.backend import Unsupported
from attnkern.dispatch import backends
from attnkern.distributed import passes
from attnkern.distributed.layout import Layout, check_layout
from attnkern.problem import Problem

# Of the options that it refuses, those that are not None when they are switched off.
_DEFAULTS = {"invariant": False, "dropout_p": 0, "block_size": BLOCK_SIZE}

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class RingOptions(TypedDict, total=False):
    """The keywords but for the two `return_` flags, on which the overloads differ."""

    group: dist.ProcessGroup | None
    layout: Layout
    causal: bool
    window: Window | None
    scale: float | None
    softcap: float | None
    sinks: Tensor | None
    deterministic: bool
    variant: str | None


@overload
def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **options: Unpack[RingOptions]
) -> Tensor: ...
@overload
def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Unpack[RingOptions]
) -> tuple[Tensor, Tensor]: ...
@overload
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: bool = False,
    return_max_scores: Literal[True],
    **options: Unpack[RingOptions],
) -> tuple[Tensor, ...]: ...
@overload
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: bool = False,
    return_max_scores: bool = False,
    **options: Unpack[RingOptions],
) -> Tensor | tuple[Tensor, ...]: ...
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    layout: Layout = "zigzag",
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    return_max_scores: bool = False,
    variant: str | None = None,
    **refused: Any,
) -> Tensor | tuple[Tensor, ...]:
    """`attention` over a sequence of which each rank of `group` holds one shard.

    Every rank of the group must make the call with the same shapes and options, and every rank or none must run its
    backward pass. A rank's memory grows only with its shard.

    Args:
        q: This rank's queries, `[batch, local_seq, heads, dim]`, in float16, bfloat16 or float32.
        k: Its keys, `[batch, local_seq, kv_heads, dim]`. Without a mask, their number may differ from the queries'.
        v: Its values, `[batch, local_seq, kv_heads, dim_v]`.
        group: The ranks that share the sequence; by default all.
        layout: Which tokens a rank holds, as for `shard`. "zigzag" gives every rank the same causal work.
        sinks: `[heads]`, the same on every rank. Its gradient comes from this rank's queries, like a parameter's.

    The other options are those of `attention`, and count positions in the whole sequence.

    Returns:
        This rank's shard of the output. Those of the lse and the max scores are `[batch, heads, local_seq]`.

    Raises:
        TypeError, ValueError: An argument is malformed, or the ranks disagree.
        Unsupported: Another option of `attention` is given, or the variant cannot run a shard.
    """
    _refuse(refused)
    check_layout(layout)
    local, *_ = validate(
        q,
        k,
        v,
        causal=causal,
        window=window,
        scale=scale,
        softcap=softcap,
        sinks=sinks,
        deterministic=deterministic,
        return_lse=return_lse,
        return_max_scores=return_max_scores,
    )
    if local.invariant:
        raise Unsupported("ring_attention does not take invariant, which set_invariant has switched on")
    _check_shards(local, layout)
    group = _checked_group(group)
    if (world_size := dist.get_world_size(group)) == 1:
        return dispatch.execute(local, variant)

    if _torch.is_under_transform():
        raise Unsupported("ring_attention cannot run under a torch.func transform, such as vmap or grad")
    if local.has_tangent:
        raise Unsupported("an input has a tangent, and ring_attention has no forward-mode gradient: detach it")
    # No block is larger than the shard, so a variant that can run the shard can run them all.
    backend = backends.select(local._replace(return_lse=True, out_dtype=torch.float32), variant)
    # The sides in `local` were cut down to the length of a shard.
    left, right = (
        None if side is None else min(int(side), world_size * local.seq_k) for side in window or (None, None)
    )
    whole = local._replace(left=left, right=0 if causal else right)
    result = passes.OPS.attend(whole, layout, backend.name, variant is not None, group.group_name)
    return whole.returned(result.out, result)


def _refuse(options: dict[str, Any]) -> None:
    """An option that is switched off may be passed on by a wrapper."""
    for name, value in options.items():
        if name not in OPTIONS:
            raise TypeError(f"ring_attention() got an unexpected keyword argument {name!r}")
        if not (value is None or (name in _DEFAULTS and value == _DEFAULTS[name])):
            raise Unsupported(f"ring_attention does not take {name}")


def _check_shards(local: Problem, layout: Layout) -> None:
    for name, tensor in (("q", local.q), ("k", local.k)):
        if tensor.dtype not in _DTYPES:
            # Blocks are weighted by their float32 statistics, which would cost float64 its precision.
            raise Unsupported(f"{name} has dtype {tensor.dtype}; ring_attention takes float16, bfloat16 and float32")
    if local.left is None and local.right is None:
        return
    if local.seq_k != local.seq_q:
        raise ValueError(f"k has {local.seq_k} tokens; expected {local.seq_q}, as in q, with causal or a window")
    if layout == "zigzag" and local.seq_q % 2:
        raise ValueError(f"q has {local.seq_q} tokens; expected an even number, since a zigzag shard has two chunks")


def _checked_group(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    if group is None:
        if (group := dist.group.WORLD) is None:
            raise ValueError("group is None and there is no default; call torch.distributed.init_process_group first")
    elif isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("group does not have this rank; expected only its members to make the call")
    elif not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group is a {type(group).__name__}; expected a torch.distributed.ProcessGroup or None")
    return group
