"""Refusing groups of devices for which NCCL can't make communicators.

Before a program starts, XLA makes a communicator for each *ordered* group of its collectives. It
gets those of one collective by splitting the whole mesh's, which all devices must do together. It
keeps them for later collectives and programs, and a device that has its own takes no part.

Say one collective has the groups (0 1)(2 3), and a later one (0 1)(3 2). Devices 2 and 3 split
again, and wait for 0 and 1 for good. So a group must always come with the same other groups.

A program on fewer devices splits only those, so its groups need only be among the larger program's.
Where neither has all devices of the other, XLA drops what it has kept, and makes them again.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jaxpipe.compiled.hlo import Group, Module
from jaxpipe.errors import JaxpipeError

Grouping = frozenset[Group]
"""All groups of one collective. Here a device is its id, which is the same in every program."""


class _Use(NamedTuple):
    """The step and the collective in which a grouping was first seen."""

    step: str
    collective: str
    devices: frozenset[int]


_COMPILED: dict[Grouping, _Use] = {}
"""The groupings of all steps that this process has compiled."""


def check_communicators(name: str, module: Module, device_ids: Sequence[int]) -> None:
    """Refuses the step `name` if its groups clash with each other or with an earlier step's."""
    known = dict(_COMPILED)
    for grouping, collective in _groupings(module, device_ids).items():
        use = _Use(name, collective, frozenset(device_ids))
        for other, earlier in known.items():
            if _clash(grouping, use, other, earlier):
                raise _refusal(grouping, use, other, earlier)
        known.setdefault(grouping, use)
    _COMPILED.update(known)


def forget() -> None:
    """Starts as a new process would. That is only safe if no step has run on a GPU."""
    _COMPILED.clear()


def _groupings(module: Module, device_ids: Sequence[int]) -> dict[Grouping, str]:
    """Each grouping of `module`, and one collective that has it. A permute takes the whole mesh."""
    found: dict[Grouping, str] = {}
    for each in module.instructions:
        if each.collective in (None, "collective-permute"):
            continue
        grouping = set()
        for group in each.groups(len(device_ids)):
            if len(group) > 1:
                grouping.add(tuple(device_ids[i] for i in group))
        found.setdefault(frozenset(grouping), each.description)
    return found


def _clash(a: Grouping, use_of_a: _Use, b: Grouping, use_of_b: _Use) -> bool:
    if a.isdisjoint(b):
        return False
    if use_of_a.devices <= use_of_b.devices and not a <= b:
        return True
    return use_of_b.devices <= use_of_a.devices and not b <= a


def _refusal(grouping: Grouping, use: _Use, other: Grouping, earlier: _Use) -> JaxpipeError:
    shared = min(grouping & other)
    odd = min(grouping ^ other)
    has_it, lacks_it = (use, earlier) if odd in grouping else (earlier, use)
    return JaxpipeError(
        f"{use.step} would hang on GPUs, where a group of devices must always come with the same "
        f"other groups, each in the same order. The devices {shared} come with {odd} in "
        f"{has_it.step}'s {has_it.collective}, but not in {lacks_it.step}'s {lacks_it.collective}. "
        "Use a mesh axis in place of axis_index_groups, and keep the devices in one order in all "
        "meshes of a process."
    )
