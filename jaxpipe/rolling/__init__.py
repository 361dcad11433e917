"""Rolls the layers of a Python loop into scans, so that the passes work on one layer only.

    for w in weights:                     stacked = stack(w0, w1, ..., w31)
        x = tanh(x @ w)           ->      x = rolled(x, stacked) {tanh(x @ w)}

The backward pass is rolled likewise, and so is the optimizer's work on each weight. Only the passes
see such a stack. Its layers stay separate arrays, and the `unroll` pass takes it apart again.

In order: `tables` may take masks out of the layers, `likeness` says which ops are alike, and
`periods` finds where they repeat. `leaves` follows the weights from there into the optimizer.
`columns` makes one body of all repetitions, `assembly` builds the new program, and `totals`
shortens a global norm. The passes use the tools in `stacks.py` and `divide.py`.
"""

from collections.abc import Hashable, Mapping

from jaxpipe.ir.loop import TracedLoop
from jaxpipe.ir.program import Program, Value
from jaxpipe.rolling import periods
from jaxpipe.rolling.assembly import assembled
from jaxpipe.rolling.columns import Column
from jaxpipe.rolling.leaves import find_updates
from jaxpipe.rolling.likeness import Likeness
from jaxpipe.rolling.tables import with_tables_first
from jaxpipe.rolling.totals import with_rolled_totals

_WELL_ROLLED = 0.125
"""If rolling leaves more than this share of the ops, the layers may differ in their tables."""


def roll(program: Program, kinds: Mapping[Value, Hashable], platform: str) -> Program:
    """`program` with its repeated ops rolled. It is returned as it is if it has none.

    Only inputs with the same one of `kinds`, such as their spec, are taken for layers of one stack.
    """
    rolled, _ = _roll(program, kinds, platform, final=True)
    if _size(rolled) <= _WELL_ROLLED * _size(program):
        return rolled
    # Tables that are made beforehand take memory, so they must pay.
    if (with_tables := with_tables_first(program, periods.FEWEST_LAYERS)) is program:
        return rolled
    other, _ = _roll(with_tables, kinds, platform, final=True)
    is_better = other is not with_tables and _size(other) < _size(rolled) / 2
    return other if is_better else rolled


def _size(program: Program) -> int:
    return sum(1 for _ in program.walk())


def _roll(
    program: Program, kinds: Mapping[Value, Hashable], platform: str, final: bool
) -> tuple[Program, list[Column]]:
    """Also returns the inputs that the rolled layers read, in columns."""
    written = program
    likeness = Likeness(program, kinds, platform, final)
    read: list[Column] = []
    loops = {}
    for loop in program.find(TracedLoop):
        inner_kinds, operands = _kinds_in_loop(program, loop, likeness), loop.operands
        body, columns = _roll(loop.body, inner_kinds, platform, final=False)
        if body is not loop.body:
            loops[loop] = loop.with_bodies(body)
            read += [tuple(operands[value] for value in column) for column in columns]
    if loops:
        program = program.replacing(TracedLoop, lambda loop: loops.get(loop, loop))

    layers = periods.find_layers(program, likeness)
    if not (layers or loops):
        return written, []
    read += [column for each in layers for column in each.stacked]
    weights = []
    for column in read:
        sources = tuple(map(likeness.source, column))
        if all(value in kinds for value in sources):
            weights.append(sources)
    updates = find_updates(program, likeness, layers, weights)
    if (rolled := assembled(program, likeness, [*layers, *updates])) is None:
        return written, []
    return with_rolled_totals(rolled), weights


def _kinds_in_loop(program: Program, loop: TracedLoop, likeness: Likeness) -> dict[Value, Hashable]:
    """A weight whose gradient nothing reads is frozen, and no layer of a trained stack."""
    gradients = loop.outputs[len(loop.body.outputs) :]
    trained = set()
    for weight, gradient in zip(loop.trained_inputs, gradients, strict=True):
        if gradient in program.used:
            trained.add(weight)
    kinds: dict[Value, Hashable] = {}
    for inner, outer in loop.operands.items():
        kinds[inner] = likeness.kind(outer), inner in trained
    return kinds
