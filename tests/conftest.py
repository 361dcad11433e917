"""Eight devices for every test: the accelerators if there are that many, else virtual CPUs."""

import os

# The tests' programs are tiny, so compiling them is all of their time.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import jax

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_matmul_precision", "highest")

# Their libraries need an environment of their own, which `make test-porting` sets up.
collect_ignore = ["porting"]
