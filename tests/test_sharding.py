"""Data, tensor, sequence, expert and fully sharded parallelism, alone and inside a pipeline."""

import warnings
from collections import Counter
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
    bytes_per_device,
    check,
    check_gradient,
    check_training,
    collectives,
    dense,
    emitted,
    lm_loss,
    mlp,
    mlp_loss,
    norm,
    normal,
    regression,
    stacked,
    tokens,
    train_step,
    transformer,
)
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxpipe as jp

SGD = optax.sgd(0.02, momentum=0.9)
FSDP = jp.rules({r"/(q|k|v|up|out|down|embed|head)$": P("data")})
BOTH = jp.rules(
    {r"/(q|k|v|up|head)$": P("data", "model"), r"/(out|down|embed)$": P("model", "data")}
)
STYLES = {
    "megatron": {"in_specs": (MEGATRON, None, P("data"))},
    "zero": {"in_specs": (MEGATRON, None, P("data")), "zero_axis": "data"},
    "fsdp": {"in_specs": (FSDP, None, P(("data", "model")))},
    "fsdp+megatron": {"in_specs": (BOTH, None, P("data"))},
}


def sequence_parallel(p, x):
    return block(p, x, between=lambda x: jp.shard(x, P("data", "model")))


def kinds(step, *args, **options):
    return Counter((name, axes) for name, axes, _ in collectives(step, *args, **options))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("style", "schedule", "layer", "stack"),
    [
        ("megatron", "interleaved", block, False),
        ("megatron", "zb_v", sequence_parallel, False),
        ("zero", "1f1b", block, False),
        ("zero", "eager_1f1b", sequence_parallel, True),
        ("fsdp", "gpipe", block, False),
        ("fsdp", "zb_h1", block, True),
        ("fsdp+megatron", "zb_interleaved", block, False),
        ("fsdp+megatron", "v_half", sequence_parallel, True),
    ],
)
def test_every_style_inside_a_pipeline(style, schedule, layer, stack):
    params, options = transformer(4), STYLES[style]
    if stack:
        params = stacked(params)
        rules = {p.pattern: spec for p, spec in options["in_specs"][0].entries}
        deeper = {f"layers.*{k}": P(None, *spec) for k, spec in rules.items()}
        options = options | {"in_specs": (jp.rules(deeper | rules), *options["in_specs"][1:])}
    fn = train_step(partial(lm_loss, layer=layer), SGD, 2)
    mesh, state = jp.make_mesh(pipe=2, data=2, model=2), (params, SGD.init(params))
    check_training(fn, mesh, state, tokens(8), steps=2, schedule=schedule, **options)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("style", STYLES)
def test_every_style_with_plain_jax_grad(style):
    def fn(params, state, batch):
        loss, grads = jax.value_and_grad(lm_loss)(params, batch)
        updates, state = SGD.update(grads, state)
        return optax.apply_updates(params, updates), state, loss

    params, mesh = transformer(1), jp.make_mesh(data=2, model=2)
    check_training(fn, mesh, (params, SGD.init(params)), tokens(8), steps=2, **STYLES[style])


def head_major(p, x):
    qkv = (norm(x, p["norm1"]) @ p["qkv"]).reshape(*x.shape[:2], 2, 3, -1)
    attended = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=3), is_causal=True)
    x = x + attended.reshape(x.shape) @ p["out"]
    return x + jax.nn.gelu(norm(x, p["norm2"]) @ p["up"]) @ p["down"]


def without_norms(p, x):
    x = x + ((x @ p["q"]) * (x @ p["k"]) * (x @ p["v"])) @ p["out"]
    return x + jax.nn.gelu(x @ p["up"]) @ p["down"]


