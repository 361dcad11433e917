"""What a sharding rule is: an einsum-like statement of how an op can be split."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxpipe.ir.layout import Axes, Layout
from jaxpipe.ir.program import Op
from jaxpipe.ir.sub_axes import axis_index, axis_size

Factor = Hashable
Factors = tuple[Factor | None, ...]
"""A label for each dimension of an array. None marks one that must stay whole."""


@dataclass(frozen=True)
class Rule:
    """How an op can be split over devices.

    Dimensions with the same label are one *factor*: they are split together, into equal
    consecutive parts, and each device runs the op on its parts. They need not be equally long.
    A matrix product is `Rule((("i", "j"), ("j", "k")), (("i", "k"),))`.

    This primitive adds each entry's position to it, so a device must know where its part starts:

    >>> from jax.extend.core import Primitive
    >>> add_position = Primitive("add_position")
    >>> _ = add_position.def_abstract_eval(lambda x: x)
    >>> def local(shard, x):
    ...     start = shard.index("i") * len(x)
    ...     return [x + start + jnp.arange(len(x))]
    >>> jp.register_rule(add_position, jp.Rule((("i",),), (("i",),), local=local))
    >>> step = jp.parallelize(jp.make_mesh(data=2), in_specs=P("data"))(add_position.bind)
    >>> step(jnp.full(4, 10)).tolist()
    [10, 11, 12, 13]

    Attributes:
      operands: For each operand, a label for each dimension, or None for one that can't be split.
        No label occurs twice in one array.
      results: The labels of each result. Splitting a factor that a result lacks leaves that
        result partial.
      combine: How partial results combine: "sum", "max" or "min".
      linear: Groups of operand positions. If all of a group are partial sums, and the other
        operands are not, the results are partial sums: `((0, 1),)` for an addition,
        `((0,), (1,))` for a product.
      local: `local(shard, *operands)` computes one device's results, as a list, where running
        the op unchanged would not: its parameters hold shapes, or it depends on position.
        `shard` is a `Shard`, and the operands are the device's parts. The function is called only
        if some factor is split, and must use no collectives.
    """

    operands: tuple[Factors, ...]
    results: tuple[Factors, ...]
    combine: str = "sum"
    linear: tuple[tuple[int, ...], ...] = ()
    local: Callable[..., Sequence[Any]] | None = None

    def lengths(self, op: Op) -> dict[Factor, int]:
        """For each factor, the number that the count of its parts must divide."""
        found: dict[Factor, int] = {}
        arrays = zip((*op.inputs, *op.outputs), self.operands + self.results, strict=True)
        for value, factors in arrays:
            for length, factor in zip(value.shape, factors, strict=True):
                if factor is not None:
                    found[factor] = math.gcd(found.get(factor, 0), length)
        return found


Split = Mapping[Factor, Axes]
"""The mesh axes that split each factor. A factor that stays whole is left out."""


def operand_layout(factors: Factors, split: Split) -> Layout:
    return Layout(tuple(split.get(factor, ()) for factor in factors))


def result_layout(factors: Factors, split: Split, combine: str) -> Layout:
    lacking = [axis for factor, axes in split.items() if factor not in factors for axis in axes]
    return operand_layout(factors, split).with_partial(lacking, combine)


@dataclass(frozen=True)
class Shard:
    """One device's part of an op, as a rule's `local` function sees it, inside `shard_map`.

    Attributes:
      op: The `Op` before it was split, with global shapes.
      split: The mesh axes that split each factor, by its label. Unsplit factors are left out.
      shapes: The shapes of this device's results.
    """

    op: Op
    split: Split
    shapes: tuple[tuple[int, ...], ...]

    def count(self, *factors: Factor | None) -> int:
        """Into how many parts `factors` are split together.

        >>> from jax.extend.core import Primitive
        >>> show_count = Primitive("show_count")
        >>> _ = show_count.def_abstract_eval(lambda x: x)
        >>> def local(shard, x):
        ...     return [jnp.full_like(x, shard.count("i"))]
        >>> jp.register_rule(show_count, jp.Rule((("i",),), (("i",),), local=local))
        >>> step = jp.parallelize(jp.make_mesh(data=2), in_specs=P("data"))(show_count.bind)
        >>> step(jnp.arange(4)).tolist()
        [2, 2, 2, 2]

        Args:
          factors: Labels from the rule.

        Returns:
          A Python int, which is 1 if none of them is split.
        """
        return axis_size(self._axes(factors))

    def index(self, *factors: Factor | None) -> Any:
        """Which of the `count(*factors)` parts this device has.

        >>> from jax.extend.core import Primitive
        >>> show_index = Primitive("show_index")
        >>> _ = show_index.def_abstract_eval(lambda x: x)
        >>> def local(shard, x):
        ...     return [jnp.full_like(x, shard.index("i"))]
        >>> jp.register_rule(show_index, jp.Rule((("i",),), (("i",),), local=local))
        >>> step = jp.parallelize(jp.make_mesh(data=2), in_specs=P("data"))(show_index.bind)
        >>> step(jnp.arange(4)).tolist()
        [0, 0, 1, 1]

        Args:
          factors: Labels from the rule, the most significant first.

        Returns:
          A traced integer scalar, or the Python int 0 if none of them is split.
        """
        axes = self._axes(factors)
        return axis_index(axes) if axes else 0

    def bind(self, *operands: Any, **changes: Any) -> Sequence[Any]:
        """Runs the op's primitive on this device's parts, with some parameters changed.

        >>> from jax.extend.core import Primitive
        >>> from jax.interpreters import mlir
        >>> flatten = Primitive("my_flatten")
        >>> _ = flatten.def_abstract_eval(lambda x, size: jax.core.ShapedArray((size,), x.dtype))
        >>> lowering = mlir.lower_fun(lambda x, size: x.reshape(size), multiple_results=False)
        >>> _ = mlir.register_lowering(flatten, lowering)
        >>> def local(shard, x):
        ...     return shard.bind(x, size=x.size)
        >>> jp.register_rule(flatten, jp.Rule((("i", None),), (("i",),), local=local))
        >>> @jp.parallelize(jp.make_mesh(data=2), in_specs=P("data"))
        ... def step(x):
        ...     return flatten.bind(x, size=4)
        >>> step(jnp.array([[1, 2], [3, 4]])).tolist()
        [1, 2, 3, 4]

        Args:
          operands: The arrays to run it on.
          changes: New values for some of `op.params`. The others stay as they are.

        Returns:
          A list of the primitive's results, even if there is only one.
        """
        return self.op.bind(*operands, **changes)

    def _axes(self, factors: Sequence[Factor | None]) -> Axes:
        return tuple(axis for factor in factors for axis in self.split.get(factor, ()))
