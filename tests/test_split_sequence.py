"""Slices, pads, rolls and windows along a split dimension exchange only their edges."""

import importlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import check, check_gradient, lm_loss, normal, stacked, tokens, transformer
from jax import lax
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

import jaxpipe as jp

pytestmark = pytest.mark.timeout(180)

SEQUENCE = P(None, "seq")


def conv(x, w, stride=1, padding="SAME", **options):
    numbers = "NWC", "WIO", "NWC"
    return lax.conv_general_dilated(x, w, [stride], padding, dimension_numbers=numbers, **options)


def pool(x, start, combine, size, stride, padding):
    return lax.reduce_window(x, start, combine, (1, size, 1), (1, stride, 1), padding)


SHIFTS = {
    "shift by one": lambda x, w: x[:, 1:] * x[:, :-1],
    "two dimensions": lambda x, w: x[1:, 2:-1, :1],
    "ends": lambda x, w: x[:, :2] * x[:, -2:],
    "roll": lambda x, w: jnp.roll(x, 2, 1) * jnp.roll(x, -1, 1),
    "pad": lambda x, w: lax.pad(x, w[0, 0, 0], [(0, 0, 0), (3, -1, 0), (1, 0, 0)]),
    "reflect": lambda x, w: jnp.pad(x, [(0, 0), (2, 1), (0, 0)], "reflect"),
    "stride": lambda x, w: x[:, 2::2],
    "split": lambda x, w: jnp.concatenate(jnp.split(x, [2], 1)[::-1], 1),
    "causal conv": lambda x, w: conv(x, w, padding=[(2, 0)]),
    "depthwise conv": lambda x, w: conv(x, w[:, :1], padding="VALID", feature_group_count=2),
    "strided conv": lambda x, w: conv(x, w, 2, rhs_dilation=[2]),
    "transposed conv": lambda x, w: conv(x, w, padding=[(2, 1)], lhs_dilation=[2]),
    "max pool": lambda x, w: pool(x, -np.inf, lax.max, 3, 2, "SAME"),
    "min pool": lambda x, w: pool(x, np.inf, lax.min, 2, 1, "VALID"),
    "sum pool": lambda x, w: pool(x, 0.0, lax.add, 4, 2, "SAME"),
}


def with_gradients(fn):
    def loss(x, w):
        y = fn(x, w)
        return jnp.sum(jnp.sin(y + lax.broadcasted_iota(y.dtype, y.shape, 1)) + 1)

    return jax.value_and_grad(loss, (0, 1))


@pytest.mark.parametrize(
    ("name", "length"),
    [
        *((name, 32) for name in SHIFTS),
        *(pytest.param(name, 31, marks=pytest.mark.slow) for name in SHIFTS if name != "ends"),
    ],
)
def test_values_and_gradients(name, length):
    args = normal(0, 2, length, 2), normal(1, 3, 2, 2)
    check(with_gradients(SHIFTS[name]), jp.make_mesh(seq=4), *args, in_specs=(SEQUENCE, P()))


@pytest.mark.parametrize("name", SHIFTS)
def test_what_is_sent_doesnt_grow_with_the_sequence(name):
    mesh = AbstractMesh((8,), ("seq",), axis_types=(AxisType.Auto,))
    step = jp.parallelize(mesh, in_specs=(SEQUENCE, P()))(with_gradients(SHIFTS[name]))
    plan = step.plan(*(jax.ShapeDtypeStruct(s, "float32") for s in [(2, 65536, 2), (3, 2, 2)]))
    assert sum(each.sent for each in plan.collectives) <= 64 * 16  # The bytes of 64 tokens.


