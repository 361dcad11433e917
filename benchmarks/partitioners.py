"""jaxpipe's partitioner against XLA's, on the fuzzer's programs: operations and bytes sent.

Both get the same plain train step and the same layouts of arguments and results, on a mesh without
a pipe axis. Nothing runs: the figures are read from the two programs, compiled for CPUs.
"""

import argparse
import hashlib
import json
import math
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import optax

import jaxpipe as jp
from benchmarks.operations import operations
from benchmarks.report import Table, Target
from benchmarks.traffic import bytes_sent
from fuzz import data, layouts
from fuzz.__main__ import seeds
from fuzz.case import Case
from fuzz.dice import Dice
from fuzz.draw import draw
from fuzz.model import Marks, by_position, make_loss, partition_spec
from fuzz.optimizers import OPTIMIZERS
from jaxpipe.ir.layout import entry_axes

BOUND, SHARE = 1.2, 0.95


class Cost(NamedTuple):
    """Of one step, on one device."""

    operations: float
    bytes: float


def without_pipeline(seed: int) -> Case | None:
    """The seed's case, for one pass over its whole batch. None if nothing is split."""
    case = draw(seed)
    mesh = {axis: size for axis, size in case.mesh.items() if axis != "pipe"}
    case = replace(case, mesh=mesh, plain=None, explicit_axes=False, uneven_specs=False)
    case = replace(case, specs=layouts.draw_specs(Dice(seed, "specs"), case))
    sizes = [mesh[axis] for spec in case.specs.values() for axes in spec for axis in axes]
    return case if math.prod(sizes) > 1 else None


class Contest:
    """A case's step, for either partitioner. What the case gives no spec is replicated."""

    def __init__(self, case: Case) -> None:
        self.case, self.mesh = case, jp.make_mesh(**case.mesh)
        self.optimizer = OPTIMIZERS[case.optimizer].make()
        params, frozen = data.weights(case)
        state = jax.eval_shape(self.optimizer.init, params)
        self.args = params, state, frozen, *data.inputs(case, 0)[:2]

        paths = [*case.model.shapes(), "batch/tokens", "batch/mask"]
        specs = data.nested({path: partition_spec(case.specs.get(path, ())) for path in paths})
        kept = specs["params"], _state_specs(state, params, specs["params"])
        self.in_specs = *kept, specs["frozen"], specs["batch"], jax.P()
        self.out_specs = *kept, jax.P()

    def ours(self) -> Any:
        specs = {"in_specs": self.in_specs, "out_specs": self.out_specs}
        return jp.parallelize(self.mesh, **specs)(self._step(jp.shard))

    def theirs(self) -> Any:
        def named(specs: Any) -> Any:
            return jax.tree.map(partial(jax.NamedSharding, self.mesh), specs)

        def shard(x: jax.Array, spec: jax.P) -> jax.Array:
            """As `jp.shard`, it leaves out axes that don't divide. XLA would pad for them."""
            dims = [entry_axes(entry) for entry in spec]
            kept = layouts.dividing(dims, x.shape[: len(dims)], self.case.mesh)
            return jax.lax.with_sharding_constraint(x, named(partition_spec(kept)))

        step = self._step(shard)
        return jax.jit(step, in_shardings=named(self.in_specs), out_shardings=named(self.out_specs))

    def cost(self, step: Any) -> Cost:
        options = {"xla_backend_optimization_level": 0}  # Only the machine code depends on it.
        hlo = step.lower(*self.args).compile(options).as_text()
        return Cost(operations(hlo), bytes_sent(hlo, self.mesh.size, unknown_trips=1))

    def _step(self, shard: Callable[..., Any]) -> Callable[..., Any]:
        marks = Marks(shard=shard, by_position=partial(by_position, self.case, self.mesh))
        gradient = jax.value_and_grad(make_loss(self.case, marks), has_aux=True)

        def step(params: Any, state: Any, frozen: Any, batch: Any, key: Any) -> Any:
            (loss, _), grads = gradient(params, frozen, batch, key)
            updates, state = self.optimizer.update(grads, state, params)
            return optax.apply_updates(params, updates), state, loss

        return step


def _state_specs(state: Any, params: Any, specs: Any) -> Any:
    """A leaf of the optimizer's state is split as the weight that it has the path and shape of."""
    weights = list(zip(jax.tree.leaves_with_path(params), jax.tree.leaves(specs), strict=True))

    def spec(path: Any, leaf: Any) -> jax.P:
        alike = (x for (own, w), x in weights if path[-len(own) :] == own and w.shape == leaf.shape)
        return next(alike, jax.P())

    return jax.tree.map_with_path(spec, state)


def compare(case: Case, known: dict[str, Any]) -> dict[str, Any] | None:
    """A row of the table, or None if XLA can't compile the case. `known` keeps XLA's costs."""
    contest = Contest(case)
    program = case.model, case.mesh, case.specs, case.rows, case.optimizer, case.weighted
    key = hashlib.sha256(repr((jax.__version__, program)).encode()).hexdigest()
    if key not in known:
        try:
            known[key] = contest.cost(contest.theirs())
        except (ValueError, jax.errors.JaxRuntimeError) as error:
            print(f"seed {case.seed}: left out, since jax.jit fails: {str(error)[:200]}")
            known[key] = None
    if known[key] is None:
        return None
    ours, theirs = contest.cost(contest.ours()), Cost(*known[key])
    each = zip(Cost._fields, ours, theirs, strict=True)
    return {"layout": case.layout} | {name: max(a, 1) / max(b, 1) for name, a, b in each}


def summary(rows: Sequence[dict[str, Any]]) -> Table:
    def within(rows: Sequence[dict[str, Any]], *names: str) -> float:
        return sum(all(row[name] <= BOUND for name in names) for row in rows) / len(rows)

    def line(layout: str, rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
        found = {"layout": layout, "programs": len(rows)}
        for name in Cost._fields:
            found[name] = math.exp(sum(math.log(row[name]) for row in rows) / len(rows))
            found[f"{name} within"] = within(rows, name)
        return found | {"both within": within(rows, *Cost._fields)}

    groups = {name: [row for row in rows if row["layout"] == name] for name in layouts.LAYOUTS}
    lines = [line(name, group) for name, group in (groups | {"all": rows}).items() if group]
    target = Target(f"share within {BOUND} times both", lines[-1]["both within"], "at least", SHARE)
    notes = [f"Geometric means of jaxpipe's cost over XLA's, and the shares within {BOUND} times."]
    return Table("The fuzzer's programs, against XLA's partitioner", lines, [target], notes)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.partitioners", description=__doc__)
    parser.add_argument("--seeds", type=seeds, default="0:200", help="default: 0:200")
    parser.add_argument("--cache", type=Path, metavar="FILE", help="keep XLA's figures here")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", layouts.DEVICES)
    warnings.simplefilter("ignore", jp.JaxpipeWarning)

    cache, rows = options.cache, []
    known = json.loads(cache.read_text()) if cache and cache.exists() else {}
    for case in filter(None, map(without_pipeline, options.seeds)):
        if row := compare(case, known):
            rows.append(row)
            figures = ", ".join(f"{row[name]:.2f} times the {name}" for name in Cost._fields)
            print(f"seed {case.seed} ({case.layout}): {figures}", flush=True)
        if cache:
            cache.write_text(json.dumps(known))
    if not rows:
        sys.exit("None of these seeds splits anything. Pass more.")
    print(f"\n{summary(rows)}")


if __name__ == "__main__":
    main()
