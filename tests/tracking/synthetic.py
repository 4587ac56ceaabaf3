"""A scratch repository with made-up results, in the format that a run stores. A thousand commits take seconds."""

import ast
import functools
import itertools
import json
import math
import random
import shutil
import subprocess
import zlib
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness.sets import GRIDS, SET_NAMES
from tracking.analysis import rates, series
from tracking.results import history, result_file
from tracking.results.fingerprint import Kernel, Launch, Trace, fingerprint

ROOT = Path(__file__).resolve().parents[2]
FIRST_DATE = 1_700_000_000
GPU, CPU = "Synthetic-GPU", "Synthetic-CPU"
HOPPER = series.Key("forward.Gpu", "headline-4096", "hopper")
RATIO = "forward.Gpu.track_ratio"
COLUMNS = [
    *("result", "params", "version", "started_at", "duration", "stats_ci_99_a", "stats_ci_99_b"),
    *("stats_q_25", "stats_q_75", "stats_number", "stats_repeat", "samples", "profile"),
]
_RATES = {"TFLOP/s": 500, "GFLOP/s": 50, "GB/s": 2500}
_SPEEDS = {"default": 1.1, "hopper": 1.1, "cudnn": 1.0, "sdpa": 1.0, "flex_eager": 0.05}
_work = functools.cache(rates.work)


class Step(NamedTuple):
    """From the commit at index `at` on, that point takes `factor` times as long."""

    at: int
    suite: str
    case: str
    variant: str
    factor: float


