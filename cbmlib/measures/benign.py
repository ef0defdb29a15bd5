"""Benign leakage: Definition 5.1 of "In Defense of Information Leakage" (paper 2).

Each concept's representation Ĉ_i is an aligned part C̄_i, which an intervention overwrites, and a
residual R_i, which it leaves alone. The leakage is benign if both conditions hold:

    i.  Sufficiency    I(Y; R | C)             ≈  I(Y; X | C)
    ii. Localization   I(Y; C̄_i | R_i, Ĉ_-i)  ≈  I(Y; C_i | C_-i)

Each side is in nats, by the nested estimator. A group of concepts can take the place of concept i.
"""

import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from cbmlib.device import small_fits
from cbmlib.measures import arrays
from cbmlib.measures.learners import Folds, principal_axes
from cbmlib.measures.nested import Condition, Gain, gain


class Truth:
    """Some rows' true concepts C (rows, k) and labels Y, in the folds that every side shares."""

    @small_fits()
    def __init__(self, concepts: Any, labels: Any, groups: Any = None, seed: int = 0) -> None:
        self.y = arrays.class_indices(labels)
        self.c = arrays.ConceptStates.of(concepts, len(self.y))
        self.folds = Folds(self.y, arrays.group_indices(groups, len(self.y)), seed)

    @cached_property
    def given_c(self) -> Condition:
        return Condition(self.c.indicators(), self.folds)

    @small_fits()
    def leakage(self, columns: np.ndarray) -> Gain:
        """I(Y; columns | C)."""
        return gain(self.given_c, columns)


def sufficiency_left(truth: Truth, residual: np.ndarray) -> Gain:
    """I(Y; R | C): what the residual (rows, d) says about the label beyond the concepts."""
    return truth.leakage(residual)


def sufficiency_right(truth: Truth, x: np.ndarray) -> Gain:
    """I(Y; X | C): what the input (rows, d) says about the label beyond the concepts."""
    return truth.leakage(x)


@small_fits()
def localization_left(
    truth: Truth, aligned: np.ndarray, residual: np.ndarray, others: Sequence[np.ndarray]
) -> Gain:
    """I(Y; C̄_i | R_i, Ĉ_-i): what concept i's aligned part alone says about the label.

    The condition is the whole `residual` and the aligned parts of the `others`, each (rows, d).
    """
    rest = np.hstack([residual, *others])
    rest = np.hstack([rest, _read_off(rest, aligned, truth.folds)])
    return gain(Condition(rest, truth.folds), aligned)


@small_fits()
def localization_right(truth: Truth, names: Sequence[str]) -> Gain:
    """I(Y; C_i | C_-i): what the true values of the concepts `names` alone say about the label."""
    others = truth.c.indicators([name for name in truth.c.names if name not in names])
    return gain(Condition(others, truth.folds), truth.c.indicators(names))


def _read_off(rest: np.ndarray, part: np.ndarray, folds: Folds) -> np.ndarray:
    """Cross-fitted guesses at the two-valued columns of `part`, to be added to `rest`.

    A hard choice is often a threshold on the rest. A first model learns that poorly from labels,
    and the choice would then seem to say something new.
    """
    from sklearn.exceptions import ConvergenceWarning  # slow to import
    from sklearn.linear_model import LogisticRegression

    high = part == part.max(0)
    choices = (high ^ high[0])[:, (high | (part == part.min(0))).all(0)]
    if np.isin(rest, (0, 1)).all() or not choices.size:
        return rest[:, :0]
    x, choices = principal_axes(rest).numpy(), np.unique(choices, axis=1)
    guesses = np.zeros(choices.shape)
    for train in folds.train.numpy():
        for choice, guess in zip(choices.T, guesses.T, strict=True):
            if x.size and 0 < choice[train].mean() < 1:
                with warnings.catch_warnings(category=ConvergenceWarning, action="ignore"):
                    probe = LogisticRegression(C=100).fit(x[train], choice[train])
                guess[~train] = probe.predict(x[~train])
    return guesses
