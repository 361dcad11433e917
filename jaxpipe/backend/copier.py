"""Staging the tick loop's copies to and from a stash in host memory, which `offload.py` plans.

A buffer in host memory has its slots end to end, so that a slot has the very shape of the outbox.
With a reshape between them, XLA would keep one more slot on the device.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpipe.backend.allocation import NOTHING, Allocation
from jaxpipe.backend.guards import Guard
from jaxpipe.backend.job import FetchedSlot, Outbox, State
from jaxpipe.backend.offload import Copies
from jaxpipe.backend.places import Buffer, read_block, write_block
from jaxpipe.ir.memories import copied


class CopyRow(NamedTuple):
    """The tables of `Copies`, or one rank's entries in them for one tick."""

    stores: Any
    fetches: Any
    passes: Any


@dataclass(frozen=True)
class Copier:
    """Stages the `copies` of one stash, in a loop whose table has `period` phases."""

    copies: Copies
    allocation: Allocation
    period: int
    guard: Guard

    @property
    def tables(self) -> CopyRow:
        return CopyRow(self.copies.stores, self.copies.fetches, self.copies.passes)

    def start(self) -> State:
        """The buffers in host memory, and the fetched slot if an iteration's last tick fetches."""
        state = State()
        for buffer in self.copies.buffers:
            rows, *row = self._slot_shape(buffer)
            shape = self.allocation.host_stashes[self.copies.stash] * rows, *row
            state[buffer] = copied(lax.empty(shape, buffer.dtype), to_host=True)
        if self.period - 1 in self.copies.fetching_phases(self.period):
            state |= self._empty(FetchedSlot)
        return state

    def empty_outbox(self, phase: int) -> State:
        return self._empty(Outbox) if phase == self.copies.writing_phase(self.period) else {}

    def before_jobs(self, state: State, phase: int, row: CopyRow) -> State:
        """Stores the last tick's outbox in `state`, and returns the slot for the next tick."""
        buffers = self.copies.buffers
        if buffers and phase == self.copies.storing_phase(self.period):
            state.update(zip(buffers, self._stored(state, row.stores), strict=True))
        if phase not in self.copies.fetching_phases(self.period):
            return {}
        slot = self._empty(FetchedSlot)
        if buffers:
            keys = list(map(FetchedSlot, buffers))
            arrays = self._fetched(state, row.fetches, [slot[key] for key in keys])
            slot.update(zip(keys, arrays, strict=True))
        return slot

    def after_jobs(self, state: State, phase: int, row: CopyRow, slot: State) -> None:
        """Puts the fetched `slot` in `state`, or else the outbox, if the next job reads that."""
        state |= slot
        for buffer in self._buffers if self.copies.passes[phase :: self.period].any() else ():
            key, own = FetchedSlot(buffer), state[Outbox(buffer)]
            is_fetched = buffer in self.copies.buffers
            state[key] = lax.select(row.passes, own, slot[key]) if is_fetched else own

    def _stored(self, state: State, slot: Any) -> list[Any]:
        """The host's buffers, with the outbox in `slot`. The last takes what nobody needs."""
        buffers, spare = self.copies.buffers, self.allocation.host_stashes[self.copies.stash] - 1

        def run(slot: Any, arrays: list[Any]) -> list[Any]:
            slot = jnp.where(slot == NOTHING, spare, slot)
            with jax.named_scope("offload"):
                return [
                    write_block(array, self._first(x, slot), copied(state[Outbox(x)], to_host=True))
                    for x, array in zip(buffers, arrays, strict=True)
                ]

        arrays = [state[buffer] for buffer in buffers]
        if self.copies.hides_stores(self.period):
            return run(slot, arrays)
        return self.guard(slot != NOTHING, run, slot, arrays)

    def _fetched(self, state: State, slot: Any, otherwise: list[Any]) -> list[Any]:
        def run(slot: Any, _: list[Any]) -> list[Any]:
            slot = jnp.maximum(slot, 0)
            with jax.named_scope("fetch"):
                return [
                    copied(read_block(state[x], self._first(x, slot), self._slot_shape(x)), False)
                    for x in self.copies.buffers
                ]

        if self.copies.overlaps:
            return run(slot, otherwise)
        return self.guard(slot != NOTHING, run, slot, otherwise)

    @property
    def _buffers(self) -> list[Buffer]:
        return [buffer for buffer in self.allocation.host_rows if buffer.use == self.copies.stash]

    def _slot_shape(self, buffer: Buffer) -> tuple[int, ...]:
        return self.allocation.host_rows[buffer], *buffer.row

    def _first(self, buffer: Buffer, slot: Any) -> list[Any]:
        return [
            slot * np.int32(self.allocation.host_rows[buffer]),
            *[np.int32(0)] * len(buffer.row),
        ]

    def _empty(self, key: type[Outbox | FetchedSlot]) -> State:
        return {key(x): lax.empty(self._slot_shape(x), x.dtype) for x in self._buffers}
