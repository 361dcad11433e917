"""Layers in a Python list are compiled as one layer, and give what they give as written."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    MEGATRON,
    assert_close,
    block,
    check_gradient,
    check_training,
    cross_entropy,
    dense,
    emitted,
    lm_loss,
    mlp,
    normal,
    rank_of,
    regression,
    tokens,
    transformer,
)
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import jaxpipe as jp
from jaxpipe.ir.ops import Rolled
from jaxpipe.rolling import periods

SGD = optax.sgd(0.1, momentum=0.9)
ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
FORMS = pytest.mark.parametrize("plain", [True, False], ids=["plain", "value_and_grad"])


def training(loss_fn, plain, optimizer=SGD):
    """A train step in one of the two forms, and the options that this form needs."""

    def step(params, state, batch):
        gradient = jax.value_and_grad if plain else partial(jp.value_and_grad, microbatches=4)
        loss, grads = gradient(loss_fn)(params, batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    return step, {"microbatches": 4} if plain else {}


def planned(loss_fn, plain, params, batch, optimizer=SGD, mesh=None, **options):
    step, own = training(loss_fn, plain, optimizer)
    mesh = mesh or AbstractMesh((2,), ("pipe",))
    state = jax.eval_shape(optimizer.init, params)
    return jp.parallelize(mesh, **own, **options)(step).plan(params, state, batch)


def rolled_lengths(plan):
    """The numbers of layers in the model's rolled passes, and in the optimizer's."""
    ops = [op for op in plan._passes["trace"].walk() if isinstance(op, Rolled)]
    return [x.length for x in ops if x.carries], {x.length for x in ops if not x.carries}


def trains_alike(loss_fn, plain, params, batch, mesh, **options):
    """Checks two steps against plain JAX. Returns the plan, and the weights afterwards."""
    fn, own = training(loss_fn, plain)
    state = params, SGD.init(params)
    step, got = check_training(fn, mesh, state, batch, steps=2, **own, **options)
    return step.plan(*state, batch), got[0]


@pytest.fixture
def as_written(monkeypatch):
    """Calls a function while nothing is rolled."""

    def call(fn, *args, **kwargs):
        with monkeypatch.context() as patch:
            patch.setattr(periods, "FEWEST_LAYERS", 10**6)
            return fn(*args, **kwargs)

    return call


@FORMS
@pytest.mark.quick_cases(1)
def test_eighty_layers_have_few_more_ops_than_thirty_two(plain):
    def distinct_ops(layers):
        mesh = AbstractMesh((4, 2), ("pipe", "model"))
        options = {"in_specs": (MEGATRON, None, None), "span": True}
        plan = planned(lm_loss, plain, transformer(layers), tokens(8), ADAM, mesh, **options)
        rolled = itertools.takewhile(lambda name: name != "unroll", plan._passes)
        return [len(set(plan._passes[name].walk())) for name in rolled]

    for few, many in zip(distinct_ops(32), distinct_ops(80), strict=True):
        assert many <= 1.5 * few


@FORMS
@pytest.mark.quick_cases(1)
def test_each_rolled_layer_stays_a_leaf_on_its_rank(plain):
    mesh, params = jp.make_mesh(pipe=2, data=2, model=2), transformer(5)
    options = {"in_specs": (MEGATRON, None, P("data")), "cut": [3, 4], "zero_axis": "data"}
    plan, trained = trains_alike(lm_loss, plain, params, tokens(8), mesh, **options)
    assert rolled_lengths(plan) == ([5, 5] if plain else [5], {5})
    ranks = [{rank_of(x, mesh) for x in layer.values()} for layer in trained["layers"]]
    assert ranks == [{0}, {0}, {1}, {1}, {1}]


@FORMS
@pytest.mark.quick_cases(1)
def test_no_weight_is_really_stacked(plain):
    def loss(params, batch):
        return lm_loss(optax.tree.cast(params, jnp.bfloat16), batch).astype("float32")

    fn, own = training(loss, plain, ADAM)
    params = transformer(7)
    step = jp.parallelize(jp.make_mesh(pipe=2, data=2), fsdp_axis="data", **own)(fn)
    equations = emitted(step, params, ADAM.init(params), tokens(8))
    assert rolled_lengths(step.plan(params, ADAM.init(params), tokens(8)))[1] == {7}
    stacks = [eqn.outvars[0].aval for eqn, _ in equations if eqn.primitive.name == "stack"]
    assert all(stack.ndim == 1 for stack in stacks)  # These are the terms of the global norm.
    assert all(around.count("scan") <= 1 for _, around in equations)


@FORMS
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"zero_axis": "data"},
        {"fsdp_axis": "data", "fsdp_gather": "step"},
        {"fsdp_axis": "data", "fsdp_gather": "job", "remat": True},
        {"schedule": "zb_h1", "cut": [3, 2, 3, 4]},
        {"schedule": "interleaved", "chunks": 2, "span": True},
    ],
    ids=str,
)
@pytest.mark.quick_cases(1)
def test_rolling_costs_no_memory_and_no_traffic(plain, options, as_written):
    mesh = AbstractMesh((4, 2, 2), ("pipe", "data", "model"))
    params = jax.eval_shape(lambda: transformer(8 if "chunks" in options else 10, width=256))
    options = {"in_specs": (MEGATRON, None, P("data")), "hardware": "h100"} | options
    # The option would act on each rolled layer, but else on each chunk.
    loss = partial(lm_loss, layer=jax.checkpoint(block) if options.pop("remat", False) else block)
    plan = partial(planned, loss, plain, params, tokens(32, 256), ADAM, mesh, **options)
    rolled, written = plan(), as_written(plan)
    assert rolled_lengths(rolled)[0] and not rolled_lengths(written)[0]
    assert rolled.memory.arguments == written.memory.arguments
    assert rolled.memory.gradients == written.memory.gradients
    assert rolled.memory.stash <= 1.1 * written.memory.stash
    assert sum(rolled.sent.values()) <= 1.01 * sum(written.sent.values())
    assert rolled.seconds <= 1.05 * written.seconds


@FORMS
@pytest.mark.parametrize(("up", "down"), [(128, 64), (61, 61)], ids=["fused", "uneven"])
@pytest.mark.quick_cases(1)
def test_a_rolled_optimizer_keeps_its_state_as_stored(plain, up, down, as_written):
    """Only the model's weights are reordered or padded, so Adam's moments never travel."""

    def loss(params, batch):
        x = params["scale"] * batch["x"]  # So the first layer's backward pass is like the others'.
        for layer in params["layers"]:
            h = jnp.tanh(x @ layer["up"])
            x += (jnp.multiply(*jnp.split(h, 2, -1)) if up > down else h) @ layer["down"]
        return jnp.mean((x - batch["y"]) ** 2)

    layers = [
        {"up": normal(i, 32, up, scale=0.1), "down": normal(i + 9, down, 32, scale=0.1)}
        for i in range(6)
    ]
    params = {"scale": normal(0, 32), "layers": layers}
    args = loss, plain, params, regression(16, 32, 32), jp.make_mesh(pipe=2, model=4)
    options = {"in_specs": (MEGATRON, None, None), "cut": [3, 3]}
    trains_alike(*args, **options)
    plan = partial(planned, *args[:4], ADAM, args[4], **options)
    rolled, written = plan(), as_written(plan)
    assert rolled_lengths(rolled)[1]
    assert rolled.memory.state == written.memory.state
    assert not [
        op for op in rolled._passes["unroll"].walk() if op.name == "stack" and op.inputs[0].ndim
    ]
    sent = [sum(x.sent for x in y.collectives if x.phase == "step") for y in (rolled, written)]
    assert sent[0] <= 1.01 * sent[1]


def alternating(params, batch):
    x = batch["x"]
    for i, layer in enumerate(params):
        x = x + (jnp.sin if i % 2 else jnp.tanh)(x @ layer["w"] + layer["b"])
    return jnp.mean((x - batch["y"]) ** 2)


def five_and_one(params, batch):
    x = batch["x"]
    for i, layer in enumerate(params):
        x = x + (jnp.sin if i % 6 == 5 else jnp.tanh)(x @ layer["w"] + layer["b"])
    return jnp.mean((x - batch["y"]) ** 2)


def local_and_global(params, batch):
    """The layers differ only in their masks, which the backward pass computes again."""

    def run(layer, x, is_local):
        back = jnp.arange(8)[:, None] - jnp.arange(8)
        seen = (back >= 0) & (back < 3) if is_local else back >= 0
        return x + jnp.tanh(x @ jnp.where(seen, layer["w"], 0) + layer["b"])

    x = 2 * batch["x"]
    for i, layer in enumerate(params):
        x = jax.checkpoint(partial(run, is_local=i % 3 != 2))(layer, x)
    return jnp.mean((x - batch["y"]) ** 2)


def two_kinds(params, batch):
    x = batch["x"]
    for i, layer in enumerate(params):
        x = x + (jnp.sin if i < 5 else jnp.tanh)(x @ layer["w"] + layer["b"])
    return jnp.mean((x - batch["y"]) ** 2)


def by_depth(params, batch):
    """Each layer has its own constants, and adds a term to the loss."""
    x, penalty = batch["x"], 0.0
    for i, layer in enumerate(params):
        x = x + dense(layer, x) / (i + 1)
        penalty += 0.1 * i * jnp.mean(x**2)
    return jnp.mean((x - batch["y"]) ** 2) + penalty


def with_a_shared_weight(params, batch):
    x = batch["x"]
    for layer in params[1:]:
        x = x + dense(layer, x) @ params[0]["w"]
    return jnp.mean((x - batch["y"]) ** 2)


def run_twice(params, batch):
    x, y = batch["x"], batch["y"]
    for layer in params:
        x = x + dense(layer, x)
    for layer in params:
        y = y + dense(layer, y)
    return jnp.mean((x - y) ** 2)


def u_net(params, batch):
    x, skips = batch["x"], []
    for layer in params[:6]:
        skips.append(x := dense(layer, x))
    for layer in params[6:]:
        x = dense(layer, x + skips.pop())
    return jnp.mean((x - batch["y"]) ** 2)


def checkpointed(params, batch):
    x = batch["x"]
    for layer in params:
        x = jax.checkpoint(lambda layer, x: x + dense(layer, x))(layer, x)
    return jnp.mean((x - batch["y"]) ** 2)


def with_a_policy_for_each(params, batch):
    def run(layer, x):
        return x + checkpoint_name(dense(layer, x), "kept")

    x = 2 * batch["x"]
    for layer in params:
        policy = jax.checkpoint_policies.save_from_both_policies(
            jax.checkpoint_policies.save_only_these_names("kept"),
            jax.checkpoint_policies.dots_saveable,
        )
        x = jax.checkpoint(run, policy=policy)(layer, x)
    return jnp.mean((x - batch["y"]) ** 2)


def with_rules(params, batch, slope=lambda i: 0.5):
    x = batch["x"]
    for i, layer in enumerate(params):
        scaled = jax.custom_vjp(lambda x: x)
        scaled.defvjp(lambda x: (x, None), lambda _, g, i=i: (slope(i) * g,))
        x = x + scaled(dense(layer, x))
    return jnp.mean((x - batch["y"]) ** 2)


def with_a_rule_for_each(params, batch):
    """Only their gradients tell these layers apart."""
    return with_rules(params, batch, slope=lambda i: 1 / (i + 1))


@FORMS
@pytest.mark.parametrize(
    ("loss_fn", "layers", "rolled"),
    [
        (alternating, 11, 4),
        (five_and_one, 12, 9),
        (local_and_global, 12, 11),
        (two_kinds, 10, 8),
        (by_depth, 6, 5),
        (with_a_shared_weight, 7, 4),
        (run_twice, 6, 4),
        (u_net, 12, 0),
        (checkpointed, 6, 5),
        (with_a_policy_for_each, 6, 5),
        (with_rules, 6, 5),
        (with_a_rule_for_each, 6, 0),
    ],
)
@pytest.mark.quick_cases(5)
def test_rolled_models_train_as_written(plain, loss_fn, layers, rolled):
    """At least `rolled` steps of each pass are rolled. The first layer's backward pass differs."""
    params, mesh = mlp([8] * (layers + 1)), jp.make_mesh(pipe=3)
    plan, _ = trains_alike(loss_fn, plain, params, regression(8), mesh)
    assert sum(rolled_lengths(plan)[0]) >= rolled * (2 if plain else 1)


