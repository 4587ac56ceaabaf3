"""Other libraries' attention. Each function turns inputs into a call, or raises Skip with the reason."""

import contextlib
import importlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention, can_use_flash_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.harness import flex_peer
from benchmarks.harness.inputs import MODS, PACKING, Inputs
from benchmarks.harness.suite import Skip

Call = Callable[[], Tensor]


def cudnn(inputs: Inputs) -> Call:
    if inputs.is_packed:
        return _packed_cudnn(inputs)
    return _sdpa("cuDNN", inputs, SDPBackend.CUDNN_ATTENTION, can_use_cudnn_attention)


def fa2(inputs: Inputs) -> Call:
    """FlashAttention-2, as built into PyTorch."""
    if inputs.is_packed:
        return _packed_fa2(inputs)
    return _sdpa("FlashAttention-2", inputs, SDPBackend.FLASH_ATTENTION, can_use_flash_attention)


def sdpa(inputs: Inputs) -> Call:
    """PyTorch's fused CPU kernel."""
    require_options("SDPA", inputs, "causal", *PACKING)
    if inputs.is_packed:
        return _sdpa_on_each_document(inputs)
    fits = inputs.q.is_cpu and inputs.q.shape[3] == inputs.v.shape[3]
    return _sdpa("SDPA", inputs, SDPBackend.FLASH_ATTENTION, lambda _: fits)


def fa4(inputs: Inputs) -> Call:
    require_options("FlashAttention-4", inputs, "causal", "window", "softcap", "deterministic", *PACKING)
    module = fa4_module()
    keywords = {"window_size" if name == "window" else name: value for name, value in inputs.options.items()}
    function = module.flash_attn_varlen_func if inputs.is_packed else module.flash_attn_func
    return lambda: function(inputs.q, inputs.k, inputs.v, **keywords)[0]


def flex(inputs: Inputs) -> Call:
    require_options("FlexAttention", inputs, *MODS)
    return flex_peer.flex(inputs)


PEERS: dict[str, Callable[[Inputs], Call]] = {"cudnn": cudnn, "fa2": fa2, "fa4": fa4, "flex": flex, "sdpa": sdpa}


def fa4_module() -> Any:
    try:
        return importlib.import_module("flash_attn.cute")
    except ImportError as error:
        raise Skip(f"FlashAttention-4 is not installed: {error}") from None


@contextlib.contextmanager
def cudnn_refusals_as_skips() -> Iterator[None]:
    """cuDNN refuses some shapes only when it looks for a kernel, and does that anew for the backward pass."""
    try:
        yield
    except RuntimeError as error:
        if "execution plan" not in str(error) and "cuDNN Frontend error" not in str(error):
            raise
        raise Skip(f"cuDNN has no kernel for these tensors: {str(error).splitlines()[0]}") from None


def _sdpa(name: str, inputs: Inputs, backend: SDPBackend, can_use: Callable[[Any], bool]) -> Call:
    require_options(name, inputs, "causal", "dropout_p")
    q, k, v = (tensor.transpose(1, 2) for tensor in (inputs.q, inputs.k, inputs.v))
    causal, grouped = inputs.options.get("causal", False), q.shape[1] != k.shape[1]
    dropout_p = inputs.options.get("dropout_p", 0.0)
    mask, seq_q, seq_k = None, q.shape[2], k.shape[2]
    # SDPA aligns a causal mask top-left. Only with equal lengths is that the same mask.
    if causal and seq_q != seq_k:
        mask, causal = q.new_full((seq_q, seq_k), -math.inf).triu(seq_k - seq_q + 1), False
    with sdpa_kernel(backend):
        if not can_use(SDPAParams(q, k, v, mask, dropout_p, causal, grouped)):
            raise Skip(f"{name} does not take these tensors on this device")

    def call() -> Tensor:
        with cudnn_refusals_as_skips(), sdpa_kernel(backend):
            out = scaled_dot_product_attention(q, k, v, mask, dropout_p, is_causal=causal, enable_gqa=grouped)
        return out.transpose(1, 2)

    return call


def _packed_fa2(inputs: Inputs) -> Call:
    """The op behind `torch.nn.attention.varlen`, whose own wrapper would add launches."""
    packing, causal = _packed_arguments("FlashAttention-2", inputs)
    op = torch.ops.aten._flash_attention_forward
    return lambda: op(inputs.q, inputs.k, inputs.v, *packing, dropout_p=0.0, is_causal=causal, return_debug_mask=False)[
        0
    ]


def _packed_cudnn(inputs: Inputs) -> Call:
    """`torch.nn.attention.varlen` has a branch for this op, and keeps it switched off."""
    packing, causal = _packed_arguments("cuDNN", inputs)
    op = torch.ops.aten._cudnn_attention_forward

    def call() -> Tensor:
        with cudnn_refusals_as_skips():
            return op(inputs.q, inputs.k, inputs.v, None, *packing, compute_log_sumexp=True, is_causal=causal)[0]

    return call


def _packed_arguments(name: str, inputs: Inputs) -> tuple[list[Any], bool]:
    require_options(name, inputs, "causal", *PACKING)
    if inputs.q.is_cpu:
        raise Skip(f"{name} does not take these tensors on this device")
    return [inputs.options[keyword] for keyword in PACKING], inputs.options.get("causal", False)


def _sdpa_on_each_document(inputs: Inputs) -> Call:
    lengths = inputs.options["cu_seqlens_q"].diff().tolist()
    documents = zip(*(tensor[None].split(lengths, dim=1) for tensor in (inputs.q, inputs.k, inputs.v)), strict=True)
    calls = [sdpa(Inputs(q, k, v, {"causal": inputs.options.get("causal", False)})) for q, k, v in documents]
    return lambda: torch.cat([call() for call in calls], dim=1).squeeze(0)


def require_options(name: str, inputs: Inputs, *known: str) -> None:
    if others := [option for option in inputs.options if option not in known]:
        raise Skip(f"{name} is not called with {', '.join(others)}")
