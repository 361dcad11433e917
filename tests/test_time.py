"""A plan's seconds, held against closed forms on hardware with round figures."""

import dataclasses
import json
import math
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close, check_gradient, mlp, regression
from jax import lax
from jax.experimental import pallas as pl
from jax.extend.core import Primitive
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import jaxpipe as jp

FLOPS, MEMORY, LINK, NETWORK = 1e14, 1e12, 1e11, 1e10
ROUND = jp.Hardware("round", "gpu", FLOPS, 1e11, MEMORY, LINK, NETWORK, vector_flops=1e18)
ONLY_PRODUCTS = dataclasses.replace(
    ROUND, memory_bandwidth=1e24, link_bandwidth=1e24, network_bandwidth=1e24, vector_flops=1e24
)
N = 4096

near = partial(pytest.approx, rel=0.01)


@pytest.fixture(autouse=True)
def default_precision():
    with jax.default_matmul_precision("default"):
        yield


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def plan_of(fn, *args, mesh=None, hardware=ROUND, **options):
    mesh = AbstractMesh(tuple((mesh or {"data": 1}).values()), tuple(mesh or ["data"]))
    return jp.parallelize(mesh, hardware=hardware, **options)(fn).plan(*args)


def flops_of(fn, *args, **options):
    """The operations that one device does, and those that count toward utilization."""
    plan = plan_of(fn, *args, hardware=ONLY_PRODUCTS, **options)
    done = plan.seconds * FLOPS
    return done, plan.mfu * done * math.prod(plan.mesh.values())


def test_a_product_takes_its_operations():
    plan = plan_of(jnp.matmul, array(N, N), array(N, N))
    assert (plan.seconds, plan.mfu) == (near(2 * N**3 / FLOPS), near(1))


def test_a_thin_product_takes_its_bytes():
    assert plan_of(jnp.matmul, array(1, N), array(N, N)).seconds == near(2 * N**2 / MEMORY)


@pytest.mark.parametrize(
    ("dtype", "precision", "slower"),
    [(jnp.float32, None, 2), (jnp.float32, "highest", 12), (jnp.float8_e4m3fn, None, 1 / 4)],
)
def test_a_products_speed_goes_by_its_type(dtype, precision, slower):
    hardware = dataclasses.replace(ROUND, float32_speed=0.5, float8_speed=4)
    x = array(N, N, dtype=dtype)
    plan = plan_of(partial(lax.dot, precision=precision), x, x, hardware=hardware)
    assert plan.seconds == near(slower * 2 * N**3 / FLOPS)


def test_elementwise_ops_share_one_pass_over_memory():
    hardware = dataclasses.replace(ROUND, kernel_latency=1e-4)
    plan = plan_of(lambda x, y: jnp.tanh(2 * x + 1) * y, *[array(N, N)] * 2, hardware=hardware)
    assert plan.seconds == near(3 * 2 * N**2 / MEMORY + 1e-4)


def cpu_with(cache, **changes):
    return dataclasses.replace(
        ROUND, platform="cpu", cache=cache, cache_bandwidth=10 * MEMORY, **changes
    )


def test_a_cpu_stores_a_residual_stream_and_doesnt_add_it_up_again():
    def blocks(count, x, w):
        for _ in range(count):
            x = x + (x / jnp.abs(x).sum(-1, keepdims=True)) @ w
        return x

    args, cpu = (array(N, 64), array(64, 64)), cpu_with(cache=0)
    one, many = (plan_of(partial(blocks, n), *args, hardware=cpu).seconds for n in (1, 12))
    assert many == near(12 * one)


