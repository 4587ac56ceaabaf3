"""A close look at one call of one commit: its kernels, their code and their times. This is the side without torch."""

import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

from benchmarks.harness.cases import Pass
from tracking import SetupError
from tracking.files import digest, write_atomically
from tracking.results.fingerprint import Launch
from tracking.runner.interpreter import Interpreter
from tracking.runner.points import Missing
from tracking.runner.supervised import Lost, Supervised, wait_for_any

# A method of `inspector.Inspected`.
Action = Literal["listing", "hold", "sample", "trace"]
_TIMEOUT_SECONDS = 600.0


class Target(NamedTuple):
    case: str
    variant: str
    pass_: Pass


class Multiprocessor(NamedTuple):
    shared_bytes: int
    warps: int


SM_90 = Multiprocessor(228 << 10, 64)


class Code(NamedTuple):
    launch: Launch
    stages: dict[str, str]  # the text of each: "ttgir", "llir", "ptx", "sass"
    # By the file and line that the SASS names: the function, and the line's text.
    sources: dict[tuple[str, int], tuple[str, str]]


class Listing(NamedTuple):
    variant: str  # without a GPU, the one that stood for the default
    codes: list[Code]  # the Triton launches, in order
    operators: list[Launch]  # PyTorch's own work, which only a call on a GPU shows
    multiprocessor: Multiprocessor

    def write(self, directory: Path) -> None:
        for number, code in enumerate(self.codes, 1):
            for stage, text in code.stages.items():
                write_atomically(directory / f"{number}-{file_name(code.launch.kernel.name)}.{stage}", text)


class Unavailable(SetupError):
    """The call was refused, or failed."""

    def __init__(self, why: Missing) -> None:
        super().__init__(f"{why.status}: {why.reason}")
        self.why = why


class Inspector(Supervised):
    def __init__(self, python: Interpreter, package_root: Path) -> None:
        super().__init__(python.server, python.worker("tracking.runner.inspector", package_root, python.device))

    def ask(self, action: Action, target: Target, *arguments: Any) -> None:
        self.send((action, target, arguments))

    def answer(self) -> Any:
        while (answer := self.receive(_TIMEOUT_SECONDS)) is None:
            wait_for_any([self])
        if isinstance(answer, Lost):
            answer = Missing("failed", answer.reason)
        if not isinstance(answer, Missing):
            return answer
        if answer.status == "failed":
            # A CUDA error stays with its process.
            answer = Missing(answer.status, answer.reason, self.output())
            self.stop()
        raise Unavailable(answer)

    def call(self, action: Action, target: Target, *arguments: Any) -> Any:
        self.ask(action, target, *arguments)
        return self.answer()


def file_name(*parts: str) -> str:
    """A shape may list more sequences than a file's name has room for."""
    return re.sub(r"[^\w.-]", "_", "-".join(part if len(part) <= 100 else digest(part) for part in parts))
