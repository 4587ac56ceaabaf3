"""Settings of `torch.compile` without which something else would be timed."""

import importlib

import torch


def forbid_eager_fallback() -> None:
    """Past its limit of recompilations Dynamo runs eagerly, and that would be timed under the compiled name."""
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
    torch._dynamo.config.fail_on_recompile_limit_hit = True


def allow_retained_graphs() -> None:
    """A compiled backward pass may otherwise overwrite what the forward pass saved, and then runs only once."""
    importlib.import_module("torch._functorch.config").donated_buffer = False  # type: ignore[attr-defined]
