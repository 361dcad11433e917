"""`value_and_grad` and `microbatched`: one function, run on each micro-batch of a batch."""

import functools
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpipe.api.fp8 import find_fp8_state, with_one_use_each
from jaxpipe.api.keys import fold_keys, warn_of_equal_draws
from jaxpipe.errors import JaxpipeError
from jaxpipe.ir import compat
from jaxpipe.ir.jaxprs import from_jaxpr
from jaxpipe.ir.primitives import loop_p
from jaxpipe.ir.reductions import Reduction
from jaxpipe.ir.rewrite import prune
from jaxpipe.ir.source import users_line
from jaxpipe.schedules.jobs import checked_count
from jaxpipe.target.platform import Platform
from jaxpipe.trees import accepts, argnums, argument_names, indivisible_rows, is_key, named_leaves

_REDUCTIONS = ("stack", "concat", "mean", "sum", "max", "min", "last")


def value_and_grad(
    fn: Callable[..., Any],
    *,
    microbatches: int,
    has_aux: bool = False,
    split_argnums: int | Sequence[int] = 1,
    rng_argnums: int | Sequence[int] = (),
    weight: Callable[..., Any] | None = None,
    reduce: Any = "stack",
    loss_scale: Any = None,
    grad_dtype: Any = None,
) -> Callable[..., Any]:
    """Like `jax.value_and_grad`, as the mean over micro-batches, summed in at least float32.

    Inside `parallelize` this is the pipeline. Outside, it is plain gradient accumulation.
    `fn` sees one micro-batch at a time, which matters to BatchNorm and to losses that pair rows.

    >>> def loss(w, x):
    ...     return jnp.mean(w * x)
    >>> value, grad = jp.value_and_grad(loss, microbatches=2)(2.0, jnp.arange(4.0))
    >>> float(value), float(grad)
    (3.0, 1.5)

    Args:
      fn: Returns a scalar loss, or `(loss, aux)`. It is differentiated with respect to argument 0.
      microbatches: Into how many equal, consecutive parts the batch is cut.
      has_aux: Whether `fn` returns `(loss, aux)`.
      split_argnums: The arguments whose leaves are cut along axis 0. Others are not cut.
      rng_argnums: The arguments whose PRNG keys become `fold_in(key, microbatch_index)`.
      weight: Maps a micro-batch's split arguments to a scalar, such as its token count. Loss,
        gradient and "mean" results become weighted means. Weight 0 contributes nothing.
      reduce: How `aux` combines: a prefix tree of "stack", "concat", "mean", "sum", "max", "min"
        and "last". An integer counter wants "last", since its mean is a float.
      loss_scale: Scales the backward pass. The loss and the gradient come back unscaled.
      grad_dtype: The gradient's type. By default the parameter's, and at least float32 if
        `loss_scale` is given.

    Returns:
      A function with the arguments of `fn`. It returns `(loss, gradient)`, or `((loss, aux),
      gradient)` if `has_aux` is true.
    """
    loop = _Loop(fn, microbatches, split_argnums, rng_argnums, weight)
    if loss_scale is not None and not _is_scale(loss_scale):
        shape = getattr(loss_scale, "shape", ())
        given = f"has shape {shape}" if shape else f"is {loss_scale!r}"
        raise _refusal(
            f"loss_scale {given}. Pass a scalar above 0 that float32 can hold. For one that "
            "adapts, wrap the optimizer in loss_scaled, and pass its state's scale."
        )
    if getattr(has_aux, "ndim", 0) or isinstance(has_aux, list | tuple | range):
        raise _refusal(f"has_aux={has_aux!r}. Pass True or False.")
    if grad_dtype is not None and not _is_inexact(grad_dtype):
        raise _refusal(f"grad_dtype={grad_dtype!r} is not a floating-point type. Use jnp.float32.")
    scale = 1.0 if loss_scale is None else loss_scale

    def finish(param: Any, grad: Any, is_state: bool) -> Any:
        if is_state:
            return grad
        if loss_scale is None:
            return grad.astype(grad_dtype or jnp.result_type(param))
        grad = grad / jnp.asarray(scale, grad.dtype)
        return grad.astype(grad_dtype or grad.dtype)

    @functools.wraps(fn)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        where = users_line()

        def checked(*args: Any, **kwargs: Any) -> Any:
            result = fn(*args, **kwargs)
            if problem := _problem_with_loss(result, has_aux):
                raise JaxpipeError(problem, where=where)
            return tuple(result) if has_aux else (result, None)

        (loss, aux), grads, fp8_state = loop.run(checked, args, kwargs, ("mean", reduce), scale)
        params, tree = jax.tree.flatten(args[0])
        grads = jax.tree.unflatten(tree, map(finish, params, grads, fp8_state))
        return (loss, aux) if has_aux else loss, grads

    return wrapped


