"""Tests of whether a score was computed from some columns, as a weighted sum on some scale.

Scores and columns may both have been rounded since. How far a score may miss the sum therefore
depends on how the numbers were stored, and not on how well a model could predict a true concept.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy  # its parts are slow to import, and load when they are first used
from scipy.special import logit

SPARE_ROWS = 30  # beyond the number of weights, without which any score is a weighted sum
ROWS_PER_WEIGHT = 4  # with fewer, weights can be found that put a good prediction in order
FINEST_ERROR = 1e-6  # as a share of a column's size: what arithmetic in float32 leaves
TOLERANCE = 1.5  # times the squared misses that rounding alone would give
CLEAR = 5  # standard deviations of rounding error, below which a value says too little


def linear_in(columns: np.ndarray, scores: pd.DataFrame, most_left: float) -> list[str]:
    """Return the names of the scores that are linear in the columns, or whose logit is.

    The fit may leave the share `most_left` of the variance. With too few rows to tell, none is.
    """
    rows, width = columns.shape
    if rows < width + SPARE_ROWS:
        return []
    scores = scores.dropna(axis=1)
    logits = logit(scores.to_numpy().clip(1e-7, 1 - 1e-7))
    targets = np.hstack([scores, logits])
    design = np.column_stack([columns, np.ones(rows)])
    errors = targets - design @ np.linalg.lstsq(design, targets)[0]
    error_variances = np.square(errors).sum(0) / (rows - width - 1)
    is_linear = error_variances < most_left * targets.var(0)
    return list(scores.columns[is_linear.reshape(2, -1).any(0)])


def summed_before_rounding(columns: np.ndarray, scores: pd.DataFrame) -> list[str]:
    """Return the names of some scores that were a rising function of a weighted sum until stored.

    A softmax is no such function, but the ratio of two of its scores is.
    """
    axes = _Axes.of(columns)
    ranks = scores.rank()
    standard_ranks = ((ranks - ranks.mean()) / ranks.std()).fillna(0)
    explained = np.square(axes.values.T @ standard_ranks).sum()
    # One score is enough. The best explained is the one whose misses rounding hides the least.
    name = explained.idxmax()
    score = scores[name].to_numpy()
    if _is_sum_or_its_sigmoid(axes, score) or _is_ordered_by_a_sum(axes, score):
        return [name]
    largest = scores.rank(axis=1).mean().nlargest(2).index
    if len(largest) == 2 and _are_from_a_softmax(axes, scores[largest].to_numpy()):
        return list(largest)
    return []


class _Axes(NamedTuple):
    """Those principal axes of some columns which hold more than rounding error."""

    values: np.ndarray  # (rows, axes), each with a mean of 0 and a variance of 1
    errors: np.ndarray  # (axes,), the standard deviation of the rounding error in each

    @classmethod
    def of(cls, columns: np.ndarray) -> "_Axes":
        columns = columns[:, np.ptp(columns, axis=0) > 0].astype(float)
        rows, width = columns.shape
        in_errors = (columns - columns.mean(axis=0)) / _rounding_errors(columns)
        axes, lengths, _ = np.linalg.svd(in_errors, full_matrices=False)
        spreads = lengths / np.sqrt(rows)
        is_kept = spreads > 1.05 + np.sqrt(width / rows)  # which an axis of noise stays under
        return cls(axes[:, is_kept] * np.sqrt(rows), 1 / spreads[is_kept])

    def error_of_sum(self, weights: np.ndarray) -> float:
        """Return the standard deviation of the rounding error in a weighted sum of the axes."""
        return float(np.linalg.norm(weights * self.errors))


def _is_sum_or_its_sigmoid(axes: _Axes, score: np.ndarray) -> bool:
    """Say whether the score, or its logit, is a weighted sum but for rounding."""
    errors = np.full(len(score), _rounding_errors(score[:, None]))
    is_inside = (score > CLEAR * errors) & (score < 1 - CLEAR * errors)
    inside = np.where(is_inside, score, np.nan)
    logit_errors = errors / (inside * (1 - inside))
    return _is_sum(axes, score, errors) or _is_sum(axes, logit(inside), logit_errors)


def _are_from_a_softmax(axes: _Axes, pair: np.ndarray) -> bool:
    """Say whether the log of the ratio of two scores (rows, 2) is a weighted sum."""
    errors = _rounding_errors(pair)
    positive = np.where(pair > CLEAR * errors, pair, np.nan)
    log_ratios = np.log(positive[:, 0] / positive[:, 1])
    return _is_sum(axes, log_ratios, np.linalg.norm(errors / positive, axis=1))


def _is_sum(axes: _Axes, target: np.ndarray, target_errors: np.ndarray) -> bool:
    """Say whether a weighted sum misses the `target` only by rounding. NaN leaves a row out."""
    is_known = ~np.isnan(target)
    target = target[is_known]
    target_errors = target_errors[is_known]
    design = np.column_stack([axes.values[is_known], np.ones(len(target))])
    spare_rows = len(design) - design.shape[1]
    if spare_rows < SPARE_ROWS:
        return False
    errors = target_errors
    for _ in range(2):  # the first fit shows how much of the columns' rounding reaches the sum
        weights = np.linalg.lstsq(design / errors[:, None], target / errors)[0]
        errors = np.hypot(target_errors, axes.error_of_sum(weights[:-1]))
    misses = (target - design @ weights) / errors
    is_informative = target.std() > CLEAR * np.median(errors)
    return bool(is_informative and misses @ misses < TOLERANCE * spare_rows)


def _is_ordered_by_a_sum(axes: _Axes, score: np.ndarray) -> bool:
    """Say whether some weighted sum puts the rows in the score's order, but for rounding.

    Rounding a score, or passing it through any rising function, swaps no two rows. The errors of
    a prediction do.
    """
    is_known = ~np.isnan(score)
    score = score[is_known]
    values = axes.values[is_known]
    # Rows that tie at either end, as saturated scores do, are easy to put in order.
    inner_rows = np.unique(score, return_counts=True)[1][1:-1].sum()
    if not values.size or inner_rows < ROWS_PER_WEIGHT * values.shape[1] + SPARE_ROWS:
        return False
    weights = _best_ordering_weights(values, score)
    sums = values @ weights
    # Sums that are in perfect order, and then rounded, show how far rounding alone would miss.
    error = axes.error_of_sum(weights)
    rounded = np.sort(sums) + np.random.default_rng(0).normal(scale=error, size=len(sums))
    by_rounding = np.square(_misses(rounded, np.sort(score))).sum() + error**2
    is_in_order = np.square(_misses(sums, score)).sum() < TOLERANCE * by_rounding
    return bool(is_in_order) and _rises_throughout(sums, score)


def _rounding_errors(columns: np.ndarray) -> np.ndarray:
    """Return the standard deviation of the error with which each column seems to be stored.

    That is as float16 or bfloat16, or with two to six decimals. Coarser values count as exact.
    """
    columns = np.nan_to_num(columns)
    sizes = np.abs(columns).max(axis=0)
    steps = np.zeros(len(sizes))
    for bits in (11, 8):  # the precisions of float16 and bfloat16
        fits = (np.ldexp(np.frexp(columns)[0], bits) % 1 == 0).all(axis=0)
        steps[fits] = np.ldexp(1.0, np.frexp(sizes[fits])[1] - bits)
    for decimals in range(6, 0, -1):
        fits = np.isclose(columns, columns.round(decimals), rtol=2e-7, atol=0).all(axis=0)
        steps[fits] = 10.0**-decimals if decimals > 1 else 0
    return np.maximum(steps / np.sqrt(12), FINEST_ERROR * sizes)


def _best_ordering_weights(axes: np.ndarray, score: np.ndarray) -> np.ndarray:
    """Return the weights whose sums come nearest to the score's order, by Kruskal's stress."""

    def stress_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        sums = axes @ weights
        centred = sums - sums.mean()
        misses = _misses(sums, score)
        spread = centred @ centred
        stress = misses @ misses / spread
        return stress, 2 * axes.T @ (misses - stress * centred) / spread

    start = np.linalg.lstsq(axes, scipy.stats.zscore(scipy.stats.rankdata(score)))[0]
    options = {"maxfun": 500, "ftol": 1e-16, "gtol": 0}
    return scipy.optimize.minimize(
        stress_and_gradient, start, jac=True, method="L-BFGS-B", options=options
    ).x


def _misses(sums: np.ndarray, score: np.ndarray) -> np.ndarray:
    """Return how far each sum is from the nearest values that never fall as the score rises."""
    order = np.lexsort((sums, score))  # rows that tie on the score may come in any order
    misses = np.empty_like(sums)
    misses[order] = sums[order] - scipy.optimize.isotonic_regression(sums[order]).x
    return misses


def _rises_throughout(sums: np.ndarray, score: np.ndarray) -> bool:
    """Say whether the sums follow all of the score, unlike a flag for its highest values."""
    in_order = pd.Series(sums[np.lexsort((sums, score))])
    rank_correlation = in_order.rank().corr(pd.Series(range(len(sums))))
    filled_bins = np.count_nonzero(np.histogram(sums, bins=50)[0])
    return bool(rank_correlation > 0.98 and filled_bins > 10)