@pytest.mark.parametrize("layer", [block, head_major, without_norms])
def test_a_megatron_block_has_two_all_reduces_each_way(layer):
    specs = jp.rules({r"^(q|k|v|qkv|up)$": P(None, "model"), r"^(out|down)$": P("model")})
    params = transformer(1)["layers"][0] | {"qkv": normal(1, 8, 24, scale=0.3)}
    mesh, args = jp.make_mesh(model=2), (params, normal(2, 2, 4, 8))
    forward, _ = check(layer, mesh, *args, in_specs=(specs, P()))
    assert kinds(forward, *args) == {("psum", ("model",)): 2}
    fn = jax.value_and_grad(lambda p, x: jnp.sin(layer(p, x)).sum(), (0, 1))
    both, _ = check(fn, mesh, *args, in_specs=(specs, P()))
    assert kinds(both, *args) == {("psum", ("model",)): 4}


def test_sequence_parallelism_trades_all_reduces_for_scatters():
    args, mesh = (transformer(2), tokens(8)), jp.make_mesh(data=2, model=2)
    specs = jp.rules({r"/(q|k|v|up)$": P(None, "model"), r"/(out|down)$": P("model")})
    loss_fn = partial(lm_loss, layer=sequence_parallel)
    step, _ = check_gradient(loss_fn, mesh, *args, microbatches=2, in_specs=(specs, P("data")))
    found = kinds(step, *args, in_loop=True)
    assert found["reduce_scatter", ("model",)] == 8 and not found["psum", ("model",)]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("stack", [False, True])
@pytest.mark.parametrize("ranks", [1, 2])
def test_data_parallel_gradients_are_reduced_once_after_the_loop(ranks, stack):
    params = stacked(transformer(2)) if stack else transformer(2)
    mesh, args = jp.make_mesh(pipe=ranks, data=2), (params, tokens(8))
    step, _ = check_gradient(lm_loss, mesh, *args, in_specs=(None, P("data")))
    assert {name for name, _ in kinds(step, *args, in_loop=True)} <= {"ppermute"}
    after = kinds(step, *args, in_loop=False)
    assert after["psum", ("data",)] == 1 and after["all_to_all", ("data",)] == 1


def test_a_global_norm_is_one_all_reduce_that_counts_each_leaf_once():
    def loss_fn(params, batch):
        params = params | {
            "layers": [jax.tree.map(lambda w: 10 * w, params["layers"][0]), params["layers"][1]]
        }
        return lm_loss(params, batch)

    def fn(params, batch):
        grads = jp.value_and_grad(loss_fn, microbatches=2)(params, batch)[1]
        return optax.clip_by_global_norm(1e-2).update(grads, ())[0], optax.tree.norm(grads)

    mesh, params = jp.make_mesh(pipe=2, model=2), transformer(2, tied=True)
    specs = jp.rules({r"/(q|k|v|up)$": P(None, "model"), r"/(out|down)$": P("model")})
    step, _ = check(fn, mesh, params, tokens(4), in_specs=(specs, None), rtol=1e-4)
    after = collectives(step, params, tokens(4), in_loop=False)
    assert sorted((name, aval.size) for name, _, aval in after) == [("psum", 1), ("psum", 16 * 8)]


def test_a_partial_input_gradient_is_reduced_once():
    def fn(x, up, down):
        return jax.grad(lambda x: (jax.nn.relu(jax.nn.relu(x) @ up) @ down).sum())(x)

    args = normal(0, 4, 8), normal(1, 8, 6), normal(2, 6, 8)
    step, _ = check(fn, jp.make_mesh(model=2), *args, in_specs=(P(), P(None, "model"), P("model")))
    assert [(name, aval.shape) for name, _, aval in collectives(step, *args)] == [("psum", (4, 8))]


def test_a_split_vocabulary_gathers_neither_the_table_nor_the_logits():
    args, specs = (
        (transformer(0, vocabulary=64, tied=True), tokens(4)),
        ({"embed": P("model"), "layers": None}, None),
    )
    step, _ = check_gradient(lm_loss, jp.make_mesh(model=4), *args, in_specs=specs)
    assert all(
        name in ("psum", "pmax") and 16 not in aval.shape
        for name, _, aval in collectives(step, *args)
    )


