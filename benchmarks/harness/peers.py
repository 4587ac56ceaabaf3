"""Other libraries' attention. Each function turns inputs into a call, or raises Skip with the reason."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention, can_use_flash_attention
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.harness.inputs import Inputs
from benchmarks.harness.suite import Skip

Call = Callable[[], Tensor]


def cudnn(inputs: Inputs) -> Call:
    return _sdpa("cuDNN", inputs, SDPBackend.CUDNN_ATTENTION, can_use_cudnn_attention)


def fa2(inputs: Inputs) -> Call:
    """FlashAttention-2, as built into PyTorch."""
    return _sdpa("FlashAttention-2", inputs, SDPBackend.FLASH_ATTENTION, can_use_flash_attention)


def sdpa(inputs: Inputs) -> Call:
    """PyTorch's fused CPU kernel."""
    return _sdpa("SDPA", inputs, SDPBackend.FLASH_ATTENTION, lambda _: inputs.q.is_cpu)


def fa4(inputs: Inputs) -> Call:
    _require_options("FlashAttention-4", inputs, "causal", "window", "softcap")
    try:
        from flash_attn.cute import flash_attn_func
    except ImportError as error:
        raise Skip(f"FlashAttention-4 is not installed: {error}") from None
    keywords = {"window_size" if name == "window" else name: value for name, value in inputs.options.items()}
    return lambda: flash_attn_func(inputs.q, inputs.k, inputs.v, **keywords)[0]


PEERS: dict[str, Callable[[Inputs], Call]] = {"cudnn": cudnn, "fa2": fa2, "fa4": fa4, "sdpa": sdpa}


def _sdpa(name: str, inputs: Inputs, backend: SDPBackend, can_use: Callable[[Any], bool]) -> Call:
    _require_options(name, inputs, "causal")
    q, k, v = (tensor.transpose(1, 2) for tensor in (inputs.q, inputs.k, inputs.v))
    # SDPA aligns a causal mask top-left. With equal lengths that is the same mask.
    causal, grouped = inputs.options.get("causal", False), q.shape[1] != k.shape[1]
    with sdpa_kernel(backend):
        if not can_use(SDPAParams(q, k, v, None, 0.0, causal, grouped)):
            raise Skip(f"{name} does not take these tensors on this device")

    def call() -> Tensor:
        try:
            with sdpa_kernel(backend):
                out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)
        except RuntimeError as error:
            # cuDNN refuses some shapes only when it looks for a kernel.
            if "execution plan" not in str(error):
                raise
            raise Skip(f"{name} has no kernel for these tensors") from None
        return out.transpose(1, 2)

    return call


def _require_options(name: str, inputs: Inputs, *known: str) -> None:
    if others := [option for option in inputs.options if option not in known]:
        raise Skip(f"{name} is not called with {', '.join(others)}")
