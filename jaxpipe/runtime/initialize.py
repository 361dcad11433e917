"""Building state where it will live, so that no device ever holds all of it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax.sharding import NamedSharding

from jaxpipe.ir import compat
from jaxpipe.ir.evaluate import evaluate
from jaxpipe.ir.memories import HOST_KIND, in_host
from jaxpipe.ir.ops import Constant
from jaxpipe.ir.program import Program
from jaxpipe.ir.rewrite import prune
from jaxpipe.runtime import caching, transfer


def result_types(program: Program) -> list[jax.ShapeDtypeStruct]:
    """The types of the results of `program`. Only a sharding can say that one is in host memory."""
    found = in_host(program)
    host = compat.on_one_device(jax.local_devices()[0], HOST_KIND) if found else None
    return [v.struct.update(sharding=host) if v in found else v.struct for v in program.outputs]


def initialize(program: Program, shardings: Sequence[NamedSharding]) -> list[jax.Array]:
    """The results of `program`, which has no inputs. Each rank computes only its own."""
    leaves: dict[int, jax.Array] = {}
    by_mesh = defaultdict(list)
    for i, (value, sharding) in enumerate(zip(program.outputs, shardings, strict=True)):
        op = program.producers[value]
        if isinstance(op, Constant) and value.ndim:  # Loaded, not computed: it needs no compiling.
            [leaves[i]] = transfer.put([op.value], [sharding])
        else:
            by_mesh[sharding.mesh].append(i)
    for numbers in by_mesh.values():
        part = prune(replace(program, outputs=tuple(program.outputs[i] for i in numbers)))
        leaves.update(zip(numbers, _run(part, [shardings[i] for i in numbers]), strict=True))
    return [leaves[i] for i in range(len(shardings))]


def _run(program: Program, shardings: Sequence[NamedSharding]) -> list[Any]:
    with caching.only_if_safe(shardings) as options:
        run = partial(evaluate, program)
        return jax.jit(run, out_shardings=list(shardings), compiler_options=options)()
