"""Draws the pipeline tables of `python -m benchmarks --json` as one picture."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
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
    for table, (speed, memory) in zip(
        tables, figure.subplots(len(tables), 2, sharey="row", squeeze=False), strict=True
    ):
        draw(table, speed, memory)
    figure.suptitle(f"Two ranks, {options.microbatches} micro-batches: {tables[0]['machine']}")
    figure.savefig(options.picture, metadata={"Date": None})


def draw(table: dict[str, Any], speed: Axes, memory: Axes) -> None:
    """Every speed is against `jax.jit` on one device, PyTorch's too."""
    seconds = table["details"]["seconds"]
    plain = next(iter(seconds.values()))
    rows = [
        row for row in table["rows"] if not row["contender"].endswith(("device", "rank", "core"))
    ]
    for y, row in enumerate(rows):
        color = OURS if "limit" in row else PEERS
        ratios = np.divide(plain, seconds[row["contender"]])
        low, median, high = np.percentile(ratios, [25, 50, 75])
        speed.barh(y, median, color=color, xerr=[[median - low], [high - median]], ecolor=INK)
        speed.text(0.02, y, f"{median:.2f}", va="center", color="white" if color == OURS else INK)
        if "temp MiB" in row:
            memory.bar_label(memory.barh(y, row["temp MiB"], color=color), fmt="%.0f", padding=3)
    speed.set_yticks(range(len(rows)), [row["contender"] for row in rows])
    speed.invert_yaxis()
    speed.axvline(2, color=INK, linewidth=0.8, linestyle=":")
    speed.set_title(table["details"]["model"], loc="left", fontweight="bold")
    speed.set_xlabel("speed against jax.jit on one device, with quartiles")
    memory.set_xlabel("temporary memory on each device, MiB")
    for axes in speed, memory:
        axes.spines[["top", "right"]].set_visible(False)


if __name__ == "__main__":
    main()
