"""The only importer of attnkern. The package may be of any commit: what that commit lacks is a skip."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.harness.cases import Pass
from benchmarks.harness.inputs import Inputs
from benchmarks.harness.peers.compiled_flex import allow_retained_graphs, forbid_eager_fallback
from benchmarks.harness.sets import DEFAULT
from benchmarks.harness.suite import Skip

# The bytes of shared memory that a program may have, from the CUDA programming guide.
_SHARED_BYTES = {(8, 0): 163 << 10, (8, 6): 99 << 10, (8, 9): 99 << 10}


def attention(variant: str, inputs: Inputs) -> Callable[[], Tensor]:
    """A call of that variant, which raises Skip if the variant refuses the inputs."""
    require_support(variant, inputs)
    function, unsupported = _entry_point(inputs), _find("attnkern", "Unsupported")
    name = None if variant == DEFAULT else variant
    if variant.startswith("flex"):
        forbid_eager_fallback()
        if inputs.q.requires_grad:
            allow_retained_graphs()

    def call() -> Tensor:
        try:
            return function(inputs.q, inputs.k, inputs.v, variant=name, **inputs.options)
        except unsupported as refusal:
            raise Skip(str(refusal)) from None

    return call


def jvp(variant: str, inputs: Inputs, tangents: tuple[Tensor, ...]) -> Callable[[], Any]:
    """As `attention`, for the output and its tangent. A commit without forward mode refuses, which is a skip."""
    require_support(variant, inputs)
    name, unsupported = None if variant == DEFAULT else variant, _find("attnkern", "Unsupported")
    function = functools.partial(_entry_point(inputs), variant=name, **inputs.options)

    def call() -> Any:
        try:
            return torch.func.jvp(function, inputs[:3], tangents)
        except unsupported as refusal:
            raise Skip(str(refusal)) from None

    return call


def compiled_kernels(variant: str, inputs: Inputs, pass_: Pass) -> tuple[Any, ...]:
    """The Triton kernels that the pass would launch on sm_90."""
    require_support(variant, inputs)
    inputs = inputs.for_inference() if pass_ is Pass.FORWARD else inputs
    name = {Pass.FORWARD: "compile_attention", Pass.BACKWARD: "compile_backward"}[pass_]
    function, unsupported = _find("attnkern.offline", name), _find("attnkern", "Unsupported")
    try:
        return function(inputs.q, inputs.k, inputs.v, variant=variant, capability=(9, 0), **inputs.options)
    except unsupported as refusal:
        raise Skip(str(refusal)) from None


@contextlib.contextmanager
def standing_in(capability: tuple[int, int]) -> Iterator[None]:
    """A newer card plans and compiles as an older one does, and refuses a kernel that would not fit that.

    Triton then emits only that card's instructions, which ptxas assembles for the real one. It holds in all threads.
    """
    real = _find("attnkern.triton.runtime.launch", "card_of")
    with contextlib.ExitStack() as patches:
        for module in ("attnkern.triton.backend", "attnkern.triton.kvcache.slots"):
            patches.enter_context(
                mock.patch(f"{module}.card_of", lambda device: real(device)._replace(capability=capability))
            )
        # Unlike TRITON_OVERRIDE_ARCH, an option is in the key of a compiled kernel, and leaves other libraries alone.
        options = _find("attnkern.triton._compat", "COMPILE_OPTIONS")
        patches.enter_context(mock.patch.dict(options, arch="sm{}{}".format(*capability)))
        limit = _SHARED_BYTES[capability]
        patches.enter_context(mock.patch("triton.compiler.compiler.max_shared_mem", lambda device: limit))
        yield


def transformers_name() -> str:
    """Registers the package with transformers, and returns its `attn_implementation`."""
    _find("attnkern.compat.huggingface", "register")()
    return "attnkern"


def switched() -> AbstractContextManager[Any]:
    """What `python -m attnkern run` does before it starts a script."""
    return _find("attnkern.compat", "activate")()


def _entry_point(inputs: Inputs) -> Any:
    if inputs.is_cached:
        return _find("attnkern", "kvcache_attention")
    return _find("attnkern", "varlen_attention" if inputs.is_packed else "attention")


def require_support(variant: str, inputs: Inputs) -> None:
    if variant not in (DEFAULT, *_find("attnkern", "variants")()):
        raise Skip(f"this commit has no variant {variant!r}")
    keywords = inspect.signature(_entry_point(inputs)).parameters
    for option in inputs.options:
        if option not in keywords:
            raise Skip(f"this commit has no option {option!r}")


def _find(module_name: str, name: str) -> Any:
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        # A module that is there but imports something missing is broken, not old.
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise Skip(f"this commit has no module {module_name}") from None
    if not hasattr(module, name):
        raise Skip(f"this commit has no {module_name}.{name}")
    return getattr(module, name)
