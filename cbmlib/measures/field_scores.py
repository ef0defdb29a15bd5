"""The field's other scores: CTL, ICL, OIS and NIS.

`c` (rows, k) holds 0/1 concepts, `blocks` each one's columns, and `scores` (rows, k) one number
for each concept.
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
    """A concept's one column, or the linear read-out of the concept from its several."""
    return np.column_stack(
        [
            block if block.shape[1] == 1 else Ridge().fit(block, truth).predict(block)
            for block, truth in zip(blocks, c.T, strict=True)
        ]
    )


def ctl(scores: np.ndarray, c: np.ndarray, y: np.ndarray, seed: int) -> float:
    """Concepts-task leakage (Parisini et al.): the mean excess of I(score; y), over H(y)."""
    excess = [
        _information(score, y, seed) - mutual_info_score(truth, y)
        for score, truth in zip(scores.T, c.T, strict=True)
    ]
    return float(np.maximum(excess, 0).mean() / mutual_info_score(y, y))


def icl(scores: np.ndarray, c: np.ndarray, seed: int) -> float:
    """Interconcept leakage (Parisini et al.): the mean excess of normalised I(score_i; score_j)."""

    def normalised(columns: np.ndarray) -> np.ndarray:
        own = [max(_information(column, column, seed), 1e-12) for column in columns]
        return np.array(
            [
                _information(columns[i], columns[j], seed) / (own[i] * own[j]) ** 0.5
                for i, j in combinations(range(len(columns)), 2)
            ]
        )

    return float(np.maximum(normalised(scores.T) - normalised(c.T), 0).mean())


def ois(blocks: Sequence[np.ndarray], c: np.ndarray, test: np.ndarray, seed: int) -> float:
    """Oracle impurity score (Espinosa Zarlenga et al.). `test` marks the rows that are scored."""
    gaps = []
    for block, truth in zip(blocks, c.T, strict=True):
        x = scale(block)
        learned = _fitted((32,), x[~test], c[~test], seed).predict_proba(x[test])
        rates = np.array([c[~test & (truth == state)].mean(0) for state in (0, 1)])
        gaps.append(_aucs(c[test], learned) - _aucs(c[test], rates[truth[test]]))
    return float(2 * np.linalg.norm(gaps) / c.shape[1])


def nis(
    blocks: Sequence[np.ndarray], scores: np.ndarray, c: np.ndarray, test: np.ndarray, seed: int
) -> float:
    """Niche impurity score: how well a concept is predicted without the blocks that go with it."""
    x, k = np.hstack(blocks), c.shape[1]
    owner = np.repeat(np.arange(k), [block.shape[1] for block in blocks])
    network = _fitted((20, 20), x[~test], c[~test], seed)
    correlations = np.abs(scale(scores[~test]).T @ scale(c[~test])) / (~test).sum()
    aucs = np.empty((len(THRESHOLDS), k))
    for step, j in np.ndindex(aucs.shape):
        outside = correlations[owner, j] <= THRESHOLDS[step]
        aucs[step, j] = _aucs(c[test][:, [j]], network.predict_proba(x[test] * outside)[:, [j]])[0]
    return float(np.trapezoid(aucs.mean(1), THRESHOLDS))


def _information(a: np.ndarray, b: np.ndarray, seed: int) -> float:
    """By counting for discrete values, and otherwise from three nearest neighbours."""
    a, b = (_as_codes(values) for values in (a, b))
    if a.dtype.kind == b.dtype.kind == "i":
        return mutual_info_score(a, b)
    a, b = (b, a) if a.dtype.kind == "i" else (a, b)
    estimate = mutual_info_classif if b.dtype.kind == "i" else mutual_info_regression
    return estimate(a[:, None], b, discrete_features=False, random_state=seed)[0]


def _as_codes(values: np.ndarray) -> np.ndarray:
    distinct, codes = np.unique(values, return_inverse=True)
    return codes if values.dtype.kind == "i" or len(distinct) <= 2 else values


def _fitted(hidden: tuple[int, ...], x: np.ndarray, c: np.ndarray, seed: int) -> MLPClassifier:
    network = MLPClassifier(
        hidden, batch_size=len(x) // 8 + 1, learning_rate_init=0.01, max_iter=50, random_state=seed
    )
    with warnings.catch_warnings(category=ConvergenceWarning, action="ignore"):  # 50 are the recipe
        return network.fit(x, c)


def _aucs(c: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Each column's ROC AUC, from the ranks of its positive rows (Mann and Whitney)."""
    on = c.sum(0)
    return ((rankdata(probabilities, axis=0) * c).sum(0) - on * (on + 1) / 2) / (on * (len(c) - on))
