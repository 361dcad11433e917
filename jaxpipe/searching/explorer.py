"""Choosing the next setting to plan, and when to stop.

Say that the best plan so far takes 1.00 s. A setting is estimated at 1.02 s, and plans of similar
settings have come out 3% below their estimates, give or take 3%. It may well be faster, so it has
an expected gain: about 2% of the step, times its chance to fit. The setting with the most gain for
the work of planning it comes next. This is Bayesian optimization by expected improvement.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from jaxpipe.errors import JaxpipeError
from jaxpipe.report.names import count, duration, size
from jaxpipe.searching.budget import OutOfTime
from jaxpipe.searching.candidates import Tally, described
from jaxpipe.searching.corrections import Corrections
from jaxpipe.searching.estimates import Estimator, chunks_of
from jaxpipe.searching.planner import Planned
from jaxpipe.searching.request import Setting

_ENOUGH = 8
"""If there is time, at least this many candidates are found, to compare the best with."""

_WORTH_A_SECOND = 5e-5
"""A setting is planned if it is expected to save this share of the step for each second of work."""

_UNLIKELY = math.log(0.02)
"""A setting whose chance to fit is below this is planned only if there is time for all."""

_MOST_SETTINGS = 5000
"""If there are more settings than this, only a shortlist of them may be planned."""

_PER_MESH, _PER_SIZE = 20, 200
"""The shortlist has the 20 fastest on each mesh, and the 200 fastest in each band of memory."""

_BANDS = 4
"""The bands of memory between one size and twice that size."""

_HASTE = 4.0
"""In choosing a fast setting that fits, 1% of its time weighs as much as 4% of its chance."""

_LEAST_TRIES = 3
"""Until one fits, this many settings are planned even if the time is up."""

_TINY = 1e-30
"""Keeps the logarithm of nothing finite."""

_MOST_REFUSALS = 20
"""If this many settings are refused before any is planned, the fault is in the step."""

_LOGISTIC = 1.7
"""With this slope, the logistic function is within 0.01 of the normal distribution's."""

_SETUP = 12
"""Any plan takes as long as this many more chunks would add to it."""

_PER_ESTIMATE = 1.5e-5
"""The seconds of work in listing and estimating one setting."""


