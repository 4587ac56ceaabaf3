"""`accepted.toml`: the regressions that were meant, each with its reason. People write it by hand."""

import contextlib
import difflib
import fnmatch
import math
import re
import tomllib
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tracking import SetupError, git
from tracking.files import ROOT

FILE = "accepted.toml"
_TABLE = "regression"
_KINDS = ("time", "memory", "error", "compile", "skip")
_PATTERNS = ("suite", "case", "variant", "machine")
_KEYS = ("reason", "commit", "kind", "at_most", *_PATTERNS)


@dataclass(frozen=True)
class Entry:
    number: int  # in the file, from 1
    reason: str
    patterns: tuple[tuple[str, ...], ...]  # for the suite, the case, the variant and the machine
    kinds: tuple[str, ...]
    at_most: float  # 0.05 allows 5% more
    named: str | None  # the commit as it was written
    # The hash of that one, or else of the one that added the entry. None if this clone has no such commit.
    commit: str | None = None

    @property
    def is_uncommitted(self) -> bool:
        return self.named is None and self.commit is None

    def covers(self, point: Sequence[str], machine: str, kind: str, rise: float) -> bool:
        """`point` is a suite, a case and a variant."""
        named = zip((*point, machine), self.patterns, strict=True)
        is_named = all(any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns) for name, patterns in named)
        return is_named and kind in self.kinds and rise <= self.at_most


def load(root: Path = ROOT, tip: str = "HEAD") -> list[Entry]:
    """The working tree's entries. Raises SetupError, with what to mend, unless all are sound."""
    if not (root / FILE).exists():
        return []
    entries = parse((root / FILE).read_bytes())
    added = {} if all(entry.named for entry in entries) else _added(root, tip)
    return [
        replace(entry, commit=_known(entry.named, root) if entry.named else added.get(identity))
        for entry, identity in zip(entries, _identities(entries), strict=True)
    ]


def between(base: str | None, head: str | None, root: Path = ROOT) -> list[Entry]:
    """The entries for the commits that `head` has and `base` lacks. None is the working tree."""
    entries = load(root)
    if base is None or not entries:
        return []
    commits = git.text("rev-list", f"{base}..{head or 'HEAD'}", "--", root=root).split()
    return [entry for entry in entries if entry.commit in commits or (head is None and entry.is_uncommitted)]


def on_line(entries: Iterable[Entry], line: Container[str], tip: str, root: Path = ROOT) -> list[Entry]:
    """A commit that a merge brought in has no place on the first-parent line, so its entries go to that merge."""
    placed = []
    for entry in entries:
        later = [] if entry.commit is None else [entry.commit]
        if later and entry.commit not in line:
            later = git.text("rev-list", "--ancestry-path", "--topo-order", f"{entry.commit}..{tip}", root=root).split()
        if found := [commit for commit in later if commit in line]:
            placed.append(replace(entry, commit=found[-1]))
    return placed


def parse(data: bytes) -> list[Entry]:
    try:
        tables = tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeError:
        raise SetupError(f"{FILE} is not UTF-8. Save it in that encoding.") from None
    except tomllib.TOMLDecodeError as error:
        hint = f'Each entry begins with [[{_TABLE}]], and text needs straight quotes, as in case = "headline-*".'
        raise SetupError(f"{FILE} is not valid TOML: {error}. {hint}") from None
    listed = tables.pop(_TABLE, [])
    if tables or not isinstance(listed, list) or not all(isinstance(table, dict) for table in listed):
        stray = next(iter(tables), _TABLE)
        raise SetupError(f"{FILE}: {stray!r} is not in an entry. Each begins with the line [[{_TABLE}]].")
    entries = []
    for number, table in enumerate(listed, 1):
        try:
            entries.append(_entry(number, table))
        except ValueError as error:
            raise SetupError(f"{FILE}, entry {number}: {error}") from None
    return entries


def _entry(number: int, table: dict[str, Any]) -> Entry:
    for key in table:
        if key not in _KEYS:
            near = difflib.get_close_matches(key.lower(), _KEYS, 1)
            hint = f"did you mean {near[0]}?" if near else f"expected one of {', '.join(_KEYS)}"
            raise ValueError(f"there is no key {key!r}; {hint}")
    if "reason" not in table:
        raise ValueError('it needs a reason, as in reason = "Exact gradients cost an instruction a score."')
    if not table.keys() & {"suite", "case", "variant"}:
        raise ValueError('it needs a suite, a case or a variant. For every point, write suite = "*".')
    kinds = _texts(table, "kind", "time")
    if unknown := [kind for kind in kinds if kind not in _KINDS]:
        raise ValueError(f"there is no kind {unknown[0]!r}; expected one of {', '.join(_KINDS)}")
    named = _text("commit", table["commit"]) if "commit" in table else None
    # A branch or HEAD~2 would come to mean another commit.
    if named and not re.fullmatch("[0-9a-fA-F]{7,64}", named):
        raise ValueError(f"commit is {named!r}; expected seven or more digits of one commit's hash")
    patterns = tuple(_texts(table, key, "*") for key in _PATTERNS)
    reason = " ".join(_text("reason", table["reason"]).split())
    return Entry(number, reason, patterns, kinds, _share(table.get("at_most")), named)


def _text(key: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{key} is {value!r}; expected some text in quotes")
    return value.strip()


def _texts(table: dict[str, Any], key: str, default: str) -> tuple[str, ...]:
    value = table.get(key, default)
    texts = tuple(_text(key, each) for each in (value if isinstance(value, list) and value else [value]))
    if joined := [text for text in texts if "," in text]:
        raise ValueError(f'{key} is {joined[0]!r}; for several, write a list such as ["a", "b"]')
    return texts


def _share(value: Any) -> float:
    """A bare 0.5 could be a share or a percentage."""
    if value is None:
        return math.inf
    if not isinstance(value, str) or not (found := re.fullmatch(r"\s*\+?(\d+(?:\.\d+)?)\s*%\s*", value)):
        raise ValueError(f'at_most is {value!r}; expected a percentage in quotes, such as "2.5%"')
    return float(found[1]) / 100


def _known(name: str, root: Path) -> str | None:
    """A rebase or a shallow clone may have lost it, and that must not stop the gate."""
    with contextlib.suppress(SetupError):
        return git.commit_named(name, root)
    return None


def _identities(entries: Sequence[Entry]) -> list[object]:
    """What tells an entry from others over time. A new reason or bound must not make it accept a second regression."""
    seen: Counter[object] = Counter()
    identities: list[object] = []
    for entry in entries:
        seen[key := (entry.patterns, entry.kinds)] += 1
        identities.append((key, seen[key]))
    return identities


def _added(root: Path, tip: str) -> dict[object, str]:
    """The commit since which each entry has been in the file."""
    added: dict[object, str] = {}
    for commit in git.text("rev-list", "--first-parent", "--reverse", tip, "--", FILE, root=root).split():
        # A commit may have deleted the file, or left a typo in it.
        with contextlib.suppress(SetupError):
            entries = parse(git.output("cat-file", "blob", f"{commit}:./{FILE}", root=root))
            added = {identity: added.get(identity, commit) for identity in _identities(entries)}
    return added
