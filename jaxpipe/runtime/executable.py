"""Compiling a planned step with XLA, and running it on the user's arrays."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, cached_property
from typing import Any, cast

import jax
from jax.sharding import Mesh

from jaxpipe.backend.emit import emit
from jaxpipe.backend.estimates import peak_host_bytes
from jaxpipe.backend.groups import LeafGroup, sharding_in
from jaxpipe.compiled.check import compile_checked
from jaxpipe.compiled.options import naming_unknown, options_for
from jaxpipe.errors import JaxpipeError
from jaxpipe.frontend.meshes import under_mesh
from jaxpipe.frontend.tracing import Call
from jaxpipe.ir.layout import Layout
from jaxpipe.passes.compilation import Compilation
from jaxpipe.runtime import agreement, caching, hosts, shards, transfer
from jaxpipe.runtime.joining import Joiner
from jaxpipe.runtime.mesh import warn_of_device_order
from jaxpipe.runtime.nans import run_checked
from jaxpipe.target import nccl
from jaxpipe.target.allowance import pinned_limit
from jaxpipe.target.chips import GIB


class Executable:
    """One compilation of a step, which is lowered and compiled when that is first needed."""

    def __init__(self, compilation: Compilation) -> None:
        self.compilation = compilation
        self._has_run = False
        self._shared_padding = cache(shards.padding)  # For the arguments that aren't donated.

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
    def result_types(self) -> Any:
        """The step's results, abstract. On real devices each has its sharding."""
        done = self.compilation
        types = [value.struct for value in done.traced.program.outputs]
        if isinstance(done.target.mesh, Mesh):
            for i, layout in enumerate(done.output_layouts):
                sharding = sharding_in(done.target, layout, i in done.traced.host_outputs)
                types[i] = types[i].update(sharding=sharding)
        return done.traced.result_tree.unflatten(types)

    @cached_property
    def traced(self) -> jax.stages.Traced:
        return self._trace(without_scatters=False)

    @cached_property
    def lowered(self) -> jax.stages.Lowered:
        return self._lower(self.traced)

    def _trace(self, without_scatters: bool) -> jax.stages.Traced:
        done = self.compilation
        groups = done.input_groups, done.output_groups
        with under_mesh(None):
            return emit(done.name, done.program, *groups, done.target, without_scatters)

    def _lower(self, traced: jax.stages.Traced) -> jax.stages.Lowered:
        target = self.compilation.target
        platforms = None if isinstance(target.mesh, Mesh) else (target.platform.name,)
        with under_mesh(None):
            return traced.lower(lowering_platforms=platforms)

    @cached_property
    def compiled(self) -> jax.stages.Compiled:
        """The program that a call of the step runs. All processes compile it together."""
        self.check_processes_agree({})
        # A collective gives up on a process that is still compiling.
        with self._together():
            return self.compile({})

    def _together(self) -> AbstractContextManager[None]:
        return hosts.together() if self._spans_hosts else nullcontext()

    def compile(
        self, options: Mapping[str, Any], devices: Sequence[Any] | None = None
    ) -> jax.stages.Compiled:
        """The checked program, with `options` on top of the step's."""
        done, target = self.compilation, self.compilation.target
        if isinstance(target.mesh, Mesh) == (devices is not None):
            raise JaxpipeError(
                "A step is compiled for its mesh's devices. Pass device_assignment if that is an "
                "AbstractMesh, and only then."
            )
        if target.platform.uses_nccl and target.mesh.size > 1:
            nccl.warn_if_unordered()
        given, whole_mesh = self._given(options), target.sharding(Layout.replicated(0))

        def compile_form(without_scatters: bool) -> jax.stages.Compiled:
            lowered = self._lower(self._trace(True)) if without_scatters else self.lowered
            with naming_unknown(given), caching.only_if_safe([whole_mesh]) as uncached:
                merged = options_for(target.platform, given, self.compilation.program)
                merged |= uncached or {}
                assignment = tuple(devices) if devices else None
                return lowered.compile(merged or None, device_assignment=assignment)

        differ = [group.differs_between_ranks(target) for group in done.input_groups]
        ids = [device.id for device in devices or target.mesh.devices.flat]
        return compile_checked(done.name, compile_form, target, differ, ids)

    def _given(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return {**(self.compilation.options.compiler_options or {}), **options}

    def check_processes_agree(self, options: Mapping[str, Any]) -> None:
        """Refuses to go on unless all processes have this program, and compile it alike."""
        if isinstance(self.compilation.target.mesh, Mesh) and self._spans_hosts:
            done = self.compilation
            merged = options_for(done.target.platform, self._given(options), done.program)
            beside = done.input_groups, done.output_groups, sorted(merged.items())
            agreement.check_program(done.name, self.lowered, cast(Mesh, done.target.mesh), beside)

    def place(self, leaves: Sequence[Any]) -> list[Any]:
        """`leaves` where the step wants them. Those already there are returned as they are."""
        placed = list(leaves)
        astray = []
        for i, (leaf, sharding) in enumerate(zip(leaves, self.shardings, strict=True)):
            is_there = getattr(leaf, "sharding", None) is sharding
            if not is_there or type(leaf) is jax.ShapeDtypeStruct or leaf.is_deleted():
                astray.append(i)
        transfer.refuse_unreadable([(self.names[i], leaves[i]) for i in astray])
        moved = transfer.put([leaves[i] for i in astray], [self.shardings[i] for i in astray])
        for i, leaf in zip(astray, moved, strict=True):
            placed[i] = leaf
        return placed

    def refuse_to_run(self, leaves: Sequence[Any]) -> None:
        """Refuses a call that can be planned, but not run."""
        if not isinstance(self.compilation.target.mesh, Mesh):
            raise JaxpipeError("A step on an AbstractMesh can't be called. Use make_mesh.")
        if any(type(leaf) is jax.ShapeDtypeStruct for leaf in leaves):
            raise JaxpipeError(
                "A step can't run on abstract arguments. Use step.lower or step.plan."
            )

    def run(self, compiled: jax.stages.Compiled, given: Sequence[Any]) -> Any:
        """The step's result on the leaves `given`, by one of its `compiled` programs."""
        if not self._has_run and self.compilation.target.platform.uses_nccl:
            with self._together():
                self._refuse_too_much_in_host()
            warn_of_device_order(cast(Mesh, self.compilation.target.mesh))
        leaves = self.place(given)
        self._refuse_double_donation(leaves)
        if self._spans_hosts and not self._has_run:
            agreement.check_arguments(list(zip(self.names, given, strict=True)))
        self._has_run = True

        arguments = []
        for group, joiner in self._inputs:
            own = [leaves[i] for i in group.leaves]
            padding = shards.padding if group.donated else self._shared_padding
            arguments.append(joiner.join(own, padding) if joiner else own[0])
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

    def _refuse_too_much_in_host(self) -> None:
        """A GPU's pool of pinned memory would run out only after XLA has taken the arguments."""
        done = self.compilation
        needed = peak_host_bytes(done.program, done.input_groups, done.target)
        limit = pinned_limit()
        if needed > limit:
            raise JaxpipeError(
                f"{done.name} keeps {needed / GIB:.3g} GiB in host memory for each GPU, but XLA "
                f"pins at most {limit / GIB:.3g}. If the host has the room, set "
                f"XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB={math.ceil(1.1 * needed / GIB)} before JAX "
                "starts."
            )

    def _refuse_double_donation(self, leaves: Sequence[Any]) -> None:
        """Refuses a donated array that is passed twice, before XLA has taken any argument."""
        if not self._donated or len(set(map(id, leaves))) == len(leaves):
            return
        donors = {id(leaves[i]): i for i in self._donated}
        for i, leaf in enumerate(leaves):
            if (donor := donors.get(id(leaf), i)) != i:
                raise JaxpipeError(
                    f"{self.names[donor]} is donated, but {self.names[i]} is the same array. "
                    "Pass a copy as one of them, or take the argument out of donate_argnums."
                )

    @cached_property
    def _spans_hosts(self) -> bool:
        return hosts.spans_all(self.compilation.target.sharding(Layout.replicated(0)))

    @cached_property
    def names(self) -> list[str]:
        """Those of the arguments' leaves, for messages."""
        return [leaf.name for leaf in self.compilation.traced.leaves]

    @cached_property
    def _donated(self) -> list[int]:
        return [i for i, donated in enumerate(self.compilation.donated) if donated]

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
        of_arguments: dict[Any, Joiner | None] = {}
        for group, joiner in self._inputs:
            of_arguments[group.leaves, group.ranks, group.layout] = joiner
        joiners = []
        for group in self.compilation.output_groups:
            fed_back_as = tuple(map(self.compilation.successors.get, group.leaves))
            joiners.append(of_arguments.get((fed_back_as, group.ranks, group.layout)))
        return joiners
