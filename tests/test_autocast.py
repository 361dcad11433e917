"""`autocast` against plain float32 JAX, closed forms, and the types in its jaxprs."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import flax_nnx
from jax import lax
from jax.extend import core
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxpipe.api.annotations import boundary
from jaxpipe.errors import JaxpipeError
from jaxpipe.ir.primitives import loop_p
from jaxpipe.ir.reductions import Reduction
from jaxpipe.precision import autocast

BF16, F16, F32 = jnp.dtype("bfloat16"), jnp.dtype("float16"), jnp.dtype("float32")
levels = pytest.mark.parametrize("level", ["O1", "O2"])
rng = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return np.float32(rng.normal(size=shape) * scale)


X, W, B, STACK = normal(4, 8), normal(8, 8, scale=0.3), normal(8), normal(3, 8, 8, scale=0.3)


def equations(fn, *args):
    def walk(jaxpr):
        for eqn in jaxpr.eqns:
            yield eqn
            for inner in core.jaxprs_in_params(eqn.params):
                yield from walk(inner)

    return list(walk(jax.make_jaxpr(fn)(*args).jaxpr))


def named(eqns, name):
    return [eqn for eqn in eqns if eqn.primitive.name == name]


def types(eqns, name):
    """The float types that the equations called `name` read and write."""
    found = {v.aval.dtype for eqn in named(eqns, name) for v in (*eqn.invars, *eqn.outvars)}
    return {dtype for dtype in found if jnp.issubdtype(dtype, jnp.floating)}


def assert_close(got, want, dtype):
    """Within eight roundings in `dtype`, relative to each leaf's largest entry."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert a.dtype == b.dtype and np.isfinite(a).all()
        np.testing.assert_allclose(a, b, atol=8 * float(jnp.finfo(dtype).eps) * np.abs(b).max())


def check(fn, *args, dtype=F16, level="O1"):
    """Checks the value and the gradient of `fn`, and that its products are low in both passes."""
    mixed = jax.jit(jax.value_and_grad(autocast(fn, dtype, level=level)))
    eqns = equations(mixed, *args)
    assert types(eqns, "dot_general") | types(eqns, "conv_general_dilated") == {dtype}
    assert_close(mixed(*args), jax.jit(jax.value_and_grad(fn))(*args), dtype)
    return eqns


def norm(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-12)


def block(h, p):
    q, k, v = jnp.split((norm(h) * p["scale"] + p["bias"]) @ p["qkv"], 3, -1)
    scores = jnp.where(jnp.tri(len(h), dtype=bool), q @ k.T / jnp.sqrt(q.shape[-1]), -1e9)
    h = h + jax.nn.softmax(scores) @ v @ p["out"]
    return h + jax.nn.gelu(norm(h) @ p["up"]) @ p["down"]


def transformer(params, tokens, stacked=False):
    h = params["embed"][tokens]
    if stacked:
        h, _ = lax.scan(lambda h, p: (block(h, p), None), h, params["layers"])
    else:
        for i in range(2):
            h = block(boundary(h), {name: leaf[i] for name, leaf in params["layers"].items()})
    logits = jax.nn.log_softmax(norm(h) @ params["embed"].T)
    return -jnp.take_along_axis(logits, tokens[::-1, None], -1).mean()


SHAPES = {"qkv": (16, 48), "out": (16, 16), "up": (16, 64), "down": (64, 16)}
LAYERS = {name: normal(2, *shape, scale=0.2) for name, shape in SHAPES.items()}
LAYERS |= {"scale": 1 + normal(2, 16, scale=0.1), "bias": normal(2, 16, scale=0.1)}
MODEL, TOKENS = {"embed": normal(11, 16, scale=0.5), "layers": LAYERS}, np.int32(range(12)) % 11


def test_a_transformer_has_its_loss_and_gradient():
    eqns = check(partial(transformer, stacked=True), MODEL, TOKENS, level="O2")
    for name in "exp", "log", "rsqrt", "scatter-add":
        assert types(eqns, name) == {F32}, name


