"""Runs small steps of every form on this job's devices, and compares them with one device.

Start it as you start your training script, in every process. It prints a table to paste into a bug
report, and exits with 1 if a case fails or hangs, or none could run.
"""

import argparse
import functools
import importlib.util
import os
import re
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import jax

from jaxpipe.runtime.mesh import make_mesh
from jaxpipe.selftest import local
from jaxpipe.selftest.cases import CASES, LONGEST_AXIS, Case
from jaxpipe.selftest.table import GRACE_SECONDS, Verdicts
from jaxpipe.selftest.trial import Trial
from jaxpipe.target.hardware import Hardware
from jaxpipe.target.platform import Platform

_MEASURING = "measuring the hardware"
_VIRTUAL_DEVICES = 8
_MOST_LOCAL_PROCESSES = 64

_LAUNCHERS = {"OMPI_COMM_WORLD_SIZE": "ompi", "SLURM_STEP_NUM_TASKS": "slurm", "PMI_SIZE": "mpi4py"}
"""The variable in which a launcher gives its number of processes, and JAX's name for it."""


def parse_flags(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m jaxpipe.selftest", description=__doc__)
    add = parser.add_argument
    add("--only", default="", metavar="REGEX", help="run the cases whose names match")
    add("--skip", metavar="REGEX", help="leave out the cases whose names match")
    add(
        "--time-limit", type=float, default=180, metavar="SECONDS", help="for a case (default: 180)"
    )
    add("--folder", type=Path, metavar="DIR", help="one that all hosts see, to try a checkpoint in")
    add("--local", type=int, metavar="N", help="start N processes here, which may share one GPU")
    add("--distributed", action="store_true", help="let JAX detect the cluster, as on a TPU pod")
    by_hand = parser.add_argument_group("where JAX can't detect the cluster")
    by_hand.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    by_hand.add_argument("--processes", type=int, help="how many there are")
    by_hand.add_argument("--process-id", type=int, help="which this is, from 0")
    flags = parser.parse_args(argv)

    given = [each is not None for each in (flags.coordinator, flags.processes, flags.process_id)]
    if any(given) and not all(given):
        parser.error("give all of --coordinator, --processes and --process-id, or none")
    if all(given) and not 0 <= flags.process_id < flags.processes:
        parser.error("--process-id must be at least 0, and less than --processes")
    if all(given) and not re.fullmatch(r".+:\d+", flags.coordinator):
        parser.error("--coordinator takes HOST:PORT")
    if flags.local is not None and not 1 <= flags.local <= _MOST_LOCAL_PROCESSES:
        parser.error(f"--local takes 1 to {_MOST_LOCAL_PROCESSES} processes")
    if not 0 < flags.time_limit <= 86400:
        parser.error("--time-limit takes more than 0 seconds, and at most 86400")
    if flags.folder and not flags.folder.is_dir():
        parser.error(f"--folder takes a folder that exists, and {flags.folder} is none")
    names = [*(case.name for case in CASES), _MEASURING]
    try:
        flags.names = [name for name in names if re.search(flags.only, name)]
        flags.left_out = [name for name in names if flags.skip and re.search(flags.skip, name)]
    except re.error as error:
        parser.error(f"--only and --skip take regular expressions: {error}")
    if not set(flags.names) - set(flags.left_out):
        parser.error(f"--only and --skip leave none of the cases: {'; '.join(names)}")
    return flags


def join(flags: argparse.Namespace) -> int:
    """Connects to the job's other processes, if it has any, and returns how many there are in all.

    Left to itself, JAX may ask a metadata server or Kubernetes what cluster this is. So it is told,
    unless `--distributed` asks for that.
    """
    method, processes = "deactivate", 1
    for variable, launcher in _LAUNCHERS.items():
        if (count := int(os.environ.get(variable) or 1)) > 1:
            method, processes = launcher, count
            break
    if method == "ompi" and "OMPI_MCA_orte_hnp_uri" not in os.environ:
        method = "mpi4py"  # JAX's own method needs that variable, which Open MPI 5 doesn't set.
    if flags.coordinator or processes > 1:
        by_hand = flags.coordinator, flags.processes, flags.process_id
        jax.distributed.initialize(*by_hand, cluster_detection_method=method)
    elif flags.distributed:
        jax.distributed.initialize()
    return flags.processes or processes


def prepare_cpu(processes: int, time_limit: float) -> None:
    """Gives the job virtual devices, unless the user has. It has no effect on accelerators."""
    xla_flags = os.environ.get("XLA_FLAGS", "").strip()
    if jax.config.jax_num_cpu_devices < 0 and "host_platform_device_count" not in xla_flags:
        jax.config.update("jax_num_cpu_devices", max(1, _VIRTUAL_DEVICES // processes))
    if not xla_flags or xla_flags.startswith("-"):  # Anything else names a file.
        # XLA would abort devices that wait 40 s for each other, before the time limit is up.
        patience = f"--xla_cpu_collective_call_terminate_timeout_seconds={time_limit + 60:.0f}"
        os.environ["XLA_FLAGS"] = f"{patience} {xla_flags}"


def obstacle(case: Case, folder: Path | None) -> str:
    """Why this job can't run `case`, or "" if it can."""
    device, count = jax.local_devices()[0], jax.device_count()
    if any(case.sizes(count)[axis] == 1 for axis in case.needs):
        return f"needs 2 to {LONGEST_AXIS} devices on {' and on '.join(case.needs)}"
    if case.model.get("mixer") == "cudnn":
        is_nvidia = Platform.of(device).name == "cuda"
        if not is_nvidia or float(device.compute_capability) < 8:
            return "needs an NVIDIA GPU, Ampere or later"
    if case.then == "checkpoint":
        if not importlib.util.find_spec("orbax"):
            return "needs pip install 'jaxpipe[checkpoint]'"
        if jax.process_count() > 1 and not (folder and jax.distributed.is_initialized()):
            return "needs --folder, and on a TPU pod --distributed"
    return ""


def run_cases(flags: argparse.Namespace, table: Verdicts) -> None:
    def run(case: Case) -> float:
        return Trial(case, make_mesh(**case.sizes(jax.device_count()))).run(flags.folder)

    measured: list[Hardware] = []

    def measure() -> None:
        measured.append(Hardware.measure(make_mesh(data=-1)))

    cases = {case.name: case for case in CASES}
    for name in flags.names:
        if name in flags.left_out:
            table.skip(name, "by --skip")
        elif name == _MEASURING:
            table.run(name, {"data": jax.device_count()}, measure)
        elif reason := obstacle(cases[name], flags.folder):
            table.skip(name, reason)
        else:
            # By default, accelerators round the operands of a float32 matmul.
            with jax.default_matmul_precision("highest"):
                sizes = cases[name].sizes(jax.device_count())
                table.run(name, sizes, functools.partial(run, cases[name]))
    for hardware in measured:
        table.say(f"\n{hardware!r}")


def run_locally(flags: argparse.Namespace) -> int:
    """Runs this command line again in `flags.local` processes, and returns the exit status."""
    platform, count = local.find_devices()
    if platform not in ("cpu", "gpu"):
        sys.exit(f"--local is for CPUs and GPUs, and this machine has {platform}s. Leave it out.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))
    with tempfile.TemporaryDirectory() as scratch, local.LocalJob() as job:
        command = [*sys.orig_argv[1:], f"--folder={flags.folder or scratch}"]
        for process in range(flags.local):
            own = local.gpu_variables(process, flags.local, count) if platform == "gpu" else {}
            job.start([*command, *job.flags(process, flags.local)], own)
        codes = job.wait(after_failure=GRACE_SECONDS)
    if failed := {process: code for process, code in enumerate(codes) if code != 0}:
        print(f"\nExit status by process, or None if it had to be killed: {failed}")
    return int(bool(failed))


def main(argv: Sequence[str] | None = None) -> int:
    flags = parse_flags(argv)
    if flags.local and not flags.coordinator:
        return run_locally(flags)
    table, environment = Verdicts(flags.time_limit), dict(os.environ)
    with table.limited("starting"):
        prepare_cpu(join(flags), flags.time_limit)
        table.prints = jax.process_index() == 0
    table.head(environment)
    run_cases(flags, table)
    if jax.default_backend() == "cpu":
        table.finish("These were CPUs: JAX uses no accelerator here.")
    elif jax.default_backend() == "gpu" and jax.device_count() == 1:
        table.finish("One GPU runs no pipeline: try --local 8.")
    else:
        table.finish("")
    with table.limited("leaving the job"):
        jax.distributed.shutdown()
    return int(table.counts["FAILED"] > 0 or not table.counts["passed"])


if __name__ == "__main__":
    sys.exit(main())
