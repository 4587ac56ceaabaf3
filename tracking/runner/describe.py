"""Prints the hardware and the libraries of this interpreter as JSON. Runs in the interpreter that measures."""

import importlib.metadata
import importlib.util
import json
import platform
import subprocess
from pathlib import Path
from typing import Any

import torch


def describe() -> dict[str, Any]:
    setup: dict[str, Any] = {"python": platform.python_version(), "torch": str(torch.__version__), "cpu": _cpu()}
    if importlib.util.find_spec("triton"):
        import triton

        setup["triton"] = triton.__version__
    if torch.cuda.is_available():
        card = torch.cuda.get_device_properties(0)
        setup |= {
            "gpu": card.name,
            "gpu_uuid": str(card.uuid),
            "gpu_bytes": card.total_memory,
            "driver": _driver(),
            "cuda": torch.version.cuda,
            "cudnn": torch.backends.cudnn.version(),
            "fa4": next((found.version for found in importlib.metadata.distributions(name="flash-attn-4")), None),
        }
    return setup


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
    print(json.dumps(describe()))
