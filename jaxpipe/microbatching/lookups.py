"""Recognizes `x[jnp.arange(len(x)), labels]`, in which each row looks only itself up.

To JAX that is a gather along the rows, which in general needs all of them. But the first column of
its indices depends on no input, so it can be computed while planning, and seen to count the rows.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from jaxpipe.frontend.meshes import under_mesh
from jaxpipe.ir.control import stacked_results, uncarried_operands
from jaxpipe.ir.evaluate import Env, run_op
from jaxpipe.ir.ops import Barrier, Cond, Iteration, Scan
from jaxpipe.ir.program import Op, Program, Value


@dataclass(frozen=True)
class OwnRows:
    """Computes the indices in `program` that depend on none of its inputs."""

    program: Program
    _known: dict[tuple[Value, int, int], int | None] = field(default_factory=dict)

    def along(self, indices: Value, column: int, length: int) -> int | None:
        """The dimension of `indices` along which a `column` counts through `length` rows."""
        key = indices, column, length
        if key not in self._known:
            numbers = self._column(indices, column)
            dims = (dim for dim in range(numbers.ndim) if _counts(numbers, dim, length))
            self._known[key] = next(dims, None)
        return self._known[key]

    def _column(self, indices: Value, column: int) -> np.ndarray:
        """A column of `indices`. One that isn't known is a scalar, which has no dimension."""
        value = self._source(indices)
        while (op := self._producers.get(value)) and _widens(op):
            value = self._source(op.inputs[0])
        if op and op.name == "concatenate" and op.params["dimension"] == value.ndim - 1:
            columns = [(x, i) for x in op.inputs for i in range(x.shape[-1])]
            value, column = columns[column]
        env: Env = {}
        with under_mesh(None):
            is_known = value.shape[:-1] == indices.shape[:-1] and self._compute(value, env)
        return np.asarray(env[value])[..., column] if is_known else np.array(0)

    def _compute(self, value: Value, env: Env) -> bool:
        """Adds `value` to `env`, and returns whether that was possible."""
        if value in env:
            return True
        source = self._source(value)
        op = self._producers.get(source)
        if op is None or source.type != value.type or op.bodies or not op.is_harmless:
            return False
        if not all(not x.is_inexact and self._compute(x, env) for x in op.inputs):
            return False
        if op.name == "axis_index":
            return False
        run_op(op, env)
        env[value] = env[source]
        return True

    def _source(self, value: Value) -> Value:
        while value in self._passed:
            value = self._passed[value]
        return value

    @cached_property
    def _producers(self) -> dict[Value, Op]:
        return {value: op for op in self.program.walk() for value in op.outputs}

    @cached_property
    def _passed(self) -> dict[Value, Value]:
        """What stands behind a value that is only passed on, as a residual is between two scans."""
        passed: dict[Value, Value] = {}
        for op in self.program.walk():
            if isinstance(op, Barrier):
                passed.update(zip(op.outputs, op.inputs, strict=True))
            for body in op.bodies if isinstance(op, Cond | Iteration) else ():
                passed |= uncarried_operands(op, body)
            if isinstance(op, Scan):
                passed |= stacked_results(op)
        return passed


def _widens(op: Op) -> bool:
    return op.name == "convert_element_type" and np.can_cast(
        op.inputs[0].dtype, op.outputs[0].dtype
    )


def _counts(numbers: np.ndarray, dim: int, length: int) -> bool:
    """Whether `numbers` rise evenly to `length` along `dim`, as 0 1 2 3 or 0 0 1 1 do."""
    parts = math.gcd(numbers.shape[dim], length)
    own = np.arange(numbers.shape[dim]) // (numbers.shape[dim] // parts)
    found = np.moveaxis(numbers, dim, -1) // (length // parts)
    return parts == min(numbers.shape[dim], length) > 1 and bool((found == own).all())
