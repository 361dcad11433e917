"""Cutting a loop whose backward ops are traced already, as a plain step's are.

The cut is chosen on the forward pass alone. Each backward op then goes to the chunk that has its
residuals and its weights. Cotangents only flow to earlier chunks, and any choice that respects that
is right, so a poor one costs only time.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from jaxpipe.ir.analysis import DisjointSets, is_weight
from jaxpipe.ir.invariants import invariant
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import Barrier, Scan
from jaxpipe.ir.program import Checkpoint, Op, Program, Role, Value
from jaxpipe.ir.reductions import Reduction
from jaxpipe.ir.rewrite import descendants, prune
from jaxpipe.ir.traits import Trait
from jaxpipe.passes.compilation import Compilation
from jaxpipe.passes.cut.layers import layers_taken
from jaxpipe.passes.cut.tails import find_tail
from jaxpipe.passes.cut.twins import find_twins

Chunks = frozenset[int]


def weights_of_gradients(compilation: Compilation, loop: Loop) -> list[list[Value]]:
    """For each gradient of `loop`, the shared inputs that it updates, or has the place of."""
    program, sets = compilation.program, DisjointSets()
    for op in program.ops:
        for result in () if isinstance(op, Loop) else op.outputs:
            sets.join([result, *(v for v in op.inputs if v.ndim and v.size == result.size)])
    for output, position in compilation.successors.items():
        sets.join([program.outputs[output], program.inputs[position]])
    weights = defaultdict(list)
    for inner, outer in zip(loop.shared_inputs, loop.shared_operands, strict=True):
        weights[sets.find(outer)].append(inner)
    return [weights[sets.find(value)] for value in loop.outputs[loop.first_gradient :]]


def forward_pass(loop: Loop) -> Loop:
    """`loop` with only the ops of its loss, and not those that make residuals.

    An op that the backward pass repeats is tagged as being in a checkpoint, for its price.
    """
    body, same = loop.body, invariant(loop.body.ops, loop.shared_inputs)
    ops = [op for op in body.ops if op.tag.role is not Role.BACKWARD]
    made = {value for op in ops for value in op.outputs}
    roots = [value for value in body.outputs if value in made]
    weights = _forms_of_weights(body, loop.shared_inputs)
    for op in ops:
        if isinstance(op, Scan) and op.carries:
            roots += op.outputs[: op.carries]
        elif (op.is_expensive or not weights.isdisjoint(op.inputs)) and op.outputs:
            roots += [op.outputs[0]] * (op.outputs[0] not in same)
    forward = prune(Program(body.inputs, tuple(ops), tuple(roots)), marks=True)
    outputs = [v for v in dict.fromkeys(roots) if v in body.outputs or not forward.consumers[v]]

    twins = find_twins(body, loop.shared_inputs)
    again = (op for op in body.ops if op.tag.rematerialized)
    repeated = {twins.get(value) for op in again for value in op.outputs}
    for scan in body.find(Scan):
        if any(op.tag.rematerialized and op.is_expensive for op in scan.body.ops):
            sources = filter(None, map(body.producers.get, scan.stacked_inputs))
            repeated.update(value for op in sources for value in op.outputs)
    around = (Checkpoint(None, True),)
    ops = [
        op if repeated.isdisjoint(op.outputs) else op.tagged(checkpoints=around)
        for op in forward.ops
    ]
    return loop.with_bodies(
        Program(body.inputs, tuple(ops), tuple(outputs)),
        outputs=tuple(value.fresh() for value in outputs),
        reductions=(Reduction.LAST,) * len(outputs),
        gradients=0,
    )


def _forms_of_weights(body: Program, shared: Sequence[Value]) -> set[Value]:
    """The weights, and the arrays that are made from them alone. A table of constants isn't one."""
    found = descendants(body.ops, filter(is_weight, shared)) & invariant(body.ops, shared)
    return {value for value in found if value.ndim}


