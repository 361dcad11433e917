"""Running some ops in the form that XLA's CPU compiler needs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpipe.backend.places import read_block
from jaxpipe.ir import compat
from jaxpipe.ir.layout import Axes
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.memories import device_bytes
from jaxpipe.ir.ops import Barrier
from jaxpipe.ir.program import Op, Program
from jaxpipe.sharding.ops import Reshard

ALL_REDUCE_SCOPE = "jaxpipe_all_reduce"
"""The name scope of an `all_to_all` that leaves the same on all devices, as an all-reduce does."""

_MOST_EXCHANGED = 2**19
"""Bytes. For a larger array, what an all-reduce sends matters more than its rounds."""


def adapt_to_cpus(program: Program, pipe_axis: str | None, in_loop: bool = False) -> Program:
    def adapt(op: Op) -> Op:
        if op.bodies:
            inside = pipe_axis, in_loop or isinstance(op, Loop)
            bodies = (
                body.once((adapt_to_cpus, *inside), partial(adapt_to_cpus, body, *inside))
                for body in op.bodies
            )
            return replace(op, bodies=tuple(bodies))
        if in_loop and isinstance(op, Reshard) and op.axes == (pipe_axis,):
            is_small = sum(value.nbytes for value in op.inputs) <= _MOST_EXCHANGED
            return op.specialized(_OneRoundReshard) if is_small else op
        if not in_loop and type(op) is Reshard and len(op.inputs) > 1:
            return op.specialized(_HiddenOffsetsReshard)
        if isinstance(op, Barrier) and compat.CPU_DROPS_BARRIERS:
            return op.specialized(_ArithmeticBarrier)
        return op.specialized(_WeightGradientProduct) if _contracts_rows(op) else op

    return program.with_ops([adapt(op) for op in program.ops])


class _OneRoundReshard(Reshard):
    """A reshard whose all-reduce is one exchange, in which each device sends all others its array.

    Between processes, an all-reduce of any size takes as long as three or four such exchanges.
    """

    def all_reduce(self, x: Any, axes: Axes, combine: str) -> Any:
        with jax.named_scope(ALL_REDUCE_SCOPE):
            terms = lax.all_to_all(lax.broadcast(x, [lax.axis_size(axes)]), axes, 0, 0)
        return reduce({"sum": lax.add, "max": lax.max, "min": lax.min}[combine], terms)


class _HiddenOffsetsReshard(Reshard):
    """A merged reshard whose results are read at offsets that XLA takes for variables.

    XLA fuses each gradient's slice into the optimizer's kernels, and compiles equal kernels once.
    With a constant offset in each, no two layers' kernels would be equal.
    """

    def split(self, joined: Any, sizes: Sequence[int]) -> Sequence[Any]:
        starts = lax.optimization_barrier(list(np.cumsum([0, *sizes[:-1]], dtype=np.int32)))
        each = zip(starts, sizes, strict=True)
        return [read_block(joined, [np.int32(0), start], (len(joined), n)) for start, n in each]


class _ArithmeticBarrier(Barrier):
    """Makes each result depend on an entry of every operand, in a way that XLA can't undo."""

    def run(self, *args: Any) -> Sequence[Any]:
        plain = [bool(device_bytes(value)) and not value.is_key for value in self.inputs]
        entries = [jnp.ravel(x)[0] != 0 for x, usable in zip(args, plain, strict=True) if usable]
        always = sum(entry.astype("int32") for entry in entries) != -1
        return [
            jnp.where(always, x, jnp.zeros_like(x)) if usable else x
            for x, usable in zip(args, plain, strict=True)
        ]


def _contracts_rows(op: Op) -> bool:
    """Whether `op` is a product that sums over all but the last dimension of both operands."""
    if type(op) is not Op or op.name != "dot_general":
        return False
    contracted, batch = op.params["dimension_numbers"]
    return not any(batch) and all(
        value.size and value.ndim > 1 and tuple(dims) == tuple(range(value.ndim - 1))
        for value, dims in zip(op.inputs, contracted, strict=True)
    )


class _WeightGradientProduct(Op):
    """A product that contracts the leading dimensions of both operands, with the two swapped.

    Left as JAX writes it, XLA transposes the cotangent, and computes it a second time for that.
    """

    def run(self, *args: Any) -> Sequence[Any]:
        lhs, rhs = args
        if compat.CPU_READS_TRANSPOSED:
            lhs, rhs = (x.reshape(-1, x.shape[-1]) for x in (lhs, rhs))
        elif lhs.size < rhs.size:  # XLA will transpose the first operand, which is the smaller.
            return self.bind(lhs, rhs)
        rows, precision = tuple(range(lhs.ndim - 1)), self.params["precision"]
        precision = precision[::-1] if isinstance(precision, tuple) else precision
        numbers = (rows, rows), ((), ())
        return [x.T for x in self.bind(rhs, lhs, dimension_numbers=numbers, precision=precision)]
