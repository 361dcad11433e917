"""Any optax transformation runs where its weights live."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    assert_close,
    check,
    check_training,
    collectives,
    mlp,
    mlp_loss,
    rank_of,
    regression,
    train_step,
)

import jaxpipe as jp
from benchmarks.limits import executable_of
from jaxpipe.ir.ops import Collective

SGD = optax.sgd(0.1, momentum=0.9)
MATRICES = [{"w": True, "b": False}] * 4
OPTIMIZERS = {
    "multi_steps": optax.MultiSteps(optax.chain(optax.clip_by_global_norm(0.1), SGD), 2),
    "apply_if_finite": optax.apply_if_finite(SGD, 3),
    "masked": optax.masked(optax.adamw(1e-2), MATRICES),
    "multi_transform": optax.multi_transform({True: optax.adam(1e-2), False: SGD}, MATRICES),
    "adafactor": optax.adafactor(1e-2, min_dim_size_to_factor=4),
    "lamb": optax.lamb(optax.cosine_decay_schedule(1e-2, 5)),
    "muon": optax.contrib.muon(1e-2),
    "ema": optax.chain(SGD, optax.ema(0.9)),
    "noise": optax.chain(optax.add_noise(0.01, 0.5, jax.random.key(0)), SGD),
}


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_state_is_on_its_weights_rank(name):
    optimizer, params, mesh = OPTIMIZERS[name], mlp([8] * 5), jp.make_mesh(pipe=2, model=2)
    fn, state = train_step(mlp_loss, optimizer, 2), (params, optimizer.init(params))
    specs = jp.rules({"/w$": jax.P(None, "model")}), None, None
    step, got = check_training(fn, mesh, state, regression(4), in_specs=specs, rtol=1e-4)
    for path, leaf in jax.tree_util.tree_leaves_with_path(got[:2]):
        if (leaf.size > 2 and name != "muon") or leaf.shape[:1] == (8,):
            assert rank_of(leaf, mesh) == path[-2].idx // 2, path
    # Outside the loop, only scalars cross ranks. Several may travel in one collective.
    program = executable_of(step, *state, regression(4)).compilation.program
    across = [op for op in program.find(Collective) if "pipe" in op.axes]
    assert {value.size for op in across for value in op.inputs} == {1}


def test_an_optimizer_that_flattens_all_weights_into_one():
    optimizer, params = optax.flatten(SGD), mlp([8] * 5)
    fn = train_step(mlp_loss, optimizer, 2)
    check_training(fn, jp.make_mesh(pipe=2), (params, optimizer.init(params)), regression(4))


def test_a_while_loop_runs_only_on_its_weights_rank():
    def shrink(w):
        # On the padding of another rank, which is zero, this would never end.
        return jax.lax.while_loop(lambda w: jnp.abs(w).max() < 1, lambda w: 2 * w, w)

    def fn(params, batch):
        grads = jp.value_and_grad(mlp_loss, microbatches=2)(params, batch)[1]
        return jax.lax.cond(
            batch["x"][0, 0] < 9, lambda: jax.tree.map(shrink, grads), lambda: grads
        )

    check(fn, jp.make_mesh(pipe=2), mlp([8, 3, 8]), regression(4))


def test_a_function_without_a_loop_runs_where_its_operands_live():
    mesh, params = jp.make_mesh(pipe=4), mlp([8] * 5)
    trained = jp.parallelize(mesh)(train_step(mlp_loss, SGD, 2))(
        params, SGD.init(params), regression(4)
    )[0]

    def average(mean, params):
        return jax.tree.map(lambda a, b: 0.9 * a + 0.1 * b, mean, params), optax.tree.norm(params)

    step, (mean, _) = check(average, mesh, params, trained)
    assert [rank_of(layer["w"], mesh) for layer in mean] == [0, 1, 2, 3]
    assert [(name, aval.size) for name, _, aval in collectives(step, mean, trained)] == [
        ("psum", 1)
    ]

    difference = jp.parallelize(mesh)(lambda params: params[0]["w"] - params[3]["w"])(trained)
    assert_close(difference, np.asarray(trained[0]["w"]) - np.asarray(trained[3]["w"]))
