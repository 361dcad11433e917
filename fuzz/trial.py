"""Running one case for two steps, and judging it."""

import hashlib
import math
import os
import time
import traceback
import warnings
from dataclasses import replace
from typing import Any

import jax
import numpy as np

import jaxpipe as jp
from fuzz import data, subject
from fuzz.case import Case
from fuzz.compare import Mismatch, compare, tolerance
from fuzz.reference import make_reference
from fuzz.verdicts import Outcome


def judge(case: Case) -> Outcome:
    outcome, start = (
        Outcome(case.seed, "ok", jaxpipe=os.path.dirname(jp.__file__)),
        time.process_time(),
    )
    try:
        with warnings.catch_warnings(action="ignore", category=jp.JaxpipeWarning):
            _run(case, outcome)
    except Mismatch as mismatch:
        outcome.verdict, outcome.detail = "mismatch", str(mismatch)
    except Exception as error:
        # A step that has been lowered has been accepted, and must also take its own results.
        if outcome.program is None and is_refusal(error) and may_refuse(case, error):
            outcome.verdict, outcome.detail = "refused", str(error)
        else:
            outcome.verdict, outcome.detail = "error", traceback.format_exc()
    outcome.cpu_seconds = round(time.process_time() - start, 2)
    return outcome


def is_refusal(error: Exception) -> bool:
    internal = type(error).__name__ == "BrokenProgram" or "bug in jaxpipe" in str(error)
    return isinstance(error, jp.JaxpipeError) and not internal


def may_refuse(case: Case, refusal: Exception) -> bool:
    """A plain step may be refused for rows that interact, or if its other form is refused too."""
    if not case.plain:
        return True
    if "jp.value_and_grad" in str(refusal):
        return case.model.mixes_rows
    other = replace(case, plain=None)
    params, frozen = data.weights(other)
    state = jax.eval_shape(subject.make_optimizer(other).init, params)
    try:
        with warnings.catch_warnings(action="ignore", category=jp.JaxpipeWarning):
            subject.make_train_step(other).lower(params, state, frozen, *data.inputs(other, 0))
    except Exception as error:
        return is_refusal(error)
    return False


def _run(case: Case, outcome: Outcome) -> None:
    """The reference starts each step from the decorated step's state, so rounding can't pile up."""
    train, reference = subject.make_train_step(case), make_reference(case)
    params, frozen = data.weights(case)
    on_host = _fetch((params, jax.jit(subject.make_optimizer(case).init)(params)))
    state, held = _feed(case, train, _fetch(on_host), frozen)
    text = train.lower(*state, held, *data.inputs(case, 0)).as_text()
    outcome.program = hashlib.sha256(text.encode()).hexdigest()
    _check_plan(train.plan(*state, held, *data.inputs(case, 0)))

    for step in range(2):
        batch, key, spike = data.inputs(case, step)
        got = {}
        if step and case.evaluation == "own_step":
            got["evaluation"] = subject.make_evaluation_step(case)(state[0], held, batch, key)
        with subject.surroundings(case):
            *state, results = train(*state, held, batch, key, spike)
        got = results | got | {"params": state[0]} | subject.plain_state(case, state[1])
        if case.state_in_host:
            kinds = {leaf.sharding.memory_kind for leaf in jax.tree.leaves(state[1])}
            assert kinds <= {"pinned_host"}, kinds

        rounded = None if case.dtype == "float32" else _fetch(got["grads"])
        before = on_host[0], subject.plain_state(case, on_host[1])
        want = reference(*before, frozen, batch, key, spike, rounded)
        if "evaluation" in got:
            got["evaluation loss"], got["evaluation aux"] = got.pop("evaluation")
        for name, tree in got.items():
            right, allowed = want[name.removeprefix("evaluation ")], tolerance(case, name)
            share = compare(f"Step {step + 1}: {name}", tree, right, allowed)
            outcome.error_share = max(outcome.error_share, round(share, 3))
        on_host = _fetch(state)


def _check_plan(plan: jp.Plan) -> None:
    """It prints, and its figures agree with each other."""
    assert str(plan)
    if plan.hardware:
        assert min(plan.time.values()) >= 0 and 0 <= plan.mfu <= 1
        assert math.isclose(sum(plan.time.values()), plan.seconds)


def _feed(case: Case, train: Any, state: Any, frozen: Any) -> tuple[Any, Any]:
    """The weights with the optimizer's state, and the frozen weights, for the first step."""
    rest = frozen, *data.inputs(case, 0)
    if case.feed == "device":
        return jax.device_put((state, frozen))
    if case.feed == "place":
        placed = train.place(*state, *rest)
        return placed[:2], placed[2]
    if case.feed == "init":
        return train.init(lambda: state, *rest), frozen
    return state, frozen


def _fetch(tree: Any) -> Any:
    """Copies, which outlive a donation."""
    return jax.tree.map(lambda x: np.asarray(x).copy(), tree)
