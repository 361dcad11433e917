"""What tensor parallelism gets on GPUs: a split residual stream, and collectives in halves."""

from dataclasses import replace
from functools import partial

import helpers
import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import jaxpipe as jp

# To a slow chip without latencies, a small model is what a large one is to a real chip.
LATENCIES = {name: 0 for name in vars(jp.Hardware.named("h100")) if name.endswith("latency")}
QUICK = replace(jp.Hardware.named("h100"), flops=4e12, tile=1, wave=1, **LATENCIES)


BY_TOKEN = P("model")


def specs(scanned, embed=BY_TOKEN):
    lead = (None,) * scanned
    columns, rows = P(*lead, None, "model"), P(*lead, "model")
    patterns = {"/(q|k|v|up)$": columns, "/(out|down)$": rows, "embed": embed}
    return jp.rules(patterns | {"head": P(None, "model")}), P("data")


def model(scanned, layers=4):
    params = helpers.transformer(layers, width=16, vocabulary=64)
    return helpers.stacked(params) if scanned else params


def activations(step, *args):
    """The names of the collectives over "model" alone that jobs run on the residual stream."""
    found = helpers.collectives(step, *args, in_loop=True)
    return {name for name, axes, x in found if axes == ("model",) and x.shape[2:] == (16,)}


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize(
    ("scanned", "plain", "rows", "options"),
    [
        (True, True, 8, {"schedule": "1f1b", "span": True}),
        (False, False, 16, {"schedule": "zb_h1"}),
        (True, False, 8, {"remat": True, "fsdp_axis": "data"}),
        (False, True, 8, {"span": True, "remat": True}),
        (True, True, 16, {"chunks": 2}),
    ],
)
def test_all_reduces_become_reduce_scatters_and_gathers(scanned, plain, rows, options):
    mesh, args = jp.make_mesh(pipe=2, data=2, model=2), (model(scanned), helpers.tokens(rows, 8))
    if plain:
        fn, options = jax.value_and_grad(helpers.lm_loss), options | {"microbatches": 4}
    else:
        fn = jp.value_and_grad(helpers.lm_loss, microbatches=4)
    hardware = replace(QUICK, link_bandwidth=1.5e11)  # So that halves pay in each layer.
    step, _ = helpers.check(fn, mesh, *args, in_specs=specs(scanned), hardware=hardware, **options)
    assert activations(step, *args) == {"all_gather", "reduce_scatter"}
    assert "join_halves" in step.plan(*args).program(after="halve")


@pytest.mark.parametrize("embed", [BY_TOKEN, P(None, "model"), P()])
def test_the_residual_stream_is_split_by_tokens_however_the_embedding_is(embed):
    mesh, args = jp.make_mesh(data=2, model=2), (model(True), helpers.tokens(2, 8))
    fn = jax.value_and_grad(helpers.lm_loss)
    step, _ = helpers.check(fn, mesh, *args, in_specs=specs(True, embed), hardware=QUICK)
    lines = step.plan(*args).program(after="partition").splitlines()
    norms = [line for line in lines if "= rsqrt" in line]
    assert norms and all("f32[1,4,1]{data,model,_}" in line for line in norms)


@pytest.mark.parametrize("scanned", [True, False])
def test_rows_that_are_too_few_for_the_axis_take_a_part_of_it(scanned):
    """Each device then has consecutive tokens. The batch isn't split, as on a single node."""
    mesh, args = jp.make_mesh(model=4), (model(scanned), helpers.tokens(2, 8))
    fn = jax.value_and_grad(partial(helpers.lm_loss, layer=partial(helpers.block, heads=4)))
    step, _ = helpers.check(fn, mesh, *args, in_specs=(specs(scanned)[0], None), hardware=QUICK)
    assert "f32[1,4,1]{model:(1)2,model:(2)2,_} = rsqrt" in step.plan(*args).program("partition")


def test_an_empty_sequence_is_left_whole():
    def loss(params, batch):
        return sum(jnp.sum(two_matmuls(x, *params) ** 2) for x in batch)

    params = helpers.normal(0, 16, 32, scale=0.3), helpers.normal(1, 32, 16, scale=0.3)
    batch = helpers.normal(2, 2, 8, 16), helpers.normal(3, 2, 0, 16)
    mesh, in_specs = jp.make_mesh(data=2, model=2), ((P(None, "model"), P("model")), P("data"))
    helpers.check(jax.value_and_grad(loss), mesh, params, batch, in_specs=in_specs, hardware=QUICK)


def planned(loss, length, **options):
    mesh, args = AbstractMesh((2, 2), ("data", "model")), (model(True), helpers.tokens(2, length))
    step = jp.parallelize(mesh, in_specs=specs(True), **options)(jax.value_and_grad(loss))
    return step.plan(*args).program(after="partition")


