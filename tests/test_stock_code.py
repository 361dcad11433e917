"""Flax's fp8 layers, raw keys and checkify behave as they do under `jax.value_and_grad`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.linen.fp8_ops import fp32_max_grad
from helpers import assert_close, normal
from jax import lax
from jax.experimental import checkify
from jax.sharding import PartitionSpec as P

import jaxpipe as jp

STATE = "_overwrite_with_gradient"
LAYER = nn.Dense(8, dot_general_cls=nn.Fp8DirectDotGeneralOp)


def as_max_type(tree):
    return jax.tree.map(lambda x: lax.convert_element_type(x, fp32_max_grad), tree)


def fp8_layer(params, state, x):
    return jnp.tanh(LAYER.apply({"params": params, STATE: state}, x))


def two_layers(v, x):
    for params, state in zip(v["params"], v[STATE], strict=True):
        x = fp8_layer(params, state, jp.boundary(x) if params is v["params"][1] else x)
    return x.mean()


def one_layer_twice(v, x, convert=lambda state: state):
    state = convert(v[STATE][0])
    x = jp.boundary(fp8_layer(v["params"][0], state, x))
    return fp8_layer(v["params"][1], state, x).mean()


def scanned(v, x, convert=lambda state: state):
    stacks = jax.tree.map(lambda *xs: jnp.stack(xs), *zip(v["params"], v[STATE], strict=True))
    stacks = stacks[0], convert(stacks[1])
    return lax.scan(lambda x, layer: (fp8_layer(*layer, x), None), x, stacks)[0].mean()


def scanned_with_one_state(v, x):
    state = as_max_type(v[STATE][0])
    stacks = jax.tree.map(lambda *xs: jnp.stack(xs), *v["params"])
    return lax.scan(lambda x, params: (fp8_layer(params, state, x), None), x, stacks)[0].mean()


FP8_LOSSES = {
    "two layers": two_layers,
    "shared": one_layer_twice,
    "shared as the max type": lambda v, x: one_layer_twice(v, x, as_max_type),
    "scanned": scanned,
    "scanned as the max type": lambda v, x: scanned(v, x, as_max_type),
    "scanned with one state": scanned_with_one_state,
}


def fp8_variables():
    layers = [LAYER.init(jax.random.key(i), np.ones((1, 8), "float32")) for i in range(2)]
    return {name: [layer[name] for layer in layers] for name in ("params", STATE)}


def stock_gradient(loss_fn, variables, microbatches):
    each = [jax.jit(jax.grad(loss_fn))(variables, x) for x in microbatches]
    return {
        name: jax.tree.map(lambda *xs, f=combine: f(np.stack(xs), 0), *(g[name] for g in each))
        for name, combine in {"params": np.mean, STATE: np.max}.items()
    }


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", FP8_LOSSES)
def test_fp8_state_is_the_largest_of_the_microbatches(name):
    variables, x = fp8_variables(), normal(0, 8, 8) * np.arange(8, 0, -1, "float32")[:, None]
    want = stock_gradient(FP8_LOSSES[name], variables, np.split(x, 4))
    fn = jp.value_and_grad(FP8_LOSSES[name], microbatches=4)
    step = jp.parallelize(jp.make_mesh(pipe=2, data=2), in_specs=(None, P("data")))(fn)
    for got in jax.jit(fn)(variables, x)[1], step(variables, x)[1]:
        assert_close(got[STATE], want[STATE])
        assert_close(got["params"], want["params"])


def test_fp8_state_is_known_by_its_type_and_isnt_weighted_or_unscaled():
    def loss_fn(v, x):
        return two_layers({"params": v["params"], STATE: as_max_type(v["scales"])}, x)

    variables, x = fp8_variables(), normal(0, 4, 8)
    renamed = {"params": variables["params"], "scales": variables[STATE]}
    x[2:] = np.nan
    options = {"weight": lambda x: 3.0 * jnp.isfinite(x).all(), "loss_scale": 4.0}
    step = jp.parallelize(jp.make_mesh(pipe=2))(
        jp.value_and_grad(loss_fn, microbatches=2, **options)
    )
    want = stock_gradient(lambda v, x: 4 * two_layers(v, x), variables, [x[:2]])
    assert_close(step(renamed, x)[1]["scales"], want[STATE])
    assert_close(step(renamed, x * np.nan)[1]["scales"], variables[STATE])


RAW_KEY = np.array([7, 11], "uint32")


def draw(key):
    return jax.random.normal(key, (3,))


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("state", "use"),
    [
        ([RAW_KEY], lambda state, fold: draw(fold(state[0]))),
        ({"seed": RAW_KEY}, lambda state, fold: draw(fold(state["seed"]) * 1 + np.uint32([0, 1]))),
        ([np.stack([RAW_KEY, 2 * RAW_KEY])], lambda state, fold: draw(fold(state[0][1]))),
        (np.stack([RAW_KEY, 2 * RAW_KEY]), lambda state, fold: draw(fold(state[0]))),
        (
            [RAW_KEY],
            lambda state, fold: jax.jit(lambda k: draw(jax.random.split(k)[1]))(fold(state[0])),
        ),
        ([RAW_KEY], lambda s, fold: draw(jnp.array([fold(s[0])[0], fold(s[0])[1] + 1]))),
        # Only the first of each of these pairs is a key.
        ([RAW_KEY, RAW_KEY + 1], lambda state, fold: draw(fold(state[0])) + state[1].sum()),
        ([RAW_KEY, RAW_KEY + 1], lambda s, fold: draw(jax.random.fold_in(fold(s[0]), s[1][0]))),
    ],
)
def test_raw_keys_in_a_tree_are_folded_and_other_integers_are_not(state, use):
    def fn(state, x):
        return x[0] + use(state, lambda key: key)

    x = normal(0, 2, 3)
    want = [x[i] + use(state, lambda key, i=i: jax.random.fold_in(key, i)) for i in range(2)]
    loop = jp.microbatched(fn, microbatches=2, reduce="stack", rng_argnums=0)
    for run in loop, jp.parallelize(jp.make_mesh(pipe=1))(loop):
        assert_close(run(state, x), np.stack(want))


@pytest.mark.parametrize("in_a_list", [False, True])
def test_a_raw_key_of_another_generator(in_a_list):
    def fn(state, x):
        return draw(jax.random.wrap_key_data(state[0] if in_a_list else state, impl="rbg"))

    key = jax.random.key(0, impl="rbg")
    data = jax.random.key_data(key)
    loop = jp.microbatched(fn, microbatches=2, reduce="stack", rng_argnums=0)
    want = [draw(jax.random.fold_in(key, i)) for i in range(2)]
    assert_close(loop([data] if in_a_list else data, np.ones(2)), np.stack(want))


def test_a_counter_that_is_added_to_a_raw_key_is_refused():
    loop = jp.microbatched(lambda s, x: draw(s[0] + s[1]), microbatches=2, rng_argnums=0)
    with pytest.raises(jp.JaxpipeError, match="either could be the raw key"):
        loop([RAW_KEY, np.uint32([0, 5])], np.ones(2))


def lookup(params, ids):
    return jnp.mean(jp.boundary(params[0][ids]) @ params[1])


def checked_lookup(params, ids):
    checkify.check(jnp.all(ids < 8), "token out of range")
    return lookup(params, ids)


CHECKS = [(lookup, checkify.index_checks), (checked_lookup, checkify.user_checks)]
ARGS = [normal(0, 8, 4), normal(1, 4, 4)], np.array([1, 2, 99, 3])


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit])
@pytest.mark.parametrize(("loss_fn", "errors"), CHECKS)
def test_checkify_around_the_loop_is_refused(loss_fn, errors, wrap):
    fn = checkify.checkify(wrap(jp.value_and_grad(loss_fn, microbatches=2)), errors)
    for run in fn, jp.parallelize(jp.make_mesh(pipe=2))(fn):
        with pytest.raises(jp.JaxpipeError, match="checkify can't see into"):
            run(*ARGS)


@pytest.mark.parametrize(("loss_fn", "errors"), CHECKS)
def test_checkify_inside_the_loop_reports(loss_fn, errors):
    def with_error(params, ids):
        return checkify.checkify(loss_fn, errors)(params, ids)[::-1]

    fn = jp.value_and_grad(with_error, microbatches=2, has_aux=True)
    (_, error), _ = jp.parallelize(jp.make_mesh(pipe=2))(fn)(*ARGS)
    assert jax.jit(with_error)(*ARGS)[1].get() in error.get()


def test_checkify_of_what_follows_the_loop_reports():
    def fn(params, ids):
        loss, _ = jp.value_and_grad(lookup, microbatches=2)(params, ids)
        checkify.check(loss > 100, "the loss is small")
        return loss

    error, _ = jp.parallelize(jp.make_mesh(pipe=2))(checkify.checkify(fn))(*ARGS)
    assert "the loss is small" in error.get()


@pytest.mark.parametrize("given", [None, np.arange(1), np.int64(0)])
def test_argnums_are_read_as_jit_reads_them(given):
    options = {"donate_argnums": given, "static_argnums": None, "in_specs": P("data")}
    step = jp.parallelize(jp.make_mesh(data=2), **options)(lambda x: x + 1)
    [x] = step.place(np.ones(2, "float32"))
    np.testing.assert_array_equal(step(x), [2, 2])
    assert x.is_deleted() == (given is not None)