@FORMS
def test_a_cut_falls_within_a_rolled_layer(plain):
    """Five layers on two ranks are even only if the third is cut after its attention."""

    def loss(params, batch):
        x = batch["x"]
        for layer in params:
            x = dense(layer["second"], x + dense(layer["first"], x))
        return jnp.mean((x - batch["y"]) ** 2)

    halves = mlp([512] * 11)
    params = [{"first": a, "second": b} for a, b in zip(halves[::2], halves[1::2], strict=True)]
    mesh, batch = jp.make_mesh(pipe=2), regression(16, 512, 512)
    plan, trained = trains_alike(loss, plain, params, batch, mesh, span=False)
    assert rolled_lengths(plan)[0]
    ranks = [rank_of(layer[half]["w"], mesh) for layer in trained for half in ("first", "second")]
    assert ranks == [0] * 5 + [1] * 5


@FORMS
@pytest.mark.parametrize(
    "cut", [r"layers/\d+", {"layers/1/up": 1}, {"block_4": 0}, [2, 6]], ids=str
)
@pytest.mark.quick_cases(2)
def test_a_users_cut_means_the_same_when_rolled(plain, cut, as_written):
    def loss(params, batch):
        x = params["embed"][batch[:, :-1]]
        for i, layer in enumerate(params["layers"]):
            with jax.named_scope(f"block_{i}"):
                x = block(layer, x)
        return cross_entropy(params, x, batch)

    plan = partial(planned, loss, plain, transformer(6), tokens(8), cut=cut)
    rolled, written = (
        [[chunk.weights for chunk in rank.chunks] for rank in each.ranks]
        for each in (plan(), as_written(plan))
    )
    assert rolled == written


