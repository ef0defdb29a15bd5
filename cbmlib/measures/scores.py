"""Scores spread over rows: each returns one value a row, and their mean is the score.

For scores that are not plain means, a row's value is the score plus that row's influence on it,
so that resampling rows gives the usual first-order (for AUC, DeLong) interval.
"""

import numpy as np


def auc_by_row(truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The mean ROC AUC over the columns of `truth` (rows, k) that hold both values, or NaN.

    A cell where `truth` is NaN is left out.
    """
    columns = []
    for column, score in zip(truth.T, scores.T, strict=True):
        if (column == 0).any() and (column == 1).any():
            known, values = ~np.isnan(column), np.full(len(column), np.nan)
            values[known] = _binary_auc_by_row(column[known] == 1, score[known])
            columns.append(_known_mean_by_row(values[:, None]))
    return np.mean(columns, axis=0) if columns else np.full(len(truth), np.nan)


def concept_accuracy_by_row(truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """The share of the cells of `truth` (rows, k) that are predicted, but for those with NaN."""
    return _known_mean_by_row(np.where(np.isnan(truth), np.nan, truth == predicted))


def _known_mean_by_row(cells: np.ndarray) -> np.ndarray:
    known = ~np.isnan(cells)
    if known.all() or not known.any():
        return cells.mean(1)
    mean = np.nanmean(cells)
    return mean + np.nansum(cells - mean, 1) / known.sum(1).mean()


def _binary_auc_by_row(positive: np.ndarray, score: np.ndarray) -> np.ndarray:
    order, values = np.argsort(score), np.empty(len(score))
    sides = order[positive[order]], order[~positive[order]]  # each by rising score
    for own, other, sign in ((*sides, 1), (*sides[::-1], -1)):
        ours, theirs = score[own], score[other]
        beaten = (theirs.searchsorted(ours) + theirs.searchsorted(ours, "right")) / 2  # ties halved
        wins = 0.5 + sign * (beaten / len(other) - 0.5)  # of the positive, in this row's pairs
        values[own] = wins.mean() + (wins - wins.mean()) * len(score) / len(own)
    return np.where(np.isnan(score).any(), np.nan, values)


def balanced_accuracy_by_row(labels: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """The mean recall over the classes that occur in `labels`."""
    right = labels == predicted
    _, group, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    means = np.bincount(group, weights=right) / sizes
    return means.mean() + (right - means[group]) * len(right) / (sizes[group] * len(sizes))
