"""The record that each pass takes and returns, and the facts that can hold of it."""

import enum
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from jaxpipe.backend.groups import LeafGroup
from jaxpipe.frontend.options import Options
from jaxpipe.frontend.tracing import Call, Traced
from jaxpipe.ir.layout import Dims, Layout
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.partitioner.hoisting import Hoisting
from jaxpipe.partitioner.inferred import Inferred
from jaxpipe.target.target import Target


class Fact(enum.Flag):
    """What a pass may rely on, and promise. `facts.py` checks each."""

    GLOBAL_SHAPES = enum.auto()
    """Values have global shapes, perhaps padded, and no layout."""

    CHUNKS = enum.auto()
    """In a loop, each op is in a chunk or reads only shared inputs, and each output is a `Result`.

    No forward op reads from a later chunk.
    """

    JOBS = enum.auto()
    """Loops have their backward ops, and each op in one belongs to a task.

    No op reads from a task that some schedule could run later. A loop that has got no table
    runs its ops in their order.
    """

    TABLES = enum.auto()
    """Each loop on several ranks is a `Pipeline`, whose table has a job for each of its tasks."""

    RANKS = enum.auto()
    """Each op in a `Pipeline` has its chunk's rank. Inputs and outputs have a rank or None."""

    LAYOUTS = enum.auto()
    """Each value has a layout and one device's shape. Only some ops read from another rank."""

    GROUPS = enum.auto()
    """The program has an input or an output for each `LeafGroup`, with one device's shape."""

    BUFFERS = enum.auto()
    """Each `Pipeline` is a `TickLoop`, whose slots hold what a job expects when it reads them."""


@dataclass(frozen=True, eq=False)
class Compilation:
    """One call of a step, as far as it has been compiled.

    *Inputs* are the leaves of the step's arguments, and *outputs* those of its result. A sequence
    here has an item for each, and is empty until the pass that is named has filled it in.

    Attributes:
      name: The name of the step's function.
      options: The options of `parallelize`.
      call: The types of the arguments.
      traced: The step before any pass.
      donated: Whether each input is donated.
      requested_inputs: The layout that the user asks for each input, if any.
      requested_outputs: Likewise for each output.
      hoisting: Which gathers may move out of loops. It is lowered if the step doesn't fit.
      uneven_inputs: For some inputs, by position, the axes that the user asks for on dimensions
        that they don't divide. `requested_inputs` leaves those out, and the pad pass applies them.
      uneven_outputs: Likewise for some outputs.
      program: The step now. After the last pass it is what every device runs.
      facts: What holds now.
      history: The program after each pass so far, by the pass's name.
      batch: The inputs whose rows `microbatches` splits, each with the rows' dimension (trace).
      successors: For each output that will be fed back, the input that it becomes (trace).
      layouts: How each value is split, by its global shape (layout, completed by partition).
      input_ranks: The rank on which each input lives, or None for the whole mesh (place).
      output_ranks: Likewise for each output that is not fed back (place).
      counterparts: For each input on a rank, a key that it shares with at most one like input of
        each other rank (place).
      split_at_rest: The inputs that live on the whole mesh, split over the pipe axis (place).
      input_layouts: The layout in which the program takes each input (partition).
      output_layouts: The layout in which it returns each output (partition).
      unruled: An op of each primitive that has no rule and met a sharded operand (partition).
      input_groups: The inputs in each argument of the emitted program (overlay).
      output_groups: The outputs in each of its results (overlay).
    """

    name: str
    options: Options
    call: Call
    traced: Traced
    donated: Sequence[bool]
    requested_inputs: Sequence[Layout | None]
    requested_outputs: Sequence[Layout | None]
    hoisting: Hoisting
    program: Program
    uneven_inputs: Mapping[int, Dims] = field(default_factory=dict)
    uneven_outputs: Mapping[int, Dims] = field(default_factory=dict)
    facts: Fact = Fact.GLOBAL_SHAPES
    history: Mapping[str, Program] = field(default_factory=dict)

    batch: Mapping[Value, int] = field(default_factory=dict)
    successors: Mapping[int, int] = field(default_factory=dict)
    layouts: Inferred | None = None
    input_ranks: Sequence[int | None] = ()
    output_ranks: Sequence[int | None] = ()
    counterparts: Mapping[int, Hashable] = field(default_factory=dict)
    split_at_rest: Sequence[Value] = ()
    input_layouts: Sequence[Layout] = ()
    output_layouts: Sequence[Layout] = ()
    unruled: Sequence[Op] = ()
    input_groups: Sequence[LeafGroup] = ()
    output_groups: Sequence[LeafGroup] = ()

    @property
    def target(self) -> Target:
        return self.options.target

    def with_program(self, program: Program) -> "Compilation":
        return replace(self, program=program)
