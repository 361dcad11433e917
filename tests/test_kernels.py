"""cuDNN's attention and block-scaled products split by their rules, in meshes and in time."""

import itertools
from functools import partial

import cudnn_on_cpu
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, check, normal
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import jaxpipe as jp
from benchmarks.limits import executable_of

ROWS, TIME, HEADS, FEATURES, WIDTH = 8, 4, 4, 8, 8
HALF = jnp.float16
RTOL = 4e-3
"""A few roundings to float16, which come at other places when a sum is split."""


@pytest.fixture
def cudnn(monkeypatch):
    if jax.default_backend() != "cpu":
        pytest.skip("The stand-in for cuDNN runs on CPUs.")
    return cudnn_on_cpu.install(monkeypatch)


def parameters(kv_heads, bias=None):
    def layer(seed):
        heads = {"q": HEADS, "k": kv_heads, "v": kv_heads, "out": HEADS}
        weights = {
            name: normal(seed + i, WIDTH, n, FEATURES, scale=0.3)
            for i, (name, n) in enumerate(heads.items())
        }
        return weights | ({"bias": normal(seed + 5, *bias, TIME, TIME)} if bias else {})

    return [layer(0), layer(10)]


SPECS = jp.rules({"/(q|out)$": P(None, "model")}), P("data")
BATCH = {
    "x": normal(1, ROWS, TIME, WIDTH),
    "lengths": np.arange(ROWS, dtype="int32") % TIME + 1,
    "mask": (normal(2, ROWS, 1, TIME, TIME) > 0) | np.eye(TIME, dtype=bool),
}
CASES = {
    "causal": (parameters(4), lambda _: {"is_causal": True}),
    "grouped_with_lengths": (
        parameters(2),
        lambda b: {"query_seq_lengths": b["lengths"], "key_value_seq_lengths": b["lengths"]},
    ),
    "one_key_head_with_a_mask": (parameters(1), lambda b: {"mask": b["mask"]}),
    "bias_of_each_head": (parameters(2, (1, HEADS)), lambda _: {}),
    "shared_bias_and_a_mask": (parameters(4, (1, 1)), lambda b: {"mask": b["mask"]}),
}


def attend(*args, **kwargs):
    return jax.nn.dot_product_attention(*args, **kwargs, implementation="cudnn")


def model(options, dtype=HALF, attention=attend):
    def loss_fn(params, batch):
        x = batch["x"]
        for p in params:
            q, k, v = (jnp.einsum("btw,whd->bthd", x, p[name]).astype(dtype) for name in "qkv")
            bias = p["bias"].astype(dtype) if "bias" in p else None
            attended = attention(q, k, v, bias=bias, **options(batch))
            x = x + jnp.einsum("bthd,whd->btw", attended.astype("float32"), p["out"])
        return jnp.mean(x**2)

    return loss_fn


def gradient(loss_fn, is_plain):
    if is_plain:
        return jax.value_and_grad(loss_fn), {"microbatches": 2}
    return jp.value_and_grad(loss_fn, microbatches=2), {}


def kernels(step, *args, name):
    program = executable_of(step, *args).compilation.program
    loop = next(op for op in program.ops if hasattr(op, "plan"))
    ops = (op for routine in loop.plan.routines for op in routine.program.walk())
    return [op for op in ops if name in op.name]


QUICK = ("bias_of_each_head", True), ("grouped_with_lengths", False)


