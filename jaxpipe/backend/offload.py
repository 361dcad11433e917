"""The copies between the device and a stash in host memory, and the ticks in which they run.

A job leaves what it offloads in an outbox on the device. In the next tick, that is *stored* in a
slot in host memory. In the tick before a job reads it, it is *fetched*. No job touches the host's
buffer, so both copies can run beside the jobs of those ticks. What the very next tick's job reads
has no time for that, and is *passed* from the outbox on the device. `copier.py` stages them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxpipe.backend.allocation import NOTHING, Allocation, job_ticks
from jaxpipe.backend.places import Buffer, HostStash
from jaxpipe.schedules import Table
from jaxpipe.schedules.jobs import KINDS
from jaxpipe.schedules.table import phases
from jaxpipe.target.platform import Platform


@dataclass(frozen=True, eq=False)
class Copies:
    """The copies of one stash in host memory. Each table has an entry for `[tick, rank]`.

    The slot of a rank that copies nothing is `NOTHING`.

    Attributes:
      buffers: Those of the stash's buffers that have slots in host memory.
      stores: The slot in which the last tick's outbox is stored.
      fetches: The slot that is fetched for the next tick's job.
      passes: Whether the next tick's job reads this tick's outbox instead.
      overlaps: Whether the fetches run beside the jobs. A guard would prevent that, so they then
        run on every rank, needed or not. Otherwise each rank skips those that it doesn't need.
    """

    stash: HostStash
    buffers: Sequence[Buffer]
    stores: np.ndarray
    fetches: np.ndarray
    passes: np.ndarray
    overlaps: bool

    def writing_phase(self, period: int) -> int:
        """The phase of the ticks whose jobs fill the outbox."""
        return KINDS.index(self.stash.written_by) % period

    def storing_phase(self, period: int) -> int:
        return (self.writing_phase(period) + 1) % period

    def fetching_phases(self, period: int) -> set[int]:
        return {(x - 1) % period for kind in self.stash.read_by for x in phases(kind, period)}

    def hides_stores(self, period: int) -> bool:
        """Whether the stores overlap too. In a tick with both, the fetch waits for the store."""
        return self.overlaps and self.storing_phase(period) not in self.fetching_phases(period)

    def runs(self, period: int) -> np.ndarray:
        """For each rank, how many slots it stores and fetches in all."""
        stores, fetches = ((slots != NOTHING).sum(axis=0) for slots in (self.stores, self.fetches))
        always = np.full_like(stores, len(self.stores) // period)
        fetches = always * len(self.fetching_phases(period)) if self.overlaps else fetches
        return fetches + (always if self.hides_stores(period) else stores)


def plan_copies(table: Table, allocation: Allocation, platform: Platform) -> list[Copies]:
    """The `Copies` of each stash in host memory."""
    ticks, shape, found = job_ticks(table), (len(table.ticks), table.ranks), []
    for stash in allocation.host_stashes:
        stores, fetches = np.full((2, *shape), NOTHING, np.int32)
        passes = np.zeros(shape, bool)
        buffers: dict[Buffer, None] = {}
        for saved, slots in allocation.host_slots.items():
            for microbatch, slot in enumerate(slots) if saved.use == stash else ():
                written = ticks[saved.writer.on(microbatch)]
                for read in (ticks[task.on(microbatch)] for task in saved.readers):
                    if read == written + 1:
                        passes[written, saved.rank] = True
                    else:
                        stores[written + 1, saved.rank] = fetches[read - 1, saved.rank] = slot
            if saved.use == stash and max(slots) != NOTHING:
                buffers |= dict.fromkeys(x.buffer for x in allocation.places[saved].values())
        overlaps = platform.overlaps_hand_offs and _is_worth_overlapping(table, stores, fetches)
        found.append(Copies(stash, list(buffers), stores, fetches, passes, overlaps))
    return found


def _is_worth_overlapping(table: Table, stores: np.ndarray, fetches: np.ndarray) -> bool:
    """Whether more of the needed copies would hide behind a job than ticks have none to hide any.

    Under "gpipe" none would: all forward jobs come first, with no other job between them.
    """
    has_job = np.array([any(tick) for tick in table.ticks])
    hidden = sum(((slots != NOTHING).any(axis=1) & has_job).sum() for slots in (stores, fetches))
    return bool(hidden > (~has_job).sum())
