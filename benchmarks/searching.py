"""Whether the candidate that `search` puts first is the fastest, when all of them are run."""

import dataclasses
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

import jaxpipe as jp
from benchmarks import contenders, models
from benchmarks.report import Spread, Table, Target
from benchmarks.timing import alternate, barrier, progress
from jaxpipe.searching.candidates import described

MODELS = {
    "many weights, few tokens": (models.Transformer(4, 768, rows=1, length=32), 8),
    "few weights, many tokens": (models.Transformer(4, 128, rows=1, length=256), 16),
}
"""Each with its rows. A pipeline should win the first, and data parallelism the second."""


def run(options: Namespace) -> Iterator[Table]:
    hardware = jp.Hardware.measure(jp.make_mesh(all=-1))
    for name, (model, rows) in MODELS.items():
        model = dataclasses.replace(model, layers=2, width=16, length=8) if options.tiny else model
        yield _compare(name, model, 2 if options.tiny else rows, hardware, options)


def _compare(
    name: str, model: models.Transformer, rows: int, hardware: jp.Hardware, options: Namespace
) -> Table:
    step = models.train_step(jax.value_and_grad(model.loss))
    args = *models.initial_state(model.init()), model.batch(rows)
    reference = contenders.find_reference(contenders.jitted(step, args, contenders.first_device()))
    given: dict[str, Any] = {"in_specs": (None, None, P("data")), "donate_argnums": (0, 1)}
    given |= {"time_limit": 1} if options.tiny else {}
    given |= {"hardware": hardware, "devices": jax.device_count(), "progress": False}
    found = list(jp.search(step, *args, **given))
    # The runners-up are much like the winner, so the best few of each other mesh take part too.
    for sizes in {tuple(each.sizes.items()): each.sizes for each in found}.values():
        if sizes != found[0].sizes and not options.tiny:
            found += jp.search(step, *args, sizes=sizes, **given | {"time_limit": 15})[:4]

    field, plans = {}, {}
    for each in found:
        if (label := described(each)) not in field:
            progress(f"preparing {label}")
            decorated = jp.parallelize(jp.make_mesh(**each.sizes), **each.options)(step)
            field[label], plans[label] = contenders.placed(decorated, args), each.plan
            barrier()
            contenders.check(label, field[label], reference)
    seconds = alternate(field, options.rounds)
    fastest = min(seconds.values(), key=np.median)
    lines = [
        {
            "candidate": label,
            "planned ms": 1e3 * plans[label].seconds,
            "measured ms": 1e3 * float(np.median(times)),
            "against the fastest": Spread.of(times / fastest),
        }
        for label, times in seconds.items()
    ]
    target = Target(
        "the winner against the fastest", lines[0]["against the fastest"], "at most", 1.1
    )
    notes = [f"The first is the search's winner. Ratios are paired, over {options.rounds} rounds."]
    return Table(f"Search: {name}", lines, [target], notes)
