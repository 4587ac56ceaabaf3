"""The process that an `Inspector` asks. With `--profile` it makes one call for Nsight Compute, and ends."""

import ast
import functools
import importlib.util
import re
import statistics
import subprocess
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaLauncher

from benchmarks.harness import kernels, measure, subject, timer
from benchmarks.harness.cases import Pass, case_named
from benchmarks.harness.cases.cache import CacheCase
from benchmarks.harness.inputs import Inputs, make_inputs
from benchmarks.harness.passes import make_call
from benchmarks.harness.sets import DEFAULT
from benchmarks.harness.suite import Skip
from tracking.git import PACKAGE
from tracking.runner import capture
from tracking.runner.inspection import SM_90, Code, Listing, Multiprocessor, Target
from tracking.runner.points import Missing
from tracking.runner.supervised import connect
from tracking.runner.worker import OnlyFrom

# From the third call on, the package replays its launches.
_WARM_CALLS = 3
_TRACED_CALLS = 5


class Inspected:
    def __init__(self, target: Target, package_root: str, device: str) -> None:
        self._case, self._variant, self._pass = case_named(target.case), target.variant, target.pass_
        self._package_root, self._device = package_root, device

    @functools.cached_property
    def call(self) -> timer.Call:
        call = make_call(self._variant, make_inputs(self._case, self._device), self._pass)
        for _ in range(_WARM_CALLS):
            call()
        return call

    def listing(self) -> Listing:
        if self._device == "cpu":
            variant, captured = self._compiled()
            return Listing(variant, list(map(self._code, captured)), [], SM_90)
        card = torch.cuda.get_device_properties(0)
        warps = card.max_threads_per_multi_processor // 32
        multiprocessor = Multiprocessor(card.shared_memory_per_multiprocessor, warps)
        codes = list(map(self._code, capture.launches(self.call)))
        return Listing(self._variant, codes, capture.operators(self.call), multiprocessor)

    def hold(self) -> int:
        """Checks the result, since a wrong one is never a time. Returns the number of calls for a burst."""
        measure.check_alone(self._case, self._variant, self._device, self._pass)
        run_burst = timer.burst_runner(self._device, clean_l2=isinstance(self._case, CacheCase))
        self._events: list[list[tuple[Any, Any]]] = []
        # Recording the events takes the host a while too.
        self._whole, self._apart = (
            timer.WarmCall(call, run_burst, timer.FOR_AUTOGRAD) for call in (self.call, self._call_with_events)
        )
        return self._whole.count

    def sample(self, count: int) -> list[float]:
        """The seconds of the whole call, and then of each launch."""
        whole = self._whole.sample(count)
        self._events.clear()
        self._apart.sample(count)
        by_launch = zip(*self._events, strict=True)
        return [whole, *(statistics.median(start.elapsed_time(end) for start, end in at) / 1e3 for at in by_launch)]

    def trace(self, path: str) -> str:
        call = self.call
        with torch.profiler.profile(record_shapes=True) as profile:
            for _ in range(_TRACED_CALLS):
                with torch.profiler.record_function(self._variant):
                    call()
            if self._device == "cuda":
                torch.cuda.synchronize()
        profile.export_chrome_trace(path)
        return path

    def _call_with_events(self) -> None:
        """A launch cannot be timed alone, since it may count on the one before to reset its queue."""
        launch, events = CudaLauncher.__call__, []

        def timed(*arguments: Any, **keywords: Any) -> None:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            launch(*arguments, **keywords)
            end.record()
            events.append((start, end))

        with mock.patch.object(CudaLauncher, "__call__", timed):
            self.call()
        self._events.append(events)

    def _compiled(self) -> tuple[str, list[capture.Captured]]:
        """Dispatch needs a card, so the default is the first variant that compiles."""
        if self._variant in kernels.outside():
            return self._variant, self._compiled_outside()
        variants = [self._variant]
        if self._variant == DEFAULT:
            is_decode = isinstance(self._case, CacheCase) and self._case.is_limited_by_memory
            variants = [*["split_kv"] * is_decode, "hopper", "triton"]
        inputs, refusals = make_inputs(self._case, "cpu"), []
        if self._pass is not Pass.FORWARD:
            inputs.q.requires_grad_()
        for variant in variants:
            try:
                return variant, capture.compiled(functools.partial(self._compile, variant, inputs))
            except Skip as refusal:
                refusals.append(str(refusal))
        raise Skip("; ".join(dict.fromkeys(refusals)))

    def _compiled_outside(self) -> list[capture.Captured]:
        """The function is called on CPU tensors, and each Triton launch in it only compiles."""

        def refuse_to_tune() -> None:
            raise Skip(f"{self._variant} uses Triton's autotuner, which needs a GPU")

        target, run = GPUTarget("cuda", 90, warp_size=32), triton.JITFunction.run
        driver = SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: target,
            get_current_stream=lambda device: None,
            get_benchmarker=refuse_to_tune,
        )
        triton.runtime.driver.set_active(driver)
        with mock.patch.object(
            triton.JITFunction, "run", lambda *given, **named: run(*given, **named | {"warmup": True})
        ):
            found = capture.compiled(make_call(self._variant, make_inputs(self._case, "cpu"), self._pass))
        if not found:
            raise Skip(f"{self._variant} launches no kernel through Triton on CPU tensors, and there is no GPU")
        return found

    def _compile(self, variant: str, inputs: Inputs) -> None:
        for pass_ in (Pass.FORWARD, Pass.BACKWARD) if self._pass is Pass.BOTH else (self._pass,):
            subject.compiled_kernels(variant, inputs, pass_)

    def _code(self, captured: capture.Captured) -> Code:
        stages = {stage: text for stage, text in captured.kernel.asm.items() if isinstance(text, str)}
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            Path(cubin.name).write_bytes(captured.kernel.asm["cubin"])
            command = [triton.knobs.nvidia.nvdisasm.path, "-c", "-g", "-hex", cubin.name]
            stages["sass"] = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        places = {(file, int(line)) for file, line in re.findall(r'//## File "(.*?)", line (\d+)', stages["sass"])}
        return Code(captured.launch, stages, {place: self._source(*place) for place in places})

    def _source(self, file: str, line: int) -> tuple[str, str]:
        # A cached kernel names the checkout that compiled it first, which may hold another commit by now.
        _, found, inside = file.rpartition(f"/{PACKAGE}/")
        ours = Path(self._package_root, PACKAGE, inside)
        lines, functions = _parsed(ours if found and ours.is_file() else Path(file))
        names = [function.name for function in functions if function.lineno <= line <= (function.end_lineno or 0)]
        return "".join(names[-1:]), "".join(lines[line - 1 : line]).strip()


