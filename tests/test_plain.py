"""Steps that use plain `jax.grad`, cut by `microbatches`, against `jax.jit` on the whole batch."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    MEGATRON,
    block,
    check,
    check_training,
    collectives,
    cross_entropy,
    dense,
    emitted,
    lm_loss,
    mlp,
    mlp_loss,
    normal,
    regression,
    stacked,
    tokens,
    train_step,
    transformer,
)
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import jaxpipe as jp
from jaxpipe.errors import JaxpipeError, JaxpipeWarning

SGD = optax.sgd(0.1, momentum=0.9)
BY_ROWS = None, P("data")


def plain_step(loss_fn):
    def step(params, state, *batch):
        loss, grads = jax.value_and_grad(lambda p: loss_fn(p, *batch))(params)
        updates, state = SGD.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss, grads

    return step


def check_plain(loss_fn, *args, mesh=None, has_aux=False, microbatches=4, **options):
    """On two ranks and two data shards, unless there is another `mesh`."""
    if mesh is None:
        mesh = jp.make_mesh(pipe=2, data=2)
        options.setdefault("in_specs", (*BY_ROWS, *[None] * (len(args) - 2)))
    fn = jax.value_and_grad(loss_fn, has_aux=has_aux)
    step, _ = check(fn, mesh, *args, microbatches=microbatches, **options)
    plan = step.plan(*args)
    assert [loop.microbatches for loop in plan.loops] == [microbatches]
    return plan


def forward(params, x):
    for layer in params:
        x = dense(layer, x)
    return x


def dropout(key, x):
    return jnp.where(jax.random.bernoulli(key, 0.75, x.shape), x / 0.75, 0)


def padded(rows=8):
    lengths = np.random.default_rng(0).integers(0, 5, rows)
    return {"tokens": tokens(rows), "mask": (np.arange(4) < lengths[:, None]).astype("float32")}


def token_losses(params, batch, key):
    keys = jax.random.split(key, 4)
    x = params["embed"][batch["tokens"][:, :-1]]
    if isinstance(params["layers"], list):
        for p, own in zip(params["layers"], keys, strict=True):
            x = dropout(own, block(p, x))
    else:
        layer = lambda x, item: (dropout(item[1], block(item[0], x)), None)  # noqa: E731
        x, _ = lax.scan(layer, x, (params["layers"], keys))
    logits = x @ params["embed"].T
    each = optax.softmax_cross_entropy_with_integer_labels(logits, batch["tokens"][:, 1:])
    return each * batch["mask"], logits


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("stacks", [False, True])
@pytest.mark.parametrize("divides_later", [False, True])
def test_dropout_and_unequal_padding_over_three_steps(stacks, divides_later):
    def step(params, state, key, batch):
        key, own = jax.random.split(key)
        count = batch["mask"].sum()

        def loss_fn(params):
            each, logits = token_losses(params, batch, own)
            aux = {"rows": each.sum(1), "largest": logits.max(), "guesses": logits.argmax(-1)}
            return each.sum() / (1 if divides_later else count), aux

        (loss, aux), grads = jax.value_and_grad(loss_fn, has_aux=True)(params)
        grads = jax.tree.map(lambda g: g / count, grads) if divides_later else grads
        updates, state = SGD.update(grads, state, params)
        return optax.apply_updates(params, updates), state, key, loss, aux, grads

    params = transformer(4, tied=True)
    params = stacked(params) if stacks else params
    state, mesh = (params, SGD.init(params), jax.random.key(0)), jp.make_mesh(pipe=2, data=2)
    specs = None, None, None, P("data")
    step, _ = check_training(step, mesh, state, padded(), in_specs=specs, microbatches=4)
    assert len(step.plan(*state, padded()).loops) == 1


def indexed_loss(params, batch):
    layers = [jax.tree.map(lambda x, i=i: x[i], params["layers"]) for i in range(4)]
    return lm_loss(params | {"layers": layers}, batch)


def grouped(params):
    layers = jax.tree.map(lambda x: x.reshape(2, 2, *x.shape[1:]), stacked(params)["layers"])
    return params | {"layers": layers}


def reshaped_loss(params, batch):
    layers = jax.tree.map(lambda x: x.reshape(4, *x.shape[2:]), params["layers"])
    return lm_loss(params | {"layers": layers}, batch)


def twice_scanned_loss(params, batch, around=lambda fn: fn):
    def group(p, x):
        return lax.scan(lambda x, p: (block(p, x), None), x, p)[0]

    return lm_loss(params, batch, around(group))


def rotary_loss(params, batch):
    """Each layer computes the same table."""
    return lm_loss(params, batch, lambda p, x: block(p, x) * jnp.cos(jnp.arange(8.0) / 8))


def early_residual_loss(params, batch):
    """The loss is weighted by what the first chunk makes of the embedding."""
    scale = lax.stop_gradient(jnp.tanh(params["embed"][batch[:, :-1]]))
    x = params["embed"][batch[:, :-1]]
    for p in params["layers"]:
        x = block(p, x)
    return jnp.mean((x @ params["head"]).sum(-1, keepdims=True) ** 2 * (2 * scale))


def narrow_loss(params, batch):
    return lm_loss(jax.tree.map(lambda x: x.astype("bfloat16"), params), batch).astype("float32")


checkpointed = partial(lm_loss, layer=jax.checkpoint(block))
MODELS = {
    "list": (lm_loss, transformer(4), {}),
    "tied": (lm_loss, transformer(4, tied=True), {}),
    "spanning": (lm_loss, transformer(4, tied=True), {"span": True, "chunks": 2}),
    "checkpoints": (checkpointed, transformer(4), {"schedule": "zb_h1"}),
    "cut in a checkpoint": (checkpointed, transformer(1), {"cut": {"/q": 0, "/up": 1}}),
    "one checkpoint": (jax.checkpoint(lm_loss), transformer(4), {"chunks": 2}),
    "remat": (lm_loss, transformer(4), {"remat": True}),
    "scan": (lm_loss, stacked(transformer(4)), {"schedule": "zb_h1"}),
    "uneven scan": (lm_loss, stacked(transformer(3)), {"schedule": "zb_v"}),
    "scan of checkpoints": (checkpointed, stacked(transformer(4)), {"span": True}),
    "scan in a checkpoint": (jax.checkpoint(lm_loss), stacked(transformer(4)), {}),
    "scan and remat": (lm_loss, stacked(transformer(4)), {"remat": True}),
    "indexed": (indexed_loss, stacked(transformer(4)), {"span": True}),
    "reshaped": (reshaped_loss, grouped(transformer(4)), {"chunks": 2, "span": True}),
    "scanned twice": (twice_scanned_loss, grouped(transformer(4)), {"chunks": 2, "span": True}),
    "tables": (rotary_loss, transformer(4), {"chunks": 2, "span": True}),
    "early residual": (early_residual_loss, transformer(4), {"cut": "layers/."}),
    "narrow": (narrow_loss, stacked(transformer(4)), {}),
}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", MODELS)
def test_the_plain_form_is_cut_as_the_other_is(name):
    loss_fn, params, options = MODELS[name]
    options = {"schedule": "interleaved" if "chunks" in options else "1f1b"} | options
    args, mesh = (params, SGD.init(params), tokens(8)), jp.make_mesh(pipe=2)
    rtol = 3e-2 if name == "narrow" else 1e-5
    step, _ = check(plain_step(loss_fn), mesh, *args, microbatches=4, rtol=rtol, **options)
    ours = step.plan(*args)
    theirs = jp.parallelize(mesh, **options)(train_step(loss_fn, SGD, 4)).plan(*args)

    def summary(plan):
        chunks = [sorted(chunk.weights) for rank in plan.ranks for chunk in rank.chunks]
        return chunks, sorted((x.reason, x.sent) for x in plan.moved), plan.memory.gradients

    assert summary(ours) == summary(theirs)
    assert ours.memory.stash <= 1.05 * theirs.memory.stash


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "sizes, specs, options",
    [
        ({"pipe": 2, "data": 2, "model": 2}, MEGATRON, {"zero_axis": "data"}),
        ({"pipe": 2, "data": 2}, jp.rules({"/(q|up|down)$": P("data")}), {"remat": True}),
        ({"data": 2, "model": 2}, MEGATRON, {}),
    ],
)
def test_sharding_styles(sizes, specs, options):
    params, mesh = transformer(2), jp.make_mesh(**sizes)
    state, specs = (params, SGD.init(params)), (specs, None, P("data"))
    fn = plain_step(lm_loss)
    step, _ = check_training(fn, mesh, state, tokens(8), in_specs=specs, microbatches=2, **options)
    # Each data shard has its rows of every micro-batch already.
    assert "all_to_all" not in [name for name, *_ in collectives(step, *state, tokens(8))]


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("stacks", [False, True])
@pytest.mark.parametrize(
    "policy, repeated",
    [
        (True, 2),
        (jax.checkpoint_policies.dots_saveable, 0),
        (jax.checkpoint_policies.save_only_these_names("first"), 1),
    ],
)
def test_remat_repeats_what_its_policy_doesnt_save(policy, repeated, stacks):
    def loss_fn(params, x):
        def layer(x, w):
            return jnp.sin(jnp.sin(checkpoint_name(x @ w[0], "first")) @ w[1]), None

        if stacks:
            return lax.scan(layer, x, params)[0].mean()
        return layer(jp.boundary(layer(x, params[0])[0]), params[1])[0].mean()

    def products(remat):
        params = normal(0, 2, 2, 8, 8, scale=0.3)
        args = params if stacks else list(map(list, params)), normal(1, 8, 8)
        step, _ = check(jax.grad(loss_fn), jp.make_mesh(pipe=2), *args, microbatches=2, remat=remat)
        text = step.plan(*args).program(after="differentiate")
        assert "name" not in [eqn.primitive.name for eqn, _ in emitted(step, *args)]
        return text.count("dot_general")

    assert products(policy) == products(False) + repeated


def time_major(params, batch):
    x = jnp.swapaxes(batch["x"].reshape(8, 2, 4), 0, 1)
    x = jnp.tile(x, (1, 1, 2)).reshape(16, 8)  # The rows are now every eighth entry.
    y = dropout(jax.random.key(1), forward(params, x)) + jnp.arange(16.0)[:, None] / 16
    return jnp.mean(y**2), y.reshape(2, 8, 8)


def own_labels(params, batch):
    scores = jax.nn.log_softmax(forward(params, batch["x"]))
    return -scores[jnp.arange(8), batch["y"].argmax(1)].mean(), None


def two_halves(params, batch):
    both = forward(params, jnp.concatenate([batch["x"], batch["y"]])).sum(1)
    return -jax.nn.log_sigmoid(both[:8] - both[8:]).mean(), jnp.split(both, 2)


def shuffled(params, batch):
    order = jax.random.permutation(jax.random.key(2), 8)
    x = batch["x"][order]
    return jnp.mean((forward(params, (x - x.mean(0)) / x.std(0)) - batch["y"][order]) ** 2), None


def statistics(params, batch):
    y = forward(params, batch["x"])
    each = jnp.mean((y - batch["y"]) ** 2, 1)
    aux = each.std(), jnp.median(each), each.argmax(), (y > 0).any(0), y.min(), (y > 0).sum()
    return each.mean() + 0.01 * optax.tree.norm(params) ** 2, aux


def blocks_of_rows(params, batch):
    def add(total, rows):
        return total + jnp.sum((dense(params[-1], rows[0]) - rows[1]) ** 2), rows[0].sum(1)

    hidden = forward(params[:-1], batch["x"])
    total, sums = lax.scan(jax.checkpoint(add), 0.0, (hidden[:, None], batch["y"][:, None]))
    return total / 8, sums


def statistics_of_layers(params, batch):
    def layer(carry, p):
        x, penalty, largest = carry
        x = dense(p, x)
        size = lax.stop_gradient(jnp.sqrt(jnp.mean(x**2)))
        mean = jnp.sum(x**2 * (batch["y"] > 0)) / (batch["y"] > 0).sum()
        return (x, penalty + mean + jnp.sum(p["w"] ** 2), jnp.maximum(largest, size)), (
            size,
            x.max(),
        )

    layers = jax.tree.map(lambda *xs: jnp.stack(xs), *params)
    (x, penalty, largest), sizes = lax.scan(layer, (batch["x"], 0.0, 0.0), layers)
    return x.mean() + 0.1 * penalty, (largest, sizes)


def recurrent(params, batch):
    def cell(h, x):
        return dense(params[1], h + x), h

    xs = jnp.stack([dense(params[0], batch["x"]), batch["y"], batch["x"]])
    last, states = lax.scan(cell, jnp.zeros((8, 8)), xs)
    return forward(params[2:], last + states.sum(0)).mean(), states


def branches(params, batch):
    x = dense(params[0], batch["x"])
    x = lax.cond(params[0]["b"][0] > 0, partial(dense, params[1]), jnp.sin, x)
    frozen = lax.stop_gradient(params[2])
    steps = (batch["y"] > 0).sum() % 3 + 1
    target = lax.fori_loop(0, steps, lambda _, y: dense(frozen, y), batch["y"])
    return jnp.mean((dense(params[3], x) - target) ** 2), None


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.01, 0.01),))


def clipped_gradients(params, batch):
    """The rule must see the whole batch's gradient of each weight."""
    layers = jax.tree.map(lambda *xs: jnp.stack(xs), *params[1:])
    x = dense(jax.tree.map(clipped, params[0]), batch["x"])
    x, _ = lax.scan(lambda x, p: (dense(jax.tree.map(clipped, p), clipped(x)), None), x, layers)
    return x.sum(), None


