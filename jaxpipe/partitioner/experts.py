"""Partitions ragged products, as in a mixture of experts that drops no token.

Weights that are split by expert stay where they are. The tokens are gathered, and each device
multiplies the rows that it owns (see `sharding/ragged.py`). Summing that result over the devices
would send the experts' hidden activations, which are several times wider than the tokens. But the
next product reads only the same rows, and an activation function works row by row. So such ops run
on each device's own rows, and only the last result is summed.
"""

from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

from jaxpipe.ir.layout import Axes, Layout, ways
from jaxpipe.ir.program import Op, Value
from jaxpipe.partitioner.scope import Scope, layout_of
from jaxpipe.sharding.ops import Local
from jaxpipe.sharding.ragged import GROUPS, ROWS, SHARES, KeepOwnedRows, Labels, LocalProduct
from jaxpipe.sharding.rule import Factor, Rule, Split, operand_layout, result_layout
from jaxpipe.sharding.rules import rule_for
from jaxpipe.sharding.solver import Array, Solution, reshard_bytes, solve

_PRODUCT = "ragged_dot_general"


class _Owners(NamedTuple):
    """Who owns which rows: the group sizes, and the axes that split `GROUPS` and `SHARES`."""

    sizes: Value
    groups: Axes
    shares: Axes

    @property
    def axes(self) -> Axes:
        return self.groups + self.shares


class _Owned(NamedTuple):
    """A form of a value that is right in the rows that a device owns, and zero in the others.

    Attributes:
      dims: See `Labels.row_dims`.
    """

    form: Value
    owners: _Owners
    dims: tuple[int, ...]


class Experts:
    """Partitions the ragged products of a scope's program, and the row-wise ops that follow them.

    Each result is an ordinary partial sum to the scope. If that reduces it, and only these ops read
    it, the reduction is dead code.
    """

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self._owned: dict[Value, _Owned] = {}
        self._groups: dict[Value, Axes] = {}

    def partition(self, op: Op) -> bool:
        """Adds the local form of the primitive `op`, if it is such an op, and says whether."""
        if op.name == _PRODUCT:
            return self._product(op)
        return any(value in self._owned for value in op.inputs) and self._row_by_row(op)

    def _product(self, op: Op) -> bool:
        scope, labels, sizes = self.scope, Labels.of(op), self.scope.context.sizes
        if GROUPS not in (*labels.right, *labels.result) or not op.inputs[0].size:
            return False
        groups = self._group_axes(op, labels)
        rows = self._row_axes(op, labels, groups)
        if not (groups or rows):
            return False
        owners = _Owners(op.inputs[2], groups, rows)
        split: dict[Factor, Axes] = {GROUPS: groups, SHARES: rows} if groups else {ROWS: rows}
        split = {factor: axes for factor, axes in split.items() if axes}
        split |= self._split_of_the_rest(op, owners.axes)

        inputs = []
        for value, factors in zip(op.inputs, labels.operands, strict=True):
            layout, owned = operand_layout(factors, split), self._owned.get(value)
            dims = labels.row_dims(factors) if ROWS in factors else None
            if owned and (owned.owners, owned.dims) == (owners, dims) and _has(owned, layout):
                inputs.append(owned.form)
            else:
                inputs.append(scope.get(value, layout.on(scope.rank(op.tag)), op.tag))
        local = LocalProduct.split_by(op, split, ways(owners.axes, sizes) if groups else 1)
        [y] = self._add(local, inputs, [result_layout(labels.result, split, "sum")])
        scope.own[op.outputs[0]] = y
        if groups and ROWS in labels.result:
            self._remember(op, op.outputs[0], _Owned(y, owners, labels.row_dims(labels.result)))
        return True

    def _group_axes(self, op: Op, labels: Labels) -> Axes:
        """Those that split the experts' weights. A gradient is split as its weight is."""
        scope, (_, weight, sizes) = self.scope, op.inputs
        if GROUPS in labels.right:
            layout = scope.settled(weight, op.tag)
            self._groups[sizes] = layout.dims[labels.right.index(GROUPS)]
        inferred = scope.inferred(op.outputs[0], op.tag).dims[0]
        axes = self._groups.get(sizes, inferred)
        return tuple(axis for axis in axes if axis != scope.excluded_axis(op.tag))

    def _row_axes(self, op: Op, labels: Labels, groups: Axes) -> Axes:
        """The other axes that should divide the rows.

        Sorting the tokens by expert leaves them whole, so the batch's axes would all do the same.
        """
        scope, sizes = self.scope, self.scope.context.sizes
        held = dict(zip(labels.left, scope.settled(op.inputs[0], op.tag).dims, strict=True))
        taken = {*groups, scope.excluded_axis(op.tag)}
        taken.update(axis for label in labels.tokens if label != ROWS for axis in held[label])
        batch = [axis for axis in sizes if axis in scope.context.inferred.batch_axes]
        length, found = op.inputs[0].shape[labels.left.index(ROWS)], list[str]()
        for axis in dict.fromkeys((*held[ROWS], *batch)):
            if axis not in taken and (groups or length % ways((*found, axis), sizes) == 0):
                found.append(axis)
        return tuple(found)

    def _split_of_the_rest(self, op: Op, taken: Collection[str]) -> Split:
        """How the axes that aren't `taken` split the product's other factors."""
        scope, rule = self.scope, rule_for(op)
        assert rule is not None

        def array(value: Value, layout: Layout) -> Array:
            dims = tuple(tuple(a for a in axes if a not in taken) for axes in layout.dims)
            return Array(value.shape, value.itemsize, (Layout(dims),))

        def seen(value: Value) -> Layout:
            owned = self._owned.get(value)
            return layout_of(owned.form) if owned else scope.settled(value, op.tag)

        return solve(
            rule,
            tuple(rule.lengths(op).items()),
            tuple(array(value, seen(value)) for value in op.inputs),
            tuple(array(value, scope.inferred(value, op.tag)) for value in op.outputs),
            tuple(scope.context.sizes.items()),
            scope.excluded_axis(op.tag),
            may_defer=True,
            is_product=True,
        ).split

    def _row_by_row(self, op: Op) -> bool:
        """Runs `op` on the owned rows, unless its other operands would cost more to bring there."""
        scope, rank = self.scope, self.scope.rank(op.tag)
        position, value = next((i, x) for i, x in enumerate(op.inputs) if x in self._owned)
        first = self._owned[value]
        if (rule := _row_wise_rule(op, position, first.dims)) is None:
            return False
        factors, owners = rule.operands[position], first.owners
        rows = [factors[d] for d in first.dims]
        split = {f: x for f, x in zip(factors, layout_of(first.form).dims, strict=True) if x}
        lengths, sizes = rule.lengths(op), scope.context.sizes
        if any(f is None or lengths[f] % ways(axes, sizes) for f, axes in split.items()):
            return False

        layouts = [operand_layout(labels, split) for labels in rule.operands]
        forms, sent = {}, 0.0
        for i, (x, labels) in enumerate(zip(op.inputs, rule.operands, strict=True)):
            owned = self._owned.get(x)
            is_alike = owned and owned.owners == owners and [labels[d] for d in owned.dims] == rows
            if owned and is_alike and _has(owned, layouts[i]):
                forms[i] = owned.form
            else:
                array = scope.operand(x, op.tag)
                sent += min(reshard_bytes(array, held, layouts[i], sizes) for held in array.layouts)
        results = [result_layout(labels, split, rule.combine) for labels in rule.results]
        if 4 * sent > first.form.nbytes or any(x.combine != "sum" for x in results):
            return False

        inputs = [
            forms[i] if i in forms else scope.get(x, layouts[i].on(rank), op.tag)
            for i, x in enumerate(op.inputs)
        ]
        results = [x.with_partial((*x.partial, *owners.axes)) for x in results]
        local = Local.of(op, split, rule.local) if split and rule.local else op
        by_row = operand_layout((*rows[:-1], None), split).on(rank)
        counts = scope.get(owners.sizes, by_row, op.tag)
        made = zip(op.outputs, rule.results, self._add(local, inputs, results), strict=True)
        for y, labels, unmasked in made:
            dims, form = tuple(map(labels.index, rows)), scope.local(y, layout_of(unmasked))
            mask = partial(KeepOwnedRows, dims=dims, groups=owners.groups, shares=owners.shares)
            scope.builder.add(mask((unmasked, counts), (form,), op.tag))
            scope.own[y] = form
            self._remember(op, y, _Owned(form, owners, dims))
        return True

    def _add(self, op: Op, inputs: Sequence[Value], layouts: Sequence[Layout]) -> Sequence[Value]:
        scope, rank = self.scope, self.scope.rank(op.tag)
        outputs = [scope.local(y, x.on(rank)) for y, x in zip(op.outputs, layouts, strict=True)]
        return scope.builder.add(op.rewired(inputs, outputs, op.tag))

    def _remember(self, op: Op, value: Value, owned: _Owned) -> None:
        """Offers `owned` to the readers of `value`, unless one of them needs the sum anyway."""

        def follows(reader: Op) -> bool:
            if (reader.tag.chunk, reader.tag.rank) != (op.tag.chunk, op.tag.rank):
                return False
            position = reader.inputs.index(value)
            return reader.name == _PRODUCT or bool(_row_wise_rule(reader, position, owned.dims))

        program = self.scope.program
        is_complete = set(layout_of(owned.form).partial) == set(owned.owners.axes)
        is_internal = value not in program.outputs
        if is_complete and is_internal and all(map(follows, program.consumers[value])):
            self._owned[value] = owned


