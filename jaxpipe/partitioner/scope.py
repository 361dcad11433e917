"""Collects one device's ops for a program, and keeps track of each value's reshards.

A *form* of a value is one device's part of it in some layout. A value has the form in which its op
made it, and gains others as it is resharded, which later ops can use too.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from jaxpipe.ir.layout import Layout, Sizes
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import JustInTime
from jaxpipe.ir.program import Op, Program, Tag, Value
from jaxpipe.ir.rewrite import Builder
from jaxpipe.partitioner.hand_offs import travelling_layout
from jaxpipe.partitioner.inferred import Inferred
from jaxpipe.sharding.ops import FromRank, Reshard, Send
from jaxpipe.sharding.reshards import plan
from jaxpipe.sharding.solver import Array, reshard_bytes
from jaxpipe.target.links import Links


@dataclass(frozen=True, eq=False)
class Context:
    """What stays the same throughout the partition pass."""

    links: Links
    pipe_axis: str | None
    inferred: Inferred
    gradient_terms: Collection[Value]
    unruled: dict[str, Op] = field(default_factory=dict)
    """Collects an op for each primitive that had no rule, and a sharded operand."""

    @property
    def sizes(self) -> Sizes:
        return self.inferred.sizes


def job_of(tag: Tag) -> Hashable:
    """The job of an op in the body of a micro-batch loop."""
    return tag.role, tag.chunk


def may_stay_partial(program: Program, value: Value, is_output: bool, in_loop: bool) -> bool:
    """Whether `value` may be left as a partial sum for its reader.

    An array with several readers may not, or each would reduce its own copy. Nor may a value that
    another job reads, if `program` is the body of a micro-batch loop.
    """
    readers = program.consumers[value]
    if in_loop and any(job_of(reader.tag) != job_of(program.tag_of(value)) for reader in readers):
        return False
    return len(readers) + is_output <= 1 or not value.ndim


def layout_of(local: Value) -> Layout:
    assert local.layout is not None
    return local.layout


class Scope:
    """The local ops for one program, and the local forms of its values.

    Args:
      context: See `Context`.
      program: The program to partition, with global shapes.
      inputs: The layout of each of its inputs.
      on_one_rank: Whether the whole program runs on one rank, as a chunk or inside an op on a rank.
      loop: The micro-batch loop whose body the program is, if it is one. A job then shares no
        reshard with another, which would take a stash. Spanning chunks may use the pipe axis.
      all_span: Whether the whole program is inside an op of a spanning chunk, and may use it too.
    """

    def __init__(
        self,
        context: Context,
        program: Program,
        inputs: Sequence[Layout],
        on_one_rank: bool = False,
        loop: Loop | None = None,
        all_span: bool = False,
    ) -> None:
        self.context, self.program = context, program
        self.on_one_rank, self.loop, self.all_span = on_one_rank, loop, all_span
        self._spanning = loop.spanning if loop else ()
        self._travelling: dict[Value, Value] = {}
        self._outputs = set(program.outputs)
        self.builder = Builder()
        self.own = {v: self.local(v, x) for v, x in zip(program.inputs, inputs, strict=True)}
        self.inputs = list(self.own.values())
        self._forms: dict[tuple[Value, Hashable], list[Value]] = {}

    def local(self, value: Value, layout: Layout) -> Value:
        """A new value for one device's part of `value`."""
        shape = layout.local_shape(value.shape, self.context.sizes)
        return Value(shape, value.dtype, value.weak, layout)

    def layout(self, value: Value) -> Layout:
        return layout_of(self.own[value])

    def seen(self, value: Value, tag: Tag) -> Layout:
        """The layout in which an op with `tag` finds `value`."""
        is_received = value in self._travelling
        return layout_of(self.forms(value, tag)[0] if is_received else self.own[value])

    def job(self, tag: Tag) -> Hashable:
        """Ops share the forms of their operands only if this is equal."""
        return job_of(tag) if self.loop else None

    def may_stay_partial(self, value: Value) -> bool:
        return may_stay_partial(self.program, value, value in self._outputs, bool(self.loop))

    def rank(self, tag: Tag) -> int | None:
        """The rank of what an op with `tag` makes. Inside a rank, layouts don't repeat it."""
        return None if self.on_one_rank else tag.rank

    def spans(self, tag: Tag) -> bool:
        """Whether an op with `tag` belongs to a spanning chunk."""
        return self.all_span or tag.chunk in self._spanning

    def excluded_axis(self, tag: Tag) -> str | None:
        """The pipe axis, if an op with `tag` runs on only one rank of it."""
        on_one_rank = self.on_one_rank or tag.rank is not None
        return self.context.pipe_axis if on_one_rank and not self.spans(tag) else None

    def forms(self, value: Value, tag: Tag) -> list[Value]:
        """The forms of `value` that an op with `tag` may use, its own first."""
        key = value, self.job(tag)
        if key not in self._forms:
            is_received = value in self._travelling and self._crosses(value, tag)
            self._forms[key] = [self._receive(value, tag) if is_received else self.own[value]]
        return self._forms[key]

    def hand_off(self, value: Value, tag: Tag) -> None:
        """Makes the form in which other chunks get `value`, the result of an op with `tag`."""
        axis, loop = self.context.pipe_axis, self.loop
        if not (axis and loop and any(loop.placement)):
            return
        if any(self._crosses(value, reader.tag) for reader in self.program.consumers[value]):
            layout = self.layout(value)
            layout = self.context.inferred.layout(value) if layout.partial else layout
            layout = travelling_layout(
                value, layout.without(axis), self.context.links, axis, self.context.sizes
            )
            self._travelling[value] = self.get(value, layout, tag)

    def _crosses(self, value: Value, reader: Tag) -> bool:
        """Whether `value` is handed off to an op with the tag `reader`."""
        writer = self.program.producers[value].tag
        return writer.chunk != reader.chunk and not (self.spans(writer) and self.spans(reader))

    def _receive(self, value: Value, tag: Tag) -> Value:
        """`value`, from another chunk. A spanning chunk finds it on its neighbour's rank."""
        form, axis = self._travelling[value], self.context.pipe_axis
        if not self.spans(tag):
            return [form, *self._reshard(value, form, self.layout(value).without(axis), tag)][-1]
        assert axis is not None and self.loop is not None and tag.chunk is not None
        terms = self.local(value, layout_of(form).with_partial([axis]))
        rank = self.loop.placement[tag.chunk]
        self.builder.add(FromRank((form,), (terms,), tag, pipe_axis=axis, rank=rank))
        return self._reshard(value, terms, self.inferred(value, tag), tag)[-1]

    def as_seen_from(self, layout: Layout, rank: int | None) -> Layout:
        """`layout` as an op on `rank` sees it, which is without a rank.

        To the whole mesh (None), a rank's value is a partial sum to which the other ranks add
        nothing.
        """
        if layout.rank is None or rank is not None:
            return layout.on(None)
        assert self.context.pipe_axis is not None
        return layout.on(None).with_partial((*layout.partial, self.context.pipe_axis))

    def operand(self, value: Value, tag: Tag) -> Array:
        """`value` as the solver sees it."""
        rank = self.rank(tag)
        layouts = (self.as_seen_from(layout_of(form), rank) for form in self.forms(value, tag))
        return Array(value.shape, value.itemsize, tuple(layouts))

    def settled(self, value: Value, tag: Tag) -> Layout:
        """The layout nearest to the one that `value` has, in which an op can read it as it is."""
        layout = self.seen(value, tag)
        if self.on_one_rank and not layout.partial:
            return layout
        layout = self.context.inferred.layout(value) if layout.partial else layout
        return layout.without(self.excluded_axis(tag)).on(self.rank(tag))

    def inferred(self, value: Value, tag: Tag) -> Layout:
        """The layout that propagation chose for `value`, as an op with `tag` can have it."""
        return (
            self.context.inferred.layout(value).without(self.excluded_axis(tag)).on(self.rank(tag))
        )

    def entering(self, operand: Value, inner: Value, tag: Tag) -> Layout:
        """The layout in which a loop or a scan with `tag` takes `operand`, as its body's `inner`.

        That is the one that it has, unless a reshard in the body can be made once in its place.
        """
        layout, inferred = self.settled(operand, tag), self.context.inferred
        goal = self.inferred(inner, tag)
        resting = any(x in inferred.at_rest and x not in goal.sharded for x in layout.sharded)
        if not resting and inner not in inferred.chosen:
            return layout
        return replace(goal, dims=((),) * (operand.ndim - inner.ndim) + goal.dims)

    def get(self, value: Value, target: Layout, tag: Tag) -> Value:
        """`value` in the layout `target`, from the form that is cheapest to get there."""
        forms = self.forms(value, tag)
        if len(forms) == 1 and layout_of(forms[0]) in (target, target.on(None)):
            return forms[0]
        array = Array(value.shape, 1, ())

        def price(form: Value) -> tuple[float, bool]:
            layout = layout_of(form)
            seen = self.as_seen_from(layout, target.rank)
            sent = reshard_bytes(array, seen, target.on(None), self.context.sizes)
            sent += form.size * (target.rank is not None and layout.rank not in (None, target.rank))
            return sent, layout.on(None) != target.on(None)

        forms += self._reshard(value, min(forms, key=price), target, tag)
        return min(forms, key=lambda form: layout_of(form) not in (target, target.on(None)))

    def get_just_in_time(
        self, value: Value, target: Layout, tag: Tag, partner: Value
    ) -> tuple[Value, Value]:
        """Like `get`, but not shared, and not started before the local `partner` is there.

        It also returns `partner`, in the form that must be used for that order to hold.
        """
        held, partner = self.builder.add(JustInTime.on([self.forms(value, tag)[0], partner], tag))
        return self._reshard(value, held, target, tag)[-1], partner

    def alias(self, new: Value, old: Value, form: Value, tag: Tag) -> None:
        """Makes `new` the same as `old`, with `form` as its own form."""
        others = [other for other in self.forms(old, tag) if not layout_of(other).partial]
        self.own[new] = form
        self._forms[new, self.job(tag)] = [form, *(x for x in others if x is not form)]

    def finish(self, outputs: Sequence[Value]) -> Program:
        return _with_sums_scattered(self.builder.program(self.inputs, outputs))

    def _reshard(self, value: Value, form: Value, target: Layout, tag: Tag) -> list[Value]:
        """Adds the ops that take `form` to `target`, and returns each form on the way."""
        forms = [form]
        axis, source = self.context.pipe_axis, layout_of(form)

        def add(make: Callable[..., Op], layout: Layout, rank: int | None) -> None:
            placed = tag if self.on_one_rank else replace(tag, rank=rank)
            forms.extend(self.builder.add(make((forms[-1],), (self.local(value, layout),), placed)))

        if axis and source.rank is not None and target.rank is None:
            from_rank = partial(FromRank, pipe_axis=axis, rank=source.rank)
            source = self.as_seen_from(source, None)
            add(from_rank, source, None)
        rank = source.rank
        for move in plan(value.shape, source.on(None), target.on(None), self.context.sizes):
            add(partial(Reshard.of, [move]), move.layout.on(rank), rank)
        if axis and rank is not None and target.rank is not None and rank != target.rank:
            add(partial(Send, axes=(axis,), source=rank, target=target.rank), target, None)
        return forms[1:]


def _with_sums_scattered(program: Program) -> Program:
    """Makes a reduce-scatter of each all-reduce whose devices keep only their own parts."""
    ops: dict[Op, Op] = {op: op for op in program.ops}
    for total in program.find(Reshard):
        [value], [summed] = total.outputs, total.moves
        readers = program.consumers[value]
        if summed.kind != "psum" or len(readers) != 1 or value in program.outputs:
            continue
        [part] = readers
        if isinstance(part, Reshard) and part.name == "local_slice" and _job(part) == _job(total):
            [sliced] = part.moves
            if sliced.axes == summed.axes:
                move = replace(sliced, kind="psum_scatter", source=summed.source)
                moves = [replace(move, sent=summed.sent / 2)]
                ops[part] = Reshard.of(moves, total.inputs, part.outputs, part.tag)
                del ops[total]
    return program.with_ops(list(ops.values()))


def _job(op: Op) -> object:
    return op.tag.role, op.tag.chunk, op.tag.rank
