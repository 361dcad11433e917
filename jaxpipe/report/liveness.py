"""An estimate of a device's peak memory, from when each array is made and last read.

XLA never stores what it fuses into a reader, and writes a result over an operand that nothing
else needs. Counting every value would overstate memory several times.
"""

from collections import defaultdict
from collections.abc import Collection
from itertools import accumulate

from jaxpipe.compiler import Compilation
from jaxpipe.ir.costs import ELEMENTWISE, VIEWS
from jaxpipe.ir.evaluate import scan_parts
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.trace import LOOP
from jaxpipe.pipeline.machine import Machine
from jaxpipe.report.footprint import totals_bytes

_ALIASES = frozenset({"reshape", "squeeze", "expand_dims", "optimization_barrier", "result"})
"""Each result is an operand's buffer."""

_COSTLY = frozenset({"div", "erf", "exp", "log", "logistic", "pow", "rsqrt", "sqrt", "tanh"})
"""Elementwise ops that XLA would rather store than run for each reader."""

_FUSIBLE = ELEMENTWISE | VIEWS | {"iota", "slice", "dynamic_slice", "split", "concatenate", "pad"}
_FUSIBLE |= {"by_rank", "from_stage", "mask", "rev", "stack", "unstack", "gather"}

_FUSES_OPERANDS = _FUSIBLE | {"dynamic_update_slice", "result"}


def peak_bytes(compilation: Compilation) -> int:
    """The arguments, and the most that is live beside them."""
    program = compilation.program
    spare = defaultdict(list)
    for slot, value in zip(compilation.input_slots, program.inputs, strict=True):
        if compilation.donates(slot):
            spare[value.type].append(value)
    in_place = [v for v in program.outputs if spare[v.type] and spare[v.type].pop()]
    return sum(value.nbytes for value in program.inputs) + _peak(program, in_place)


def _peak(program: Program, housed: Collection[Value] = ()) -> int:
    """The most bytes that `program` holds beside its inputs and the `housed` results."""
    fused, housed = _fused(program), set(housed)
    buffers: dict[Value, set[Value]] = defaultdict(set)
    born, last = {}, {}
    scratch = [0] * (len(program.ops) + 1)
    for time, op in enumerate(program.ops):
        read = set().union(*(buffers[value] for value in op.inputs))
        last.update(dict.fromkeys(read, time))
        if op.name in _ALIASES:
            buffers.update((new, buffers[old]) for new, old in zip(op.outputs, op.inputs))
            continue
        scratch[time] = _scratch(op)
        for value in op.outputs:
            if value in fused:
                buffers[value] = read
            elif value not in housed and op.name != "constant":
                buffers[value], born[value], last[value] = {value}, time, time
    for value in program.outputs:
        last.update(dict.fromkeys(buffers[value], len(program.ops) - 1))
    changes = [0] * (len(program.ops) + 1)
    for value, time in born.items():
        changes[time] += value.nbytes
        changes[last[value] + 1] -= value.nbytes
    return max(map(sum, zip(accumulate(changes), scratch, strict=True)))


def _fused(program: Program) -> set[Value]:
    outputs, fused = set(program.outputs), set()
    for op in program.ops:
        for value in op.outputs if op.name in _FUSIBLE else ():
            readers = program.consumers[value]
            if value not in outputs and all(r.name in _FUSES_OPERANDS for r in readers):
                if op.name not in _COSTLY or len(readers) == 1:
                    fused.add(value)
    return fused


def _scratch(op: Op) -> int:
    if machine := op.params.get("machine"):
        totals = totals_bytes(op, range(len(op.outputs))) - sum(v.nbytes for v in op.outputs)
        return totals + machine.buffers.nbytes + max(_peak(r.program) for r in machine.routines)
    return max(map(_peak, op.bodies), default=0)
