"""Makes `flash_attn` and `flash_attn_interface` importable. Of an installed one, only the attention is replaced."""

import contextlib
import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from attnkern.backend import Unsupported
from attnkern.compat import flash_attn, flash_attn_3
from attnkern.compat.flash import padding, rotary_layers
from attnkern.compat.switch import losses
from attnkern.compat.switch.routing import Function, stand_in

# The distribution of each top-level module, and the release whose interface the adapter has.
_RELEASES = {"flash_attn": ("flash_attn", "2.8.3"), "flash_attn_interface": ("flash_attn_3", "3.0.0")}


def provide(undo: contextlib.ExitStack) -> dict[Function, Function]:
    """Adds what is missing. Returns the installed functions, each with its stand-in."""
    replacements: dict[Function, Function] = {}
    for name, adapter in (("flash_attn", flash_attn), ("flash_attn_interface", flash_attn_3)):
        module, added = _module(name, undo), _public(adapter)
        for function_name, ours in added.items():
            if function_name.startswith("flash_attn_") and function_name != "flash_attn_combine":
                original = getattr(module, function_name, None)
                added[function_name] = stand_in(
                    ours, original, losses.flash_attention, prefix=f"{name}.", may_decode=True
                )
                if original is not None:
                    replacements[original] = added[function_name]
        if not hasattr(module, "flash_attn_func"):
            _announce(name, undo)
            _add(module, {"__version__": _RELEASES[name][1]}, undo)
        _add(module, added, undo)
        if adapter is flash_attn:
            private = dict.fromkeys(("_wrapped_flash_attn_forward", "_wrapped_flash_attn_backward"), _refuse)
            _add(_module("flash_attn.flash_attn_interface", undo), added | private, undo)
    _add(_module("flash_attn.bert_padding", undo), _public(padding), undo)
    _add(_module("flash_attn.layers.rotary", undo), _public(rotary_layers), undo)
    _add(_module("flash_attn.ops.triton.rotary", undo), {"apply_rotary": rotary_layers.apply_rotary}, undo)
    return replacements


def _refuse(*arguments: Any, **keywords: Any) -> NoReturn:
    """diffusers imports the private passes beside the public functions, and gives up on both if one is missing."""
    raise Unsupported("flash_attn's private passes have no stand-in: install flash-attn, or call its public functions")


def _public(module: ModuleType) -> dict[str, Any]:
    return {name: getattr(module, name) for name in module.__all__}


def _module(name: str, undo: contextlib.ExitStack) -> ModuleType:
    """The installed one, or else an empty package. One that was built for another torch counts as missing."""
    parent_name, _, child = name.rpartition(".")
    parent = _module(parent_name, undo) if parent_name else None
    with contextlib.suppress(ImportError, OSError):
        return importlib.import_module(name)
    module = sys.modules[name] = importlib.util.module_from_spec(
        importlib.machinery.ModuleSpec(name, None, origin="attnkern", is_package=True)
    )
    undo.callback(sys.modules.pop, name, None)
    if parent is not None:
        _add(parent, {child: module}, undo)
    return module


def _add(module: ModuleType, names: dict[str, Any], undo: contextlib.ExitStack) -> None:
    for name, value in names.items():
        if not hasattr(module, name):
            setattr(module, name, value)
            # A module that we made keeps its names, since whoever imported it may still call them.
            if module.__spec__ is None or module.__spec__.origin != "attnkern":
                undo.callback(delattr, module, name)


def _announce(name: str, undo: contextlib.ExitStack) -> None:
    """Libraries ask `importlib.metadata` whether FlashAttention is installed before they import it."""
    finder: Any = _Finder(_Release(name))
    sys.meta_path.append(finder)
    undo.callback(sys.meta_path.remove, finder)


class _Release(importlib.metadata.Distribution):
    def __init__(self, module: str) -> None:
        name, version = _RELEASES[module]
        header = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nSummary: attnkern's stand-in\n"
        self._texts = {"METADATA": header, "top_level.txt": module}

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path


class _Finder(importlib.metadata.DistributionFinder):
    def __init__(self, release: _Release) -> None:
        self._release = release

    def find_spec(self, *arguments: Any) -> None:
        """The modules are in `sys.modules` already."""

    def find_distributions(self, context: Any = None) -> Iterator[_Release]:
        if context is None or context.name is None or re.sub(r"[-.]", "_", context.name.lower()) == self._release.name:
            yield self._release
