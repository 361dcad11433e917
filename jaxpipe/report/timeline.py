"""A step's simulated timeline, as an SVG picture and as a trace for Perfetto."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape
from typing import Any

from jaxpipe.report.bars import Bar
from jaxpipe.report.collectives import PHASES
from jaxpipe.report.figures import PlanFigures
from jaxpipe.report.names import count, duration, printable

_WIDTH, _LEFT, _TOP, _ROW, _BAR = 960, 58, 32, 30, 26
_DIGIT = 6.2
"""The width of a character in a label, in pixels."""

_COLOURS = {"F": ("#8cbcf2", "#2b66b8"), "B": ("#f6b877", "#b4550f"), "W": ("#93d3ae", "#23784b")}
"""Light and dark. A rank's chunks take turns, and each bar sets the background of its label."""
_LABELS = "#14181d", "#ffffff"
_INK = "#747c86"
"""The colour of text on the page: a grey that can be read on a white page and on a dark one."""

_WAIT, _OUTSIDE = "#d13b3b", "#a9afb8"
"""The colours of a wait for collectives, and of the kernels outside the loops."""

_STRIPE = 6
"""The height of a wait, in pixels. It lies along the bottom of the row, under a job's label."""


def as_svg(plan: PlanFigures, bars: Sequence[Bar]) -> str:
    """A row for each rank, and a bar for each job with the number of its micro-batch."""
    bottom = _TOP + _ROW * len(plan.ranks)
    height, title = bottom + 46, escape(_title(plan))
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" '
        f'width="{_WIDTH}" height="{height}" role="img" '
        f'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{_INK}">',
        f"<title>{title}</title>",
        f'<text x="{_LEFT}" y="19" font-weight="bold">{title}</text>',
    ]
    for rank in range(len(plan.ranks)):
        y = _TOP + _ROW * rank
        parts.append(f'<text x="{_LEFT - 8}" y="{y + 17}" text-anchor="end">rank {rank}</text>')
        parts.append(f'<path d="{_bar(_LEFT, y, _WIDTH - _LEFT)}" opacity="0.14"/>')
    return "\n".join([*parts, *_bars(bars), *_legend(bars, bottom + 6), "</svg>\n"])


def _title(plan: PlanFigures) -> str:
    loops = (
        f"{loop.schedule}, {count(loop.microbatches, 'micro-batch', 'micro-batches')}, "
        f"{loop.efficiency:.0%} efficient"
        for loop in plan.loops
        if loop.schedule
    )
    time = ""
    if plan.hardware and plan.seconds:
        time = f"{duration(plan.seconds)} on {plan.hardware.name}; "
    return printable(f"{plan.name}: {time}{'; '.join(loops)} (simulated)")


def _bar(x: float, y: float, width: float, height: float = _BAR) -> str:
    return f"M{x:.2f} {y}h{width:.2f}v{height}h{-width:.2f}z"


def _shades(bars: Sequence[Bar]) -> dict[tuple[int, int], int]:
    """For each rank and chunk, 0 for light and 1 for dark."""
    chunks: dict[int, set[int]] = defaultdict(set)
    for bar in bars:
        if bar.job:
            chunks[bar.rank].add(bar.job.chunk)
    shades = {}
    for rank, own in chunks.items():
        for position, chunk in enumerate(sorted(own)):
            shades[rank, chunk] = position % 2
    return shades


def _bars(bars: Sequence[Bar]) -> Iterator[str]:
    """One path for each colour keeps a step of many thousand jobs small."""
    scale = (_WIDTH - _LEFT) / (max(bar.end for bar in bars) or 1)
    shades = _shades(bars)
    paths, labels = defaultdict(list), []
    for bar in sorted(bars, key=lambda bar: bar.is_wait):
        x, y = _LEFT + scale * bar.start, _TOP + _ROW * bar.rank
        width = scale * (bar.end - bar.start)
        if bar.is_wait:
            paths[_WAIT].append(_bar(x, y + _BAR - _STRIPE, width, _STRIPE))
        elif not bar.job:
            paths[_OUTSIDE].append(_bar(x, y, width))
        else:
            width -= min(1, width / 6)
            shade, label = shades[bar.rank, bar.job.chunk], str(bar.job.microbatch)
            paths[_COLOURS[bar.job.kind][shade]].append(_bar(x, y, width))
            if width >= _DIGIT * len(label):
                place = f'x="{x + width / 2:.1f}" y="{y + 17}"'
                labels.append(f'<text {place} fill="{_LABELS[shade]}">{label}</text>')
    yield from (f'<path fill="{colour}" d="{"".join(each)}"/>' for colour, each in paths.items())
    yield from ('<g font-size="11" text-anchor="middle">', *labels, "</g>")


def _legend(bars: Sequence[Bar], y: int) -> Iterator[str]:
    kinds, shades = {bar.job.kind for bar in bars if bar.job}, sorted(set(_shades(bars).values()))
    names = PHASES | ({"B": "input gradient"} if "W" in kinds else {})
    entries = {}
    for kind, pair in _COLOURS.items():
        if kind in kinds:
            entries[names[kind]] = [pair[shade] for shade in shades]
    if any(bar.is_wait for bar in bars):
        entries["collectives"] = [_WAIT]
    if not all(bar.job or bar.is_wait for bar in bars):
        entries["outside the loop"] = [_OUTSIDE]
    x = _LEFT
    for name, colours in entries.items():
        for colour in colours:
            yield f'<path fill="{colour}" d="{_bar(x, y, 14, 14)}"/>'
            x += 15
        yield f'<text x="{x + 5}" y="{y + 12}">{name}</text>'
        x += 30 + round(_DIGIT * len(name))
    key = "numbers: micro-batches"
    if len(shades) > 1:
        key += "; light and dark: a rank's chunks"
    yield f'<text x="{_WIDTH - 2}" y="{y + 32}" text-anchor="end">{key}</text>'


def as_trace(plan: PlanFigures, bars: Sequence[Bar]) -> str:
    """In Chrome's JSON format: a thread for each rank, and a slice for each bar.

    Its unit is the microsecond. If the hardware is unknown, the step is shown as one second.
    """

    def named(what: str, name: str, rank: int = 0) -> dict[str, Any]:
        return {"ph": "M", "name": what, "pid": 1, "tid": rank + 1, "args": {"name": name}}

    events = [named("process_name", _title(plan))]
    events += [named("thread_name", f"rank {rank}", rank) for rank in range(len(plan.ranks))]
    scale = 1e6 if plan.hardware else 1e6 / (max(bar.end for bar in bars) or 1)
    for bar in bars:
        # Sums of such fractions are exact, so no slice seems to overlap the next.
        start, end = (round(1024 * scale * time) / 1024 for time in (bar.start, bar.end))
        args = {"microbatch": bar.job.microbatch} if bar.job else {}
        times = {"ts": start, "dur": end - start, "args": args}
        events.append(
            {"ph": "X", "name": printable(bar.name), "pid": 1, "tid": bar.rank + 1, **times}
        )
    return json.dumps({"traceEvents": events})
