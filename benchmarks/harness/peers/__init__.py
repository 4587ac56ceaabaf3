"""Other libraries' attention. Each function turns inputs into a call, or raises Skip with the reason."""

import contextlib
import functools
import importlib
import math
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.backends.cuda import (
    SDPAParams,
    can_use_cudnn_attention,
    can_use_efficient_attention,
    can_use_flash_attention,
)
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.harness.cases import case_named
from benchmarks.harness.inputs import MODS, PACKING, Inputs, make_inputs, mask_of_chosen_keys
from benchmarks.harness.peers import compiled_flex
from benchmarks.harness.suite import NOT_INSTALLED, Skip

Call = Callable[[], Tensor]
_Result = TypeVar("_Result")

# Of the host's time. Queueing a planned call takes a tenth of this, and planning one takes tens of milliseconds.
_PLANNING_SECONDS = 2e-3
_BEYOND_SDPA = ("window", "softcap", "alibi_slopes", "sinks", "deterministic")
_refusals: dict[Hashable, str] = {}


@dataclass(frozen=True)
class Settings:
    """One call under each setting that a user would try. All are checked, and the fastest is timed."""

    calls: Sequence[Call]

    def __call__(self) -> Tensor:
        return self.calls[0]()


def settings_of(call: Call) -> Sequence[Call]:
    return call.calls if isinstance(call, Settings) else [call]


def cudnn(inputs: Inputs) -> Call:
    if inputs.is_packed:
        return _packed_cudnn(inputs)
    return _sdpa("cuDNN", inputs, SDPBackend.CUDNN_ATTENTION, can_use_cudnn_attention)


def fa2(inputs: Inputs) -> Call:
    """FlashAttention-2, as built into PyTorch."""
    if inputs.is_packed or is_shifted(inputs):
        return _fa2_op(inputs)
    return _sdpa("FlashAttention-2", inputs, SDPBackend.FLASH_ATTENTION, can_use_flash_attention)


def efficient(inputs: Inputs) -> Call:
    """SDPA's only fused kernel on a GPU for fp32 and for wide heads.

    It has no GQA, so the call repeats K and V for each query head, as a model's does.
    """
    name, (q, k, v, options) = "Memory-efficient SDPA", inputs
    require_options(name, inputs, "causal", "dropout_p", "key_indices", "bias")
    group = q.shape[2] // k.shape[2]

    def repeated() -> Call:
        keys, values = (tensor.unsqueeze(3).expand(-1, -1, -1, group, -1).flatten(2, 3) for tensor in (k, v))
        return _sdpa(
            name, Inputs(q, keys, values, options), SDPBackend.EFFICIENT_ATTENTION, can_use_efficient_attention
        )

    call = repeated()
    return call if group == 1 else lambda: repeated()()


def sdpa(inputs: Inputs) -> Call:
    """PyTorch's fused CPU kernel."""
    require_options("SDPA", inputs, "causal", *(PACKING if inputs.is_packed else ["key_indices", "bias"]))
    if inputs.is_packed:
        return _sdpa_on_each_document(inputs)
    fits = inputs.q.is_cpu and inputs.q.shape[3] == inputs.v.shape[3] and not inputs.learned
    return _sdpa("SDPA", inputs, SDPBackend.FLASH_ATTENTION, lambda _: fits)


def fa4(inputs: Inputs) -> Call:
    require_options("FlashAttention-4", inputs, "causal", "window", "softcap", "sinks", "deterministic", *PACKING)
    module, names = fa4_module(), {"window": "window_size", "sinks": "learnable_sink"}
    keywords = {names.get(name, name): value for name, value in inputs.options.items()}
    function = module.flash_attn_varlen_func if inputs.is_packed else module.flash_attn_func
    return tried("FlashAttention-4", lambda: function(inputs.q, inputs.k, inputs.v, **keywords)[0])


