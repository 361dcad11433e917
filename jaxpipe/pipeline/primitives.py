"""The JAX primitives by which a step tells the compiler about its pipeline.

Each means something without `parallelize` too, so no mode has to be switched on.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxpipe.ir.program import Value
from jaxpipe.ir.trace import LOOP, MARK, value_of
from jaxpipe.pipeline import reductions

Tree = TypeVar("Tree")


def _primitive(name: str, meaning: Callable[..., Sequence[Any]]) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(meaning)
    mlir.register_lowering(primitive, mlir.lower_fun(meaning, multiple_results=True))
    return primitive


mark_p = _primitive(MARK, lambda *args, **_: args)
mark_p.def_abstract_eval(lambda *args, **_: args)
ad.primitive_jvps[mark_p] = lambda args, tangents: (mark_p.bind(*args), list(tangents))
ad.primitive_transposes[mark_p] = lambda cotangents, *_: cotangents
batching.primitive_batchers[mark_p] = lambda args, dims: (mark_p.bind(*args), dims)


def boundary(x: Tree) -> Tree:
    """Returns the pytree `x`, and marks a place where the model may be cut.

    Whatever later code reads crosses the cut, whether or not it went through `boundary`.
    """
    leaves, tree = jax.tree.flatten(x)
    marked = iter(mark_p.bind(*(leaf for leaf in leaves if isinstance(leaf, jax.Array))))
    return jax.tree.unflatten(
        tree, [next(marked) if isinstance(x, jax.Array) else x for x in leaves]
    )


# `deal` splits stacked layers into one equal piece for each rank. `collect` is its transpose.
deal_p = _primitive("deal", lambda x, ranks: lax.split(x, [len(x) // ranks] * ranks))
deal_p.def_abstract_eval(lambda x, ranks: [_with_length(x, x.shape[0] // ranks)] * ranks)
ad.deflinear2(deal_p, lambda pieces, x, ranks: collect_p.bind(*map(ad.instantiate_zeros, pieces)))
collect_p: Primitive = _primitive("collect", lambda *pieces: [jnp.concatenate(pieces)])
collect_p.def_abstract_eval(lambda *xs: [_with_length(xs[0], xs[0].shape[0] * len(xs))])


def _with_length(aval: Any, length: int) -> Any:
    return aval.update(shape=(length, *aval.shape[1:]))


def _plain_loop(
    seed: Any, coefficients: Any, *args: Any, jaxpr: Any, trained: int, whole: int, kinds: Any
) -> list[Any]:
    """The micro-batch loop, as gradient accumulation.

    Args:
      seed: The cotangent of the loss.
      coefficients: One for each micro-batch, for "weighted" results.
      args: `whole` arrays that every micro-batch reads, then arrays with a micro-batch axis first.
      jaxpr: Maps one micro-batch's `args` to its results.
      trained: For how many of the first `args` to add a gradient of the first result.
      whole: See `args`.
      kinds: The reduction of each result, and then of each gradient.
    """
    fn = jaxpr_as_fun(jaxpr)

    def one(*slices: Any) -> Any:
        def loss(*weights: Any) -> Any:
            results = fn(*weights, *args[trained:whole], *slices)
            return results[0], results

        if not trained:
            return fn(*args[:whole], *slices)
        value, pull_back, results = jax.vjp(loss, *args[:trained], has_aux=True)
        return [*results, *pull_back(seed.astype(value.dtype))]

    totals = _totals(jaxpr, trained, kinds, len(coefficients))
    return reductions.accumulate(one, args[whole:], kinds, totals, coefficients)


def _totals(jaxpr: Any, trained: int, kinds: Sequence[str], length: int) -> list[Value]:
    each = zip(kinds, [*jaxpr.out_avals, *jaxpr.in_avals[:trained]], strict=True)
    return [reductions.total_of(kind, value_of(aval), length) for kind, aval in each]


def _loop_types(_: Any, coefficients: Any, *args: Any, jaxpr: Any, **params: Any) -> Any:
    totals = _totals(jaxpr, params["trained"], params["kinds"], coefficients.shape[0])
    return [jax.core.ShapedArray(total.shape, total.dtype) for total in totals], jaxpr.effects


def _loop_jvp(args: Any, tangents: Any, **params: Any) -> Any:
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(partial(_plain_loop, **params), tuple(args), tangents)


def _loop_vmap(args: Any, dims: Any, **params: Any) -> Any:
    results = jax.vmap(partial(_plain_loop, **params), tuple(dims))(*args)
    return results, [0] * len(results)


loop_p = _primitive(LOOP, _plain_loop)
loop_p.def_effectful_abstract_eval(_loop_types)
ad.primitive_jvps[loop_p] = _loop_jvp
batching.primitive_batchers[loop_p] = _loop_vmap
