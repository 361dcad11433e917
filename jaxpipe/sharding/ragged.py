"""One device's part of a `ragged_dot_general`, whose rows come in groups of varying sizes.

Each group has its own matrix: an expert. Three factors can split the rows:

- `ROWS` gives each device an equal run of them, as for any other dimension.
- `GROUPS` gives each device some groups. It holds all rows, but *owns* only those of its groups.
- `SHARES` divides those rows further, between devices that have the same groups.

A device multiplies only the rows that it owns, and leaves zeros in the others. So the result is a
partial sum, in which each row has one term.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpipe.ir.layout import Axes
from jaxpipe.ir.program import Op
from jaxpipe.ir.sub_axes import axis_index, axis_size
from jaxpipe.sharding.ops import Local
from jaxpipe.sharding.rule import Factor, Factors, Shard, Split

ROWS, GROUPS, SHARES = "rows", "groups", "shares"


@dataclass(frozen=True)
class Labels:
    """The factors of a ragged product, in whichever of its three modes.

    Attributes:
      leading: Those of the group sizes' dimensions but the last. Each of their entries has its
        own grouping of the rows.
      tokens: Those that count tokens, as the rows do, and not features.
    """

    left: Factors
    right: Factors
    result: Factors
    leading: Factors
    tokens: Factors

    @staticmethod
    def of(op: Op) -> "Labels":
        numbers = op.params["ragged_dot_dimension_numbers"]
        (summed, right_summed), (batch, right_batch) = numbers.dot_dimension_numbers
        (x, w, sizes), [ragged] = op.inputs, numbers.lhs_ragged_dimensions
        left: list[Factor] = [ROWS if d == ragged else d for d in range(x.ndim)]
        right: list[Factor] = [x.ndim + d for d in range(w.ndim)]
        for d, partner in zip((*right_summed, *right_batch), (*summed, *batch), strict=True):
            right[d] = left[partner]
        for d in numbers.rhs_group_dimensions:
            right[d] = GROUPS
        free = [label for label in left if label not in right]
        columns = [label for label in right if label not in (*left, GROUPS)]
        tokens = [left[d] for d in batch]
        result = [*tokens, *free, *columns]
        if ragged in summed:  # As in a weight's gradient, there is a result for each group.
            result.insert(0, GROUPS)
        tokens += [left[d] for d in summed] if ragged in summed else free
        return Labels(*map(tuple, (left, right, result, tokens[: sizes.ndim - 1], tokens)))

    @property
    def operands(self) -> tuple[Factors, ...]:
        return self.left, self.right, (*self.leading, None)

    def row_dims(self, factors: Factors) -> tuple[int, ...]:
        """Where an array with `factors` has the `leading` dimensions, and then the rows."""
        return tuple(map(factors.index, (*self.leading, ROWS)))


def local_product(shard: Shard, left: Any, right: Any, sizes: Any) -> Sequence[Any]:
    """The `local` function of a ragged product, for the factors of `Labels`."""
    labels = Labels.of(shard.op)
    length = left.shape[labels.left.index(ROWS)]
    edges = _edges(sizes, shard.index(ROWS) * length, length)
    if GROUPS not in shard.split:
        return shard.bind(left, right, jnp.diff(edges))

    # The product takes the first group to start at row 0, so the owned rows move there and back.
    edges = _owned_edges(edges, shard.split[GROUPS], shard.split.get(SHARES, ()))
    start, stop, rows = edges[..., :1], edges[..., -1:], jnp.arange(length)
    left = _take_rows(left, rows + start, labels.row_dims(labels.left))
    if ROWS in labels.right:
        right = _take_rows(right, rows + start, labels.row_dims(labels.right))
    [y] = shard.bind(left, right, jnp.diff(edges))
    if ROWS not in labels.result:
        return [y]
    dims = labels.row_dims(labels.result)
    return [_keep_rows(_take_rows(y, rows - start, dims), (start <= rows) & (rows < stop), dims)]


@dataclass(frozen=True, eq=False, kw_only=True)
class LocalProduct(Local):
    """A device's part of a ragged product.

    Attributes:
      owners: How many devices hold the same rows, each to multiply only its own.
    """

    owners: int

    @staticmethod
    def split_by(op: Op, split: Split, owners: int) -> "LocalProduct":
        return op.specialized(
            LocalProduct, original=op, split=split, function=local_product, owners=owners
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class KeepOwnedRows(Op):
    """Zeroes the rows of its first operand that other devices own. The second is the group sizes.

    The first device also keeps any rows after the last group, so that every row is kept once.

    Attributes:
      dims: See `Labels.row_dims`.
      groups: The axes that split `GROUPS`.
      shares: Those that split `SHARES`.
    """

    name: str = "mask"
    dims: tuple[int, ...]
    groups: Axes
    shares: Axes

    def run(self, *args: Any) -> Sequence[Any]:
        x, sizes = args
        rows = jnp.arange(x.shape[self.dims[-1]])
        edges = _edges(sizes, 0, len(rows))
        owned = _owned_edges(edges, self.groups, self.shares)
        kept = (owned[..., :1] <= rows) & (rows < owned[..., -1:])
        kept |= (rows >= edges[..., -1:]) & (axis_index(self.groups + self.shares) == 0)
        return [_keep_rows(x, kept, self.dims)]


def _edges(sizes: Any, start: Any, length: int) -> Any:
    """Where each group starts, and the last one ends, within `length` rows from `start` on."""
    ends = jnp.cumulative_sum(sizes.astype(jnp.int32), axis=-1, include_initial=True)
    return jnp.clip(ends - start, 0, length)


def _owned_edges(edges: Any, groups: Axes, shares: Axes) -> Any:
    """The `edges` of this device's groups, within the rows that it owns."""
    count = (edges.shape[-1] - 1) // axis_size(groups)
    edges = lax.dynamic_slice_in_dim(edges, axis_index(groups) * count, count + 1, -1)
    if not shares:
        return edges
    length = -((edges[..., :1] - edges[..., -1:]) // axis_size(shares))
    start = edges[..., :1] + axis_index(shares) * length
    return jnp.minimum(jnp.clip(edges, start, start + length), edges[..., -1:])


def _aligned(per_row: Any, dims: Sequence[int], ndim: int) -> Any:
    """`per_row` with its dimensions at `dims`, ready to be broadcast."""
    return jnp.moveaxis(jnp.expand_dims(per_row, range(len(dims), ndim)), range(len(dims)), dims)


def _take_rows(x: Any, rows: Any, dims: Sequence[int]) -> Any:
    rows = _aligned(jnp.maximum(rows, 0), dims, x.ndim)
    return jnp.take_along_axis(x, rows, dims[-1], mode="clip")


def _keep_rows(x: Any, kept: Any, dims: Sequence[int]) -> Any:
    # Adding +0.0 would turn another device's -0.0 into +0.0.
    nothing = jnp.asarray(-0.0 if jnp.issubdtype(x.dtype, jnp.floating) else 0, x.dtype)
    return jnp.where(_aligned(kept, dims, x.ndim), x, nothing)
