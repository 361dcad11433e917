"""How long a step takes to compile, against plain `jax.jit`, and how that grows with depth."""

import dataclasses
import gc
import itertools
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jaxpipe as jp
from benchmarks import contenders, models
from benchmarks.limits import executable_of
from benchmarks.report import Spread, Table, Target
from benchmarks.timing import progress

RANKS = MICROBATCHES = 8
MODEL = models.Transformer(width=64, length=32)
"""Compiling hardly depends on the width."""

PHASES = "trace", "lower", "compile"


def run(options: Namespace) -> Iterator[Table]:
    shallow, deep = (8, 16) if options.tiny else (32, 320)
    runs = {
        ("jax.jit", shallow): lambda: _timed(_plain(shallow)),
        ("jaxpipe", shallow): lambda: _timed(_pipelined(shallow)),
        ("jaxpipe", deep): lambda: _timed(_pipelined(deep), phases=1),
    }
    # One compilation takes as long as tens of steps, and varies less.
    rounds = 5 if options.full else 3
    _timed(_pipelined(RANKS), phases=1)
    samples: dict[Any, list[list[float]]] = {key: [] for key in runs}
    for _ in range(rounds):
        for (name, layers), each in runs.items():
            progress(f"compiling {layers} layers with {name}")
            samples[name, layers].append(each())
    progress("")

    plain, ours, ours_deep = map(np.array, samples.values())
    rows = [
        {"compiler": name, "layers": layers}
        | {f"{phase} s": float(t) for phase, t in zip(PHASES, np.median(times, 0), strict=False)}
        for (name, layers), times in samples.items()
    ]
    total, growth = Spread.of(ours.sum(1) / plain.sum(1)), Spread.of(ours_deep[:, 0] / ours[:, 0])
    targets = [
        Target(f"{shallow} layers, all phases against jax.jit", total, "at most", 1),
        Target(f"tracing, {deep} layers against {shallow}", growth, "at most", 12),
    ]
    notes = ["jaxpipe's tracing includes its passes. jax.jit compiles the undecorated step."]
    yield Table(f"Compiling: equal layers, {RANKS} ranks", rows, targets, notes)


def _timed(phases_of: Iterator[object], phases: int = len(PHASES)) -> list[float]:
    """`phases_of` yields after its set-up, and then after each phase."""
    jax.clear_caches()
    gc.collect()
    stamps = [time.perf_counter() for _ in itertools.islice(phases_of, 1 + phases)]
    return np.diff(stamps).tolist()


def _plain(layers: int) -> Iterator[object]:
    loss_fn, args = _problem(layers)
    step = models.train_step(jp.value_and_grad(loss_fn, microbatches=MICROBATCHES))
    yield
    yield (traced := jax.jit(step, donate_argnums=(0, 1)).trace(*args))
    yield (lowered := traced.lower())
    yield lowered.compile()


def _pipelined(layers: int) -> Iterator[object]:
    loss_fn, args = _problem(layers)
    step = contenders.decorated(loss_fn, MICROBATCHES, jp.make_mesh(pipe=RANKS))
    yield
    yield executable_of(step, *args)
    yield (lowered := step.lower(*args))
    yield lowered.compile()


def _problem(layers: int) -> tuple[Callable[..., Any], Any]:
    model = dataclasses.replace(MODEL, layers=layers)
    args = *models.initial_state(model.init()), model.batch(MICROBATCHES)
    return model.loss, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)