def flex(inputs: Inputs) -> Call:
    if "key_indices" in inputs.options:
        require_options("FlexAttention", inputs, "causal", "window", "key_indices")
        mask, seq_q, seq_k = mask_of_chosen_keys(inputs), inputs.q.shape[1], inputs.k.shape[1]
        blocks = create_block_mask(
            lambda b, h, q_idx, kv_idx: mask[b, 0, q_idx, kv_idx], len(mask), 1, seq_q, seq_k, mask.device
        )
        return tried("FlexAttention", compiled_flex.flex(inputs, blocks))
    if inputs.is_wide and inputs.options.keys() == {"causal"}:
        # No other peer is fast at these dims, so here it gets a mod for the built-in mask.
        inputs = inputs._replace(options={"mask_mod": lambda b, h, q_idx, kv_idx: q_idx >= kv_idx})
    # Of the other peers, only FlashAttention-3 and -4 have some of these.
    needs_mods = not inputs.has_mods and any(name in inputs.options for name in _BEYOND_SDPA)
    require_options("FlexAttention", inputs, *(("causal", *_BEYOND_SDPA) if needs_mods else MODS))
    if inputs.q.shape[1] != inputs.k.shape[1]:
        raise Skip("FlexAttention is called only with as many keys as queries")
    return tried("FlexAttention", compiled_flex.with_options(inputs)) if needs_mods else compiled_flex.flex(inputs)


def gpu_reference(inputs: Inputs) -> str:
    """cuDNN, unless it lacks the call or would read a causal mask from memory. PyTorch never gives it packed ones."""
    if inputs.is_wide or inputs.q.dtype == torch.float32 or inputs.learned:
        return "efficient"
    return "fa2" if inputs.is_packed or is_shifted(inputs) else "cudnn"


def is_shifted(inputs: Inputs) -> bool:
    """Whether a causal mask at the bottom right differs from one at the top left."""
    if not inputs.options.get("causal"):
        return False
    if inputs.is_packed:
        return not torch.equal(inputs.options["cu_seqlens_q"], inputs.options["cu_seqlens_k"])
    return inputs.q.shape[1] != inputs.k.shape[1]


def tried(name: str, call: Callable[[], _Result]) -> Callable[[], _Result]:
    """These libraries refuse a shape only when they are called, and have no exception of their own for it."""
    try:
        call()
    except (Skip, torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        raise Skip(f"{name} does not take these tensors: {reason}") from None
    return call


def taken(name: str, calls: Sequence[Call]) -> Settings:
    """The settings that the library takes. It is skipped only if it refuses them all."""
    found, refusals = [], []
    for call in calls:
        try:
            found.append(tried(name, call))
        except Skip as refusal:
            refusals.append(refusal)
    if not found:
        raise refusals[0]
    return Settings(found)


def fa4_module() -> Any:
    try:
        return importlib.import_module("flash_attn.cute")
    except ImportError as error:
        raise Skip(f"FlashAttention-4 {NOT_INSTALLED}: {error}") from None


def plan_key(step: str, inputs: Inputs) -> Hashable:
    """What cuDNN's plan for that step depends on."""
    q, k, v, options = inputs
    bias = (options["bias"].shape, options["bias"].dtype) if "bias" in options else None
    tensors = q.shape, k.shape, v.shape, q.dtype, q.requires_grad, bias
    return step, *tensors, options.get("causal"), options.get("dropout_p")


@contextlib.contextmanager
def cudnn_refusals_as_skips(key: Hashable = None) -> Iterator[None]:
    """cuDNN refuses some shapes only when it looks for a kernel, and does that anew for the backward pass.

    It is asked once for each `plan_key`: PyTorch may cache a refusal as a null plan, and crash on the next call.
    """
    if key is not None and key in _refusals:
        raise Skip(_refusals[key])
    try:
        yield
    except RuntimeError as error:
        if "execution plan" not in str(error) and "cuDNN Frontend error" not in str(error):
            raise
        _refusals[key] = f"cuDNN has no kernel for these tensors: {str(error).splitlines()[0]}"
        raise Skip(_refusals[key]) from None


def _sdpa(name: str, inputs: Inputs, backend: SDPBackend, can_use: Callable[[Any], bool]) -> Call:
    require_options(name, inputs, "causal", "dropout_p", "key_indices", "bias")
    q, k, v = (tensor.transpose(1, 2) for tensor in (inputs.q, inputs.k, inputs.v))
    causal, grouped = inputs.options.get("causal", False), q.shape[1] != k.shape[1]
    dropout_p = inputs.options.get("dropout_p", 0.0)
    mask, seq_q, seq_k = inputs.options.get("bias"), q.shape[2], k.shape[2]
    # SDPA aligns a causal mask top-left. Only with equal lengths is that the same mask.
    if causal and seq_q > seq_k:
        raise Skip(f"{name} is not called with queries that see no key")
    if "key_indices" in inputs.options:
        mask, causal = mask_of_chosen_keys(inputs), False
    elif is_shifted(inputs):
        mask, causal = q.new_full((seq_q, seq_k), -math.inf).triu(seq_k - seq_q + 1), False
    with sdpa_kernel(backend):
        if not can_use(SDPAParams(q, k, v, mask, dropout_p, causal, grouped)):
            raise Skip(f"{name} does not take these tensors on this device")
    key = plan_key(name, inputs)

    def call() -> Tensor:
        with cudnn_refusals_as_skips(key), sdpa_kernel(backend):
            out = scaled_dot_product_attention(q, k, v, mask, dropout_p, is_causal=causal, enable_gqa=grouped)
        return out.transpose(1, 2)

    return call


def _fa2_op(inputs: Inputs) -> Call:
    """The op behind SDPA and `torch.nn.attention.varlen`. It adds no launches, and aligns a mask bottom right."""
    lengths, causal = _op_arguments("FlashAttention-2", inputs)
    op, (q, k, v, _) = torch.ops.aten._flash_attention_forward, inputs
    keywords = {"dropout_p": 0.0, "is_causal": causal, "return_debug_mask": False}
    return tried("FlashAttention-2", lambda: op(q, k, v, *lengths, **keywords)[0])


def _packed_cudnn(inputs: Inputs) -> Call:
    """`torch.nn.attention.varlen` has a branch for this op, and keeps it switched off."""
    if inputs.q.requires_grad:
        raise Skip("cuDNN's gradients of packed sequences fail the check in torch 2.11")
    if is_shifted(inputs):
        raise Skip("cuDNN aligns the causal mask of packed sequences top left")
    _require_plain("cuDNN", inputs)
    if _plans_every_packed_call():
        raise Skip("this PyTorch plans each packed call of cuDNN anew, so the time would be the host's")
    return _cudnn_op(inputs)


@functools.cache
def _plans_every_packed_call() -> bool:
    call = _cudnn_op(make_inputs(case_named("b4-h8-s256-d64-causal-cv0.5"), "cuda"))
    seconds = []
    for _ in range(3):
        began = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - began)
    return min(seconds) > _PLANNING_SECONDS


