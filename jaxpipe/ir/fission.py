"""Loop fission: lets a second scan do some of the work of a first, after that one has ended.

A backward scan over layers computes, in each step, `dx = dy @ w.T` and `dw = x.T @ dy`. Only `dx`
is carried on, so `dw` can wait:

    dx, dys = scan(lambda dy, w: (dy @ w.T, dy), dy, ws)
    _, dws = scan(lambda _, x, dy: (None, x.T @ dy), None, (xs, dys))

The second body reads `x` and `dy`, which belong to the first. `x` is a slice of `xs`, so the second
scan takes `xs` too. `dy` is carried, so the first scan must stack it.

A caller shares the ops out between two scans, as a rule with `control.restricted`, and `connected`
adds these operands and results.
"""

from collections.abc import Mapping, Sequence
from types import MappingProxyType

from jaxpipe.ir.control import stacked_results, uncarried_operands
from jaxpipe.ir.ops import Scan
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import ancestors, free_values, select, substitute


def connected(
    first: Scan, second: Scan, stacks: Mapping[Value, Value] = MappingProxyType({})
) -> tuple[Scan, Scan]:
    """The two scans, of which `second` has an operand for each value that it reads of `first`.

    `stacks` has the results of `first` to read where they serve, by the value that each stacks.
    """
    source, body = first.body, second.body
    given, first_consts = uncarried_operands(first, source), set(source.inputs[: first.consts])
    consts, carries, stacked = map(
        list, second.parts(list(zip(body.inputs, second.inputs, strict=True)))
    )

    own_inputs, new_stacks = set(body.inputs), {}
    for value in free_values(body.ops, body.outputs):
        if value in own_inputs:
            continue
        if value in first_consts:
            consts.append((value, given[value]))
        elif stack := given.get(value) or stacks.get(value):
            stacked.append((value, stack))
        else:
            new_stacks[value] = value.stacked(first.length)
            stacked.append((value, new_stacks[value]))

    # An input of the second body can't be a value of the first as well.
    pairs = [*consts, *carries, *stacked]
    of_first = {*source.inputs, *source.producers}
    fresh = {value: value.fresh() for value, _ in pairs if value in of_first}
    closed = Program(
        tuple(fresh.get(value, value) for value, _ in pairs),
        tuple(substitute(op, fresh) for op in body.ops),
        tuple(fresh.get(value, value) for value in body.outputs),
    )
    stacking = Program(source.inputs, source.ops, (*source.outputs, *new_stacks))
    return (
        first.with_bodies(stacking, outputs=(*first.outputs, *new_stacks.values())),
        second.with_bodies(closed, inputs=tuple(outer for _, outer in pairs), consts=len(consts)),
    )


def residuals(early: Scan, late: Scan) -> dict[Value, Value]:
    """For each input of the body of `late` that `early` stacks for it, the value that it stacks."""
    behind = stacked_results(early)
    slices = zip(late.parts(late.body.inputs).stacked, late.stacked_inputs, strict=True)
    return {inner: behind[outer] for inner, outer in slices if outer in behind}


def with_copies(
    early: Scan, late: Scan, copies: Sequence[Op], new: Mapping[Value, Value]
) -> tuple[Scan, Scan]:
    """The two scans, of which `late` first runs `copies` of some ops of the body of `early`.

    It then reads `new[value]` in place of a residual, and `early` stacks what the copies read.
    """
    needed, given = residuals(early, late), uncarried_operands(early, early.body)
    # An input for what is still stacked stays, and so keeps the layout that was chosen for it.
    kept = {v: inner for inner, v in needed.items() if v not in new and v not in given}
    # Where both scans have one operand, such as a weight, the copies read it as `late` does.
    own = {(outer, x.ndim): x for x, outer in uncarried_operands(late, late.body).items()}
    kept |= {x: own[outer, x.ndim] for x, outer in given.items() if (outer, x.ndim) in own}
    names = {inner: new.get(value) or kept.get(value, value) for inner, value in needed.items()}
    ops = [substitute(op, kept) for op in copies] + [substitute(op, names) for op in late.body.ops]
    outputs = tuple(names.get(value, value) for value in late.body.outputs)
    ops = ancestors(ops, outputs, also=[op for op in ops if op.effect])
    keep = [names.get(value, value) is value for value in late.body.inputs]
    body = Program(select(late.body.inputs, keep), tuple(ops), outputs)
    late = late.with_bodies(body, inputs=select(late.inputs, keep))
    return connected(early, late, {inner: outer for outer, inner in stacked_results(early).items()})
