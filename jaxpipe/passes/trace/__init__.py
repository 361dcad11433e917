"""The trace pass: readies the traced step for a pipeline, and finds which results are its state.

It needs the program as the front end traced it. With `microbatches`, it makes the step's loops and
fills in `batch`. It leaves no `cond` that would force the state of several ranks to live together,
and fills in `successors`.
"""

from dataclasses import replace

from jaxpipe.errors import JaxpipeError
from jaxpipe.frontend.feedback import find_successors
from jaxpipe.frontend.requests import stated_specs
from jaxpipe.ir.analysis import uses_axis
from jaxpipe.ir.loop import Loop, PlainLoop
from jaxpipe.ir.ops import Cond, Rolled, ShardMap
from jaxpipe.ir.program import Program, Role, Value
from jaxpipe.ir.rewrite import prune
from jaxpipe.ir.weights import updated_inputs
from jaxpipe.microbatching import Arguments, microbatch
from jaxpipe.passes.compilation import Compilation
from jaxpipe.passes.trace.branches import dissolve_conds
from jaxpipe.trees import argnums


def run(compilation: Compilation) -> Compilation:
    program, pipe_axis = compilation.program, compilation.target.pipe_axis
    written = compilation.traced.as_written
    if compilation.options.microbatches:
        try:
            program, batch = _with_loops(compilation, program)
        except JaxpipeError:
            if not program.find(Rolled):
                raise
            # Less can be done within a scan, and a refusal must name an op that the user wrote.
            program, batch = _with_loops(compilation, written)
        compilation = replace(compilation, batch=batch)
    if pipe_axis:
        _refuse_pipe_axis_in_loops(program, pipe_axis)
        program = prune(dissolve_conds(program))
        written = dissolve_conds(written) if written.find(Cond) else written
    trees = compilation.call.tree, compilation.traced.result_tree
    successors = find_successors(written, *trees, has_loop=bool(program.find(Loop)))
    return replace(compilation, program=program, successors=successors)


def _with_loops(compilation: Compilation, program: Program) -> tuple[Program, dict[Value, int]]:
    call, options, traced = compilation.call, compilation.options, compilation.traced
    successors = find_successors(traced.as_written, call.tree, traced.result_tree, has_loop=False)
    given = options.split_argnums
    assert options.microbatches is not None
    candidates = Arguments(
        program,
        traced.leaves,
        compilation.requested_inputs,
        stated_specs(call, options),
        updated_inputs(program, successors),
        None if given is None else argnums("split_argnums", given, len(call.abstract[0])),
        int(options.microbatches),
        compilation.target,
    )
    return microbatch(candidates)


def _refuse_pipe_axis_in_loops(program: Program, pipe_axis: str) -> None:
    """A chunk runs on one rank, so the user's code in it can't use the others.

    In a gradient, JAX names every axis itself, for the residuals that it passes between two maps.
    """
    for loop in program.find(Loop):
        forward = (op for op in loop.body.ops if op.tag.role is not Role.BACKWARD)
        for op in (op for outer in forward for op in outer.walk() if isinstance(op, ShardMap)):
            has_residuals = isinstance(loop, PlainLoop) and loop.trained
            own = replace(op, params={**op.params, "out_specs": ()}) if has_residuals else op
            if uses_axis(own, pipe_axis):
                raise JaxpipeError(
                    f"This shard_map uses the pipe axis, {pipe_axis!r}. Use only the other axes.",
                    where=op.tag.where,
                )
