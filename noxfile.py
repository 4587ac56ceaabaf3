"""The project's checks and tools. `nox` runs lint and tests; arguments after `--` go to pytest or to the tool."""

from importlib.util import find_spec
from pathlib import Path
from sys import executable, stderr

import nox
from nox.command import CommandFailed

nox.options.sessions = ["lint", "tests"]

_RUNTIME = ("numpy", "torch", "triton")
_TEST_TOOLS = ("hypothesis", "pytest", "pytest_timeout", "transformers", "xdist")
_LINT_TOOLS = ("importlinter", "mypy", "ruff")
_WORKERS = ("--numprocesses=auto", "--maxprocesses=16")
_SOURCE = ("attnkern", "benchmarks", "docs", "examples", "tracking", "noxfile.py")


def _backend(*modules: str) -> str:
    """No new environment when the interpreter that runs nox has every module, so that sessions work offline."""
    return "none" if all(find_spec(module) for module in modules) else "virtualenv"


def _python(session: nox.Session, requirements: str = "requirements-dev.txt") -> str:
    """The session's interpreter, with the requirements installed."""
    if session.venv_backend == "none":
        return executable
    session.install("-r", requirements)
    return "python"


def _pytest(session: nox.Session, *args: str) -> None:
    session.run(_python(session), "-m", "pytest", *_WORKERS, *args, *session.posargs)


def _tool(session: nox.Session, module: str) -> None:
    """Only `tune` needs torch in its own interpreter. For want of it, the others' workers share one virtualenv."""
    python = _python(session, "requirements.txt")
    try:
        # nox would send the tool's stderr to stdout, where it would spoil a table that is piped.
        session.run(python, "-m", module, *session.posargs, stderr=stderr)
    except CommandFailed as failure:
        # nox would exit with 1, and a script could not tell a regression from a mistake.
        raise SystemExit(failure.return_code if (failure.return_code or 0) > 0 else 1) from None


@nox.session(venv_backend=_backend(*_RUNTIME, *_TEST_TOOLS), reuse_venv=True)
def tests(session: nox.Session) -> None:
    """Run the tests: on the GPU if there is one, otherwise in Triton's interpreter."""
    _pytest(session)


@nox.session(venv_backend=_backend(*_RUNTIME, *_TEST_TOOLS), reuse_venv=True)
@nox.parametrize("sm", [80, 89])
def older_cards(session: nox.Session, sm: int) -> None:
    """Run the kernels' tests on a Hopper card that stands in for an older one, with its code and its shared memory."""
    session.env["ATTNKERN_TEST_SM"] = str(sm)
    _pytest(session)


@nox.session(venv_backend=_backend(*_RUNTIME, *_TEST_TOOLS), reuse_venv=True)
def compile_all(session: nox.Session) -> None:
    """Compile every row of launch settings with every dtype, option and variant, for every card. Needs no GPU."""
    _pytest(session, "-m", "cross_product")


@nox.session(venv_backend=_backend(*_RUNTIME, *_TEST_TOOLS, "build", "hatchling"), reuse_venv=True)
def install(session: nox.Session) -> None:
    """Install the wheel, and HEAD by its git URL, outside the checkout, and run the README's example with each."""
    session.run(_python(session), "-m", "pytest", "tests/test_install.py", "-m", "", *session.posargs)


@nox.session(venv_backend=_backend(*_RUNTIME, "scipy", "transformers"), reuse_venv=True)
def architectures(session: nox.Session) -> None:
    """Compare attnkern with eager attention on a tiny model of each architecture in transformers, or of those named."""
    python = _python(session)
    if session.venv_backend != "none":
        # Some segmentation models cannot be built without it.
        session.install("scipy")
    session.run(python, "-m", "tests.compat.architectures", *session.posargs)


@nox.session(reuse_venv=True)
def vllm(session: nox.Session) -> None:
    """Test the vLLM backend inside vLLM, which is installed with its own torch. That takes about 9 GB."""
    # vLLM finds the backend by the entry point of an installed package.
    session.install("--no-compile", "--editable", ".", "vllm==0.36.0", "hypothesis", "pytest-timeout", "pytest-xdist")
    tests = sorted(map(str, Path("tests/compat").glob("test_vllm_*.py")))
    session.run("python", "-m", "pytest", *tests, *session.posargs)


