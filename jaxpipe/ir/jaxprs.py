"""Importing jaxprs and Python functions as programs, with calls inlined."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.sharding import PartitionSpec

from jaxpipe.errors import JaxpipeError
from jaxpipe.ir import compat, primitives
from jaxpipe.ir.context import PLAIN, OpContext
from jaxpipe.ir.dtypes import combines_by_max, stored_dtype
from jaxpipe.ir.layout import Axes
from jaxpipe.ir.loop import TracedLoop
from jaxpipe.ir.memories import HOST_KIND, change_memory, is_host_type
from jaxpipe.ir.ops import (
    Barrier,
    Collective,
    Cond,
    Constant,
    Constraint,
    CustomDerivative,
    JoinStack,
    Mark,
    Rolled,
    Scan,
    ShardMap,
    SplitStack,
    While,
    XlaCall,
)
from jaxpipe.ir.partitioned import Partitioned
from jaxpipe.ir.program import Checkpoint, Op, Program, Tag, Value
from jaxpipe.ir.scopes import ROLLED_SCOPE

_CALLS = frozenset({"jit", "closed_call", "call", "eval_jaxpr"})
_ATTRIBUTED_CALLS = frozenset({"compute_on", "xla_metadata_call"})
_CUSTOM_DERIVATIVES = frozenset({"custom_jvp_call", "custom_vjp_call"})
_IDENTITIES = frozenset({"stage", "copy", primitives.retype_p.name})
_DTYPE_CASTS = frozenset({"to_edtype", "from_edtype"})
ONLY_FOR_DERIVATIVES = frozenset({"stop_gradient", "name"})
_CONSTRAINTS = frozenset({"sharding_constraint", "reshard", "device_put"})
_LOCAL_REDUCTIONS = {
    "psum": lax.reduce_sum,
    "psum_invariant": lax.reduce_sum,
    "pmax": lax.reduce_max,
    "pmin": lax.reduce_min,
}


def trace(
    fn: Callable[..., Sequence[Any]],
    inputs: Sequence[Value],
    *,
    final: bool,
    platform: str | None = None,
) -> Program:
    """The program of `fn`, which maps flat arrays like `inputs` to a list of arrays."""
    jaxpr = jax.make_jaxpr(fn)(*(value.struct for value in inputs))
    return from_jaxpr(jaxpr, final=final, platform=platform)


def from_jaxpr(
    jaxpr: Any,
    *,
    final: bool,
    platform: str | None = None,
    keep_layouts: bool = False,
    keep_names: bool = False,
) -> Program:
    """The program of a closed jaxpr.

    Args:
      jaxpr: Its constants may be tracers, if the program is evaluated in the same trace.
      final: Whether the program will not be differentiated. If so, custom derivatives are inlined,
        and `jax.checkpoint` and `stop_gradient` leave no trace. The loss in a micro-batch loop
        keeps them either way.
      platform: Which branch of a `lax.platform_dependent` to take. None takes the default one, and
        is for jaxpipe's own functions. Users' code needs the name of the target's platform.
      keep_layouts: Whether to keep JAX's own shardings and casts between layouts, for a program
        that is evaluated on the mesh that it was traced on.
      keep_names: Whether a `final` program keeps the marks of `checkpoint_name`, for a policy.
    """
    return _Importer(final, platform, keep_layouts, keep_names).program(jaxpr)


@dataclass(frozen=True)
class _Importer:
    """The arguments of `from_jaxpr`. Inside one of JAX's own functions, `call_site` is its line."""

    final: bool
    platform: str | None
    keep_layouts: bool
    keep_names: bool
    call_site: Any = None
    context: OpContext = PLAIN

    def value(self, aval: Any) -> Value:
        value = Value.of(aval)
        is_erased = self.final and combines_by_max(value.dtype)
        return replace(value, dtype=stored_dtype(value.dtype)) if is_erased else value

    def program(self, jaxpr: Any) -> Program:
        inputs = [self.value(var.aval) for var in compat.unclose(jaxpr)[0].invars]
        ops: list[Op] = []
        outputs = self.inline(jaxpr, inputs, Tag(), ops)
        return Program(tuple(inputs), tuple(ops), tuple(outputs))

    def inline(self, closed: Any, args: Sequence[Value], outer: Tag, ops: list[Op]) -> list[Value]:
        """Appends the equations of `closed` to `ops`, and returns its results."""
        jaxpr, constvars, consts = compat.unclose(closed)
        env = dict(zip(jaxpr.invars, args, strict=True))

        def define(value: Any, aval: Any, tag: Tag) -> Value:
            ops.append(Constant((), (self.value(aval),), tag, value=value))
            return ops[-1].outputs[0]

        def read(atom: Any, tag: Tag) -> Value:
            return define(atom.val, atom.aval, tag) if isinstance(atom, core.Literal) else env[atom]

        for var, const in zip(constvars, consts, strict=True):
            env[var] = define(const, var.aval, outer)
        for eqn in jaxpr.eqns:
            tag = Tag(
                scope="/".join(filter(None, (outer.scope, str(eqn.source_info.name_stack)))),
                source=self.call_site or eqn.source_info,
                checkpoints=outer.checkpoints,
                rematerialized=outer.rematerialized or compat.is_rematerialized(eqn),
            )
            context = self.context.inside(eqn)
            importer = self if context is self.context else replace(self, context=context)
            results = importer.equation(eqn, [read(atom, tag) for atom in eqn.invars], tag, ops)
            env.update(zip(eqn.outvars, results, strict=True))
        return [read(atom, outer) for atom in jaxpr.outvars]

    def equation(self, eqn: Any, args: list[Value], tag: Tag, ops: list[Op]) -> Sequence[Value]:
        """Appends what `eqn` becomes to `ops`: nothing, the ops that it calls, or one op."""
        name, params = eqn.primitive.name, eqn.params
        is_spent = self.final and not (name == "name" and self.keep_names)
        if name in _IDENTITIES or (is_spent and name in ONLY_FOR_DERIVATIVES):
            return args
        if name == "reshard" and self.call_site and not params["dst_sharding"].mesh.explicit_axes:
            return args  # `jnp.where` and its like only put the ambient mesh in an operand's type.
        if name == "pvary" and not self.keep_layouts:
            return args
        if self.final and name in _DTYPE_CASTS and _is_on_fp8_state(eqn):
            return args
        if self.final and name == "add_any" and _is_on_fp8_state(eqn):
            maximum = jax.make_jaxpr(lax.max)(*(value.struct for value in args))
            return self.inline(maximum, args, tag, ops)
        if name == "custom_partitioning" and not (self.keep_layouts or params["sharding_rule"]):
            return self.inline(params["call"], args, tag, ops)
        if name in _CALLS or (self.final and name in _CUSTOM_DERIVATIVES):
            called = params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"]
            importer = replace(self, call_site=tag.source) if _is_jaxs_own(called) else self
            return importer.inline(called, args, tag, ops)
        if name == "remat2":
            return self.checkpoint(params, args, tag, ops)
        if eqn.primitive is primitives.constraint_p or (
            name in _CONSTRAINTS and not self.keep_layouts
        ):
            return _constraints(params, _changes_of_memory(eqn, args, tag, ops), tag, ops)
        if eqn.primitive is primitives.mark_p:
            ops.append(Mark((), (), tag, name=name, primitive=eqn.primitive, params=params))
            return args
        if name == "cond" and (platforms := params.get("branches_platforms")):
            for branch, own in zip(params["branches"], platforms, strict=True):
                if not own or self.platform in own:
                    return self.inline(branch, args[1:], tag, ops)
            raise JaxpipeError(
                f"lax.platform_dependent has no branch for {self.platform}. Add one, or a default.",
                where=tag.where,
            )
        if name == "call_hi_primitive" and self.final:
            expanded = partial(eqn.primitive.to_lojax, **params)
            jaxpr = jax.make_jaxpr(expanded)(*(value.struct for value in args))
            return replace(self, call_site=tag.source).inline(jaxpr, args, tag, ops)
        if name == "while" and params["cond_jaxpr"].out_avals[0].shape:
            return self.inline(_unbatch_while(params, args), args, tag, ops)
        if not self.keep_layouts and (reduce := _local_reduction(name, params)):
            args = self.inline(jax.make_jaxpr(reduce)(args[0].struct), args, tag, ops)
            if not _mesh_axes(params):
                return args
            eqn = eqn.replace(params={**params, "axes": _mesh_axes(params)})

        try:
            outputs = tuple(self.value(var.aval) for var in eqn.outvars)
        except JaxpipeError as error:
            raise JaxpipeError(f"{name}: {error}", where=tag.where) from None
        op = self.op(eqn, tuple(args), outputs, tag)
        ops.append(op if self.context is PLAIN else replace(op, context=self.context))
        return outputs

    def op(self, eqn: Any, inputs: tuple[Value, ...], outputs: tuple[Value, ...], tag: Tag) -> Op:
        """`eqn` as one op, of the class that fits it."""
        name, params = eqn.primitive.name, eqn.params
        if name == "scan":
            consts, carries = compat.scan_counts(params)
            options = {key: params[key] for key in ("length", "reverse", "unroll")}
            kind = Rolled if ROLLED_SCOPE in tag.scope else Scan
            scan = kind(inputs, outputs, tag, consts=consts, carries=carries, **options)
            return scan.with_bodies(self.program(params["jaxpr"]))
        if name == "while":
            loop = While(
                inputs, outputs, tag, consts=len(inputs) - len(outputs), carries=len(outputs)
            )
            return loop.with_bodies(*self.while_bodies(params, inputs[: loop.consts]))
        if name == "cond":
            return Cond(inputs, outputs, tag).with_bodies(*map(self.program, params["branches"]))
        if name == "optimization_barrier":
            return Barrier(inputs, outputs, tag)
        if eqn.primitive is primitives.loop_p:
            options = {key: params[key] for key in ("shared", "trained", "reductions")}
            body = replace(self, final=False).program(params["jaxpr"])
            return TracedLoop(inputs, outputs, tag, **options).with_bodies(body)

        if not self.keep_layouts:
            # Layouts are jaxpipe's to choose, and these would name a mesh that isn't manual.
            given = [key for key in ("sharding", "out_sharding") if params.get(key) is not None]
            params = params | dict.fromkeys(given) if given else params
            if params.get("memory_space") == jax.memory.Space.Host:
                # JAX makes such filler for what only another branch of a `cond` offloads.
                params = params | {"memory_space": jax.memory.Space.Device}
        effect = compat.has_effect(eqn)
        op = Op(
            inputs, outputs, tag, name=name, primitive=eqn.primitive, params=params, effect=effect
        )
        if name in _CUSTOM_DERIVATIVES:
            custom = op.specialized(CustomDerivative, restores_shardings=not self.keep_layouts)
            return custom.with_bodies(self.program(params["call_jaxpr"]))
        if name in _ATTRIBUTED_CALLS and not self.keep_layouts:
            return op.specialized(XlaCall).with_bodies(self.program(params["jaxpr"]))
        if name == "custom_partitioning" and not self.keep_layouts:
            body = replace(self, final=True).program(params["call"])
            return Partitioned.of(op, body, self.platform)
        if name == "shard_map":
            body = replace(self, final=True).program(params["jaxpr"])
            loses_types = params["mesh"].explicit_axes and not self.keep_layouts
            shardings = tuple(var.aval.sharding for var in eqn.invars) if loses_types else ()
            return op.specialized(ShardMap, shardings=shardings).with_bodies(body)
        if eqn.primitive is primitives.split_stack_p:
            return op.specialized(SplitStack)
        if eqn.primitive is primitives.join_stack_p:
            return op.specialized(JoinStack)
        return op.specialized(Collective, axes=axes) if (axes := _mesh_axes(params)) else op

    def while_bodies(self, params: Any, consts: Sequence[Value]) -> tuple[Program, Program]:
        """The test and the step of a `while`, each taking the constants of both.

        In a jaxpr, each has only its own.
        """
        count = params["cond_nconsts"]
        test, step = self.program(params["cond_jaxpr"]), self.program(params["body_jaxpr"])
        unread = tuple(value.fresh() for value in consts)
        return (
            replace(test, inputs=test.inputs[:count] + unread[count:] + test.inputs[count:]),
            replace(step, inputs=unread[:count] + step.inputs),
        )

    def checkpoint(self, params: Any, args: list[Value], tag: Tag, ops: list[Op]) -> list[Value]:
        """Inlines a `jax.checkpoint`, and notes it in the tags if a gradient is yet to be taken."""
        prevent_cse = params["prevent_cse"]
        prevent_cse = any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse
        if params["differentiated"] and prevent_cse and args:
            # Without a barrier, XLA would merge the recomputation with the forward pass.
            ops.append(Barrier.on(args, tag))
            args = list(ops[-1].outputs)
        if not self.final:
            around = Checkpoint(params["policy"], prevent_cse)
            tag = replace(tag, checkpoints=(*tag.checkpoints, around))
        return self.inline(params["jaxpr"], args, tag, ops)


