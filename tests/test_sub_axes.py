"""Dimensions that take part of an axis, and batches that are cut without a gather."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import check, check_gradient, normal
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import jaxpipe as jp
from jaxpipe.ir.sub_axes import axis_index, groups_over, with_sub_axes

HEADS = jp.rules({"/[qkv]$": P(None, "model"), "/out$": P("model")})


def by_groups(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def by_repeating(q, k, v):
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


def attention_loss(attend):
    def loss(layers, x):
        for p in layers:
            q, k, v = ((x @ p[name]).reshape(*x.shape[:2], -1, 4) for name in "qkv")
            x += attend(q, k, v).reshape(*x.shape[:2], -1) @ p["out"]
        return jnp.mean(x**2)

    return loss


def attention_layers(count, heads, kv_heads):
    shapes = {"q": (8, 4 * heads), "k": (8, 4 * kv_heads), "v": (8, 4 * kv_heads)}
    shapes["out"] = 4 * heads, 8
    return [
        {
            name: normal(9 * i + j, *shape, scale=0.3)
            for j, (name, shape) in enumerate(shapes.items())
        }
        for i in range(count)
    ]


@pytest.mark.parametrize("attend", [by_groups, by_repeating])
@pytest.mark.parametrize(("heads", "kv_heads", "model"), [(8, 2, 4), (32, 4, 16), (12, 3, 6)])
def test_attention_stays_split_with_fewer_kv_heads_than_devices(attend, heads, kv_heads, model):
    fn = jax.value_and_grad(attention_loss(attend))
    step = jp.parallelize(AbstractMesh((model,), ("model",)), in_specs=(HEADS, P()))(fn)
    args = attention_layers(1, heads, kv_heads), normal(0, 1, 20, 8)
    program = step._executable(args, {})[0].compilation.program
    scores = [v for op in program.walk() for v in op.outputs if v.shape.count(20) == 2]
    assert max(value.size for value in scores) == heads // model * 20 * 20
    # Only K and V travel, among the devices that share a head, and the residual stream's sums.
    gathers = [each for each in step.plan(*args).collectives if each.kind == "all_gather"]
    assert 0 < sum(each.sent for each in gathers) < 2 * 20 * 4 * 4


@pytest.mark.parametrize(
    ("attend", "sizes"), [(by_groups, {"pipe": 2, "model": 4}), (by_repeating, {"model": 8})]
)
def test_parts_of_an_axis_change_no_result(attend, sizes):
    args = attention_layers(2, 8, 2), normal(0, 2, 3, 8)
    mesh = jp.make_mesh(**sizes)
    check_gradient(attention_loss(attend), mesh, *args, microbatches=2, in_specs=(HEADS, P()))


def test_results_draws_and_effects_have_whole_axes():
    def fn(x, key):
        y = x.reshape(2, 4, 2) + jax.random.normal(key, (2, 4, 2))
        jax.debug.callback(seen.append, y.sum())
        return y, y.max(1), y.sum(0), y.transpose(1, 0, 2).reshape(-1)

    seen, specs = [], (P(None, "model"), None)
    check(fn, jp.make_mesh(model=4), normal(0, 1, 16), jax.random.key(0), in_specs=specs)
    jax.effects_barrier()
    assert len(seen) == 2


def test_groups_list_devices_by_their_index():
    mesh = jp.make_mesh(a=2, b=4)
    axes = tuple(with_sub_axes(dict(mesh.shape), "b", 2))
    orders = [order for count in (1, 2, 3) for order in itertools.permutations(axes, count)]

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(), out_specs=P(("a", "b")), check_vma=False)
    def gathered():
        found = ((axis_index(order), *groups_over(order)) for order in orders)
        return [jax.lax.all_gather(i, names, axis_index_groups=x)[None] for i, names, x in found]

    for order, rows in zip(orders, gathered(), strict=True):
        np.testing.assert_array_equal(rows, [np.arange(2 ** len(order))] * 8)


def rows_and_loss(w, x):
    return jnp.mean(jnp.tanh(x @ w)), x.sum(1)


@pytest.mark.parametrize(("shards", "microbatches"), [(64, 8), (64, 3), (12, 8), (8, 12), (2, 9)])
def test_cutting_a_batch_sends_about_one_shard(shards, microbatches):
    fn = jp.value_and_grad(lambda w, x: rows_and_loss(w, x)[0], microbatches=microbatches)
    step = jp.parallelize(AbstractMesh((shards,), ("data",)), in_specs=(None, P("data")))(fn)
    plan = step.plan(normal(0, 1000, 1), jax.ShapeDtypeStruct((shards * microbatches, 1000), "f4"))
    sent = sum(each.sent for each in plan.collectives if each.kind != "psum")
    assert 0 < sent <= 1.2 * microbatches * 4000


@pytest.mark.parametrize(
    ("spec", "microbatches"), [(("a", "b"), 2), (("b", "a"), 6), (("b", "a"), 3), ("b", 6)]
)
def test_each_row_reaches_its_micro_batch_and_comes_back(spec, microbatches):
    def numbered(x, keys):
        return x * jnp.arange(len(x))[:, None] + jax.vmap(jax.random.uniform)(keys)[:, None]

    def fn(w, x, keys):
        each = jp.microbatched(
            lambda w, batch: numbered(*batch) @ w, microbatches=microbatches, reduce="concat"
        )
        return each(w, (x, keys))

    rows = 16 * microbatches
    args = normal(0, 3, 2), normal(1, rows, 3), jax.random.split(jax.random.key(0), rows)
    mesh = jp.make_mesh(b=4) if spec == "b" else jp.make_mesh(a=2, b=4)
    step, _ = check(fn, mesh, *args, in_specs=(None, P(spec), P(spec)))
    assert "all_gather" not in {each.kind for each in step.plan(*args).collectives}
