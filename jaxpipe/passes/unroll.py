"""The unroll pass: takes the stacks of rolled layers apart, into the separate arrays that they are.

    y = rolled(x, cast(stack(w0, w1))) {body}     ->     h = layer(x, cast(w0)) {body}
                                                         y = layer(h, cast(w1)) {body}

Each layer then has its own weights, accumulators and room in the stash, as if it had never been
rolled. The layers still share their body, so later passes work on that once. Layers that gather
small weights are written out, so that the combine pass can merge those collectives. So are a
model's layers outside a pipeline, or the plan would count residuals that XLA never stores.

On GPUs none is written out, and a train step's scans over layers are unrolled too. A matmul there
can't read a slice of a stack without a copy of it, nor add a gradient to one. Those stacks are
real, so they are taken apart before they are gathered, and their gradients are joined afterwards.

It needs a partitioned program, and leaves one without `Rolled` ops. An op that can't run layer by
layer, such as a reduction over the layers, gets a real stack.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from jaxpipe.ir.layout import Layout
from jaxpipe.ir.loop import Loop, Pipeline, Result
from jaxpipe.ir.ops import Alias, Barrier, Layer, Rolled, Scan
from jaxpipe.ir.program import Op, Program, Tag, Value
from jaxpipe.ir.rewrite import Builder, prune
from jaxpipe.ir.scopes import direction
from jaxpipe.ir.traits import Trait
from jaxpipe.ir.weights import forms_of_inputs, forms_of_weights
from jaxpipe.partitioner.scope import layout_of
from jaxpipe.passes.compilation import Compilation
from jaxpipe.rolling.divide import inline_layer
from jaxpipe.rolling.stacks import (
    along_layers,
    related_stacks,
    rolled_stacks,
    stack,
    stacks_of,
    unstack,
)
from jaxpipe.sharding.ops import SMALL_BYTES, Reshard
from jaxpipe.sharding.reshards import Move

_MOST_LAYERS = 160
"""A scan that is longer than this stays a scan, since XLA would take minutes over its layers."""


def run(compilation: Compilation) -> Compilation:
    program = compilation.program
    stacks = rolled_stacks(program)
    keeps_layers = compilation.target.platform.adds_in_products
    if keeps_layers:
        program, scanned = _with_scans_rolled(program, compilation.target.ranks)
        stacks |= scanned
    if not stacks:
        return compilation
    unroller = _Unroller(program, stacks, None, keeps_layers)
    unroller.unstack(program.inputs, Tag())
    for op in program.ops:
        unroller.add(op)
    outputs = [unroller.whole(value, program.tag_of(value)) for value in program.outputs]
    return compilation.with_program(prune(unroller.builder.program(program.inputs, outputs)))


def _with_scans_rolled(program: Program, ranks: int) -> tuple[Program, set[Value]]:
    """`program` with `Rolled` ops for its scans over layers, and those ops' stacks."""
    roots: list[Value] = []

    def rolled(body: Program, weights: Collection[Value], gradients: Collection[Value]) -> Program:
        scans = _over_layers(body, weights, gradients)
        new: dict[Op, Op] = {scan: scan.specialized(Rolled, name=Rolled.name) for scan in scans}
        roots.extend(value for op in new.values() for value in stacks_of(op))
        return body.with_ops([new.get(op, op) for op in body.ops])

    def in_loop(loop: Loop) -> Loop:
        gradients = {result.inputs[0] for result in loop.results[loop.first_gradient :]}
        weights = forms_of_weights(loop.body, loop.shared_inputs)
        return loop.with_bodies(rolled(loop.body, weights, gradients))

    if program.find(Loop):
        program = program.replacing(Loop, in_loop)
    elif ranks == 1 and any(direction(op.tag.scope) == "backward" for op in program.find(Scan)):
        program = rolled(program, forms_of_inputs(program), ())
    # Outside the loops only collectives go by layers. The optimizer keeps its stacks.
    ops: list[Op] = [op for op in program.ops if isinstance(op, Reshard | Barrier | Loop)]
    ops += [op for loop in program.find(Loop) for op in loop.body.ops]
    return program, related_stacks(roots, ops)


def _over_layers(
    body: Program, weights: Collection[Value], gradients: Collection[Value]
) -> list[Scan]:
    """The scans with matmuls that read a stack of `weights`, or make the gradient of one."""
    found = []
    for op in body.ops:
        if type(op) is Scan and op.holds(Trait.PRODUCT) and 0 < op.length <= _MOST_LAYERS:
            reads_weights = any(value in weights for value in op.stacked_inputs)
            if reads_weights or any(value in gradients for value in op.outputs[op.carries :]):
                found.append(op)
    return found


