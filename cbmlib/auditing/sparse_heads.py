"""Linear heads in which each class reads only a few of the columns.

VLG-CBM (Srivastava et al., 2024) calls the mean number of columns that a class reads the *number of
effective concepts*, or NEC. It reaches one by pruning an elastic net. Here each class chooses that
many columns, one at a time, and a logistic regression is fitted on those, which is much faster.
"""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.linear_model import orthogonal_mp_gram
from sklearn.preprocessing import StandardScaler

MOST_STEPS = 100  # of L-BFGS
JITTER = 1e-4  # lets a class's columns be whitened even if one repeats another


class Head(NamedTuple):
    weights: np.ndarray  # (classes, columns)
    bias: np.ndarray  # (classes,)

    def predict(self, x: np.ndarray) -> np.ndarray:
        """Return each row's class."""
        return (x @ self.weights.T + self.bias).argmax(1)


def sparse_heads(x: np.ndarray, y: np.ndarray, necs: Sequence[int]) -> list[Head]:
    """Fit a head on `x` (rows, columns) for each number of columns a class. `y` counts from 0."""
    scaler = StandardScaler()
    standard = scaler.fit_transform(x)
    one_hot = np.eye(y.max() + 1, dtype=np.float32)[y]
    ranking = _ranking(standard, one_hot, max(necs))
    heads = []
    for nec in necs:
        head = _logistic_head(standard, one_hot, ranking[:, :nec])
        weights = head.weights / scaler.scale_
        heads.append(Head(weights, head.bias - weights @ scaler.mean_))
    return heads


def _ranking(x: np.ndarray, one_hot: np.ndarray, count: int) -> np.ndarray:
    """Return each class's first `count` columns (classes, count), by orthogonal matching pursuit.

    That takes, at each step, the column that goes most with what the earlier ones leave unexplained
    of being in the class.
    """
    gram = x.T @ x
    ranking = []
    for products in one_hot.T @ x:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # it may stop early
            path = orthogonal_mp_gram(gram, products, n_nonzero_coefs=count, return_path=True)
        steps_in_use = np.count_nonzero(path.reshape(len(gram), -1), axis=1)
        ranking.append(np.argsort(-steps_in_use, stable=True)[:count])
    return np.array(ranking)


def _logistic_head(x: np.ndarray, one_hot: np.ndarray, chosen: np.ndarray) -> Head:
    """Fit a multinomial logistic regression in which class i reads only the columns `chosen[i]`.

    scikit-learn's cannot give each class columns of its own. The penalty is its default one, on
    whitened columns, so that a head fits correlated columns as well as it does independent ones.
    """
    rows, classes = one_hot.shape
    nec = chosen.shape[1]
    inputs = x.T.astype(np.float32)[chosen]  # (classes, nec, rows)
    covariances = (inputs @ inputs.mT).astype(float) / rows + JITTER * np.eye(nec)
    whitening = np.linalg.inv(np.linalg.cholesky(covariances)).astype(np.float32)
    inputs = whitening @ inputs
    targets = np.ascontiguousarray(one_hot.T)  # (classes, rows)

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = flat.reshape(classes, nec + 1).astype(np.float32)
        weights = parameters[:, :-1]
        logits = (weights[:, None] @ inputs)[:, 0] + parameters[:, -1:]
        log_p = log_softmax(logits, axis=0)
        loss = -(targets * log_p).sum(dtype=float) + np.square(weights).sum(dtype=float) / 2
        errors = np.exp(log_p) - targets
        by_weight = (inputs @ errors[..., None])[..., 0] + weights
        return loss, np.column_stack([by_weight, errors.sum(1)]).ravel().astype(float)

    start = np.zeros(classes * (nec + 1))
    options = {"maxiter": MOST_STEPS, "ftol": 1e-5}
    fit = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options)
    parameters = fit.x.reshape(classes, nec + 1)
    weights = np.zeros((classes, x.shape[1]))
    np.put_along_axis(weights, chosen, (parameters[:, None, :-1] @ whitening)[:, 0], axis=1)
    return Head(weights, parameters[:, -1])
