"""Ops that hold a jaxpr of their own, and the context managers that annotate ops for XLA."""

import inspect

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close, check, check_gradient, normal
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental import xla_metadata
from jax.experimental.compute_on import compute_on
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import PartitionSpec as P

import jaxpipe as jp

ARGS = [normal(0, 8, 8, scale=0.4), normal(1, 8, 8, scale=0.4)], normal(2, 16, 8)
SPECS = None, P("data")


def as_tanh(kernel):
    """A kernel has no derivative of its own."""
    fn = jax.custom_vjp(kernel)
    fn.defvjp(lambda x: (kernel(x), x), lambda x, g: (g * (1 - kernel(x) ** 2),))
    return fn


def loss_with(activation):
    return lambda params, x: activation(jp.boundary(activation(x @ params[0])) @ params[1]).mean()


def pallas_tanh(x):
    def kernel(x_ref, y_ref):
        y_ref[...] = jnp.tanh(x_ref[...])

    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pl.pallas_call(kernel, like, interpret=True)(x)


@custom_partitioning
def partitioned_tanh(x):
    return jnp.tanh(x)


partitioned_tanh.def_partition(
    partition=lambda mesh, args, result: (mesh, jnp.tanh, result.sharding, (args[0].sharding,)),
    sharding_rule="a b -> a b",
)


def test_custom_partitioning_beside_a_bare_spec():
    def activation(x):
        return as_tanh(lambda x: partitioned_tanh(x))(lax.with_sharding_constraint(x, P("data")))

    step = jp.parallelize(jp.make_mesh(pipe=2, data=2))(
        jp.value_and_grad(loss_with(activation), microbatches=2)
    )
    assert_close(step(*ARGS), jax.value_and_grad(loss_with(jnp.tanh))(*ARGS))


def test_an_interpreted_pallas_call():
    mesh, loss_fn = jp.make_mesh(pipe=2, data=2), loss_with(as_tanh(pallas_tanh))
    with pytest.warns(jp.JaxpipeWarning, match="pallas_call has no sharding rule"):
        check_gradient(loss_fn, mesh, *ARGS, in_specs=SPECS)
    check(pallas_tanh, jp.make_mesh(data=1), ARGS[1])


def test_an_interpreted_pallas_call_in_a_shard_map():
    kernel = jax.shard_map(pallas_tanh, in_specs=P("data"), out_specs=P("data"), check_vma=False)
    step = jp.parallelize(jp.make_mesh(pipe=2, data=2))(
        jp.value_and_grad(loss_with(as_tanh(lambda x: kernel(x))), microbatches=2)
    )
    assert_close(step(*ARGS), jax.value_and_grad(loss_with(jnp.tanh))(*ARGS))


def test_an_opaque_op_beside_a_bare_spec_is_refused_by_name():
    step = jp.parallelize(jp.make_mesh(data=2))(
        lambda x: pallas_tanh(lax.with_sharding_constraint(x, P("data")))
    )
    with pytest.raises(jp.JaxpipeError, match="pallas_call can't run in a step that needs"):
        step(ARGS[1])


def test_a_mesh_inside_an_opaque_op_is_refused_by_name():
    rows = jax.NamedSharding(mesh := jp.make_mesh(data=2), P("data"))

    def solve(x):
        return lax.custom_linear_solve(
            lambda x: x, x, lambda _, b: lax.with_sharding_constraint(b, rows)
        )

    with pytest.raises(jp.JaxpipeError, match="sharding_constraint inside custom_linear_solve"):
        jp.parallelize(mesh)(solve)(ARGS[1])


def test_a_composite():
    activation = as_tanh(lambda x: lax.composite(jnp.tanh, name="my.tanh")(x))
    mesh = jp.make_mesh(pipe=2, data=2)
    with pytest.warns(jp.JaxpipeWarning, match="composite has no sharding rule"):
        step, _ = check_gradient(loss_with(activation), mesh, *ARGS, in_specs=SPECS)
    assert "my.tanh" in step.lower(*ARGS).as_text()


def in_a_context(x):
    with xla_metadata.set_xla_metadata(my_label="here"):
        return jnp.tanh(x)


def on_the_host(x):
    if "out_memory_spaces" in inspect.signature(compute_on).parameters:
        spaces = {"out_memory_spaces": jax.memory.Space.Device}
        return compute_on(compute_type="device_host", **spaces)(jnp.tanh)(x)
    return compute_on("device_host")(jax.jit(jnp.tanh))(x)


ANNOTATED = {
    "context": (in_a_context, 'my_label = "here"'),
    "value": (lambda x: xla_metadata.set_xla_metadata(jnp.tanh(x), my_label="here"), "my_label"),
    "compute_on": (on_the_host, '_xla_compute_type = "host"'),
}
if hasattr(xla_metadata, "xla_metadata_call"):
    ANNOTATED["call"] = xla_metadata.xla_metadata_call(my_label="here")(jnp.tanh), "my_label"


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", ANNOTATED)
def test_annotations_reach_xla_from_the_loss_and_from_the_optimizer(name):
    annotated, attribute = ANNOTATED[name]

    def in_the_optimizer(params, x):
        _, grads = jp.value_and_grad(loss_with(jnp.tanh), microbatches=2)(params, x)
        return [jnp.tanh(grads[0]), annotated(grads[1])]

    for fn in jp.value_and_grad(loss_with(annotated), microbatches=2), in_the_optimizer:
        step, _ = check(fn, jp.make_mesh(pipe=2, data=2), *ARGS, in_specs=SPECS)
        assert attribute in step.lower(*ARGS).as_text()
