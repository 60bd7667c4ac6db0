"""One question's temperature and threshold, from the model's probabilities and the right answers."""

import math
from typing import NamedTuple

import numpy as np

from ...engine.calibration import QuestionFit

CONFIDENCE = 0.95
MIN_ROWS = 50
FOLDS = 5
_TEMPERATURES = (0.05, 100.0)
_CANDIDATES = 40
_TEMPERATURE_SHARE = 3  # with an error bound, one row in so many is for the temperature


class Labelled(NamedTuple):
    probabilities: np.ndarray  # [rows, options]
    labels: np.ndarray  # [rows]

    def of(self, rows: np.ndarray) -> "Labelled":
        return Labelled(self.probabilities[rows], self.labels[rows])

    @property
    def is_right(self) -> np.ndarray:
        return self.probabilities.argmax(axis=1) == self.labels


def rows_needed(max_error: float | None) -> int:
    """With fewer, even a model that is always right could not be shown to keep the bound."""
    if max_error is None:
        return MIN_ROWS
    for_bound = math.ceil(math.log(1 - CONFIDENCE) / math.log(1 - max_error))
    for_fit = math.ceil(for_bound * _TEMPERATURE_SHARE / (_TEMPERATURE_SHARE - 1))
    return max(MIN_ROWS, math.ceil(for_fit * FOLDS / (FOLDS - 1)))


def fit(rows: Labelled, max_error: float | None) -> QuestionFit:
    """The bound holds only if the rows that test it had no say in the temperature or in the thresholds tried."""
    if max_error is None:
        return QuestionFit(fit_temperature(rows))
    is_first = _groups(len(rows.labels), _TEMPERATURE_SHARE) == 0
    first, rest = rows.of(is_first), rows.of(~is_first)
    tempered = QuestionFit(fit_temperature(first))
    first_top, rest_top = (tempered.apply(each.probabilities).max(axis=1) for each in (first, rest))
    threshold = None
    # Each test has the whole 5%, since the sequence is fixed beforehand and ends at its first failure.
    for candidate in _thresholds_to_try(first_top, first.is_right, max_error):
        is_right = rest.is_right[rest_top >= candidate]
        if binomial_cdf(int((~is_right).sum()), len(is_right), max_error) > 1 - CONFIDENCE:
            break
        threshold = candidate
    return QuestionFit(tempered.temperature, threshold)


def cross_validate(rows: Labelled, max_error: float | None) -> tuple[np.ndarray, np.ndarray]:
    """Each row's calibrated probabilities and whether it is answered, from a fit to the other folds."""
    calibrated, is_answered = np.empty_like(rows.probabilities), np.empty(len(rows.labels), bool)
    folds = _groups(len(rows.labels), FOLDS)
    for fold in range(FOLDS):
        held = folds == fold
        fitted = fit(rows.of(~held), max_error)
        calibrated[held] = fitted.apply(rows.probabilities[held])
        is_answered[held] = fitted.answers(calibrated[held])
    return calibrated, is_answered


def fit_temperature(rows: Labelled) -> float:
    """The most likely one, by bisection: the loss is convex in its inverse.

    As in Platt's scaling the labels are smoothed by one row's worth, so that rows that are all right fit no certainty.
    """
    count, options = rows.probabilities.shape
    targets = (count * np.eye(options)[rows.labels] + 2 / options) / (count + 2)
    logs = np.log(np.maximum(rows.probabilities, 1e-300))
    low, high = _TEMPERATURES
    for _ in range(24):
        middle = math.sqrt(low * high)
        is_overconfident = ((QuestionFit(middle).apply(rows.probabilities) - targets) * logs).sum() > 0
        low, high = (middle, high) if is_overconfident else (low, middle)
    return round(middle, 4)


def binomial_cdf(at_most: int, trials: int, chance: float) -> float:
    counts = np.arange(at_most + 1)
    log_ways = np.concatenate([[0], np.cumsum(np.log((trials - counts[:-1]) / counts[1:]))])
    return float(np.exp(log_ways + counts * math.log(chance) + (trials - counts) * math.log1p(-chance)).sum())


def _thresholds_to_try(top: np.ndarray, is_right: np.ndarray, max_error: float) -> list[float]:
    """Falling to 0, from the one that seems likeliest to pass: one higher still would have too few rows to prove it."""
    quantiles = np.quantile(top, np.arange(1, _CANDIDATES) / _CANDIDATES, method="lower")
    candidates = sorted({0.0, *quantiles.tolist()}, reverse=True)
    errors = 1 - (top + is_right) / 2  # the labels alone are noisy, and the probabilities alone may be wrong

    def promise(candidate: float) -> float:
        own = errors[top >= candidate]
        return (max_error - own.mean()) * math.sqrt(len(own))

    return candidates[candidates.index(max(candidates, key=promise)) :]


def _groups(count: int, groups: int) -> np.ndarray:
    """At random, since a table may be sorted by its label or its date."""
    return np.random.default_rng([count, groups]).permutation(count) % groups
