"""Cuts a plain step, whose gradient is taken already, into micro-batches.

In a step with the loss `mean(tanh(x @ w))`, each row of `x @ w` and of its `tanh` needs only its
own row of `x`, so a micro-batch can compute its part of them. The mean and the gradient of `w` sum
over the rows, so each micro-batch gives a term to an accumulator. The update of `w` needs the whole
sum, and waits for the loop.

That is sharding along an axis that lies in time, so the sharding rules say how each op splits. The
result is the whole batch's, or the step is refused. In order:

- `guess` picks the argument that holds the batch.
- `batch` and `follow` find its rows in every other value.
- `kinds` sorts the ops into those before the loop, in it and after it.
- `sums` and `bodies` rewrite a scan or a cond that has ops of both the last two sorts.
- `runs` leaves a second use of a model, such as a GAN's second half, for a loop of its own.
- `loop` builds the loop, with the ops that `parts` rewrites for one micro-batch.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jaxpipe.errors import JaxpipeError, warn
from jaxpipe.ir.loop import Loop, PlainLoop
from jaxpipe.ir.ops import Alias, Mark, While
from jaxpipe.ir.partitioned import Partitioned
from jaxpipe.ir.printing import format_type
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import Builder, descendants, prune, rewrite
from jaxpipe.ir.scopes import direction
from jaxpipe.ir.traits import Trait
from jaxpipe.microbatching.batch import Batch
from jaxpipe.microbatching.bodies import with_constant_carries, without_late_parts
from jaxpipe.microbatching.guess import Arguments, product_flops
from jaxpipe.microbatching.kinds import Cause, OneBatch, RowKind, Sorting
from jaxpipe.microbatching.loop import Whole, with_loop
from jaxpipe.microbatching.runs import for_later_loops
from jaxpipe.microbatching.splits import Rows, rule_of
from jaxpipe.microbatching.sums import scaled_after_loops
from jaxpipe.trees import indivisible_rows

__all__ = ["Arguments", "microbatch"]

_LARGE = 2**20
"""Bytes. Holding this much, and more than the batch itself, for all rows at once gets a warning."""

_MUCH = 0.2
"""With this share of the products outside the loops, the batch was probably guessed wrong."""


class _Looped(NamedTuple):
    """A step with its loops.

    Attributes:
      inputs: Those whose rows the loops split, each with the rows' dimension.
      wholes: The values that still hold all rows at once.
      outside: The share of the gradient's products that is in no loop.
    """

    program: Program
    inputs: dict[Value, int]
    wholes: list[Whole]
    outside: float


class _Refusal(Exception):
    """Why one way to lay the rows out fails, at `op`. It could split `progress` operations."""

    def __init__(self, batch: Batch, problem: str, op: Op | None, progress: float = 0.0) -> None:
        self.batch, self.problem, self.op, self.progress = batch, problem, op, progress


def microbatch(arguments: Arguments) -> tuple[Program, dict[Value, int]]:
    """The step with its loops, and the inputs whose rows those split, with the rows' dimension."""
    if loops := arguments.program.find(Loop):
        raise JaxpipeError(
            "The step calls jaxpipe's value_and_grad or microbatched, which makes micro-batches "
            "already. Leave microbatches out of parallelize, or use jax.value_and_grad.",
            where=loops[0].tag.where,
        )
    program, inputs, wholes, outside = _best_split(arguments)
    _warn_of_whole_rows(wholes, sum(value.nbytes for value in inputs))
    if outside > _MUCH:
        missed = (op for op in _heavy_outside(program) if direction(op.tag.scope))
        warn(
            f"{outside:.0%} of the gradient's products have no micro-batches, and so no pipeline. "
            "If they take another batch, name both in split_argnums.",
            max(missed, key=product_flops).tag.where,
        )
    return prune(_without_helpers(program)), inputs


