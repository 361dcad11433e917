"""Finds what takes much of a step's time and could be avoided."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from jaxpipe.ir.layout import Axes, ways
from jaxpipe.ir.loop import Loop, Pipeline
from jaxpipe.ir.ops import Barrier, Collective
from jaxpipe.ir.program import Program
from jaxpipe.ir.scopes import declared_kernel
from jaxpipe.ir.sub_axes import whole_axes
from jaxpipe.ir.traits import Trait
from jaxpipe.partitioner.hoisting import Hoisting
from jaxpipe.passes.compilation import Compilation
from jaxpipe.report.figures import Avoidable, Transfer, paths_in
from jaxpipe.report.names import short
from jaxpipe.report.repeats import REMEDY, WORTH_FLAGGING, find_repeats
from jaxpipe.report.timing import TimedStep
from jaxpipe.schedules import Costs, simulate
from jaxpipe.target.links import Links
from jaxpipe.target.timer import Timing, total

_COPIES = 3
"""A whole weight takes room for itself and its accumulator, and for 16-bit copies of both."""

_MOVED = {
    "dealt": "Cut the stack evenly. With several chunks on a rank, store it as "
    "[chunks, layers / chunks, ...].",
    "tied": "Use span=True, or untie them.",
    "on another rank": "Use the cut of the step that placed them.",
}
"""The way out for each reason to move weights between ranks that has one."""


@dataclass(frozen=True)
class Adviser:
    """Each method that yields finds one kind of cost. It gives seconds in place of a `share`.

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
        costs = itertools.chain(
            self._idle_ranks(),
            self._travelling_weights(),
            self._gathered_activations(),
            self._slow_links(),
            self._repeated_work(),
            self._recomputation(),
            self._flattening(),
        )
        large = [each for each in costs if each.share > WORTH_FLAGGING * seconds]
        found = [replace(each, share=each.share / seconds) for each in large]
        return tuple(sorted(found, key=lambda each: -each.share))

    @cached_property
    def _timings(self) -> list[Timing]:
        return [*self.timed.model_timings, *self.timed.optimizer]

    def _idle_ranks(self) -> Iterator[Avoidable]:
        for loop in self.timed.loops:
            if not (isinstance(loop.op, Pipeline) and (costs := loop.costs)):
                continue
            table, where, even = loop.op.table, loop.op.tag.where, _evened(loop.op, costs)
            yield Avoidable(
                loop.seconds - simulate(table, even).duration,
                "ranks wait for the slowest chunk",
                "Use another number of ranks or chunks, or split the heaviest layer further."
                if self.compilation.options.cut == "auto"
                else 'Try cut="auto", or another number of ranks or chunks.',
                where,
            )
            ways_out = []
            if all(value.shape[0] > 1 for value in loop.op.sliced_inputs if value.ndim):
                ways_out.append("more micro-batches")
            if len(table.placement) - len(loop.op.spanning) == table.ranks:
                ways_out.append("several chunks on each rank")
            if ways_out:
                bubble = statistics.fmean(simulate(table, replace(even, tick=0, hand_off=0)).idle)
                remedy = f"Use {', or '.join(ways_out)}."
                yield Avoidable(bubble, "the pipeline fills and drains", remedy, where)
            if table.period == 1 and self.compilation.target.platform.overlaps_hand_offs:
                remedy = (
                    'Under "eager_1f1b", "interleaved" or "zb_eager" they travel beside the jobs.'
                )
                yield Avoidable(loop.waiting, "jobs wait for hand-offs", remedy, where)

    def _travelling_weights(self) -> Iterator[Avoidable]:
        """Their gradients travel back the same way, which takes about as long again."""
        groups: dict[tuple[str, Axes], list[Transfer]] = defaultdict(list)
        for transfer in self.transfers:
            groups[transfer.reason, self._links.named(transfer.axes)].append(transfer)
        for (reason, axes), group in groups.items():
            weights = paths_in(group)
            verb, remedy = "move", _MOVED.get(reason)
            if reason == "sharded":
                verb, remedy = "are gathered", self._instead_of_gathers(weights, axes)
            if remedy:
                exposed = total([timing for timing in self._timings if timing.axes == axes])
                seconds = min(2 * sum(self.transfers[each] for each in group), exposed)
                what = f"{short(weights)} {verb} over {','.join(axes)}"
                yield Avoidable(seconds, what, remedy, "")

    def _instead_of_gathers(self, weights: Sequence[str], axes: Axes) -> str | None:
        """FSDP that the specs ask for can be avoided only if there is room for whole weights."""
        compilation = self.compilation
        leaves = [i for i, path in self.paths.items() if path in weights]
        options = compilation.options
        if set(axes) <= set(options.zero_axes) - set(options.fsdp_axes):
            return None
        if set(axes) <= set(options.fsdp_axes) and compilation.hoisting is Hoisting.ALL:
            return None  # They are gathered once in a step, as they would be under ZeRO.
        asked = [compilation.requested_inputs[i] for i in leaves]
        unasked = set(axes) - set(options.fsdp_axes)
        if unasked and not all(layout and unasked <= set(layout.sharded) for layout in asked):
            return "Their specs don't ask for that. Pin their layout with in_specs or shard."
        held = sum(compilation.history["partition"].inputs[i].nbytes for i in leaves)
        more = _COPIES * held * (ways(axes, self._links.sizes) - 1)
        if self.spare is None or more > self.spare:
            return None
        return "They should fit whole. Shard only the optimizer's state, with zero_axis."

    def _gathered_activations(self) -> Iterator[Avoidable]:
        """A gather with its reduce-scatter, as in sequence parallelism, is only an all-reduce."""
        in_model = self.timed.model_timings
        for axes in dict.fromkeys(timing.axes for timing in in_model if timing.axes):
            over = [timing for timing in in_model if timing.axes == axes]
            gathers = [timing for timing in over if timing.op.name == "all_gather"]
            scatters = total([timing for timing in over if "scatter" in timing.op.name])
            weights = sum(
                time for t, time in self.transfers.items() if self._links.named(t.axes) == axes
            )
            yield _avoidable(
                gathers,
                f"activations or inputs are gathered over {','.join(axes)}",
                "The op there needs them whole. Split another dimension, or give the op a rule.",
                less=scatters + weights,
            )

    def _slow_links(self) -> Iterator[Avoidable]:
        """The model's own all-reduces, as in tensor parallelism, belong within a node."""
        links = self._links
        sums = [timing for timing in self.timed.model_timings if timing.op.name == "psum"]
        for axes in dict.fromkeys(timing.axes for timing in sums):
            if links.nodes_spanned(axes) > 1 and self.compilation.target.pipe_axis not in axes:
                yield _avoidable(
                    [timing for timing in sums if timing.axes == axes],
                    f"the model's all-reduces over {','.join(axes)} cross nodes",
                    f"Make that the mesh's last axis, with at most {links.hardware.node_size} "
                    "devices.",
                )

    def _repeated_work(self) -> Iterator[Avoidable]:
        target, groups = self.compilation.target, defaultdict(list)
        unruled = {op.name for op in self.compilation.unruled}
        for timing in self._timings:
            layouts = [value.layout for value in (*timing.op.inputs, *timing.op.outputs)]
            is_heavy = timing.op.is_expensive or timing.op.name in unruled
            if is_heavy and all(layouts):
                unused = target.sizes.keys() - {target.pipe_axis}
                for layout in filter(None, layouts):
                    unused.difference_update(whole_axes(layout.sharded))
                groups[self._links.named(tuple(unused))].append(timing)
        found = {}
        for axes, timings in groups.items():
            found[axes] = _avoidable(
                timings,
                f"the devices along {','.join(axes)} all do the same work",
                "Split the weights or the activations there over those devices.",
                less=total(timings) / ways(axes, target.sizes),
            )
        # Heavy ops after a gather are found both ways.
        for each in find_repeats(self.compilation):
            if each.axes not in found or found[each.axes].share <= each.seconds:
                found[each.axes] = Avoidable(each.seconds, each.what, REMEDY, each.where)
        yield from found.values()

    def _recomputation(self) -> Iterator[Avoidable]:
        """It could be avoided if all that a backward pass reads of it would fit in memory."""
        is_shrunk = self.compilation.target.platform.adds_in_products
        residual_bytes = partial(_residual_bytes, is_shrunk=is_shrunk)
        needed = residual_bytes(self.compilation.program)
        for loop in self.timed.loops:
            peaks = loop.timeline.peak_activations if loop.timeline else (1,)
            needed = max(needed, residual_bytes(loop.op.body) / len(peaks) * max(peaks))
        if self.spare is not None and needed < self.spare:
            yield _avoidable(
                [timing for timing in self._timings if timing.recomputed and not timing.axes],
                "activations are computed again",
                "There should be room to keep them: turn remat or jax.checkpoint off.",
            )

    def _flattening(self) -> Iterator[Avoidable]:
        yield _avoidable(
            [timing for timing in self._timings if timing.op.name == "reorder"],
            "arrays are copied to and from the flattened buffers of unlike ranks",
            "They are flattened to fit in memory. Use span=True, or give the ranks like weights.",
        )

    @property
    def _links(self) -> Links:
        return self.compilation.target.timer.links


