"""Components: the sets of arrays that the ops around a loop connect, other than through a scalar.

A weight, its gradient, its optimizer state and their new values are one component. A global norm
doesn't join two weights' components, since it is a scalar.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from jaxpipe.ir.analysis import DisjointSets, uses_axis
from jaxpipe.ir.layout import Dims, Layout
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import JoinStack, SplitStack
from jaxpipe.ir.program import Program, Value
from jaxpipe.ir.rewrite import inputs_behind
from jaxpipe.ir.weights import updated_inputs
from jaxpipe.rolling.stacks import along_layers, rolled_stacks

_LARGEST_HYPERPARAMETER = 256
"""Entries. A constant input up to this size is on every rank, and connects nothing."""


@dataclass(eq=False)
class Component:
    """Arrays that live together.

    Attributes:
      leaves: The step's inputs among them.
      layers: The same, by layer. There are several if they are the layers of a rolled stack.
      layout: The axes that the user asks for on its weight's dimensions.
      wanted_by: The ranks whose chunks read or accumulate them. None asks for the whole mesh.
      current_ranks: The ranks on which its leaves are now.
      chunk: The first chunk that uses the component.
      trained: Whether a loop accumulates the gradient of its weight.
      is_stack: Whether its weight is a stack of layers, of which each rank runs some.
      first_use: Sorts components in the order in which the loops use them.
    """

    leaves: list[Value] = field(default_factory=list)
    layers: dict[int, list[Value]] = field(default_factory=lambda: defaultdict(list))
    layout: Dims = ()
    wanted_by: set[int | None] = field(default_factory=set)
    current_ranks: set[int] = field(default_factory=set)
    chunk: int | None = None
    trained: bool = False
    is_stack: bool = False
    first_use: float = math.inf

    @property
    def rank(self) -> int | None:
        """The one rank on which it lives, or None for the whole mesh."""
        asked = self.wanted_by or self.current_ranks
        return next(iter(asked)) if len(asked) == 1 else None

    @property
    def weight(self) -> Value:
        """The largest leaf, which stands for the weight. Its optimizer state is no larger."""
        return max(self.leaves, key=lambda leaf: leaf.size)

    @property
    def nbytes(self) -> int:
        """Those of one layer."""
        return sum(leaf.nbytes for leaf in self.leaves) // len(self.layers)

    @property
    def weight_type(self) -> Hashable:
        """Components of different ranks can share variables if this is equal."""
        return self.weight.type, self.layout, self.trained


def find_components(
    program: Program,
    requested: Sequence[Layout | None],
    successors: Mapping[int, int],
    pipe_axis: str,
) -> dict[Value, Component]:
    """The component of each value that has one. The ops in loops must have their ranks."""
    component_of = _connect(program, _hyperparameters(program, requested, successors))
    layer_of = _layers_of_inputs(program, component_of)
    for value, layout in zip(program.inputs, requested, strict=True):
        if component := component_of.get(value):
            component.leaves.append(value)
            component.layers[layer_of.get(value, 0)].append(value)
            if layout and layout.without(pipe_axis).sharded and not component.layout:
                component.layout = layout.without(pipe_axis).dims
            if layout and pipe_axis in layout.sharded:
                component.wanted_by.add(None)
            elif layout and layout.rank is not None:
                component.current_ranks.add(layout.rank)
    _note_uses(program, component_of, pipe_axis)
    # State that is only ever overwritten goes where its new value is made.
    for output, position in successors.items():
        old = component_of.get(program.inputs[position])
        new = component_of.get(program.outputs[output])
        if old and new and not old.wanted_by:
            old.wanted_by, old.first_use = set(new.wanted_by), min(old.first_use, new.first_use)
    return component_of


def _hyperparameters(
    program: Program, requested: Sequence[Layout | None], successors: Mapping[int, int]
) -> set[Value]:
    """The small inputs that no loop reads and no op updates, such as Muon's coefficients."""
    read_by_loops = (value for loop in program.find(Loop) for value in loop.inputs)
    state = updated_inputs(program, successors) | inputs_behind(program.ops, read_by_loops)
    return {
        value
        for value, layout in zip(program.inputs, requested, strict=True)
        if value.size <= _LARGEST_HYPERPARAMETER
        and value not in state
        and (layout is None or layout == Layout.replicated(value.ndim))
    }


def _connect(program: Program, hyperparameters: Collection[Value]) -> dict[Value, Component]:
    """Gives each array its component, whose attributes are yet to be filled in.

    Scalars, keys, hyperparameters and what is made of them are in no component.
    """

    def is_array(value: Value) -> bool:
        return bool(value.ndim) and not value.is_key

    members = dict.fromkeys(v for v in program.inputs if is_array(v) and v not in hyperparameters)
    sets = DisjointSets()
    for op in program.ops:
        operands = [value for value in op.inputs if value in members]
        spans_ranks = isinstance(op, Loop | SplitStack | JoinStack)
        if operands or spans_ranks:
            results = list(filter(is_array, op.outputs))
            members.update(dict.fromkeys(results))
            if not spans_ranks:
                sets.join([*operands, *results])
    components: dict[Value, Component] = defaultdict(Component)
    return {value: components[sets.find(value)] for value in members}


def _layers_of_inputs(program: Program, members: Collection[Value]) -> dict[Value, int]:
    """For the inputs that are connected to a layer of a rolled stack, that layer's position."""
    stacks, sets = rolled_stacks(program), DisjointSets()
    positions: list[tuple[int, Value]] = []
    for op in program.ops if stacks else ():
        arrays = [value for value in (*op.inputs, *op.outputs) if value in members]
        if along_layers(op, "stack", "unstack") and not stacks.isdisjoint(arrays):
            positions += enumerate(op.inputs if op.name == "stack" else op.outputs)
        elif stacks.isdisjoint(arrays) and not isinstance(op, Loop):
            sets.join(arrays)
    layers = {sets.find(value): position for position, value in positions}
    return {value: layers.get(sets.find(value), 0) for value in program.inputs}


def _note_uses(program: Program, component_of: Mapping[Value, Component], pipe_axis: str) -> None:
    """Notes in each component which ranks read it or add to it."""
    clock = itertools.count()

    def note(value: Value, rank: int | None, chunk: int | None = None) -> Component:
        component = component_of.get(value) or Component()
        component.wanted_by.add(rank)
        component.chunk = chunk if component.chunk is None else component.chunk
        component.first_use = min(component.first_use, next(clock))
        return component

    for op in program.ops:
        if isinstance(op, Loop):
            for i, (value, result) in enumerate(zip(op.outputs, op.results, strict=True)):
                note(value, result.tag.rank, result.tag.chunk).trained |= i >= op.first_gradient
            for i, (inner, value) in enumerate(op.operands.items()):
                for reader in op.body.consumers[inner]:
                    # The batch is on the whole mesh, whichever ranks read it.
                    note(value, reader.tag.rank if i < op.shared else None, reader.tag.chunk)
        elif isinstance(op, SplitStack):
            note(op.inputs[0], None).is_stack = True
        elif isinstance(op, JoinStack):
            note(op.outputs[0], None).trained = True
        elif op.bodies and uses_axis(op, pipe_axis):
            for value in op.inputs:
                note(value, None)
