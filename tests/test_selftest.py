"""`python -m jaxpipe.selftest` in one process, and the make target for GPUs."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
from unittest import mock

import cudnn_on_cpu
import jax
import manual
import numpy as np
import pytest
from jax.sharding import AbstractMesh

import jaxpipe as jp
from benchmarks.limits import loop_of
from jaxpipe.selftest import __main__ as selftest
from jaxpipe.selftest import local, trial
from jaxpipe.selftest.cases import CASES

BY_NAME = {case.name: case for case in CASES}


@pytest.fixture(autouse=True)
def plain_machine():
    """No launcher's variables are set, and what the self-test sets is undone."""
    with mock.patch.dict(os.environ):
        for name in selftest._LAUNCHERS:
            os.environ.pop(name, None)
        yield


def verdicts(output):
    rows = re.findall(r"^(.{32}).{26}(passed|FAILED|skipped|HUNG)", output, re.MULTILINE)
    return {name.strip(): verdict for name, verdict in rows}


def in_a_child(*arguments, **variables):
    inherited = {k: v for k, v in os.environ.items() if k != "JAX_NUM_CPU_DEVICES"}
    environment = inherited | {"JAX_PLATFORMS": "cpu"} | variables
    options = {"cwd": manual.ROOT, "capture_output": True, "text": True, "timeout": 200}
    return subprocess.run([sys.executable, *arguments], env=environment, **options)


@pytest.mark.parametrize("devices", [1, 2, 3, 4, 6, 7, 8, 11, 12, 72, 512, 8960])
def test_every_mesh_has_all_the_devices_and_a_small_model(devices):
    for case in CASES:
        sizes = case.sizes(devices)
        assert math.prod(sizes.values()) == devices
        assert max(size for axis, size in sizes.items() if axis != "data") <= 8


def test_eight_devices_run_the_halos_whose_pairs_could_hang_nccl():
    assert BY_NAME["halos under a guard"].sizes(8) == {"pipe": 2, "data": 1, "seq": 4}


def kinds(plan, axis):
    return {each.kind for each in plan.collectives if axis in each.axes}


FORMS = {
    "spanning embedding and head": lambda plan: any(c.spans for c in plan.ranks[0].chunks),
    "zb_v, split backward": lambda plan: sum(not c.spans for c in plan.ranks[0].chunks) == 2,
    "ZeRO": lambda plan: {"all_gather", "reduce_scatter"} <= kinds(plan, "data"),
    "FSDP, gathered in each job": lambda plan: "all_gather" in kinds(plan, "data"),
    "tensor split": lambda plan: "psum" in kinds(plan, "model"),
    "sequence split": lambda plan: "all_gather" in kinds(plan, "seq"),
    "ragged products": lambda plan: kinds(plan, "expert"),
    "activations in host memory": lambda plan: plan.host.stash,
    "state in host memory": lambda plan: plan.host.arguments,
}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", FORMS)
def test_a_case_has_its_form_on_hundreds_of_devices(name):
    sizes = BY_NAME[name].sizes(384)
    mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes))
    tried = trial.Trial(BY_NAME[name], mesh)
    plan = tried.train_step(mesh).plan(*jax.eval_shape(tried.make_state), tried.model.batch(0))
    assert FORMS[name](plan)


@pytest.mark.parametrize("devices", [4, 16])
def test_the_cases_of_overlap_have_their_forms_on_gpus(devices):
    def planned(name):
        sizes = BY_NAME[name].sizes(devices)
        mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes))
        tried = trial.Trial(BY_NAME[name], mesh)
        return tried.train_step(mesh), *jax.eval_shape(tried.make_state), tried.model.batch(0)

    stretches = loop_of(*planned("FSDP beside the jobs")).surroundings.stretches
    assert {op.name for each in stretches for op in each.transfers} >= {
        "all_gather",
        "psum_scatter",
    }
    step, *args = planned("tensor split in halves")
    assert "join_halves" in step.plan(*args).program(after="halve")


