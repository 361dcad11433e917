"""Numbers that a reordered sum, a narrow type or a stale program would change."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, check, check_gradient, collectives, normal
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxpipe as jp


def half(x):
    return x.astype("float16")


@jax.custom_jvp
def reversed_rows(x):
    return x[jnp.arange(len(x))[::-1]]


reversed_rows.defjvp(lambda x, t: (reversed_rows(*x), t[0][jnp.arange(len(t[0]))[::-1]]))

OF_A_WEIGHT = {
    "cast": lambda w: half(w)[:4],
    "gather": lambda w: half(w)[jnp.arange(4)],
    "dynamic_slice": lambda w: lax.dynamic_slice_in_dim(half(w), jnp.int32(2), 4),
    "cumsum": lambda w: jnp.cumsum(half(w) / 8, 0)[4:],
    "scan": lambda w: lax.map(lambda row: row / 2, half(w))[:4],
    "there and back": lambda w: half(w).astype("float32")[:4],
    "reduce_precision": lambda w: lax.reduce_precision(w, 5, 10)[:4],
    "custom_jvp": lambda w: reversed_rows(half(w))[:4],
    "checkpoint": lambda w: jax.checkpoint(lambda w: jnp.tanh(half(w)))(w)[:4],
    "product": lambda w: half(w)[:4] @ half(w)[4:] / 8,
}


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("name", OF_A_WEIGHT)
def test_a_gradient_that_is_summed_in_float32_isnt_narrowed_again(name):
    """One micro-batch's scaled gradient fits float16, and the sum of 32 doesn't."""

    def loss_fn(params, x):
        h = x + OF_A_WEIGHT[name](params["positions"]).astype("float32")
        return 0.125 * jp.boundary(h).sum() + (x @ params["w"]).mean()

    params = {"positions": np.ones((8, 4), "float32"), "w": np.ones((4, 4), "float32")}
    x = np.ones((32, 4, 4), "float32")
    fn = jp.value_and_grad(loss_fn, microbatches=32, loss_scale=2.0**15)
    _, grads = jp.parallelize(jp.make_mesh(pipe=2))(fn)(params, x)
    assert_close(grads, jax.grad(loss_fn)(params, x[:1]), rtol=2e-3)


OF_A_SUM = {
    "divided by zero": lambda x, zero: x.sum() / zero,
    "divided by a literal zero": lambda x, zero: x.sum() / 0.0,
    "times infinity": lambda x, zero: x.sum() * (1 / zero),
    "times a literal infinity": lambda x, zero: jnp.inf * x.sum(),
    "in a product": lambda x, zero: x[:, None].sum(0) @ (1 / zero)[None],
}


@pytest.mark.parametrize("in_a_loop", [False, True])
@pytest.mark.parametrize("name", OF_A_SUM)
def test_a_partial_sum_is_reduced_before_it_could_meet_an_infinity(name, in_a_loop):
    def capped(zero, x):
        return jnp.minimum(OF_A_SUM[name](x, zero) + (x * x).sum(), 10.0)

    fn = jp.microbatched(capped, microbatches=1, reduce="mean") if in_a_loop else capped
    step = jp.parallelize(jp.make_mesh(data=2), in_specs=(None, P("data")))(fn)
    assert step(np.float32(0), np.float32([3, 0])) == 10


@pytest.mark.parametrize("scale", [lambda total: total * 1e30, lambda total: total / 1e-30])
def test_terms_that_cancel_are_reduced_before_they_grow(scale):
    step = jp.parallelize(jp.make_mesh(data=2), in_specs=P("data"))
    fn = step(lambda x, y: scale(x.sum()) + y.sum())
    assert fn(np.float32([1e20, -1e20]), np.float32([1, 1])) == 2


@pytest.mark.parametrize("dtype", ["int4", "uint4", "float8_e4m3fn"])
def test_the_narrowest_types_are_reduced_like_any_other(dtype):
    loop = jp.microbatched(lambda _, x: (x, x), microbatches=3, reduce=("sum", "max"))
    total, largest = loop(None, jnp.array([6, 7, 3], dtype))
    assert (float(total[0]), float(largest[0])) == (16, 7)


@pytest.mark.parametrize("stacked", [False, True])
def test_a_scaled_gradient_is_still_reduced_only_after_the_loop(stacked):
    def layer(x, p):
        return jnp.tanh(x @ (p["a"] @ lax.stop_gradient(p["b"]))), None

    def loss_fn(params, x):
        first = layer(x, jax.tree.map(lambda w: w[0], params))
        return (lax.scan(layer, x, params) if stacked else first)[0].mean()

    args = {"a": normal(0, 2, 8, 1), "b": normal(1, 2, 1, 8)}, normal(2, 16, 8)
    step, _ = check_gradient(loss_fn, jp.make_mesh(data=2), *args, in_specs=(None, P("data")))
    assert not collectives(step, *args, in_loop=True)


@pytest.mark.parametrize("decorated", [False, True])
def test_weights_and_loss_scales_keep_all_their_digits_under_x64(decorated):
    def loss_fn(w, batch):
        return jnp.mean((batch["x"] @ w) ** 2, where=batch["mask"]), batch["n"][0]

    options = {"weight": lambda batch: batch["mask"].sum(), "loss_scale": 0.1, "reduce": "mean"}
    batch = {"x": np.arange(8.0).reshape(4, 2), "mask": np.arange(4) < 3, "n": np.arange(1, 5)}
    with jax.enable_x64():
        fn = jp.value_and_grad(loss_fn, microbatches=2, has_aux=True, **options)
        fn = jp.parallelize(jp.make_mesh(data=1))(fn) if decorated else fn
        (loss, mean), grad = fn(np.ones(2), batch)
        (want, _), want_grad = jax.value_and_grad(loss_fn, has_aux=True)(np.ones(2), batch)
        np.testing.assert_allclose([loss, mean, *grad], [want, 5 / 3, *want_grad], rtol=1e-14)


def test_whatever_makes_jit_trace_again_makes_a_step_do_so():
    factor, traces = jax.make_user_context(1.0), []

    def fn(key):
        traces.append(None)
        return factor.value * jax.random.gumbel(key, (4,))

    step, key = jp.parallelize(jp.make_mesh(data=1))(fn), jax.random.key(0)
    first = step(key)
    with factor(2.0):
        assert_close(step(key), 2 * first)
    jax.config.update("jax_high_dynamic_range_gumbel", True)
    try:
        assert_close(step(key), jax.random.gumbel(key, (4,), mode="high"))
    finally:
        jax.config.update("jax_high_dynamic_range_gumbel", False)
    with jax.named_scope("scope"), jax.set_mesh(jp.make_mesh(data=2)):
        step(key)
    assert len(traces) == 3


def test_a_setting_inside_the_step_holds():
    def fn(key, x):
        with jax.threefry_partitionable(False):
            old = jax.random.normal(key, x.shape)
        return x + old, x + jax.random.normal(key, x.shape)

    check(fn, jp.make_mesh(data=2), jax.random.key(0), normal(0, 4, 4), in_specs=(None, P("data")))


def test_a_step_keeps_only_its_recent_programs(monkeypatch):
    monkeypatch.setattr("jaxpipe.api.step._MOST_CALLS", 2)
    lengths = []
    step = jp.parallelize(jp.make_mesh(data=1))(lambda x: lengths.append(len(x)) or x)
    for length in 1, 2, 1, 3, 1, 2:
        step.plan(np.ones(length))
    assert lengths == [1, 2, 3, 2]
