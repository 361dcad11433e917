"""What a step computes, sends and holds, in a form that scales to any mesh and micro-batch.

The step is compiled on a small mesh in which every axis splits something, for a few sizes of
micro-batch. Each kernel, collective and array there is split by some axes. On another mesh it is
taken to be split by the same ones.

So a matmul that takes 2 ms where `model=2` splits it is noted as 4 ms over `model`, and counts as
0.5 ms on a mesh with `model=8`. Other sizes of micro-batch are interpolated.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxpipe.errors import JaxpipeError
from jaxpipe.ir.invariants import invariant
from jaxpipe.ir.layout import Axes, ways
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import Scan
from jaxpipe.ir.program import Op, Role, Value
from jaxpipe.ir.scopes import declared_kernel
from jaxpipe.ir.sub_axes import whole_axes
from jaxpipe.ir.weights import model_inputs
from jaxpipe.passes.compilation import Compilation
from jaxpipe.report.products import model_flops
from jaxpipe.searching.space import Space
from jaxpipe.target.buffers import one_step
from jaxpipe.target.links import Links
from jaxpipe.target.timer import Timing

_SHARES = math.inf, 0.2, 0.06
"""For each of the three trials, the share of the budget after which it is left out."""

_COMBINED = 2
"""The gradients' reductions are combined into about this many."""

_OF_STATE = "optimizer", "reduction", "weights", "moments", "inputs", "results"
_OF_WEIGHTS = *_OF_STATE, "operands", "casts", "gradients"
"""The `Amounts` that don't grow with a micro-batch."""


class Amounts(NamedTuple):
    """For one device, if its rank had the whole model. Work in a loop is for one micro-batch."""

    # Seconds.
    forward: float
    backward: float
    optimizer: float
    reduction: float  # The collectives outside the loop.
    # Bytes.
    weights: float
    moments: float  # All other state.
    inputs: float  # All other arguments.
    results: float  # Those that get no donated argument's room.
    operands: float  # The weights, as the loop reads them.
    casts: float  # Those of `operands` that are in a narrower type.
    gradients: float
    hand_off: float
    stash: float  # If all layers stashed as much as the first half does.
    products: float  # The part of `stash` that `SAVE_PRODUCTS` keeps.
    head_stash: float  # What the second half stashes beyond the first.
    largest: float  # The largest array in the first half.
    head_largest: float  # And in the second.


class _Term(NamedTuple):
    """A part of one of the `Amounts`, which the axes of `split` divide.

    A collective has a `kind` and `axes`. Its terms are its bytes, and the number of its runs. A
    kernel's are its seconds of work, and the latencies of its runs.
    """

    name: str
    split: Axes
    kind: str = ""
    axes: Axes = ()
    is_runs: bool = False

    @property
    def is_kernel(self) -> bool:
        return self.name in ("forward", "backward") and not self.kind


class _Sample(NamedTuple):
    """The terms before any axis splits them, for this many rows on a device and in all."""

    local_rows: float
    rows: float
    terms: Mapping[_Term, float]


@dataclass(frozen=True)
class Profile:
    """The `trials` of a step, whose model's products have `flops` operations.

    Attributes:
      work: What the quickest trial took of the budget. No plan takes much less.
    """

    space: Space
    trials: Sequence[_Sample]
    flops: float
    work: float

    @staticmethod
    def of(space: Space) -> "Profile":
        budget, trials, flops, errors = space.planner.budget, list[_Sample](), 0.0, []
        work = math.inf
        for (sizes, count), share in zip(_trial_batchings(space), _SHARES, strict=False):
            before = budget.spent
            # Another trial must leave time for itself, and for one plan at least.
            if trials and (before > share * budget.allowed or budget.is_too_late_for(3 * work)):
                break
            try:
                options = space.planner.neutral(sizes, count)
                compilation, _ = space.planner.compile(options, until="unroll")
            except JaxpipeError as error:
                errors.append(error)
                continue
            work = min(work, budget.spent - before)
            rows = space.local_rows(sizes, count)
            terms = _TermReader(compilation, space.row_axes).terms()
            trials.append(_Sample(rows, rows * ways(space.row_axes, sizes), terms))
            flops = model_flops(compilation.history["differentiate"], sizes)
        if not trials:
            raise errors[0]
        return Profile(space, trials, flops, work)

    @cached_property
    def state(self) -> tuple[float, Axes]:
        """The bytes of the weights and the other state, and the axes that only ZeRO splits them by.

        Those are the batch's axes, unless a spec or the model puts them on the state too.
        """
        terms = {x: n for x, n in self.trials[0].terms.items() if x.name in ("weights", "moments")}
        used = {*self.space.state_axes, *(axis for term in terms for axis in term.split)}
        return sum(terms.values()), tuple(x for x in self.space.batch_axes if x not in used)

    def amounts(self, links: Links, local_rows: float) -> Amounts:
        sizes, found = links.sizes, dict.fromkeys(Amounts._fields, 0.0)
        rows = local_rows * ways(self.space.row_axes, sizes)
        for term in dict.fromkeys(term for trial in self.trials for term in trial.terms):
            at, known = local_rows if term.is_kernel else rows, {}
            for trial in self.trials:
                known[trial.local_rows if term.is_kernel else trial.rows] = trial.terms.get(
                    term, 0.0
                )
            if len(known) == 1 and term.name not in _OF_WEIGHTS and not term.is_runs:
                known[0] = 0.0
            amount = _interpolated(at, known) / ways(term.split, sizes)
            if term.kind:
                latency = links.seconds(term.kind, term.axes, 0)
                sending = links.seconds(term.kind, term.axes, amount) - latency
                amount = amount * latency if term.is_runs else sending
            found[term.name] += amount
        return Amounts(**found)