class Synthetic:
    """The commits, an hour apart, of a repository that has benchmarks.json and as yet no results."""

    def __init__(self, path, commits, subjects=None):
        """`subjects` gives some commits, by index, a subject other than "Change INDEX"."""
        self.path = path
        (path / "results").mkdir(parents=True)
        shutil.copy(ROOT / "results/benchmarks.json", path / "results")
        self.benchmarks = result_file.read_benchmarks(path / "results")
        self.git("init", "--initial-branch=main")
        stream = b""
        for index in range(commits):
            message = (subjects or {}).get(index, f"Change {index}").encode(errors="surrogateescape")
            stream += b"commit refs/heads/main\ncommitter test <test@example.invalid> %d +0000\n" % self.date(index)
            stream += b"data %d\n%s\n" % (len(message), message)
        subprocess.run(["git", "fast-import", "--quiet"], cwd=path, input=stream, check=True)
        self.hashes = self.git("rev-list", "--reverse", "HEAD").split()

    def date(self, index):
        return FIRST_DATE + 3600 * index

    def git(self, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=self.path, text=True).strip()

    def add_project(self):
        """Copies in what `asv publish` needs, and commits it with the results so far."""
        for name in ("benchmarks", "tracking"):
            shutil.copytree(ROOT / name, self.path / name, ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("asv.conf.json", ".gitignore"):
            shutil.copy(ROOT / name, self.path)
        self.git("add", "--all")
        self.git("commit", "--message=Add the project")

    def load(self):
        return history.load(self.path)

    def measure(
        self,
        indices=None,
        *,
        device="cuda",
        set_name="default",
        suites=None,
        steps=(),
        missing=None,
        noise=0.003,
        machine=None,
        torch="2.11.0",
    ):
        """Writes a result file and its notes for each of those commits, by default all, and returns the files' paths.

        `set_name` may also be "widest". `missing` maps (suite, case, variant) to ("skipped" or "failed", a reason).
        `noise` is the relative deviation between commits. The same arguments give the same files.
        """
        machine, missing = machine or (GPU if device == "cuda" else CPU), missing or {}
        libraries = {"torch": torch, "triton": "3.6.0"}
        environment = f"checkout-py3.12-torch{torch}-triton3.6.0"
        directory = self.path / "results" / machine
        directory.mkdir(exist_ok=True)
        (directory / "machine.json").write_text(json.dumps({"machine": machine, "version": 1}))
        setup = {"python": "3.12.0", "cpu": "Synthetic CPU", **libraries}
        if device == "cuda":
            setup |= {"gpu": machine.replace("-", " "), "gpu_bytes": 80 << 30, "driver": "1.0", "cudnn": 90000}
        reasons = {
            f"{suite}({case}, {variant})": {"status": status, "reason": reason}
            for (suite, case, variant), (status, reason) in missing.items()
        }
        plans = self._plans(device, SET_NAMES[-1] if set_name == "widest" else set_name, suites)
        paths = []
        for index in range(len(self.hashes)) if indices is None else indices:
            factors = {}
            for step in steps:
                if step.at <= index:
                    factors[step[1:4]] = factors.get(step[1:4], 1) * step.factor
            date, draw = 1000 * self.date(index), random.Random(f"{machine} {index}")
            data = {
                "commit_hash": self.hashes[index],
                "env_name": environment,
                "date": date,
                "params": {"machine": machine, "python": "3.12", **libraries},
                "python": "3.12",
                "requirements": libraries,
                "env_vars": {},
                "result_columns": COLUMNS,
                "results": {
                    name: _row(self.benchmarks[name], *plan, date + 60_000, factors, missing, noise, draw)
                    for name, plan in plans.items()
                },
                "durations": {},
                "version": 2,
            }
            paths.append(path := directory / f"{self.hashes[index][:8]}-{environment}.json")
            path.write_text(json.dumps(data, separators=(",", ":")))
            path.with_suffix(".notes").write_text(json.dumps({"format": 1, "setups": [setup], "missing": reasons}))
        return paths

    def _plans(self, device, set_name, suites):
        """For each benchmark, its axes; and the index, the point and the true value of all that the set holds."""
        plans = {}
        for name, benchmark in self.benchmarks.items():
            suite = name.rpartition(".")[0]
            if (suites is None or suite in suites) and (chosen := GRIDS[suite].points(set_name, device)):
                # A run stores only the cases that it measures.
                cases, (every_case, variants) = {repr(case) for case, _ in chosen}, benchmark["params"]
                params = [[case for case in every_case if case in cases], variants]
                plans[name] = (
                    params,
                    [
                        (index, (suite, *point), _true_value(name, *point))
                        for index, point in enumerate(result_file.points_of({"params": params}))
                        if point in chosen
                    ],
                )
        return plans


class Project(Synthetic):
    """A commit for each letter, which is the content of its package."""

    def __init__(self, path, packages):
        super().__init__(path, 1)
        (path / "attnkern").mkdir()
        self.hashes = []
        for package in packages:
            self.commit(package)

    def commit(self, package):
        (self.path / "attnkern/__init__.py").write_text(package)
        self.git("add", "attnkern")
        self.git("commit", "--allow-empty", f"--message=Change {len(self.hashes)}")
        self.hashes.append(self.git("rev-parse", "HEAD"))

    def store(self, indices=None, slower_from=None, blocks=None, steps=(), **options):
        """`blocks` has the BLOCK_N that each of those commits launches."""
        steps = steps if slower_from is None else [*steps, Step(slower_from, *HOPPER, 1.2)]
        results = [*map(result_file.read, self.measure(indices, suites=[HOPPER.suite], steps=steps, **options))]
        for result, block in zip(results, blocks or (), strict=False):
            launch = Launch(Kernel("forward", f"code {block}", {"BLOCK_N": block}), (132, 1, 1), {})
            result.traces[result_file.point_name(*HOPPER)] = Trace(fingerprint([launch]), (launch.id,))
            result.launches[launch.id] = launch
            result.write_notes(result.path)
        return results

    def carry(self, source, indices):
        for result in self.store(indices):
            for name, row in source.rows.items():
                for point, reading in row.readings.items():
                    result.rows[name].put(point, reading.carried(source.commit))
            result.write(result.path)
            result.write_notes(result.path)


def read_column(path, benchmark, column="result"):
    """By case and variant, straight from the file's JSON. A result is NaN if not measured, and None if it failed."""
    data = json.loads(path.read_bytes())
    row = dict(zip(data["result_columns"], data["results"][benchmark], strict=False))
    points = list(itertools.product(*(map(ast.literal_eval, axis) for axis in row["params"])))
    return dict(zip(points, row.get(column) or [None] * len(points), strict=True))


def _is_timed(name):
    return name.endswith("seconds") or ".track_ratio" in name


def _true_value(name, case, variant):
    suite, _, method = name.rpartition(".track_")
    chance = zlib.crc32(variant.encode()) / 2**32
    speed = _SPEEDS.get(variant, 0.5 + 0.45 * chance)
    if method.endswith("seconds"):
        work = _work(suite, case)
        if suite.startswith("limits."):
            speed = 1.3
        return (work.amount / _RATES[work.unit] + 5e-6 if work else 1e-4) / speed
    if method.startswith("ratio"):
        return 1 / speed
    return {"error": 0.002 + 0.001 * chance, "registers": 168, "spills": 0, "instructions": 3000}.get(method, 1 << 17)


def _row(benchmark, params, plan, started_at, factors, missing, noise, draw):
    size, is_timed = math.prod(map(len, params)), _is_timed(benchmark["name"])
    values = [math.nan] * size
    statistics = [[None] * size for _ in range(7 if is_timed else 0)]
    for index, point, value in plan:
        if point in missing:
            values[index] = None if missing[point][0] == "failed" else math.nan
        elif is_timed:
            value *= factors.get(point, 1) * math.exp(draw.gauss(0, noise))
            low, lower, middle, upper, high = (float(f"{value * (1 + noise * k):.5g}") for k in (-2, -1, 0, 1, 2))
            samples = [low, lower, lower, middle, middle, middle, middle, upper, upper, high]
            values[index] = middle
            for column, entry in zip(statistics, (low, high, lower, upper, 1, 10, samples), strict=True):
                column[index] = entry
        else:
            values[index] = value
    return [values, params, benchmark["version"], started_at, *([None, *statistics] if is_timed else [])]
