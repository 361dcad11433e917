"""Where the parts of a value live on a mesh."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from jax.sharding import PartitionSpec

from jaxpipe.errors import JaxpipeError
from jaxpipe.ir import compat

Axes = tuple[str, ...]
"""Mesh axes that split one dimension, the most significant first."""

Dims = tuple[Axes, ...]
"""The axes that split each dimension of an array."""

Sizes = Mapping[str, int]
"""The size of each mesh axis."""


def ways(axes: Iterable[str], sizes: Sizes) -> int:
    """Into how many parts `axes` split a dimension."""
    return math.prod(sizes[axis] for axis in axes)


@dataclass(frozen=True)
class Layout:
    """On each mesh axis a value is sharded, partial or, if neither names the axis, replicated.

    Attributes:
      dims: The axes that shard each dimension.
      partial: The axes, sorted, over which the devices' arrays have yet to be combined.
      combine: How they combine: "sum", "max" or "min". It is "sum" if nothing is partial.
      rank: The one rank that holds the value, or None for the whole mesh. Since all ranks run
        one program, the others hold padding in its place.
    """

    dims: Dims
    partial: Axes = ()
    combine: str = "sum"
    rank: int | None = None

    @staticmethod
    @cache
    def replicated(ndim: int, rank: int | None = None) -> Layout:
        return Layout(((),) * ndim, rank=rank)

    @property
    def sharded(self) -> Axes:
        """All axes that split some dimension."""
        return sum(self.dims, ())

    @property
    def spec(self) -> PartitionSpec:
        entries = [axes[0] if len(axes) == 1 else axes or None for axes in self.dims]
        while entries and entries[-1] is None:
            entries.pop()
        return PartitionSpec(*entries)

    def local_shape(self, shape: tuple[int, ...], sizes: Sizes) -> tuple[int, ...]:
        if not any(self.dims):
            return shape
        return tuple(n // ways(axes, sizes) for n, axes in zip(shape, self.dims, strict=True))

    def with_partial(self, axes: Iterable[str], combine: str = "sum") -> Layout:
        axes = tuple(sorted(axes))
        return replace(self, partial=axes, combine=combine if axes else "sum")

    def on(self, rank: int | None) -> Layout:
        """This layout within `rank`, or on the whole mesh for None."""
        return self if rank == self.rank else Layout(self.dims, self.partial, self.combine, rank)

    def without(self, *axes: str | None) -> Layout:
        """This layout, but replicated over `axes`."""
        dims = tuple(tuple(a for a in held if a not in axes) for held in self.dims)
        kept = (a for a in self.partial if a not in axes)
        return replace(self, dims=dims).with_partial(kept, self.combine)

    def __str__(self) -> str:
        parts = []
        if self.sharded:
            parts.append(",".join("*".join(axes) or "_" for axes in self.dims))
        if self.partial:
            parts.append(f"{self.combine}({','.join(self.partial)})")
        if self.rank is not None:
            parts.append(f"rank {self.rank}")
        return "{" + " ".join(parts) + "}"


def spec_axes(spec: PartitionSpec, ndim: int, sizes: Sizes, what: str) -> Dims:
    """The axes of each dimension of the array `what`, without those of size 1."""
    entries = compat.spec_entries(spec)
    if len(entries) > ndim:
        raise JaxpipeError(f"{what} has {ndim} dimensions, but its spec {spec} has {len(entries)}.")
    dims = [entry_axes(entry) for entry in entries] + [()] * (ndim - len(entries))
    named = [axis for axes in dims for axis in axes]
    for axis in named:
        if axis not in sizes:
            raise JaxpipeError(
                f"The spec {spec} of {what} names the axis {axis!r}, which the mesh lacks. "
                f"Its axes are {', '.join(map(repr, sizes))}."
            )
        if named.count(axis) > 1:
            raise JaxpipeError(f"The spec {spec} of {what} uses the axis {axis!r} twice.")
    return tuple(tuple(axis for axis in axes if sizes[axis] > 1) for axes in dims)


def entry_axes(entry: Any) -> Axes:
    """The axes that one entry of a `PartitionSpec` names."""
    if entry is None or entry is PartitionSpec.UNCONSTRAINED:
        return ()
    return tuple(entry) if isinstance(entry, tuple | list) else (entry,)
