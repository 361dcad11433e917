"""Sharding in types, on the Explicit meshes that `jax.make_mesh` makes, and ambient meshes."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, check, flax_nnx, normal
from jax import lax
from jax.sharding import AxisType, auto_axes, explicit_axes, reshard
from jax.sharding import PartitionSpec as P

import jaxpipe as jp

AXES = "pipe", "data", "model"
ROWS, BOTH = P("data"), P("data", "model")


def dense(x, w):
    return jnp.dot(x, w, out_sharding=BOTH)


def unreduced(x, w):
    terms = jnp.dot(x, reshard(w, P("model")), out_sharding=P("data", unreduced={"model"}))
    return reshard(terms + terms, BOTH)


def reduced(x, w):
    return dense(reshard(x, ROWS), reshard(w, P(None, "model", reduced={"data"})))


def manual(x, w):
    return jax.shard_map(jnp.dot, in_specs=(ROWS, P(None, "model")), out_specs=BOTH)(
        reshard(x, ROWS), w
    )


def counted(x, w):
    _, n = lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] + 1), (0, jnp.zeros(())))
    return lax.cond(n > 1, lambda n: dense(x, w) + n, lambda n: x, jnp.ones(()))


LAYERS = {
    "out_sharding": dense,
    "auto_axes": lambda x, w: auto_axes(
        lambda x, w: jnp.take(x @ w, np.arange(8)[::-1], 1), out_sharding=BOTH
    )(x, w),
    "custom_jvp in auto_axes": lambda x, w: auto_axes(
        lambda x, w: jax.nn.relu(x @ w), out_sharding=BOTH
    )(x, w),
    "some auto_axes": lambda x, w: auto_axes(
        lambda x, w: jax.nn.relu(x @ w), axes="model", out_sharding=BOTH
    )(x, w),
    "custom_jvp": lambda x, w: jax.nn.softplus(dense(x, w)),
    "unreduced": unreduced,
    "reduced": reduced,
    "shard_map": manual,
    "scalars in control flow": counted,
    "zeros": lambda x, w: dense(x, w) + jnp.zeros(x.shape, out_sharding=BOTH) + jnp.ones_like(x),
    "scan": lambda x, w: lax.scan(jax.checkpoint(lambda x, _: (dense(x, w), None)), x, length=2)[0],
}


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("name", LAYERS)
def test_an_explicit_step_decorated_or_not(name):
    def loss_fn(params, x):
        for i, w in enumerate(params):
            x = jnp.tanh(LAYERS[name](jp.boundary(x) if i else reshard(x, BOTH), w))
        return (x**2).mean(), {"rows": x, "largest": x.max(0), "each": x.sum(1)}

    reduce = {"rows": "concat", "largest": "max", "each": "stack"}
    fn = jp.value_and_grad(loss_fn, microbatches=2, has_aux=True, reduce=reduce)
    with jax.set_mesh(mesh := jax.make_mesh((2, 2, 2), AXES)):
        params = jax.device_put([normal(i, 8, 8, scale=0.4) for i in range(2)], P(None, "model"))
        x = jax.device_put(normal(2, 8, 8), ROWS)
        (loss, aux), grads = jp.gather(
            jax.jit(jax.value_and_grad(loss_fn, has_aux=True))(params, x)
        )
        want = (loss, aux | {"each": aux["each"].reshape(2, 4)}), grads
        assert_close(jax.jit(fn)(params, x), want)
        assert_close(jp.parallelize(mesh)(fn)(params, x), want)


def test_explicit_axes_on_an_auto_mesh():
    def loss_fn(params, x):
        layer = explicit_axes(
            lambda x, w: jax.nn.relu(dense(x, w)), in_sharding=(ROWS, P(None, "model"))
        )
        return layer(jp.boundary(layer(x, params[0])), params[1]).mean()

    args = [normal(0, 8, 8), normal(1, 8, 8)], normal(2, 8, 8)
    with jax.set_mesh(mesh := jax.make_mesh((2, 2, 2), AXES, (AxisType.Auto,) * 3)):
        want = jax.jit(jax.value_and_grad(loss_fn))(*args)
        assert_close(jp.parallelize(mesh)(jp.value_and_grad(loss_fn, microbatches=2))(*args), want)


def test_the_undecorated_loop_inside_a_shard_map():
    def loss_fn(w, x):
        return jnp.tanh(x @ w).mean()

    @jax.shard_map(mesh=jp.make_mesh(data=2), in_specs=(P(), ROWS), out_specs=P())
    def fn(w, x):
        loss, grad = jp.value_and_grad(loss_fn, microbatches=2)(w, x)
        return lax.pmean(loss, "data"), grad / 2

    args = normal(0, 4, 4), normal(1, 8, 4)
    assert_close(jax.jit(fn)(*args), jax.value_and_grad(loss_fn)(*args))


@pytest.mark.parametrize(
    "make", [jnp.zeros, jnp.ones, lambda shape: jnp.asarray(1.0), lambda shape: jnp.float16(2)]
)
def test_a_scalar_that_was_made_under_the_mesh(make):
    def fn(x):
        total = lax.cond(x[0, 0] > 0, lambda t: t + x.mean().astype(t.dtype), lambda t: t, make(()))
        return total, lax.while_loop(lambda t: t < 3, lambda t: t + 1, make(())), make(())

    check(fn, jp.make_mesh(data=2), np.ones((4, 4), "float32"), in_specs=(ROWS,))


def test_an_unreduced_argument_is_refused():
    with jax.set_mesh(mesh := jax.make_mesh((2,), ("model",))):
        x, w = jax.device_put((normal(0, 4, 4), normal(1, 4, 4)), (P(None, "model"), P("model")))
        terms = jax.jit(lambda: jnp.dot(x, w, out_sharding=P(unreduced={"model"})))()
        with pytest.raises(jp.JaxpipeError, match=r"terms .*unreduced"):
            jp.parallelize(mesh)(lambda terms: terms + terms)(terms)


def test_a_shard_map_takes_its_specs_from_the_types_of_the_arguments():
    fn = jax.shard_map(lambda x: x - x.mean(), out_specs=ROWS)
    with jax.set_mesh(mesh := jax.make_mesh((2,), ("data",))):
        x = normal(0, 4, 4)
        got = jp.parallelize(mesh)(fn)(jax.device_put(x, ROWS))
    assert_close(got, np.concatenate([part - part.mean() for part in np.split(x, 2)]))


@pytest.mark.parametrize("in_specs", [None, (ROWS,)])
def test_a_step_sees_the_types_that_jit_would(in_specs):
    def fn(x):
        spec = jax.typeof(x).sharding.spec
        return jax.shard_map(lambda x: x.sum(keepdims=True), in_specs=spec, out_specs=spec)(x)

    with jax.set_mesh(mesh := jax.make_mesh((2, 2), ("pipe", "data"))), warnings.catch_warnings():
        warnings.simplefilter("ignore", jp.JaxpipeWarning)
        step, x = jp.parallelize(mesh, in_specs=in_specs)(fn), np.arange(8, dtype="float32")
        for given in x, jax.device_put(x, ROWS), jax.device_put(x, P(("pipe", "data"))), x:
            assert_close(step(given), jax.jit(fn)(given))


@pytest.mark.parametrize("weight", [None, lambda x: 1.0])
def test_weights_with_reduced_axes(weight):
    def loss_fn(w, x):
        return jnp.tanh(x @ w).mean()

    def fn(w, x):
        w = reshard(w, P(reduced={"data"}))
        loss, grad = jp.value_and_grad(loss_fn, microbatches=2, weight=weight)(w, x)
        return loss, reshard(grad, P())

    w, x = normal(0, 4, 4), normal(1, 8, 4)
    want = jax.value_and_grad(loss_fn)(w, x)
    with jax.set_mesh(mesh := jax.make_mesh((2,), ("data",))):
        for run in jax.jit(fn), jp.parallelize(mesh)(fn):
            assert_close(run(w, jax.device_put(x, ROWS)), want)


def test_a_shard_map_that_leaves_a_sum_unreduced_is_refused():
    @jax.shard_map(in_specs=ROWS, out_specs=P(unreduced={"data"}))
    def terms(x):
        return lax.pcast(x.sum(), "data", to="unreduced")

    with jax.set_mesh(mesh := jax.make_mesh((2, 2), ("pipe", "data"))):
        step = jp.parallelize(mesh)(lambda x: reshard(terms(x), P()))
        with pytest.raises(jp.JaxpipeError, match="shard_map has reduced or unreduced axes"):
            step(jax.device_put(np.ones(4, "float32"), ROWS))


def linear(names, **metadata):
    nnx = flax_nnx()
    init = nnx.with_partitioning(nnx.initializers.lecun_normal(), names, **metadata)
    return (nnx.Linear(8, 8, kernel_init=init, rngs=nnx.Rngs(0)),)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("make", "ambient_rules"),
    [
        (lambda: linear((None, "model")), ()),
        (lambda: linear(("embed", "mlp"), sharding_rules=(("embed", None), ("mlp", "model"))), ()),
        (lambda: linear(("embed", "mlp")), (("embed", None), ("mlp", "model"))),
    ],
)
def test_init_builds_a_partitioned_nnx_model(make, ambient_rules, axis_type):
    mesh, x = jax.make_mesh((4,), ("model",), (axis_type,)), normal(0, 8, 8)
    step = jp.parallelize(mesh)(lambda model, x: model(x))
    with jax.set_mesh(mesh), flax_nnx().logical_axis_rules(ambient_rules):
        [model], [want] = step.init(make, x), jax.jit(make)()
        assert model.kernel.get_value().sharding.spec == P(None, "model")
        assert_close(step(model, x), x @ np.asarray(want.kernel.get_value()))
