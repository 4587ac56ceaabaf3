"""Tables of the package: its arguments, variants and named mods, from their signatures and docstrings."""

import inspect
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

import attnkern
from attnkern.backend import Backend
from attnkern.dispatch.backends import BACKENDS
from attnkern.flex import masks, scores
from attnkern.mods.lower.operations import OPERATIONS
from docs.draw_mods import PICTURES
from docs.tables import code, distinct, table

# Factories that only the Flex backend uses.
_INTERNAL = ("band", "of_query")


def arguments(name: str) -> str:
    """The `Args` of a public function's docstring, with their defaults."""
    function = getattr(attnkern, name)
    parameters = inspect.signature(function).parameters
    section = inspect.cleandoc(function.__doc__).partition("Args:\n")[2].partition("\n\n")[0]
    entries = re.findall(r"^ {4}(\w[\w, ]*): (.*(?:\n {8}.*)*)", section, re.MULTILINE)
    rows = (
        (code(_with_default(parameters[each]) for each in names.split(", ")), " ".join(meaning.split()))
        for names, meaning in entries
    )
    return table(("Argument", "Meaning"), rows)


def variants() -> str:
    rows = (
        (code([name]), _devices(backend), _dtypes(backend), _head_dims(backend), ", ".join(backend.lacks))
        for name, backend in BACKENDS.items()
    )
    return table(("Variant", "Runs on", "Dtypes", "Largest head dims: Q and K, V", "Lacks"), rows)


def named_mods() -> str:
    return table(("Picture", "Factory", "Effect"), [*_factories(masks), *_factories(scores)])


def operations() -> str:
    return f"\n{code(sorted(name for name in OPERATIONS if not name.startswith('_')))}.\n"


def _with_default(parameter: inspect.Parameter) -> str:
    return str(parameter.replace(annotation=parameter.empty))


def _devices(backend: Backend) -> str:
    if backend.cards is None:
        return "CPU or GPU"
    ends = [f"sm_{major}{minor}" for major, minor in filter(None, backend.cards)]
    return distinct(ends, " to ") + " and later" * (backend.cards.newest is None)


def _dtypes(backend: Backend) -> str:
    names = (str(dtype).removeprefix("torch.") for dtype in backend.dtypes or ())
    return distinct("fp8" if name.startswith("float8") else name for name in names) or "Those and float64"


def _head_dims(backend: Backend) -> str:
    return ", ".join(map(str, backend.head_dims or ())) or "-"


def _factories(module: ModuleType) -> list[tuple[str, str, str]]:
    prefix, rows = module.__name__.rpartition(".")[2], []
    functions: dict[str, Callable[..., Any]] = vars(module)
    for name, function in functions.items():
        if not inspect.isfunction(function) or function.__module__ != module.__name__:
            continue
        if name.startswith("_") or name in _INTERNAL:
            continue
        call = f"{prefix}.{name}({', '.join(map(_with_default, inspect.signature(function).parameters.values()))})"
        picture = f"![{name}](pictures/{name}.svg)" if name in PICTURES else ""
        rows.append((picture, code([call]), " ".join(str(function.__doc__).split())))
    return rows
