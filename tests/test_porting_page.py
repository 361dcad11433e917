"""The porting page's steps equal plain JAX's. `porting/` runs those that need more libraries."""

import jax
import manual
import numpy as np
import pytest
from helpers import assert_close, flax_nnx
from ported import PAGE, run_section


def test_each_section_has_a_test():
    here = {"Flax NNX", "Flax Linen with logical axes", "Equinox", "Rows that interact"}
    assert set(manual.sections(PAGE)) == {"", "Hugging Face", "Keras", *here}


@pytest.mark.slow
def test_nnx():
    flax_nnx()
    run_section("Flax NNX", layers="/(up|down)/")


@pytest.mark.slow
def test_linen_with_logical_axes():
    params = run_section("Flax Linen with logical axes", layers="layers/")["state"].params
    up = params["layers"]["Dense_0"]["kernel"]
    assert up.sharding.shard_shape(up.shape) == (2, 16, 16)


@pytest.mark.slow
def test_equinox():
    run_section("Equinox", layers="blocks/")


@pytest.mark.slow
def test_the_nnx_recipe_for_rows_that_interact_is_stock_nnx_on_each_microbatch():
    nnx = flax_nnx()
    page = run_section("Rows that interact", layers="layers/[1-4]/")

    @nnx.jit
    def run_microbatch(model, rows, index):
        for _, key in nnx.iter_graph(model):
            if isinstance(key, nnx.RngKey):
                key[...] = jax.random.fold_in(key[...], index)
        return nnx.value_and_grad(lambda m: page["token_mean"](m(rows["inputs"]), rows))(model)

    parts = [{name: x[i : i + 2] for name, x in page["batch"].items()} for i in range(0, 8, 2)]
    tokens = np.float32([part["mask"].sum() for part in parts])

    def mean(trees):
        return jax.tree.map(lambda *xs: np.average(xs, 0, tokens), *trees)

    model, optimizer = page["make_state"]()
    for _ in range(3):
        copies = [nnx.clone(model) for _ in parts]
        loss, grads = mean(map(run_microbatch, copies, parts, range(4)))
        nnx.update(model, mean(nnx.state(copy, nnx.BatchStat) for copy in copies))
        nnx.update(model, nnx.state(copies[-1], nnx.RngCount))
        optimizer.update(model, grads)

    assert_close(page["loss"], loss)
    assert_close(nnx.state(page["model"]), nnx.state(model))
    assert_close(nnx.state(page["optimizer"]), nnx.state(optimizer))
    _, norm, _, dropout = page["model"].layers[1].layers
    assert dropout.rngs.count[...] == 3 and norm.mean[...].all()
