"""The partition pass: from global shapes to one device's, with every collective written out."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from jaxpipe.errors import JaxpipeError, located, warn
from jaxpipe.ir import evaluate
from jaxpipe.ir import loop as loops
from jaxpipe.ir.costs import is_expensive
from jaxpipe.ir.evaluate import scan_parts
from jaxpipe.ir.layout import Layout, Sizes
from jaxpipe.ir.program import Op, Program, Tag, Value
from jaxpipe.ir.rewrite import prune
from jaxpipe.ir.trace import LOOP
from jaxpipe.sharding import lowering, manual
from jaxpipe.sharding.propagate import Hints
from jaxpipe.sharding.rules import rule_for
from jaxpipe.sharding.scope import Context, Scope
from jaxpipe.sharding.solver import Array, solve


def partition(
    program: Program,
    inputs: Sequence[Layout],
    outputs: Sequence[Layout | int | None],
    hints: Hints,
    sizes: Sizes,
    pipe_axis: str | None,
) -> tuple[Program, list[Layout], list[Op]]:
    """The local program, the layouts of its outputs, and the ops that lacked a rule.

    An entry of `outputs` is a layout, or just a stage; None is the whole mesh.
    """
    context = Context(sizes, pipe_axis, hints, {})
    scope = Scope(context, program, inputs)
    _partition_ops(scope, is_step=True)
    layouts, results = [], []
    for value, wanted in zip(program.outputs, outputs, strict=True):
        tag = _tag_of(program, value)
        if not isinstance(wanted, Layout):
            wanted = scope.settled(value, replace(tag, rank=wanted))
        layouts.append(wanted)
        results.append(scope.get(value, wanted, tag))
    for name, op in context.unruled.items():
        warn(
            f"{name} has no sharding rule, so its operands are gathered and every device runs all "
            "of it. Give it one with register_rule.",
            op.tag.where,
        )
    return prune(scope.finish(results)), layouts, list(context.unruled.values())


def _tag_of(program: Program, value: Value) -> Tag:
    return program.producers[value].tag if value in program.producers else Tag()


def _partition_ops(scope: Scope, is_step: bool = False) -> None:
    """A body's outputs may stay partial, but not the step's."""
    outputs = set(scope.program.outputs)
    for op in scope.program.ops:
        if op.name in _SPECIAL:
            _SPECIAL[op.name](scope, op)
        elif op.effect:
            _effect(scope, op)
        else:
            _primitive(scope, op, outputs, is_step)
        for value in op.outputs:
            layout = scope.layout(value)
            if layout.partial and not (
                layout.combine == "sum" and _may_stay_partial(scope, op, value, outputs)
            ):
                target = scope.context.hints.layout(value)
                if layout.stage is not None or scope.on_stage:
                    target = target.without(scope.context.pipe_axis).on(layout.stage)
                scope.alias(value, value, scope.get(value, target, op.tag), op.tag)


def _may_stay_partial(scope: Scope, op: Op, value: Value, outputs: set[Value]) -> bool:
    """A partial sum with several readers is reduced at once, or each would reduce its own."""
    readers = scope.program.consumers[value]
    one_job = all(scope.job(reader.tag) == scope.job(op.tag) for reader in readers)
    return one_job and (len(readers) + (value in outputs) <= 1 or not value.ndim)


def _add(scope: Scope, op: Op, inputs: Sequence[Value], layouts: Sequence[Layout]) -> None:
    """Adds `op` on the local `inputs`. Its results have `layouts`."""
    outputs = [scope.local(value, x) for value, x in zip(op.outputs, layouts, strict=True)]
    scope.builder.add(op.rewired(inputs, outputs, op.tag))
    scope.own.update(zip(op.outputs, outputs, strict=True))


def _whole(scope: Scope, op: Op, values: Sequence[Value]) -> list[Layout]:
    return [Layout.replicated(value.ndim, scope.stage(op.tag)) for value in values]


def _get_all(scope: Scope, op: Op, layouts: Sequence[Layout]) -> list[Value]:
    return [scope.get(v, layout, op.tag) for v, layout in zip(op.inputs, layouts, strict=True)]


def _primitive(scope: Scope, op: Op, outputs: set[Value], is_step: bool) -> None:
    context, stage = scope.context, scope.stage(op.tag)
    seen = [scope.as_seen_from(scope.layout(value), stage) for value in op.inputs]
    trivial = not any(layout.partial or layout.sharded for layout in seen)
    trivial &= not any(value in context.hints.dims for value in op.outputs)
    if trivial or (rule := rule_for(op)) is None:
        if any(layout.sharded for layout in seen):
            context.unruled.setdefault(op.name, op)
        inputs = _get_all(scope, op, _whole(scope, op, op.inputs))
        return _add(scope, op, inputs, _whole(scope, op, op.outputs))

    may_defer = all(_may_stay_partial(scope, op, value, outputs) for value in op.outputs)
    may_defer &= not (is_step and outputs.intersection(op.outputs))
    split, targets, results = solve(
        rule,
        tuple(rule.lengths(op).items()),
        tuple(scope.operand(value, op.tag) for value in op.inputs),
        tuple(
            Array(v.shape, v.dtype.itemsize, (scope.hint(v, op.tag).on(None),)) for v in op.outputs
        ),
        tuple(context.sizes.items()),
        scope.barred(op.tag),
        may_defer,
    )
    inputs = _operands(scope, op, [layout.on(stage) for layout in targets])
    if split and rule.local:
        params = {"whole": op, "split": split, "local": rule.local}
        op = replace(op, run=lowering.local, params=params)
    _add(scope, op, inputs, [layout.on(stage) for layout in results])


def _operands(scope: Scope, op: Op, layouts: Sequence[Layout]) -> list[Value]:
    """A fully sharded weight is gathered for each product, so that few are whole at a time."""
    hints = scope.context.hints
    if len(op.inputs) == 2 and is_expensive(op):
        for i, (weight, other) in enumerate([op.inputs, op.inputs[::-1]]):
            gathered = set(scope.layout(weight).sharded) - set(layouts[i].sharded)
            is_product = weight in hints.weights and other not in hints.weights
            if is_product and not gathered.isdisjoint(hints.batch_axes):
                partner = scope.get(other, layouts[1 - i], op.tag)
                pair = scope.get_just_in_time(weight, layouts[i], op.tag, partner)
                return list(pair[::-1] if i else pair)
    return _get_all(scope, op, layouts)


def _effect(scope: Scope, op: Op) -> None:
    """An effect happens once, on one device, with whole operands."""
    if op.params.get("ordered") or getattr(op.params.get("effect"), "ordered", False):
        message = f"An ordered {op.name} can't run on several devices. Pass ordered=False."
        raise JaxpipeError(located(message, op.tag.where))
    sizes = scope.context.sizes
    axes = tuple(axis for axis in sizes if sizes[axis] > 1 and axis != scope.barred(op.tag))
    inputs = _get_all(scope, op, _whole(scope, op, op.inputs))
    layouts = [layout.with_partial(axes) for layout in _whole(scope, op, op.outputs)]
    _add(scope, lowering.on_one_device(op, axes) if axes else op, inputs, layouts)


def _constraint(scope: Scope, op: Op) -> None:
    [value], [pinned] = op.inputs, op.outputs
    scope.alias(pinned, value, scope.get(value, scope.hint(pinned, op.tag), op.tag), op.tag)


def _barrier(scope: Scope, op: Op) -> None:
    layouts = [scope.settled(value, op.tag) for value in op.inputs]
    _add(scope, op, _get_all(scope, op, layouts), layouts)


def _result(scope: Scope, op: Op) -> None:
    """Partial sums are accumulated as they are, and reduced once, after the loop."""
    layout = _stackable(scope, op.inputs[0], op.outputs[0], op.tag)
    if not op.params["linear"]:
        layout = layout.with_partial(())
    _add(scope, op, _get_all(scope, op, [layout]), [layout])


def _stackable(scope: Scope, value: Value, like: Value, tag: Tag) -> Layout:
    """The layout in which to keep `value`: partial where it is, unless the hint shards it there."""
    layout = scope.layout(value)
    if not layout.partial:
        return layout
    hint = scope.hint(like, tag)
    kept = set(layout.partial) - set(hint.sharded) if layout.combine == "sum" else ()
    return hint.with_partial(kept)


def _shard_map(scope: Scope, op: Op) -> None:
    barred, stage = scope.barred(op.tag), scope.stage(op.tag)
    operands, results = manual.layouts(op, scope.context.sizes)
    inputs = _get_all(scope, op, [layout.on(stage) for layout in operands])
    body = manual.local_body(op.body, barred)
    local = replace(op, run=evaluate.call, params={}, bodies=(body,))
    _add(scope, local, inputs, [layout.on(stage) for layout in results])


def _pieces(scope: Scope, stack: Value) -> tuple[Layout, list[Layout]]:
    """The layouts of a stack of layers that is sharded over the ranks, and of each rank's piece."""
    axis = scope.context.pipe_axis
    assert axis is not None
    rest = scope.context.hints.layout(stack).without(axis).dims[1:]
    ranks = range(scope.context.sizes[axis])
    return Layout(((axis,), *rest)), [Layout(((), *rest), stage=rank) for rank in ranks]