@pytest.mark.parametrize(("level", "after_bias"), [("O1", F32), ("O2", BF16)])
def test_other_ops_follow_their_operands_at_o1_and_go_low_at_o2(level, after_bias):
    def fn(x, w, b):
        return jax.nn.sigmoid(jnp.tanh(0.5 * (x @ w) * B) + b).sum()

    eqns = equations(autocast(fn, BF16, level=level), X, W, B)
    assert types(eqns, "mul") == types(eqns, "tanh") == {BF16}
    assert types(eqns, "add") == types(eqns, "logistic") == {after_bias}
    assert types(eqns, "reduce_sum") == {F32}


def test_allow_and_deny_move_primitives_between_the_lists():
    fn = autocast(lambda x, w: jnp.exp(x @ w), BF16, allow=[lax.exp_p], deny="dot_general")
    eqns = equations(fn, X, W)
    assert (types(eqns, "dot_general"), types(eqns, "exp")) == ({F32}, {BF16})


def test_arguments_and_results_may_be_any_pytree():
    def fn(layer, *, x, mode):
        y = layer["activation"](x @ layer["w"])
        return {"y": y, "best": y.argmax(), "half": y.astype(F16), "mode": mode, "none": None}

    got = autocast(fn, BF16)({"w": W, "activation": jnp.tanh}, x=X, mode="train")
    assert (got["y"].dtype, got["half"].dtype, got["mode"]) == (F32, F16, "train")
    np.testing.assert_array_equal(got["y"], jnp.tanh(X.astype(BF16) @ jnp.asarray(W, BF16)))
    assert got["best"] == np.argmax(got["y"]) and got["none"] is None


def test_closed_over_tracers_are_cast_under_vmap_and_grad():
    def outer(wrap, w):
        loss, aux = jax.vmap(wrap(lambda row: (jnp.tanh(row @ w).sum(), row @ w)))(X)
        return loss.sum(), aux

    mixed = jax.grad(partial(outer, partial(autocast, dtype=F16)), has_aux=True)
    assert types(equations(mixed, W), "dot_general") == {F16}
    assert_close(mixed(W), jax.jit(jax.grad(partial(outer, lambda f: f), has_aux=True))(W), F16)


def branching(w, x):
    return sum(lax.cond(s * x[0, 0] > 0, lambda: x @ w, lambda: x * x)[0].sum() for s in (1, -1))


def looping(w, x):
    step = jax.jit(lambda c: (c[0] + 1, jnp.tanh(c[1] @ lax.stop_gradient(w))))
    return (lax.while_loop(lambda c: c[0] < 3, step, (0.0, x))[1] @ w).max()


def recurrent(w, x):
    def step(carry, row):
        h, total = carry
        return (jnp.tanh(h @ w + row), total + (h * h).sum()), h @ w

    (_, total), outputs = lax.scan(jax.checkpoint(step), (jnp.zeros(8), 0.0), x, reverse=True)
    return total + outputs[0].max()


@pytest.mark.parametrize(("fn", "level"), [(branching, "O1"), (looping, "O2"), (recurrent, "O1")])
def test_control_flow_is_rewritten_too(fn, level):
    check(fn, W, X, level=level)


@levels
def test_a_scan_accumulates_in_float32(level):
    def fn(rows, w):
        return lax.scan(lambda total, row: (total + row @ w, None), jnp.zeros(2), rows)[0] @ w

    total = jax.jit(autocast(fn, BF16, level=level))(np.ones((512, 2), F32), np.eye(2, dtype=F32))
    np.testing.assert_array_equal(total, 512)  # In bfloat16, 256 + 1 is 256.


def saved_bytes(fn, *args):
    pullback = jax.eval_shape(lambda *args: jax.vjp(fn, *args)[1], *args)
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(pullback))


def test_a_checkpoint_keeps_its_saving():
    def fn(x, w):
        return jnp.tanh(jnp.tanh(x @ w) @ w)

    whole, kept = (autocast(f, BF16) for f in (fn, jax.checkpoint(fn)))
    assert saved_bytes(kept, X, W) <= X.nbytes + W.nbytes
    assert len(named(equations(jax.grad(lambda x: kept(x, W).sum()), X), "tanh")) == 4
    assert len(named(equations(jax.grad(lambda x: whole(x, W).sum()), X), "tanh")) == 2


def test_o2_saves_little_more_than_half_for_the_backward_pass():
    loss = partial(transformer, tokens=TOKENS)
    assert saved_bytes(autocast(loss, BF16, level="O2"), MODEL) <= 0.65 * saved_bytes(loss, MODEL)


