"""What XLA made of the tick loop: its copies, and its hand-offs."""

import re
import statistics
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from checks.replay.transfers import is_synchronous, stream_of
from jaxpipe.compiled.hlo import ArrayType, Instruction, Module

_SMALL = 2**16
"""Copying fewer bytes than this costs no more than starting any other kernel."""


@dataclass(frozen=True)
class HandOff:
    """Whether a job runs while it travels, and whether a collective of that job has its stream."""

    beside_job: bool
    delays_job: bool


def find_loops(module: Module) -> Counter[Instruction]:
    """The outermost loops around the hand-offs, one for each stretch, with how many each has."""
    found = Counter[Instruction]()
    for instruction, callers in module.walk(module.entry):
        loops = [caller for caller in callers if caller.opcode == "while"]
        if loops and _is_hand_off(instruction):
            found[loops[0]] += 1
    if not found:
        raise LookupError("The program has no loop with a hand-off.")
    return found


def find_loop(module: Module) -> Instruction:
    """The stretch in which the pipeline is full: it has the most hand-offs, and then most code."""
    loops = find_loops(module)
    return max(loops, key=lambda x: (loops[x], sum(1 for _ in module.walk(x.called("body")))))


def copies(module: Module, buffers: Collection[ArrayType]) -> list[Instruction]:
    """The copies and transposes in the loop that have the type of one of `buffers`, in any order.

    A TPU's moves to and from its on-chip memory, marked S(1), are how it reads and writes.
    """
    large = {_squeezed(buffer) for buffer in buffers if buffer.nbytes >= _SMALL}
    return [
        instruction
        for loop in find_loops(module)
        for instruction, callers in module.walk(loop.callees[0])
        if instruction.opcode in ("copy", "copy-start", "transpose")
        and _squeezed(instruction.arrays[0]) in large
        and not (instruction.opcode == "copy-start" and "S(1)" in instruction.type)
        and _is_written(module, instruction, callers)
    ]


def hand_offs(module: Module, loop: Instruction, spanning: Collection[int] = ()) -> list[HandOff]:
    """The hand-offs that should overlap a job. The others are sent under a guard, or not at all.

    The jobs of `spanning` chunks don't count: they are short, and not in every tick.
    """
    order, found = module.computations[loop.called("body")], []
    for start in filter(_is_hand_off, order):
        if is_synchronous(start):
            found.append(HandOff(beside_job=False, delays_job=False))
            continue
        jobs = []
        for guard in guards_beside(start, order):
            inside = [each for callee in guard.callees for each, _ in module.walk(callee)]
            if _chunk_of(inside) not in (None, *spanning):
                jobs += inside
        streams = {stream_of(x) for x in jobs if x.collective and not is_synchronous(x)}
        found.append(HandOff(beside_job=bool(jobs), delays_job=stream_of(start) in streams))
    return found


def guards_beside(start: Instruction, order: list[Instruction]) -> list[Instruction]:
    """Each `conditional` and `while` that runs before the asynchronous op `start` ends."""
    done = next(n for n, later in enumerate(order) if start.name in later.operands)
    return [x for x in order[order.index(start) : done] if x.opcode in ("conditional", "while")]


def _chunk_of(job: list[Instruction]) -> int | None:
    """The chunk that most of its name scopes have. XLA shares small computations between jobs."""
    chunks = [int(n) for each in job for n in re.findall(r"_chunk_(\d+)", each.rest)]
    return statistics.mode(chunks) if chunks else None


def _is_hand_off(instruction: Instruction) -> bool:
    return instruction.collective == "collective-permute" and "hand_off" in instruction.rest


def _is_written(module: Module, copy: Instruction, callers: tuple[Instruction, ...]) -> bool:
    """Inside a fusion, only its results reach memory. What it computes, it doesn't copy."""
    if not callers or callers[-1].opcode != "fusion":
        return True
    fused, root = module.computations[callers[-1].callees[0]], module.root(callers[-1].callees[0])
    [source] = (each for each in fused if each.name in copy.operands)
    if copy.opcode == "transpose" and source.opcode not in ("parameter", "bitcast"):
        return False
    return copy.is_root or (root.opcode in ("tuple", "bitcast") and copy.name in root.operands)


def _squeezed(array: ArrayType) -> ArrayType:
    return ArrayType(array.dtype, tuple(sorted(size for size in array.shape if size != 1)))
