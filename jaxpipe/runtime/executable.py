"""Running a compiled step on the user's arrays."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax

from jaxpipe.compiler import Compilation
from jaxpipe.emit import emit
from jaxpipe.ir.program import Value
from jaxpipe.pipeline.overlay import Slot
from jaxpipe.runtime import transfer
from jaxpipe.runtime.slots import Joint
from jaxpipe.tracing import under_mesh


class Executable:
    """One compilation of a step, which is lowered and compiled when that is first needed."""

    def __init__(self, compilation: Compilation) -> None:
        self.compilation = compilation
        self._fillers: dict[int, list[jax.Array]] = {}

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
        return self.lowered.compile()

    def place(self, leaves: Sequence[Any]) -> list[Any]:
        """`leaves` where the step wants them. Those already there are returned as they are."""
        astray = [
            i
            for i, (leaf, sharding) in enumerate(zip(leaves, self.shardings, strict=True))
            if not (isinstance(leaf, jax.Array) and _has(leaf, sharding))
            and not isinstance(leaf, jax.ShapeDtypeStruct)
        ]
        placed = list(leaves)
        moved = transfer.put([leaves[i] for i in astray], [self.shardings[i] for i in astray])
        for i, leaf in zip(astray, moved, strict=True):
            placed[i] = leaf
        return placed

    def __call__(self, leaves: Sequence[Any]) -> Any:
        compilation, compiled = self.compilation, self.compiled
        leaves = self.place(leaves)
        arguments = [
            joint.join(leaves, self._filler(i, joint)) if joint else leaves[slot.leaves[0]]
            for i, (slot, joint) in enumerate(self._inputs)
        ]
        results: list[Any] = [None] * len(compilation.output_layouts)
        for (slot, joint), result in zip(self._outputs, compiled(*arguments), strict=True):
            if joint is None:
                results[slot.leaves[0]] = result
            elif (filler := joint.split(result, results)) and slot in self._heirs:
                self._fillers[self._heirs[slot]] = filler
        return compilation.traced.result_tree.unflatten(results)

    def _filler(self, number: int, joint: Joint) -> list[jax.Array]:
        """Filler that is donated comes back with the results, and serves the next call."""
        if not joint.vacant:
            return []
        filler = self._fillers.pop(number, None) or joint.new_filler()
        if not self.compilation.donates(joint.slot):
            self._fillers[number] = filler
        return filler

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
    def _heirs(self) -> dict[Slot, int]:
        """For a result's slot, the donated argument whose filler it can replace."""
        compilation = self.compilation
        donated = {
            (slot.leaves, slot.ranks, slot.layout): number
            for number, slot in enumerate(compilation.input_slots)
            if compilation.donates(slot)
        }
        keys = {
            slot: (tuple(map(compilation.successors.get, slot.leaves)), slot.ranks, slot.layout)
            for slot in compilation.output_slots
        }
        return {slot: donated[key] for slot, key in keys.items() if key in donated}  # type: ignore[index]


def _has(leaf: jax.Array, sharding: jax.NamedSharding) -> bool:
    return leaf.sharding is sharding or (leaf.sharding == sharding and leaf.committed)
