"""The passes' tools for control flow, against plain JAX."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxpipe.ir.analysis import taint
from jaxpipe.ir.control import restricted
from jaxpipe.ir.evaluate import evaluate
from jaxpipe.ir.fission import connected
from jaxpipe.ir.jaxprs import from_jaxpr
from jaxpipe.ir.ops import Scan
from jaxpipe.ir.rewrite import ancestors, prune
from jaxpipe.ir.verify import verify


@dataclass(frozen=True, eq=False, kw_only=True)
class Labelled(Scan):
    label: str


def program_of(fn, *args):
    return from_jaxpr(jax.make_jaxpr(fn)(*args), final=True)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_in_two_has_the_same_results_and_class(reverse):
    def fn(w, h, xs):
        def step(h, x):
            new = jnp.tanh(h @ w + x)
            return new, (new - h) @ w * x  # It reads a result, a carry, a constant and a slice.

        return lax.scan(step, h, xs, reverse=reverse)

    rng = np.random.default_rng(0)
    args = [rng.normal(size=shape).astype("float32") for shape in [(3, 3), (3,), (5, 3)]]
    program = program_of(fn, *args)
    [scan] = (op.specialized(Labelled, label="kept") for op in program.find(Scan))
    early = ancestors(scan.body.ops, scan.body.outputs[:1])
    late = [op for op in scan.body.ops if op not in early]

    first, second = connected(
        restricted(scan, [early], [True] * 3, [True, False]),
        restricted(scan, [late], [False] * 3, [False, True]),
    )
    split = prune(program.with_ops([first, second]))
    verify(split)
    assert [op.label for op in split.ops] == ["kept", "kept"]
    assert len(first.outputs) == 3  # Only the old and the new carry have to be stacked.
    for got, wanted in zip(evaluate(split, *args), fn(*args), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6)


def test_a_fact_reaches_a_carry_that_is_several_steps_away():
    def fn(a, b, c, d):
        return lax.scan(lambda x, _: ((-x[0], x[0], x[1], -x[3]), None), (a, b, c, d), length=4)[0]

    program = program_of(fn, *jnp.ones(4))
    found = taint(program, [True, False, False, False], lambda op, reads, guarded: reads)
    assert found == [bool(np.isnan(x)) for x in fn(jnp.nan, 1.0, 1.0, 1.0)]