def _best_split(arguments: Arguments) -> _Looped:
    """The first way to split a batch that puts most of the model in loops, or else the closest."""
    batches = (Batch(arguments, inputs) for inputs in arguments.batches())
    found, refusals = [], []
    for batch, rows in ((each, rows) for each in batches for rows in each.options()):
        try:
            found.append(_with_loops(batch, rows))
        except _Refusal as refusal:
            refusals.append(refusal)
        if found and found[-1].outside <= _MUCH:
            break
    if found:
        return min(found, key=lambda each: each.outside)

    first = next(arguments.batches())[0]
    if (length := arguments.length(first)) % arguments.count:
        problem = indivisible_rows(arguments.leaf(first).name, length, arguments.count)
        raise JaxpipeError(f"{problem} and mask the padding in the loss.")
    raise _explained(max(refusals, key=lambda refusal: refusal.progress))


def _with_loops(batch: Batch, rows: Rows) -> _Looped:
    """Makes a loop, and another for as long as products on the batch's rows follow the last."""
    program, sorting = _prepared(batch, with_constant_carries(batch.arguments.program), rows)
    split = (v for v in program.inputs if v in sorting.rows and v not in batch.arguments.state)
    inputs = {value: sorting.rows[value].dim for value in split} or {batch.inputs[0]: rows.dim}
    wholes: list[Whole] = []
    while sorting.needs_loop:
        has_more = any(_has_rows(op, sorting) and op.holds(Trait.PRODUCT) for op in sorting.late)
        program, found = with_loop(program, sorting)
        wholes += found
        if not has_more:
            break
        program, sorting = _prepared(batch, program, rows)
        if not any(op.holds(Trait.PRODUCT) for op in sorting.looped):
            break

    heavy, loops = _heavy_outside(program), program.find(Loop)
    _refuse_idle_loops(batch, program, heavy)
    outside = sum(product_flops(op) for op in heavy if direction(op.tag.scope))
    share = outside / (outside + sum(map(product_flops, loops))) if outside else 0.0
    return _Looped(program, inputs, wholes, share)


def _prepared(batch: Batch, program: Program, rows: Rows) -> tuple[Program, Sorting]:
    """`program`, rewritten until no looped op has a late part, and its ops sorted."""
    while True:
        follower = batch.follow(program, rows)
        sort = Sorting if batch.arguments.count > 1 else OneBatch
        for weights in batch.weights(program, follower.rows):
            if (sorting := sort(program, follower, weights, set())).needs_loop:
                break
        on_sums = {op for op in sorting.late if RowKind.SUM in map(sorting.kinds.get, op.inputs)}
        rewritten = scaled_after_loops(program, on_sums)
        if rewritten is None:
            if postponed := for_later_loops(program, sorting):
                sorting = sort(program, follower, weights, postponed)
            _refuse_interacting_rows(batch, program, sorting)
            rewritten = without_late_parts(program, sorting, batch.arguments.target)
        if rewritten is None:
            return program, sorting
        program = prune(rewritten, marks=True)


def _refuse_interacting_rows(batch: Batch, program: Program, sorting: Sorting) -> None:
    """Refuses a step in which a product or a gradient has to wait for all rows."""
    for op in program.walk():
        if (cause := sorting.late.get(op)) is None or cause.reader is None:
            continue
        is_gradient = op in sorting.backward and op.outputs and not op.tag.rematerialized
        if is_gradient or op.holds(Trait.PRODUCT):
            done = sum(product_flops(x) for x in sorting.looped if not x.bodies)
            raise _Refusal(batch, _interaction(cause), cause.reducer or cause.reader, done)


def _has_rows(op: Op, sorting: Sorting) -> bool:
    return any(value in sorting.rows for value in (*op.inputs, *op.outputs))


