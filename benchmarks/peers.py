"""What JAX users write without jaxpipe: gradient accumulation, FSDP, and a `jax.grad` pipeline."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.models import run_layers, stack


def accumulated(loss_fn: Any, microbatches: int) -> Any:
    """The mean loss and gradient over micro-batches, by a `scan`."""

    def value_and_grad(params: Any, batch: Any) -> Any:
        def add(total: Any, microbatch: Any) -> tuple[Any, None]:
            part = jax.value_and_grad(loss_fn)(params, microbatch)
            return jax.tree.map(jnp.add, total, part), None

        zeros = jnp.zeros(()), jax.tree.map(jnp.zeros_like, params)
        total, _ = lax.scan(add, zeros, _split(batch, microbatches))
        return jax.tree.map(lambda x: x / microbatches, total)

    return value_and_grad


def fully_sharded(value_and_grad: Any, mesh: Mesh) -> Any:
    """FSDP by XLA's partitioner: each device runs `value_and_grad` on its own rows of the batch.

    Weights are gathered once and gradients are reduced once, however many micro-batches there are.
    That takes the fewest exchanges, and holds a whole copy of both during the step.
    """

    def sharded(params: Any, batch: Any) -> Any:
        params = lax.with_sharding_constraint(params, NamedSharding(mesh, P()))
        each = jax.vmap(value_and_grad, (None, 0))(params, _split(batch, mesh.size))
        each = lax.with_sharding_constraint(each, NamedSharding(mesh, P(mesh.axis_names)))
        return jax.tree.map(lambda x: x.mean(0), each)

    return sharded


def by_rank(params: dict[str, Any], ranks: int) -> dict[str, Any]:
    """`params` as `scan_pipeline` takes them: every leaf is to be split over ranks on axis 0."""
    layers = params["layers"]
    if not isinstance(layers, list):
        return params
    share = len(layers) // ranks
    return params | {"layers": [stack(layers[i::share]) for i in range(share)]}


def scan_pipeline(model: Any, mesh: Mesh, microbatches: int, remat: bool) -> Any:
    """The loss of `model` by `scan` and `ppermute`, to be differentiated by `jax.grad`.

    Only the layers are in the loop. The embedding runs once before it, and after it all ranks
    share the head's work, so that no rank is slower than another. Axes other than "pipe" are left
    to XLA.
    """
    ranks = mesh.shape["pipe"]
    onward = [(rank, rank + 1) for rank in range(ranks - 1)]

    def checkpoint(fn: Any) -> Any:
        # Under a scan nothing can be shared with the forward pass, so barriers would only cost.
        return jax.checkpoint(fn, prevent_cse=False) if remat else fn

    def device(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        rank, layers = lax.axis_index("pipe"), params["layers"]
        if isinstance(layers, list):
            layers = jax.tree.map(lambda leaf: leaf[0], layers)
        shared = {name: leaf for name, leaf in params.items() if name != "layers"}
        shared = lax.all_gather(shared, "pipe", tiled=True)

        def tick(arrived: jax.Array, fresh: jax.Array) -> tuple[jax.Array, jax.Array]:
            out = run_layers(checkpoint(model.layer), layers, jnp.where(rank == 0, fresh, arrived))
            return lax.ppermute(out, "pipe", onward), out

        x = model.embed(shared, x)
        drain = jnp.zeros_like(x, shape=(ranks - 1, *x.shape[1:]))
        _, outputs = lax.scan(tick, drain[0], jnp.concatenate([x, drain]))
        outputs = jnp.where(rank == ranks - 1, outputs[ranks - 1 :], 0)
        if shared:
            outputs = lax.psum_scatter(outputs, "pipe", tiled=True)
            y = lax.dynamic_slice_in_dim(y, rank * len(outputs), len(outputs))
        losses = lax.map(checkpoint(lambda pair: model.head(shared, *pair)), (outputs, y))
        # A head without weights is cheaper than sending its input, and stays on the last rank.
        return jnp.where(bool(shared) | (rank == ranks - 1), losses.sum(keepdims=True), 0)

    pipeline = jax.shard_map(
        device,
        mesh=mesh,
        in_specs=(P("pipe"), P(), P()),
        out_specs=P("pipe"),
        axis_names={"pipe"},
        check_vma=False,
    )

    def loss(params: Any, batch: Any) -> jax.Array:
        batch = _split(batch, microbatches)
        return pipeline(params, batch["x"], batch["y"]).sum() / microbatches

    return loss


def _split(batch: Any, microbatches: int) -> Any:
    return jax.tree.map(lambda x: x.reshape(microbatches, -1, *x.shape[1:]), batch)
