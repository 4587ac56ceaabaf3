"""Draws line and bar charts as SVG. Plotly can do so only with a browser."""

import html
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

_WIDTH, _HEIGHT, _MARGIN = 600, 400, 20
_TOP, _BOTTOM, _RIGHT = 104, _HEIGHT - 56, _WIDTH - _MARGIN
# A generous mean width of a character of the small type, since nothing here can measure text.
_CHARACTER = 7.2
_MOST_MARKERS = 40
# A chart brings its own background, since a page's theme need not be the one that the browser tells an image.
_STYLE = """
text{font:13px -apple-system,"Segoe UI","Noto Sans",Helvetica,Arial,sans-serif;fill:#59636e}
.title{font-size:18px;font-weight:600}.title,.strong{fill:#1f2328}
.card{fill:#fff;stroke:#d1d9e0}.grid{stroke:#e6eaef}.level{stroke:#59636e;stroke-dasharray:2 3}
.line{fill:none;stroke-linejoin:round;stroke-linecap:round}
@media(prefers-color-scheme:dark){
text{fill:#9198a1}.title,.strong{fill:#f0f6fc}
.card{fill:#0d1117;stroke:#3d444d}.grid{stroke:#232933}.level{stroke:#9198a1}
}
"""

Scale = Callable[[float], float]


class Heading(NamedTuple):
    title: str
    subtitle: str
    source: str  # the card and the commit


class Series(NamedTuple):
    label: str
    colour: str
    values: Sequence[float | None]  # one for each of the chart's names
    is_main: bool = False


class Level(NamedTuple):
    """A value to read the others against."""

    label: str
    value: float


def line_chart(
    heading: Heading,
    names: Sequence[str],
    series: Sequence[Series],
    *,
    axis: str,
    style: Callable[[float], str],
    level: Level | None = None,
    from_zero: bool = True,
) -> str:
    """`names` are evenly spaced along `axis`. The values at the last are written out."""
    values = _values(series) + ([level.value] if level else [])
    ticks = _ticks(0 if from_zero else min(values), max(values))
    left = _MARGIN + 8 + _CHARACTER * max(len(style(tick)) for tick in ticks)
    x = _scale(-0.15, max(len(names) - 1, 0.15), left + 8, _RIGHT - 48)
    y = _scale(ticks[0], ticks[-1], _BOTTOM, _TOP)
    parts = []
    for tick in ticks:
        parts += [_rule(left, y(tick), _RIGHT, y(tick), "grid"), _text(left - 8, y(tick) + 4, style(tick), "end")]
    room = int((_RIGHT - left) / (_CHARACTER * max(map(len, names)) + 22))
    for index in range(len(names) - 1, -1, -math.ceil(len(names) / room)):
        parts.append(_text(x(index), _BOTTOM + 19, names[index], "middle"))
    parts.append(_text(_RIGHT, _HEIGHT - 14, axis, "end"))
    if level:
        height = y(level.value)
        parts += [_rule(left, height, _RIGHT, height, "level"), _text(left + 4, height - 6, level.label)]
    ends = []
    for line in reversed(series):
        points = [(x(index), y(value)) for index, value in enumerate(line.values) if value is not None]
        parts += _line(line, points, has_markers=len(names) <= _MOST_MARKERS)
        if (last := line.values[-1]) is not None:
            ends.append((y(last) + 4, style(last), line.colour))
    free = -math.inf
    for height, label, colour in sorted(ends):
        look = f"fill:{colour};font-weight:600"
        parts.append(_element("text", _escaped(label), x=x(len(names) - 1) + 9, y=max(height, free), style=look))
        free = max(height, free) + 14
    return _chart(heading, series, parts)


