"""The bytes that one device sends in a compiled program, if each group of devices is a ring."""

import math
import re

from benchmarks.hlo import Instruction, Module

_SHARE_OF_RESULT = {
    "all-reduce": lambda n: 2 * (n - 1) / n,
    "all-gather": lambda n: (n - 1) / n,
    "reduce-scatter": lambda n: n - 1,
    "all-to-all": lambda n: (n - 1) / n,
    "collective-permute": lambda n: 1,
}
"""For a group of `n` devices."""


def bytes_sent(hlo: str, devices: int, unknown_trips: int | None = None) -> float:
    """A collective in a loop counts once for each trip. See `trips` for `unknown_trips`."""
    module, total = Module(hlo), 0.0
    for instruction, callers in module.walk(module.entry):
        if share := _SHARE_OF_RESULT.get(instruction.opcode.removesuffix("-start")):
            size = sum(array.nbytes for array in _result(module, instruction).arrays)
            runs = math.prod(trips(caller, unknown_trips) for caller in callers)
            total += runs * size * share(_group_size(instruction) or devices)
    return total


def _result(module: Module, collective: Instruction) -> Instruction:
    """The type of an asynchronous start holds operands too, and that of its end doesn't."""
    if not collective.opcode.endswith("-start"):
        return collective
    every = (instruction for body in module.computations.values() for instruction in body)
    return next(instruction for instruction in every if collective.name in instruction.operands)


def trips(caller: Instruction, unknown: int | None = None) -> int:
    """How often `caller` runs each of its computations, or `unknown` if that depends on data."""
    if caller.opcode not in ("while", "conditional"):
        return 1
    if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', caller.rest):
        return int(known[1])
    if unknown is not None:
        return unknown
    raise ValueError(f"XLA doesn't say how often {caller.name} runs its collectives.")


def _group_size(collective: Instruction) -> int | None:
    """XLA writes groups as lists, as a reshaped range, or as axes of a mesh. None means all."""
    groups = collective.rest.partition("replica_groups=")[2]
    if listed := re.match(r"\{\{([\d,]+)\}", groups):
        return listed[1].count(",") + 1
    if reshaped := re.match(r"\[\d+,(\d+)\]<=", groups):
        return int(reshaped[1])
    if mesh := re.match(r"mesh\[(.*?)\].*? \{(.*?)\}", groups):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", mesh[1]))
        axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", mesh[2])
        return math.prod(int(part or sizes[axis]) for axis, part in axes)
    if groups and not groups.startswith("{}"):
        raise ValueError(f"{collective.name} has groups in an unknown form: {groups[:60]}")
    return None
