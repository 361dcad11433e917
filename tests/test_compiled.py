"""What the compiled program does and doesn't do."""

import re
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    assert_close,
    bytes_per_device,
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
    train_step,
    transformer,
)
from jax import lax

import jaxpipe as jp
from benchmarks.limits import loop_of
from jaxpipe.backend import guards
from jaxpipe.backend.routines import Added, Stored
from jaxpipe.ir.jaxprs import from_jaxpr

ADAM = optax.adamw(1e-2)


def training(loss_fn, params, batch, microbatches, ranks=2, **options):
    fn = train_step(loss_fn, ADAM, microbatches)
    step = jp.parallelize(jp.make_mesh(pipe=ranks), donate_argnums=(0, 1), **options)(
        lambda *args: fn(*args)[:3]
    )
    return step, (params, ADAM.init(params), batch)


def copies_in_loop(step, args):
    """The copies of a stash or an accumulator in the compiled program, other than of new zeros."""
    [loop] = [
        e
        for e, around in emitted(step, *args)
        if e.primitive.name == "scan" and "scan" not in around
    ]
    # A micro-batch's arrays have 5 tokens. What is larger than any of them is a buffer.
    shapes = {",".join(map(str, var.aval.shape)) for var in loop.outvars if var.aval.size >= 256}
    assert shapes
    computations = step.lower(*args).compile().as_text().split("\n\n")
    inner = [text for text in computations if not text.lstrip().startswith("ENTRY")]
    found = re.findall(r"= \w+\[([\d,]+)\]\S* copy\(%?(?!param_|\w*broadcast)", "\n".join(inner))
    return [shape for shape in found if shape in shapes]


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("form", ["equal", "stacked", "uneven"])
@pytest.mark.parametrize("schedule", ["interleaved", "zb_h1"])
def test_no_stash_or_accumulator_is_copied_in_the_loop(schedule, form):
    params, batch = transformer(4, width=16), tokens(8, length=5)
    setups = {
        "equal": (lm_loss, params, batch),
        "stacked": (lm_loss, stacked(params), batch),
        "uneven": (mlp_loss, mlp([8, 40, 33, 50, 8]), regression(40)),
    }
    assert not copies_in_loop(*training(*setups[form], 8, schedule=schedule))


def test_the_search_for_copies_finds_those_of_a_careless_guard(monkeypatch):
    def careless(due, run, job, written):
        return jax.tree.map(
            partial(jnp.where, due), lax.cond(due, partial(run, job), list, written), written
        )

    monkeypatch.setattr(guards, "by_cond", careless)
    assert copies_in_loop(*training(lm_loss, transformer(2, width=16), tokens(8, length=5), 8))


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "eager_1f1b", "interleaved", "zb_v", "auto"])
def test_code_and_memory_dont_grow_with_microbatches(schedule):
    sizes = []
    for count in 16, 64:
        params = transformer(2, width=16, vocabulary=4096)
        # A head that spans stashes no logits, which are most of what would grow.
        options = {"schedule": schedule, "span": schedule == "auto"}
        step, args = training(lm_loss, params, tokens(count, length=16), count, **options)
        compiled = step.lower(*args).compile()
        sizes.append(
            (compiled.as_text().count(" = "), compiled.memory_analysis().temp_size_in_bytes)
        )
    code, memory = np.divide(*sizes[::-1])
    assert abs(code - 1) < 0.01
    assert memory > 2 if schedule == "gpipe" else abs(memory - 1) < 0.01


@pytest.mark.parametrize(("layers", "schedule"), [(8, "interleaved"), (7, "1f1b"), (8, "zb_v")])
def test_equal_blocks_send_no_weight(layers, schedule):
    step, args = training(
        mlp_loss, mlp([512] * (layers + 1)), regression(4, 512, 512), 4, 4, schedule=schedule
    )
    assert {(name, aval.size) for name, _, aval in collectives(step, *args)} == {
        ("ppermute", 512),
        ("psum", 1),
    }