@pytest.mark.parametrize(("arrays_held", "in_cache"), [(0.5, 0), (1.5, 2), (2.5, 5)])
def test_a_cache_serves_the_temporaries_that_it_still_holds(arrays_held, in_cache):
    def fn(x):
        first = lax.optimization_barrier(x + 1)
        return first * lax.optimization_barrier(first + 1)

    # Seven passes: `x` is read, `first` written and read twice, the second written and read, and
    # the result written. A write hits if the array fits, and a read if all of its last kernel does.
    size = 2 * N**2
    plan = plan_of(fn, array(N, N), hardware=cpu_with(arrays_held * size))
    assert plan.seconds == near((7 - in_cache + in_cache / 10) * size / MEMORY)


def test_a_cpus_product_waits_for_its_weights():
    hardware = cpu_with(1e9, flops=10 * MEMORY)
    plan = plan_of(jnp.matmul, array(8, N), array(N, N), hardware=hardware)
    assert plan.seconds == near(2 * 8 * N**2 / hardware.flops + 2 * N**2 / MEMORY)


def test_a_result_goes_to_memory_in_any_shape():
    plan = plan_of(lambda x: (x + 1).reshape(-1), array(N, N), hardware=cpu_with(1e9))
    assert plan.seconds == near(2 * 2 * N**2 / MEMORY)


def test_each_microbatch_passes_over_a_weight_and_twice_over_its_gradient():
    def seconds(microbatches):
        fn = jp.value_and_grad(lambda w, x: (x @ w).sum(), microbatches=microbatches)
        hardware = dataclasses.replace(cpu_with(1e9), cache_bandwidth=1e24, flops=1e24)
        return plan_of(fn, array(N, N, dtype="float32"), array(4, N), hardware=hardware).seconds

    assert seconds(4) - seconds(2) == near(2 * 3 * 4 * N**2 / MEMORY)


@pytest.mark.parametrize(("cache", "bandwidth"), [(1e9, 10 * MEMORY), (1e6, MEMORY)])
def test_a_small_scan_stays_in_the_cache(cache, bandwidth):
    def fn(x):
        return lax.scan(lambda x, _: (x + 1, None), x, length=100)[0]

    plan = plan_of(fn, array(N, N), hardware=cpu_with(cache))
    assert plan.seconds == near(100 * 2 * 2 * N**2 / bandwidth)


def test_scanned_layers_come_from_memory_however_large_the_cache():
    def fn(layers, x):
        return lax.scan(lambda x, w: (x @ w, None), x, layers)[0]

    hardware = dataclasses.replace(cpu_with(1e12), cache_bandwidth=1e24, flops=1e24)
    plan = plan_of(fn, array(100, N, N), array(1, N), hardware=hardware)
    assert plan.seconds == near(100 * 2 * N**2 / MEMORY)


def test_a_lookup_reads_only_its_rows():
    plan = plan_of(lambda table, i: table[i], array(10**6, N), array(N, dtype=jnp.int32))
    assert plan.seconds == near(2 * 2 * N**2 / MEMORY)


@pytest.mark.parametrize(
    ("mesh", "changes", "seconds"),
    [
        ({"data": 2, "model": 8}, {}, 2 * (7 / 8) / LINK),
        ({"model": 8, "data": 8}, {}, 2 * (7 / 8) / NETWORK),  # One device in each node.
        ({"data": 2, "model": 32}, {}, 2 * (3 / 4) / (8 * NETWORK)),  # Eight share the way out.
        ({"data": 2, "model": 64}, {"node_size": 128, "torus_dims": 3}, 2 * (63 / 64) / (6 * LINK)),
    ],
)
def test_an_all_reduce_takes_its_bytes_over_the_slowest_link(mesh, changes, seconds):
    hardware = dataclasses.replace(ROUND, link_bandwidth=10 * LINK if mesh["model"] == 32 else LINK)
    plan = plan_of(
        lambda x: x.sum(0),
        array(mesh["model"], 8, N, N, dtype=jnp.float32),
        mesh=mesh,
        in_specs=P("model", "data"),
        out_specs=P("data"),
        hardware=dataclasses.replace(hardware, **changes),
    )
    assert plan.time["collectives over model"] == near(seconds * 4 * N**2 * 8 / mesh["data"])


