"""Activations that a checkpoint's policy offloads wait in host memory, and the plan counts them."""

import dataclasses
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import MEGATRON, block, check, emitted, lm_loss, normal, stacked, tokens, transformer
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AbstractMesh

import jaxpipe as jp
from jaxpipe.backend.checks import check_buffers
from jaxpipe.backend.ticks import TickLoop

POLICIES = jax.checkpoint_policies
DOTS = POLICIES.offload_dot_with_no_batch_dims("device", "pinned_host")
NAMED = POLICIES.save_and_offload_only_these_names(
    names_which_can_be_saved=[],
    names_which_can_be_offloaded=["hidden"],
    offload_src="device",
    offload_dst="pinned_host",
)
ROWS, WIDTH, HIDDEN, LAYERS = 4, 16, 256, 8
SLOT = 2 * ROWS * HIDDEN * 4
"""The bytes that a chunk of two layers offloads for one micro-batch, under `NAMED`."""


def layer(x, w):
    return x + jnp.tanh(checkpoint_name(x @ w["up"], "hidden")) @ w["down"]


def model(policy=None, scanned=False, microbatches=8):
    """A loss whose layers are under `policy`, and its arguments."""
    run = jax.checkpoint(layer, policy=policy) if policy else layer

    def loss(layers, x):
        if scanned:
            return jnp.mean(jax.lax.scan(lambda x, w: (run(x, w), None), x, layers)[0] ** 2)
        for i, w in enumerate(layers):
            x = run(jp.boundary(x) if i else x, w)
        return jnp.mean(x**2)

    layers = [
        {"up": normal(i, WIDTH, HIDDEN, scale=0.2), "down": normal(i + 9, HIDDEN, WIDTH, scale=0.1)}
        for i in range(LAYERS)
    ]
    layers = stacked({"layers": layers})["layers"] if scanned else layers
    return loss, (layers, normal(99, microbatches * ROWS, WIDTH))


def gradient(loss, plain, microbatches=8):
    """A step, and the options that give it its micro-batches."""
    if plain:
        return jax.value_and_grad(loss), {"microbatches": microbatches}
    return jp.value_and_grad(loss, microbatches=microbatches), {}


def planned(policy, *, as_remat=False, scanned=False, plain=False, **options):
    loss, args = model(None if as_remat else policy, scanned)
    fn, own = gradient(loss, plain)
    options = {"schedule": "eager_1f1b", "hardware": "h100", "cut": [2] * 4} | own | options
    mesh = AbstractMesh((4,), ("pipe",))
    return jp.parallelize(mesh, remat=as_remat and policy, **options)(fn), args


def loop_of(step, args):
    [loop] = step._executable(args, {})[0].compilation.program.find(TickLoop)
    return loop


def in_host(var):
    return getattr(var.aval, "memory_space", None) == jax.memory.Space.Host


@pytest.mark.parametrize("plain", [False, True], ids=["traced", "plain"])
@pytest.mark.parametrize("scanned", [False, True], ids=["unrolled", "scanned"])
@pytest.mark.parametrize("as_remat", [False, True], ids=["checkpoint", "remat"])
def test_the_offloaded_part_of_the_stash_is_in_host_memory(as_remat, scanned, plain):
    forms = {"as_remat": as_remat, "scanned": scanned, "plain": plain}
    step, args = planned(NAMED, **forms)
    kept = planned(POLICIES.save_only_these_names("hidden"), **forms)[0].plan(*args)
    plan = step.plan(*args)
    # The first rank has seven micro-batches in flight. One of them is always on the device.
    assert plan.host.stash == plan.host.total == 7 * SLOT
    assert kept.memory.stash - plan.memory.stash == (7 - 2) * SLOT
    assert kept.memory.total - plan.memory.total >= 4 * SLOT
    assert dataclasses.astuple(kept.host) == (0, 0, 0, 0)
    [loop] = (
        eqn
        for eqn, around in emitted(step, *args)
        if eqn.primitive.name == "scan" and "scan" not in around
    )
    assert sum(4 * var.aval.size for var in loop.outvars if in_host(var)) == 7 * SLOT


