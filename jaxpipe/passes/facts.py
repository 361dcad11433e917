"""Checking what a pass promises. `Fact` says what each fact means."""

from collections.abc import Callable

from jaxpipe.backend.checks import check_buffers
from jaxpipe.backend.ticks import TickLoop
from jaxpipe.ir.layout import Sizes
from jaxpipe.ir.loop import Loop, Pipeline, PlainLoop, Result, Task, TracedLoop
from jaxpipe.ir.program import Op, Role, Value
from jaxpipe.ir.sub_axes import whole_axes
from jaxpipe.ir.verify import BrokenProgram
from jaxpipe.passes.compilation import Compilation, Fact
from jaxpipe.sharding.ops import ByRank, FromRank, Send


def check_facts(compilation: Compilation, facts: Fact) -> None:
    """Raises `BrokenProgram` unless all of `facts` hold."""
    for fact in facts:
        _CHECKS[fact](compilation)


def _global_shapes(compilation: Compilation) -> None:
    program, traced = compilation.program, compilation.traced.program
    for now, before in (program.inputs, traced.inputs), (program.outputs, traced.outputs):
        if [value.type for value in now] != [value.type for value in before]:
            raise BrokenProgram(None, "has other types than the step")
    for op in program.walk():
        for value in op.outputs:
            if value.layout is not None:
                raise BrokenProgram(op, "has a layout before the partition pass")


def _chunks(compilation: Compilation) -> None:
    for loop in compilation.program.find(Loop):
        outside = -1
        chunks = dict.fromkeys(loop.shared_inputs, outside) | dict.fromkeys(loop.sliced_inputs, 0)
        for op in loop.body.ops:
            if op.tag.chunk is not None and op.tag.chunk not in range(len(loop.placement)):
                raise BrokenProgram(op, f"has chunk {op.tag.chunk}")
            chunk = outside if op.tag.chunk is None else op.tag.chunk
            if op.tag.role is not Role.BACKWARD and any(chunks[v] > chunk for v in op.inputs):
                raise BrokenProgram(op, f"has chunk {op.tag.chunk}, but reads from a later one")
            chunks.update(dict.fromkeys(op.outputs, chunk))
        _results(loop)


def _results(loop: Loop) -> None:
    producers = loop.body.producers
    if not all(isinstance(producers.get(value), Result) for value in loop.body.outputs):
        raise BrokenProgram(loop, "has an output that no job accumulates")


def _jobs(compilation: Compilation) -> None:
    for loop in compilation.program.find(Loop):
        if isinstance(loop, TracedLoop | PlainLoop):
            raise BrokenProgram(loop, "has no backward ops yet")
        may_reorder = isinstance(loop, Pipeline) or Fact.TABLES not in compilation.facts
        writers: dict[Value, Task] = {}
        for op in loop.body.ops:
            role, chunk = op.tag.role, op.tag.chunk
            if role is Role.OPTIMIZE or chunk not in range(len(loop.placement)):
                raise BrokenProgram(op, f"has role {role.name} and chunk {chunk}")
            task = Task.of(op)
            for value in op.inputs if may_reorder else ():
                if (writer := writers.get(value, task)) != task and not _precedes(writer, task):
                    source = loop.body.producers[value]
                    raise BrokenProgram(op, f"reads from {source.name}, whose job may be later")
            writers.update(dict.fromkeys(op.outputs, task))
        _results(loop)


def _precedes(first: Task, second: Task) -> bool:
    """Whether every schedule runs `first` before `second`, for any one micro-batch."""
    if first.kind == "F":
        return second.kind != "F" or first.chunk < second.chunk
    return first.kind == "B" and second.kind != "F" and first.chunk >= second.chunk


def _tables(compilation: Compilation) -> None:
    for loop in compilation.program.find(Loop):
        if not isinstance(loop, Pipeline):
            if any(loop.placement):
                raise BrokenProgram(loop, "is on several ranks, but has no table")
            continue
        table = loop.table
        chunks_agree = (table.placement, table.spans) == (loop.placement, loop.spans)
        if not chunks_agree or table.microbatches != loop.microbatches:
            raise BrokenProgram(loop, "has a table for other chunks or micro-batches")
        postponed = {op.tag.chunk for op in loop.body.ops if op.tag.role is Role.WEIGHT_GRADIENT}
        if postponed and not (table.splits_backward and postponed.isdisjoint(loop.spanning)):
            raise BrokenProgram(loop, "has weight-gradient ops, but its table has no such jobs")


def _ranks(compilation: Compilation) -> None:
    traced = compilation.traced.program
    counts = len(compilation.input_ranks), len(compilation.output_ranks)
    if counts != (len(traced.inputs), len(traced.outputs)):
        raise BrokenProgram(None, "has an input or an output without a rank")
    for loop in compilation.program.find(Pipeline):
        for op in loop.body.ops:
            if op.tag.rank != loop.rank_of(op.tag.chunk):
                raise BrokenProgram(op, f"has rank {op.tag.rank}, which is not its chunk's")


def _layouts(compilation: Compilation) -> None:
    program, sizes = compilation.program, compilation.target.sizes
    for op in program.ops:
        for inner in (op, *(op.body.ops if isinstance(op, Loop) else ())):
            _result_layouts(inner, sizes)
        ranks = {value.layout.rank for value in op.inputs if value.layout} - {None, op.tag.rank}
        if ranks and not isinstance(op, Loop | ByRank | FromRank | Send):
            raise BrokenProgram(op, "reads a value that is on another rank")


def _result_layouts(op: Op, sizes: Sizes) -> None:
    for value in op.outputs:
        if value.layout is None or len(value.layout.dims) != value.ndim:
            raise BrokenProgram(op, "has a result without a layout that fits it")
        axes = [*value.layout.sharded, *value.layout.partial]
        if len(set(axes)) < len(axes) or not set(whole_axes(axes)) <= set(sizes):
            raise BrokenProgram(op, f"has a result with the layout {value.layout}")


def _groups(compilation: Compilation) -> None:
    program, sizes = compilation.program, compilation.target.sizes
    groups = *compilation.input_groups, *compilation.output_groups
    expected = [
        (each.layout.local_shape(each.like.shape, sizes), each.like.dtype) for each in groups
    ]
    if [value.type for value in (*program.inputs, *program.outputs)] != expected:
        raise BrokenProgram(None, "has other types than one device's parts of the step's")


def _buffers(compilation: Compilation) -> None:
    for loop in compilation.program.find(Pipeline):
        if not isinstance(loop, TickLoop):
            raise BrokenProgram(loop, "has no buffers")
        check_buffers(loop)


_CHECKS: dict[Fact, Callable[[Compilation], None]] = {
    Fact.GLOBAL_SHAPES: _global_shapes,
    Fact.CHUNKS: _chunks,
    Fact.JOBS: _jobs,
    Fact.TABLES: _tables,
    Fact.RANKS: _ranks,
    Fact.LAYOUTS: _layouts,
    Fact.GROUPS: _groups,
    Fact.BUFFERS: _buffers,
}
