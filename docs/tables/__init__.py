"""The manual's generated tables. A page asks for one between cog's markers, and `nox -s tables` fills them all."""

from collections.abc import Iterable, Sequence

from tracking import text


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are Markdown already. Blank lines part the table from the markers around it."""
    return f"\n{text.table(header, rows, markdown=True)}\n"


def code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def distinct(values: Iterable[object], separator: str = ", ") -> str:
    return separator.join(dict.fromkeys(map(str, values)))
