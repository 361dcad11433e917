"""Checks between passes. A failure is a fault in jaxpipe, caught before anything runs."""

from collections.abc import Sequence

from jaxpipe.errors import JaxpipeError, located
from jaxpipe.ir import loop as loops
from jaxpipe.ir.analysis import taint
from jaxpipe.ir.layout import Sizes
from jaxpipe.ir.program import Op, Program, Role, Value
from jaxpipe.ir.trace import LOOP

_ORDER = {Role.FORWARD: 0, Role.BACKWARD: 1, Role.WEIGHT_GRADIENT: 2}
_AGREEING = frozenset({"psum", "pmax", "pmin", "all_gather"})
_COLLECTIVES = _AGREEING | {"all_to_all", "ppermute", "psum_scatter", "reduce_scatter"}


class BrokenProgram(JaxpipeError):
    def __init__(self, after: str, op: Op | None, problem: str) -> None:
        subject = op.name if op else "the program"
        message = f"After the {after} pass, {subject} {problem}. This is a bug in jaxpipe."
        super().__init__(located(message, op.tag.where if op else ""))


def verify(program: Program, after: str, *, jobs: bool = False, sizes: Sizes | None = None) -> None:
    """Checks dataflow; the tags in loops if they have `jobs`; and layouts, given `sizes`."""
    _check_dataflow(program, after)
    for loop in loops.loops(program) if jobs else ():
        _check_jobs(loop, after)
    for op in program.ops if sizes else ():
        for inner in (op, *(op.body.ops if op.name == LOOP else ())):
            for value in inner.outputs:
                _check_layout(inner, value, sizes or {}, after)
        foreign = [v for v in op.inputs if v.layout and v.layout.stage not in (None, op.tag.rank)]
        if foreign and op.name not in (LOOP, "by_rank", "from_stage", "ppermute"):
            raise BrokenProgram(after, op, "reads a value that is on another rank")


def _check_dataflow(program: Program, after: str) -> None:
    defined = set(program.inputs)
    for op in program.ops:
        if not defined.issuperset(op.inputs):
            raise BrokenProgram(after, op, "reads a value that is not defined before it")
        if not defined.isdisjoint(op.outputs):
            raise BrokenProgram(after, op, "defines a value a second time")
        defined.update(op.outputs)
        for body in op.bodies:
            _check_dataflow(body, after)
    if not defined.issuperset(program.outputs):
        raise BrokenProgram(after, None, "returns a value that is not defined")


def _check_jobs(loop: Op, after: str) -> None:
    """Values flow only the way that every schedule orders jobs."""
    times: dict[Value, tuple[bool, int, int]] = {}
    for op in loop.body.ops:
        if op.tag.role not in _ORDER or op.tag.chunk not in range(len(loop.params["placement"])):
            raise BrokenProgram(after, op, f"has role {op.tag.role.name} and chunk {op.tag.chunk}")
        now = _time(op)
        for value in op.inputs:
            if (then := times.get(value, now)) != now:
                source = loop.body.producers[value]
                if then > now or source.tag.role is Role.WEIGHT_GRADIENT:
                    problem = f"reads from {source.name}, whose job may be later"
                    raise BrokenProgram(after, op, problem)
        times.update(dict.fromkeys(op.outputs, now))
    if any(op.name != "result" for op in loops.result_ops(loop)):
        raise BrokenProgram(after, loop, "has an output that no job accumulates")


def _time(op: Op) -> tuple[bool, int, int]:
    is_backward, chunk = op.tag.role is not Role.FORWARD, loops.chunk_of(op)
    return is_backward, -chunk if is_backward else chunk, _ORDER[op.tag.role]


def _check_layout(op: Op, value: Value, sizes: Sizes, after: str) -> None:
    if value.layout is None or len(value.layout.dims) != value.ndim:
        raise BrokenProgram(after, op, "has a result without a layout that fits it")
    axes = [*value.layout.sharded, *value.layout.partial]
    if len(set(axes)) < len(axes) or not set(axes) <= set(sizes):
        raise BrokenProgram(after, op, f"has a result with the layout {value.layout}")


def named_axes(op: Op) -> tuple[str, ...]:
    """The mesh axes of one of JAX's collectives."""
    axes = op.params.get("axis_name", op.params.get("axes", ()))
    axes = axes if isinstance(axes, tuple | list) else (axes,)
    return tuple(axis for axis in axes if isinstance(axis, str))


def check_guards(device: Program, differ: Sequence[bool], pipe_axis: str) -> None:
    """Refuses an emitted program in which a rank could wait for one that took another branch.

    That is a `ppermute` along any axis, or any collective along the pipe axis, under a guard that
    may differ between ranks. `differ` says which inputs of the program do.
    """

    def visit(op: Op, differs: bool, guarded: bool) -> bool:
        crosses = pipe_axis in named_axes(op)
        if guarded and op.name in _COLLECTIVES and (crosses or op.name == "ppermute"):
            raise BrokenProgram("emit", op, "is under a guard that differs between ranks")
        return op.name not in _AGREEING if crosses else differs

    taint(device, differ, visit)
