"""Every private name of PyTorch that the package uses, so that a new release has one file to check."""

import contextlib
import pkgutil
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import _C, Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes

_Function = TypeVar("_Function", bound=Callable[..., Any])

pytree = _pytree
TRACING_TENSORS = (FakeTensor, FunctionalTensor)
OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
OpOverload = torch._ops.OpOverload
addmm_activation = torch._addmm_activation
check = torch._check
is_any_autocast_enabled = _C._is_any_autocast_enabled
is_profiled = _C._autograd._profiler_enabled
is_under_transform = _C._are_functorch_transforms_active
shares_storage: Callable[[Tensor, Tensor], bool] = _C._is_alias_of  # type: ignore[attr-defined]
is_mapped = _C._functorch.is_functorch_wrapped_tensor
is_batched = _C._functorch.is_batchedtensor
is_forward_grad_enabled = _C._is_fwd_grad_enabled
forward_grad_enabled = forward_ad._set_fwd_grad_enabled
below_autograd = _C._AutoDispatchBelowAutograd
without_function_mode = torch.overrides._pop_mode_temporarily
without_dispatch_modes = _disable_current_modes
without_dynamo = torch._compile._disable_dynamo
without_torch_function = _C.DisableTorchFunction
# The public functions take several times as long. A CPU build has neither.
current_device: Callable[[], int] = getattr(_C, "_cuda_getDevice", torch.cuda.current_device)
current_raw_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)

# Imported when first asked for: Dynamo and Inductor take seconds to load, and an eager call must not wait for them.
_LAZY = {
    "allowing_side_effects": "torch._dynamo.utils:_disable_side_effect_safety_checks_for_current_subtracer",
    "current_node": "torch._dynamo.utils:get_current_node",
    "FailOnRecompileLimitHit": "torch._dynamo.exc:FailOnRecompileLimitHit",
    "flex_attention": "torch._higher_order_ops.flex_attention:flex_attention",
    "flex_attention_backward": "torch._higher_order_ops.flex_attention:flex_attention_backward",
    "inductor_decompositions": "torch._inductor.decomposition:select_decomp_table",
    "inductor_fallbacks": "torch._inductor.lowering:fallbacks",
    "inductor_lowerings": "torch._inductor.lowering:lowerings",
    "maybe_mark_dynamic": "torch._dynamo:maybe_mark_dynamic",
    "resolve_process_group": "torch.distributed.distributed_c10d:_resolve_process_group",
    "wrap": "torch._higher_order_ops.wrap:wrap",
    "zeros_and_scatter": "torch._dynamo._trace_wrapped_higher_order_op:zeros_and_scatter",
}
_GRAPH_MANAGERS = "tree_manager_containers"
_VMAP_KEYS = (
    "FuncTorchDynamicLayerFrontMode",
    "FuncTorchDynamicLayerBackMode",
    "FuncTorchVmapMode",
    "FuncTorchBatched",
)
_scripted: list[Callable[..., Any]] = []
_swap_frame_hook = _C._dynamo.eval_frame.set_eval_frame


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(name)
    return pkgutil.resolve_name(_LAZY[name])


def ragged_axis(jagged: Any) -> int:
    return jagged._ragged_idx


def known_lengths(jagged: Any) -> tuple[int | None, int | None]:
    """Of its shortest and its longest sequence, if it holds them. To compute them would wait for the GPU."""
    return jagged._maybe_min_seqlen, jagged._maybe_max_seqlen


def was_written(tensor: Tensor) -> bool:
    return tensor._version > 0


def graph_break(message: str) -> None:
    torch._dynamo.graph_break(msg=message)


