"""What the commands print: tables, and subjects, labels and reasons that stay text whatever reads them."""

import contextlib
import os
import re
import signal
import sys
from collections.abc import Iterable, Iterator, Sequence

# Line breaks, escape sequences, and the marks that reorder text.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]+")
# Markup, and what GitHub makes links, mentions, emoji or formulas of. An underscore inside a word is plain.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|~&!#@$:]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.", re.IGNORECASE)
_FORMULA_STARTS = ("=", "+", "-", "@")


def terminal_text(text: str) -> str:
    """One line, with nothing that a terminal would act on."""
    return _CONTROLS.sub(" ", text)


def say(line: str) -> None:
    """On stderr, so that a table on stdout can be piped."""
    print(terminal_text(line), file=sys.stderr, flush=True)


@contextlib.contextmanager
def quiet_on_closed_pipe() -> Iterator[None]:
    """Around a command, since `head` may close its stdout. SIGPIPE would also end it when a worker dies."""
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)


def markdown_text(text: str) -> str:
    """For a table's cell, or for a line that has already begun."""
    return _MARKDOWN.sub(r"\\\g<0>", terminal_text(text))


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, markdown: bool = False) -> str:
    """Padded, so that it reads well in a terminal. For a page, pass each cell through `markdown_text` first."""
    cells = [[terminal_text(cell) for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = ((" | " if markdown else "  ").join(map(str.ljust, row, widths)) for row in cells)
    return "\n".join(f"| {line} |" if markdown else line.rstrip() for line in lines)


def duration(seconds: float) -> str:
    size, unit = next((pair for pair in ((1, "s"), (1e-3, "ms")) if seconds >= pair[0]), (1e-6, "us"))
    return f"{seconds / size:.4g} {unit}"


def csv_text(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula. Quoting is the `csv` module's job."""
    line = terminal_text(text)
    return f"'{line}" if line.lstrip().startswith(_FORMULA_STARTS) else line
