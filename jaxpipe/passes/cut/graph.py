"""A loss as the cut sees it: a line of nodes, with the values that pass between them.

Most ops *float*: they read only weights, or cheaply derive something from the batch, and go
wherever they are needed. The others are nodes, and so is each layer of a scan, or a part of a
rolled one.
"""

import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from jaxpipe.errors import JaxpipeError
from jaxpipe.ir.invariants import invariant
from jaxpipe.ir.layout import Layout
from jaxpipe.ir.ops import Mark, Rolled, Scan
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.traits import Trait
from jaxpipe.ir.weights import is_weight
from jaxpipe.target.work import work_of

_KEEP_ONE_HOT = "convert_element_type", "sharding_constraint"

_MOST_LAYERS = 1024
"""A longer scan is over time, as when each step reads its row of a table of positions."""

_RUNS = 240
"""A scan over time may be cut between this many runs of steps. Most numbers of ranks divide it."""


class Origin(NamedTuple):
    """The leaf of the step's arguments that a weight is made from, and where that leaf lives now.

    Attributes:
      path: For the user's patterns, such as "layers/3/w".
      rank: The rank that holds the leaf, if one does.
      pipe_dim: The dimension of the leaf that the pipe axis splits, if it splits one.
    """

    path: str
    ndim: int
    rank: int | None = None
    pipe_dim: int | None = None

    @staticmethod
    def of(path: str, leaf: Value, layout: Layout | None, pipe_axis: str | None) -> "Origin":
        if layout is None:
            return Origin(path, leaf.ndim)
        dim = next((dim for dim, axes in enumerate(layout.dims) if pipe_axis in axes), None)
        return Origin(path, leaf.ndim, layout.rank, dim)


@dataclass(frozen=True, eq=False)
class Node:
    """An op, or the steps of a scan that read the entries `layers` of its stacked inputs.

    It does a `share` of the op's work, and `weights` are those that it reads. Its `cost`, in
    seconds, includes its backward pass.
    It `looks_up` rows by their numbers, or by a product with a one-hot mask.
    """

    op: Op
    layers: Sequence[int]
    weights: tuple[Origin, ...]
    looks_up: bool = False
    share: float = 1.0
    cost: float = 0.0

    @property
    def layer(self) -> int | None:
        """The first of its layers. Only in a scan over time has it more than one."""
        return self.layers[0] if self.layers else None

    @property
    def scanned_layer(self) -> int | None:
        """Its layer, if that is one of a user's scan, whose weights' paths can't tell it."""
        return None if isinstance(self.op, Rolled) else self.layer

    @property
    def stacked_inputs(self) -> Sequence[Value]:
        """The stacks that the node reads a layer of. A rolled layer has arrays of its own."""
        return cast(Scan, self.op).stacked_inputs if self.scanned_layer is not None else ()

    @property
    def is_product(self) -> bool:
        """Whether the node does real work: an expensive op, a lookup, or a layer."""
        return self.layer is not None or self.op.name == "gather" or self.op.is_expensive

    @property
    def labels(self) -> list[str]:
        """What a user's pattern is matched against."""
        return [*(weight.path for weight in self.weights), self.op.tag.scope]


class Link(NamedTuple):
    """Node `target` reads `value` from node `source`."""

    source: int
    target: int
    value: Value


@dataclass(frozen=True)
class Graph:
    """The nodes in program order, and the links between them.

    *Position* `k` is the place just before node `k`. `marks` are the positions of the user's calls
    of `boundary`. The nodes that are `left_out` are in spanning chunks, and in no segment.
    """

    nodes: Sequence[Node]
    links: Sequence[Link]
    marks: Sequence[int]
    left_out: frozenset[int] = frozenset()

    def priced(self, cost: Callable[[Op], float]) -> "Graph":
        """The graph with a cost for each node."""
        return replace(self, nodes=[replace(x, cost=x.share * cost(x.op)) for x in self.nodes])

    @cached_property
    def crossing(self) -> tuple[np.ndarray, np.ndarray]:
        """At each position, how many arrays would cross a cut, and how many bytes."""
        # A value crosses every position from its source to its last reader.
        last: dict[Hashable, Link] = {(link.source, link.value): link for link in self.links}
        steps = np.zeros((len(self.nodes) + 1, 2), np.int64)
        for source, target, value in last.values():
            steps[source + 1] += value.size > 1, value.nbytes
            steps[target + 1] -= value.size > 1, value.nbytes
        counts, sizes = steps.cumsum(0).T
        return counts, sizes

    def narrowest(self, after: int, until: int) -> int:
        """The last position between two nodes with the fewest bytes, in the fewest arrays.

        A `checkpoint_name` stays with its readers, whose policy may offload the value by that name.
        """
        arrays, nbytes = self.crossing

        def width(at: int) -> tuple[int, int, bool]:
            return nbytes[at], arrays[at], self.nodes[at - 1].op.name == "name"

        return min(range(until, after, -1), key=width)

    def ancestors(self, nodes: Collection[int]) -> set[int]:
        """The nodes whose results reach one of `nodes`."""
        found: set[int] = set()
        for source, target, _ in sorted(self.links, key=lambda link: -link.target):
            if target in nodes or target in found:
                found.add(source)
        return found


