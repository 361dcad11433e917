"""Jobs of 2 and 4 real processes. The checks that each process makes are in `jobs.py`."""

import os
import re
import signal
import subprocess
import sys

import jobs
import pytest
from helpers import assert_close
from launcher import HERE, TIME_LIMIT, cpu_variables, launch

import jaxpipe as jp

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(2 * TIME_LIMIT + 60),
    pytest.mark.xdist_group("multihost"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("multihost")


@pytest.fixture(scope="module")
def four(folder):
    return launch("four", folder, processes=4, devices=1)


@pytest.fixture(scope="module")
def two(folder, four):
    """These resume what the four saved."""
    return launch("two", folder, processes=2, devices=2, first_seed=5)


@pytest.fixture(scope="module")
def killed(folder):
    return launch("killed", folder, processes=2, devices=1)


@pytest.fixture(scope="module")
def resumed(folder, killed):
    return launch("resumed", folder, processes=2, devices=1, first_seed=3)


@pytest.mark.parametrize(
    "check", ["pipe_across_hosts", "data_across", "spanning_or_not", "own_rows"]
)
def test_four_processes(four, check):
    assert all(process[check] for process in four)


@pytest.mark.parametrize(
    "check",
    [
        "pipe_across_hosts",
        "data_across",
        "spanning_or_not",
        "moves",
        "disagreements",
        "unequal_replicas",
        "nan_on_one_rank",
        "damage",
        "flipped_bit",
    ],
)
def test_two_processes(two, check):
    assert all(process[check] for process in two)


def test_the_program_is_the_same_under_six_hash_seeds(four, two):
    assert len({process["digest"] for process in four + two}) == 1
    assert [process.code for process in four + two] == [0] * 6


def test_one_process_resumes_what_four_saved(folder, four):
    step = jobs.decorate(jp.make_mesh(pipe=1))
    state = jp.restore(folder / "saved_on_4", jobs.abstract_state(step))
    assert_close(step(*state, jobs.batch(2), 1.0), jobs.on_one_device(3))


def test_a_run_killed_during_a_save_resumes_bit_for_bit(killed, resumed):
    assert killed[1].code == -signal.SIGKILL, killed[1].log
    assert len(killed[0]["losses"]) == 4
    assert [process["losses"] for process in resumed] == [killed[0]["losses"]] * 2
    assert resumed[1]["saved"] == {"step": 6}


def test_a_restart_hits_the_compilation_cache(killed, resumed):
    """JAX gives each CPU process its own cache key, and writes only the first one's entry."""
    assert not killed[0]["cache_hit"]
    assert resumed[0]["cache_hit"]


def test_when_one_process_dies_the_other_fails_in_bounded_time(killed, resumed):
    """One dies during a save. The other is the coordinator, and dies between steps."""
    for dead, survivor in [killed[::-1], resumed]:
        assert dead.code == -signal.SIGKILL, dead.log
        assert survivor.code != 0
        assert survivor.ended - dead.ended < 2 * jobs.HEARTBEAT_SECONDS + 10


def test_the_manuals_pages_run_in_two_processes(folder):
    first, second = launch("pages", folder, processes=2, devices=2)
    assert first["loss"] == second["loss"] > 0
    assert first["kept"] == second["kept"] == [4, 6]


def test_the_selftest_starts_two_processes_and_passes_with_the_gpus_form():
    only = "--only=halos|checkpoint|zb_eager|beside the jobs|each job|in halves"
    command = [sys.executable, HERE / "as_on_gpus.py", "jaxpipe.selftest", "--local=2", only]
    environment = os.environ | cpu_variables(devices=2)
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=TIME_LIMIT
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.findall(r"Processes: +(\d+)", done.stdout) == ["2"]
    assert "\n6 passed, in" in done.stdout and done.stdout.count("guards_as_on_gpus") == 2


def test_the_selftest_fails_everywhere_on_a_number_that_only_one_process_finds_wrong(folder):
    first, second = launch("wrong_on_the_last", folder, processes=2, devices=1)
    assert first["status"] == second["status"] == 1
    assert re.search(
        r"^gpipe.* FAILED .* step 1's params\['embed'\] is off by", first.log, re.MULTILINE
    )