def mirrored_steps(
    body: Program, steps: Mapping[Op, Sequence[tuple[int, int]]]
) -> dict[Op, list[tuple[int, int]]]:
    """The chunk and the layer of each step of the backward scans, given those of the forward ones."""
    by_residual: dict[Value, Mapping[int, int]] = {}
    by_weight: dict[Value, Mapping[int, int]] = {}
    found = {}
    for scan in body.find(Scan):
        chunks: Mapping[int, int] = {layer: chunk for chunk, layer in steps.get(scan, ())}
        if scan.tag.role is Role.BACKWARD:
            known = (
                each[v]
                for each in (by_residual, by_weight)
                for v in scan.stacked_inputs
                if v in each
            )
            if chunks := next(known, {}):
                found[scan] = [(chunks[layer], layer) for layer in scan.order]
        elif len(chunks) == scan.length:
            by_weight |= dict.fromkeys(scan.stacked_inputs, chunks)
        if len(chunks) == scan.length:
            by_residual |= dict.fromkeys(scan.outputs[scan.carries :], chunks)
    return found


class Follower:
    """Gives chunks to the ops that the cut didn't see, in a `body` whose nodes have theirs.

    As in any loop, an op that reads only weights and the batch floats, and so does a barrier.
    """

    def __init__(
        self, body: Program, shared: Sequence[Value], weights: Sequence[Sequence[Value]], last: int
    ) -> None:
        self.twins = find_twins(body, shared)
        self._body, self._last = body, last
        self._chunks = {op: op.tag.chunk for op in body.ops if op.tag.chunk is not None}
        self._same = invariant(body.ops, shared)
        gradients = body.outputs[len(body.outputs) - len(weights) :]
        self.tail = find_tail(body, gradients, self._same)
        self._present = self._where_read(_forms_of_weights(body, shared))
        self._wanted = self._where_updated(dict(zip(gradients, weights, strict=True)))
        self._floating = set(body.inputs)
        self._limits: dict[Value, int] = {}

    def tagged(self) -> Program:
        """The body, with a chunk for each op that doesn't float."""
        free, latest = [], 0
        for op in self._body.ops:
            if self._floats(op):
                self._follow_floating(op)
            elif op.tag.role is not Role.BACKWARD:
                latest = self._place_forward(op, latest)
            elif op.outputs and self._twin_chunk(op) is not None:
                latest = self._chunks[op] = self._twin_chunk(op) or 0
            elif not self._place_backward(op, latest):
                free.append(op)
        # The other ops run as late as they can: the transpose of a chunk's last cast is its first op.
        for op in reversed(free):
            self._chunks[op] = max(self._reader_chunks(op), default=self._chunks[op])
        return self._body.with_ops([op.tagged(chunk=self._chunks.get(op)) for op in self._body.ops])

    def _where_read(self, weights: Collection[Value]) -> dict[Value, Chunks]:
        """The chunks in which the forward pass has each activation, and each form of a weight."""
        found: dict[Value, set[int]] = defaultdict(set)
        for op in reversed(self._body.ops):
            if op.tag.role is Role.BACKWARD:
                continue
            own = {self._chunks[op]} if op in self._chunks else set()
            for value in op.outputs:
                found[value] |= own
            for value in op.inputs:
                is_form = value in self._same and not own
                found[value] |= set().union(*map(found.__getitem__, op.outputs)) if is_form else own
        # Each layer may compute the same table, which then has one twin for all.
        for value, twin in self.twins.items():
            found[twin] |= found.pop(value, set())
        return {
            value: frozenset(chunks)
            for value, chunks in found.items()
            if chunks and (self._body.producers.get(value) in self._chunks or value in weights)
        }

    def _where_updated(self, weights: Mapping[Value, Sequence[Value]]) -> dict[Value, Chunks]:
        """For each term of a gradient, the chunks that read its weight, or its layer of a stack."""
        layers: dict[tuple[tuple[int, ...], int], Chunks] = defaultdict(frozenset)
        for op in self._body.ops:
            for value, i in layers_taken(op).items():
                layers[op.inputs[0].shape, i] |= self._present.get(
                    self.twins.get(value, value), Chunks()
                )
        found = {
            value: Chunks().union(*(self._present.get(weight, ()) for weight in own))
            for value, own in weights.items()
        }
        for op in reversed(self.tail):
            wanted = Chunks().union(*(found.get(value, ()) for value in op.outputs))
            for i, value in enumerate(op.inputs):
                layer = op.params["padding_config"][0][0] if op.name == "pad" and value.ndim else i
                is_layer = (
                    op.name in ("pad", "stack")
                    and value.size * op.outputs[0].shape[0] == op.outputs[0].size
                )
                found[value] = (is_layer and layers[op.outputs[0].shape, layer]) or wanted
        return found

    def _floats(self, op: Op) -> bool:
        if isinstance(op, Barrier) and op.tag.role is Role.BACKWARD:
            return True
        if op in self._chunks or not self._floating.issuperset(op.inputs):
            return False
        is_term = op in self.tail or any(value in self._wanted for value in op.outputs)
        return self._same.issuperset(op.outputs) or not (op.is_expensive or is_term)

    def _follow_floating(self, op: Op) -> None:
        """Passes on to the results of `op` what is known of its operands."""
        if self._floating.issuperset(op.inputs):
            self._floating.update(op.outputs)
        places = self._places(op.inputs)
        for value in op.outputs:
            self._limits[value] = self._limit(op)
            if places and self.twins.get(value, value) not in self._present:
                self._present[value] = places

    def _place_forward(self, op: Op, latest: int) -> int:
        """A residual is made with the node before it. Returns the chunk of the latest node."""
        if op in self._chunks:
            return self._chunks[op]
        sources = (self._chunks.get(self._body.producers.get(value), 0) for value in op.inputs)  # type: ignore[arg-type]
        earliest, places = max(sources, default=0), self._places(op.inputs)
        chunk = self._chunks[op] = max(latest if not places or latest in places else 0, earliest)
        self._present.update(dict.fromkeys(op.outputs, Chunks([chunk])))
        return latest

    def _twin_chunk(self, op: Op) -> int | None:
        """The chunk of the forward op that `op` repeats."""
        if op in self._chunks and op.tag.chunk is not None:
            return None
        twins = [self._body.producers.get(self.twins.get(value, value)) for value in op.outputs]
        return self._chunks.get(twins[0]) if twins[0] and op not in twins else None

    def _place_backward(self, op: Op, latest: int) -> bool:
        """Gives `op` the last chunk that suits it, and returns whether anything holds it there."""
        limit = self._limit(op)
        places = Chunks([self._chunks[op]]) if op in self._chunks else self._places(op.inputs)
        for wanted in filter(None, map(self._wanted.get, op.outputs)):
            places = (places & wanted) or places or wanted
        if op.tag.rematerialized and latest in places:
            places = Chunks([latest])
        if op in self.tail:
            places = Chunks()
        chunk = self._chunks[op] = max((x for x in places if x <= limit), default=limit)
        self._limits.update((value, chunk) for value in op.outputs if value not in self.twins)
        if op.tag.rematerialized:
            self._present.update(dict.fromkeys(op.outputs, Chunks([chunk])))
        narrows = op.name == "convert_element_type" and op.outputs[0].nbytes < op.inputs[0].nbytes
        return bool(places) or op in self.tail or narrows or op.has(Trait.ADDS)

    def _places(self, values: Sequence[Value]) -> Chunks:
        """The chunks that have all of `values`, or as many of them as one can. Large ones go first."""
        found = Chunks()
        for value in sorted(values, key=lambda value: -value.nbytes):
            own = self._present.get(self.twins.get(value, value), Chunks())
            found = (found & own) or found or own
        return found

    def _limit(self, op: Op) -> int:
        """The last chunk whose backward job has all operands of `op`."""
        return int(
            min(self._last, *(self._limits.get(value, math.inf) for value in op.inputs), math.inf)
        )

    def _reader_chunks(self, op: Op) -> list[int]:
        found = []
        for reader in (x for value in op.outputs for x in self._body.consumers[value]):
            if reader not in self._chunks:
                found += self._reader_chunks(reader)
            elif reader not in self.tail:
                found.append(self._chunks[reader])
        return found


def with_barriers_joined(body: Program) -> Program:
    """`body`, with each chunk's barriers from one checkpoint made one again."""
    ops: list[Op] = []
    for op in body.ops:
        last = ops[-1] if ops else None
        is_same = isinstance(last, Barrier) and last.tag.source is op.tag.source
        if (
            last
            and is_same
            and isinstance(op, Barrier)
            and last.tag == op.tag
            and not {*last.outputs} & {*op.inputs}
        ):
            ops[-1] = replace(
                last, inputs=last.inputs + op.inputs, outputs=last.outputs + op.outputs
            )
        else:
            ops.append(op)
    return body.with_ops(ops)
