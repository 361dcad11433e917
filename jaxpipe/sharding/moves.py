"""Runs the moves of a reshard on one device's part of an array, inside `shard_map`."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpipe.ir.layout import Axes, Layout
from jaxpipe.ir.reductions import identity_of
from jaxpipe.ir.sub_axes import axis_index, axis_size, groups_over
from jaxpipe.sharding.permutes import on_key_data
from jaxpipe.sharding.reshards import Move, without
from jaxpipe.trees import is_key

AllReduce = Callable[[Any, Axes, str], Any]
"""Combines an array over some axes: by "sum", "max" or "min"."""

_exchange = partial(lax.all_to_all, split_axis=0, concat_axis=0, tiled=True)


def all_reduce(x: Any, axes: Axes, combine: str) -> Any:
    return _over(axes, getattr(lax, "p" + combine), x)


def _over(axes: Axes, collective: Callable[..., Any], x: Any, **options: Any) -> Any:
    """Runs one of JAX's collectives over `axes`, which may be parts of the mesh's."""
    names, groups = groups_over(axes)
    return collective(x, names, axis_index_groups=groups, **options)


def _sizes(axes: Axes) -> list[int]:
    return [axis_size([axis]) for axis in axes]


def apply(move: Move, x: Any, reduce: AllReduce = all_reduce) -> Any:
    """Runs `move` on one device's part, inside `shard_map`."""
    if is_key(x):
        return on_key_data(lambda data: apply(move, data, reduce), x)
    # By dimension, the axes that stop splitting it in this move, and those that start to.
    leaving, joining = _moved(move.source, move.axes), _moved(move.layout, move.axes)
    match move.kind:
        case "slice":
            for dim, axes in joining.items():
                length = x.shape[dim] // axis_size(axes)
                x = lax.dynamic_slice_in_dim(x, axis_index(axes) * length, length, dim)
            return x
        case "mask":
            return _mask(x, move.axes, leaving, move.layout.combine)
        case "all_gather" if len(leaving) == 1:
            [(dim, axes)] = leaving.items()
            return _over(axes, lax.all_gather, x, axis=dim, tiled=True)
        case "all_gather":
            return _join(_over(move.axes, lax.all_gather, x), move.axes, leaving)
        case "all_to_all":
            blocks = _over(move.axes, _exchange, _cut(x, move.axes, joining))
            return _join(blocks, move.axes, leaving)
        case "psum" | "psum_scatter" if x.dtype == jnp.bool_:
            return apply(move, x.astype(jnp.int32), reduce) > 0
        case "psum":
            return reduce(x, move.axes, "sum")
        case "psum_scatter" if len(joining) == 1:
            [(dim, axes)] = joining.items()
            return _over(axes, lax.psum_scatter, x, scatter_dimension=dim, tiled=True)
        case "psum_scatter":
            return _over(move.axes, lax.psum_scatter, _cut(x, move.axes, joining))
    return _extreme(x, move.axes, move.source.combine, reduce)


def apply_together(
    moves: Sequence[Move], xs: Sequence[Any], reduce: AllReduce, split: Callable[..., Any]
) -> list[Any]:
    """Runs several moves of one kind, over the same axes, as one collective."""
    kind, axes = moves[0].kind, moves[0].axes
    scatters = kind in ("psum_scatter", "all_to_all")
    if scatters:
        xs = [_cut(x, axes, _moved(move.layout, axes)) for move, x in zip(moves, xs, strict=True)]
    # A row for each device's block, or one row. The TPU compiler can crash on a bare vector.
    rows = len(xs[0]) if scatters else 1
    shapes = [jnp.shape(x)[1:] if scatters else jnp.shape(x) for x in xs]
    sizes = list(map(math.prod, shapes))
    flat = jnp.concatenate([jnp.reshape(x, (rows, n)) for x, n in zip(xs, sizes, strict=True)], 1)
    collective = _exchange if kind == "all_to_all" else partial(getattr(lax, kind), tiled=True)
    moved = reduce(flat, axes, "sum") if kind == "psum" else _over(axes, collective, flat)
    each = zip(moves, split(moved, sizes), shapes, strict=True)
    if kind in ("psum", "psum_scatter"):
        return [x.reshape(shape) for _, x, shape in each]
    return [_join(x.reshape(len(x), *shape), axes, _moved(m.source, axes)) for m, x, shape in each]