def microbatched(
    fn: Callable[..., Any],
    *,
    microbatches: int,
    reduce: Any = "concat",
    split_argnums: int | Sequence[int] = 1,
    rng_argnums: int | Sequence[int] = (),
    weight: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """`fn`, run forward on each micro-batch, for evaluation and inference.

    Inside `parallelize` this is a pipeline without a backward pass. Outside, it is a plain loop.

    >>> scale = jp.microbatched(lambda w, x: w * x, microbatches=2)
    >>> scale(2.0, jnp.arange(4.0)).tolist()
    [0.0, 2.0, 4.0, 6.0]

    Args:
      fn: Returns a pytree of arrays for one micro-batch.
      microbatches: Into how many equal, consecutive parts the batch is cut.
      reduce: How the results combine: a prefix tree of "concat", "stack", "mean", "sum", "max",
        "min" and "last".
      split_argnums: The arguments whose leaves are cut along axis 0. Others are not cut.
      rng_argnums: The arguments whose PRNG keys become `fold_in(key, microbatch_index)`.
      weight: Maps a micro-batch's split arguments to a scalar, such as its token count. "mean"
        results become weighted means.

    Returns:
      A function with the arguments of `fn`. It returns the results of `fn`, combined by `reduce`.
    """
    loop = _Loop(fn, microbatches, split_argnums, rng_argnums, weight)

    @functools.wraps(fn)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return loop.run(fn, args, kwargs, reduce, None)[0]

    return wrapped


@dataclass(frozen=True)
class _Loop:
    """The options that `value_and_grad` and `microbatched` share. `length` counts micro-batches."""

    users_fn: Callable[..., Any]
    length: int
    split_argnums: int | Sequence[int]
    rng_argnums: int | Sequence[int]
    weight: Callable[..., Any] | None

    def __post_init__(self) -> None:
        object.__setattr__(self, "length", checked_count("microbatches", self.length, users_line()))
        if not callable(self.users_fn):
            raise _refusal(f"The first argument must be a function, not {self.users_fn!r}.")
        if not (self.weight is None or callable(self.weight)):
            raise _refusal(
                f"weight is a {type(self.weight).__name__}. Pass a function from a micro-batch to "
                'its weight, such as lambda batch: batch["mask"].sum().'
            )

    def run(
        self, fn: Any, args: Any, kwargs: Any, reduce: Any, seed: Any
    ) -> tuple[Any, list[Any], list[bool]]:
        """Binds `loop_p`. `seed` is the cotangent of the loss, or None for no gradient.

        Returns:
          The reduced results. Then, for each leaf of argument 0 if there is a `seed`, its mean
          gradient, in at least float32, and whether that is in fact its new fp8 state.
        """
        names = argument_names(self.users_fn, len(args))
        split = argnums("split_argnums", self.split_argnums, len(args))
        folded = argnums("rng_argnums", self.rng_argnums, len(args))
        differentiated = () if seed is None else args[:1]
        if seed is not None and not args:
            raise _refusal("The parameters to differentiate must be the first positional argument.")
        if differentiated:
            _check_differentiable(names[0], args[0], split)
        differentiated = jax.tree.map(_without_reduced_axes, differentiated)
        batch = _stack([(names[i], args[i]) for i in split], self.length)

        def one(differentiated: Any, index: Any, microbatch: Any) -> Any:
            count = len(differentiated)
            given = [*jax.tree.map(_typed_like, differentiated, args[:count]), *args[count:]]
            for i, part in zip(split, microbatch, strict=True):
                given[i] = part
            bound = functools.partial(fn, **kwargs)
            return _only_arrays(bound(*fold_keys(bound, given, folded, index)))

        stacked = jnp.arange(self.length, dtype="int32"), batch
        slices = jax.tree.map(_slice_type, stacked)
        jaxpr, shapes = jax.make_jaxpr(one, return_shape=True)(differentiated, *slices)
        trained = jax.tree.leaves(differentiated)
        program = prune(from_jaxpr(jaxpr, final=False, platform=Platform.current().name))
        if self.length > 1:
            warn_of_equal_draws(program, len(trained))
        fp8_state = find_fp8_state(differentiated, program)
        if any(fp8_state):
            jaxpr = with_one_use_each(jaxpr, fp8_state)

        results, result_tree = jax.tree.flatten(shapes)
        wanted = _reductions(reduce, shapes)
        mean = Reduction.SUM if self.weight is None else Reduction.WEIGHTED
        aliases = {"mean": mean, "concat": Reduction.STACK}
        reductions = [Reduction(aliases.get(name, name)) for name in wanted]
        consts, coefficients = list(jaxpr.consts), self.coefficients(batch)
        accumulated = loop_p.bind(
            jnp.asarray(1.0 if seed is None else seed, jnp.result_type(float)),
            coefficients,
            *trained,
            *consts,
            *jax.tree.leaves(stacked),
            jaxpr=compat.constants_as_inputs(jaxpr, after=len(trained)),
            trained=len(trained),
            shared=len(trained) + len(consts),
            reductions=(*reductions, *(Reduction.WEIGHTED_MAX if x else mean for x in fp8_state)),
        )
        finished = map(self.finish, wanted, accumulated, results)
        grads = []
        # If every micro-batch has weight 0, so must the gradient, and fp8 state stays. A term of
        # the parameters alone is differentiated after the loop, where 0 × inf is a NaN.
        has_weight = None if self.weight is None else jnp.any(coefficients != 0)
        for grad, old, is_state in zip(
            accumulated[len(results) :], trained, fp8_state, strict=True
        ):
            if has_weight is not None:
                grads.append(jnp.where(has_weight, grad, old if is_state else 0))
            else:
                grads.append(grad if is_state else self.mean(grad))
        return jax.tree.unflatten(result_tree, finished), grads, fp8_state

    def coefficients(self, batch: Any) -> jax.Array:
        """Each micro-batch's factor in a mean: its share of the summed `weight`, or else 1."""
        if self.weight is None:
            return jnp.ones(self.length, "float32")
        weights = jax.vmap(self.weigh)(*batch)
        weights = weights.astype(jnp.result_type(float))
        total = weights.sum()
        return weights / jnp.where(total == 0, 1, total)

    def weigh(self, *microbatch: Any) -> Any:
        """The user's `weight` of one micro-batch."""
        assert self.weight is not None
        if not accepts(self.weight, len(microbatch)):
            raise _refusal(
                f"weight is called with the {len(microbatch)} argument(s) that split_argnums "
                "names. Give it a parameter for each."
            )
        weight = self.weight(*microbatch)
        if not jax.extend.core.valid_jaxtype(weight) or jnp.ndim(weight):
            raise _refusal("weight must return one scalar for a micro-batch, such as mask.sum().")
        return weight

    def mean(self, accumulator: jax.Array) -> jax.Array:
        return accumulator / self.length if self.weight is None else accumulator

    def finish(self, reduction: str, accumulator: jax.Array, one: Any) -> jax.Array:
        """The user's result from its accumulator. `one` has the type of one micro-batch's."""
        if reduction == "concat":
            return _join_rows(accumulator)
        accumulator = self.mean(accumulator) if reduction == "mean" else accumulator
        return accumulator.astype(one.dtype) if _is_inexact(one.dtype) else accumulator


def _refusal(message: str) -> JaxpipeError:
    return JaxpipeError(message, where=users_line())


def _is_inexact(dtype: Any) -> bool:
    try:
        return bool(jnp.issubdtype(dtype, jnp.inexact))
    except TypeError:
        return False


def _is_scale(x: Any) -> bool:
    if isinstance(x, numbers.Real):
        number: Any = x.item() if isinstance(x, np.generic) else x
        return bool(2.0**-126 <= number < 2.0**127)
    return isinstance(x, np.ndarray | np.generic | jax.Array) and not (
        x.ndim or jnp.iscomplexobj(x)
    )


def _problem_with_loss(result: Any, has_aux: bool) -> str | None:
    """Why `result` can't be differentiated, as a message, or None if it can."""
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if has_aux and not is_pair:
        return "With has_aux=True the function must return a pair, (loss, aux)."
    loss = result[0] if has_aux else result
    if not isinstance(loss, jax.Array | np.ndarray | np.generic | float):
        advice = "Pass has_aux=True." if is_pair and not has_aux else "Return one number."
        return f"The loss must be a scalar, but it is a {type(loss).__name__}. {advice}"
    if jnp.ndim(loss):
        return f"The loss must be a scalar, but has shape {jnp.shape(loss)}. Use .mean()."
    if not jnp.issubdtype(dtype := jnp.result_type(loss), jnp.floating):
        return f"The loss must be a real floating-point scalar, but is {dtype}. Cast it."
    return None


def _check_differentiable(name: str, params: Any, split: Sequence[int]) -> None:
    if 0 in split:
        raise _refusal(f"{name} is differentiated, so it can't be split. Change split_argnums.")
    for path, leaf in named_leaves(name, params):
        kind = getattr(leaf, "dtype", type(leaf))
        if not _is_inexact(kind):
            raise _refusal(
                f"{path} is {getattr(kind, '__name__', kind)}, which has no gradient. Keep only "
                "floating-point arrays in argument 0, and pass the rest in another argument."
            )


def _stack(arguments: Sequence[tuple[str, Any]], length: int) -> list[Any]:
    """The arguments, with a leading micro-batch axis on every leaf."""
    leaves = []
    for name, tree in arguments:
        leaves += named_leaves(name, tree)
    if not leaves:
        raise _refusal("split_argnums names no array. Point it at the batch.")
    for path, leaf in leaves:
        if not getattr(leaf, "shape", ()):
            raise _refusal(
                f"{path} has no rows to cut into micro-batches. "
                "Pass it in an argument that split_argnums doesn't name."
            )
    first, rows = leaves[0][0], leaves[0][1].shape[0]
    for path, leaf in leaves:
        if leaf.shape[0] != rows:
            raise _refusal(
                f"{path} has {leaf.shape[0]} rows, but {first} has {rows}. Give every leaf of the "
                "batch the same rows, and pass the rest in an argument that isn't split."
            )
    if rows % length or not rows:
        raise _refusal(f"{indivisible_rows(first, rows, length)} and pass weight=.")
    trees = [tree for _, tree in arguments]
    return jax.tree.map(functools.partial(_cut_rows, length), trees)


def _cut_rows(length: int, x: Any) -> jax.Array:
    """Reshapes `x` to `length` micro-batches.

    On an Explicit mesh, the axes that split the batch's rows then split each micro-batch's rows.
    """
    shape, sharding = (length, len(x) // length, *x.shape[1:]), jax.typeof(x).sharding
    if not (axes := sharding.spec[0]):
        return jnp.reshape(x, shape)
    parts = len(x) // sharding.shard_shape(x.shape)[0]
    spec = jax.P(None, None if shape[1] % parts else axes, *sharding.spec[1:])
    return jnp.reshape(x, shape, out_sharding=sharding.update(spec=spec))


def _only_arrays(result: Any) -> Any:
    for path, leaf in named_leaves("result", result):
        if not jax.extend.core.valid_jaxtype(leaf):
            raise _refusal(f"{path} is a {type(leaf).__name__}. Return only arrays and numbers.")
    return result


def _without_reduced_axes(x: Any) -> Any:
    """`x` without reduced axes in its type. Its gradient would be a sum that is not yet taken."""
    sharding = jax.typeof(x).sharding
    if not sharding.spec.reduced:
        return x
    return jax.reshard(x, sharding.update(spec=jax.P(*compat.spec_entries(sharding.spec))))


def _typed_like(x: Any, like: Any) -> Any:
    """Undoes `_without_reduced_axes`."""
    sharding = jax.typeof(like).sharding
    return jax.reshard(x, sharding) if sharding.spec.reduced else x


def _slice_type(x: Any) -> jax.ShapeDtypeStruct:
    """The type of one micro-batch of `x`, with the sharding and manual axes that its type has."""
    return jax.eval_shape(lambda x: lax.index_in_dim(x, 0, keepdims=False), x).update(
        weak_type=False
    )


def _join_rows(x: jax.Array) -> jax.Array:
    """The inverse of `_cut_rows`."""
    if x.ndim == 1:
        return x
    shape, sharding = (x.shape[0] * x.shape[1], *x.shape[2:]), jax.typeof(x).sharding
    if not any(sharding.spec):
        return x.reshape(shape)
    return jnp.reshape(x, shape, out_sharding=sharding.update(spec=jax.P(*sharding.spec[1:])))


def _reductions(reduce: Any, shapes: Any) -> list[str]:
    """The name of each leaf's reduction."""
    for name in jax.tree.leaves(reduce):
        if not isinstance(name, str) or name not in _REDUCTIONS:
            raise _refusal(f"Unknown reduction {name!r}. Use one of {', '.join(_REDUCTIONS)}.")
    try:
        names = jax.tree.leaves(jax.tree.broadcast(reduce, shapes))
    except ValueError as error:
        raise _refusal(f"reduce must be one name, or a prefix of the result: {error}") from None
    for name, (path, leaf) in zip(names, named_leaves("result", shapes), strict=True):
        if is_key(leaf) and name not in ("stack", "concat", "last"):
            raise _refusal(f'{path} is a PRNG key, which has no {name}. Reduce it with "last".')
    return names
