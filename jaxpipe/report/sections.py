"""What the report says, as tables that a terminal and a notebook both show."""

import itertools
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxpipe.report.collectives import busiest
from jaxpipe.report.figures import CollectiveFigures, PlanFigures, Rank, Transfer, paths_in
from jaxpipe.report.limits import device_limit, host_limit
from jaxpipe.report.names import count, duration, joined_axes, printable, ranges, short, size

_MOST_ROWS = 12
_LEAST_SHARE = 0.0005

_REASONS = {
    "dealt": "The ranks don't store the layers that they run, so these are dealt out",
    "tied": "Several ranks read these, so they are split at rest and gathered",
    "split at rest": "Most ranks have no weight like these, so they are split at rest and gathered",
    "on another rank": "These live on another rank than the one that reads them",
}


class Section(NamedTuple):
    """A table between a title and a note. `align` has "<" or ">" for each column.

    The `verbatim` lines come after the table, and are never wrapped.
    """

    title: str
    header: Sequence[str] = ()
    align: str = ""
    rows: Sequence[Sequence[str]] = ()
    note: str = ""
    verbatim: Sequence[str] = ()

    def printable(self) -> "Section":
        return self._replace(
            title=printable(self.title),
            rows=[list(map(printable, row)) for row in self.rows],
            note=printable(self.note),
            verbatim=list(map(printable, self.verbatim)),
        )


def sections(plan: PlanFigures) -> list[Section]:
    """The sections of the report that have something to say. Every string in them is printable."""
    found = [
        _heading(plan),
        *_time(plan),
        *_avoidable(plan),
        *_loops(plan),
        _memory(plan),
        *_host(plan),
        _model(plan),
        _collectives(plan),
        _gathered(plan),
        *_moved(plan),
        _unruled(plan),
        _assumptions(plan),
    ]
    return [each.printable() for each in found if each.rows or not each.header]


def _heading(plan: PlanFigures) -> Section:
    mesh = " x ".join(f"{axis}={n}" for axis, n in plan.mesh.items() if n > 1)
    title = f"Plan of {plan.name} on {count(math.prod(plan.mesh.values()), 'device')}"
    note = 'The hardware is unknown. For seconds, pass hardware="h100" or Hardware.measure(mesh).'
    if plan.hardware and plan.seconds is not None:
        note = (
            f"Estimated for {plan.hardware.name}: {duration(plan.seconds)} a step, {plan.mfu:.1%} "
            "utilization (MFU)."
        )
    if allowance := plan.allowance:
        verdict = "It fits" if plan.fits else "It does NOT fit"
        note += f" {verdict}: {size(plan.memory.total)} of {size(allowance.device)}"
        host = f", and {size(plan.host.total)} of {size(allowance.host)} on the host"
        note += f"{host}." if plan.host.total else "."
    return Section(f"{title}: {mesh}" if mesh else title, note=note)


def _time(plan: PlanFigures) -> Iterator[Section]:
    if plan.time and plan.seconds:
        causes = sorted(plan.time.items(), key=lambda item: -item[1])
        rows = [
            [duration(t), f"{t / plan.seconds:.1%}", cause]
            for cause, t in causes
            if t > _LEAST_SHARE * plan.seconds
        ]
        yield Section(
            "Where the average device's time goes", ("time", "share", "cause"), ">><", rows
        )


def _avoidable(plan: PlanFigures) -> Iterator[Section]:
    for each in plan.avoidable:
        at = f", at {_line(each.where)}" if each.where else ""
        yield Section(f"! {each.share:.0%} of the step: {each.what}{at}", note=each.remedy)


def _loops(plan: PlanFigures) -> Iterator[Section]:
    for loop in plan.loops:
        batches = count(loop.microbatches, "micro-batch", "micro-batches")
        note = f"{batches}, without a pipeline."
        if loop.schedule:
            note = (
                f"{batches} under {loop.schedule}. Simulated: {loop.efficiency:.1%} "
                f"efficient, {1 - loop.efficiency:.1%} idle."
            )
        yield Section(f"Loop at {_line(loop.where)}" if loop.where else "Loop", note=note)


def _memory(plan: PlanFigures) -> Section:
    mean = sum(rank.cost for rank in plan.ranks) / len(plan.ranks)
    duration = sum(loop.duration for loop in plan.loops)
    rows = []
    for i, rank in enumerate(plan.ranks):
        idle = sum(loop.duration * loop.idle[i] for loop in plan.loops)
        chunks = ranges(chunk.index for chunk in rank.chunks)
        times = [f"{rank.cost / mean:.2f}", f"{idle / duration:.1%}"] if mean else ["", ""]
        rows.append([str(i), chunks, *times, *map(size, (rank.state, rank.gradients, rank.stash))])
    memory = plan.memory
    limit = device_limit(plan.allowance) if plan.allowance else ""
    allocated = map(size, (memory.state, memory.gradients, memory.stash))
    return Section(
        "Ranks: cost against the mean, and the bytes that a device needs",
        ("rank", "chunks", "cost", "idle", "state", "gradients", "stash"),
        "<<>>>>>",
        [*rows, ["allocated", "", "", "", *allocated]],
        f"Estimated peak: {size(memory.total)} a device, of which {size(memory.arguments)} "
        f"are arguments. {limit}".rstrip(),
    )


