"""Turning Python functions and jaxprs into programs, with calls inlined."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxpipe.errors import JaxpipeError, located
from jaxpipe.ir import compat, evaluate
from jaxpipe.ir.pin import pin_p, retype_p
from jaxpipe.ir.program import Checkpoint, Op, Program, Tag, Value

LOOP = "microbatch_loop"
MARK = "boundary"
CUSTOM_DERIVATIVES = frozenset({"custom_jvp_call", "custom_vjp_call"})

_CALLS = frozenset({"jit", "pjit", "closed_call", "core_call", "eval_jaxpr"})
_IDENTITIES = frozenset({"stage", "copy", "copy_p", retype_p.name})
_LAYOUT_CASTS = frozenset({"mesh_cast", "pvary"})
_ONLY_FOR_DERIVATIVES = frozenset({"stop_gradient", "name"})
_CONSTRAINTS = frozenset({"sharding_constraint", "reshard", "device_put"})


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
    jaxpr: Any, *, final: bool, platform: str | None = None, keep_layouts: bool = False
) -> Program:
    """The program of a closed jaxpr.

    Args:
      jaxpr: Its constants may be tracers, if the program is evaluated in the same trace.
      final: Whether the program will not be differentiated. If so, custom derivatives are inlined,
        and `jax.checkpoint` and `stop_gradient` leave no trace. The loss in a micro-batch loop
        keeps them either way.
      platform: Which branch of `lax.platform_dependent` to take.
      keep_layouts: Whether to keep JAX's own shardings and casts between layouts, for a program
        that is evaluated on the mesh that it was traced on.
    """
    return _Reader(final, platform or jax.default_backend(), keep_layouts).program(jaxpr)


def value_of(aval: Any) -> Value:
    if not hasattr(aval, "dtype") or type(aval).__name__ == "AbstractRef":
        raise JaxpipeError(
            f"jaxpipe can't rewrite code with a value of type {aval}. "
            "Use plain arrays, and return their new values."
        )
    return Value(tuple(aval.shape), aval.dtype, aval.weak_type)


def constant_op(value: Any, aval: Any, tag: Tag) -> Op:
    return Op("constant", (), (value_of(aval),), evaluate.constant, {"value": value}, tag)


@dataclass(frozen=True)
class _Reader:
    final: bool
    platform: str
    keep_layouts: bool
    call_site: Any = None  # The source of every op, inside one of JAX's own functions.

    def program(self, jaxpr: Any) -> Program:
        inputs = [value_of(var.aval) for var in compat.unclose(jaxpr)[0].invars]
        ops: list[Op] = []
        outputs = self.inline(jaxpr, inputs, Tag(), ops)
        return Program(tuple(inputs), tuple(ops), tuple(outputs))

    def inline(self, closed: Any, args: Sequence[Value], outer: Tag, ops: list[Op]) -> list[Value]:
        """Appends the equations of `closed` to `ops`, and returns its results."""
        jaxpr, constvars, consts = compat.unclose(closed)
        env = dict(zip(jaxpr.invars, args, strict=True))

        def define(value: Any, aval: Any, tag: Tag) -> Value:
            ops.append(constant_op(value, aval, tag))
            return ops[-1].outputs[0]

        def read(atom: Any, tag: Tag) -> Value:
            return define(atom.val, atom.aval, tag) if isinstance(atom, core.Literal) else env[atom]

        for var, const in zip(constvars, consts, strict=True):
            env[var] = define(const, var.aval, outer)
        for eqn in jaxpr.eqns:
            scope = "/".join(filter(None, (outer.scope, str(eqn.source_info.name_stack))))
            source = self.call_site or eqn.source_info
            tag = Tag(scope=scope, source=source, checkpoints=outer.checkpoints)
            results = self.equation(eqn, [read(atom, tag) for atom in eqn.invars], tag, ops)
            env.update(zip(eqn.outvars, results, strict=True))
        return [read(atom, outer) for atom in jaxpr.outvars]

    def equation(self, eqn: Any, args: list[Value], tag: Tag, ops: list[Op]) -> Sequence[Value]:
        name, params = eqn.primitive.name, eqn.params
        if name in _IDENTITIES or (self.final and name in _ONLY_FOR_DERIVATIVES):
            return args
        if name in _LAYOUT_CASTS and not self.keep_layouts:
            return args
        if name in _CALLS or (self.final and name in CUSTOM_DERIVATIVES):
            called = params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"]
            reader = replace(self, call_site=tag.source) if _is_jaxs_own(called) else self
            return reader.inline(called, args, tag, ops)
        if name in ("remat2", "checkpoint"):
            return self.checkpoint(params, args, tag, ops)
        if name == pin_p.name or (name in _CONSTRAINTS and not self.keep_layouts):
            return _constraints(eqn, args, tag, ops)
        if name == MARK:
            ops.append(Op(MARK, (), (), evaluate.bind, params, tag, primitive=eqn.primitive))
            return args
        if name == "cond" and params.get("branches_platforms"):
            index = next(
                i for i, p in enumerate(params["branches_platforms"]) if not p or self.platform in p
            )
            return self.inline(params["branches"][index], args[1:], tag, ops)
        if name == "call_hi_primitive" and self.final:
            expanded = partial(eqn.primitive.to_lojax, **params)
            jaxpr = jax.make_jaxpr(expanded)(*(value.struct for value in args))
            return replace(self, call_site=tag.source).inline(jaxpr, args, tag, ops)
        if name == "while" and params["cond_jaxpr"].out_avals[0].shape:
            return self.inline(_unbatch_while(params, args), args, tag, ops)

        try:
            outputs = tuple(value_of(var.aval) for var in eqn.outvars)
        except JaxpipeError as error:
            raise JaxpipeError(located(f"{name}: {error}", tag.where)) from None
        run, params, bodies = self.parts(name, params, args)
        effect = name != "shard_map" and _has_effect(eqn)
        if bodies:
            effect = any(op.effect for body in bodies for op in body.ops)
        ops.append(Op(name, tuple(args), outputs, run, params, tag, bodies, eqn.primitive, effect))
        return outputs

    def parts(self, name: str, params: Any, args: list[Value]) -> tuple[Any, Any, Any]:
        """An equation's `Op.run`, `Op.params` and `Op.bodies`."""
        if name == "scan":
            consts, carries = compat.scan_counts(params)
            kept = {key: params[key] for key in ("length", "reverse", "unroll")}
            kept |= {"consts": consts, "carries": carries}
            return evaluate.scan, kept, (self.program(params["jaxpr"]),)
        if name == "while":
            first, second = params["cond_nconsts"], params["body_nconsts"]
            test, step = self.program(params["cond_jaxpr"]), self.program(params["body_jaxpr"])
            unread = tuple(value.fresh() for value in args[: first + second])
            test_inputs = test.inputs[:first] + unread[first:] + test.inputs[first:]
            bodies = (
                replace(test, inputs=test_inputs),
                replace(step, inputs=unread[:first] + step.inputs),
            )
            counts = {"consts": first + second, "carries": len(args) - first - second}
            return evaluate.while_loop, counts, bodies
        if name == "cond":
            return evaluate.cond, {}, tuple(map(self.program, params["branches"]))
        if name == LOOP:
            kept = {key: value for key, value in params.items() if key != "jaxpr"}
            return evaluate.bind_body, kept, (replace(self, final=False).program(params["jaxpr"]),)
        if name in CUSTOM_DERIVATIVES:
            run = evaluate.bind if self.keep_layouts else evaluate.bind_custom
            return run, params, (self.program(params["call_jaxpr"]),)
        if name == "shard_map":
            return evaluate.bind, params, (replace(self, final=True).program(params["jaxpr"]),)
        if self.keep_layouts:
            return evaluate.bind, params, ()
        # Layouts are jaxpipe's to choose, and these would name a mesh that isn't manual.
        unset = {key: None for key in ("sharding", "out_sharding") if params.get(key) is not None}
        return evaluate.bind, params | unset if unset else params, ()

    def checkpoint(self, params: Any, args: list[Value], tag: Tag, ops: list[Op]) -> list[Value]:
        prevent_cse = params["prevent_cse"]
        prevent_cse = any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse
        if params["differentiated"] and prevent_cse and args:
            # Without it XLA would merge the recomputation with the forward pass.
            ops.append(barrier(args, tag))
            args = list(ops[-1].outputs)
        if not self.final:
            around = Checkpoint(params["policy"], prevent_cse)
            tag = replace(tag, checkpoints=(*tag.checkpoints, around))
        return self.inline(params["jaxpr"], args, tag, ops)