def _is_jaxs_own(called: Any) -> bool:
    """Whether `called` is the jaxpr of one of JAX's own functions, such as `jnp.where`.

    JAX caches those with the line that first called them, so their own source lines would mislead.
    """
    origin = compat.unclose(called)[0].debug_info.func_filename
    return not origin or origin.startswith(jax.__path__[0] + os.sep)


def _is_on_fp8_state(eqn: Any) -> bool:
    return any(combines_by_max(getattr(v.aval, "dtype", None)) for v in (*eqn.invars, *eqn.outvars))


def _mesh_axes(params: Any) -> Axes:
    """The mesh axes that a primitive's parameters name. Only a collective has any."""
    axes = params.get("axis_name", params.get("axes", ()))
    axes = axes if isinstance(axes, tuple | list) else (axes,)
    return tuple(axis for axis in axes if isinstance(axis, str))


def _local_reduction(name: str, params: Any) -> Callable[[Any], Any] | None:
    """The part of a `psum` or its like that is over a `vmap`'s axes, which are dimensions."""
    if name not in _LOCAL_REDUCTIONS:
        return None
    dims = sorted(axis for axis in params["axes"] if isinstance(axis, int))
    return partial(_LOCAL_REDUCTIONS[name], axes=dims) if dims else None


def _destinations(params: Any) -> Sequence[Any]:
    """What a constraint or a `device_put` asks for each operand: a sharding, or a memory."""
    return params.get("devices", [params.get("sharding", params.get("dst_sharding"))])


