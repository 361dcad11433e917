"""Programs, their ops and their values."""

from __future__ import annotations

import contextlib
import enum
import gc
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from jaxpipe.errors import JaxpipeError
from jaxpipe.ir import compat
from jaxpipe.ir.context import PLAIN, OpContext
from jaxpipe.ir.dtypes import stored_dtype
from jaxpipe.ir.layout import Layout
from jaxpipe.ir.source import describe_source
from jaxpipe.ir.traits import Trait, names_with
from jaxpipe.trees import is_key

Made = TypeVar("Made")
AnyOp = TypeVar("AnyOp", bound="Op")


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """An operand or a result of an op: the type of an array, without its entries.

    Two values are equal only if they are the same object.

    Attributes:
      shape: The global shape until the partition pass, and that of one device's part from then on.
        A sharding rule always sees the global shape.
      dtype: The type of its entries.
      weak: Whether JAX types it weakly, like a Python scalar.
      layout: Where its parts live, from the partition pass on. Until then it is None.
      copy_of: The value that it is a `fresh` copy of, or a stack of. A pass that copies an op after
        layouts have been chosen thereby keeps them.
    """

    shape: tuple[int, ...]
    dtype: Any
    weak: bool = False
    layout: Layout | None = None
    copy_of: Value | None = field(default=None, repr=False)

    @staticmethod
    def of(aval: Any) -> Value:
        """A new value with the type of one of JAX's abstract values."""
        if not compat.is_array_type(aval):
            raise JaxpipeError(
                f"jaxpipe can't rewrite code with a value of type {aval}. "
                "Use plain arrays, and return their new values."
            )
        return Value(tuple(aval.shape), aval.dtype, aval.weak_type)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return getattr(stored_dtype(self.dtype), "itemsize", 4)  # An extended type may not say.

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def is_key(self) -> bool:
        """Whether it is an array of typed PRNG keys."""
        return is_key(self)

    @property
    def is_inexact(self) -> bool:
        """Whether its entries are floating-point or complex."""
        return jax.dtypes.issubdtype(stored_dtype(self.dtype), jnp.inexact)

    @property
    def type(self) -> tuple[tuple[int, ...], Any]:
        """Its shape and dtype."""
        return self.shape, self.dtype

    @property
    def struct(self) -> jax.ShapeDtypeStruct:
        """What JAX takes in its place as an abstract argument."""
        return jax.ShapeDtypeStruct(self.shape, self.dtype, weak_type=self.weak)

    def fresh(self) -> Value:
        """A new value of the same type."""
        return Value(self.shape, self.dtype, self.weak, self.layout, self)

    def stacked(self, length: int) -> Value:
        """A new value that holds `length` of this one along a leading axis."""
        return replace(self, shape=(length, *self.shape), copy_of=self)


class Role(enum.Enum):
    """The part of a train step that an op belongs to. The letters are those of a schedule."""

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
      rematerialized: Whether the op is a backward pass's repetition of a checkpointed op.
    """

    role: Role = Role.OPTIMIZE
    chunk: int | None = None
    rank: int | None = None
    scope: str = ""
    source: Any = None
    checkpoints: tuple[Checkpoint, ...] = ()
    rematerialized: bool = False

    @property
    def where(self) -> str:
        """The user's line, such as "train.py:41, in train_step"."""
        return describe_source(self.source) if self.source else ""


