"""Tables of figures with their targets, as text and as data."""

import dataclasses
import platform
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import numpy as np

MIB = 2**20


@dataclass(frozen=True)
class Spread:
    """A median, with the lower and upper quartile."""

    median: float
    low: float
    high: float

    @staticmethod
    def of(samples: Any) -> "Spread":
        return Spread(*map(float, np.percentile(samples, [50, 25, 75])))

    def __float__(self) -> float:
        return self.median

    def __str__(self) -> str:
        return f"{_text(self.median)} ({_text(self.low)}-{_text(self.high)})"


@dataclass(frozen=True)
class Target:
    name: str
    figure: float | Spread
    relation: Literal["at least", "at most"]
    bound: float

    @property
    def met(self) -> bool:
        figure = float(self.figure)
        return figure >= self.bound if self.relation == "at least" else figure <= self.bound


@dataclass(frozen=True)
class Table:
    """Each row maps columns to figures, and may leave some out. `details` are saved, not shown."""

    title: str
    rows: Sequence[dict[str, Any]]
    targets: Sequence[Target] = ()
    notes: Sequence[str] = ()
    details: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        columns = list(max(self.rows, key=len, default={}))
        figures = [columns, *([_text(row.get(name, "")) for name in columns] for row in self.rows)]
        verdicts = [
            [t.name, _text(t.figure), f"{t.relation} {t.bound:g}", "met" if t.met else "MISSED"]
            for t in self.targets
        ]
        parts = f"{self.title}\n{_machine()}", _aligned(figures), "\n".join(self.notes)
        return "".join(f"\n{part}\n" for part in (*parts, _aligned(verdicts)) if part)

    def as_data(self) -> dict[str, Any]:
        targets = [dataclasses.asdict(target) | {"met": target.met} for target in self.targets]
        return dataclasses.asdict(self) | {"targets": targets, "machine": _machine()}


def _text(figure: Any) -> str:
    if not isinstance(figure, float):
        return str(figure)
    return f"{figure:.{3 if figure < 10 else 1 if figure < 100 else 0}f}"


def _aligned(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]

    def aligned(line: Sequence[str]) -> str:
        (name, width), *rest = zip(line, widths, strict=True)
        return "  ".join(["", name.ljust(width), *(cell.rjust(n) for cell, n in rest)]).rstrip()

    return "\n".join(aligned(line) for line in lines if line)


def _machine() -> str:
    devices = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    processes = f"{jax.process_count()} process{'es' * (jax.process_count() > 1)}"
    return f"{devices} in {processes}, {platform.machine()}, jax {jax.__version__}"


def prediction_targets(rows: Iterable[Mapping[str, Any]]) -> list[Target]:
    """How far the worst of the rows' planned times is from the measured one, if they have any."""
    errors = [abs(row["planned / measured"] - 1) for row in rows if "planned / measured" in row]
    return (
        [Target("largest error of a planned time", max(errors), "at most", 0.2)] if errors else []
    )
