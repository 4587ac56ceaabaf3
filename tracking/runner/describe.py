"""Prints the hardware and the libraries of this interpreter as JSON. Runs in the interpreter that measures."""

import importlib.metadata
import importlib.util
import json
import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from tracking.files import ROOT, digest


def describe(packages: Sequence[str] = ()) -> dict[str, Any]:
    setup: dict[str, Any] = {"python": platform.python_version(), "torch": version(torch), "cpu": _cpu()}
    if importlib.util.find_spec("triton"):
        import triton

        setup["triton"] = version(triton)
    if packages:
        setup["packages"] = {name: importlib.metadata.version(name) for name in packages}
    if torch.cuda.is_available():
        card = torch.cuda.get_device_properties(0)
        setup |= {
            "gpu": card.name,
            "gpu_uuid": str(card.uuid),
            "gpu_bytes": card.total_memory,
            "driver": _driver(),
            "cuda": torch.version.cuda,
            "cudnn": torch.backends.cudnn.version(),
            "fa4": _installed("flash-attn-4"),
            "fa3": _installed("vllm", "flash-attn-3"),
            "flash_mla": _installed("flash-mla", "sgl-flash-mla"),
        }
    return setup


def _installed(*names: str) -> str | None:
    """The version of the first of these distributions that is there."""
    return next((found.version for name in names for found in importlib.metadata.distributions(name=name)), None)


def version(library: ModuleType) -> str:
    """Tells a source build from the release, which Triton's `__version__` does not."""
    stated, folder = str(library.__version__), Path(str(library.__file__)).parent
    is_tracked = not folder.parent.name.endswith("-packages") and _git(folder, "ls-files", "__init__.py")
    if is_tracked and Path(_git(folder, "rev-parse", "--show-toplevel")) != ROOT:
        # It runs from a checkout, which may have moved since pip saw it.
        edits = _git(folder, "diff", "--no-ext-diff", "HEAD")
        commit = _git(folder, "rev-parse", "HEAD")[:8]
        return f"{stated.partition('+')[0]}+git{commit}" + f".{digest(edits)[:6]}" * bool(edits)
    if "+" in stated:
        return stated
    # Nightly builds of torch bring a Triton under another name.
    for name in (library.__name__, f"pytorch-{library.__name__}"):
        for found in importlib.metadata.distributions(name=name, path=[str(folder.parent)]):
            if "+" in found.version and found.version.startswith(stated):
                return found.version
            # A release branch builds under the release's own number.
            if json.loads(found.read_text("direct_url.json") or "{}").keys() & {"dir_info", "vcs_info"}:
                return f"{stated}+src{digest(found.read_text('RECORD') or '')[:8]}"
    return stated


def _git(folder: Path, *arguments: str) -> str:
    """Empty outside a repository."""
    # Under a hook or `git bisect run`, these name another repository.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    done = subprocess.run(["git", *arguments], cwd=folder, env=variables, capture_output=True)
    return "" if done.returncode else done.stdout.decode(errors="replace").strip()


def _cpu() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        key, _, value = line.partition(":")
        if key.strip() == "model name" and value.strip() not in ("", "unknown"):
            return value.strip()
    return platform.machine()


def _driver() -> str | None:
    if importlib.util.find_spec("pynvml"):
        import pynvml

        try:
            pynvml.nvmlInit()
            return str(pynvml.nvmlSystemGetDriverVersion())
        except pynvml.NVMLError:
            return None
    command = ["nvidia-smi", "--id=0", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


if __name__ == "__main__":
    print(json.dumps(describe(sys.argv[1:])))
