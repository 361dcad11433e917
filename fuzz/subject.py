"""A case's decorated steps, written as a user would write them."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import AxisType, Mesh

import jaxpipe as jp
from fuzz import data, plain
from fuzz.case import Case
from fuzz.model import (
    POLICIES,
    WRAPPERS,
    Marks,
    by_position,
    make_loss,
    partition_spec,
    token_count,
)
from fuzz.optimizers import GROWTH_INTERVAL, LOSS_SCALE, OPTIMIZERS

_ARGUMENTS = "params", "state", "frozen", "batch", "key", "spike", "overflow"
"""The train step's."""


def make_mesh(case: Case, devices: np.ndarray) -> Mesh:
    """`devices` has a dimension for each of the case's axes."""
    kind = AxisType.Explicit if case.explicit_axes else AxisType.Auto
    return Mesh(devices, tuple(case.mesh), axis_types=(kind,) * len(case.mesh))


def make_optimizer(case: Case) -> Any:
    optimizer = OPTIMIZERS[case.optimizer].make()
    if case.scaling == "dynamic":
        return jp.loss_scaled(optimizer, initial=LOSS_SCALE, growth_interval=GROWTH_INTERVAL)
    return optimizer


def plain_state(case: Case, state: Any) -> dict[str, Any]:
    """The optimizer's state in the reference's form."""
    if case.scaling != "dynamic":
        return {"optimizer": state}
    scaler = {name: getattr(state, name) for name in ("scale", "finite_steps", "skipped_steps")}
    return {"optimizer": state.inner_state, "scaler": scaler}


def abstract_arguments(case: Case) -> tuple[Any, ...]:
    """The types of the train step's arguments, without the static one."""

    def arguments() -> tuple[Any, ...]:
        params, frozen = data.weights(case)
        return params, make_optimizer(case).init(params), frozen, *data.inputs(case, 0)

    return jax.eval_shape(arguments)


def make_train_step(case: Case, mesh: Mesh) -> Any:
    optimizer, loss_fn = make_optimizer(case), _loss(case, mesh)

    def moved(state: Any, memory: Any) -> Any:
        return jax.device_put(state, memory) if case.state_in_host else state

    def train(
        params: Any, state: Any, frozen: Any, batch: Any, key: Any, spike: Any, overflow: bool
    ) -> Any:
        state = moved(state, jax.memory.Space.Device)
        scale = LOSS_SCALE if case.scaling == "fixed" else None
        scale = state.scale if case.scaling == "dynamic" else scale
        differentiate = _differentiate(case, loss_fn, scale)
        (loss, aux), grads = differentiate(params, frozen, batch, _keys(case, key))
        results = {"loss": loss, "aux": aux, "grads": grads}
        if case.evaluation == "same_step":
            results["evaluation"] = _evaluate(case, loss_fn)(params, frozen, batch, key)
        seen = data.spiked(grads, spike) if overflow else grads
        updates, state = optimizer.update(seen, state, params)
        return optax.apply_updates(params, updates), moved(state, jax.memory.Space.Host), results

    params, frozen, batch = (_specs(case, name) for name in ("params", "frozen", "batch"))
    return jp.parallelize(
        in_specs=(params, None, frozen, batch, None, None, None),
        remat=POLICIES[case.remat] if isinstance(case.remat, str) else case.remat,
        **_static_and_donated(case),
        **_zero(case),
        **_pipeline(case, mesh, batch_argnum=3),
    )(train)


def call(case: Case, fn: Callable[..., Any], *arrays: Any, static: bool = True) -> Any:
    """Passes the train step's arguments to `fn`, each by position or by keyword as the case says.

    `arrays` are all but the last, which is static. A compiled step is called without that one.
    """
    values = (*arrays, case.overflow) if static else arrays
    keywords = dict(zip(_ARGUMENTS[case.positional :], values[case.positional :], strict=False))
    return fn(*values[: case.positional], **keywords)


def make_evaluation_step(case: Case, mesh: Mesh) -> Any:
    """It has no specs for the trained weights, which it takes where the train step left them."""
    in_specs = None, _specs(case, "frozen"), _specs(case, "batch"), None
    decorate = jp.parallelize(in_specs=in_specs, **_pipeline(case, mesh, batch_argnum=2))
    return decorate(_evaluate(case, _loss(case, mesh)))


