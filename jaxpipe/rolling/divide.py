"""Divides rolled stacks into shorter ones, with all the ops that work on them.

Once a cut has put layers 0 to 2 on one rank and 3 to 7 on another, no op may need all eight. So

    a, b = split(cast(stack(w0, ..., w7)), [3, 5])

becomes `a = cast(stack(w0, w1, w2))` and `b = cast(stack(w3, ..., w7))`, and likewise each rolled
op on such a stack becomes two. Only the choice of leaves changes, and no array is copied.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache

from jaxpipe.ir.analysis import DisjointSets
from jaxpipe.ir.ops import Alias, Rolled
from jaxpipe.ir.program import Checkpoint, Op, Program, Tag, Value
from jaxpipe.ir.rewrite import Builder, combined, prune, without_aliases
from jaxpipe.rolling.stacks import (
    along_layers,
    concatenate,
    rolled_stacks,
    split,
    stack,
    stacks_of,
    unstack,
)


def divided(program: Program, cuts: Mapping[Value, Collection[int]] | None = None) -> Program:
    """`program`, with its rolled stacks divided where it splits or joins them, and at `cuts`.

    `cuts` has, for some stacks, the layers that start a new part.
    """
    return _Divider(program, cuts or {}, peels=False).finish()


def peeled(program: Program, layers: Mapping[Rolled, Collection[int]]) -> Program:
    """`program`, with some `layers` of its rolled ops written out, in their other passes too."""
    cuts = {}
    for op, own in layers.items():
        cuts[stacks_of(op)[0]] = {at for layer in own for at in (layer, layer + 1)}
    return _Divider(program, cuts, peels=True).finish()


class _Divider:
    """Takes the ops in order. Each divided stack is joined again, in case some op needs it whole.

    If it `peels`, a part of one layer has no leading dimension, and a rolled op's body is inlined.
    """

    def __init__(self, program: Program, cuts: Mapping[Value, Collection[int]], peels: bool):
        self._program, self._peels = program, peels
        self._spans = _spans(program, cuts)
        self._parts: dict[Value, Sequence[Value]] = {}
        self._builder = Builder()

    def finish(self) -> Program:
        if not self._spans:
            return self._program
        self._split(self._program.inputs, Tag())
        for op in self._program.ops:
            self._add(op)
        return prune(without_aliases(self._program.with_ops(self._builder.ops)), marks=True)

    def _add(self, op: Op) -> None:
        if self._spans.keys().isdisjoint((*op.inputs, *op.outputs)):
            self._builder.add(op)
        elif along_layers(op, "stack"):
            self._add_stack(op)
        elif along_layers(op, "unstack"):
            self._add_unstack(op)
        elif along_layers(op, "split", "concatenate") and not self._peels:
            parts = iter([part for value in op.inputs for part in self._parts.get(value, [value])])
            for value in op.outputs:
                own = list(itertools.islice(parts, len(self._spans.get(value, [value]))))
                self._define(value, own, op.tag)
        elif op.name == "reduce_sum" and op.inputs[0].ndim == 1 and not self._peels:
            sums = [self._builder.copy(op, [part])[0] for part in self._parts[op.inputs[0]]]
            self._builder.add(Alias((combined(self._builder, sums, op.tag),), op.outputs))
        elif (stacks := stacks_of(op)) and stacks[0] in self._spans:
            self._add_rolled(op) if isinstance(op, Rolled) else self._add_elementwise(op)
        else:
            self._builder.add(op)
            self._split(op.outputs, op.tag)

    def _add_stack(self, op: Op) -> None:
        [whole], parts = op.outputs, []
        for span in self._spans[whole]:
            layers = op.inputs[span.start : span.stop]
            if self._is_peeled(span):
                parts.append(layers[0])
            else:
                parts += self._builder.add(stack(layers, self._part(whole, span), op.tag))
        self._define(whole, parts, op.tag)

    def _add_unstack(self, op: Op) -> None:
        """Each part is unstacked in the chunk that makes it."""
        [whole] = op.inputs
        for span, part in zip(self._spans[whole], self._parts[whole], strict=True):
            layers, tag = op.outputs[span.start : span.stop], op.tag
            if tag.chunk is not None:
                maker = next((x for x in reversed(self._builder.ops) if part in x.outputs), op)
                tag = tag if maker.tag.chunk is None else replace(tag, chunk=maker.tag.chunk)
            is_peeled = self._is_peeled(span)
            self._builder.add(Alias((part,), layers) if is_peeled else unstack(part, layers, tag))

    def _add_elementwise(self, op: Op) -> None:
        columns = []
        for i, span in enumerate(self._spans[op.outputs[0]]):
            inputs = [self._parts[value][i] if value.ndim else value for value in op.inputs]
            outputs = [self._part(value, span) for value in op.outputs]
            columns.append(self._builder.add(op.rewired(inputs, outputs, op.tag)))
        for value, parts in zip(op.outputs, zip(*columns, strict=True), strict=True):
            self._define(value, parts, op.tag)

    def _add_rolled(self, op: Rolled) -> None:
        consts, carries, stacks = op.parts(op.inputs)
        ends, stacked_ends = op.outputs[: op.carries], op.outputs[op.carries :]
        spans, made = self._spans[stacks_of(op)[0]], {}
        for i, span in list(enumerate(spans))[:: -1 if op.reverse else 1]:
            inputs = [*consts, *carries, *(self._parts[value][i] for value in stacks)]
            results: Sequence[Value]
            if self._is_peeled(span):
                results = inline_layer(self._builder, op, inputs)
            else:
                results = [value.fresh() for value in ends]
                results += [self._part(value, span) for value in stacked_ends]
                self._builder.add(replace(op.rewired(inputs, results, op.tag), length=len(span)))
            carries, made[i] = results[: op.carries], results[op.carries :]
        self._builder.add(Alias(tuple(carries), ends))
        for position, value in enumerate(stacked_ends):
            self._define(value, [made[i][position] for i in range(len(spans))], op.tag)

    def _is_peeled(self, span: range) -> bool:
        return self._peels and len(span) == 1

    def _part(self, whole: Value, span: range) -> Value:
        leading = () if self._is_peeled(span) else (len(span),)
        return replace(whole, shape=(*leading, *whole.shape[1:]))

    def _define(self, whole: Value, parts: Sequence[Value], tag: Tag) -> None:
        """Makes `whole` from its `parts`."""
        if len(parts) == 1:
            self._builder.add(Alias(tuple(parts), (whole,)))
            return
        self._parts[whole], stacks = parts, []
        for part in parts:
            if part.ndim < whole.ndim:
                [part] = self._builder.add(stack([part], part.stacked(1), tag))
            stacks.append(part)
        self._builder.add(concatenate(stacks, whole, tag))

    def _split(self, wholes: Iterable[Value], tag: Tag) -> None:
        """Makes the parts of those `wholes` that are divided."""
        for whole in filter(self._spans.__contains__, wholes):
            stacks = [replace(whole, shape=(len(x), *whole.shape[1:])) for x in self._spans[whole]]
            self._builder.add(split(whole, stacks, tag))
            parts = []
            for span, part in zip(self._spans[whole], stacks, strict=True):
                if self._is_peeled(span):
                    [part] = self._builder.add(unstack(part, [self._part(whole, span)], tag))
                parts.append(part)
            self._parts[whole] = parts


def inline_layer(builder: Builder, op: Rolled, inputs: Sequence[Value]) -> list[Value]:
    """Adds the body of `op` on one layer's `inputs`, with checkpoints of its own."""

    @cache
    def own(call: Checkpoint) -> Checkpoint:
        return replace(call)

    def retag(tag: Tag) -> Tag:
        checkpoints = (*op.tag.checkpoints, *map(own, tag.checkpoints))
        around = op.tag
        return replace(
            tag, role=around.role, chunk=around.chunk, rank=around.rank, checkpoints=checkpoints
        )

    return builder.inline(op.body, inputs, retag)


