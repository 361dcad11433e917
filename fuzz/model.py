"""A case's loss function, in plain JAX. Whoever calls it supplies `boundary` and `shard`."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

from fuzz.blocks import BLOCKS, CLASSES, Stream
from fuzz.case import Case, Layer, Spec


def _with_metadata(fn: Callable[..., Any]) -> Callable[..., Any]:
    def annotated(*args: Any) -> Any:
        with set_xla_metadata(layer="annotated"):
            return fn(*args)

    return annotated


WRAPPERS: dict[str, Callable[[Any], Any]] = {
    "jit": jax.jit,
    "metadata": _with_metadata,
    "checkpoint": jax.checkpoint,
    "kernel": jax.checkpoint,
    "checkpoint_dots": functools.partial(
        jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable
    ),
}

# From the streams between layers and each token's loss. No sum here cancels.
AUX: dict[str, Callable[[list[Stream], Array], Array]] = {
    "row_losses": lambda streams, losses: losses.mean(1),
    "first_energy": lambda streams, losses: jnp.mean(streams[0].x ** 2),
    "statistics": lambda streams, losses: jnp.mean(streams[len(streams) // 2].x ** 2, (0, 1)),
    "activations": lambda streams, losses: 1 + streams[1].x ** 2,
    "ids": lambda streams, losses: streams[-1].ids,
    "flags": lambda streams, losses: streams[-1].ids[0] > 1,
}


class Marks(NamedTuple):
    boundary: Callable[[Any], Any] = lambda x: x
    shard: Callable[[Array, Any], Array] = lambda x, spec: x
    kernel: Callable[[Any], Any] = WRAPPERS["kernel"]


def partition_spec(spec: Spec) -> jax.P:
    return jax.P(*(axes or None for axes in spec))


def make_loss(case: Case, marks: Marks) -> Callable[..., tuple[Array, dict[str, Array]]]:
    model = case.model

    def loss_fn(params: Any, frozen: Any, batch: Any, key: Array) -> tuple[Array, dict[str, Array]]:
        tokens = batch["tokens"]
        streams = [Stream(params["embed"][tokens], tokens % CLASSES, jnp.zeros(()), key)]
        for layer in model.layers:
            stream = streams[-1]
            if layer.skip_from is not None:
                skip = _fitted(streams[layer.skip_from].x, layer.width)
                stream = stream._replace(x=0.7 * (stream.x + skip))
            weights = (frozen if layer.frozen else params)["layers"][str(layer.owner)]
            streams.append(_run(layer, marks, stream, weights))

        x = marks.boundary(streams[-1].x) if model.head_marked else streams[-1].x
        losses = _token_losses(case, params, x, (tokens + streams[-1].ids + 1) % model.vocabulary)
        # Where a micro-batch has no token, this is a NaN, which its weight of 0 must keep out.
        loss = losses.mean(where=batch["mask"] if case.weighted else None) + streams[-1].penalty
        if model.weight_penalty:
            loss += 1e-3 * sum(jnp.sum(w * w) for w in jax.tree.leaves(params))
        return loss, {name: AUX[name](streams, losses) for name in model.aux}

    return loss_fn


def token_count(batch: Any) -> Array:
    return batch["mask"].sum()


def _run(layer: Layer, marks: Marks, stream: Stream, weights: Any) -> Stream:
    def pinned(spec: Spec | None, x: Array) -> Array:
        return x if spec is None else marks.shard(x, partition_spec(spec))

    def one(stream: Stream, weights: Any) -> Stream:
        if layer.marked:
            stream = stream._replace(x=marks.boundary(stream.x))
        w = SimpleNamespace(**weights, pin=functools.partial(pinned, layer.inner_pin))
        result = BLOCKS[layer.block].apply(w, stream)
        if not isinstance(result, Stream):
            result = stream._replace(x=0.9 * stream.x + 0.5 * result)
        return result._replace(x=pinned(layer.pin, result.x))

    run = (WRAPPERS | {"kernel": marks.kernel})[layer.wrapper](one) if layer.wrapper else one
    for _ in layer.stack:
        run = functools.partial(_scan, run)
    return run(stream, weights)


def _scan(run: Callable[[Stream, Any], Stream], stream: Stream, weights: Any) -> Stream:
    return lax.scan(lambda carry, each: (run(carry, each), None), stream, weights)[0]


def _fitted(x: Array, width: int) -> Array:
    return x if x.shape[-1] == width else jnp.concatenate([x, x], -1)[..., :width]


def _token_losses(case: Case, params: Any, x: Array, labels: Array) -> Array:
    if case.model.head == "tied":
        logits = 0.25 * _fitted(x, params["embed"].shape[1]) @ params["embed"].T
    else:
        logits = x @ params["head"]
    if case.model.head == "regression":
        return jnp.mean((logits - labels[..., None] % 2 - 0.5) ** 2, -1)
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1)[..., 0]