def test_a_wrong_gradient_fails_and_the_next_case_still_runs(monkeypatch, capsys):
    def slightly_off(loss, **options):
        return jp.value_and_grad(lambda *args: loss(*args) * 1.0001, **options)

    monkeypatch.setattr(trial, "value_and_grad", slightly_off)
    monkeypatch.setattr(jax, "device_count", lambda: 2)
    assert selftest.main(["--only", "value_and_grad, scanned|gpipe|halos"]) == 1
    output = capsys.readouterr().out
    assert verdicts(output) == {
        "value_and_grad, scanned layers": "FAILED",
        "gpipe, whole backward": "passed",
        "halos under a guard": "skipped",
    }
    assert re.search(r"step 1's opt_state.* is off by .*, where 1e-05 is allowed", output)
    assert "1 FAILED, 1 passed, 1 skipped" in output


@pytest.mark.parametrize(("last", "error"), [(2.0, 0), (2.22, 0.1), (np.nan, math.inf)])
def test_every_replica_is_compared(last, error):
    devices = jp.make_mesh(data=2).devices
    parts = [np.float32([1, 2]), np.float32([1, last])]
    everywhere = jax.NamedSharding(jp.make_mesh(data=2), jax.P())
    copies = list(map(jax.device_put, parts, devices))
    got = {"w": jax.make_array_from_single_device_arrays((2,), everywhere, copies)}
    assert trial.largest_error(got, {"w": parts[0]}) == (pytest.approx(error, 1e-4), "['w']")
    assert trial.largest_error(got, {"w": np.float16([1, 2])})[0] == math.inf


def test_the_head_has_the_job_and_its_settings_but_no_secret(capsys):
    os.environ |= {"NCCL_DEBUG": "WARN", "JAX_SOME_TOKEN": "hidden", "UNRELATED": "hidden"}
    selftest.Verdicts(time_limit=1).head(os.environ)
    output = capsys.readouterr().err
    assert f"jax {jax.__version__}" in output and f"{jax.device_count()} x " in output
    assert "NCCL_DEBUG=WARN" in output and "hidden" not in output


@pytest.mark.parametrize(
    ("variables", "flags", "method"),
    [
        ({"KUBERNETES_SERVICE_HOST": "127.0.0.1"}, "", None),
        ({"SLURM_NTASKS": "8"}, "", None),  # A batch script's own shell, before srun.
        ({"SLURM_STEP_NUM_TASKS": "1"}, "", None),
        ({"SLURM_STEP_NUM_TASKS": "8"}, "", "slurm"),
        ({"SLURM_STEP_NUM_TASKS": "2", "OMPI_COMM_WORLD_SIZE": "8"}, "", "mpi4py"),
        ({"OMPI_COMM_WORLD_SIZE": "8", "OMPI_MCA_orte_hnp_uri": "1.0;tcp://"}, "", "ompi"),
        ({}, "--coordinator 127.0.0.1:1 --processes 2 --process-id 1", "deactivate"),
    ],
)
def test_jax_is_never_left_to_search_for_a_cluster(variables, flags, method):
    os.environ |= variables
    with mock.patch.object(jax.distributed, "initialize") as initialize:
        selftest.join(selftest.parse_flags(flags.split()))
    methods = [call.kwargs["cluster_detection_method"] for call in initialize.call_args_list]
    assert methods == ([method] if method else [])


