"""Dimensions that their axes don't divide run split, and nothing of their padding shows."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    MEGATRON,
    check,
    check_training,
    lm_loss,
    normal,
    stacked,
    tokens,
    transformer,
)
from jax import lax
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

import jaxpipe as jp

pytestmark = pytest.mark.timeout(180)


def abstract_mesh(**sizes):
    types = (AxisType.Auto,) * len(sizes)
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), axis_types=types)


def training(optimizer, microbatches=None, loss_fn=lm_loss):
    def step(params, state, batch):
        if microbatches:
            loss, grads = jp.value_and_grad(loss_fn, microbatches=microbatches)(params, batch)
        else:
            loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    return step


ADAM = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(1e-2, eps=1e-2))

FORMS = {
    "no loop": ({"data": 2, "model": 2}, None, {"zero_axis": "data"}),
    "pipeline": ({"pipe": 2, "model": 2}, 2, {"span": False}),
    "spanning": ({"pipe": 2, "model": 2}, 2, {"span": True}),
    "plain step": ({"pipe": 2, "model": 2}, None, {"microbatches": 2, "span": False}),
}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("form", "tied"),
    [
        pytest.param(form, tied, marks=[] if tied == (i % 2 == 0) else pytest.mark.slow)
        for i, form in enumerate(FORMS)
        for tied in (True, False)
    ],
)
def test_training_with_an_odd_vocabulary(form, tied):
    sizes, microbatches, options = FORMS[form]
    params = stacked(transformer(2, vocabulary=13, tied=tied))
    specs = jp.rules({"embed$": P("model"), **({} if tied else {"head$": P(None, "model")})})
    rows = P("data") if "data" in sizes else None
    _, (params, *_) = check_training(
        training(ADAM, microbatches),
        jp.make_mesh(**sizes),
        (params, ADAM.init(params)),
        tokens(4, vocabulary=13),
        steps=2,
        in_specs=(specs, None, rows),
        **options,
    )
    assert params["embed"].sharding.shard_shape((13, 8))[1] <= 4


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("form", FORMS)
def test_an_odd_vocabulary_costs_what_an_even_one_does(form):
    sizes, microbatches, options = FORMS[form]

    def plan(vocabulary):
        params = jax.eval_shape(lambda: transformer(2, 64, vocabulary=vocabulary, tied=True))
        specs = MEGATRON, None, P("data") if "data" in sizes else None
        step = jp.parallelize(abstract_mesh(**sizes), in_specs=specs, hardware="h100", **options)
        state, batch = jax.eval_shape(ADAM.init, params), tokens(8, 512)
        return step(training(ADAM, microbatches)).plan(params, state, batch)

    def sent(plan):
        return sum(c.sent for c in plan.collectives if "model" in c.axes)

    odd, even, part = plan(4099), plan(4100), 2050 * 64 * 4
    assert sent(odd) <= sent(even) + 1.01 * part  # Half a part to the model, and half of one back.
    assert odd.seconds <= 1.1 * even.seconds


KEY = jax.random.key(0)
IDS = np.array([0, 10, -1, 11, 12, -20, 5])

ALONG = {
    "reductions": lambda x: (x.sum(0), (x + 1).mean(), (x - 9).max(0), (x + 9).min(0), x.prod(0)),
    "logic": lambda x: ((x > -9).all(0), (x > 9).any(0), (x == 0).sum()),
    "nan in the gap": lambda x: jnp.log(x * x).T @ (x / x),
    "softmax": lambda x: jax.grad(lambda x: jax.nn.log_softmax(x, 0)[IDS[:3]].sum())(x),
    "lookups": lambda x: tuple(x.at[IDS].get(mode=mode, fill_value=7) for mode in ("clip", "fill")),
    "scatters": lambda x: (x.at[IDS].add(1.0), x.at[IDS].max(0.5, mode="clip")),
    "rows of a scatter": lambda x: jnp.zeros((3, 4)).at[(x[:, 0] > 0) * 1].add(x + 1),
    "positions": lambda x: x * jnp.arange(11)[:, None] + jax.random.normal(KEY, x.shape),
    "dropout": lambda x: x.T * jax.random.bernoulli(KEY, 0.5, x.T.shape),
    "keys": lambda x: jax.vmap(jax.random.permutation)(jax.random.split(KEY, 11), x),
    "needs it whole": lambda x: (jnp.sort(x, 0), jnp.cumsum(x, 0), x[::-1], x.reshape(-1)),
    "two dimensions": lambda x: jax.nn.softmax(jnp.tril(x @ x.T)) @ x,
    "scan over it": lambda x: lax.scan(lambda c, row: (c + row, c * row), jnp.ones(4), x),
    "scan beside it": lambda x: lax.scan(lambda c, y: (c + y + 1, c.sum()), x[:, 0], x.T),
    "while": lambda x: lax.while_loop(lambda y: jnp.abs(y).sum() < 200, lambda y: y + 1, x),
    "cond": lambda x: lax.cond((x + 9).min() > 0, lambda: jnp.exp(x), lambda: x).sum(0),
}


@pytest.mark.parametrize("name", ALONG)
def test_an_op_along_a_padded_dimension(name):
    check(ALONG[name], jp.make_mesh(model=4), normal(0, 11, 4), in_specs=(P("model"),))


@pytest.mark.parametrize("length", [32, 35])
def test_argmax_gathers_nothing(length):
    x = -np.abs(normal(0, length, 3))
    x[[9, 20], 0], x[[17, 30], 1] = -1e-9, np.nan
    mesh, fn = jp.make_mesh(model=4), lambda x: (x.argmax(0), (-x).argmin(0))
    step, _ = check(fn, mesh, x, in_specs=(P("model"),))
    assert {each.kind for each in step.plan(x).collectives} <= {"pmax", "pmin"}


def test_where_uneven_leaves_are_stored():
    mesh, specs = jp.make_mesh(data=2, model=2), (P("model"), P("model"), P("model", "data"))
    args = normal(0, 7, 4), normal(1, 7), normal(2, 7, 8)
    fn = lambda *xs: tuple(2 * x for x in xs)  # noqa: E731
    step, got = check(fn, mesh, *args, in_specs=specs, out_specs=specs)
    for arrays in got, step.place(*args):
        assert [x.sharding.shard_shape(x.shape) for x in arrays] == [(7, 2), (7,), (7, 2)]


def test_a_constraint_splits_what_it_doesnt_divide():
    def fn(x, w):
        return jax.nn.logsumexp(jp.shard(x @ w, P(None, "model")), 1)

    args = normal(0, 2, 4), normal(1, 4, 7)
    step, _ = check(fn, jp.make_mesh(model=4), *args)
    assert "pmax" in {each.kind for each in step.plan(*args).collectives}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("plain", "shards", "rows"), [(False, 2, 6), (True, 4, 10)])
def test_rows_that_the_data_axis_doesnt_divide(plain, shards, rows):
    params, optimizer, batch = transformer(2), optax.sgd(0.1), tokens(rows)
    options = {"in_specs": (None, None, P("data")), "microbatches": 2 if plain else None}
    fn, state = training(optimizer, None if plain else 2), (params, optimizer.init(params))
    step, _ = check_training(
        fn, jp.make_mesh(pipe=2, data=shards), state, batch, steps=1, **options
    )
    assert any("data" in each.axes for each in step.plan(*state, batch).collectives)


@pytest.mark.parametrize("prepare", [lambda x: x, lambda x: 2 * x[1:]])
def test_uneven_rows_of_a_time_major_batch_run_split(prepare):
    def loss_fn(w, x):
        return jnp.mean(jnp.tanh(prepare(x) @ w) ** 2)

    args, mesh = (normal(0, 8, 8), normal(1, 5, 12, 8)), jp.make_mesh(data=4)
    step, _ = check(
        jax.value_and_grad(loss_fn), mesh, *args, microbatches=2, in_specs=(None, P(None, "data"))
    )
    assert re.search(r",2,8\]\S* = tanh", str(step.plan(*args).program(after="partition")))


def test_the_ranks_must_divide_what_names_them():
    step = jp.parallelize(jp.make_mesh(pipe=2), in_specs=P("pipe"))(jnp.sin)
    with pytest.raises(jp.JaxpipeError, match="leave 'pipe' out"):
        step(np.ones(3))


@pytest.mark.filterwarnings("ignore:About .* of the step is lost")  # The layers aren't split.
def test_the_cut_prices_a_padded_head_as_split():
    def layers_of_rank_0(vocabulary):
        params = jax.eval_shape(lambda: stacked(transformer(8, 512, vocabulary=vocabulary)))
        specs = jp.rules({"embed": P("model"), "head": P(None, "model")}), None
        mesh, fn = abstract_mesh(pipe=2, model=8), jp.value_and_grad(lm_loss, microbatches=8)
        step = jp.parallelize(mesh, in_specs=specs, hardware="h100", span=False)(fn)
        return step.plan(params, tokens(64, 512)).ranks[0].chunks[0].layers

    assert layers_of_rank_0(16383) == layers_of_rank_0(16384)
