"""The two sides that the gate and `why` compare: each is a commit or the working tree, in some environment."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from tracking import SetupError, git
from tracking.files import ROOT
from tracking.runner import checkout
from tracking.runner.environments import Recipe, holds_library, interpreter_for
from tracking.runner.interpreter import Interpreter

GRAMMAR = """\
A side is a commit, an environment, or both, as words with commas between:
  HEAD~3, v0.1     a commit. Without one, or as ".", the side is the working tree
  triton==3.6.0    a release, or after == a wheel or a URL; pip installs it once, under .asv/
  NAME=VALUE       a variable
  ~/triton/python  a folder that holds a torch or a Triton; needs no network
  ~/env/bin/python another Python
"""


class Side(NamedTuple):
    commit: str | None = None  # None is the working tree
    recipe: Recipe = Recipe()

    @property
    def python(self) -> Interpreter:
        return interpreter_for(self.recipe)

    def label(self, beside: "Side") -> str:
        """With the versions that really run, if either side names an environment."""
        name = "the working tree"
        if self.commit:
            name = f"{self.commit[:8]} {git.text('log', '-1', '--no-show-signature', '--format=%s', self.commit)}"
        return name if self.recipe == beside.recipe == Recipe() else f"{name}, with {self.python.label}"

    def package_root(self, role: str) -> Path:
        """Exports the commit, to a place that `role` has to itself."""
        if self.commit is None:
            return ROOT
        directory = checkout.directory()
        return checkout.export(self.commit, directory.with_name(f"{directory.name}-{role}"))


def side_named(text: str) -> Side:
    """Loads and installs nothing, so a typo is reported at once."""
    # A branch's name may hold a comma or an equals sign.
    with contextlib.suppress(SetupError):
        return Side(git.commit_named(text))
    commits, pythons, folders = [], [], []
    requirements: dict[str, str] = {}
    variables: dict[str, str] = {}
    for word in text.split(","):
        name, equals, value = word.partition("=")
        path = os.path.abspath(os.path.expanduser(word))
        if word == ".":
            continue
        if equals and name and not word.startswith(("-", ".", "/", "~")):
            (requirements if value.startswith("=") else variables)[name] = value.removeprefix("=")
        elif word and holds_library(word):
            folders.append(path)
        elif os.sep in word and os.path.isfile(path) and os.access(path, os.X_OK):
            pythons.append(path)
        elif word.startswith((".", "/", "~")):
            raise SetupError(f"{path} is neither a Python, nor a folder that holds triton/ or torch/")
        else:
            commits.append(git.commit_named(word))
    if len(commits) > 1 or len(pythons) > 1:
        raise SetupError(f"{text!r} names two {'commits' if len(commits) > 1 else 'Pythons'}, and a side has one")
    variables["PYTHONPATH"] = os.pathsep.join([*folders, variables.get("PYTHONPATH", "")])
    return Side(next(iter(commits), None), Recipe.of(requirements, variables, next(iter(pythons), None)))
