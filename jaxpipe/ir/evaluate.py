"""Running a program on JAX arrays or tracers, which stages it back into JAX."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util

from jaxpipe.ir.pin import retype_p
from jaxpipe.ir.program import Op, Program, Value

Env = dict[Value, Any]


def evaluate(program: Program, *args: Any) -> list[Any]:
    env = dict(zip(program.inputs, args, strict=True))
    _run_checkpointed(program.ops, env, set(program.outputs), program, 0)
    return [env[value] for value in program.outputs]


def run_op(op: Op, env: Env) -> None:
    """Stages `op` under the user's line and name scope, and adds its results to `env`."""
    names = source_info_util.current_name_stack()
    traceback = op.tag.source.traceback if op.tag.source else None
    with source_info_util.user_context(
        traceback, name_stack=names.extend(op.tag.scope) if op.tag.scope else names
    ):
        results = op.run(op, *(env[value] for value in op.inputs))
    for value, result in zip(op.outputs, results, strict=True):
        # JAX accepts operands of the wrong shape in many places, and fails much later.
        assert jnp.shape(result) == value.shape, f"{op.name}: {jnp.shape(result)}, not {value}"
        env[value] = result


def _run_checkpointed(
    ops: Iterable[Op], env: Env, outputs: set[Value], program: Program, depth: int
) -> None:
    """Runs `ops`, with `jax.checkpoint` put back around each run of ops that came from one."""
    for around, group in itertools.groupby(ops, lambda op: op.tag.checkpoints[depth : depth + 1]):
        if not around:
            for op in group:
                run_op(op, env)
            continue
        run = list(group)
        inside = set(run)
        reads = list(dict.fromkeys(v for op in run for v in op.inputs if v in env))
        writes = [
            value
            for op in run
            for value in op.outputs
            if value in outputs or not inside.issuperset(program.consumers[value])
        ]

        def region(*args: Any, run: Any = run, reads: Any = reads, writes: Any = writes) -> Any:
            inner = dict(zip(reads, args, strict=True))
            _run_checkpointed(run, inner, outputs, program, depth + 1)
            return [inner[value] for value in writes]

        wrapped = jax.checkpoint(region, policy=around[0].policy, prevent_cse=around[0].prevent_cse)
        env.update(zip(writes, wrapped(*(env[value] for value in reads)), strict=True))


# What follows are the values of `Op.run`.


def bind(op: Op, *args: Any) -> Sequence[Any]:
    assert op.primitive is not None
    results = op.primitive.bind(*args, **op.primitive.get_bind_params(dict(op.params)))
    return results if op.primitive.multiple_results else [results]


def bind_custom(op: Op, *args: Any) -> Sequence[Any]:
    """A custom derivative keeps the Explicit shardings that the rest of a program's types lost."""
    jaxpr = op.params["call_jaxpr"]
    if not any(any(aval.sharding.spec) for aval in (*jaxpr.in_avals, *jaxpr.out_avals)):
        return bind(op, *args)
    each = zip(args, jaxpr.in_avals, strict=True)
    results = bind(op, *(retype_p.bind(x, sharding=aval.sharding) for x, aval in each))
    return [retype_p.bind(x, sharding=jax.typeof(x).sharding.update(spec=jax.P())) for x in results]


def bind_body(op: Op, *args: Any) -> Sequence[Any]:
    """Binds a primitive whose `jaxpr` parameter is the op's body."""
    assert op.primitive is not None
    jaxpr = jax.make_jaxpr(partial(evaluate, op.body))(*(v.struct for v in op.body.inputs))
    return op.primitive.bind(*args, **op.params, jaxpr=jaxpr)


def constant(op: Op) -> Sequence[Any]:
    return [op.params["value"]]


def identity(op: Op, *args: Any) -> Sequence[Any]:
    return args[: len(op.outputs)]


def call(op: Op, *args: Any) -> Sequence[Any]:
    return evaluate(op.body, *args)


def scan(op: Op, *args: Any) -> Sequence[Any]:
    """Operands are constants, carries and stacked inputs; results, carries and stacked outputs."""
    consts, carries, stacked = scan_parts(op, args)

    def step(carries: Any, slices: Any) -> Any:
        results = evaluate(op.body, *consts, *carries, *slices)
        return results[: len(carries)], results[len(carries) :]

    options = {name: op.params[name] for name in ("length", "reverse", "unroll")}
    carries, outputs = lax.scan(step, list(carries), list(stacked), **options)
    return [*carries, *outputs]


def scan_parts(op: Op, items: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
    """Splits what lines up with a scan's or while's operands: constants, carries, the rest."""
    first, last = op.params["consts"], op.params["consts"] + op.params["carries"]
    return items[:first], items[first:last], items[last:]


def while_loop(op: Op, *args: Any) -> Sequence[Any]:
    """Both bodies, the test and the step, take all the constants and then the carries."""
    consts, carries, _ = scan_parts(op, args)
    test, step = (partial(evaluate, body, *consts) for body in op.bodies)
    return lax.while_loop(lambda c: test(*c)[0], lambda c: step(*c), list(carries))


def cond(op: Op, index: Any, *args: Any) -> Sequence[Any]:
    branches: list[Callable[..., Any]] = [partial(evaluate, body) for body in op.bodies]
    return lax.switch(index, branches, *args)