def _interaction(cause: Cause) -> str:
    """How the model needs more than one micro-batch's rows at a time."""
    reducer, reader = cause
    assert reader is not None
    if reducer and reader.bodies:
        problem = f"{reducer.name} combines all rows, and the {reader.name} around it needs that."
        way_out = " If it only scales a sum, scale the sum after the loop."
        return problem + way_out if isinstance(reader, While) else problem
    if reducer:
        return f"{reducer.name} combines all rows, and its result goes back into each row."
    if reader.bodies or reader.effect or rule_of(reader):
        return f"{reader.name} needs all rows at once."
    return f"{reader.name} has no sharding rule, which register_rule can give it."


def _refuse_idle_loops(batch: Batch, program: Program, heavy: Sequence[Op]) -> None:
    """Refuses a step whose model would mostly run outside the loops, among the `heavy` ops."""
    loops, of_batch = program.find(PlainLoop), batch.descendants(program)
    trains = any(loop.trained for loop in loops)

    def is_models(op: Op) -> bool:
        """An optimizer may have products too, but they aren't differentiated."""
        is_differentiated = any(direction(inner.tag.scope) for inner in op.walk())
        return not of_batch.isdisjoint(op.inputs) and (is_differentiated or not trains)

    outside = {op: product_flops(op) for op in heavy if is_models(op)}
    if not loops or sum(outside.values()) > sum(map(product_flops, loops)):
        op = max(outside, key=outside.__getitem__, default=None)
        problem = f"This {op.name} can't take" if op else "Nothing in the step takes"
        raise _Refusal(batch, f"{problem} some of those rows at a time.", op)


def _explained(refusal: _Refusal) -> JaxpipeError:
    batch, count = refusal.batch, refusal.batch.arguments.count
    is_named = batch.arguments.given
    guess = "" if is_named else " If that isn't the batch, name the batch in split_argnums."
    return JaxpipeError(
        f"microbatches={count} can't give the whole batch's result, since the rows of "
        f"{batch.name} interact. {refusal.problem}{guess}\n"
        "To define the loss on each micro-batch by itself, leave microbatches out of parallelize, "
        "and take the gradient with\n"
        f"  jp.value_and_grad(loss_fn, microbatches={count})(params, batch)\n"
        "or evaluate with jp.microbatched.",
        where=refusal.op.tag.where if refusal.op else "",
    )


def _warn_of_whole_rows(wholes: Sequence[Whole], batch_bytes: int) -> None:
    if not wholes:
        return
    value, tag = max(wholes, key=lambda whole: whole[0].nbytes)
    if value.nbytes > max(_LARGE, batch_bytes):
        warn(
            f"A {format_type(value)} array ({value.nbytes / 2**20:.0f} MiB) is held for the whole "
            "batch, since an op makes or needs all of its rows at once. Reduce each row first, "
            "and draw random numbers from partitionable threefry keys.",
            tag.where,
        )


def _heavy_outside(program: Program) -> list[Op]:
    """The expensive ops in no loop, other than those that finish a loop's summed gradients."""
    sums = [value for loop in program.find(Loop) for value in loop.outputs[loop.first_gradient :]]
    backward = [op for op in program.ops if direction(op.tag.scope) == "backward"]
    finished = descendants(backward, sums)
    heavy = [op for op in program.ops if op.is_expensive and not isinstance(op, Loop)]
    return [op for op in heavy if finished.isdisjoint(op.outputs)]


def _without_helpers(program: Program) -> Program:
    """`program` without aliases and mere calls, nor, outside loops, what only a loop needs."""

    def strip(program: Program, in_loop: bool) -> Program:
        def rule(builder: Builder, op: Op) -> Sequence[Value] | None:
            if type(op) is Alias or (not in_loop and (isinstance(op, Mark) or op.name == "name")):
                return op.inputs
            bodies = [strip(body, in_loop or isinstance(op, Loop)) for body in op.bodies]
            if isinstance(op, Partitioned) and not op.has_rule:
                return builder.inline(bodies[0], op.inputs, lambda _: op.tag)
            return builder.add(op.with_bodies(*bodies)) if bodies else None

        return rewrite(program, rule)

    return strip(program, False)