@pytest.mark.parametrize(
    ("case", "is_plain"),
    [
        pytest.param(*each, marks=() if each in QUICK else pytest.mark.slow)
        for each in itertools.product(CASES, [False, True])
    ],
)
def test_attention_splits_by_rows_and_heads(cudnn, case, is_plain):
    params, options = CASES[case]
    fn, more = gradient(model(options), is_plain)
    mesh = jp.make_mesh(pipe=2, data=2, model=2)
    step, _ = check(fn, mesh, params, BATCH, in_specs=SPECS, rtol=RTOL, **more)
    found = kernels(step, params, BATCH, name="dot_product_attention")
    assert {op.name.split("_")[3] for op in found} == {"fwd", "bwd"}
    assert {op.inputs[0].shape for op in found} == {(ROWS // 4, TIME, HEADS // 2, FEATURES)}
    assert "all_gather" not in {each.kind for each in step.plan(params, BATCH).collectives}


@pytest.mark.slow
def test_attention_with_heads_before_time(cudnn):
    def attention(*qkv, bias):
        swapped = (x.swapaxes(1, 2) for x in qkv)
        return cudnn.dot_product_attention(*swapped, bias, qkv_layout="BNTH").swapaxes(1, 2)

    params = parameters(2, (1, HEADS))
    fn, _ = gradient(model(lambda _: {}, attention=attention), is_plain=False)
    mesh = jp.make_mesh(pipe=2, data=2, model=2)
    step, _ = check(fn, mesh, params, BATCH, in_specs=SPECS, rtol=RTOL)
    found = kernels(step, params, BATCH, name="dot_product_attention")
    assert {op.inputs[0].shape for op in found} == {(ROWS // 4, HEADS // 2, TIME, FEATURES)}


def test_attention_with_dropout_is_not_split(cudnn):
    """Each part would draw the mask of the first rows."""
    step = jp.parallelize(AbstractMesh((2,), ("data",)), in_specs=P("data"))(
        lambda x: cudnn.dot_product_attention(x, x, x, dropout_rate=0.1)
    )
    with pytest.warns(jp.JaxpipeWarning, match="dot_product_attention_fwd_wrapper has no"):
        step.plan(jax.ShapeDtypeStruct((ROWS, TIME, HEADS, FEATURES), HALF))


@pytest.mark.parametrize(
    ("case", "level", "dtype"),
    [
        pytest.param("grouped_with_lengths", "O1", "float32", marks=pytest.mark.slow),
        ("shared_bias_and_a_mask", "O2", "float32"),
        pytest.param("bias_of_each_head", "O1", HALF, marks=pytest.mark.slow),
    ],
)
def test_autocast_runs_attention_in_the_low_type(cudnn, case, level, dtype):
    (params, options), before = CASES[case], jax.nn.dot_product_attention
    mixed = jp.autocast(model(options, dtype), HALF, level=level)
    fn, _ = gradient(mixed, is_plain=False)
    step = jp.parallelize(jp.make_mesh(pipe=2, data=2, model=2), in_specs=SPECS)(fn)
    exact = model(options, "float32", jax.nn.dot_product_attention)
    assert_close(step(params, BATCH), jax.jit(jax.value_and_grad(exact))(params, BATCH), 2 * RTOL)
    found = kernels(step, params, BATCH, name="dot_product_attention")
    assert {op.inputs[0].type for op in found} == {((2, TIME, 2, FEATURES), jnp.dtype(HALF))}
    assert jax.nn.dot_product_attention is before


def test_autocast_keeps_its_casts_out_of_other_traces(cudnn):
    attention, x = jax.jit(lambda x: attend(x, x, x)), normal(0, 1, TIME, HEADS, FEATURES)
    for dtype, name in (HALF, " f16"), (jnp.bfloat16, " bf16"):
        text = str(jax.make_jaxpr(jp.autocast(attention, dtype))(x)).replace(":", " ")
        assert [name in text, " f16" in text and " bf16" in text] == [True, False]
    with pytest.raises(NotImplementedError):
        attention(x)


def test_autocast_names_the_way_out_if_it_cannot_reach_the_call(cudnn):
    bound = partial(jax.nn.dot_product_attention, implementation="cudnn")
    with pytest.raises(jp.JaxpipeError, match=r"astype\(jnp.bfloat16\)"):
        jp.autocast(bound, jnp.bfloat16)(*[normal(0, 1, TIME, HEADS, FEATURES)] * 3)


def test_autocast_traces_once_and_leaves_other_errors_alone(cudnn):
    traces, before, x = [], jax.nn.dot_product_attention, normal(0, 1, TIME, HEADS, FEATURES)

    def fn(x, keys):
        traces.append(1)
        return attend(x, keys, keys)

    jax.eval_shape(jp.autocast(jp.autocast(fn, HALF), HALF), x, x)
    assert traces == [1]
    with pytest.raises(ValueError, match="shape") as caught:
        jp.autocast(fn, HALF)(x, x[..., :1])
    assert not isinstance(caught.value, jp.JaxpipeError)
    assert jax.nn.dot_product_attention is before


def runs_scaled_products():
    x, scales = jnp.ones((1, 1, 32)), jnp.ones((1, 1, 1))
    try:
        jax.jit(jax.nn.scaled_matmul).lower(x, x, scales, scales)
    except NotImplementedError:
        return False
    return True


@pytest.mark.parametrize("dim", range(4))
def test_a_scaled_product_splits_along_each_dimension(dim):
    def spec(*dims):
        return P(*("data" if each == dim else None for each in dims))

    args = normal(0, 2, 4, 64), normal(1, 2, 6, 64), normal(2, 2, 4, 2), normal(3, 2, 6, 2)
    specs = (spec(0, 1, 3), spec(0, 2, 3)) * 2
    step = jp.parallelize(jp.make_mesh(data=2), in_specs=specs)(jax.nn.scaled_matmul)
    assert [each.kind for each in step.plan(*args).collectives] == ["psum"] * (dim == 3)
    if runs_scaled_products():
        assert_close(step(*args), jax.nn.scaled_matmul(*args))


@pytest.mark.parametrize("is_plain", [False, True])
@pytest.mark.slow
def test_training_with_scaled_products(is_plain):
    def loss_fn(params, x):
        configs = [jax.nn.get_scaled_dot_general_config("mxfp8")] * 3
        for w in params:
            x = jax.nn.scaled_dot_general(x, w, (((1,), (0,)), ((), ())), configs=configs)
        return jnp.sum(x) / 256

    args = [normal(i, 64, 64, scale=0.1) for i in range(2)], normal(2, 128, 64)
    fn, more = gradient(loss_fn, is_plain)
    mesh, specs = jp.make_mesh(pipe=2, data=2), (None, P("data"))
    step = jp.parallelize(mesh, in_specs=specs, **more)(fn)
    assert "all_gather" not in {each.kind for each in step.plan(*args).collectives}
    assert {op.inputs[0].size for op in kernels(step, *args, name="scaled_matmul")} == {32 * 64}
    if runs_scaled_products():
        assert_close(step(*args), jax.jit(fn)(*args), rtol=1e-4)


def test_attention_on_8_bit_floats_takes_the_maximum_of_its_parts(cudnn):
    def fn(x):
        scales = {name: jnp.ones((1, 1, 1, 1)) for name in cudnn.FP8Params.__annotations__}
        attention = partial(cudnn.dot_product_attention, fp8_params=scales, use_fp8=True)
        results, pull = jax.vjp(lambda x: attention(x, x, x), x)
        return results, pull(results)

    mesh, x = AbstractMesh((2, 2), ("data", "model")), jnp.zeros((2, 128, 2, 128), "float8_e4m3fn")
    plan = jp.parallelize(mesh, in_specs=P("data", None, "model"))(fn).plan(x)
    assert {each.kind for each in plan.collectives} == {"pmax"}
