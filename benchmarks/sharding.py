"""jaxpipe's partitioning against XLA's: the same step and specs, on 4 devices, with no pipeline."""

import re
from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxpipe as jp
from benchmarks import contenders, models
from benchmarks.report import MIB, Spread, Table, Target, prediction_targets
from benchmarks.timing import alternate, barrier, progress
from benchmarks.traffic import bytes_sent

ROWS = 8


@dataclass(frozen=True)
class Layout:
    """Specs for matrices that widen the residual stream, for those that narrow it, and for rows."""

    mesh: Mapping[str, int]
    widening: P
    narrowing: P
    batch: P

    def specs(self, state: Any) -> tuple[Any, ...]:
        def spec(path: Any, leaf: np.ndarray) -> P:
            if leaf.ndim < 2:
                return P()
            return self.narrowing if path[-1].key in ("out", "down") else self.widening

        return *jax.tree.map_with_path(spec, state), self.batch


_BOTH = {"data": 2, "model": 2}
LAYOUTS = {
    "data": Layout({"data": 4}, P(), P(), P("data")),
    "tensor": Layout({"model": 4}, P(None, "model"), P("model"), P()),
    "FSDP": Layout({"data": 4}, P("data"), P(None, "data"), P("data")),
    "data x tensor": Layout(_BOTH, P(None, "model"), P("model"), P("data")),
    "FSDP x tensor": Layout(_BOTH, P("data", "model"), P("model", "data"), P("data")),
}


def run(options: Namespace) -> Iterator[Table]:
    model = models.named("transformer", options.tiny)
    step = models.train_step(jax.value_and_grad(model.loss))
    args = *models.initial_state(model.init()), model.batch(ROWS // model.rows)
    reference = contenders.find_reference(contenders.jitted(step, args, contenders.first_device()))
    rows = [
        _compare(name, step, args, reference, options)
        for name in LAYOUTS
        if re.search(options.only, name)
    ]
    targets = [
        Target(f"{row['layout']}: {ratio} against jax.jit", row[ratio], "at most", bound)
        for ratio, bound in (("bytes", 1), ("time", 1.05))
        for row in rows
    ]
    notes = [
        "MiB are those that a device sends in a step, from the compiled program, if devices form",
        f"rings. The time is the median of {options.rounds} paired ratios, with quartiles.",
    ]
    yield Table(
        f"Sharding: transformer, {ROWS} sequences", rows, targets + prediction_targets(rows), notes
    )


def _compare(
    name: str, step: Any, args: Any, reference: contenders.Reference, options: Namespace
) -> dict[str, Any]:
    progress(f"preparing {name}")
    mesh, specs = jp.make_mesh(**LAYOUTS[name].mesh), LAYOUTS[name].specs(args[:2])
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    hardware = contenders.hardware_for(options)
    ours = jp.parallelize(mesh, in_specs=specs, hardware=hardware, donate_argnums=(0, 1))(step)
    field = {
        "jax.jit": contenders.jitted(step, args, shardings),
        "jaxpipe": contenders.placed(ours, args),
    }
    barrier()
    for who, contender in field.items():
        contenders.check(f"{who}, {name}", contender, reference)
    sent = {who: bytes_sent(each.compiled.as_text(), mesh.size) for who, each in field.items()}
    seconds = alternate(field, options.rounds)
    planned = field["jaxpipe"].planned_seconds
    return {
        "layout": name,
        **{f"{who} MiB": sent[who] / MIB for who in field},
        "bytes": sent["jaxpipe"] / sent["jax.jit"],
        **{f"{who} ms": 1e3 * float(np.median(seconds[who])) for who in field},
        "time": Spread.of(seconds["jaxpipe"] / seconds["jax.jit"]),
        **(
            {"planned / measured": planned / float(np.median(seconds["jaxpipe"]))}
            if planned
            else {}
        ),
    }
