"""What mixed precision, recomputation and the schedule save. Nothing is timed."""

import math
import re
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

import jaxpipe as jp
from benchmarks import contenders, models
from benchmarks.report import MIB, Table, Target
from benchmarks.timing import progress

_PERMUTE = re.compile(r'collective_permute"?\(.* -> tensor<((?:\d+x)*)[a-zA-Z]+(\d+)')


def run(options: Namespace) -> Iterator[Table]:
    model, mesh = models.named("transformer", options.tiny), jp.make_mesh(pipe=2)
    state = models.initial_state(model.init())

    def measure(name: str, loss_fn: Any, microbatches: int, **chosen: Any) -> dict[str, Any]:
        progress(f"compiling {name}")
        step = contenders.decorated(loss_fn, microbatches, mesh, chunks=2, **chosen)
        args = *state, model.batch(microbatches)
        lowered = step.lower(*args)
        return {
            "step": name,
            "micro-batches": microbatches,
            "hand-off MiB": hand_off_bytes(lowered.as_text()) / MIB,
            "stash MiB": step.plan(*args).memory.stash / MIB,
            "temp MiB": lowered.compile().memory_analysis().temp_size_in_bytes / MIB,
        }

    narrow_loss = jp.autocast(model.loss, jnp.bfloat16, level="O2")
    wide = measure("interleaved", model.loss, 8, schedule="interleaved")
    narrow = measure("interleaved, bfloat16 O2", narrow_loss, 8, schedule="interleaved")
    remat = measure("interleaved, remat", model.loss, 8, schedule="interleaved", remat=True)
    long = measure("auto, chunks=2", model.loss, 32)
    plain, plain_long = (
        measure("interleaved, plain step", model.loss, count, schedule="interleaved", plain=True)
        for count in (8, 32)
    )
    peer = contenders.grad_pipeline(model, 32, mesh, remat=False).temporary_bytes / MIB
    grad = {"step": "jax.grad pipeline", "micro-batches": 32, "temp MiB": peer}
    progress("")

    def target(name: str, row: Any, other: Any, column: str, bound: float) -> Target:
        return Target(name, row[column] / other[column], "at most", bound)

    targets = [
        target("O2 hand-offs against float32", narrow, wide, "hand-off MiB", 0.5),
        target("O2 stash against float32", narrow, wide, "stash MiB", 0.65),
        target("remat, temporary memory against none", remat, wide, "temp MiB", 0.35),
        target("auto, temporary memory against jax.grad", long, grad, "temp MiB", 0.12),
        target("plain step, against jp.value_and_grad", plain, wide, "temp MiB", 1.05),
        target("plain step, 32 micro-batches against 8", plain_long, plain, "temp MiB", 1.05),
    ]
    notes = [
        "Hand-offs are the permutes in one iteration of the lowered loop, and the stash is the",
        "plan's. Temporary memory is the compiled program's. A CPU widens some 16-bit values.",
    ]
    rows = [wide, narrow, remat, plain, plain_long, long, grad]
    yield Table("Memory on each device: transformer, 2 ranks", rows, targets, notes)


def hand_off_bytes(stablehlo: str) -> int:
    return sum(
        math.prod(map(int, dims.split("x")[:-1])) * int(bits) // 8
        for dims, bits in _PERMUTE.findall(stablehlo)
    )
