"""`why`: for real without a GPU, and what only a GPU reaches with stand-ins."""

import argparse
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

pytest.importorskip("networkx")

from benchmarks.harness.cases import Pass
from tests.tracking.why.test_loops import MMA, code
from tracking.files import ROOT
from tracking.gate.trial import Subject
from tracking.results.fingerprint import Kernel, Launch
from tracking.runner.inspection import SM_90, Listing, Target
from tracking.runner.interpreter import Interpreter
from tracking.why import __main__ as why
from tracking.why.report import occupancy

TARGET = Target("headline-4096", "hopper", Pass.FORWARD)
# The raw page, as ncu 2025.3 prints it.
PROFILE = """==PROF== Connected to process 1 (python)
"ID","Kernel Name","lts__t_sector_hit_rate.pct","smsp__average_warps_issue_stalled_gmma_per_issue_active.ratio"
"","","%","inst"
"0","fill","n/a","0"
"1","forward","71.5","1,002.25"
"""


def run_why(scratch, *arguments, **variables):
    command = [sys.executable, "-m", "tracking.why", *arguments]
    variables = scratch.variables(**variables)
    done = subprocess.run(command, cwd=scratch.path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def plant(scratch):
    """An exponential too many, in the softmax that the forward kernels share."""
    scratch.commit_real()
    path = scratch.path / "attnkern/triton/common/softmax.py"
    start, function, rest = path.read_text().partition("def weigh(")
    path.write_text(start + function + re.sub(r"return (.*)", r"return tl.exp2(-(\1))", rest, count=1))


@pytest.mark.slow
def test_without_a_gpu_a_planted_line_is_named(scratch, tmp_path):
    plant(scratch)
    output = run_why(scratch, "HEAD", ".", "bf16-dim64", "--ir", tmp_path / "ir")
    assert "bf16-dim64, hopper, forward, compiled for sm_90" in output and "MMA loop in consume" in output
    assert re.search(r"always +softmax\.py:\d+ +return tl\.exp2\(-\(.* \+64 MUFU", output), output
    assert len(output.splitlines()) < 40 and max(map(len, output.splitlines())) <= 120
    assert {path.suffix for path in tmp_path.glob("ir/*/head/*")} >= {".ttgir", ".ptx", ".sass", ".loops"}


@pytest.mark.gpu
def test_on_a_gpu_each_launch_is_timed(scratch):
    scratch.commit_real()
    output = run_why(scratch, "HEAD", ".", "bf16-dim64", "--pass", "backward", CUDA_VISIBLE_DEVICES="0")
    assert len(re.findall(r"^\w+ +same .* us -> .*%\)$", output, re.MULTILINE)) >= 2
    assert "tensor cores busy" in output or "No counters from Nsight Compute" in output


class FakeInspector:
    def __init__(self, block, seconds, log):
        kernel = Kernel("forward", str(block), {"BLOCK_N": block, "num_warps": 12}, 168, 0, 1000 * block)
        self.code = code(1, *[MMA] * (block // 16), sources={1: "mma()"})._replace(launch=Launch(kernel, (132,), {}))
        self.seconds, self.log = seconds, log

    def ask(self, action, target):
        assert action == "listing"

    def answer(self):
        return Listing("hopper", [self.code], [], SM_90)

    def call(self, action, target, *arguments):
        self.log.append((self.seconds, action, *arguments))
        return round(4e-4 / self.seconds) if action == "hold" else [self.seconds + 1e-5, self.seconds]


@pytest.mark.parametrize(
    ("log", "status", "expected"),
    [
        (PROFILE, 0, ["L2 hits, % 71.50 71.50 +0.00", "stall: gmma 1002.25 1002.25 +0.00"]),
        (
            "==ERROR== ERR_NVGPUCTRPERM - No\n==ERROR== More\n",
            1,
            ["No counters from Nsight Compute: ERR_NVGPUCTRPERM - No"],
        ),
        ("", 1, ["No counters from Nsight Compute: it profiled no kernel"]),
        (None, 0, ["No counters from Nsight Compute: ncu is not on PATH"]),
    ],
)
def test_times_settings_and_counters_or_one_line_for_their_lack(log, status, expected, tmp_path, monkeypatch, capsys):
    if log is not None:
        (tmp_path / "ncu").write_text(
            f"#!{sys.executable}\nimport sys\nassert '--clock-control none' in ' '.join(sys.argv)\n"
            f"open(sys.argv[sys.argv.index('--log-file') + 1], 'w').write({log!r})\nsys.exit({status})\n"
        )
        (tmp_path / "ncu").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(why, "interpreter", lambda: SimpleNamespace(device="cuda", machine_name="H100"))
    calls = []
    inspectors = [FakeInspector(128, 1e-4, calls), FakeInspector(64, 2e-4, calls)]
    given = argparse.Namespace(no_counters=False, full=False, ir=None)
    why._explain(TARGET, [Subject(Interpreter(sys.executable), ROOT)] * 2, inspectors, given)

    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {*expected, "Settings and arguments: BLOCK_N 128 -> 64"} <= set(lines)
    assert "forward differs 168 0 128000 -> 64000 1 160 -> 96 100 us -> 200 us, +100.0% (+100.0% to +100.0%)" in lines
    assert calls[2:6] == [(seconds, "sample", 2) for seconds in (1e-4, 2e-4, 2e-4, 1e-4)]


def test_each_launch_is_timed_between_events_of_its_own(monkeypatch):
    inspector = pytest.importorskip("tracking.runner.inspector")
    clock = SimpleNamespace(now=0)

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.at = clock.now

        def elapsed_time(self, end):
            return end.at - self.at

    class Launcher:
        def __call__(self, milliseconds):
            clock.now += milliseconds

    monkeypatch.setattr(inspector, "CudaLauncher", Launcher)
    monkeypatch.setattr(inspector.measure, "check_alone", lambda *_: None)
    for name, fake in {"Event": Event, "_sleep": lambda _: None, "synchronize": lambda: None}.items():
        monkeypatch.setattr(inspector.torch.cuda, name, fake)
    monkeypatch.setattr(inspector.timer._GpuBursts, "__init__", lambda self, _: setattr(self, "_flush", lambda: None))
    inspected = inspector.Inspected(TARGET, str(ROOT), "cuda")
    inspected.call = lambda: [Launcher()(milliseconds) for milliseconds in (0.125, 0.5)]
    assert inspected.sample(inspected.hold()) == [0.625e-3, 0.125e-3, 0.5e-3]


@pytest.mark.parametrize(
    ("warps", "registers", "shared", "programs"),
    [(12, 168, 1024, 1), (4, 32, 0, 16), (1, 16, 0, 32), (4, 129, 0, 3), (4, 32, 113 << 10, 2), (4, 32, 114 << 10, 1)],
)
def test_occupancy_is_the_least_that_registers_memory_and_warps_allow(warps, registers, shared, programs):
    assert occupancy(Kernel("", "", {"num_warps": warps}, registers, 0, shared), SM_90) == programs


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["no-such", ".", "headline-4096"], "'no-such' is not a commit"),
        ([".", ".", "headline-409"], "did you mean headline-4096"),
        ([".", ".", "b1-h8-k512-decode", "--pass", "backward"], "has only a forward pass"),
    ],
)
def test_a_mistake_is_named_before_torch_loads(arguments, message, capsys, monkeypatch):
    monkeypatch.setattr(why, "checkout", None)
    with pytest.raises(SystemExit) as stop:
        why.main(arguments)
    assert stop.value.code == 2 and message in capsys.readouterr().err