def called_when_traced(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which would load Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@called_when_traced
def is_exporting() -> bool:
    """Dynamo of torch 2.11 would answer True in any graph."""
    return torch.compiler.is_exporting()


@called_when_traced
def is_exporting_onnx() -> bool:
    # The last question alone would import the exporter.
    return (torch.compiler.is_exporting() or _C._is_tracing()) and torch.onnx.is_in_onnx_export()


def requires_grad_inside(tensor: Tensor) -> bool:
    """Under a transform, a tensor that needs a gradient may only wrap one that says so."""
    if torch.compiler.is_dynamo_compiling():
        return tensor.requires_grad
    while is_mapped(tensor) and not tensor.requires_grad:
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor.requires_grad


def script_as(function: Callable[..., Any], op: str) -> None:
    """TorchScript then emits `op` for a call of `function`, and does not try to compile its source."""
    torch.jit._builtins._register_builtin(function, op)
    # Its table goes by address, so no other object may get this one.
    _scripted.append(function)


def fast_path_ops() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Those of `nn.MultiheadAttention` and of `nn.TransformerEncoderLayer`, for a caller that replaces them."""
    # Dynamo finds them by name, once. Afterwards it would know the replacements, and no longer these.
    pkgutil.resolve_name("torch._dynamo.trace_rules:get_torch_obj_rule_map")()
    return torch._native_multi_head_attention, torch._transformer_encoder_layer_fwd


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Its `apply`, less the Python before it, which serves `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def has_dual_level() -> bool:
    return forward_ad._current_level >= 0


def has_tangent(tensor: Tensor | None) -> bool:
    """At the innermost level. A tangent that another transform hides shows once that has unwrapped the tensor."""
    return tensor is not None and not is_batched(tensor) and forward_ad.unpack_dual(tensor).tangent is not None


def is_forward_mode_innermost() -> bool:
    transform = _C._functorch.peek_interpreter_stack()
    return has_dual_level() and (transform is None or transform.key() == _C._functorch.TransformType.Jvp)


def is_forward_mode_nested() -> bool:
    transforms = _C._functorch.get_interpreter_stack() or ()
    return sum(transform.key() == _C._functorch.TransformType.Jvp for transform in transforms) > 1


def is_under_make_fx() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None


def is_traced() -> bool:
    return torch.compiler.is_compiling() or is_under_make_fx()


def is_under_fake_mode() -> bool:
    return torch._guards.detect_fake_mode() is not None


def is_intercepted() -> bool:
    """Whether a compiler, a tracer, a mode or a transform may be looking at each call into PyTorch."""
    if torch.compiler.is_compiling():
        return True
    # Dynamo may have given up on the caller, and still compile whatever that calls.
    _swap_frame_hook(hook := _swap_frame_hook(None))
    return bool(
        hook
        or _C._len_torch_function_stack()
        or _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or (forward_ad._current_level >= 0 and is_forward_grad_enabled())
    )


def is_making_a_graph(device: torch.device) -> bool:
    """Whether the call goes into a CUDA graph, and so must neither read kept tensors nor keep any.

    Before it captures, torch.compile's "reduce-overhead" runs once in the graph's pool, where nothing else may stay.
    """
    if torch.cuda.is_current_stream_capturing():
        return True
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if trees is None or not (hasattr(trees.local, _GRAPH_MANAGERS) or _C._is_key_in_tls(_GRAPH_MANAGERS)):
        return False
    manager = trees.get_manager(device.index, create_if_none_exists=False)
    return manager is not None and manager.stream == torch.cuda.current_stream(device)


def allocator_for(device: torch.device) -> Callable[..., Tensor]:
    """`(shape, strides, dtype)` to a tensor, as Inductor's code allocates: without the dispatcher, in half the time."""
    return getattr(_C._dynamo.guards, f"_empty_strided_{device.type}")


def pin_random_value(draw: Callable[[int], Tensor]) -> Tensor:
    """`~draw(site)`, marked so that a compiled backward pass gets the same value. `draw` is an op tagged random.

    Under a memory budget the partitioner recomputes whatever it likes. It is told to save the result, and where it
    saves nothing at all, to treat the draw as it does one in a checkpoint: it then restores the generator's state.
    """
    if (mode := _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY)) is None:
        return ~draw(0)
    from torch.utils.checkpoint import CheckpointPolicy

    def mark_last_node(policy: CheckpointPolicy) -> None:
        meta = next(iter(reversed(mode.tracer.graph.nodes))).meta
        meta["recompute"] = policy
        meta.setdefault("ac_graph_id", 0)

    # Two draws with equal arguments would be merged.
    drawn = draw(len(mode.tracer.graph.nodes))
    mark_last_node(CheckpointPolicy.PREFER_RECOMPUTE)
    value = ~drawn
    mark_last_node(CheckpointPolicy.MUST_SAVE)
    return value


@contextlib.contextmanager
def vmap_enabled() -> Iterator[None]:
    """vmap is off inside an op that a dispatch mode has called."""
    excluded = _C._dispatch_tls_local_exclude_set()
    for key in _VMAP_KEYS:
        excluded = excluded.remove(getattr(_C.DispatchKey, key))
    with _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded):
        yield
