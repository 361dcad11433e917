"""Whole train steps on two ranks: every schedule, beside one device, FSDP and other pipelines."""

import importlib.util
import re
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

import jaxpipe as jp
from benchmarks import contenders, models
from benchmarks.limits import Jobs, loop_of
from benchmarks.report import MIB, Spread, Table, Target, prediction_targets
from benchmarks.timing import Control, alternate, barrier, progress
from jaxpipe import schedules

RANKS = 2

PLAIN, ONE_RANK = "jax.jit, one device", "jaxpipe, one rank"
BOTH = "jax.jit, on each core"
"""Two unconnected copies at once. No pipeline of the same kernels can be more efficient."""
GRAD, GRAD_REMAT = "jax.grad pipeline", "jax.grad pipeline, remat"
FSDP, FSDP_ACCUMULATED = "FSDP, whole batch", "FSDP, accumulated"
TORCH_PLAIN, TORCH = "torch, one device", "torch pipeline"
AUTO, AUTO_PLAIN = "auto, chunks=2", "auto, chunks=2, plain step"
SCHEDULES = {
    **{name: {"schedule": name} for name in ("gpipe", "eager_1f1b", "1f1b", "zb_h1")},
    **{name: {"schedule": name} for name in ("interleaved", "zb_interleaved", "zb_v", "v_half")},
    "1f1b, chunks=2": {"schedule": "1f1b", "chunks": 2},
    AUTO: {"schedule": "auto", "chunks": 2},
    AUTO_PLAIN: {"schedule": "auto", "chunks": 2, "plain": True},
}
CONTROL = "control"
"""A second copy of one schedule, which is built, compiled and placed on its own."""
ALONE = PLAIN, ONE_RANK, TORCH_PLAIN
"""These run on the first process, while the other sleeps."""
LEADS = {"transformer": 1.16, "gpt": 1.12}
"""The speed that "auto" is to reach on each model, against the faster `jax.grad` pipeline."""


def run(options: Namespace) -> Iterator[Table]:
    for name in options.models:
        for microbatches in options.microbatches:
            yield _race(name, microbatches, options)
            jax.clear_caches()


def _race(model_name: str, microbatches: int, options: Namespace) -> Table:
    model = models.named(model_name, options.tiny)
    field = {PLAIN: contenders.one_device(model, microbatches)}
    reference = contenders.find_reference(field[PLAIN])
    entrants = _entrants(model, microbatches, options)
    entrants = {name: make for name, make in entrants.items() if re.search(options.only, name)}
    control = None
    if original := next((name for name in ("interleaved", *SCHEDULES) if name in entrants), None):
        control = Control(original, CONTROL, options.rounds, options.most_rounds)
        entrants[CONTROL] = entrants[original]
    for name, make in entrants.items():
        progress(f"{model_name}, {microbatches} micro-batches: preparing {name}")
        field[name] = make()
        barrier()
        contenders.check(name, field[name], reference)

    plans = {
        name: loop_of(entrant.step, *entrant.state, entrant.batch).plan
        for name, entrant in field.items()
        if name in SCHEDULES
    }
    progress("compiling each job alone")
    jobs = Jobs.of(plans)
    asleep = {name: lambda: None for name in ALONE if name in field and jax.process_index()}
    if jax.process_count() == RANKS:
        field = {PLAIN: field[PLAIN], BOTH: field[PLAIN]} | field
    seconds = alternate(field | asleep | jobs.runs, options.rounds, control)
    costs = {name: jobs.costs(plan, seconds) for name, plan in plans.items()}

    rows = {name: _row(name, entrant, seconds) for name, entrant in field.items()}
    for name, plan in plans.items():
        timeline = schedules.simulate(plan.table, costs[name])
        rows[name] |= {
            "limit": timeline.efficiency,
            "of limit": Spread.of(_efficiency(name, seconds) / timeline.efficiency),
            "simulated ms": 1e3 * timeline.duration,
        }
        if planned := field[name].planned_seconds:
            rows[name]["planned / measured"] = planned / float(np.median(seconds[name]))
    notes = [
        f"Medians of {len(seconds[PLAIN])} paired rounds, with quartiles. Efficiency is the same",
        "framework's time on one device, over this time and the number of ranks.",
    ]
    if plans and ONE_RANK in field:
        notes.append("Own efficiency starts from jaxpipe's time on one rank, not from jax.jit's.")
    notes += control.notes(seconds) if control else ["No schedule ran, so there is no control."]
    if AUTO in field:
        notes.append(f'"auto" chose {plans[AUTO].table.name}.')
    if {AUTO, FSDP, FSDP_ACCUMULATED} <= set(field):
        speed = Spread.of(_fastest(seconds, FSDP, FSDP_ACCUMULATED) / seconds[AUTO])
        notes.append(f"Its speed against the faster FSDP is {speed}.")
    if TORCH in field:
        notes.append(f"PyTorch's schedules in a trial, in ms: {field[TORCH].trial}.")
    if options.jobs:
        notes += [f"{name}: {_job_times(each)}" for name, each in costs.items()]
    targets = list(_targets(model_name, rows, seconds, plans)) if microbatches == 8 else []
    details = {"model": model_name, "microbatches": microbatches}
    return Table(
        f"Pipelines: {model_name}, {microbatches} micro-batches, {RANKS} ranks",
        list(rows.values()),
        targets + prediction_targets(rows.values()),
        notes,
        details | {"seconds": {name: seconds[name].tolist() for name in field}},
    )