def gradient_penalty(params, batch):
    slopes = jax.grad(lambda x: forward(params, x).sum())(batch["x"])
    return jnp.mean(slopes**2), slopes


def steps_for_each_row(params, batch):
    def halve(x):
        bound = 0.3 + x[0] ** 2
        return lax.while_loop(lambda x: jnp.abs(x).max() > bound, lambda x: x / 2, x)

    x = dense(params[0], batch["x"])
    return forward(params[1:], x + jax.vmap(halve)(lax.stop_gradient(x))).mean(), None


def discounted_returns(params, batch):
    _, returns = lax.scan(lambda total, r: (0.9 * total + r,) * 2, jnp.zeros(8), batch["y"].T)
    advantages = (returns.T - returns.mean()) / returns.std()
    return jnp.mean(forward(params, batch["x"]) * advantages), None


def empty_arrays(params, batch):
    x = dense(params[0], batch["x"])
    nothing = (x[:, :0] @ params[1]["w"][:0, :0]).reshape(8, 2, 0)
    return forward(params[1:], x + nothing.sum((1, 2))[:, None]).mean(), nothing


def experts_of_each_row(params, batch):
    x = dense(params[0], batch["x"])
    gates, chosen = lax.top_k(jax.nn.softmax(x), 2)
    shares = jnp.zeros((8, 8)).at[jnp.arange(8)[:, None], chosen].set(gates)
    counts = jnp.zeros(8).at[chosen].add(1.0), jnp.zeros(8).at[chosen].max(gates)
    return forward(params[1:], shares).mean(), lax.stop_gradient(counts)


