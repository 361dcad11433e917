"""A user's `ppermute` in a chunk: it doesn't hang, and sends at most twice its bytes."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import check_gradient, normal
from jax import lax
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

import jaxpipe as jp
from jaxpipe.ir.evaluate import evaluate
from jaxpipe.ir.program import Tag, Value
from jaxpipe.ir.rewrite import Builder
from jaxpipe.sharding.permutes import add_permute

pytestmark = pytest.mark.timeout(120)


def ring(count, shift=1):
    return [(i, (i + shift) % count) for i in range(count)]


def permuted(x, sizes, axes, permutations, guarded):
    """Row `i` of each result is what device `i` along `axes` gets."""
    builder, part = Builder(), Value((1, *x.shape[1:]), x.dtype)
    results = [
        add_permute(builder, part, axes, pairs, sizes, Tag(), guarded=guarded)
        for pairs in permutations
    ]
    program = builder.program([part], results)
    specs = {"in_specs": P(axes), "out_specs": P(axes), "check_vma": False}
    run = jax.shard_map(lambda x: evaluate(program, x), mesh=jp.make_mesh(**sizes), **specs)
    return jax.jit(run)(x)


def expected(x, pairs):
    result = np.zeros_like(x)
    for source, target in pairs:
        result[target] = x[source]
    return result


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize(
    ("sizes", "axes"), [({"a": 3}, ("a",)), ({"a": 4}, ("a",)), ({"a": 2, "b": 3}, ("b", "a"))]
)
def test_any_permutation_whole_or_partial(sizes, axes, guarded):
    count, rng = int(np.prod(list(sizes.values()))), np.random.default_rng(0)
    orders = list(itertools.permutations(range(count)))
    whole = [list(enumerate(orders[i])) for i in rng.permutation(len(orders))[:12]]
    permutations = [*whole, *(pairs[i % count :] for i, pairs in enumerate(whole)), ring(count), []]
    x = normal(0, count, 5)
    results = permuted(x, sizes, axes, permutations, guarded)
    for got, pairs in zip(results, permutations, strict=True):
        np.testing.assert_array_equal(got, expected(x, pairs), str(pairs))


@pytest.mark.parametrize("count", [3, 4])
def test_keys_and_booleans(count):
    keys = jax.random.split(jax.random.key(0), count)
    [got] = permuted(keys, {"a": count}, ("a",), [ring(count)], True)
    want = expected(jax.random.key_data(keys), ring(count))
    np.testing.assert_array_equal(jax.random.key_data(got), want)
    flags = normal(0, count, 7) > 0
    [got] = permuted(flags, {"a": count}, ("a",), [ring(count)[1:]], True)
    np.testing.assert_array_equal(got, expected(flags, ring(count)[1:]))


def two_layers(mesh, pairs):
    @jax.shard_map(mesh=mesh, in_specs=P(None, "seq"), out_specs=P(None, "seq"), axis_names={"seq"})
    def mix(x):
        return jnp.tanh(x + lax.ppermute(x, "seq", pairs))

    return lambda params, x: jnp.mean(mix(mix(x @ params[0]) @ params[1]) ** 2)


@pytest.mark.parametrize("count", [3, 4])
def test_a_ring_in_a_pipeline(count):
    mesh = jp.make_mesh(pipe=2, seq=count)
    params, x = [normal(0, 4, 4), normal(1, 4, 4)], normal(2, 4, 12, 4)
    check_gradient(two_layers(mesh, ring(count)), mesh, params, x, in_specs=(P(), P(None, "seq")))


@pytest.mark.parametrize(
    ("count", "pairs", "most"),
    [
        (8, ring(8), 2),
        (8, ring(8, 4), 1),
        (8, ring(8)[:-1], 2),
        (7, ring(7), 2),
        (12, ring(12, 4), 2),
    ],
)
def test_the_plan_counts_at_most_twice_the_bytes(count, pairs, most):
    mesh = AbstractMesh((2, count), ("pipe", "seq"), axis_types=(AxisType.Auto,) * 2)
    fn = jp.value_and_grad(two_layers(mesh, pairs), microbatches=2)
    step = jp.parallelize(mesh, in_specs=(P(), P(None, "seq")), hardware="h100", span=False)(fn)
    weight, x = (jax.ShapeDtypeStruct(s, "float32") for s in [(84, 84), (2, 1024 * count, 84)])
    found = [c for c in step.plan([weight] * 2, x).collectives if c.kind != "psum"]
    sent = sum(c.sent * c.runs[1] / max(c.runs) for c in found if c.axes == ("seq",))
    real = 2 * 2 * 1024 * 84 * 4  # Two micro-batches, forwards and backwards.
    assert real <= sent <= most * real
