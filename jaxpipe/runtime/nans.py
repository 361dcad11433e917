"""`jax_debug_nans` and `jax_debug_infs` for a step: finding the user's line that made the value.

A compiled program can't say where that was. So, as `jax.jit` does, the step is run again op by op.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpipe.errors import located
from jaxpipe.frontend.meshes import under_mesh
from jaxpipe.frontend.tracing import Leaf
from jaxpipe.ir.evaluate import evaluate
from jaxpipe.ir.layout import Layout
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import Cond, Constant, Iteration
from jaxpipe.ir.program import Op, Program, Role
from jaxpipe.passes.compilation import Compilation
from jaxpipe.runtime import hosts, shards, transfer
from jaxpipe.trees import named_leaves

_LARGEST_RERUN = 2**30
"""Bytes. A step with larger arguments is not run again, since one device has to hold all of it."""

_EAGER = Loop, Iteration, Cond
"""The ops whose bodies run on real arrays under `disable_jit`. The others trace theirs."""


def run_checked(
    run: Callable[[], list[Any]], compilation: Compilation, leaves: Sequence[Any]
) -> list[Any]:
    """The results of `run`, which runs a step on `leaves`. On a NaN, all processes raise."""
    tests: dict[str, Any] = {"a NaN": np.isnan} if jax.debug_nans.value else {}
    if jax.debug_infs.value:
        tests["an infinity"] = np.isinf
    # JAX's own check raises a private exception, and only in the processes that hold the value.
    with jax.debug_nans(False), jax.debug_infs(False), under_mesh(None):
        results = run()
        checks = list(itertools.product(range(len(results)), tests))
        here = [_holds(tests[kind], results[i]) for i, kind in checks]
        spans_hosts = hosts.spans_all(compilation.target.sharding(Layout.replicated(0)))
        anywhere = hosts.total(np.array(here, "int32")) if spans_hosts and checks else here
        if not any(anywhere):
            return results
        position, kind = checks[np.flatnonzero(anywhere)[0]]
        is_small = sum(x.nbytes for x in compilation.traced.program.inputs) <= _LARGEST_RERUN
        source = _find_source(compilation, leaves, position, tests[kind]) if is_small else None

    name, _ = named_leaves("result", compilation.traced.result_tree.unflatten(results))[position]
    what = f"{compilation.name} returns {kind} in {name}."
    if isinstance(source, Leaf):
        raise FloatingPointError(f"{what} It comes from the argument {source.name}.")
    if source:
        gradient = " in the backward pass" if source.tag.role is Role.BACKWARD else ""
        message = f"{what} The op that made it is {source.name}{gradient}."
        raise FloatingPointError(located(message, source.tag.where))
    smaller = f"again with arguments of under {_LARGEST_RERUN >> 30} GiB, or "
    raise FloatingPointError(
        f"{what} To find its line, run {compilation.name} {'' if is_small else smaller}undecorated "
        f"on one device, under jax.disable_jit(): "
        f"{compilation.name}.__wrapped__(*jaxpipe.gather(args))."
    )


def _holds(test: Callable[..., Any], x: Any) -> bool:
    """Whether `test` is true of an entry of `x` that this process has."""
    if not jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact):
        return False
    parts = shards.by_device(x).values() if isinstance(x, jax.Array) else [x]
    return any(test(np.asarray(part)).any() for part in parts)


def _find_source(
    compilation: Compilation, leaves: Sequence[Any], position: int, test: Callable[..., Any]
) -> Op | Leaf | None:
    """Where the invalid entries of the result at `position` come from, by an eager run."""
    program = compilation.history["differentiate"]
    args = jax.tree.map(jnp.asarray, transfer.gather(list(leaves)))
    sources = _Sources(test)
    for x, leaf in zip(args, compilation.traced.leaves, strict=True):
        sources.note([x], leaf)
    try:
        with jax.disable_jit():
            result = evaluate(_with_probes(program, sources), *args)[position]
    except Exception:  # Some ops run only on a mesh. The NaN is still what the user must hear of.
        return None
    return sources.of(result) if _holds(test, result) else None


@dataclass
class _Sources:
    """Where each invalid array comes from. So a NaN that a `where` masks is never blamed.

    Attributes:
      known: Each such array, by its `id`, with its source.
      latest: The source of the last one. It stands for what control flow slices or accumulates.
    """

    test: Callable[..., Any]
    known: dict[int, tuple[Any, Op | Leaf]] = field(default_factory=dict)
    latest: Op | Leaf | None = None

    def of(self, x: Any) -> Op | Leaf | None:
        return self.known[id(x)][1] if id(x) in self.known else self.latest

    def note(self, arrays: Sequence[Any], source: Op | Leaf) -> None:
        for x in filter(partial(_holds, self.test), arrays):
            self.known[id(x)] = x, source
            if not (self.latest and isinstance(source, Constant)):
                self.latest = source


@dataclass(frozen=True, eq=False, kw_only=True)
class _Probe(Op):
    """Reads the operands and then the results of `watched`, and notes the results' source."""

    name: str = "probe"
    watched: Op
    sources: _Sources

    def run(self, *args: Any) -> Sequence[Any]:
        count, sources = len(self.watched.inputs), self.sources
        inherited = [sources.of(x) for x in args[:count] if _holds(sources.test, x)]
        if isinstance(self.watched, _EAGER):
            inherited.append(sources.latest)
        # A literal NaN, such as `jnp.var` has for an empty array, is the least likely source.
        likely = sorted(filter(None, inherited), key=lambda source: isinstance(source, Constant))
        sources.note(args[count:], likely[0] if likely else self.watched)
        return []


def _with_probes(program: Program, sources: _Sources) -> Program:
    ops: list[Op] = []
    for op in program.ops:
        if isinstance(op, _EAGER):
            op = replace(op, bodies=tuple(_with_probes(body, sources) for body in op.bodies))
        ops += op, _Probe(op.inputs + op.outputs, (), watched=op, sources=sources)
    return program.with_ops(ops)