def _moved(layout: Layout, axes: Axes) -> dict[int, Axes]:
    """Which of `axes` shard each dimension, for those that have any."""
    found = (tuple(axis for axis in held if axis in axes) for held in layout.dims)
    return {dim: held for dim, held in enumerate(found) if held}


def _mask(x: Any, axes: Axes, leaving: dict[int, Axes], combine: str) -> Any:
    """Leaves each element on one device, and the identity of `combine` on the others."""
    identity = identity_of(combine, x.dtype)
    if copies := without(axes, sum(leaving.values(), ())):
        x = lax.select(axis_index(copies) == 0, x, lax.full_like(x, identity))
    for dim, held in leaving.items():
        shape = (*x.shape[:dim], x.shape[dim] * axis_size(held), *x.shape[dim + 1 :])
        whole = lax.full_like(x, identity, shape=shape)
        x = lax.dynamic_update_slice_in_dim(whole, x, axis_index(held) * x.shape[dim], dim)
    return x


def _extreme(x: Any, axes: Axes, combine: str, reduce: AllReduce) -> Any:
    """`pmax` or `pmin`. They lose NaNs, so floats travel as integers that sort the same way."""
    if x.dtype == jnp.bool_:
        return reduce(x.astype(jnp.uint8), axes, combine) > 0
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return reduce(x, axes, combine)
    if x.dtype.itemsize == 1:
        return _extreme(x.astype(jnp.float32), axes, combine, reduce).astype(x.dtype)
    ints = jnp.iinfo(f"int{8 * x.dtype.itemsize}")

    def flip(bits: Any) -> Any:
        return jnp.where(bits < 0, bits ^ ints.max, bits)

    nan = ints.max if combine == "max" else ints.min  # Flipped back, either is a NaN.
    ordered = jnp.where(jnp.isnan(x), nan, flip(lax.bitcast_convert_type(x, ints.dtype)))
    return lax.bitcast_convert_type(flip(reduce(ordered, axes, combine)), x.dtype)


def _interleaving(ndim: int, axes: Axes, moved: dict[int, Axes]) -> list[int]:
    """The order that puts each of an array's leading `axes` before the dimension that it splits."""
    return [i for d in range(ndim) for i in (*map(axes.index, moved.get(d, ())), len(axes) + d)]


def _cut(x: Any, axes: Axes, joining: dict[int, Axes]) -> Any:
    """`x` as a stack of blocks, one for each device of `axes`."""
    block = [n // axis_size(joining.get(d, ())) for d, n in enumerate(x.shape)]
    shape, order = [*_sizes(axes), *block], _interleaving(x.ndim, axes, joining)
    x = jnp.moveaxis(x.reshape([shape[i] for i in order]), range(len(order)), order)
    return x.reshape(axis_size(axes), *block)


def _join(blocks: Any, axes: Axes, leaving: dict[int, Axes]) -> Any:
    """The inverse of `_cut`."""
    block = blocks.shape[1:]
    x = blocks.reshape(*_sizes(axes), *block)
    x = x.transpose(_interleaving(len(block), axes, leaving))
    return x.reshape([n * axis_size(leaving.get(d, ())) for d, n in enumerate(block)])


def permute(x: Any, axis: str, pairs: Sequence[tuple[int, int]]) -> Any:
    """`lax.ppermute`, for typed keys too."""
    return on_key_data(lambda data: lax.ppermute(data, axis, pairs), x)
