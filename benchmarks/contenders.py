"""Train steps that are ready to be timed, and checking them against one device."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxpipe as jp
from benchmarks import peers
from benchmarks.models import Transformer, initial_state, train_step

CHECKED_STEPS = 2
"""The second step's loss and gradient depend on the first step's update."""


@dataclass(frozen=True)
class Reference:
    """The last loss and AdamW's running mean of the gradient, after `CHECKED_STEPS` steps."""

    loss: float
    moments: Any


@dataclass(eq=False)
class Contender:
    """A compiled step with its state. `arrange` turns parameters into the step's own form."""

    step: Callable[..., Any]
    state: Any
    batch: Any
    compiled: jax.stages.Compiled
    arrange: Callable[[Any], Any] = lambda params: params
    loss: Any = None

    def __call__(self) -> Any:
        *self.state, self.loss = results = self.step(*self.state, self.batch)
        return results

    @property
    def temporary_bytes(self) -> int:
        return self.compiled.memory_analysis().temp_size_in_bytes

    @property
    def planned_seconds(self) -> float | None:
        """What a step of jaxpipe's expects to take, if it knows its hardware."""
        is_ours = isinstance(self.step, jp.Step)
        return self.step.plan(*self.state, self.batch).seconds if is_ours else None

    def compare(self, reference: Reference) -> Iterator[tuple[str, Any, Any]]:
        """The name, value and expected value of all that this process holds."""
        yield "loss", self.loss.addressable_data(0), reference.loss
        moments = jax.tree.leaves_with_path(self.state[1][0].mu)
        wanted = jax.tree.leaves(self.arrange(reference.moments))
        for (path, leaf), want in zip(moments, wanted, strict=True):
            for shard in leaf.addressable_shards:
                yield jax.tree_util.keystr(path), shard.data, want[shard.index]


def find_reference(plain: Contender) -> Reference:
    for _ in range(CHECKED_STEPS):
        plain()
    return Reference(float(plain.loss), jax.tree.map(np.array, plain.state[1][0].mu))


def check(name: str, contender: Any, reference: Reference) -> None:
    """Runs a fresh contender, and raises unless it agrees with one device."""
    for _ in range(CHECKED_STEPS):
        jax.block_until_ready(contender())
    # By default, accelerators round the operands of a float32 product to fewer bits.
    tolerance = 1e-3 if jax.default_backend() == "cpu" else 3e-2
    for what, got, want in contender.compare(reference):
        error = np.linalg.norm(np.asarray(got) - want)
        if not error <= tolerance * np.linalg.norm(want):
            raise AssertionError(f"{name}: {what} is {error:.2g} away from one device's.")


def one_device(model: Transformer, microbatches: int) -> Contender:
    step = train_step(peers.accumulated(model.loss, microbatches))
    args = *initial_state(model.init()), model.batch(microbatches)
    return jitted(step, args, first_device())


def first_device() -> jax.sharding.Sharding:
    return jax.sharding.SingleDeviceSharding(jax.local_devices()[0])


def grad_pipeline(model: Transformer, microbatches: int, mesh: Mesh, remat: bool) -> Contender:
    def arrange(params: Any) -> Any:
        return peers.by_rank(params, mesh.shape["pipe"])

    step = train_step(jax.value_and_grad(peers.scan_pipeline(model, mesh, microbatches, remat)))
    state = initial_state(arrange(model.init()))
    shardings = *_split_over(mesh, state), NamedSharding(mesh, P())
    contender = jitted(step, (*state, model.batch(microbatches)), shardings)
    contender.arrange = arrange
    return contender


def fsdp(model: Transformer, microbatches: int, mesh: Mesh, accumulate: bool) -> Contender:
    """Each device takes its share of the micro-batches, one at a time or all at once."""
    in_turn = peers.accumulated(model.loss, microbatches // mesh.size)
    local = in_turn if accumulate else jax.value_and_grad(model.loss)
    args = *initial_state(model.init()), model.batch(microbatches)
    return jitted(train_step(peers.fully_sharded(local, mesh)), args, _split_over(mesh, args))


def _split_over(mesh: Mesh, tree: Any) -> Any:
    """Shardings that split every leaf but the scalars on axis 0."""
    return jax.tree.map(lambda leaf: NamedSharding(mesh, P("pipe") if leaf.ndim else P()), tree)


def jitted(step: Any, args: Any, shardings: Any) -> Contender:
    """`step` under `jax.jit`, with state that is donated and keeps its sharding."""

    def put(leaf: np.ndarray, sharding: jax.sharding.Sharding) -> jax.Array:
        return jax.make_array_from_callback(leaf.shape, sharding, lambda i: leaf[i].copy())

    *state, batch = jax.tree.map(put, args, jax.tree.broadcast(shardings, args))
    same = jax.tree.map(lambda leaf: leaf.sharding, state)
    step = jax.jit(step, donate_argnums=(0, 1), out_shardings=(*same, None))
    compiled = step.lower(*state, batch).compile()
    return Contender(compiled, state, batch, compiled)


def parallelized(model: Transformer, microbatches: int, mesh: Mesh, **options: Any) -> Contender:
    step = decorated(model.loss, microbatches, mesh, **options)
    return placed(step, (*initial_state(model.init()), model.batch(microbatches)))


def placed(step: jp.Step, args: Any) -> Contender:
    *state, batch = step.place(*jax.tree.map(np.copy, args))
    return Contender(step, state, batch, step.lower(*state, batch).compile())


def decorated(
    loss_fn: Any, microbatches: int, mesh: Mesh, plain: bool = False, **options: Any
) -> jp.Step:
    """A `plain` step uses `jax.value_and_grad` on the whole batch, and `parallelize` cuts it."""
    if plain:
        step = train_step(jax.value_and_grad(loss_fn))
        options["microbatches"] = microbatches
    else:
        step = train_step(jp.value_and_grad(loss_fn, microbatches=microbatches))
    return jp.parallelize(mesh, donate_argnums=(0, 1), **options)(step)


def hardware_for(options: Namespace) -> jp.Hardware | None:
    """All devices as measured now, if the plans' times are to be compared."""
    return jp.Hardware.measure(jp.make_mesh(all=-1)) if options.predict else None
