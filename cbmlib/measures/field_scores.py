"""Leakage scores from other papers in this field: CTL, ICL, OIS and NIS, each spelt out below.

`c` (rows, k) holds 0/1 concepts, `blocks` each one's columns, and `scores` (rows, k) one number
for each concept. The mask `test` marks the rows that are scored, and the others fit the networks.
"""

import warnings
from collections.abc import Sequence
from itertools import combinations

import numpy as np
from scipy.stats import rankdata
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_selection import mutual_info_classif, mutual_info_regression
from sklearn.linear_model import Ridge
from sklearn.metrics import mutual_info_score
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import scale

THRESHOLDS = np.arange(20) * 0.05  # NIS's beta
NIS_AT_CHANCE = 0.5 * THRESHOLDS[-1]


def scalar_scores(blocks: Sequence[np.ndarray], c: np.ndarray) -> np.ndarray:
    """Return each concept's one column, or the linear read-out of the concept from its several."""
    return np.column_stack(
        [
            block if block.shape[1] == 1 else Ridge().fit(block, truth).predict(block)
            for block, truth in zip(blocks, c.T, strict=True)
        ]
    )


def ctl(scores: np.ndarray, c: np.ndarray, y: np.ndarray, seed: int) -> float:
    """Return the concepts-task leakage (Parisini et al.).

    It is the mean excess of I(score_i; y) over I(c_i; y), as a share of H(y).
    """
    excess = [
        _information(score, y, seed) - mutual_info_score(truth, y)
        for score, truth in zip(scores.T, c.T, strict=True)
    ]
    return float(np.maximum(excess, 0).mean() / mutual_info_score(y, y))


def icl(scores: np.ndarray, c: np.ndarray, seed: int) -> float:
    """Return the interconcept leakage (Parisini et al.).

    It is the mean excess of I(score_i; score_j) over I(c_i; c_j), each divided by the geometric
    mean of its two entropies.
    """

    def by_pair(columns: np.ndarray) -> np.ndarray:
        entropies = [max(_information(column, column, seed), 1e-12) for column in columns]
        return np.array(
            [
                _information(columns[i], columns[j], seed) / (entropies[i] * entropies[j]) ** 0.5
                for i, j in combinations(range(len(columns)), 2)
            ]
        )

    return float(np.maximum(by_pair(scores.T) - by_pair(c.T), 0).mean())


def ois(blocks: Sequence[np.ndarray], c: np.ndarray, test: np.ndarray, seed: int) -> float:
    """Return the oracle impurity score (Espinosa Zarlenga et al.).

    It compares how well concept i's columns predict each concept with how well its true value does.
    """
    gaps = []
    for block, truth in zip(blocks, c.T, strict=True):
        x = scale(block)
        from_columns = _fit_network((32,), x[~test], c[~test], seed).predict_proba(x[test])
        rates = np.array([c[~test & (truth == state)].mean(0) for state in (0, 1)])
        from_truth = rates[truth[test]]
        gaps.append(_aucs(c[test], from_columns) - _aucs(c[test], from_truth))
    return float(2 * np.linalg.norm(gaps) / c.shape[1])


def nis(
    blocks: Sequence[np.ndarray], scores: np.ndarray, c: np.ndarray, *, test: np.ndarray, seed: int
) -> float:
    """Return the niche impurity score (Espinosa Zarlenga et al.).

    A concept's niche is the blocks whose scores correlate with it above a threshold. The score is
    the AUC of predicting concepts from outside their niches, integrated over the thresholds.
    """
    x = np.hstack(blocks)
    k = c.shape[1]
    concept_of_column = np.repeat(np.arange(k), [block.shape[1] for block in blocks])
    network = _fit_network((20, 20), x[~test], c[~test], seed)
    correlations = np.abs(scale(scores[~test]).T @ scale(c[~test])) / (~test).sum()
    aucs = np.empty((len(THRESHOLDS), k))
    for step, j in np.ndindex(aucs.shape):
        is_outside = correlations[concept_of_column, j] <= THRESHOLDS[step]
        probabilities = network.predict_proba(x[test] * is_outside)
        aucs[step, j] = _aucs(c[test, j], probabilities[:, j])
    return float(np.trapezoid(aucs.mean(1), THRESHOLDS))


def _information(a: np.ndarray, b: np.ndarray, seed: int) -> float:
    """Estimate I(a; b) by counting if both are discrete, and else from three nearest neighbours.

    Both are (rows,), and the result is in nats. The neighbour estimates are scikit-learn's.
    """
    a = _coded_if_discrete(a)
    b = _coded_if_discrete(b)
    # The kind "i", for integers, now marks a discrete variable. If only one is, it must be `b`.
    if a.dtype.kind == b.dtype.kind == "i":
        return mutual_info_score(a, b)
    if a.dtype.kind == "i":
        return _information(b, a, seed)
    estimator = mutual_info_classif if b.dtype.kind == "i" else mutual_info_regression
    return estimator(a[:, None], b, discrete_features=False, random_state=seed)[0]


def _coded_if_discrete(values: np.ndarray) -> np.ndarray:
    """Turn integers, or floats of just two values, into integers from 0. Other floats stay."""
    distinct, codes = np.unique(values, return_inverse=True)
    return codes if values.dtype.kind == "i" or len(distinct) <= 2 else values


def _fit_network(hidden: tuple[int, ...], x: np.ndarray, c: np.ndarray, seed: int) -> MLPClassifier:
    """Train a perceptron to predict all concepts from `x`, for 50 epochs, converged or not.

    `hidden` holds the layers' widths. An epoch has about eight batches.
    """
    network = MLPClassifier(
        hidden, batch_size=len(x) // 8 + 1, learning_rate_init=0.01, max_iter=50, random_state=seed
    )
    with warnings.catch_warnings(category=ConvergenceWarning, action="ignore"):
        return network.fit(x, c)


def _aucs(c: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return each column's ROC AUC, from the ranks of its positive rows (Mann and Whitney).

    `c` holds the 0/1 truth, in the shape of `probabilities`: (rows, k), or (rows,) for one concept.
    """
    positives = c.sum(0)
    rank_sums = (rankdata(probabilities, axis=0) * c).sum(0)
    return (rank_sums - positives * (positives + 1) / 2) / (positives * (len(c) - positives))
