"""Rewrites each op for one device's parts, and reshards its operands to the layouts it needs.

Take `x @ w`, with `x` [8, 64] split as P(None, "model") and `w` [64, 16] as P("model") over 4
devices. It becomes a product of [8, 16] and [16, 16], whose result is a partial sum. That stays
partial through linear ops, and gets its `psum` before the first reader that needs the total.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from jaxpipe.errors import JaxpipeError
from jaxpipe.ir.layout import Layout
from jaxpipe.ir.loop import Loop, Pipeline, Result
from jaxpipe.ir.ops import (
    Barrier,
    Cond,
    Constraint,
    JoinStack,
    Rolled,
    Scan,
    ShardMap,
    SplitStack,
    While,
    XlaCall,
)
from jaxpipe.ir.partitioned import Partitioned
from jaxpipe.ir.program import Op, Program, Tag, Value
from jaxpipe.ir.reductions import Reduction
from jaxpipe.ir.rewrite import prune
from jaxpipe.ir.sub_axes import are_whole, coarsened_layout, refined_layout, whole_axes
from jaxpipe.ir.traits import Trait
from jaxpipe.partitioner.custom import as_shard_map
from jaxpipe.partitioner.experts import Experts
from jaxpipe.partitioner.linearity import exact_groups
from jaxpipe.partitioner.manual import ManualCall, manual_layouts
from jaxpipe.partitioner.reshaping import partition_reshape
from jaxpipe.partitioner.scope import Context, Scope
from jaxpipe.sharding.halos import Splice, add_exchange
from jaxpipe.sharding.ops import ByRank, Guarded, Local, ToRanks
from jaxpipe.sharding.rules import rule_for
from jaxpipe.sharding.solver import Array, solve


def localize(
    context: Context,
    program: Program,
    inputs: Sequence[Layout],
    outputs: Sequence[Layout | int | None],
) -> tuple[Program, list[Layout]]:
    """One device's program, and the layouts of its outputs.

    An entry of `outputs` is a layout, or just a rank; None is the whole mesh.
    """
    scope = Scope(context, program, [refined_layout(x, context.sizes) for x in inputs])
    _partition_ops(scope, is_step=True)
    layouts, results = [], []
    for value, wanted in zip(program.outputs, outputs, strict=True):
        tag = program.tag_of(value)
        if not isinstance(wanted, Layout):
            wanted = coarsened_layout(scope.settled(value, replace(tag, rank=wanted)))
        layouts.append(wanted)
        results.append(scope.get(value, refined_layout(wanted, context.sizes), tag))
    return prune(scope.finish(results)), layouts


def localize_body(context: Context, loop: Loop) -> Program:
    """One device's form of the body of `loop`, with its inputs in their inferred layouts."""
    inputs = [_in_loop(context, loop, value) for value in loop.body.inputs]
    scope = _enter_loop(context, loop, loop.body, inputs)
    return _leave(scope, list(map(scope.layout, loop.body.outputs)))


def _partition_ops(scope: Scope, is_step: bool = False) -> None:
    """Adds the local form of each op. A body's outputs may stay partial, but not the step's."""
    outputs, experts = set(scope.program.outputs), Experts(scope)
    for op in scope.program.ops:
        if rule := _BY_CLASS.get(type(op)):
            rule(scope, op)
        elif op.effect:
            _effect(scope, op)
        elif not (experts.partition(op) or partition_reshape(scope, op)):
            _primitive(scope, op, outputs, is_step)
        for value in op.outputs:
            is_chosen = value in scope.context.inferred.chosen and not isinstance(op, Result)
            if is_chosen and not scope.layout(value).partial:
                _to_inferred_layout(scope, value, op.tag)
            scope.hand_off(value, op.tag)
            layout = scope.layout(value)
            if layout.partial and not (layout.combine == "sum" and scope.may_stay_partial(value)):
                _to_inferred_layout(scope, value, op.tag)


def _to_inferred_layout(scope: Scope, value: Value, tag: Tag) -> None:
    """Reshards `value`, a result of an op with `tag`, once for all its readers."""
    target, rank = scope.context.inferred.layout(value), scope.layout(value).rank
    if rank is not None or (scope.on_one_rank and not scope.spans(tag)):
        target = target.without(scope.context.pipe_axis).on(rank)
    scope.alias(value, value, scope.get(value, target, tag), tag)


