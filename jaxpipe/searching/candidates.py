"""What `search` returns, and how it prints."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, overload

from jaxpipe.report import Plan
from jaxpipe.report.names import count, duration, printable, size
from jaxpipe.report.render import as_html, as_text
from jaxpipe.report.sections import Section
from jaxpipe.searching.code import call_of_parallelize
from jaxpipe.searching.request import Request
from jaxpipe.searching.scatter import scatter_lines, scatter_svg


@dataclass(frozen=True, repr=False)
class Candidate:
    """One way to run a step: `parallelize(make_mesh(**sizes), **options)`.

    Attributes:
      sizes: The size of each axis, in the order for `make_mesh`.
      options: Those that the search chose, and those that it was given.
      plan: What the step will do with them.
    """

    sizes: dict[str, int]
    options: dict[str, Any]
    plan: Plan

    def __repr__(self) -> str:
        plan = self.plan
        figures = f"{duration(plan.seconds or 0.0)}, {size(plan.memory.total)}"
        return printable(f"Candidate({described(self)}: {figures})")


class Tally(NamedTuple):
    """What became of all `settings`. Those that bounds `ruled_out` were not planned."""

    settings: int
    planned: int
    refusals: Sequence[str]
    ruled_out: int
    is_out_of_time: bool

    @property
    def unplanned(self) -> int:
        """The settings that only an estimate speaks against."""
        return self.settings - self.planned - len(self.refusals) - self.ruled_out


class Candidates(Sequence[Candidate]):
    """A sequence of the `Candidate`s that fit, the fastest first. It prints as a report.

    Attributes:
      exhaustive: Whether every setting that the bounds left was planned. The first is then the
        fastest of all. Otherwise the rest were estimated to be slower, or not to fit.
    """

    def __init__(
        self, found: Sequence[Candidate], request: Request, tally: Tally, obstacle: str
    ) -> None:
        self._found, self._tally, self._obstacle = tuple(found), tally, obstacle
        self._usable, self._defaults = request.usable(found[0].sizes), request.defaults
        self.exhaustive = not tally.unplanned

    def __len__(self) -> int:
        return len(self._found)

    @overload
    def __getitem__(self, index: int) -> Candidate: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Candidate]: ...
    def __getitem__(self, index: int | slice) -> Candidate | Sequence[Candidate]:
        return self._found[index]

    def __repr__(self) -> str:
        sections = self._sections()
        if len(self) > 1:
            lines = scatter_lines(self._points, self._usable)
            sections.append(Section("Time against memory", verbatim=lines))
        return as_text(sections)

    def _repr_html_(self) -> str:
        return as_html(self._sections(), scatter_svg(self._points, self._usable))

    @property
    def _points(self) -> list[tuple[float, float]]:
        return [(each.plan.memory.total, each.plan.seconds or 0.0) for each in self]

    def _sections(self) -> list[Section]:
        best = self[0]
        code = call_of_parallelize(best.plan.name, best.sizes, best.options, self._defaults)
        losers = [
            [str(number), *_loss(each.plan, best.plan)] for number, each in enumerate(self[1:], 2)
        ]
        found = [
            self._heading(),
            Section(
                "Estimates, and the shares of the time in compute, idle and in collectives",
                ("", "step", "MFU", "memory", "comp", "idle", "coll", "setting"),
                ">>>>>>><",
                [[str(n), *_figures(x.plan), described(x)] for n, x in enumerate(self, 1)],
            ),
            Section("Why the others lose", ("", "slower", "mostly"), ">><", losers),
            Section("To build the best", verbatim=code),
        ]
        return [each.printable() for each in found if each.rows or not each.header]

    def _heading(self) -> Section:
        plan, tally = self[0].plan, self._tally
        assert plan.hardware is not None
        devices = count(math.prod(plan.mesh.values()), "device")
        notes = [f"Of {count(tally.settings, 'setting')}, {tally.planned:,} got a plan."]
        if tally.ruled_out:
            notes.append(f"Bounds rule out {tally.ruled_out:,}.")
        if tally.is_out_of_time:
            notes.append("The time ran out, so a longer time_limit may find a faster one.")
        elif tally.unplanned:
            notes.append(f"The other {tally.unplanned:,} are estimated to be slower, or too large.")
        if tally.refusals:
            notes.append(f"The compiler refused {len(tally.refusals):,}: {tally.refusals[0]}")
        if self._obstacle:
            notes.append(f"The batch stays whole: {self._obstacle}")
        title = f"Search for {plan.name} on {devices} of {plan.hardware.name}"
        return Section(
            f"{title}, within {size(self._usable)} each on the best mesh",
            note=" ".join(" ".join(notes).split()),
        )


def described(candidate: Candidate) -> str:
    """Such as "pipe=4 data=2, 8 micro-batches, zb_v, 2 chunks, span, ZeRO"."""
    options, plan = candidate.options, candidate.plan
    parts = [" ".join(f"{axis}={n}" for axis, n in candidate.sizes.items())]
    if loop := max(plan.loops, key=lambda each: max(each.peak_activations), default=None):
        parts.append(count(loop.microbatches, "micro-batch", "micro-batches"))
        if loop.schedule:
            parts.append(loop.schedule)
        if (options["chunks"] or 1) > 1:
            parts.append(f"{options['chunks']} chunks")
        if any(chunk.spans for chunk in plan.ranks[0].chunks):
            parts.append("span")
        if options["remat"]:
            parts.append("remat" if options["remat"] is True else "remat by policy")
    if options["fsdp_axis"]:
        parts.append("FSDP in jobs" if options["fsdp_gather"] == "job" else "FSDP")
    elif options["zero_axis"]:
        parts.append("ZeRO")
    return printable(", ".join(parts))


def _figures(plan: Plan) -> Iterator[str]:
    seconds, time = plan.seconds or 0.0, plan.time or {}
    sending = sum(t for cause, t in time.items() if cause.startswith(("collectives", "copies")))
    yield from (duration(seconds), f"{plan.mfu:.1%}", size(plan.memory.total))
    for part in seconds - time["idle"] - sending, time["idle"], sending:
        yield f"{part / seconds if seconds else 0:.0%}"


def _loss(plan: Plan, best: Plan) -> tuple[str, str]:
    """How much slower `plan` is, and the causes that take the most time beyond the best's."""
    seconds, ours, theirs = best.seconds or 1.0, plan.time or {}, best.time or {}
    excess = sorted(
        ((t - theirs.get(cause, 0.0), cause) for cause, t in ours.items()), reverse=True
    )
    large = [pair for pair in excess[:2] if pair[0] > max(excess[0][0] / 3, 0)]
    causes = ", ".join(f"{cause} +{duration(more)}" for more, cause in large)
    return f"{((plan.seconds or 1.0) - seconds) / seconds:.1%}", causes or "as fast"