@pytest.mark.parametrize("schedule", ["eager_1f1b", "zb_h1"])
def test_experts_get_their_tokens_by_all_to_all(schedule):
    def loss_fn(params, x):
        for p in params:
            gates = jax.nn.softmax(x @ p["router"])
            routed = jp.shard(jnp.einsum("gsd,gse->egsd", x, gates), P("data"))
            hidden = jax.nn.relu(jnp.einsum("egsd,edf->egsf", routed, p["up"]))
            x = jp.boundary(
                x
                + jnp.einsum(
                    "egsd,gse->gsd",
                    jp.shard(jnp.einsum("egsf,efd->egsd", hidden, p["down"]), P(None, "data")),
                    gates,
                )
            )
        return jnp.mean(x**2)

    shapes = {"router": (8, 4), "up": (4, 8, 16), "down": (4, 16, 8)}
    params = [{k: normal(i, *shape, scale=0.3) for k, shape in shapes.items()} for i in range(2)]
    args, specs = (params, normal(5, 8, 2, 8)), (jp.rules({"up|down": P("data")}), P("data"))
    mesh = jp.make_mesh(pipe=2, data=2)
    step, _ = check_gradient(loss_fn, mesh, *args, in_specs=specs, schedule=schedule)
    sent = [aval for name, _, aval in collectives(step, *args, in_loop=True) if name != "ppermute"]
    assert kinds(step, *args, in_loop=True)["all_to_all", ("data",)] >= 8
    assert not any(16 in aval.shape for aval in sent)  # No expert's weights, or hidden layer.


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("loop", [True, False])
def test_zero_and_fsdp_split_the_state(loop):
    def fn(params, state, batch):
        gradient = partial(jp.value_and_grad, microbatches=2) if loop else jax.value_and_grad
        updates, state = adam.update(gradient(lm_loss)(params, batch)[1], state, params)
        return optax.apply_updates(params, updates), state

    adam, params = optax.adamw(1e-2), transformer(1, width=32)
    mesh, args = jp.make_mesh(data=4), (params, adam.init(params), tokens(8))
    total = sum(leaf.nbytes for leaf in jax.tree.leaves(params))
    step, (new, state) = check(
        fn, mesh, *args, in_specs=(None, None, P("data")), zero_axis="data", rtol=1e-3
    )
    assert max(bytes_per_device(state).values()) <= 1.1 * 2 * total / 4
    assert all(leaf.is_fully_replicated for leaf in jax.tree.leaves(new))
    assert not kinds(step, *args)["psum", ("data",)]
    _, state = check(fn, mesh, *args, in_specs=(FSDP, None, P("data")), rtol=1e-3)
    assert max(bytes_per_device(state).values()) <= 1.1 * 3 * total / 4