def _add(scope: Scope, op: Op, inputs: Sequence[Value], layouts: Sequence[Layout]) -> None:
    """Adds `op` on the local `inputs`. Its results have `layouts`."""
    outputs = [scope.local(value, x) for value, x in zip(op.outputs, layouts, strict=True)]
    scope.builder.add(op.rewired(inputs, outputs, op.tag))
    scope.own.update(zip(op.outputs, outputs, strict=True))


def _replicated(scope: Scope, op: Op, values: Sequence[Value]) -> list[Layout]:
    return [Layout.replicated(value.ndim, scope.rank(op.tag)) for value in values]


def _get_all(scope: Scope, op: Op, layouts: Sequence[Layout]) -> list[Value]:
    return [scope.get(v, layout, op.tag) for v, layout in zip(op.inputs, layouts, strict=True)]


def _primitive(scope: Scope, op: Op, outputs: set[Value], is_step: bool) -> None:
    """An op is split as the solver says. Without a rule, it runs on replicated operands."""
    context, rank = scope.context, scope.rank(op.tag)
    seen = [scope.as_seen_from(scope.seen(value, op.tag), rank) for value in op.inputs]
    chosen = context.inferred.split(op)
    trivial = not (chosen or any(layout.partial or layout.sharded for layout in seen))
    trivial &= not any(value in context.inferred.dims for value in op.outputs)
    if trivial or (rule := rule_for(op)) is None:
        if any(layout.sharded for layout in seen):
            context.unruled.setdefault(op.name, op)
        inputs = _get_all(scope, op, _replicated(scope, op, op.inputs))
        return _add(scope, op, inputs, _replicated(scope, op, op.outputs))

    may_defer = all(map(scope.may_stay_partial, op.outputs))
    may_defer &= not (is_step and outputs.intersection(op.outputs))
    if any(layout.partial for layout in seen):
        rule = replace(rule, linear=exact_groups(rule, op, scope.program, context.gradient_terms))
    choose = partial(
        solve,
        rule,
        operands=tuple(scope.operand(value, op.tag) for value in op.inputs),
        results=tuple(Array(v.shape, v.itemsize, (_goal(scope, op, v, seen),)) for v in op.outputs),
        mesh=tuple(context.sizes.items()),
        excluded=scope.excluded_axis(op.tag),
        may_defer=may_defer,
        is_product=op.is_expensive,
        chosen=None if chosen is None else tuple(chosen.items()),
    )
    split, targets, results = choose(tuple(rule.lengths(op).items()))
    if isinstance(op, Splice) and not are_whole(split.get(op.dim, ())):
        split, targets, results = choose(tuple((rule.lengths(op) | {op.dim: 1}).items()))
    inputs = _operands(scope, op, [layout.on(rank) for layout in targets])
    if isinstance(op, Splice) and op.dim in split:
        made = scope.own[op.outputs[0]] = scope.local(op.outputs[0], results[0].on(rank))
        local, guarded = op.rewired(inputs, [made], op.tag), bool(scope.excluded_axis(op.tag))
        axes = whole_axes(split[op.dim])
        return add_exchange(scope.builder, local, axes, context.links.sizes, guarded)
    if split and rule.local:
        op = Local.of(op, split, rule.local)
    _add(scope, op, inputs, [layout.on(rank) for layout in results])


def _goal(scope: Scope, op: Op, result: Value, seen: Sequence[Layout]) -> Layout:
    """The layout that `result` should end up in, if the operands of `op` have the layouts `seen`.

    A gradient's terms are reduced after the loop, so widening them doesn't make that dearer.
    """
    goal = scope.inferred(result, op.tag).on(None)
    if op.name == "convert_element_type" and result in scope.context.gradient_terms:
        summed = seen[0].partial if seen[0].combine == "sum" else ()
        return goal.with_partial(set(summed).difference(goal.sharded))
    return goal


def _operands(scope: Scope, op: Op, layouts: Sequence[Layout]) -> list[Value]:
    """The local operands of `op`, in `layouts`.

    A weight that is sharded over the batch's axes (FSDP) is gathered anew for each product, so that
    few are held at a time.
    """
    inferred = scope.context.inferred
    if len(op.inputs) == 2 and op.is_expensive:
        for i, (weight, other) in enumerate([op.inputs, op.inputs[::-1]]):
            gathered = set(scope.layout(weight).sharded) - set(layouts[i].sharded)
            is_product = weight in inferred.weights and other not in inferred.weights
            if is_product and not gathered.isdisjoint(inferred.fsdp_axes):
                partner = scope.get(other, layouts[1 - i], op.tag)
                pair = scope.get_just_in_time(weight, layouts[i], op.tag, partner)
                return list(pair[::-1] if i else pair)
    return _get_all(scope, op, layouts)


