"""Builds, rewrites and prunes programs, and finds what their values depend on."""

import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from jax import lax

from jaxpipe.ir.control import fixed_point, inputs_read, restricted
from jaxpipe.ir.jaxprs import trace
from jaxpipe.ir.loop import Result
from jaxpipe.ir.ops import Alias, Barrier, Cond, Mark, Scan
from jaxpipe.ir.program import AnyOp, Op, Program, Tag, Value


class Builder:
    """A growing list of ops."""

    def __init__(self) -> None:
        self.ops: list[Op] = []

    def add(self, op: Op) -> tuple[Value, ...]:
        self.ops.append(op)
        return op.outputs

    def copy(self, op: Op, inputs: Sequence[Value], tag: Tag | None = None) -> tuple[Value, ...]:
        """Adds `op` again, on other operands and with new results."""
        return self.add(op.rewired(inputs, [v.fresh() for v in op.outputs], tag or op.tag))

    def replay(self, op: Op, env: dict[Value, Value], tag: Tag | None = None) -> None:
        """Adds `op` again, on what `env` has for its operands, and puts its results in `env`."""
        copies = self.copy(op, [env.get(value, value) for value in op.inputs], tag)
        env.update(zip(op.outputs, copies, strict=True))

    def inline(
        self, program: Program, args: Sequence[Value], retag: Callable[[Tag], Tag]
    ) -> list[Value]:
        """Adds copies of the ops of `program`, on `args`, and returns its results."""
        env = dict(zip(program.inputs, args, strict=True))
        for op in program.ops:
            self.replay(op, env, retag(op.tag))
        return [env[value] for value in program.outputs]

    def call(self, fn: Callable[..., Any], args: Sequence[Value], tag: Tag) -> list[Value]:
        """Adds the ops of the JAX function `fn`, which returns a list."""
        return self.inline(trace(fn, args, final=False), args, lambda _: tag)

    def program(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Program:
        return Program(tuple(inputs), tuple(self.ops), tuple(outputs))


def rewrite(program: Program, rule: Callable[[Builder, Op], Sequence[Value] | None]) -> Program:
    """Replaces each op by what `rule` adds and returns. An op for which it returns None stays."""
    builder = Builder()
    new: dict[Value, Value] = {}
    for op in program.ops:
        op = substitute(op, new)
        results = rule(builder, op)
        if results is None:
            builder.add(op)
        else:
            new.update(zip(op.outputs, results, strict=True))
    return builder.program(program.inputs, [new.get(value, value) for value in program.outputs])


def rewrite_each(
    program: Program, kind: type[AnyOp], rule: Callable[[Builder, AnyOp], Sequence[Value] | None]
) -> Program:
    """`rewrite`, with a rule for the ops of one class."""
    return rewrite(program, lambda builder, op: rule(builder, op) if isinstance(op, kind) else None)


def rewrite_innermost(
    program: Program,
    enters: Callable[[Op], bool],
    rule: Callable[[Builder, Op], Sequence[Value] | None],
) -> Program | None:
    """`rewrite`, for the ops that it `enters`, at any depth. Returns None if `rule` changes none.

    An op in whose bodies something changes is left for the next call, since what the caller knows
    about those bodies is then out of date.
    """
    builder, new, is_changed = Builder(), dict[Value, Value](), False
    for original in program.ops:
        op, results = substitute(original, new), None
        if enters(original):
            bodies = [rewrite_innermost(body, enters, rule) for body in op.bodies]
            if any(bodies):
                each = zip(bodies, op.bodies, strict=True)
                op, is_changed = op.with_bodies(*(body or old for body, old in each)), True
            else:
                results = rule(builder, op)
        if results is None:
            builder.add(op)
        else:
            new.update(zip(op.outputs, results, strict=True))
            is_changed = True
    outputs = [new.get(value, value) for value in program.outputs]
    return builder.program(program.inputs, outputs) if is_changed else None


def without_aliases(program: Program) -> Program:
    return rewrite(program, lambda _, op: op.inputs if type(op) is Alias else None)


def substitute(op: AnyOp, new: Mapping[Value, Value]) -> AnyOp:
    """`op`, reading `new[value]` in place of each operand that `new` has."""
    if new.keys().isdisjoint(op.inputs):
        return op
    return op.rewired([new.get(value, value) for value in op.inputs], op.outputs, op.tag)


def renamed(op: AnyOp, names: Mapping[Value, Value]) -> AnyOp:
    """Like `substitute`, for the results too."""
    inputs, outputs = ([names.get(v, v) for v in each] for each in (op.inputs, op.outputs))
    return op.rewired(inputs, outputs, op.tag)


def combined(builder: Builder, terms: Sequence[Value], tag: Tag, how: Any = lax.add) -> Value:
    """The sum of `terms`, or what another function of two makes of them."""
    if len(terms) == 1:
        return terms[0]
    return builder.call(lambda *xs: [reduce(how, xs)], terms, tag)[0]


def as_body(op: Op, tag: Tag | None = None) -> Program:
    """A program of only `op`, on new values."""
    builder, inputs = Builder(), [value.fresh() for value in op.inputs]
    return builder.program(inputs, builder.copy(op, inputs, tag))


def alike_once(scans: Sequence[Scan], key: Hashable, make: Callable[[], Sequence[Op]]) -> list[Op]:
    """The scans that `make` gives in place of `scans`, made once for all with the same bodies.

    A stack of 32 layers that is cut into 8 chunks gives 8 scans with one body. `make` runs for the
    first, and the others get copies of its scans, on their own operands and results.

    `key` must hold all else that they depend on. The n-th of them takes the tag of the n-th of
    `scans`, or of the last.
    """
    values = [value for scan in scans for value in (*scan.inputs, *scan.outputs)]
    numbers = {value: i for i, value in enumerate(values)}
    forms = tuple((scan.body, scan.context, *scan.attributes().values()) for scan in scans)
    links = tuple((numbers[value], value.weak, value.layout) for value in values)
    first, made = scans[0].body.once((key, forms, links), lambda: (values, make()))
    new, ops = dict(zip(first, values, strict=True)), []
    for i, op in enumerate(made):
        outputs = [new.setdefault(value, value.fresh()) for value in op.outputs]
        tag = scans[min(i, len(scans) - 1)].tag
        ops.append(op.rewired([new[value] for value in op.inputs], outputs, tag))
    return ops


def descendants(ops: Iterable[Op], roots: Iterable[Value]) -> set[Value]:
    """`roots` and every value computed from them."""
    found = set(roots)
    for op in ops:
        if not found.isdisjoint(op.inputs):
            found.update(op.outputs)
    return found


def ancestors(ops: Sequence[Op], wanted: Iterable[Value], also: Collection[Op] = ()) -> list[Op]:
    """The ops that `wanted` and the ops in `also` need, and those ops themselves, in order."""
    needed = set(wanted)
    found = []
    for op in reversed(ops):
        if op in also or not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)
            found.append(op)
    return found[::-1]


