"""A device's two memories: its own, and its host's, which it reaches over a slow link.

JAX writes the memory into each array's type, and refuses an op on a mixture. The passes would all
have to respect that. So until the lower pass a value's type says nothing of its memory, and a
`device_put` between the two is `change_memory`, an elementwise op that changes nothing. `in_host`
finds again what JAX's types said. The lower pass then makes the real copies, as `HostCopy`s.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import Alias, Barrier, Collective, Iteration
from jaxpipe.ir.program import Op, Program, Tag, Value

HOST_KIND = "pinned_host"
"""The `memory_kind` of a sharding in host memory."""

change_memory_p = Primitive("change_memory")
"""Asks for its operand in host memory if `to_host`, and else in the device's."""
change_memory_p.def_impl(lambda x, to_host: x)
change_memory_p.def_abstract_eval(lambda x, to_host: x)
mlir.register_lowering(change_memory_p, lambda _, x, to_host: [x])
ad.deflinear2(change_memory_p, lambda x, _, to_host: [change_memory_p.bind(x, to_host=not to_host)])
batching.defvectorized(change_memory_p)


def change_memory(value: Value, to_host: bool, tag: Tag) -> Op:
    primitive, params = change_memory_p, {"to_host": to_host}
    return Op(
        (value,), (value.fresh(),), tag, name=primitive.name, primitive=primitive, params=params
    )


def is_offload(op: Op) -> bool:
    """Whether `op` asks for its operand in host memory."""
    return op.primitive is change_memory_p and op.params["to_host"]


def is_fetch(op: Op) -> bool:
    """Whether `op` asks for its operand in the device's memory."""
    return op.primitive is change_memory_p and not op.params["to_host"]


def changes_memory(program: Program) -> bool:
    """Whether any op in `program`, or nested in it, is a `change_memory`."""

    def search() -> bool:
        return any(
            op.primitive is change_memory_p or any(map(changes_memory, op.bodies))
            for op in program.ops
        )

    return program.once(changes_memory, search)


def is_host_type(aval: Any) -> bool:
    """Whether one of JAX's abstract values is that of an array in host memory."""
    return getattr(aval, "memory_space", None) == jax.memory.Space.Host


def copied(x: Any, to_host: bool) -> Any:
    """The array or tracer `x` in host memory, or in the device's."""
    return jax.device_put(x, jax.memory.Space.Host if to_host else jax.memory.Space.Device)


class HostValue(Value):
    """In a lowered program, a value that lies in host memory."""

    __slots__ = ()

    @staticmethod
    def like(value: Value) -> "HostValue":
        return HostValue(value.shape, value.dtype, value.weak, value.layout)

    def fresh(self) -> Value:
        return replace(self)


def device_bytes(value: Value) -> int:
    """The room that a value of a lowered program takes in the device's own memory."""
    return 0 if isinstance(value, HostValue) else value.nbytes


def host_bytes(value: Value) -> int:
    return value.nbytes - device_bytes(value)


@dataclass(frozen=True, eq=False, kw_only=True)
class HostCopy(Op):
    """Copies its operand to host memory, or from there."""

    name: str = "device_put"
    to_host: bool

    def run(self, *args: Any) -> Sequence[Any]:
        return [copied(args[0], self.to_host)]


def is_pairwise(op: Op) -> bool:
    """Whether each result of `op` is made from the operand at its own position alone."""
    return isinstance(op, Alias | Barrier | Collective) and len(op.inputs) == len(op.outputs)


def in_host(program: Program, inputs: Iterable[Value] = ()) -> set[Value]:
    """The values of `program` that JAX would type as in host memory, if it types `inputs` so.

    As in JAX, an op's results are where its operands are, and scalar operands don't count. The
    accumulators of a micro-batch loop are always on the device.
    """
    found = set(inputs)
    if not (found or changes_memory(program)):
        return found
    for op in program.ops:
        flags: Sequence[bool]
        if op.primitive is change_memory_p:
            flags = [is_offload(op)]
        elif isinstance(op, Loop):
            continue
        elif spaces := op.params.get("out_memory_spaces"):  # `compute_on` states them.
            flags = [space == jax.memory.Space.Host for space in spaces]
        elif is_pairwise(op):
            flags = [value in found for value in op.inputs]
        elif op.bodies:
            flags = _results_in_host(op, [value in found for value in op.body_operands()])
        else:
            flags = [any(value.ndim and value in found for value in op.inputs)] * len(op.outputs)
        found.update(value for value, flag in zip(op.outputs, flags, strict=True) if flag)
    return found


def _results_in_host(op: Op, operands: Sequence[bool]) -> list[bool]:
    def of(body: Program) -> list[bool]:
        found = in_host(body, (v for v, flag in zip(body.inputs, operands, strict=True) if flag))
        return [value in found for value in body.outputs]

    bodies = [op.body] if isinstance(op, Iteration) else op.bodies
    each = (body.once((in_host, *operands), partial(of, body)) for body in bodies)
    return list(map(any, zip(*each, strict=True)))
