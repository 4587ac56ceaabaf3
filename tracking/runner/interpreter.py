"""The Python that measures: the invoking one if it has torch and Triton, and otherwise one reused virtualenv."""

import functools
import importlib.util
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tracking import SetupError
from tracking.files import ROOT, STATE, write_atomically


@dataclass(frozen=True)
class Interpreter:
    python: str
    search_path: tuple[str, ...] = ()

    def environment(self, package_root: Path) -> dict[str, str]:
        """The variables of a process that measures the attnkern in `package_root`."""
        path = os.pathsep.join([str(package_root), str(ROOT), *self.search_path])
        defaults = {
            # Inductor moves Triton's cache unless it is named, and kernels would then be compiled twice.
            "TRITON_CACHE_DIR": str(STATE / "triton"),
            "TORCHINDUCTOR_CACHE_DIR": str(STATE / "inductor"),
            # Its pool of compilers would still be starting while something is timed.
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
        }
        # asv's own scripts drop PYTHONPATH from the search path unless ASV_PYTHONPATH repeats it.
        variables = defaults | dict(os.environ) | {"PYTHONPATH": path, "ASV_PYTHONPATH": path}
        # The interpreter's time is not speed, and it compiles nothing.
        variables.pop("TRITON_INTERPRET", None)
        return variables

    @functools.cached_property
    def setup(self) -> dict[str, Any]:
        """Hardware and versions. torch is asked, because a GPU that it cannot use does not count."""
        command = [self.python, "-P", "-m", "tracking.runner.describe"]
        done = subprocess.run(command, env=self.environment(ROOT), capture_output=True, text=True)
        if done.returncode:
            raise SetupError(f"{self.python} cannot load torch and Triton:\n{done.stderr}")
        return json.loads(done.stdout.splitlines()[-1])

    @property
    def device(self) -> str:
        return "cuda" if "gpu" in self.setup else "cpu"

    @property
    def machine_name(self) -> str:
        """The model of the card, or of the processor: machines of one model share a curve."""
        model = re.sub(r"\((R|TM)\)", "", self.setup.get("gpu") or self.setup["cpu"])
        return "-".join(re.findall(r"[A-Za-z0-9.]+", model))


@functools.cache
def interpreter() -> Interpreter:
    if all(importlib.util.find_spec(name) for name in ("torch", "triton")):
        # Workers run elsewhere, so relative entries would lose their meaning.
        entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        return Interpreter(sys.executable, tuple(os.path.abspath(entry) for entry in entries if entry))
    return Interpreter(str(ensure_virtualenv(STATE / "venv", ROOT / "requirements.txt")))


def ensure_virtualenv(home: Path, requirements: Path) -> Path:
    """The Python of a virtualenv that holds `requirements`. An install that was cut short is taken up again."""
    python, installed = home / "bin" / "python", home / "installed.txt"
    wanted = requirements.read_text()
    if python.exists() and installed.exists() and installed.read_text() == wanted:
        return python
    print(f"Installing {requirements.name} into {home}, once: {sys.executable} lacks torch or Triton", flush=True)
    # pip would take what is on PYTHONPATH as installed, and the workers will not see it.
    isolated = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    try:
        subprocess.run([sys.executable, "-m", "virtualenv", "--quiet", home], check=True)
        subprocess.run([python, "-m", "pip", "install", "--no-input", "-r", requirements], check=True, env=isolated)
    except subprocess.CalledProcessError as error:
        raise SetupError(f"Could not fill {home}. Offline, run asv from a Python that has torch and Triton.") from error
    write_atomically(installed, wanted)
    return python