def _spans(program: Program, cuts: Mapping[Value, Collection[int]]) -> dict[Value, list[range]]:
    """The layers in each part, for the stacks that get several parts."""
    stacks = rolled_stacks(program)
    same_layers, joins = DisjointSets(), []
    for op in program.ops:
        same_layers.join(stacks_of(op))
        if along_layers(op, "split") and op.inputs[0] in stacks:
            joins.append((op.inputs[0], op.outputs))
        elif along_layers(op, "concatenate") and op.outputs[0] in stacks:
            joins.append((op.outputs[0], op.inputs))

    starts: dict[Value, set[int]] = defaultdict(lambda: {0})
    for value, own in cuts.items():
        starts[same_layers.find(value)].update(at for at in own if at < value.shape[0])
    count = None
    while count != (count := sum(map(len, starts.values()))):
        for whole, parts in joins:  # A cut in either is a cut in the other.
            outer, offset = starts[same_layers.find(whole)], 0
            for part in parts:
                inner = starts[same_layers.find(part)]
                outer.update(offset + at for at in inner)
                inner.update(at - offset for at in outer if 0 <= at - offset < part.shape[0])
                offset += part.shape[0]

    spans = {}
    for value in stacks:
        if len(own := starts.get(same_layers.find(value), ())) > 1:
            bounds = [*sorted(own), value.shape[0]]
            spans[value] = list(itertools.starmap(range, itertools.pairwise(bounds)))
    return spans
