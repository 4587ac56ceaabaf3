"""The classes that vLLM asks of an attention backend. Only vLLM imports this, once the backend is selected."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)

from attnkern.api.invariance import set_invariant
from attnkern.api.kvcache import write_cache
from attnkern.backend import Unsupported
from attnkern.compat.vllm import NAME
from attnkern.compat.vllm_flash_attn import flash_attn_varlen_func

# vLLM allocates these caches as bytes.
_FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
_WITHOUT_CACHE = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
# Wider heads would prefill on the decode kernel.
_WIDEST_HEAD = 256


@dataclass
class Metadata:
    """A step's batch. vLLM reads and writes these fields by the names that its own backends give them."""

    num_actual_tokens: int
    query_start_loc: Tensor
    max_query_len: int
    seq_lens: Tensor
    max_seq_len: int
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool


class Builder(AttentionMetadataBuilder[Metadata]):
    """Hands on vLLM's own buffers. The kernels schedule themselves from those, so a CUDA graph follows any batch."""

    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_update_block_table = True
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        # The base class marks its own as abstract.
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Metadata:
        batch = common_attn_metadata
        if isinstance(batch.causal, Tensor):
            raise Unsupported(f"causal differs between requests; {NAME} takes one value for the batch")
        if any((batch.mm_req_doc_ranges or {}).values()):
            raise Unsupported(f"mm_req_doc_ranges is given; {NAME} has no bidirectional ranges")
        return Metadata(
            num_actual_tokens=batch.num_actual_tokens,
            query_start_loc=batch.query_start_loc,
            max_query_len=batch.max_query_len,
            seq_lens=batch.seq_lens,
            max_seq_len=batch.max_seq_len,
            block_table=batch.block_table_tensor,
            slot_mapping=batch.slot_mapping,
            causal=batch.causal,
        )

    def update_block_table(self, metadata: Metadata, blk_table: Tensor, slot_mapping: Tensor) -> Metadata:
        return replace(metadata, block_table=blk_table, slot_mapping=slot_mapping)

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """Nothing is derived from the lengths, so nothing goes stale between drafts."""


class Impl(AttentionImpl[Metadata]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.logits_soft_cap, self.sinks = float(scale), logits_soft_cap or 0.0, sinks
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        # vLLM's window counts the query's own key.
        self.reach = -1 if sliding_window is None else sliding_window - 1
        self.kv_cache_dtype, self.attn_type = kv_cache_dtype, attn_type
        if envs.VLLM_BATCH_INVARIANT:
            set_invariant(True)
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.attn_type in _WITHOUT_CACHE:
            return
        descales = {"k_descale": layer._k_scale, "v_descale": layer._v_scale} if self.kv_cache_dtype in _FP8 else {}
        # The tokens may be padded further than their slots.
        tokens = slot_mapping.shape[0]
        write_cache(*self._caches(kv_cache), key[:tokens], value[:tokens], slot_mapping, **descales)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise Unsupported(f"output_scale or output_block_scale is given; {NAME} does not quantise its output")
        if attn_metadata is None:
            # vLLM is measuring memory, and has no cache yet.
            return output.zero_()
        batch, tokens = attn_metadata, attn_metadata.num_actual_tokens
        keys: dict[str, Any]
        if self.attn_type in _WITHOUT_CACHE:
            k, v, causal = key[:tokens], value[:tokens], False
            keys = {"cu_seqlens_k": batch.query_start_loc, "max_seqlen_k": batch.max_query_len}
        else:
            (k, v), causal = self._caches(kv_cache), batch.causal
            keys = {"block_table": batch.block_table, "seqused_k": batch.seq_lens, "max_seqlen_k": batch.max_seq_len}
            if self.kv_cache_dtype in _FP8:
                shape = (batch.seq_lens.shape[0], self.num_kv_heads)
                keys.update({f"{side}_descale": getattr(layer, f"_{side}_scale").expand(shape) for side in "qkv"})
        flash_attn_varlen_func(
            query[:tokens],
            k,
            v,
            batch.max_query_len,
            batch.query_start_loc,
            softmax_scale=self.scale,
            causal=causal,
            window_size=(self.reach, -1 if causal else self.reach),
            softcap=self.logits_soft_cap,
            alibi_slopes=self.alibi_slopes,
            s_aux=self.sinks,
            out=output[:tokens],
            **keys,
        )
        return output

    def _caches(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """vLLM's is `[pages, kv_heads, page_size, dim + dim_v]`, in any order in memory."""
        if self.kv_cache_dtype in _FP8:
            kv_cache = kv_cache.view(_FP8[self.kv_cache_dtype])
        k_cache, v_cache = kv_cache.transpose(1, 2).tensor_split((self.head_size,), -1)
        return k_cache, v_cache


class Backend(AttentionBackend):
    """What is not claimed here, vLLM refuses as it starts."""

    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *_FP8]
    forward_includes_kv_cache_update = False
    supports_kv_cache_update_bypass = True

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        # Any size runs, but vLLM may give sliding layers the smallest that is listed.
        return [MultipleOf(16)]

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= _WIDEST_HEAD

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return head_size_v <= _WIDEST_HEAD

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_DECODER, *_WITHOUT_CACHE)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return capability >= DeviceCapability(8, 0)

    @classmethod
    def supports_combination(
        cls,
        head_size: int,
        dtype: torch.dtype,
        kv_cache_dtype: str | None,
        block_size: int | None,
        use_mla: bool,
        has_sink: bool,
        use_sparse: bool,
        use_mm_prefix: bool,
        device_capability: DeviceCapability,
    ) -> str | None:
        is_too_old = kv_cache_dtype in _FP8 and device_capability < DeviceCapability(8, 9)
        return "an fp8 cache needs sm_89 or later" if is_too_old else None