def _cudnn_op(inputs: Inputs) -> Call:
    lengths, causal = _op_arguments("cuDNN", inputs)
    op, (q, k, v, _) = torch.ops.aten._cudnn_attention_forward, inputs
    return tried("cuDNN", lambda: op(q, k, v, None, *lengths, compute_log_sumexp=True, is_causal=causal)[0])


def _op_arguments(name: str, inputs: Inputs) -> tuple[list[Any], bool]:
    """The offsets and longest lengths of queries and keys, and whether the mask is causal."""
    _require_plain(name, inputs)
    q, k, _, options = inputs
    lengths = [options[keyword] for keyword in PACKING] if inputs.is_packed else [None, None, q.shape[1], k.shape[1]]
    return lengths, options.get("causal", False)


def _require_plain(name: str, inputs: Inputs) -> None:
    """Nothing stands before the ops to refuse what their kernels were not written for."""
    require_options(name, inputs, "causal", *PACKING)
    if inputs.q.is_cpu or inputs.q.itemsize != 2 or inputs.q.shape[-1] != inputs.v.shape[-1]:
        raise Skip(f"{name} does not take these tensors on this device")


def _sdpa_on_each_document(inputs: Inputs) -> Call:
    queries, keys = (inputs.options[name].diff().tolist() for name in ("cu_seqlens_q", "cu_seqlens_k"))
    sides = (inputs.q, queries), (inputs.k, keys), (inputs.v, keys)
    documents = zip(*(tensor[None].split(lengths, dim=1) for tensor, lengths in sides), strict=True)
    calls = [sdpa(Inputs(q, k, v, {"causal": inputs.options.get("causal", False)})) for q, k, v in documents]
    return lambda: torch.cat([call() for call in calls], dim=1).squeeze(0)


def require_hopper(name: str) -> None:
    """A library that finds no kernel for the card may end the process."""
    if not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9:
        raise Skip(f"{name} runs only on Hopper")


def require_options(name: str, inputs: Inputs, *known: str) -> None:
    if others := [option for option in inputs.options if option not in known]:
        raise Skip(f"{name} is not called with {', '.join(others)}")
