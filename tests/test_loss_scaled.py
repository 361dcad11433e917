"""`loss_scaled` against the optimizer that it wraps, and against the scale's closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxpipe.errors import JaxpipeError
from jaxpipe.precision import loss_scaled

PARAMS = {"w": np.float32([1.5, -0.0, 0.0]), "b": np.float32([-2.0]), "absent": None}
GRADS = {"w": np.float32([0.5, -1.0, 2.0]), "b": np.float32([3.0]), "absent": None}

OPTIMIZERS = {
    "chain": optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1)),
    "multi_steps": optax.MultiSteps(optax.sgd(0.1, momentum=0.9), 2),
    "masked": optax.masked(optax.adam(0.1), {"w": True, "b": False, "absent": None}),
}


def overflowed(bad=np.inf):
    return GRADS | {"b": np.float32([bad])}


def bits(tree):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)]


def stepper(optimizer):
    @jax.jit
    def step(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_overflow_is_as_if_the_step_had_not_happened(name):
    inner, scaled = OPTIMIZERS[name], loss_scaled(OPTIMIZERS[name])
    plain_step, step = stepper(inner), stepper(scaled)
    want, (params, state) = (PARAMS, inner.init(PARAMS)), (PARAMS, scaled.init(PARAMS))
    for bad in np.inf, np.nan, -np.inf, np.nan:
        before = bits((params, state.inner_state))
        params, state = step(params, state, overflowed(bad))
        assert bits((params, state.inner_state)) == before
        want, (params, state) = plain_step(*want, GRADS), step(params, state, GRADS)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), (params, state.inner_state), want
    )
    assert (state.scale, state.skipped_steps) == (2.0**11, 4)


def test_the_scale_grows_and_backs_off_between_its_floor_and_ceiling():
    options = {"initial": 8, "growth_interval": 2, "growth": 4, "minimum": 3, "maximum": 64}
    optimizer = loss_scaled(optax.sgd(0.1), **options)
    step, state, scales = stepper(optimizer), optimizer.init(PARAMS), []
    for event in ".!..!!!.......":
        _, state = step(PARAMS, state, overflowed() if event == "!" else GRADS)
        scales.append(float(state.scale))
    assert scales == [8, 4, 4, 16, 8, 4, 3, 3, 12, 12, 48, 48, 64, 64]


def test_large_finite_gradients_are_no_overflow():
    optimizer, grads = loss_scaled(optax.identity()), [np.float16([6e4, 6e4]), np.float32([3e38])]
    updates, _ = jax.jit(optimizer.update)(grads, optimizer.init(grads))
    assert bits(updates) == bits(grads)


def test_the_state_keeps_its_types():
    weak = optax.GradientTransformation(lambda _: 0.0, lambda g, count, _: (g, count + 1))
    optimizer = loss_scaled(optax.chain(weak, optax.adam(0.1)))
    state = optimizer.init(jax.tree.map(jnp.bfloat16, PARAMS))
    before = [jax.typeof(leaf) for leaf in jax.tree.leaves(state)]
    after = jax.make_jaxpr(lambda state: optimizer.update(GRADS, state)[1])(state).out_avals
    assert list(after) == before and not any(aval.weak_type for aval in before)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: optax.MultiSteps(x, 1)])
def test_extra_arguments_reach_the_optimizer(wrap):
    times = optax.GradientTransformationExtraArgs(
        lambda _: (), lambda g, state, params=None, *, by: (g * by, state)
    )
    optimizer = loss_scaled(wrap(times))
    assert jax.jit(optimizer.update)(GRADS["b"], optimizer.init(PARAMS["b"]), by=2.0)[0] == 6.0


def test_an_optimizer_without_extra_arguments_ignores_them():
    optimizer = loss_scaled(optax.scale(2.0))
    assert jax.jit(optimizer.update)(GRADS["b"], optimizer.init(PARAMS["b"]), value=1.0)[0] == 6.0


def test_the_check_is_one_comparison_of_a_sum_and_nothing_branches():
    optimizer = loss_scaled(optax.sgd(0.1))
    jaxpr = jax.make_jaxpr(optimizer.update)(GRADS, optimizer.init(PARAMS))
    names = [eqn.primitive.name for eqn in jaxpr.eqns]
    assert (names.count("reduce_sum"), names.count("eq")) == (2, 1)
    assert "cond" not in str(jaxpr)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("initial", 0.5),
        ("initial", np.nan),
        ("initial", "big"),
        ("growth_interval", 0),
        ("growth", 0.5),
        ("backoff", 2),
        ("backoff", 0),
        ("minimum", 0),
        ("maximum", 0.5),
        ("maximum", np.inf),
    ],
)
def test_a_bad_number_is_refused(name, value):
    with pytest.raises(JaxpipeError, match=f"got {name}="):
        loss_scaled(optax.sgd(0.1), **{name: value})


def test_an_optimizer_that_was_not_called_is_refused():
    with pytest.raises(JaxpipeError, match="init and update"):
        loss_scaled(optax.adam)