def build_graph(
    body: Program,
    origins: Mapping[Value, Origin],
    active: Collection[Value],
    every_step: bool,
) -> Graph:
    """The graph of a loop's `body`.

    `origins` has the shared inputs of `body`. A gradient flows through the `active` values.
    With `every_step`, even a scan over time has a node for each of its steps.
    """
    weights = {value: (origin,) for value, origin in origins.items() if is_weight(value)}
    weightless = {value for value in body.inputs if value not in weights and value not in active}
    line = _Line(body, origins, weights, weightless, every_step)
    for op in body.ops:
        line.add(op)
    return Graph(line.nodes, line.links, line.marks)


_Origins = tuple[Origin, ...]


class _Line:
    """The nodes of `body` so far.

    Args:
      shared: The inputs that are the same for every micro-batch.
      weights: The origins of the inputs that are weights.
      weightless: The inputs from which a cheap op can be computed wherever it is needed.
    """

    def __init__(
        self,
        body: Program,
        shared: Collection[Value],
        weights: Mapping[Value, _Origins],
        weightless: Collection[Value],
        every_step: bool,
    ) -> None:
        self._body, self._every_step = body, every_step
        self._same, self._weightless = invariant(body.ops, shared), set(weightless)
        self._weights = dict(weights)
        self.nodes: list[Node] = []
        self.links: list[Link] = []
        self.marks: list[int] = []
        self.made_by: dict[Value, int] = {}

    def add(self, op: Op) -> None:
        if isinstance(op, Mark):
            self.marks.append(len(self.nodes))
            return
        marked, read = _is_marked(op), self._origins(op.inputs)
        cheap = self._weightless.issuperset(op.inputs) and not (op.effect or op.is_expensive)
        if not marked and (cheap or (op.outputs and op.outputs[0] in self._same)):
            self._weightless.update(op.outputs if cheap else ())
            self._weights.update((value, read) for value in op.outputs if value.ndim and read)
        elif isinstance(op, Rolled):
            self._add_rolled(op)
        else:
            self._add_nodes(op, marked, read)

    def _origins(self, values: Iterable[Value]) -> _Origins:
        return tuple(dict.fromkeys(x for value in values for x in self._weights.get(value, ())))

    def _link(self, values: Iterable[Value], target: int) -> None:
        self.links += [Link(self.made_by[v], target, v) for v in values if v in self.made_by]

    def _add_nodes(self, op: Op, marked: bool, read: _Origins) -> None:
        layers = _layers(op, marked, self._weights, self._every_step)
        looks_up = _looks_up(self._body, op)
        first, last = len(self.nodes), len(self.nodes) + len(layers) - 1
        for own in layers:
            self.nodes.append(Node(op, own, read, looks_up, len(own) / op.trips if own else 1.0))
        self._link(op.inputs, first)
        if isinstance(op, Scan) and layers[0]:
            consts, carries, stacked = op.parts(op.inputs)
            self.links += [Link(i, i + 1, value) for i in range(first, last) for value in carries]
            self._link((*consts, *stacked), last)
        if isinstance(op, Scan) and marked:
            start = first + _mark_ends_layer(op)
            self.marks += range(start, start + len(layers))
        self.made_by.update(dict.fromkeys(op.outputs, last))

    def _add_rolled(self, op: Rolled) -> None:
        """Each layer gets a node for each product with a weight, so that a cut can fall between."""
        inner, part_of = self._one_layer(op)
        body, parts = op.body, range(max(part_of) + 1)
        work, reads = [1.0 for _ in parts], [list[int]() for _ in parts]
        for node, part in zip(inner.nodes[1:-1], part_of[1:-1], strict=True):
            work[part] += node.share * _arithmetic(node.op)
            reads[part] += [int(origin.path) for origin in node.weights]
        shares = [own / sum(work) / op.length for own in work]

        starts = op.parts(body.inputs).carries
        carried = dict(zip(starts, op.parts(op.inputs).carries, strict=True))
        sources = {start: self.made_by.get(value) for start, value in carried.items()}
        self._link(op.inputs, len(self.nodes))
        for layer in op.order:
            first = len(self.nodes)
            for part in parts:
                read = self._origins(
                    self._layer_of(op, position, layer) for position in reads[part]
                )
                self.nodes.append(Node(op, (layer,), read, share=shares[part]))
            for link in inner.links:
                value, target = carried.get(link.value, link.value), first + part_of[link.target]
                source = sources.get(link.value, first + part_of[link.source])
                if source is not None and source != target:
                    self.links.append(Link(source, target, value))
            for mark in inner.marks:
                is_at_end = mark == len(inner.nodes) - 1
                self.marks.append(len(self.nodes) if is_at_end else first + part_of[mark])
            for start, end in zip(starts, body.outputs, strict=False):
                carried[start], sources[start] = end, first + part_of[inner.made_by.get(end, -1)]
        consts, _, stacked = op.parts(op.inputs)
        self._link((*consts, *stacked), len(self.nodes) - 1)
        self.made_by.update(dict.fromkeys(op.outputs, len(self.nodes) - 1))

    def _one_layer(self, op: Rolled) -> tuple["_Line", list[int]]:
        """The line of the body of `op`, and the part of a layer that each of its nodes is in.

        The first node stands for the layer before, and the last for the one after. In place of a
        path, a weight has the position of its operand.
        """
        body, operands = op.body, dict(zip(op.body.inputs, op.inputs, strict=True))
        carries = op.parts(body.inputs).carries
        others = {inner: outer for inner, outer in operands.items() if inner not in carries}
        weights = {}
        for position, (inner, outer) in enumerate(operands.items()):
            if inner in others and inner.ndim and outer in self._weights:
                weights[inner] = (Origin(str(position), inner.ndim),)
        shared = [inner for inner, outer in others.items() if outer in self._same]
        weightless = [inner for inner, outer in others.items() if outer in self._weightless]
        line = _Line(body, shared, weights, weightless, self._every_step)
        line.nodes.append(Node(op, (), ()))
        line.made_by.update(dict.fromkeys(carries, 0))
        for each in body.ops:
            line.add(each)
        line._link(body.outputs[: op.carries], len(line.nodes))
        line.nodes.append(line.nodes[0])

        graph = Graph(line.nodes, line.links, line.marks)
        products = [i for i, node in enumerate(line.nodes) if node.weights and node.is_product]
        starts = {graph.narrowest(a, b) for a, b in itertools.pairwise(products)}
        starts.update(mark for mark in line.marks if 1 < mark < len(line.nodes) - 1)
        return line, list(itertools.accumulate(int(i in starts) for i in range(len(line.nodes))))

    def _layer_of(self, op: Rolled, position: int, layer: int) -> Value:
        """The value behind an operand of `op` in one of its layers."""
        value = op.inputs[position]
        while position >= op.consts and (maker := self._body.producers.get(value)):
            if maker.name == "stack":
                return maker.inputs[layer]
            if maker.name != "convert_element_type":
                break
            value = maker.inputs[0]
        return value


