"""The span pass: chooses what the ranks split in each spanning chunk, and makes it divide.

That is the longest dimension of the chunk's largest weight, such as a head's vocabulary. The pass
needs loops with their backward ops, so that no custom derivative hides what a loss does along that
dimension. It leaves them in the same form, with their `split_lengths`. Where the ranks don't divide
one, it is lengthened: weights are padded before the loop, and gradients cut back after it.
"""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from jaxpipe.ir.loop import Loop, Result
from jaxpipe.ir.ops import Scan
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import Builder, free_values, inputs_behind, rewrite
from jaxpipe.ir.traits import Trait
from jaxpipe.partitioner.gaps import Gaps, Padder, Padding, first_extreme
from jaxpipe.passes.compilation import Compilation
from jaxpipe.passes.local_view import LocalView
from jaxpipe.target.platform import TPU_TILE


def run(compilation: Compilation) -> Compilation:
    for position in range(len(compilation.program.find(Loop))):
        if compilation.program.find(Loop)[position].spans:
            compilation = compilation.with_program(_span(compilation, position))
    return compilation


def _span(compilation: Compilation, position: int) -> Program:
    """The program, with the spanning chunks of its loop at `position` ready to be split."""
    program, loop = compilation.program, compilation.program.find(Loop)[position]
    paddings = _choose_paddings(compilation, loop)
    lengths = {chunk: padding.length for chunk, padding in paddings.items()}
    body = _without_arg_extremes(loop.body, lengths)
    split = tuple(paddings[chunk].padded if chunk in paddings else 0 for chunk in loop.spanning)
    new = loop.with_bodies(body, split_lengths=split)
    program = program.replacing(Loop, lambda each: new if each is loop else each)
    for padding in dict.fromkeys(each for each in paddings.values() if each.gap):
        chunks = [chunk for chunk in paddings if paddings[chunk] == padding]
        program = _ChunkPadder(program, position, chunks, padding).rewritten(program)
    return program


class _ChunkPadder(Padder):
    """Pads every dimension of one length, in some `chunks` of the loop at `position`."""

    def __init__(
        self, program: Program, position: int, chunks: Collection[int], padding: Padding
    ) -> None:
        super().__init__()
        loop = program.find(Loop)[position]
        ops = [op for op in loop.body.ops if op.tag.chunk in chunks and not isinstance(op, Result)]
        gradients = [op for op in loop.results[loop.first_gradient :] if op.tag.chunk in chunks]
        self._ops = {loop, *gradients, *(inner for op in ops for inner in op.walk())}
        self._sums = {op for op in program.ops if op.has(Trait.ADDS)}
        self._padding = padding

    def gaps(self, value: Value) -> Gaps:
        return tuple(self._padding if n == self._padding.length else None for n in value.shape)

    def pads(self, op: Op) -> bool:
        # A tied weight's gradients are added before they are cut back, so that the two can share
        # an accumulator.
        return op in self._ops or (op in self._sums and all(x in self.made for x in op.inputs))


def _padding(length: int, parts: int, ranks: int) -> Padding:
    """If there must be a gap, it also fills a product's tiles, where that adds under 2%."""
    part, tiles = length // parts, ranks * TPU_TILE[1]
    has_gap, to_full_tiles = part % ranks != 0, -part % tiles
    multiple = tiles if has_gap and to_full_tiles < part / 50 else ranks
    return Padding(length, parts, -part % multiple)


def _choose_paddings(compilation: Compilation, loop: Loop) -> dict[int, Padding]:
    """For each spanning chunk that has a weight, the dimension to split."""
    view, ranks = LocalView(compilation, loop), compilation.target.ranks
    found: dict[int, Padding] = {}
    head_leaves: Collection[Value] = ()
    for chunk in reversed(loop.spanning):
        ops = [op for op in loop.body.ops if op.tag.chunk == chunk]
        read = set(free_values(ops))
        weights = [v for v in loop.shared_inputs if v in read and v.size > 1]
        if not weights:
            continue
        weight = max(weights, key=lambda value: value.size)
        dims = sorted(range(weight.ndim), key=lambda dim: (weight.shape[dim], dim), reverse=True)
        options = [_padding(weight.shape[dim], view.parts(weight, dim), ranks) for dim in dims]
        operand = loop.operands[weight]
        leaves = {operand, *inputs_behind(compilation.program.ops, [operand])}
        # An embedding that is tied to the head is split as the head is.
        tied = [x for x in found.values() if x.length in weight.shape and leaves & {*head_leaves}]
        # Split by its width, a table serves a lookup with half the traffic, and no masks.
        only_looks_up = not any(op.holds(Trait.PRODUCT) for op in ops)
        by_width = [x for x in options[1:] if only_looks_up and not x.gap]
        found[chunk] = (tied or by_width or options)[0]
        head_leaves = leaves
    return found


def _without_arg_extremes(body: Program, lengths: dict[Any, int]) -> Program:
    """`body` without an `argmax` along a dimension to be split, as for a model's accuracy.

    No collective combines its parts, so the logits would be gathered for it.
    """

    def rule(length: int | None, builder: Builder, op: Op) -> Sequence[Value] | None:
        length = length or lengths.get(op.tag.chunk)
        if length and isinstance(op, Scan):
            return builder.add(op.with_bodies(rewrite(op.body, partial(rule, length))))
        if op.name in ("argmax", "argmin") and op.inputs[0].shape[op.params["axes"][0]] == length:
            return builder.call(partial(first_extreme, op), op.inputs, op.tag)
        return None

    return rewrite(body, partial(rule, None))
