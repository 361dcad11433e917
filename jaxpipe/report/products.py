"""Counts the operations in a model's matmuls, for its MFU, and lists what the estimates assume."""

from collections.abc import Iterator

from jaxpipe.ir import compat
from jaxpipe.ir.layout import Sizes, entry_axes, ways
from jaxpipe.ir.ops import Cond, ShardMap, While
from jaxpipe.ir.program import Op, Program
from jaxpipe.ir.scopes import declared_kernel
from jaxpipe.report.figures import Assumption
from jaxpipe.target.work import is_opaque, work_of


def model_flops(program: Program, sizes: Sizes, in_kernel: bool = False) -> float:
    """The operations in the products of `program`, on global shapes, without recomputation."""

    def flops(op: Op) -> float:
        kernel = None if in_kernel else declared_kernel(op.tag.scope)
        each = [model_flops(body, sizes, in_kernel or bool(kernel)) for body in op.bodies]
        inside = max(each) if isinstance(op, Cond) else sum(each)
        work = work_of(op)
        own = work.flops - work.repeated
        return (kernel.scale if kernel else 1) * (own + inside * op.trips * _parts(op, sizes))

    return sum(flops(op) for op in program.ops if not op.tag.rematerialized)


def _parts(op: Op, sizes: Sizes) -> int:
    """On how many devices the body of a `shard_map` does different work.

    In a gradient, JAX stacks a copy of each residual for every device, whether or not they differ.
    So an operand whose first dimension has all axes counts only if no other is split.
    """
    if not isinstance(op, ShardMap):
        return 1
    specs = [list(map(entry_axes, compat.spec_entries(spec))) for spec in op.in_specs]
    everywhere = set(op.params["newly_manual_axes"])
    others = [dims for dims in specs if any(dims) and set(dims[0]) != everywhere]
    axes: set[str] = set()
    for dims in others or specs:
        axes.update(*dims)
    return ways(axes, sizes)


def find_assumptions(program: Program) -> tuple[Assumption, ...]:
    """Where the time of the traced `program` rests on more than its shapes. Each is listed once."""
    found: dict[tuple[str, str], Op] = {}
    for op in program.walk():
        for key in _assumed(op):
            found.setdefault(key, op)
    return tuple(Assumption(*key, op.tag.where) for key, op in found.items())


def _assumed(op: Op) -> Iterator[tuple[str, str]]:
    if kernel := declared_kernel(op.tag.scope):
        yield f"as_kernel({kernel.name})", f"one kernel, flops={kernel.scale:g}; it runs unfused"
    elif isinstance(op, While):
        yield "while", "one step"
    elif is_opaque(op):
        yield op.name, "no operations; see register_rule"