def test_a_convolution_with_both_sides_split():
    def fn(x, w):
        y = lax.conv_general_dilated(
            x, w, (1, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        return y[:, 1:, :-1]

    args, specs = (normal(0, 1, 9, 16, 3), normal(1, 3, 3, 3, 2)), (P(None, "h", "w", "c"), P())
    check(with_gradients(fn), jp.make_mesh(h=2, w=2, c=2), *args, in_specs=specs)


def kernel_gradient(x):
    x = jnp.where(jnp.arange(16) == 15, jnp.nan, x)[None, :, None]  # No window reads that.
    return jax.grad(lambda w: jnp.sum(conv(x, w, 2, "VALID") ** 2))(jnp.ones((3, 1, 1)))


ODDITIES = {
    "a pad that crops": lambda x: lax.pad(x, 5.0, [(-15, 1, 0)]),
    "an unread NaN": kernel_gradient,
    "an edge without a zero": lambda x: x.astype(jnp.float8_e8m0fnu)[-1].astype("float32"),
    "a gap without a zero": lambda x: x[1:].astype(jnp.float8_e8m0fnu).astype("float32").sum(),
}


@pytest.mark.parametrize("name", ODDITIES)
def test_an_odd_case(name):
    check(ODDITIES[name], jp.make_mesh(seq=2), np.arange(1, 17, dtype="float32"), in_specs=P("seq"))


def test_a_spanning_head_slices_a_split_vocabulary():
    """The ranks don't divide the devices' parts, so each part gets a gap, which moves columns."""

    def loss(params, x):
        logits = jnp.tanh(jnp.tanh(x @ params[0]) @ params[1]) @ params[2]
        return jnp.mean(jax.nn.logsumexp(logits[:, :-1], -1) - logits[:, 16])

    params, specs = (
        [normal(0, 4, 4), normal(1, 4, 4), normal(2, 4, 18)],
        [P(), P(), P(None, "model")],
    )
    mesh = jp.make_mesh(pipe=2, model=2)
    check_gradient(loss, mesh, params, normal(3, 8, 4), in_specs=(specs, None), span=True)


def test_two_axes_on_a_dimension_and_other_types():
    def fn(x):
        return jnp.roll(x > 0, 1), jnp.roll(x.astype("int8"), -2), jnp.roll(x.astype("bfloat16"), 3)

    check(fn, jp.make_mesh(a=2, b=3), normal(0, 24, scale=9), in_specs=P(("b", "a")))


@pytest.mark.parametrize("count", [3, 4])
def test_edges_in_a_pipeline(count):
    """Under a rank's guard, a real `ppermute` would hang."""

    def loss(params, x):
        for w in params:
            x = jnp.tanh(conv(x, w, padding=[(2, 0)])) + jnp.roll(x, 1, 1)
        return jnp.mean(x[:, :-1] ** 2)

    params, x = [normal(i, 3, 2, 2) for i in range(2)], normal(2, 4, 24, 2)
    mesh = jp.make_mesh(pipe=2, seq=count)
    step, _ = check_gradient(loss, mesh, params, x, in_specs=(None, SEQUENCE), span=False)
    inside = [each for each in step.plan(params, x).collectives if each.phase != "step"]
    assert all(np.prod(each.shape) <= 6 for each in inside if "seq" in each.axes)


@pytest.mark.parametrize(
    ("length", "span"), [(15, False), pytest.param(16, True, marks=pytest.mark.slow)]
)
def test_a_model_on_shifted_tokens(length, span):
    """Either the tokens or their slices have a length that the axis doesn't divide."""
    params, batch = stacked(transformer(2, vocabulary=13, tied=True)), tokens(4, length, 13)
    specs = jp.rules({"embed": P("model")}), SEQUENCE
    step = jax.value_and_grad(lm_loss)
    options = {"in_specs": specs, "microbatches": 2, "span": span}
    check(step, jp.make_mesh(pipe=2, seq=2, model=2), params, batch, **options)


def test_a_shift_in_a_stack_is_made_once_in_each_piece():
    """The bodies of the pieces differ, but share the ops that shift."""

    def loss(w, frozen, x):
        def layer(x, w):
            return jnp.tanh((x + jnp.pad(x[:, 1:], [(0, 0), (0, 1), (0, 0)])) @ w), None

        return jnp.sum(lax.scan(layer, x, frozen)[0] ** 2 @ w + lax.scan(layer, x, frozen)[0] @ w)

    args = normal(0, 4), normal(1, 4, 4, 4, scale=0.5), normal(2, 2, 8, 4)
    options = {"in_specs": (None, None, SEQUENCE), "microbatches": 2, "split_argnums": 2}
    check(jax.value_and_grad(loss), jp.make_mesh(pipe=3, seq=2), *args, **options)


def test_shifted_logits_are_computed_once():
    def loss(w, h, ids):
        return optax.softmax_cross_entropy_with_integer_labels((h @ w)[:, :-1], ids[:, 1:]).mean()

    args = normal(0, 8, 512), normal(1, 1, 256, 8), tokens(1, 255, 512)
    fn = jax.value_and_grad(loss)
    step, _ = check(fn, jp.make_mesh(seq=4), *args, in_specs=(P(), SEQUENCE, SEQUENCE))
    ours, whole = (f.lower(*args).compile().cost_analysis()["flops"] for f in (step, jax.jit(fn)))
    assert ours <= 1.2 * whole / 4


@pytest.mark.parametrize("as_kernel", [False, True])
def test_attention_gathers_only_keys_and_values(as_kernel):
    """Queries and keys both offer their axis to the scores, forwards and backwards."""
    attend = jax.nn.dot_product_attention
    attend = jp.as_kernel(attend) if as_kernel else attend

    def loss(w, x):
        q, k, v = ((x @ each).reshape(*x.shape[:2], -1, 16) for each in w)
        return jnp.sum((x + attend(q, k, v).reshape(x.shape)) ** 2)

    mesh = AbstractMesh((8,), ("seq",), axis_types=(AxisType.Auto,))
    w = [jax.ShapeDtypeStruct((64, n), "float32") for n in (64, 16, 16)]
    step = jp.parallelize(mesh, in_specs=(P(), SEQUENCE), hardware="h100")
    x = jax.ShapeDtypeStruct((2, 32768, 64), "float32")
    plan = step(jp.value_and_grad(loss, microbatches=2)).plan(w, x)
    keys, scores = 2 * 32768 * 16 * 4, 4 * 4096 * 32768 * 4
    assert sum(each.sent for each in plan.collectives) <= 6 * keys
    assert not as_kernel or plan.memory.total < scores / 10


@pytest.mark.slow
def test_llama_with_131072_tokens_fits_on_64_h100s(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    plan = importlib.import_module("long_context").plan()
    assert plan.fits and plan.mfu > 0.3
