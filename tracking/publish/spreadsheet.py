"""The CSV of `nox -s report`: one row a measurement, and one file a pass."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID

from benchmarks.harness.sets import GRIDS, PASS_NAMES
from tracking import SetupError
from tracking.analysis import rates
from tracking.files import make_directory
from tracking.text import csv_text

COLUMNS = (
    *("params", "tflops", "hbm_gbs", "run_uuid", "datetime", "benchmark", "compiler", "tag", "gpu_device"),
    *("torch_version", "compiler_version", "benchmarking_method"),
)
_METHODS = {"cuda": "cuda-events-cold-l2-median", "cpu": "wall-clock-one-thread-median"}
# Which entry of a setup gives the version of a variant or peer. The others are compiled by Triton.
_LIBRARIES = {name: name for name in ("cudnn", "fa3", "fa4", "flash_mla")}
_LIBRARIES |= dict.fromkeys(("fa2", "efficient", "sdpa", "torch", "flex_eager"), "torch")


class Run(NamedTuple):
    uuid: UUID
    tag: str
    machine: str
    setups: Sequence[dict[str, Any]]  # several, if shards were measured under different drivers or libraries

    def described(self, key: str) -> str:
        return " / ".join(sorted({str(setup[key]) for setup in self.setups if setup.get(key) is not None}))


class Time(NamedTuple):
    """Of a suite and case that today's harness knows."""

    run: Run
    suite: str
    case: str
    variant: str
    seconds: float
    when: datetime | None

    @property
    def pass_name(self) -> str:
        return PASS_NAMES[GRIDS[self.suite].pass_]


def text(times: Iterable[Time]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows([COLUMNS, *map(_row, times)])
    return buffer.getvalue()


def prepare(destination: Path) -> Path:
    """Makes the directory, and returns it. A destination that ends in .csv gives the start of the files' names."""
    if str(destination) == "-":
        raise SetupError("this CSV needs a directory, since stdout has the table")
    directory = destination.parent if destination.suffix == ".csv" else destination
    make_directory(directory)
    return directory


def write(times: Sequence[Time], destination: Path, name: str) -> list[Path]:
    """Writes NAME-PASS.csv for each pass. No file is replaced: other rows get a numbered name."""
    directory = prepare(destination)
    name = destination.stem if destination.suffix == ".csv" else re.sub(r"[^\w.+-]+|^[.-]", "_", name)[:200]
    return [
        _write_new(directory, f"{name}-{pass_name}", text(time for time in times if time.pass_name == pass_name))
        for pass_name in dict.fromkeys(time.pass_name for time in times)
    ]


def _write_new(directory: Path, stem: str, contents: str) -> Path:
    data = contents.encode(errors="replace")
    for number in itertools.count(1):
        path = directory / (f"{stem}.csv" if number == 1 else f"{stem}-{number}.csv")
        try:
            if path.is_file() and path.read_bytes() == data:
                break
            path.touch(exist_ok=False)
        except FileExistsError:
            continue
        try:
            path.write_bytes(data)
            break
        except OSError as error:
            path.unlink()  # Half of the rows would pass for all of them.
            raise SetupError(f"cannot write {path}: {error.strerror}") from None
    return path


def _row(time: Time) -> list[str]:
    run, device = time.run, GRIDS[time.suite].device
    counts, params = rates.counts(time.suite, time.case), rates.params(time.suite, time.case)
    assert counts is not None and params is not None
    cells = (
        json.dumps({"case": time.case} | params),
        f"{counts.flops / time.seconds / 1e12:.6g}",
        f"{counts.bytes_moved / time.seconds / 1e9:.6g}",
        str(run.uuid),
        time.when.isoformat(timespec="seconds") if time.when else "",
        f"{time.suite}-{time.pass_name}",
        time.variant,
        run.tag,
        run.described("gpu" if device == "cuda" else "cpu") or run.machine,
        run.described("torch"),
        run.described(_LIBRARIES.get(time.variant, "triton" if device == "cuda" else "torch")),
        _METHODS[device],
    )
    return list(map(csv_text, cells))
