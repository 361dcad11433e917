"""Spreads mesh axes from value to value, along relations."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from jaxpipe.ir.layout import Axes, Dims, Sizes, ways
from jaxpipe.ir.program import Value
from jaxpipe.ir.traits import Trait
from jaxpipe.partitioner.relations import Relation
from jaxpipe.sharding.reshapes import is_plain_reshape, reshaped
from jaxpipe.sharding.rule import Factor, Factors

Closed = Mapping[Value, Collection[int]]
"""For some values, the dimensions that take no more axes."""


def closing(values: Iterable[Value]) -> dict[Value, Collection[int]]:
    """Closes all dimensions of `values`."""
    return {value: range(value.ndim) for value in values}


class Spread:
    """The axes on each value's dimensions. They only ever grow."""

    def __init__(
        self, sizes: Sizes, weights: Collection[Value], relations: Sequence[Relation]
    ) -> None:
        self.sizes, self.weights = sizes, weights
        self.touching: dict[Value, list[Relation]] = {}
        for relation in relations:
            for value in relation.values:
                self.touching.setdefault(value, []).append(relation)
        self.dims: dict[Value, Dims] = {}

    def sharded(self) -> dict[Value, Dims]:
        return {value: dims for value, dims in self.dims.items() if any(dims)}

    def run(
        self,
        relations: Sequence[Relation],
        axes: Collection[str],
        closed: Closed,
        larger_first: bool = False,
    ) -> None:
        """Spreads `axes` as far as they go, but not into the `closed` dimensions of values.

        With `larger_first`, they don't pass from a small array to a large one that it is only
        broadcast to. A split bias is then gathered, and doesn't split the activations.
        """
        touching, given = self.touching, set(relations)
        due: set[Relation] = set()
        for value, dims in self.dims.items():
            if any(axis in axes for held in dims for axis in held):
                due.update(given.intersection(touching.get(value, ())))
        while due:
            for relation in (*relations, *reversed(relations)):
                if relation in due:
                    changed = self._step(relation, axes, closed, larger_first)
                    for value in (*changed, *self._through_reshape(relation, axes, closed)):
                        due.update(given.intersection(touching[value]))
                    due.discard(relation)

    def add(self, value: Value, axes: Axes, order: Sequence[int]) -> None:
        """Puts `axes` on the first dimension that they divide, if possible one not yet split.

        If they divide none together, each goes where it can.
        """
        dims = self.dims.get(value, ((),) * value.ndim)
        axes = tuple(axis for axis in axes if not any(axis in held for held in dims))
        for dim in sorted(order, key=lambda dim: bool(dims[dim])):
            if value.shape[dim] % ways((*dims[dim], *axes), self.sizes) == 0:
                self.dims[value] = (*dims[:dim], (*dims[dim], *axes), *dims[dim + 1 :])
                return
        for axis in axes if len(axes) > 1 else ():
            self.add(value, (axis,), order)

    def _step(
        self, relation: Relation, allowed: Collection[str], closed: Closed, larger_first: bool
    ) -> list[Value]:
        """Makes the values of `relation` agree where they can, and returns those that changed."""
        (first, labels), *others = *relation.results, *relation.operands
        dims = self.dims.get(first)
        if all(not x or (x == labels and self.dims.get(value) == dims) for value, x in others):
            return []  # This is the usual case: an elementwise op whose arrays agree already.

        # Where an axis could go two ways, results decide, and then weights.
        arrays = [
            *relation.results,
            *sorted(relation.operands, key=lambda x: x[0] not in self.weights),
        ]
        split: dict[Factor, Axes] = {}
        for value, factors in _leading(relation, arrays) if larger_first else arrays:
            for axes, factor in zip(self.dims.get(value, ()), factors, strict=False):
                if factor is not None and axes:
                    taken = [axis for held in split.values() for axis in held]
                    held = split.get(factor, ())
                    split[factor] = self._extend(
                        held, axes, taken, relation.lengths[factor], self.sizes
                    )

        changed = []
        for value, factors in arrays:
            old = self.dims.get(value, ((),) * value.ndim)
            new = list(old)
            for dim, factor in enumerate(factors):
                if factor in split and dim not in closed.get(value, ()):
                    taken = [axis for held in new for axis in held]
                    new[dim] = self._extend(new[dim], split[factor], taken, 0, allowed)
            if tuple(new) != old:
                self.dims[value] = tuple(new)
                changed.append(value)
        return changed

    def _through_reshape(
        self, relation: Relation, allowed: Collection[str], closed: Closed
    ) -> list[Value]:
        """Like `_step`, for the axes that a reshape divides among dimensions, or brings together.

        They stay off the last dimension, which the next op mostly needs whole, as a head's width.
        """
        changed = []
        pair = relation.values
        for source, target in (pair, pair[::-1]) if is_plain_reshape(relation.op) else ():
            if sum(map(len, dims := self.dims.get(source, ()))) < 2:
                continue
            old = self.dims.get(target, ((),) * target.ndim)
            new = list(old)
            for dim, axes in enumerate(reshaped(dims, source.shape, target.shape, self.sizes)):
                is_last_piece = dim == target.ndim - 1 and target.shape[-1] < source.shape[-1]
                if not is_last_piece and dim not in closed.get(target, ()):
                    new[dim] = self._extend(new[dim], axes, sum(new, ()), 0, allowed)
            if tuple(new) != old:
                self.dims[target] = tuple(new)
                changed.append(target)
        return changed

    def _extend(
        self, held: Axes, axes: Axes, taken: Collection[str], length: int, allowed: Collection[str]
    ) -> Axes:
        """`held`, continued as `axes` for as long as those are free and divide `length`."""
        if axes[: len(held)] != held:
            return held
        for axis in axes[len(held) :]:
            if axis in taken or axis not in allowed or length % ways((*held, axis), self.sizes):
                break
            held += (axis,)
        return held


def _leading(
    relation: Relation, arrays: Sequence[tuple[Value, Factors]]
) -> Sequence[tuple[Value, Factors]]:
    """`arrays`, less what is broadcast, a reduction's result, and a scatter's indices."""
    op, largest = relation.op, max(value.size for value, _ in arrays)
    if op and (op.has(Trait.ELEMENTWISE | Trait.REDUCES) or op.name == "broadcast_in_dim"):
        return [each for each in arrays if each[0].size == largest]
    if op and op.has(Trait.SCATTERS):
        return [each for each in arrays if each[0] is not op.inputs[1]]
    return arrays
