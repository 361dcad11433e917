"""Running reshards a piece at a time, with one piece in each iteration of a scan.

A gather of [448, 8192] to [14336, 8192] in 8 iterations takes 1,024 columns in each. If the pieces
don't divide the dimension, the last one overlaps the one before it.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxpipe.ir.evaluate import staging
from jaxpipe.ir.program import Value
from jaxpipe.sharding.moves import apply_together
from jaxpipe.sharding.ops import Reshard
from jaxpipe.sharding.reshards import Move
from jaxpipe.target.timer import Timer

_KINDS = "all_gather", "psum_scatter", "psum", "all_to_all"

LEAST_GAIN = 1.5
"""A collective goes in pieces only if it takes this many times as long as their copies."""

_COPIES = 1.5
"""How often XLA copies a piece, on average, to slice, transpose and join it."""

_MOST_SENT = 1.25
"""All pieces together may have this many times the bytes of the whole."""


class _Part(NamedTuple):
    """One array of a reshard. Its pieces are `length` long along `dim`, which `move` leaves."""

    op: Reshard
    move: Move
    operand: Value
    result: Value
    dim: int | None
    length: int

    @property
    def share(self) -> float:
        return 1.0 if self.dim is None else self.length / self.operand.shape[self.dim]


def _parts(op: Reshard, count: int) -> list[_Part]:
    """An array that has no dimension to cut is sent whole, each time."""
    parts = []
    for move, operand, result in zip(op.moves, op.inputs, op.outputs, strict=True):
        ways = []
        for dim, length in enumerate(operand.shape):
            if move.source.dims[dim] == move.layout.dims[dim]:
                ways.append(_Part(op, move, operand, result, dim, -(-length // count)))
        whole = _Part(op, move, operand, result, None, 0)
        parts.append(min(ways, key=lambda part: round(part.share * count, 1), default=whole))
    return parts


def pays_in_pieces(op: Reshard, count: int, timer: Timer) -> bool:
    """Whether `op` is a collective that is better hidden in `count` pieces than waited for."""
    arrays = *op.inputs, *op.outputs
    if op.name not in _KINDS or not all(x.size and x.is_inexact for x in arrays):
        return False
    parts = _parts(op, count)
    sizes = [max(part.operand.nbytes, part.result.nbytes) for part in parts]
    piece = sum(size * part.share for size, part in zip(sizes, parts, strict=True))
    if count * piece > _MOST_SENT * sum(sizes):
        return False
    return sending_seconds(op, timer) >= LEAST_GAIN * copying_seconds(op, count, timer)


def sending_seconds(op: Reshard, timer: Timer) -> float:
    """The time of `op` on its links, without their latency."""
    links, nbytes = timer.links, sum(value.nbytes for value in op.inputs)
    seconds = partial(links.seconds, op.name, links.named(op.axes), devices=links.devices(op))
    return seconds(nbytes=nbytes) - seconds(nbytes=0)


def copying_seconds(op: Reshard, count: int, timer: Timer) -> float:
    """The time of the kernels that cut `count` pieces out of the operands, and put them away."""
    nbytes = sum(value.nbytes for value in (*op.inputs, *op.outputs))
    latency = count * len(op.inputs) * timer.hardware.kernel_latency
    return _COPIES * (timer.memory_seconds(2 * nbytes) + latency)


@dataclass(frozen=True)
class Pieces:
    """Stages some reshards in a scan, which carries their results.

    An all-reduce works in place, so its result starts as its operand.
    """

    parts: Sequence[_Part]
    operands: Sequence[Any]

    @staticmethod
    def of(ops: Sequence[Reshard], count: int, arrays: dict[Value, Any]) -> "Pieces":
        parts = [part for op in ops for part in _parts(op, count)]
        return Pieces(parts, [arrays[part.operand] for part in parts])

    def start(self) -> dict[Hashable, Any]:
        results: dict[Hashable, Any] = {}
        for part, x in zip(self.parts, self.operands, strict=True):
            results[part.result] = x if _is_in_place(part) else lax.empty(*part.result.type)
        return results

    def send(
        self, results: dict[Hashable, Any], number: Any, metadata: Mapping[str, str]
    ) -> dict[Hashable, Any]:
        """The piece `number` of each result. The collectives get the XLA `metadata`."""

        def split(joined: Any, sizes: Sequence[int]) -> Sequence[Any]:
            # As a context manager, this would also mark the addition in a reduction, and crash XLA.
            return lax.split(set_xla_metadata(joined, **metadata), sizes, 1)

        groups: dict[Hashable, list[tuple[_Part, Any]]] = defaultdict(list)
        for part, x in zip(self.parts, self.operands, strict=True):
            piece = _piece(part, results[part.result] if _is_in_place(part) else x, number)
            groups[part.op.name, part.move.axes, x.dtype].append((part, piece))

        arrived: dict[Hashable, Any] = {}
        for group in groups.values():
            parts, pieces = zip(*group, strict=True)
            op, moves = parts[0].op, [part.move for part in parts]
            with staging(op):
                moved = apply_together(moves, pieces, op.all_reduce, split)
            arrived.update(zip((part.result for part in parts), moved, strict=True))
        return arrived

    def deliver(
        self, results: dict[Hashable, Any], number: Any, arrived: dict[Hashable, Any]
    ) -> None:
        """Writes what `send` has returned into `results`."""
        for part in self.parts:
            result, piece = results[part.result], arrived[part.result]
            if _is_in_place(part):  # What an earlier piece has covered is a sum already.
                is_new = _positions(part, piece, number) >= number * max(part.length, 1)
                piece = jnp.where(is_new, piece, _piece(part, result, number))
            if part.dim is not None:
                piece = lax.dynamic_update_slice_in_dim(
                    result, piece, _first(part, number), part.dim, allow_negative_indices=False
                )
            results[part.result] = piece


def _is_in_place(part: _Part) -> bool:
    return part.op.name == "psum"


def _first(part: _Part, number: Any) -> Any:
    assert part.dim is not None
    return jnp.minimum(number * part.length, part.operand.shape[part.dim] - part.length)


def _positions(part: _Part, piece: Any, number: Any) -> Any:
    """For each entry of a piece, its position along the dimension that is cut."""
    if part.dim is None:
        return 0
    return _first(part, number) + lax.broadcasted_iota("int32", piece.shape, part.dim)


def _piece(part: _Part, x: Any, number: Any) -> Any:
    if part.dim is None:
        return x
    first = _first(part, number)
    return lax.dynamic_slice_in_dim(x, first, part.length, part.dim, allow_negative_indices=False)