def barrier(values: Sequence[Value], tag: Tag) -> Op:
    """An op that returns its operands, and keeps XLA from using any before all are ready."""
    outputs = tuple(value.fresh() for value in values)
    primitive = lax.optimization_barrier_p
    return Op(primitive.name, tuple(values), outputs, evaluate.bind, {}, tag, (), primitive)


def _is_jaxs_own(called: Any) -> bool:
    """JAX caches the jaxprs of its own functions, with the line that first called them."""
    origin = compat.unclose(called)[0].debug_info.func_filename
    return not origin or origin.startswith(jax.__path__[0] + os.sep)


def _has_effect(eqn: Any) -> bool:
    """JAX counts the use of a mesh axis as an effect; here only the outside world counts."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


def _constraints(eqn: Any, args: list[Value], tag: Tag, ops: list[Op]) -> list[Value]:
    """Every way of asking for a layout, as ops named "sharding_constraint" with a `spec`."""
    params = eqn.params
    shardings = params.get("devices") or [params.get("sharding", params.get("dst_sharding"))]
    results = []
    for value, sharding in zip(args, shardings, strict=True):
        spec = getattr(sharding, "spec", params.get("spec"))
        if spec is not None and (value.ndim or len(spec)):
            parts = (value,), (value.fresh(),), evaluate.bind, {"spec": spec}, tag
            ops.append(Op("sharding_constraint", *parts, primitive=pin_p))
            value = ops[-1].outputs[0]
        results.append(value)
    return results


def _unbatch_while(params: Any, args: Sequence[Value]) -> Any:
    """The `vmap` of a while loop has a test for each row. This is the same loop with one test."""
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