@dataclass(frozen=True, eq=False)
class Op:
    """One operation of a step. This class is a JAX primitive, with its operands and parameters.

    Control flow and jaxpipe's own ops are subclasses, which keep what they need in typed fields.

    Attributes:
      inputs: Its operands, as `Value`s.
      outputs: Its results, as `Value`s.
      tag: Its role, chunk and rank. `tag.where` is the user's line.
      name: The primitive's name, as `jax.make_jaxpr` prints it.
      primitive: JAX's primitive. It is None for most subclasses.
      params: The primitive's parameters, as JAX gave them. Nothing of jaxpipe's goes in here.
      bodies: The programs that the op calls. They close over nothing.
      effect: Whether the op, or one in its bodies, must run even if nothing reads its results.
      context: The XLA metadata and the settings that the user put around it.
    """

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    tag: Tag = Tag()
    _: KW_ONLY
    name: str
    primitive: Primitive | None = None
    params: Mapping[str, Any] = field(default_factory=dict)
    bodies: tuple[Program, ...] = ()
    effect: bool = False
    context: OpContext = PLAIN

    def run(self, *args: Any) -> Sequence[Any]:
        """The op's results on JAX arrays or tracers, one for each of `inputs`."""
        return self.bind(*args)

    def bind(self, *args: Any, **changes: Any) -> Sequence[Any]:
        """The results of the op's primitive, with `changes` to its parameters."""
        primitive = self.primitive
        assert primitive is not None, f"{self.name} is not a primitive"
        results = primitive.bind(*args, **primitive.get_bind_params({**self.params, **changes}))
        return results if primitive.multiple_results else [results]

    def has(self, traits: Trait) -> bool:
        """Whether the op itself has any of `traits`."""
        return self.name in names_with(traits)

    def holds(self, traits: Trait) -> bool:
        """Whether the op, or one in its bodies, has any of `traits`."""
        return self.has(traits) or any(op.holds(traits) for b in self.bodies for op in b.ops)

    @property
    def is_expensive(self) -> bool:
        """Whether running the op a second time would be felt."""
        return self.holds(Trait.EXPENSIVE)

    @property
    def is_harmless(self) -> bool:
        """Whether the op may run where it isn't needed, on operands that it wasn't meant for.

        That must be known of it and of every op in it. LAPACK's SVD never returns from an infinity.
        """
        return all(op.has(Trait.HARMLESS) and not op.effect for op in self.walk())

    @property
    def body(self) -> Program:
        """The only body, or the step of a `while`."""
        return self.bodies[-1]

    @property
    def trips(self) -> int:
        """How often one run of the op runs its body. A `while` counts as running it once."""
        return 1

    def body_operands(self) -> Sequence[Value]:
        """The operand behind each input of a body. A `cond`'s index, for example, is not one."""
        return self.inputs[len(self.inputs) - len(self.body.inputs) :]

    def attributes(self) -> dict[str, Any]:
        """The fields that the op's class adds to those of every op."""
        added = list(self.__dataclass_fields__)[len(Op.__dataclass_fields__) :]
        return {name: getattr(self, name) for name in added}

    def shown(self) -> Mapping[str, Any]:
        """What a printed program shows in brackets after the op's name."""
        return {**self.params, **self.attributes()}

    def rewired(self, inputs: Sequence[Value], outputs: Sequence[Value], tag: Tag) -> Self:
        """`dataclasses.replace` for what passes change most, several times faster."""
        new = object.__new__(type(self))
        new.__dict__.update(self.__dict__, inputs=tuple(inputs), outputs=tuple(outputs), tag=tag)
        return new

    def tagged(self, **changes: Any) -> Self:
        return self.rewired(self.inputs, self.outputs, replace(self.tag, **changes))

    def with_bodies(self, *bodies: Program, **changes: Any) -> Self:
        """The op with other bodies, whose effects are then its own, and with other fields."""
        effect = any(op.effect for body in bodies for op in body.ops)
        return replace(self, bodies=bodies, effect=effect, **changes)

    def specialized(self, subclass: type[AnyOp], **added: Any) -> AnyOp:
        """The same op as an instance of `subclass`, with the fields that that class adds."""
        names = subclass.__dataclass_fields__
        kept = {name: value for name, value in self.__dict__.items() if name in names}
        return subclass(**(kept | added))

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

    @cached_property
    def used(self) -> frozenset[Value]:
        """The values that its ops read, or that it returns."""
        return frozenset([*self.outputs, *(value for op in self.ops for value in op.inputs)])

    def tag_of(self, value: Value) -> Tag:
        """That of the op which makes `value`, or an empty one for an input."""
        return self.producers[value].tag if value in self.producers else Tag()

    @cached_property
    def _memo(self) -> dict[Hashable, Any]:
        return {}

    def once(self, key: Hashable, make: Callable[[], Made]) -> Made:
        """`make()`, or what that gave when this program was last asked with an equal `key`.

        Like chunks of a stack of layers share their scans' bodies. A pass that goes through here
        works on such a body once, and its results share what it made of the body in turn.
        """
        if key not in self._memo:
            self._memo[key] = make()
        return self._memo[key]

    def find(self, kind: type[AnyOp]) -> list[AnyOp]:
        """The ops of the class `kind`, without those nested in others."""
        return [op for op in self.ops if isinstance(op, kind)]

    def walk(self) -> Iterator[Op]:
        for op in self.ops:
            yield from op.walk()

    def with_ops(self, ops: Sequence[Op]) -> Program:
        return Program(self.inputs, tuple(ops), self.outputs)

    def replacing(self, kind: type[AnyOp], new: Callable[[AnyOp], Op]) -> Program:
        """The program with `new(op)`, which has the same results, for each op of a class."""
        return self.with_ops([new(op) if isinstance(op, kind) else op for op in self.ops])


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Pauses the garbage collector, which would scan a large program's objects again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
