"""Where layouts disagree, the small arrays move and the large ones stay."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import check, normal, tokens
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import jaxpipe as jp
from jaxpipe.partitioner.labelling import Graph

GRADIENTS = {"whole": jax.value_and_grad, "loop": partial(jp.value_and_grad, microbatches=2)}


def moved(step, *args, over="x"):
    """The entries in the largest array that a device sends along an axis."""
    found = step.plan(*args).collectives
    return max((np.prod(each.shape) for each in found if over in each.axes), default=0)


def trained(loss_fn, gradient):
    def step(params, *batch):
        loss, grads = GRADIENTS[gradient](loss_fn)(params, *batch)
        return jax.tree.map(jnp.subtract, params, grads), loss

    return step


@pytest.mark.parametrize("gradient", GRADIENTS)
@pytest.mark.parametrize("rows", [P("data"), P("data", "model")], ids=["batch", "sequence"])
def test_a_layer_norm_gathers_its_split_bias(gradient, rows):
    def loss_fn(p, x):
        h = jax.nn.standardize(jnp.tanh(x @ p["first"])) * p["scale"] + p["bias"]
        return jnp.mean((h @ p["second"]) ** 2)

    # With fewer features some row has almost no variance, and float32 loses its gradient's digits.
    params = {"first": normal(0, 4, 16), "second": normal(1, 16, 4)}
    params |= {"scale": normal(2, 16), "bias": normal(3, 16)}
    specs = {"first": P(), "second": P(), "scale": P("model"), "bias": P("model")}, rows
    args = params, normal(4, 8, 32, 4)
    step, _ = check(
        trained(loss_fn, gradient), jp.make_mesh(data=2, model=2), *args, in_specs=specs
    )
    assert moved(step, *args, over="model") <= sum(p.size for p in params.values())


LOSSES = {
    "integer": optax.softmax_cross_entropy_with_integer_labels,
    "one_hot": lambda x, y: optax.softmax_cross_entropy(x, jax.nn.one_hot(y, x.shape[-1])),
    "lookup": lambda x, y: -jnp.take_along_axis(jax.nn.log_softmax(x), y[..., None], -1),
}


@pytest.mark.parametrize("gradient", GRADIENTS)
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    ("head", "rows", "labels"),
    [(P(), P("x"), P(None, "x")), (P(), P(None, "x"), P("x")), (P(None, "x"), P(), P("x"))],
    ids=["rows", "positions", "vocabulary"],
)
def test_labels_that_are_split_another_way_move_to_the_logits(gradient, loss, head, rows, labels):
    def loss_fn(w, batch):
        return LOSSES[loss](batch["x"] @ w, batch["y"]).mean()

    specs = head, {"x": rows, "y": labels}
    step = jp.parallelize(AbstractMesh((4,), ("x",)), in_specs=specs)(trained(loss_fn, gradient))
    batch = {"x": normal(0, 16, 256, 2), "y": tokens(16, 255, 512)}
    assert moved(step, normal(1, 2, 512), batch) <= batch["x"].size


def test_a_reshard_comes_before_a_head_that_widens():
    def loss_fn(w, x, target):
        return jnp.mean((jp.shard(x, P(None, "x")) @ w - target) ** 2)

    args = normal(0, 2, 64), normal(1, 8, 8, 2), normal(2, 8, 8, 64)
    step, _ = check(
        jax.value_and_grad(loss_fn), jp.make_mesh(x=4), *args, in_specs=(P(), P(), P("x"))
    )
    assert moved(step, *args) <= args[0].size + 1


def test_attention_on_a_split_sequence_moves_no_scores():
    def loss_fn(w, x):
        q, k, v = ((x @ each).reshape(*x.shape[:2], 1, -1) for each in w)
        return jnp.mean(jax.nn.dot_product_attention(q, k, v) ** 2)

    args = [normal(i, 4, 4) for i in range(3)], normal(4, 1, 64, 4)
    specs = P(), P(None, "x")
    step, _ = check(jax.value_and_grad(loss_fn), jp.make_mesh(x=4), *args, in_specs=specs)
    assert moved(step, *args) <= args[1].size


WHOLE_SEQUENCE = {
    "sort": lambda h: jnp.sort(h, 1),
    "fft": lambda h: jnp.fft.fft(h, axis=1).real,
}


def planned(op, spec):
    def forward(w, x):
        return op(x * w).max()

    mesh = AbstractMesh((8,), ("seq",))
    step = jp.parallelize(mesh, in_specs=(P(), spec), hardware="h100")(forward)
    rows = 8 if spec[0] else 1
    return step.plan(np.float32(1), jax.ShapeDtypeStruct((rows, 2**30), "float32"))


@pytest.mark.parametrize("name", WHOLE_SEQUENCE)
def test_work_that_a_gather_repeats_is_warned_of_with_its_line(name):
    op = WHOLE_SEQUENCE[name]
    line = f"test_conflicts.py:{op.__code__.co_firstlineno}"
    with pytest.warns(jp.JaxpipeWarning, match=f"along seq all do the same work.*\n.*{line}"):
        plan = planned(op, P(None, "seq"))
    assert any("same work" in each.what and line in each.where for each in plan.avoidable)
    assert not planned(op, P("seq")).avoidable


def test_labelling_finds_the_cheapest_on_a_chain():
    rng, graph = np.random.default_rng(0), Graph()
    nodes, edges = rng.random((6, 3)), rng.random((5, 3, 3))
    for costs in nodes:
        graph.add_node(list(costs))
    for i, table in enumerate(edges):
        graph.add_edge(i + 1, i, table.T.tolist())

    def cost(labels):
        return nodes[range(6), labels].sum() + edges[range(5), labels[:-1], labels[1:]].sum()

    assert tuple(graph.solve()) == min(itertools.product(range(3), repeat=6), key=cost)