def test_equal_chunks_share_code():
    def products(ranks):
        step, args = training(
            mlp_loss, mlp([8] * (ranks + 1)), regression(8), 8, ranks, schedule="eager_1f1b"
        )
        names = [eqn.primitive.name for eqn, _ in emitted(step, *args)]
        return names.count("dot_general"), names.count("sqrt")

    assert products(3) == (2 + 3 + 3, 2)
    # The first layer isn't rolled with the others, so its update is staged too. XLA merges the two.
    assert products(6) == products(8) == (2 + 3 + 3, 2 + 2)


def test_a_second_call_neither_compiles_nor_moves_and_donates(caplog):
    def fn(params, batch, rate, count):
        loss, grads = jp.value_and_grad(mlp_loss, microbatches=2)(params, batch)
        return jax.tree.map(lambda p, g: p - rate * g, params, grads), count + 1, loss

    step = jp.parallelize(jp.make_mesh(pipe=2), donate_argnums=0)(fn)
    start, batch = mlp([8, 4, 4, 8]), regression(4)
    with jax.log_compiles():
        params, count, _ = step(start, batch, 0.1, 0)
        assert "Compiling" in caplog.text
        caplog.clear()
        assert step.place(params, batch, 0.2, count)[0][0]["w"] is params[0]["w"]
        got = step(params, batch, 0.2, count)
        assert "Compiling" not in caplog.text
    assert_close(got, jax.jit(fn)(fn(start, batch, 0.1, 0)[0], batch, 0.2, 1))
    with pytest.raises(RuntimeError, match=r"deleted|donated"):
        np.asarray(params[0]["w"] + 1)


def test_static_and_keyword_arguments():
    def fn(params, power, batch, *, scale):
        loss, _ = jp.value_and_grad(mlp_loss, microbatches=2)(params, batch)
        return scale * loss ** len(power)

    step = jp.parallelize(jp.make_mesh(pipe=2), static_argnums=1)(fn)
    for power in "a", "ab":
        args = mlp([8] * 3), power, regression(4)
        assert_close(step(*args, scale=2.0), fn(*args, scale=2.0))


@pytest.mark.parametrize("stack", [False, True])
def test_init_builds_each_leaf_where_it_will_live(stack):
    def make():
        keys = jax.random.split(jax.random.key(0), 8)
        layers = jax.vmap(lambda key: {"w": jax.random.normal(key, (64, 64)), "b": jnp.zeros(64)})
        params = (
            layers(keys) if stack else [jax.tree.map(lambda x: x[0], layers(k[None])) for k in keys]
        )
        return params, ADAM.init(params)

    def loss_fn(params, batch):
        each = [jax.tree.map(lambda w, i=i: w[i], params) for i in range(8)] if stack else params
        return mlp_loss(each, batch)

    step, (*_, batch) = training(loss_fn, make()[0], regression(4, 64, 64), 4, 4)
    state = step.init(make, jax.eval_shape(lambda: batch))
    assert_close(state, make())
    total = sum(leaf.nbytes for leaf in jax.tree.leaves(state))
    assert max(bytes_per_device(state).values()) < 1.01 * total / 4
    placed = step.place(*state, batch)
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: a is b, placed[:2], state)))


@pytest.mark.parametrize("schedule", ["eager_1f1b", "interleaved", "zb_v"])
@pytest.mark.parametrize("platform", ["tpu", "cpu"])
def test_a_hand_off_with_slack_travels_beside_a_job_unless_it_blocks(schedule, platform, emit_for):
    emit_for(platform)
    step, args = training(mlp_loss, mlp([8] * 5), regression(8), 8, schedule=schedule)
    [loop] = [eqn for eqn, _ in emitted(step, *args) if eqn.primitive.name == "scan"]
    body = from_jaxpr(loop.params["jaxpr"], final=True)
    behind = {value: set() for value in body.inputs}
    for op in body.ops:
        behind |= dict.fromkeys(op.outputs, {op}.union(*(behind[value] for value in op.inputs)))

    def having(name):
        return [op for op in body.ops if any(inner.name == name for inner in op.walk())]

    def waits(a, b):
        return b in behind[a.outputs[0]]

    free = [
        any(not waits(x, job) and not waits(job, x) for job in having("dot_general"))
        for x in having("ppermute")
    ]
    if platform == "cpu":
        assert not any(free)
    else:
        assert any(free) if schedule == "zb_v" else free == [True, True]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("platform", ["gpu", "tpu"])
