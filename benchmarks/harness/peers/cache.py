"""Other libraries' attention to a cache, as in `__init__.py`.

Where every request fills its cache, a peer gets plain keys and values and reads no lengths: its fastest way.
"""

from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import peers
from benchmarks.harness.inputs import Inputs, offsets_of
from benchmarks.harness.peers import Call, require_options, tried
from benchmarks.harness.peers.compiled_flex import forbid_eager_fallback
from benchmarks.harness.suite import Skip

_ALWAYS = ("cache_seqlens", "causal")
_PACKING = ("cu_seqlens_q", "max_seqlen_q")
_FLEX_ROWS = 128
_FLEX_WIDEST_HEAD = 256


def cudnn(inputs: Inputs) -> Call:
    require_options("cuDNN", inputs, *_ALWAYS)
    if not _is_full(inputs):
        raise Skip("cuDNN is not called with uneven lengths")
    return tried("cuDNN", peers.cudnn(inputs._replace(options={"causal": _is_masked(inputs)})))


def fa2(inputs: Inputs) -> Call:
    """The op behind SDPA. Unlike SDPA it aligns a causal mask bottom right."""
    require_options("FlashAttention-2", inputs, *_ALWAYS, *_PACKING)
    q, k, v, options = inputs
    if q.is_cpu:
        raise Skip("FlashAttention-2 does not take these tensors on this device")
    op, queries = torch.ops.aten._flash_attention_forward, _queries(inputs)
    shared = (max(queries), k.shape[1], 0.0, _is_masked(inputs), False)  # the longest, dropout, causal, debug mask
    if _is_full(inputs):
        return tried("FlashAttention-2", lambda: op(q, k, v, None, None, *shared)[0])
    packed = [tensor.flatten(0, -3) for tensor in (q, k, v)]
    offsets = [offsets_of(lengths, q.device) for lengths in (queries, [k.shape[1]] * len(k))]
    used = options["cache_seqlens"]
    return tried("FlashAttention-2", lambda: op(*packed, *offsets, *shared, seqused_k=used)[0].reshape(q.shape))


def fa4(inputs: Inputs) -> Call:
    require_options("FlashAttention-4", inputs, *_ALWAYS, *_PACKING, "page_table")
    q, k, v, options = inputs
    if _is_full(inputs):
        return peers.fa4(Inputs(q, k, v, {"causal": _is_masked(inputs)}))
    function = peers.fa4_module().flash_attn_varlen_func
    keywords = {"seqused_k" if name == "cache_seqlens" else name: value for name, value in options.items()}
    keywords["causal"] = _is_masked(inputs)
    return tried("FlashAttention-4", lambda: function(q, k, v, **keywords)[0])


def flex(inputs: Inputs) -> Call:
    """FlexAttention compiled for this one shape. Its block mask is made beforehand, as one serves every layer."""
    require_options("FlexAttention", inputs, *_ALWAYS, "page_table")
    if inputs.q.shape[3] > _FLEX_WIDEST_HEAD:
        raise Skip(f"FlexAttention is not called with head dims above {_FLEX_WIDEST_HEAD}")
    from torch.nn.attention.flex_attention import flex_attention

    q, k, v, options = inputs
    keywords: dict[str, Any] = {"block_mask": flex_block_mask(inputs), "enable_gqa": q.shape[2] != k.shape[2]}
    if "page_table" in options:
        if q.is_cuda:
            keywords["kernel_options"] = {"BLOCK_N": k.shape[1]}  # A tile of keys must lie within a page.
        k, v = k.flatten(0, 1)[None], v.flatten(0, 1)[None]
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    forbid_eager_fallback()
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    return tried("FlexAttention", lambda: compiled(q, k, v, **keywords).transpose(1, 2))


def sdpa(inputs: Inputs) -> Call:
    """PyTorch's fused CPU kernel, request by request where their lengths differ."""
    require_options("SDPA", inputs, *_ALWAYS, *_PACKING)
    q, k, v, options = inputs
    mask = {"causal": _is_masked(inputs)}
    if _is_full(inputs):
        return peers.sdpa(Inputs(q, k, v, mask))
    requests = zip(q.flatten(0, -3).split(_queries(inputs)), k, v, options["cache_seqlens"].tolist(), strict=True)
    calls = [peers.sdpa(Inputs(rows[None], ks[None, :end], vs[None, :end], mask)) for rows, ks, vs, end in requests]
    return lambda: torch.cat([call() for call in calls], dim=1).view(*q.shape[:-1], -1)


def gpu_reference(inputs: Inputs) -> str:
    """cuDNN, unless it would have to read its mask from memory, or cannot run."""
    is_shifted = _is_masked(inputs) and inputs.q.shape[1] != inputs.k.shape[1]
    return "cudnn" if _is_full(inputs) and not is_shifted else "fa2"


def flex_block_mask(inputs: Inputs) -> Any:
    """None where nothing is hidden. With pages, it is over the pool as one row of keys."""
    from torch.nn.attention.experimental._paged_attention import PagedAttention
    from torch.nn.attention.flex_attention import create_block_mask

    q, k, _, options = inputs
    (batch, seq_q), lengths, is_masked = q.shape[:2], options["cache_seqlens"], _is_masked(inputs)
    if _is_full(inputs) and not is_masked:
        return None

    def sees(request: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return key <= query + lengths[request] - seq_q if is_masked else key < lengths[request]

    if (table := options.get("page_table")) is None:
        return create_block_mask(sees, batch, None, seq_q, k.shape[1], device=q.device)
    (pages, page_size), columns = k.shape[:2], torch.arange(table.shape[1], device=q.device)
    paging = PagedAttention(pages, page_size, batch, device=str(q.device))
    paging.page_table = table.long()
    requests, in_use = (columns * page_size < lengths[:, None]).nonzero(as_tuple=True)
    paging.physical_to_logical[requests, paging.page_table[requests, in_use]] = in_use
    capacity, block = len(columns) * page_size, (_FLEX_ROWS, page_size)
    logical = create_block_mask(sees, batch, None, seq_q, capacity, device=q.device, BLOCK_SIZE=block)
    return paging.convert_logical_block_mask(logical)


def _queries(inputs: Inputs) -> list[int]:
    return inputs.options["cu_seqlens_q"].diff().tolist() if inputs.is_packed else [inputs.q.shape[1]] * len(inputs.q)


def _is_masked(inputs: Inputs) -> bool:
    """A causal mask hides nothing from a request's last query."""
    return inputs.options.get("causal", False) and max(_queries(inputs)) > 1


def _is_full(inputs: Inputs) -> bool:
    """Whether this is plain attention to all of k and v."""
    if inputs.is_packed or "page_table" in inputs.options:
        return False
    return bool((inputs.options["cache_seqlens"] == inputs.k.shape[1]).all())
