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

SCHEDULES = "gpipe", "1f1b", "zb_h1", "interleaved", "zb_interleaved", "zb_eager", "zb_v", "v_half"


def spanning(plan, rank=0):
    return {chunk.index: chunk.weights for chunk in plan.ranks[rank].chunks if chunk.spans}


def gathered_over_ranks(step, *args):
    """The shapes of the parts that the loop gathers over the pipe axis."""
    each = collectives(step, *args, in_loop=True)
    return [x.shape for name, axes, x in each if name == "all_gather" and "pipe" in axes]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_schedule(schedule):
    tied = schedule in ("1f1b", "interleaved", "zb_v")
    args = transformer(4, vocabulary=21, tied=tied), tokens(4, vocabulary=21)
    step, _ = check_gradient(lm_loss, jp.make_mesh(pipe=2), *args, schedule=schedule, span=True)
    ends = list(spanning(step.plan(*args), rank=1).values())
    assert ends == [("embed",), ("embed" if tied else "head",)]


@pytest.mark.slow
def test_a_users_schedule_keeps_its_form():
    first = [("F", 0, 1), ("F", 0, 0), ("F", 2, 1), ("B", 2, 1), ("F", 2, 0), ("B", 2, 0)]
    second = [("F", 1, 1), ("F", 1, 0), ("B", 1, 1), ("B", 1, 0)]
    schedule = jp.Schedule([[*first, ("B", 0, 1), ("B", 0, 0)], second])
    args, mesh = (transformer(3), tokens(4)), jp.make_mesh(pipe=2)
    _, (_, grads) = check_gradient(
        lm_loss, mesh, *args, microbatches=2, schedule=schedule, span=True
    )
    assert [rank_of(layer["q"], mesh) for layer in grads["layers"]] == [0, 1, 0]


@pytest.mark.quick_cases(1)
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


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("spec", [P("data"), P(None, "data")])
def test_fsdp(spec):
    args = transformer(2, vocabulary=22, tied=True), tokens(8, vocabulary=22)
    specs = jp.rules({"embed$": spec}), P("data")
    check_gradient(lm_loss, jp.make_mesh(pipe=2, data=2), *args, in_specs=specs, span=True)


@pytest.mark.slow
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


@pytest.mark.quick_cases(4)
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_an_explicit_cut_keeps_its_meaning():
    args, mesh, loss = (small(4), tokens(4)), jp.make_mesh(pipe=2), with_head(SPLIT["one-hot"])

    def ranks(**options):
        _, (_, grads) = check_gradient(loss, mesh, *args, span=True, **options)
        return [rank_of(leaf, mesh) for leaf in (grads["embed"], *grads["layers"], grads["head"])]

    assert ranks(cut=[2, 4]) == [None, 0, 1, 1, 1, None]
    assert ranks(cut={"embed|layers/2": 0, "layers/3": 1}) == [0, 0, 0, 0, 1, None]


@pytest.mark.slow
def test_evaluation_leaves_trained_weights_where_they_are():
    mesh, params = jp.make_mesh(pipe=2), transformer(2, width=32, vocabulary=256)
    batch, optimizer = tokens(4, vocabulary=256), optax.sgd(0.1)
    state = params, optimizer.init(params)
    fn = train_step(lm_loss, optimizer, 2)
    step, (params, *_) = check_training(fn, mesh, state, batch, span=True)
    assert params["head"].sharding.spec == P(None, "pipe") and not step.plan(*state, batch).moved
    evaluate, _ = check(jp.microbatched(lm_loss, microbatches=2), mesh, params, batch, span=True)
    assert not evaluate.plan(params, batch).moved


@pytest.mark.quick_cases(1)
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


def hidden(params, x):
    for layer in params["layers"]:
        x = x + jax.nn.gelu(x @ layer["up"]) @ layer["down"]
    return x


def next_token(params, x, y):
    return cross_entropy(x @ params.get("head", params["embed"].T), y)


def class_weights(params, x, y):
    each = optax.softmax_cross_entropy_with_integer_labels(x @ params["head"], y)
    return (each * params["classes"][y]).mean()


def value_head(params, x, y):
    return next_token(params, x, y) + (jnp.tanh(x @ params["critic"]) @ params["value"]).mean()


def python_blocks(params, x, y):
    blocks = zip(jnp.split(x, 4, 1), jnp.split(y, 4, 1), strict=True)
    return sum(next_token(params, *each) for each in blocks)


def class_weights_first(params, tokens):
    weights = params["classes"][tokens[:, 1:]]
    logits = hidden(params, params["embed"][tokens[:, :-1]]) @ params["head"]
    return (weights * optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])).mean()


def looked_up(params, x):
    return params["embed"][x]


def one_hot(params, x):
    return jax.nn.one_hot(x, len(params["embed"])) @ params["embed"]


def in_a_stack(params, x):
    return params["books"][0][x]


def model(front=looked_up, head=next_token):
    return lambda p, tokens: head(p, hidden(p, front(p, tokens[:, :-1])), tokens[:, 1:])