def labels_that_count(params, batch):
    y = forward(params, batch["x"])
    y = jax.vmap(lambda row, i: row.at[i].mul(2, unique_indices=True))(y, jnp.arange(8))
    return optax.softmax_cross_entropy_with_integer_labels(y, jnp.arange(8)).mean(), None


def quantized_gradients(params, batch):
    coarse = jax.tree.map(lambda w: w.astype("float8_e5m2").astype("float32"), params)
    return forward(coarse, batch["x"]).sum(), None


def density(params, batch):
    y = forward(params, batch["x"])
    return jax.scipy.linalg.solve_triangular(1 + jnp.tri(8), y.T, lower=True).mean(), None


def row_keys(params, batch):
    keys = jax.random.split(jax.random.key(3), 8)
    return jax.vmap(lambda key, x: dropout(key, forward(params, x)).sum())(
        keys, batch["x"]
    ).mean(), None


@pytest.mark.quick_cases(5)
@pytest.mark.parametrize(
    "loss_fn",
    [
        time_major,
        own_labels,
        two_halves,
        shuffled,
        statistics,
        blocks_of_rows,
        statistics_of_layers,
        recurrent,
        branches,
        clipped_gradients,
        gradient_penalty,
        steps_for_each_row,
        discounted_returns,
        jp.autocast(steps_for_each_row, "float16", deny=["dot_general"]),
        empty_arrays,
        experts_of_each_row,
        labels_that_count,
        quantized_gradients,
        density,
        row_keys,
    ],
)
def test_the_rows_are_followed(loss_fn):
    check_plain(loss_fn, mlp([8] * 5), regression(8), has_aux=True, microbatches=2)


