"""FlashAttention-3, from vLLM's build or from its own. They share their kernels, and name their arguments apart."""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness.inputs import PACKING, Inputs, offsets_of
from benchmarks.harness.peers import Call, require_hopper, require_options, taken
from benchmarks.harness.suite import NOT_INSTALLED, Skip

_NAME = "FlashAttention-3"
# vLLM's build; its two files as a package of their own; and the upstream build, which alone has a backward pass.
_MODULES = ("vllm.vllm_flash_attn.flash_attn_interface", "vllm_fa3.flash_attn_interface", "flash_attn_interface")
_DESCALES = ("q_descale", "k_descale", "v_descale")
_SHARED = ("causal", "window", "softcap", "sinks", *_DESCALES)
# What vLLM passes under a CUDA graph. Each request then gets as many splits as it needs, up to these.
_MOST_SPLITS = 32
# Every split has a float32 copy of the whole output.
_WORKSPACE_BYTES = 1 << 30


def uncached(inputs: Inputs) -> Call:
    require_options(_NAME, inputs, *_SHARED, "deterministic", *PACKING)
    q, k, v, options = inputs
    module = _module(upstream=q.requires_grad)
    if _is_vllm(module) and not inputs.is_packed:
        # That build has kernels only for variable lengths.
        lengths = torch.full((len(k),), k.shape[1], dtype=torch.int32, device=k.device)
        return _on_a_cache(module, inputs._replace(options=options | {"cache_seqlens": lengths}))
    batch = len(options["cu_seqlens_q"]) - 1 if inputs.is_packed else len(q)
    keywords = _keywords(module, inputs, batch)
    keywords |= {name: options[name] for name in (*PACKING, "deterministic") if name in options}
    function = module.flash_attn_varlen_func if inputs.is_packed else module.flash_attn_func
    splits = (1,) if q.requires_grad else (0, 1)
    return taken(_NAME, [functools.partial(function, q, k, v, num_splits=n, **keywords) for n in splits])


def cached(inputs: Inputs) -> Call:
    require_options(_NAME, inputs, *_SHARED, "cache_seqlens", "page_table", "cu_seqlens_q", "max_seqlen_q", "qv")
    return _on_a_cache(_module(upstream=False), inputs)


def _on_a_cache(module: ModuleType, inputs: Inputs) -> Call:
    """As an engine calls it: queries are packed, and one schedule, made beforehand, may serve every layer."""
    q, k, v, options = inputs
    lengths, table, out_shape = options["cache_seqlens"], options.get("page_table"), (*q.shape[:-1], v.shape[-1])
    if inputs.is_packed:
        offsets, longest = options["cu_seqlens_q"], options["max_seqlen_q"]
    else:
        offsets, longest, q = offsets_of([q.shape[1]] * len(q), q.device), q.shape[1], q.flatten(0, 1)
    capacity = k.shape[1] * (1 if table is None else table.shape[1])
    keywords = _keywords(module, inputs, len(lengths)) | {"cu_seqlens_q": offsets, "max_seqlen_q": longest}
    if (qv := options.get("qv")) is not None:
        qv = qv.flatten(0, -3)
    elif inputs.is_wide and inputs.is_latent:
        # It takes apart the columns that meet V and those that only K has.
        qv, q, k = q[..., : v.shape[-1]], q[..., v.shape[-1] :], k[..., v.shape[-1] :]
    if _is_vllm(module):
        function = module.flash_attn_varlen_func
        keywords |= {"seqused_k": lengths, "max_seqlen_k": capacity, "block_table": table, "q_v": qv}
    else:
        function = module.flash_attn_with_kvcache
        keywords |= {"cache_seqlens": lengths, "page_table": table, "qv": qv}

    def with_splits(splits: int, *, scheduled: bool = True) -> Call:
        @functools.cache
        def schedule() -> Tensor:
            return module.get_scheduler_metadata(
                *(len(lengths), longest, capacity, q.shape[1], k.shape[2], q.shape[2], lengths),
                qkv_dtype=q.dtype,
                headdim_v=v.shape[-1],
                cu_seqlens_q=offsets,
                page_size=None if table is None else k.shape[1],
                causal=keywords["causal"],
                window_size=keywords["window_size"],
                has_softcap="softcap" in options,
                num_splits=splits,
            )

        def call() -> Tensor:
            metadata = schedule() if scheduled else None
            return function(q, k, v, scheduler_metadata=metadata, num_splits=splits, **keywords).view(out_shape)

        return call

    most = min(_MOST_SPLITS, _WORKSPACE_BYTES // (4 * q.shape[0] * q.shape[1] * v.shape[-1]))
    # 0 leaves the number to its heuristic. A schedule that is reused has its counter zeroed by a launch of its own,
    # which can cost more than making the schedule in the call.
    return taken(_NAME, [*map(with_splits, dict.fromkeys((0, 1, most))), with_splits(0, scheduled=False)])


def _keywords(module: ModuleType, inputs: Inputs, batch: int) -> dict[str, Any]:
    q, k, v, options = inputs
    causal, (left, _) = options.get("causal", False), options.get("window", (None, None))
    keywords = {
        "softmax_scale": (q.shape[-1] + v.shape[-1] * ("qv" in options)) ** -0.5,
        "causal": causal,
        "window_size": (-1, -1) if left is None else (left, 0 if causal else -1),
        "softcap": options.get("softcap", 0.0),
    }
    keywords |= {name: options[name].expand(batch, k.shape[-2]) for name in _DESCALES if name in options}
    if "sinks" in options:
        if not _is_vllm(module):
            raise Skip(f"only vLLM's build of {_NAME} takes sinks")
        keywords["s_aux"] = options["sinks"].bfloat16()
    return keywords | {"fa_version": 3} if _is_vllm(module) else keywords


def _is_vllm(module: ModuleType) -> bool:
    return hasattr(module, "FA3_AVAILABLE")


def _module(*, upstream: bool) -> ModuleType:
    reasons = []
    for name in _MODULES[-1:] if upstream else _MODULES:
        try:
            module = importlib.import_module(name)
        except ImportError as error:
            reasons.append(str(error))
            continue
        if getattr(module, "FA3_AVAILABLE", True):
            require_hopper(_NAME)
            return module
        reasons.append(module.FA3_UNAVAILABLE_REASON)
    raise Skip(f"{_NAME}{' with a backward pass' * upstream} {NOT_INSTALLED}: {'; '.join(reasons)}")
