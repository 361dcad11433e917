"""Times jaxpipe beside its peers, and prints each figure with its target.

On a CPU, two processes are pinned to one core each: virtual devices in one process share their
threads, which would hide a pipeline's bubbles. A host with enough accelerators uses those.
"""

import argparse
import importlib
import json
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks.launch import Cluster, count_accelerators, join, launch

CLUSTERS = {
    "pipelines": Cluster(processes=2, devices=1),
    "sharding": Cluster(processes=2, devices=2),
    "memory": Cluster(processes=1, devices=2),
    "overhead": Cluster(processes=1, devices=4),
    "compiling": Cluster(processes=1, devices=8),
    "plans": Cluster(processes=1, devices=8),
    "searching": Cluster(processes=2, devices=1),
}
"""Each benchmark's module, and where it runs on a CPU."""

ON_REQUEST = "plans", "searching"

MODELS = "transformer", "gpt", "scanned"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("benchmarks", nargs="*", help=f"any of {', '.join(CLUSTERS)} (default: the first five)")
    add("--rounds", type=int, help="timed steps of each contender (default: 9, or 21 with --full)")
    add("--most-rounds", type=int, default=144, help="for pipelines, until the control agrees")
    add("--full", action="store_true", help="every model, with 4, 8 and 32 micro-batches")
    add("--tiny", action="store_true", help="tiny models, to test the benchmarks themselves")
    add("--cpu", action="store_true", help="leave accelerators alone")
    add("--default-malloc", action="store_true", help="let every step fault its memory in anew")
    add("--json", type=Path, help="save the tables and every timing here")
    add("--time-limit", type=float, help="seconds for each (default: 2 hours, or 12 with --full)")
    add("--models", nargs="+", choices=MODELS, help="for pipelines (default: transformer)")
    add("--microbatches", nargs="+", type=int, help="for pipelines (default: 8)")
    add("--only", metavar="REGEX", default="", help="the contenders or layouts that match")
    add("--jobs", action="store_true", help="also print each schedule's measured job times")
    add("--predict", action="store_true", help="plan with Hardware.measure, and compare the times")
    add("--torch-compile", action="store_true", help="run PyTorch's layers under torch.compile")
    for name, kind in ("worker", str), ("process", int), ("processes", int), ("port", int):
        add(f"--{name}", type=kind, help=argparse.SUPPRESS)
    add("--scratch", type=Path, help=argparse.SUPPRESS)

    options = parser.parse_args()
    if unknown := set(options.benchmarks) - set(CLUSTERS):
        parser.error(f"there is no benchmark {unknown.pop()!r}: choose from {', '.join(CLUSTERS)}")
    if options.rounds is None:
        options.rounds = 21 if options.full else 9
    options.most_rounds = max(options.rounds, 0 if options.tiny else options.most_rounds)
    if options.time_limit is None:
        options.time_limit = 3600 * (12 if options.full else 2)
    options.models = options.models or (MODELS if options.full else MODELS[:1])
    options.microbatches = options.microbatches or ((4, 8, 32) if options.full else (8,))
    if options.rounds < 1 or any(count < 2 or count % 2 for count in options.microbatches):
        parser.error("use at least one round, and positive, even numbers of micro-batches")
    return options


def lead(options: argparse.Namespace) -> None:
    """Launches each benchmark in turn, and collects its tables."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))
    tables = []
    for name in options.benchmarks or [name for name in CLUSTERS if name not in ON_REQUEST]:
        cluster = CLUSTERS[name]
        if not options.cpu and count_accelerators() >= cluster.processes * cluster.devices:
            cluster = Cluster(processes=1, devices=None)
        with tempfile.TemporaryDirectory() as scratch:
            worker = f"--worker={name}", f"--processes={cluster.processes}", f"--scratch={scratch}"
            arguments = ["-m", "benchmarks", *sys.argv[1:], *worker]
            launch(arguments, cluster, options.time_limit, not options.default_malloc)
            tables += json.loads(Path(scratch, "tables.json").read_text())
        if options.json:
            options.json.write_text(json.dumps(tables, indent=1))


def work(options: argparse.Namespace) -> None:
    join(options.process, options.processes, options.port)
    tables = []
    for table in importlib.import_module(f"benchmarks.{options.worker}").run(options):
        if options.process == 0:
            print(table, flush=True)
            tables.append(table.as_data())
    if options.process == 0:
        (options.scratch / "tables.json").write_text(json.dumps(tables))


if __name__ == "__main__":
    options = parse()
    (work if options.worker else lead)(options)