@pytest.mark.parametrize("shards", [1, 2])
def test_an_input_whose_spec_shows_where_its_rows_are(shards):
    def loss_fn(params, xs):
        last, _ = lax.scan(lambda h, x: (dense(params[0], h + x), None), xs[0], xs)
        return forward(params[1:], last).mean()

    mesh, specs = jp.make_mesh(pipe=2, data=shards), (None, P(None, "data"))
    check_plain(loss_fn, mlp([8] * 4), normal(0, 4, 8, 8), mesh=mesh, in_specs=specs)


def test_an_input_whose_spec_splits_only_its_features():
    mesh, specs = jp.make_mesh(model=2), (None, P(None, "model"))
    args = mlp([16, 8, 8]), normal(0, 12, 16)
    fn = jax.value_and_grad(lambda params, x: forward(params, x).mean())
    step, _ = check(fn, mesh, *args, microbatches=2, in_specs=specs)
    assert len(step.plan(*args).loops) == 1


def test_the_batch_is_inferred_or_named():
    def loss_fn(params, classes, x, labels, mask):
        each = optax.softmax_cross_entropy_with_integer_labels(forward(params, x), labels)
        weights = classes[labels] * mask[:, 0]
        return jnp.sum(each * weights) / weights.sum()

    batch = normal(0, 8, 8), np.arange(8), 1 + (normal(1, 8, 8) > 0).astype("float32")
    args, mesh = (mlp([8] * 4), 1 + normal(2, 8) ** 2, *batch), jp.make_mesh(pipe=2)
    check_plain(loss_fn, *args, mesh=mesh)
    check_plain(loss_fn, *args, mesh=mesh, split_argnums=(2, 3, 4))


