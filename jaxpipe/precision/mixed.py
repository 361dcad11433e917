"""`autocast`: trace a function, rewrite its program, and run that instead."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.typing import DTypeLike

from jaxpipe.errors import JaxpipeError
from jaxpipe.ir.evaluate import evaluate
from jaxpipe.ir.ops import Constant, Mark, Scan
from jaxpipe.ir.program import Program, Value
from jaxpipe.ir.rewrite import Builder, descendants, free_values, substitute
from jaxpipe.precision.attention import casting_attention
from jaxpipe.precision.casts import place_casts
from jaxpipe.precision.kinds import input_kind
from jaxpipe.precision.policy import Policy
from jaxpipe.precision.retype import read, retype_inside

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")


def autocast(
    fn: Callable[Parameters, Returned],
    dtype: DTypeLike,
    *,
    level: str = "O1",
    allow: Iterable[str | Primitive] = (),
    deny: Iterable[str | Primitive] = (),
) -> Callable[Parameters, Returned]:
    """`fn` in mixed precision. Its results, and the gradients of its arguments, keep their types.

    Only float32 is lowered. Exponentials, logarithms, powers and sums stay in float32, and with
    them norms, softmax and the loss. As under `jax.jit`, `fn` gets copies of its pytree arguments,
    so it must return any state that it changes, and a custom derivative rule must take what `fn`
    computes as an argument, not close over it.

    >>> loss = jp.autocast(lambda w, x: jnp.mean((x @ w) ** 2), jnp.bfloat16)
    >>> jax.grad(loss)(jnp.eye(2), jnp.ones((3, 2))).dtype
    dtype('float32')

    Args:
      fn: A function that JAX can trace. Leaves that aren't arrays go in and out as they are.
      dtype: The low type, `jnp.bfloat16` or `jnp.float16`. Train the latter with `loss_scaled`.
      level: "O1" runs matmuls and convolutions low, and other ops in the widest type of their
        operands. "O2" runs those ops low too, and so the residual stream.
      allow: More primitives to run low, by the names that `jax.make_jaxpr` prints.
      deny: More primitives to run in float32.

    Returns:
      A function with the arguments and the result types of `fn`.
    """
    if not callable(fn):
        raise JaxpipeError(f"autocast takes a function first, not {fn!r}: autocast(fn, dtype).")
    policy = Policy.parse(dtype, level, allow, deny)

    @functools.wraps(fn, updated=())
    def mixed(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Returned:
        leaves, tree = jax.tree.flatten((args, kwargs))
        leaves = [jnp.asarray(leaf) if _is_array(leaf) else leaf for leaf in leaves]
        returned: list[Any] = []

        # The arguments are closed over, not traced anew. A custom derivative is traced late, and
        # one that closes over an argument would otherwise hold a tracer whose trace has ended.
        def traced() -> list[Any]:
            args, kwargs = jax.tree.unflatten(tree, leaves)
            returned.extend(jax.tree.flatten(fn(*args, **kwargs)))
            return list(filter(_is_array, returned[0]))

        with casting_attention(policy.dtype):
            jaxpr = jax.make_jaxpr(traced)()
        program, arrays = _lift_arguments(read(jaxpr), leaves)
        kinds = [input_kind(value) for value in program.inputs]
        program = place_casts(retype_inside(program, kinds, policy), policy.dtype)
        results = iter(evaluate(_with_anchored_marks(program, program.inputs), *arrays))
        outputs, structure = returned
        return structure.unflatten(next(results) if _is_array(x) else x for x in outputs)

    return mixed


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype == bool or jnp.issubdtype(leaf.dtype, jnp.number)
    return isinstance(leaf, jax.Array)


def _lift_arguments(program: Program, leaves: Sequence[Any]) -> tuple[Program, list[Any]]:
    """Turns the constants that are arguments or tracers into inputs, and returns their arrays."""
    arguments = {id(leaf) for leaf in leaves if isinstance(leaf, jax.Array)}
    inputs: dict[int, tuple[Value, Any]] = {}
    same: dict[Value, Value] = {}
    ops = []
    for op in program.ops:
        array = op.value if isinstance(op, Constant) else None
        if id(array) in arguments or isinstance(array, jax.core.Tracer):
            same[op.outputs[0]], _ = inputs.setdefault(id(array), (op.outputs[0], array))
        else:
            ops.append(substitute(op, same))
    outputs = tuple(same.get(value, value) for value in program.outputs)
    lifted = Program(tuple(value for value, _ in inputs.values()), tuple(ops), outputs)
    return lifted, [array for _, array in inputs.values()]


def _with_anchored_marks(program: Program, varying: Sequence[Value]) -> Program:
    """`program`, in which each mark passes on a value that comes from the inputs `varying`.

    Imported marks have no operands. Differentiating a scan or a checkpoint would drop such a one.
    """
    builder, new, live = Builder(), dict[Value, Value](), list(varying)
    varies = descendants(program.ops, varying)
    for i, op in enumerate(program.ops):
        if isinstance(op, Mark):
            later = {*free_values(program.ops[i:]), *program.outputs}
            if crossing := [value for value in live if value in later]:
                op = op.rewired(crossing[-1:], [crossing[-1].fresh()], op.tag)
            builder.add(substitute(op, new))
            new.update(zip(op.inputs, op.outputs, strict=True))
            continue
        if isinstance(op, Scan):
            op = op.with_bodies(_with_anchored_marks(op.body, op.parts(op.body.inputs).carries))
        live += filter(varies.__contains__, builder.add(substitute(op, new)))
    return builder.program(program.inputs, [new.get(value, value) for value in program.outputs])
