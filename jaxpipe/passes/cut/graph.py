"""A loss as the cut sees it: a line of nodes, with the values that pass between them.

Most ops *float*: they read only weights, or cheaply derive something from the batch, and go
wherever they are needed. The others are nodes, and so is each layer of a scan.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxpipe.errors import JaxpipeError
from jaxpipe.ir.invariants import invariant
from jaxpipe.ir.layout import Layout
from jaxpipe.ir.ops import Mark, Scan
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

    Its `cost`, in seconds, includes its backward pass, and `weights` are those that it reads.
    It `looks_up` rows by their numbers, or by a product with a one-hot mask.
    """

    op: Op
    layers: Sequence[int]
    weights: tuple[Origin, ...]
    looks_up: bool
    cost: float = 0.0

    @property
    def layer(self) -> int | None:
        """The first of its layers. Only in a scan over time has it more than one."""
        return self.layers[0] if self.layers else None

    @property
    def stacked_inputs(self) -> Sequence[Value]:
        """What the node reads a layer of."""
        return (
            self.op.stacked_inputs if isinstance(self.op, Scan) and self.layer is not None else ()
        )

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
        """The graph with a cost for each node. The steps of a scan share its cost equally."""
        steps = Counter[Op]()
        for node in self.nodes:
            steps[node.op] += len(node.layers) or 1
        nodes = []
        for node in self.nodes:
            each = cost(node.op) / steps[node.op]
            nodes.append(replace(node, cost=each * (len(node.layers) or 1)))
        return replace(self, nodes=nodes)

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
    same = invariant(body.ops, origins)
    weights: dict[Value, tuple[Origin, ...]]
    weights = {value: (origin,) for value, origin in origins.items() if is_weight(value)}
    weightless = {value for value in body.inputs if value not in weights and value not in active}
    nodes: list[Node] = []
    links: list[Link] = []
    marks: list[int] = []
    made_by: dict[Value, int] = {}

    for op in body.ops:
        if isinstance(op, Mark):
            marks.append(len(nodes))
            continue
        marked = _is_marked(op)
        read = tuple(dict.fromkeys(w for value in op.inputs for w in weights.get(value, ())))
        cheap = weightless.issuperset(op.inputs) and not (op.effect or op.is_expensive)
        if not marked and (cheap or (op.outputs and op.outputs[0] in same)):
            weightless.update(op.outputs if cheap else ())
            weights.update((value, read) for value in op.outputs if value.ndim and read)
            continue

        layers = _layers(op, marked, weights, every_step)
        looks_up = _looks_up(body, op)
        first, last = len(nodes), len(nodes) + len(layers) - 1
        nodes += [Node(op, own, read, looks_up) for own in layers]
        links += [Link(made_by[value], first, value) for value in op.inputs if value in made_by]
        if isinstance(op, Scan) and layers[0]:
            consts, carries, stacked = op.parts(op.inputs)
            links += [Link(i, i + 1, value) for i in range(first, last) for value in carries]
            links += [Link(made_by[v], last, v) for v in (*consts, *stacked) if v in made_by]
        if isinstance(op, Scan) and marked:
            start = first + _mark_ends_layer(op)
            marks += range(start, start + len(layers))
        made_by.update(dict.fromkeys(op.outputs, last))
    return Graph(nodes, links, marks)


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


def _mark_ends_layer(scan: Scan) -> bool:
    """Whether the scan's last mark is nearer, in arithmetic, to a layer's end than to its start.

    A scan can be cut only between layers, so the mark counts as being at the nearer end.
    """
    ops = scan.body.ops
    last = max(i for i, op in enumerate(ops) if any(isinstance(inner, Mark) for inner in op.walk()))
    costs = [sum(x.flops + x.elementwise for x in map(work_of, op.walk())) for op in ops]
    return sum(costs[: last + 1]) >= sum(costs[last + 1 :])
