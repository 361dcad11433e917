"""A step's *runs* of a model: the sets of looped ops that no activation connects."""

from collections import Counter

from jaxpipe.ir.analysis import DisjointSets
from jaxpipe.ir.program import Op, Program
from jaxpipe.ir.rewrite import ancestors
from jaxpipe.ir.traits import Trait
from jaxpipe.microbatching.kinds import Kind, Sorting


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
    for op in (op for op, cause in sorting.late.items() if cause.reader is op):
        if late := [value for value in op.inputs if sorting.kinds[value] is Kind.LATE]:
            read = {runs.find(value) for value in op.inputs if sorting.kinds[value] is Kind.ROWS}
            waiting |= read - set(map(runs.find, ancestors(program.ops, late)))

    depths: Counter[Op] = Counter()
    for op in (op for op in looped if runs.find(op) not in waiting):
        depths[runs.find(op)] += op.trips * (op.holds(Trait.PRODUCT) and op not in sorting.backward)
    deepest = max(depths.values(), default=0)
    models = [run for run, depth in depths.items() if depth > max(deepest / 2, 1)]
    later = waiting.union(models[1:])
    return {op for op in looped if runs.find(op) in later}
