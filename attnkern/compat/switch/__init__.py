"""Puts our functions in the place of PyTorch's and FlashAttention's, and takes them out again.

PyTorch's hook for flash kernels would reach only the calls that it gives to its flash backend: none with a mask, and
none that cuDNN takes. So the functions themselves are replaced. Dynamo guards on them, and traces again after a change.
"""

import contextlib
import inspect
import sys
import types
from collections import Counter
from typing import Any, Self

import torch
from torch.nn import functional
from torch.nn.attention import flex_attention, varlen

from attnkern import _torch
from attnkern.api import invariance
from attnkern.backend import Unsupported
from attnkern.compat.switch import fast_path, flash_modules, losses, pytorch, routing, small_calls
from attnkern.compat.switch.routing import Function, Route, routed, stand_in


class Switch:
    """What `activate` returns. One that is made while another is on replaces nothing, and shares that one's counts."""

    def __init__(self, *, always: bool = False, invariant: bool = False) -> None:
        with contextlib.ExitStack() as undo:
            if invariant is not False:
                undo.enter_context(invariance.set_invariant(invariant))
            if not routing.is_on:
                routing.counts, routing.small_calls, routing.avoids_losses = Counter(), {}, not always
                routing.least_work = 0 if always else losses.LEAST_WORK
                _install(undo)
            self._undo = undo.pop_all()
        self._counts, self._small_calls = routing.counts, routing.small_calls

    @property
    def counts(self) -> Counter[Route]:
        small = {Route(name, False, losses.SMALL, False): count for name, count in self._small_calls.items()}
        return self._counts + Counter(small)

    def remove(self) -> None:
        self._undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def report(self) -> str:
        """How many calls went where, and why."""
        if not (counts := self.counts):
            return "attnkern: no attention call was seen"
        width = len(str(max(counts.values())))
        lines = [f"  {count:{width}} {route.described(count)}" for route, count in counts.most_common()]
        return "\n".join(["attnkern: where attention ran", *lines])


def _install(undo: contextlib.ExitStack) -> None:
    sdpa, flex = functional.scaled_dot_product_attention, flex_attention.flex_attention
    multi_head, (fused_attention, fused_layer) = functional.multi_head_attention_forward, _torch.fast_path_ops()
    routed_sdpa = stand_in(pytorch.scaled_dot_product_attention, pytorch.taking_causal_bias(sdpa), losses.sdpa)
    replacements: dict[Function, Function] = {
        sdpa: small_calls.before_sdpa(routed_sdpa, sdpa),
        flex: stand_in(pytorch.flex_attention, flex, losses.flex_attention),
        varlen.varlen_attn: stand_in(pytorch.varlen_attn, varlen.varlen_attn, losses.flash_attention),
        multi_head: _renamed_for_dynamo(multi_head),
        fused_attention: _fused_op(
            "nn.MultiheadAttention", fast_path.multi_head_attention, fused_attention, fast_path.objection_to_attention
        ),
        fused_layer: _fused_op(
            "nn.TransformerEncoderLayer", fast_path.encoder_layer, fused_layer, fast_path.objection_to_layer
        ),
        **flash_modules.provide(undo),
    }
    for op in (sdpa, fused_attention, fused_layer):
        _torch.script_as(replacements[op], f"aten::{op.__name__}")
    _rebind(replacements)
    undo.callback(_rebind, {new: old for old, new in replacements.items()})
    routing.is_on = True
    undo.callback(vars(routing).update, is_on=False, least_work=0)


def _fused_op(name: str, ours: Function, original: Function, objection: routing.Objection) -> Function:
    place = list(inspect.signature(ours).parameters).index("width")
    return small_calls.before_fused_op(name, routed(name, ours, original, objection), original, place)


def _renamed_for_dynamo(original: Function) -> Function:
    """Dynamo does not look inside it. Under its own name, Inductor's cache on disk would mix up switched graphs."""
    place = list(inspect.signature(original).parameters).index("need_weights")

    @torch.compiler.allow_in_graph
    def closed(is_invariant: bool, *arguments: Any, **keywords: Any) -> Any:
        return original(*arguments, **keywords)

    def multi_head_attention_forward(*arguments: Any, **keywords: Any) -> Any:
        if invariance.is_on and (arguments[place] if len(arguments) > place else keywords.get("need_weights", True)):
            raise Unsupported("invariant=True cannot leave nn.MultiheadAttention to the original: need_weights is True")
        if not torch.compiler.is_dynamo_compiling():
            return original(*arguments, **keywords)
        # Read here, so that Dynamo guards on it.
        return closed(invariance.is_on, *arguments, **keywords)

    vars(multi_head_attention_forward)["__prepare_scriptable__"] = lambda: original
    return multi_head_attention_forward


def _rebind(replacements: dict[Function, Function]) -> None:
    """In every module, since `from module import function` makes a name of its own."""
    by_id = {id(old): new for old, new in replacements.items()}
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), types.ModuleType) and not name.startswith(("torch._", "attnkern.")):
            # `vars` would load a lazy module.
            names = object.__getattribute__(module, "__dict__")
            names.update({key: by_id[id(value)] for key, value in list(names.items()) if id(value) in by_id})