def _looks_up(body: Program, op: Op) -> bool:
    def is_one_hot(value: Value) -> bool:
        source = body.producers.get(value)
        if source and (source.has(Trait.VIEW) or source.name in _KEEP_ONE_HOT):
            return is_one_hot(source.inputs[0])
        return source is not None and source.name == "eq"

    return op.name == "gather" or (op.name == "dot_general" and any(map(is_one_hot, op.inputs)))


def _layers(
    op: Op, marked: bool, weights: Collection[Value], every_step: bool
) -> Sequence[Sequence[int]]:
    """The layers of each node of `op`, in the order they run. An op that can't be cut has none."""
    if not isinstance(op, Scan) or not op.length:
        return [()]
    if not marked and not any(value in weights for value in op.stacked_inputs):
        return [()]
    count = op.length if marked or every_step or op.length <= _MOST_LAYERS else _RUNS
    bounds = (op.length * i // count for i in range(count + 1))
    return [op.order[start:stop] for start, stop in itertools.pairwise(bounds)]


def _is_marked(op: Op) -> bool:
    """Whether `op` is a scan with a mark in it. A mark that no cut could follow is refused."""
    marks = [inner for inner in op.walk() if isinstance(inner, Mark)]
    if marks and not isinstance(op, Scan):
        message = (
            f"A boundary inside {op.name} can't be a cut: its two sides would run on different "
            f"ranks. Move the mark out of the {op.name}."
        )
        raise JaxpipeError(message, where=marks[0].tag.where)
    return bool(marks) and isinstance(op, Scan) and op.length > 0


def _arithmetic(op: Op) -> float:
    work = work_of(op)
    inside = sum(_arithmetic(inner) for body in op.bodies for inner in body.ops)
    return work.flops + work.elementwise + op.trips * inside


def _mark_ends_layer(scan: Scan) -> bool:
    """Whether the scan's last mark is nearer, in arithmetic, to a layer's end than to its start.

    A scan can be cut only between layers, so the mark counts as being at the nearer end.
    """
    ops = scan.body.ops
    last = max(i for i, op in enumerate(ops) if any(isinstance(inner, Mark) for inner in op.walk()))
    costs = list(map(_arithmetic, ops))
    return sum(costs[: last + 1]) >= sum(costs[last + 1 :])
