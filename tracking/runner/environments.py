"""Environments on this machine: a Python with other packages, folders or variables than the usual one has."""

import dataclasses
import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Self

from tracking import SetupError, files
from tracking.runner.interpreter import Interpreter, ensure_virtualenv, interpreter

LIBRARIES = ("torch", "triton")
_NAME = re.compile(r"[A-Za-z0-9][\w.-]*")
_VARIABLE = re.compile(r"[A-Za-z_]\w*")


class Recipe(NamedTuple):
    """What an environment has that the usual one, `interpreter()`, lacks."""

    requirements: tuple[tuple[str, str], ...] = ()  # a name, and a version, a wheel, a URL or "" for any
    variables: tuple[tuple[str, str], ...] = ()
    folders: tuple[str, ...] = ()  # each holds a torch or a Triton, and goes first on the path
    python: str | None = None

    @classmethod
    def of(cls, requirements: Mapping[str, str], variables: Mapping[str, str], python: str | None = None) -> Self:
        """Checks what can be checked at once. Those folders of PYTHONPATH that hold a library leave the variables."""
        for names, pattern, kind in ((requirements, _NAME, "package"), (variables, _VARIABLE, "variable")):
            for name, value in names.items():
                if not pattern.fullmatch(name):
                    raise SetupError(f"{name!r} is not the name of a {kind}")
                if not isinstance(value, str):
                    raise SetupError(f"the {kind} {name} is {value!r}; expected a string")
        if "TRITON_INTERPRET" in variables:
            raise SetupError("TRITON_INTERPRET makes no environment: the interpreter's time is not speed")
        others = dict(variables)
        entries = [entry for entry in others.pop("PYTHONPATH", "").split(os.pathsep) if entry]
        for entry in entries:
            if not os.path.isdir(_absolute(entry)):
                raise SetupError(f"there is no folder {_absolute(entry)}")
        if rest := [entry for entry in entries if not holds_library(entry)]:
            others["PYTHONPATH"] = os.pathsep.join(rest)
        folders = tuple(map(_absolute, filter(holds_library, entries)))
        return cls(tuple(sorted(requirements.items())), tuple(sorted(others.items())), folders, python)


def holds_library(folder: str) -> bool:
    return any(Path(_absolute(folder), name, "__init__.py").is_file() for name in LIBRARIES)


@functools.cache
def interpreter_for(recipe: Recipe) -> Interpreter:
    """Installs what is missing, once. Raises SetupError unless the result loads, and is what was asked for."""
    usual = interpreter()
    if recipe == Recipe():
        return usual
    python = Interpreter(recipe.python) if recipe.python else usual
    if recipe.requirements:
        python = _with_packages(python, dict(recipe.requirements))
    variables = dict(recipe.variables)
    entries = [_absolute(entry) for entry in variables.pop("PYTHONPATH", "").split(os.pathsep) if entry]
    python = dataclasses.replace(
        python,
        search_path=(*recipe.folders, *entries, *python.search_path),
        variables=tuple(variables.items()),
        packages=tuple(name for name, _ in recipe.requirements if name not in LIBRARIES),
    )
    for name, wanted in recipe.requirements:
        found = python.versions.get(name, "")
        if re.fullmatch(r"\d[\d.]*", wanted) and _release(found) != _release(wanted):
            raise SetupError(f"{name} {wanted} was asked for, and {found or 'none'} would run. Is it on PYTHONPATH?")
    # Results are filed, and the card is locked, under the usual one's name.
    if python.setup.get("gpu_uuid") != usual.setup.get("gpu_uuid"):
        raise SetupError(f"{python.label} would not run on this {usual.machine_name}, but on {python.machine_name}")
    return python


def _with_packages(python: Interpreter, requirements: Mapping[str, str]) -> Interpreter:
    """A virtualenv that sees the packages of `python`, so that another Triton does not cost another torch."""
    # A CUDA build of torch pins a Triton, so it goes first and the others replace what it brought.
    steps = [[_for_pip(name, requirements[name])] for name in sorted(requirements, key=lambda name: name != "torch")]
    wheels = [Path(_absolute(value)).stat().st_mtime_ns for value in requirements.values() if _is_path(value)]
    # What pip found installed already must still be there.
    key = repr((python.python, python.versions, steps, wheels))
    home = files.STATE / "environments" / files.digest(key)
    return dataclasses.replace(python, python=str(ensure_virtualenv(home, steps, key, inherits=python.python)))


def _for_pip(name: str, value: str) -> str:
    if _is_path(value):
        if not (path := Path(_absolute(value))).is_file():
            raise SetupError(f"there is no wheel {path}. A folder that holds a built {name} goes on PYTHONPATH.")
        return f"{name} @ {path.as_uri()}"
    return f"{name} @ {value}" if "://" in value else f"{name}=={value}" if value else name


def _is_path(value: str) -> bool:
    return "://" not in value and (os.sep in value or value.endswith(".whl"))


def _release(version: str) -> str:
    """As pip compares them: 3.6 is 3.6.0+cpu."""
    return re.sub(r"(\.0)+$", "", version.partition("+")[0])


def _absolute(path: str) -> str:
    """Workers run elsewhere."""
    return os.path.abspath(os.path.expanduser(path))