@pytest.mark.parametrize(
    ("overlap", "independent", "share"), [(1, 1, 0), (0.25, 1, 0.75), (1, 0, 1)]
)
def test_a_collective_hides_only_behind_what_does_not_need_it(overlap, independent, share):
    def fn(x, w):
        total = jp.shard(x.sum(0), P())
        return total, w @ (w if independent else total)

    plan = plan_of(
        fn,
        array(2, N, N, dtype=jnp.float32),
        array(N, N, dtype=jnp.float32),
        mesh={"data": 2},
        in_specs=(P("data"), P()),
        hardware=dataclasses.replace(ROUND, overlap=overlap),
    )
    assert plan.time["collectives over data"] == near(share * 4 * N**2 / LINK)


def layers_loss(params, x):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params)[0].astype("float32").mean()


def descend(loss_fn, microbatches):
    def step(params, x):
        _, grads = jp.value_and_grad(loss_fn, microbatches=microbatches)(params, x)
        return jax.tree.map(lambda w, g: w - g.astype(w.dtype), params, grads)

    return step


def pipeline(microbatches=8, rows=N, layers=8, schedule="eager_1f1b", **options):
    args = array(layers, N, N), array(microbatches * rows, N)
    options = {"mesh": {"pipe": 4}} | options
    return plan_of(descend(layers_loss, microbatches), *args, schedule=schedule, **options)


def test_a_pipeline_takes_its_jobs_and_its_bubble():
    plan, job = pipeline(hardware=ONLY_PRODUCTS), 2 * 3 * 2 * N**3 / FLOPS
    # Nothing needs the gradient of the batch. That spares rank 0 one of its six matmuls.
    compute, idle = 8 * (job - job / 6 / 4), 3 * job + job / 6
    assert (plan.time["compute"], plan.time["idle"]) == (near(compute), near(idle))
    assert plan.loops[0].efficiency == near(compute / (compute + idle))
    assert plan.mfu == near(8 * job / (compute + idle))


def test_recomputation_takes_time_but_is_not_utilization():
    def loss_fn(params, x):
        return jax.checkpoint(layers_loss)(params, x) ** 2

    plan = plan_of(descend(loss_fn, 2), array(4, N, N), array(2 * N, N), hardware=ONLY_PRODUCTS)
    # Four layers have three matmuls each, but nothing needs the gradient of the first one's input.
    assert plan.time["recomputation"] == near(plan.time["compute"] * 4 / 11)
    assert plan.mfu == near(12 / 15)


@pytest.mark.parametrize("schedule", ["eager_1f1b", "zb_h1"])
def test_the_causes_add_up_and_the_timeline_is_in_seconds(schedule, tmp_path):
    specs = P(None, None, "model"), P("data")
    mesh = {"pipe": 4, "data": 2, "model": 2}
    plan = pipeline(schedule=schedule, mesh=mesh, in_specs=specs, hardware="h100")
    assert sum(plan.time.values()) == pytest.approx(plan.seconds)
    assert all(plan.time[f"collectives over {axis}"] > 0 for axis in mesh)
    assert json.loads(json.dumps(plan.to_dict()))["time"] == plan.time

    plan.save_timeline(tmp_path / "step.json")
    events = json.loads((tmp_path / "step.json").read_text())["traceEvents"]
    bars = [event for event in events if event["ph"] == "X"]
    assert max(bar["ts"] + bar["dur"] for bar in bars) == near(1e6 * plan.seconds)
    for cause in "collectives over model", "collectives over pipe", "optimizer":
        drawn = sum(bar["dur"] for bar in bars if bar["name"] == cause)
        assert drawn / 4 == near(1e6 * plan.time[cause])
    assert ">collectives<" in plan._repr_html_()


def test_the_optimizer_is_one_pass_over_the_state():
    entries = 2 * N**2  # A weight is read and written, and its gradient is read in float32.
    assert pipeline().time["optimizer"] == near((2 + 2 + 4) * entries / MEMORY)