def shapes(vocabulary, width=2048, layers=8):
    def f32(*shape):
        return jax.ShapeDtypeStruct(shape, "float32")

    return {
        "embed": f32(vocabulary, width),
        "books": f32(2, vocabulary, width),
        "layers": [{"up": f32(width, 4 * width), "down": f32(4 * width, width)}] * layers,
        "head": f32(width, vocabulary),
        "classes": f32(vocabulary),
        "critic": f32(width, width),
        "value": f32(width, 1),
    }


def gradient_step(loss, mesh, is_plain):
    if is_plain:
        return jp.parallelize(mesh, hardware="h100", microbatches=16)(jax.grad(loss))
    return jp.parallelize(mesh, hardware="h100")(jp.value_and_grad(loss, microbatches=16))


@pytest.fixture
def fast_products():
    """At the tests' usual precision, products would outweigh all else."""
    with jax.default_matmul_precision("default"):
        yield


TOKENS = np.zeros((32, 1025), "int32")
ENDS = {
    "class weights": (model(head=class_weights), {"embed"}, {"head", "classes"}),
    "class weights first": (class_weights_first, {"embed"}, {"head", "classes"}),
    "value head": (model(head=value_head), {"embed"}, {"head", "critic", "value"}),
    "python blocks": (model(head=python_blocks), {"embed"}, {"head"}),
    "one-hot": (model(front=one_hot), {"embed"}, {"head"}),
}


@pytest.mark.parametrize("is_plain", [False, True])
@pytest.mark.parametrize("name", ENDS)
@pytest.mark.usefixtures("fast_products")
def test_auto_finds_the_ends(name, is_plain):
    loss, *ends = ENDS[name]
    step = gradient_step(loss, AbstractMesh((4,), ("pipe",)), is_plain)
    assert list(map(set, spanning(step.plan(shapes(65536, layers=4), TOKENS)).values())) == ends


@pytest.mark.parametrize("is_plain", [False, True])
@pytest.mark.usefixtures("fast_products")
def test_a_table_in_a_stack_spans_and_leaves_the_layers_even(is_plain):
    step = gradient_step(model(front=in_a_stack), AbstractMesh((4,), ("pipe",)), is_plain)
    plan = step.plan(shapes(128000), TOKENS)
    sizes = [len(chunk.weights) for rank in plan.ranks for chunk in rank.chunks if not chunk.spans]
    assert sizes == [4] * 4 and not plan.moved


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("is_plain", [False, True])
def test_a_one_hot_embedding_and_a_head_of_several_parts(is_plain):
    def head(*args):
        return python_blocks(*args) + value_head(*args) + class_weights(*args)

    seeds, loss = iter(range(99)), model(one_hot, head)
    params = jax.tree.map(lambda x: normal(next(seeds), *x.shape, scale=0.3), shapes(V, 6, 2))
    args, mesh = (params, tokens(4, vocabulary=V)), jp.make_mesh(pipe=2)
    if is_plain:
        step, _ = check(jax.grad(loss), mesh, *args, microbatches=2, span=True)
    else:
        step, _ = check_gradient(loss, mesh, *args, span=True)
    ends = list(map(set, spanning(step.plan(*args)).values()))
    assert ends == [{"embed"}, {"head", "critic", "value", "classes"}]


@pytest.mark.parametrize("is_plain", [False, True])
@pytest.mark.usefixtures("fast_products")
def test_auto_counts_the_gathering_of_ends_that_dont_span(is_plain):
    step = gradient_step(model(), AbstractMesh((4,), ("pipe",)), is_plain)
    assert spanning(step.plan(shapes(50257), TOKENS))


@pytest.mark.parametrize("is_plain", [False, True])
@pytest.mark.usefixtures("fast_products")
def test_evaluation_spans_the_ends_that_training_left_split(is_plain):
    mesh, loss, optimizer = jp.make_mesh(pipe=4), model(), optax.sgd(0.1)
    params = {name: shapes(8000)[name] for name in ("embed", "layers", "head")}
    train = jp.parallelize(mesh, hardware="h100")(train_step(loss, optimizer, 16))
    params, *_ = train.place(params, optimizer.init(params), TOKENS)
    fn = loss if is_plain else jp.microbatched(loss, microbatches=16, reduce="mean")
    options = {"microbatches": 16} if is_plain else {}
    plan = jp.parallelize(mesh, hardware="h100", **options)(fn).plan(params, TOKENS)
    assert spanning(plan) and not plan.moved


def test_span_is_checked():
    with pytest.raises(jp.JaxpipeError, match='Pass True, False or "auto"'):
        jp.parallelize(jp.make_mesh(pipe=2), span=1)


def test_a_spanning_chunks_results_may_decide_a_branch_with_collectives():
    def fn(params, tokens):
        loss, grads = jp.value_and_grad(with_head(SPLIT["one-hot"]), microbatches=2)(params, tokens)
        return lax.cond(loss > 1, jnp.linalg.norm, jnp.max, grads["head"])

    check(fn, jp.make_mesh(pipe=2), small(2, vocabulary=V), tokens(4), span=True)
