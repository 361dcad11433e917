"""What is traced and compiled on the way to a step's first results: nothing twice."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, mlp, mlp_loss, regression
from jax.sharding import PartitionSpec as P

import jaxpipe as jp
from jaxpipe.ir import compat
from jaxpipe.runtime import initialize

ADAM, BATCH = optax.adam(1e-2), regression(8)


@pytest.fixture
def compiled():
    """The names of the programs that XLA compiles."""
    names = []

    def note(event, _, fun_name=None, **__):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    yield names
    jax.monitoring.unregister_event_duration_listener(note)


def decorated(traces, mesh=None):
    mesh = mesh or jp.make_mesh(pipe=2, data=2)

    @jp.parallelize(mesh, in_specs=(None, None, P("data")), microbatches=2)
    def train(params, state, batch):
        traces.append(1)
        updates, state = ADAM.update(jax.grad(mlp_loss)(params, batch), state)
        return optax.apply_updates(params, updates), state

    return train


@pytest.mark.parametrize("way", ["numpy", "one device", "place"])
def test_two_calls_trace_and_compile_one_program(way, compiled):
    params, traces = mlp([8] * 5), []
    step, state = decorated(traces), (params, ADAM.init(params))
    state = jax.device_put(state) if way == "one device" else jax.tree.map(np.asarray, state)
    compiled.clear()
    if way == "place":
        *state, _ = step.place(*state, BATCH)
    step(*step(*state, BATCH), BATCH)
    assert (traces, compiled) == ([1], ["jit(train)"])


def test_on_an_explicit_mesh_a_placed_batch_needs_no_second_program(compiled):
    params, traces = mlp([8] * 5), []
    step = decorated(traces, jax.make_mesh((2, 2), ("pipe", "data")))
    state = jax.tree.map(np.asarray, (params, ADAM.init(params)))
    want = state
    for _ in range(4):
        want = jax.jit(step.__wrapped__)(*want, BATCH)
    compiled.clear()
    *state, placed = step.place(*state, BATCH)
    for batch in placed, BATCH:
        state = step(*state, batch)
    traces.clear()
    for batch in placed, BATCH:
        state = step(*state, batch)
    assert (traces, compiled) == ([], ["jit(train)"])
    assert_close(state, want)


def split_keys(count):
    return list(jax.random.split(jax.random.key(0), count))


def folded_raw_keys(count):
    return [jax.random.fold_in(jax.random.PRNGKey(0), i) for i in range(count)]


@pytest.mark.parametrize("keys_of", [split_keys, folded_raw_keys])
def test_init_compiles_equal_draws_once_on_each_rank(keys_of, monkeypatch):
    def make():
        scales = [0.1] * 11 + [0.2]
        params = [
            {"w": scale * jax.random.normal(key, (8, 8)), "b": jnp.zeros(8)}
            for scale, key in zip(scales, keys_of(12), strict=True)
        ]
        return params, ADAM.init(params)

    draws, compile = [], initialize._compile

    def counting(program, shardings):
        draws.extend(op for op in program.ops if op.name == "random_bits")
        return compile(program, shardings)

    monkeypatch.setattr(initialize, "_compile", counting)
    assert_close(decorated([]).init(make, BATCH), make())
    assert len(draws) == 3


def test_init_with_draws_that_share_keys_and_results():
    given = jax.device_put(jax.random.key(3), jax.devices()[5])

    def make():
        a, b, c = jax.random.split(jax.random.key(0), 3)
        twice, shared = jax.random.uniform(a, (4,)), jax.random.uniform(b, (4,))
        derived = jax.random.fold_in(c, jax.random.bits(c))
        others = [jax.random.uniform(key, (4,)) for key in (a, c, derived, given)]
        return ([twice, twice, shared, shared + twice, *others, a, b, jax.random.split(c)],)

    step = jp.parallelize(jp.make_mesh(data=1))(lambda state: state)
    assert_close(step.init(make), jax.device_get(make()))


@pytest.mark.skipif(compat.CPU_DROPS_BARRIERS, reason="This XLA sees the offsets anyway.")
def test_a_cpu_gets_no_more_distinct_kernels_for_more_layers():
    def kernels(layers):
        params = mlp([8] * (layers + 1))
        text = decorated([]).lower(params, ADAM.init(params), BATCH).compile().as_text()
        bodies = re.findall(r"^%fused\S+ (.*?)^\}", text, re.S | re.M)
        return len({re.sub(r", metadata=\{.*?\}|%[\w.\-]+|param_[\d.]+", "", x) for x in bodies})

    if jax.default_backend() != "cpu":
        pytest.skip("Only a CPU's compiler is handed hidden offsets.")
    assert 0 < kernels(16) < 1.2 * kernels(8)
