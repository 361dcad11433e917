"""Under `jax_debug_nans`, a step names the line that made the NaN."""

import inspect

import jax
import jax.numpy as jnp
import pytest
from helpers import dense, mlp, regression

import jaxpipe as jp


def in_the_forward_pass(x):
    return jnp.log(x - 2)


def in_the_backward_pass(x):
    return jnp.sqrt(x - x) * 0 + x


def after_harmless_nans(x):
    return jnp.log(jnp.where(x < 9, x / jnp.std(x), jnp.sqrt(-jnp.ones(8))) - 99)


def an_infinity(x):
    return 1 / (x - x)


def failing_step(fault=lambda x: x, after=lambda x: x, **options):
    def loss_fn(params, batch):
        return jnp.mean(dense(params[1], fault(dense(params[0], batch["x"]))))

    @jp.parallelize(jp.make_mesh(pipe=2, data=2), in_specs=(None, jax.P("data")), **options)
    def train_step(params, batch):
        _, grads = jp.value_and_grad(loss_fn, microbatches=2)(params, batch)
        return jax.tree.map(lambda w, g: w - after(g), params, grads)

    return train_step


def line_of(fn):
    return f"test_nans.py:{inspect.getsourcelines(fn)[1] + 1}, in {fn.__name__}"


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("place", "fn", "words"),
    [
        ("fault", in_the_forward_pass, "is log."),
        ("fault", in_the_backward_pass, "in the backward pass."),
        ("fault", after_harmless_nans, "is log."),
        ("after", in_the_forward_pass, "is log."),
    ],
)
def test_the_error_names_the_line(place, fn, words):
    step = failing_step(**{place: fn}, donate_argnums=0)
    with jax.debug_nans(), pytest.raises(FloatingPointError) as caught:
        step(mlp([8] * 3), regression(4))
    assert type(caught.value) is FloatingPointError
    for expected in "train_step returns a NaN in result[0]['b']", words, line_of(fn):
        assert expected in str(caught.value)


def test_only_a_call_that_is_checked_keeps_its_donated_arguments():
    step = failing_step(donate_argnums=0)
    params, batch = step.place(mlp([8] * 3), regression(4))
    for checked in True, False, True, False:
        with jax.debug_nans(checked):
            old, params = params, step(params, batch)
        assert old[0]["w"].is_deleted() != checked


def test_a_nan_in_an_argument_is_named():
    batch = regression(4)
    batch["x"][3, 0] = float("nan")
    with jax.debug_nans(), pytest.raises(FloatingPointError, match=r"the argument batch\['x'\]"):
        failing_step()(mlp([8] * 3), batch)


def test_an_infinity_is_found_too():
    with jax.debug_infs(), pytest.raises(FloatingPointError, match=line_of(an_infinity)):
        failing_step(after=an_infinity)(mlp([8] * 3), regression(4))


def test_for_a_large_step_the_error_says_how_to_rerun(monkeypatch):
    monkeypatch.setattr("jaxpipe.runtime.nans._LARGEST_RERUN", 0)
    step, args = failing_step(in_the_forward_pass), (mlp([8] * 3), regression(4))
    with jax.debug_nans():
        with pytest.raises(FloatingPointError, match=r"train_step.__wrapped__\(\*jaxpipe.gather"):
            step(*args)
        with jax.disable_jit(), pytest.raises(FloatingPointError, match="nan"):
            step.__wrapped__(*jp.gather(args))
