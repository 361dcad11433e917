"""Small models, and comparing a decorated step with the undecorated one."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxpipe as jp

MEGATRON = jp.rules(
    {r"/(q|k|v|up|head)$": jax.P(None, "model"), r"/(out|down|embed)$": jax.P("model")}
)


def flax_nnx():
    """NNX imports JAX's private modules, so a new JAX can break it. The oldest still tests it."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def normal(seed, *shape, scale=1.0):
    return (scale * np.random.default_rng(seed).normal(size=shape)).astype("float32")


def mlp(widths, seed=0):
    pairs = enumerate(itertools.pairwise(widths))
    return [
        {"w": normal(seed + i, a, b, scale=a**-0.5), "b": normal(seed + 99 + i, b, scale=0.1)}
        for i, (a, b) in pairs
    ]


def dense(layer, x):
    return jnp.tanh(x @ layer["w"] + layer["b"])


def mlp_loss(params, batch):
    """Marked between its layers."""
    x = batch["x"]
    for i, layer in enumerate(params):
        x = dense(layer, jp.boundary(x) if i else x)
    return jnp.mean((x - batch["y"]) ** 2)


def regression(rows, inputs=8, outputs=8, seed=7):
    return {"x": normal(seed, rows, inputs), "y": normal(seed + 1, rows, outputs)}


def transformer(layers, width=8, heads=2, vocabulary=16, tied=False, seed=0):
    seeds = iter(range(seed, seed + 10_000))

    def matrix(*shape):
        return normal(next(seeds), *shape, scale=shape[0] ** -0.5)

    def block():
        projections = {name: matrix(width, width) for name in ("q", "k", "v", "out")}
        norms = {name: 1 + matrix(width) / 4 for name in ("norm1", "norm2")}
        return (
            projections | norms | {"up": matrix(width, 2 * width), "down": matrix(2 * width, width)}
        )

    head = {} if tied else {"head": matrix(width, vocabulary)}
    return {"embed": matrix(vocabulary, width), "layers": [block() for _ in range(layers)]} | head


def norm(x, scale):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * scale


def block(p, x, heads=2, between=lambda x: x):
    h = norm(x, p["norm1"])
    q, k, v = ((h @ p[name]).reshape(*x.shape[:2], heads, -1) for name in "qkv")
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    weights = jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -1e4))
    x = between(x + jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape) @ p["out"])
    return between(x + jax.nn.gelu(norm(x, p["norm2"]) @ p["up"]) @ p["down"])


def cross_entropy(params, x, tokens):
    logits = x @ (params["head"] if "head" in params else params["embed"].T)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def lm_loss(params, tokens, layer=block):
    """Without marks. The layers are a list, or stacked."""
    x = params["embed"][tokens[:, :-1]]
    if isinstance(params["layers"], list):
        for p in params["layers"]:
            x = layer(p, x)
    else:
        x, _ = jax.lax.scan(lambda x, p: (layer(p, x), None), x, params["layers"])
    return cross_entropy(params, x, tokens)


def stacked(params):
    return params | {"layers": jax.tree.map(lambda *xs: np.stack(xs), *params["layers"])}


def tokens(rows, length=4, vocabulary=16, seed=3):
    return np.random.default_rng(seed).integers(vocabulary, size=(rows, length + 1), dtype="int32")


def train_step(loss_fn, optimizer, microbatches, **options):
    def step(params, state, *batch):
        loss, grads = jp.value_and_grad(loss_fn, microbatches=microbatches, **options)(
            params, *batch
        )
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss, grads

    return step


def assert_close(got, want, rtol=1e-5):
    """Each leaf may be off by `rtol` of its largest entry, plus 1e-6 of the tree's."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree_util.tree_leaves_with_path(want)]
    got, want = (list(map(_numbers, jax.tree.leaves(jp.gather(tree)))) for tree in (got, want))
    floats = [x for x in want if jnp.issubdtype(x.dtype, jnp.inexact)]
    largest = max((float(np.abs(x).max(initial=0)) for x in floats), default=0)
    for path, a, b in zip(paths, got, want, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), path
        if jnp.issubdtype(b.dtype, jnp.inexact):
            limit = rtol * float(np.abs(b).max(initial=0)) + 1e-6 * largest
            np.testing.assert_allclose(a.astype(float), b.astype(float), 0, limit, False, path)
        else:
            np.testing.assert_array_equal(a, b, path)


def _numbers(leaf):
    return leaf if isinstance(leaf, np.ndarray) else np.asarray(jax.random.key_data(leaf))


def check(fn, mesh, *args, rtol=1e-5, **options):
    """Asserts that each result of the decorated `fn` is the undecorated one's."""
    step = jp.parallelize(mesh, **options)(fn)
    got, want = step(*args), jax.jit(fn)(*jp.gather(args))
    for a, b in zip(got, want, strict=True) if isinstance(want, tuple) else [(got, want)]:
        assert_close(a, b, rtol)
    return step, got


def check_gradient(loss_fn, mesh, *args, microbatches=4, grad=None, **options):
    fn = jp.value_and_grad(loss_fn, microbatches=microbatches, **(grad or {}))
    return check(fn, mesh, *args, **options)


def check_training(fn, mesh, state, *batch, steps=3, rtol=1e-5, **options):
    """Like `check`, for `steps` steps, with the first results fed back as `state`."""
    step, plain = jp.parallelize(mesh, **options)(fn), jax.jit(fn)
    got = want = state
    for _ in range(steps):
        got, want = step(*got[: len(state)], *batch), plain(*want[: len(state)], *batch)
    for a, b in zip(got, want, strict=True):
        assert_close(a, b, rtol)
    return step, got


def rank_of(leaf, mesh):
    """The rank that holds `leaf`, or None if it spans several."""
    devices = np.moveaxis(mesh.devices, mesh.axis_names.index("pipe"), 0)
    ranks = [i for i, own in enumerate(devices) if leaf.sharding.device_set & set(np.ravel(own))]
    return ranks[0] if len(ranks) == 1 else None


def bytes_per_device(tree):
    held = {}
    for shard in (s for leaf in jax.tree.leaves(tree) for s in leaf.addressable_shards):
        held[shard.device] = held.get(shard.device, 0) + shard.data.nbytes
    return held


COLLECTIVES = ("psum", "pmax", "pmin", "all_gather", "all_to_all", "reduce_scatter", "ppermute")


def emitted(step, *args):
    """The equations of the emitted jaxpr, each with the names of the control flow around it."""

    def walk(jaxpr, around):
        for eqn in jaxpr.eqns:
            yield eqn, around
            for inner in jax.extend.core.jaxprs_in_params(eqn.params):
                yield from walk(inner, (*around, eqn.primitive.name))

    return list(walk(step._executable(args, {})[0].traced.jaxpr.jaxpr, ()))


def collectives(step, *args, in_loop=None):
    """(name, axes, operand's type) of each collective that the step emits."""
    return [
        (eqn.primitive.name, _axes(eqn), operand.aval)
        for eqn, around in emitted(step, *args)
        if eqn.primitive.name in COLLECTIVES and in_loop in (None, "scan" in around)
        for operand in eqn.invars
    ]


def _axes(eqn):
    axes = eqn.params.get("axis_name", eqn.params.get("axes"))
    return tuple(sorted(re.findall(r"\w+", str(axes))))
