"""PyTorch's own compiled FlexAttention, with a BlockMask that is built beforehand, unless blocks are chosen."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention, noop_mask

from benchmarks.harness.inputs import Inputs, MaskMod, ScoreMod
from benchmarks.harness.suite import Skip

_BLOCK = 128
_PAIRS_AT_ONCE = 1 << 26
# Its own tiles for wide heads overflow shared memory.
_WIDE_TILES = {"fwd_BLOCK_M": 64, "fwd_BLOCK_N": 32, "fwd_num_warps": 8, "fwd_num_stages": 2}


def flex(inputs: Inputs, blocks: BlockMask | None = None) -> Callable[[], Tensor]:
    if inputs.q.is_cpu and inputs.q.requires_grad:
        raise Skip("FlexAttention has no backward pass on a CPU")
    q, k, v = (tensor.transpose(1, 2) for tensor in (inputs.q, inputs.k, inputs.v))
    if "block_indices" in inputs.options:
        return _on_chosen_blocks(q, k, v, inputs.options["block_indices"], inputs.options["block_size"])
    if blocks is None:
        blocks = block_mask(inputs.options.get("mask_mod", noop_mask), q.shape[2], q.device)
    score_mod, grouped = inputs.options.get("score_mod"), q.shape[1] != k.shape[1]
    allow_retained_graphs()
    attend = compiled(flex_attention)
    options = _WIDE_TILES if inputs.is_wide and q.is_cuda else kernel_options(q, k)
    return lambda: attend(q, k, v, score_mod, blocks, enable_gqa=grouped, kernel_options=options).transpose(1, 2)


def kernel_options(q: Tensor, k: Tensor) -> Any:
    """Under 128 queries it picks its kernel for decodes.

    That fails where a group's queries outnumber a block's, and in torch 2.11 some gradients after it are wrong.
    """
    is_unfit = q.requires_grad or q.shape[2] * q.shape[1] // k.shape[1] > _BLOCK
    return {"BACKEND": "TRITON"} if q.is_cuda and q.shape[2] < _BLOCK and is_unfit else None


def with_options(inputs: Inputs) -> Callable[[], Tensor]:
    """Our built-in options as mods, on as many keys as queries. Its gradients are always deterministic."""
    q, k, v = (tensor.transpose(1, 2) for tensor in inputs[:3])
    cap, slopes, sinks = map(inputs.options.get, ("softcap", "alibi_slopes", "sinks"))
    is_causal, (left, _) = "causal" in inputs.options, inputs.options.get("window", (None, None))

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        seen = q_idx >= kv_idx if is_causal else noop_mask(b, h, q_idx, kv_idx)
        return seen if left is None else seen & (q_idx - kv_idx <= left)

    def score_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        score = score if cap is None else cap * torch.tanh(score / cap)
        return score if slopes is None else score - slopes[h] * (q_idx - kv_idx).abs()

    if sinks is None:
        return flex(inputs._replace(options={"mask_mod": mask_mod, "score_mod": score_mod}))
    allow_retained_graphs()
    attend, blocks = compiled(_with_sinks), block_mask(mask_mod, q.shape[2], q.device)
    return lambda: attend(q, k, v, score_mod, blocks, sinks).transpose(1, 2)


def _with_sinks(q: Tensor, k: Tensor, v: Tensor, score_mod: ScoreMod, blocks: BlockMask, sinks: Tensor) -> Tensor:
    out, aux = flex_attention(
        q,
        k,
        v,
        score_mod,
        blocks,
        enable_gqa=True,
        kernel_options=kernel_options(q, k),
        return_aux=AuxRequest(lse=True),
    )
    return (out * torch.sigmoid(aux.lse - sinks[:, None])[..., None]).to(q.dtype)  # type: ignore[operator]


def _on_chosen_blocks(q: Tensor, k: Tensor, v: Tensor, indices: Tensor, size: tuple[int, int]) -> Callable[[], Tensor]:
    """Each call makes its BlockMask, by compiled code."""
    if size[0] % _BLOCK or size[1] % _BLOCK:
        raise Skip(f"FlexAttention's own tiles need blocks that are multiples of {_BLOCK}")
    allow_retained_graphs()
    attend, listed, (heads, length) = compiled(flex_attention), compiled(_of_chosen_blocks), q.shape[1:3]

    def call() -> Tensor:
        blocks = listed(indices, size, heads, length, q.requires_grad)
        return attend(q, k, v, None, blocks, enable_gqa=heads != k.shape[1]).transpose(1, 2)

    return call


def _of_chosen_blocks(indices: Tensor, size: tuple[int, int], heads: int, length: int, both_ways: bool) -> BlockMask:
    """All are full, which spares its kernel the mask."""
    lists = indices.transpose(1, 2).repeat_interleave(heads // indices.shape[2], 1)
    counts = torch.full_like(lists[..., 0], lists.shape[3])
    lists = torch.nn.functional.pad(lists, (0, length // size[1] - lists.shape[3])).contiguous()
    partial = (torch.zeros_like(counts), torch.zeros_like(lists))
    return BlockMask.from_kv_blocks(*partial, counts, lists, size, None, (length, length), compute_q_blocks=both_ways)


@functools.cache
def compiled(function: Callable[..., Any], mode: str | None = None) -> Callable[..., Any]:
    """For each shape anew: only with its lengths compiled in does FlexAttention drop its bounds checks."""
    forbid_eager_fallback()
    return torch.compile(function, dynamic=False, fullgraph=True, mode=mode)


def block_mask(mask_mod: MaskMod, length: int, device: torch.device) -> BlockMask:
    """What `create_block_mask` gives for a mask that all sequences and heads share.

    That function holds length x length unless it is compiled, which takes seconds. So it gets a few rows at a time.
    """
    step = max(1, _PAIRS_AT_ONCE // length // _BLOCK) * _BLOCK

    def lists(first: int) -> tuple[Any, ...]:
        def shifted(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
            return mask_mod(b, h, q_idx + first, kv_idx)

        part = create_block_mask(shifted, None, None, min(step, length - first), length, device, _BLOCK)
        return part.kv_num_blocks, part.kv_indices, part.full_kv_num_blocks, part.full_kv_indices

    counts, indices, full_counts, full_indices = (
        torch.cat(parts, 2) for parts in zip(*map(lists, range(0, length, step)), strict=True)
    )
    return BlockMask.from_kv_blocks(counts, indices, full_counts, full_indices, _BLOCK, mask_mod, (length, length))


def forbid_eager_fallback() -> None:
    """Past its limit of recompilations Dynamo runs eagerly, and that would be timed under the compiled name."""
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
    torch._dynamo.config.fail_on_recompile_limit_hit = True


def allow_retained_graphs() -> None:
    """A compiled backward pass may otherwise overwrite what the forward pass saved, and then runs only once."""
    importlib.import_module("torch._functorch.config").donated_buffer = False  # type: ignore[attr-defined]
