"""Checks of steps that other libraries' users have written."""

import re
from unittest import mock

import jax
import manual
from helpers import assert_close

import jaxpipe as jp

PAGE = "docs/porting.md"


def assert_pipelined(plan, layers):
    """One loop runs the `layers`, a regex on weights' paths, each on one rank and none moving."""
    [loop] = plan.loops
    assert loop.schedule is not None and loop.microbatches > 1

    def held(rank):
        chunks = [chunk for chunk in rank.chunks if not chunk.spans]
        single = [(path, None) for chunk in chunks for path in chunk.weights]
        stacked = [(path, i) for chunk in chunks for path, own in chunk.layers.items() for i in own]
        return {(path, i) for path, i in single + stacked if re.search(layers, path)}

    each = [held(rank) for rank in plan.ranks]
    assert len(each) > 1 and all(each), each
    assert sum(map(len, each)) == len(set.union(*each)), each
    moved = [path for move in plan.moved for path in move.weights if re.search(layers, path)]
    assert not moved


def run_section(title, layers):
    """Runs a section of the porting page, and returns its variables.

    The step's results must be `jax.jit`'s in every call, and its plan must pipeline the `layers`.
    """
    call, plain, plans = jp.Step.__call__, {}, []

    def compared(step, *args):
        if step not in plain:
            plain[step] = jax.jit(step.__wrapped__)
            plans.append(step.plan(*args))
        want = plain[step](*jp.gather(args))
        got = call(step, *args)
        for a, b in zip(got, want, strict=True):
            assert_close(a, b)
        return got

    with mock.patch.object(jp.Step, "__call__", compared):
        variables = manual.run(PAGE, title)
    [plan] = plans
    assert_pipelined(plan, layers)
    return variables
