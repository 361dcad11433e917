"""Finds what takes much of a step's time and could be avoided."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from jaxpipe.ir.layout import Axes, ways
from jaxpipe.ir.loop import Pipeline
from jaxpipe.ir.program import Op
from jaxpipe.passes.compilation import Compilation
from jaxpipe.report.figures import Avoidable, Transfer
from jaxpipe.report.names import short
from jaxpipe.report.timing import TimedStep
from jaxpipe.schedules import simulate
from jaxpipe.target.links import Links
from jaxpipe.target.timer import Charge, total

_WORTH_FLAGGING = 0.05

_MOVED = {
    "dealt": "Cut the stack evenly. With several chunks on a rank, store it as "
    "[chunks, layers / chunks, ...].",
    "tied": "Untie them.",
    "on another rank": "Use the cut of the step that placed them.",
}
"""The way out for each reason to move weights between ranks that has one."""


@dataclass(frozen=True)
class Adviser:
    """Each private method that yields finds one kind of cost, with `share` still in seconds.

    Attributes:
      transfers: For the weights that travel, the seconds that they would take if none were hidden.
      paths: The path of each weight, by its position among the step's inputs.
      spare: The bytes that a device has to spare, or None if the hardware is unknown.
    """

    compilation: Compilation
    timed: TimedStep
    transfers: Mapping[Transfer, float]
    paths: Mapping[int, str]
    spare: float | None

    def advise(self) -> tuple[Avoidable, ...]:
        """The costs of over 5% of the step, the largest first."""
        seconds = self.timed.seconds
        found = [
            replace(each, share=each.share / seconds)
            for each in (
                *self._idle_ranks(),
                *self._travelling_weights(),
                *self._gathered_activations(),
                *self._slow_links(),
                *self._repeated_work(),
                *self._recomputation(),
                *self._flattening(),
            )
            if each.share > _WORTH_FLAGGING * seconds
        ]
        return tuple(sorted(found, key=lambda each: -each.share))

    @cached_property
    def _charges(self) -> list[Charge]:
        return [*self.timed.model_charges, *self.timed.optimizer]

    def _where(self, test: Callable[[Charge], object]) -> list[Charge]:
        return list(filter(test, self._charges))

    def _idle_ranks(self) -> Iterator[Avoidable]:
        for loop in self.timed.loops:
            if not (isinstance(loop.op, Pipeline) and (costs := loop.costs)):
                continue
            means = {
                kind: (statistics.fmean(times),) * len(times)
                for kind in ("forward", "backward", "weight", "whole")
                if (times := getattr(costs, kind))
            }
            even = simulate(loop.op.table, replace(costs, **means))  # type: ignore[arg-type]
            where = loop.op.tag.where
            yield Avoidable(
                loop.seconds - even.duration,
                "ranks wait for the slowest chunk",
                "Try another cut or another number of chunks, or split the largest layer further.",
                where,
            )
            waiting = sum(end - start for start, end in even.waits)
            rows = [value.shape[0] for value in loop.op.sliced_inputs if value.ndim]
            ways_out = ["more micro-batches"] * (min(rows, default=1) > 1)
            ways_out += ["several chunks on each rank"] * (len(costs.forward) == len(even.idle))
            if ways_out:
                bubble = statistics.fmean(even.idle) - waiting
                remedy = f"Use {', or '.join(ways_out)}."
                yield Avoidable(bubble, "the pipeline fills and drains", remedy, where)
            if loop.op.table.period == 1 and costs.overlaps:
                remedy = 'Under "eager_1f1b" or "interleaved" they travel beside the jobs.'
                yield Avoidable(loop.waiting, "jobs wait for hand-offs", remedy, where)

    def _travelling_weights(self) -> Iterator[Avoidable]:
        """Their gradients travel back the same way, which takes about as long again."""
        groups: dict[tuple[str, Axes], list[Transfer]] = defaultdict(list)
        for transfer in self.transfers:
            groups[transfer.reason, self._links.named(transfer.axes)].append(transfer)
        for (reason, axes), group in groups.items():
            weights = [path for transfer in group for path in transfer.weights]
            remedy = (
                self._instead_of_gathers(weights, axes)
                if reason == "sharded"
                else _MOVED.get(reason)
            )
            if remedy:
                verb = "are gathered over" if reason == "sharded" else "move over"
                exposed = total(self._where(lambda charge: charge.axes == axes))  # noqa: B023
                seconds = min(2 * sum(map(self.transfers.__getitem__, group)), exposed)
                yield Avoidable(seconds, f"{short(weights)} {verb} {','.join(axes)}", remedy, "")

    def _instead_of_gathers(self, weights: Sequence[str], axes: Axes) -> str | None:
        """FSDP that the specs ask for can be avoided only if there is room for whole weights."""
        compilation = self.compilation
        leaves = [i for i, path in self.paths.items() if path in weights]
        if compilation.options.zero_axis in axes and any(
            t.reason == "dealt" for t in self.transfers
        ):
            return (
                f"ZeRO gathers a stack in every job if that moves between ranks. {_MOVED['dealt']}"
            )
        asked = [compilation.requested_inputs[i] for i in leaves]
        if not all(layout and set(axes) <= set(layout.sharded) for layout in asked):
            return "Their specs don't ask for that. Pin their layout with in_specs or shard."
        held = sum(compilation.history["partition"].inputs[i].nbytes for i in leaves)
        if self.spare is None or 2 * held * (ways(axes, self._links.sizes) - 1) > self.spare:
            return None
        return "They would fit whole. Shard only the optimizer's state, with zero_axis."

    def _gathered_activations(self) -> Iterator[Avoidable]:
        """A gather with its reduce-scatter, as in sequence parallelism, is only an all-reduce."""
        in_model = self.timed.model_charges
        for axes in dict.fromkeys(charge.axes for charge in in_model if charge.axes):
            over = [charge for charge in in_model if charge.axes == axes]
            gathers = [charge for charge in over if charge.op.name == "all_gather"]
            scatters = total([charge for charge in over if "scatter" in charge.op.name])
            weights = sum(
                time for t, time in self.transfers.items() if self._links.named(t.axes) == axes
            )
            yield _avoidable(
                gathers,
                f"activations are gathered over {','.join(axes)}",
                "An op there can't be split that way. Use another layout, or give it a rule.",
                less=scatters + weights,
            )

    def _slow_links(self) -> Iterator[Avoidable]:
        """Collectives in jobs belong within a node, where they fit."""
        links, in_jobs = self._links, [x for loop in self.timed.loops for x in loop.charges]
        for axes in dict.fromkeys(charge.axes for charge in in_jobs if charge.op.name == "psum"):
            if axes and links.nodes_spanned(axes) > 1:
                yield _avoidable(
                    [charge for charge in in_jobs if charge.axes == axes],
                    f"every job has collectives over {','.join(axes)} that cross nodes",
                    f"Make that the mesh's last axis, with at most {links.hardware.node_size} "
                    "devices.",
                )

    def _repeated_work(self) -> Iterator[Avoidable]:
        target, groups = self.compilation.target, defaultdict(list)
        unruled = {op.name for op in self.compilation.unruled}
        for charge in self._where(
            lambda x: not x.axes and (x.op.is_expensive or x.op.name in unruled)
        ):
            layouts = [value.layout for value in (*charge.op.inputs, *charge.op.outputs)]
            if all(layouts):
                used = {target.pipe_axis, *(a for x in layouts if x for a in x.sharded)}
                groups[self._links.named(tuple(target.sizes.keys() - used))].append(charge)
        for axes, charges in groups.items():
            yield _avoidable(
                charges,
                f"the devices along {','.join(axes)} all do the same work",
                "Split the weights or the activations there over those devices.",
                less=total(charges) / ways(axes, target.sizes),
            )

    def _recomputation(self) -> Iterator[Avoidable]:
        """It could be avoided if the results of the repeated kernels would fit in memory."""
        needed = 0.0
        for loop in self.timed.loops:
            made = sum(
                x.runs * _made(x.op) for each in loop.tasks.values() for x in each if x.recomputed
            )
            held = (
                max(loop.timeline.peak_activations) / len(loop.timeline.idle)
                if loop.timeline
                else 1
            )
            needed = max(needed, made * held)
        needed += sum(x.runs * _made(x.op) for x in self.timed.model if x.recomputed)
        if self.spare is not None and needed < self.spare:
            yield _avoidable(
                self._where(lambda charge: charge.recomputed),
                "activations are computed again",
                "There is room to keep them: turn remat or jax.checkpoint off.",
            )

    def _flattening(self) -> Iterator[Avoidable]:
        yield _avoidable(
            self._where(lambda charge: charge.op.name == "reorder"),
            "arrays are copied to and from the flattened buffers of unlike ranks",
            "Cut the model so that the ranks have like weights.",
        )

    @property
    def _links(self) -> Links:
        return self.compilation.target.timer.links


def _made(op: Op) -> int:
    return sum(value.nbytes for value in op.outputs)


def _avoidable(charges: Sequence[Charge], what: str, remedy: str, less: float = 0.0) -> Avoidable:
    """The time of `charges`, less what would remain of it, at the line of the longest."""
    longest = max(charges, key=lambda charge: charge.seconds, default=None)
    return Avoidable(total(charges) - less, what, remedy, longest.op.tag.where if longest else "")