def _effect(scope: Scope, op: Op) -> None:
    """An effect happens once, on one device, with replicated operands."""
    if op.params.get("ordered") or getattr(op.params.get("effect"), "ordered", False):
        message = f"An ordered {op.name} can't run on several devices. Pass ordered=False."
        raise JaxpipeError(message, where=op.tag.where)
    sizes = scope.context.sizes
    axes = tuple(axis for axis in sizes if sizes[axis] > 1 and axis != scope.excluded_axis(op.tag))
    inputs = _get_all(scope, op, _replicated(scope, op, op.inputs))
    layouts = [layout.with_partial(axes) for layout in _replicated(scope, op, op.outputs)]
    _add(scope, Guarded.around(op, whole_axes(axes), [0]) if axes else op, inputs, layouts)


def _constraint(scope: Scope, op: Constraint) -> None:
    [value], [pinned] = op.inputs, op.outputs
    scope.alias(pinned, value, scope.get(value, scope.inferred(pinned, op.tag), op.tag), op.tag)


def _barrier(scope: Scope, op: Barrier) -> None:
    layouts = [scope.settled(value, op.tag) for value in op.inputs]
    _add(scope, op, _get_all(scope, op, layouts), layouts)


def _result(scope: Scope, op: Result) -> None:
    """Partial sums are accumulated as they are, and reduced once, after the loop."""
    layout = _stackable(scope, op.inputs[0], op.outputs[0], op.tag)
    if op.outputs[0] in scope.context.inferred.chosen and not layout.partial:
        layout = scope.inferred(op.outputs[0], op.tag)
    if not op.linear:
        layout = layout.with_partial(())
    _add(scope, op, _get_all(scope, op, [layout]), [layout])


def _stackable(scope: Scope, value: Value, like: Value, tag: Tag) -> Layout:
    """The layout in which to accumulate or stack `value`.

    A partial sum stays partial, except on the axes that shard the inferred layout of `like`.
    """
    layout = scope.seen(value, tag)
    if not layout.partial:
        return layout
    inferred = scope.inferred(like, tag)
    kept = set(layout.partial) - set(inferred.sharded) if layout.combine == "sum" else ()
    return inferred.with_partial(kept)


def _unused_inside(scope: Scope, op: Op) -> str | None:
    """The pipe axis, if the bodies of `op` must leave it alone.

    In a spanning chunk, only a scan may use it. Whether any other body runs can depend on data.
    """
    is_confined = scope.spans(op.tag) and not isinstance(op, Scan)
    return scope.context.pipe_axis if is_confined else scope.excluded_axis(op.tag)


def _shard_map(scope: Scope, op: ShardMap) -> None:
    rank = scope.rank(op.tag)
    operands, results = (
        [refined_layout(layout, scope.context.sizes) for layout in layouts]
        for layouts in manual_layouts(op, scope.context.links.sizes)
    )
    inputs = _get_all(scope, op, [layout.on(rank) for layout in operands])
    local = ManualCall.of(op, _unused_inside(scope, op))
    _add(scope, local, inputs, [layout.on(rank) for layout in results])


def _partitioned(scope: Scope, op: Partitioned) -> None:
    if manual := as_shard_map(scope, op, _unused_inside(scope, op)):
        return _shard_map(scope, manual)
    return _branches(scope, op.without_rule())


def _pieces(scope: Scope, stack: Value) -> tuple[Layout, list[Layout]]:
    """The layouts of a stack of layers that is sharded over the ranks, and of each rank's piece."""
    axis = scope.context.pipe_axis
    assert axis is not None
    rest = scope.context.inferred.layout(stack).without(axis).dims[1:]
    ranks = range(scope.context.sizes[axis])
    return Layout(((axis,), *rest)), [Layout(((), *rest), rank=rank) for rank in ranks]


def _split_stack(scope: Scope, op: SplitStack) -> None:
    stack, pieces = _pieces(scope, op.inputs[0])
    _add(scope, ToRanks(op.inputs, op.outputs, op.tag), _get_all(scope, op, [stack]), pieces)