def _deal(scope: Scope, op: Op) -> None:
    stack, pieces = _pieces(scope, op.inputs[0])
    _add(scope, replace(op, run=lowering.same_array), _get_all(scope, op, [stack]), pieces)


def _collect(scope: Scope, op: Op) -> None:
    stack, pieces = _pieces(scope, op.outputs[0])
    partial = {axis for value in op.inputs for axis in scope.layout(value).partial}
    partial -= set(stack.sharded)
    inputs = _get_all(scope, op, [piece.with_partial(partial) for piece in pieces])
    params = {"axis": scope.context.pipe_axis, "choices": tuple(range(len(pieces)))}
    local = replace(op, name="by_rank", run=lowering.by_rank, params=params)
    _add(scope, local, inputs, [stack.with_partial(partial)])


def _enter(scope: Scope, op: Op, body: Program, layouts: Sequence[Layout]) -> Scope:
    """The scope of one of `op`'s bodies, with its ops partitioned."""
    on_stage = scope.barred(op.tag) is not None or op.name == LOOP
    inner = Scope(scope.context, body, [x.on(None) for x in layouts], on_stage, op.name == LOOP)
    _partition_ops(inner)
    return inner


def _leave(inner: Scope, layouts: Sequence[Layout]) -> Program:
    each = zip(inner.program.outputs, layouts, strict=True)
    tags = (_tag_of(inner.program, value) for value in inner.program.outputs)
    results = [inner.get(v, x.on(None), tag) for (v, x), tag in zip(each, tags, strict=True)]
    return prune(inner.finish(results))