def _entrants(
    model: models.Transformer, microbatches: int, options: Namespace
) -> dict[str, Callable[[], Any]]:
    mesh, one = jp.make_mesh(pipe=RANKS), Mesh(jax.local_devices()[:1], ("pipe",))
    ours = partial(contenders.parallelized, model, microbatches)
    hardware = contenders.hardware_for(options)
    entrants = {
        ONE_RANK: partial(ours, one),
        GRAD: partial(contenders.grad_pipeline, model, microbatches, mesh, remat=False),
        GRAD_REMAT: partial(contenders.grad_pipeline, model, microbatches, mesh, remat=True),
        FSDP: partial(contenders.fsdp, model, microbatches, mesh, accumulate=False),
        FSDP_ACCUMULATED: partial(contenders.fsdp, model, microbatches, mesh, accumulate=True),
        **{
            name: partial(ours, mesh, hardware=hardware, **chosen)
            for name, chosen in SCHEDULES.items()
        },
    }
    # PyTorch needs a process for each rank, which only the CPU's cluster has.
    if importlib.util.find_spec("torch") and jax.process_count() == RANKS:
        from benchmarks import torch_peer

        setup = model, microbatches, options.torch_compile
        entrants[TORCH_PLAIN] = partial(torch_peer.OneDevice, *setup)
        entrants[TORCH] = partial(torch_peer.fastest_pipeline, *setup, options.scratch)
    return entrants


def _row(name: str, entrant: Any, seconds: Mapping[str, np.ndarray]) -> dict[str, Any]:
    row = {"contender": name, "ms": 1e3 * float(np.median(seconds[name]))}
    if name != TORCH or TORCH_PLAIN in seconds:
        row["efficiency"] = Spread.of(_efficiency(name, seconds))
    if name in (*SCHEDULES, CONTROL) and ONE_RANK in seconds:
        row["own efficiency"] = Spread.of(seconds[ONE_RANK] / seconds[name] / RANKS)
    if isinstance(entrant, contenders.Contender):
        row["temp MiB"] = entrant.temporary_bytes / MIB
    return row


def _efficiency(name: str, seconds: Mapping[str, np.ndarray]) -> np.ndarray:
    alone = seconds[TORCH_PLAIN if name in (TORCH, TORCH_PLAIN) else PLAIN]
    return alone / seconds[name] / (1 if name in (*ALONE, BOTH) else RANKS)


def _fastest(seconds: Mapping[str, np.ndarray], *names: str) -> np.ndarray:
    return min((seconds[name] for name in names), key=np.median)


def _job_times(costs: schedules.Costs) -> str:
    kinds = {"F": costs.forward, "B": costs.backward, "W": costs.weight}
    return ", ".join(
        f"{kind} {' '.join(f'{1e3 * time:.1f}' for time in times)} ms"
        for kind, times in kinds.items()
        if any(times)
    )


def _targets(
    model_name: str,
    rows: Mapping[str, Any],
    seconds: Mapping[str, np.ndarray],
    plans: Mapping[str, Any],
) -> Iterator[Target]:
    """The targets are set for 8 micro-batches. Those whose contenders didn't run are left out."""

    def ran(*names: str) -> bool:
        return set(names) <= set(rows)

    if model_name in LEADS and ran(AUTO, GRAD, GRAD_REMAT):
        speed = Spread.of(_fastest(seconds, GRAD, GRAD_REMAT) / seconds[AUTO])
        label = "auto, speed against the faster jax.grad"
        yield Target(label, speed, "at least", LEADS[model_name])
    if ran(AUTO, AUTO_PLAIN):
        time = Spread.of(seconds[AUTO_PLAIN] / seconds[AUTO])
        memory = rows[AUTO_PLAIN]["temp MiB"] / rows[AUTO]["temp MiB"]
        yield Target("plain step, time against jp.value_and_grad", time, "at most", 1.05)
        yield Target("plain step, memory against jp.value_and_grad", memory, "at most", 1.05)
    if model_name != "transformer":
        return
    if ran("interleaved", GRAD):
        speed = Spread.of(seconds[GRAD] / seconds["interleaved"])
        memory = rows["interleaved"]["temp MiB"] / rows[GRAD]["temp MiB"]
        yield Target("interleaved, of its limit", rows["interleaved"]["of limit"], "at least", 0.9)
        yield Target("interleaved, speed against jax.grad", speed, "at least", 1.2)
        yield Target("interleaved, memory against jax.grad", memory, "at most", 0.45)
    if plans:
        worst = min(plans, key=lambda name: float(rows[name]["of limit"]))
        label = f"the schedule furthest from its limit: {worst}"
        yield Target(label, rows[worst]["of limit"], "at least", 0.93)
    if ran(ONE_RANK):
        time = Spread.of(seconds[ONE_RANK] / seconds[PLAIN])
        yield Target("one rank, time against jax.jit", time, "at most", 1.02)
    if not ran(AUTO):
        return
    yield Target("auto, efficiency", rows[AUTO]["efficiency"], "at least", 0.92)
    if ran(TORCH):
        speed = Spread.of(seconds[TORCH] / seconds[AUTO])
        yield Target("auto, speed against PyTorch's best", speed, "at least", 1.15)
    if ran("interleaved"):
        time = Spread.of(seconds[AUTO] / _fastest(seconds, *_choices(plans)))
        yield Target("auto, time against its fastest choice", time, "at most", 1.03)


def _choices(plans: Mapping[str, Any]) -> list[str]:
    """What "auto" could have picked: as many chunks as interleaved, in no larger buffers."""
    bound = plans["interleaved"]
    return [
        name
        for name, plan in plans.items()
        if name not in (AUTO, AUTO_PLAIN)
        and len(plan.table.placement) == len(bound.table.placement)
        and plan.allocation.nbytes <= bound.allocation.nbytes
    ]