def test_a_frozen_table_is_not_taken_for_the_batch():
    def loss_fn(params, table, batch):
        return lm_loss(params | {"embed": table}, batch)

    params = transformer(2)
    table = params.pop("embed")
    check_plain(loss_fn, params, table, tokens(4), mesh=jp.make_mesh(pipe=2))


def test_low_rank_factors_have_small_accumulators():
    def loss_fn(factors, x, frozen):
        for (a, b), w in zip(factors, frozen, strict=True):
            x = jnp.tanh(x @ (w + 0.5 * a @ b))
        return x.mean()

    factors = [(normal(i, 32, 2, scale=0.1), normal(i + 9, 2, 32)) for i in range(4)]
    frozen = [normal(i, 32, 32, scale=0.2) for i in range(4)]
    plan = check_plain(loss_fn, factors, normal(2, 8, 32), frozen)
    assert plan.memory.gradients == 2 * 2 * 64 * 4 and not plan.moved


def test_noise_that_no_batch_meets_is_cut_too():
    def step(generator, critic, x, key):
        def score(generator, critic):
            return forward(critic, forward(generator, jax.random.normal(key, x.shape))).mean()

        grads = jax.grad(lambda p: score(generator, p) - forward(p, x).mean())(critic)
        critic = optax.tree.add_scale(critic, -0.1, grads)
        return optax.tree.add_scale(generator, 0.1, jax.grad(score)(generator, critic)), critic

    args = mlp([8] * 3), mlp([8] * 3, seed=5), normal(0, 12, 8), jax.random.PRNGKey(0)
    step, _ = check(step, jp.make_mesh(pipe=2), *args, microbatches=2)
    products = [eqn for eqn, _ in emitted(step, *args) if eqn.primitive.name == "dot_general"]
    assert products and not any(12 in x.aval.shape for eqn in products for x in eqn.invars)


def test_rows_that_are_numbered_in_a_narrow_type():
    def fn(w, x):
        numbers = lax.GatherDimensionNumbers((1,), (0,), (0,))
        return lax.gather(x @ w, lax.iota("uint8", 256)[:, None], numbers, (1, 2))

    check(fn, jp.make_mesh(data=1), normal(0, 2, 2), normal(1, 256, 2), microbatches=2)


def flat_weights(flat, x, other):
    return jax.grad(lambda v: (jnp.tanh(x @ v[:64].reshape(8, 8)) @ v[64:].reshape(8, 8)).sum())(
        flat
    )


def two_batches(flat, x, other):
    return jax.grad(lambda w: jnp.tanh(x @ w).sum() + jnp.tanh(other @ w).sum())(
        flat.reshape(8, 16)
    )


def returns_its_input(flat, x, other):
    return jnp.tanh(x @ flat.reshape(8, 16)), x


