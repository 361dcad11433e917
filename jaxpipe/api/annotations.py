"""`boundary`, `shard` and `as_kernel`: they tell the compiler something, and change no result."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.sharding import PartitionSpec

from jaxpipe.errors import JaxpipeError
from jaxpipe.ir.primitives import constraint_p, mark_p
from jaxpipe.ir.scopes import DeclaredKernel
from jaxpipe.ir.source import users_line
from jaxpipe.trees import named_leaves

Tree = TypeVar("Tree")


def boundary(x: Tree) -> Tree:
    """Marks a place where the model may be cut into chunks. Outside a step it does nothing.

    Every value that later code reads crosses the cut, whether or not it went through `boundary`.

    >>> def loss(params, x):
    ...     hidden = jp.boundary(x @ params["a"] @ params["b"])
    ...     return jnp.sum(hidden @ params["c"])
    >>> step = jp.parallelize(jp.make_mesh(pipe=2))(jp.value_and_grad(loss, microbatches=2))
    >>> plan = step.plan({name: jnp.eye(2) for name in "abc"}, jnp.ones((4, 2)))
    >>> [rank.chunks[0].weights for rank in plan.ranks]
    [('a', 'b'), ('c',)]

    Args:
      x: Any pytree, usually the activations between two layers.

    Returns:
      `x`, unchanged.
    """
    leaves, tree = jax.tree.flatten(x)
    marked = iter(mark_p.bind(*(leaf for leaf in leaves if isinstance(leaf, jax.Array))))
    return jax.tree.unflatten(
        tree, [next(marked) if isinstance(x, jax.Array) else x for x in leaves]
    )


def shard(x: Any, spec: PartitionSpec) -> Any:
    """Pins the layout of each leaf of `x`, and of its gradient. Outside a step it does nothing.

    Unlike `jax.lax.with_sharding_constraint`, it needs no mesh, so the step still runs undecorated.

    >>> step = jp.parallelize(jp.make_mesh(data=2))(lambda x: jp.shard(2 * x, P("data")))
    >>> step(jnp.ones(4)).sharding.spec == P("data")
    True

    Args:
      x: A pytree of arrays.
      spec: The mesh axes that split each dimension. The same spec applies to every leaf.

    Returns:
      `x`, with the same values.
    """
    if not isinstance(spec, PartitionSpec):
        raise JaxpipeError(f"shard takes a PartitionSpec, not {spec!r}.", where=users_line())
    for name, leaf in named_leaves("x", x):
        if not jax.extend.core.valid_jaxtype(leaf):
            message = f"shard takes arrays, but {name} is a {type(leaf).__name__}."
            raise JaxpipeError(message, where=users_line())
    return jax.tree.map(lambda leaf: constraint_p.bind(leaf, spec=spec), x)


def as_kernel(fn: Callable[..., Any], *, flops: float = 1.0) -> Callable[..., Any]:
    """`jax.checkpoint(fn)`, which a plan counts as one fused kernel, and its backward as another.

    It stands in for a kernel that can't be traced where you plan, such as cuDNN's attention on a
    laptop. Nothing inside it counts as being in memory. **It is not fused when it runs.**

    >>> def attend(q, k, v):
    ...     return jax.nn.dot_product_attention(q, k, v, is_causal=True)
    >>> on_a_chip = jp.parallelize(jax.sharding.AbstractMesh((1,), ("data",)), hardware="h100")
    >>> q = jax.ShapeDtypeStruct((1, 8192, 8, 128), jnp.bfloat16)
    >>> plain = on_a_chip(attend).plan(q, q, q)
    >>> fused = on_a_chip(jp.as_kernel(attend, flops=0.5)).plan(q, q, q)
    >>> plain.memory.total > 2**30, fused.memory.total == 4 * 2**24
    (True, True)

    Args:
      fn: Computes what the kernel does. It takes only arrays, so bind options with `partial`.
      flops: The share of its operations that the kernel does, such as 0.5 for causal attention.

    Returns:
      A function with the arguments and results of `fn`.
    """
    if not callable(fn):
        message = f"as_kernel takes a function, not a {type(fn).__name__}."
        raise JaxpipeError(message, where=users_line())
    if isinstance(flops, bool) or not isinstance(flops, numbers.Real) or not 0 < flops < math.inf:
        message = f"flops={flops!r}. Pass a positive factor, such as 0.5 for causal attention."
        raise JaxpipeError(message, where=users_line())
    scope = DeclaredKernel(getattr(fn, "__name__", "kernel"), float(flops)).scope

    @functools.wraps(fn)
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with jax.named_scope(scope):
            return fn(*args, **kwargs)

    return jax.checkpoint(kernel)