@nox.session(reuse_venv=True)
def oldest(session: nox.Session) -> None:
    """Test the package with the oldest releases that it supports."""
    _test_package_with(session, "torch==2.11.0", "triton==3.6.0", "numpy<2.4", "transformers==5.17.0")


@nox.session(reuse_venv=True)
def newest(session: nox.Session) -> None:
    """Test the package with the newest releases: on the CPU in Triton's interpreter, and compiled for sm_90."""
    session.env["CUDA_VISIBLE_DEVICES"] = ""
    _test_package_with(session, "torch", "triton", "numpy", "transformers")


def _test_package_with(session: nox.Session, *releases: str) -> None:
    """Leaves out the tests of the suites and of tracking/, which pin their versions, but not the oracles or `tune`."""
    others = [*Path("tests/benchmarks").glob("test_*"), *Path("tests/tracking").glob("*")]
    ignored = [f"--ignore={path}" for path in others if path.name != "tune"]
    session.install("--upgrade", *releases, "build", "hatchling", "hypothesis", "pytest-timeout", "pytest-xdist")
    session.run("python", "-m", "attnkern")
    session.run("python", "-m", "pytest", *_WORKERS, *ignored, *session.posargs)


@nox.session(venv_backend=_backend(*_RUNTIME), reuse_venv=True)
def pictures(session: nox.Session) -> None:
    """Draw the pictures of the named mods again."""
    session.run(_python(session), "-m", "docs.draw_mods")


@nox.session(venv_backend=_backend(*_RUNTIME, "cogapp"), reuse_venv=True)
def tables(session: nox.Session) -> None:
    """Write the tables of the README and the docs again, from the code and results/."""
    pages = ["README.md", *sorted(map(str, Path("docs").glob("*.md")))]
    session.run(_python(session), "-m", "cogapp", "-r", "-P", "--verbosity=1", *session.posargs, *pages)


@nox.session(venv_backend=_backend(*_RUNTIME, *_LINT_TOOLS), reuse_venv=True)
def lint(session: nox.Session) -> None:
    """Check style, types and the direction of imports."""
    python = _python(session)
    session.run(python, "-m", "ruff", "check", ".")
    session.run(python, "-m", "ruff", "format", "--check", ".")
    session.run(python, "-m", "mypy", *(path for path in _SOURCE if Path(path).exists()))
    # import-linter has no __main__, and its script need not be on PATH.
    session.run(python, "-c", "from importlinter.cli import lint_imports_command; lint_imports_command()")


@nox.session(venv_backend=_backend("asv"), reuse_venv=True)
def measure(session: nox.Session) -> None:
    """Measure HEAD and store the results: `asv run` with --set, --shard, --cases and --kernel."""
    _tool(session, "tracking.measure")


@nox.session(venv_backend=_backend("asv_runner"), reuse_venv=True)
def merge(session: nox.Session) -> None:
    """Add the results of shards, or of another clone, to results/."""
    _tool(session, "tracking.merge")


@nox.session(venv_backend=_backend("rich"), reuse_venv=True)
def bench(session: nox.Session) -> None:
    """Time variants of the working tree side by side, on named cases or your own shapes."""
    _tool(session, "tracking.bench")


@nox.session(venv_backend=_backend("rich"), reuse_venv=True)
def cliffs(session: nox.Session) -> None:
    """Look among seeded random calls for those on which the default kernel is slow."""
    _tool(session, "tracking.cliffs")


@nox.session(venv_backend="none")
def report(session: nox.Session) -> None:
    """Write stored times as CSV, one file a pass."""
    _tool(session, "tracking.report")


@nox.session(venv_backend=_backend("rich"), reuse_venv=True)
def gate(session: nox.Session) -> None:
    """Time two commits in alternation, by default HEAD and the working tree, and fail on a regression."""
    _tool(session, "tracking.gate")


@nox.session(venv_backend=_backend("networkx"), reuse_venv=True)
def why(session: nox.Session) -> None:
    """Show what differs between the kernels of two commits or environments: times, settings, resources and SASS."""
    _tool(session, "tracking.why")


@nox.session(venv_backend=_backend(*_RUNTIME), reuse_venv=True)
def tune(session: nox.Session) -> None:
    """Sweep the launch settings on this card, and with --write store those that are faster."""
    _tool(session, "tracking.tune")
