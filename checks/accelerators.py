"""Compiles a pipelined Llama with the real TPU or GPU compiler, without the hardware.

Nothing is run. The check fails if the step doesn't fit a device's memory, if the plan misjudges
that memory, if the loop copies or transposes one of its arrays, or if a hand-off that should
overlap a job doesn't. For GPUs it also fails if a small model's replayed step has grown by 3%.
"""

from checks import clusters  # isort: skip

import argparse
import math
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxpipe as jp
from benchmarks import contenders
from benchmarks.limits import loop_of, total_bytes
from benchmarks.models import OPTIMIZER
from checks import llama, loop
from checks.peer import lower_grad_pipeline
from checks.replay import replay
from checks.replay.tables import keep_tables_in_programs, read_with_tables
from jaxpipe.backend.ticks import TickLoop
from jaxpipe.compiled.hlo import ArrayType, Module

GIB = 2**30
MEMORY_TOLERANCE = 0.15

RECORDED_MS = {"alike": 12.16, "unlike": 13.57, "stacked": 26.32, "spanning": 25.29}
"""The small models' replayed steps, with the default options."""
MOST_GROWTH = 0.03

BLOCKING_HAND_OFFS = {"xla_gpu_disable_async_collectives": "COLLECTIVEPERMUTE"}
"""With these options a step is a control: it must fail the checks of overlap and of time."""
CONTROL = "alike"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m checks.accelerators", description=__doc__)
    parser.add_argument("platform", choices=clusters.SMALL)
    parser.add_argument("--full", action="store_true", help="8B parameters, beside jax.grad")
    parser.add_argument("--models", nargs="+", choices=llama.SMALL, default=llama.SMALL)
    parser.add_argument("--no-remat", action="store_true", help="no jax.checkpoint on the layers")
    parser.add_argument("--stacked", action="store_true", help="scan over the layers")
    parser.add_argument("--plain", action="store_true", help="a step with jax.value_and_grad")
    parser.add_argument("--schedule", default="interleaved")
    parser.add_argument("--hlo", type=Path, help="save jaxpipe's compiled program here")
    options = parser.parse_args()
    keep_tables_in_programs()

    if options.full:
        cluster, models = clusters.FULL[options.platform], {"8B": llama.Llama()}
    else:
        cluster = clusters.SMALL[options.platform]
        models = {name: llama.SMALL[name] for name in options.models}
    mesh = cluster.mesh()
    print(f"{mesh.size} x {cluster.chip}, {dict(mesh.shape)}, jax {jax.__version__}")
    small = clusters.SMALL[options.platform].mesh()  # The control's shapes are made for this one.
    passed = report({"control: a badly guarded loop's copies are found": finds_bad_copies(small)})
    for name, model in models.items():
        remat, stacked = model.remat and not options.no_remat, model.stacked or options.stacked
        passed &= check(name, replace(model, remat=remat, stacked=stacked), cluster, options)
    sys.exit(not passed)


def check(
    name: str, model: llama.Llama, cluster: clusters.Cluster, options: argparse.Namespace
) -> bool:
    params, mesh = jax.eval_shape(model.init), cluster.mesh()
    microbatches = 32 if options.full else 8
    tokens = jax.ShapeDtypeStruct((microbatches * mesh.shape["data"], model.length), jnp.int32)
    batch = {"x": tokens, "y": tokens}
    count = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(params))
    print(
        f"\n{name}: {count:,} parameters, {microbatches} micro-batches of {model.length:,} tokens"
    )

    specs = jp.rules(model.specs), None, P("data")
    chosen: dict[str, Any] = {"in_specs": specs, "schedule": options.schedule}
    if name in llama.SMALL:  # With no memory to spare, unlike ranks get flattened buffers.
        hardware = replace(jp.Hardware.named(cluster.chip.lower()), memory=2**20)
        chosen |= {"span": name == "spanning", "hardware": hardware}
    step = contenders.decorated(model.loss, microbatches, mesh, options.plain, **chosen)
    args = params, jax.eval_shape(OPTIMIZER.init, params), batch
    lower = partial(step.lower, *args)
    ours = compile_and_report(f"jaxpipe, {options.schedule}", lower)
    if options.hlo:
        options.hlo.write_text(ours.as_text())

    module, ticks, plan = read_with_tables(ours), loop_of(step, *args), step.plan(*args)
    verdicts = inspect_memory(total_bytes(ours), plan.memory.total, cluster.memory)
    verdicts |= inspect_copies(module, ticks) | inspect_overlap(module, ticks, options.platform)
    is_changed = options.no_remat or options.stacked or options.schedule != "interleaved"
    if options.platform == "gpu" and name in RECORDED_MS and not is_changed:
        verdicts |= inspect_time(module, mesh, RECORDED_MS[name])
        if name == CONTROL:
            control = read_with_tables(compile_and_report("The control", lower, BLOCKING_HAND_OFFS))
            verdicts |= must_fail(inspect_overlap(control, ticks, "gpu"))
            verdicts |= must_fail(inspect_time(control, mesh, RECORDED_MS[name]))
    passed = report(verdicts)

    if options.full:
        lower = partial(lower_grad_pipeline, model, microbatches, mesh, batch)
        theirs = compile_and_report("jax.grad pipeline", lower)
        mine, other = (c.memory_analysis().temp_size_in_bytes for c in (ours, theirs))
        print(f"Temporary memory against the jax.grad pipeline: {mine / other:.2f}")
    return passed


