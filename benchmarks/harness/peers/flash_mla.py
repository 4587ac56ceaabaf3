"""FlashMLA on Hopper: one latent head of 576 columns, of which V is the first 512. Dense decode takes pages of 64."""

import importlib
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from benchmarks.harness.inputs import PACKING, Inputs
from benchmarks.harness.peers import Call, require_hopper, require_options, tried
from benchmarks.harness.suite import NOT_INSTALLED, Skip

_NAME = "FlashMLA"
_PAGE = 64
_LATENT_HEAD = (1, 576, 512)  # KV heads, and the dims of K and V


def cached(inputs: Inputs) -> Call:
    if "key_indices" in inputs.options:
        return sparse(inputs)
    require_options(_NAME, inputs, "cache_seqlens", "causal", "page_table", "cu_seqlens_q", "max_seqlen_q")
    q, k, v, options = inputs
    lengths, table, out_shape = options["cache_seqlens"], options.get("page_table"), (*q.shape[:-1], v.shape[-1])
    if not inputs.is_latent or (*k.shape[2:], v.shape[3]) != _LATENT_HEAD:
        raise Skip(f"{_NAME} takes only one latent head of dims 576 and 512")
    if inputs.is_packed:
        if len(q) != len(lengths) * options["max_seqlen_q"]:
            raise Skip(f"{_NAME} takes the same number of queries for every request")
        q = q.unflatten(0, (len(lengths), -1))
    if table is None and k.shape[1] % _PAGE == 0:
        k = k.view(-1, _PAGE, *k.shape[2:])
        table = torch.arange(len(k), dtype=torch.int32, device=k.device).view(len(lengths), -1)
    if table is None or k.shape[1] != _PAGE:
        raise Skip(f"{_NAME} takes only pages of {_PAGE}")
    module = _module()
    function = module.flash_mla_with_kvcache
    keywords = {"causal": options.get("causal", False), **_for_hopper(function)}
    # The first call fills the schedule in, and later ones reuse it, as the layers of a step do.
    schedule = module.get_mla_metadata(lengths, q.shape[1] * q.shape[2], 1)
    return tried(_NAME, lambda: function(q, k, table, lengths, v.shape[3], *schedule, **keywords)[0].reshape(out_shape))


def sparse(inputs: Inputs) -> Call:
    """Its kernel for bf16 reads rows of one pool, so the indices are turned into those beforehand.

    That kernel also serves a cache: the one for sparse decode takes only an fp8 format of its own.
    """
    known = ("key_indices", "causal", "window", "sinks", "cache_seqlens", "page_table", *PACKING)
    require_options(_NAME, inputs, *known)
    q, k, v, options = inputs
    if "key_indices" not in options:
        raise Skip(f"{_NAME} is called without a cache only on chosen keys")
    if q.requires_grad:
        raise Skip(f"{_NAME} has no backward pass for chosen keys")
    if not inputs.is_latent or (k.shape[-2], v.shape[-1]) != (1, 512) or q.dtype != torch.bfloat16:
        raise Skip(f"{_NAME} takes only one latent head in bf16, with 512 columns of V")
    lists = options["key_indices"].flatten(0, -3).long()
    counts = options["cu_seqlens_q"].diff() if inputs.is_packed else torch.full([len(q)], q.shape[1], device=q.device)
    sequence = torch.repeat_interleave(counts)[:, None, None]
    if "page_table" in options:
        rows = options["page_table"][sequence, lists // k.shape[1]] * k.shape[1] + lists % k.shape[1]
    else:
        rows = lists + (options["cu_seqlens_k"][sequence] if k.ndim == 3 else sequence * k.shape[1])
    function = _module().flash_mla_sparse_fwd
    arguments = (q.flatten(0, -3), k.flatten(0, -3), rows.where(lists >= 0, -1).int(), q.shape[-1] ** -0.5, 512)
    keywords = {"attn_sink": options.get("sinks"), **_for_hopper(function)}
    return tried(_NAME, lambda: function(*arguments, **keywords)[0].view(*q.shape[:-1], 512))


def _module() -> ModuleType:
    try:
        module = importlib.import_module("flash_mla")
    except (ImportError, OSError) as error:
        raise Skip(f"{_NAME} {NOT_INSTALLED}: {error}") from None
    require_hopper(_NAME)
    return module


def _for_hopper(function: Callable[..., Any]) -> dict[str, bool]:
    """SGLang's build keeps the Hopper kernels under this name."""
    return {"use_legacy": True} if "use_legacy" in inspect.signature(function).parameters else {}