def _loss(case: Case, mesh: Mesh) -> Callable[..., Any]:
    ring = partial(by_position, case, mesh)
    marked = make_loss(case, Marks(jp.boundary, jp.shard, jp.as_kernel, WRAPPERS["offload"], ring))

    def loss_fn(params: Any, frozen: Any, batch: Any, keys: Any) -> Any:
        return marked(params, frozen, batch, keys["dropout"] if case.key_in_tree else keys)

    if case.dtype == "float32":
        return loss_fn
    return jp.autocast(loss_fn, jax.numpy.dtype(case.dtype), level=case.level)


def _differentiate(case: Case, loss_fn: Callable[..., Any], scale: Any) -> Callable[..., Any]:
    if case.plain:
        return partial(plain.differentiate, case, loss_fn, scale=scale)
    return jp.value_and_grad(
        loss_fn, has_aux=True, reduce=case.model.aux, loss_scale=scale, **_loop(case)
    )


def _evaluate(case: Case, loss_fn: Callable[..., Any]) -> Callable[..., Any]:
    if case.plain:
        run = partial(plain.evaluate, case, loss_fn)
    else:
        run = jp.microbatched(loss_fn, reduce=("mean", case.model.aux), **_loop(case))
    return lambda params, frozen, batch, key: run(params, frozen, batch, _keys(case, key))


def _keys(case: Case, key: Any) -> Any:
    return {"dropout": key} if case.key_in_tree else key


@contextlib.contextmanager
def surroundings(case: Case, mesh: Mesh) -> Iterator[None]:
    """The context in which the user calls the steps."""
    with jax.set_mesh(mesh if case.ambient_mesh else None), jax.debug_nans(case.debug_nans):
        yield


def _loop(case: Case) -> dict[str, Any]:
    return {
        "microbatches": case.microbatches,
        "split_argnums": 2,
        "rng_argnums": 3,
        "weight": token_count if case.weighted else None,
    }


def _pipeline(case: Case, mesh: Mesh, batch_argnum: int) -> dict[str, Any]:
    schedule = case.schedule if isinstance(case.schedule, str) else jp.Schedule(case.schedule)
    chosen = {"schedule": schedule, "chunks": case.chunks, "cut": case.cut}
    if case.plain:
        split = batch_argnum if case.plain.names_batch else None
        chosen |= {"microbatches": case.microbatches, "split_argnums": split}
    return {"mesh": mesh, "hardware": _hardware(case), "span": case.span, **chosen}


def _static_and_donated(case: Case) -> dict[str, Any]:
    donated = ["params", "state"] if case.donate else []
    if case.by_name:
        return {"static_argnames": "overflow", "donate_argnames": donated}
    number = _ARGUMENTS.index
    return {"static_argnums": number("overflow"), "donate_argnums": list(map(number, donated))}


def _zero(case: Case) -> dict[str, Any]:
    if case.zero_axis and case.fsdp_gather:
        return {"fsdp_axis": case.zero_axis, "fsdp_gather": case.fsdp_gather}
    return {"zero_axis": case.zero_axis}


def _hardware(case: Case) -> Any:
    if not (case.hardware and (case.slow_network or case.no_latency)):
        return case.hardware
    hardware = jp.Hardware.named(case.hardware)
    if case.no_latency:
        latencies = {name: 0 for name in vars(hardware) if name.endswith("latency")}
        hardware = replace(hardware, flops=4e12, tile=1, wave=1, **latencies)
    if not case.slow_network:
        return hardware
    rank = math.prod(size for axis, size in case.mesh.items() if axis != "pipe")
    return replace(hardware, node_size=rank, network_bandwidth=1e6)


def _specs(case: Case, argument: str) -> Any:
    prefix = f"{argument}/"
    transposed = [f"batch/{name}" for name in case.plain.time_major] if case.plain else []
    specs = case.specs | {path: case.specs[path][::-1] for path in transposed}
    given = {k: partition_spec(v) for k, v in specs.items() if k.startswith(prefix)}
    if not given:
        return None
    if case.specs_as_rules:
        return jp.rules({f"/{path.removeprefix(prefix)}$": spec for path, spec in given.items()})
    paths = [*case.model.shapes(), "batch/tokens", "batch/mask"]
    return data.nested(dict.fromkeys(paths) | given)[argument]
