"""What tensor parallelism gets on GPUs: a residual stream that is split by tokens."""

from dataclasses import replace
from functools import partial

import helpers
import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import jaxpipe as jp

# To a chip without latencies, a small model is what a large one is to a real chip.
QUICK = replace(
    jp.Hardware.named("h100"), kernel_latency=0, link_latency=0, network_latency=0, tile=1, wave=1
)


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
    step, _ = helpers.check(fn, mesh, *args, in_specs=specs(scanned), hardware=QUICK, **options)
    assert activations(step, *args) == {"all_gather", "reduce_scatter"}


@pytest.mark.parametrize("embed", [BY_TOKEN, P(None, "model"), P()])
def test_the_residual_stream_is_split_by_tokens_however_the_embedding_is(embed):
    mesh, args = jp.make_mesh(data=2, model=2), (model(True), helpers.tokens(2, 8))
    fn = jax.value_and_grad(helpers.lm_loss)
    step, _ = helpers.check(fn, mesh, *args, in_specs=specs(True, embed), hardware=QUICK)
    lines = step.plan(*args).program(after="partition").splitlines()
    norms = [line for line in lines if "= rsqrt" in line]
    assert norms and all("f32[1,4,1]{data,model,_}" in line for line in norms)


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
