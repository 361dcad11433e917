"""Picks the ops to leave for a later loop, in a step that runs a model more than once.

A *run* is a set of looped ops that activations connect. A GAN's step has one for the critic's
gradient and one for the generator's. A step that also evaluates has one for each batch.
"""

from collections import Counter

from jaxpipe.ir.analysis import DisjointSets
from jaxpipe.ir.program import Op, Program
from jaxpipe.ir.rewrite import ancestors
from jaxpipe.ir.traits import Trait
from jaxpipe.microbatching.kinds import RowKind, Sorting


def for_later_loops(program: Program, sorting: Sorting) -> set[Op]:
    """The ops of the runs that shouldn't be in the first loop.

    A run must wait if its rows meet another run's result, as a generator's meet the updated critic.
    A second whole model should too, such as an evaluation beside a gradient: in one loop, the two
    would be cut as a model of twice the depth.
    """
    looped, runs = [op for op in program.ops if op in sorting.looped], DisjointSets()
    for op in looped:
        runs.join([op, *(v for v in (*op.inputs, *op.outputs) if not sorting.is_free(v))])

    waiting = set()
    for op, cause in sorting.late.items():
        late = [value for value in op.inputs if sorting.kinds[value] is RowKind.LATE]
        if cause.reader is op and late:
            read = {runs.find(value) for value in op.inputs if sorting.kinds[value] is RowKind.ROWS}
            waiting |= read - set(map(runs.find, ancestors(program.ops, late)))

    depths: Counter[Op] = Counter()  # How many forward ops of each run multiply or read a weight.
    for op in looped:
        if (run := runs.find(op)) not in waiting:
            has_weight = any(v.ndim and sorting.kinds[v] is RowKind.WEIGHT for v in op.inputs)
            is_layer = (has_weight or op.holds(Trait.PRODUCT)) and op not in sorting.backward
            depths[run] += op.trips if is_layer else 0
    deepest = max(depths.values(), default=0)
    models = [run for run, depth in depths.items() if depth > max(deepest / 2, 1)]
    later = waiting.union(models[1:])
    return {op for op in looped if runs.find(op) in later}
