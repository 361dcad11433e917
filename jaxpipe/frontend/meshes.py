"""Tracing a user's function under an ambient mesh with which it works.

No one mesh serves all code. On a mesh with Explicit axes, `table[tokens]` with split `tokens` makes
JAX ask for an `out_sharding`, so code written for one device needs the axes to be Auto. Code that
passes `out_sharding` needs them Explicit. A Flax model whose annotations name other axes needs no
mesh at all. Only running the code tells which it is, so `ambient_choices` lists the meshes in
order, and `trace_under` takes the first that works. Most steps are traced only once.

JAX writes the mesh into the type of every value, but the emitted program runs under another, whose
axes are manual. Importing a jaxpr drops those types, and so lets the program be staged there.
"""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jaxpipe.errors import JaxpipeError
from jaxpipe.ir import compat
from jaxpipe.ir.jaxprs import from_jaxpr
from jaxpipe.ir.layout import Layout, entry_axes
from jaxpipe.ir.ops import ShardMap
from jaxpipe.ir.program import Op, Program
from jaxpipe.ir.rewrite import prune
from jaxpipe.ir.source import is_users_file
from jaxpipe.ir.traits import Trait, names_with
from jaxpipe.target.target import Target


class Ambient(NamedTuple):
    """An ambient mesh, and the Explicit axes to put in each argument's type, if any."""

    mesh: AbstractMesh | None
    specs: tuple[PartitionSpec, ...] = ()


class Imported(NamedTuple):
    """A function's program, its abstract result, and what it was traced under."""

    program: Program
    result: Any
    ambient: Ambient


@contextlib.contextmanager
def under_mesh(mesh: AbstractMesh | None) -> Iterator[None]:
    """Replaces the user's ambient mesh, which would be baked into whatever is traced."""
    with jax.set_mesh(None), jax.sharding.use_abstract_mesh(mesh or AbstractMesh((), ())):
        yield


def specs_in_types(leaves: Sequence[Any], target: Target) -> list[PartitionSpec]:
    """The axes in each leaf's type, as `jax.jit` would see them. Only Explicit ones are there."""
    if not target.mesh.explicit_axes:
        return []
    specs = []
    for leaf in leaves:
        entries = compat.spec_entries(jax.typeof(leaf).sharding.spec) if target.layout(leaf) else ()
        specs.append(Layout(tuple(map(entry_axes, entries))).spec)
    return specs


def ambient_choices(target: Target, specs: Sequence[PartitionSpec] = ()) -> list[Ambient]:
    """What to trace under, in order, for arguments whose types have `specs`."""
    own = target.mesh.abstract_mesh
    choices = []
    if any(map(any, specs)):
        # Code can read its arguments' types, so it must first see what it would under `jax.jit`.
        choices.append(Ambient(own, tuple(specs)))
        # An earlier step may have split a stack of layers over the ranks, which `scan` refuses.
        layouts = [Layout(tuple(map(entry_axes, spec))) for spec in specs]
        choices.append(Ambient(own, tuple(x.without(target.pipe_axis).spec for x in layouts)))
    auto = own.update(axis_types=(AxisType.Auto,) * len(own.axis_names))
    choices += Ambient(auto), Ambient(own), Ambient(None)
    return list(dict.fromkeys(choices))


def trace_under(
    choices: Sequence[Ambient],
    fn: Callable[..., Any],
    args: Sequence[Any],
    platform: str,
    keep_marks: bool = False,
) -> Imported:
    """The program of `fn` for `platform`, under the first of `choices` with which it traces.

    A primitive with an opaque jaxpr would keep a mesh in its types, so it works only without one.
    With `keep_marks`, the program keeps the boundaries and names that a micro-batch loop reads.
    """
    failures: list[Exception] = []
    opaque = None
    for ambient in choices:
        mesh, given = ambient.mesh, list(args)
        if mesh is not None:
            if opaque:
                continue
            for i, spec in enumerate(ambient.specs):
                given[i] = given[i].update(sharding=NamedSharding(mesh, spec))
        with under_mesh(mesh):
            try:
                jaxpr, result = jax.make_jaxpr(fn, return_shape=True)(*given)
            except JaxpipeError:
                raise
            except Exception as error:  # JAX's complaints about a mesh have no type of their own.
                failures.append(error)
                continue
            program = from_jaxpr(jaxpr, final=True, platform=platform, keep_names=keep_marks)
            program = prune(program, marks=keep_marks)
        if mesh is None:
            _refuse_meshes_inside(program)
        elif opaque := next(_opaque_ops(program), None):
            continue
        return Imported(program, result, ambient)
    if opaque:
        raise JaxpipeError(
            f"{opaque.name} can't run in a step that needs an ambient mesh. Wrap it in a "
            "shard_map, or give each constraint a NamedSharding and each shard_map its mesh, or "
            "use jaxpipe's shard.",
            where=opaque.tag.where,
        )
    # The try that came furthest had the mesh that the step needs, so its error is the real one.
    raise max(failures, key=_users_lines)


def _users_lines(error: Exception) -> list[int]:
    """The line that each of the user's frames had reached, the outermost first."""
    frames = traceback.walk_tb(error.__traceback__)
    return [line for frame, line in frames if is_users_file(frame.f_code.co_filename)]


def _refuse_meshes_inside(program: Program) -> None:
    for op in _opaque_ops(program):
        for name in _primitives_in(op.params):
            if name in ("shard_map", "sharding_constraint"):
                raise JaxpipeError(
                    f"jaxpipe can't follow a {name} inside {op.name}. Move it out of that "
                    "function.",
                    where=op.tag.where,
                )


def _primitives_in(params: Any) -> Iterator[str]:
    for jaxpr in core.jaxprs_in_params(params):
        for eqn in jaxpr.eqns:
            yield eqn.primitive.name
            yield from _primitives_in(eqn.params)


def _opaque_ops(program: Program) -> Iterator[Op]:
    """The primitives that hold a jaxpr on arrays, which jaxpipe doesn't look into.

    A reducer, such as a scatter's, is on scalars, and JAX lowers it under any mesh. In a user's
    `shard_map`, the mesh is already right.
    """
    known = names_with(Trait.HARMLESS | Trait.REDUCES) | {"select_and_scatter"}
    for op in program.ops:
        if not (op.bodies or op.name in known) and any(core.jaxprs_in_params(op.params)):
            yield op
        if not isinstance(op, ShardMap):
            for body in op.bodies:
                yield from _opaque_ops(body)