def _stacked(layout: Layout) -> Layout:
    return replace(layout, dims=((), *layout.dims))


def _sliced(layout: Layout) -> Layout:
    return replace(layout, dims=layout.dims[1:])


def _cond(scope: Scope, op: Op) -> None:
    operands = [scope.settled(value, op.tag) for value in op.inputs]
    results = [scope.hint(value, op.tag) for value in op.outputs]
    bodies = tuple(_leave(_enter(scope, op, body, operands[1:]), results) for body in op.bodies)
    _add(scope, replace(op, bodies=bodies), _get_all(scope, op, operands), results)


def _while(scope: Scope, op: Op) -> None:
    carries = [scope.hint(value, op.tag) for value in scan_parts(op, op.body.inputs)[1]]
    operands = [*(scope.settled(v, op.tag) for v in scan_parts(op, op.inputs)[0]), *carries]
    test, step = (_enter(scope, op, body, operands) for body in op.bodies)
    bodies = _leave(test, [Layout.replicated(0)]), _leave(step, carries)
    _add(scope, replace(op, bodies=bodies), _get_all(scope, op, operands), carries)


def _scan(scope: Scope, op: Op) -> None:
    consts, _, stacked = scan_parts(op, [scope.settled(value, op.tag) for value in op.inputs])
    slices = [_sliced(layout) for layout in stacked]
    carried = scan_parts(op, op.body.inputs)[1]
    carries = [scope.hint(value, op.tag) for value in carried]
    inner = _enter(scope, op, op.body, [*consts, *carries, *slices])

    # A carry that only sums partial terms stays partial, and is reduced after the scan.
    ends = zip(carried, op.body.outputs, carries, strict=False)
    summed = [_summed(inner, start, end, layout) for start, end, layout in ends]
    if summed != carries:
        carries = summed
        inner = _enter(scope, op, op.body, [*consts, *carries, *slices])

    ys = [_stackable(inner, y, y, Tag()) for y in op.body.outputs[len(carries) :]]
    local = replace(op, bodies=(_leave(inner, [*carries, *ys]),))
    inputs = _get_all(scope, op, [*consts, *carries, *map(_stacked, slices)])
    _add(scope, local, inputs, [*carries, *(_stacked(y).on(scope.stage(op.tag)) for y in ys)])