def _changes_of_memory(eqn: Any, args: list[Value], tag: Tag, ops: list[Op]) -> list[Value]:
    """Adds a `change_memory` for each operand that `eqn` moves to the other memory."""
    results = []
    each = zip(args, eqn.invars, eqn.outvars, _destinations(eqn.params), strict=True)
    for value, before, after, destination in each:
        if (kind := getattr(destination, "memory_kind", None)) not in (None, "device", HOST_KIND):
            raise JaxpipeError(
                f"A step can't put an array in {kind} memory. Use {HOST_KIND}.", where=tag.where
            )
        if is_host_type(before.aval) != is_host_type(after.aval):
            ops.append(change_memory(value, is_host_type(after.aval), tag))
            value = ops[-1].outputs[0]
        results.append(value)
    return results


def _constraints(params: Any, args: list[Value], tag: Tag, ops: list[Op]) -> list[Value]:
    """Every way of asking for a layout becomes a `Constraint` on each operand."""
    results = []
    for value, sharding in zip(args, _destinations(params), strict=True):
        spec = getattr(sharding, "spec", params.get("spec"))
        if spec is not None and (value.ndim or len(compat.spec_entries(spec))):
            # Whether a sum has been reduced yet is no part of its value, and is jaxpipe's to
            # choose.
            spec = PartitionSpec(*compat.spec_entries(spec))
            ops.append(Constraint((value,), (value.fresh(),), tag, spec=spec))
            value = ops[-1].outputs[0]
        results.append(value)
    return results


def _unbatch_while(params: Any, args: Sequence[Value]) -> Any:
    """The jaxpr of a vmapped while loop, whose test has a result for each row, with one test.

    The loop runs while any row does, and rows that have finished keep their values.
    """
    first, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def loop(*args: Any) -> Any:
        def running(carries: Any) -> Any:
            return core.jaxpr_as_fun(params["cond_jaxpr"])(*args[:first], *carries)[0]

        def step(carries: Any) -> Any:
            rows = running(carries)
            stepped = core.jaxpr_as_fun(params["body_jaxpr"])(*args[first:last], *carries)
            return [
                lax.select(lax.broadcast_in_dim(rows, old.shape, range(rows.ndim)), new, old)
                for new, old in zip(stepped, carries, strict=True)
            ]

        return lax.while_loop(lambda c: jnp.any(running(c)), step, list(args[last:]))

    return jax.make_jaxpr(loop)(*(value.struct for value in args))
