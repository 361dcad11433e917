"""A partitioned program in the making: which forms of each value exist, and getting others."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxpipe.ir.layout import Layout, Sizes
from jaxpipe.ir.program import Op, Program, Tag, Value
from jaxpipe.ir.rewrite import Builder
from jaxpipe.ir.trace import barrier
from jaxpipe.sharding import lowering, reshards
from jaxpipe.sharding.propagate import Hints
from jaxpipe.sharding.solver import Array, reshard_bytes


@dataclass(frozen=True)
class Context:
    """What stays the same throughout the partition pass."""

    sizes: Sizes
    pipe_axis: str | None
    hints: Hints
    unruled: dict[str, Op]
    """Collects an op for each primitive that had no rule, and a sharded operand."""


def layout_of(local: Value) -> Layout:
    assert local.layout is not None
    return local.layout


class Scope:
    """The local ops for one program, and the local forms of its values.

    Args:
      context: See `Context`.
      program: With global shapes.
      inputs: The layout of each of its inputs.
      on_stage: Whether the whole program runs on one rank, as a chunk or inside an op on a rank.
      has_jobs: Whether the program is a micro-batch loop's body. A job then shares no reshard
        with another, which would take a stash.
    """

    def __init__(
        self,
        context: Context,
        program: Program,
        inputs: Sequence[Layout],
        on_stage: bool = False,
        has_jobs: bool = False,
    ) -> None:
        self.context, self.program = context, program
        self.on_stage, self.has_jobs = on_stage, has_jobs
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

    def job(self, tag: Tag) -> Hashable:
        return (tag.role, tag.chunk) if self.has_jobs else None

    def stage(self, tag: Tag) -> int | None:
        """The stage of what an op with `tag` makes. Inside a stage, layouts don't repeat it."""
        return None if self.on_stage else tag.rank

    def barred(self, tag: Tag) -> str | None:
        """The pipe axis, if an op with `tag` runs on only one rank of it."""
        return self.context.pipe_axis if self.on_stage or tag.rank is not None else None

    def forms(self, value: Value, tag: Tag) -> list[Value]:
        """The forms of `value` that an op with `tag` may use, its own first."""
        return self._forms.setdefault((value, self.job(tag)), [self.own[value]])

    def as_seen_from(self, layout: Layout, stage: int | None) -> Layout:
        """To the whole mesh, a rank's value is a sum to which the other ranks add nothing."""
        if layout.stage is None or stage is not None:
            return layout.on(None)
        assert self.context.pipe_axis is not None
        return layout.on(None).with_partial((*layout.partial, self.context.pipe_axis))

    def operand(self, value: Value, tag: Tag) -> Array:
        stage = self.stage(tag)
        layouts = (self.as_seen_from(layout_of(form), stage) for form in self.forms(value, tag))
        return Array(value.shape, value.dtype.itemsize, tuple(layouts))

    def settled(self, value: Value, tag: Tag) -> Layout:
        """The layout nearest to the one that `value` has, in which an op can read it as it is."""
        layout = self.layout(value)
        if self.on_stage and not layout.partial:
            return layout
        layout = self.context.hints.layout(value) if layout.partial else layout
        return layout.without(self.barred(tag)).on(self.stage(tag))

    def hint(self, value: Value, tag: Tag) -> Layout:
        return self.context.hints.layout(value).without(self.barred(tag)).on(self.stage(tag))

    def get(self, value: Value, target: Layout, tag: Tag) -> Value:
        """`value` in the layout `target`, from the form that is cheapest to get there."""
        forms = self.forms(value, tag)
        if len(forms) == 1 and layout_of(forms[0]) in (target, target.on(None)):
            return forms[0]
        array = Array(value.shape, 1, ())

        def price(form: Value) -> tuple[float, bool]:
            layout = layout_of(form)
            seen = self.as_seen_from(layout, target.stage)
            sent = reshard_bytes(array, seen, target.on(None), self.context.sizes)
            sent += form.size * (
                target.stage is not None and layout.stage not in (None, target.stage)
            )
            return sent, layout.on(None) != target.on(None)

        forms += self._reshard(value, min(forms, key=price), target, tag)
        return min(forms, key=lambda form: layout_of(form) not in (target, target.on(None)))

    def get_just_in_time(
        self, value: Value, target: Layout, tag: Tag, partner: Value
    ) -> tuple[Value, Value]:
        """Like `get`, but not shared, and not started before the local `partner` is there.

        It also returns `partner`, in the form that must be used for that order to hold.
        """
        held, partner = self.builder.add(barrier([self.own[value], partner], tag))
        return self._reshard(value, held, target, tag)[-1], partner

    def alias(self, new: Value, old: Value, form: Value, tag: Tag) -> None:
        """Makes `new` the same as `old`, with `form` as its own form."""
        others = [other for other in self.forms(old, tag) if not layout_of(other).partial]
        self.own[new] = form
        self._forms[new, self.job(tag)] = [form, *(x for x in others if x is not form)]

    def finish(self, outputs: Sequence[Value]) -> Program:
        return self.builder.program(self.inputs, outputs)

    def _reshard(self, value: Value, form: Value, target: Layout, tag: Tag) -> list[Value]:
        """Adds the ops that take `form` to `target`, and returns each form on the way."""
        made: list[Value] = []
        axis, source = self.context.pipe_axis, layout_of(form)

        def add(
            name: str, run: Any, params: dict[str, Any], layout: Layout, rank: int | None
        ) -> None:
            placed = tag if self.on_stage else replace(tag, rank=rank)
            inputs, outputs = (made[-1] if made else form,), (self.local(value, layout),)
            made.extend(self.builder.add(Op(name, inputs, outputs, run, params, placed)))

        if source.stage is not None and target.stage is None:
            params: dict[str, Any] = {"axis": axis, "rank": source.stage}
            source = self.as_seen_from(source, None)
            add("from_stage", lowering.from_stage, params, source, None)
        stage = source.stage
        for move in reshards.plan(
            value.shape, source.on(None), target.on(None), self.context.sizes
        ):
            add(move.kind, lowering.move, {"move": move}, move.layout.on(stage), stage)
        if stage not in (None, target.stage):
            params = {"axis_name": axis, "perm": ((stage, target.stage),)}
            add("ppermute", lowering.send, params, target, None)
        return made
