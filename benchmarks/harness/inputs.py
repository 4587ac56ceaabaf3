"""The tensors and keywords of a case. Every variant and peer gets the same mods, written as for FlexAttention."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.harness.cases import AnyCase, Case
from benchmarks.harness.cases.cache import CacheCase
from benchmarks.harness.cases.dtypes import ITEMSIZE
from benchmarks.harness.cases.mods import CANVAS, PAGES, Mod

# A packed case has these among its options.
PACKING = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
MODS = ("mask_mod", "score_mod", "block_indices", "block_size")
# Normal values then fill most of the range of e4m3. Dividing by a power of two rounds nothing.
_DESCALE = 1 / 32
_DRAWS_AT_ONCE = 1 << 26
_WIDEST_USUAL_HEAD = 256
MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


class Inputs(NamedTuple):
    q: Tensor  # [batch, seq, heads, dim], or packed [tokens, heads, dim]
    k: Tensor  # or the cache
    v: Tensor
    # Only the keywords that the case needs, so that a commit from before the others can run it.
    options: dict[str, Any]

    @property
    def is_packed(self) -> bool:
        return self.q.ndim == 3

    @property
    def is_cached(self) -> bool:
        return "cache_seqlens" in self.options

    @property
    def is_latent(self) -> bool:
        """Whether V is the first columns of K."""
        return self.k.data_ptr() == self.v.data_ptr()

    @property
    def is_wide(self) -> bool:
        """Whether a head dim is past the limit of FlashAttention and cuDNN."""
        return max(self.q.shape[-1], self.v.shape[-1]) > _WIDEST_USUAL_HEAD

    @property
    def has_mods(self) -> bool:
        return any(name in self.options for name in MODS)

    @property
    def learned(self) -> tuple[Tensor, ...]:
        """What gets a gradient beside q, k and v."""
        bias = self.options.get("bias")
        return (bias,) if bias is not None and bias.requires_grad else ()

    def for_inference(self) -> "Inputs":
        """A bias that wants a gradient would make a forward pass prepare for the backward pass."""
        return self._replace(options=self.options | {"bias": self.learned[0].detach()}) if self.learned else self


def make_inputs(case: AnyCase, device: str) -> Inputs:
    """Seeded normal values. Constant data draws less power, and would run faster than real data does."""
    generator = torch.Generator(device).manual_seed(0)
    inputs = _cached(case, generator) if isinstance(case, CacheCase) else _uncached(case, generator)
    if case.chosen is not None:
        inputs.options["key_indices"] = _chosen_keys(case, generator).view(*inputs.q.shape[:-2], 1, case.chosen)
    # Tensors, since a number would be written to the device in every call.
    for side, tensor in zip("qkv", (inputs.q, inputs.k, inputs.v), strict=True):
        if tensor.itemsize == 1:
            inputs.options[f"{side}_descale"] = torch.tensor(_DESCALE, dtype=torch.float32, device=device)
    return inputs


def offsets_of(lengths: Iterable[int], device: torch.device) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def _normal(size: tuple[int, ...], dtype: str, generator: torch.Generator) -> Tensor:
    """Drawn on the device, where a gigabyte takes milliseconds."""
    if ITEMSIZE[dtype] == 1:
        return _normal(size, "bfloat16", generator).div_(_DESCALE).to(getattr(torch, dtype))
    return torch.randn(size, generator=generator, device=generator.device, dtype=getattr(torch, dtype))


def _shared_options(case: AnyCase, generator: torch.Generator) -> dict[str, Any]:
    options: dict[str, Any] = {"causal": True} if case.causal else {}
    if case.left is not None:
        options["window"] = (case.left, None)
    if case.softcap is not None:
        options["softcap"] = case.softcap
    if case.sinks:
        options["sinks"] = _normal((case.heads,), "float32", generator)
    if case.invariant:
        options["invariant"] = True
    return options


def _uncached(case: Case, generator: torch.Generator) -> Inputs:
    device = generator.device

    def normal(*size: int) -> Tensor:
        return _normal(size, case.dtype, generator)

    def tokens(lengths: tuple[int, ...]) -> tuple[int, ...]:
        if case.is_packed:
            return (sum(lengths),)
        return (1, sum(lengths)) if case.is_one_row else (case.batch, lengths[0])

    q = normal(*tokens(case.lengths), case.heads, case.dim)
    k = normal(*tokens(case.key_lengths), case.kv_heads, case.dim)
    v = k[..., : case.dim_v] if case.latent else normal(*tokens(case.key_lengths), case.kv_heads, case.dim_v)
    options = _shared_options(case, generator)
    if case.alibi:
        options["alibi_slopes"] = torch.exp2(-8 * torch.arange(1, case.heads + 1, device=device) / case.heads)
    if case.bias:
        options["bias"] = normal(1, case.heads, q.shape[1], k.shape[1]).requires_grad_()
    if case.padding is not None:
        options["bias"] = _padding_mask(case, q)
    if case.dropout_p:
        options["dropout_p"] = case.dropout_p
    if case.deterministic:
        options["deterministic"] = True
    if case.out_dtype is not None:
        options["out_dtype"] = getattr(torch, case.out_dtype)
    if case.mod is not None:
        options |= _mod_keywords(case, device)
    if case.blocks is not None:
        rows, keys, chosen = case.blocks
        size = (case.batch, case.seq // rows, case.kv_heads, case.seq // keys)
        drawn = torch.rand(size, generator=generator, device=device).topk(chosen).indices
        options |= {"block_indices": drawn.int(), "block_size": (rows, keys)}
    if case.is_packed:
        offsets = offsets_of(case.lengths, device)
        key_offsets = offsets if case.seq_k is None else offsets_of(case.key_lengths, device)
        options |= zip(PACKING, (offsets, key_offsets, max(case.lengths), max(case.key_lengths)), strict=True)
    return Inputs(q, k, v, options)


def _padding_mask(case: Case, q: Tensor) -> Tensor:
    """With a row in memory for each query, as transformers makes it."""
    lengths = torch.tensor(case.unpadded_lengths, device=q.device)
    mask = torch.arange(case.seq_k or case.seq, device=q.device) < lengths[:, None, None, None]
    if case.padding == "float":
        mask = q.new_zeros(mask.shape).masked_fill_(~mask, torch.finfo(q.dtype).min)
    return mask.repeat(1, 1, case.seq, 1)


def _cached(case: CacheCase, generator: torch.Generator) -> Inputs:
    device = generator.device

    def apart(tensor: Tensor) -> tuple[Tensor, Tensor]:
        return tensor[..., case.dim_v :].contiguous(), tensor[..., : case.dim_v].contiguous()

    def keys_and_values(*tokens: int) -> tuple[Tensor, Tensor]:
        k = _normal((*tokens, case.kv_heads, case.dim), case.cache_dtype, generator)
        if case.through_qv:
            return apart(k)
        if case.latent:
            return k, k[..., : case.dim_v]
        return k, _normal((*tokens, case.kv_heads, case.dim_v), case.cache_dtype, generator)

    tokens = (sum(case.queries),) if case.is_packed else (case.batch, case.queries[0])
    q = _normal((*tokens, case.heads, case.dim), case.dtype, generator)
    cached = [keys - queries * case.writes for queries, keys in zip(case.queries, case.keys, strict=True)]
    options: dict[str, Any] = {"cache_seqlens": torch.tensor(cached, dtype=torch.int32, device=device)}
    options |= _shared_options(case, generator)
    if case.through_qv:
        q, options["qv"] = apart(q)
    if case.is_packed:
        options |= {"cu_seqlens_q": offsets_of(case.queries, device), "max_seqlen_q": max(case.queries)}
    if case.writes:
        options["k_new"], options["v_new"] = keys_and_values(*tokens)
    if case.page_size is None:
        return Inputs(q, *keys_and_values(case.batch, max(case.keys)), options)
    options["page_table"] = _shuffled_pages(case.pages).to(device)
    return Inputs(q, *keys_and_values(sum(case.pages), case.page_size), options)


def _chosen_keys(case: AnyCase, generator: torch.Generator) -> Tensor:
    """`[tokens, n]`. Every key that a query could see is as likely, and they come in any order, with -1 at the end."""
    assert case.chosen is not None
    lists, device = [], generator.device
    sequences = case.requests if isinstance(case, CacheCase) else zip(case.lengths, case.key_lengths, strict=True)
    for queries, keys in sequences:
        columns = torch.arange(max(keys, case.chosen), device=device)
        for positions in torch.arange(keys - queries, keys, device=device)[:, None].split(_DRAWS_AT_ONCE // keys + 1):
            is_hidden = (columns > (positions if case.causal else keys - 1)).expand(len(positions), -1)
            if case.left is not None:
                is_hidden = is_hidden | (columns < positions - case.left)
            draws = torch.rand(is_hidden.shape, generator=generator, device=device).masked_fill_(is_hidden, -1)
            best, chosen = draws.topk(case.chosen)
            lists.append(chosen.masked_fill_(best < 0, -1).int())
    return torch.cat(lists)


def mask_of_chosen_keys(inputs: Inputs) -> Tensor:
    """`[batch, 1, seq_q, seq_k]`, for a peer that takes only a mask. It holds the causal mask and the window too."""
    lists, keys = inputs.options["key_indices"].transpose(1, 2).long(), inputs.k.shape[1]
    # The last column takes the padding.
    mask = lists.new_zeros((*lists.shape[:3], keys + 1), dtype=torch.bool)
    return mask.scatter_(3, lists.where(lists >= 0, keys), True)[..., :keys].contiguous()


def _shuffled_pages(counts: tuple[int, ...]) -> Tensor:
    """Each page belongs to one request. Entries past a request's end are 0, since a peer may read them."""
    table = torch.zeros(len(counts), max(counts), dtype=torch.int32)
    in_use = torch.arange(max(counts)) < torch.tensor(counts)[:, None]
    table[in_use] = torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    return table