def test_the_optimizer_is_rolled_in_the_order_of_the_model():
    """The tree has "layer_10" before "layer_2"."""
    params = {f"layer_{i}": layer for i, layer in enumerate(mlp([8] * 13))}

    def loss(params, batch):
        return two_kinds([params[f"layer_{i}"] for i in range(12)], batch)

    plan, _ = trains_alike(loss, False, params, regression(8), jp.make_mesh(pipe=2))
    assert rolled_lengths(plan) == ([4, 6], {4, 6})
    assert not plan.moved


def test_layers_with_other_specs_are_not_one_stack():
    params = mlp([8] * 11)
    specs = [{"w": P("model") if i % 2 else P(None, "model"), "b": None} for i in range(10)]
    mesh = AbstractMesh((2,), ("model",))
    plan = planned(two_kinds, False, params, regression(8), mesh=mesh, in_specs=(specs, None, None))
    assert rolled_lengths(plan)[0] == []
    plan = planned(
        checkpointed, False, params, regression(8), mesh=mesh, in_specs=(specs, None, None)
    )
    assert rolled_lengths(plan)[0] == [4]


def test_frozen_layers_get_no_backward_pass(as_written):
    def step(params, batch):
        _, grads = jp.value_and_grad(checkpointed, microbatches=4)(params, batch)
        return grads[5:]

    def plan():
        return jp.parallelize(AbstractMesh((2,), ("pipe",)))(step).plan(
            mlp([8] * 11), regression(8)
        )

    assert rolled_lengths(plan())[0] == [4, 5]
    assert plan().memory.gradients == as_written(plan).memory.gradients