def _join_stack(scope: Scope, op: JoinStack) -> None:
    stack, pieces = _pieces(scope, op.outputs[0])
    pending = {axis for value in op.inputs for axis in scope.layout(value).partial}
    pending -= set(stack.sharded)
    inputs = _get_all(scope, op, [piece.with_partial(pending) for piece in pieces])
    [axis], choices = stack.dims[0], tuple(range(len(pieces)))
    local = ByRank(op.inputs, op.outputs, op.tag, pipe_axis=axis, choices=choices)
    _add(scope, local, inputs, [stack.with_partial(pending)])


def _enter(scope: Scope, op: Op, body: Program, layouts: Sequence[Layout]) -> Scope:
    """The scope of one of `op`'s bodies, with its ops partitioned."""
    on_one_rank = _unused_inside(scope, op) is not None
    all_span = scope.spans(op.tag) and not on_one_rank
    inputs = [layout.on(None) for layout in layouts]
    inner = Scope(scope.context, body, inputs, on_one_rank or all_span, all_span=all_span)
    _partition_ops(inner)
    return inner


def _enter_loop(context: Context, loop: Loop, body: Program, layouts: Sequence[Layout]) -> Scope:
    """Likewise for a `body` of `loop`."""
    inner = Scope(context, body, [x.on(None) for x in layouts], on_one_rank=True, loop=loop)
    _partition_ops(inner)
    return inner


def _confined(scope: Scope, op: Op, layouts: Iterable[Layout]) -> list[Layout]:
    """`layouts`, as the bodies of a `cond`, a call or a `while` can have them."""
    axis = _unused_inside(scope, op) if scope.spans(op.tag) else None
    return [layout.without(axis) for layout in layouts]


def _leave(inner: Scope, layouts: Sequence[Layout]) -> Program:
    """The finished body of the scope `inner`, with its outputs in `layouts`."""
    each = zip(inner.program.outputs, layouts, strict=True)
    tags = map(inner.program.tag_of, inner.program.outputs)
    results = [inner.get(v, x.on(None), tag) for (v, x), tag in zip(each, tags, strict=True)]
    return prune(inner.finish(results))


def _stacked(layout: Layout) -> Layout:
    return replace(layout, dims=((), *layout.dims))


def _sliced(layout: Layout) -> Layout:
    return replace(layout, dims=layout.dims[1:])


def _branches(scope: Scope, op: Cond | XlaCall | Partitioned) -> None:
    """A call is a `cond` with one branch and no index."""
    operands = _confined(scope, op, (scope.settled(value, op.tag) for value in op.inputs))
    passed = operands[1:] if isinstance(op, Cond) else operands
    results = _confined(scope, op, (scope.inferred(value, op.tag) for value in op.outputs))
    bodies = tuple(_leave(_enter(scope, op, body, passed), results) for body in op.bodies)
    _add(scope, replace(op, bodies=bodies), _get_all(scope, op, operands), results)


def _while(scope: Scope, op: While) -> None:
    consts, carried = op.parts(op.inputs).consts, op.parts(op.body.inputs).carries
    carries = _confined(scope, op, (scope.inferred(value, op.tag) for value in carried))
    entering = (scope.entering(*pair, op.tag) for pair in zip(consts, op.body.inputs, strict=False))
    operands = [*_confined(scope, op, entering), *carries]
    test, step = (_enter(scope, op, body, operands) for body in op.bodies)
    bodies = _leave(test, [Layout.replicated(0)]), _leave(step, carries)
    _add(scope, replace(op, bodies=bodies), _get_all(scope, op, operands), carries)


def _scan(scope: Scope, op: Scan) -> None:
    pairs = zip(op.inputs, op.body.inputs, strict=True)
    consts, _, stacked = op.parts([scope.entering(*pair, op.tag) for pair in pairs])
    slices = [_sliced(layout) for layout in stacked]
    carries = [scope.inferred(value, op.tag) for value in op.parts(op.body.inputs).carries]
    given = [layout.on(None) for layout in (*consts, *carries, *slices)]
    goals = [_chosen_layer(scope, stack, op.tag) for stack in op.outputs[op.carries :]]
    key = scope.context, scope.excluded_axis(op.tag), op.consts, op.carries, *given, *goals
    body, ends = op.body.once(key, partial(_scan_body, scope, op, given, goals))
    ends = [layout.on(scope.rank(op.tag)) for layout in ends]
    carries, ys = ends[: op.carries], ends[op.carries :]
    inputs = _get_all(scope, op, [*consts, *carries, *map(_stacked, slices)])
    _add(scope, replace(op, bodies=(body,)), inputs, [*carries, *map(_stacked, ys)])


