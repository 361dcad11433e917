"""A pipelined step returns what the undecorated step returns."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    assert_close,
    block,
    check,
    check_gradient,
    check_training,
    dense,
    emitted,
    lm_loss,
    mlp,
    mlp_loss,
    normal,
    rank_of,
    regression,
    tokens,
    train_step,
    transformer,
)

import jaxpipe as jp

SGD = optax.sgd(0.1, momentum=0.9)
SCHEDULES = [
    "gpipe",
    "1f1b",
    "eager_1f1b",
    "interleaved",
    "zb_h1",
    "zb_interleaved",
    "zb_eager",
    "zb_v",
    "v_half",
]
GRID = [
    (name, ranks, chunks)
    for i, name in enumerate(["gpipe", "1f1b", "eager_1f1b", "interleaved", "zb_h1", "auto"])
    for ranks in (1, 2, 3, 4)
    for chunks in [1 + (i + ranks) % 3]
] + [("zb_interleaved", 3, None), ("zb_v", 2, None), ("zb_v", 3, None), ("v_half", 4, None)]


def products(step, *args):
    return sum(eqn.primitive.name == "dot_general" for eqn, _ in emitted(step, *args))


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize(("schedule", "ranks", "chunks"), GRID)
def test_three_steps(schedule, ranks, chunks):
    params, mesh = mlp([8] * 13), jp.make_mesh(pipe=ranks)
    fn, state = train_step(mlp_loss, SGD, 6), (params, SGD.init(params))
    _, got = check_training(fn, mesh, state, regression(12), schedule=schedule, chunks=chunks)
    assert {rank_of(leaf, mesh) for leaf in jax.tree.leaves(got[:2])} == set(range(ranks))


def test_dropout_clipping_and_adamw():
    def loss_fn(params, batch, key):
        keys = iter(jax.random.split(key, 8))

        def drop(x):
            return jnp.where(jax.random.bernoulli(next(keys), 0.8, x.shape), x / 0.8, 0)

        return lm_loss(params, batch, lambda p, x: jp.boundary(block(p, x, between=drop)))

    optimizer = optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(1e-2))
    params, fn = transformer(4), train_step(loss_fn, optimizer, 4, rng_argnums=2)
    state, rest = (params, optimizer.init(params)), (tokens(8), jax.random.key(0))
    check_training(fn, jp.make_mesh(pipe=2), state, *rest, chunks=2, rtol=1e-3)


@pytest.mark.parametrize("microbatches", [1, 2, 8])
def test_any_number_of_microbatches_gives_the_full_batchs_gradient(microbatches):
    params, batch = mlp([8] * 4), regression(8)
    step = jp.parallelize(jp.make_mesh(pipe=3))(
        jp.value_and_grad(mlp_loss, microbatches=microbatches)
    )
    assert_close(step(params, batch), jax.value_and_grad(mlp_loss)(params, batch))


@pytest.mark.parametrize("schedule", ["eager_1f1b", "zb_h1"])
def test_weights_give_the_token_mean_even_with_an_empty_microbatch(schedule):
    def loss_fn(params, batch):
        x = dense(params[1], jp.boundary(dense(params[0], batch["x"])))
        return jnp.sum((x - batch["y"]) ** 2 * batch["mask"]) / batch["mask"].sum()

    params, batch = mlp([8] * 3), regression(3)
    batch["mask"] = np.float32(np.arange(8) < np.array([[1], [0], [7]]))
    fn = jp.value_and_grad(loss_fn, microbatches=3, weight=lambda batch: batch["mask"].sum())
    step = jp.parallelize(jp.make_mesh(pipe=2), schedule=schedule)(fn)
    assert_close(step(params, batch), jax.value_and_grad(loss_fn)(params, batch))
    nothing = step(params, batch | {"mask": 0 * batch["mask"]})
    assert not any(leaf.any() for leaf in jax.tree.leaves(jp.gather(nothing)))


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("microbatches", [3, 5, 10])
@pytest.mark.parametrize("schedule", ["interleaved", "zb_v"])
def test_microbatches_that_the_ranks_dont_divide(schedule, microbatches):
    args = mlp([8] * 9), regression(microbatches)
    check_gradient(
        mlp_loss, jp.make_mesh(pipe=4), *args, microbatches=microbatches, schedule=schedule
    )


@pytest.mark.parametrize("ranks", [2, 4])
def test_layers_that_the_ranks_dont_divide(ranks):
    mesh = jp.make_mesh(pipe=ranks)
    _, (_, grads) = check_gradient(mlp_loss, mesh, mlp([8] * 8), regression(4))
    counts = np.bincount([rank_of(layer["w"], mesh) for layer in grads])
    assert counts.sum() == 7 and counts.max() - counts.min() == 1


@pytest.mark.parametrize("schedule", ["eager_1f1b", "zb_h1"])
@pytest.mark.parametrize("frozen", [(0, 1), (2, 3)])
def test_frozen_ranks_and_a_weight_that_nothing_reads(frozen, schedule):
    def loss_fn(params, batch):
        each = enumerate(params["layers"])
        return mlp_loss([jax.lax.stop_gradient(p) if i in frozen else p for i, p in each], batch)

    args = {"layers": mlp([3, 4, 5, 6, 8]), "unread": normal(0, 5)}, regression(4, 3)
    step, (_, grads) = check_gradient(loss_fn, jp.make_mesh(pipe=4), *args, schedule=schedule)
    assert not np.any(grads["unread"])
    # Four forward, two for weights, and one for each input gradient above the first trained layer.
    assert products(step, *args) == 4 + 2 + (1 if 0 in frozen else 3)


def test_weights_whose_gradient_the_optimizer_ignores_are_frozen():
    params, batch = mlp([3, 4, 5, 8]), regression(4, 3)
    labels = [dict.fromkeys("wb", name) for name in ("frozen", "frozen", "trained")]
    optimizer = optax.multi_transform({"frozen": optax.set_to_zero(), "trained": SGD}, labels)

    def fn(*args):
        return train_step(mlp_loss, optimizer, 4)(*args)[:3]

    args = params, optimizer.init(params), batch
    step, _ = check(fn, jp.make_mesh(pipe=3), *args)
    assert products(step, *args) == 3 + 1


@pytest.mark.parametrize("schedule", ["interleaved", "zb_v"])
def test_a_rank_without_weights(schedule):
    def loss_fn(params, batch):
        x = jp.boundary(dense(params[0], jp.boundary(jnp.cos(batch["x"]))))
        return mlp_loss(params[1:], batch | {"x": jp.boundary(jnp.sin(x))})

    check_gradient(loss_fn, jp.make_mesh(pipe=2), mlp([8] * 3), regression(4), schedule=schedule)


def test_no_gradient_is_sent_for_a_value_that_is_ignored_or_stopped():
    def loss_fn(params, batch):
        x = dense(params[0], batch["x"])
        x, _, stopped = jp.boundary((x, jnp.sin(x[:, :3]), jnp.cos(x[:, :5])))
        return mlp_loss(params[1:], batch | {"x": x * jax.lax.stop_gradient(stopped).sum()})

    args = mlp([8] * 3), regression(4)
    step, _ = check_gradient(loss_fn, jp.make_mesh(pipe=2), *args, schedule="eager_1f1b")
    sent = {True: set(), False: set()}
    for eqn, _ in emitted(step, *args):
        if eqn.primitive.name == "ppermute":
            sent[(0, 1) in eqn.params["perm"]].add(eqn.invars[0].aval.size)
    assert (sent[True], sent[False]) == ({5, 8}, {8})


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_uneven_chunks_skips_and_terms_from_every_chunk(schedule):
    def loss_fn(params, batch):
        first = dense(params[0], batch["x"])
        left, right = jnp.split(first, 2, axis=1)
        _, order = jax.lax.top_k(first, 2)
        left, right = jp.boundary((left, right))
        x, terms = left * right, []
        for layer in params[1:-1]:
            x = dense(layer, x)
            terms.append(jnp.mean(x**2))
            x = jp.boundary(x)
        x = dense(params[-1], x) + first
        l2 = sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(params))
        return jnp.take_along_axis(x, order, 1).mean() + sum(terms) + 0.01 * l2, terms

    params = mlp([8, 6]) + mlp([3, 5, 9, 4, 7, 6])
    ranks = 3 if schedule in ("interleaved", "zb_interleaved", "zb_v", "v_half") else 4
    options = {"grad": {"has_aux": True}, "schedule": schedule}
    check_gradient(loss_fn, jp.make_mesh(pipe=ranks), params, regression(8), **options)


def test_every_reduction_from_every_rank():
    names = ["stack", "concat", "mean", "sum", "max", "min", "last"]

    def loss_fn(params, batch, key):
        x, aux = batch["x"], []
        for layer in params:
            x = dense(layer, x)
            kinds = {"float": x, "int": x.argmax(1), "bool": x[0, 0] > 0, "weight": layer["b"]}
            aux.append(dict.fromkeys(names, kinds) | {"key": key})
            x = jp.boundary(x)
        return x.mean(), aux

    reduce = [{name: name for name in names} | {"key": "last"}] * 2
    grad = {"has_aux": True, "reduce": reduce, "rng_argnums": 2}
    args = mlp([8] * 3), regression(8), jax.random.key(1)
    check_gradient(loss_fn, jp.make_mesh(pipe=2), *args, grad=grad)


def test_other_results_span_the_mesh():
    def fn(params, batch, rate):
        loss, grads = jp.value_and_grad(mlp_loss, microbatches=2)(params, batch)
        return loss, rate, optax.tree.norm(grads), batch["x"], 3, np.arange(4.0), None

    mesh = jp.make_mesh(pipe=3)
    _, results = check(fn, mesh, mlp([8] * 4), regression(4), 0.5)
    for leaf in jax.tree.leaves(results):
        assert leaf.is_fully_replicated and len(leaf.sharding.device_set) == 3
        assert all(np.array_equal(shard.data, leaf) for shard in leaf.addressable_shards)


@pytest.mark.parametrize("schedule", ["interleaved", "zb_v"])
def test_a_forward_loop(schedule):
    def predict(params, x):
        for layer in params:
            x = dense(layer, x)
        return {"rows": x, "largest": x.max()}

    fn = jp.microbatched(predict, microbatches=5, reduce={"rows": "concat", "largest": "max"})
    params, x = mlp([8, 4, 6, 8, 3]), normal(0, 10, 8)
    step = jp.parallelize(jp.make_mesh(pipe=2), schedule=schedule)(fn)
    assert_close(step(params, x), predict(params, x))


def test_a_schedule_of_ones_own():
    forward = [[("F", chunk, i) for i in (2, 0, 1)] for chunk in (0, 1)]
    backward = [[(kind, chunk, i) for i in (1, 2, 0) for kind in "BW"] for chunk in (0, 1)]
    schedule = jp.Schedule([forward[1] + backward[1], forward[0] + backward[0]])
    mesh, args = jp.make_mesh(pipe=2), (mlp([8] * 3), regression(3))
    _, (_, grads) = check_gradient(mlp_loss, mesh, *args, microbatches=3, schedule=schedule)
    assert [rank_of(layer["w"], mesh) for layer in grads] == [1, 0]


def test_a_linear_loss_leaves_each_weight_on_its_rank():
    mesh, params = jp.make_mesh(pipe=2), [normal(i, 8, 8) for i in range(2)]

    def fn(params, x):
        loss_fn = jp.value_and_grad(lambda p, x: jnp.sum(jnp.tanh(x @ p[0]) @ p[1]), microbatches=2)
        return loss_fn(params, x)[1]

    _, grads = check(fn, mesh, params, normal(2, 4, 8))
    assert [rank_of(grad, mesh) for grad in grads] == [0, 1]


@pytest.mark.parametrize("kind", ["custom_jvp", "constant"])
def test_chunks_that_only_look_alike_keep_their_own_derivatives(kind):
    def surrogate(slope):
        fn = jax.custom_jvp(jax.nn.sigmoid)
        fn.defjvp(lambda x, tangent: (jax.nn.sigmoid(*x), slope * tangent[0]))
        return fn if kind == "custom_jvp" else lambda x: slope * jax.nn.relu(x)

    def loss_fn(params, x):
        for i, w in enumerate(params):
            x = surrogate(i + 1.0)(x @ w)
        return jnp.mean(x**2)

    params = [normal(i, 8, 8, scale=0.3) for i in range(4)]
    check_gradient(loss_fn, jp.make_mesh(pipe=4), params, normal(9, 8, 8))


def test_constants_as_aux():
    def loss_fn(params, batch):
        return mlp_loss(params, batch), (0.5, len(batch["x"]), jnp.zeros(()), jnp.ones(3))

    args, grad = (mlp([8] * 3), regression(8)), {"has_aux": True, "reduce": "sum"}
    check_gradient(loss_fn, jp.make_mesh(pipe=2), *args, grad=grad)


def test_all_weights_zero_silence_even_a_singular_penalty():
    def loss_fn(params, batch):
        return mlp_loss(params, batch) + jnp.linalg.norm(0 * params[0]["w"])

    args, grad = (mlp([8] * 3), regression(8)), {"weight": lambda batch: 0 * batch["x"].sum()}
    _, (_, grads) = check_gradient(loss_fn, jp.make_mesh(pipe=2), *args, grad=grad)
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(jp.gather(grads)))
