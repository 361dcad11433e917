"""A scan over time that reads a table of weights looks like thousands of layers."""

import itertools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import check, normal
from jax import lax
from jax.sharding import AbstractMesh

import jaxpipe as jp
from jaxpipe.passes.cut.balance import balance


def loss_fn(params, x, reverse=False):
    for w in params["layers"]:

        def step(h, position, w=w):
            return jnp.tanh(h @ w + position), h.mean()

        x, means = lax.scan(step, x, params["positions"], reverse=reverse)
    return x.mean() + means.mean()


def parameters(layers, steps):
    weights = [normal(i, 4, 4, scale=0.3) for i in range(layers)]
    return {"layers": weights, "positions": normal(9, steps, 4)}


def form(is_plain, loss_fn):
    """A gradient, and the options that micro-batch it."""
    if is_plain:
        return jax.value_and_grad(loss_fn), {"microbatches": 2}
    return jp.value_and_grad(loss_fn, microbatches=2), {}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("is_plain", [False, True])
def test_planning_takes_little_memory_for_each_step(is_plain):
    fn, options = form(is_plain, loss_fn)
    step, steps = jp.parallelize(AbstractMesh((2,), ("pipe",)), **options)(fn), 8192
    params = parameters(2, steps)
    tracemalloc.start()
    try:
        step.plan(params, normal(3, 4, 4))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2000 * steps


@pytest.mark.parametrize(("is_plain", "reverse"), [(False, True), (True, False)])
@pytest.mark.slow
def test_a_cut_within_a_scan_over_time(is_plain, reverse):
    fn, options = form(is_plain, lambda params, x: loss_fn(params, x, reverse))
    check(fn, jp.make_mesh(pipe=2), parameters(1, 1031), normal(3, 4, 4), rtol=1e-4, **options)


def test_a_list_of_counts_counts_every_step():
    fn = jp.value_and_grad(loss_fn, microbatches=2)
    step = jp.parallelize(AbstractMesh((2,), ("pipe",)), cut=[1000, 31])(fn)
    program = step.plan(parameters(1, 1031), normal(3, 4, 4)).program(after="cut")
    assert "length=1000" in program and "length=31" in program


def test_balance_finds_what_trying_every_cut_finds():
    rng = np.random.default_rng(0)
    for _ in range(300):
        count, chunks = rng.integers(1, 11), rng.integers(1, 5)
        costs, allowed = rng.integers(4, size=count) * 1.0, rng.random((count, chunks)) > 0.1

        def price(owners, costs=costs):
            sums = np.bincount(owners, costs)
            return sums.max(), (sums**2).sum()

        cuts = itertools.combinations(range(1, count), chunks - 1)
        every = (np.searchsorted(cut, range(count), "right").tolist() for cut in cuts)
        valid = [owners for owners in every if allowed[range(count), owners].all()]
        found = balance(costs, allowed)
        assert found in valid if valid else found is None
        assert not valid or price(found) == min(map(price, valid))
