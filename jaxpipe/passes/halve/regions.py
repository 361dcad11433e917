"""Finds the ops around some collectives that can run in two halves, and how their arrays are cut.

The sharding rules tell how a dimension passes through an op, as they do for a mesh axis. So the
rows of a gather lead on to those of an MLP's matmuls, and to its reduce-scatter. They stop at
attention, which needs all positions, and at a weight's gradient, which sums over them. Such ops get
their operands joined.

Say that two devices have the rows 0 to 3 and 4 to 7. A gather of their first halves gives the rows
0, 1, 4 and 5. So a half of the gathered array is made of the halves of two *blocks*, and it stays
so until a reduce-scatter takes it back to one.
"""

import math
from collections.abc import Iterator, Mapping, Sequence, Set
from fractions import Fraction
from typing import NamedTuple

from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.scopes import declared_kernel
from jaxpipe.ir.traits import Trait
from jaxpipe.sharding.ops import FromRank, Local, Reshard
from jaxpipe.sharding.rules import rule_for
from jaxpipe.sharding.rules.common import LocalFunction, with_local_shape
from jaxpipe.sharding.rules.shapes import local_slice

_ANYWHERE = None, with_local_shape, local_slice
"""The `local` functions of rules that don't depend on where in an array a part lies."""


class Cut(NamedTuple):
    """The dimension `dim` is `blocks` equal blocks, and each half takes a half of every block."""

    dim: int
    blocks: int


Cuts = Mapping[Op, Sequence[Cut | None]]
"""For the ops that run in halves, the cut of each operand and result. None is for a whole one."""

_Place = tuple[int, Fraction]
"""A dimension and its blocks, as a multiple of those of the array where a region starts."""


def find_cuts(program: Program, collectives: Sequence[Reshard], dim: int) -> Cuts:
    """The cuts of all regions that start from the dimension `dim` of one of `collectives`."""
    matmuls = _nearest_matmuls(program, collectives)
    cuts: dict[Op, Sequence[Cut | None]] = {}
    seen: set[Op] = set()
    for start in sorted(collectives, key=lambda op: -op.inputs[0].size):
        if start not in seen and dim < start.inputs[0].ndim - 1:
            region = _region(program, start.inputs[0], dim, matmuls, seen)
            seen.update(region)
            if start in region and not matmuls.isdisjoint(region):
                cuts |= _in_whole_blocks(region)
    return cuts


def local_function(op: Op) -> LocalFunction | None:
    """What runs `op` on a part of its arrays, if the primitive itself can't."""
    if isinstance(op, Local):
        return op.function
    return rule.local if type(op) is Op and (rule := rule_for(op)) else None


def _nearest_matmuls(program: Program, collectives: Sequence[Op]) -> set[Op]:
    """The matmuls that only cheap ops separate from one of `collectives`, before it or after."""
    found = set()
    for is_forward in True, False:
        reached = {
            value for op in collectives for value in (op.outputs if is_forward else op.inputs)
        }
        for op in program.ops if is_forward else reversed(program.ops):
            near, far = (op.inputs, op.outputs) if is_forward else (op.outputs, op.inputs)
            if reached.isdisjoint(near):
                continue
            if op.has(Trait.PRODUCT):
                found.add(op)
            elif not op.is_expensive:
                reached.update(far)
    return found


def _region(
    program: Program, start: Value, dim: int, matmuls: Set[Op], taken: Set[Op]
) -> dict[Op, Sequence[_Place | None]]:
    """The ops that the dimension `dim` of `start` leads to, other than those `taken`."""
    region: dict[Op, Sequence[_Place | None]] = {}
    due, reached = [(start, (dim, Fraction(1)))], {start}
    for value, place in due:  # It grows meanwhile.
        for op in _neighbours(program, value):
            if op in region or op in taken or not (places := _places(op, value, place)):
                continue
            # Other matmuls are halved only along a batch dimension. So attention's scores aren't.
            if op.is_expensive and op not in matmuls and None in places:
                continue
            region[op] = places
            for array, its_place in zip((*op.inputs, *op.outputs), places, strict=True):
                if its_place and array not in reached:
                    reached.add(array)
                    due.append((array, its_place))
    return region


def _neighbours(program: Program, value: Value) -> Iterator[Op]:
    yield from program.consumers[value]
    if value in program.producers:
        yield program.producers[value]


def _places(op: Op, value: Value, place: _Place) -> list[_Place | None]:
    """Where each array of `op` is cut if `value` is cut at `place`, or nothing if it can't be."""
    arrays, (dim, blocks) = (*op.inputs, *op.outputs), place
    if isinstance(op, Reshard | FromRank):
        return [(dim, blocks * Fraction(x.shape[dim], value.shape[dim] or 1)) for x in arrays]
    if type(op) not in (Op, Local) or op.effect or op.bodies or declared_kernel(op.tag.scope):
        return []
    if local_function(op) not in _ANYWHERE or (rule := rule_for(op)) is None:
        return []
    labels = *rule.operands, *rule.results
    factor = labels[arrays.index(value)][dim]
    if factor is None or not all(factor in factors for factors in rule.results):
        return []
    return [(factors.index(factor), blocks) if factor in factors else None for factors in labels]


def _in_whole_blocks(region: Mapping[Op, Sequence[_Place | None]]) -> Cuts:
    """The cuts with the fewest blocks, or none if some array's blocks can't be halved."""
    scale = math.lcm(*(x[1].denominator for places in region.values() for x in places if x))
    cuts = {}
    for op, places in region.items():
        cuts[op] = [Cut(x[0], int(x[1] * scale)) if x else None for x in places]
        for value, cut in zip((*op.inputs, *op.outputs), cuts[op], strict=True):
            if cut and (not value.size or value.shape[cut.dim] % (2 * cut.blocks)):
                return {}
    return cuts