class Explorer:
    """Plans some of `settings`, each time the one that is expected to gain most.

    Its arrays have a row for each setting on the shortlist, and hold logarithms of the estimates.

    Attributes:
      planned: The plans so far, by their settings' positions.
      refusals: Likewise the errors of the settings that the compiler refused.
    """

    def __init__(self, estimator: Estimator, settings: Sequence[Setting]) -> None:
        self.estimator, space = estimator, estimator.space
        self._planner, self._request = space.planner, space.request
        self._budget = space.planner.budget
        figures = np.array(list(map(estimator.estimate, settings))) + _TINY
        self._budget.spent += _PER_ESTIMATE * len(settings)
        meshes = {each.sizes for each in settings}
        by_mesh = {mesh: self._request.usable(dict(mesh)) for mesh in meshes}
        usable = np.array([by_mesh[each.sizes] for each in settings])
        self._bounds = np.column_stack([figures[:, 2:], usable])
        shortlist = _shortlist(settings, figures[:, 0], figures[:, 1])
        self._settings = [settings[i] for i in shortlist]
        self._seconds, self._memory = np.log(figures[shortlist, :2]).T
        self._listed_bounds, self._usable = self._bounds[shortlist], usable[shortlist]
        self._meshes = _numbered([each.sizes for each in self._settings])
        self._ranks, chunks, features = _described(estimator, self._settings)
        self._effort = 1 + self._ranks * chunks / _SETUP
        self._time_errors, self._memory_errors = (Corrections(features, x) for x in (0.1, 0.15))
        self._refused = Corrections(features, 0.1)  # Its error is 1 for a refusal, and else 0.
        self._work: dict[int, float] = {}
        self.planned: dict[int, Planned] = {}
        self.refusals: dict[int, JaxpipeError] = {}
        self.is_out_of_time = False

    def fitting(self) -> list[Planned]:
        """The plans that fit, the fastest first. Of equals, the smaller and simpler comes first."""
        found = []
        for row, each in sorted(self.planned.items()):
            if each.plan.fits and each.plan.memory.total <= self._usable[row]:
                found.append(each)
        return sorted(found, key=lambda each: (each.seconds, each.plan.memory.total))

    def tally(self) -> Tally:
        ruled_out = int(self._is_ruled_out(self._bounds).sum())
        tried = [*self.planned, *self.refusals]
        ruled_out -= int(self._is_ruled_out(self._listed_bounds)[tried].sum())
        return Tally(
            len(self._bounds),
            len(self.planned),
            list(map(str, self.refusals.values())),
            ruled_out,
            self.is_out_of_time,
        )

    def run(self) -> None:
        """Plans until no setting is worth it, or there is no time for any that is."""
        self._budget.report(f"{count(len(self._bounds), 'setting')} to choose from")
        while self.planned or len(self.refusals) < _MOST_REFUSALS:
            wanted, costs = self._wanted(), self._costs()
            self.is_out_of_time = any(rows.any() for rows, _ in wanted)
            must_go_on = not self.fitting() and len(self.planned) < _LEAST_TRIES
            affordable = (costs <= self._budget.left) | must_go_on
            # To compare a pipeline with none is worth the time that is kept for slow machines.
            is_missing = self._of_missing_kind(self.fitting())
            affordable |= is_missing & (costs <= self._budget.left_of_limit)
            row = None
            for rows, scores in wanted:
                if (row := _best(scores, rows & affordable)) is not None:
                    break
            if row is None or (self._budget.is_too_late_for(costs[row]) and not must_go_on):
                return
            best = self.fitting()[:1]
            try:
                self._try(row, may_give_up=not must_go_on)
            except OutOfTime:
                return
            self._report(is_news=self.fitting()[:1] != best)

    def first_that_fits(self) -> Planned | None:
        """Plans only the few settings that are likeliest to fit, until one does.

        Raises:
          OutOfTime: If the time is up first.
        """
        while len(self._work) < _LEAST_TRIES and not self.fitting():
            chances = self._chances()
            if (row := _best(chances, self._open() & (chances > _UNLIKELY))) is None:
                break
            self._try(row, may_give_up=True)
        return next(iter(self.fitting()), None)

    def _wanted(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The settings that are worth planning, as masks with scores, the most urgent first."""
        is_open, chances, fitting = self._open(), self._chances(), self.fitting()
        may_fit, costs = is_open & (chances > _UNLIKELY), self._costs()
        errors, deviations = self._time_errors.predict()
        expected = self._seconds + errors
        # If there is time for all, no estimate has to be trusted.
        knows_all = bool(self.planned) and len(self._settings) == len(self._bounds)
        all_left = is_open & (knows_all and costs[is_open].sum() <= self._budget.left)
        if not fitting:
            # With each plan that is too large, speed counts for less.
            scores = chances - _HASTE ** (1 - len(self.planned)) * expected
            nearest = self._untried() & (not self.planned)  # The error will need one.
            return [(may_fit, scores), (all_left, chances), (nearest, chances)]

        speeds = chances - _HASTE * expected
        gains = chances + _log_gain(math.log(fitting[0].seconds + _TINY) - expected, deviations)
        is_new = ~np.isin(self._meshes, self._meshes[list(self.planned)])
        are_few = len(fitting) < _ENOUGH
        return [
            (may_fit & self._of_missing_kind(fitting), speeds),
            (may_fit & (np.exp(gains) > _WORTH_A_SECOND * costs), gains - np.log(self._effort)),
            (all_left, speeds),
            (may_fit & is_new & are_few, speeds),  # Runners-up, first on other meshes.
            (may_fit & are_few, speeds),
        ]

    def _of_missing_kind(self, fitting: Sequence[Planned]) -> np.ndarray:
        """Users will ask how a pipeline compares with none. Each kind gets two tries to fit."""
        is_missing = np.zeros(len(self._settings), bool)
        for kind in self._ranks == 1, self._ranks > 1:
            tried = [each for row, each in self.planned.items() if kind[row]]
            if len(tried) < 2 and set(tried).isdisjoint(fitting):
                is_missing |= kind
        return is_missing

    def _costs(self) -> np.ndarray:
        """The work that planning each setting is expected to take.

        Each takes as long as a trial, which depends on the model. The rest grows with the chunks.
        """
        rows, trial = list(self.planned), self.estimator.profile.work
        rest = sum(max(self._work[row] - trial, 0.0) for row in rows)
        for_each = rest / self._effort[rows].sum() if rows else 0.0
        return trial + self._effort * for_each

    def _try(self, row: int, *, may_give_up: bool) -> None:
        before = self._budget.spent
        try:
            planned = self._planner.plan(self._settings[row], may_give_up=may_give_up)
        except JaxpipeError as error:
            self.refusals[row] = error
            self._budget.spent += 0.3 * self.estimator.profile.work  # The pass that didn't end.
        else:
            self.planned[row] = planned
            seconds, memory = np.log(np.array([planned.seconds, planned.plan.memory.total]) + _TINY)
            self._time_errors.observe(row, seconds - self._seconds[row])
            self._memory_errors.observe(row, memory - self._memory[row])
        self._refused.observe(row, float(row in self.refusals))
        self._work[row] = self._budget.spent - before

    def _untried(self) -> np.ndarray:
        return ~np.isin(np.arange(len(self._settings)), [*self.planned, *self.refusals])

    def _open(self) -> np.ndarray:
        return self._untried() & ~self._is_ruled_out(self._listed_bounds)

    def _is_ruled_out(self, bounds: np.ndarray) -> np.ndarray:
        """Runners-up are wanted too, so a setting must be slower than `_ENOUGH` others."""
        least_seconds, least_memory, usable = bounds.T
        fitting = self.fitting()
        slowest = fitting[_ENOUGH - 1].seconds if len(fitting) >= _ENOUGH else math.inf
        return (least_seconds > slowest) | (least_memory > usable)

    def _chances(self) -> np.ndarray:
        """The logarithm of each setting's chance to be accepted, and to fit."""
        error, deviation = self._memory_errors.predict()
        margin = (np.log(self._usable + _TINY) - self._memory - error) / deviation
        accepted = np.clip(1 - self._refused.predict()[0], 0.01, 1)
        return np.log(accepted) - np.logaddexp(0, -_LOGISTIC * margin)

    def _report(self, is_news: bool) -> None:
        if best := self.fitting()[:1]:
            state = f"the best takes {duration(best[0].seconds)}: {described(best[0].candidate)}"
        else:
            least = min((x.plan.memory.total for x in self.planned.values()), default=0)
            state = f"none fits yet, the smallest takes {size(least)}"
        self._budget.report(f"planned {len(self.planned)}, {state}", is_news=is_news)


def _log_gain(lead: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    """The logarithm of the expected saving, where the expected `lead` may also be negative."""
    scale = deviation / _LOGISTIC
    return np.log(scale * np.logaddexp(0, lead / scale) + _TINY)


def _best(scores: np.ndarray, allowed: np.ndarray) -> int | None:
    """The first allowed row with the highest score. Rounding hides how machines differ in it."""
    return int(np.where(allowed, scores.round(6), -np.inf).argmax()) if allowed.any() else None


def _numbered(labels: Sequence[Hashable]) -> np.ndarray:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(label, len(numbers)) for label in labels], int)


