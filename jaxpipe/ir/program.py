"""Programs, their ops and their values."""

from __future__ import annotations

import contextlib
import enum
import gc
import math
import os
import site
import sysconfig
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import Primitive

from jaxpipe.ir.layout import Layout

_OURS = str(Path(__file__).parents[1]) + os.sep
_INSTALLED = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), *site.getsitepackages())
_LIBRARIES = (_OURS, "<frozen", *(path + os.sep for path in (*_INSTALLED, *jax.__path__)))
source_info_util.register_exclusion(_OURS)


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """An array that one op defines. Two values are equal only if they are the same object.

    Until the partition pass a value has its global shape and no layout. From then on it has a
    layout, and the shape of one device's part.
    """

    shape: tuple[int, ...]
    dtype: Any
    weak: bool = False
    layout: Layout | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_key(self) -> bool:
        return jax.dtypes.issubdtype(self.dtype, jax.dtypes.prng_key)

    @property
    def is_inexact(self) -> bool:
        return jax.dtypes.issubdtype(self.dtype, jnp.inexact)

    @property
    def type(self) -> tuple[tuple[int, ...], Any]:
        return self.shape, self.dtype

    @property
    def struct(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype, weak_type=self.weak)

    def fresh(self) -> Value:
        """A new value of the same type."""
        return Value(self.shape, self.dtype, self.weak, self.layout)


class Role(enum.Enum):
    """The part of a train step that an op belongs to."""

    FORWARD = "F"
    BACKWARD = "B"
    WEIGHT_GRADIENT = "W"
    OPTIMIZE = "O"


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """One call of `jax.checkpoint`. Its ops are inlined, so that a cut can fall among them."""

    policy: Callable[..., bool] | None
    prevent_cse: bool


@dataclass(frozen=True, slots=True)
class Tag:
    """What an op is for and where it came from. An op that a pass inserts copies its tag.

    Attributes:
      role: Outside a micro-batch loop, what the user wrote is `OPTIMIZE`.
      chunk: The chunk that the op serves, or None if it serves the whole model.
      rank: The rank that runs the op, or None for the whole mesh.
      scope: The name scopes around the op, joined by slashes.
      source: JAX's record of the user's stack.
      checkpoints: The calls of `jax.checkpoint` around the op, the outermost first.
    """

    role: Role = Role.OPTIMIZE
    chunk: int | None = None
    rank: int | None = None
    scope: str = ""
    source: Any = None
    checkpoints: tuple[Checkpoint, ...] = ()

    @property
    def where(self) -> str:
        """The user's line, such as "train.py:41, in train_step"."""
        return describe_source(self.source) if self.source else ""


def users_line() -> str:
    """Where the user's code is now, in the form of `Tag.where`."""
    return describe_source(source_info_util.current())


def describe_source(source: Any) -> str:
    """The innermost line that is not an installed library's; failing that, not JAX's."""
    for frame in source.traceback.frames if source.traceback else ():
        if not frame.file_name.startswith(_LIBRARIES):
            return f"{frame.file_name}:{frame.line_num}, in {frame.function_name}"
    place, _, function = source_info_util.summarize(source).partition(" (")
    return f"{place.rpartition(':')[0]}, in {function.removesuffix(')')}" if function else place


@dataclass(frozen=True, eq=False, slots=True)
class Op:
    """One operation: a JAX primitive, control flow, or something of jaxpipe's own.

    Attributes:
      name: The primitive's name. Passes tell ops apart by it.
      run: `run(op, *arrays)` stages the op and returns its list of results.
      bodies: The programs that the op calls. They close over nothing.
      effect: Whether the op, or one in its bodies, must run even if nothing reads its results.
    """

    name: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    run: Callable[..., Sequence[Any]]
    params: Mapping[str, Any] = field(default_factory=dict)
    tag: Tag = Tag()
    bodies: tuple[Program, ...] = ()
    primitive: Primitive | None = None
    effect: bool = False

    @property
    def body(self) -> Program:
        return self.bodies[-1]

    def rewired(self, inputs: Sequence[Value], outputs: Sequence[Value], tag: Tag) -> Op:
        """`dataclasses.replace` for what passes change most, several times faster."""
        rest = self.bodies, self.primitive, self.effect
        return Op(self.name, tuple(inputs), tuple(outputs), self.run, self.params, tag, *rest)

    def tagged(self, **changes: Any) -> Op:
        return self.rewired(self.inputs, self.outputs, replace(self.tag, **changes))

    def walk(self) -> Iterator[Op]:
        """This op and every op nested in it."""
        yield self
        for body in self.bodies:
            yield from body.walk()


@dataclass(frozen=True, eq=False)
class Program:
    """Ops in an order in which they can run. Constants are ops too, so every operand is a value."""

    inputs: tuple[Value, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Value, ...]

    @cached_property
    def producers(self) -> Mapping[Value, Op]:
        return {value: op for op in self.ops for value in op.outputs}

    @cached_property
    def consumers(self) -> Mapping[Value, Sequence[Op]]:
        """The ops that read each value, in order, each once."""
        found: dict[Value, list[Op]] = {value: [] for value in (*self.inputs, *self.producers)}
        for op in self.ops:
            for value in dict.fromkeys(op.inputs):
                found[value].append(op)
        return found

    def walk(self) -> Iterator[Op]:
        for op in self.ops:
            yield from op.walk()

    def with_ops(self, ops: Sequence[Op]) -> Program:
        return Program(self.inputs, tuple(ops), self.outputs)


@contextlib.contextmanager
def few_collections() -> Iterator[None]:
    """Pauses the garbage collector, which would scan a large program's objects again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
