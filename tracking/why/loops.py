"""Sets two kernels' hot loops side by side: their size, mix and order, and the source lines that changed them."""

import difflib
import itertools
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from tracking.runner.inspection import Code
from tracking.text import table
from tracking.why import sass
from tracking.why.sass import Instruction, Loop

_WIDTH, _SOURCE_WIDTH = 118, 44
_MOST_LINES, _MOST_OPCODES, _MOST_PER_LINE = 6, 16, 3
# A shorter run of arithmetic is not worth a place in the order.
_LEAST_RUN = 12
# In ranking lines, against a part that runs less often.
_WEIGHT_OF_ALWAYS = 4
_PARTS = {"always": "always", "sometimes": "sometimes", "around": "outer loop"}


class Located(NamedTuple):
    loop: Loop
    code: Code

    @property
    def title(self) -> str:
        function = self.code.sources.get(self.loop.place, ("", ""))[0]
        return f"{self.loop.kind} loop" + f" in {function}" * bool(function) if self.loop.kind else "whole kernel"


class LineChange(NamedTuple):
    part: str  # of the loop
    where: str
    text: str
    opcodes: dict[str, int]  # how many more of each

    @property
    def size(self) -> int:
        return sum(map(abs, self.opcodes.values()))


def compared(before: Code, after: Code, *, full: bool) -> Iterator[str]:
    pairs = _paired(before, after)
    rows = []
    for old, new in pairs:
        figures = zip(*(_figures(side.loop) if side else [None] * 5 for side in (old, new)), strict=True)
        rows.append([_either(old, new).title, *(arrow(*pair) for pair in figures)])
    yield table(["instructions in the", "always", "their issue cycles", "sometimes", "outer loop", "spills"], rows)
    both = sorted(((old, new) for old, new in pairs if old and new), key=lambda pair: -_distance(*pair))
    # Each consumer has a copy of its loop, and the one that changed most speaks for them all.
    both.sort(key=lambda pair: (not _distance(*pair), pair[1].loop.kind != "MMA"))
    for old, new in both[: None if full else 1]:
        yield ""
        yield f"The {new.title}" + f" (row {pairs.index((old, new)) + 1})" * (len(pairs) > 1)
        yield from _details(old, new, full)


def arrow(before: object, after: object) -> str:
    old, new = ("none" if value is None else str(value) for value in (before, after))
    return new if old == new else f"{old} -> {new}"


def order(instructions: Sequence[Instruction]) -> list[str]:
    """The waits, barriers, MMAs and copies, with the size and the commonest opcode of what runs between them."""
    steps: list[tuple[str, int]] = []
    for landmark, group in itertools.groupby(instructions, _landmark):
        run = Counter(each.name for each in group)
        if landmark:
            steps.append((landmark, run.total()))
        elif run.total() >= _LEAST_RUN:
            steps.append((f"[{run.total()}: {run.most_common(1)[0][0]}]", 1))
    counts = ((step, sum(count for _, count in group)) for step, group in itertools.groupby(steps, lambda at: at[0]))
    return [step + f"*{count}" * (count > 1) for step, count in counts]


def line_changes(before: Located, after: Located) -> list[LineChange]:
    """Lines are known by their text, so that moving one changes nothing. The largest change comes first."""
    changes = []
    for part, label in _PARTS.items():
        (old, old_places), (new, new_places) = (_by_line(side, part) for side in (before, after))
        # An opcode whose total stays has only changed lines, as ptxas often has it do.
        totals = _more(*(sum(side.values(), Counter[str]()) for side in (old, new)))
        for gone in sorted(old.keys() - new.keys()):
            # A line that was edited is like its old self in its code, or in its text.
            come = sorted(new.keys() - old.keys())
            alike = [text for text in come if new[text] == old[gone]] or difflib.get_close_matches(gone, come, n=1)
            if alike:
                old[alike[0]] = old.pop(gone)
        for text in new | old:
            more = _more(old.get(text, Counter()), new.get(text, Counter()))
            if opcodes := {name: count for name, count in more.items() if name in totals}:
                changes.append(LineChange(label, (old_places | new_places)[text], text, opcodes))
    return sorted(changes, key=lambda change: -change.size * (_WEIGHT_OF_ALWAYS if change.part == "always" else 1))


def annotated(code: Code) -> str:
    """What always runs in each hot loop, with its stall count and source line, and no address to upset `diff`."""
    lines = []
    for loop in sass.hot_loops(code.stages["sass"]):
        lines.append(f"// {Located(loop, code).title}")
        for each in loop.always:
            text, source = f"{each.predicate:>6} {each.opcode} {each.operands}", code.sources.get(each.place, ("", ""))
            lines.append(f"{each.stall:2} {text:80} // {PurePath(each.place[0]).name}: {source[1]}")
    return "\n".join([*lines, ""])


