"""Computes once the masks and tables of positions that each layer computes for itself.

In Gemma 3, five layers in six add a window to the causal mask, so the ops repeat only every six
layers. With the two masks made beforehand, all layers are alike, and each reads one of the two.

A *table* is made by cheap ops from constants and integer inputs alone. It has no gradient.

Likewise, `keys[0]` and `keys[1]` are unlike ops. Once all keys are taken out beforehand, each layer
just reads its own.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

from jaxpipe.ir.analysis import signature
from jaxpipe.ir.loop import TracedLoop
from jaxpipe.ir.ops import Barrier, Constant
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import ancestors, prune, substitute
from jaxpipe.ir.scopes import declared_kernel
from jaxpipe.ir.traits import Trait
from jaxpipe.ir.weights import is_weight


def with_tables_first(program: Program, repeats: int) -> Program:
    """`program`, which starts with the tables that it made `repeats` times or more."""
    loops = {}
    for loop in program.find(TracedLoop):
        if (body := with_tables_first(loop.body, repeats)) is not loop.body:
            loops[loop] = loop.with_bodies(body)
    if loops:
        program = program.replacing(TracedLoop, lambda loop: loops.get(loop, loop))

    program = _with_entries_first(program, repeats)
    first_of, counts = _equal_tables(program)
    tables = [op for op, count in counts.items() if count >= repeats]
    # A mask's broadcast to the shape of attention's scores stays in the layer.
    wanted = {op for op in tables if op.outputs[0].ndim and not op.has(Trait.VIEW)}
    if not wanted:
        return program
    early = ancestors([substitute(op, first_of) for op in counts], _results(wanted))
    made = set(_results(early))
    new = {value: first for value, first in first_of.items() if first in made and value.ndim}

    ops = [op.tagged(checkpoints=(), rematerialized=False) for op in early]
    for op in program.ops:
        if made.isdisjoint(op.outputs):
            ops.append(substitute(op, new))
    outputs = tuple(new.get(value, value) for value in program.outputs)
    return prune(Program(program.inputs, tuple(ops), outputs), marks=True)


def _with_entries_first(program: Program, repeats: int) -> Program:
    """`program`, which takes the entries of an array of keys or numbers as soon as it is made."""
    slices = defaultdict(list)
    for op in program.ops:
        if op.name == "slice" and not (op.inputs[0].is_inexact and op.inputs[0].ndim > 1):
            slices[op.inputs[0]].append(op)
    after: dict[Op | None, list[Op]] = defaultdict(list)  # None stands for the inputs.
    for array, own in slices.items():
        around = program.tag_of(array).checkpoints
        if len(own) >= repeats and all(op.tag.checkpoints == around for op in own):
            after[program.producers.get(array)] += own
    moved = {op for own in after.values() for op in own}
    ops, pending = [], [*after[None], *(op for op in program.ops if op not in moved)][::-1]
    while pending:
        ops.append(op := pending.pop())
        pending += reversed(after.get(op, ()))
    return program.with_ops(ops) if moved else program


def _equal_tables(program: Program) -> tuple[dict[Value, Value], Counter[Op]]:
    """For each table the first value that equals it, and how often each first op is repeated."""
    integers = [v for v in program.inputs if not (v.is_inexact or v.is_key or is_weight(v))]
    first_of = {value: value for value in integers}
    of_inputs = set(integers)
    known: dict[Hashable, Op] = {}
    counts: Counter[Op] = Counter()
    # An optimizer's zeros aren't shared, since each has the layout of its own weight.
    for op in ancestors(program.ops, (), also={op for op in program.ops if op.is_expensive}):
        if isinstance(op, Barrier):  # A backward pass computes its tables again behind one.
            for old, new in zip(op.inputs, op.outputs, strict=True):
                if old in first_of:
                    first_of[new] = first_of[old]
        elif all(map(first_of.__contains__, op.inputs)) and _is_cheap(op):
            operands = tuple(map(first_of.__getitem__, op.inputs))
            reads_inputs = not of_inputs.isdisjoint(operands)
            if reads_inputs and declared_kernel(op.tag.scope):
                continue  # The real kernel never stores its mask.
            first = known.setdefault((signature(op), operands), op)
            counts[first] += 1
            first_of.update(zip(op.outputs, first.outputs, strict=True))
            of_inputs.update(op.outputs if reads_inputs else ())
    return first_of, counts


def _is_cheap(op: Op) -> bool:
    return isinstance(op, Constant) or (type(op) is Op and op.has(Trait.RECOMPUTABLE))


def _results(ops: Iterable[Op]) -> list[Value]:
    return [value for op in ops for value in op.outputs]
