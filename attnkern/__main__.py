"""`python -m attnkern` prints the versions, the device, and which variants run there or why not."""

import argparse
import importlib.metadata
import platform
import sys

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
    device = parser.parse_args(arguments).device or torch.device("cuda" if torch.cuda.is_available() else "cpu")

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
