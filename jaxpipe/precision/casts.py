"""Makes casts, and then merges them and moves them to where they cost least."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jax import lax

from jaxpipe.ir.ops import Cond, Iteration
from jaxpipe.ir.program import Op, Program, Tag, Value
from jaxpipe.ir.rewrite import Builder, prune
from jaxpipe.precision.policy import FLOAT32, rearranges

_CONVERT = lax.convert_element_type_p


class Caster(Builder):
    """A builder that casts a value to a type at most once, and never up and back down."""

    def __init__(self, low: Any) -> None:
        super().__init__()
        self.low = low
        self._casts: dict[tuple[Value, Any], Value] = {}

    def cast(self, value: Value, dtype: Any, tag: Tag) -> Value:
        if value.dtype == dtype:
            return value
        if (value, dtype) not in self._casts:
            result = Value(value.shape, dtype)
            self.add(_Cast((value,), (result,), tag, name=_CONVERT.name))
            self._casts[value, dtype] = result
            if value.dtype == self.low:
                self._casts[result, self.low] = value
        return self._casts[value, dtype]

    def narrowed(self, value: Value) -> Value:
        """A new value like `value`, in the low type if that is a float32."""
        return Value(value.shape, self.low) if value.dtype == FLOAT32 else value.fresh()

    def copy_low(self, op: Op, inputs: Sequence[Value]) -> tuple[Value, ...]:
        """Adds `op` again, with low operands and results in place of its float32 ones."""
        inputs = [self.cast(v, self.low, op.tag) if v.dtype == FLOAT32 else v for v in inputs]
        params = dict(op.params)
        for key in ("preferred_element_type", "new_dtype", "out_dtype"):
            if params.get(key) is not None and params[key] == FLOAT32:
                params[key] = self.low
        outputs = tuple(map(self.narrowed, op.outputs))
        return self.add(replace(op, inputs=tuple(inputs), outputs=outputs, params=params))


class _Cast(Op):
    """A conversion to the type of its result."""

    def run(self, *args: Any) -> Sequence[Any]:
        return [lax.convert_element_type(args[0], self.outputs[0].dtype)]


def with_result_types(program: Program, dtypes: Sequence[Any], low: Any) -> Program:
    builder = Caster(low)
    builder.ops += program.ops
    tags = list(map(program.tag_of, program.outputs))
    results = [builder.cast(*each) for each in zip(program.outputs, dtypes, tags, strict=True)]
    return builder.program(program.inputs, results)


def place_casts(program: Program, low: Any) -> Program:
    """Moves each cast to the low type back through views, and out of loops and branches.

    A weight is then cast once and as a whole. A value that is only read low is cast where it is
    made, so that the low copy is the one that crosses a cut or is saved for the backward pass.
    """
    return prune(_place(program, [False] * len(program.inputs), low), marks=True)


def _place(program: Program, arrives_low: Sequence[bool], low: Any) -> Program:
    """`place_casts` for one body. `arrives_low` marks the inputs that its caller has cast."""
    builder = Caster(low)
    wide = _read_as_they_are(program, low)
    inputs = [
        builder.narrowed(value) if flag else value
        for value, flag in zip(program.inputs, arrives_low, strict=True)
    ]
    env = dict(zip(program.inputs, inputs, strict=True))
    for op in program.ops:
        reads_low = _reads_low(op, wide, low)
        args = [
            builder.cast(env[value], low, op.tag) if flag else env[value]
            for value, flag in zip(op.inputs, reads_low, strict=True)
        ]
        results: Sequence[Value]
        if _casts_between(op, FLOAT32, low) or _casts_between(op, low, FLOAT32):
            results = [builder.cast(args[0], op.outputs[0].dtype, op.tag)]
        elif rearranges(op) and any(reads_low):
            results = builder.copy_low(op, args)
        else:
            # A body takes its op's last operands: all but a cond's index, for example.
            bodies = tuple(
                _place(b, reads_low[len(args) - len(b.inputs) :], low) for b in op.bodies
            )
            results = builder.copy(replace(op, bodies=bodies), args)
        for old, new in zip(op.outputs, results, strict=True):
            only_low = old.dtype == FLOAT32 and old not in wide
            env[old] = builder.cast(new, low, op.tag) if only_low else new
    return builder.program(inputs, [env[value] for value in program.outputs])


def _read_as_they_are(program: Program, low: Any) -> set[Value]:
    """The values for which a low copy would not do."""
    wide = set(program.outputs)
    for op in reversed(program.ops):
        reads_low = _reads_low(op, wide, low)
        wide.update(value for value, flag in zip(op.inputs, reads_low, strict=True) if not flag)
    return wide


def _reads_low(op: Op, wide: set[Value], low: Any) -> list[bool]:
    """For each operand, whether it is a float32 that `op` only uses cast to the low type."""
    if isinstance(op, Iteration | Cond):
        inside = set().union(*(_read_as_they_are(body, low) for body in op.bodies))
        each = zip(*(body.inputs for body in op.bodies), strict=True)
        flags = [same[0].dtype == FLOAT32 and inside.isdisjoint(same) for same in each]
        if isinstance(op, Cond):
            return [False, *flags]
        consts, carries, stacked = op.parts(flags)
        return [*consts, *[False] * len(carries), *stacked]
    passes = _casts_between(op, FLOAT32, low) or (rearranges(op) and wide.isdisjoint(op.outputs))
    return [passes and value.dtype == FLOAT32 for value in op.inputs]


def _casts_between(op: Op, source: Any, target: Any) -> bool:
    types = [value.dtype for value in (*op.inputs, *op.outputs)]
    return op.name == _CONVERT.name and types == [source, target]