@pytest.mark.parametrize("plain", [False, True], ids=["traced", "plain"])
def test_a_named_input_of_a_layer_is_offloaded_also_at_a_cut(plain):
    def loss(layers, x):
        run = jax.checkpoint(lambda x, w: jnp.tanh(checkpoint_name(x, "hidden") @ w), policy=NAMED)
        return jnp.mean(reduce(run, layers, x) ** 2)

    fn, options = gradient(loss, plain)
    step = jp.parallelize(
        AbstractMesh((4,), ("pipe",)), schedule="eager_1f1b", span=False, hardware="h100", **options
    )
    plan = step(fn).plan([normal(0, HIDDEN, HIDDEN)] * LAYERS, normal(1, 8 * ROWS, HIDDEN))
    assert plan.host.stash == 7 * SLOT
    # Two slots, and the hand-offs that are on their way.
    assert max(rank.stash for rank in plan.ranks) <= 3 * SLOT


@pytest.mark.parametrize("schedule", ["eager_1f1b", "interleaved", "zb_v"])
def test_a_slot_is_fetched_a_tick_ahead_and_beside_the_jobs(schedule):
    step, args = planned(NAMED, schedule=schedule, cut="auto")
    plan = loop_of(step, args).plan
    [copies] = plan.copies
    is_backward = [[bool(job) and job.kind == "B" for job in tick] for tick in plan.table.ticks]
    np.testing.assert_array_equal(((copies.fetches >= 0) | copies.passes)[:-1], is_backward[1:])
    assert (copies.fetches >= 0).any()
    [around] = (
        around
        for eqn, around in emitted(step, *args)
        if eqn.primitive.name == "device_put" and in_host(eqn.invars[0])
    )
    assert around == ("shard_map", "scan"), "The fetch is under a guard."


def test_copies_that_no_job_would_hide_are_skipped_where_they_are_not_needed():
    step, args = planned(NAMED, schedule="gpipe")
    assert step.plan(*args).host.copied == 2 * 8 * SLOT


def test_the_check_of_the_buffers_finds_a_wrong_slot_in_host_memory():
    loop = loop_of(*planned(NAMED))
    [copies] = loop.plan.copies
    wrong = dataclasses.replace(copies, stores=np.minimum(copies.stores, 1))
    with pytest.raises(jp.JaxpipeError, match="from a slot that"):
        check_buffers(
            dataclasses.replace(loop, plan=dataclasses.replace(loop.plan, copies=[wrong]))
        )


def test_the_plan_counts_the_link_and_the_hosts_memory():
    def plan(**figures):
        step, args = planned(NAMED, hardware=jp.Hardware.named("h100", **figures))
        return step.plan(*args)

    fast, slow = plan(), plan(host_bandwidth=1e6, host_memory=6 * SLOT)
    assert "copies to and from the host" not in fast.time
    # On so slow a link, every job waits for the copy beside it.
    assert slow.time["copies to and from the host"] == pytest.approx(16 * SLOT / 1e6, rel=0.05)
    assert sum(slow.time.values()) == pytest.approx(slow.seconds)
    assert (fast.fits, slow.fits) == (True, False)
    assert "Host memory" in str(fast)


@pytest.mark.parametrize("microbatches", [None, 2], ids=["whole", "accumulated"])
@pytest.mark.parametrize("scanned", [False, True], ids=["unrolled", "scanned"])
def test_without_a_pipeline_the_copies_stay_where_jax_has_them(scanned, microbatches):
    loss, args = model(NAMED, scanned, microbatches=4)
    options = {"in_specs": (None, jax.P("data")), "microbatches": microbatches}
    step, _ = check(jax.grad(loss), jp.make_mesh(data=2), *args, **options)
    host, offloaded = step.plan(*args).host, LAYERS * 2 * ROWS * HIDDEN * 4
    assert host.copied == 2 * offloaded
    assert host.total == pytest.approx(offloaded / (microbatches or 1), rel=0.2)