def _evened(loop: Loop, costs: Costs) -> Costs:
    """`costs`, if all chunks but the spanning ones took equally long."""

    def even(times: Sequence[float]) -> tuple[float, ...]:
        mean = statistics.fmean(x for i, x in enumerate(times) if i not in loop.spanning)
        return tuple(x if i in loop.spanning else mean for i, x in enumerate(times))

    return costs.mapped(even)


def _residual_bytes(program: Program, is_shrunk: bool) -> float:
    """The bytes that the rematerialized ops of `program` make for other ops, outside any `Loop`.

    If the residuals would be shrunk, cheap ops run again anyway, from the other ops' results.
    """
    found = 0.0
    for op in program.ops:
        if isinstance(op, Loop) or declared_kernel(op.tag.scope):
            continue
        if not op.tag.rematerialized:
            found += op.trips * sum(_residual_bytes(body, is_shrunk) for body in op.bodies)
            continue
        if is_shrunk:
            is_saved = not (op.has(Trait.RECOMPUTABLE) or isinstance(op, Barrier | Collective))
            found += is_saved * sum(value.nbytes for value in op.outputs)
            continue
        for value in op.outputs:
            if not all(reader.tag.rematerialized for reader in program.consumers[value]):
                found += value.nbytes
    return found


def _avoidable(timings: Sequence[Timing], what: str, remedy: str, less: float = 0.0) -> Avoidable:
    """The time of `timings`, less what would remain of it, at the line of the longest."""
    longest = max(timings, key=lambda timing: timing.seconds, default=None)
    return Avoidable(total(timings) - less, what, remedy, longest.op.tag.where if longest else "")
