"""Which of a program's traffic a cache serves, if it keeps what was used last."""

from collections.abc import Iterator, Sequence

from jaxpipe.ir.program import Program, Value
from jaxpipe.ir.traits import Trait
from jaxpipe.target.kernels import Kernel, is_alias


def hits(
    program: Program, kernels: Sequence[Kernel], capacity: float, repeats: bool
) -> Iterator[int]:
    """How many of each kernel's bytes are in a cache of `capacity` bytes.

    An array stays there until that much else has been used. A temporary takes the room of one that
    was freed lately, so writing it hits. The program's arguments and results are in memory: that is
    what makes each micro-batch pay for the weights and their gradients. Only a program that
    `repeats` with nothing in between, and whose arrays all fit, finds them where it left them.
    """
    stored = {value for kernel in kernels for value in (*kernel.reads, *kernel.root.outputs)}
    if repeats and sum(value.nbytes for value in stored) <= capacity:
        yield from (kernel.nbytes for kernel in kernels)
        return
    outputs, traffic = set(program.outputs), 0
    used: dict[Value, int] = {}  # The traffic up to the kernel that last used each array.
    for kernel in kernels:
        root = kernel.root
        if is_alias(root):
            pairs = zip(root.inputs, root.outputs, strict=True)
            used |= {alias: used[value] for value, alias in pairs if value in used}
            yield 0
            continue
        sizes = dict(kernel.reads)
        if root.has(Trait.UPDATES):  # It writes into its first operand.
            sizes.pop(root.inputs[0], None)
            temporaries = []
        else:
            temporaries = [value for value in root.outputs if value not in outputs]
        read = (n for x, n in sizes.items() if x in used and traffic - used[x] <= capacity)
        yield sum(read) + sum(x.nbytes for x in temporaries if x.nbytes <= capacity)
        used |= dict.fromkeys((*sizes, *temporaries), traffic)
        traffic += kernel.nbytes
