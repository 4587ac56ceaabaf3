"""`python -m attnkern` prints the versions, the device, and which variants run there or why not.

`python -m attnkern run SCRIPT [ARGS]` runs a script with its attention on attnkern.
"""

import argparse
import atexit
import importlib.metadata
import platform
import runpy
import sys
from pathlib import Path

import torch

import attnkern
from attnkern.api.attention import problem_of
from attnkern.dispatch.backends import select

_PACKAGES = ("attnkern", "torch", "triton", "numpy", "transformers")
# Too many queries for `split_kv` to lead, so the default is that of training and prefill.
_SHAPE = (1, 256, 2, 64)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m attnkern", description=__doc__)
    parser.add_argument("--device", type=_device, help="such as cpu or cuda:1; by default the GPU, if there is one")
    summary = "run a Python script with its attention on attnkern, and then print where its calls went"
    run = parser.add_subparsers(dest="command").add_parser(
        "run",
        help=summary,
        description=summary,
        usage="python -m attnkern run [--always] [--invariant] [-m] SCRIPT [ARGS]",
    )
    run.add_argument("--always", action="store_true", help="also take the calls that the original runs faster")
    run.add_argument("--invariant", action="store_true", help="give every call invariant=True")
    run.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT names a module, as in python -m")
    run.add_argument("words", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]", help="passed on as they are")
    options = parser.parse_args(arguments)
    if options.command is None:
        return _describe(options.device or torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    if options.device is not None:
        run.error("--device has no effect on a script")
    if not options.words:
        run.error("name a script")
    if not (options.is_module or Path(options.words[0]).exists()):
        run.error(f"there is no file {options.words[0]!r}")
    _run(options.words, is_module=options.is_module, always=options.always, invariant=options.invariant)
    return 0


def _run(words: list[str], *, is_module: bool, always: bool, invariant: bool) -> None:
    """As Python would. The switch stays on to the end, since threads may outlive the script."""
    sys.argv = words
    if not (is_module or sys.flags.safe_path):
        sys.path[0] = str(Path(words[0]).resolve().parent)
    switch = attnkern.compat.activate(always=always, invariant=invariant)
    atexit.register(lambda: print(switch.report(), file=sys.stderr))
    if is_module:
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(words[0], run_name="__main__")


def _describe(device: torch.device) -> int:
    _print_rows({"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}})
    _print_rows({"device": _described(device)})
    q = torch.zeros(_SHAPE, dtype=torch.bfloat16, device=device)
    # Before the list, since only a launch shows that Gluon does not compile.
    error = _error_of_default(q)
    print(f"\nFor bfloat16 at head dim {_SHAPE[3]}:")
    default = select(problem_of(q, q, q), None).name
    rows = {name: _status(reasons) for name, reasons in attnkern.explain(q, q, q).items()}
    rows[default] = "runs (the default)" if error is None else f"failed (the default): {error}"
    _print_rows(rows)
    return 0 if error is None else 1


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise argparse.ArgumentTypeError(f"torch cannot use {name!r}: {str(error).splitlines()[0]}") from error


def _version(package: str) -> str:
    # What is imported comes first: PYTHONPATH may hide what is installed.
    if version := getattr(sys.modules.get(package), "__version__", None):
        return str(version)
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _described(device: torch.device) -> str:
    if device.type != "cuda":
        return f"{device} ({platform.machine()}{'' if torch.cuda.is_available() else '; torch sees no CUDA GPU'})"
    card = torch.cuda.get_device_properties(device)
    kind = card.gcnArchName if torch.version.hip else f"sm_{card.major}{card.minor}"
    return f"{device} ({card.name}, {kind}, {card.total_memory / 2**30:.0f} GiB)"


def _error_of_default(q: torch.Tensor) -> str | None:
    """Runs both passes."""
    q = q.detach().requires_grad_()
    try:
        (gradient,) = torch.autograd.grad(attnkern.attention(q, q, q, causal=True).sum(), q)
        gradient.cpu()  # A fault on the device shows only once the host waits for it.
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _status(reasons: tuple[str, ...]) -> str:
    return f"cannot run: {'; '.join(reasons)}" if reasons else "runs"


def _print_rows(rows: dict[str, str]) -> None:
    width = max(map(len, attnkern.variants()))
    for name, text in rows.items():
        print(f"{name:{width}}  {text}", flush=True)


if __name__ == "__main__":
    sys.exit(main())
