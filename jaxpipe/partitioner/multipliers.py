"""Finds what is known, before a step runs, of a value that multiplies or divides a sum's terms.

In `scan(lambda x, w: x @ (w / jnp.sqrt(64.0)), ...)`, the divisor of the gradient is computed
before the forward scan, and reaches the backward one as an operand. It is still the number 8.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np

from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import Alias, Barrier, Constant, Iteration, SplitStack, While
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.traits import Trait

_MOST_GROWTH = 2.0**10
"""A known factor may make a term this many times larger. Models' own multipliers stay below it.

Terms in float16 or in 8 bits have no such margin, and may not grow at all.
"""

_MOST_OPS = 64
"""A value is followed back through this many ops. An activation's would go through every layer."""

_MOST_CASES = 4096
"""An op is tried on up to this many combinations of its operands' numbers."""

_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "abs": np.abs,
    "add": np.add,
    "div": np.divide,
    "exp": np.exp,
    "integer_pow": lambda x, y: x**y,
    "log": np.log,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "neg": np.negative,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sqrt": np.sqrt,
    "square": np.square,
    "sub": np.subtract,
}
"""What these ops make of floats. Planning runs nothing on a device, so NumPy stands in for JAX."""


class Multipliers:
    """Answers for the values of `program` and of its bodies."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._known: dict[Value, np.ndarray | None] = {}

    def are_safe(self, op: Op, terms: Collection[int], is_gradient: bool) -> bool:
        """Whether `op`, which is linear in its operands at `terms`, may run on each term of a sum.

        It may if its other operands are known to keep finite terms finite. The gradient of
        low-rank factors, as in `x @ (w + alpha * (a @ b))`, also takes the stored `a` and `b` and
        the scalar `alpha` to be finite. Summing first would need an accumulator as large as `w`.
        """
        multipliers = [x for i, x in enumerate(op.inputs) if i not in terms and x.is_inexact]
        growth = 1.0 if any(map(_overflows_soon, op.outputs)) else _MOST_GROWTH
        if all(self._is_moderate(value, growth, op.name == "div") for value in multipliers):
            return True
        if not (is_gradient and all(map(self._is_stored, multipliers))):
            return False
        if op.name == "mul" and growth > 1 and all(value.size == 1 for value in multipliers):
            return self._feeds_low_rank_products(op.outputs[0])
        return _is_low_rank(op, terms)

    @cached_property
    def ops(self) -> Sequence[Op]:
        """All ops, nested ones too. A body that several ops share is listed once."""
        found, seen = list(self._program.ops), set()
        for op in found:
            for body in op.bodies:
                if body not in seen:
                    seen.add(body)
                    found += body.ops
        return found

    def _is_moderate(self, value: Value, growth: float, divides: bool = False) -> bool:
        numbers = self._numbers(value)
        if numbers is None:
            return False
        sizes = np.abs(numbers.astype(complex))
        return bool(np.all(sizes >= 1 / growth if divides else sizes <= growth))

    def _feeds_low_rank_products(self, value: Value) -> bool:
        """Whether only such products read `value`, or its views and casts."""
        for op in self._readers[value]:
            if op.has(Trait.VIEW) or op.name == "convert_element_type":
                if not self._feeds_low_rank_products(op.outputs[0]):
                    return False
            elif not _is_low_rank(op, [op.inputs.index(value)]):
                return False
        return bool(self._readers[value])

    def _is_stored(self, value: Value, depth: int = 0) -> bool:
        """Whether `value` is made of the step's inputs by copies, casts and multiplications."""
        if self._is_moderate(value, _MOST_GROWTH):
            return True
        op = self._producers.get(value)
        sources: Sequence[Value]
        if value in self._copied:
            sources = self._copied[value]
        elif op is None or isinstance(op, Constant):
            return True
        elif op.name == "div" and self._is_moderate(op.inputs[1], _MOST_GROWTH, divides=True):
            sources = op.inputs[:1]
        else:
            sources = op.inputs if op.name in ("convert_element_type", "mul") else ()
        if not sources or depth == _MOST_OPS:
            return False
        return all(self._is_stored(source, depth + 1) for source in set(sources))

    def _numbers(self, value: Value, depth: int = 0) -> np.ndarray | None:
        """The numbers that `value` can hold, or None if the step's inputs decide them."""
        if value not in self._known:
            numbers = self._find_numbers(value, depth) if depth < _MOST_OPS else None
            if numbers is None and value.dtype == jnp.bool_:
                numbers = np.array([False, True])
            elif numbers is None and value.dtype in (jnp.int4, jnp.uint4, jnp.int8, jnp.uint8):
                limits = jnp.iinfo(value.dtype)
                numbers = np.arange(limits.min, limits.max + 1).astype(value.dtype)
            self._known[value] = numbers
        return self._known[value]

    def _find_numbers(self, value: Value, depth: int) -> np.ndarray | None:
        op = self._producers.get(value)
        if isinstance(op, Constant):
            is_extended = jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended)
            if is_extended or isinstance(op.value, jax.core.Tracer):
                return None
            return np.asarray(op.value, value.dtype).ravel()
        is_cast = op is not None and op.name == "convert_element_type"
        is_real = jax.dtypes.issubdtype(value.dtype, jnp.floating)
        computes = op is not None and (is_cast or (is_real and op.name in _FUNCTIONS))
        operands = []
        for source in op.inputs if op and computes else self._copied.get(value, ()):
            if (numbers := self._numbers(source, depth + 1)) is None:
                return None
            operands.append(numbers)
        if op and computes:
            return _computed(op, operands)
        return np.unique(np.concatenate(operands)) if operands else None

    @cached_property
    def _readers(self) -> dict[Value, list[Op]]:
        found = defaultdict(list)
        for op in self.ops:
            for value in op.inputs:
                found[value].append(op)
        return found

    @cached_property
    def _producers(self) -> dict[Value, Op]:
        return {value: op for op in self.ops for value in op.outputs}

    @cached_property
    def _copied(self) -> dict[Value, list[Value]]:
        """The values from which each value only copies its entries. A carry's list is empty."""
        found: dict[Value, list[Value]] = defaultdict(list)
        carries: list[Value] = []
        for op in self.ops:
            if isinstance(op, Alias | Barrier):
                found.update((y, [x]) for x, y in zip(op.inputs, op.outputs, strict=True))
            elif op.has(Trait.REARRANGES):
                found.update((y, list(op.inputs)) for y in op.outputs)
            elif op.name == "select_n":
                found[op.outputs[0]] = list(op.inputs[1:])
            elif op.name == "dynamic_slice" or isinstance(op, SplitStack):
                found.update((y, [op.inputs[0]]) for y in op.outputs)
            for body in op.bodies:
                for inner, outer in zip(body.inputs, op.body_operands(), strict=True):
                    found[inner].append(outer)
                if isinstance(op, Iteration):
                    carries += [*op.parts(body.inputs).carries, *op.outputs[: op.carries]]
                if not isinstance(op, Loop | While):
                    for outer, inner in zip(op.outputs, body.outputs, strict=True):
                        found[outer].append(inner)
        return {**found, **{value: [] for value in carries}}


@np.errstate(all="ignore")
def _computed(op: Op, operands: Sequence[np.ndarray]) -> np.ndarray | None:
    """What a cast, or one of `_FUNCTIONS`, makes of each combination of its operands' numbers."""
    dtype = op.outputs[0].dtype
    if op.name == "convert_element_type":
        return operands[0].astype(dtype)
    if any(map(np.iscomplexobj, operands)):
        return None
    cases = [np.unique(numbers.astype(float)) for numbers in operands]
    if math.prod(map(len, cases)) > _MOST_CASES:
        return None
    exponent = [float(op.params["y"])] if op.name == "integer_pow" else []
    return _FUNCTIONS[op.name](*np.meshgrid(*cases), *exponent).ravel().astype(dtype)


def _is_low_rank(op: Op, terms: Collection[int]) -> bool:
    """Whether `op` is a product whose operands at `terms` are larger than its other arrays."""
    others = [*(x for i, x in enumerate(op.inputs) if i not in terms), *op.outputs]
    summed = sum(op.inputs[i].size for i in terms)
    return op.has(Trait.PRODUCT) and summed > sum(value.size for value in others)


def _overflows_soon(value: Value) -> bool:
    return value.is_inexact and (value.dtype == jnp.float16 or value.itemsize == 1)
