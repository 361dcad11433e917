"""Finds what depends on what in a program, and which ops are the same computation."""

import inspect
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxpipe.ir import compat
from jaxpipe.ir.control import fixed_point
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import (
    Barrier,
    Collective,
    Cond,
    Constant,
    CustomDerivative,
    Iteration,
    ShardMap,
    While,
)
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.traits import Trait

Visitor = Callable[[Op, bool, bool], bool]

_LARGEST_COMPARED = 4096
"""Entries. A larger NumPy array in an op's parameters is compared by identity, not by value."""

_SIMPLE = type(None), int, str, np.dtype

_ACTIVATIONS = inspect.getfile(jax.nn.softmax)


def taint(
    program: Program, tainted: Sequence[bool], visit: Visitor, guarded: bool = False
) -> list[bool]:
    """Follows a property from a program's inputs to its outputs, through control flow.

    `visit(op, reads, guarded)` is called for each op without a body, and for a micro-batch loop. It
    is told whether the op reads a tainted value, and whether one decides if the op runs. It returns
    whether the results are tainted. In a loop it may be called again, with more taint.
    """
    found = {value for value, flag in zip(program.inputs, tainted, strict=True) if flag}
    for op in program.ops:
        flags = [value in found for value in op.inputs]
        if isinstance(op, Cond):
            each = [taint(body, flags[1:], visit, guarded or flags[0]) for body in op.bodies]
            results = [flags[0] or any(same) for same in zip(*each, strict=True)]
        elif isinstance(op, Iteration):
            results = _taint_loop(op, flags, visit, guarded)
        elif isinstance(op, Barrier):
            results = flags
        elif op.bodies and len(op.body.inputs) == len(flags):
            results = taint(op.body, flags, visit, guarded)
        else:
            if isinstance(op, Loop):  # Its first operands are not its body's.
                taint(op.body, flags[len(flags) - len(op.body.inputs) :], visit, guarded)
            results = [visit(op, any(flags), guarded)] * len(op.outputs)
        found.update(value for value, flag in zip(op.outputs, results, strict=True) if flag)
    return [value in found for value in program.outputs]


def _taint_loop(op: Iteration, flags: list[bool], visit: Visitor, guarded: bool) -> list[bool]:
    """`taint` for a scan or a while loop. The number of trips counts as one more carry."""
    consts, start, stacked = op.parts(flags)

    def step(known: list[bool]) -> tuple[list[bool], list[bool]]:
        *carries, trips = known
        inputs = [*consts, *carries, *stacked]
        test = isinstance(op, While) and taint(op.test, inputs, visit, guarded or trips)[0]
        results = taint(op.body, inputs, visit, guarded or test)
        return [*(flag or test for flag in results[: op.carries]), test], results[op.carries :]

    (*carries, _), stacks = fixed_point([*start, False], step, operator.or_)
    return [*carries, *stacks]


def signature(op: Op) -> Hashable:
    """Equal for two ops only if they compute the same from the same operands."""
    results = tuple([(value.shape, value.dtype, value.weak) for value in op.outputs])
    if type(op) is Op and not op.bodies:  # This is the usual case.
        return op.name, op.primitive, frozen(op.params), op.context, results
    bodies = tuple(body.once(signature, partial(program_signature, body)) for body in op.bodies)
    parameters = _activation(op) or frozen(op.params), frozen(op.attributes()), op.context
    return type(op).__qualname__, op.name, op.primitive, parameters, results, bodies


def _activation(op: Op) -> Hashable:
    """Which function of `jax.nn` a custom derivative is, if its rule is from there too.

    Each call has a rule object of its own, so equal calls would seem to differ. A user's rule may
    close over anything, but those of `jax.nn` don't, so their source lines identify them.
    """
    if not isinstance(op, CustomDerivative) or op.is_vjp:
        return None
    primal, rule = compat.unclose(op.params["call_jaxpr"])[0], op.params["jvp_jaxpr_fun"]
    if primal.debug_info.func_filename == rule.debug_info.func_filename == _ACTIVATIONS:
        return primal.debug_info.func_src_info, rule.debug_info.func_src_info
    return None