@pytest.mark.parametrize(
    "flags",
    [
        "--processes 2",
        "--process-id 2 --processes 2 --coordinator 127.0.0.1:1",
        "--coordinator 127.0.0.1 --processes 2 --process-id 0",
        "--local 0",
        "--local 1000000",
        "--time-limit nan",
        "--only (",
        "--only nothing",
        "--skip .",
        "--folder no/such/folder",
    ],
)
def test_bad_flags_are_refused(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        selftest.parse_flags(flags.split())
    assert flags.split()[0] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.slow
def test_the_cudnn_case_passes_with_a_stand_in_for_the_kernels(monkeypatch):
    cudnn_on_cpu.install(monkeypatch)
    mesh = jp.make_mesh(pipe=2, data=1, model=2)
    assert 0 < trial.Trial(BY_NAME["cuDNN attention"], mesh).run(None) < 0.03


HANG = """
import ctypes, sys
import jax, jaxpipe as jp
from jaxpipe.selftest import __main__ as selftest, trial

def permute_under_a_guard():
    def swap(x):
        return jax.lax.ppermute(x, "data", [(0, 1), (1, 0)])

    def job(x):
        return jax.lax.cond(jax.lax.axis_index("pipe") == 0, swap, lambda same: same, x)

    mesh, specs = jp.make_mesh(pipe=2, data=2), jax.P(("pipe", "data"))
    manual = jax.shard_map(job, mesh=mesh, in_specs=specs, out_specs=specs, check_vma=False)
    jax.jit(manual)(jax.numpy.ones(4)).block_until_ready()

def holding_the_lock():
    ctypes.PyDLL(None).sleep(1000)

trial.Trial.run = lambda self, _: globals()[sys.argv[1]]() if self.case.name == "remat" else 0.0
sys.exit(selftest.main(["--only", "gpipe|remat|ZeRO", "--time-limit", "5"]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", ["permute_under_a_guard", "holding_the_lock"])
def test_a_hang_ends_the_process_and_the_table_names_the_case(how):
    child = in_a_child("-c", HANG, how)
    assert child.returncode == 1 and how in child.stderr
    table = child.stderr if how == "holding_the_lock" else child.stdout
    assert "8 x cpu" in table and "\nremat  " in table and "ZeRO" not in table
    assert verdicts(table)["gpipe, whole backward"] == "passed"
    if how != "holding_the_lock":
        assert verdicts(child.stdout)["remat"] == "HUNG"
        assert "'remat' did not end within 5 s" in child.stdout


@pytest.mark.slow
def test_one_device_runs_what_it_can_and_skips_the_rest():
    only = "--only=gpipe|ZeRO|checkpoint"
    child = in_a_child("-m", "jaxpipe.selftest", only, JAX_NUM_CPU_DEVICES="1")
    assert child.returncode == 0, child.stderr
    assert list(verdicts(child.stdout).values()) == ["skipped", "skipped", "passed"]


def test_local_processes_share_a_gpu_and_one_failure_fails_all(monkeypatch, tmp_path):
    record = (
        "import json, os, sys; number = sys.argv[-1][-1]; "
        f"json.dump(dict(os.environ), open({str(tmp_path)!r} + '/' + number, 'w')); "
        "sys.exit(number == '2')"
    )
    monkeypatch.setattr(sys, "orig_argv", ["python", "-c", record])
    monkeypatch.setattr(local, "find_devices", lambda: ("gpu", 1))
    monkeypatch.setattr(selftest.signal, "signal", lambda *_: None)
    assert selftest.main(["--local", "4"]) == 1
    seen = [json.loads(path.read_text()) for path in tmp_path.iterdir()]
    assert len({each["NCCL_HOSTID"] for each in seen}) == 4
    assert {(each["JAX_LOCAL_DEVICE_IDS"], each["NCCL_SOCKET_IFNAME"]) for each in seen} == {
        ("0", "lo")
    }
    assert sum(float(each["XLA_CLIENT_MEM_FRACTION"]) for each in seen) <= 0.5
    assert "NCCL_HOSTID" not in local.gpu_variables(1, processes=2, gpus=2)


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize("gpus", [0, 1, 8])
def test_the_gpu_target_runs_what_the_gpus_allow(gpus, tmp_path):
    """Scripts stand in for the driver's tool and for Python, whose self-test fails."""
    scripts = {
        "nvidia-smi": f"exit {int(not gpus)}",
        "python": f'[ "$1" = -c ] && exec echo {gpus}; echo "ran $*"; [ "$2" = pytest ]',
    }
    (tmp_path / "bin").mkdir()
    for name, script in scripts.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    (tmp_path / ".libraries").touch()
    environment = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    command = ["make", "test-gpu", f"CUDA_VENV={tmp_path}", "PYTHON=false"]
    made = subprocess.run(command, cwd=manual.ROOT, env=environment, capture_output=True, text=True)

    alone, tests = "jaxpipe.selftest", "pytest -m gpu tests/test_gpu.py"
    want = {0: [], 1: [alone, f"{alone} --local 8", tests], 8: [alone, tests]}
    assert re.findall(r"^ran -m (.*)", made.stdout, re.MULTILINE) == want[gpus]
    assert made.returncode and ("needs an NVIDIA GPU" in made.stderr) == (not gpus)