def free_values(ops: Iterable[Op], outputs: Iterable[Value] = ()) -> list[Value]:
    """What `ops` read and don't define, in the order of first use, and then such `outputs`."""
    defined: set[Value] = set()
    found: dict[Value, None] = {}
    for op in ops:
        for value in op.inputs:
            if value not in defined:
                found[value] = None
        defined.update(op.outputs)
    found.update((value, None) for value in outputs if value not in defined)
    return list(found)


def inputs_behind(ops: Sequence[Op], values: Iterable[Value]) -> set[Value]:
    """What `ops` compute `values` from. A value that none of them makes stands for itself."""
    needed = set(values)
    for op in reversed(ops):
        if not needed.isdisjoint(op.outputs):
            needed.difference_update(op.outputs)
            needed.update(op.inputs)
    return needed


def part_of_body(ops: Sequence[Op], body: Program) -> Program:
    """Some ops of `body`, as a program that returns what `body` returns or its other ops read."""
    inside, returned = set(ops), set(body.outputs)
    outputs = [
        value
        for op in ops
        for value in op.outputs
        if isinstance(op, Result)
        or value in returned
        or not inside.issuperset(body.consumers[value])
    ]
    return Program(tuple(free_values(ops)), tuple(ops), tuple(outputs))


def prune(program: Program, *, marks: bool = False) -> Program:
    """Drops the ops that no result or effect needs, inside scans and conds too.

    Nothing reads a `Mark`, so those stay only if `marks` is true.
    """
    needed = set(program.outputs)
    kept = []
    for op in reversed(program.ops):
        if op.effect or not needed.isdisjoint(op.outputs) or (marks and isinstance(op, Mark)):
            if isinstance(op, Scan | Cond | Barrier):
                op = _prune_inside(op, [value in needed for value in op.outputs], marks)
            needed.update(op.inputs)
            kept.append(op)
    return program.with_ops(kept[::-1])


def select(items: Sequence[Any], keep: Sequence[bool]) -> tuple[Any, ...]:
    """The items whose flag in `keep` is true."""
    return tuple(item for item, flag in zip(items, keep, strict=True) if flag)


def _prune_inside(op: Scan | Cond | Barrier, used: list[bool], marks: bool) -> Op:
    """`op` with only its `used` results, and only the operands that those need."""
    if isinstance(op, Barrier):
        return op.rewired(select(op.inputs, used), select(op.outputs, used), op.tag)
    if isinstance(op, Cond):
        return _prune_cond(op, used, marks)
    key = _needs_all, op.consts, op.carries, marks
    if all(used) and op.body.once(key, partial(_needs_all, op, marks)):
        return op
    [pruned] = alike_once([op], (prune, *used, marks), lambda: [_prune_scan(op, used, marks)])
    return pruned


def _needs_all(scan: Scan, marks: bool) -> bool:
    """Whether pruning leaves `scan` as it is, if all its results are used. That is usual."""

    def sizes(op: Op) -> list[tuple[int, int]]:
        return [(len(inner.inputs), len(inner.outputs)) for inner in op.walk()]

    return sizes(_prune_scan(scan, [True] * len(scan.outputs), marks)) == sizes(scan)


def _prune_scan(op: Scan, used: list[bool], marks: bool) -> Op:
    """A carry is needed if it is a used result, or if a step reads it to make something needed."""
    used_stacks = used[op.carries :]

    def step(carries: list[bool]) -> tuple[Sequence[bool], Program]:
        body = _prune_to(op.body, [*carries, *used_stacks], marks)
        return op.parts(inputs_read([body])).carries, body

    carries, body = fixed_point(used[: op.carries], step, operator.or_)
    consts, _, stacked = op.parts(inputs_read([body]))
    return restricted(op, [body.ops], [*consts, *carries, *stacked], [*carries, *used_stacks])


def _prune_cond(op: Cond, used: list[bool], marks: bool) -> Op:
    bodies = [_prune_to(body, used, marks) for body in op.bodies]
    return restricted(op, [body.ops for body in bodies], inputs_read(bodies), used)


def _prune_to(body: Program, used: Sequence[bool], marks: bool) -> Program:
    return prune(replace(body, outputs=select(body.outputs, used)), marks=marks)
