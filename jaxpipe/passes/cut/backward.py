"""Gives a chunk to each op of a plain step's loop that the cut didn't see: all but the loss's.

Say the cut has put `h = x @ w1` in chunk 0, and `y = h @ w2` in chunk 1. Then `dw2 = h.T @ dy`
reads `h`, which both chunks have, and updates `w2`, which only chunk 1 has. So it goes to chunk 1,
and so does `dh = dy @ w2.T`. But `dw1 = x.T @ dh` updates `w1`, so it goes to chunk 0, and `dh` is
sent there.

In general, a backward op goes to the last chunk that has its residuals and its weights. Cotangents
flow only to earlier chunks, and any choice that respects that is right, so a poor one costs only
time.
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
    originals: Mapping[Value, Value],
    weights: Sequence[Sequence[Value]],
    chunks: int,
) -> Program:
    """`body`, in which the loss's ops have their chunks, with one for each other op that needs it.

    An op that reads only weights and the batch gets none here: it *floats*, to be copied into the
    chunks that read it. So does a barrier. The last outputs of `body` are gradients, and `weights`
    has the inputs that each of them updates.
    """
    tagger = _Tagger(body, shared, originals, weights, chunks - 1)
    loose = [op for op in body.ops if not tagger.add(op)]
    # The other ops go to their readers, as the transpose of a chunk's last reshape should.
    for op in reversed(loose):
        readers = tagger.readers(op)
        if readers and not any(reader in tagger.tail for reader in readers):
            tagger.chunks[op] = max(tagger.chunks[reader] for reader in readers)
    # A chunk offloads its own input. Handed off, the copy would wait on the device.
    for op in filter(is_offload, body.ops):
        is_untagged = op.tag.role is Role.FORWARD and op.tag.chunk is None
        if is_untagged and op in tagger.chunks and (readers := tagger.readers(op)):
            first = min(tagger.chunks[reader] for reader in readers)
            tagger.chunks[op] = max(tagger.chunks[op], first)
    return body.with_ops([op.tagged(chunk=tagger.chunks.get(op)) for op in body.ops])


class _Tagger:
    """Gives the ops their chunks, in the order in which they run.

    Attributes:
      chunks: The chunk of each op that has one so far.
      tail: The gradients' last, linear ops.
    """

    def __init__(
        self,
        body: Program,
        shared: Sequence[Value],
        originals: Mapping[Value, Value],
        weights: Sequence[Sequence[Value]],
        last: int,
    ) -> None:
        self._body, self._originals, self._last = body, originals, last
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
        self._latest = 0  # The chunk of the loss's latest op, or of the latest recomputed one.

    def add(self, op: Op) -> bool:
        """Gives `op` a chunk unless it floats, and returns whether that chunk is final."""
        if self._floats(op):
            self._pass_on(op)
        elif op.tag.role is not Role.BACKWARD:
            self._add_forward(op)
        elif op not in self.chunks and (chunk := self._chunk_of_original(op)) is not None:
            self._latest = self.chunks[op] = chunk
        else:
            return self._add_backward(op)
        return True

    def readers(self, op: Op) -> list[Op]:
        """The ops with a chunk that read the results of `op`, also through floating ones."""
        found = []
        for value in op.outputs:
            for reader in self._body.consumers[value]:
                found += [reader] if reader in self.chunks else self.readers(reader)
        return found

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
        # Each layer may compute the same table, which then has one original for all.
        for value, original in self._originals.items():
            found[original] |= found.pop(value, Chunks())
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
        """A forward op that the cut didn't see makes a residual, for the loss's op before it."""
        if op in self.chunks:
            self._latest = self.chunks[op]
            return
        places = self._places(op.inputs)
        chunk = self._latest if not places or self._latest in places else 0
        for source in filter(None, map(self._body.producers.get, op.inputs)):
            chunk = max(chunk, self.chunks.get(source, 0))
        self.chunks[op] = chunk
        self._present.update(dict.fromkeys(op.outputs, Chunks([chunk])))

    def _chunk_of_original(self, op: Op) -> int | None:
        """The chunk of the forward op that `op` repeats, if it repeats one."""
        if not all(value in self._originals for value in op.outputs):
            return None
        original = self._body.producers.get(self._originals[op.outputs[0]])
        return self.chunks.get(original) if original else None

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
        self._limits.update((value, chunk) for value in op.outputs if value not in self._originals)
        if op.tag.rematerialized:
            self._present.update(dict.fromkeys(op.outputs, Chunks([chunk])))
        # A sum of cotangents, or a narrower one, is less to hand off.
        narrows = op.name == "convert_element_type" and op.outputs[0].nbytes < op.inputs[0].nbytes
        return bool(places) or op in self.tail or narrows or op.has(Trait.ADDS)

    def _where(self, value: Value) -> Chunks:
        return self._present.get(self._originals.get(value, value), Chunks())

    def _places(self, values: Sequence[Value]) -> Chunks:
        """The chunks that have all of `values`, or else the largest of them."""
        return _common(map(self._where, sorted(values, key=lambda value: -value.nbytes)))

    def _limit(self, op: Op) -> int:
        """The last chunk whose backward job can read all operands of `op`."""
        return min((self._limits.get(value, self._last) for value in op.inputs), default=self._last)


def _common(sets: Iterable[Chunks]) -> Chunks:
    """The chunks that are in all `sets`. Where two sets have none in common, the earlier wins.

    For {1, 2}, {0} and {2, 3} that is {2}. An empty set says nothing, and is skipped.
    """
    found = Chunks()
    for chunks in sets:
        if not found:
            found = chunks
        elif not found.isdisjoint(chunks):
            found &= chunks
    return found


def _layer_given(op: Op, position: int) -> int | None:
    """The entry along its first axis that the result of `op` has from an operand, if it is one."""
    [result], operand = op.outputs, op.inputs[position]
    if op.name == "stack" and op.params["axis"] == 0:
        return position
    if op.name == "pad" and operand.shape == (1, *result.shape[1:]):
        return op.params["padding_config"][0][0]
    return None
