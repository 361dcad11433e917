"""The prefetch pass: FSDP's collectives travel beside the layers before and after their own.

As partitioned, a layer gathers each weight right before its matmul, and waits for it. Here a job is
divided into *windows*, as a rule one layer each, with a barrier before each:

    w1 = all_gather(part1)
    w1, part2, x = barrier(w1, part2, x)
    w2 = all_gather(part2)                        travels beside layer 1
    x, dw1 = layer(x, w1)
    w2, part3, x, dw1 = barrier(w2, part3, x, dw1)
    w3 = all_gather(part3)                        both travel beside layer 2
    sum1 = psum_scatter(dw1)
    x, dw2 = layer(x, w2)
    w3, part4, x, dw2, sum1 = barrier(w3, part4, x, dw2, sum1)

Each collective has one window to hide behind. It can't start sooner or end later, so a device
holds two windows' whole weights, and two windows' whole gradients.

It needs the one program of all ranks, with its layers unrolled, and leaves the same. Only platforms
whose layers are unrolled get this form.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, cast

from jaxpipe.ir.analysis import signature
from jaxpipe.ir.invariants import without_barriers_on_weights
from jaxpipe.ir.layout import Axes
from jaxpipe.ir.loop import Loop, Pipeline, Result, Task
from jaxpipe.ir.memories import is_fetch
from jaxpipe.ir.ops import Alias, Barrier, Collective, Layer
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import (
    Builder,
    ancestors,
    descendants,
    free_values,
    prune,
    rewrite_each,
    substitute,
)
from jaxpipe.ir.sub_axes import whole_axes
from jaxpipe.ir.traits import Trait
from jaxpipe.ir.weights import is_weight
from jaxpipe.passes.compilation import Compilation
from jaxpipe.sharding.ops import SMALL_BYTES, Grouped, Reshard
from jaxpipe.target import nccl

_WINDOWS = 16
"""Into about how many windows a job is divided if it has no `Layer` ops."""


def run(compilation: Compilation) -> Compilation:
    program, target, layouts = compilation.program, compilation.target, compilation.layouts
    assert layouts is not None
    axes = whole_axes(tuple({*layouts.fsdp_axes, *layouts.at_rest}))
    if not (target.platform.adds_in_products and axes):
        return compilation
    if program.find(Loop):
        return compilation.with_program(program.replacing(Loop, partial(_in_loop, axes)))
    if target.ranks > 1:
        return compilation
    program, weights = _opened(program, program.inputs, axes)
    ops = _overlapped(program.ops, weights, axes)
    return compilation.with_program(prune(program.with_ops(ops)))


def _in_loop(axes: Axes, loop: Loop) -> Loop:
    body, weights = _opened(loop.body, loop.shared_inputs, axes)
    jobs = [body.ops]  # On one rank, a micro-batch's jobs are one computation.
    if isinstance(loop, Pipeline):
        jobs = [tuple(job) for _, job in itertools.groupby(body.ops, Task.of)]
    ops = [op for job in jobs for op in _overlapped(job, weights, axes)]
    return loop.with_bodies(prune(body.with_ops(ops)))


def _opened(program: Program, given: Iterable[Value], axes: Axes) -> tuple[Program, set[Value]]:
    """`program` with FSDP's collectives outside its layers, and what it makes of weights alone."""
    given = [value for value in given if is_weight(value) or not value.ndim]
    program = without_barriers_on_weights(program, given, _forms_of)
    weights = _forms_of(program.ops, given)

    def rule(builder: Builder, layer: Layer) -> Sequence[Value] | None:
        pairs = zip(layer.body.inputs, layer.inputs, strict=True)
        own = [inner for inner, outer in pairs if outer in weights]
        parts = layer.body.once((_parts, axes, *own), partial(_parts, layer.body, own, axes))
        if parts is None:
            return None

        def add(ops: Sequence[Op]) -> None:
            for op in ops:
                tag = replace(layer.tag, scope=op.tag.scope, source=op.tag.source)
                builder.replay(op, env, tag)

        env = dict(zip(layer.body.inputs, layer.inputs, strict=True))
        add(parts.before)
        core, read = parts.core, parts.read
        builder.replay(
            layer.with_bodies(core, inputs=read, outputs=core.outputs, consts=len(read)), env
        )
        add(parts.after)
        return [env[value] for value in parts.outputs]

    program = rewrite_each(program, Layer, rule)
    return program, _forms_of(program.ops, given)


def _forms_of(ops: Sequence[Op], given: Iterable[Value]) -> set[Value]:
    """`given`, and what cheap ops make of it alone. A weight in host memory is fetched late."""
    found = set(given)
    for op in ops:
        if found.issuperset(op.inputs) and _is_cheap(op):
            found.update(op.outputs)
    return found


def _is_cheap(op: Op) -> bool:
    return not (op.effect or op.bodies or op.is_expensive or is_fetch(op) or isinstance(op, Result))