def _interpolated(at: float, known: Mapping[float, float]) -> float:
    """Linear between the `known` points, and beyond the last."""
    xs = sorted(known)
    if at <= xs[-1] or len(xs) == 1:
        return float(np.interp(at, xs, [known[x] for x in xs]))
    slope = max(known[xs[-1]] - known[xs[-2]], 0) / (xs[-1] - xs[-2])
    return known[xs[-1]] + slope * (at - xs[-1])


def _trial_batchings(space: Space) -> list[tuple[dict[str, int], int | None]]:
    """Meshes with micro-batches: the fewest rows on a device, the most, and some in between."""
    request = space.request
    possible = space.batchings(request.devices)
    # An axis that these devices leave at 1 may be needed for the count that would fit.
    least = dict.fromkeys(space.axes, 1)
    for pairs in space.batchings(2 * request.devices), possible:
        for axis in space.axes:
            least[axis] = min((x[axis] for x, _ in pairs if x[axis] > 1), default=least[axis])
    pairs = [(least, count) for count in space.counts(least)]
    if len(pairs) == 1:  # Only more devices make a micro-batch's part smaller.
        rows = [{axis: sizes[axis] for axis in space.row_axes} for sizes, _ in possible]
        pairs += [(least | each, pairs[0][1]) for each in rows if min(each.values(), default=0) > 1]
    even = [pair for pair in pairs if space.local_rows(*pair).is_integer()] or pairs[:1]
    by_rows = {space.local_rows(*pair): pair for pair in reversed(even)}
    ordered = sorted(by_rows)
    chosen = dict.fromkeys((ordered[0], ordered[-1], ordered[len(ordered) // 2]))
    return [by_rows[rows] for rows in chosen]


class _TermReader:
    """Reads the terms off a partitioned step with at most two chunks."""

    def __init__(self, compilation: Compilation, row_axes: Axes) -> None:
        self._compilation, self._row_axes = compilation, row_axes
        self._program, self._target = compilation.program, compilation.target
        self._terms: dict[_Term, float] = defaultdict(float)

    def terms(self) -> Mapping[_Term, float]:
        program, timer = self._program, self._target.timer
        loops = program.find(Loop)
        self._add_arguments(loops)
        for loop in loops:
            for op, timings in timer.by_op(one_step(loop)).items():
                name = "forward" if op.tag.role is Role.FORWARD else "backward"
                self._add_timings(name, name, timings)
            self._add_arrays(loop)
        outside = timer.timings(program)
        if not loops:
            self._add_timings("backward", "reduction", outside)
            return self._terms
        # What moves weights between these two ranks says nothing of other cuts.
        own = [x for x in outside if x.op.tag.role is Role.OPTIMIZE and not x.axes]
        self._add_timings("optimizer", "reduction", own)
        return self._terms

    def _split(self, values: Iterable[Value]) -> Axes:
        return self._named(axis for v in values if v.layout for axis in v.layout.sharded)

    def _named(self, axes: Iterable[str]) -> Axes:
        return self._target.timer.links.named(whole_axes(axes))

    def _add(self, term: _Term, amount: float) -> None:
        within = tuple(axis for axis in term.split if axis != self._target.pipe_axis)
        self._terms[term._replace(split=within)] += amount * ways(term.split, self._target.sizes)

    def _add_bytes(self, name: str, values: Iterable[Value], times: float = 1.0) -> None:
        for value in values:
            self._add(_Term(name, self._split([value])), times * value.nbytes)

    def _add_timings(self, kernels: str, collectives: str, timings: Sequence[Timing]) -> None:
        """What hides behind kernels here is taken to hide anywhere."""
        timer, pipe_axis = self._target.timer, self._target.pipe_axis
        others = tuple(axis for axis in self._target.sizes if axis != pipe_axis)
        for op, seconds, axes, _, runs in timings:
            arrays = (*op.inputs, *op.outputs)
            if not axes:
                latency = min(seconds, runs * timer.hardware.kernel_latency)
                split = self._split(arrays) if any(v.layout for v in arrays) else others
                if kernels != "optimizer":  # The model's kernels are timed by their local rows.
                    split = tuple(axis for axis in split if axis not in self._row_axes)
                self._add(_Term(kernels, split), seconds - latency)
                self._add(_Term(kernels, (), is_runs=True), latency)
            elif pipe_axis not in axes:
                nbytes = sum(value.nbytes for value in op.inputs)
                exposed = seconds / timer.links.seconds(op.name, axes, nbytes)
                term = _Term(collectives, self._split(op.inputs), op.name, axes)
                self._add(term, exposed * nbytes)
                self._add(term._replace(split=(), is_runs=True), exposed)

    def _add_arguments(self, loops: Sequence[Loop]) -> None:
        compilation, program = self._compilation, self._program
        shared = [value for loop in loops for value in loop.shared_operands]
        read = model_inputs(program)
        state = set(compilation.successors.values())
        for i, value in enumerate(program.inputs):
            name = "weights" if value in read else "moments" if i in state else "inputs"
            if i not in compilation.traced.host_inputs:
                self._add_bytes(name if i in state or loops else "inputs", [value])
        donated = {i for i, j in compilation.successors.items() if compilation.donated[j]}
        kept = donated | compilation.traced.host_outputs
        self._add_bytes("results", (v for i, v in enumerate(program.outputs) if i not in kept))
        width = max((value.itemsize for value in program.inputs if value in read), default=0)
        self._add_bytes("operands", shared)
        self._add_bytes("casts", (value for value in shared if value.itemsize < width))

    def _add_arrays(self, loop: Loop) -> None:
        body, halves = loop.body, len(loop.placement)
        self._add_bytes("gradients", loop.outputs[loop.first_gradient :])
        for value in loop.outputs:
            assert value.layout is not None
            axes = self._named(value.layout.without(self._target.pipe_axis).partial)
            self._add(_Term("reduction", self._split([value]), "psum", axes), value.nbytes)
            self._terms[_Term("reduction", (), "psum", axes, is_runs=True)] = _COMBINED
        same = invariant(body.ops, loop.shared_inputs)
        forward = [op for op in body.ops if op.tag.role is Role.FORWARD]
        for value in (value for op in forward for value in op.outputs if value not in same):
            readers, is_first = body.consumers[value], body.producers[value].tag.chunk == 0
            if any(x.tag.role is Role.BACKWARD for x in readers):
                if is_first:
                    self._add_bytes("stash", [value], halves)
                if halves > 1:
                    self._add_bytes("head_stash", [value], -1 if is_first else 1)
            elif is_first and any(x.tag.chunk != 0 for x in readers):
                self._add_bytes("hand_off", [value])
        for op, runs in _leaves([op for op in forward if op.tag.chunk == 0]):
            if op.name == "dot_general" and not op.params["dimension_numbers"][1][0]:
                self._add_bytes("products", op.outputs, halves * runs)
        for chunk, name in enumerate(("largest", "head_largest")[:halves]):
            ops = _leaves([op for op in forward if op.tag.chunk == chunk])
            made = [value for op, _ in ops for value in op.outputs if value not in same]
            self._add_bytes(name, sorted(made, key=lambda value: value.nbytes)[-1:])


def _leaves(ops: Sequence[Op], runs: int = 1) -> list[tuple[Op, int]]:
    """The ops outside declared kernels, with scans opened, and how often each runs."""
    found = []
    for op in (op for op in ops if not declared_kernel(op.tag.scope)):
        found += _leaves(op.body.ops, runs * op.trips) if isinstance(op, Scan) else [(op, runs)]
    return found