def test_layers_frozen_by_stop_gradient_get_no_backward_pass(as_written):
    def loss(params, batch):
        return checkpointed(jax.lax.stop_gradient(params[:5]) + params[5:], batch)

    plan = partial(planned, loss, False, mlp([8] * 11), regression(8), cut=[7, 3])
    assert rolled_lengths(plan())[0] == [4, 5]
    assert plan().memory.gradients == as_written(plan).memory.gradients


def test_a_statistic_that_the_loss_ignores_has_no_gradient():
    """A norm has an infinite derivative at zero, and only the last layer's is in the loss."""

    def loss(params, batch):
        x, norms = 2 * batch["x"], []
        for layer in params:
            x = x + dense(layer, x)
            norms.append(jnp.linalg.norm(layer["b"] * x))
        return jnp.mean((x - batch["y"]) ** 2) + norms[-1], norms

    params = mlp([8] * 7)
    params[4]["b"] *= 0
    args = loss, jp.make_mesh(pipe=2), params, regression(8)
    step, _ = check_gradient(*args, grad={"has_aux": True})
    assert rolled_lengths(step.plan(*args[2:]))[0] == [5]


@FORMS
@pytest.mark.quick_cases(1)
def test_layers_that_index_an_array_of_keys_are_rolled(plain):
    def loss(params, batch):
        x, keys = 2 * batch["x"], jax.vmap(partial(jax.random.split, num=9))(batch["keys"])
        for i, layer in enumerate(params):
            x = x + dense(layer, x) * jax.vmap(partial(jax.random.uniform, shape=(8,)))(keys[:, i])
        return jnp.mean((x - batch["y"]) ** 2)

    batch = regression(8) | {"keys": jax.random.split(jax.random.key(0), 8)}
    plan, _ = trains_alike(loss, plain, mlp([8] * 10), batch, jp.make_mesh(pipe=2))
    assert min(rolled_lengths(plan)[0]) >= 8


