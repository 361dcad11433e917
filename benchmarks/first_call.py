"""Times the first call of a deep model's train step, beside the same step under `jax.jit`.

Each figure comes from a fresh process with 8 CPU devices, so nothing is traced or compiled yet. The
clock runs from the state on the host, or from the function that makes it, to the first result.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

import jaxpipe as jp
from benchmarks import models
from benchmarks.launch import ROOT
from benchmarks.report import Table, Target

RANKS, DATA_SHARDS, MICROBATCHES = 4, 2, 4
FORMS = "jax.grad", "jp.value_and_grad"

WAYS_IN = {
    "numpy": "device_put",
    "one device": "device_put",
    "place": "device_put",
    "init": "jit(make)",
}
"""How the state reaches jaxpipe's step, and how it reaches `jax.jit`'s in the comparison."""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_call", description=__doc__)
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--ways", nargs="+", choices=WAYS_IN, default=list(WAYS_IN))
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", RANKS * DATA_SHARDS)
    if options.worker:
        print(json.dumps(measure(options.layers, *options.worker)))
        return
    for form in options.forms:
        print(compare(options.layers, form, options.ways), flush=True)


def compare(layers: int, form: str, ways: list[str]) -> Table:
    rows: dict[str, dict[str, Any]] = {}
    targets = []
    for way in ways:
        peer = WAYS_IN[way]
        if peer not in rows:
            rows[peer] = {"step": "jax.jit", "state": peer} | in_fresh_process(layers, form, peer)
        rows[way] = {"step": "jaxpipe", "state": way} | in_fresh_process(layers, form, way)
        np.testing.assert_allclose(rows[way]["loss"], rows[peer]["loss"], rtol=1e-4)
        for clock in "s", "CPU s":
            ratio = rows[way][clock] / rows[peer][clock]
            targets.append(Target(f"{way}, {clock} against jax.jit", ratio, "at most", 2))
    title = f"First call: {layers} listed layers, {form}, pipe={RANKS} data={DATA_SHARDS}"
    notes = ["XLA compiles on several threads. The loss is the second call's."]
    return Table(title, list(rows.values()), targets, notes)


def in_fresh_process(layers: int, form: str, way: str) -> dict[str, Any]:
    flags = f"--layers={layers}", "--worker", form, way
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    command = [sys.executable, "-m", "benchmarks.first_call", *flags]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment, timeout=1800))


def measure(layers: int, form: str, way: str) -> dict[str, Any]:
    """The times of the first call and of the second, which gets the first one's state."""
    model = models.Transformer(layers=layers, width=64, length=32, vocabulary=256)
    state, batch = models.initial_state(model.init()), model.batch(MICROBATCHES)
    step = make_step(model, form, decorated=way in WAYS_IN)
    make = random_state(state[0])
    if way == "one device":
        state = jax.block_until_ready(jax.device_put(state))

    compilations: list[float] = []

    def note(event: str, seconds: float, **_: Any) -> None:
        if event == "/jax/core/compile/backend_compile_duration":
            compilations.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(note)

    start, cpu_start = time.perf_counter(), time.process_time()
    if way == "device_put":
        state = jax.device_put(state)
    elif way == "jit(make)":
        state = jax.jit(make)()
    elif way == "place":
        *state, batch = step.place(*state, batch)
    elif way == "init":
        state = step.init(make, batch)
    *state, loss = jax.block_until_ready(step(*state, batch))
    first, cpu_first = time.perf_counter(), time.process_time()
    *state, loss = jax.block_until_ready(step(*state, batch))
    return {
        "s": first - start,
        "CPU s": cpu_first - cpu_start,
        "s in XLA": sum(compilations),
        "programs": len(compilations),
        "second call s": time.perf_counter() - first,
        "loss": float(loss),
    }


def make_step(model: models.Transformer, form: str, decorated: bool) -> Any:
    if form == "jax.grad":
        step, microbatches = models.train_step(jax.value_and_grad(model.loss)), MICROBATCHES
    else:
        gradient = jp.value_and_grad(model.loss, microbatches=MICROBATCHES)
        step, microbatches = models.train_step(gradient), None
    if not decorated:
        return jax.jit(step, donate_argnums=(0, 1))
    return jp.parallelize(
        jp.make_mesh(pipe=RANKS, data=DATA_SHARDS),
        in_specs=(None, None, P("data")),
        microbatches=microbatches,
        donate_argnums=(0, 1),
    )(step)


def random_state(like: Any) -> Callable[[], Any]:
    """A function that draws weights of the shapes in `like`, and makes AdamW's state for them."""
    leaves, tree = jax.tree.flatten(like)

    def make() -> Any:
        weights = []
        for key, leaf in zip(jax.random.split(jax.random.key(0), len(leaves)), leaves, strict=True):
            if leaf.ndim == 1:
                weights.append(jax.numpy.ones(leaf.shape))
            else:
                weights.append(0.02 * jax.random.normal(key, leaf.shape))
        params = tree.unflatten(weights)
        return params, models.OPTIMIZER.init(params)

    return make


if __name__ == "__main__":
    main()
