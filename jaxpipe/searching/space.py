"""The settings that a step could run in."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple, cast

from jax.sharding import PartitionSpec

from jaxpipe import schedules
from jaxpipe.errors import JaxpipeError
from jaxpipe.frontend.options import Remat, Span
from jaxpipe.frontend.requests import stated_specs
from jaxpipe.frontend.specs import axes_named
from jaxpipe.ir import compat
from jaxpipe.ir.layout import Axes, Sizes, entry_axes, ways
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.program import Role, Value
from jaxpipe.ir.weights import forms_of_weights, runs_layers
from jaxpipe.passes import segment_shares
from jaxpipe.passes.batch import batch_inputs, likeliest_batch, state_arguments
from jaxpipe.passes.compilation import Compilation
from jaxpipe.report import names
from jaxpipe.schedules import Schedule
from jaxpipe.searching.planner import Planner
from jaxpipe.searching.request import SAVE_PRODUCTS, Setting
from jaxpipe.trees import divisors

_MOST_CHUNKS, _MOST_EVEN_CHUNKS = 8, 16
"""On each rank. Past the first number, only those are tried that divide the layers evenly."""


class _Pipelining(NamedTuple):
    schedule: str | Schedule
    chunks: int | None
    span: Span
    remat: Remat


class Space:
    """What the trace pass tells of a step, and the settings that follow from it.

    Attributes:
      rows: The number in the batch.
      row_axes: The axes that split them.
      batch_axes: Those that split the batch in any dimension, and so could split the state too.
      state_axes: Those that the specs of other arguments name.
      axes: All axes, with those last that need the fastest links.
      own_microbatches: Their number, if the step makes its own loop.
      segments: The model's segments, or None if the step can't have a loop.
      layers: How many equal layers `remat` would act on one by one.
      obstacle: The error that keeps the step from having several micro-batches, if any does.
    """

    def __init__(self, planner: Planner) -> None:
        self.planner, self.request = planner, planner.request
        own = _main_loop(planner.loops)
        self.own_microbatches = own.microbatches if own else None
        traced, self.obstacle = self._with_loop()
        loops = traced.program.find(Loop)
        loop = _main_loop(loops)
        self.trains = bool(loop.trained if loop else traced.successors)
        self.rows, self.row_axes, self.batch_axes, self.state_axes = _batch(traced, loop)
        pipe = [axis for axis in self.request.axes if axis == self.request.pipe_axis]
        self.axes = tuple(dict.fromkeys((*pipe, *self.batch_axes, *self.request.axes)))
        of_loops = {each: segment_shares(traced, each) for each in loops}
        self.segments = of_loops[loop] if loop else None
        self.layers = _layers(loop) if loop else 0
        # Ranks need a segment of every loop. One rank takes any loop whole.
        self._most_chunks = max(self.segments.most_chunks, 1) if self.segments else 1
        self._most_in_all = max(min((x.most_chunks for x in of_loops.values()), default=1), 1)
        self._pipelines = cache(self._pipelines_on)
        self._conflicts: list[JaxpipeError | None] = []

    def _with_loop(self) -> tuple[Compilation, str]:
        """The step after the trace pass, with a loop if it can have one, and the `obstacle`."""
        planner, fixed = self.planner, self.request.fixed

        def traced(count: int | None) -> Compilation:
            return planner.compile(planner.neutral(planner.smallest, count), until="trace")[0]

        if "microbatches" in fixed or self.own_microbatches:
            if fixed.get("split_argnums") is not None and not fixed.get("microbatches"):
                raise JaxpipeError("This step gets no microbatches. Leave split_argnums out.")
            return traced(fixed.get("microbatches")), ""
        whole, obstacle = traced(None), ""
        # Which array has the rows isn't known yet, and so neither is a count that divides them.
        lengths = {n for value in whole.program.inputs for n in value.shape[:2] if n > 1}
        for count in sorted({divisors(n)[1] for n in lengths}):
            try:
                return traced(count), ""
            except JaxpipeError as error:
                if error.where:  # The count divides the rows, but they interact.
                    obstacle = str(error)
                    break
        try:
            return traced(1), obstacle
        except JaxpipeError as error:
            return whole, obstacle or str(error)

    def settings(self, devices: int, *, only_lean: bool = False) -> Iterator[Setting]:
        """With `only_lean`, just those with a mesh's smallest micro-batches."""
        batchings = [(tuple(sizes.items()), count) for sizes, count in self.batchings(devices)]
        if only_lean:
            batchings = list(dict(batchings).items())  # Each mesh keeps its last, largest count.
        for mesh, count in batchings:
            sizes, has_loop = dict(mesh), bool(count or self.own_microbatches)
            pipelines = self._pipelines(sizes.get(self.request.pipe_axis, 1), has_loop)
            shardings = self._shardings(sizes) if pipelines else ()
            for pipeline, sharding in itertools.product(pipelines, shardings):
                yield Setting(mesh, count, *pipeline, *sharding)

    def batchings(self, devices: int) -> list[tuple[dict[str, int], int | None]]:
        """Each mesh with each number of micro-batches whose rows its axes divide.

        A mesh that has no such number gets padded rows. Only if no mesh has a row for each device
        may devices go without.
        """
        found, wasteful = [], []
        for sizes in self.meshes(devices):
            rows = {count: self.local_rows(sizes, count) for count in self.counts(sizes)}
            even = [count for count, n in rows.items() if n.is_integer()]
            padded = [count for count, n in rows.items() if n > 1]
            found += [(sizes, count) for count in even or padded]
            wasteful += [(sizes, count) for count in list(rows)[:1]]
        return found or wasteful

    def meshes(self, devices: int) -> Iterator[dict[str, int]]:
        for factors in _factorizations(devices, len(self.axes)):
            sizes = dict(zip(self.axes, factors, strict=True))
            is_allowed = all(sizes[axis] in each for axis, each in self.request.sizes.items())
            if is_allowed and sizes.get(self.request.pipe_axis, 1) <= self._most_in_all:
                yield sizes

    def local_rows(self, sizes: Sizes, microbatches: int | None) -> float:
        """The rows of one micro-batch on one device."""
        count = microbatches or self.own_microbatches or 1
        return self.rows / (count * ways(self.row_axes, sizes))

    def counts(self, sizes: Sizes) -> Sequence[int | None]:
        """The values of `microbatches` to try on a mesh."""
        fixed = self.request.fixed
        if "microbatches" in fixed or self.own_microbatches or not self.segments:
            return [fixed.get("microbatches")]
        if isinstance(fixed.get("schedule"), Schedule):
            return [fixed["schedule"].microbatches]
        counts = [1] if self.obstacle else divisors(self.rows)
        # Without a loop, there would be nothing to cut, and only layers to rematerialize.
        needs_loop = (fixed.get("remat") and not self.layers) or (fixed.get("chunks") or 1) > 1
        is_flat = sizes.get(self.request.pipe_axis, 1) == 1
        return [None, *counts] if is_flat and not needs_loop else counts

    def why_empty(self) -> JaxpipeError:
        """The error for a space without a setting."""
        if self._conflicts and all(self._conflicts):
            return cast(JaxpipeError, self._conflicts[0])
        request, segments = self.request, self.segments
        limits = [f"{axis} may be {sorted(each)}" for axis, each in request.sizes.items()]
        if segments:
            limits.append(f"the model has {names.count(self._most_in_all, 'segment')}")
        given = [name for name in ("schedule", "chunks", "cut") if name in request.fixed]
        limits += [f"you fixed {' and '.join(given)}"] if given else []
        devices, reasons = names.count(request.devices, "device"), "; ".join(limits)
        return JaxpipeError(
            f"No mesh of {devices} with the axes {self.axes} suits this step: "
            f"{reasons or 'it has no pipeline'}. Fix less, or name another axis in in_specs, such "
            f'as P("data") for the batch. {self.obstacle}'.rstrip()
        )

    def _choices(self, name: str, *choices: Any) -> Sequence[Any]:
        return [self.request.fixed[name]] if name in self.request.fixed else choices

    def _pipelines_on(self, ranks: int, has_loop: bool) -> list[_Pipelining]:
        """On one rank, chunks only say what to rematerialize together, if layers don't say that."""
        segments, fixed = self.segments, self.request.fixed
        most = min(_MOST_CHUNKS, self._most_chunks // ranks) if has_loop else 1
        most = max(most, 2) if "schedule" in fixed else most  # A V shape takes no other number.
        spans = (False, True) if ranks > 1 and segments and segments.has_ends else (False,)
        may_remat = self.trains and (has_loop or self.layers)
        remats = (False, SAVE_PRODUCTS, True) if may_remat else (False,)
        found: list[_Pipelining] = []
        counts = list(range(1, most + 1))
        if most == _MOST_CHUNKS and ranks > 1 and self.layers:
            more = range(most + 1, _MOST_EVEN_CHUNKS + 1)
            counts += [count for count in more if self.layers % (ranks * count) == 0]
        for chunks in self._choices("chunks", *counts):
            named = schedules.contenders(ranks, chunks or 1, v_shapes=True)
            named = named if ranks > 1 and self.trains else ["auto"]
            for schedule in self._choices("schedule", *named):
                if self._is_valid(ranks, schedule, chunks):
                    each = self._choices("span", *spans), self._choices("remat", *remats)
                    found += (_Pipelining(schedule, chunks, *x) for x in itertools.product(*each))
        if ranks == 1 and not fixed.keys() & {"chunks", "schedule", "cut"}:
            useful = [x for x in found if (x.chunks != 1) == bool(x.remat and not self.layers)]
            return useful or found
        return found

    def _is_valid(self, ranks: int, schedule: str | Schedule, chunks: int | None) -> bool:
        """Whether these suit each other, and the caller's `cut`."""
        sizes = {axis: ranks if axis == self.request.pipe_axis else 1 for axis in self.axes}
        try:
            placement = self.request.options(sizes, schedule=schedule, chunks=chunks).placement
        except JaxpipeError as error:
            self._conflicts.append(error)
            return False
        self._conflicts.append(None)
        return ranks == 1 or len(placement) <= self._most_in_all

    def _shardings(self, sizes: Sizes) -> list[tuple[Any, Any, Any]]:
        """Each `zero_axis`, `fsdp_axis` and `fsdp_gather`, from the least splitting to the most."""
        axes = tuple(axis for axis in self.batch_axes if sizes[axis] > 1 and self.trains)
        split = [None, axes[0] if len(axes) == 1 else axes] if axes else [None]
        found = []
        for fsdp in self._choices("fsdp_axis", *split):
            is_split = ways(entry_axes(fsdp), sizes) > 1  # FSDP implies ZeRO.
            zeros = self._choices("zero_axis", *([None] if is_split else split))
            gathers = self._choices("fsdp_gather", *(["step", "job"] if is_split else ["auto"]))
            found += [(zero, fsdp, gather) for zero in zeros for gather in gathers]
        return found


def _main_loop(loops: Sequence[Loop]) -> Loop | None:
    """The first that takes a gradient, or else the first."""
    return max(loops, key=lambda loop: bool(loop.trained), default=None)


def _layers(loop: Loop) -> int:
    weights = forms_of_weights(loop.body, loop.shared_inputs)
    forward = [op for op in loop.body.ops if op.tag.role is not Role.BACKWARD]
    return sum(op.trips for op in forward if runs_layers(op, weights))


def _batch(traced: Compilation, loop: Loop | None) -> tuple[int, Axes, Axes, Axes]:
    """The `rows`, `row_axes`, `batch_axes` and `state_axes` of a `Space`."""
    program = traced.program
    specs = dict(zip(program.inputs, stated_specs(traced.call, traced.options), strict=True))
    batch = batch_inputs(traced) if loop else _guessed_batch(traced)
    others = axes_named([spec for value, spec in specs.items() if value not in batch])
    if not batch:
        return loop.microbatches if loop else 1, (), (), others
    first = max(batch, key=lambda value: (bool(axes_named(specs[value])), value.size))
    dim = traced.batch.get(first, 0)
    entries = compat.spec_entries(specs[first] or PartitionSpec())
    named = axes_named([specs[value] for value in batch])
    axes = tuple(axis for axis in named if axis != traced.options.pipe_axis)
    on_rows = entry_axes(entries[dim]) if dim < len(entries) else ()
    return first.shape[dim], tuple(axis for axis in axes if axis in on_rows), axes, others


def _guessed_batch(traced: Compilation) -> list[Value]:
    """Without a loop, it is an argument that has a spec and isn't state."""
    leaves, specs = traced.traced.leaves, stated_specs(traced.call, traced.options)
    split = {leaf.argument for leaf, spec in zip(leaves, specs, strict=True) if axes_named(spec)}
    batch = likeliest_batch(traced, split - state_arguments(traced))
    return [value for value in batch if value.ndim]


def _factorizations(number: int, count: int) -> Iterator[tuple[int, ...]]:
    if count == 0:
        if number == 1:
            yield ()
        return
    for first in divisors(number):
        yield from ((first, *rest) for rest in _factorizations(number // first, count - 1))