def _summed(inner: Scope, start: Value, end: Value, layout: Layout) -> Layout:
    """The layout for a carry, which is `layout` unless it is an accumulator."""
    body, value, partial = inner.program, start, set[str]()
    while len(readers := body.consumers[value]) == 1 and readers[0].name in ("add", "add_any"):
        partial.update(axis for term in readers[0].inputs for axis in inner.layout(term).partial)
        value = readers[0].outputs[0]
    return (
        layout if readers or value is not end else layout.with_partial(partial - {*layout.sharded})
    )


def _loop(scope: Scope, op: Op) -> None:
    """Weights go to the rank that reads them, and the batch is resharded once, before the loop."""
    pipe_axis, body = scope.context.pipe_axis, op.body
    operands, slices = _whole(scope, op, op.inputs[:2]), []
    for i, (inner, outer) in enumerate(loops.operands(op).items()):
        if i < op.params["whole"]:
            ranks = {reader.tag.rank for reader in body.consumers[inner]}
            layout = scope.settled(outer, op.tag).without(pipe_axis)
            slices.append(layout)
            operands.append(layout.on(ranks.pop() if len(ranks) == 1 else None))
        else:
            slices.append(scope.context.hints.layout(inner).without(pipe_axis))
            operands.append(_stacked(slices[-1]))

    linear = dict(zip(loops.result_ops(op), op.params["kinds"], strict=True))
    marked = [
        replace(x, params={"linear": linear[x] not in ("max", "min")}) if x in linear else x
        for x in body.ops
    ]
    inside = _enter(scope, op, body.with_ops(marked), slices)
    layouts = [inside.layout(value) for value in body.outputs]
    results = [
        (_stacked(layout) if kind == "stack" else layout).on(result.tag.rank)
        for layout, (result, kind) in zip(layouts, linear.items(), strict=True)
    ]
    local = replace(op, bodies=(_leave(inside, layouts),))
    _add(scope, local, _get_all(scope, op, operands), results)


_SPECIAL: dict[str, Callable[[Scope, Op], None]] = {
    LOOP: _loop,
    "collect": _collect,
    "cond": _cond,
    "deal": _deal,
    "optimization_barrier": _barrier,
    "result": _result,
    "scan": _scan,
    "shard_map": _shard_map,
    "sharding_constraint": _constraint,
    "while": _while,
}
