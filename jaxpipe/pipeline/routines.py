"""The code of a loop's jobs, with where each reads its inputs and writes its results.

Tasks whose code and places are the same share one routine, whatever their rank.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxpipe.ir import loop as loops
from jaxpipe.ir.analysis import program_signature
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import free_values
from jaxpipe.pipeline.buffers import Buffers, Bundle, Place, Task, Wire
from jaxpipe.pipeline.stash import job_of


class Operand(NamedTuple):
    """The loop body's input `number`: whole, or this micro-batch's slice of it."""

    number: int


class Stored(NamedTuple):
    """A place in a stash or an inbox. The job's `column` in the table says in which slot."""

    place: Place
    column: int


class Sent(NamedTuple):
    """A place in the payload that leaves on a wire after the job."""

    place: Place


class Added(NamedTuple):
    """The loop's total `number`."""

    number: int


Sink = Stored | Sent | Added


@dataclass(frozen=True, eq=False)
class Routine:
    """A job's code. `columns` says, for each task that runs it, each column by micro-batch."""

    program: Program
    sources: tuple[Operand | Stored, ...]
    sinks: tuple[Sink, ...]
    columns: dict[Task, Sequence[Sequence[int]]] = field(default_factory=dict)

    @property
    def kind(self) -> str:
        return next(iter(self.columns))[0]


def find_routines(loop: Op, buffers: Buffers) -> list[Routine]:
    """In the order of their kinds: forward, backward, weight gradient."""
    jobs: dict[Task, list[Op]] = defaultdict(list)
    for op in loop.body.ops:
        jobs[job_of(op)].append(op)
    written: dict[Task, list[Bundle]] = defaultdict(list)
    held: dict[tuple[Value, Hashable], Bundle] = {}
    for bundle in buffers.places:
        written[bundle.writer].append(bundle)
        held |= {(v, chunk): bundle for v in bundle.values for _, chunk in bundle.readers}
    operands = {value: Operand(i) for i, value in enumerate(loop.body.inputs)}
    totals = dict(zip(loop.body.outputs, map(Added, loop.params["totals"]), strict=True))

    routines: dict[Hashable, Routine] = {}
    for task in sorted(jobs, key=lambda task: "FBW".index(task[0])):
        columns: _Columns = {}
        inputs = free_values(jobs[task])
        sources = tuple(
            operands.get(value) or _stored(value, held[value, task[1]], buffers, columns)
            for value in inputs
        )
        results: list[tuple[Value, Sink]] = [
            (op.outputs[0], totals[op.outputs[0]]) for op in jobs[task] if op.name == "result"
        ]
        for bundle in written[task]:
            for value, place in buffers.places[bundle].items():
                if isinstance(bundle.use, Wire):
                    results.append((value, Sent(place)))
                else:
                    results.append((value, _stored(value, bundle, buffers, columns)))
        program = Program(tuple(inputs), tuple(jobs[task]), tuple(value for value, _ in results))
        sinks = tuple(sink for _, sink in results)
        key = task[0], program_signature(program), sources, tuple(map(type, sinks)), sinks
        routines.setdefault(key, Routine(program, sources, sinks)).columns[task] = [
            each for _, each in columns
        ]
    return list(routines.values())


_Columns = dict[tuple[Bundle, tuple[int, ...]], int]


def _stored(value: Value, bundle: Bundle, buffers: Buffers, columns: _Columns) -> Stored:
    """A bundle's pools share a column wherever it starts at the same rows in them."""
    place = buffers.places[bundle][value]
    sent = isinstance(bundle.use, Wire)
    key = bundle, tuple(buffers.slots[bundle] if sent else buffers.starts[bundle, place.pool])
    return Stored(place, columns.setdefault(key, len(columns)))


def total_ranks(loop: Op) -> list[set[int]]:
    """The ranks that add to each total."""
    ranks: list[set[int]] = [set() for _ in loop.outputs]
    for result, number in zip(loops.result_ops(loop), loop.params["totals"], strict=True):
        ranks[number].add(loops.rank_of(result, loop))
    return ranks
