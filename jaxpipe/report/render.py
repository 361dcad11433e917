"""The report's sections as text for a terminal, and as HTML for a notebook."""

import textwrap
from collections.abc import Iterator, Sequence
from html import escape

from jaxpipe.report.sections import Section

_WIDTH = 100
_NARROWEST_COLUMN = 20
_GAP = "  "


def as_text(sections: Sequence[Section]) -> str:
    return "\n\n".join("\n".join(_lines(section)) for section in sections)


def _lines(section: Section) -> Iterator[str]:
    """The last column wraps."""
    yield from textwrap.wrap(section.title, _WIDTH, subsequent_indent=_GAP)
    rows = [section.header, *section.rows] if section.rows else []
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for *cells, last in rows:
        each = zip(cells, section.align, widths, strict=False)
        start = _GAP.join(["", *(f"{cell:{align}{width}}" for cell, align, width in each), ""])
        room = min(widths[-1], max(_WIDTH - len(start), _NARROWEST_COLUMN))
        for part in textwrap.wrap(last, room, break_on_hyphens=False) or [""]:
            yield f"{start}{part:{section.align[-1]}{room}}".rstrip()
            start = " " * len(start)
    yield from (f"{_GAP}{line}".rstrip() for line in section.verbatim)
    yield from textwrap.wrap(section.note, _WIDTH, initial_indent=_GAP, subsequent_indent=_GAP)


def as_html(sections: Sequence[Section], picture: str) -> str:
    """`picture` is markup, which goes under the heading."""
    heading, *rest = map(_html, sections)
    return f"<div>{heading}<div style='overflow-x:auto'>{picture}</div>{''.join(rest)}</div>"


def _html(section: Section) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        sides = ("left" if align == "<" else "right" for align in section.align)
        each = zip(cells, sides, strict=True)
        inner = (f'<{tag} style="text-align:{side}">{escape(cell)}</{tag}>' for cell, side in each)
        return f"<tr>{''.join(inner)}</tr>"

    body = "".join(row("td", cells) for cells in section.rows)
    table = f"<table>{row('th', section.header)}{body}</table>" if body else ""
    note = f"<p>{escape(section.note)}</p>" if section.note else ""
    lines = "\n".join(section.verbatim)
    verbatim = f"<pre>{escape(lines)}</pre>" if lines else ""
    return f"<p><b>{escape(section.title)}</b></p>{table}{verbatim}{note}"
