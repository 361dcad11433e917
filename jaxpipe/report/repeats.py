"""Finds work that the devices along an axis all repeat, because a gather made its operands whole.

Say logits are split by vocabulary over 8 devices, and a sort needs them whole. After the gather,
all 8 run the same sort, and every op after it, until some result is split over that axis again.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jaxpipe.errors import warn
from jaxpipe.ir.layout import Axes, ways
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import Collective, ShardMap
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import free_values
from jaxpipe.ir.sub_axes import whole_axes
from jaxpipe.ir.traits import Trait
from jaxpipe.passes.compilation import Compilation
from jaxpipe.report.timing import time_step
from jaxpipe.sharding.ops import Reshard
from jaxpipe.target.target import Target
from jaxpipe.target.timer import Timing, total

WORTH_FLAGGING = 0.05
"""A share of the step's time."""

REMEDY = "Split another dimension there, or write that part in a shard_map."

_WORTH_A_WARNING = 1e-3
"""Seconds. Small steps, such as a test's, have the plan's flag alone."""


class Repeat(NamedTuple):
    """Splitting over `axes` would save these `seconds`, of which the line `where` has most."""

    axes: Axes
    seconds: float
    where: str

    @property
    def what(self) -> str:
        return f"after a gather, the devices along {','.join(self.axes)} all do the same work"


def find_repeats(compilation: Compilation) -> list[Repeat]:
    target, program = compilation.target, compilation.history["unroll"]
    found: dict[Axes, list[Timing]] = defaultdict(list)
    for axes, timing in _timings(program, {}, target):
        found[axes].append(timing)
    repeats = []
    for axes, timings in found.items():
        saved = total(timings) * (1 - 1 / ways(axes, target.sizes))
        longest = max(timings, key=lambda timing: timing.seconds)
        repeats.append(Repeat(axes, saved, longest.op.tag.where))
    return repeats


def warn_of_repeats(compilation: Compilation) -> None:
    """A primitive without a rule has had a warning of its own."""
    if compilation.unruled:
        return
    for each in find_repeats(compilation):
        if each.seconds <= _WORTH_A_WARNING:
            continue
        share = each.seconds / time_step(compilation.program, compilation.target).seconds
        if share > WORTH_FLAGGING:
            warn(f"About {share:.0%} of the step is lost: {each.what}. {REMEDY}", each.where)


def _timings(
    program: Program, given: Mapping[Value, set[str]], target: Target
) -> list[tuple[Axes, Timing]]:
    """The repeated kernels of `program`, whose inputs were gathered over the `given` axes."""
    key = _timings, target.timer, *((value, frozenset(axes)) for value, axes in given.items())
    return program.once(key, lambda: list(_find_timings(program, given, target)))


def _find_timings(
    program: Program, given: Mapping[Value, set[str]], target: Target
) -> Iterator[tuple[Axes, Timing]]:
    gathered, groups = dict(given), defaultdict(list)
    for op in program.ops:
        # A gathered bias is only broadcast, and isn't why the activations are whole.
        least = op.outputs[0].size if op.has(Trait.ELEMENTWISE) else 0
        axes = set[str]().union(*(gathered.get(v, ()) for v in op.inputs if v.size >= least))
        if isinstance(op, Reshard) and op.name == "all_gather":
            axes.update(op.axes)
        if op.bodies and not isinstance(op, ShardMap):
            trips = op.trips / (max(op.placement) + 1 if isinstance(op, Loop) else 1)
            for body in op.bodies:
                each = zip(body.inputs, op.body_operands(), strict=False)
                inner = {value: gathered[outer] for value, outer in each if outer in gathered}
                for named, timing in _timings(body, inner, target):
                    yield named, timing._replace(seconds=trips * timing.seconds)
        if axes and (axes := axes - _used_axes(op) - {target.pipe_axis}):
            gathered |= dict.fromkeys(op.outputs, axes)
            if not (op.bodies or isinstance(op, Collective)):
                groups[target.timer.links.named(tuple(axes))].append(op)

    outputs = set(program.outputs)
    latency = target.timer.hardware.kernel_latency  # A smaller kernel would take that too.
    for named, ops in groups.items():
        own, kept = set(ops), []
        for op in ops:
            kept += [x for x in op.outputs if x in outputs or not own >= set(program.consumers[x])]
        for timing in target.timer.timings(Program((*free_values(ops),), (*ops,), (*kept,))):
            yield named, timing._replace(seconds=max(timing.seconds - latency, 0))


def _used_axes(op: Op) -> set[str]:
    """The axes along which the results of `op` differ."""
    used: set[str] = set()
    for value in op.outputs:
        if value.layout:
            used.update(whole_axes((*value.layout.sharded, *value.layout.partial)))
    return used
