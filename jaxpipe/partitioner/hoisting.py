"""Says which reshards may move out of a loop: those of its constants, and of what it only sums.

In `scan(lambda h, x: tanh(h @ w + x), ...)` with `w` split for FSDP, each step would gather `w`,
and each step of the backward scan would reduce-scatter a term of its gradient. One gather before
the loop and one reduce-scatter after it send less, but the whole array is held meanwhile.
"""

import enum
from collections.abc import Iterator, Sequence

from jaxpipe.ir.analysis import only_sums
from jaxpipe.ir.control import carried, uncarried_operands
from jaxpipe.ir.loop import Loop, Result
from jaxpipe.ir.memories import is_fetch
from jaxpipe.ir.ops import Barrier, Iteration, Scan
from jaxpipe.ir.program import Program, Value
from jaxpipe.ir.traits import Trait


class Hoisting(enum.IntEnum):
    """Which gathers, and the reduce-scatters that mirror them, may move out of a loop.

    Each level takes more memory than those before it, and allows what they allow.
    """

    NONE = 0
    NOT_FSDP = 1
    """Those over other axes than FSDP's."""
    SCANS = 2
    """FSDP's, out of the user's scans."""
    ALL = 3
    """FSDP's, out of the micro-batch loop."""


def hoistable(program: Program, hoisting: Hoisting, for_fsdp: bool) -> set[Value]:
    """The values in loops that `hoisting` lets a device hold whole, along FSDP's axes or others."""
    found: set[Value] = set()
    for op in program.walk():
        if isinstance(op, Loop | Iteration):
            needed = Hoisting.ALL if isinstance(op, Loop) else Hoisting.SCANS
            if hoisting >= (needed if for_fsdp else Hoisting.NOT_FSDP):
                found.update(_constants(op), _sums(op))
    return found


def _constants(loop: Loop | Iteration) -> set[Value]:
    """The loop's constant inputs, and what cheap ops make of them alone, at any depth."""
    count = loop.shared if isinstance(loop, Loop) else loop.consts
    found = {value for body in loop.bodies for value in body.inputs[:count]}
    for body in loop.bodies:
        _follow_constants(body, found)
    return found


def _follow_constants(body: Program, found: set[Value]) -> None:
    for op in body.ops:
        if isinstance(op, Barrier):
            pairs = zip(op.inputs, op.outputs, strict=True)
            found.update(new for old, new in pairs if old in found)
        elif isinstance(op, Scan):
            operands = uncarried_operands(op, op.body)
            found.update(inner for inner, outer in operands.items() if outer in found)
            _follow_constants(op.body, found)
        elif is_fetch(op):  # A weight that stays in host memory is gathered after each fetch.
            continue
        elif found.issuperset(op.inputs) and not (op.effect or op.bodies or op.is_expensive):
            found.update(op.outputs)


def _sums(loop: Loop | Iteration) -> Iterator[Value]:
    """The terms of what the loop only sums, back to the products or reductions that make them."""
    if isinstance(loop, Loop):
        for value, reduction in zip(loop.body.outputs, loop.reductions, strict=True):
            if reduction.is_sum:
                yield from _terms(loop.body, value)
    elif isinstance(loop, Scan):
        for start, end in carried(loop):
            if only_sums(loop.body, start, end):
                yield from _terms(loop.body, end)


def _terms(body: Program, value: Value) -> Iterator[Value]:
    """`value`, and what only views, casts, additions and scans turn into it."""
    yield value
    op = body.producers.get(value)
    if op is None:
        return
    sources: Sequence[Value] = ()
    is_cast = op.name == "convert_element_type"
    if isinstance(op, Scan):
        i = op.outputs.index(value)
        if i >= op.carries:
            yield from _terms(op.body, op.body.outputs[i])
        elif only_sums(op.body, op.body.inputs[op.consts + i], op.body.outputs[i]):
            yield from _terms(op.body, op.body.outputs[i])
            sources = [op.inputs[op.consts + i]]
    elif isinstance(op, Barrier):
        sources = [op.inputs[op.outputs.index(value)]]
    elif isinstance(op, Result) or is_cast or op.has(Trait.REARRANGES | Trait.ADDS):
        sources = op.inputs
    for source in dict.fromkeys(sources):
        if source.ndim and len(body.consumers[source]) == 1:
            yield from _terms(body, source)
