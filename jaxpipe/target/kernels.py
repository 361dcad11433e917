"""Which ops of a program XLA runs as one kernel, and so which values ever reach memory.

Time and peak memory both follow from that. Counting every op by itself would overstate either
several times.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from jaxpipe.ir.ops import Barrier
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.traits import Trait, names_with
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
        """The op that its time is charged to: its product, if it has one."""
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
        outputs, consumers = set(program.outputs), self.program.consumers
        for op in reversed(self.program.ops):
            readers = [reader for value in op.outputs for reader in consumers[value]]
            roots = frozenset[Op]().union(*(self._roots[reader] for reader in readers))
            if roots and outputs.isdisjoint(op.outputs) and self._fuses(op, roots, len(readers)):
                self.fused.update(op.outputs)
                self._roots[op] = roots
                self._with_product.update(roots if op.has(Trait.PRODUCT) else ())
            else:
                self._roots[op] = frozenset([op])

    def _fuses(self, op: Op, roots: frozenset[Op], readers: int) -> bool:
        """Whether `op` is computed in each of the kernels `roots`, which read its results."""
        platform = self._platform
        if op.has(Trait.PRODUCT):
            [root, *others] = roots
            is_free = not others and root not in self._with_product and root.name != "store"
            folds = platform.weighs_fusions and root.name == "transpose"
            return (platform.fuses_products or folds) and is_free and self._takes(root, op)
        if isinstance(op, Barrier) or not (op.has(Trait.FUSIBLE) or is_alias(op)):
            return False
        if not all(self._takes(root, op) for root in roots):
            return False
        if not platform.weighs_fusions:
            return readers == 1 or not op.has(Trait.TRANSCENDENTAL)
        # Each kernel would read the operands, in place of a result that is written only once.
        written = sum(value.nbytes for value in op.outputs)
        operands = sum(self._bytes_behind.get(value, value.nbytes) for value in op.inputs)
        read = written if op.has(Trait.SLICES) else operands
        return len(roots) * read <= read + written * (1 + len(roots))

    def _takes(self, root: Op, op: Op) -> bool:
        if root.has(Trait.PRODUCT) and not op.has(Trait.PRODUCT):
            only_indexes = op.has(Trait.VIEW | Trait.SLICES) and self._platform.weighs_fusions
            return self._platform.fuses_products or only_indexes
        return root.has(Trait.FUSES_OPERANDS) and not is_alias(root)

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
        reader, views = op, {"slice", *names_with(Trait.VIEW)}
        while reader.name in views and reader.outputs[0] in self.fused:
            reader, *others = self.program.consumers[reader.outputs[0]]
            if others:
                break
            if reader.name == "gather":
                return reader.outputs[0].nbytes
        return sum(value.nbytes for value in op.outputs) if op.has(Trait.SLICES) else None
