"""Which of a program's traffic a cache serves, if it keeps what was used last."""

from collections.abc import Collection, Iterator, Sequence

from jaxpipe.ir.ops import Constant
from jaxpipe.ir.program import Program, Value
from jaxpipe.ir.traits import Trait
from jaxpipe.target.kernels import Kernel, is_alias


def hits(
    program: Program, kernels: Sequence[Kernel], capacity: float, kept: Collection[Value]
) -> Iterator[int]:
    """How many of each kernel's bytes are in a cache of `capacity` bytes.

    An array is there if all traffic since the start of the last kernel that used it would fit. A
    temporary takes the room of one that was freed lately, so writing it hits. The program's
    arguments, constants and results are in memory: that is what makes each micro-batch pay for the
    weights and their gradients. Only those that are `kept` from one step of a scan to the next may
    still be in the cache.
    """
    results = set(program.outputs).difference(kept)
    for op in (kernel.root for kernel in reversed(kernels) if is_alias(kernel.root)):
        results.update(x for x, y in zip(op.inputs, op.outputs, strict=True) if y in results)
    sizes = [0 if _is_idle(kernel) else kernel.nbytes for kernel in kernels]
    traffic, used = 0, dict.fromkeys(kept, -sum(sizes))  # The traffic before each one's last use.
    for kernel, size in zip(kernels, sizes, strict=True):
        root, reads = kernel.root, dict(kernel.reads)
        if _is_idle(kernel):
            pairs = zip(root.inputs, root.outputs, strict=False)
            used |= {alias: used[value] for value, alias in pairs if value in used}
            yield 0
            continue
        written = [value for value in root.outputs if value not in results]
        if root.has(Trait.UPDATES) and root.outputs:  # It writes into its first operand.
            reads.pop(root.inputs[0], None)
            written = []
        read = (n for x, n in reads.items() if x in used and traffic - used[x] <= capacity)
        yield sum(read) + sum(value.nbytes for value in written if value.nbytes <= capacity)
        used |= dict.fromkeys((*reads, *written), traffic)
        traffic += size


def _is_idle(kernel: Kernel) -> bool:
    return isinstance(kernel.root, Constant) or is_alias(kernel.root)
