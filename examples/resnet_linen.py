"""A ResNet in Flax Linen, with BatchNorm and a TrainState, on pipe x data."""

import functools

import common
import jax
import optax
from flax import linen as nn
from flax.training import train_state
from jax.sharding import PartitionSpec as P

import jaxpipe as jp

CLASSES = 10


class Block(nn.Module):
    features: int

    @nn.compact
    def __call__(self, x, train):
        conv = functools.partial(nn.Conv, self.features, use_bias=False)
        norm = functools.partial(nn.BatchNorm, use_running_average=not train, momentum=0.9)
        stride = 1 if x.shape[-1] == self.features else 2
        y = nn.relu(norm()(conv((3, 3), stride)(x)))
        y = norm()(conv((3, 3))(y))
        if y.shape != x.shape:
            x = norm()(conv((1, 1), stride)(x))
        return nn.relu(x + y)


class ResNet(nn.Module):
    widths: tuple[int, ...] = (8, 8, 16, 16, 32, 32)

    @nn.compact
    def __call__(self, images, train):
        x = nn.Conv(self.widths[0], (3, 3), use_bias=False)(images)
        x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x))
        x = nn.max_pool(x, (3, 3), strides=(2, 2), padding="SAME")
        for features in self.widths:
            x = Block(features)(x, train)
        return nn.Dense(CLASSES)(x.mean(axis=(1, 2)))


class TrainState(train_state.TrainState):
    batch_stats: dict


def build(mesh, **options):
    """The train step and its arguments. `options` go to `parallelize`."""

    @jp.parallelize(mesh, in_specs=(None, P("data")), **options)
    def train_step(state, batch):
        def loss_fn(params, batch):
            variables = {"params": params, "batch_stats": state.batch_stats}
            logits, updated = state.apply_fn(
                variables, batch["image"], train=True, mutable="batch_stats"
            )
            loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()
            return loss, updated["batch_stats"]

        # BatchNorm sees one micro-batch, across all data shards. The mean of the micro-batches'
        # running statistics makes one update a step.
        grad_fn = jp.value_and_grad(loss_fn, microbatches=4, has_aux=True, reduce="mean")
        (loss, batch_stats), grads = grad_fn(state.params, batch)
        return state.apply_gradients(grads=grads, batch_stats=batch_stats), loss

    init_key, image_key, label_key = jax.random.split(jax.random.key(0), 3)
    batch = {
        "image": jax.random.normal(image_key, (32, 16, 16, 3)),
        "label": jax.random.randint(label_key, (32,), 0, CLASSES),
    }
    model = ResNet()
    variables = jax.jit(model.init, static_argnames="train")(init_key, batch["image"], train=False)
    state = TrainState.create(apply_fn=model.apply, tx=optax.sgd(0.02, momentum=0.9), **variables)
    return train_step, (state, batch)


if __name__ == "__main__":
    common.check(*build(common.fit_mesh(pipe=4, data=2)))
