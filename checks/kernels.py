"""Lowers steps that call JAX's own GPU kernels for 16 H100s, without the hardware.

The check fails unless each kernel is called on one device's part. JAX lowers these kernels only for
a mesh of devices, and traces cuDNN's only with its CUDA plugin.
"""

from checks import clusters  # isort: skip

import re
import sys
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

import jaxpipe as jp

ROWS, TIME, WIDTH, HEADS, KEY_HEADS, FEATURES = 16, 256, 512, 8, 4, 64
MICROBATCHES, LAYERS = 4, 4


def array(*shape: int, dtype: Any = "float32") -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def attention_loss(layers: Any, batch: Any) -> jax.Array:
    """In float32, with grouped queries, a trained bias and rows of several lengths."""
    x, lengths = batch
    for p in layers:
        attended = jax.nn.dot_product_attention(
            *(jnp.einsum("btw,whd->bthd", x, p[name]) for name in "qkv"),
            bias=p["bias"],
            is_causal=True,
            query_seq_lengths=lengths,
            key_value_seq_lengths=lengths,
            implementation="cudnn",
        )
        x += jnp.einsum("bthd,whd->btw", attended, p["out"])
    return jnp.mean(x**2)


def scaled_loss(layers: Any, x: Any) -> jax.Array:
    configs = [jax.nn.get_scaled_dot_general_config("mxfp8")] * 3
    for w in (w for layer in layers for w in layer):
        x = jax.nn.scaled_dot_general(x, w, (((1,), (0,)), ((), ())), configs=configs)
    return jnp.mean(x**2)


def calls(mesh: Any, loss_fn: Any, specs: Any, args: Any, is_plain: bool) -> set[Any]:
    """Each kernel with the shape of its first operand."""
    if is_plain:
        fn, count = jax.value_and_grad(loss_fn), MICROBATCHES
    else:
        fn, count = jp.value_and_grad(loss_fn, microbatches=MICROBATCHES), None
    text = jp.parallelize(mesh, in_specs=specs, microbatches=count)(fn).lower(*args).as_text()
    found = re.findall(r'custom_call @"?__([\w$]+).*?: \(tensor<([\dx]+)x', text)
    return {(name, tuple(map(int, shape.split("x")))) for name, shape in found}


def main() -> None:
    mesh = clusters.SMALL["gpu"].mesh()
    data, model = mesh.shape["data"], mesh.shape["model"]
    rows = ROWS // MICROBATCHES // data

    heads = {"q": HEADS, "k": KEY_HEADS, "v": KEY_HEADS, "out": HEADS}
    layer = {name: array(WIDTH, count, FEATURES) for name, count in heads.items()}
    layers = [layer | {"bias": array(1, HEADS, TIME, TIME)}] * LAYERS
    batch = array(ROWS, TIME, WIDTH), array(ROWS, dtype="int32")
    part, fmha = (rows, TIME, HEADS // model, FEATURES), "cudnn$fmhaScaleBiasSoftmax"
    tokens, narrow = rows * TIME, WIDTH // model
    operands = (tokens, WIDTH), (tokens, narrow), (narrow, tokens), (WIDTH, tokens)
    cases = {
        "cuDNN attention under autocast": (
            jp.autocast(attention_loss, jnp.bfloat16),
            (P(None, "model"), P("data")),
            (layers, batch),
            {(fmha, part), (f"{fmha}Backward", part)},
        ),
        "scaled_dot_general": (
            scaled_loss,
            ([(P(None, "model"), P("model"))] * LAYERS, P("data")),
            ([(array(WIDTH, WIDTH),) * 2] * LAYERS, array(ROWS * TIME, WIDTH)),
            {("op$block_scaled_dot", (1, *shape)) for shape in operands},
        ),
    }
    passed = True
    for name, (loss_fn, specs, args, expected) in cases.items():
        for is_plain in False, True:
            found = calls(mesh, loss_fn, specs, args, is_plain)
            is_right = found == expected
            form = "a plain step" if is_plain else "jp.value_and_grad"
            print(f"{'ok' if is_right else 'FAILED'}: {name}, in {form}")
            print(f"  {sorted(found)}")
            passed &= is_right
    sys.exit(not passed)


if __name__ == "__main__":
    main()
