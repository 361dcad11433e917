"""Where layouts disagree, the small arrays move and the large ones stay."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import block, check, normal, stacked, tokens, transformer
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import jaxpipe as jp
from jaxpipe.partitioner.labelling import CostGraph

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


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("plain", [False, True])
def test_a_reshard_comes_before_a_head_that_widens_in_a_loop_too(ranks, plain):
    def loss_fn(p, batch):
        x, target = batch
        h = jp.shard(jp.boundary(jnp.tanh(x @ p["first"])), P("x"))
        return jnp.mean((h @ p["head"] - target) ** 2)

    params = {"first": normal(0, 2, 2), "head": normal(1, 2, 64)}
    args = params, (normal(2, 8, 64, 2), normal(3, 8, 64, 64))
    mesh = jp.make_mesh(pipe=ranks, x=4)
    options = {"in_specs": (P(), P(None, "x")), "microbatches": 2 if plain else None}
    step, _ = check(trained(loss_fn, "whole" if plain else "loop"), mesh, *args, **options)
    assert moved(step, *args) <= args[1][0].size


def sent(fn, sizes, *args, **options):
    """The bytes that a device sends in a step."""
    mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes))
    return sum(jp.parallelize(mesh, **options)(fn).plan(*args).sent.values())


def layer_norm(x, scale, bias):
    return jax.nn.standardize(x) * scale + bias


AROUND_A_LAYER_NORM = {
    "alone": lambda x, scale, bias, w: layer_norm(x, scale, bias),
    "product": lambda x, scale, bias, w: layer_norm(x, scale, bias) @ w,
    "gradient": jax.grad(lambda x, scale, bias, w: jnp.sum(layer_norm(x, scale, bias) ** 2)),
}


@pytest.mark.parametrize("hardware", [None, "h100"])
@pytest.mark.parametrize("result", [None, P("data")], ids=["free", "pinned"])
@pytest.mark.parametrize("name", AROUND_A_LAYER_NORM)
def test_a_bias_that_alone_is_split_on_its_axis_is_all_that_moves(name, result, hardware):
    x, vector, w = (jax.ShapeDtypeStruct(s, "f4") for s in ((64, 32, 3072), (3072,), (3072, 3072)))
    options = {"in_specs": (P("data"), P(), P("model"), P()), "out_specs": result}
    fn, sizes = AROUND_A_LAYER_NORM[name], {"data": 2, "model": 2}
    assert sent(fn, sizes, x, vector, vector, w, hardware=hardware, **options) <= 4 * vector.size


@pytest.mark.parametrize("hardware", [None, "h100"])
@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("loss", ["integer", "one_hot"])
@pytest.mark.parametrize(
    "specs",
    [(P("x"), P(None, "x")), (P(None, "x"), P("x")), (P(None, None, "x"), P("x"))],
    ids=["rows", "positions", "vocabulary"],
)
def test_logits_stay_if_their_softmax_is_returned_too(specs, loss, pinned, hardware):
    def fn(logits, labels):
        return jax.nn.softmax(logits), LOSSES[loss](logits, labels)

    args = jax.ShapeDtypeStruct((8, 1024, 50304), "f4"), jax.ShapeDtypeStruct((8, 1024), "i4")
    options = {"in_specs": specs, "out_specs": specs if pinned else None, "hardware": hardware}
    assert sent(fn, {"x": 4}, *args, **options) <= 10 * 4 * args[1].size


@pytest.mark.parametrize("hardware", [None, "v5p"])
@pytest.mark.parametrize(
    "specs",
    [(P(("a", "b")), P(None, ("a", "b"))), (P("a", None, "b"), P("b", "a"))],
    ids=["together", "crosswise"],
)
def test_logits_stay_if_labels_disagree_on_two_axes(specs, hardware):
    def fn(logits, labels):
        loss, slope = jax.value_and_grad(lambda x: LOSSES["integer"](x, labels).mean())(logits)
        return slope, loss, LOSSES["one_hot"](logits, labels)

    args = jax.ShapeDtypeStruct((16, 512, 32000), "f4"), jax.ShapeDtypeStruct((16, 512), "i4")
    options = {"in_specs": specs, "out_specs": (specs[0], None, None), "hardware": hardware}
    assert sent(fn, {"a": 2, "b": 4}, *args, **options) <= 10 * 4 * args[1].size
    small = normal(0, 8, 8, 16), tokens(8, 7, 16)
    check(fn, jp.make_mesh(a=2, b=4), *small, **options)


def test_where_pins_no_layout_on_an_argument():
    def fn(x, keep):
        return jnp.where(keep[:, None], x, 0)

    step = jp.parallelize(AbstractMesh((4,), ("x",)), in_specs=(P(None, "x"), P()))(fn)
    plan = step.plan(normal(0, 8, 8), np.ones(8, bool))
    assert "sharding_constraint" not in plan.program(after="trace")


def test_only_tokens_move_between_scanned_experts_and_only_once_each_way():
    def layer(x, w):
        gates = jnp.tanh(x[..., :4])
        sent_out = jp.shard(jnp.einsum("btd,bte->ebtd", x, gates), P("x"))
        return jnp.einsum("ebtd,bte->btd", jnp.einsum("ebtd,edf->ebtf", sent_out, w), gates), None

    def loss_fn(w, x):
        return jnp.mean(jax.lax.scan(layer, x, w)[0] ** 2)

    fn, specs = trained(loss_fn, "loop"), (P(None, "x"), P("x"))
    mesh = AbstractMesh((2, 4), ("pipe", "x"))
    step = jp.parallelize(mesh, in_specs=specs, hardware="h100", fsdp_gather="job")(fn)
    args = (jax.ShapeDtypeStruct(s, "f4") for s in ((4, 4, 4096, 4096), (8, 256, 4096)))
    in_jobs = [x for x in step.plan(*args).collectives if "x" in x.axes and x.phase != "step"]
    # Tokens and their cotangents go to the experts and back, in 2 layers for 2 micro-batches.
    # The batch needs no cotangent, which spares the first layer one of those.
    assert {each.kind for each in in_jobs} == {"all_to_all"}
    assert np.sum([each.runs for each in in_jobs], 0).tolist() == [(3 + 4) * 2, (4 + 4) * 2]
    check(fn, jp.make_mesh(pipe=2, x=4), normal(0, 4, 4, 8, 8), normal(1, 8, 2, 8), in_specs=specs)


def test_a_conflict_elsewhere_leaves_a_small_tensor_parallel_model_as_it_is():
    def loss_fn(p, batch):
        x, target = batch
        y = jnp.tanh(x @ p["up"]) @ p["down"]
        return jnp.mean((y - jp.shard(jp.shard(target, P("x")), P())) ** 2)

    args = {"up": normal(0, 4, 8), "down": normal(1, 8, 4)}, (normal(2, 256, 4), normal(3, 256, 4))
    specs = {"up": P(None, "x"), "down": P("x")}, P()
    step, _ = check(trained(loss_fn, "loop"), jp.make_mesh(x=4), *args, in_specs=specs)
    gathered = [each for each in step.plan(*args).collectives if each.kind == "all_gather"]
    assert {each.shape for each in gathered} <= {(32, 4)}


@pytest.mark.parametrize("span", [False, True])
def test_a_split_sequence_in_a_pipeline_reduces_gradients_once_and_moves_no_logits(span):
    params = jax.eval_shape(lambda: stacked(transformer(4, width=16, vocabulary=512)))
    mesh, batch = AbstractMesh((2, 2), ("pipe", "x")), jax.ShapeDtypeStruct((4, 64), "i4")

    def loss_fn(params, tokens):
        x = params["embed"][tokens]
        x, _ = jax.lax.scan(lambda x, p: (block(p, x), None), x, params["layers"])
        return LOSSES["integer"](x @ params["head"], tokens).mean()

    fn = jp.value_and_grad(loss_fn, microbatches=4)
    plan = jp.parallelize(mesh, in_specs=(P(), P(None, "x")), span=span)(fn).plan(params, batch)
    in_jobs = [x for x in plan.collectives if "x" in x.axes and x.phase != "step"]
    # Only keys, values and their cotangents travel: 64 positions, or a device's 32, of width 16.
    assert in_jobs and {np.prod(each.shape) % (32 * 16) for each in in_jobs} == {0}
    assert max(np.prod(each.shape) for each in in_jobs) <= 2 * 64 * 16
    assert {each.kind for each in in_jobs} <= {"all_gather", "reduce_scatter", "all_to_all"}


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


@pytest.mark.parametrize("ring", [False, True])
def test_labelling_finds_the_cheapest_on_a_chain_and_on_a_ring(ring):
    rng, graph = np.random.default_rng(0), CostGraph()
    nodes, pairs = rng.random((6, 3)), [(i, (i + 1) % 6) for i in range(6 if ring else 5)]
    edges = dict(zip(pairs, rng.random((6, 3, 3)), strict=False))
    for costs in nodes:
        graph.add_node(costs)
    for (a, b), table in edges.items():
        graph.add_edge(b, a, table.T)

    def cost(labels):
        between = sum(table[labels[a], labels[b]] for (a, b), table in edges.items())
        return nodes[range(6), labels].sum() + between

    found = graph.solve(around=set(range(6)))
    assert tuple(found.values()) == min(itertools.product(range(3), repeat=6), key=cost)
    assert not any(graph.solve(around=set()).values())


def test_rounding_does_not_choose_between_equal_layouts():
    """The first node gains by its label 1. For the four after it, either label is then as good."""
    graph = CostGraph()
    first = graph.add_node(np.array([5.0, 0.0]))
    others = [graph.add_node(np.zeros(2)) for _ in range(4)]
    graph.add_edge(first, others[0], np.array([[0.0, 1.0], [0.1 + 0.2, 0.3 - 1e-12]]))
    for a, b in itertools.combinations(others, 2):
        graph.add_edge(a, b, 1 - np.eye(2))
    assert graph.solve({first}) == {first: 1} | dict.fromkeys(others, 0)
