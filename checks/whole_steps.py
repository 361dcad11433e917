"""Times whole train steps on H100s without any: jaxpipe's search, and `jax.jit` with FSDP.

Each step is compiled by XLA's GPU compiler and then replayed. Nothing is run.
"""

from checks import clusters  # isort: skip

import argparse
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxpipe as jp
from benchmarks.limits import loop_of, total_bytes
from checks.accelerators import GIB, inspect_overlap, report
from checks.replay import Replayed, replay
from checks.replay.kernels import PEAK_FLOPS, SUSTAINED_FLOPS
from checks.replay.tables import keep_tables_in_programs, read_with_tables
from checks.workloads import WORKLOADS, Workload
from jaxpipe.compiled.hlo import Module

MOST_MEMORY = 76 * GIB

# As in NVIDIA's recipes for MaxText: prefetch each layer's weights, and recompute nothing unasked.
FSDP_FLAGS = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_enable_while_loop_double_buffering": True,
    "xla_gpu_pipeline_all_gather": "COLLECTIVE_PIPELINING_MODE_ON",
    "xla_gpu_pipeline_reduce_scatter": "COLLECTIVE_PIPELINING_MODE_ON",
    "xla_gpu_all_gather_combine_threshold_bytes": 2**30,
    "xla_gpu_all_reduce_combine_threshold_bytes": 2**30,
    "xla_gpu_reduce_scatter_combine_threshold_bytes": 2**27,
    "xla_gpu_enable_all_gather_combine_by_dim": False,
    "xla_gpu_enable_reduce_scatter_combine_by_dim": False,
    "xla_disable_hlo_passes": "rematerialization",
}
PRODUCT_FLAGS = {"Triton": {}, "cuBLAS": {"xla_gpu_enable_triton_gemm": False}}

_ROW = "{:<14}{:>6}{:>16}{:>15}{:>18}{:>9}{:>15}{:>23}"
_COLUMNS = (
    "workload",
    "GPUs",
    "products alone",
    "jax.jit, FSDP",
    "jaxpipe's search",
    "planned",
    "other kernels",
    "waits and collectives",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m checks.whole_steps", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--listed", action="store_true", help="give jaxpipe its layers in a list")
    flags = parser.parse_args()
    names = flags.workloads or list(WORKLOADS)
    for name in names:
        if name not in WORKLOADS:
            parser.error(f"There is no workload {name!r}. Choose from {', '.join(WORKLOADS)}.")
    keep_tables_in_programs()

    rows = []
    for name in names:
        print(f"\n{name}", flush=True)
        workload = WORKLOADS[name]
        ours, planned = time_search(replace(workload, listed=flags.listed))
        fsdp = time_fsdp(workload).seconds if workload.fsdp_policy else None
        times = products_alone(workload), fsdp, ours.seconds, planned
        seconds = ["" if time is None else f"{time:.2f} s" for time in times]
        shares = [f"{time / ours.seconds:.0%}" for time in (ours.other_kernels, ours.waits)]
        rows.append(_ROW.format(name, workload.devices, *seconds, *shares))
    print(f"\nReplayed for H100s, with jax {jax.__version__}. The shares are of jaxpipe's step.")
    print(_ROW.format(*_COLUMNS), *rows, sep="\n")


def products_alone(workload: Workload) -> float:
    """The seconds of the model's products, if the devices shared them evenly and did no more."""
    return workload.flops / workload.devices / SUSTAINED_FLOPS


def time_search(workload: Workload) -> tuple[Replayed, float]:
    """The search's winner, compiled with only its own options, and the seconds that it planned."""
    step, args = workload.step(), workload.arguments()
    given = {"in_specs": (_megatron_specs(workload), None, P("data")), "donate_argnums": (0, 1)}
    # The planner takes a link's nominal speed, of which it expects 90%.
    given["hardware"] = jp.Hardware.named(
        "h100", network_bandwidth=workload.network_bandwidth / 0.9
    )
    best = jp.search(
        step, *args, devices=workload.devices, sizes=workload.sizes, progress=False, **given
    )[0]
    chosen = {name: value for name, value in best.options.items() if name not in given}
    print(f"The search chose {best.sizes} and {chosen}", flush=True)

    parallel = jp.parallelize(clusters.h100_mesh(**best.sizes), **best.options)(step)
    compiled = parallel.lower(*args).compile()
    ranks = best.sizes["pipe"]
    if ranks > 1:
        report(inspect_overlap(Module(compiled.as_text()), loop_of(parallel, *args), "gpu"))
    return time_compiled("jaxpipe", workload, compiled, ranks), best.plan.seconds


def _megatron_specs(workload: Workload) -> Any:
    stack = () if workload.listed else (None,)
    layers = {"/(q|k|v|gate|up)$": P(*stack, None, "model"), "/(out|down)$": P(*stack, "model")}
    return jp.rules(layers | {"embed": P("model"), "head": P(None, "model")})


def time_fsdp(workload: Workload) -> Replayed:
    """The step under `jax.jit`, with everything split over all devices, at its fastest."""
    mesh, args = clusters.h100_mesh(data=workload.devices), workload.arguments()
    by_rows = NamedSharding(mesh, P("data"))
    state = jax.tree.map_with_path(lambda *leaf: NamedSharding(mesh, _fsdp_spec(*leaf)), args[:2])
    step = workload.step(
        constrain=lambda x: lax.with_sharding_constraint(x, by_rows),
        checkpoint=partial(jax.checkpoint, policy=workload.fsdp_policy, prevent_cse=False),
    )
    jitted = jax.jit(
        step, in_shardings=(*state, by_rows), out_shardings=(*state, None), donate_argnums=(0, 1)
    )
    lowered, tries = jitted.lower(*args), []
    for library, flags in PRODUCT_FLAGS.items():
        compiled = lowered.compile(FSDP_FLAGS | flags)
        tries.append(time_compiled(f"jax.jit with {library}", workload, compiled))
    return min(tries, key=lambda each: each.seconds)


def _fsdp_spec(path: Any, leaf: jax.ShapeDtypeStruct) -> P:
    """Splits each matrix along the model's width."""
    name = jax.tree_util.keystr(path[-1:], simple=True)
    if "norm" in name or not leaf.ndim:
        return P()
    matrix = (None, "data") if name in ("embed", "out", "down") else ("data", None)
    return P(*[None] * (leaf.ndim - 2), *matrix)


def time_compiled(name: str, workload: Workload, compiled: Any, ranks: int = 1) -> Replayed:
    """Replays a step and prints where its time goes. It raises if the time wouldn't count."""
    step = replay(read_with_tables(compiled), workload.devices, ranks, workload.network_bandwidth)
    mfu = workload.flops / (workload.devices * PEAK_FLOPS * step.seconds)
    memory = total_bytes(compiled)
    print(f"{name}: {step.seconds:.2f} s, {mfu:.1%} MFU, {memory / GIB:.0f} GiB", flush=True)
    for cause, seconds in step.causes.items():
        if seconds > 0.005 * step.seconds:
            print(f"  {seconds / step.seconds:6.1%}  {cause}", flush=True)

    if step.products < 0.98 * products_alone(workload):
        raise RuntimeError(f"The replay of {name} missed some of the model's products.")
    if memory > MOST_MEMORY:
        raise RuntimeError(f"The step of {name} doesn't fit in {MOST_MEMORY // GIB} GiB.")
    return step


if __name__ == "__main__":
    main()