def test_layers_with_a_shard_map_are_rolled():
    def loss(params, batch):
        x = 2 * batch["x"]
        for layer in params:
            x += jax.shard_map(
                lambda w, x: jax.lax.psum(jnp.tanh(x @ w) @ w.T, "model"),
                in_specs=(P(None, "model"), P()),
                out_specs=P(),
            )(layer["w"], x)
        return jnp.mean((x - batch["y"]) ** 2)

    def on_one_device(params, batch):
        x = 2 * batch["x"]
        for layer in params:
            x += jnp.tanh(x @ layer["w"]) @ layer["w"].T
        return jnp.mean((x - batch["y"]) ** 2)

    args = mlp([8] * 6), regression(8)
    gradient = jp.value_and_grad(loss, microbatches=4)
    step = jp.parallelize(jp.make_mesh(pipe=2, model=2))(gradient)
    assert rolled_lengths(step.plan(*args))[0] == [5]
    assert_close(step(*args), jax.value_and_grad(on_one_device)(*args))


def test_a_doubled_number_is_not_taken_apart_into_its_terms():
    def step(params, batch):
        loss, grads = jp.value_and_grad(checkpointed, microbatches=4)(params, batch)
        for _ in range(20):
            loss += loss
        return loss + sum(jnp.sum(x["w"]) for x in params), grads

    plan = jp.parallelize(AbstractMesh((2,), ("pipe",)))(step).plan(mlp([8] * 7), regression(8))
    assert len(plan._passes["trace"].ops) < 200


@pytest.mark.parametrize("has_loop", [True, False])
@pytest.mark.quick_cases(1)
def test_rolling_costs_no_memory_without_a_pipeline(has_loop, as_written):
    fn, _ = training(lm_loss, plain=not has_loop)
    params = jax.eval_shape(lambda: transformer(5, width=64))
    args = params, jax.eval_shape(SGD.init, params), tokens(8, 256)

    def plan():
        mesh, specs = AbstractMesh((2,), ("data",)), (None, None, P("data"))
        return jp.parallelize(mesh, in_specs=specs, hardware="h100")(fn).plan(*args)

    rolled = plan()
    assert rolled_lengths(rolled)[0]
    assert rolled.memory.total <= 1.02 * as_written(plan).memory.total


def test_a_refusal_names_the_users_op():
    def loss(params, batch):
        x = batch["x"]
        for layer in params:
            x = dense(layer, x - x.mean(0))
        return jnp.mean(x**2)

    with pytest.raises(jp.JaxpipeError, match="reduce_sum combines all rows, and its result goes"):
        planned(loss, True, mlp([8] * 7), regression(8))


def test_each_layers_cache_is_its_own():
    def decode(params, caches, x):
        new = []
        for layer, cache in zip(params, caches, strict=True):
            x = dense(layer, x + cache.mean(1))
            new.append(cache.at[:, 0].set(x))
        return x, new

    args = mlp([8] * 7), [normal(i, 8, 3, 8) for i in range(6)], normal(9, 8, 8)
    step = jp.parallelize(jp.make_mesh(pipe=2), microbatches=2, split_argnums=(1, 2))(decode)
    assert rolled_lengths(step.plan(*args))[0] == [5]
    for got, want in zip(
        *map(jax.tree.leaves, (step(*args), decode(*args[:1], *jax.device_put(args[1:])))),
        strict=True,
    ):
        np.testing.assert_allclose(got, want, atol=1e-5)


@FORMS
def test_the_last_of_equal_layers_spans_if_the_user_asks_for_it(plain):
    def loss(params, batch):
        x = 2 * batch["x"]
        for w in params:
            x = jnp.tanh(x @ w)
        return jnp.mean((x - batch["y"]) ** 2)

    params = [normal(i, 16, 16, scale=0.3) for i in range(7)]
    args = loss, plain, params, regression(16, 16, 16), jp.make_mesh(pipe=2)
    plan, _ = trains_alike(*args, span=True)
    assert rolled_lengths(plan)[0]
    heads = [chunk.weights for rank in plan.ranks for chunk in rank.chunks if chunk.spans]
    assert heads == [("6",)] * 2