@pytest.mark.parametrize("fn", [flat_weights, two_batches, returns_its_input])
def test_no_product_is_left_on_a_whole_batch(fn):
    args = normal(0, 128, scale=0.3), normal(1, 12, 8), normal(2, 20, 8)
    step, _ = check(fn, jp.make_mesh(data=1), *args, microbatches=2)
    products = [eqn for eqn, _ in emitted(step, *args) if eqn.primitive.name == "dot_general"]
    assert products and not any({12, 20} & {*x.aval.shape} for op in products for x in op.invars)


def test_a_second_batch_that_is_left_whole_gets_a_warning():
    step = jp.parallelize(jp.make_mesh(data=1), microbatches=2, split_argnums=1)(two_batches)
    with pytest.warns(JaxpipeWarning, match="62% of the gradient's products have no micro-batches"):
        step.plan(normal(0, 128), normal(1, 12, 8), normal(2, 20, 8))


def test_a_users_shard_map():
    mesh = jp.make_mesh(pipe=2, data=2, model=2)

    @partial(
        jax.shard_map, mesh=mesh, in_specs=(P("model"), P("data", "model")), out_specs=P("data")
    )
    def layer(w, x):
        noise = jax.random.normal(jax.random.key(lax.axis_index("data")), (len(x), 1))
        return jnp.tanh(lax.psum(x @ w, "model") + noise)

    def loss_fn(params, x):
        return layer(params[1], jp.boundary(layer(params[0], x))).mean()

    args = [normal(i, 8, 8, scale=0.3) for i in range(2)], normal(2, 8, 8)
    check_plain(loss_fn, *args, mesh=mesh, microbatches=2, in_specs=BY_ROWS)


def test_evaluation():
    def evaluate(params, batch):
        each, logits = token_losses(params, batch, jax.random.key(0))
        return each.sum() / batch["mask"].sum(), logits

    args, mesh = (transformer(4, tied=True), padded()), jp.make_mesh(pipe=2, data=2)
    step, _ = check(evaluate, mesh, *args, in_specs=BY_ROWS, microbatches=4)
    assert all(
        any("layers" in x for c in rank.chunks for x in c.weights)
        for rank in step.plan(*args).ranks
    )


def test_a_pull_back_and_a_gradient_for_each_row():
    def step(params, batch):
        y, pull_back = jax.vjp(forward, params, batch["x"])
        each = jax.vmap(jax.grad(lambda p, x: forward(p, x).sum()), (None, 0))(params, batch["x"])
        clipped, _ = optax.per_example_global_norm_clip(each, 0.5)
        return *pull_back(y - batch["y"]), clipped

    check(step, jp.make_mesh(pipe=2), mlp([8] * 3), regression(8), microbatches=2)


@pytest.mark.slow
def test_a_late_residual_for_the_first_chunk_beside_a_spanning_head():
    def step(params, batch):
        def loss_fn(params):
            x = params["embed"][batch[:, :-1]]
            for p in params["layers"]:
                x = block(p, x)
            return cross_entropy(params, x, batch), x

        grads, hidden = jax.grad(loss_fn, has_aux=True)(params)
        slopes = jax.grad(lambda x: jnp.sum(block(params["layers"][0], x)))(hidden)
        return grads, slopes * hidden

    options = {"microbatches": 4, "chunks": 2, "span": True, "schedule": "interleaved"}
    check(step, jp.make_mesh(pipe=2), transformer(4), tokens(4), **options)


def test_a_second_gradient_at_the_updated_weights_gets_a_second_loop():
    def step(params, batch):
        for _ in range(2):
            grads = jax.grad(mlp_loss)(params, batch)
            params = optax.tree.add_scale(params, -1 / optax.tree.norm(grads), grads)
        return params

    args = mlp([8] * 4), regression(8)
    step, _ = check(step, jp.make_mesh(pipe=2), *args, microbatches=2)
    assert len(step.plan(*args).loops) == 2 and not step.plan(*args).moved


@pytest.mark.parametrize("microbatches", [1, 2])
def test_an_evaluation_beside_the_gradient_is_cut_as_it_is(microbatches):
    def step(params, batch):
        return jax.grad(mlp_loss)(params, batch), mlp_loss(params, batch)

    args = mlp([8] * 5), regression(8)
    step, _ = check(step, jp.make_mesh(pipe=2), *args, microbatches=microbatches, cut=[1, 3])
    assert len(step.plan(*args).loops) == 2 and not step.plan(*args).moved


