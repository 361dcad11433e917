"""Without `parallelize`, the loop is plain gradient accumulation: the reference for the rest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, dense, mlp, mlp_loss, normal, regression

import jaxpipe as jp

PARAMS, BATCH = mlp([8] * 3), regression(8)


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit])
@pytest.mark.parametrize("microbatches", [1, 2, 8])
def test_it_is_jax_value_and_grad(microbatches, wrap):
    got = wrap(jp.value_and_grad(mlp_loss, microbatches=microbatches))(PARAMS, BATCH)
    assert_close(got, jax.value_and_grad(mlp_loss)(PARAMS, BATCH))


def test_only_the_named_arguments_are_split():
    def loss_fn(params, table, x, mode, y, *, scale):
        assert (table.shape, len(x), len(y), mode) == ((8, 8), 2, 2, "train")
        return scale * mlp_loss(params, {"x": x @ table, "y": y})

    table = normal(0, 8, 8)
    fn = jp.value_and_grad(loss_fn, microbatches=4, split_argnums=(2, -1))
    want = jax.value_and_grad(lambda p: 3 * mlp_loss(p, BATCH | {"x": BATCH["x"] @ table}))(PARAMS)
    assert_close(fn(PARAMS, table, BATCH["x"], "train", BATCH["y"], scale=3), want)


def test_reductions():
    x = np.float32([[1, 8], [3, 2], [7, 4], [5, 6]])
    parts = x.reshape(2, 2, 2)
    want = {
        "stack": parts,
        "concat": x,
        "mean": parts.mean(0),
        "sum": parts.sum(0),
        "max": parts.max(0),
        "min": parts.min(0),
        "last": parts[1],
    }
    reduce = {name: name for name in want}
    fn = jp.microbatched(lambda _, x: dict.fromkeys(want, x), microbatches=2, reduce=reduce)
    assert_close(fn(None, x), want)


def test_counts_are_summed_exactly_and_averaged_as_floats():
    fn = jp.microbatched(lambda _, x: (x[0] > 0, x[0]), microbatches=4, reduce=("sum", "mean"))
    count, mean = fn(None, np.int8([100, 100, 0, 1]))
    assert (count, mean) == (3, 50.25)


def test_a_weighted_mean_ignores_even_a_nan_of_weight_zero():
    fn = jp.microbatched(
        lambda _, x: x[0, 0], microbatches=3, reduce="mean", weight=lambda x: x[0, 1]
    )
    assert fn(None, np.float32([[2, 1], [np.nan, 0], [6, 3]])) == 5


@pytest.mark.parametrize("key", [jax.random.key(3), jax.random.PRNGKey(3)])
def test_keys_are_folded_with_the_microbatchs_index(key):
    fn = jp.microbatched(lambda key, _: jax.random.normal(key), microbatches=3, rng_argnums=0)
    want = [jax.random.normal(jax.random.fold_in(key, i)) for i in range(3)]
    np.testing.assert_allclose(fn(key, np.zeros(3)), want, rtol=1e-6)


def test_keys_of_any_shape_are_folded_and_other_leaves_are_not():
    keys = jax.random.split(jax.random.key(0), (2, 3))
    fn = jp.microbatched(lambda state, _: state, microbatches=2, rng_argnums=0, reduce="last")
    got = fn({"keys": keys, "count": np.uint32([1, 2])}, np.zeros(2))
    assert got["keys"][1, 2] == jax.random.fold_in(keys[1, 2], 1)
    assert got["count"].tolist() == [1, 2]


def test_a_draw_that_is_the_same_in_every_microbatch_gets_a_warning():
    def loss_fn(params, x, key):
        def layer(x, _):
            return dense(params[0], x) * jax.random.bernoulli(key, 0.5, x.shape), None

        return jax.lax.scan(layer, x, length=2)[0].sum()

    args = PARAMS, BATCH["x"], jax.random.key(0)
    with pytest.warns(jp.JaxpipeWarning, match=r"(?s)rng_argnums.*test_microbatch.py"):
        jax.eval_shape(jp.value_and_grad(loss_fn, microbatches=2), *args)
    jax.eval_shape(jp.value_and_grad(loss_fn, microbatches=2, rng_argnums=2), *args)


def test_a_raw_key_that_only_an_inner_loop_uses_differs_between_microbatches():
    def draw(_, x, rngs):
        return x + jax.random.normal(rngs["noise"], x.shape)

    options = {"microbatches": 2, "rng_argnums": 2, "reduce": "concat"}
    nested = jp.microbatched(jp.microbatched(draw, **options), **options)
    drawn = nested(None, jnp.zeros(4), {"noise": jax.random.PRNGKey(0)})
    assert len(np.unique(drawn)) == 4


def test_it_composes_with_grad_and_vmap():
    looped = jp.microbatched(mlp_loss, microbatches=2, reduce="mean")
    assert_close(jax.grad(looped)(PARAMS, BATCH), jax.grad(mlp_loss)(PARAMS, BATCH))
    batches = jax.tree.map(lambda x: jnp.stack([x, -x]), BATCH)
    got = jax.vmap(jp.value_and_grad(mlp_loss, microbatches=2), (None, 0))(PARAMS, batches)
    assert_close(got, jax.vmap(jax.value_and_grad(mlp_loss), (None, 0))(PARAMS, batches))


def test_marks_and_pins_are_the_identity():
    tree = {"x": jnp.arange(3.0), "name": "a", "nothing": None}
    assert jp.boundary(tree)["name"] == "a"
    gradient = jax.vmap(jax.grad(lambda x: (jp.shard(jp.boundary(x), jax.P("data")) ** 2).sum()))
    np.testing.assert_array_equal(gradient(BATCH["x"]), 2 * BATCH["x"])
