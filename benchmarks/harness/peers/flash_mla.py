"""FlashMLA's dense decode on Hopper: one latent head of 576 columns, of which V is the first 512, on pages of 64."""

import importlib
import inspect

import torch

from benchmarks.harness.inputs import Inputs
from benchmarks.harness.peers import Call, require_hopper, require_options, tried
from benchmarks.harness.suite import NOT_INSTALLED, Skip

_NAME = "FlashMLA"
_PAGE = 64
_LATENT_HEAD = (1, 576, 512)  # KV heads, and the dims of K and V


def cached(inputs: Inputs) -> Call:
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
    try:
        module = importlib.import_module("flash_mla")
    except (ImportError, OSError) as error:
        raise Skip(f"{_NAME} {NOT_INSTALLED}: {error}") from None
    require_hopper(_NAME)
    function, keywords = module.flash_mla_with_kvcache, {"causal": options.get("causal", False)}
    if "use_legacy" in inspect.signature(function).parameters:
        keywords["use_legacy"] = True  # SGLang's build keeps the Hopper kernels under that name.
    # The first call fills the schedule in, and later ones reuse it, as the layers of a step do.
    schedule = module.get_mla_metadata(lengths, q.shape[1] * q.shape[2], 1)
    return tried(_NAME, lambda: function(q, k, table, lengths, v.shape[3], *schedule, **keywords)[0].reshape(out_shape))
