"""FlexAttention as a user who tunes it would call it: as it comes, autotuned, and on its FlashAttention-4 backend.

Each gets the approximate `tanh` that our kernels use.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import flex_attention, noop_mask

from benchmarks.harness.inputs import Inputs
from benchmarks.harness.peers import Settings, compiled_flex, require_options, taken
from benchmarks.harness.suite import Skip

_NAME = "FlexAttention at its best"
_DEVICE = "cuda"
# The mode of `torch.compile`, and the `kernel_options`. Tuning runs beside other workers' kernels, and may choose worse
# than the default.
SETTINGS = ((None, None), ("max-autotune-no-cudagraphs", None), (None, {"BACKEND": "FLASH"}))


def uncached(inputs: Inputs) -> Settings:
    require_options(_NAME, inputs, "mask_mod", "score_mod")
    if inputs.q.device.type != _DEVICE or inputs.q.shape[1] != inputs.k.shape[1]:
        raise Skip(f"{_NAME} is called only on a GPU, with as many keys as queries")
    q, k, v = (tensor.transpose(1, 2) for tensor in inputs[:3])
    blocks = compiled_flex.block_mask(inputs.options.get("mask_mod", noop_mask), q.shape[2], q.device)
    score_mod: Any = inputs.options.get("score_mod")
    if hasattr(score_mod, "with_tanh"):
        score_mod = score_mod.with_tanh(approximate_tanh())
    compiled_flex.allow_retained_graphs()

    def call(mode: str | None, options: dict[str, str] | None) -> Tensor:
        attend, is_grouped = compiled_flex.compiled(flex_attention, mode), q.shape[1] != k.shape[1]
        options = options or compiled_flex.kernel_options(q, k)
        return attend(q, k, v, score_mod, blocks, enable_gqa=is_grouped, kernel_options=options).transpose(1, 2)

    return taken(_NAME, [functools.partial(call, *setting) for setting in SETTINGS])


@functools.cache
def approximate_tanh() -> Callable[[Tensor], Tensor]:
    """An op of its own, so that Inductor's cache on disk cannot confuse it with the exact one."""
    tanh = torch.library.custom_op("benchmarks::tanh", torch.tanh, mutates_args=(), schema="(Tensor x) -> Tensor")
    tanh.register_fake(torch.empty_like)
    tanh.register_autograd(
        lambda ctx, gradient: gradient * (1 - ctx.saved_tensors[0] * ctx.saved_tensors[0]),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
    )
    lowering = importlib.import_module("torch._inductor.lowering")
    in_assembly = lowering.make_pointwise(
        lambda x: lowering.ops.inline_asm_elementwise(x, asm="tanh.approx.f32 $0, $1;")
    )
    lowering.register_lowering(torch.ops.benchmarks.tanh)(in_assembly)
    # The FlashAttention-4 backend takes no assembly, and this is the only one that it will meet.
    cute = importlib.import_module("torch._inductor.codegen.cutedsl.cutedsl_op_overrides").CuteDSLOpOverrides
    cute.inline_asm_elementwise = staticmethod(
        lambda x, **_: cute._apply_unary_op(x, "cute.math.tanh({x}, fastmath=True)")
    )
    return torch.ops.benchmarks.tanh.default
