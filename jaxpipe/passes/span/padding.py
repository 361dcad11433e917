"""Lengthening a dimension that the ranks don't divide, without changing any result.

An array's *padded form* has all its dimensions of that length padded. An op runs on padded forms if
it treats the entries along those dimensions independently. The padding may then hold anything, even
a NaN, so it is masked before it is reduced. Any other op gets its operands without padding.
"""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpipe.ir.loop import Loop, Result
from jaxpipe.ir.ops import Barrier, Constraint, Scan
from jaxpipe.ir.program import Op, Program, Tag, Value
from jaxpipe.ir.reductions import identity_of
from jaxpipe.ir.rewrite import Builder, prune
from jaxpipe.ir.traits import Trait
from jaxpipe.sharding.rule import Rule
from jaxpipe.sharding.rules import rule_for
from jaxpipe.target.platform import TPU_TILE

_SHAPE_PARAMETERS = "shape", "new_sizes", "slice_sizes"


@dataclass(frozen=True)
class Padding:
    """A dimension of `length`, which other axes split into `parts`, each with a `gap` at its end.

    Padding each part by itself means that no entry changes its place along those axes.
    """

    length: int
    parts: int
    gap: int

    @staticmethod
    def of(length: int, parts: int, ranks: int) -> "Padding":
        """If there must be a gap, it also fills a product's tiles, where that adds under 2%."""
        part, tiles = length // parts, ranks * TPU_TILE[1]
        multiple = tiles if part % ranks and -part % tiles < part / 50 else ranks
        return Padding(length, parts, -part % multiple)

    @property
    def part(self) -> int:
        return self.length // self.parts

    @property
    def padded(self) -> int:
        return self.length + self.parts * self.gap

    def dims(self, value: Value) -> list[int]:
        return [dim for dim, n in enumerate(value.shape) if n == self.length]

    def shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.padded if n == self.length else n for n in shape)

    def resize(self, x: Any, dims: Sequence[int], change: int) -> list[Any]:
        """`x` with `change` zeros after each part of `dims`, or fewer if that is negative."""
        for dim in dims:
            before, after = x.shape[:dim], x.shape[dim + 1 :]
            x = x.reshape(*before, self.parts, x.shape[dim] // self.parts, *after)
            if change < 0:
                x = lax.slice_in_dim(x, 0, self.part, axis=dim + 1)
            else:
                config = [(0, change * (d == dim + 1), 0) for d in range(x.ndim)]
                x = lax.pad(x, np.zeros((), x.dtype), config)
            x = x.reshape(*before, self.parts * x.shape[dim + 1], *after)
        return [x]

    def masked(self, x: Any, dims: Sequence[int], combine: str) -> list[Any]:
        """`x`, with the identity of `combine` in the gaps of `dims`."""
        for dim in dims:
            offsets = lax.broadcasted_iota("int32", x.shape, dim) % (self.part + self.gap)
            x = lax.select(offsets < self.part, x, lax.full_like(x, identity_of(combine, x.dtype)))
        return [x]

    def iota(self, like: Value, dim: int) -> list[Any]:
        """The position that each entry of a padded form has in the array itself."""
        places = lax.broadcasted_iota("int32", self.shape(like.shape), dim)
        return [(places - places // (self.part + self.gap) * self.gap).astype(like.dtype)]

    def indices(self, indices: Any, columns: Sequence[bool], clamps: bool) -> list[Any]:
        """`indices`, pointing into the padded form in `columns`. Those out of bounds stay so."""
        wide = indices if indices.dtype.itemsize >= 4 else indices.astype("int32")
        inside = jnp.clip(wide, 0, self.length - 1)
        moved = inside + inside // self.part * self.gap
        if not clamps:
            moved = jnp.where(wide < self.length, jnp.where(wide < 0, wide, moved), self.padded)
        return [jnp.where(lax.broadcast_to_rank(jnp.array(columns), wide.ndim), moved, wide)]


def pad_chunks(program: Program, loop: Loop, chunks: Collection[int], padding: Padding) -> Program:
    """`program`, with `chunks` of `loop` running on padded forms."""
    outer, inner = _Padder(padding), _Padder(padding)
    inner.gradients = loop.body.outputs[loop.first_gradient :]
    weights = {value: inner.padded_input(value, is_zero=True) for value in loop.shared_inputs}
    for op in loop.body.ops:
        inner.add(op, pads=op.tag.chunk in chunks)

    for op in program.ops:
        if op is not loop:
            # A tied weight's gradients are added before they are cut back, so that the two can
            # share an accumulator.
            outer.add(op, pads=op.has(Trait.ADDS) and all(map(outer.made.__contains__, op.inputs)))
            continue
        shared = dict(zip(loop.shared_inputs, loop.shared_operands, strict=True))
        shared |= {new: outer.padded(shared[old], op.tag) for old, new in weights.items()}
        summands = [inner.made.get(value, value) for value in loop.body.outputs]
        outputs = [
            outer.result(total) if value in inner.made else total
            for value, total in zip(loop.body.outputs, loop.outputs, strict=True)
        ]
        body = prune(inner.builder.program(loop.body.inputs, summands))
        outer.builder.add(replace(loop, outputs=tuple(outputs)).with_shared_inputs(body, shared))
        outer.unpad(loop)
    return outer.builder.program(program.inputs, program.outputs)


class _Padder:
    """Rewrites a program op by op. Each value stays defined, and what isn't read is pruned later.

    Attributes:
      made: The padded form of each value that is made or given in that form.
      gradients: The results of a loop's body that may be accumulated in their padded forms.
    """

    def __init__(self, padding: Padding) -> None:
        self.padding, self.builder = padding, Builder()
        self.made: dict[Value, Value] = {}
        self.gradients: Collection[Value] = ()
        self._copies: dict[Hashable, Value] = {}
        self._zero: set[Value] = set()  # The padded forms whose gaps hold zeros.

    def result(self, value: Value) -> Value:
        """A new value for the padded form of `value`."""
        if not self.padding.dims(value):
            return value
        return self.made.setdefault(value, replace(value, shape=self.padding.shape(value.shape)))

    def padded_input(self, value: Value, is_zero: bool) -> Value:
        new = value if value.is_key else self.result(value)
        self._zero.update([new] if is_zero else ())
        return new

    def padded(self, value: Value, tag: Tag) -> Value:
        """The padded form of `value`, for an op with `tag`. Jobs share no copy."""
        dims, key = self.padding.dims(value), (value, tag.role, tag.chunk)
        if value in self.made or value.is_key or not dims:
            return self.made.get(value, value)
        if key not in self._copies:
            pad = partial(self.padding.resize, dims=dims, change=self.padding.gap)
            [self._copies[key]] = self.builder.call(pad, [value], tag)
            self._zero.add(self._copies[key])
        return self._copies[key]

    def unpad(self, op: Op) -> None:
        """Defines those results of `op` that were made in their padded forms."""
        for value in (value for value in op.outputs if value in self.made):
            dims = self.padding.dims(value)
            cut = partial(self.padding.resize, dims=dims, change=-self.padding.gap)
            self._define(value, cut, [self.made[value]], op.tag)

    def add(self, op: Op, pads: bool) -> None:
        """Adds `op`: on padded forms if it `pads` and can run on them, and else as it is."""
        long = [value for value in (*op.inputs, *op.outputs) if self.padding.dims(value)]
        if isinstance(op, Result):
            pads &= op.outputs[0] in self.gradients
        if not (pads and long) or any(value.is_key for value in long):
            self.builder.add(op)
            return
        if isinstance(op, Scan) and op.length != self.padding.length:
            self._scan(op)
        elif isinstance(op, Barrier | Constraint | Result):
            self._copy(op, [self.padded(value, op.tag) for value in op.inputs])
        elif op.name == "iota" and op.params["dimension"] in self.padding.dims(op.outputs[0]):
            iota = partial(self.padding.iota, op.outputs[0], op.params["dimension"])
            self._define(self.result(op.outputs[0]), iota, [], op.tag)
        elif rule := self._rule(op):
            self._copy(op, self._operands(op, rule))
        else:
            self.builder.add(op)
            return
        self.unpad(op)

    def _define(self, value: Value, fn: Any, args: Sequence[Value], tag: Tag) -> None:
        """Adds the ops of `fn`, the last of which makes its result. That becomes `value`."""
        self.builder.call(fn, args, tag)
        last = self.builder.ops.pop()
        self.builder.add(last.rewired(last.inputs, [value], last.tag))

    def _copy(self, op: Op, inputs: Sequence[Value]) -> None:
        shapes = {x: self.padding.shape(op.params[x]) for x in _SHAPE_PARAMETERS if x in op.params}
        if op.name == "slice":
            each = zip(op.params["limit_indices"], op.inputs[0].shape, inputs[0].shape, strict=True)
            shapes["limit_indices"] = tuple(limit + new - old for limit, old, new in each)
        new = op.rewired(inputs, list(map(self.result, op.outputs)), op.tag)
        self.builder.add(replace(new, params={**op.params, **shapes}))
        keeps_zeros = op.name in ("convert_element_type", "transpose")
        if keeps_zeros and inputs[0] in self._zero:
            self._zero.update(new.outputs)

    def _rule(self, op: Op) -> Rule | None:
        """The rule of `op`, if it treats the entries along the padded dimensions apart."""
        is_known = op.name == "dot_general" or (op.is_harmless and "random" not in op.name)
        if not is_known or (rule := rule_for(op)) is None:
            return None
        arrays = zip((*op.inputs, *op.outputs), rule.operands + rule.results, strict=True)
        dims = {pair for value, labels in arrays for pair in zip(labels, value.shape, strict=True)}
        long = {label for label, n in dims if n == self.padding.length}
        if None in long or any(label in long and n != self.padding.length for label, n in dims):
            return None
        return None if _looks_up(op) and self.padding.dims(op.inputs[1]) else rule

    def _operands(self, op: Op, rule: Rule) -> list[Value]:
        """The padded operands of `op`, masked where it reduces them."""
        padding, inputs = self.padding, [self.padded(value, op.tag) for value in op.inputs]
        if _looks_up(op):
            long, mode = padding.dims(op.inputs[0]), op.params["mode"]
            columns = [dim in long for dim in op.params["dimension_numbers"][2]]
            clamps = mode == _Mode.CLIP or (op.name == "gather" and mode != _Mode.FILL_OR_DROP)
            move = partial(padding.indices, columns=columns, clamps=clamps)
            return [inputs[0], *self.builder.call(move, inputs[1:2], op.tag), *inputs[2:]]
        for i, (value, labels) in enumerate(zip(op.inputs, rule.operands, strict=True)):
            reduced = [dim for dim in padding.dims(value) if labels[dim] not in rule.results[0]]
            if reduced and not (rule.combine == "sum" and inputs[i] in self._zero):
                mask = partial(padding.masked, dims=reduced, combine=rule.combine)
                [inputs[i]] = self.builder.call(mask, [inputs[i]], op.tag)
        return inputs

    def _scan(self, op: Scan) -> None:
        inputs, inner = [self.padded(value, op.tag) for value in op.inputs], _Padder(self.padding)
        given = []
        for i, (value, operand) in enumerate(zip(op.body.inputs, inputs, strict=True)):
            given.append(inner.padded_input(value, i < op.consts and operand in self._zero))
        inner.unpad(Op((), op.body.inputs, name="inputs"))
        for each in op.body.ops:
            inner.add(each, pads=True)
        results = [inner.padded(value, Tag()) for value in op.body.outputs]
        self._copy(op.with_bodies(prune(inner.builder.program(given, results))), inputs)


_Mode = lax.GatherScatterMode


def _looks_up(op: Op) -> bool:
    return op.name == "gather" or op.has(Trait.SCATTERS)