class _Parts(NamedTuple):
    """A layer's body: its gathers, the rest, which takes the values `read`, and its scatters."""

    before: Sequence[Op]
    read: tuple[Value, ...]
    core: Program
    after: Sequence[Op]
    outputs: Sequence[Value]


def _parts(body: Program, given: Sequence[Value], axes: Axes) -> _Parts | None:
    """The parts of a `body` whose `given` inputs are weights, unless it has no such collectives."""
    plain = without_barriers_on_weights(body, given, _forms_of)
    before = ancestors(plain.ops, (), also=_gathers(plain.ops, _forms_of(plain.ops, given)))
    scatters = _scatters(plain.ops, axes, (op for op in plain.ops if not _is_cheap(op)))
    reduced = descendants(plain.ops, (op.outputs[0] for op in scatters))
    after = [op for op in plain.ops if not reduced.isdisjoint(op.outputs)]
    if not (before or after):
        return None
    moved = {*before, *after}
    rest = [_as_if_instant(op) for op in plain.ops if op not in moved]
    made = {value for op in rest for value in op.outputs}
    results = tuple(value for value in free_values(after, plain.outputs) if value in made)
    read = tuple(free_values(rest))
    inner = {value: value.fresh() for value in read}
    core = Program(tuple(inner.values()), tuple(substitute(op, inner) for op in rest), results)
    return _Parts(before, read, core, after, plain.outputs)


def _as_if_instant(op: Op) -> Op:
    """Tells XLA's scheduler that a matmul takes no time, so that no collective seems hidden by it.

    XLA starts a collective as late as it deems safe, by a guess of the network's speed that can't
    be set. With nothing to hide it behind, XLA starts it as early as the barriers allow.
    """
    if not op.has(Trait.PRODUCT):
        return op
    metadata = {"latency_metadata": "0"} | dict(op.context.metadata)
    return replace(op, context=replace(op.context, metadata=tuple(sorted(metadata.items()))))


def _gathers(ops: Sequence[Op], weights: Collection[Value]) -> set[Op]:
    """The gathers of `weights`. If one is gathered in several steps, only the first of those."""
    found: set[Op] = set()
    parts = {value for value in free_values(ops) if value in weights and value.ndim}
    for op in ops:
        if not parts.isdisjoint(op.inputs) and all(value in weights for value in op.outputs):
            if isinstance(op, Reshard) and op.name == "all_gather":
                found.update([op] if op.inputs[0].size else [])
            else:
                parts.update(op.outputs)
    return found


def _scatters(ops: Sequence[Op], axes: Axes, work: Iterable[Op]) -> set[Op]:
    """The reduce-scatters over any of `axes` that none of the ops in `work` waits for."""
    awaited = set(ancestors(ops, (), also=set(work)))
    found: set[Op] = set()
    for op in ops:
        if isinstance(op, Reshard) and op.name == "psum_scatter" and op not in awaited:
            found.update([op] if set(op.axes) & set(axes) and op.inputs[0].size else [])
    return found


def _bytes(moves: Iterable[Op]) -> int:
    return sum(max(op.inputs[0].nbytes, op.outputs[0].nbytes) for op in moves)


@dataclass
class _Window:
    """Consecutive ops of a job, the gathers that they are the first to need, and their scatters."""

    ops: list[Op] = field(default_factory=list)
    gathers: list[Op] = field(default_factory=list)
    scatters: list[Op] = field(default_factory=list)
    is_layer: bool = False


def _overlapped(ops: Sequence[Op], weights: Collection[Value], axes: Axes) -> Sequence[Op]:
    """One job's ops, divided into windows, with each collective beside a neighbouring one."""
    gathers = _gathers(ops, weights)
    of_weights = {op for op in ops if op.outputs and op.outputs[0] in weights}
    whole = descendants(filter(of_weights.__contains__, ops), (op.outputs[0] for op in gathers))
    readers = [op for op in ops if op not in of_weights and not whole.isdisjoint(op.inputs)]
    scatters = _scatters(ops, axes, readers) - of_weights
    if not (gathers or scatters):
        return ops

    # What makes the weights' parts comes first, and what reads the reduced gradients comes last.
    first = ancestors(ops, (op.inputs[0] for op in gathers))
    reduced = descendants(ops, (op.outputs[0] for op in scatters))
    last = [op for op in ops if not reduced.isdisjoint(op.inputs)]
    scatters.difference_update(last)
    placed = {*first, *scatters, *last}
    layers = sum(map(_is_layer, ops))
    windows = _Windows(
        waiting=[op for op in ops if op in of_weights and op not in placed],
        gathers=gathers,
        scatters=[op for op in ops if op in scatters],
        limit=_bytes([*gathers, *scatters]) / max(layers, _WINDOWS),
    )
    for op in ops:
        if op not in placed and op not in of_weights:
            windows.add(op)
    return [*first, *_with_barriers(windows.found, weights, [*windows.rest(), *last])]


def _is_layer(op: Op) -> bool:
    return isinstance(op, Layer) and op.is_expensive


