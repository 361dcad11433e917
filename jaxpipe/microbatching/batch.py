"""Which of a step's inputs hold the batch, and where their rows are.

A wrong guess can get a step refused, but can't change what it returns.
"""

import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from jax.sharding import PartitionSpec

from jaxpipe.errors import JaxpipeError
from jaxpipe.frontend.tracing import Leaf
from jaxpipe.ir.layout import Layout, ways
from jaxpipe.ir.ops import Constant
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import ancestors, descendants, free_values, inputs_behind
from jaxpipe.ir.scopes import direction
from jaxpipe.ir.traits import Trait
from jaxpipe.ir.weights import is_weight
from jaxpipe.microbatching.follow import Follower
from jaxpipe.microbatching.lookups import OwnRows
from jaxpipe.microbatching.splits import Rows, Splitter
from jaxpipe.target.target import Target
from jaxpipe.target.work import work_of

_MOST_OF_THE_MODEL = 0.9
"""The batch leads to at least this share of the products that any argument leads to."""

_MOST_RIVALS = 4
"""The rows are followed from up to this many kinds of arrays, to see which is the batch's."""


@dataclass(frozen=True)
class Batch:
    """The inputs of `program`, as candidates for its batch.

    Attributes:
      leaves: What each input is.
      layouts: The layout that is asked for each input, if any.
      specs: The spec that the user gave each input, if any.
      state: The inputs that are updated and fed back.
      given: The arguments that the user says hold the batch, or None.
      count: The number of micro-batches.
      guess: If none are given, which of the likely arguments to take. The likeliest is 0.
    """

    program: Program
    leaves: Sequence[Leaf]
    layouts: Sequence[Layout | None]
    specs: Sequence[PartitionSpec | None]
    state: Collection[Value]
    given: Collection[int] | None
    count: int
    target: Target
    guess: int = 0

    def guesses(self) -> list["Batch"]:
        """This batch, followed by the other likely ones."""
        others = range(1, len(self._likely_arguments) if self.given is None else 0)
        return [self, *(replace(self, guess=n) for n in others)]

    @cached_property
    def inputs(self) -> list[Value]:
        """The arrays of the arguments that hold the batch. The rows are followed from the first."""
        arguments = (
            self.given if self.given is not None else self._likely_arguments[self.guess :][:1]
        )
        found = [value for value in self._arrays if self._leaves[value].argument in arguments]
        if not found:
            raise JaxpipeError(
                f"microbatches={self.count} needs a batch, but the step reads no array that could "
                "be one. Pass it as a positional argument, and name that in split_argnums."
            )
        # A table of positions, say, can be the largest leaf, but it isn't as long as the others.
        lengths = Counter(value.shape[self._sharded_dim(value)] for value in found)

        def likelihood(value: Value) -> tuple[bool, int, bool, int]:
            length = value.shape[self._sharded_dim(value)]
            is_sharded = self._shards(value, self._sharded_dim(value)) > 1
            return is_sharded, lengths[length], length % self.count == 0, value.size

        found.sort(key=likelihood, reverse=True)
        # A stack of caches is larger still, and has its rows in another dimension.
        kinds: dict[Hashable, Value] = {}
        for value in found:
            length = value.shape[self._sharded_dim(value)]
            kinds.setdefault((length, value.ndim, value.dtype), value)
        rivals = list(kinds.values())[:_MOST_RIVALS] if len(kinds) > 1 else []
        first = next(iter(self._passing_through_the_model(rivals)), found[0])
        return list(dict.fromkeys([first, *found]))

    @property
    def name(self) -> str:
        return self._leaves[self.inputs[0]].name

    @property
    def length(self) -> int:
        """The number of rows."""
        return self.inputs[0].shape[self._sharded_dim(self.inputs[0])]

    def options(self) -> Iterator[Rows]:
        """Where the rows of the first input may be, the best way first.

        With a block for each shard, every device has its rows of every micro-batch already. Twice
        as many blocks pair the batch's halves, and a `shard_map` needs a block for each device.
        """
        first, sizes = self.inputs[0], self.target.sizes
        dims = list(dict.fromkeys((self._sharded_dim(first), 0)))
        others = [n for axis, n in sizes.items() if axis != self.target.pipe_axis]
        for dim in dims:
            shards = self._shards(first, dim)
            for blocks in dict.fromkeys((shards, 1, 2 * shards, *others, math.prod(others))):
                inner, rest = divmod(first.shape[dim], blocks * self.count)
                if not rest:
                    yield Rows(dim, inner)

    def follow(self, program: Program, splitter: Splitter, rows: Rows) -> dict[Value, Rows]:
        """The rows of each value in `program`, if the first input has `rows`.

        Whatever that leaves out, such as a shuffled batch or a GAN's noise, is followed by itself.
        """
        follower, first = Follower(program, splitter), self.inputs[0]
        follower.follow(first, rows)
        length, blocks = first.shape[rows.dim], splitter.blocks(first, rows)
        others = [v for v in self._arrays if v not in self.state and v not in self.inputs]
        not_data = descendants(program.ops, {*others, *self.state})
        made = self.descendants(program) - not_data
        alike = [
            *(others if self.given is None else ()),
            *(v for v in program.producers if v in made),
        ]
        row_types = {(value.shape[1:], value.dtype) for value in self.inputs if value.ndim > 1}
        alike = [
            value
            for value in alike
            if value.shape[rows.dim : rows.dim + 1] == (length,)
            or (value in others and (value.shape[1:], value.dtype) in row_types)
        ]

        def leading_to(ops: Collection[Op]) -> set[Value]:
            return {value for op in ancestors(program.ops, (), ops) for value in op.inputs}

        in_model = leading_to({op for op in program.ops if op.is_expensive})
        followed = None
        for value in (*self.inputs[1:], *alike):
            if value in follower.rows or value not in in_model:
                continue
            if followed is None:
                has_rows = follower.rows.keys()
                followed = leading_to(
                    {x for x in program.ops if not has_rows.isdisjoint(x.outputs)}
                )
            dim = self._sharded_dim(value) if value in self.inputs else rows.dim
            inner, rest = divmod(value.shape[dim], blocks * self.count)
            if value not in followed and not rest:
                follower.follow(value, Rows(dim, inner))
                followed = None
        return follower.rows

    def descendants(self, program: Program) -> set[Value]:
        """What `program` computes from the batch, or from random numbers."""
        drawn = (op.outputs[0] for op in program.ops if op.name == "random_bits")
        return descendants(program.ops, (*self.inputs, *drawn))

    def weights(self, program: Program, rows: Collection[Value]) -> Iterator[set[Value]]:
        """Ever larger sets to take for the weights. The first that gives the step a loop is used.

        The first lacks a vector that is neither fed back nor multiplied, such as the weight of each
        class. That may then go into a sum which is taken before the loop.
        """
        of_batch = self.descendants(program)
        factors = (v for op in program.ops if op.holds(Trait.PRODUCT) for v in op.inputs)
        multiplied = inputs_behind(program.ops, set(factors) - of_batch)
        constants = (op.outputs[0] for op in program.walk() if isinstance(op, Constant))
        others = [v for v in (*program.inputs, *constants) if v in self.state or v not in rows]
        others = [value for value in others if value not in self.inputs]
        yield {
            v for v in others if is_weight(v) and (v in self.state or v.ndim > 1 or v in multiplied)
        }
        yield {v for v in others if v.is_inexact and (v.ndim or v in self._leaves)}
        yield set(program.inputs)

    @cached_property
    def _leaves(self) -> dict[Value, Leaf]:
        return dict(zip(self.program.inputs, self.leaves, strict=True))

    @cached_property
    def _arrays(self) -> list[Value]:
        """The inputs that could have rows. One that could be a raw PRNG key isn't counted."""
        read = set(free_values(self.program.ops))
        keys = {op.inputs[0] for op in self.program.ops if op.name == "random_wrap"}
        return [
            value
            for value in self.program.inputs
            if value in read and value.ndim > (value in keys) and value.size and not value.is_key
        ]

    @cached_property
    def _likely_arguments(self) -> list[int]:
        """Those that enter the model at its start, and aren't state. Weights tend to come first."""
        arguments: dict[int, list[Value]] = {}
        for value in self._arrays:
            arguments.setdefault(self._leaves[value].argument, []).append(value)
        ops = self.program.ops
        made = {number: descendants(ops, values) for number, values in arguments.items()}
        reach = dict.fromkeys(arguments, 0.0)
        for op in (x for x in ops if x.is_expensive and direction(x.tag.scope) != "backward"):
            # A product of one argument's arrays, such as low-rank factors, isn't the model's.
            sources = [number for number in arguments if not made[number].isdisjoint(op.inputs)]
            for number in sources if len(sources) > 1 else ():
                reach[number] += product_flops(op)

        def unlikelihood(number: int) -> tuple[bool, bool, bool, int, int]:
            values = arguments[number]
            is_state = all(value in self.state for value in values)
            is_late = reach[number] < _MOST_OF_THE_MODEL * max(reach.values())
            floats = max(sum(value.is_inexact for value in values), 1)
            return is_state, is_late, number == 0, floats, -max(value.size for value in values)

        ranked = sorted(arguments, key=unlikelihood)
        likely = [*ranked[:1], *(n for n in ranked[1:3] if n and not unlikelihood(n)[0])]
        # A decode step feeds its batch back, and not its weights. Only the rows tell them apart.
        firsts = (replace(self, given=[number]).inputs[0] for number in ranked)
        passing = [self._leaves[x].argument for x in self._passing_through_the_model(firsts)]
        return list(dict.fromkeys([*passing, *likely]))

    def _passing_through_the_model(self, inputs: Iterable[Value]) -> list[Value]:
        """The `inputs` whose rows reach most of the products, with the one that reaches most first.

        The rows of a large tied head may do so too. The search ends at an input that reaches all.
        """
        shares = {}
        for value in inputs:
            if (share := self._share_by_row(value)) > _MOST_OF_THE_MODEL:
                shares[value] = share
            if math.isclose(share, 1):
                break
        return sorted(shares, key=shares.__getitem__, reverse=True)

    def _share_by_row(self, value: Value) -> float:
        """The share of the products that work on each row of an input. A weight's get summed."""
        dim = self._sharded_dim(value)
        count, shards = self.count, self._shards(value, dim)
        if value.shape[dim] % (count * shards):  # The refusal of such a batch should still name it.
            count, shards = value.shape[dim], 1
        splitter = Splitter(count, self.target.sizes, OwnRows(self.program))
        follower = Follower(self.program, splitter)
        follower.follow(value, Rows(dim, value.shape[dim] // (count * shards)))

        def flops_by_row(op: Op) -> float:
            if op.bodies:
                return op.trips * sum(flops_by_row(x) for body in op.bodies for x in body.ops)
            if not (op.is_expensive and op.outputs and (rows := follower.rows.get(op.outputs[0]))):
                return 0.0
            split = splitter.split(op, len(op.inputs), rows)
            agrees = split and split.operands == tuple(map(follower.rows.get, op.inputs))
            return product_flops(op) if agrees else 0.0

        by_row = sum(map(flops_by_row, self._model))
        return by_row and by_row / sum(map(product_flops, self._model))

    @cached_property
    def _model(self) -> list[Op]:
        """The expensive ops of the forward pass.

        Those of an optimizer such as Muon work on each layer of a stack, as the model's do on each
        row. So all that follows a gradient is left out.
        """
        ops = self.program.ops
        backward = (op for op in ops if direction(op.tag.scope) == "backward")
        later = descendants(ops, (value for op in backward for value in op.outputs))
        return [op for op in ops if op.is_expensive and later.isdisjoint(op.outputs)]

    def _shards(self, value: Value, dim: int) -> int:
        layout = self.layouts[self.program.inputs.index(value)]
        axes = layout.without(self.target.pipe_axis).dims[dim] if layout else ()
        return ways(axes, self.target.sizes)

    def _sharded_dim(self, value: Value) -> int:
        """The first dimension that an input's spec names an axis for, or else 0."""
        position = self.program.inputs.index(value)
        layout, spec = self.layouts[position], self.specs[position]
        entries = spec if spec is not None else layout.dims if layout else ()
        return next((dim for dim, axes in enumerate(entries) if axes), 0)


def product_flops(op: Op) -> float:
    """The operations in the products of `op` and its bodies."""
    inside = sum(product_flops(inner) for body in op.bodies for inner in body.ops)
    return op.trips * inside if op.bodies else work_of(op).flops
