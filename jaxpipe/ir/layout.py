"""Where the parts of a value live on a mesh."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache

from jax.sharding import PartitionSpec

Axes = tuple[str, ...]
"""Mesh axes that split one dimension, the most significant first."""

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
      stage: The one rank of the pipe axis that holds the value. The others hold filler.
    """

    dims: tuple[Axes, ...]
    partial: Axes = ()
    combine: str = "sum"
    stage: int | None = None

    @staticmethod
    @cache
    def replicated(ndim: int, stage: int | None = None) -> Layout:
        return Layout(((),) * ndim, stage=stage)

    @property
    def sharded(self) -> Axes:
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

    def global_shape(self, shape: tuple[int, ...], sizes: Sizes) -> tuple[int, ...]:
        return tuple(n * ways(axes, sizes) for n, axes in zip(shape, self.dims, strict=True))

    def with_partial(self, axes: Iterable[str], combine: str = "sum") -> Layout:
        axes = tuple(sorted(axes))
        return replace(self, partial=axes, combine=combine if axes else "sum")

    def on(self, stage: int | None) -> Layout:
        return self if stage == self.stage else Layout(self.dims, self.partial, self.combine, stage)

    def without(self, axis: str | None) -> Layout:
        """This layout, but replicated over `axis`."""
        dims = tuple(tuple(a for a in axes if a != axis) for axes in self.dims)
        kept = (a for a in self.partial if a != axis)
        return replace(self, dims=dims).with_partial(kept, self.combine)

    def __str__(self) -> str:
        parts = [",".join("*".join(axes) or "_" for axes in self.dims)] if self.sharded else []
        parts += [f"{self.combine}({','.join(self.partial)})"] if self.partial else []
        parts += [f"rank {self.stage}"] if self.stage is not None else []
        return "{" + " ".join(parts) + "}"