def bar_chart(
    heading: Heading, names: Sequence[str], series: Sequence[Series], *, style: Callable[[float], str], level: Level
) -> str:
    """A row for each name, in which each series has a bar."""
    ticks = _ticks(0, max(*_values(series), level.value))
    left = _MARGIN + 8 + _CHARACTER * max(map(len, names))
    x, top = _scale(0, ticks[-1], left, _RIGHT - 36), _TOP - 8
    row = (_BOTTOM - top) / len(names)
    thickness = min(16, (row - 4) / len(series))
    parts = []
    for tick in ticks:
        parts += [_rule(x(tick), top, x(tick), _BOTTOM, "grid"), _text(x(tick), _BOTTOM + 19, style(tick), "middle")]
    for index, name in enumerate(names):
        middle = top + row * (index + 0.5)
        parts.append(_text(left - 8, middle + 4, name, "end", "strong"))
        for place, bars in enumerate(series):
            if (value := bars.values[index]) is not None:
                edge = middle + thickness * (place - len(series) / 2)
                size = {"width": x(value) - left, "height": thickness - 1}
                parts.append(_element("rect", x=left, y=edge, **size, rx=2, fill=bars.colour))
                label = {"x": x(value) + 5, "y": edge + thickness / 2 + 3, "style": "font-size:10px"}
                parts.append(_element("text", _escaped(style(value)), **label))
    parts.append(_rule(x(level.value), top, x(level.value), _BOTTOM, "level"))
    parts.append(_text(_RIGHT, _HEIGHT - 14, level.label, "end"))
    return _chart(heading, series, parts)


def _chart(heading: Heading, series: Sequence[Series], parts: list[str]) -> str:
    frame = [
        _element("title", _escaped(". ".join(heading))),
        _element("style", _STYLE),
        _element("rect", x=0.5, y=0.5, width=_WIDTH - 1, height=_HEIGHT - 1, rx=8, class_="card"),
        _text(_MARGIN, 32, heading.title, kind="title"),
        _text(_MARGIN, 52, heading.subtitle),
        _text(_MARGIN, _HEIGHT - 14, heading.source),
    ]
    # One run of text, so that the reader's font decides how far apart the entries lie.
    legend = (
        _element("tspan", "\N{BLACK CIRCLE}", dx=14 if place else 0, dy=1, fill=entry.colour, font_size=19)
        + _element("tspan", _escaped(entry.label), dx=4, dy=-1)
        for place, entry in enumerate(series)
    )
    frame.append(_element("text", "".join(legend), x=_MARGIN, y=78, class_="strong"))
    size = {"width": _WIDTH, "height": _HEIGHT, "viewBox": f"0 0 {_WIDTH} {_HEIGHT}"}
    body = "\n".join(["", *frame, *parts, ""])
    return _element("svg", body, xmlns="http://www.w3.org/2000/svg", **size, role="img") + "\n"


def _line(series: Series, points: list[tuple[float, float]], *, has_markers: bool) -> list[str]:
    look = {"stroke": series.colour, "stroke_width": 3 if series.is_main else 2, "class_": "line"}
    parts = [_element("polyline", points=" ".join(f"{x:.1f},{y:.1f}" for x, y in points), **look)]
    if has_markers or len(points) == 1:
        radius = 3.5 if series.is_main else 2.5
        parts += [_element("circle", cx=x, cy=y, r=radius, fill=series.colour) for x, y in points]
    return parts


def _values(series: Sequence[Series]) -> list[float]:
    return [value for entry in series for value in entry.values if value is not None]


def _ticks(low: float, high: float) -> list[float]:
    """Up to eight round numbers that span the two."""
    rough = max(high - low, high / 10) / 6
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / step)
    return [step * count for count in range(first, max(math.ceil(high / step), first + 1) + 1)]


def _scale(low: float, high: float, start: float, end: float) -> Scale:
    return lambda value: start + (value - low) / (high - low) * (end - start)


def _rule(x1: float, y1: float, x2: float, y2: float, kind: str) -> str:
    return _element("line", x1=x1, y1=y1, x2=x2, y2=y2, class_=kind)


def _text(x: float, y: float, text: str, anchor: str | None = None, kind: str | None = None) -> str:
    return _element("text", _escaped(text), x=x, y=y, text_anchor=anchor, class_=kind)


def _escaped(text: str) -> str:
    """XML has no way to spell most control characters."""
    return html.escape("".join(character if character.isprintable() else " " for character in text))


def _element(tag: str, markup: str = "", /, **attributes: object) -> str:
    """`text_anchor` stands for `text-anchor`, and `class_` for `class`."""
    pairs = ""
    for name, value in attributes.items():
        if value is not None:
            text = f"{value:.1f}" if isinstance(value, float) else _escaped(str(value))
            pairs += f' {name.rstrip("_").replace("_", "-")}="{text}"'
    return f"<{tag}{pairs}>{markup}</{tag}>" if markup else f"<{tag}{pairs}/>"
