"""Spanning chunks: the embedding and the head, shared by all ranks."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    MEGATRON,
    block,
    check,
    check_gradient,
    check_training,
    collectives,
    lm_loss,
    mlp,
    mlp_loss,
    norm,
    normal,
    rank_of,
    regression,
    stacked,
    tokens,
    train_step,
    transformer,
)
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import jaxpipe as jp
from benchmarks.limits import loop_of

SCHEDULES = "gpipe", "1f1b", "zb_h1", "interleaved", "zb_interleaved", "zb_v", "v_half"


def spanning(plan, rank=0):
    return {chunk.index: chunk.weights for chunk in plan.ranks[rank].chunks if chunk.spans}


def gathered_over_ranks(step, *args):
    """The shapes of the parts that the loop gathers over the pipe axis."""
    each = collectives(step, *args, in_loop=True)
    return [x.shape for name, axes, x in each if name == "all_gather" and "pipe" in axes]


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_schedule(schedule):
    tied = schedule in ("1f1b", "interleaved", "zb_v")
    args = transformer(4, vocabulary=21, tied=tied), tokens(4, vocabulary=21)
    step, _ = check_gradient(lm_loss, jp.make_mesh(pipe=2), *args, schedule=schedule, span=True)
    ends = list(spanning(step.plan(*args), rank=1).values())
    assert ends == [("embed",), ("embed" if tied else "head",)]


def test_a_users_schedule_keeps_its_form():
    first = [("F", 0, 1), ("F", 0, 0), ("F", 2, 1), ("B", 2, 1), ("F", 2, 0), ("B", 2, 0)]
    second = [("F", 1, 1), ("F", 1, 0), ("B", 1, 1), ("B", 1, 0)]
    schedule = jp.Schedule([[*first, ("B", 0, 1), ("B", 0, 0)], second])
    args, mesh = (transformer(3), tokens(4)), jp.make_mesh(pipe=2)
    _, (_, grads) = check_gradient(
        lm_loss, mesh, *args, microbatches=2, schedule=schedule, span=True
    )
    assert [rank_of(layer["q"], mesh) for layer in grads["layers"]] == [0, 1, 0]


@pytest.mark.parametrize(
    ("vocabulary", "tied", "stacks", "remat"), [(32, False, False, True), (22, True, True, False)]
)
def test_training_with_tensor_parallelism_and_zero(vocabulary, tied, stacks, remat):
    params, optimizer = transformer(2, vocabulary=vocabulary, tied=tied), optax.sgd(0.1, 0.9)
    params = stacked(params) if stacks else params
    specs = jp.rules({"embed$": P("model"), "/up$": P(None, None, "model")}) if stacks else MEGATRON
    check_training(
        train_step(lm_loss, optimizer, 2),
        jp.make_mesh(pipe=2, data=2, model=2),
        (params, optimizer.init(params)),
        tokens(4, vocabulary=vocabulary),
        in_specs=(specs, None, P("data")),
        zero_axis="data",
        remat=remat,
        span=True,
    )


@pytest.mark.parametrize("spec", [P("data"), P(None, "data")])
def test_fsdp(spec):
    args = transformer(2, vocabulary=22, tied=True), tokens(8, vocabulary=22)
    specs = jp.rules({"embed$": spec}), P("data")
    check_gradient(lm_loss, jp.make_mesh(pipe=2, data=2), *args, in_specs=specs, span=True)


def test_like_chunks_share_one_routine_and_a_tied_table_one_accumulator():
    params = transformer(4, vocabulary=64, tied=True) | {"norm": 1 + normal(0, 8)}
    args = params, tokens(4, vocabulary=64)

    def loss(params, tokens):
        x = params["embed"][tokens[:, :-1]]
        for p in params["layers"]:
            x = block(p, x)
        return cross_entropy(norm(x, params["norm"]) @ params["embed"].T, tokens[:, 1:])

    step, _ = check_gradient(loss, jp.make_mesh(pipe=4), *args, schedule="eager_1f1b", span=True)
    routines = [sorted(chunk for _, chunk in x.tasks) for x in loop_of(step, *args).plan.routines]
    assert sorted(routines) == [[0], [0], [1, 2, 3, 4], [1, 2, 3, 4], [5]]
    plan = step.plan(*args)
    assert spanning(plan) == {0: ("embed",), 5: ("embed", "norm")}
    everything = sum(leaf.nbytes for leaf in jax.tree.leaves(params))
    assert plan.memory.gradients == (everything + 3 * params["norm"].nbytes) / 4


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@jax.custom_vjp
def own_rule(logits, targets):
    return -(targets * jax.nn.log_softmax(logits)).sum(-1)


own_rule.defvjp(
    lambda logits, targets: (own_rule(logits, targets), jax.nn.softmax(logits) - targets),
    lambda saved, g: (g[..., None] * saved, None),
)


def in_blocks(x, head, labels):
    def one(total, item):
        return total + cross_entropy(item[0] @ head, item[1]), None

    return lax.scan(jax.checkpoint(one), 0.0, (x.swapaxes(0, 1), labels.T))[0]


V = 23
SPLIT = {
    "one-hot": lambda x, w, y: optax.softmax_cross_entropy(x @ w, jax.nn.one_hot(y, V)).mean(),
    "custom_vjp": lambda x, w, y: own_rule(x @ w, jax.nn.one_hot(y, V)).mean(),
    "in blocks": in_blocks,
    "shifted": lambda x, w, y: cross_entropy((x @ w)[:, :-1], y[:, 1:]),
    "mean and minimum": lambda x, w, y: jnp.cos(x @ w).mean() + jnp.exp(x @ w).min(-1).mean(),
    # The padding's zeros give infinities here, and their gradients NaNs.
    "log": lambda x, w, y: jnp.log((x**2) @ (w**2)).mean(),
    "far below zero": lambda x, w, y: cross_entropy(-40 * (1 + x**2) @ (1 + w**2 / 9), y),
    "positions": lambda x, w, y: (jax.nn.softmax(x @ w) * jnp.arange(V)).sum(-1).mean(),
    "argmax": lambda x, w, y: cross_entropy(x @ w, jnp.argmax(jnp.round(-jnp.abs(x @ w)), -1)),
    "clipped labels": lambda x, w, y: jnp.take_along_axis(
        x @ w, 2 * y[..., None], -1, "clip"
    ).sum(),
    "filled labels": lambda x, w, y: jnp.take_along_axis(
        x @ w, (2 * y[..., None]).astype("uint8"), -1, "fill", fill_value=3.0
    ).sum(),
}
WHOLE = {
    "top_k": lambda x, w, y: lax.top_k(x @ w, 3)[0].mean(),
    "cumsum": lambda x, w, y: jnp.sin(jnp.cumsum(x @ w, -1)).mean(),
    "a slice": lambda x, w, y: cross_entropy((x @ w)[..., 2:], y % 5),
    "flattened": lambda x, w, y: jnp.tanh((x @ w).reshape(len(x), -1)[:, ::7]).mean(),
    "noise": lambda x, w, y: (x @ w * jax.random.normal(jax.random.key(y[0, 0]), (2, 4, V))).mean(),
    "cond": lambda x, w, y: lax.cond(y[0, 0] > 9, cross_entropy, lambda z, _: z.var(), x @ w, y),
}


def with_head(head):
    def loss(params, tokens):
        x = params["embed"][tokens[:, :-1]]
        for layer in params["layers"]:
            x = jnp.tanh(x @ layer)
        return head(x, params["head"], tokens[:, 1:])

    return loss


def small(layers=3, vocabulary=V):
    params = {"embed": normal(0, vocabulary, 6), "head": normal(1, 6, vocabulary)}
    return params | {"layers": [normal(2 + i, 6, 6, scale=0.4) for i in range(layers)]}


@pytest.mark.parametrize("name", [*SPLIT, *WHOLE])
def test_any_loss_on_a_vocabulary_that_the_ranks_dont_divide(name):
    args, loss = (small(), tokens(8, vocabulary=V)), with_head((SPLIT | WHOLE)[name])
    step, _ = check_gradient(loss, jp.make_mesh(pipe=3), *args, span=True)
    assert 4 in spanning(step.plan(*args))
    if name in SPLIT:  # Only the embedding's result is gathered, from thirds of its width.
        assert gathered_over_ranks(step, *args) == [(2, 4, 2)]


def test_argmax_finds_the_first_nan():
    def predict(params, tokens):
        head = lambda x, w, y: jnp.where(y[..., None] < jnp.arange(V) - 9, jnp.nan, x @ w)  # noqa: E731
        logits = with_head(head)(params, tokens)
        return logits.argmax(-1), logits.argmin(-1)

    fn = jp.microbatched(predict, microbatches=2, reduce="concat")
    check(fn, jp.make_mesh(pipe=3), small(), tokens(4, vocabulary=V), span=True)


def test_values_that_skip_chunks_on_their_way_to_and_from_the_ends():
    def loss(params, tokens, key):
        x = first = params["embed"][tokens[:, :-1]]
        early = []
        for layer in params["layers"]:
            x = jp.boundary(jnp.tanh(x @ layer) + first)
            early.append(x)
        x = jnp.where(jax.random.bernoulli(key, 0.8, x.shape), x, 0)
        logits = (x + early[0] * early[1] + first) @ params["head"]
        aux = {"logits": logits, "largest": logits.max(), "early": early[0].mean()}
        return cross_entropy(logits, tokens[:, 1:]) + jnp.mean(early[2] ** 2), aux

    args = small(4), tokens(8, vocabulary=V), jax.random.key(1)
    for schedule in "interleaved", "zb_v":
        options = {"schedule": schedule, "span": True, "grad": {"has_aux": True, "rng_argnums": 2}}
        check_gradient(loss, jp.make_mesh(pipe=2), *args, **options)


def test_a_model_without_lookups_and_with_no_segment_to_spare():
    args = mlp([8, 12, 8]), regression(8)
    step, _ = check_gradient(mlp_loss, jp.make_mesh(pipe=2), *args, span=True)
    assert spanning(step.plan(*args)) == {3: ("1/b", "1/w")}


def test_an_explicit_cut_keeps_its_meaning():
    args, mesh, loss = (small(4), tokens(4)), jp.make_mesh(pipe=2), with_head(SPLIT["one-hot"])

    def ranks(**options):
        _, (_, grads) = check_gradient(loss, mesh, *args, span=True, **options)
        return [rank_of(leaf, mesh) for leaf in (grads["embed"], *grads["layers"], grads["head"])]

    assert ranks(cut=[2, 4]) == [None, 0, 1, 1, 1, None]
    assert ranks(cut={"embed|layers/2": 0, "layers/3": 1}) == [0, 0, 0, 0, 1, None]


def test_evaluation_leaves_trained_weights_where_they_are():
    mesh, params = jp.make_mesh(pipe=2), transformer(2, width=32, vocabulary=256)
    batch, optimizer = tokens(4, vocabulary=256), optax.sgd(0.1)
    state = params, optimizer.init(params)
    fn = train_step(lm_loss, optimizer, 2)
    step, (params, *_) = check_training(fn, mesh, state, batch, span=True)
    assert params["head"].sharding.spec == P(None, "pipe") and not step.plan(*state, batch).moved
    evaluate, _ = check(jp.microbatched(lm_loss, microbatches=2), mesh, params, batch, span=True)
    assert not evaluate.plan(params, batch).moved


@pytest.mark.parametrize(
    ("vocabulary", "options", "spans"),
    [
        (65536, {}, True),
        (256, {}, False),
        (65536, {"span": False}, False),
        (65536, {"cut": r"layers/\d+"}, False),
    ],
)
def test_auto_spans_a_head_that_would_unbalance_the_ranks(vocabulary, options, spans):
    width, f32 = 2048, jnp.float32
    layer = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct([n // 8 * width for n in x.shape], f32),
        transformer(1)["layers"][0],
    )
    params = {"embed": jax.ShapeDtypeStruct((vocabulary, width), f32), "layers": [layer] * 8}
    params["head"] = jax.ShapeDtypeStruct((width, vocabulary), f32)
    fn, batch = jp.value_and_grad(lm_loss, microbatches=16), np.zeros((16, 1025), "int32")
    step = jp.parallelize(AbstractMesh((4,), ("pipe",)), hardware="h100", **options)(fn)
    assert bool(spanning(step.plan(params, batch))) == spans


def test_span_is_checked():
    with pytest.raises(jp.JaxpipeError, match='Pass True, False or "auto"'):
        jp.parallelize(jp.make_mesh(pipe=2), span=1)


def test_a_spanning_chunks_results_may_decide_a_branch_with_collectives():
    def fn(params, tokens):
        loss, grads = jp.value_and_grad(with_head(SPLIT["one-hot"]), microbatches=2)(params, tokens)
        return lax.cond(loss > 1, jnp.linalg.norm, jnp.max, grads["head"])

    check(fn, jp.make_mesh(pipe=2), small(2, vocabulary=V), tokens(4), span=True)