def make_output_gradient(inputs: Inputs) -> Tensor:
    q = inputs.q
    generator = torch.Generator(q.device).manual_seed(1)
    return torch.randn((*q.shape[:-1], inputs.v.shape[-1]), generator=generator, device=q.device, dtype=q.dtype)


def _mod_keywords(case: Case, device: torch.device) -> dict[str, Any]:
    assert case.mod is not None
    found: dict[str, Any] = {}
    if case.has_documents:
        found["mask_mod"] = document_mask(document_ids(case, device))
    elif case.has_pages:
        ids, owners = document_ids(case, device), key_owners(case).to(device)
        found["mask_mod"] = lambda b, h, q_idx, kv_idx: ids[q_idx] == owners[kv_idx]
    elif case.mod.mask is not None:
        found["mask_mod"] = _mask(case.mod)
    if case.mod.score is not None:
        found["score_mod"] = _score(case.mod, case.heads)
    return found


def document_ids(case: Case, device: torch.device) -> Tensor:
    return torch.repeat_interleave(torch.tensor(case.lengths)).to(device, torch.int32)


def key_owners(case: Case) -> Tensor:
    """The sequence that each key of the row belongs to, when whole pages are shuffled."""
    pages = document_ids(case, torch.device("cpu")).view(-1, PAGES.size)
    return pages[torch.randperm(len(pages), generator=torch.Generator().manual_seed(0))].flatten()


