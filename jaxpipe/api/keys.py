"""Giving each micro-batch random keys of its own."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxpipe.errors import JaxpipeError, warn
from jaxpipe.ir.analysis import taint
from jaxpipe.ir.jaxprs import from_jaxpr
from jaxpipe.ir.program import Op, Program
from jaxpipe.ir.rewrite import prune
from jaxpipe.ir.traits import Trait
from jaxpipe.target.platform import Platform
from jaxpipe.trees import is_key

_RAW_KEY_LENGTHS = 2, 4
"""How many `uint32` words a key has, for JAX's generators."""


def fold_keys(
    fn: Callable[..., Any], args: Sequence[Any], positions: Sequence[int], microbatch: Any
) -> list[Any]:
    """`args`, with the index `microbatch` folded into each key in the arguments at `positions`.

    A raw key, as `jax.random.PRNGKey` makes, looks like any other pair of integers. An argument
    that is one such pair is taken for a key. Inside a tree, a pair is a key if `fn` uses it as one.
    """
    given = [args[i] for i in positions]
    leaves, tree = jax.tree.flatten(given)

    def with_leaves(changed: Mapping[int, Any]) -> list[Any]:
        trees = jax.tree.unflatten(tree, [changed.get(i, leaf) for i, leaf in enumerate(leaves)])
        new = dict(zip(positions, trees, strict=True))
        return [new.get(i, arg) for i, arg in enumerate(args)]

    folded, unsure = {}, {}
    for i, leaf in enumerate(leaves):
        if is_key(leaf):
            folded[i] = _fold(leaf, microbatch)
        elif _could_be_raw_keys(leaf):
            is_argument = any(leaf is arg for arg in given)
            if is_argument and leaf.shape == jax.eval_shape(jax.random.PRNGKey, 0).shape:
                folded[i] = jax.random.fold_in(leaf, microbatch)
            else:
                unsure[i] = leaf
    if unsure:
        for i, dtype in _key_types(lambda changed: fn(*with_leaves(changed)), unsure).items():
            keys = jax.random.wrap_key_data(leaves[i], dtype=dtype)
            folded[i] = jax.random.key_data(_fold(keys, microbatch))
    return with_leaves(folded)


def _fold(keys: Any, microbatch: Any) -> Any:
    if keys.ndim:
        return jax.vmap(_fold, (0, None))(keys, microbatch)
    return jax.random.fold_in(keys, microbatch)


def _could_be_raw_keys(leaf: Any) -> bool:
    is_words = getattr(leaf, "dtype", None) == jnp.uint32 and leaf.ndim > 0
    return is_words and leaf.shape[-1] in _RAW_KEY_LENGTHS


def _key_types(fn: Callable[..., Any], arrays: Mapping[int, Any]) -> dict[int, Any]:
    """The type of key that `fn(arrays)` makes of each array that it uses as raw keys.

    In `jax.random.normal(state["rng"])`, a `random_wrap` turns the words of `state["rng"]` into a
    key, so that array is one. Each array is followed through the program to such an op.
    """
    program = prune(
        from_jaxpr(jax.make_jaxpr(fn)(arrays), final=True, platform=Platform.current().name)
    )
    found: dict[int, Any] = {}
    arithmetic: dict[Op, set[int]] = defaultdict(set)  # The arrays that each such op combines.

    def visit(name: int, op: Op, reads: bool, _: bool) -> bool:
        if reads and op.name == "random_wrap" and op.inputs[0].shape[-1] == arrays[name].shape[-1]:
            found[name] = op.outputs[0].dtype
        if reads and op.has(Trait.ELEMENTWISE) and op.name != "select_n":
            arithmetic[op].add(name)
        # A key may be taken apart, or counted up as Keras does. Numbers that only seed a key, or
        # that are folded into one, are not keys themselves, and end at an op that makes a key.
        return reads and all(value.dtype == jnp.uint32 for value in op.outputs)

    for name in sorted(arrays):
        taint(program, [other == name for other in sorted(arrays)], partial(visit, name))
    for op, names in arithmetic.items():
        if len(names & found.keys()) > 1:
            raise JaxpipeError(
                "Two uint32 arrays in rng_argnums are combined into a key here, so either could be "
                "the raw key. Use a typed key, from jax.random.key, and jax.random.fold_in.",
                where=op.tag.where,
            )
    return found


def warn_of_equal_draws(program: Program, shared: int) -> None:
    """Warns if a draw depends only on the first `shared` inputs of a micro-batch's `program`."""
    equal: dict[Op, bool] = {}

    def visit(op: Op, varies: bool, _: bool) -> bool:
        if op.name in ("random_bits", "random_gamma"):
            equal[op] = not varies
        return varies

    taint(program, [i >= shared for i in range(len(program.inputs))], visit)
    if repeated := [op for op, same in equal.items() if same]:
        warn(
            "This random draw is the same in every micro-batch. Pass its key as an argument, and "
            "name that argument in rng_argnums. An integer seed is not a key: use jax.random.key.",
            repeated[0].tag.where,
        )
