"""Giving chunks to the ops of a plain step's loop that the cut didn't see: all but the loss's.

A backward op goes to the chunk that has its residuals and its weights. Cotangents flow only to
earlier chunks, and any choice that respects that is right, so a poor one costs only time.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from jaxpipe.ir.invariants import invariant
from jaxpipe.ir.memories import is_offload
from jaxpipe.ir.ops import Barrier
from jaxpipe.ir.program import Op, Program, Role, Value
from jaxpipe.ir.traits import Trait
from jaxpipe.ir.weights import forms_of_weights
from jaxpipe.passes.cut.layers import layers_taken
from jaxpipe.passes.cut.tails import find_tail

Chunks = frozenset[int]


def tag_backward_ops(
    body: Program,
    shared: Sequence[Value],
    twins: Mapping[Value, Value],
    weights: Sequence[Sequence[Value]],
    chunks: int,
) -> Program:
    """`body`, whose nodes have their chunks, with one for each other op that doesn't float.

    As in any loop, an op floats if it reads only weights and the batch. So does a barrier. The
    last outputs of `body` are gradients, and `weights` has the inputs that each of them updates.
    """
    tagger = _Tagger(body, shared, twins, weights, chunks - 1)
    loose = [op for op in body.ops if not tagger.add(op)]
    # The other ops go to their readers, as the transpose of a chunk's last reshape should.
    for op in reversed(loose):
        readers = tagger.readers(op)
        if readers and not any(reader in tagger.tail for reader in readers):
            tagger.chunks[op] = max(tagger.chunks[reader] for reader in readers)
    # A chunk offloads its own input. Handed off, the copy would wait on the device.
    for op in (op for op in body.ops if is_offload(op) and op.tag.role is Role.FORWARD):
        if op.tag.chunk is None and op in tagger.chunks and (readers := tagger.readers(op)):
            first = min(tagger.chunks[reader] for reader in readers)
            tagger.chunks[op] = max(tagger.chunks[op], first)
    return body.with_ops([op.tagged(chunk=tagger.chunks.get(op)) for op in body.ops])


class _Tagger:
    """Takes the ops in order.

    Attributes:
      chunks: The chunk of each op that has one so far.
      tail: The gradients' last, linear ops.
    """

    def __init__(
        self,
        body: Program,
        shared: Sequence[Value],
        twins: Mapping[Value, Value],
        weights: Sequence[Sequence[Value]],
        last: int,
    ) -> None:
        self._body, self._twins, self._last = body, twins, last
        self._same = invariant(body.ops, shared)
        gradients = body.outputs[len(body.outputs) - len(weights) :]
        self.chunks = {op: op.tag.chunk for op in body.ops if op.tag.chunk is not None}
        self.tail = find_tail(body, gradients, self._same)
        self._weights = forms_of_weights(body, shared)
        self._present = self._where_read()
        self._wanted = self._where_updated(dict(zip(gradients, weights, strict=True)))
        self._floors = self._least_chunks()
        self._floating = set(body.inputs)
        self._limits: dict[Value, int] = {}  # The last chunk whose backward job can read a value.
        self._latest = 0  # The chunk of the latest node, or of the latest repetition of one.

    def add(self, op: Op) -> bool:
        """Gives `op` a chunk unless it floats, and returns whether that chunk is final."""
        if self._floats(op):
            self._pass_on(op)
        elif op.tag.role is not Role.BACKWARD:
            self._add_forward(op)
        elif op not in self.chunks and (chunk := self._twins_chunk(op)) is not None:
            self._latest = self.chunks[op] = chunk
        else:
            return self._add_backward(op)
        return True

    def readers(self, op: Op) -> list[Op]:
        """The ops with a chunk that read the results of `op`, also through floating ones."""
        direct = (reader for value in op.outputs for reader in self._body.consumers[value])
        return [
            x for each in direct for x in ([each] if each in self.chunks else self.readers(each))
        ]

    def _where_read(self) -> dict[Value, Chunks]:
        """The chunks in which the forward pass has each activation, and each form of a weight."""
        found: dict[Value, Chunks] = defaultdict(frozenset)
        weights = self._weights
        for op in reversed(self._body.ops):
            if op in self.chunks and op.tag.role is not Role.BACKWARD:
                for value in (*op.inputs, *op.outputs):
                    found[value] |= {self.chunks[op]}
            elif op.tag.role is not Role.BACKWARD:
                for value in filter(weights.__contains__, op.inputs):
                    found[value] = found[value].union(*map(found.__getitem__, op.outputs))
        # Each layer may compute the same table, which then has one twin for all.
        for value, twin in self._twins.items():
            found[twin] |= found.pop(value, Chunks())
        made = {value for op in self.chunks for value in op.outputs}
        return {v: chunks for v, chunks in found.items() if chunks and (v in made or v in weights)}

    def _where_updated(self, weights: Mapping[Value, Sequence[Value]]) -> dict[Value, Chunks]:
        """For each term of a gradient, the chunks that read its weight, or its layer of a stack."""
        layers: dict[tuple[tuple[int, ...], int | None], Chunks] = defaultdict(frozenset)
        for op in self._body.ops:
            for value, i in layers_taken(op).items():
                layers[op.inputs[0].shape, i] |= self._where(value)
        found = {value: Chunks().union(*map(self._where, own)) for value, own in weights.items()}
        for op in reversed(self.tail):
            [result] = op.outputs
            for i, value in enumerate(op.inputs):
                of_layer = layers[result.shape, _layer_given(op, i)]
                found[value] = of_layer or found.get(result, Chunks())
        return {value: chunks for value, chunks in found.items() if value not in self._same}

    def _least_chunks(self) -> dict[Value, int]:
        """For each value, the last chunk that has a weight whose gradient needs it."""
        found = {value: min(chunks) for value, chunks in self._wanted.items() if chunks}
        for op in reversed(self._body.ops):
            if op not in self.tail:
                floor = max((found.get(value, 0) for value in op.outputs), default=0)
                found.update((value, max(floor, found.get(value, 0))) for value in op.inputs)
        return found

    def _floats(self, op: Op) -> bool:
        if isinstance(op, Barrier) and op.tag.role is Role.BACKWARD:
            return True
        if op in self.chunks or not self._floating.issuperset(op.inputs):
            return False
        is_term = any(value in self._wanted for value in op.outputs)
        return self._same.issuperset(op.outputs) or not (op.is_expensive or is_term)

    def _pass_on(self, op: Op) -> None:
        """Gives the results of the floating `op` what is known of its operands."""
        if self._floating.issuperset(op.inputs):
            self._floating.update(op.outputs)
        self._limits.update(dict.fromkeys(op.outputs, self._limit(op)))
        if places := self._places(op.inputs):
            self._present.update((value, places) for value in op.outputs if not self._where(value))

    def _add_forward(self, op: Op) -> None:
        """A forward op that isn't a node makes a residual, for the node before it."""
        if op in self.chunks:
            self._latest = self.chunks[op]
            return
        places = self._places(op.inputs)
        options = [self._latest] if not places or self._latest in places else []
        sources = filter(None, map(self._body.producers.get, op.inputs))
        self.chunks[op] = max((*options, *(self.chunks.get(x, 0) for x in sources)), default=0)
        self._present.update(dict.fromkeys(op.outputs, Chunks([self.chunks[op]])))

    def _twins_chunk(self, op: Op) -> int | None:
        """The chunk of the forward op that `op` repeats, if it repeats one."""
        if not all(value in self._twins for value in op.outputs):
            return None
        twin = self._body.producers.get(self._twins[op.outputs[0]])
        return self.chunks.get(twin) if twin else None

    def _add_backward(self, op: Op) -> bool:
        """Gives `op` the last chunk that suits it, and returns whether anything holds it there."""
        places = Chunks([self.chunks[op]]) if op in self.chunks else self._places(op.inputs)
        places = _common([places, *(self._wanted.get(value, Chunks()) for value in op.outputs)])
        if op.tag.rematerialized and self._latest in places:
            places = Chunks([self._latest])
        if not op.is_expensive and self._weights.isdisjoint(op.inputs):
            # A cheap op must not follow an early residual, and take the whole pass with it.
            floor = max(self._floors.get(value, 0) for value in op.outputs)
            places = Chunks(chunk for chunk in places if chunk >= floor)
        limit = self._limit(op)
        allowed = () if op in self.tail else (chunk for chunk in places if chunk <= limit)
        chunk = self.chunks[op] = max(allowed, default=limit)
        self._limits.update((value, chunk) for value in op.outputs if value not in self._twins)
        if op.tag.rematerialized:
            self._present.update(dict.fromkeys(op.outputs, Chunks([chunk])))
        # A sum of cotangents, or a narrower one, is less to hand off.
        narrows = op.name == "convert_element_type" and op.outputs[0].nbytes < op.inputs[0].nbytes
        return bool(places) or op in self.tail or narrows or op.has(Trait.ADDS)

    def _where(self, value: Value) -> Chunks:
        return self._present.get(self._twins.get(value, value), Chunks())

    def _places(self, values: Sequence[Value]) -> Chunks:
        """The chunks that have all of `values`, or else the largest of them."""
        return _common(map(self._where, sorted(values, key=lambda value: -value.nbytes)))

    def _limit(self, op: Op) -> int:
        """The last chunk whose backward job can read all operands of `op`."""
        return min((self._limits.get(value, self._last) for value in op.inputs), default=self._last)


def _common(sets: Iterable[Chunks]) -> Chunks:
    """The intersection of `sets`, leaving out each one that would make it empty."""
    found = Chunks()
    for chunks in sets:
        found = (found & chunks) or found or chunks
    return found


def _layer_given(op: Op, position: int) -> int | None:
    """The entry along its first axis that the result of `op` has from an operand, if it is one."""
    [result], operand = op.outputs, op.inputs[position]
    if op.name == "stack" and op.params["axis"] == 0:
        return position
    if op.name == "pad" and operand.shape == (1, *result.shape[1:]):
        return op.params["padding_config"][0][0]
    return None
