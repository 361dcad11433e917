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

from collections.abc import Mapping
from types import MappingProxyType

from jaxpipe.ir.control import uncarried_operands
from jaxpipe.ir.ops import Scan
from jaxpipe.ir.program import Program, Value
from jaxpipe.ir.rewrite import free_values, substitute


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