class _Unroller:
    """Takes the ops of one program in order. Each of the `stacks` becomes a list of layers.

    The program is the step, or the body of its `loop`. If it `keeps_layers`, no layer of the model
    is written out.
    """

    def __init__(
        self, program: Program, stacks: Collection[Value], loop: Loop | None, keeps_layers: bool
    ) -> None:
        self.builder, self._program, self._stacks = Builder(), program, stacks
        self._in_loop, self._in_pipeline = loop is not None, isinstance(loop, Pipeline)
        self._keeps_layers = keeps_layers
        self._layers: dict[Value, list[Value]] = {}
        self._renamed: dict[Value, Value] = {}

    def layers(self, value: Value) -> list[Value]:
        """The layers of a stack. Any other value is returned alone."""
        return self._layers.get(value) or [self._renamed.get(value, value)]

    def whole(self, value: Value, reader: Tag) -> Value:
        if value not in self._layers:
            return self._renamed.get(value, value)
        tag = _where(value, reader)
        return self.builder.add(stack(self._layers[value], value.fresh(), tag))[0]

    def define(self, value: Value) -> list[Value]:
        """New values for the layers of `value`, if it is a stack."""
        if value in self._stacks:
            layer = Value(value.shape[1:], value.dtype, value.weak, _of_layer(layout_of(value)))
            self._layers[value] = [layer.fresh() for _ in range(value.shape[0])]
        return self.layers(value)

    def unstack(self, values: Sequence[Value], maker: Tag) -> None:
        for value in filter(self._stacks.__contains__, values):
            self._rename(value, value, maker)

    def add(self, op: Op) -> None:
        has_stacks = any(value in self._stacks for value in (*op.inputs, *op.outputs))
        if isinstance(op, Loop):
            self._add_loop(op)
        elif isinstance(op, Rolled):
            self._add_rolled(op)
        elif isinstance(op, Barrier) or not has_stacks:
            inputs = [layer for value in op.inputs for layer in self.layers(value)]
            outputs = [layer for value in op.outputs for layer in self.define(value)]
            self.builder.add(op.rewired(inputs, outputs, op.tag))
        elif along_layers(op, "unstack") and op.inputs[0] in self._stacks:
            self._name_layers(op)
        elif self._only_regroups(op):
            self._regroup(op)
        elif self._goes_by_layers(op):
            self._add_for_each_layer(op)
        else:
            inputs = [self.whole(value, op.tag) for value in op.inputs]
            self.builder.add(op.rewired(inputs, op.outputs, op.tag))
            self.unstack(op.outputs, op.tag)

    def _rename(self, value: Value, new: Value, maker: Tag) -> None:
        """Gives `new` to the readers of `value`, or its layers if `value` is a stack."""
        if value in self._stacks:
            self.builder.add(unstack(new, self.define(value), _where(value, maker)))
        else:
            self._renamed[value] = new

    def _only_regroups(self, op: Op) -> bool:
        if along_layers(op, "stack"):
            return op.outputs[0] in self._stacks
        are_stacks = all(value in self._stacks for value in (*op.inputs, *op.outputs))
        return are_stacks and along_layers(op, "split", "concatenate")

    def _goes_by_layers(self, op: Op) -> bool:
        arrays = (*op.inputs, *op.outputs) if isinstance(op, Result) else stacks_of(op)
        return bool(arrays) and all(value in self._stacks for value in arrays)

    def _name_layers(self, op: Op) -> None:
        """`op` takes a stack apart, so its results are the layers that there already are."""
        moves = self._moves_layers(op)
        for value, layer in zip(op.outputs, self.layers(op.inputs[0]), strict=True):
            if moves:
                self.builder.add(Alias((layer,), (value,), op.tag))
            self._rename(value, value if moves else layer, op.tag)

    def _regroup(self, op: Op) -> None:
        """`op` only says which layers make up a stack, so its readers can take those directly."""
        if op.name == "stack":  # A layer may be a stack itself, which a scan goes over.
            layers = [self.whole(value, op.tag) for value in op.inputs]
        else:
            layers = [layer for value in op.inputs for layer in self.layers(value)]
        if self._moves_layers(op):
            outputs = [layer for value in op.outputs for layer in self.define(value)]
            for old, new in zip(layers, outputs, strict=True):
                self.builder.add(Alias((old,), (new,), op.tag))
        else:
            for value in op.outputs:
                self._layers[value], layers = layers[: value.shape[0]], layers[value.shape[0] :]

    def _moves_layers(self, op: Op) -> bool:
        """Whether `op` puts layers on a rank, or hands them to a chunk that may not have them."""
        ranks = {layout_of(value).rank for value in (*op.inputs, *op.outputs)}
        readers = [reader for value in op.outputs for reader in self._program.consumers[value]]
        is_handed_off = any(reader.tag.chunk != op.tag.chunk for reader in readers)
        return len(ranks) > 1 or (is_handed_off and self._in_loop)

    def _add_for_each_layer(self, op: Op) -> None:
        if isinstance(op, Reshard):
            [move], length = op.moves, op.inputs[0].shape[0]
            source, layout = _of_layer(move.source), _of_layer(move.layout)
            op = replace(
                op, moves=(Move(move.kind, move.axes, source, layout, move.sent / length),)
            )
        for i, outputs in enumerate(zip(*map(self.define, op.outputs), strict=True)):
            inputs = [self.layers(value)[i if value.ndim else 0] for value in op.inputs]
            self.builder.add(op.rewired(inputs, outputs, op.tag))

    def _add_rolled(self, op: Rolled) -> None:
        consts = [self.whole(value, op.tag) for value in op.parts(op.inputs).consts]
        carries = [self.whole(value, op.tag) for value in op.parts(op.inputs).carries]
        stacks = list(map(self.layers, op.stacked_inputs))
        stacked_ends = list(map(self.define, op.outputs[op.carries :]))
        tag = replace(op.tag, scope="")
        layer = op.specialized(Layer, name=Layer.name, carries=0, length=1, reverse=False)
        is_inlined = op.tag.rank is None or self._in_loop
        is_inlined &= op.body.once(_has_small_weights, partial(_has_small_weights, op.body))
        is_inlined |= op.carries > 0 and op.tag.rank is None and not self._in_pipeline
        is_inlined &= not (self._keeps_layers and (op.carries > 0 or self._in_loop))
        waiting = self._behind_barrier(op)
        for i in op.order:
            inputs = [*consts, *carries, *(layers[i] for layers in stacks)]
            if waiting:
                held = self.builder.add(Barrier.on([inputs[n] for n in waiting], tag))
                for n, value in zip(waiting, held, strict=True):
                    inputs[n] = value
            if is_inlined:
                results = inline_layer(self.builder, op, inputs)
            else:
                ends = [value.fresh() for value in op.outputs[: op.carries]]
                outputs = [*ends, *(layers[i] for layers in stacked_ends)]
                results = list(self.builder.add(layer.rewired(inputs, outputs, tag)))
            carries = results[: op.carries]
            for layers, result in zip(stacked_ends, results[op.carries :], strict=True):
                layers[i] = result
        for value, carry in zip(op.outputs, carries, strict=False):
            self._rename(value, carry, op.tag)

    def _behind_barrier(self, op: Rolled) -> list[int]:
        """The positions of the cotangents and the residuals of backward layers that recompute.

        Outside a pipeline both passes are in one computation. XLA would merge a layer's repeated
        ops with the forward ones, unless their operands are behind a barrier.
        """
        repeats = self._keeps_layers or any(inner.tag.rematerialized for inner in op.body.ops)
        if self._in_pipeline or not repeats:
            return []
        _, carries, stacks = op.parts(range(len(op.inputs)))
        makers = {n: self._program.producers.get(op.inputs[n]) for n in stacks}
        saved = [n for n, maker in makers.items() if isinstance(maker, Rolled) and maker.carries]
        return [*carries, *saved] if saved and carries else []

    def _add_loop(self, loop: Loop) -> None:
        inner, body = _Unroller(loop.body, self._stacks, loop, self._keeps_layers), loop.body
        inputs = [layer for value in body.inputs for layer in inner.define(value)]
        for op in body.ops:
            inner.add(op)
        outputs = [layer for value in body.outputs for layer in inner.layers(value)]

        shared = [layer for value in loop.shared_operands for layer in self.layers(value)]
        seed, coefficients, *sliced = (
            self.whole(value, loop.tag)
            for value in (loop.seed, loop.coefficients, *loop.stacked_operands)
        )
        totals: list[Value] = []
        reductions, gradients = [], 0
        for position, (value, reduction) in enumerate(
            zip(loop.outputs, loop.reductions, strict=True)
        ):
            layers = self.define(value)
            totals += layers
            reductions += [reduction] * len(layers)
            gradients += len(layers) if position >= loop.first_gradient else 0
        unrolled = loop.with_bodies(
            prune(inner.builder.program(inputs, outputs)),
            inputs=(seed, coefficients, *shared, *sliced),
            outputs=tuple(totals),
            shared=len(shared),
            reductions=tuple(reductions),
            gradients=gradients,
        )
        self.builder.add(unrolled)


def _has_small_weights(body: Program) -> bool:
    """Whether several layers' gathers or reduce-scatters could be merged, if they were inlined."""
    nbytes = 0
    for op in body.find(Reshard):
        if op.name in ("all_gather", "psum_scatter"):
            nbytes += max(op.inputs[0].nbytes, op.outputs[0].nbytes)
    return 0 < nbytes <= SMALL_BYTES


def _of_layer(layout: Layout) -> Layout:
    return replace(layout, dims=layout.dims[1:])


def _where(value: Value, tag: Tag) -> Tag:
    """`tag`, for an op that runs where `value` is."""
    rank = layout_of(value).rank
    return tag if rank is None else replace(tag, rank=rank)
