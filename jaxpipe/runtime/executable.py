"""Running a compiled step on the user's arrays."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

import jax

from jaxpipe.backend.emit import emit
from jaxpipe.backend.groups import LeafGroup, sharding_in
from jaxpipe.errors import JaxpipeError
from jaxpipe.frontend.meshes import under_mesh
from jaxpipe.frontend.tracing import Call
from jaxpipe.ir.layout import Layout
from jaxpipe.passes.compilation import Compilation
from jaxpipe.runtime import agreement, caching, hosts, shards, transfer
from jaxpipe.runtime.joining import Joiner
from jaxpipe.runtime.nans import run_checked


class Executable:
    """One compilation of a step, which is lowered and compiled when that is first needed."""

    def __init__(self, compilation: Compilation) -> None:
        self.compilation = compilation
        self._has_run = False

    @cached_property
    def shardings(self) -> list[jax.NamedSharding]:
        """Where the step wants each leaf of its arguments."""
        target, in_host = self.compilation.target, self.compilation.traced.host_inputs
        layouts = enumerate(self.compilation.input_layouts)
        return [sharding_in(target, layout, i in in_host) for i, layout in layouts]

    def takes_memories(self, call: Call) -> bool:
        """Whether each leaf of `call` is in the memory that it was in at first, or is wanted in."""
        return self.compilation.call.in_host <= call.in_host <= self.compilation.traced.host_inputs

    @cached_property
    def traced(self) -> jax.stages.Traced:
        done = self.compilation
        with under_mesh(None):
            return emit(done.name, done.program, done.input_groups, done.output_groups, done.target)

    @cached_property
    def lowered(self) -> jax.stages.Lowered:
        target = self.compilation.target
        is_abstract = isinstance(target.mesh, jax.sharding.AbstractMesh)
        platforms = (target.platform.name,) if is_abstract else None
        with under_mesh(None):
            return self.traced.lower(lowering_platforms=platforms)

    @cached_property
    def compiled(self) -> jax.stages.Compiled:
        compilation = self.compilation
        cached = caching.only_if_safe([compilation.target.sharding(Layout.replicated(0))])
        if not self._spans_hosts:
            with cached as options:
                return self.lowered.compile(options)
        groups = compilation.input_groups, compilation.output_groups
        agreement.check_program(compilation.name, self.lowered, compilation.target.mesh, groups)  # type: ignore[arg-type]
        # A collective gives up on a process that is still compiling.
        with hosts.together(), cached as options:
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
        transfer.refuse_unreadable([(self._names[i], leaves[i]) for i in astray])
        moved = transfer.put([leaves[i] for i in astray], [self.shardings[i] for i in astray])
        for i, leaf in zip(astray, moved, strict=True):
            placed[i] = leaf
        return placed

    def __call__(self, leaves: Sequence[Any]) -> Any:
        compiled, given = self.compiled, leaves
        leaves = self.place(given)
        self._refuse_double_donation(leaves)
        if self._spans_hosts and not self._has_run:
            agreement.check_arguments(list(zip(self._names, given, strict=True)))
        self._has_run = True

        arguments = [
            joiner.join([leaves[i] for i in group.leaves], padding)
            if joiner
            else leaves[group.leaves[0]]
            for (group, joiner), padding in zip(self._inputs, self._paddings, strict=True)
        ]
        if self.compilation.call.debugging:
            results = run_checked(
                lambda: self._split(compiled(*arguments)), self.compilation, leaves
            )
        else:
            results = self._split(compiled(*arguments))
        if self._spans_hosts:
            agreement.note_results(results)
            for i in self._donated:  # Else a process with no shard of a leaf could reuse it.
                leaves[i].delete()
        return self.compilation.traced.result_tree.unflatten(results)

    def _split(self, outputs: Sequence[jax.Array]) -> list[Any]:
        """The leaves of the step's result, from the program's joined `outputs`."""
        results: list[Any] = [None] * len(self.compilation.output_layouts)
        for (group, joiner), next_joiner, output in zip(
            self._outputs, self._next_joiners, outputs, strict=True
        ):
            own = joiner.split(output) if joiner else [output]
            if next_joiner:
                next_joiner.remember(own, output)
            for i, leaf in zip(group.leaves, own, strict=True):
                results[i] = leaf
        return results

    def _refuse_double_donation(self, leaves: Sequence[Any]) -> None:
        """Refuses a donated array that is passed twice, before XLA has taken any argument."""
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
        return hosts.spans_all(self.compilation.target.sharding(Layout.replicated(0)))

    @cached_property
    def _names(self) -> list[str]:
        return [leaf.name for leaf in self.compilation.traced.leaves]

    @cached_property
    def _donated(self) -> list[int]:
        return [i for i, donated in enumerate(self.compilation.donated) if donated]

    @cached_property
    def _paddings(self) -> list[Callable[..., jax.Array]]:
        """Where each argument gets its padding. Those that aren't donated can all share theirs."""
        shared = cache(shards.padding)
        return [shards.padding if group.donated else shared for group, _ in self._inputs]

    @cached_property
    def _inputs(self) -> list[tuple[LeafGroup, Joiner | None]]:
        return self._joiners(self.compilation.input_groups)

    @cached_property
    def _outputs(self) -> list[tuple[LeafGroup, Joiner | None]]:
        return self._joiners(self.compilation.output_groups)

    def _joiners(self, groups: Sequence[LeafGroup]) -> list[tuple[LeafGroup, Joiner | None]]:
        """A leaf on the whole mesh is passed as it is, and needs no joiner."""
        target = self.compilation.target
        return [(group, Joiner(group, target) if group.ranks else None) for group in groups]

    @cached_property
    def _next_joiners(self) -> list[Joiner | None]:
        """For each result, the joiner of the argument that it becomes when it is fed back."""
        joiners: dict[Any, Joiner | None] = {
            (group.leaves, group.ranks, group.layout): joiner for group, joiner in self._inputs
        }
        successor = self.compilation.successors.get
        return [
            joiners.get((tuple(map(successor, group.leaves)), group.ranks, group.layout))
            for group in self.compilation.output_groups
        ]
