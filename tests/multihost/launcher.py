"""Running a function of `jobs.py` in several real processes, which meet on loopback."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.launch import free_port

HERE = Path(__file__).parent
TIME_LIMIT = 200


@dataclass(frozen=True)
class Process:
    code: int
    ended: float
    reports: dict
    log: str

    def __getitem__(self, name):
        assert name in self.reports, f"{name} wasn't reached:\n{self.log[-4000:]}"
        return self.reports[name]


def launch(job, folder, processes, devices, first_seed=1):
    """Each process has `devices` devices and its own hash seed."""
    port = free_port()
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")} | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
        "PYTHONPATH": os.pathsep.join(map(str, HERE.parents[:2])),
    }
    logs = [folder / f"{job}.{i}.log" for i in range(processes)]
    children, ended = [], {}
    try:
        for i, log in enumerate(logs):
            command = [sys.executable, HERE / "jobs.py", job, str(i), str(processes), str(port)]
            own = environment | {"PYTHONHASHSEED": str(first_seed + i)}
            with log.open("w") as output:
                children.append(
                    subprocess.Popen(command, cwd=folder, env=own, stdout=output, stderr=output)
                )
        deadline = time.monotonic() + TIME_LIMIT
        while len(ended) < processes:
            assert time.monotonic() < deadline, "\n".join(log.read_text()[-2000:] for log in logs)
            time.sleep(0.05)
            ended = {c: time.monotonic() for c in children if c.poll() is not None} | ended
    finally:
        for child in children:
            child.kill()
            child.wait()
    return [
        Process(child.returncode, ended[child], _reports(log.read_text()), log.read_text())
        for child, log in zip(children, logs, strict=True)
    ]


def report(name, value):
    """Called in a job, to tell the test something."""
    print(f"\nreport {json.dumps([name, value])}", flush=True)


def _reports(log):
    lines = (line for line in log.splitlines() if line.startswith("report "))
    return dict(json.loads(line.removeprefix("report ")) for line in lines)