def test_o2_hands_on_one_low_value_between_layers():
    eqns = jax.make_jaxpr(autocast(transformer, BF16, level="O2"))(MODEL, TOKENS).eqns
    for mark in map(eqns.index, named(eqns, "boundary")):
        made = {v for eqn in eqns[:mark] for v in eqn.outvars}
        read = {v for eqn in eqns[mark:] for v in eqn.invars if isinstance(v, core.Var)}
        assert [v.aval.dtype for v in made & read if v.aval.shape == (12, 16)] == [BF16]
    assert len(named(eqns, "boundary")) == 2


@pytest.mark.parametrize("layer", [block, lambda h, p: norm(h + h @ p["out"])])
def test_o2_carries_the_stream_low_and_casts_stacked_weights_outside_the_scan(layer):
    def fn(h, layers):
        return lax.scan(lambda h, p: (layer(h, p), None), h, layers)[0]

    (scan,) = named(equations(autocast(fn, BF16, level="O2"), normal(12, 16), LAYERS), "scan")
    assert {v.aval.dtype for v in (*scan.invars, *scan.outvars) if v.aval.ndim > 2} == {BF16}
    assert scan.outvars[0].aval.dtype == BF16


def test_a_weight_is_cast_once_before_its_views():
    def fn(x, stack):
        return x @ stack[0].T @ stack[1] @ stack.reshape(8, 24)

    jaxpr = jax.make_jaxpr(autocast(fn, BF16))(X, STACK).jaxpr
    casts = [eqn.invars[0] for eqn in named(jaxpr.eqns, "convert_element_type")]
    assert len(casts) == 3 and set(jaxpr.invars) < set(casts)  # The third is the result's.


@levels
def test_an_embeddings_gradient_is_summed_in_float32(level):
    fn = autocast(lambda table, w: (table[np.zeros(600, int)] @ w).sum(), BF16, level=level)
    np.testing.assert_array_equal(jax.jit(jax.grad(fn))(W, np.eye(8, dtype=F32))[0], 600)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def clip_gradient(limit, x):
    return x


clip_gradient.defvjp(lambda _, x: (x, None), lambda limit, _, g: (jnp.clip(g, -limit, limit),))


@jax.custom_vjp
def pick(x, w, rows):
    return x[rows] @ w, rows + 1


pick.defvjp(
    lambda x, w, rows: (pick(x, w, rows), (x, rows)),
    lambda saved, g: (None, 3 * saved[0][saved[1]].T @ g[0], None),
)


@jax.custom_vjp
def twice(x):
    return x, x


twice.defvjp(lambda x: ((x, x), None), lambda _, g: (3 * g[0] + g[1],))


@jax.custom_jvp
def rounded(x, w, steps):
    return jnp.round(x @ w * steps) / steps, steps


@rounded.defjvp
def rounded_jvp(primals, tangents):
    return rounded(*primals), (primals[0] @ tangents[1], np.zeros((), jax.dtypes.float0))


def closing(w, x):
    @jax.custom_vjp
    def shift(y):
        return y + x

    @jax.custom_jvp
    def scale(y):
        return y * x

    shift.defvjp(lambda y: (y + x, None), lambda _, g: (g * x * B,))
    scale.defjvp(lambda y, t: (y[0] * x, 2 * t[0] * x))
    return scale(shift(x @ w)).sum()


CUSTOM = {
    "relu": lambda w, x: (jax.nn.softmax(jax.nn.relu(x @ w)) @ w).max(),
    "clipping": lambda w, x: (clip_gradient(0.1, x @ w) * 50).sum(),
    "vjp_with_integers": lambda w, x: pick(x, w, jnp.array([2, 0]))[0].sum(),
    "jvp_with_integers": lambda w, x: rounded(x, w, jnp.int32(1024))[0].max(),
    "unused_result": lambda w, x: twice(x @ w)[0].sum(),
    "closures": closing,
}


@pytest.mark.parametrize("name", CUSTOM)
def test_custom_derivatives_stay_in_force_and_run_low(name):
    check(CUSTOM[name], W, X)


