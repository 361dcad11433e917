"""Guesses which argument of a plain step is the batch.

In `step(params, opt_state, tokens)`, the first two are fed back, so `tokens` is the likeliest. But
a decode step feeds back its cache and not its weights, so that alone would mislead. The test is to
follow an array's first dimension into the matmuls. Each of those keeps a batch's rows apart, while
a weight's rows reach one matmul, which sums over them.

A wrong guess can get a step refused, but can't change what it returns.
"""

import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from jax.sharding import PartitionSpec

from jaxpipe.errors import JaxpipeError
from jaxpipe.frontend.tracing import Leaf
from jaxpipe.ir.layout import Layout, ways
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import descendants
from jaxpipe.ir.scopes import direction
from jaxpipe.microbatching.follow import Follower
from jaxpipe.microbatching.lookups import OwnRows
from jaxpipe.microbatching.splits import Rows, Splitter
from jaxpipe.target.target import Target
from jaxpipe.target.work import work_of

_MOST_OF_THE_MODEL = 0.9
"""The batch leads to at least this share of the products that any argument leads to."""

_MOST_RIVALS = 4
"""The rows are followed from up to this many types of array, to see which is the batch's."""


@dataclass(frozen=True)
class Arguments:
    """The inputs of `program`, as candidates for its batch.

    Attributes:
      leaves: What each input is.
      layouts: The layout that is asked for each input, if any.
      specs: The spec that the user gave each input, if any.
      state: The inputs that are updated and fed back.
      given: The arguments that the user says hold the batch, or None.
      count: The number of micro-batches.
    """

    program: Program
    leaves: Sequence[Leaf]
    layouts: Sequence[Layout | None]
    specs: Sequence[PartitionSpec | None]
    state: Collection[Value]
    given: Collection[int] | None
    count: int
    target: Target
    _followers: dict[Hashable, Follower] = field(default_factory=dict)

    def batches(self) -> Iterator[list[Value]]:
        """The arrays of each likely batch, the likeliest first. The first array has the rows."""
        if self.given is not None or not self.arrays:
            yield self._arrays_of(self.given or ())
        else:
            for number in self._likely_arguments():
                yield self._arrays_of([number])

    def follower(self, program: Program, value: Value, rows: Rows, count: int) -> Follower:
        """The rows in `program`, if `value` has `rows`. The guess has often followed them."""
        key = program, value, rows, count
        if key not in self._followers:
            follower = Follower(program, Splitter(count, self.target.sizes, OwnRows(program)))
            follower.follow(value, rows)
            self._followers[key] = follower
        return self._followers[key].copy()

    @cached_property
    def arrays(self) -> list[Value]:
        """The inputs that could have rows. One that could be a raw PRNG key isn't counted."""
        read = {value for op in self.program.ops for value in op.inputs}
        raw_keys = {op.inputs[0] for op in self.program.ops if op.name == "random_wrap"}
        found = []
        for value in self.program.inputs:
            least_ndim = 2 if value in raw_keys else 1
            if value in read and value.ndim >= least_ndim and value.size and not value.is_key:
                found.append(value)
        return found

    def leaf(self, value: Value) -> Leaf:
        return self.leaves[self._positions[value]]

    def row_dim(self, value: Value) -> int:
        """The first dimension that an input's spec names an axis for, or else 0."""
        layout, spec = self.layouts[self._positions[value]], self.specs[self._positions[value]]
        entries = spec if spec is not None else layout.dims if layout else ()
        return next((dim for dim, axes in enumerate(entries) if axes), 0)

    def length(self, value: Value) -> int:
        """The number of an input's rows."""
        return value.shape[self.row_dim(value)]

    def shards(self, value: Value, dim: int) -> int:
        """Into how many parts a rank's devices split a dimension of an input."""
        layout = self.layouts[self._positions[value]]
        axes = layout.without(self.target.pipe_axis).dims[dim] if layout else ()
        return ways(axes, self.target.sizes)

    @cached_property
    def _positions(self) -> dict[Value, int]:
        return {value: i for i, value in enumerate(self.program.inputs)}

    def _arrays_of(self, arguments: Collection[int]) -> list[Value]:
        """The arrays of `arguments`, with the one whose rows are to be followed first."""
        found = [value for value in self.arrays if self.leaf(value).argument in arguments]
        if not found:
            raise JaxpipeError(
                f"microbatches={self.count} needs a batch, but the step reads no array that could "
                "be one. Pass it as a positional argument, and name that in split_argnums."
            )
        # A table of positions, say, can be the largest leaf, but it isn't as long as the others.
        lengths = Counter(map(self.length, found))

        def likelihood(value: Value) -> tuple[bool, int, bool, int]:
            length, is_sharded = self.length(value), self.shards(value, self.row_dim(value)) > 1
            return is_sharded, lengths[length], length % self.count == 0, value.size

        found.sort(key=likelihood, reverse=True)
        # A stack of caches is larger still, and has its rows in another dimension.
        one_of_each: dict[Hashable, Value] = {}
        for value in found:
            one_of_each.setdefault((self.length(value), value.ndim, value.dtype), value)
        if len(one_of_each) > 1:
            rivals = list(one_of_each.values())[:_MOST_RIVALS]
            found = [*self._passing_through_the_model(rivals)[:1], *found]
        return list(dict.fromkeys(found))

    def _likely_arguments(self) -> list[int]:
        """Those that enter the model at its start, and aren't state. Weights tend to come first."""
        arguments: dict[int, list[Value]] = {}
        for value in self.arrays:
            arguments.setdefault(self.leaf(value).argument, []).append(value)
        made = {n: descendants(self.program.ops, values) for n, values in arguments.items()}
        reach = dict.fromkeys(arguments, 0.0)
        for op in self._expensive:
            sources = [number for number in arguments if not made[number].isdisjoint(op.inputs)]
            # A product of one argument's arrays, such as low-rank factors, isn't the model's.
            if len(sources) > 1 and direction(op.tag.scope) != "backward":
                for number in sources:
                    reach[number] += product_flops(op)

        def is_state(number: int) -> bool:
            return all(value in self.state for value in arguments[number])

        def unlikelihood(number: int) -> tuple[bool, bool, bool, int, int]:
            values = arguments[number]
            is_late = reach[number] < _MOST_OF_THE_MODEL * max(reach.values())
            floats = max(sum(value.is_inexact for value in values), 1)
            return is_state(number), is_late, number == 0, floats, -max(x.size for x in values)

        ranked = sorted(arguments, key=unlikelihood)
        passing = self._passing_through_the_model(self._arrays_of([n])[0] for n in ranked)
        likely = [*(self.leaf(value).argument for value in passing), ranked[0]]
        likely += [number for number in ranked[1:3] if number != 0 and not is_state(number)]
        return list(dict.fromkeys(likely))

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
        dim, length = self.row_dim(value), self.length(value)
        count, shards = self.count, self.shards(value, dim)
        if length % (count * shards):  # The refusal of such a batch should still name it.
            count, shards = length, 1
        follower = self.follower(self.program, value, Rows(dim, length // (count * shards)), count)

        def flops_by_row(op: Op) -> float:
            if op.bodies:
                return op.trips * sum(flops_by_row(x) for body in op.bodies for x in body.ops)
            if not (op.is_expensive and op.outputs and (rows := follower.rows.get(op.outputs[0]))):
                return 0.0
            split = follower.splitter.split(op, len(op.inputs), rows)
            agrees = split and split.operands == tuple(map(follower.rows.get, op.inputs))
            return product_flops(op) if agrees else 0.0

        by_row = sum(map(flops_by_row, self._model))
        return by_row / sum(map(product_flops, self._model)) if by_row else 0.0

    @cached_property
    def _expensive(self) -> list[Op]:
        return [op for op in self.program.ops if op.is_expensive]

    @cached_property
    def _model(self) -> list[Op]:
        """The expensive ops of the forward pass.

        Those of an optimizer such as Muon work on each layer of a stack, as the model's do on each
        row. So all that follows a gradient is left out.
        """
        ops = self.program.ops
        backward = (op for op in ops if direction(op.tag.scope) == "backward")
        later = descendants(ops, (value for op in backward for value in op.outputs))
        return [op for op in self._expensive if later.isdisjoint(op.outputs)]


def product_flops(op: Op) -> float:
    """The operations in the products of `op` and its bodies."""
    if not op.bodies:
        return work_of(op).flops
    return op.trips * sum(product_flops(inner) for body in op.bodies for inner in body.ops)