@pytest.mark.parametrize("schedule", ["interleaved", "zb_v"])
def test_an_accelerators_form_of_the_loop_gives_the_same(schedule, platform, emit_for):
    """Ranks differ, so buffers are flattened, and the stack's layers fill whole tiles of them."""

    def loss_fn(params, batch):
        x = jnp.tanh(batch["x"] @ params["first"])
        x, _ = lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["stack"])
        return mlp_loss(params["rest"], batch | {"x": jp.boundary(x)})

    emit_for(platform)
    params = {"first": normal(0, 8, 256), "stack": normal(1, 3, 256, 256, scale=0.05)}
    params["rest"] = mlp([256, 700, 128, 8])
    mesh, batch = jp.make_mesh(pipe=2), regression(128)
    step, _ = check_gradient(loss_fn, mesh, params, batch, schedule=schedule)
    plan = loop_of(step, params, batch).plan
    assert plan.accumulators
    streamed = {type(end) for ends in plan.streamed.values() for end in ends.values()}
    assert streamed == ({Added, Stored} if platform == "tpu" else set())  # A GPU's job has no scan.


@pytest.mark.parametrize("stacks", [False, True])
def test_a_tpus_backward_products_get_their_large_operands_ready_made(stacks, emit_for):
    def loss_fn(params, x):
        layer = lambda x, w: (jnp.sin(x @ w), None)  # noqa: E731
        x = lax.scan(layer, x, params)[0] if stacks else reduce(lambda *a: layer(*a)[0], params, x)
        return jnp.mean(x)

    emit_for("tpu")
    params = normal(0, 4, 8, 8, scale=0.3)
    args = params if stacks else list(params), normal(1, 2**16, 8)
    step, _ = check_gradient(loss_fn, jp.make_mesh(pipe=2), *args, microbatches=2)
    equations = [eqn for eqn, _ in emitted(step, *args)]
    makers = {x: eqn.primitive.name for eqn in equations for x in eqn.outvars}
    products = [eqn for eqn in equations if eqn.primitive.name == "dot_general"]
    operands = {makers.get(x) for eqn in products for x in eqn.invars}
    assert "optimization_barrier" in operands and "mul" not in operands  # By the sine's slope.


def test_a_buffer_of_more_entries_than_an_index_can_count():
    shapes = [(2**15, 2**17), (2**17, 2**14), (2**14, 2**18), (2**18, 8)]
    params = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    x = jax.ShapeDtypeStruct((2**17, 2**15), "float32")

    def loss_fn(params, x):
        return jnp.sum(jnp.sin(jnp.sin(jnp.sin(x @ params[0]) @ params[1]) @ params[2]) @ params[3])

    step = jp.parallelize(jp.make_mesh(pipe=2), schedule="gpipe")(
        jp.value_and_grad(loss_fn, microbatches=4)
    )
    plan = loop_of(step, params, x).plan
    assert plan.accumulators and plan.jobs.min() == -1
    assert max({**plan.allocation.rows, **plan.accumulator_rows}.values()) < 2**31


def test_a_step_follows_jaxs_settings_as_jit_does():
    def fn(key):
        x = jax.random.normal(key, (4, 4))
        return x @ x

    step, key = jp.parallelize(jp.make_mesh(pipe=1))(fn), jax.random.key(0)
    step(key)
    for setting in jax.threefry_partitionable(False), jax.enable_x64():
        with setting:
            assert_close(step(key), jax.jit(fn)(key))
    with jax.default_matmul_precision("default"):
        assert "HIGHEST" not in step.lower(key).as_text()