def test_hand_offs_with_slack_hide_and_others_do_not():
    hardware = dataclasses.replace(ONLY_PRODUCTS, link_bandwidth=LINK)
    slack, urgent = (
        pipeline(32, schedule=name, hardware=hardware) for name in ("eager_1f1b", "zb_h1")
    )
    hand_off = 2 * N**2 / LINK
    assert slack.time["collectives over pipe"] < 16 * hand_off < 32 * hand_off
    assert urgent.time["collectives over pipe"] > 32 * hand_off


def test_auto_goes_by_the_hardware():
    slow = dataclasses.replace(ONLY_PRODUCTS, link_bandwidth=LINK / 5)
    fast, slowed = (pipeline(schedule="auto", hardware=each) for each in (ONLY_PRODUCTS, slow))
    assert (fast.loops[0].schedule, slowed.loops[0].schedule) == ("zb_h1", "eager_1f1b")


def test_fits_goes_by_the_peak():
    peak = pipeline().memory.total
    enough, too_little = (dataclasses.replace(ROUND, memory=n) for n in (peak, peak - 1))
    assert pipeline(hardware=enough).fits is True
    assert (plan := pipeline(hardware=too_little)).fits is False
    assert "does NOT fit" in str(plan).splitlines()[1]


def tensor_parallel(head, **options):
    """Eight layers, each of which takes a device as long as the head does if that is replicated."""

    def loss_fn(params, x):
        for layer in params["layers"]:
            x = jnp.tanh(x @ layer["up"]) @ layer["down"]
        x = jp.shard(x, P(None, None))  # Or the devices would share the head's rows.
        return jnp.tanh(x @ params["head"]).astype("float32").mean()

    params = {"layers": [{"up": array(N, 4 * N), "down": array(4 * N, N)}] * 8, "head": head}
    specs = jp.rules({"up": P(None, "model"), "down": P("model"), "head": P()})
    mesh = {"pipe": 2, "model": 8}
    args = params, array(64 * N, N)
    return plan_of(descend(loss_fn, 64), *args, mesh=mesh, in_specs=(specs, P()), **options)


def test_the_cut_balances_what_a_device_does():
    """On global shapes this head is half a layer, but a device takes four layers' time over it."""
    plan = tensor_parallel(array(N, 4 * N), hardware=ONLY_PRODUCTS, schedule="eager_1f1b")
    assert [len(rank.chunks[0].weights) for rank in plan.ranks] == [2 * 6, 2 * 2 + 1]
    [repeated] = plan.avoidable
    assert "along model all do the same work" in repeated.what
    assert repeated.share == pytest.approx(4 / 12 * 7 / 8, rel=0.1)