@pytest.mark.parametrize(
    "gradient", [partial(jp.value_and_grad, microbatches=2), jax.value_and_grad]
)
def test_fsdp_doesnt_hold_all_gathered_weights_at_once(gradient):
    def fn(params, batch):
        grads = gradient(mlp_loss)(params, batch)[1]
        return jax.tree.map(jnp.subtract, params, grads)

    params = mlp([256] * 17)
    step = jp.parallelize(jp.make_mesh(data=8), in_specs=(P("data"), P("data")), donate_argnums=0)(
        fn
    )
    memory = step.lower(params, regression(16, 256, 256)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.5 * sum(leaf.nbytes for leaf in jax.tree.leaves(params))


def test_a_fused_projection_that_is_split_across_its_shards():
    def loss_fn(params, x):
        for w in params:
            q, k, v = jnp.split(x @ w, 3, axis=-1)
            x = jp.boundary(jnp.tanh(q * k) + v)
        return jnp.mean(x**2)

    args = [normal(i, 8, 24, scale=0.3) for i in range(4)], normal(9, 4, 8)
    mesh = jp.make_mesh(pipe=2, model=2)
    check_gradient(loss_fn, mesh, *args, in_specs=(P(None, "model"), None), chunks=2)


def test_dropout_differs_by_step_microbatch_and_shard_but_not_by_mesh():
    def loss_fn(params, x, key):
        keep = jax.random.bernoulli(key, 0.5, (len(x), 32))
        return dense(params[1], jp.boundary(dense(params[0], x) * keep)).sum(), keep

    grad = {"has_aux": True, "rng_argnums": 2, "reduce": "concat"}
    args = mlp([8, 32, 8]), np.ones((8, 8), "float32")
    mesh, specs = jp.make_mesh(pipe=2, data=2), (None, P("data"), None)
    step, ((_, masks), _) = check_gradient(
        loss_fn, mesh, *args, jax.random.key(0), grad=grad, in_specs=specs, remat=True
    )
    (_, later), _ = step(*args, jax.random.key(1))
    assert len(np.unique(np.concatenate([masks, later]), axis=0)) == 16


def test_layouts_pass_through_control_flow_and_custom_derivatives():
    def loss_fn(params, x):
        def layer(x, _):
            return jax.checkpoint(lambda x: jax.nn.relu(x @ params["up"]) @ params["down"])(x), None

        x, _ = lax.scan(layer, x, None, length=2)
        x = lax.cond(x.sum() > 0, lambda: x @ params["up"], lambda: -x @ params["up"])
        large = lax.while_loop(
            lambda y: jnp.abs(y).max() < 9, lambda y: 2 * y, lax.stop_gradient(x)
        )
        return jnp.mean(x * large)

    params, mesh = {"up": normal(0, 8, 6), "down": normal(1, 6, 8)}, jp.make_mesh(data=2, model=2)
    specs = {"up": P(None, "model"), "down": P("model")}, P("data")
    step, _ = check(jax.grad(loss_fn), mesh, params, normal(2, 4, 8), in_specs=specs)
    found = kinds(step, params, normal(2, 4, 8))
    assert {name for name, _ in found} == {"psum", "pmax"}
    sizes = [
        a.size
        for _, axes, a in collectives(step, params, normal(2, 4, 8), in_loop=True)
        if "data" in axes
    ]
    assert not sizes  # The scan sums the weights' gradients as partial sums.


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_users_shard_map_with_a_ppermute(check_vma):
    mesh = jp.make_mesh(pipe=2, model=2)

    @jax.shard_map(
        mesh=mesh, in_specs=(P(), P(None, "model")), out_specs=P(None, "model"), check_vma=check_vma
    )
    def kernel(x, w):
        y = jax.nn.relu(jnp.tanh(x @ w)) * (1 + lax.axis_index("model"))
        return lax.ppermute(y, "model", [(0, 1)]) + lax.psum(y, "model")

    def loss_fn(params, x):
        for w in params:
            x = jp.boundary(kernel(x, w))
        return jnp.mean(x**2)

    check_gradient(loss_fn, mesh, [normal(i, 8, 8, scale=0.3) for i in range(2)], normal(3, 4, 8))


@pytest.mark.parametrize("ambient", [False, True])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_arrays_that_arrive_sharded(kind, ambient):
    mesh = jax.make_mesh((2, 2, 2), ("pipe", "data", "model"), axis_types=(kind,) * 3)
    params, batch = mlp([8] * 3), regression(8)
    fn = train_step(mlp_loss, SGD, 2)
    want = jax.jit(fn)(*jax.jit(fn)(params, SGD.init(params), batch)[:2], batch)
    with jax.set_mesh(mesh if ambient else None):
        columns = {"w": NamedSharding(mesh, P(None, "model")), "b": NamedSharding(mesh, P())}
        params = jax.device_put(params, [columns] * 2)
        batch = jax.device_put(batch, NamedSharding(mesh, P("data")))
        step = jp.parallelize(mesh)(fn)
        got = step(*step(params, SGD.init(params), batch)[:2], batch)
    assert_close(got, want)
    assert got[0][0]["w"].sharding.spec == got[1][0].trace[0]["w"].sharding.spec == P(None, "model")


def test_a_step_written_for_explicit_axes():
    mesh = jax.make_mesh((2, 2), ("pipe", "data"), axis_types=(AxisType.Explicit,) * 2)
    params, batch = mlp([8] * 3), regression(8)
    with jax.set_mesh(mesh):
        offset = jnp.ones(8)

        def loss_fn(params, batch):
            x = jax.sharding.reshard(batch["x"], P("data")) + offset
            return mlp_loss(params, batch | {"x": jnp.dot(x, jnp.eye(8), out_sharding=P("data"))})

        got = jp.parallelize(mesh)(jp.value_and_grad(loss_fn, microbatches=2))(params, batch)
    assert_close(got, jax.value_and_grad(mlp_loss)(params, batch | {"x": batch["x"] + 1}))


def test_constraints_are_honoured_shared_and_cancelled():
    mesh = jp.make_mesh(data=2, model=2)

    def fn(x):
        there = lax.with_sharding_constraint(x, NamedSharding(mesh, P(None, "data")))
        back = jp.shard(jp.shard(x, P("model")), P("data"))
        return (
            jnp.sin(there),
            jnp.cos(jp.shard(x, P(None, "data"))),
            back,
            jp.shard(x[:3], P("data", "model")),
        )

    specs = {"in_specs": (P("data"),), "out_specs": (P(None, "data"), P(None, "data"), None, None)}
    step, results = check(fn, mesh, normal(0, 4, 4), **specs)
    assert [x.sharding.spec for x in results] == [
        P(None, "data"),
        P(None, "data"),
        P("data"),
        P(None, "model"),
    ]
    assert kinds(step, normal(0, 4, 4))["all_to_all", ("data",)] == 1


def test_a_pinned_result_keeps_its_layout_even_if_it_looks_like_state():
    mesh, x = jp.make_mesh(data=2), normal(0, 4, 4)
    _, y = check(lambda x: jp.shard(2 * x, P(None, "data")), mesh, x, in_specs=(P("data"),))
    assert y.sharding.spec == P(None, "data")


def test_a_microbatch_with_fewer_rows_than_shards_is_replicated():
    args, mesh = (mlp([8] * 3), regression(2)), jp.make_mesh(pipe=2, data=2)
    with pytest.warns(jp.JaxpipeWarning, match="all do the same work"):
        check_gradient(mlp_loss, mesh, *args, microbatches=2, in_specs=(None, P("data")))


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (P("tensor"), "'tensor', which the mesh lacks"),
        (P("model", "model"), "twice"),
        (P(None, None, "model"), "has 2 dimensions"),
    ],
)
def test_a_bad_spec_is_refused_with_the_leafs_path(spec, words):
    step = jp.parallelize(jp.make_mesh(model=2), in_specs=({"a": None, "w": spec},))(
        lambda params: params
    )
    with pytest.raises(jp.JaxpipeError, match=words) as caught:
        step({"a": normal(0, 2), "w": normal(0, 4, 3)})
    assert "params['w']" in str(caught.value)


