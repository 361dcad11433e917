"""Find the fastest way to train Llama 3 8B on 64 chips, or 70B on 1,024, without any."""

import argparse
import sys
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P
from plan_llama import CONTEXT, SPECS, abstract_params, loss_fn

import jaxpipe as jp


class Job(NamedTuple):
    shape: dict
    devices: int
    rows: int


JOBS = {
    "8b": Job({"layers": 32, "width": 4096, "mlp": 14336}, devices=64, rows=256),
    "70b": Job({"layers": 80, "width": 8192, "mlp": 28672}, devices=1024, rows=1024),
}
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1.5e-4))


def train_step(params, opt_state, tokens):
    loss, grads = jax.value_and_grad(loss_fn)(params, tokens)
    updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, loss


def arguments(job):
    params = abstract_params(**job.shape)
    tokens = jax.ShapeDtypeStruct((job.rows, CONTEXT + 1), jnp.int32)
    return params, jax.eval_shape(OPTIMIZER.init, params), tokens


def search(job, hardware, **options):
    options |= {"in_specs": (SPECS, None, P("data")), "donate_argnums": (0, 1)}
    return jp.search(train_step, *arguments(job), hardware=hardware, devices=job.devices, **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=JOBS, default="8b", help="default: %(default)s")
    parser.add_argument("--hardware", default="h100", help="a chip's name (default: %(default)s)")
    parser.add_argument("--devices", type=int, help="default: 64 for 8b, and 1,024 for 70b")
    parser.add_argument("--time-limit", type=float, default=55, help="default: %(default)s s")
    flags = parser.parse_args()
    job, start = JOBS[flags.model], time.perf_counter()
    job = job if flags.devices is None else job._replace(devices=flags.devices)
    try:
        print(search(job, flags.hardware, time_limit=flags.time_limit))
    except jp.JaxpipeError as error:
        sys.exit(str(error))
    print(f"\nThat took {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()