def test_the_stash_goes_by_a_devices_bytes():
    """Summed over the devices, the narrow array is the smaller, but each device holds all of it."""

    def loss_fn(params, x):
        narrow = jnp.tanh(x @ params["first"])
        wide = jp.shard(jnp.concatenate([narrow] * 2, 1), P(None, "model"))
        return (jp.boundary(wide @ params["second"]) @ params["third"]).astype("float32").sum()

    params = {"first": array(N, N), "second": array(2 * N, 8), "third": array(8, 8)}

    def step(params, x):
        def of_trained(second, x):
            return loss_fn(params | {"second": second}, x)

        return jp.value_and_grad(of_trained, microbatches=4)(params["second"], x)

    specs = {"first": P(), "second": P("model"), "third": P()}, P()
    plan = plan_of(
        step,
        params,
        array(4 * N, N),
        mesh={"pipe": 2, "model": 8},
        in_specs=specs,
        schedule="gpipe",
    )
    assert plan.ranks[0].stash == pytest.approx(4 * 2 * N * (2 * N // 8), rel=0.05)


def test_ragged_products_and_their_gradients():
    def loss_fn(x, w, sizes):
        return lax.ragged_dot(x, w, sizes).astype("float32").sum()

    args = array(N, 512), array(8, 512, 256), array(8, dtype=jnp.int32)
    assert flops_of(jax.value_and_grad(loss_fn, (0, 1)), *args) == near(
        (3 * 2 * N * 512 * 256,) * 2
    )


def test_a_shard_maps_body_is_one_devices():
    fn = jax.shard_map(jnp.matmul, in_specs=(P("data"), P()), out_specs=P("data"))
    done, useful = flops_of(fn, array(N, N), array(N, N), mesh={"data": 4})
    assert (done, useful) == near((2 * N**3 / 4, 2 * N**3))


@pytest.mark.parametrize("stated", [None, 7 * N**3])
def test_a_pallas_kernel_costs_its_estimate_or_its_products(stated):
    def kernel(x, w, out):
        out[...] = jnp.dot(x[...], w[...])

    rows, whole = pl.BlockSpec((128, N), lambda i: (i, 0)), pl.BlockSpec((N, N), lambda i: (0, 0))
    estimate = stated and pl.CostEstimate(flops=stated, transcendentals=0, bytes_accessed=N)
    call = pl.pallas_call(
        kernel,
        array(N, N),
        grid=N // 128,
        in_specs=[rows, whole],
        out_specs=rows,
        cost_estimate=estimate,
    )
    assert flops_of(lambda x, w: call(x, w), array(N, N), array(N, N))[0] == near(
        stated or 2 * N**3
    )


def test_a_scaled_product():
    x, scales = (
        array(2, N, N, dtype=jnp.float8_e4m3fn),
        array(2, N, N // 32, dtype=jnp.float8_e8m0fnu),
    )
    assert flops_of(jax.nn.scaled_matmul, x, x, scales, scales)[0] == near(2 * 2 * N**3)


def attend(q, k, v, **options):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, **options)


def attention_gradient(attention):
    return jax.value_and_grad(lambda *qkv: attention(*qkv).astype("float32").sum(), (0, 1, 2))


QKV = [array(2, N, 8, 128)] * 3
SCORES = 2 * 2 * 8 * N * N * 128 / 2
"""The operations in one of causal attention's products. A gradient has six, and one repeat."""


def test_cudnn_attention(monkeypatch):
    cudnn = pytest.importorskip("jax._src.cudnn.fused_attention_stablehlo")
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 92000)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: True)
    monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda _: True, raising=False)
    fn = attention_gradient(partial(attend, implementation="cudnn"))
    assert flops_of(fn, *QKV) == near((7 * SCORES, 6 * SCORES))


def test_as_kernel_is_counted_as_one_kernel():
    fn = attention_gradient(jp.as_kernel(attend, flops=0.5))
    assert flops_of(fn, *QKV) == near((7 * SCORES, 6 * SCORES))
    plan, scores = plan_of(fn, *QKV), 2 * 8 * N * N
    assert plan.memory.total < scores < plan_of(attention_gradient(attend), *QKV).memory.total
    assert plan.seconds < 1.2 * 7 * SCORES / FLOPS
    assert "as_kernel(attend)" in str(plan) and "unfused" in str(plan)


def test_as_kernel_stays_one_in_scanned_and_sharded_chunks():
    def loss_fn(params, x):
        def layer(x, w):
            return jp.as_kernel(attend, flops=0.5)(x * w, x, x), None

        return lax.scan(layer, x, params)[0].astype("float32").sum()

    options = {"mesh": {"pipe": 2, "model": 2}, "in_specs": (P(), P(None, None, "model"))}
    args = descend(loss_fn, 4), array(4, 128), array(8, N, 8, 128)
    plan = plan_of(*args, **options, hardware=ONLY_PRODUCTS, schedule="eager_1f1b")
    products = 4 * 7 - 2  # The first layer's keys and values need no gradient.
    assert plan.time["compute"] == near(4 * products / 2 * SCORES / 2 / FLOPS)
    assert plan.memory.total < 2 * 8 * N * N * 2


