"""Checks a model when it is built or switched to attnkern, and tells each attention layer its part in the model."""

import dis
import functools
import inspect
import itertools
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from torch import Tensor
from torch.nn import Module
from transformers import AttentionInterface, PreTrainedModel

from attnkern import Unsupported
from attnkern.compat.huggingface import NAME, is_ours, layer, sparse, windows
from attnkern.compat.huggingface.record import as_tensors

_TWO_SEQUENCES = "one set of offsets cannot describe both the encoder's and the decoder's tokens"
# These pool the outputs at padded places into those of real tokens. Only a float mask gives eager's values there.
_READ_PADDING = ("blt",)


@functools.cache
def install_checks() -> None:
    """transformers tells an attention implementation nothing of a model, so three of its methods are wrapped."""
    choose, finish, switch = (
        getattr(PreTrainedModel, name)
        for name in ("get_correct_attn_implementation", "post_init", "set_attn_implementation")
    )

    @functools.wraps(choose)
    def get_correct_attn_implementation(model: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
        chosen = choose(model, *args, **kwargs)
        if chosen == NAME:
            _refuse_in_own_tables(type(model))
        return chosen

    @functools.wraps(finish)
    def post_init(model: PreTrainedModel) -> None:
        finish(model)
        _check(model)

    @functools.wraps(switch)
    def set_attn_implementation(model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        switch(model, *args, **kwargs)
        _check(model)

    for method in (get_correct_attn_implementation, post_init, set_attn_implementation):
        setattr(PreTrainedModel, method.__name__, method)


def _refuse_in_own_tables(model_class: type) -> None:
    """Some models look up a class for their layers by the implementation's name, and would raise `KeyError`.

    An entry in that table refuses only the parts of a model that use it.
    """
    for source in {sys.modules.get(base.__module__) for base in model_class.__mro__} - {None}:
        for name, table in vars(source).items():
            if type(table) is dict and isinstance(eager := table.get("eager"), type) and issubclass(eager, Module):
                table.setdefault(NAME, functools.partial(_refuse_table, name, eager.__name__))


def _refuse_table(table: str, layer_class: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise Unsupported(
        f"attnkern cannot stand in for {layer_class}: the model picks that layer from its own table, {table}, and not "
        'through AttentionInterface. Use attn_implementation="eager", or a dict that gives "attnkern" to the other '
        "sub-configs only"
    )


def _check(model: PreTrainedModel) -> None:
    if not any(_asks_for_us(module) for module in model.modules()) or _is_part_of_another(model):
        return
    keywords = {module_class: _eager_keywords(module_class) for module_class in set(map(type, model.modules()))}
    layers = {path: module for path, module in model.named_modules() if keywords[type(module)] is not None}
    reads_padding = model.config.model_type in _READ_PADDING
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            _add_hook(module, _check_call)
        elif _asks_whether_mask_is_tensor(type(module)) or (reads_padding and module in layers.values()):
            _add_hook(module, _give_tensors)
    if not any(_asks_for_us(module) or not hasattr(module, "config") for module in layers.values()):
        warnings.warn(
            f'{type(model).__name__} never calls attnkern, so attn_implementation="attnkern" changes nothing: none of '
            "its layers takes that attention from AttentionInterface",
            stacklevel=3,
        )
        return
    for path, module in layers.items():
        if _asks_for_us(module) and (model.config.output_attentions or module.config.output_attentions):
            raise Unsupported(
                "attnkern cannot honour output_attentions in the config: the weights are never stored. Set it to "
                'False, or use attn_implementation="eager"'
            )
        unknown = (keywords[type(module)] or set()) - layer.KEYWORDS
        refused = dict.fromkeys(sorted(unknown), "the model's own attention function reads it")
        if has_windows := windows.has_windows(module):
            windows.pack(module)
            _add_hook(module, windows.drop_texts_offsets)
        elif model.config.is_encoder_decoder:
            refused["cu_seq_lens_q"] = _TWO_SEQUENCES
        if sparse.block_size_of(module) is not None:
            _add_hook(module, sparse.pass_on_token_counts)
        module.attnkern_refused = refused
        # A layer with windows gets no offsets but its own.
        module.attnkern_attends_to_text = has_windows or _attends_to_text(model, path, module)


def _add_hook(module: Module, hook: Callable[..., Any]) -> None:
    if not hasattr(module, name := f"attnkern_has_{hook.__name__}"):
        module.register_forward_pre_hook(hook, with_kwargs=True)
        vars(module)[name] = True


def _give_tensors(module: Module, args: Any, kwargs: dict[str, Any]) -> Any:
    return as_tensors((args, kwargs))


def _check_call(model: PreTrainedModel, args: Any, kwargs: dict[str, Any]) -> Any:
    # Some models keep `output_attentions` from their layers, and would return no weights.
    if kwargs.get("output_attentions") and _calls_us(model):
        raise layer.refusal("output_attentions")
    if kwargs.get("cu_seq_lens_q") is None or "attnkern_tokens" in kwargs:
        return None
    # This goes wherever the offsets go, so that a layer can tell whether they count its tokens.
    given = (kwargs.get("input_ids"), kwargs.get("inputs_embeds"), *args[:1])
    text = next((tensor for tensor in given if isinstance(tensor, Tensor) and tensor.ndim > 1), None)
    if text is None or not _calls_us(model):
        return None
    return args, {**kwargs, "attnkern_tokens": text.shape[0] * text.shape[1]}


def _calls_us(model: PreTrainedModel) -> bool:
    return any(hasattr(module, "attnkern_refused") and _asks_for_us(module) for module in model.modules())


def _asks_for_us(module: Module) -> bool:
    return is_ours(getattr(module, "config", None))


def _is_part_of_another(model: PreTrainedModel) -> bool:
    """Whether a larger model is building this one. That one is checked whole: it may call us from another part."""
    builders = (
        frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "__init__"
    )
    return any(isinstance(builder, PreTrainedModel) and builder is not model for builder in builders)


def _attends_to_text(model: PreTrainedModel, path: str, module: Module) -> bool:
    """Whether both its queries and its keys are the model's tokens, and not those of an image or a sound."""
    if getattr(module, "is_cross_attention", False) or "cross" in (path + type(module).__name__).lower():
        return False
    # A model may give its layers a copy of the config.
    return not hasattr(module, "config") or type(module.config) is type(model.config.get_text_config(decoder=True))


def _asks_whether_mask_is_tensor(module_class: type[Module]) -> bool:
    """A `Mask` passes for a tensor in all but `isinstance`. A layer that asks would skip a step, such as padding it."""
    code = getattr(inspect.unwrap(module_class.forward), "__code__", None)
    if code is None or not {"Tensor", "is_tensor"} & set(code.co_names):
        return False
    names = (str(step.argval) for step in dis.get_instructions(code) if step.opname.startswith("LOAD"))
    return any(test in ("isinstance", "is_tensor") and "mask" in tested for test, tested in itertools.pairwise(names))


def _eager_keywords(module_class: type) -> set[str] | None:
    """The options of the eager function that a layer would call. None if it does not use `AttentionInterface`."""
    methods = (method for base in module_class.__mro__ if base is not Module for method in vars(base).values())
    used = [value for method in methods for value in _globals_used(method, set())]
    if not any(isinstance(value, AttentionInterface) for value in used):
        return None
    eager = (value for value in used if inspect.isfunction(value) and "eager_attention" in value.__name__)
    # The first five are the module, the three tensors and the mask.
    options = (option for function in eager for option in list(inspect.signature(function).parameters.values())[5:])
    return {option.name for option in options if option.kind is not option.VAR_KEYWORD}


def _globals_used(function: Any, visited: set[Any]) -> Iterator[Any]:
    """What a function names, itself or through the helpers in its file."""
    if not inspect.isfunction(function) or not inspect.isfunction(function := inspect.unwrap(function)):
        return
    if function in visited or function.__module__ == PreTrainedModel.__module__:
        return
    visited.add(function)
    for name in function.__code__.co_names:
        yield (value := function.__globals__.get(name))
        if inspect.isfunction(value) and value.__module__ == function.__module__:
            yield from _globals_used(value, visited)
