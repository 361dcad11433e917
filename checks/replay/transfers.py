"""When each device's part in a collective starts and ends.

A device's transfers run one at a time on each kind of link, and on each stream. If NCCL's
communicators share their resources, as XLA asks them to, all but permutes also take turns. So a
transfer is ready when it has been issued and those ahead of it have ended. It starts when its
peers' transfers are ready too.
"""

import os
from collections import Counter
from dataclasses import dataclass, field

from checks.replay.links import Route
from jaxpipe.compiled.hlo import Group, Instruction


@dataclass(eq=False)
class Meeting:
    """One run of a collective, with the transfers of the members that have reached it."""

    members: Group
    arrived: list["Transfer"] = field(default_factory=list)


@dataclass(eq=False)
class Transfer:
    """One device's part in one run of a collective. Its `end` is None until that is known."""

    name: str
    route: Route
    issued: float
    ahead: list["Transfer"]
    meetings: list[Meeting]
    end: float | None = None

    def ready(self) -> float | None:
        ends = [each.end for each in self.ahead]
        return None if None in ends else max([self.issued, *ends])

    def start(self) -> float | None:
        times = [self.ready()]
        for meeting in self.meetings:
            if len(meeting.arrived) < len(meeting.members):
                return None
            times += [each.ready() for each in meeting.arrived]
        return None if None in times else max(times)


class Transfers:
    """The transfers of all replayed devices."""

    def __init__(self) -> None:
        self.are_shared = os.getenv("NCCL_COMM_SPLIT_SHARE_RESOURCES") != "0"
        self.last_in_queue: dict[tuple[int, str], Transfer] = {}
        self.runs: Counter[tuple[int, Instruction]] = Counter()
        self.meetings: dict[tuple[Instruction, Group, int], Meeting] = {}
        self.unsettled: list[Transfer] = []

    def issue(self, op: Instruction, route: Route, device: int, now: float) -> Transfer:
        """A device's nth run of `op` meets its peers' nth."""
        queues = [(device, route.link)]
        if not is_synchronous(op):
            queues.append((device, stream_of(op)))
        if self.are_shared and op.collective != "collective-permute":
            queues.append((device, "split communicators"))
        ahead = [self.last_in_queue[queue] for queue in queues if queue in self.last_in_queue]

        self.runs[device, op] += 1
        run = self.runs[device, op]
        meetings = [self.meetings.setdefault((op, x, run), Meeting(x)) for x in route.meetings]

        transfer = Transfer(op.name, route, now, ahead, meetings)
        for queue in queues:
            self.last_in_queue[queue] = transfer
        for meeting in meetings:
            meeting.arrived.append(transfer)
        self.unsettled.append(transfer)
        return transfer

    def settle(self) -> None:
        """Gives an end to each transfer that depends on nothing unknown any more."""
        while True:
            before, self.unsettled = self.unsettled, []
            for transfer in before:
                start = transfer.start()
                if start is None:
                    self.unsettled.append(transfer)
                else:
                    transfer.end = start + transfer.route.seconds
            if len(self.unsettled) == len(before):
                return


def is_synchronous(collective: Instruction) -> bool:
    """Whether it runs on the kernels' stream, which then waits for it."""
    return not collective.opcode.endswith("-start") or '"is_sync":true' in collective.rest


def stream_of(collective: Instruction) -> str:
    """Asynchronous collectives share one stream, unless they name another."""
    return collective.find(r'_xla_stream_annotation="(\d+)"') or "0"