def test_as_kernel_changes_no_result():
    def loss_fn(params, batch, wrap):
        x = batch["x"]
        for layer in params:
            x = wrap(lambda p, x: jnp.tanh(x @ p["w"] + p["b"]))(layer, x)
        return jnp.mean(x**2)

    args = mlp([8] * 3), regression(8)
    _, got = check_gradient(partial(loss_fn, wrap=jp.as_kernel), jp.make_mesh(pipe=2), *args)
    assert_close(got, jax.value_and_grad(partial(loss_fn, wrap=lambda f: f))(*args))


@pytest.mark.parametrize("flops", [0, -1, float("nan"), "half", True])
def test_as_kernel_refuses_a_bad_factor(flops):
    with pytest.raises(jp.JaxpipeError, match="positive factor"):
        jp.as_kernel(attend, flops=flops)


def test_a_users_primitive_costs_what_its_rule_says():
    own = Primitive("timed_kernel")
    own.def_abstract_eval(lambda x: x)
    options = {"mesh": {"data": 4}, "in_specs": P("data")}
    jp.register_rule(own, "ij->ij")
    assert [each.op for each in plan_of(own.bind, array(N, N), **options).assumptions] == [own.name]
    jp.register_rule(own, "ij->ij", flops=lambda op: 100 * op.inputs[0].size)
    assert flops_of(own.bind, array(N, N), **options) == near((25 * N**2, 100 * N**2))

    with pytest.raises(jp.JaxpipeError, match="function of the op"):
        jp.register_rule(own, "ij->ij", flops=100)
    jp.register_rule(own, "ij->ij", flops=lambda op: -1)
    with pytest.raises(jp.JaxpipeError, match="timed_kernel gave -1"):
        plan_of(own.bind, array(N, N), **options)


def flags(plan):
    return [line for line in str(plan).splitlines() if line.startswith("!")]


def test_a_move_is_flagged_by_its_share_of_the_step():
    def moves(rows):
        plan = pipeline(rows=rows, schedule="interleaved", hardware="h100")
        assert {transfer.reason for transfer in plan.moved} == {"dealt"}
        return [line for line in flags(plan) if "move over pipe" in line]

    assert moves(64) and not moves(4 * N)


def test_fsdp_is_flagged_if_whole_weights_would_fit():
    def gathers(memory):
        hardware = dataclasses.replace(ROUND, memory=memory)
        specs = P(None, "data"), P("data")
        plan = pipeline(rows=8, mesh={"data": 8}, in_specs=specs, hardware=hardware)
        return [each.remedy for each in plan.avoidable if "gathered over data" in each.what]

    assert "zero_axis" in gathers(1e11)[0]
    assert not gathers(4e8)


def test_gathers_that_nobody_asked_for_are_flagged_on_any_hardware():
    options = {"mesh": {"pipe": 2, "data": 8}, "in_specs": (None, P("data")), "zero_axis": "data"}
    plan = pipeline(rows=64, **options, cut=[3, 5], hardware=None)
    assert plan.gathered
    assert any("gathered over data" in line for line in flags(plan))


def test_unequal_chunks_and_a_large_bubble_are_flagged():
    assert not flags(pipeline(128, layers=16, hardware="h100"))
    [uneven] = pipeline(128, cut=[1, 2, 2, 3], hardware=ONLY_PRODUCTS).avoidable
    assert (uneven.what, uneven.share) == (
        "ranks wait for the slowest chunk",
        near(1 - (8 - 1 / 3) / 12, rel=0.05),  # The first layer has two matmuls, and not three.
    )
    [bubble] = pipeline(4, hardware=ONLY_PRODUCTS).avoidable
    assert bubble.share == near(3 * 23 / 24 / (7 - 1 / 6)) and "more micro-batches" in bubble.remedy


