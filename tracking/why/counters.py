"""The card's counters, from Nsight Compute: why warps stall, and how busy the tensor cores and the memory are."""

import contextlib
import csv
import os
import re
import signal
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

from tracking.runner.inspection import Target
from tracking.runner.interpreter import Interpreter

METRICS = {
    "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed": "tensor cores busy, %",
    "smsp__issue_active.avg.pct_of_peak_sustained_active": "issue slots busy, %",
    "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed": "DRAM, % of peak",
    "lts__throughput.avg.pct_of_peak_sustained_elapsed": "L2, % of peak",
    "lts__t_sector_hit_rate.pct": "L2 hits, %",
    "sm__warps_active.avg.pct_of_peak_sustained_active": "achieved occupancy, %",
}
STALL = "stall: "  # starts the label of the cycles that a warp waits for that reason, per instruction
_STALL_METRIC = re.compile(r"smsp__average_warps_issue_stalled_(\w+)_per_issue_active\.ratio")
_TIMEOUT_SECONDS = 300

Counters = dict[str, list[dict[str, float]]]  # by kernel: each launch's figures, by label


class Refused(Exception):
    """Many hosts have ncu, and keep the counters from their users."""


def read(ncu: str, python: Interpreter, package_root: Path, target: Target) -> Counters:
    program = [python.python, "-P", "-m", "tracking.runner.inspector", "--profile", str(package_root)]
    with tempfile.TemporaryDirectory() as scratch:
        log, output = Path(scratch, "ncu.csv"), Path(scratch, "output")
        command = [
            *(ncu, "--profile-from-start", "off", "--csv", "--page", "raw", "--log-file", str(log)),
            # Locking the clocks takes privileges, and would disturb whoever else uses the card.
            *("--clock-control", "none", "--section", "WarpStateStats", "--metrics", ",".join(METRICS)),
            *(*program, target.case, target.variant, target.pass_.name),
        ]
        # In other locales a comma may be the decimal point.
        _run(command, python.environment(package_root) | {"LC_ALL": "C"}, output)
        text, printed = (path.read_text(errors="replace") if path.exists() else "" for path in (log, output))
    if counters := parse(text):
        return counters
    # If it was the program that failed, its own last line says more.
    errors = re.findall(r"^==ERROR== (?!The application returned)(.+)", f"{text}\n{printed}", re.MULTILINE)
    raise Refused(next(iter([*errors, *printed.strip().splitlines()[-1:]]), "it profiled no kernel"))


def parse(text: str) -> Counters:
    """ncu's raw page: a row of names, one of units, and one for each launch."""
    counters = defaultdict(list)
    for row in csv.DictReader(line for line in text.splitlines() if line.startswith('"')):
        figures = {}
        for metric, value in row.items():
            stall = _STALL_METRIC.fullmatch(metric or "")
            # "Selected" is the cycle in which the warp issues.
            label = f"{STALL}{stall[1]}" if stall and stall[1] != "selected" else METRICS.get(metric)
            if label and re.fullmatch(r"\d[\d,]*(\.\d+)?", value or ""):
                figures[label] = float(value.replace(",", ""))
        if figures:
            counters[row["Kernel Name"]].append(figures)
    return dict(counters)


def _run(command: list[str], variables: dict[str, str], output: Path) -> None:
    with output.open("wb") as file:
        try:
            process = subprocess.Popen(
                command,
                env=variables,
                cwd=output.parent,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        except OSError as error:
            raise Refused(str(error)) from None
    try:
        process.wait(_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise Refused(f"it took over {_TIMEOUT_SECONDS} s") from None
    finally:
        # The profiled process would outlive ncu, and hold the card.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