def expert_layouts(
    op: Op, operands: Sequence[Layout], result: Layout, batch_axes: Collection[str]
) -> Solution | None:
    """Roughly how `Experts` would run `op` on such `operands`, or None if it leaves `op` alone.

    The tokens stay as they are. The batch's axes divide the rows, unless they split the experts.
    """
    if op.name != _PRODUCT or GROUPS not in (*(labels := Labels.of(op)).right, *labels.result):
        return None
    left, right, sizes = (Layout(layout.dims) for layout in operands)
    if GROUPS in labels.right:
        by_expert = right.dims[labels.right.index(GROUPS)]
        right = right.without(*(axis for axis in batch_axes if axis not in by_expert))
    summed = {*batch_axes, *left.sharded, *right.sharded}.difference(result.sharded)
    return Solution({}, (left, right, sizes), (result.with_partial(summed),))


def _has(owned: _Owned, layout: Layout) -> bool:
    return layout_of(owned.form).dims == layout.dims


def _row_wise_rule(op: Op, position: int, dims: Sequence[int]) -> Rule | None:
    """The rule of `op`, if it is cheap and treats each row of the operand at `position` apart."""
    if op.primitive is None or op.is_expensive or op.effect or (rule := rule_for(op)) is None:
        return None
    x = op.inputs[position]
    for d in dims:
        factor = rule.operands[position][d]
        if factor is None or not all(factor in labels for labels in rule.results):
            return None
        arrays = zip((*op.inputs, *op.outputs), rule.operands + rule.results, strict=True)
        if any(factor in f and v.shape[f.index(factor)] != x.shape[d] for v, f in arrays):
            return None
    return None if any(y.size > x.size or y.is_key for y in op.outputs) else rule
