"""Finds where layouts conflict, and what the solver may change to settle that.

Seconds alone would have each device run all of a small model. They would also gather every weight
of a tensor-parallel one before the loop, and spend any memory to save a collective. So the solver
stays within what the user's specs imply:

- An axis splits the same products as it did after propagation, if perhaps along other dimensions.
- What is stored stays split by its axes: results, stacks, stashes and the weights that a loop
  reads. Only a weight that had to be gathered anyway may be gathered early, as `Hoisting` allows.
- A product that gathers a weight along the batch's axes is no conflict. Specs ask for FSDP so. Nor
  is the gather of a bias, since nothing smaller could move. That of experts' weights is one, since
  the tokens could go to them.
- With a micro-batch loop, specs name a kind of parallelism, and FSDP's products stay as they are.
  Only what is connected to a conflict changes, so an all-reduce elsewhere stays one.
"""

from collections.abc import Collection, Iterator, Set
from functools import cached_property
from typing import NamedTuple

from jaxpipe.ir.analysis import DisjointSets
from jaxpipe.ir.control import stacked_results, uncarried_operands
from jaxpipe.ir.layout import Axes
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import Constraint, Iteration, Scan
from jaxpipe.ir.program import Op, Value
from jaxpipe.partitioner.forecast import Forecast, Site
from jaxpipe.partitioner.hoisting import Hoisting, hoistable
from jaxpipe.partitioner.inferred import Requests
from jaxpipe.partitioner.scope import job_of

GATHERS = "all_gather", "all_to_all"
"""The moves that can be a conflict: those that take an axis off a dimension."""


class Freedom(NamedTuple):
    """What the solver may change along one axis, or along several that move as one.

    Attributes:
      starts: The sites from which a change may spread.
      moved: Likewise the values: those that conflicts move, or that a loop moves in every step.
      free: The values whose layouts it chooses.
      stored: The values that would take more memory without the axis.
      gatherable: Those that may lose it all the same.
      fsdp_weights: The weights that each reader gathers for itself.
      pinned: The sites that keep their split.
    """

    starts: Collection[Site]
    moved: Set[Value]
    free: Set[Value]
    stored: Set[Value]
    gatherable: Set[Value]
    fsdp_weights: Set[Value]
    pinned: Collection[Site]


