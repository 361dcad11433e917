"""Which layers of a stacked weight a value holds, after the cut has split the stack over the ranks.

A layer's first entry is followed back to the step's argument, by its offset in each array.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import Constraint, SplitStack
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.traits import Trait


@dataclass(frozen=True)
class Stacks:
    """Finds the layers that values in the body of `loop` hold.

    A layer is given as a pair: the stack's position among the step's inputs, and the layer's index.
    """

    program: Program
    loop: Loop

    def scanned(self, value: Value) -> list[tuple[int, int]]:
        """The layer that each step of a scan over `value` reads."""
        if not value.size:
            return []
        step = value.size // value.shape[0]
        found = (self._locate(value, offset) for offset in range(0, value.size, step))
        return [(leaf, self._layer(leaf, offset, step)) for leaf, offset in filter(None, found)]

    def indexed(self, value: Value) -> list[tuple[int, int]]:
        """The layer that `value` is, if it is one, as in a Python loop over a stack."""
        if value.size and (found := self._locate(value, 0)):
            stack = self.program.inputs[found[0]]
            if stack.size > value.size and stack.size in (value.size * n for n in stack.shape[:2]):
                return [(found[0], self._layer(*found, value.size))]
        return []

    def _layer(self, leaf: int, offset: int, size: int) -> int:
        """The number of the layer, of `size` entries, that starts at `offset` in an input.

        The layers lie along one axis, which need not be the first, or along the first few.
        """
        stack = self.program.inputs[leaf]
        places = zip(np.unravel_index(offset, stack.shape), stack.shape, strict=True)
        return next((int(i) for i, n in places if i and n * size == stack.size), offset // size)

    def _locate(self, value: Value, offset: int) -> tuple[int, int] | None:
        """The input, and the offset in it, that the entry at `offset` comes from."""
        while (value := self._operands.get(value, value)) not in self._inputs:
            op = self.loop.body.producers.get(value) or self.program.producers[value]
            if (earlier := _step_back(op, value, offset)) is None:
                return None
            value, offset = earlier
        return self._inputs[value], offset

    @cached_property
    def _operands(self) -> dict[Value, Value]:
        return self.loop.operands

    @cached_property
    def _inputs(self) -> dict[Value, int]:
        return {value: i for i, value in enumerate(self.program.inputs)}


def _step_back(op: Op, result: Value, offset: int) -> tuple[Value, int] | None:
    """The operand of `op`, and the offset in it, behind the entry of `result` at `offset`."""
    if isinstance(op, SplitStack) or (op.name in ("split", "unstack") and op.params["axis"] == 0):
        before = op.outputs[: op.outputs.index(result)]
        return op.inputs[0], offset + sum(value.size for value in before)
    if op.name in ("slice", "transpose") and result.ndim:
        [operand], index = op.inputs, np.array(np.unravel_index(offset, result.shape))
        if op.name == "slice":
            index = op.params["start_indices"] + index * (op.params["strides"] or 1)
        else:
            index = index[np.argsort(op.params["permutation"])]
        return operand, int(np.ravel_multi_index(tuple(index), operand.shape))
    if op.name == "concatenate" and op.params["dimension"] == 0:
        for value in op.inputs:
            if offset < value.size:
                return value, offset
            offset -= value.size
    same_entries = op.has(Trait.ARITHMETIC | Trait.VIEW) or isinstance(op, Constraint)
    if same_entries or op.name == "stop_gradient":
        return next(((value, offset) for value in op.inputs if value.size == result.size), None)
    return None