class _Windows:
    """Takes a job's ops in order, and divides them. A `Layer` is a window by itself.

    Args:
      waiting: The ops on weights alone. Each is added right before the first op that needs it.
      gathers: Those among them to prefetch.
      scatters: The reduce-scatters. Each goes with the op that makes its operand.
      limit: The bytes of its collectives at which any other window is full.
    """

    def __init__(
        self, waiting: Sequence[Op], gathers: Collection[Op], scatters: Sequence[Op], limit: float
    ) -> None:
        self.found = [_Window()]
        self._waiting = dict.fromkeys(waiting)
        self._makers = {value: op for op in waiting for value in op.outputs}
        self._gathers, self._limit = gathers, limit
        self._scatters = dict.fromkeys(scatters)
        self._scatters_of = defaultdict(list)
        for op in scatters:
            self._scatters_of[op.inputs[0]].append(op)
        self._latest: dict[Hashable, tuple[Op, int]] = {}

    def add(self, op: Op) -> None:
        needed = list(self._needed_by(op))
        gathers = [each for each in needed if each in self._gathers]
        is_new = any(self._at_hand(gather) is None for gather in gathers)
        window = self.found[-1]
        is_full = window.is_layer or _bytes(window.gathers + window.scatters) >= self._limit
        if window.ops and (_is_layer(op) or (is_full and (is_new or op.is_expensive))):
            self.found.append(window := _Window())
        window.is_layer |= _is_layer(op)

        for each in needed:
            if each not in self._gathers:
                window.ops.append(each)
                continue
            if same := self._at_hand(each):
                window.ops.append(Alias(same.outputs, each.outputs, each.tag))
            else:
                window.gathers.append(each)
            self._latest[signature(each), each.inputs] = same or each, len(self.found)
        window.ops.append(_as_if_instant(op))
        for scatter in (each for value in op.outputs for each in self._scatters_of[value]):
            window.scatters.append(scatter)
            del self._scatters[scatter]

    def rest(self) -> list[Op]:
        """The ops on weights, and the reduce-scatters, that went with none of the job's ops."""
        return [*self._waiting, *self._scatters]

    def _needed_by(self, op: Op) -> Iterator[Op]:
        for maker in map(self._makers.get, op.inputs):
            if maker is not None and maker in self._waiting:
                del self._waiting[maker]
                yield from self._needed_by(maker)
                yield maker

    def _at_hand(self, gather: Op) -> Op | None:
        """An equal gather, if it was read so lately that keeping it takes no more than another."""
        same, count = self._latest.get((signature(gather), gather.inputs), (None, 0))
        return same if count >= len(self.found) - 2 else None


def _grouped(moves: Sequence[Op], own_stream: bool) -> list[Op]:
    """One op for the `moves` of each kind, axes and type, to go round the ring only once.

    Beside a layer's own collectives, gathers stay apart unless all are small. XLA merges by size,
    so it would merge the layer's too.
    """
    keeps_apart = own_stream and any(_bytes([op]) > SMALL_BYTES for op in moves)
    groups: dict[Hashable, list[Reshard]] = defaultdict(list)
    for op in cast(Sequence[Reshard], moves):
        is_apart = keeps_apart and op.name == "all_gather"
        kind = op.name, op.moves[0].axes, op.inputs[0].dtype, op.context
        groups[op if is_apart else kind].append(op)
    merged = (Reshard.merged(group) for group in groups.values())
    return [op.specialized(Grouped, own_stream=own_stream) for op in merged]


def _with_barriers(
    windows: Sequence[_Window], weights: Collection[Value], last: Sequence[Op]
) -> list[Op]:
    """The ops of `windows` in the order that this module's example shows, and then `last`."""
    ops: list[Op] = []
    names: dict[Value, Value] = {}

    def add(more: Iterable[Op]) -> None:
        ops.extend(substitute(op, names) for op in more)

    # The last, empty window keeps XLA from merging the last two windows' reduce-scatters.
    nothing = _Window()
    padded = [nothing, nothing, *windows, nothing, nothing]
    made: set[Value] = set()
    layers = [op for window in windows for op in window.ops if _is_layer(op)]
    needs_stream = nccl.ORDERS_LAUNCHES and any(layer.body.find(Collective) for layer in layers)
    add(_grouped(windows[0].gathers, needs_stream))
    for i in range(len(windows) + 1):
        earlier, previous, window, following = padded[i : i + 4]
        reader = next((op for op in window.ops if any(v not in weights for v in op.inputs)), None)
        carried = [v for v in (reader.inputs if reader else ()) if v in made and v not in weights]
        ending = [op.outputs[0] for op in (*window.gathers, *earlier.scatters)]
        starting = [*following.gathers, *previous.scatters]
        held = list(dict.fromkeys([*carried, *ending, *(op.inputs[0] for op in starting)]))
        if ending or starting:
            tag = replace((window.ops or previous.ops)[0].tag, scope="", rematerialized=False)
            add([Barrier.on(held, tag)])
            names.update(zip(held, ops[-1].outputs, strict=True))
        add([*_grouped(starting, needs_stream), *window.ops])
        made.update(value for op in window.ops for value in op.outputs)
    add(last)
    return ops
