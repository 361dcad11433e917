"""A `custom_partitioning` function splits by its own rule, and runs its callback's function."""

import jax
import jax.numpy as jnp
import pytest
from helpers import check, normal
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    SdyShardingRule,
    custom_partitioning,
)
from jax.sharding import PartitionSpec as P

import jaxpipe as jp

X, W = normal(0, 8, 8), normal(1, 8, 8, scale=0.4)


def opaque(fn):
    """`fn` as a kernel that jaxpipe has no rule for, so that splitting its ops would warn."""

    def kernel(*refs):
        refs[-1][...] = fn(*(ref[...] for ref in refs[:-1]))

    return lambda *args: pl.pallas_call(kernel, jax.eval_shape(fn, *args), interpret=True)(*args)


def partitioned(fn, rule, local=None, **options):
    """`fn` with a callback that keeps the layouts. `local(types, *parts)` is a device's work."""

    def partition(mesh, types, result):
        def run(*parts):
            return local(types, *parts) if local else fn(*parts)

        return mesh, run, *jax.tree.map(lambda x: x.sharding, (result, types))

    wrapped = custom_partitioning(fn)
    wrapped.def_partition(partition, sharding_rule=rule, **options)
    return lambda *args: wrapped(*args)


def axes_of(like, dim):
    return like.sharding.spec[dim] if dim < len(like.sharding.spec) else None


def reduced(collective, x, like, dim):
    return collective(x, axes) if (axes := axes_of(like, dim)) else x


def local_product(types, x, w):
    return reduced(lax.psum, opaque(jnp.matmul)(x, w), types[0], 1)


product = partitioned(
    opaque(jnp.matmul), "i j, j k -> i k", local_product, reduction_factors=("j",)
)


@jax.custom_vjp
def dense(x, w):
    return product(x, w)


dense.defvjp(
    lambda x, w: (dense(x, w), (x, w)),
    lambda saved, g: (product(g, saved[1].T), product(saved[0].T, g)),
)


def kinds(step, *args):
    return [each.kind for each in step.plan(*args).collectives]


def softmax(x):
    return opaque(jax.nn.softmax)(x)


ROWS = ArrayMapping("a", "b")
RULES = {
    "string": ("a b -> a b", {"need_replication_factors": ("b",)}),
    "ellipsis": ("... b -> ... b", {"need_replication_factors": ("b",)}),
    "object": (SdyShardingRule((ROWS,), (ROWS,), need_replication_factors=("b",)), {}),
    "function": (
        lambda _, types, __: (
            "a b -> a b",
            {"need_replication_factors": ("ab"[types[0].rank - 1],)},
        ),
        {},
    ),
}


@pytest.mark.parametrize("name", RULES)
def test_a_factor_that_needs_replication_stays_whole(name):
    fn = partitioned(softmax, RULES[name][0], **RULES[name][1])
    step, got = check(fn, jp.make_mesh(data=2, model=2), X, in_specs=P("data", "model"))
    assert [(each.kind, each.axes) for each in step.plan(X).collectives] == [
        ("all_gather", ("model",))
    ]
    assert got.sharding.spec[0] == "data"


def test_the_callback_reduces_and_the_plan_counts_it():
    specs = P("data", "model"), P("model")
    only_products = jp.Hardware("slow", "cpu", 1e9, 1e12, 1e24, 1e24, 1e24, vector_flops=1e24)
    mesh = jp.make_mesh(data=2, model=2)
    step, _ = check(product, mesh, X, W, in_specs=specs, hardware=only_products)
    assert kinds(step, X, W) == ["psum"]
    assert step.plan(X, W).seconds == pytest.approx(2 * 8**3 / 4 / 1e9, rel=0.01)


