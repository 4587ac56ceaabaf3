"""The project's checks. `nox` runs lint and tests; arguments after `--` go to pytest."""

from importlib.util import find_spec
from pathlib import Path
from sys import executable

import nox

nox.options.sessions = ["lint", "tests"]

_RUNTIME = ("numpy", "torch", "triton")
_TEST_TOOLS = ("hypothesis", "pytest", "pytest_timeout", "xdist")
_LINT_TOOLS = ("importlinter", "mypy", "ruff")
_SOURCE = ("attnkern", "benchmarks", "docs", "examples", "tracking", "noxfile.py")


def _backend(*modules: str) -> str:
    """No new environment when the interpreter that runs nox has every module, so that sessions work offline."""
    return "none" if all(find_spec(module) for module in modules) else "virtualenv"


def _python(session: nox.Session) -> str:
    """The session's interpreter, with the requirements installed."""
    if session.venv_backend == "none":
        return executable
    session.install("-r", "requirements-dev.txt")
    return "python"


def _pytest(session: nox.Session, *args: str) -> None:
    session.run(_python(session), "-m", "pytest", "--numprocesses=auto", "--maxprocesses=16", *args, *session.posargs)


@nox.session(venv_backend=_backend(*_RUNTIME, *_TEST_TOOLS), reuse_venv=True)
def tests(session: nox.Session) -> None:
    """Run the tests: on the GPU if there is one, otherwise in Triton's interpreter."""
    _pytest(session)


@nox.session(venv_backend=_backend(*_RUNTIME, *_TEST_TOOLS), reuse_venv=True)
def compile_all(session: nox.Session) -> None:
    """Compile every row of launch settings with every dtype, option and variant, for every card. Needs no GPU."""
    _pytest(session, "-m", "cross_product")


@nox.session(venv_backend=_backend(*_RUNTIME), reuse_venv=True)
def pictures(session: nox.Session) -> None:
    """Draw the pictures of the named mods again."""
    session.run(_python(session), "-m", "docs.draw_mods")


@nox.session(venv_backend=_backend(*_RUNTIME, *_LINT_TOOLS), reuse_venv=True)
def lint(session: nox.Session) -> None:
    """Check style, types and the direction of imports."""
    python = _python(session)
    session.run(python, "-m", "ruff", "check", ".")
    session.run(python, "-m", "ruff", "format", "--check", ".")
    session.run(python, "-m", "mypy", *(path for path in _SOURCE if Path(path).exists()))
    # import-linter has no __main__, and its script need not be on PATH.
    session.run(python, "-c", "from importlinter.cli import lint_imports_command; lint_imports_command()")
