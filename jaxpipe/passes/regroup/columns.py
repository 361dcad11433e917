"""Finds the values that have a fused weight's columns, and must all be reordered alike.

In `q, k, v = jnp.split(x @ w + b, 3, -1)`, the columns run from `w` and `b` through the product and
the sum, and *end* at the split. In the backward pass they start at a concatenation, and run to the
gradients of `w` and `b`. They can be reordered if no op on the way depends on their order, as a
`cumsum` along them would.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from jaxpipe.ir.layout import Axes, ways
from jaxpipe.ir.loop import Loop, Result
from jaxpipe.ir.ops import Barrier, Constraint, Scan
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import descendants
from jaxpipe.ir.sub_axes import are_whole, whole_axes
from jaxpipe.ir.traits import Trait
from jaxpipe.partitioner.dimensions import Dimension, relations_by_value, same_dimension
from jaxpipe.partitioner.inferred import Inferred
from jaxpipe.partitioner.relations import Relation
from jaxpipe.passes.regroup.order import Order, ranges_of
from jaxpipe.rolling.stacks import is_update

Fused = Mapping[tuple[Value, int], tuple[int, ...]]
"""For a value and one of its dimensions, the lengths of the pieces into which that is cut."""

_REDUCING = "dot_general", "reduce_sum"


@dataclass
class FusedColumns:
    """A dimension that runs from some weights, through the model, to their gradients.

    Attributes:
      axes: Those that split it.
      dims: Where each value has it.
      users: The ops that don't mind its order, and the `ends`.
      ends: The ops that cut it into its pieces, or make it of them, each with the dimension.
      weights: The step's own values from which the new order starts.
      gradients: Those with which it ends.
    """

    order: Order
    axes: Axes
    dims: dict[Value, int] = field(default_factory=dict)
    users: set[Op] = field(default_factory=set)
    ends: dict[Op, int] = field(default_factory=dict)
    weights: set[Value] = field(default_factory=set)
    gradients: set[Value] = field(default_factory=set)


def _programs(program: Program) -> list[Program]:
    """`program`, and the bodies of its loops and scans at any depth, each once."""
    bodies = dict.fromkeys(op.body for op in program.ops if isinstance(op, Loop | Scan))
    return list(dict.fromkeys([program, *(each for body in bodies for each in _programs(body))]))


def fused_values(program: Program) -> Fused:
    """The results of products with a weight, perhaps with a bias, that are only cut into pieces."""
    found = {}
    for body in _programs(program):
        for product in (op for op in body.ops if op.name == "dot_general"):
            value = product.outputs[0]
            while len(readers := body.consumers[value]) == 1 and readers[0].has(Trait.ELEMENTWISE):
                value = readers[0].outputs[0]
            for dim in range(value.ndim):
                if len(pieces := _pieces(body, value, dim)) > 1:
                    found[value, dim] = pieces
    return found


def _pieces(body: Program, value: Value, dim: int) -> tuple[int, ...]:
    """The lengths of the pieces of `dim` that the readers of `value` take apart, if any do."""
    bounds = {0, value.shape[dim]}
    for op in body.consumers[value]:
        is_stacking = op.name == "reshape" and op.outputs[0].ndim > value.ndim
        if op.name in ("split", "slice") or (is_stacking and _is_cut(body, op.outputs[0], dim)):
            bounds.update(bound for each in ranges_of(op, dim) for bound in each)
    ordered = sorted(bounds)
    return tuple(stop - start for start, stop in itertools.pairwise(ordered))


def _is_cut(body: Program, value: Value, dim: int) -> bool:
    """Whether entries along `dim` are taken one by one, as q, k and v are, and heads aren't."""
    for op in body.consumers[value]:
        if op.name == "transpose":
            return _is_cut(body, op.outputs[0], list(op.params["permutation"]).index(dim))
        if op.name in ("split", "unstack"):
            return bool(op.params["axis"] == dim)
        if op.name == "slice":
            return op.outputs[0].shape[dim] == 1 < value.shape[dim]
    return False


def find_columns(program: Program, fused: Fused, inferred: Inferred) -> list[FusedColumns]:
    """The columns that are split, and that can be reordered without touching activations."""
    walker, found, seen = _Walker(program), [], set[Value]()

    def follow(order: Order, axes: Axes, value: Value, dim: int) -> None:
        if value not in seen:
            columns = FusedColumns(order, axes)
            if walker.fill(columns, value, dim) and seen.isdisjoint(columns.dims):
                found.append(columns)
            seen.update(columns.dims)

    for (value, dim), pieces in fused.items():
        axes = inferred.layout(value).dims[dim]
        parts = ways(axes, inferred.sizes)
        if parts > 1 and are_whole(axes) and not any(length % parts for length in pieces):
            follow(Order(pieces, parts), whole_axes(axes), value, dim)
    # Only the weight connects a cotangent with its product, and the first layer's never meets it.
    producers = [pair for body in _programs(program) for pair in body.producers.items()]
    for order, axes in dict.fromkeys((columns.order, columns.axes) for columns in found):
        for value, op in producers:
            for dim in range(value.ndim):
                if value.shape[dim] == sum(order.pieces) and _is_end(order, op, value, dim):
                    follow(order, axes, value, dim)
    return found


