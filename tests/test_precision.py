"""Mixed precision, loss scaling and recomputation inside a pipeline."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    MEGATRON,
    assert_close,
    block,
    check_gradient,
    collectives,
    dense,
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

import jaxpipe as jp
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.program import Role


def scaled_step(loss_fn, optimizer, microbatches=4):
    def fn(params, state, batch):
        gradient = jp.value_and_grad(loss_fn, microbatches=microbatches, loss_scale=state.scale)
        loss, grads = gradient(params, batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss, grads

    return fn


def distance(a, b):
    return optax.tree.norm(jax.tree.map(np.subtract, jp.gather(a), jp.gather(b)))


@pytest.mark.slow
def test_everything_at_once():
    inner = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2))
    optimizer = jp.loss_scaled(optax.MultiSteps(inner, 2), initial=2.0**10)
    params, batch = transformer(4, width=16, tied=True), tokens(8)
    fn = scaled_step(jp.autocast(lm_loss, jnp.float16), optimizer)
    mesh, specs = jp.make_mesh(pipe=2, data=2, model=2), (MEGATRON, None, jax.P("data"))
    step = jp.parallelize(mesh, in_specs=specs, schedule="interleaved", remat=True)(fn)
    args = params, optimizer.init(params), batch

    first, plain, exact = step(*args), jax.jit(fn)(*args), jax.jit(jax.grad(lm_loss))(params, batch)
    assert 0 < distance(first[3], exact) <= 2 * distance(plain[3], exact)
    assert distance(first[0], params) == 0  # MultiSteps has only accumulated.
    second = step(*first[:2], batch)
    assert second[1].scale == 2.0**10 and step(*second[:2], batch)[2] < first[2]

    # Each weight is cast once, on its rank. The scale is read only by the last backward job.
    program = step._executable(args, {})[0].compilation.history["unroll"]
    [loop] = program.find(Loop)
    for weight in program.inputs[: len(jax.tree.leaves(params))]:
        casts = [op for op in program.consumers[weight] if op.name == "convert_element_type"]
        if weight.ndim > 1:
            [cast] = casts
            assert program.ops.index(cast) < program.ops.index(loop)
            # Under remat, the last chunk's forward ops run in its backward job.
            assert cast.tag.role is (Role.BACKWARD if cast.tag.chunk == 3 else Role.FORWARD)
        for cast in casts:
            inside = (
                loop.body.inputs[loop.inputs.index(cast.outputs[0]) - 2]
                if cast.outputs[0] in loop.inputs
                else None
            )
            if inside is not None and cast.tag.chunk is not None:
                assert {op.tag.chunk for op in loop.body.consumers[inside]} == {cast.tag.chunk}
    assert {value.dtype for value in loop.outputs} == {np.dtype("float32")}
    after = program.ops[program.ops.index(loop) :]
    assert not any(value.dtype == np.float16 for op in after for value in op.outputs)
    scalars = [value for value in loop.body.inputs if not value.ndim and value.is_inexact]
    readers = {(op.tag.role, op.tag.chunk) for v in scalars for op in loop.body.consumers[v]}
    assert readers == {(Role.BACKWARD, 3)}


@pytest.mark.parametrize("schedule", ["interleaved", "zb_v"])
def test_an_overflow_on_one_rank_in_one_microbatch_skips_every_ranks_update(schedule):
    blow_up = jax.custom_vjp(lambda x, factor: x)
    blow_up.defvjp(lambda x, factor: (x, factor), lambda factor, g: (g * factor, None))

    def loss_fn(params, batch):
        x = blow_up(dense(params[0], batch["x"]), batch["factor"])
        return mlp_loss(params[1:], batch | {"x": jp.boundary(x)})

    optimizer, params = jp.loss_scaled(optax.adamw(1e-2)), mlp([8] * 5)
    fn = scaled_step(loss_fn, optimizer)
    step = jp.parallelize(
        jp.make_mesh(pipe=2, data=2), in_specs=(None, None, jax.P("data")), schedule=schedule
    )(lambda *args: fn(*args)[:2])
    batch = regression(8) | {"factor": np.ones((8, 1), "float32")}
    params, state = step(params, optimizer.init(params), batch)
    batch["factor"][5] = np.inf
    new_params, new_state = step(params, state, batch)
    before, after = (
        jp.gather((params, state.inner_state)),
        jp.gather((new_params, new_state.inner_state)),
    )
    assert [x.tobytes() for x in jax.tree.leaves(before)] == [
        x.tobytes() for x in jax.tree.leaves(after)
    ]
    assert new_state.scale == state.scale / 2
    assert (
        sum("pipe" in axes for _, axes, _ in collectives(step, params, state, batch, in_loop=False))
        == 1
    )


def test_scaling_rescues_a_gradient_that_underflows():
    def tiny(params, batch):
        return 1e-7 * mlp_loss(params, batch)

    args, mesh = (mlp([8] * 3), regression(8)), jp.make_mesh(pipe=2)
    exact = jax.grad(tiny)(*args)
    errors = []
    for scale in None, 2.0**22:
        fn = jp.value_and_grad(jp.autocast(tiny, jnp.float16), microbatches=2, loss_scale=scale)
        errors.append(distance(jp.parallelize(mesh)(fn)(*args)[1], exact) / optax.tree.norm(exact))
    assert errors[0] > 0.5 and errors[1] < 0.005


@pytest.mark.parametrize("master", ["bfloat16", "float32"])
@pytest.mark.parametrize("decorated", [False, True])
def test_256_bfloat16_gradients_are_summed_in_float32(decorated, master):
    def loss_fn(params, x):
        first, second = (w.astype("bfloat16") for w in params)
        return (jp.boundary(x * first) * second).sum()

    x = np.random.default_rng(0).uniform(1, 2, (256, 3)).astype(jnp.bfloat16)
    fn = jp.value_and_grad(loss_fn, microbatches=256, grad_dtype="float32")
    fn = jp.parallelize(jp.make_mesh(pipe=2))(fn) if decorated else fn
    want = x.astype("float32").mean(0)
    assert_close(fn([jnp.ones(3, master)] * 2, x)[1], [want, want])


def test_the_gradients_type():
    args = jax.tree.map(lambda x: x.astype(jnp.bfloat16), (mlp([8] * 3), regression(2)))
    for options, dtype in [({}, "bfloat16"), ({"loss_scale": 8.0}, "float32")]:
        _, grads = jax.eval_shape(jp.value_and_grad(mlp_loss, microbatches=2, **options), *args)
        assert {leaf.dtype.name for leaf in jax.tree.leaves(grads)} == {dtype}


@pytest.mark.parametrize("stack", [False, True])
def test_under_o2_hand_offs_are_narrow_and_weights_are_cast_outside_the_loop(stack):
    params = stacked(transformer(2, width=16)) if stack else transformer(2, width=16)
    fn = jp.value_and_grad(jp.autocast(lm_loss, jnp.bfloat16, level="O2"), microbatches=4)
    step, args = (
        jp.parallelize(jp.make_mesh(pipe=2), schedule="eager_1f1b")(fn),
        (params, tokens(4)),
    )
    assert {aval.dtype.name for _, _, aval in collectives(step, *args, in_loop=True)} == {
        "bfloat16"
    }
    narrowed = [
        eqn.outvars[0].aval.shape
        for eqn, around in emitted(step, *args)
        if "scan" in around and eqn.params.get("new_dtype") == jnp.bfloat16
    ]
    assert narrowed and not {shape[-2:] for shape in narrowed} & {(16, 16), (16, 32), (32, 16)}


POLICY = jax.checkpoint_policies.dots_with_no_batch_dims_saveable


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("schedule", "remat", "stack"),
    [
        ("gpipe", True, False),
        ("1f1b", True, True),
        ("zb_v", POLICY, False),
        ("v_half", True, False),
    ],
)
def test_remat_changes_no_result_even_with_dropout(schedule, remat, stack):
    def loss_fn(params, batch, key):
        def drop(x):
            return x * jax.random.bernoulli(key, 0.9, x.shape)

        return lm_loss(params, batch, partial(block, between=drop))

    args = stacked(transformer(4)) if stack else transformer(4), tokens(4), jax.random.key(0)
    options = {"schedule": schedule, "remat": remat, "grad": {"rng_argnums": 2}}
    check_gradient(loss_fn, jp.make_mesh(pipe=2), *args, **options)


@pytest.mark.parametrize("schedule", ["eager_1f1b", "zb_h1"])
@pytest.mark.parametrize(("remat", "again"), [(False, 0), (True, 2), (POLICY, 0)])
def test_only_remat_does_work_twice_and_not_in_the_last_chunk(schedule, remat, again):
    fn = jp.value_and_grad(mlp_loss, microbatches=4)
    step = jp.parallelize(jp.make_mesh(pipe=3), schedule=schedule, remat=remat)(fn)
    names = [eqn.primitive.name for eqn, _ in emitted(step, mlp([3, 4, 5, 8]), regression(4, 3))]
    assert names.count("dot_general") == 3 + 5 + again


@pytest.mark.parametrize("stack", [False, True])
def test_a_split_backward_pass_does_no_product_twice(stack):
    def products(schedule):
        loss_fn = partial(lm_loss, layer=jax.checkpoint(block))
        step = jp.parallelize(jp.make_mesh(pipe=2), schedule=schedule)(
            jp.value_and_grad(loss_fn, microbatches=4)
        )
        params = stacked(transformer(4)) if stack else transformer(2)
        return sum(e.primitive.name == "dot_general" for e, _ in emitted(step, params, tokens(4)))

    assert products("zb_h1") == products("eager_1f1b")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_users_checkpoint_keeps_its_saving(ranks):
    def wide(p, x):
        return x + jnp.tanh(x @ p["up"]) @ p["down"]

    def memory(layer):
        def loss_fn(params, x):
            for p in params:
                x = layer(p, x)
            return x.sum()

        params = [{"up": normal(0, 4, 256), "down": normal(1, 256, 4)}] * 16
        step = jp.parallelize(jp.make_mesh(pipe=ranks), schedule="eager_1f1b")(
            jp.value_and_grad(loss_fn, microbatches=4)
        )
        return step.lower(params, normal(2, 1024, 4)).compile().memory_analysis().temp_size_in_bytes

    assert memory(jax.checkpoint(wide)) < 0.5 * memory(wide)


def test_a_cast_under_a_checkpoint_doesnt_round_the_summed_gradient():
    @jax.checkpoint
    def layer(w, x):
        return x @ w.astype("bfloat16")

    def loss_fn(params, x):
        return layer(params[1], layer(params[0], x)).astype("float32").sum()

    # Each micro-batch's gradient is exact in bfloat16, and their sum, 257, is not.
    x, params = jnp.array([[256], [1]], "bfloat16"), [np.ones((1, 1), "float32")] * 2
    step = jp.parallelize(jp.make_mesh(pipe=2))(jp.value_and_grad(loss_fn, microbatches=2))
    assert [grad.item() for grad in step(params, x)[1]] == [128.5, 128.5]
