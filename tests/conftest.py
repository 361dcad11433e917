"""Eight devices for every test: the accelerators if there are that many, else virtual CPUs."""

import os
from collections import defaultdict
from contextlib import ExitStack

# The tests' programs are tiny, so compiling them is all of their time.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import jax
import pytest

from fuzz.forms import programs_as_on

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_matmul_precision", "highest")

# Their libraries need an environment of their own, which `make test-porting` sets up.
collect_ignore = ["porting"]
# It takes minutes and gigabytes, so only `make test-finetuning` runs it.
collect_ignore += ["multihost/test_finetuning.py"]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")


@pytest.fixture
def emit_for():
    """Makes steps use another platform's form of the loop: its guards, buffers and hand-offs."""
    with ExitStack() as forms:
        yield lambda name: forms.enter_context(programs_as_on(name, jax.default_backend()))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test that is marked `quick_cases(n)`, all but n evenly spaced cases are slow."""
    tests = defaultdict(list)
    for item in items:
        if (mark := item.get_closest_marker("quick_cases")) and not item.get_closest_marker("slow"):
            tests[item.function, *mark.args].append(item)
    for (_, count), cases in tests.items():
        quick = {(2 * i + 1) * len(cases) // (2 * count) for i in range(count)}
        for case in (case for i, case in enumerate(cases) if i not in quick):
            case.add_marker(pytest.mark.slow)