class _Walker:
    """Follows a dimension along the relations that propagation uses."""

    def __init__(self, program: Program) -> None:
        self.program = program
        work = (op for op in program.ops if op.is_expensive or op.bodies)
        self.computed = descendants(program.ops, (value for op in work for value in op.outputs))
        self.neighbours: dict[Value, list[Op]] = defaultdict(list)
        for op in (op for body in _programs(program) for op in body.ops):
            for value in (*op.inputs, *op.outputs):
                self.neighbours[value].append(op)
        self.relations = relations_by_value(program)

    def fill(self, columns: FusedColumns, first: Value, dim: int) -> bool:
        """Fills in `columns`, starting from a dimension of `first`, and says whether that works."""
        due, length = [(first, dim)], first.shape[dim]
        while due:
            value, dim = due.pop()
            if value.shape[dim] != length or columns.dims.get(value, dim) != dim:
                columns.dims.setdefault(value, dim)  # So that no later walk starts from it.
                return False
            if value in columns.dims:
                continue
            columns.dims[value] = dim
            for relation in self._onward(columns, value):
                if relation.op is None or not _ignores_order(relation.op):
                    return False
                columns.users.add(relation.op)
                due += _paired(relation, value, dim)
        is_stored = bool(columns.weights or columns.gradients)
        return is_stored and all(self._agrees(columns, x) for x in columns.dims)

    def _onward(self, columns: FusedColumns, value: Value) -> list[Relation]:
        """The relations to follow from `value`. The optimizer's ops keep to the old order."""
        ops, maker = self.neighbours[value], self.program.producers.get(value)
        if value in self.program.consumers and value not in self.computed:
            columns.weights.add(value)
            ops = [op for op in ops if op is not maker and (op.bodies or op.name == "dot_general")]
            ops = [op for op in ops if not is_update(op)]
        elif maker and (maker.bodies or self._makes_gradient(maker, value, columns.dims[value])):
            columns.gradients.add(value)
            ops = [op for op in ops if op is maker or (isinstance(op, Scan) and not is_update(op))]
        ends = [op for op in ops if _is_end(columns.order, op, value, columns.dims[value])]
        columns.ends.update(dict.fromkeys(ends, columns.dims[value]))
        columns.users.update(ops)
        skipped = set(self.neighbours[value]).difference(ops).union(ends)
        return [relation for relation in self.relations[value] if relation.op not in skipped]

    def _makes_gradient(self, op: Op, result: Value, dim: int) -> bool:
        """Whether `op` sums over rows, and has the dimension from activations, not a weight."""
        relations = (x for x in self.relations[result] if x.op is op and op.name in _REDUCING)
        found = {value for x in relations for value, _ in _paired(x, result, dim)}
        return bool(found) and self.computed.issuperset(found)

    def _agrees(self, columns: FusedColumns, value: Value) -> bool:
        """Whether each user of `value` pairs its dimension only with others in the new order."""
        is_stored = value in columns.weights or value in columns.gradients
        if value in self.program.outputs and not is_stored:
            return False
        if value in columns.weights and self.program.producers.get(value) in columns.users:
            return False
        dim = columns.dims[value]

        def agrees(op: Op) -> bool:
            if op in columns.ends:
                return _is_end(columns.order, op, value, dim)
            paired = [set(_paired(x, value, dim)) for x in self.relations[value] if x.op is op]
            return bool(paired) and all(each and each <= columns.dims.items() for each in paired)

        return all(map(agrees, columns.users.intersection(self.neighbours[value])))


def _is_end(order: Order, op: Op, value: Value, dim: int) -> bool:
    """Whether `op` cuts `value` into the pieces of `order`, or makes it of them."""
    if op.name == "reshape":
        is_whole = value.ndim == min(op.inputs[0].ndim, op.outputs[0].ndim)
    else:
        is_whole = value in (op.inputs if op.name in ("split", "slice") else op.outputs)
    return is_whole and order.fits(op, dim)


def _ignores_order(op: Op) -> bool:
    """Whether `op` treats all entries alike along each dimension that its rule can split."""
    if isinstance(op, Loop | Scan | Barrier | Constraint | Result):
        return True
    is_plain = type(op) is Op and not op.effect
    return is_plain and (op.has(Trait.ELEMENTWISE | Trait.REARRANGES) or op.name in _REDUCING)


def _paired(relation: Relation, value: Value, dim: int) -> list[Dimension]:
    """`same_dimension`, but none for an op that gives `dim` two meanings, as `x @ x` does."""
    labels = {own[dim] for x, own in (*relation.operands, *relation.results) if x is value}
    return same_dimension(relation, value, dim) if len(labels) == 1 else []
