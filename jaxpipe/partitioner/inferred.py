"""Defines what is asked of a program's layouts, and the table of those that its values get."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from jaxpipe.ir.layout import Axes, Dims, Layout, Sizes
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.sub_axes import with_sub_axes
from jaxpipe.partitioner.hoisting import Hoisting
from jaxpipe.sharding.rule import Split


@dataclass(frozen=True)
class Requests:
    """What is asked of a program's layouts.

    Attributes:
      given: The layouts of some inputs and outputs.
      batch: The inputs that hold the batch.
      successors: For some outputs, by position, the input that they will be fed back as.
      split_at_rest: The inputs to split over the pipe axis.
      zero_axes: The axes over which to split optimizer state.
      fsdp_axes: The axes over which to split the model's weights.
      hoisting: Which gathers may move out of loops.
    """

    given: Mapping[Value, Layout]
    batch: Collection[Value]
    pipe_axis: str | None
    successors: Mapping[int, Value] = field(default_factory=dict)
    split_at_rest: Sequence[Value] = ()
    zero_axes: Axes = ()
    fsdp_axes: Axes = ()
    hoisting: Hoisting = Hoisting.NONE


@dataclass(frozen=True)
class Inferred:
    """The layouts that partitioning aims for.

    Attributes:
      sizes: The mesh's axes, with sub-axes in place of those that some dimension is too short for.
      dims: The axes on each dimension, for the values that are sharded.
      known: All values that the table is about, replicated ones too.
      weights: The inputs other than the batch, and what cheap ops make of them alone.
      activations: The values that the batch's axes or a constraint split.
      batch_axes: The axes that split the batch.
      data_axes: Those of them that are not tensor parallelism's, as they are if the guess of the
        batch has fallen on weights.
      fsdp_axes: The axes that split weights only to save memory, so that each use gathers them.
      at_rest: The axes that split some values only until a loop or a scan reads them.
      chosen: The values around a conflict. Each is brought to its layout as soon as it is made, or
        as it enters a body. Any other value stays as its op leaves it, until a reader objects.
      splits: For the ops around a conflict, by their first result: a `signature`, and the split.
      has_hoisted: Whether some gather has moved out of a loop.
    """

    sizes: Sizes
    dims: Mapping[Value, Dims] = field(default_factory=dict)
    known: Set[Value] = frozenset()
    weights: Set[Value] = frozenset()
    activations: Set[Value] = frozenset()
    batch_axes: Collection[str] = ()
    fsdp_axes: Collection[str] = ()
    data_axes: Collection[str] = ()
    at_rest: Collection[str] = ()
    chosen: Set[Value] = frozenset()
    splits: Mapping[Value, tuple[Hashable, Split]] = field(default_factory=dict)
    has_hoisted: bool = False

    def layout(self, value: Value) -> Layout:
        dims = self.dims.get(value)
        return Layout(dims) if dims else Layout.replicated(value.ndim)

    def with_sub_axes(self, axis: str, first: int) -> "Inferred":
        """Propagation's layouts with two parts in place of `axis`, the `first` of that size."""
        sizes = with_sub_axes(self.sizes, axis, first)
        parts = tuple(part for part in sizes if part not in self.sizes)

        def finer(axes: Iterable[str]) -> Axes:
            return tuple(part for old in axes for part in (parts if old == axis else (old,)))

        return replace(
            self,
            sizes=sizes,
            dims={value: tuple(map(finer, dims)) for value, dims in self.dims.items()},
            batch_axes=finer(self.batch_axes),
            fsdp_axes=finer(self.fsdp_axes),
        )

    def signature(self, op: Op) -> Hashable:
        """What a choice of a split for `op` rests on: the layouts of its operands and results."""
        return op.name, *map(self.dims.get, op.inputs), *map(self.dims.get, op.outputs)

    def split(self, op: Op) -> Split | None:
        """The split that was chosen for `op`, unless its arrays have gained axes since."""
        if not (op.outputs and op.outputs[0] in self.splits):
            return None
        signature, split = self.splits[op.outputs[0]]
        return split if signature == self.signature(op) else None

    def original(self, value: Value) -> Value:
        """The known value that `value` is, copies or stacks. If there is none, `value` itself."""
        found: Value | None = value
        while found is not None and found not in self.known:
            found = found.copy_of
        if found is None or found.shape != value.shape[value.ndim - found.ndim :]:
            return value
        return found

    def dims_of_copy(self, value: Value) -> Dims:
        """The axes on the dimensions of a value that may be newer than the table."""
        original = self.original(value)
        return ((),) * (value.ndim - original.ndim) + self.layout(original).dims

    def with_copies(self, program: Program) -> "Inferred":
        """The table, with the values of `program` that later passes have made of known ones."""
        originals = {}
        for value in all_values(program) - self.known if self.known else ():
            if (original := self.original(value)) is not value:
                originals[value] = original

        def copies(values: Collection[Value]) -> set[Value]:
            return {copy for copy, original in originals.items() if original in values}

        return replace(
            self,
            dims={**self.dims, **{v: self.dims_of_copy(v) for v in copies(self.dims)}},
            known={*self.known, *originals},
            weights=self.weights | copies(self.weights),
            activations=self.activations | copies(self.activations),
            chosen=self.chosen | copies(self.chosen),
            splits={**self.splits, **{v: self.splits[originals[v]] for v in copies(self.splits)}},
        )


def all_values(program: Program) -> set[Value]:
    """The values of `program` and of its bodies."""
    found = {*program.inputs, *program.producers}
    bodies: Iterable[Program] = {body for op in program.ops for body in op.bodies}
    return found.union(*map(all_values, bodies))
