"""Products in which one axis could split either of two dimensions, as attention's scores.

With a split sequence, queries and keys both offer their axis to the scores. If each product of the
forward and the backward pass chose for itself, the scores would be resharded between them. So such
a product waits until nothing else can spread, and then one choice is made at a time.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from jaxpipe.ir.layout import Dims
from jaxpipe.ir.program import Value
from jaxpipe.ir.traits import Trait
from jaxpipe.partitioner.relations import Relation


class Contest(NamedTuple):
    """The axes that a product could take in several ways. The least contest is settled first.

    Attributes:
      is_open: Whether the result has none of the axes yet, so that the choice is a guess.
      gathered: The size of the operand that has the axes now, and is gathered if the result's way
        wins. Of queries and keys, that should be the keys, which have fewer heads.
    """

    is_open: bool
    gathered: int
    axes: frozenset[str]


def contest_in(
    relation: Relation, dims: Mapping[Value, Dims], weights: Collection[Value]
) -> Contest | None:
    """The contest in `relation`, if it is a product of two activations and has one."""
    if not (relation.op and relation.op.has(Trait.PRODUCT) and len(relation.operands) == 2):
        return None
    if any(value in weights for value, _ in relation.operands):
        return None
    left, right, result = (
        {axis: x for axes, x in zip(dims.get(value, ()), factors, strict=False) for axis in axes}
        for value, factors in (*relation.operands, *relation.results)
    )
    contested, gathered = set(), 0
    for (value, _), own, other in zip(relation.operands, (left, right), (right, left), strict=True):
        for axis, factor in own.items():
            is_summed = factor is not None and factor not in relation.results[0][1]
            has_rival = axis not in result and other.get(axis, factor) != factor
            if has_rival or (is_summed and axis not in other):
                contested.add(axis)
                gathered = value.size
    return (
        Contest(contested.isdisjoint(result), gathered, frozenset(contested)) if contested else None
    )