def test_an_evaluation_gets_its_own_loop_although_the_layers_have_no_products():
    def loss_fn(scales, x):
        for scale in scales[:-1]:
            x = jp.boundary(jnp.sin(x * scale))
        return jnp.mean(x @ scales[-1])

    def step(scales, x):
        return jax.grad(loss_fn)(scales, x), loss_fn(scales, x)

    args = [jnp.linspace(1, i, 8) for i in range(4)], regression(8)["x"]
    step, _ = check(step, jp.make_mesh(pipe=2), *args, microbatches=2, cut=[1, 3])
    assert len(step.plan(*args).loops) == 2


def test_a_cond_may_depend_on_a_sum_beside_those_that_each_rank_has_for_itself():
    def step(params, batch, table):
        grads = jax.grad(mlp_loss)(params, batch)
        total = jnp.sum(batch["y"])  # Its all-reduce is over the same axis as the gradients'.
        return grads, lax.cond(total < 1e9, lambda: table @ table, lambda: table)

    mesh, args = jp.make_mesh(pipe=2, data=2), (mlp([8] * 5), regression(8), jnp.tri(8))
    check(step, mesh, *args, microbatches=2, in_specs=(None, P("data"), P("pipe")))


def test_narrow_gradients_are_summed_in_float32():
    # In bfloat16, adding ones stops at 256.
    def loss_fn(w, x):
        return jnp.sum(x @ w.astype("bfloat16"), dtype="float32")

    step = jp.parallelize(jp.make_mesh(data=1), microbatches=301)(jax.grad(loss_fn))
    assert (step(np.ones((2, 2), "float32"), jnp.ones((301, 2), "bfloat16")) == 301).all()


@pytest.mark.parametrize("microbatches", [1, 4])
def test_a_print_fires_once_with_the_whole_batch(microbatches):
    seen = []

    def loss_fn(params, x):
        def layer(x, w):
            jax.debug.callback(lambda x, mean: seen.append((x.shape, float(mean))), x, x.mean())
            return jnp.tanh(x @ w), None

        return lax.scan(layer, x, params)[0].mean()

    args = normal(0, 2, 8, 8), normal(1, 8, 8)
    check_plain(loss_fn, *args, mesh=jp.make_mesh(pipe=2), microbatches=microbatches)
    jax.effects_barrier()
    assert [shape for shape, _ in seen] == [(8, 8)] * 4
    means = sorted(mean for _, mean in seen)
    np.testing.assert_allclose(means[::2], means[1::2], atol=1e-6)


@pytest.mark.slow
def test_temporary_memory_doesnt_grow_with_the_micro_batches():
    def memory(count):
        params = stacked(transformer(4, width=32, tied=True))
        loss_fn = lambda *args: token_losses(*args)[0].sum() / args[1]["mask"].sum()  # noqa: E731
        step = jp.parallelize(jp.make_mesh(pipe=2), microbatches=count, schedule="1f1b")
        lowered = step(jax.grad(loss_fn)).lower(params, padded(8 * count), jax.random.key(0))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert memory(32) < 1.02 * memory(4)


def batch_norm(params, batch):
    x = dense(params[0], batch["x"])
    x = x - x.mean(0)  # interacts
    return forward(params[1:], x).mean()


def contrastive(params, batch):
    scores = forward(params, batch["x"]) @ forward(params, batch["y"]).T  # interacts
    return -jnp.diagonal(jax.nn.log_softmax(scores)).mean()


def balance(params, batch):
    x = forward(params, batch["x"])
    load = jax.nn.softmax(x).mean(0)  # interacts
    return x.mean() + jnp.sum(load**2)


def batch_norm_in_a_scan(params, batch):
    def layer(x, p):
        return dense(p, x / jnp.abs(x).max()), None  # interacts

    layers = jax.tree.map(lambda *xs: jnp.stack(xs), *params)
    return lax.scan(layer, batch["x"], layers)[0].mean()


def running_total(params, batch):
    return forward(params[1:], jnp.cumsum(dense(params[0], batch["x"]), 0)).mean()  # interacts


def neighbours(params, batch):
    y = forward(params, batch["x"])
    return jnp.mean(y[jnp.arange(8)[::-1], jnp.zeros(8, int)] ** 2)  # interacts