def document_mask(ids: Tensor) -> MaskMod:
    return lambda b, h, q_idx, kv_idx: (ids[q_idx] == ids[kv_idx]) & (q_idx >= kv_idx)


def _mask(mod: Mod) -> MaskMod:
    size = mod.size

    def natten(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        reach = size // 2
        row = (q_idx // CANVAS).clamp(reach, CANVAS - 1 - reach)
        column = (q_idx % CANVAS).clamp(reach, CANVAS - 1 - reach)
        return ((row - kv_idx // CANVAS).abs() <= reach) & ((column - kv_idx % CANVAS).abs() <= reach)

    masks: dict[str | None, MaskMod] = {
        "causal": lambda b, h, q_idx, kv_idx: q_idx >= kv_idx,
        "window": lambda b, h, q_idx, kv_idx: (q_idx >= kv_idx) & (q_idx - kv_idx <= size),
        "prefix": lambda b, h, q_idx, kv_idx: (kv_idx < size) | (q_idx >= kv_idx),
        "natten": natten,
    }
    return masks[mod.mask]


def _soft_cap(cap: int, tanh: Callable[[Tensor], Tensor]) -> ScoreMod:
    """Its `with_tanh` gives the same on another `tanh`, for a peer that must be told to approximate it."""

    def score_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return cap * tanh(score / cap)

    vars(score_mod)["with_tanh"] = functools.partial(_soft_cap, cap)
    return score_mod


def _score(mod: Mod, heads: int) -> ScoreMod:
    scores: dict[str | None, ScoreMod] = {
        "noop": lambda score, b, h, q_idx, kv_idx: score,
        "rel": lambda score, b, h, q_idx, kv_idx: score + (q_idx - kv_idx),
        "head_bias": lambda score, b, h, q_idx, kv_idx: score + 2 * h,
        "alibi": lambda score, b, h, q_idx, kv_idx: score + (kv_idx - q_idx) * torch.exp2(-8.0 * (h + 1) / heads),
        "softcap": _soft_cap(mod.size, torch.tanh),
    }
    return scores[mod.score]
