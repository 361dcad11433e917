"""The schedule pass: settles what each job computes, and picks the table that runs the jobs.

It needs loops with their backward ops. `split` separates the weight gradients, for the schedules
that run them later, and `stash` lets jobs compute again what is cheaper to compute than to store.
`costs` times the jobs. It leaves each loop that is on several ranks as a `Pipeline`.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, cached_property, partial

from jaxpipe import schedules
from jaxpipe.backend.allocation import allocate
from jaxpipe.errors import JaxpipeError
from jaxpipe.ir.invariants import invariant
from jaxpipe.ir.loop import Loop, Pipeline
from jaxpipe.ir.memories import in_host
from jaxpipe.ir.ops import SplitStack
from jaxpipe.ir.program import Program, Role, Value
from jaxpipe.ir.rewrite import prune
from jaxpipe.ir.weights import forms_of_inputs
from jaxpipe.passes.compilation import Compilation
from jaxpipe.passes.local_view import LocalView
from jaxpipe.passes.schedule.costs import estimate_costs
from jaxpipe.passes.schedule.split import split_backward
from jaxpipe.passes.schedule.stash import StashPrices, shrink_residuals, shrink_stashes
from jaxpipe.schedules import Costs, Schedule, Table
from jaxpipe.target.timer import Timer


def run(compilation: Compilation) -> Compilation:
    program, options = compilation.program, compilation.options
    # "auto" may move the chunks to a V shape, unless something already relies on their ranks.
    ranks_are_free = (
        options.cut == "auto"
        and all(layout is None or layout.rank is None for layout in compilation.requested_inputs)
        and len(program.find(Loop)) == 1
        and not program.find(SplitStack)
    )
    if compilation.target.ranks == 1 and compilation.target.platform.adds_in_products:
        program = _with_small_residuals(program, compilation.target.timer)
    schedule = partial(_schedule_loop, compilation, v_shapes=ranks_are_free)
    return compilation.with_program(program.replacing(Loop, schedule))


def _with_small_residuals(program: Program, timer: Timer) -> Program:
    """One rank has no stash, but what its unrolled layers save is shrunk as a stash would be."""
    prices = StashPrices(lambda value: value.nbytes, timer)

    def shrunk(body: Program, same: Collection[Value]) -> Program:
        return prune(shrink_residuals(body, list(Role), same, prices))

    def in_loop(loop: Loop) -> Loop:
        return loop.with_bodies(shrunk(loop.body, invariant(loop.body.ops, loop.shared_inputs)))

    if program.find(Loop):
        return program.replacing(Loop, in_loop)
    return shrunk(program, forms_of_inputs(program))


def local_loop(view: LocalView) -> Loop:
    """The loop of `view` as one device would run it, if no weight gradients are split off."""
    return view.loop.with_bodies(view.on_a_device(_Bodies(view).unsplit))


@dataclass(frozen=True)
class _Bodies:
    """A loop's two possible bodies: `unsplit`, and `split` with its weight-gradient tasks."""

    view: LocalView

    @cached_property
    def unsplit(self) -> Program:
        return self._with_small_stash(self.view.loop.body, Role.FORWARD, Role.BACKWARD)

    @cached_property
    def split(self) -> Program:
        body = split_backward(self.unsplit, self.view.loop.gradients, self.view.loop.spanning)
        return self._with_small_stash(body, Role.WEIGHT_GRADIENT)

    def of(self, table: Table) -> Program:
        return self.split if table.splits_backward else self.unsplit

    def _with_small_stash(self, body: Program, *roles: Role) -> Program:
        prices = StashPrices(self.view.nbytes, self.view.compilation.target.timer)
        return shrink_stashes(body, self.view.loop.shared_inputs, roles, prices)


def _schedule_loop(compilation: Compilation, loop: Loop, v_shapes: bool) -> Loop:
    """Schedules know nothing of spanning chunks. Those are added to the finished table."""
    ordinary = slice(1, -1) if loop.spans else slice(None)
    placement, length = loop.placement[ordinary], loop.microbatches
    wanted = compilation.options.schedule
    ranks = max(placement) + 1
    if loop.trained and isinstance(wanted, Schedule) and wanted.microbatches != length:
        message = (
            f"The Schedule has {wanted.microbatches} micro-batches, but the loop has {length}. "
            "Make them equal."
        )
        raise JaxpipeError(message, where=loop.tag.where)
    if ranks == 1:
        return loop

    bodies, chunks = _Bodies(view := LocalView(compilation, loop)), len(placement) // ranks
    on_a_device = cache(view.on_a_device)

    def costs() -> Costs:
        unsplit, split = (loop.with_bodies(on_a_device(b)) for b in (bodies.unsplit, bodies.split))
        return estimate_costs(unsplit, split, compilation.target).mapped(lambda x: x[ordinary])

    def whole(table: Table) -> Table:
        return table.with_spanning_ends() if loop.spans else table

    def memory(table: Table) -> int:
        body = on_a_device(bodies.of(table))
        return allocate(body, whole(table), flat_row=(), offloaded=in_host(body)).nbytes

    if not loop.trained:
        table = schedules.forward_only(placement, length)
    elif isinstance(wanted, Schedule):
        table = schedules.tabulate(wanted, costs())
    elif wanted == "auto":
        table = schedules.choose(ranks, chunks, length, costs(), memory, v_shapes=v_shapes)
    else:
        ones = (1.0,) * len(placement)
        given = costs() if schedules.goes_by_costs(wanted) else Costs(ones, ones, ones)
        table = schedules.build(wanted, ranks, chunks, length, given)
    body, table = bodies.of(table), whole(table)
    return loop.specialized(Pipeline, bodies=(body,), placement=table.placement, table=table)