def test_a_custom_derivative_can_be_differentiated_twice():
    def second(fn):
        return jax.jit(jax.grad(lambda w: (jax.grad(fn)(w) ** 2).sum()))(W)

    def fn(w):
        return (jax.nn.softplus(clip_gradient(9.0, X @ w)) ** 2).sum()

    assert_close(second(autocast(fn, F16)), second(fn), F16)


@levels
def test_squares_and_epsilons_leave_the_range_of_float16_unharmed(level):
    def fn(w, x):
        h = x @ w
        return (norm(h) @ w).max(), (h * h).mean(), (h[1] / (jnp.abs(h[1]) + 1e-9)) @ w

    x = X * np.float32([[1000], [0], [1], [1]])
    assert_close(jax.jit(autocast(fn, F16, level=level))(W, x), jax.jit(fn)(W, x), F16)


KEEP = np.tri(4, k=-1, dtype=bool)  # Its first row hides everything.
MASKS = {
    "where": lambda s, _: jnp.where(KEEP, s, jnp.finfo(F32).min),
    "integer": lambda s, _: jnp.where(KEEP, s, -(10**9)),
    "product": lambda s, _: s + (1 - jnp.asarray(KEEP, F32)) * -1e9,
    "argument": lambda s, bias: s + bias,
}


@pytest.mark.parametrize("name", MASKS)
def test_a_fully_masked_row_stays_finite(name):
    def fn(x, bias):
        return (jax.nn.softmax(MASKS[name](x @ x.T / 8, bias)) @ x)[0].max()

    check(fn, X, np.where(KEEP, 0, np.float32(-1e9)), level="O2")


@pytest.mark.parametrize(("dtype", "fill"), [(F16, -(10**9)), (BF16, np.finfo(F32).min)])
def test_a_huge_constant_survives_without_a_softmax(dtype, fill):
    def fn(x):
        return lax.scan(lambda m, s: (jnp.maximum(m, s - 1), None), *masked(x @ x.T))[0]

    def masked(scores):
        return jnp.full(4, fill, F32), jnp.where(KEEP, scores, fill)

    assert jax.jit(autocast(fn, dtype, level="O2"))(X)[-1] == np.float32(fill)


@pytest.mark.parametrize("outer", [jnp.outer, partial(jnp.einsum, "i,j->ij")])
def test_rotary_angles_keep_their_digits(outer):
    def fn(w, positions, frequencies):
        return jnp.sin(outer(positions.astype(F32), frequencies / 3)) @ w

    args = W, np.int32([1001, 4099, 70001]), B
    assert_close(jax.jit(autocast(fn, F16, level="O2"))(*args), jax.jit(fn)(*args), F16)


def test_random_draws_and_bit_tricks_are_unchanged():
    def fn(x, key, rate):
        keep = jax.random.bernoulli(key, 1 - rate, (512, 8))
        bits = lax.bitcast_convert_type(x * 3, jnp.int32)
        return jnp.where(keep, jnp.exp(x @ W)[0], 0) == 0, bits, jnp.nextafter(x, 9.0)

    args = X, jax.random.key(0, impl="rbg"), np.full(8, 0.3, F32)
    got, want = jax.jit(autocast(fn, BF16, level="O2"))(*args), jax.jit(fn)(*args)
    jax.tree.map(np.testing.assert_array_equal, got, want)


def test_o2_keeps_a_running_average_in_float32():
    def fn(average, x):
        return 0.999 * average + 0.001 * (x @ W).mean(0)

    got = jax.jit(autocast(fn, BF16, level="O2"))(B, X)
    np.testing.assert_allclose(got, fn(B, X), atol=2e-5)


def test_the_loss_in_a_microbatch_loop_is_rewritten():
    loss = jax.make_jaxpr(lambda w, x: [jnp.tanh(x @ w).sum()])(W, X[0])

    def fn(w, x):
        options = {"jaxpr": loss, "trained": 1, "shared": 1, "reductions": (Reduction.SUM,) * 2}
        return loop_p.bind(jnp.float32(1), jnp.ones(4), w, x @ w, **options)

    mixed = autocast(fn, F16, level="O2")
    eqns = equations(mixed, W, X)
    assert (types(eqns, "microbatch_loop"), types(eqns, "dot_general")) == ({F32}, {F16})
    assert_close(jax.jit(mixed)(W, X), jax.jit(fn)(W, X), F16)