@pytest.mark.parametrize(
    "loss_fn, op",
    [
        (batch_norm, "reduce_sum"),
        (contrastive, "dot_general"),
        (balance, "reduce_sum"),
        (batch_norm_in_a_scan, "reduce_max"),
        (running_total, "cumsum"),
        (neighbours, "gather"),
    ],
)
def test_rows_that_interact_are_refused(loss_fn, op):
    step = jp.parallelize(jp.make_mesh(pipe=2), microbatches=4)(jax.value_and_grad(loss_fn))
    with pytest.raises(JaxpipeError, match=rf"(?s)interact\. {op} .*jp.value_and_grad\(") as error:
        step(mlp([8] * 4), regression(8))
    file, line = error.value.where.partition(",")[0].rsplit(":", 1)
    with open(file) as source:
        assert source.readlines()[int(line) - 1].endswith("# interacts\n")


@pytest.mark.parametrize("rows", [1, 4])
def test_in_a_single_micro_batch_rows_may_interact(rows):
    def loss_fn(params, batch):
        return batch_norm(params, batch) + balance(params, batch)

    plan = check_plain(
        loss_fn, mlp([8] * 4), regression(rows), mesh=jp.make_mesh(pipe=2), microbatches=1
    )
    assert all(rank.chunks[0].weights for rank in plan.ranks)


@pytest.mark.parametrize("around", [lambda fn: fn, jax.checkpoint])
def test_marks_in_a_scan_outlast_autocast(around):
    def loss_fn(w, x):
        layer = around(lambda x, _: (jnp.tanh(jp.boundary(x) @ w), None))
        return lax.scan(layer, x, length=4)[0].mean()

    fn = jax.grad(jp.autocast(loss_fn, "bfloat16"))
    args = normal(0, 8, 8, scale=0.3), normal(1, 8, 8)
    check(fn, jp.make_mesh(pipe=4), *args, microbatches=2, rtol=3e-2)


def test_a_scan_over_steps_is_refused():
    def steps(params, batch):
        def one(params, _):
            return jax.tree.map(jnp.subtract, params, jax.grad(mlp_loss)(params, batch)), None

        return lax.scan(one, params, length=2)[0]

    with pytest.raises(JaxpipeError, match="scan"):
        jp.parallelize(jp.make_mesh(data=1), microbatches=2)(steps)(mlp([8] * 3), regression(8))


@pytest.mark.parametrize(
    "fn, options, message",
    [
        (jax.grad(mlp_loss), {"microbatches": 3}, r"batch\['.'\] has 8 rows.*\n.*=2 or 4, or pad"),
        (jax.grad(mlp_loss), {"microbatches": 0}, "microbatches=0"),
        (jax.grad(mlp_loss), {"microbatches": 2.0}, "microbatches=2.0"),
        (jax.grad(mlp_loss), {"split_argnums": 1}, "Pass microbatches too"),
        (jax.grad(mlp_loss), {"microbatches": 2, "split_argnums": 2}, "names argument 2"),
        (jax.grad(mlp_loss), {"microbatches": 2, "split_argnums": ()}, "needs a batch"),
        (jp.value_and_grad(mlp_loss, microbatches=2), {"microbatches": 2}, "already"),
    ],
)
def test_bad_options(fn, options, message):
    with pytest.raises(JaxpipeError, match=message):
        jp.parallelize(jp.make_mesh(pipe=2), **options)(fn)(mlp([8] * 3), regression(8))


def test_a_plain_gradient_without_microbatches_gets_a_warning():
    step = jp.parallelize(jp.make_mesh(pipe=2))(jax.grad(mlp_loss))
    with pytest.warns(JaxpipeWarning, match="Pass microbatches to parallelize"):
        step.plan(mlp([8] * 3), regression(8))


def test_rows_that_are_held_for_the_whole_batch_get_a_warning():
    def loss_fn(params, batch, key):
        x = dropout(key, params["embed"][batch[:, :-1]])
        return cross_entropy(params, block(params["layers"][0], x), batch)

    step = jp.parallelize(AbstractMesh((1,), ("data",)), microbatches=4)(jax.grad(loss_fn))
    params, batch = transformer(1, width=64), tokens(2048)
    step.plan(params, batch, jax.random.key(0))
    with pytest.warns(JaxpipeWarning, match=r"\[2048,4,64\] array .* is held for the whole batch"):
        step.plan(params, batch, jax.random.key(0, impl="rbg"))