@functools.cache
def _parsed(path: Path) -> tuple[list[str], list[ast.FunctionDef]]:
    """A generated function has no file."""
    if path.suffix != ".py" or not path.is_file():
        return [], []
    source = importlib.util.decode_source(path.read_bytes())
    return source.split("\n"), [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)]


def serve(connection: Connection, package_root: str, device: str) -> None:
    inspected = functools.lru_cache(maxsize=1)(lambda target: Inspected(target, package_root, device))
    while True:
        action, target, arguments = connection.recv()
        connection.send(None)  # The time limit starts now.
        try:
            answer = getattr(inspected(target), action)(*arguments)
        except Skip as skip:
            answer = Missing("skipped", str(skip))
        except Exception as error:
            traceback.print_exc()
            answer = Missing("failed", f"{type(error).__name__}: {error}".strip().splitlines()[0])
        connection.send(answer)


def profile(package_root: str, case: str, variant: str, pass_: str) -> None:
    call = Inspected(Target(case, variant, Pass[pass_]), package_root, "cuda").call
    torch.cuda.synchronize()
    with torch.cuda.profiler.profile():
        call()
        torch.cuda.synchronize()


if __name__ == "__main__":
    if sys.argv[1] == "--profile":
        sys.meta_path.insert(0, OnlyFrom(sys.argv[2]))
        profile(*sys.argv[2:])
    else:
        connection, (package_root, device) = connect()
        sys.meta_path.insert(0, OnlyFrom(package_root))
        serve(connection, package_root, device)
