"""The control that decides how many rounds a benchmark takes."""

import math

import numpy as np
import pytest

from benchmarks import timing
from benchmarks.timing import Control, alternate, median_interval


def test_the_interval_is_the_sign_tests():
    assert median_interval(np.arange(1.0, 101), 0.025) == (40, 61)
    assert median_interval(np.arange(1.0, 7), 0.025) == (1, 6)
    assert median_interval(np.ones(5), 0.025) == (-math.inf, math.inf)


@pytest.mark.parametrize(
    ("ratio", "rounds", "verdict"),
    [
        (lambda n: 1.01, 9, "The two agreed"),
        (lambda n: 1.2 if n == 4 else 1.0, 18, "The two agreed"),
        (lambda n: 1.05, 50, "NEVER AGREED"),
        (lambda n: (0.9, 1.1)[n % 2], 50, "NEVER AGREED"),
    ],
    ids=["steady", "one outlier", "biased", "noisy around 1"],
)
def test_rounds_go_on_until_the_copies_agree(monkeypatch, ratio, rounds, verdict):
    first, second = [], []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: sum(first + second))
    runs = {"a": lambda: first.append(1.0), "b": lambda: second.append(ratio(len(second)))}
    control = Control("a", "b", 9, 50)
    seconds = alternate(runs, 9, control)
    assert len(seconds["a"]) == rounds
    assert f"{verdict} within 3% in {rounds} rounds" in control.notes(seconds)[-1]


def test_copies_that_differ_seldom_agree_at_any_check():
    control = Control("a", "b", 9, 144)
    runs = np.random.default_rng(0).normal(1.031, 0.02, (500, 144))
    agreed = [
        any(control.agrees({"a": np.ones(n), "b": times[:n]}) for n in control.checks)
        for times in runs
    ]
    assert np.mean(agreed) <= timing.RISK
