"""Finds how one op runs on a micro-batch. For most ops, their sharding rule says that.

A matmul's rule is "ij,jk->ik". If the rows lie along `i`, a micro-batch reads its rows of the first
operand and all of the second, and makes its rows of the result. If they lie along `j`, as in a
weight's gradient, it reads its rows of both, and makes a term of the result.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxpipe.ir.analysis import only_sums
from jaxpipe.ir.control import carried
from jaxpipe.ir.layout import Sizes, ways
from jaxpipe.ir.ops import Collective, Constraint, Scan
from jaxpipe.ir.partitioned import Partitioned
from jaxpipe.ir.program import Op, Value
from jaxpipe.ir.traits import Trait
from jaxpipe.microbatching.custom import on_rows
from jaxpipe.microbatching.lookups import OwnRows
from jaxpipe.sharding.rule import Factor, Rule, Shard
from jaxpipe.sharding.rules import rule_for
from jaxpipe.sharding.rules.common import aligned, labels, with_local_shape


class Rows(NamedTuple):
    """Where the batch's rows lie in a value.

    The micro-batches take turns along the dimension `dim`, with `inner` entries each. One round of
    turns is a *block*. A batch that is reshaped from [time, rows] to [time * rows] has a block for
    each time step, and one that is sharded has a block for each shard.
    """

    dim: int
    inner: int

    def shifted(self, by: int) -> "Rows":
        return Rows(self.dim + by, self.inner)


@dataclass(frozen=True)
class RowSplit:
    """How to run an op on one micro-batch.

    Attributes:
      operands: The rows of each operand, or None for one that is read whole.
      results: The rows of each result, or None for one that is a term of the whole batch's.
      combine: How such terms combine: "sum", "max" or "min".
      starts: The positions of the operands that a sum starts from, which must count only once.
      params: The op's parameters that change.
      local: A rule's `local` function, which is traced in place of the op.
      factor: The rule's label for the rows.
    """

    operands: tuple[Rows | None, ...]
    results: tuple[Rows | None, ...]
    combine: str = "sum"
    starts: tuple[int, ...] = ()
    params: Mapping[str, Any] = field(default_factory=dict)
    local: Callable[..., Sequence[Any]] | None = None
    factor: Factor = None


@dataclass(frozen=True)
class Splitter:
    """Splits ops into `count` micro-batches."""

    count: int
    sizes: Sizes
    own_rows: OwnRows
    _known: dict[tuple[Op, int, Rows], RowSplit | None] = field(default_factory=dict)

    def fits(self, value: Value, rows: Rows) -> bool:
        """Whether `value` has whole blocks of such rows."""
        length = value.shape[rows.dim] if 0 <= rows.dim < value.ndim else 0
        return length > 0 and length % (self.count * rows.inner) == 0

    def blocks(self, value: Value, rows: Rows) -> int:
        return value.shape[rows.dim] // (self.count * rows.inner)

    def part_shape(self, value: Value, rows: Rows | None) -> tuple[int, ...]:
        """The shape of one micro-batch's part of `value`."""
        each = enumerate(value.shape)
        return tuple(n // self.count if rows and dim == rows.dim else n for dim, n in each)

    def split(self, op: Op, position: int, rows: Rows) -> RowSplit | None:
        """How `op` splits if an array has `rows`. Its `position` counts operands, then results."""
        key = op, position, rows
        if key not in self._known:
            self._known[key] = self._split(op, position, rows)
        return self._known[key]

    def _split(self, op: Op, position: int, rows: Rows) -> RowSplit | None:
        if op.effect:
            return None
        if isinstance(op, Scan):
            return self._scan_over_rows(op, position, rows)
        if isinstance(op, Collective):
            return self._collective(op, position, rows)
        if op.name == "reshape" and op.params["dimensions"] is None:
            return self._reshape(op, position, rows)
        # A scatter that overwrites can be split by rows too, if each writes only to itself.
        rule = rule_of(replace(op, name="scatter-add") if op.has(Trait.SCATTERS) else op)
        if rule is None:
            return None
        factor = (rule.operands + rule.results)[position][rows.dim]
        if factor is None:
            return self._whole_blocks(op, rows)
        parts = (*op.inputs, *op.outputs)[position].shape[rows.dim] // rows.inner
        if op.name == "gather" or op.has(Trait.SCATTERS):
            return self._indexing(op, rule, factor, parts)
        split = self._by_rule(op, rule, [factor], parts)
        return self._custom(op, rule, split) if split and isinstance(op, Partitioned) else split

    def _custom(self, op: Partitioned, rule: Rule, split: RowSplit) -> RowSplit | None:
        """The same `custom_partitioning` function on fewer rows, for the mesh to split later."""
        key = on_rows, op.params["partition"], split.factor, self.count
        found = op.body.once(key, partial(on_rows, op, rule, split.factor, self.count))
        if found is None:
            return None
        program, combine = found
        return replace(split, combine=combine, local=lambda _, *args: op.calling(program, *args))

    def _by_rule(
        self, op: Op, rule: Rule, factors: Sequence[Factor], parts: int
    ) -> RowSplit | None:
        """The split of `factors`, together, into `parts`, which are the micro-batches' turns."""
        found: list[Rows | None] = []
        for value, own in zip(op.inputs + op.outputs, rule.operands + rule.results, strict=True):
            dims = [dim for dim, label in enumerate(own) if label in factors]
            if any(value.shape[dim] % parts or not value.shape[dim] for dim in dims):
                return None
            found.append(Rows(dims[0], value.shape[dims[0]] // parts) if dims else None)
        operands, results = tuple(found[: len(op.inputs)]), tuple(found[len(op.inputs) :])
        if rule.local is with_local_shape:
            name = next(key for key in ("shape", "new_sizes", "slice_sizes") if key in op.params)
            shape = self.part_shape(op.outputs[0], results[0])
            return RowSplit(operands, results, params={name: shape})
        return RowSplit(operands, results, rule.combine, local=rule.local, factor=factors[0])

    def _reshape(self, op: Op, position: int, rows: Rows) -> RowSplit | None:
        """A reshape keeps the order of entries, so the micro-batches' turns keep their sizes."""
        arrays = *op.inputs, *op.outputs
        given, other = arrays[position], arrays[1 - position]
        turn = rows.inner * math.prod(given.shape[rows.dim + 1 :])
        for dim in range(other.ndim):
            if turn and other.size:
                inner, rest = divmod(turn, math.prod(other.shape[dim + 1 :]))
            else:  # Without entries, any split is right.
                inner, rest = divmod(rows.inner * other.shape[dim], given.shape[rows.dim])
            if not rest and self.fits(other, Rows(dim, inner)):
                before, after = (Rows(dim, inner), rows) if position else (rows, Rows(dim, inner))
                shape = self.part_shape(op.outputs[0], after)
                return RowSplit((before,), (after,), params={"new_sizes": shape})
        return None

    def _whole_blocks(self, op: Op, rows: Rows) -> RowSplit | None:
        """An op that joins or parts whole blocks, as when a model runs on two batches at once."""
        dim, block, params = rows.dim, self.count * rows.inner, op.params

        def shorter(lengths: Sequence[int]) -> tuple[int, ...]:
            return tuple(n // self.count if d == dim else n for d, n in enumerate(lengths))

        changes: dict[str, Any] = {}
        if op.name == "split":
            changes["sizes"] = tuple(n // self.count for n in params["sizes"])
        elif op.name == "slice" and not params["start_indices"][dim] % block:
            if params["strides"] and params["strides"][dim] > 1:
                return None
            changes = {key: shorter(params[key]) for key in ("start_indices", "limit_indices")}
        elif op.name == "pad" and not params["padding_config"][dim][0] % block:
            low, high, between = zip(*params["padding_config"], strict=True)
            if between[dim]:
                return None
            changes["padding_config"] = tuple(
                zip(shorter(low), shorter(high), between, strict=True)
            )
        elif op.name not in ("concatenate", "tile"):
            return None
        if not all(self.fits(value, rows) for value in (*op.inputs, *op.outputs) if value.ndim):
            return None
        operands = tuple(rows if value.ndim else None for value in op.inputs)
        return RowSplit(operands, (rows,) * len(op.outputs), params=changes)

    def _indexing(self, op: Op, rule: Rule, factor: Factor, parts: int) -> RowSplit | None:
        """A gather or a scatter. It may look rows up by their number only if each finds itself."""
        numbers, x = op.params["dimension_numbers"], op.inputs[0]
        factors, column = [factor], None
        windows = rule.results[0] if op.name == "gather" else rule.operands[2]
        looked_up = {}  # For a label of the operand, its dimension and its column of the indices.
        for i, dim in enumerate(numbers[2]):
            if (label := rule.operands[0][dim]) is not None and label not in windows:
                looked_up[label] = dim, i
        for label, (dim, i) in looked_up.items():
            if factor == label or factor in rule.operands[1]:
                along = self.own_rows.along(op.inputs[1], i, x.shape[dim])
                other = None if along is None else rule.operands[1][along]
                # Along a batch dimension, each row has an operand of its own to look into.
                if other not in (None, *rule.operands[0]) and factor in (label, other):
                    factors, column = [label, other], i
        if column is None and factor in looked_up:
            return None
        if (split := self._by_rule(op, rule, factors, parts)) is None:
            return None
        rows = split.operands[0]
        params = {}
        if op.name == "gather":
            sizes = map(min, op.params["slice_sizes"], self.part_shape(x, rows))
            params["slice_sizes"] = tuple(sizes)
        if column is not None and rows is not None:
            local = partial(_with_own_numbers, column, rows.inner, self.count, params)
            return RowSplit(split.operands, split.results, local=local)
        if split.results[0] is not None:
            return RowSplit(split.operands, split.results, params=params)
        own = rule_of(op)
        if own is None or factor not in own.operands[1]:
            return None
        starts = (0,) if own.combine == "sum" else ()
        return RowSplit(split.operands, split.results, own.combine, starts)

    def _scan_over_rows(self, scan: Scan, position: int, rows: Rows) -> RowSplit | None:
        """A scan whose steps take rows in turn, as `lax.map`'s do. Its carries may only sum."""
        first, count = scan.consts + scan.carries, len(scan.inputs)
        is_stack = first <= position < count or position >= count + scan.carries
        if rows.dim or not is_stack or not all(only_sums(scan.body, *x) for x in carried(scan)):
            return None
        return RowSplit(
            (None,) * first + (rows,) * len(scan.stacked_inputs),
            (None,) * scan.carries + (rows,) * (len(scan.outputs) - scan.carries),
            starts=tuple(range(scan.consts, first)),
        )

    def _collective(self, op: Collective, position: int, rows: Rows) -> RowSplit | None:
        """A collective in a user's `shard_map` moves whole blocks, or parts of every row."""
        if len(op.inputs) != 1 or len(op.outputs) != 1:
            return None
        arrays, params = (*op.inputs, *op.outputs), op.params
        given, other = arrays[position], arrays[1 - position]
        axis = params.get("all_gather_dimension", params.get("scatter_dimension", given.ndim))
        if given.ndim > other.ndim and rows.dim == axis:
            return None
        moved = rows.shifted(other.ndim - given.ndim if rows.dim >= axis else 0)
        before, after = (moved, rows) if position else (rows, moved)
        parts = ways(op.axes, self.sizes) if params.get("split_axis") == before.dim else 1
        if not self.fits(other, moved) or self.blocks(arrays[0], before) % parts:
            return None
        return RowSplit((before,), (after,))


def rule_of(op: Op) -> Rule | None:
    """The sharding rule of `op`, also if it is one that only returns its operand."""
    if isinstance(op, Constraint) or op.name == "name":
        return aligned(op, labels(op.outputs[0]), linear=((0,),))
    return rule_for(op)


def _with_own_numbers(
    column: int, inner: int, count: int, params: Any, shard: Shard, x: Any, indices: Any, *rest: Any
) -> Sequence[Any]:
    """Runs a gather or a scatter, with the rows in a `column` numbered within the micro-batch."""
    numbers = indices.astype(int)
    own = (numbers // (count * inner) * inner + numbers % inner).astype(indices.dtype)
    is_column = lax.broadcasted_iota(int, indices.shape, indices.ndim - 1) == column
    return shard.bind(x, jnp.where(is_column, own, indices), *rest, **params)
