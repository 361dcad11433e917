"""FSDP, ZeRO over several axes, and reshards that are made once in place of in a loop."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import bytes_per_device, check, check_training, normal
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import jaxpipe as jp

ADAM = optax.adam(0.01)
MEGATRON = jp.rules({"up$": P(None, None, "model"), "down$": P(None, "model")})


def stack_loss(params, x, dtype="float32"):
    def layer(x, p):
        p = jax.tree.map(lambda w: w.astype(dtype), p)
        return x + jnp.tanh(x @ p["up"]) @ p["down"], None

    return jnp.mean(jax.lax.scan(layer, x.astype(dtype), params)[0].astype("float32") ** 2)


def stack(layers=4, width=8):
    up, down = normal(0, layers, width, 2 * width), normal(1, layers, 2 * width, width)
    return {"up": up / width, "down": down / width}


def train(grad):
    def step(params, state, x):
        loss, grads = grad(params, x)
        updates, state = ADAM.update(grads, state)
        return optax.apply_updates(params, updates), state, loss

    return step


def plan_of(sizes, params, loss=stack_loss, plain=False, rows=32, **options):
    grad = jax.value_and_grad(loss) if plain else jp.value_and_grad(loss, microbatches=4)
    options = {"in_specs": (P(), None, P("data")), "microbatches": 4 if plain else None} | options
    mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes))
    x = jax.ShapeDtypeStruct((rows, params["up"].shape[1]), "float32")
    step = jp.parallelize(mesh, donate_argnums=(0, 1), **options)(train(grad))
    return step.plan(params, jax.eval_shape(ADAM.init, params), x)


def in_jobs(plan):
    return {each.kind for each in plan.collectives if each.phase not in ("step", "hand-off")}


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"pipe": 2, "data": 4}, {"fsdp_axis": "data", "cut": [3, 1]}),
        ({"pipe": 2, "data": 2, "model": 2}, {"fsdp_axis": "data", "fsdp_gather": "job"}),
        ({"data": 2, "model": 4}, {"fsdp_axis": ("model", "data"), "microbatches": None}),
    ],
)
def test_fsdp_splits_all_state_and_changes_no_result(sizes, options):
    specs = MEGATRON if sizes.get("model") == 2 else P(), None, P("data")
    params, options = stack(), {"microbatches": 2, "in_specs": specs} | options
    fn, state = train(jax.value_and_grad(stack_loss)), (params, ADAM.init(params))
    step, got = check_training(fn, jp.make_mesh(**sizes), state, normal(2, 8, 8), **options)
    whole = sum(leaf.nbytes for leaf in jax.tree.leaves(state))
    parts = 4 if "cut" in options else 8  # So small a stack isn't split over ranks if cut unevenly.
    assert max(bytes_per_device(got[:2]).values()) <= whole / parts + 4
    assert sum(map(len, step._known.values())) == 1


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("remat", [False, True])
def test_weights_are_gathered_once_in_the_type_of_their_products(plain, remat):
    def loss(params, x):
        return stack_loss(params, x, "bfloat16")

    plan = plan_of({"pipe": 2, "data": 4}, stack(), loss, plain, fsdp_axis="data", remat=remat)
    gathers = [each for each in plan.collectives if each.kind == "all_gather"]
    assert not in_jobs(plan) and {each.dtype for each in gathers} == {"bfloat16"}
    assert sum(each.sent for each in gathers) == 2 * 8 * 16 * 2 * 2 * 3 / 4


def test_a_scan_that_casts_its_layers_stashes_no_weight_and_reduces_once():
    def loss(params, x):
        return stack_loss(params, x, "bfloat16")

    params, specs = stack(width=32), (P(), P("data"))
    fn, mesh = jp.value_and_grad(loss, microbatches=2), jp.make_mesh(pipe=2, data=2)
    step, _ = check(fn, mesh, params, normal(2, 4, 32), in_specs=specs, rtol=0.03)
    plan = step.plan(params, normal(2, 4, 32))
    assert not in_jobs(plan) and plan.memory.stash < params["up"][0].size * 2


def test_zero_takes_several_axes():
    def state(axes):
        return plan_of({"data": 2, "more": 4}, stack(), zero_axis=axes, in_specs=specs).memory.state

    specs, weights = (P(), None, P(("data", "more"))), 2 * 4 * 8 * 16 * 4
    assert state(("data", "more")) == weights + 2 * weights / 8 + 4
    assert state("more") == weights + 2 * weights / 4 + 4


@pytest.mark.parametrize("plain", [False, True])
def test_zero_gathers_an_unevenly_cut_stack_once(plain):
    assert not in_jobs(
        plan_of({"pipe": 2, "data": 4}, stack(), plain=plain, zero_axis="data", cut=[3, 1])
    )


@pytest.mark.parametrize(
    "asked", [{"fsdp_axis": "data"}, {"in_specs": (P(None, "data"), None, P("data"))}]
)
def test_auto_gathers_once_only_if_that_fits(asked):
    def plan(memory, gather="auto"):
        hardware = dataclasses.replace(jp.Hardware.named("h100"), memory=memory, workspace_memory=0)
        return plan_of(sizes, params, hardware=hardware, fsdp_gather=gather, **asked)

    sizes, params = {"pipe": 2, "data": 8}, jax.eval_shape(lambda: stack(16, 64))
    step, job = plan(1e9, "step"), plan(1e9, "job")
    assert not in_jobs(step) and in_jobs(job) == {"all_gather", "reduce_scatter"}
    assert job.memory.total < 0.7 * step.memory.total and step.seconds < job.seconds
    assert plan(2 * step.memory.total).sent == step.sent
    assert plan(0.9 * step.memory.total).sent == job.sent


def recurrent(w, xs):
    return jax.lax.scan(lambda h, x: (jnp.tanh(h @ w + x), None), xs[:, 0], xs.swapaxes(0, 1))[
        0
    ].sum()


def test_a_users_scan_gathers_its_constant_once_and_scatters_its_gradient_once():
    args, specs = (normal(0, 8, 8, scale=0.3), normal(1, 4, 5, 8)), P("data")

    def fn(w, xs):
        return w - jax.grad(recurrent)(w, xs)

    step, _ = check(fn, jp.make_mesh(data=4), *args, in_specs=specs)
    assert {each.runs for each in step.plan(*args).collectives} == {(1,)}


def test_a_weight_that_is_used_in_another_layout_is_rearranged_once():
    def loss(params, x):
        def layer(x, p):
            up = jp.shard(p["up"], P(None, "model"))
            return x + jnp.tanh(x @ up) @ p["down"], None

        return jnp.mean(jax.lax.scan(layer, x, params)[0] ** 2)

    specs, args = (P(None, "model"), P()), (stack(), normal(2, 4, 8))
    fn, mesh = jp.value_and_grad(loss, microbatches=2), jp.make_mesh(pipe=2, model=2)
    step, _ = check(fn, mesh, *args, in_specs=specs)
    assert in_jobs(step.plan(*args)) == {"psum"}


@pytest.mark.parametrize(
    "options",
    [{"fsdp_axis": "pipe"}, {"zero_axis": ("data", "data")}, {"fsdp_axis": 3}, {"fsdp_gather": 1}],
)
def test_bad_options(options):
    with pytest.raises(jp.JaxpipeError, match=next(iter(options))):
        jp.parallelize(jp.make_mesh(pipe=2, data=2), **options)
