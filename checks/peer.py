"""The Llama as a `scan` and `ppermute` pipeline under `jax.grad`, for the real compilers."""

import re
from dataclasses import replace
from typing import Any

import jax
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks import peers
from benchmarks.models import OPTIMIZER, train_step
from checks import llama

STREAM = P("data", None, "model")


class Pinned(llama.Llama):
    """With the constraints on activations that XLA's partitioner needs.

    The stream between layers is split over the model axis, as jaxpipe infers it, which shrinks
    what each layer saves. The lookup is left to the caller: inside a partly manual `shard_map`,
    it makes XLA abort.
    """

    def embed(self, params: Any, x: jax.Array) -> jax.Array:
        return lax.with_sharding_constraint(x, P(None, *STREAM))

    def layer(self, p: Any, x: jax.Array) -> jax.Array:
        x = lax.with_sharding_constraint(x, STREAM)
        return lax.with_sharding_constraint(super().layer(p, x), STREAM)

    def head(self, params: Any, x: jax.Array, labels: jax.Array) -> jax.Array:
        x, labels = lax.with_sharding_constraint((x, labels), (STREAM, P("data")))
        return super().head(params, x, labels)


def lower_grad_pipeline(
    model: llama.Llama, microbatches: int, mesh: Mesh, batch: Any
) -> jax.stages.Lowered:
    specs = replace(model, stacked=False).specs  # Every layer gets a leading dimension anyway.

    def sharding(path: Any, leaf: Any) -> NamedSharding:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        spec = next((spec for rule, spec in specs.items() if re.search(rule, name)), P(None))
        own = spec if "layers" in name else spec[1:]
        return NamedSharding(mesh, P("pipe", *own) if leaf.ndim else P())

    params = jax.eval_shape(lambda: peers.by_rank(model.init(), mesh.shape["pipe"]))
    state = params, jax.eval_shape(OPTIMIZER.init, params)
    shardings = jax.tree.map_with_path(sharding, state)
    pipeline = peers.scan_pipeline(Pinned(**vars(model)), mesh, microbatches, remat=model.remat)

    def loss(params: Any, batch: Any) -> jax.Array:
        return pipeline(params, batch | {"x": model.embed(params, batch["x"])})

    step = jax.jit(
        train_step(jax.value_and_grad(loss)),
        in_shardings=(*shardings, NamedSharding(mesh, P("data"))),
        out_shardings=(*shardings, None),
        donate_argnums=(0, 1),
    )
    return step.lower(*state, batch)
