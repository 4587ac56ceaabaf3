"""`asv show COMMIT`. asv's own prints every case against every variant, and most of those cells are empty."""

import itertools
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from asv import util
from asv.console import log
from asv.repo import get_repo

from tracking.plugin.compare import shown
from tracking.results import result_file
from tracking.results.result_file import Reading
from tracking.text import table, terminal_text


def print_results(
    conf: Any, commit: str, found: Iterable[tuple[str, Any]], benchmarks: Any, show_details: bool = False
) -> None:
    """A line for each point that has a value, or failed."""
    log.flush()
    print(terminal_text(f"Commit: {get_repo(conf).get_decorated_hash(commit, conf.hash_length)}"))
    header = ["case", "variant", "value", *["99% interval", "samples"] * show_details]
    for machine, stock in found:
        result = result_file.read(Path(conf.results_dir, stock._filename))
        for name in sorted(result.rows.keys() & benchmarks._all_benchmarks.keys()):
            row, benchmark = result.rows[name], benchmarks._all_benchmarks[name]
            # The file's axes, since those of the benchmark lack a user's cases and kernels.
            points, unit = itertools.product(row.cases, row.variants), benchmark["unit"]
            names = {at: result_file.reading_name(name, at) for at in points if at in row.readings}
            chosen = [at for at in names if any(re.search(each, names[at]) for each in benchmarks.patterns or [""])]
            if chosen and row.version == benchmark["version"]:
                lines = [[*at, shown(row.readings[at], unit), *_details(row.readings[at], unit)] for at in chosen]
                print("\n" + terminal_text(f"{name} [{machine}/{result.environment}]{_date(row.started_at)}"))
                print(table(header, (line[: len(header)] for line in lines)))


def _details(reading: Reading, unit: str) -> list[str]:
    interval, samples = (
        [util.human_value(x, unit) for x in part or ()] for part in (reading.interval, reading.samples)
    )
    return [" to ".join(interval), " ".join(samples)]


def _date(milliseconds: int | None) -> str:
    return f", {datetime.fromtimestamp(milliseconds / 1000, UTC):%Y-%m-%d %H:%M} UTC" if milliseconds else ""