def test_each_likely_mistake_gets_one_warning():
    primitive = jax.extend.core.Primitive("reverse_rows")
    primitive.def_abstract_eval(lambda x: x)
    jax.interpreters.mlir.register_lowering(
        primitive, jax.interpreters.mlir.lower_fun(lambda x: x[:, ::-1], multiple_results=False)
    )

    def fn(params):
        return primitive.bind(params["w"]) + primitive.bind(2 * params["w"])

    mesh, args = jp.make_mesh(data=2, model=2), ({"w": normal(0, 4, 4)},)
    specs = (jp.rules({"w": P("data"), "kernel": P("model")}),)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step, _ = check(fn, mesh, *args, in_specs=specs)
        step(*args)
    messages = [str(warning.message) for warning in caught]
    assert len(messages) == 3
    for message, words in zip(messages, ["'kernel'", "reverse_rows", "'model'"], strict=True):
        assert words in message
    assert "test_sharding.py" in messages[1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(jp.sharding.rules.RULES, "reverse_rows", None)
        jp.register_rule(primitive, "i_->i_")
        step, _ = check(fn, jp.make_mesh(data=2), *args, in_specs=(P("data"),))
        assert not collectives(step, *args)
        assert any(eqn.primitive is primitive for eqn, _ in emitted(step, *args))


@pytest.mark.slow
def test_a_gradient_has_its_weights_layout_when_the_stream_is_split_by_width():
    specs = jp.rules({"(q|k|v|up|embed|head)$": P(None, "model"), "(out|down)$": P("model")})
    params, fn = transformer(2, width=12, vocabulary=20), train_step(lm_loss, SGD, 2)
    args = params, SGD.init(params), tokens(2, length=5)
    step, _ = check(fn, jp.make_mesh(model=2), *args, in_specs=(specs, None, None))
    gathered = [x.shape for name, _, x in collectives(step, *args) if name == "all_gather"]
    assert set(gathered) == {(1, 5, 6)}


@pytest.mark.parametrize("style", ["fsdp", "zero"])
def test_small_weights_travel_in_buckets(style):
    """A weight is scaled just before its product, which must move ahead to join its bucket."""

    def loss_fn(params, batch):
        x = batch["x"]
        for layer in params:
            x += jnp.tanh(x @ (0.1 * layer["w"]))
        return jnp.mean(x**2)

    def fn(params, state, batch):
        updates, state = SGD.update(jax.grad(loss_fn)(params, batch), state)
        return optax.apply_updates(params, updates), state

    params = [{"w": normal(i, 8, 8)} for i in range(32)]
    options = {
        "fsdp": {"in_specs": (jp.rules({"w": P("data")}), None, P("data"))},
        "zero": {"in_specs": (None, None, P("data")), "zero_axis": "data"},
    }
    args = params, SGD.init(params), regression(64)
    step, _ = check(fn, jp.make_mesh(data=4), *args, **options[style])
    found = kinds(step, *args)
    assert 8 <= found["reduce_scatter", ("data",)] <= 9
    assert 8 <= found["all_gather", ("data",)] <= (16 if style == "fsdp" else 9)


def test_explicit_types_reach_custom_derivatives_and_the_plain_loop():
    @jax.custom_vjp
    def halve_gradient(x):
        return x

    halve_gradient.defvjp(lambda x: (x, x), lambda x, g: (jnp.where(x > 0, g / 2, g),))

    def loss_fn(dot, params, x):
        for w in params:
            x = halve_gradient(jax.nn.relu(dot(x, w)))
        return jnp.mean(x**2)

    params, x = [normal(i, 8, 8, scale=0.5) for i in range(2)], normal(2, 8, 8)
    want = jax.value_and_grad(partial(loss_fn, jnp.dot))(params, x)
    dot = partial(jnp.dot, out_sharding=P("data"))
    fn = jp.value_and_grad(partial(loss_fn, dot), microbatches=2)
    mesh = jax.make_mesh((2, 2), ("data", "pipe"), (AxisType.Explicit,) * 2)
    with jax.set_mesh(mesh):
        args, step = jax.device_put((params, x), (P(), P("data"))), jp.parallelize(mesh)(fn)
        assert_close(jax.jit(fn)(*args), want)
        assert_close(step(*args), want)
    assert not kinds(step, *args)["all_gather", ("data",)]


def test_a_primitive_with_a_jaxpr_of_its_own():
    def fn(matrix, x):
        return jax.scipy.sparse.linalg.cg(lambda v: v @ matrix, x)[0]

    mesh, args = jp.make_mesh(data=2), (np.diag(np.float32([1, 2, 3, 4])), normal(0, 4, 4))
    with pytest.warns(jp.JaxpipeWarning, match="custom_linear_solve has no sharding rule"):
        check(fn, mesh, *args, in_specs=(None, P("data")))
    with pytest.raises(jp.JaxpipeError, match=r"custom_linear_solve .* ambient mesh"):
        jp.parallelize(mesh)(lambda *args: lax.with_sharding_constraint(fn(*args), P()))(*args)
