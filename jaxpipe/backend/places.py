"""Buffers, and how an array lies in one.

All ranks run one program, so each allocates every buffer in it. To keep that small, ranks and
chunks share buffers. Arrays of one shape can share a buffer as they are, a row each. Arrays of
different shapes are *flattened*: each takes as many rows of a fixed shape as it needs.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Layout as MemoryLayout
from jax.experimental.layout import with_layout_constraint

from jaxpipe.ir.program import Value
from jaxpipe.schedules.jobs import Kind
from jaxpipe.target.platform import TPU_TILE, Platform, RowShape
from jaxpipe.trees import is_key


class Stash(NamedTuple):
    """Values that stay in their chunk, from a job of one kind until a job of another.

    What one spanning job leaves for another stays on every rank, in a stash that is `spanning`.
    """

    written_by: Kind
    last_read_by: Kind
    spanning: bool = False


@dataclass(frozen=True)
class HostStash:
    """A stash in host memory, for what a checkpoint's policy offloads. See `offload.py`.

    As in an inbox, each slot has room for all that one job leaves in the outbox.
    """

    written_by: Kind
    read_by: tuple[Kind, ...]


class Channel(NamedTuple):
    """The way of the hand-offs that go from a rank `r` to the rank `r + shift`, around the ring.

    It serves the ticks whose number, modulo the table's period, is `phase`. A job leaves values in
    the channel's *outbox*, which is sent in the next tick. They then wait in a slot of the
    receiver's *inbox*.

    A spanning job runs on the ranks of its readers too, so it writes their inboxes itself. It reads
    what its neighbour has just made from that one's outbox. So the neighbour's code is that of any
    other chunk.
    """

    phase: int
    shift: int


Storage = Stash | HostStash | Channel
"""Where values wait for a later job."""


class Buffer(NamedTuple):
    """An array of rows.

    Attributes:
      use: What it holds. None stands for accumulators, or for weights.
      row: The shape of a row.
      number: Keeps apart buffers that are otherwise equal.
    """

    use: Storage | None
    row: RowShape
    dtype: Any
    number: int = 0

    @staticmethod
    def holding(
        value: Value, use: Storage | None, flat_row: RowShape | None
    ) -> tuple["Buffer", int]:
        """The buffer for `value` and its rows there: flattened, unless `flat_row` is None."""
        if flat_row is None or value.is_key or not value.size:
            return Buffer(use, value.shape, value.dtype), 1
        return Buffer(use, flat_row, value.dtype), -(-value.size // math.prod(flat_row))

    @property
    def is_flattened_sums(self) -> bool:
        """Whether it holds accumulators of any shape, and not like ones, each in a row."""
        return self.use is None and not self.number

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row) * self.dtype.itemsize


class Place(NamedTuple):
    """Where an array lies: in `rows` rows of a buffer, `offset` rows after the start of a slot.

    In the methods, `start` is that slot's first row. If `layer` is given, the array is a stack, and
    only that entry along its first axis is read or written.
    """

    buffer: Buffer
    offset: int
    rows: int

    @property
    def end(self) -> int:
        return self.offset + self.rows

    def has_layers(self, stack: Value) -> bool:
        """Whether each layer of `stack`, which lies here, can be addressed by itself."""
        in_rows = (stack.size // stack.shape[0]) % math.prod(self.buffer.row) == 0
        mixed = stack.ndim == 2 and self._tiles(stack.shape)
        return stack.shape == self.buffer.row or (in_rows and not mixed)

    def is_tiled(self, shape: tuple[int, ...]) -> bool:
        """Whether an array of `shape` lies here as a TPU's tiles, and not in its own shape."""
        return self.buffer.row == TPU_TILE != shape

    def load(
        self, array: Any, start: Any, shape: tuple[int, ...], platform: Platform, layer: Any = None
    ) -> Any:
        """The array of `shape` that lies here in `array`, which holds the buffer's contents."""
        block = self._in_order(read_block(array, *self._block(start, shape, layer)), platform)
        size = math.prod(shape)
        if grid := self._tiles(shape):
            return block.reshape(*grid, *TPU_TILE).swapaxes(1, 2).reshape(shape)
        return (block if block.size == size else block.ravel()[:size]).reshape(shape)

    def as_block(
        self, x: Any, start: Any, platform: Platform, layer: Any = None
    ) -> tuple[Sequence[Any], Any]:
        """The index in the buffer at which `x` goes, and `x` in the shape that it has there."""
        first, shape = self._block(start, jnp.shape(x), layer)
        if grid := self._tiles(jnp.shape(x)):
            x = lax.reshape(x, (grid[0], TPU_TILE[0], grid[1], TPU_TILE[1])).swapaxes(1, 2)
        elif spare := math.prod(shape) - jnp.size(x):
            x = jnp.pad(jnp.ravel(x), (0, spare))
        return first, self._in_order(lax.reshape(x, shape), platform)

    def _tiles(self, shape: tuple[int, ...]) -> tuple[int, int] | None:
        """The grid of tiles that an array of `shape` lies here as, if it doesn't lie row by row."""
        height, width = TPU_TILE
        if self.buffer.row != TPU_TILE or len(shape) < 2 or shape[-2] % height or shape[-1] % width:
            return None
        return math.prod(shape[:-1]) // height, shape[-1] // width

    def _block(
        self, start: Any, shape: tuple[int, ...], layer: Any
    ) -> tuple[list[Any], tuple[int, ...]]:
        """The first index and the shape of the block that an array of `shape` takes."""
        row, first, zero = self.buffer.row, start + np.int32(self.offset), np.int32(0)
        if layer is None:
            return [first, *[zero] * len(row)], (self.rows, *row)
        if self.rows == 1 and row and row[1:] == shape:
            return [first, layer, *[zero] * len(shape)], (1, 1, *shape)
        rows = math.prod(shape) // math.prod(row)
        return [first + layer * rows, *[zero] * len(row)], (rows, *row)

    def _in_order(self, block: Any, platform: Platform) -> Any:
        """`block`, with its order in memory stated where the platform needs that.

        The two dimensions that fill a TPU's tile best go last. Stacked weights and accumulators
        are left to the compiler, as they are in a scan.
        """
        row, is_plain = self.buffer.row, self.buffer.use is None and self.buffer.number
        if len(row) < 2 or is_key(self.buffer) or is_plain:
            return block
        if platform.adds_in_products:
            return with_layout_constraint(block, MemoryLayout(tuple(range(block.ndim))))
        if not platform.fixes_buffer_layouts:
            return block
        free, last = list(range(1, block.ndim)), list[int]()
        for side in reversed(TPU_TILE):
            filled = {dim: n / (n + -n % side or 1) for dim, n in enumerate(row, 1)}
            last.insert(0, max(reversed(free), key=filled.__getitem__))
            free.remove(last[0])
        return with_layout_constraint(block, MemoryLayout((0, *free, *last)))


def read_row(array: Any, index: Any) -> Any:
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def read_block(array: Any, first: Sequence[Any], shape: Sequence[int]) -> Any:
    return lax.dynamic_slice(array, first, shape, allow_negative_indices=False)


def write_block(array: Any, first: Sequence[Any], block: Any) -> Any:
    return lax.dynamic_update_slice(array, block, first, allow_negative_indices=False)


def rows_needed(places: Iterable[Place]) -> dict[Buffer, int]:
    """The rows that each buffer needs to have all its `places`."""
    rows: dict[Buffer, int] = {}
    for place in places:
        rows[place.buffer] = max(rows.get(place.buffer, 0), place.end)
    return rows