@pytest.mark.parametrize("plain", [False, True], ids=["traced", "plain"])
def test_remat_offloads_in_a_loop_that_is_not_pipelined(plain):
    loss, args = model(microbatches=2)
    fn, options = gradient(loss, plain, microbatches=2)
    step, _ = check(fn, jp.make_mesh(data=1), *args, remat=NAMED, **options)
    assert step.plan(*args).host.copied == 2 * LAYERS * 2 * ROWS * HIDDEN * 4


def test_remat_offloads_only_from_equal_layers_without_a_loop():
    loss, (layers, x) = model(microbatches=2)
    step, _ = check(jax.grad(loss), jp.make_mesh(data=1), layers, x, remat=NAMED)
    assert step.plan(layers, x).host.copied > 0
    with pytest.warns(jp.JaxpipeWarning, match="remat offloads nothing"):
        step.plan(layers[:2], x)


@pytest.mark.parametrize("around", ["cond", "shard_map"])
def test_a_checkpoint_offloads_inside_a_cond_or_a_shard_map(around):
    mesh, run = jp.make_mesh(data=2), jax.checkpoint(layer, policy=NAMED)
    _, ([w, *_], x) = model(microbatches=2)

    def loss(w, x):
        if around == "cond":
            return jax.lax.cond(x[0, 0] != 0, run, lambda x, w: x, x, w).mean()
        specs = {"in_specs": (jax.P("data"), jax.P()), "out_specs": jax.P("data")}
        return jax.shard_map(run, mesh=mesh, **specs)(x, w).mean()

    step, _ = check(jax.grad(loss), mesh, w, x, in_specs=(None, jax.P("data")))
    assert step.plan(w, x).host.copied == 2 * ROWS * HIDDEN * 4


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("platform", "schedule", "policy", "forms"),
    [
        ("cpu", "eager_1f1b", DOTS, "plain remat"),
        ("gpu", "interleaved", NAMED, "scanned"),
        ("gpu", "gpipe", NAMED, "scanned plain remat"),
        ("gpu", "zb_eager", DOTS, "scanned remat"),
        ("tpu", "zb_v", DOTS, "remat"),
    ],
    ids=["cpu", "gpu", "gpu-guarded", "gpu-split", "tpu"],
)
def test_an_offloading_pipeline_gives_the_same(platform, schedule, policy, forms, emit_for):
    emit_for(platform)
    loss, args = model(None if "remat" in forms else policy, "scanned" in forms, microbatches=4)
    fn, options = gradient(loss, "plain" in forms, microbatches=4)
    options |= {"schedule": schedule, "remat": "remat" in forms and policy}
    step, _ = check(fn, jp.make_mesh(pipe=2), *args, **options)
    assert step.plan(*args).host.stash


@pytest.mark.slow
@pytest.mark.parametrize("plain", [False, True], ids=["traced", "plain"])
@pytest.mark.parametrize("span", [False, True], ids=["ranks", "spanning"])
def test_a_sharded_transformer_offloads(span, plain):
    loss = partial(lm_loss, layer=jax.checkpoint(block, policy=DOTS))
    fn, options = gradient(loss, plain, microbatches=4)
    args = stacked(transformer(4)) if span else transformer(4), tokens(8)
    specs = None if span else MEGATRON, jax.P("data")
    mesh = jp.make_mesh(pipe=2, data=2, model=1 if span else 2)
    step, _ = check(fn, mesh, *args, in_specs=specs, span=span, **options)
    assert step.plan(*args).host.stash


def test_a_policy_that_offloads_to_another_memory_is_refused():
    policy = POLICIES.offload_dot_with_no_batch_dims("device", "unpinned_host")
    step, args = planned(policy, as_remat=True, plain=True)
    with pytest.raises(jp.JaxpipeError, match="to unpinned_host memory"):
        step.plan(*args)


def test_a_device_put_of_nothing_is_imported():
    """The transpose of an offloading checkpoint can leave one."""
    [put] = jax.make_jaxpr(lambda x: jax.device_put(x, jax.memory.Space.Host))(1.0).eqns

    def fn(x):
        put.primitive.bind(**dict.fromkeys(put.params, ()))
        return 2 * x

    check(fn, jp.make_mesh(data=2), np.ones(2, "float32"), in_specs=jax.P("data"))
