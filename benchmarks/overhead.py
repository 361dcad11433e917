"""The host's time for one call of a step with many leaves, beyond its compiled program."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxpipe as jp
from benchmarks import contenders, models
from benchmarks.limits import executable_of
from benchmarks.report import Spread, Table, Target
from benchmarks.timing import alternate

RANKS, MICROBATCHES, WIDTH = 4, 4, 8
LAYERS = 168
"""With a matrix and a bias in each, and AdamW's two moments, the state has over 1,000 leaves."""

CALLS_PER_ROUND = 10


def loss_fn(params: Any, x: jax.Array) -> jax.Array:
    for weight, bias in params:
        x = x + jnp.tanh(x @ weight + bias)
    return jnp.mean(x * x)


def run(options: Namespace) -> Iterator[Table]:
    rng = np.random.default_rng(0)

    def random(*shape: int) -> np.ndarray:
        return 0.05 * rng.standard_normal(shape, np.float32)

    params = [(random(WIDTH, WIDTH), random(WIDTH)) for _ in range(8 if options.tiny else LAYERS)]
    args = *models.initial_state(params), random(MICROBATCHES, WIDTH)
    step = contenders.decorated(loss_fn, MICROBATCHES, jp.make_mesh(pipe=RANKS))
    whole = contenders.placed(step, args)
    np.testing.assert_allclose(whole()[-1], loss_fn(params, args[-1]), rtol=1e-2)

    runs = {"step": whole, "its compiled program": _bare(step, whole)}
    seconds = alternate(runs, options.rounds * CALLS_PER_ROUND)
    beyond = Spread.of(1e3 * (seconds["step"] - seconds["its compiled program"]))
    yield Table(
        f"Host time: {len(jax.tree.leaves(args)):,} leaves, {RANKS} ranks",
        [{"call": name, "ms": Spread.of(1e3 * times)} for name, times in seconds.items()],
        [Target("ms beyond the compiled program", beyond, "at most", 10)],
    )


def _bare(step: jp.Step, contender: contenders.Contender) -> Any:
    """Calls the compiled program on its own arguments, with results in place of donated ones."""
    compiled = executable_of(step, *contender.state, contender.batch).compiled
    infos, shardings = compiled.args_info[0], compiled.input_shardings[0]
    args = [
        jax.device_put(np.zeros(info.shape, info.dtype), sharding)
        for info, sharding in zip(infos, shardings, strict=True)
    ]

    def kind(array: jax.Array) -> Any:
        return array.shape, array.dtype, array.sharding.is_fully_replicated

    kinds, results, heirs = list(map(kind, args)), compiled(*args), {}
    spare = {position: kind(result) for position, result in enumerate(results)}
    for number in (number for number, info in enumerate(infos) if info.donated):
        heirs[number] = next(position for position in spare if spare[position] == kinds[number])
        del spare[heirs[number]]

    def call() -> Any:
        for number, position in heirs.items():
            args[number] = results[position]
        results[:] = compiled(*args)
        return results

    return call
