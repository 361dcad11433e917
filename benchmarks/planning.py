"""Times plans and searches of large models with listed layers, beside the same models scanned.

Each figure comes from a fresh process, and includes JAX's own tracing. Nothing is compiled.
"""

import argparse
import json
import subprocess
import sys
import time
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import jaxpipe as jp
from benchmarks.launch import ROOT
from benchmarks.report import Table, Target

HEAD, CONTEXT, MICROBATCHES, SEARCH_SECONDS = 128, 4096, 16, 55
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))
FORMS = "jax.grad", "jp.value_and_grad"


class Model(NamedTuple):
    """If it has a `window`, five layers in six attend only that far back."""

    layers: int
    width: int
    heads: int
    kv_heads: int
    mlp: int
    vocabulary: int
    devices: int
    window: int = 0

    def is_local(self, layer: Any) -> Any:
        return self.window and layer % 6 != 5


MODELS = {
    "Llama 3 8B": Model(32, 4096, 32, 8, 14336, 128256, devices=64),
    "Llama 3 70B": Model(80, 8192, 64, 8, 28672, 128256, devices=512),
    "Gemma 3 27B": Model(62, 5376, 32, 16, 21504, 262144, devices=256, window=1024),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.planning", description=__doc__)
    parser.add_argument("--plans", nargs="*", choices=MODELS, default=["Llama 3 8B"])
    parser.add_argument("--searches", nargs="*", choices=MODELS, default=list(MODELS)[1:])
    parser.add_argument("--worker", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    if options.worker:
        print(json.dumps(measure(*options.worker)))
        return
    for name in options.plans:
        for form in FORMS:
            rows = both_ways("plan", name, form)
            ratio = rows[0]["CPU s"] / rows[1]["CPU s"]
            targets = [Target("listed against scanned", ratio, "at most", 3)]
            print(Table(f"Planning {name} with {form}", rows, targets, []), flush=True)
    for name in options.searches:
        listed, scanned = rows = both_ways("search", name, FORMS[0])
        targets = [
            Target("seconds of the listed search", listed["s"], "at most", SEARCH_SECONDS),
            Target("its winner's step", listed["step s"] / scanned["step s"], "at most", 1.03),
        ]
        print(Table(f"Searching {name}", rows, targets, []), flush=True)


def both_ways(task: str, name: str, form: str) -> list[dict[str, Any]]:
    rows = []
    for layers in "listed", "scanned":
        command = [sys.executable, "-m", __spec__.name, "--worker", task, name, form, layers]
        output = subprocess.check_output(command, cwd=ROOT, timeout=1800)
        rows.append({"layers": layers} | json.loads(output))
    return rows


def measure(task: str, name: str, form: str, layers: str) -> dict[str, Any]:
    model, listed = MODELS[name], layers == "listed"
    stacked = () if listed else (None,)
    columns, rows = P(*stacked, None, "model"), P(*stacked, "model")
    specs = {"/(q|k|v|gate|up)$": columns, "/(out|down)$": rows}
    specs |= {"embed": P("model"), "head": P(None, "model")}
    options = {"in_specs": (jp.rules(specs), None, P("data")), "hardware": "h100"}
    options |= {"donate_argnums": (0, 1)}
    step, args = train_step(model, form), arguments(model, listed)

    start, cpu_start = time.perf_counter(), time.process_time()
    if task == "plan":
        mesh = AbstractMesh((4, 4, 4), ("pipe", "data", "model"))
        options |= {"microbatches": MICROBATCHES} if form == "jax.grad" else {}
        plan = jp.parallelize(mesh, **options)(step).plan(*args)
    else:
        found = jp.search(step, *args, devices=model.devices, progress=False, **options)
        plan = found[0].plan
    times = {"s": time.perf_counter() - start, "CPU s": time.process_time() - cpu_start}
    mesh_text = " ".join(f"{axis}={size}" for axis, size in plan.mesh.items())
    return times | {"step s": plan.seconds, "mesh": mesh_text}


def arguments(model: Model, listed: bool) -> tuple[Any, Any, Any]:
    def weight(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    width, queries, keys = model.width, model.heads * HEAD, model.kv_heads * HEAD
    shapes = {
        "q": (width, queries),
        "k": (width, keys),
        "v": (width, keys),
        "out": (queries, width),
    }
    shapes |= {"gate": (width, model.mlp), "up": (width, model.mlp), "down": (model.mlp, width)}
    shapes |= {"attention_norm": (width,), "mlp_norm": (width,)}
    layers: Any = {name: weight(model.layers, *shape) for name, shape in shapes.items()}
    if listed:
        layers = [{name: weight(*shape) for name, shape in shapes.items()}] * model.layers
    params = {"layers": layers, "norm": weight(width)}
    params |= {"embed": weight(model.vocabulary, width), "head": weight(width, model.vocabulary)}
    tokens = jax.ShapeDtypeStruct((max(model.devices, 256), CONTEXT + 1), jnp.int32)
    return params, jax.eval_shape(OPTIMIZER.init, params), tokens


def train_step(model: Model, form: str) -> Any:
    gradient = jax.value_and_grad
    if form != "jax.grad":
        gradient = partial(jp.value_and_grad, microbatches=MICROBATCHES)

    def step(params: Any, state: Any, tokens: Any) -> Any:
        value, grads = gradient(partial(loss, model))(params, tokens)
        updates, state = OPTIMIZER.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


def loss(model: Model, params: Any, tokens: Any) -> Any:
    params = optax.tree.cast(params, jnp.bfloat16)
    x = params["embed"][tokens[:, :-1]]
    if isinstance(params["layers"], list):
        for i, layer in enumerate(params["layers"]):
            x = block(x, layer, model.window if model.is_local(i) else None)
    else:
        windows = jnp.where(model.is_local(jnp.arange(model.layers)), model.window, CONTEXT)
        each = params["layers"], windows if model.window else None
        x, _ = jax.lax.scan(lambda x, own: (block(x, *own), None), x, each)
    logits = (rms_norm(x, params["norm"]) @ params["head"]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def block(x: Any, layer: Any, window: Any) -> Any:
    h = rms_norm(x, layer["attention_norm"])
    q, k, v = ((h @ layer[name]).reshape(*x.shape[:2], -1, HEAD) for name in "qkv")
    mixed = jp.as_kernel(partial(attention, window=window), flops=0.5)(rotary(q), rotary(k), v)
    x += mixed.reshape(*x.shape[:2], -1) @ layer["out"]
    h = rms_norm(x, layer["mlp_norm"])
    return x + (jax.nn.silu(h @ layer["gate"]) * (h @ layer["up"])) @ layer["down"]


def attention(q: Any, k: Any, v: Any, window: Any) -> Any:
    back = jnp.arange(CONTEXT)[:, None] - jnp.arange(CONTEXT)
    seen = back >= 0 if window is None else (back >= 0) & (back < window)
    groups = q.reshape(*k.shape[:3], -1, HEAD)
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", groups, k).astype(jnp.float32) * HEAD**-0.5
    weights = jax.nn.softmax(jnp.where(seen, scores, -jnp.inf))
    return jnp.einsum("bhgqk,bkhd->bqhgd", weights.astype(v.dtype), v)


def rms_norm(x: Any, scale: Any) -> Any:
    wide = x.astype(jnp.float32)
    normed = wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-5)
    return normed.astype(x.dtype) * scale


def rotary(x: Any) -> Any:
    angles = jnp.arange(CONTEXT)[:, None, None] * 5e5 ** -(jnp.arange(0, HEAD, 2) / HEAD)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


if __name__ == "__main__":
    main()
