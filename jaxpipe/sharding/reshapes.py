"""Follows mesh axes through a reshape that divides a dimension's axes among several.

A rule pairs one dimension with one, which serves if all of its axes go to the same place. But 8
heads over the axes (a, b) can also become 2 groups over a, of 4 heads over b, with nothing sent.
"""

import math
from collections.abc import Iterator

from jaxpipe.ir.layout import Dims, Sizes
from jaxpipe.ir.program import Op

Shape = tuple[int, ...]


def is_plain_reshape(op: Op | None) -> bool:
    """Whether `op` is a reshape that keeps the order of some entries."""
    is_reshape = op is not None and op.name == "reshape" and op.params["dimensions"] is None
    return is_reshape and op is not None and op.outputs[0].size > 0


def reshaped(dims: Dims, old: Shape, new: Shape, sizes: Sizes) -> Dims:
    """Those axes of `dims` that give each device the same entries of an array of shape `new`."""
    return tuple(axes for axes, _ in _runs(dims, old, new, sizes))


def blocked(dims: Dims, old: Shape, new: Shape, sizes: Sizes) -> Iterator[tuple[str, int]]:
    """Each axis of which only a first part fits a dimension of `new`, with that part's size."""
    return (rest for _, rest in _runs(dims, old, new, sizes) if rest and rest[1] > 1)


def _runs(
    dims: Dims, old: Shape, new: Shape, sizes: Sizes
) -> Iterator[tuple[tuple[str, ...], tuple[str, int] | None]]:
    """For each dimension of `new`: its axes, and the next axis with how much of that would fit.

    An axis splits the flattened array within each of some number of blocks, which a reshape keeps.
    """
    by_blocks = {}
    for dim, axes in enumerate(dims):
        blocks = math.prod(old[:dim])
        for axis in axes:
            by_blocks[blocks], blocks = axis, blocks * sizes[axis]
    for dim, length in enumerate(new):
        blocks, found = math.prod(new[:dim]), list[str]()
        while (next_axis := by_blocks.get(blocks)) and length % sizes[next_axis] == 0:
            found.append(next_axis)
            blocks, length = blocks * sizes[next_axis], length // sizes[next_axis]
        yield tuple(found), (next_axis, math.gcd(length, sizes[next_axis])) if next_axis else None
