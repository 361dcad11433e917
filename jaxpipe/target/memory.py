"""An estimate of a device's peak memory, from when each stored array is made and last read.

In `a = x @ w; b = tanh(a) * 2; c = b @ v`, the array `a` lives from the first op until the kernel
that makes `b`, which can write over it. The result of `tanh` is never stored. So the peak is at the
last op, with `b` and `c`. This is a liveness analysis of the kernels that `Fusion` finds.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from jaxpipe.ir.loop import Loop, Pipeline
from jaxpipe.ir.memories import device_bytes
from jaxpipe.ir.ops import Constant, Scan
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.traits import Trait
from jaxpipe.target.buffers import one_step
from jaxpipe.target.kernels import fusion_of, is_alias
from jaxpipe.target.platform import Platform


@dataclass(frozen=True)
class MemoryModel:
    """Finds the peaks of programs with one device's shapes.

    Attributes:
      pipeline_bytes: What a pipeline needs beside its operands and results, by the back end.
      size: The bytes that a value takes in the memory that is counted: the device's, or the host's.
      workspace: The bytes of it that a matmul needs while it runs.
    """

    platform: Platform
    pipeline_bytes: Callable[["MemoryModel", Pipeline], int]
    size: Callable[[Value], int] = device_bytes
    workspace: int = 0

    def step(self, program: Program, donated: Collection[Value]) -> int:
        """The most bytes that a device holds at once in a step, arguments included."""
        kept = sum(self.size(value) for value in program.inputs if value not in donated)
        if self.platform.lends_results:
            return kept + self.peak(program, donated)
        given, results = (sum(map(self.size, each)) for each in (donated, program.outputs))
        return kept + max(given, results) + self.peak(program, counts_outputs=False)

    def peak(
        self, program: Program, owned: Collection[Value] = (), counts_outputs: bool = True
    ) -> int:
        """The most bytes in use at once, by the `owned` inputs and by what `program` makes.

        XLA writes a result over an operand that nothing else needs. Constants lie in the program.
        """
        fusion = fusion_of(program, self.platform)
        ops = list(fusion.program.ops)
        fused = fusion.fused | {op.outputs[0] for op in ops if isinstance(op, Constant)}
        if self.platform.is_cpu:
            ops = _earliest_first(ops, fused)
        # For each value, the stored arrays that reading it reads. Times are positions in `ops`.
        buffers: dict[Value, set[Value]] = defaultdict(set, {value: {value} for value in owned})
        born, last = dict.fromkeys(owned, 0), dict.fromkeys(owned, 0)
        for time, op in enumerate(ops):
            read = set().union(*(buffers[value] for value in op.inputs))
            last.update(dict.fromkeys(read, time))
            if is_alias(op):
                buffers.update(zip(op.outputs, [buffers[v] for v in op.inputs], strict=True))
                continue
            for value in op.outputs:
                if value in fused:
                    buffers[value] = read
                else:
                    buffers[value], born[value], last[value] = {value}, time, time
        returned = set().union(*(buffers[value] for value in program.outputs))
        last.update(dict.fromkeys(returned, len(ops)))
        born = {
            value: time for value, time in born.items() if counts_outputs or value not in returned
        }

        changes = [0] * (len(ops) + 2)
        for value, time in born.items():
            changes[time] += self.size(value)
            changes[last[value] + 1] -= self.size(value)
        scratch = list(map(self._scratch, ops))
        for time, op in enumerate(ops):
            if op.has(Trait.IN_PLACE):
                dying = {b for value in op.inputs for b in buffers[value] if last[b] == time}
                made = (value for value in op.outputs if value in born)
                scratch[time] -= _reused(dying, made, self.size)
        in_use = accumulate(changes)
        return max(held + more for held, more in zip(in_use, [*scratch, 0, 0], strict=True))

    def _scratch(self, op: Op) -> int:
        """What an op needs while it runs, beside its operands and results."""
        if isinstance(op, Pipeline):
            return self.pipeline_bytes(self, op)
        if isinstance(op, Scan):
            step = one_step(op)
            return step.once(self, lambda: self.peak(step))
        if isinstance(op, Loop):
            return self.peak(one_step(op))
        if not (op.bodies or any(map(self.size, op.outputs))):
            return 0
        if op.name == "dot_general":
            return self.workspace
        if op.name == "select_and_scatter_add":  # Max pooling's gradient: an index for each axis.
            return 4 * op.outputs[0].ndim * op.outputs[0].size
        if op.name == "conv_general_dilated":
            return _transposed_bytes(op, [*op.inputs, *op.outputs])
        return max((self.peak(body, counts_outputs=False) for body in op.bodies), default=0)


def _earliest_first(ops: Sequence[Op], fused: Collection[Value]) -> list[Op]:
    """Each op as soon as its operands are stored, which is how XLA keeps a CPU's threads busy."""
    ready: dict[Value, int] = {}
    turns = {}
    for op in ops:
        turns[op] = max((ready.get(value, 0) for value in op.inputs), default=0)
        takes_time = not is_alias(op)
        ready.update((v, turns[op] + (takes_time and v not in fused)) for v in op.outputs)
    return sorted(ops, key=turns.__getitem__)


def _reused(dying: Iterable[Value], results: Iterable[Value], size: Callable[[Value], int]) -> int:
    """The bytes of those `results` that can take the place of a dying operand."""
    spare, made = (Counter((v.type, size(v)) for v in values) for values in (dying, results))
    return sum(nbytes for _, nbytes in (spare & made).elements())


def _transposed_bytes(conv: Op, arrays: Sequence[Value]) -> int:
    """XLA convolves with channels last, and copies each array that has another order."""
    last = arrays[0].ndim - 1
    image, kernel = (0, last, *range(1, last)), (last, last - 1, *range(last - 1))
    each = zip(arrays, conv.params["dimension_numbers"], (image, kernel, image), strict=True)
    return sum(value.nbytes for value, order, native in each if tuple(order) != native)