class Conflicts:
    """Answers for the layouts that `forecast` has at the time."""

    def __init__(self, forecast: Forecast, requests: Requests) -> None:
        self._forecast, self._requests = forecast, requests
        self._known_rows: dict[Axes, set[Value]] = {}

    def freedom(self, axes: Axes) -> Freedom | None:
        """What is worth choosing anew along `axes`, or None if nothing is.

        If only FSDP's weights move, all that is left to choose is whether they move inside a loop.
        """
        forecast, wanted = self._forecast, set(axes)
        is_batch_axis = not wanted.isdisjoint(forecast.inferred.batch_axes)
        gathers, scattered = [], set()
        for site in forecast.sites:
            for value, move in site.moves:
                if move.kind in GATHERS and wanted.issubset(move.axes):
                    gathers.append((site, value))
                elif move.kind == "psum_scatter" and wanted.issubset(move.axes):
                    scattered.add(value)
        if not (gathers or scattered):
            return None

        weights = self._split_weights(axes)
        conflicts = [(x, v) for x, v in gathers if not self._is_expected(x, v, axes, weights)]
        invariants = scattered.union(value for _, value in gathers) & self._loop_invariants
        if not (conflicts or invariants):
            return None
        early = set(invariants)
        if is_batch_axis:  # A product may gather its operands to spare a gradient's reduce-scatter.
            early.update(site.results[0] for site, _ in gathers if site.is_product)
        allowed = hoistable(forecast.program, self._requests.hoisting, is_batch_axis)
        free = forecast.held if conflicts else self._loop_invariants
        starts, pinned = set(forecast.sites), set[Site]()
        if forecast.loop_bodies or not conflicts:
            starts = {site for site, _ in conflicts}
            pinned = {site for site, _ in gathers if site.is_product and site not in starts}
        return Freedom(
            starts=starts,
            moved=invariants.union(value for _, value in conflicts),
            free={value for value in free if value.ndim} - self.fixed,
            stored=self._stored | weights if is_batch_axis else self._stored,
            gatherable=self._connected(early & allowed, allowed),
            fsdp_weights=weights if is_batch_axis else set(),
            pinned=pinned,
        )

    @cached_property
    def fixed(self) -> set[Value]:
        """The values whose layouts the solver doesn't choose."""
        found = {*self._forecast.program.inputs, *self._forecast.over_ranks}
        for site in self._forecast.sites:
            if site.rule is None or isinstance(site.op, Constraint):
                found.update(site.results)
        return found

    def _split_weights(self, axes: Axes) -> set[Value]:
        """The weights that are stored split by `axes`, and their casts, slices and transposes."""
        forecast, weights = self._forecast, self._forecast.inferred.weights
        found = {v for v in forecast.program.inputs if forecast.splitting(v, axes)} & weights
        for site in forecast.sites:
            if sources := found.intersection(site.operands):
                largest = max(value.size for value in sources)
                found.update(v for v in site.results if v in weights and v.size <= largest)
        return found

    def _is_expected(self, site: Site, value: Value, axes: Axes, weights: Set[Value]) -> bool:
        """Whether nothing else could or should move in place of `value`, which `site` gathers."""
        if isinstance(site.op, Loop) and site.results[0] in site.op.sliced_inputs:
            return True  # A micro-batch is too short for the axis.
        if value not in weights or not site.computes:
            return False
        if site.is_product:
            meets_rows = not self._from_rows(axes).isdisjoint(site.operands)
            return meets_rows and not self._is_split_by_expert(site, value, axes)
        return any(value.size < result.size for result in site.results)  # A scale or a bias.

    def _is_split_by_expert(self, site: Site, weight: Value, axes: Axes) -> bool:
        """Whether `axes` split a dimension of `weight` that all arrays of the product have."""
        if site.rule is None:
            return False
        labels = *site.rule.operands, *site.rule.results
        own, dims = labels[site.operands.index(weight)], self._forecast.held[weight].dims
        split = [factor for factor, held in zip(own, dims, strict=True) if {*held} & {*axes}]
        return any(factor in set(own).intersection(*labels) - {None} for factor in split)

    def _from_rows(self, axes: Axes) -> set[Value]:
        """What is computed from the inputs of the batch whose rows `axes` split."""
        if axes not in self._known_rows:
            held, wanted = self._forecast.held, set(axes)
            found = {v for v in self._requests.batch if v.ndim and wanted & {*held[v].dims[0]}}
            for site in 2 * self._forecast.sites:  # A carry goes back to the start of a body.
                if site.op and not found.isdisjoint(site.operands):
                    found.update(site.results)
            self._known_rows[axes] = found
        return self._known_rows[axes]

    @cached_property
    def _loop_invariants(self) -> set[Value]:
        return hoistable(self._forecast.program, Hoisting.ALL, for_fsdp=False)

    def _connected(self, roots: Collection[Value], among: Set[Value]) -> set[Value]:
        """Those values `among` which a chain of sites joins to one of `roots`."""
        families = DisjointSets()
        for site in self._forecast.sites if roots else ():
            families.join(value for value in site.values if value.ndim and value in among)
        wanted = set(map(families.find, roots))
        return {value for value in among if families.find(value) in wanted}

    @cached_property
    def _stored(self) -> set[Value]:
        """The values that outlast a job, a step of a loop, or the step itself."""
        forecast, requests = self._forecast, self._requests
        found = set(forecast.sum_carries)
        for i, value in enumerate(forecast.program.outputs):
            if value not in requests.given and i not in requests.successors:
                found.add(value)
        for program in forecast.programs:
            for op in program.ops:
                found.update(_stored_by(op))
        for body in forecast.loop_bodies:
            for value, op in body.producers.items():
                if any(job_of(reader.tag) != job_of(op.tag) for reader in body.consumers[value]):
                    found.add(value)
        return found


def _stored_by(op: Op) -> Iterator[Value]:
    if isinstance(op, Loop):
        yield from (*op.stacked_operands, *op.body.inputs, *op.body.outputs)
    elif isinstance(op, Iteration):
        for body in op.bodies:
            yield from uncarried_operands(op, body)
    if isinstance(op, Scan):
        for stack, layer in stacked_results(op).items():
            yield from (stack, layer)
