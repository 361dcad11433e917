"""Sub-axes: parts of a mesh axis, for dimensions that are too short for all of it.

With 8 query heads in 2 groups on `model=4`, one part of size 2 splits the groups, and the other the
heads of a group. From the layout pass on, the mesh is taken to have these in place of the axis.
Only a step's own values have them in their layouts: arguments and results have whole axes.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from jax import lax

from jaxpipe.ir.layout import Axes, Dims, Layout, Sizes


class SubAxis(str):
    """One digit of a device's index along `axis`: `index // stride % size`.

    It is a name like any axis's. As in Shardy, "model:(2)4" has size 4, and comes after parts whose
    sizes multiply to 2.
    """

    axis: str
    before: int
    size: int
    stride: int

    @classmethod
    def of(cls, axis: str, before: int, size: int, stride: int) -> Self:
        part = cls(f"{axis}:({before}){size}")
        part.axis, part.before, part.size, part.stride = axis, before, size, stride
        return part

    def __eq__(self, other: object) -> bool:
        """Cached plans outlive a mesh, and the next one's axis of that name may be longer."""
        return super().__eq__(other) is True and getattr(other, "stride", None) == self.stride

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def whole_axis(axis: str) -> str:
    """The mesh axis that `axis` is a part of, or is."""
    return axis.axis if isinstance(axis, SubAxis) else axis


def whole_axes(axes: Iterable[str]) -> Axes:
    return tuple(dict.fromkeys(map(whole_axis, axes)))


def with_sub_axes(sizes: Sizes, axis: str, first: int) -> Sizes:
    """`sizes`, with two parts in place of `axis`. The more significant one has the size `first`."""
    before, stride = (axis.before, axis.stride) if isinstance(axis, SubAxis) else (1, 1)
    second, name = sizes[axis] // first, whole_axis(axis)
    parts = (
        SubAxis.of(name, before, first, stride * second),
        SubAxis.of(name, before * first, second, stride),
    )
    found: dict[str, int] = {}
    for old, size in sizes.items():
        found |= {part: part.size for part in parts} if old == axis else {old: size}
    return found


def refined(axes: Iterable[str | None], sizes: Sizes) -> Axes:
    """Whole `axes`, with each in the parts that `sizes` has of it."""
    return tuple(part for axis in axes for part in sizes if whole_axis(part) == axis)


def refined_dims(dims: Dims, sizes: Sizes) -> Dims:
    return tuple(refined(axes, sizes) for axes in dims)


def refined_layout(layout: Layout, sizes: Sizes) -> Layout:
    return replace(layout, dims=refined_dims(layout.dims, sizes))


def coarsened(axes: Sequence[str]) -> Axes:
    """The whole axes that `axes` start with. Parts count if all of an axis's come in order."""
    found: list[str] = []
    before = 1
    for i, axis in enumerate(axes):
        part = axis if isinstance(axis, SubAxis) else SubAxis.of(axis, 1, 1, 1)
        if part.before != before or (before > 1 and whole_axis(axes[i - 1]) != part.axis):
            break
        before = before * part.size if part.stride > 1 else 1
        if before == 1:
            found.append(part.axis)
    return tuple(found)


def are_whole(axes: Axes) -> bool:
    """Whether `axes` number the devices as `whole_axes(axes)` do."""
    return coarsened(axes) == whole_axes(axes)


def coarsened_layout(layout: Layout) -> Layout:
    """The nearest to `layout`, which isn't partial, that an array outside the step can have."""
    return replace(layout, dims=tuple(map(coarsened, layout.dims)))


def groups_over(axes: Axes) -> tuple[Axes, list[list[int]] | None]:
    """The axis names and the `axis_index_groups` of a collective over `axes`, in their order.

    If `model=4` has two parts of size 2, the first has the groups [0, 2] and [1, 3], and the second
    [0, 1] and [2, 3]. A device's digits along `axes` give its place in its group, and its other
    digits give the group.
    """
    names = whole_axes(axes)
    if are_whole(axes):
        return names, None
    shape = [lax.axis_size(name) for name in names]
    places = dict(zip(names, np.indices(shape).reshape(len(names), -1), strict=True))
    member = np.zeros(math.prod(shape), int)
    for axis in axes:
        name = whole_axis(axis)
        size, stride = (
            (axis.size, axis.stride) if isinstance(axis, SubAxis) else (max(places[name]) + 1, 1)
        )
        digit = places[name] // stride % size
        member, places[name] = member * size + digit, places[name] - digit * stride
    first = np.ravel_multi_index(tuple(places.values()), shape)
    return names, np.lexsort((member, first)).reshape(-1, member.max() + 1).tolist()


def axis_size(axes: Iterable[str]) -> int:
    """`lax.axis_size`, for parts too."""
    return math.prod(x.size if isinstance(x, SubAxis) else lax.axis_size(x) for x in axes)


def axis_index(axes: Axes) -> Any:
    """`lax.axis_index`, for parts too."""
    if are_whole(axes):
        return lax.axis_index(whole_axes(axes))
    index: Any = 0
    for axis in axes:
        digit = lax.axis_index(whole_axis(axis))
        digit = digit // axis.stride % axis.size if isinstance(axis, SubAxis) else digit
        index = index * axis_size([axis]) + digit
    return index
