"""Candidates' time against their memory, as lines of text and as an SVG picture."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxpipe.report.names import duration, size

Points = Sequence[tuple[float, float]]
"""Each candidate's bytes and seconds, the best first."""

_COLUMNS, _LINES = 64, 10
_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 640, 280, 84, 20, 48
_INK, _BEST, _OTHER = "#747c86", "#b4550f", "#2b66b8"


class _Frame(NamedTuple):
    """Memory runs from 0 to `most` bytes, and time from `fastest` to `slowest` on a log scale."""

    most: float
    fastest: float
    slowest: float

    @staticmethod
    def around(points: Points, usable: float) -> "_Frame":
        """The limit is shown, unless it would squeeze all points into a corner."""
        most, times = max(1, *(x for x, _ in points)), [max(y, 1e-12) for _, y in points]
        return _Frame(usable if usable < 4 * most else most, min(times), max(times))

    def place(self, nbytes: float, seconds: float) -> tuple[float, float]:
        """From the left and from the top, between 0 and 1."""
        height = math.log(self.slowest / self.fastest)
        up = math.log(max(seconds, self.fastest) / self.fastest) / height if height else 0.0
        return nbytes / self.most, 1 - up


def scatter_lines(points: Points, usable: float) -> list[str]:
    """A candidate is shown by its number, unless a better one is in its place."""
    frame, grid = _Frame.around(points, usable), [[" "] * (_COLUMNS + 4) for _ in range(_LINES)]
    for number, point in enumerate(points, 1):
        x, y = frame.place(*point)
        row, start, label = grid[round(y * (_LINES - 1))], round(x * _COLUMNS), f" {number}"
        if set(row[start : start + len(label) + 1]) == {" "}:
            row[start : start + len(label)] = label
    labels = {0: duration(frame.slowest), _LINES - 1: duration(frame.fastest)}
    lines = [f"{labels.get(i, ''):>9} |{''.join(row)}" for i, row in enumerate(grid)]
    return [
        *lines,
        f"{'':>9} +{'-' * (_COLUMNS + 2)}",
        f"{'0':>11}{size(frame.most):>{_COLUMNS + 2}}",
    ]


def scatter_svg(points: Points, usable: float) -> str:
    frame, right, bottom = _Frame.around(points, usable), _WIDTH - 24, _HEIGHT - _BOTTOM

    def text(x: float, y: float, anchor: str, words: str) -> str:
        return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{words}</text>'

    limit = ", the limit" if frame.most == usable else ""
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" '
        f'width="{_WIDTH}" height="{_HEIGHT}" role="img" '
        f'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{_INK}">',
        "<title>The candidates' time against their memory</title>",
        f'<path d="M{_LEFT} {_TOP - 12}V{bottom + 12}H{right}" fill="none" stroke="{_INK}"/>',
        text(_LEFT - 8, _TOP + 4, "end", duration(frame.slowest)),
        text(_LEFT - 8, (_TOP + bottom) / 2, "end", "a step"),
        text(_LEFT - 8, bottom + 4, "end", duration(frame.fastest)),
        text(_LEFT, bottom + 30, "middle", "0"),
        text((_LEFT + right) / 2, bottom + 30, "middle", "memory on a device"),
        text(right, bottom + 30, "end", f"{size(frame.most)}{limit}"),
    ]
    for number, point in reversed(list(enumerate(points, 1))):
        x, y = frame.place(*point)
        x, y = _LEFT + x * (right - _LEFT), _TOP + y * (bottom - _TOP)
        colour = _BEST if number == 1 else _OTHER
        parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="9" fill="{colour}"/>')
        parts.append(
            f'<g fill="#ffffff" font-size="11">{text(x, y + 4, "middle", str(number))}</g>'
        )
    return "\n".join([*parts, "</svg>\n"])
