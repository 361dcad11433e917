"""What the tick loop avoids: code, hand-offs and passes over memory that nothing needs."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    check_gradient,
    collectives,
    emitted,
    lm_loss,
    mlp,
    mlp_loss,
    normal,
    regression,
    stacked,
    tokens,
    transformer,
)
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import jaxpipe as jp
from benchmarks.limits import loop_of

H100 = jp.Hardware.named("h100")


def planned(loss_fn, ranks=2, microbatches=4, **options):
    fn = jp.value_and_grad(loss_fn, microbatches=microbatches)
    return jp.parallelize(AbstractMesh((ranks,), ("pipe",)), **options)(fn)


def count(step, args, name):
    return sum(eqn.primitive.name == name for eqn, _ in emitted(step, *args))


def scanned_loss(params, x):
    x, _ = lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params)
    return jnp.mean(x**2)


@pytest.mark.parametrize("schedule", ["interleaved", "zb_interleaved"])
def test_more_chunks_of_a_stack_add_no_code(schedule):
    args = jax.ShapeDtypeStruct((48, 1024, 1024), "f4"), jax.ShapeDtypeStruct((64, 1024), "f4")
    steps = (planned(scanned_loss, schedule=schedule, chunks=n) for n in (2, 4, 8))
    assert len({count(step, args, "dot_general") for step in steps}) == 1


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("stacks", [False, True])
def test_a_ranks_like_chunks_share_a_routine_and_keep_their_own_weights(stacks):
    params = transformer(12 if stacks else 6)
    args = stacked(params) if stacks else params, tokens(4)
    options = {"schedule": "zb_interleaved", "chunks": 3, "span": True}
    step, _ = check_gradient(lm_loss, jp.make_mesh(pipe=2), *args, **options)
    shared = [len(routine.tasks) for routine in loop_of(step, *args).plan.routines]
    assert sorted(shared) == [1, 1, 1, 6, 6, 6]


def test_large_layers_in_a_list_are_not_copied_to_share_a_routine():
    args = jax.eval_shape(lambda: mlp([512] * 9)), regression(8, 512, 512)
    assert not loop_of(planned(mlp_loss, chunks=4), *args).plan.weights


@pytest.mark.parametrize("hardware", [None, "h100"])
@pytest.mark.parametrize("schedule", ["gpipe", "zb_h1", "zb_v", "v_half"])
def test_no_hand_off_runs_in_a_tick_in_which_no_rank_sends(schedule, hardware):
    step = planned(mlp_loss, 4, 16, schedule=schedule, hardware=hardware)
    args = mlp([8] * 9), regression(16)
    table, needed = loop_of(step, *args).table, set()
    ranks = dict(enumerate(table.placement))
    for tick, jobs in enumerate(table.ticks):
        for kind, chunk, _ in filter(None, jobs):
            reader = {"F": chunk + 1, "B": chunk - 1, "W": chunk}[kind]
            if shift := (ranks.get(reader, ranks[chunk]) - ranks[chunk]) % 4:
                needed.add((tick, shift))
    hand_offs = [each for each in step.plan(*args).collectives if each.phase == "hand-off"]
    assert sum(each.runs[0] for each in hand_offs) == len(needed)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("span", [False, True])
def test_each_device_of_a_rank_sends_a_part_of_a_hand_off_over_a_slow_network(span):
    args, mesh = (transformer(2), tokens(8)), jp.make_mesh(pipe=2, model=2)
    specs = jp.rules({"/up$": P(None, "model"), "/down$": P("model")}), None

    def sent(hardware):
        step, _ = check_gradient(lm_loss, mesh, *args, in_specs=specs, hardware=hardware, span=span)
        return {
            x.size for name, _, x in collectives(step, *args, in_loop=True) if name == "ppermute"
        }

    assert sent(H100) == {2 * 4 * 8}
    assert sent(replace(H100, node_size=2, network_bandwidth=1e6)) == {4 * 8}


@pytest.mark.parametrize("chip", ["h100", "v5p"])
def test_an_accelerator_flattens_unlike_ranks_only_to_fit(chip):
    args = jax.eval_shape(lambda: mlp([1024, 4096, 512, 8192, 128])), regression(512, 1024, 128)
    roomy = planned(mlp_loss, hardware=chip).plan(*args)
    tight = replace(jp.Hardware.named(chip), memory=roomy.memory.total)
    flat = planned(mlp_loss, hardware=tight).plan(*args)
    assert roomy.memory.gradients == sum(4 * x.size for x in jax.tree.leaves(args[0]))
    assert flat.memory.gradients < 0.7 * roomy.memory.gradients and flat.seconds > roomy.seconds


def test_slow_arithmetic_is_stashed_and_not_computed_again():
    def loss_fn(params, x):
        for w in params:
            x = jax.nn.gelu(x @ w)
        return x.sum()

    args = [normal(i, 64, 64) for i in range(4)], np.ones((64, 64), "f4")
    fast, slow = (
        planned(loss_fn, schedule="eager_1f1b", cut=[2, 2], hardware=replace(H100, vector_flops=n))
        for n in (1e14, 1e9)
    )
    assert (count(fast, args, "tanh"), count(slow, args, "tanh")) == (8, 4)
    assert slow.plan(*args).memory.stash > fast.plan(*args).memory.stash