def _described(
    estimator: Estimator, settings: Sequence[Setting]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each setting's ranks, its chunks on each, and its features.

    The differences between two rows of features add up to about 1 for each choice that differs.
    """
    space, numbers, labels = estimator.space, [], []
    for each in settings:
        sizes = dict(each.sizes)
        ranks = sizes.get(space.request.pipe_axis, 1)
        chunks = chunks_of(each.schedule, ranks, each.chunks)
        numbers.append([ranks, chunks, space.local_rows(sizes, each.microbatches), *sizes.values()])
        shape = ranks > 1, each.microbatches is None, estimator.moves_layers(each), each.schedule
        savings = each.remat, bool(each.zero_axis), bool(each.fsdp_axis), each.fsdp_gather
        labels.append((*shape, each.span, *savings))
    table, columns = np.array(numbers), map(_numbered, zip(*labels, strict=True))
    one_hot = [column == label for column in columns for label in range(column.max() + 1)]
    return table[:, 0], table[:, 1], 0.5 * np.column_stack([np.log2(table[:, 1:]), *one_hot])


def _shortlist(settings: Sequence[Setting], seconds: np.ndarray, memory: np.ndarray) -> list[int]:
    """The positions of the settings that are worth a look, whatever the memory really is."""
    if len(settings) <= _MOST_SETTINGS:
        return list(range(len(settings)))
    kept, in_band, on_mesh = [], Counter[float](), Counter[Hashable]()
    bands = np.floor(_BANDS * np.log2(memory)).tolist()
    for i in np.argsort(seconds, kind="stable").tolist():
        in_band[bands[i]] += 1
        on_mesh[settings[i].sizes] += 1
        if in_band[bands[i]] <= _PER_SIZE or on_mesh[settings[i].sizes] <= _PER_MESH:
            kept.append(i)
    return sorted(kept)
