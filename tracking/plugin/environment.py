"""What asv measures in: the interpreter, the commit and the machine."""

import os
import sys
from pathlib import Path
from typing import Any

from asv import util
from asv.environment import Environment, ExistingEnvironment
from asv.machine import Machine

from tracking import files
from tracking.runner import checkout
from tracking.runner.environments import Recipe, interpreter_for
from tracking.runner.fork_server import Command
from tracking.runner.interpreter import Interpreter, interpreter


class Checkout(Environment):
    """An entry of the matrix, with one commit's package first on its path."""

    tool_name = "checkout"

    def __init__(self, conf: Any, python: str, requirements: dict[str, str], tagged_env_vars: dict[Any, str]) -> None:
        recipe = Recipe.of(
            {name.removeprefix("pip+"): value for name, value in requirements.items()},
            {name: value for (_, name), value in tagged_env_vars.items()},
        )
        version = interpreter().setup["python"].rpartition(".")[0]
        if python != version:
            raise util.UserError(f"Python {python} was asked for, and asv runs on {version}: run asv from {python}.")
        self.interpreter = interpreter_for(recipe)
        # What really runs names the result file and the curve, so an upgrade never passes for a commit's work.
        self._requirements, kept = self.interpreter.versions, dict(recipe.variables)
        labels = {(tag, name): kept[name] for tag, name in tagged_env_vars if name in kept}
        super().__init__(conf, version, self._requirements, labels)

    @property
    def installed_commit_hash(self) -> None:
        return None  # Exporting again is cheaper than being sure.

    def create(self) -> None:
        """`interpreter_for` has made whatever was needed."""

    def install_project(self, conf: Any, repo: Any, commit_hash: str) -> None:
        checkout.export(commit_hash)

    def run(self, args: list[str], **kwargs: Any) -> Any:
        return run_python(self, args, **kwargs)


def interpreter_of(env: Environment) -> Interpreter:
    return env.interpreter if isinstance(env, Checkout) else interpreter()


def package_root(env: Environment) -> Path:
    if isinstance(env, Checkout):
        return checkout.directory()
    if isinstance(env, ExistingEnvironment) and env.python == os.path.abspath(sys.executable):
        return files.ROOT
    raise util.UserError(f"Cannot measure in {env.name}. Name no environment, or --python=same for the working tree.")


def run_python(env: Environment, args: list[str], /, **kwargs: Any) -> Any:
    """How asv starts its own scripts, such as the one that discovers the suites."""
    python = interpreter_of(env)
    kwargs["env"] = python.environment(package_root(env))
    if args[1:2] == ["discover"]:
        done = python.server.run(Command(args, kwargs["env"], kwargs["cwd"]))
        if done.returncode:
            raise util.ProcessError(done.args, done.returncode, done.stdout, done.stderr)
        return done.stdout
    return util.check_output([python.python, *args], **kwargs)


def load_machine(machine_name: str | None = None, **_: Any) -> Machine:
    """Asks nothing. Every field would be a key of the curves, so the name is the only one."""
    # Results would go where publishing and merging do not look.
    if machine_name and (machine_name.startswith(".") or "/" in machine_name):
        raise util.UserError(f"--machine {machine_name!r} names a directory, so it cannot hold / or start with a dot.")
    machine = Machine()
    machine.machine = machine_name or interpreter().machine_name
    return machine
