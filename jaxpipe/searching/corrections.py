"""How far an estimate is from the plan, learnt from the settings that have been planned.

This is a Gaussian process: settings that differ in few choices are taken to err alike. See
Rasmussen and Williams, "Gaussian Processes for Machine Learning", 2006, chapter 2.
"""

import numpy as np

_REACH = 5.0
"""Errors are 1/e as alike between settings that are this far apart, by the sum of differences."""

_NOISE = 0.01
"""The variance that no other setting shares, relative to that which near ones do."""

_LEAST_DEVIATION = 0.025
"""However alike the errors have been, one choice can still change the cut or the schedule."""


class Corrections:
    """An error for each row of `features`. Until one is known, all are 0 ± `spread`."""

    def __init__(self, features: np.ndarray, spread: float) -> None:
        self._features, self._spread = features, spread
        self._mean, self._variance = np.zeros(len(features)), np.full(len(features), 2 + _NOISE)
        self._factors: list[np.ndarray] = []  # The columns of a Cholesky factor, for all rows.
        self._surprise = 0.0

    def observe(self, row: int, error: float) -> None:
        distances = np.abs(self._features - self._features[row]).sum(1)
        covariance = 1 + np.exp(-distances / _REACH)
        for factor in self._factors:
            covariance -= factor * factor[row]
        deviation = np.sqrt(covariance[row] + _NOISE)
        factor, surprise = covariance / deviation, (error - self._mean[row]) / deviation
        self._factors.append(factor)
        self._mean += surprise * factor
        self._variance -= factor**2
        self._surprise += surprise**2

    def predict(self) -> tuple[np.ndarray, np.ndarray]:
        """Each error's mean and standard deviation. The second grows with the surprises so far."""
        scale = (2 * self._spread**2 + self._surprise) / (2 + len(self._factors))
        return self._mean, np.sqrt(scale * np.maximum(self._variance, 0) + _LEAST_DEVIATION**2)
