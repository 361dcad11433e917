"""Follows the step's weights through its programs: which chunk reads each, and which travel."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from jaxpipe.ir.layout import Axes
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import Barrier, Iteration, Scan
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.weights import is_weight
from jaxpipe.passes.compilation import Compilation
from jaxpipe.report.collectives import Messenger
from jaxpipe.report.figures import Transfer
from jaxpipe.report.stacks import Stacks

Leaves = frozenset[int]
"""Positions among the step's inputs."""

_NONE = Leaves()


@dataclass
class Reading:
    """The leaves that one chunk reads: whole, or some layers of them."""

    whole: set[int] = field(default_factory=set)
    layers: dict[int, set[int]] = field(default_factory=lambda: defaultdict(set))

    @property
    def leaves(self) -> set[int]:
        return self.whole | set(self.layers)


def find_readings(program: Program) -> list[list[Reading]]:
    """What each chunk of each loop reads, in `program` as the cut pass left it."""
    origins = {value: Leaves([i]) for i, value in enumerate(program.inputs) if is_weight(value)}
    readings = []
    for op in program.ops:
        if isinstance(op, Loop):
            operands = op.operands
            whole = {v: origins.get(operands[v], _NONE) for v in op.shared_inputs}
            readings.append(_read_in_loop(op, whole, Stacks(program, op)))
        else:
            _inherit(op, origins)
    return readings


def _inherit(op: Op, origins: dict[Value, Leaves]) -> None:
    """Gives the results of `op` the origins of its operands: the leaves that they are made from.

    A scalar has no origin, or a global norm would make every weight a part of every other.
    """
    leaves = _NONE.union(*(origins.get(value, _NONE) for value in op.inputs))
    origins.update((value, leaves if value.ndim else _NONE) for value in op.outputs)


def _read_in_loop(loop: Loop, origins: dict[Value, Leaves], stacks: Stacks) -> list[Reading]:
    readings = [Reading() for _ in loop.placement]
    for op in loop.body.ops:
        if op.tag.chunk is None or all(value in origins for value in op.inputs):
            _inherit(op, origins)
            continue
        reading = readings[op.tag.chunk]
        scanned = op.stacked_inputs if isinstance(op, Scan) else ()
        for value in filter(origins.get, op.inputs):
            layers = stacks.scanned(value) if value in scanned else stacks.indexed(value)
            for leaf, layer in layers:
                reading.layers[leaf].add(layer)
            reading.whole |= origins[value] - {leaf for leaf, _ in layers}
    return readings


def weight_paths(compilation: Compilation, weights: Collection[int]) -> dict[int, str]:
    """The path of each weight, as patterns see it.

    If several arguments hold weights, a path starts with the name of its argument.
    """
    leaves = {i: compilation.traced.leaves[i] for i in weights}
    several = len({leaf.argument for leaf in leaves.values()}) > 1
    return {
        i: f"{re.split(r'[.[]', leaf.name)[0]}/{leaf.path}"
        if several and leaf.path != leaf.name
        else leaf.path
        for i, leaf in leaves.items()
    }


def find_transfers(
    compilation: Compilation,
    readings: Sequence[Sequence[Reading]],
    paths: Mapping[int, str],
    messenger: Messenger,
) -> dict[Transfer, float]:
    """The weights that move between ranks or are gathered within one, with the seconds of that."""
    program, pipe_axis = compilation.history["unroll"], compilation.target.pipe_axis
    origins = {program.inputs[i]: Leaves([i]) for i in paths}
    sent: dict[tuple[Leaves, Axes], Counter[int | None]] = defaultdict(Counter)
    seconds: dict[tuple[Leaves, Axes], float] = defaultdict(float)
    for op, leaves, runs, rank in _ops_on_weights(program, origins, 1, None):
        for kind, axes, operand, nbytes, devices in messenger.of(op):
            if operand.ndim and (pipe_axis in axes or kind in ("all_gather", "all_to_all")):
                sent[leaves, axes][rank] += round(runs * nbytes)
                share = 1 if rank is None else 1 / compilation.target.ranks
                time = messenger.links.seconds(kind, axes, operand.nbytes, devices)
                seconds[leaves, axes] += share * runs * time

    readers: dict[int, set[int | None]] = defaultdict(set)
    for loop, chunks in zip(program.find(Loop), readings, strict=True):
        for chunk, reading in enumerate(chunks):
            for leaf in reading.leaves:
                readers[leaf].add(loop.rank_of(chunk))
    stacks = {leaf for chunks in readings for reading in chunks for leaf in reading.layers}

    def reason(leaves: Leaves) -> str:
        if all(len(readers[leaf]) == 1 for leaf in leaves):
            ranks = {compilation.input_layouts[leaf].rank for leaf in leaves}
            return "split at rest" if None in ranks else "on another rank"
        return "dealt" if stacks.issuperset(leaves) else "tied"

    found = {}
    for (leaves, axes), by_rank in sent.items():
        weights = tuple(paths[leaf] for leaf in sorted(leaves))
        nbytes = by_rank.pop(None, 0) + max(by_rank.values(), default=0)
        why = reason(leaves) if pipe_axis in axes else "sharded"
        found[Transfer(weights, why, axes, nbytes)] = seconds[leaves, axes]
    return found


def _ops_on_weights(
    program: Program, origins: dict[Value, Leaves], runs: int, rank: int | None
) -> Iterator[tuple[Op, Leaves, int, int | None]]:
    """Each op on weights and constants alone, with its weights, its runs in a step and its rank."""
    for op in program.ops:
        here = rank if op.tag.rank is None else op.tag.rank
        for body in op.bodies:
            pairs = list(zip(body.inputs, op.body_operands(), strict=True))
            if isinstance(op, Iteration):
                consts, _, stacked = op.parts(pairs)
                pairs = [*consts, *stacked]
            known = {inner: origins[outer] for inner, outer in pairs if outer in origins}
            yield from _ops_on_weights(body, known, runs * op.trips, here)
        if isinstance(op, Barrier):
            pairs = list(zip(op.outputs, op.inputs, strict=True))
            origins.update((new, origins[old]) for new, old in pairs if old in origins)
        elif not isinstance(op, Loop) and all(value in origins for value in op.inputs):
            _inherit(op, origins)
            if leaves := _NONE.union(*(origins[value] for value in op.inputs)):
                yield op, leaves, runs, here