def _chosen_layer(scope: Scope, stack: Value, tag: Tag) -> Layout | None:
    """The layout of each layer of `stack`, if one was chosen for the stack."""
    is_chosen = stack in scope.context.inferred.chosen
    return _sliced(scope.inferred(stack, tag)).on(None) if is_chosen else None


def _scan_body(
    scope: Scope, op: Scan, given: Sequence[Layout], goals: Sequence[Layout | None]
) -> tuple[Program, list[Layout]]:
    """The local body for inputs in the `given` layouts, and the layouts of its outputs.

    A layer of a stack leaves in its goal if the body has that form of it anyway.
    """
    consts, carries, slices = op.parts(given)
    inner = _enter(scope, op, op.body, given)

    # A carry that only sums partial terms stays partial, and is reduced after the scan.
    ends = zip(op.parts(op.body.inputs).carries, op.body.outputs, carries, strict=False)
    summed = [_summed(inner, start, end, layout) for start, end, layout in ends]
    if summed != carries:
        inner = _enter(scope, op, op.body, [*consts, *summed, *slices])

    layouts = list(summed)
    for y, goal in zip(op.body.outputs[op.carries :], goals, strict=True):
        is_at_hand = goal and any(form.layout == goal for form in inner.forms(y, Tag()))
        layouts.append(goal if goal and is_at_hand else _stackable(inner, y, y, Tag()))
    return _leave(inner, layouts), layouts


def _summed(inner: Scope, start: Value, end: Value, layout: Layout) -> Layout:
    """The layout for the carry that enters a scan's body as `start` and leaves it as `end`.

    If the body only adds terms to the carry, that is `layout` made partial where the terms are.
    Otherwise it is `layout` itself.
    """
    body, value, axes = inner.program, start, set[str]()
    while len(readers := body.consumers[value]) == 1 and readers[0].has(Trait.ADDS):
        axes.update(axis for term in readers[0].inputs for axis in inner.layout(term).partial)
        value = readers[0].outputs[0]
    return layout if readers or value is not end else layout.with_partial(axes - {*layout.sharded})


def _in_loop(context: Context, loop: Loop, value: Value) -> Layout:
    """The inferred layout of an input of a loop's body. Only spanning chunks can read it split."""
    layout = context.inferred.layout(value)
    spans = all(reader.tag.chunk in loop.spanning for reader in loop.body.consumers[value])
    return layout if spans and loop.spans else layout.without(context.pipe_axis)


def _loop(scope: Scope, op: Loop) -> None:
    """Weights go to the rank that reads them, and the batch is resharded once, before the loop."""
    pipe_axis, body = scope.context.pipe_axis, op.body
    operands, slices = _replicated(scope, op, [op.seed, op.coefficients]), []
    for i, (inner, outer) in enumerate(op.operands.items()):
        if i < op.shared:
            ranks = {reader.tag.rank for reader in body.consumers[inner]}
            layout = _in_loop(scope.context, op, inner)
            if pipe_axis not in layout.sharded:
                layout = scope.entering(outer, inner, op.tag).without(pipe_axis)
            slices.append(layout)
            operands.append(layout.on(ranks.pop() if len(ranks) == 1 else None))
        else:
            slices.append(_in_loop(scope.context, op, inner))
            operands.append(_stacked(slices[-1]))

    reductions = dict(zip(op.results, op.reductions, strict=True))
    marked = body.replacing(Result, lambda x: replace(x, linear=not reductions[x].is_extreme))
    inside = _enter_loop(scope.context, op, marked, slices)
    layouts = [inside.layout(value) for value in body.outputs]
    results = [
        (_stacked(layout) if reduction is Reduction.STACK else layout).on(result.tag.rank)
        for layout, (result, reduction) in zip(layouts, reductions.items(), strict=True)
    ]
    local = replace(op, bodies=(_leave(inside, layouts),))
    _add(scope, local, _get_all(scope, op, operands), results)


_BY_CLASS: dict[type[Op], Callable[[Scope, Any], None]] = {
    Barrier: _barrier,
    XlaCall: _branches,
    Cond: _branches,
    Constraint: _constraint,
    JoinStack: _join_stack,
    Loop: _loop,
    Partitioned: _partitioned,
    Pipeline: _loop,
    Result: _result,
    Rolled: _scan,
    Scan: _scan,
    ShardMap: _shard_map,
    SplitStack: _split_stack,
    While: _while,
}
"""How to partition the ops that have no sharding rule, because they are more than a primitive."""
