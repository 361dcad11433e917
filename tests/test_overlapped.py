"""A pipeline as GPUs get it: layers with arrays of their own, and collectives beside the jobs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    assert_close,
    check,
    collectives,
    emitted,
    lm_loss,
    normal,
    stacked,
    tokens,
    transformer,
)
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import jaxpipe as jp
from benchmarks.limits import loop_of
from jaxpipe.backend import stretches
from jaxpipe.backend.checks import check_guards
from jaxpipe.ir.jaxprs import from_jaxpr
from jaxpipe.ir.verify import BrokenProgram
from jaxpipe.passes import combine


def scanned_loss(stack, x):
    x, _ = lax.scan(lambda x, w: (jnp.tanh(x @ w.astype(x.dtype)), None), x, stack)
    return jnp.mean(x.astype("float32") ** 2)


def descend(stack, x):
    loss, gradient = jax.value_and_grad(scanned_loss)(stack, x)
    return stack - gradient, loss


def transfers(step, *args):
    """For each stretch of the loop, the kinds of collective beside it."""
    around = loop_of(step, *args).surroundings
    return [{op.name for op in stretch.transfers} for stretch in around.stretches]


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("schedule", "chunks", "options", "kinds"),
    [
        ("interleaved", 3, {"fsdp_axis": "data"}, {"all_gather", "psum_scatter", "all_to_all"}),
        ("interleaved", 2, {"zero_axis": "data"}, {"psum_scatter"}),
        ("zb_eager", 3, {}, {"psum_scatter", "all_to_all"}),
        ("zb_v", 2, {"fsdp_axis": "data"}, {"all_gather"}),
    ],
)
def test_collectives_beside_the_jobs_give_the_same(schedule, chunks, options, kinds, emit_for):
    """No stretch's length divides the width, so that every last piece overlaps another."""
    emit_for("gpu")
    args = normal(0, 3 * chunks, 66, 66, scale=0.15), normal(1, 24, 66)
    options = options | {"schedule": schedule, "chunks": chunks, "microbatches": 6}
    mesh = jp.make_mesh(pipe=3, data=2)
    step, _ = check(descend, mesh, *args, in_specs=(None, P("data")), **options)
    assert set().union(*transfers(step, *args)) >= kinds


@pytest.mark.parametrize("length", [7, 11])
def test_an_all_reduce_in_pieces_that_overlap_adds_each_entry_once(length, emit_for, monkeypatch):
    def loss(weights, x):
        for w in weights:
            x = jnp.tanh(jp.boundary(x) @ w)
        return jnp.mean(x**2)

    emit_for("gpu")
    monkeypatch.setattr(combine, "_BUCKET", 1)  # As large gradients are, each is reduced alone.
    args = [normal(i, length, length, scale=0.4) for i in range(4)], normal(9, 16, length)
    options = {"in_specs": (None, P("data")), "schedule": "interleaved", "microbatches": 4}
    step, _ = check(jax.grad(loss), jp.make_mesh(pipe=2, data=2), *args, **options)
    assert {"psum"} in transfers(step, *args)


@pytest.mark.slow
def test_a_spanning_head_and_an_optimizer_around_the_stretches(emit_for):
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, momentum=0.9))

    def train(params, state, batch):
        loss, grads = jax.value_and_grad(lm_loss)(params, batch)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, loss

    emit_for("gpu")
    params = stacked(transformer(6))
    args = params, optimizer.init(params), tokens(8)
    options = {"schedule": "zb_eager", "chunks": 3, "span": True, "fsdp_axis": "data"}
    mesh, specs = jp.make_mesh(pipe=2, data=2), (None, None, P("data"))
    step, _ = check(train, mesh, *args, in_specs=specs, microbatches=4, **options)
    assert set().union(*transfers(step, *args)) >= {"all_gather", "psum_scatter"}


@pytest.mark.slow
def test_two_loops_in_a_step_each_have_their_transfers(emit_for):
    def twice(stack, x):
        for _ in range(2):
            stack -= jp.value_and_grad(scanned_loss, microbatches=4)(stack, x)[1]
        return stack

    emit_for("gpu")
    args, specs = (normal(0, 4, 16, 16, scale=0.3), normal(1, 16, 16)), (None, P("data"))
    options = {"schedule": "interleaved", "fsdp_axis": "data", "fsdp_gather": "step"}
    step, _ = check(twice, jp.make_mesh(pipe=2, data=2), *args, in_specs=specs, **options)
    in_loops = [name for name, *_ in collectives(step, *args, in_loop=True)]
    assert (in_loops.count("all_gather"), in_loops.count("reduce_scatter")) == (1, 2)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("sizes", [{"data": 2}, {"pipe": 2, "data": 2}], ids=str)
def test_a_scans_carry_may_be_a_stack_too(sizes, emit_for):
    """Each layer also reads the first one's weight, whose gradient is then carried as a stack."""

    def loss(stack, x):
        x, _ = lax.scan(lambda x, w: (jnp.tanh(x @ w + x @ stack[0]), None), x, stack)
        return jnp.mean(x**2)

    emit_for("gpu")
    args = normal(0, 4, 12, 12, scale=0.2), normal(1, 16, 12)
    check(jax.grad(loss), jp.make_mesh(**sizes), *args, in_specs=(None, P("data")), microbatches=4)