def _host(plan: PlanFigures) -> Iterator[Section]:
    host = plan.host
    if host.total or host.copied:
        note = (
            f"Estimated peak: {size(host.total)} a device, of which {size(host.arguments)} are "
            f"arguments and {size(host.stash)} the stash. A device copies {size(host.copied)} to "
            "and from there in a step."
        )
        if plan.allowance:
            note += f" {host_limit(plan.allowance, plan.hardware)}"
        yield Section("Host memory", note=note)


def _model(plan: PlanFigures) -> Section:
    rows = [[str(i), text] for i, rank in enumerate(plan.ranks) if (text := _weights(rank))]
    return Section("Weights", ("rank", "reads"), "<<", rows)


def _weights(rank: Rank) -> str:
    """Such as "embed, layers/{k,q}[0-3]". Stacks of which it runs the same layers are grouped."""
    whole: dict[str, None] = {}
    layers: dict[str, set[int]] = defaultdict(set)
    for chunk in rank.chunks:
        whole |= dict.fromkeys(chunk.weights)
        for path, numbers in chunk.layers.items():
            layers[path].update(numbers)
    groups = {"": list(whole)}
    for path, found in layers.items():
        groups.setdefault(f"[{ranges(found)}]", []).append(path)
    return ", ".join(short(paths) + suffix for suffix, paths in groups.items() if paths)


def _collectives(plan: PlanFigures) -> Section:
    groups: dict[tuple[str, ...], list[CollectiveFigures]] = defaultdict(list)
    for c in plan.collectives:
        if axes := joined_axes(c.axes, plan.mesh):
            groups[c.kind, axes, c.phase, _line(c.where)].append(c)
    largest = sorted(groups, key=lambda key: -busiest(groups[key])[1])
    rows = []
    for key in largest[:_MOST_ROWS]:
        runs, sent = busiest(groups[key])
        unsure = "?" if any(c.conditional for c in groups[key]) else ""
        rows.append([*key[:3], f"{runs:,}{unsure}", size(sent), key[3]])
    note = ""
    if rest := list(itertools.chain.from_iterable(groups[key] for key in largest[_MOST_ROWS:])):
        note = f"{len(rest):,} more in plan.collectives send {size(busiest(rest)[1])}. "
    totals = "; ".join(f"{size(sent)} over {axes}" for axes, sent in plan.sent.items())
    header = "kind", "axes", "phase", "runs", "sent", "at"
    title = "Collectives, for one device in one step"
    return Section(title, header, "<<<>><", rows, f"{note}In all: {totals}.")


def _gathered(plan: PlanFigures) -> Section:
    return _transfers(plan, "Sharded weights that are gathered for use", plan.gathered)


def _moved(plan: PlanFigures) -> Iterator[Section]:
    for reason, sentence in _REASONS.items():
        moved = [transfer for transfer in plan.moved if transfer.reason == reason]
        yield _transfers(plan, f"{sentence} in every step", moved)


def _unruled(plan: PlanFigures) -> Section:
    title = "Primitives without a sharding rule run on gathered operands; see register_rule"
    rows = [[each.primitive, _line(each.where)] for each in plan.unruled]
    return Section(title, ("primitive", "at"), "<<", rows)


def _assumptions(plan: PlanFigures) -> Section:
    rows = [[each.op, each.counted_as, _line(each.where)] for each in plan.assumptions]
    return Section("What the estimates assume", ("op", "counts as", "at"), "<<<", rows)


def _transfers(plan: PlanFigures, title: str, transfers: Sequence[Transfer]) -> Section:
    groups: dict[str, list[Transfer]] = defaultdict(list)
    for transfer in transfers:
        groups[joined_axes(transfer.axes, plan.mesh)].append(transfer)
    rows = []
    for axes, group in groups.items():
        if axes:
            rows.append([axes, size(sum(each.sent for each in group)), short(paths_in(group))])
    return Section(title, ("axes", "sent", "weights"), "<><", rows)


def _line(where: str) -> str:
    """The user's line, without its folder."""
    place, separator, function = where.partition(", in ")
    return os.path.basename(place) + separator + function.rpartition("<locals>.")[2]