def _more(before: Counter[str], after: Counter[str]) -> dict[str, int]:
    changes = ((name, after[name] - before[name]) for name in before | after if after[name] != before[name])
    return dict(sorted(changes, key=lambda change: -abs(change[1])))


def _paired(before: Code, after: Code) -> list[tuple[Located | None, Located | None]]:
    old, new = ([Located(loop, code) for loop in sass.hot_loops(code.stages["sass"])] for code in (before, after))
    pairs: list[tuple[Located | None, Located | None]] = []
    for kind in (*sass.KINDS, ""):
        ours, theirs = ([at for at in side if at.loop.kind == kind] for side in (old, new))
        pairs += itertools.zip_longest(ours, theirs)
    return pairs


def _either(old: Located | None, new: Located | None) -> Located:
    found = new or old
    assert found is not None
    return found


def _figures(loop: Loop) -> list[int | None]:
    spills = sum(each.name in ("LDL", "STL") for each in (*loop.always, *loop.sometimes, *loop.around))
    return [len(loop.always), sum(each.stall for each in loop.always), len(loop.sometimes), len(loop.around), spills]


def _distance(before: Located, after: Located) -> int:
    return sum(
        abs((new or 0) - (old or 0)) for old, new in zip(_figures(before.loop), _figures(after.loop), strict=True)
    )


def _details(before: Located, after: Located, full: bool) -> Iterator[str]:
    old, new = (Counter(each.name for each in side.loop.always) for side in (before, after))
    names = sorted(old | new, key=lambda name: (-abs(new[name] - old[name]), -new[name], name))
    mix = [f"{name} {arrow(old[name], new[name])}," for name in names[: None if full else _MOST_OPCODES]]
    yield _wrapped("mix", [*mix[:-1], mix[-1].rstrip(",")])
    orders = [order(side.loop.always) for side in (before, after)]
    for label, steps in (
        [("order", orders[0])] if orders[0] == orders[1] else zip(("base", "head"), orders, strict=True)
    ):
        yield _wrapped(label, steps)
    if changes := line_changes(before, after):
        rows = [_row(change, full) for change in changes[: None if full else _MOST_LINES]]
        yield textwrap.indent(table(["runs", "line", "source", "instructions"], rows), "  ")
        if len(changes) > len(rows):
            yield f"  and {len(changes) - len(rows)} more lines, which --full shows"


def _row(change: LineChange, full: bool) -> list[str]:
    opcodes = [f"{count:+} {name}" for name, count in change.opcodes.items()]
    if full:
        return [change.part, change.where, change.text, ", ".join(opcodes)]
    text = change.text if len(change.text) <= _SOURCE_WIDTH else f"{change.text[: _SOURCE_WIDTH - 3]}..."
    return [
        change.part,
        change.where,
        text,
        ", ".join(opcodes[:_MOST_PER_LINE] + ["..."] * (len(opcodes) > _MOST_PER_LINE)),
    ]


def _wrapped(label: str, items: Sequence[str]) -> str:
    """Breaks lines only between items."""
    text = " ".join(item.replace(" ", "\0") for item in items)
    lines = textwrap.fill(
        text, _WIDTH, initial_indent=f"  {label:7}", subsequent_indent=" " * 9, break_on_hyphens=False
    )
    return lines.replace("\0", " ")


def _landmark(instruction: Instruction) -> str:
    name = instruction.name
    if name == "WARPGROUP.DEPBAR":
        # It waits until no more than this many groups of MMAs are under way.
        return f"wait_mma({int(instruction.operands.rpartition(' ')[2], 16)})"
    if name == "SYNCS":
        return "wait_mbar" if "TRYWAIT" in instruction.opcode else ""
    if name.startswith("BAR"):
        return name.lower()
    return next((kind for kind in ("MMA", "copy") if sass.KINDS[kind].match(name)), "")


def _by_line(side: Located, part: str) -> tuple[dict[str, Counter[str]], dict[str, str]]:
    opcodes: dict[str, Counter[str]] = defaultdict(Counter)
    places = {}
    for instruction in getattr(side.loop, part):
        file, line = instruction.place
        where = f"{PurePath(file).name}:{line}"
        text = side.code.sources.get(instruction.place, ("", ""))[1] or where
        opcodes[text][instruction.name] += 1
        places[text] = where
    return dict(opcodes), places