def test_a_layer_of_a_stack_may_be_a_stack_too(emit_for):
    """Each block scans over its biases. `span` takes the last out of the rolled blocks."""

    def loss(blocks, x):
        for kernel, biases in blocks:
            x, _ = lax.scan(lambda x, b, w=kernel: (jnp.tanh(x @ w + b), None), x, biases)
        return jnp.mean(x**2)

    def step(blocks, x):
        gradients = jax.grad(loss)(blocks, x)
        return jax.tree.map(lambda w, g: w - g / (1 + jnp.abs(g)), blocks, gradients)

    emit_for("gpu")
    blocks = [(normal(i, 12, 12, scale=0.3), normal(i + 6, 3, 12)) for i in range(6)]
    mesh, x = jp.make_mesh(pipe=2, data=2), normal(12, 16, 12)
    check(step, mesh, blocks, x, in_specs=(None, P("data")), microbatches=4, span=True)


def test_a_weight_that_was_gathered_in_pieces_may_decide_a_collective_over_the_ranks():
    """The check for hangs must see that a barrier leaves it the same on all ranks."""

    def device(own, same):
        _, same = lax.optimization_barrier((own, same))
        return lax.cond(same > 0, lambda: lax.psum(own, "pipe"), lambda: own)

    jaxpr = jax.make_jaxpr(device, axis_env=[("pipe", 2)])(1.0, 1.0)
    check_guards(from_jaxpr(jaxpr, final=True), [True, False], "pipe")
    with pytest.raises(BrokenProgram, match="under a guard"):
        check_guards(from_jaxpr(jaxpr, final=True), [True, True], "pipe")


def planned(width, **options):
    """A step of 12 layers on 64 H100s with a slow network, and its arguments."""
    args = (jax.ShapeDtypeStruct(x, "float32") for x in ((12, width, width), (64 * 4096, width)))
    options = {"in_specs": (None, P("data")), "fsdp_axis": "data", "fsdp_gather": "step"} | options
    mesh = AbstractMesh((4, 16), ("pipe", "data"))
    hardware = jp.Hardware.named("h100", network_bandwidth=12e9)
    return jp.parallelize(mesh, hardware=hardware, microbatches=8, **options)(descend), *args


def test_only_the_first_chunks_weights_are_gathered_before_the_loop():
    step, *args = planned(8192, schedule="interleaved", chunks=3)
    gathers = ["all_gather" in kinds for kinds in transfers(step, *args)]
    scatters = ["psum_scatter" in kinds for kinds in transfers(step, *args)]
    assert (gathers, scatters) == ([1, 1, 0, 0, 0], [0, 0, 0, 1, 1])
    outside = [name for name, *_ in collectives(step, *args, in_loop=False)]
    assert outside.count("all_gather") == outside.count("reduce_scatter") == 1


def test_the_plan_counts_what_is_hidden():
    def over_data(chunks):
        step, *args = planned(8192, schedule="interleaved", chunks=chunks)
        return step.plan(*args).time["collectives over data"]

    assert over_data(3) < 0.75 * over_data(1)


def test_small_weights_travel_whole():
    assert transfers(*planned(64, schedule="interleaved", chunks=3)) == [set()]


@pytest.mark.parametrize("in_layer", [False, True], ids=["cast first", "cast in each layer"])
@pytest.mark.parametrize(("dtype", "summed_in"), [("bfloat16", "float32"), ("float16", "float16")])
def test_a_gradient_leaves_its_matmul_in_the_accumulators_type(
    dtype, summed_in, in_layer, emit_for
):
    """In float16 it doesn't, since loss scaling must see it overflow."""

    def loss(stack, x):
        return scanned_loss(stack if in_layer else stack.astype(dtype), x.astype(dtype))

    emit_for("gpu")
    args = normal(0, 4, 12, 12, scale=0.3), normal(1, 32, 12)
    step = jp.parallelize(jp.make_mesh(pipe=2), microbatches=4)(jax.grad(loss))
    assert_close(step(*args), jax.grad(scanned_loss)(*args), rtol=3e-2)
    matmuls = [
        (x, around) for x, around in emitted(step, *args) if x.primitive.name == "dot_general"
    ]
    results = [eqn.outvars[0].aval for eqn, _ in matmuls]
    assert [x.dtype for x in results if x.shape == (12, 12)] == [np.dtype(summed_in)] * 4
    assert all(around.count("scan") == 1 for _, around in matmuls)  # The tick loop alone.


def test_a_limit_on_the_code_keeps_the_first_and_the_last_stretch(monkeypatch):
    def lengths():
        loop = loop_of(*planned(8192, schedule="interleaved", chunks=3))
        return [len(stretch.iterations) for stretch in loop.surroundings.stretches]

    found = [lengths()]
    for limit in range(160, 0, -20):  # How many ops a job has depends on the version of JAX.
        monkeypatch.setattr(stretches, "_MOST_OPS", limit)
        if (limited := lengths()) != found[-1]:
            found.append(limited)
    first, *middle, last = found[0]
    assert found[1:] == [[first, sum(middle), last], [first + sum(middle) + last]]