def test_recomputation_is_flagged_if_there_is_room():
    plan = pipeline(128, remat=True)
    assert any("computed again" in line for line in flags(plan))
    full = dataclasses.replace(ROUND, memory=plan.memory.total)
    assert not any(
        "computed again" in line for line in flags(pipeline(128, remat=True, hardware=full))
    )


def test_tensor_parallelism_across_nodes_is_flagged():
    plan = tensor_parallel(array(N, 8), hardware=dataclasses.replace(ROUND, node_size=4))
    assert "cross nodes" in flags(plan)[0]


def test_gathered_activations_are_flagged_with_their_line():
    def fn(x, w):
        return jnp.sort(x, axis=None).reshape(x.shape) @ w

    plan = plan_of(
        fn, array(8 * N, N), array(N, 8), mesh={"data": 8}, in_specs=(P("data", None), P())
    )
    moved = [each for each in plan.avoidable if "over data" in each.what]
    assert f"test_time.py:{fn.__code__.co_firstlineno + 1}" in moved[0].where


def plain_descent(params, x):
    return params - jax.grad(layers_loss)(params, x)


def test_a_step_without_a_loop_has_its_flags_too():
    args = array(4, N, N), array(64, N)
    fsdp = plan_of(plain_descent, *args, mesh={"data": 8}, in_specs=(P(None, "data"), P("data")))
    assert [each.what for each in fsdp.avoidable] == ["params are gathered over data"]

    def two_products(w, x):
        return jnp.tanh(x @ w) @ w.T

    specs = P("model"), P("data", "model")
    across = plan_of(
        two_products, array(N, N), array(N, N), mesh={"model": 8, "data": 8}, in_specs=specs
    )
    assert "over model cross nodes" in across.avoidable[0].what


def test_a_row_parallel_shard_map_counts_all_of_its_devices():
    fn = jax.shard_map(
        lambda x, w: lax.psum(x @ w, "model"),
        in_specs=(P("data", "model"), P("model")),
        out_specs=P("data"),
    )
    assert flops_of(fn, array(N, N), array(N, N), mesh={"data": 2, "model": 4})[1] == near(2 * N**3)


def test_recomputation_is_not_flagged_unless_what_it_saves_would_fit():
    def plan(wrap, memory):
        def loss_fn(params, x):
            layer = wrap(lambda x, w: (jax.nn.gelu(x @ w, approximate=True), None))
            return lax.scan(layer, x, params)[0].astype("float32").mean()

        hardware = dataclasses.replace(ROUND, memory=memory)
        return plan_of(descend(loss_fn, 1), array(8, N, N), array(16 * N, N), hardware=hardware)

    needed = plan(lambda layer: layer, 1e12).memory.total
    assert flags(plan(jax.checkpoint, 2 * needed)) and not flags(plan(jax.checkpoint, 0.9 * needed))


def test_zero_doesnt_cost_a_stack_its_uneven_cut():
    def loss_fn(params, x):
        x = lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["layers"])[0]
        return jnp.tanh(x @ params["head"]).astype("float32").mean()

    def step(params, momentum, x):
        grads = jp.value_and_grad(loss_fn, microbatches=32)(params, x)[1]
        momentum = jax.tree.map(lambda m, g: m + g.astype(m.dtype), momentum, grads)
        return jax.tree.map(jnp.subtract, params, momentum), momentum

    def plan(**options):
        params, mesh = {"layers": array(16, N, N), "head": array(N, 2 * N)}, {"pipe": 2, "data": 16}
        args, specs = (params, params, array(32 * 16 * 2048, N)), (None, None, P("data"))
        return plan_of(step, *args, mesh=mesh, in_specs=specs, zero_axis="data", **options)

    chosen = plan()
    assert len(chosen.ranks[0].chunks[0].layers["layers"]) == 9
    assert chosen.seconds < plan(cut=[8, 9]).seconds