@pytest.mark.parametrize(("groups", "expected"), [(4, []), (2, ["all_gather"])])
def test_a_compound_factor_splits_only_between_its_groups(groups, expected):
    fn = partitioned(lambda x: softmax(x.reshape(-1, 8 // groups)), "(g e) -> g e")
    step, _ = check(fn, jp.make_mesh(data=4), X[0], in_specs=P("data"))
    assert kinds(step, X[0]) == expected


def test_the_callback_sees_no_part_of_an_axis():
    def fn(x):
        return partitioned(softmax, "a b c -> a b c")(x.reshape(2, 4, 8)).reshape(x.shape)

    check(fn, jp.make_mesh(data=4), X, in_specs=P("data"))


def test_the_callback_may_choose_other_layouts():
    def partition(mesh, *_):
        by_rows = jax.NamedSharding(mesh, P("data"))
        return mesh, softmax, by_rows, (by_rows,)

    fn = custom_partitioning(softmax)
    fn.def_partition(partition, sharding_rule="a b -> a b")
    step, _ = check(lambda x: fn(x), jp.make_mesh(data=2), X, in_specs=P(None, "data"))
    assert set(kinds(step, X)) == {"all_to_all"}


def test_a_callback_that_fails_is_named_and_the_body_is_split():
    def refuse(*_):
        raise ValueError("Not along this axis.")

    fn = partitioned(jnp.sin, "a b -> a b", refuse)
    with pytest.warns(jp.JaxpipeWarning, match="callback failed.*Not along this axis"):
        step, _ = check(fn, jp.make_mesh(data=2), X, in_specs=P("data"))
        assert not kinds(step, X)


def test_without_a_rule_the_body_is_split():
    step, _ = check(partitioned(jnp.sin, None), jp.make_mesh(data=2), X, in_specs=P("data"))
    assert not kinds(step, X)


def test_a_rule_that_does_not_fit_is_refused():
    step = jp.parallelize(jp.make_mesh(data=2), in_specs=P("data"))(partitioned(jnp.sin, "a -> a"))
    with pytest.raises(jp.JaxpipeError, match="doesn't fit its custom_partitioning"):
        step(X)


@pytest.mark.parametrize("is_plain", [False, True])
def test_in_a_pipeline(is_plain):
    def loss_fn(params, x):
        for up, down in params:
            x = dense(jnp.tanh(dense(x, up)), down)
        return jnp.mean(x**2)

    grad = jax.value_and_grad(loss_fn) if is_plain else jp.value_and_grad(loss_fn, microbatches=2)
    params, specs = [(W, W.T), (-W, W)], ([(P(None, "model"), P("model"))] * 2, P("data"))
    mesh, count = jp.make_mesh(pipe=2, data=2, model=2), 2 if is_plain else None
    step, _ = check(grad, mesh, params, X, in_specs=specs, microbatches=count)
    assert "all_gather" not in kinds(step, params, X)


@pytest.mark.slow
def test_a_permute_in_the_callback_does_not_hang_a_chunk():
    def shift(types, x):
        axis = axes_of(types[0], 1)
        count = lax.axis_size(axis)
        edge = lax.ppermute(x[:, -1:], axis, [(i, (i + 1) % count) for i in range(count)])
        return jnp.concatenate([edge, x[:, :-1]], axis=1)

    roll = partitioned(lambda x: jnp.roll(x, 1, 1), "a b -> a b", shift, permutation_factors=("b",))

    def loss_fn(params, x):
        h = jnp.tanh(x @ params[0])
        return jnp.mean(jnp.tanh(h * roll(lax.stop_gradient(h))) @ params[1])

    fn, specs = jp.value_and_grad(loss_fn, microbatches=2), ([P(None, "model"), P("model")], None)
    check(fn, jp.make_mesh(pipe=2, model=4), [W, W.T], X, in_specs=specs)


def numbered(x, start):
    return x + (start + jnp.arange(len(x)))[:, None]


def own_start(types, x):
    axes = axes_of(types[0], 0)
    return numbered(x, lax.axis_index(axes) * len(x) if axes else 0)


NOT_BY_ROWS = {
    "position": partitioned(lambda x: numbered(x, 0), "a b -> a b", own_start),
    "size": partitioned(lambda x: x / len(x), "a b -> a b", lambda t, x: x / t[0].shape[0]),
    "maximum": partitioned(
        lambda x: x.max(0), "a b -> b", lambda t, x: reduced(lax.pmax, x.max(0), t[0], 0)
    ),
    "mean": partitioned(
        lambda x: x.mean(0), "a b -> b", lambda t, x: reduced(lax.pmean, x.mean(0), t[0], 0)
    ),
}


@pytest.mark.parametrize("name", NOT_BY_ROWS)
def test_micro_batches_give_the_whole_batch_its_result(name):
    def fn(params, x):
        def loss_fn(params):
            y = jnp.tanh(x @ params[0]) @ params[1]
            return jnp.mean(y**2), NOT_BY_ROWS[name](lax.stop_gradient(y))

        return jax.value_and_grad(loss_fn, has_aux=True)(params)

    mesh, specs = jp.make_mesh(pipe=2, data=2), (None, P("data"))
    check(fn, mesh, [W, W.T], X, in_specs=specs, microbatches=2)