@pytest.mark.parametrize(
    ("length", "hardware"),
    [(8, "h100"), (8, None), (8, "v5p"), (7, QUICK)],
    ids=["small", "cpu", "tpu", "indivisible"],
)
def test_all_reduces_stay_where_a_split_does_not_pay(length, hardware):
    assert "psum_scatter[axes=('model',)]" not in planned(
        helpers.lm_loss, length, hardware=hardware
    )


def test_a_pinned_layout_stays():
    def pinned(x):
        return jnp.sin(jp.shard(x, P("data", None, None)))

    layer = partial(helpers.block, between=pinned)
    program = planned(partial(helpers.lm_loss, layer=layer), 8, hardware=QUICK)
    sines = [line for line in program.splitlines() if "= sin" in line]
    assert sines and all("f32[1,8,16]{data,_,_}" in line for line in sines)


def halved(step, *args):
    """The names of the collectives that run in halves."""
    found = set()
    for eqn, _ in helpers.emitted(step, *args):
        if eqn.primitive.name in helpers.COLLECTIVES and "half_1" in str(eqn.ctx.xla_metadata):
            found.add(eqn.primitive.name)
    return found


def two_matmuls(x, up, down):
    return jnp.tanh(x @ up) @ down


def between_gather_and_scatter(x, up, down):
    gathered = jp.shard(jnp.cos(jp.shard(x, P("model"))), P(None, None))
    y = jp.shard(gathered @ up, P(None, "model")) * jnp.arange(len(x))[:, None] / len(x)
    return jp.shard(jp.shard(y, P(None, "model")) @ down, P("model")), y


def experts(x, up, down):
    tokens = jp.shard(x.reshape(4, 4, 4, 16).swapaxes(0, 1), P("model"))
    y = jnp.einsum("egch,ehd->egcd", jnp.einsum("egcd,edh->egch", tokens, up), down)
    return jp.shard(jp.shard(y, P("model")), P(None, "model"))


@pytest.mark.parametrize(
    ("fn", "weights", "in_specs", "kinds"),
    [
        (two_matmuls, (), (P(), P(None, "model"), P("model")), {"psum"}),
        (
            between_gather_and_scatter,
            (),
            (P(), P(None, "model"), P("model")),
            {"all_gather", "reduce_scatter"},
        ),
        (experts, (4,), (P("model"), P("model"), P("model")), {"all_to_all"}),
    ],
)
def test_each_kind_of_collective_travels_in_halves(fn, weights, in_specs, kinds):
    def step(params, x):
        return fn(jnp.sin(x), *params)

    hidden = 32 if weights else 128
    params = (
        helpers.normal(0, *weights, 16, hidden) / 4,
        helpers.normal(1, *weights, hidden, 16) / 11,
    )
    args, in_specs = (params, helpers.normal(2, 64, 16)), (in_specs[1:], in_specs[0])
    step, _ = helpers.check(step, jp.make_mesh(model=4), *args, in_specs=in_specs, hardware=QUICK)
    assert halved(step, *args) == kinds


def test_the_plan_counts_what_the_halves_hide():
    """With links as slow as the chip, half an all-reduce hides behind half a matmul."""
    hardware = replace(QUICK, flops=2e6, sustained_flops=1, link_bandwidth=1e6, sustained_links=1)
    args = [(jnp.ones((64, 4), "bfloat16"), jnp.ones((4, 16), "bfloat16"))]
    matmul = all_reduce = 2 * 64 * 16 / 1e6

    def seconds(overlap):
        chip = replace(hardware, overlap=overlap, vector_flops=1e30)
        in_specs = ((P(None, "model"), P("model")),)
        mesh = AbstractMesh((2,), ("model",))
        return (
            jp.parallelize(mesh, in_specs=in_specs, hardware=chip)(lambda pair: pair[0] @ pair[1])
            .plan(*args)
            .seconds
        )

    assert seconds(0) == pytest.approx(matmul + all_reduce, rel=0.05)
    assert seconds(1) == pytest.approx(matmul + all_reduce / 2, rel=0.05)


@pytest.mark.parametrize("hardware", ["h100", "v5p", None])
def test_nothing_is_halved_for_a_small_model_or_another_chip(hardware):
    mesh, args = AbstractMesh((2, 2), ("data", "model")), (model(True), helpers.tokens(2, 8))
    step = jp.parallelize(mesh, in_specs=specs(True), hardware=hardware)(helpers.lm_loss)
    assert "join_halves" not in step.plan(*args).program(after="halve")