def must_fail(verdicts: dict[str, bool]) -> dict[str, bool]:
    return {f"control: it is false that {claim}": not holds for claim, holds in verdicts.items()}


def report(verdicts: dict[str, bool]) -> bool:
    for claim, holds in verdicts.items():
        print(f"{'ok' if holds else 'FAILED':7} {claim}", flush=True)
    return all(verdicts.values())


def compile_and_report(name: str, lower: Callable[[], Any], options: Any = None) -> Any:
    start = time.perf_counter()
    compiled = lower().compile(options)
    memory = compiled.memory_analysis()
    print(
        f"{name}: {memory.argument_size_in_bytes / GIB:.2f} GiB of arguments, "
        f"{memory.temp_size_in_bytes / GIB:.2f} temporary, {total_bytes(compiled) / GIB:.2f} "
        f"in all on each device; compiled in {time.perf_counter() - start:.0f} s",
        flush=True,
    )
    return compiled


def kept_in(op: TickLoop) -> set[ArrayType]:
    """The types of a loop's weights, stashes, inboxes and accumulators."""
    allocation = op.plan.allocation
    types = [value.type for value in op.shared_operands]
    types += [(allocation.shape(buffer), buffer.dtype) for buffer in allocation.rows]
    types += [((n, *buffer.row), buffer.dtype) for buffer, n in op.plan.accumulator_rows.items()]
    types += [value.type for i, value in enumerate(op.outputs) if i not in op.plan.accumulators]
    return {ArrayType.of(shape, dtype) for shape, dtype in types}


def inspect_memory(compiled: int, planned: int, available: int) -> dict[str, bool]:
    ratio = planned / compiled
    return {
        f"it fits in {available / GIB:.0f} GiB": compiled <= available,
        f"the plan's peak is {ratio:.2f} of the compiler's": abs(ratio - 1) <= MEMORY_TOLERANCE,
    }


def inspect_copies(module: Module, ticks: TickLoop) -> dict[str, bool]:
    copies = loop.copies(module, kept_in(ticks))
    for array, count in Counter(copy.arrays[0] for copy in copies).items():
        print(f"{count} copies of {array}")
    return {"the loop copies no weight, stash, inbox or accumulator": not copies}


def inspect_overlap(module: Module, ticks: TickLoop, platform: str) -> dict[str, bool]:
    """A hand-off should overlap a job if the schedule gives it a tick of slack."""
    planned = sum(1 for each in ticks.plan.departures if each.late and each.channel.shift)
    found = loop.hand_offs(module, loop.find_loop(module), ticks.spanning)
    has_streams = platform == "gpu"
    good = [each for each in found if each.beside_job and not (has_streams and each.delays_job)]
    claim = (
        f"the {planned} hand-offs with slack overlap a job ({len(good)} of {len(found)} permutes)"
    )
    return {claim: len(good) == len(found) >= planned}


def inspect_time(module: Module, mesh: Mesh, recorded: float) -> dict[str, bool]:
    ms = 1e3 * replay(module, mesh.size, mesh.shape["pipe"]).seconds
    if ms < (1 - MOST_GROWTH) * recorded:
        print(f"The step has become faster. Enter {ms:.2f} in RECORDED_MS.")
    claim = f"its replayed {ms:.2f} ms are under the recorded {recorded:.2f} plus {MOST_GROWTH:.0%}"
    return {claim: ms < (1 + MOST_GROWTH) * recorded}


def finds_bad_copies(mesh: Mesh) -> bool:
    """A control: jobs under one `switch` over all state, one of which reads what it overwrites."""
    shape = 37, 1024, 1024

    def forward(slot: jax.Array, x: jax.Array, stash: jax.Array) -> Any:
        return x @ x, stash.at[slot].set(x)

    def backward(slot: jax.Array, x: jax.Array, stash: jax.Array) -> Any:
        updated = stash.at[slot].set(x)
        return stash[updated[0, 0, 0].astype(int)] @ x, updated

    def tick(state: Any, slot: jax.Array) -> Any:
        x, stash = lax.switch(
            (slot + lax.axis_index("pipe")) % 2, (forward, backward), slot, *state
        )
        with jax.named_scope("hand_off"):
            return (lax.ppermute(x, "pipe", [(0, 1), (1, 0)]), stash), None

    def bad(x: jax.Array) -> Any:
        return lax.scan(tick, (x, jnp.zeros(shape)), jnp.arange(shape[0]))[0]

    manual = jax.shard_map(bad, mesh=mesh, in_specs=P(), out_specs=P("pipe"), check_vma=False)
    x = jax.ShapeDtypeStruct(shape[1:], jnp.float32, sharding=NamedSharding(mesh, P()))
    module = Module(jax.jit(manual).lower(x).compile().as_text())
    return bool(loop.copies(module, [ArrayType("f32", shape)]))


if __name__ == "__main__":
    main()