def program_signature(program: Program) -> Hashable:
    """Equal for two programs only if they compute the same from the same inputs."""
    numbers = {value: i for i, value in enumerate(program.inputs)}
    ops = []
    for op in program.ops:
        ops.append((signature(op), tuple(numbers[value] for value in op.inputs)))
        for value in op.outputs:
            numbers[value] = len(numbers)
    inputs = tuple(value.type for value in program.inputs)
    return inputs, tuple(ops), tuple(numbers[value] for value in program.outputs)


def frozen(item: Any) -> Hashable:
    """A parameter in a form that can be hashed, and is equal only for equal parameters."""
    if isinstance(item, _SIMPLE):
        return item
    if isinstance(item, (list, tuple)):
        return tuple(map(frozen, item))
    if isinstance(item, (dict, Mapping)):
        return tuple(zip(item, map(frozen, item.values()), strict=True))
    if isinstance(item, Op):
        return signature(item), tuple(value.type for value in item.inputs)
    if isinstance(item, float | complex | np.generic | np.ndarray) and (
        np.size(item) <= _LARGEST_COMPARED
    ):
        array = np.asarray(item)  # By bytes: 0.0 == -0.0, and a NaN is not itself.
        return array.dtype, array.shape, array.tobytes()
    try:
        hash(item)
    except TypeError:
        return "object", id(item)
    return item


def uses_axis(op: Op, axis: str | None) -> bool:
    """Whether `op`, or an op in it, is a `shard_map` or a collective that names a mesh axis."""
    for inner in op.walk():
        specs = (*inner.in_specs, *inner.out_specs) if isinstance(inner, ShardMap) else ()
        if axis in jax.tree.leaves([list(compat.spec_entries(spec)) for spec in specs]):
            return True
        if isinstance(inner, Collective) and axis in inner.axes:
            return True
    return False


def literal(program: Program, value: Value) -> np.ndarray | None:
    """The number that all entries of `value` are, if it is a literal, broadcast or converted."""
    op = program.producers.get(value)
    if op is not None and op.name in ("broadcast_in_dim", "convert_element_type"):
        number = literal(program, op.inputs[0])
        with np.errstate(all="ignore"):
            return None if number is None else number.astype(value.dtype)
    is_number = not (value.ndim or jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended))
    if isinstance(op, Constant) and is_number and not isinstance(op.value, jax.core.Tracer):
        return np.asarray(op.value, value.dtype)
    return None


def only_rounds(cast: Op) -> bool:
    """Whether a cast is between floats of 16 bits or more. A coarser one quantizes on purpose."""
    return all(value.is_inexact and value.itemsize > 1 for value in (*cast.inputs, *cast.outputs))


def only_sums(body: Program, start: Value, end: Value) -> bool:
    """Whether a scan's body only adds to the carry that enters as `start` and leaves as `end`."""
    value = start
    while value not in body.outputs and len(readers := body.consumers[value]) == 1:
        [op] = readers
        adds = op.has(Trait.ADDS) or (op.name == "scatter-add" and op.inputs[0] is value)
        adds |= op.name == "convert_element_type"  # From a weak type, as of the start `0.0`.
        if not adds or op.inputs.count(value) > 1 or op.outputs[0].type != value.type:
            return False
        value = op.outputs[0]
    return value is end and body.outputs.count(end) == 1 and not body.consumers[end]


class DisjointSets:
    """Union-find. Each set is named by one of its members, which `find` returns."""

    def __init__(self) -> None:
        self._parents: dict[Any, Any] = {}

    def find(self, item: Any) -> Any:
        root = item
        while root in self._parents:
            root = self._parents[root]
        while item in self._parents:
            self._parents[item], item = root, self._parents[item]
        return root

    def join(self, items: Iterable[Any]) -> None:
        roots = list(dict.fromkeys(map(self.find, items)))
        self._parents.update((root, roots[0]) for root in roots[1:])
