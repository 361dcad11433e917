"""Gathers and scatters, which pair windows of an operand with rows of indices.

A dimension of the operand can be split if it is a batch dimension, if every window covers all of
it, or if it is *looked up*: each row picks one position in it. A device then serves only the rows
that point into its part, so an embedding table never has to be gathered.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpipe.ir.program import Op, Value
from jaxpipe.sharding.rule import Factor, Factors, Rule, Shard
from jaxpipe.sharding.rules.common import RuleTable, labels, linear_in

Mode = lax.GatherScatterMode


def _window_shape(op: Op, windows: Value) -> list[int]:
    """The length of a window in each dimension of the operand."""
    window_dims, collapsed, _, batch, _ = op.params["dimension_numbers"]
    lengths = (windows.shape[d] for d in window_dims)
    return [1 if d in collapsed or d in batch else next(lengths) for d in range(op.inputs[0].ndim)]


def _labels(op: Op, windows: Value, *, lookups: bool, rows: bool) -> tuple[Factors, ...]:
    """The labels of the operand, the indices and the `windows`, which are read or written.

    Args:
      lookups: Whether dimensions that are looked up can be split.
      rows: Whether the rows of indices can be split, other than along batch dimensions.
    """
    x, indices = op.inputs[:2]
    window_dims, collapsed, indexed, batch, indices_batch = op.params["dimension_numbers"]
    shape = _window_shape(op, windows)
    spanned = [d for d in range(x.ndim) if d not in collapsed and d not in batch]
    covered = [d for d in spanned if shape[d] == x.shape[d]]
    looked_up = [d for d in indexed if lookups and shape[d] == 1]
    operand = labels(x, [d for d in range(x.ndim) if d not in (*batch, *covered, *looked_up)])

    row_labels: list[Factor | None] = [
        x.ndim + d if rows else None for d in range(indices.ndim - 1)
    ]
    for d, row in zip(batch, indices_batch, strict=True):
        row_labels[row] = operand[d]
    window_labels = list(row_labels)
    for d, place in zip(spanned, window_dims, strict=True):
        window_labels.insert(place, d if d in covered else None)
    return operand, (*row_labels, None), tuple(window_labels)


def _split_lookups(shard: Shard, windows: Value) -> list[int]:
    """The dimensions that are looked up and split."""
    shape, x = _window_shape(shard.op, windows), shard.op.inputs[0]
    indexed = shard.op.params["dimension_numbers"][2]
    return [d for d in indexed if shape[d] < x.shape[d] and d in shard.split]


def _locate(shard: Shard, windows: Value, x: Any, indices: Any) -> tuple[Any, Any, Any]:
    """Finds the rows of `indices` that point into `x`, this device's part of the operand.

    Returns the indices, clamped and relative to `x`, and two masks over the rows: those that fall
    in `x`, and those that were within the global operand before clamping.
    """
    op = shard.op
    indexed, lookups = op.params["dimension_numbers"][2], _split_lookups(shard, windows)
    shape, largest = _window_shape(op, windows), jnp.iinfo(indices.dtype).max
    last = [min(op.inputs[0].shape[d] - shape[d], largest) for d in indexed]

    def per_column(values: Any, dtype: Any = int) -> Any:
        return lax.broadcast_to_rank(jnp.asarray(values, dtype), indices.ndim)

    clamped = jnp.clip(indices, 0, per_column(np.array(last, indices.dtype), indices.dtype))
    starts = [shard.index(d) * x.shape[d] if d in lookups else 0 for d in indexed]
    local = clamped.astype(int) - per_column(starts)
    hits = (local >= 0) & (local < per_column([x.shape[d] for d in indexed]))
    return local, hits.all(-1), (clamped == indices).all(-1)


def _gather(op: Op) -> Rule:
    [y], params = op.outputs, op.params
    operand, indices, result = _labels(op, y, lookups=not y.is_key, rows=True)
    linear = linear_in(op, (0,))
    if linear and params["mode"] == Mode.FILL_OR_DROP:
        # Each term of a partial sum is filled, and only 0 and NaN are their own multiples.
        fill = params["fill_value"]
        linear = linear if fill == 0 or fill != fill else ()
    return Rule((operand, indices), (result,), linear=linear, local=_local_gather)


def _local_gather(shard: Shard, x: Any, indices: Any) -> Sequence[Any]:
    [y], params = shard.op.outputs, shard.op.params
    sizes = tuple(map(min, params["slice_sizes"], x.shape))
    lookups = _split_lookups(shard, y)
    if not lookups:
        return shard.bind(x, indices, slice_sizes=sizes)

    local, hits, in_bounds = _locate(shard, y, x, indices)
    promises = {"unique_indices": False, "indices_are_sorted": False}
    [found] = shard.bind(x, local, slice_sizes=sizes, mode=Mode.CLIP, **promises)
    per_row = partial(lax.expand_dims, dimensions=params["dimension_numbers"].offset_dims)
    if params["mode"] == Mode.FILL_OR_DROP:
        # A row that is out of bounds hits one device too, once clamped, so it is filled once.
        found = jnp.where(per_row(in_bounds), found, lax.full_like(found, params["fill_value"]))
    return [jnp.where(per_row(hits), found, lax.full_like(found, 0))]


def _scatter(op: Op, combine: str | None) -> Rule:
    """Rows can be split if a collective can `combine` what each device wrote."""
    if combine in ("max", "min") and jnp.issubdtype(op.outputs[0].dtype, jnp.complexfloating):
        combine = None
    operands = _labels(op, op.inputs[2], lookups=True, rows=combine is not None)
    # Where rows collide, devices might not all keep the same one.
    overwrites = op.params["update_jaxpr"] is None and op.params["unique_indices"]
    linear = linear_in(op, (0, 2)) if combine == "sum" or overwrites else ()
    return Rule(operands, operands[:1], combine or "sum", linear, _local_scatter)


def _local_scatter(shard: Shard, x: Any, indices: Any, updates: Any) -> Sequence[Any]:
    op = shard.op
    rows = [factor for factor in range(x.ndim, x.ndim + indices.ndim) if factor in shard.split]
    if rows and _SCATTERS[op.name] == "sum":  # Only one partial sum may hold the operand.
        x = lax.select(shard.index(*rows) == 0, x, lax.full_like(x, 0))
    if not _split_lookups(shard, op.inputs[2]):
        return shard.bind(x, indices, updates)

    local, hits, in_bounds = _locate(shard, op.inputs[2], x, indices)
    kept = hits if op.params["mode"] == Mode.CLIP else hits & in_bounds
    promises = {"unique_indices": False, "indices_are_sorted": False}
    local = jnp.where(kept[..., None], local, -1)
    return shard.bind(x, local, updates, mode=Mode.FILL_OR_DROP, **promises)


_SCATTERS = {
    "scatter": None,
    "scatter-add": "sum",
    "scatter-max": "max",
    "scatter-min": "min",
    "scatter-mul": None,
    "scatter-sub": "sum",
}

RULES: RuleTable = {
    "gather": _gather,
    **{name: partial(_scatter, combine=combine) for name, combine in _SCATTERS.items()},
}
