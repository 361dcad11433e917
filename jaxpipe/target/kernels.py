"""Which ops of a program XLA runs as one kernel, and so which values ever reach memory.

On a GPU, `tanh(x @ w + b)` is two kernels: the matmul, and one that adds and takes `tanh`. The sum
is never stored. Time and peak memory both follow from that, and counting every op by itself would
overstate either several times.

The ops are visited last to first. Each either joins all the kernels that read it, and is then
computed once in each of them, or becomes the *root* of a kernel of its own.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from jaxpipe.ir.ops import Barrier
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.traits import Trait
from jaxpipe.target.platform import Platform
from jaxpipe.target.prepare import as_compiled


class Kernel(NamedTuple):
    """The op `root`, and the ops that are computed within it. `ops` has both."""

    root: Op
    ops: Sequence[Op]
    reads: Mapping[Value, int]
    """The bytes that it reads of each stored value."""

    @property
    def main(self) -> Op:
        """The op that its time is put down to: its product, if it has one."""
        return next((op for op in self.ops if op.has(Trait.PRODUCT)), self.root)

    @property
    def nbytes(self) -> int:
        """What it reads and writes. An update in place touches only what it changes."""
        root, read = self.root, sum(self.reads.values())
        if not root.has(Trait.UPDATES):
            return read + sum(value.nbytes for value in root.outputs)
        changed = root.inputs[1 if root.name == "dynamic_update_slice" else -1]
        kept = self.reads.get(root.inputs[0], 0) if root.outputs else 0
        return read - kept + changed.nbytes


def is_alias(op: Op) -> bool:
    """Whether each result is the buffer of its operand, as when an axis of length 1 is added."""
    return op.has(Trait.KEEPS_ORDER) and [v.size for v in op.inputs] == [v.size for v in op.outputs]


def fusion_of(program: Program, platform: Platform) -> "Fusion":
    """Found once for each program, since the models of time and memory both ask."""
    return program.once((Fusion, platform), lambda: Fusion(program, platform))


class Fusion:
    """The kernels of a program on a platform.

    Attributes:
      program: The program, after the rewrites of `as_compiled`.
      fused: The values that are computed within the kernels that read them, and never stored.
    """

    def __init__(self, program: Program, platform: Platform) -> None:
        self.program = as_compiled(program)
        self._platform = platform
        self.fused: set[Value] = set()
        self._roots: dict[Op, frozenset[Op]] = {}  # The kernels that each op runs in.
        self._with_product: set[Op] = set()
        self._in_products: set[Op] = set()  # Products, and the ops that are fused into them.
        outputs, consumers = set(program.outputs), self.program.consumers
        for op in reversed(self.program.ops):
            readers = [reader for value in op.outputs for reader in consumers[value]]
            roots = frozenset[Op]().union(*map(self._roots.__getitem__, readers))
            feeds_product = not self._in_products.isdisjoint(readers)
            may_fuse = roots and outputs.isdisjoint(op.outputs)
            may_fuse = may_fuse and (self._product_takes(op) or not feeds_product)
            if may_fuse and self._fuses(op, roots, len(readers)):
                self.fused.update(op.outputs)
                self._roots[op] = roots
                self._with_product.update(roots if op.has(Trait.PRODUCT) else ())
            else:
                self._roots[op] = frozenset([op])
            if op.has(Trait.PRODUCT) or (feeds_product and self._roots[op] != {op}):
                self._in_products.add(op)

    def _fuses(self, op: Op, roots: frozenset[Op], readers: int) -> bool:
        """Whether `op` is computed in each of the kernels `roots`, which read its results."""
        platform = self._platform
        if op.has(Trait.PRODUCT):
            [root, *others] = roots
            is_free = not others and root not in self._with_product and root.name != "store"
            folds = platform.weighs_fusions and root.name == "transpose"
            folds |= platform.adds_in_products and self._is_only_added(op)
            return (platform.fuses_products or folds) and is_free and self._takes(root, op)
        if isinstance(op, Barrier) or not (op.has(Trait.FUSIBLE) or is_alias(op)):
            return False
        if platform.adds_in_products and self._adds_to_product(op):
            return False
        if not all(self._takes(root, op) for root in roots):
            return False
        if not platform.weighs_fusions and readers > 1 and op.has(Trait.TRANSCENDENTAL):
            return False
        if len(roots) == 1:
            return True

        # Each kernel would read the operands, in place of a result that is written only once.
        written = sum(value.nbytes for value in op.outputs)
        operands = sum(self._bytes_behind.get(value, value.nbytes) for value in op.inputs)
        read = written if op.has(Trait.SLICES) else operands
        if platform.weighs_fusions:
            return len(roots) * read <= read + written * (1 + len(roots))
        is_unary = sum(value.size == op.outputs[0].size for value in set(op.inputs)) <= 1
        return readers == 1 or is_unary or read <= written or not self._are_in_series(roots)

    def _is_only_added(self, product: Op) -> bool:
        """Whether `product` is added to an array, and only its shape changes first."""
        value = product.outputs[0]
        while len(readers := self.program.consumers[value]) == 1:
            [op] = readers
            if not (op.has(Trait.VIEW) or is_alias(op)):
                is_summed = op.name == "accumulate" and value.dtype != "float16"
                return is_summed or self._adds_to_product(op)
            value = op.outputs[0]
        return False

    def _adds_to_product(self, op: Op) -> bool:
        """Whether `op` is an addition that cuBLAS does, in the matmul that makes an operand."""
        for value in op.inputs if op.name in ("add", "add_any") else ():
            maker = self.program.producers.get(value)
            if maker and maker.name == "dot_general" and len(self.program.consumers[value]) == 1:
                return True
        return False

    def _are_in_series(self, roots: frozenset[Op]) -> bool:
        """Whether one of the kernels `roots` needs the result of another.

        XLA then stores what both read, even on a CPU. Otherwise each block of a residual network
        would add up the results of all blocks before it again.
        """
        last = max(map(self._positions.__getitem__, roots))
        seen, pending = set[Op](), list(roots)
        while pending:
            for value in pending.pop().outputs:
                for reader in self.program.consumers[value]:
                    if reader in roots:
                        return True
                    if reader not in seen and self._positions[reader] < last:
                        seen.add(reader)
                        pending.append(reader)
        return False

    @cached_property
    def _positions(self) -> dict[Op, int]:
        return {op: i for i, op in enumerate(self.program.ops)}

    def _takes(self, root: Op, op: Op) -> bool:
        if root.has(Trait.PRODUCT) and not op.has(Trait.PRODUCT):
            return self._product_takes(op)
        return root.has(Trait.FUSES_OPERANDS) and not is_alias(root)

    def _product_takes(self, op: Op) -> bool:
        """Whether a product can compute `op` as it reads it. cuBLAS reads only whole arrays."""
        platform = self._platform
        indexing = Trait.VIEW if platform.adds_in_products else Trait.VIEW | Trait.SLICES
        return platform.fuses_products or (platform.weighs_fusions and op.has(indexing))

    @cached_property
    def _bytes_behind(self) -> dict[Value, int]:
        """For what fusible ops make, its size, or that of its operands if they are smaller."""
        found: dict[Value, int] = {}
        for op in self.program.ops:
            if op.has(Trait.FUSIBLE):
                read = sum(found.get(value, value.nbytes) for value in op.inputs)
                found.update((value, min(value.nbytes, read)) for value in op.outputs)
        return found

    @cached_property
    def kernels(self) -> list[Kernel]:
        """In the program's order. Aliases and constants are among them, though they do nothing."""
        members = defaultdict(list)
        for op in self.program.ops:
            for root in self._roots[op]:
                members[root].append(op)
        roots = (op for op in self.program.ops if op in members)
        return [Kernel(root, members[root], self._reads(members[root])) for root in roots]

    def _reads(self, ops: Sequence[Op]) -> dict[Value, int]:
        reads: dict[Value, int] = {}
        for op in ops:
            most = self._most_read(op)
            for value in op.inputs:
                if value not in self.fused:
                    more = value.nbytes if most is None else most
                    reads[value] = min(value.nbytes, reads.get(value, 0) + more)
        return reads

    def _most_read(self, op: Op) -> int | None:
        """A limit on the bytes that `op` reads. A lookup in `tables[0]` reads only its own rows."""
        reader = op
        while (reader.name == "slice" or reader.has(Trait.VIEW)) and reader.outputs[
            0
        ] in self.fused:
            reader, *others = self.program.consumers[reader.outputs[0]]
            if others:
                break
            if reader.name == "gather":
                return reader.outputs[0].nbytes
        return sum(value.nbytes for value in op.outputs) if op.has(Trait.SLICES) else None
