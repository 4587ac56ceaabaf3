"""The Atom feed of regressions. asv's would read every result again, and depend on the clock and the time zone."""

import html
import itertools
import urllib.parse
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from asv import feed, util

from tracking.history import Commit, History


def write(history: History, regressions: list[Any], path: Path, conf: Any) -> None:
    """`regressions` are the rows of asv's regressions.json."""
    entries = []
    for name, _, graph_params, index, last, best, jumps in regressions:
        benchmark = history.benchmarks[name.partition("(")[0]]
        point = next(itertools.islice(itertools.product(*benchmark["params"]), index, None))
        query = graph_params | {f"p-{axis}": value for axis, value in zip(benchmark["param_names"], point, strict=True)}
        for good, bad, before, after in jumps:
            # `good` is None where one commit is to blame.
            ends = [history.commits[revision] for revision in (good, bad) if revision is not None]
            hashes = [commit.hash for commit in ends]
            link = f"index.html#{benchmark['name']}?{urllib.parse.urlencode(query | {'commits': '-'.join(hashes)})}"
            change = f"{after / before - 1:.2%}" if before else f"{after:.2g} {benchmark['unit']}"
            old, new, now, least = (util.human_value(value, benchmark["unit"]) for value in (before, after, last, best))
            story = f"{_blame(ends)}. From {old} to {new}. It is now {now}, and was {least} at best."
            content = f'<a href="{html.escape(link)}">{html.escape(change)} regression</a> {html.escape(story)}'
            identity = [name, *hashes, *map(str, graph_params.values())]
            entries.append(feed.FeedEntry(f"{change} {name}", _date(ends[-1].date), link, content, identity))
    entries.sort(key=lambda entry: entry.updated, reverse=True)
    feed.write_atom(
        str(path),
        entries,
        title=f"{conf.project} performance regressions",
        author="Airspeed Velocity",
        address=f"{conf.project}.asv",
        updated=entries[0].updated if entries else _date(0),
    )


def _blame(ends: list[Commit]) -> str:
    # XML has no way to spell most control characters.
    subject = "".join(character if character.isprintable() else " " for character in ends[-1].subject)
    start = "in" if len(ends) == 1 else f"after {ends[0].hash[:8]}, up to"
    return f"{start} commit {ends[-1].hash[:8]}: {subject}"


def _date(seconds: int) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
