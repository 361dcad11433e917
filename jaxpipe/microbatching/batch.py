"""Finds a batch's rows in all of a step's values, and the weights that those rows meet."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from jaxpipe.ir.ops import Constant
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import ancestors, descendants, inputs_behind
from jaxpipe.ir.traits import Trait
from jaxpipe.ir.weights import is_weight
from jaxpipe.microbatching.follow import Follower
from jaxpipe.microbatching.guess import Arguments
from jaxpipe.microbatching.splits import Rows


@dataclass(frozen=True)
class Batch:
    """The `inputs`, among a step's `arguments`, that are taken for its batch."""

    arguments: Arguments
    inputs: Sequence[Value]

    @property
    def name(self) -> str:
        return self.arguments.leaf(self.inputs[0]).name

    def options(self) -> Iterator[Rows]:
        """Where the rows of the first input may be, the best way first.

        With a block for each shard, every device has its rows of every micro-batch already. Twice
        as many blocks pair the batch's halves, and a `shard_map` needs a block for each device.
        """
        first, arguments, target = self.inputs[0], self.arguments, self.arguments.target
        others = [n for axis, n in target.sizes.items() if axis != target.pipe_axis]
        for dim in dict.fromkeys((arguments.row_dim(first), 0)):
            shards = arguments.shards(first, dim)
            for blocks in dict.fromkeys((shards, 1, 2 * shards, *others, math.prod(others))):
                inner, rest = divmod(first.shape[dim], blocks * arguments.count)
                if not rest:
                    yield Rows(dim, inner)

    def follow(self, program: Program, rows: Rows) -> Follower:
        """The rows of each value in `program`, if the first input has `rows`.

        Whatever that leaves out, such as a shuffled batch or a GAN's noise, is followed by itself.
        """
        arguments, first = self.arguments, self.inputs[0]
        follower = arguments.follower(program, first, rows, arguments.count)
        turns = follower.splitter.blocks(first, rows) * arguments.count
        in_model = _leading_to(program, (op for op in program.ops if op.is_expensive))
        covered = None  # What leads to a value with rows, as a batch does to its shuffled copy.
        for value in (*self.inputs[1:], *self._lookalikes(program, rows.dim)):
            if value in follower.rows or value not in in_model:
                continue
            if covered is None:
                known = follower.rows.keys()
                covered = _leading_to(program, (x for x in program.ops if known & x.outputs))
            dim = arguments.row_dim(value) if value in self.inputs else rows.dim
            inner, rest = divmod(value.shape[dim], turns)
            if value not in covered and not rest:
                follower.follow(value, Rows(dim, inner))
                covered = None
        return follower

    def _lookalikes(self, program: Program, dim: int) -> list[Value]:
        """The other inputs, and the values made without weights, whose shapes suggest a batch."""
        arguments, length = self.arguments, self.inputs[0].shape[dim]
        others = [v for v in arguments.arrays if v not in arguments.state and v not in self.inputs]
        row_types = {(value.shape[1:], value.dtype) for value in self.inputs if value.ndim > 1}

        def is_as_long(value: Value) -> bool:
            return dim < value.ndim and value.shape[dim] == length

        found = []
        if arguments.given is None:
            found += [v for v in others if is_as_long(v) or (v.shape[1:], v.dtype) in row_types]
        data = self.descendants(program) - descendants(program.ops, {*others, *arguments.state})
        return found + [v for v in program.producers if v in data and is_as_long(v)]

    def descendants(self, program: Program) -> set[Value]:
        """What `program` computes from the batch, or from random numbers."""
        drawn = (op.outputs[0] for op in program.ops if op.name == "random_bits")
        return descendants(program.ops, (*self.inputs, *drawn))

    def weights(self, program: Program, rows: Collection[Value]) -> Iterator[set[Value]]:
        """Ever larger sets to take for the weights. The first that gives the step a loop is used.

        The first lacks a vector that is neither fed back nor multiplied, such as the weight of each
        class. That may then go into a sum which is taken before the loop.
        """
        state = self.arguments.state
        factors = {v for op in program.ops if op.holds(Trait.PRODUCT) for v in op.inputs}
        multiplied = inputs_behind(program.ops, factors - self.descendants(program))
        constants = (op.outputs[0] for op in program.walk() if isinstance(op, Constant))
        others = [v for v in (*program.inputs, *constants) if v in state or v not in rows]
        others = [value for value in others if value not in self.inputs]
        yield {v for v in others if is_weight(v) and (v in state or v.ndim > 1 or v in multiplied)}
        yield {v for v in others if v.is_inexact and (v.ndim or v in program.inputs)}
        yield set(program.inputs)


def _leading_to(program: Program, ops: Iterable[Op]) -> set[Value]:
    """The operands of `ops`, and all that `program` computes them from."""
    return {value for op in ancestors(program.ops, (), set(ops)) for value in op.inputs}