def mesh(kind=AxisType.Auto):
    return jax.make_mesh((2,), ("data",), (kind,), devices=jax.devices()[:2])


def test_a_shard_map_and_an_unknown_primitive_keep_their_types():
    mine = core.Primitive("mine")
    mine.def_abstract_eval(lambda x: x)
    inner = jax.shard_map(lambda y: jnp.tanh(y), mesh=mesh(), in_specs=P(), out_specs=P())
    eqns = equations(autocast(lambda x: mine.bind(inner(x @ W) @ W), BF16, level="O2"), X)
    assert types(eqns, "mine") == types(eqns, "tanh") == {F32}
    assert types(eqns, "dot_general") == {BF16}


def test_a_sharding_constraint_passes_through():
    sharding = NamedSharding(mesh(), P("data"))
    fn = autocast(lambda x: lax.with_sharding_constraint(x @ W, sharding), BF16)
    (eqn,) = named(equations(fn, X), "sharding_constraint")
    assert (eqn.params["sharding"], eqn.outvars[0].aval.dtype) == (sharding, BF16)


def test_it_works_inside_a_shard_map_and_on_explicit_axes():
    def fn(w, x):
        return jax.nn.relu(twice(x @ w)[0]).sum()

    def mapped(w, x):
        return lax.psum(autocast(fn, F16)(w, x), "data")

    want = jax.jit(jax.grad(fn))(W, X)
    mapped = jax.shard_map(mapped, mesh=mesh(), in_specs=(P(), P("data")), out_specs=P())
    assert_close(jax.jit(jax.grad(mapped))(W, X), want, F16)
    with jax.set_mesh(mesh(AxisType.Explicit)):
        got = jax.jit(jax.grad(autocast(fn, F16)))(W, jax.device_put(X, P("data")))
    assert_close(got, want, F16)


def random_weights(make):
    """Weights in the shapes that `make` gives, without compiling its initializers."""
    return jax.tree.map(lambda x: normal(*x.shape, scale=0.5), jax.eval_shape(make))


def test_linen_layers():
    from flax import linen as nn

    model = nn.Sequential([nn.Conv(8, (3,)), nn.LayerNorm(), nn.gelu, nn.Dense(2)])
    params = random_weights(lambda: model.init(jax.random.key(0), X))
    eqns = check(lambda p, x: (model.apply(p, x) ** 2).mean(), params, X, level="O2")
    assert "layers_0" in str(named(eqns, "conv_general_dilated")[0].source_info.name_stack)


def test_nnx_layers():
    nnx = flax_nnx()
    model = random_weights(
        lambda: nnx.MultiHeadAttention(2, 8, use_bias=False, decode=False, rngs=nnx.Rngs(0))
    )
    check(lambda model, x: (model(x) ** 2).mean(), model, X, dtype=BF16, level="O2")


def test_equinox_layers():
    import equinox as eqx

    model = eqx.filter_eval_shape(eqx.nn.MLP, 8, 2, 8, 1, key=jax.random.key(0))
    model = jax.tree.map(lambda x: x if callable(x) else normal(*x.shape), model)

    def loss(model):
        return (jax.vmap(model)(X) ** 2).mean()

    got, want = (eqx.filter_jit(eqx.filter_grad(f))(model) for f in (autocast(loss, F16), loss))
    assert_close(got, want, F16)
    assert not np.array_equal(got.layers[0].weight, want.layers[0].weight)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"level": "O3"}, "no level 'O3'. Use 'O1'"),
        ({"dtype": jnp.float32}, "can't run in float32. Use jnp.bfloat16"),
        ({"dtype": "bf16"}, "can't run in 'bf16'"),
        ({"allow": ["tahn"]}, "allow= has 'tahn'.* Did you mean .*'tanh'"),
        ({"deny": [jnp.matmul]}, "Did you mean 'dot_general'"),
        ({"allow": ["exp"], "deny": [lax.exp_p]}, "'exp' is in both"),
        ({"allow": ["bitcast_convert_type"]}, "only works on the types"),
        ({"deny": ["scan"]}, "only calls other ops"),
        ({"fn": BF16}, "takes a function first"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(JaxpipeError, match=message):
        autocast(**{"fn": jnp.tanh, "dtype": BF16} | options)
