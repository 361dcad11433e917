"""Draws the pipeline tables of `python -m benchmarks --json` as one picture."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure

OURS, PEERS, INK = "#2a6fb0", "#b8bcc2", "#222222"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path, help="such as pipelines.svg")
    parser.add_argument("--microbatches", type=int, default=8)
    options = parser.parse_args()
    tables = [
        table
        for table in json.loads(options.results.read_text())
        if table["details"].get("microbatches") == options.microbatches
    ]
    if not tables:
        parser.error(f"{options.results} has no pipelines of {options.microbatches} micro-batches")

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "jaxpipe", "font.size": 9})
    figure = Figure(figsize=(9, 0.4 + 3.4 * len(tables)), layout="constrained")
    panels = figure.subplots(len(tables), 3, sharey="row", squeeze=False)
    for table, row_of_panels in zip(tables, panels, strict=True):
        draw(table, *row_of_panels)
    figure.suptitle(f"Two ranks, {options.microbatches} micro-batches: {tables[0]['machine']}")
    figure.savefig(options.picture, metadata={"Date": None})


def draw(table: dict[str, Any], time: Axes, efficiency: Axes, memory: Axes) -> None:
    """Draws the table's pipelines, and leaves out the control and all that runs on one device."""
    left_out = "device", "rank", "core", "control"
    rows = [row for row in table["rows"] if not row["contender"].endswith(left_out)]
    for y, row in enumerate(rows):
        color = OURS if "limit" in row else PEERS
        time.bar_label(time.barh(y, row["ms"], color=color), fmt="%.0f", padding=3)
        if spread := row.get("efficiency"):
            median = spread["median"]
            quartiles = [[median - spread["low"]], [spread["high"] - median]]
            efficiency.barh(y, median, color=color, xerr=quartiles, ecolor=INK)
            ink = "white" if color == OURS else INK
            efficiency.text(0.02, y, f"{median:.2f}", va="center", color=ink)
        if "temp MiB" in row:
            memory.bar_label(memory.barh(y, row["temp MiB"], color=color), fmt="%.0f", padding=3)
    time.set_yticks(range(len(rows)), [row["contender"] for row in rows])
    time.invert_yaxis()
    time.set_title(table["details"]["model"], loc="left", fontweight="bold")
    time.set_xlabel("time of a step, ms")
    efficiency.axvline(1, color=INK, linewidth=0.8, linestyle=":")
    efficiency.set_xlabel("efficiency, with quartiles")
    memory.set_xlabel("temporary MiB on each device")
    for axes in time, efficiency, memory:
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.12)


if __name__ == "__main__":
    main()
