"""The share of a leak that would go if a candidate a were a concept.

The leak's *score* is s = log p(y | c, representation) - log p(y | c), for the true concepts c, and

    closes = 1 - I(y; s | c, a) / I(y; s | c).

Each information is the gain in log likelihood from adding s, with one fitted weight, to a model of
the label. The model that reads a also holds the part of the leak which c and a predict. So s can
gain only by the rest, and a poor fit of the label to a does not pass for a leak that stays open.

Once a is known, the model's noisy view of a is mere noise in s, and would hide what stays open. So
a linear fit of the label to the representation's main *axes*, given a, is added together with s.

Whatever predicts the label closes a leak, whether the model can see it or not.
"""

from typing import NamedTuple

import numpy as np
import scipy  # its parts are slow to import, and load when they are first used

from cbmlib.measures.candidates import Leak, design_of, totals_by
from cbmlib.measures.folds import FOLDS
from cbmlib.measures.sample import Estimate

MAX_STEPS = 20  # of Newton's method
DAMPING = 0.1  # of its steps
CONVERGED = 0.01  # nats over all rows, that a further step would gain


class Closing(NamedTuple):
    """The `share` of the leak that a candidate closes, and its `overlap` with the leak.

    The overlap is the share of the variance of p(y | c, representation) - p(y | c) that the
    candidate predicts. A column that only goes with the label may close a whole leak, but cannot
    predict more of it than the label does. What the leak passes through can.
    """

    share: Estimate
    overlap: float


class Closer:
    """The measure on the rows of one `leak`, for any number of candidates."""

    def __init__(self, leak: Leak, axes: np.ndarray) -> None:
        self.leak = leak
        self.axes = axes / (axes.std(0) + 1e-9)
        self.score = leak.with_leak - leak.without
        self.change = np.exp(leak.with_leak) - np.exp(leak.without)
        from_axes = _cross_fitted(leak.errors, self.axes, leak.folds)
        self.gains = _gains(leak, added=[self.score, from_axes], known=[])

    def closing(self, columns: np.ndarray) -> Closing:
        """Measure a candidate, which is given as `columns` (rows, any)."""
        leak = self.leak
        design = design_of(columns, leak.terms)
        fitted = _cross_fitted(np.hstack([leak.errors, self.change]), design, leak.folds)
        fitted_errors, fitted_change = np.hsplit(fitted, 2)
        with_axes = _cross_fitted(leak.errors, np.hstack([design, self.axes]), leak.folds)
        left_open = _gains(
            leak, added=[self.score, with_axes], known=[fitted_errors, fitted_change]
        )
        missed = np.square(self.change - fitted_change).sum()
        overlap = 1 - missed / (np.square(self.change).sum() + 1e-12)
        return Closing(_share_gone(self.gains, left_open, leak.units), float(overlap))


def closed_by_part(leak: Leak, part: np.ndarray, gains: np.ndarray) -> Estimate:
    """Return the share of a leak that a `part` (rows, any) of the representation itself closes.

    By the chain rule that is I(y; part | c) over the leak, whose `gains` (rows,) are in nats.
    """
    fitted_errors = _cross_fitted(leak.errors, design_of(part, leak.terms), leak.folds)
    return _share_gone(gains, gains - _gains(leak, added=[fitted_errors], known=[]), leak.units)


def _cross_fitted(targets: np.ndarray, design: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Predict each fold's `targets` by a ridge regression on the other folds' rows."""
    tests = [np.flatnonzero(folds == fold) for fold in range(FOLDS)]
    blocks = [design[test] for test in tests]
    grams = np.stack([block.T @ block for block in blocks])
    moments = np.stack([design[test].T @ targets[test] for test in tests])
    ridge = np.eye(design.shape[1])
    slopes = np.linalg.solve(grams.sum(0) - grams + ridge, moments.sum(0) - moments)
    fitted = np.empty_like(targets)
    for test, block, fold_slopes in zip(tests, blocks, slopes, strict=True):
        fitted[test] = block @ fold_slopes
    return fitted


def _gains(leak: Leak, added: list[np.ndarray], known: list[np.ndarray]) -> np.ndarray:
    """Return each row's gain in nats from `added` scores, beside log p(y | c) and `known` ones."""
    tables = [leak.without, *known, *added]
    scores = np.stack([np.ascontiguousarray(table.T) for table in tables])
    start = np.array([1.0] + [0.0] * len(known))
    weights, before = _best_blend(scores[: len(start)], leak.y, start)
    _, after = _best_blend(scores, leak.y, np.append(weights, np.zeros(len(added))))
    return after - before


def _best_blend(
    scores: np.ndarray, y: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the best weights for `scores` (models, classes, rows), and each row's log likelihood.

    The weighted sum is the logits. Newton's method starts from the given `weights`, and takes a
    tenth of the time of `blending.best_weights`, which matters with many candidates.
    """
    flat = scores.reshape(len(scores), -1)
    at_label = scores[:, y, np.arange(len(y))]

    def predicted(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        logits = (weights @ flat).reshape(scores.shape[1:])
        largest = logits.max(0)
        odds = np.exp(logits - largest)
        return odds / odds.sum(0), weights @ at_label - largest - np.log(odds.sum(0))

    p, likelihoods = predicted(weights)
    for _ in range(MAX_STEPS):
        weighted = scores * p
        expected = weighted.sum(1)  # (models, rows)
        gradient = (at_label - expected).sum(1)
        curvature = weighted.reshape(flat.shape) @ flat.T - expected @ expected.T
        step = np.linalg.solve(curvature + DAMPING * np.eye(len(scores)), gradient)
        if step @ gradient / 2 < CONVERGED:
            break
        while (trial := predicted(weights + step))[1].sum() < likelihoods.sum() - CONVERGED:
            step /= 2  # it went too far
        weights = weights + step
        p, likelihoods = trial
    return weights, likelihoods


def _share_gone(before: np.ndarray, after: np.ndarray, units: np.ndarray) -> Estimate:
    """Return 1 - after / before for the rows' mean gains, with Fieller's interval, from -1 to 1.

    The interval holds each share at which (1 - share) * before - after could have the mean 0. As in
    `Folds.margin`, three nats in all are allowed for gains too rare to have shown.
    """
    gains = np.column_stack([before, after])
    totals = totals_by(np.unique(units, return_inverse=True)[1], gains - gains.mean(0))
    covariance = np.cov(totals.T) * len(totals) / len(gains) ** 2
    shares = np.linspace(-1, 1, 2001)
    contrasts = np.column_stack([1 - shares, -np.ones_like(shares)])
    variances = ((contrasts @ covariance) * contrasts).sum(1).clip(min=0)
    margins = scipy.special.stdtrit(len(totals) - 1, 0.975) * np.sqrt(variances) + 3 / len(gains)
    estimate = float(np.clip(1 - after.mean() / max(before.mean(), 1e-9), -1, 1))
    plausible = np.append(shares[np.abs(contrasts @ gains.mean(0)) <= margins], estimate)
    return Estimate(estimate, float(plausible.min()), float(plausible.max()))
