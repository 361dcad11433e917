"""Running a compiled step on the user's arrays."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

import jax

from jaxpipe.compiler import Compilation
from jaxpipe.emit import emit
from jaxpipe.errors import JaxpipeError
from jaxpipe.ir.layout import Layout
from jaxpipe.ir.program import Value
from jaxpipe.pipeline.overlay import Slot
from jaxpipe.runtime import agreement, hosts, shards, transfer
from jaxpipe.runtime.slots import Joint
from jaxpipe.tracing import under_mesh


class Executable:
    """One compilation of a step, which is lowered and compiled when that is first needed."""

    def __init__(self, compilation: Compilation) -> None:
        self.compilation = compilation
        self._has_run = False

    @cached_property
    def shardings(self) -> list[jax.NamedSharding]:
        """Where the step wants each leaf of its arguments."""
        return list(map(self.compilation.stages.sharding, self.compilation.input_layouts))

    @cached_property
    def traced(self) -> jax.stages.Traced:
        return emit(self.compilation)

    @cached_property
    def lowered(self) -> jax.stages.Lowered:
        stages = self.compilation.stages
        is_abstract = isinstance(stages.mesh, jax.sharding.AbstractMesh)
        with under_mesh(None):
            return self.traced.lower(lowering_platforms=(stages.platform,) if is_abstract else None)

    @cached_property
    def compiled(self) -> jax.stages.Compiled:
        compilation = self.compilation
        if not self._spans_hosts:
            return self.lowered.compile()
        slots = compilation.input_slots, compilation.output_slots
        agreement.check_program(compilation.name, self.lowered, compilation.stages.mesh, slots)  # type: ignore[arg-type]
        # A collective gives up on a process that is still compiling.
        with hosts.together(), hosts.compiling_alike() as options:
            return self.lowered.compile(options)

    def place(self, leaves: Sequence[Any]) -> list[Any]:
        """`leaves` where the step wants them. Those already there are returned as they are."""
        placed = list(leaves)
        astray = [
            i
            for i, (leaf, sharding) in enumerate(zip(leaves, self.shardings, strict=True))
            if getattr(leaf, "sharding", None) is not sharding
            or type(leaf) is jax.ShapeDtypeStruct
            or leaf.is_deleted()
        ]
        transfer.refuse_deleted([(self._names[i], leaves[i]) for i in astray])
        moved = transfer.put([leaves[i] for i in astray], [self.shardings[i] for i in astray])
        for i, leaf in zip(astray, moved, strict=True):
            placed[i] = leaf
        return placed

    def __call__(self, leaves: Sequence[Any]) -> Any:
        compiled, given = self.compiled, leaves
        leaves = self.place(given)
        self._refuse_double_donation(leaves)
        if self._spans_hosts and not self._has_run:
            agreement.check_host_values(list(zip(self._names, given, strict=True)))
        self._has_run = True

        arguments = [
            joint.join([leaves[i] for i in slot.leaves], filler)
            if joint
            else leaves[slot.leaves[0]]
            for (slot, joint), filler in zip(self._inputs, self._fillers, strict=True)
        ]
        results = self._split(compiled(*arguments))
        if self._spans_hosts:
            for i in self._donated:  # So that a process that holds none of it refuses it too.
                leaves[i].delete()
        return self.compilation.traced.result_tree.unflatten(results)

    def _split(self, outputs: Sequence[jax.Array]) -> list[Any]:
        results: list[Any] = [None] * len(self.compilation.output_layouts)
        for (slot, joint), heir, output in zip(self._outputs, self._heirs, outputs, strict=True):
            own = joint.split(output) if joint else [output]
            if heir:
                heir.remember(own, output)
            for i, leaf in zip(slot.leaves, own, strict=True):
                results[i] = leaf
        return results

    def _refuse_double_donation(self, leaves: Sequence[Any]) -> None:
        """XLA would notice too, but only after it had taken other arguments."""
        if not self._donated or len(set(map(id, leaves))) == len(leaves):
            return
        donors = {id(leaves[i]): i for i in self._donated}
        for i, leaf in enumerate(leaves):
            if (donor := donors.get(id(leaf), i)) != i:
                raise JaxpipeError(
                    f"{self._names[donor]} is donated, but {self._names[i]} is the same array. "
                    "Pass a copy as one of them, or take the argument out of donate_argnums."
                )

    @cached_property
    def _spans_hosts(self) -> bool:
        return hosts.spans_all(self.compilation.stages.sharding(Layout.replicated(0)))

    @cached_property
    def _names(self) -> list[str]:
        return [leaf.name for leaf in self.compilation.traced.leaves]

    @cached_property
    def _donated(self) -> list[int]:
        slots = filter(self.compilation.donates, self.compilation.input_slots)
        return [i for slot in slots for i in slot.leaves]

    @cached_property
    def _fillers(self) -> list[Callable[..., jax.Array]]:
        """Where each argument gets its filler. Those that aren't donated can all share theirs."""
        shared, compilation = cache(shards.filler), self.compilation
        return [
            shards.filler if compilation.donates(s) else shared for s in compilation.input_slots
        ]

    @cached_property
    def _inputs(self) -> list[tuple[Slot, Joint | None]]:
        return self._joints(self.compilation.input_slots, self.compilation.traced.program.inputs)

    @cached_property
    def _outputs(self) -> list[tuple[Slot, Joint | None]]:
        return self._joints(self.compilation.output_slots, self.compilation.traced.program.outputs)

    def _joints(
        self, slots: Sequence[Slot], values: Sequence[Value]
    ) -> list[tuple[Slot, Joint | None]]:
        stages = self.compilation.stages
        return [(s, Joint(s, values[s.leaves[0]], stages) if s.ranks else None) for s in slots]

    @cached_property
    def _heirs(self) -> list[Joint | None]:
        """For each result, the joint of the argument that it becomes when it is fed back."""
        joints: dict[Any, Joint | None] = {
            (s.leaves, s.ranks, s.layout): j for s, j in self._inputs
        }
        successor = self.compilation.successors.get
        return [
            joints.get((tuple(map(successor, slot.leaves)), slot.ranks, slot.layout))
            for slot in self.compilation.output_slots
        ]
