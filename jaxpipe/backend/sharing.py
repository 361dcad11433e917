"""Letting a rank's like chunks share one routine, though each has weights of its own.

Their weights are stacked in one buffer before the loop, and so are their accumulators. A job looks
its rows up in the table of jobs. A scan over layers indexes a stack anyway, so this costs it
nothing. Any other op would need a copy of its weight in every job, so layers that are not scanned
share a routine only if they are small. Their code doesn't grow with the number of chunks either
way, since more chunks have fewer layers each.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jaxpipe.backend.places import Buffer, Place
from jaxpipe.backend.routines import Added, Operand, Routine, Use, streamed
from jaxpipe.ir.analysis import DisjointSets, program_signature
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.memories import HostValue
from jaxpipe.ir.ops import Scan
from jaxpipe.ir.program import Value

MOST_COPIED = 2**18
"""Bytes. Copying this much in a job takes about as long as starting a kernel."""

_Places = Mapping[int, Place]


def share(
    loop: Loop, routines: Sequence[Routine], flattened: _Places
) -> tuple[list[Routine], _Places, _Places]:
    """Merges like `routines`. Also returns the places of weights, and of accumulators.

    `flattened` has the accumulators that have places already.
    """
    alike: dict[Hashable, list[Routine]] = defaultdict(list)
    for routine in routines:
        alike[_form(loop, routine)].append(routine)
    groups = [
        part
        for group in alike.values()
        for part in ([group] if _is_cheap(loop, group, flattened) else [[x] for x in group])
    ]
    differing = [ends for group in groups for ends in _differing(group).values()]
    weights = _stacked(loop.body.inputs, (x for x in differing if isinstance(x[0], Operand)))
    sums = (x for x in differing if isinstance(x[0], Added) and x[0].position not in flattened)
    accumulators = {**flattened, **_stacked(loop.outputs, sums)}
    merged = [_merged(group, {Operand: weights, Added: accumulators}, loop) for group in groups]
    return merged, weights, accumulators


def _form(loop: Loop, routine: Routine) -> Hashable:
    """Equal for two routines if they differ only in their weights and their sums."""

    def form(end: Any) -> Hashable:
        if isinstance(end, Operand) and end.position < loop.shared:
            return Operand
        if isinstance(end, Added) and loop.reductions[end.position].is_sum:
            return loop.reductions[end.position]
        return end

    task = routine.first_task
    ends = tuple(map(form, (*routine.sources, *routine.sinks)))
    return (
        task
        if task.chunk in loop.spanning
        else (task.kind, program_signature(routine.program), ends)
    )


def _differing(group: Sequence[Routine]) -> dict[int, Sequence[Any]]:
    """The sources and sinks in which `group` differs, by their position among both."""
    each = zip(*((*routine.sources, *routine.sinks) for routine in group), strict=True)
    return {i: ends for i, ends in enumerate(each) if len(set(ends)) > 1}


def _is_cheap(loop: Loop, group: Sequence[Routine], flattened: _Places) -> bool:
    """Whether the jobs of `group` would copy little, if they looked their weights up."""
    program, copied = group[0].program, 0
    by_layer = streamed(loop, group[0], range(loop.shared), flattened)
    values = *program.inputs, *program.outputs
    for i, ends in _differing(group).items():
        value = values[i]
        if isinstance(value, HostValue):  # Only the host could stack such weights.
            return False
        if isinstance(ends[0], Added):
            if len({end.position in flattened for end in ends}) > 1:
                return False
            is_free = program.producers[value].inputs[0] in by_layer
        else:
            readers = program.consumers[value]
            is_free = value in by_layer and all(isinstance(op, Scan) for op in readers)
        copied += 0 if is_free else value.nbytes
    return copied <= MOST_COPIED


def _stacked(values: Sequence[Value], groups: Iterable[Sequence[Operand | Added]]) -> _Places:
    """Places for some of `values`, by position, so that each of `groups` lies in one buffer."""
    sets, positions = DisjointSets(), set[int]()
    for group in groups:
        sets.join(end.position for end in group)
        positions.update(end.position for end in group)
    rows: Counter[Buffer] = Counter()
    places = {}
    for i in sorted(positions):
        buffer = Buffer(None, *values[i].type, number=1 + sets.find(i))
        places[i] = Place(buffer, rows[buffer], 1)
        rows[buffer] += 1
    return places


def _merged(group: Sequence[Routine], places: Mapping[type, _Places], loop: Loop) -> Routine:
    """The first of `group`, with the tasks of all, and a new column wherever they differ."""
    first, columns = group[0], dict[tuple[int, ...], int]()
    ends: list[Any] = [*first.sources, *first.sinks]
    known = len(first.tasks[first.first_task].columns)
    for i, own in _differing(group).items():
        offsets = [places[type(end)][end.position].offset for end in own]
        column = columns.setdefault(tuple(n - offsets[0] for n in offsets), known + len(columns))
        ends[i] = replace(ends[i], column=column)
    tasks = {
        task: Use(use.program, [*use.columns, *([x[n]] * loop.microbatches for x in columns)])
        for n, routine in enumerate(group)
        for task, use in routine.tasks.items()
    }
    count = len(first.sources)
    return Routine(first.program, tuple(ends[:count]), tuple(ends[count:]), tasks)
