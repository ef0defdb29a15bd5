"""Reading one part of a representation off the rest, without the label."""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from cbmlib.measures.nested.columns import basis_of, principal_axes
from cbmlib.measures.nested.folds import Folds


def read_off(rest: np.ndarray, part: np.ndarray, folds: Folds) -> np.ndarray:
    """Cross-fitted guesses at the two-valued columns of `part`, to be added to `rest`.

    A hard choice is often a threshold on the rest. A first model learns that poorly from labels,
    and the choice would then seem to say something new.
    """
    high = part == part.max(0)
    choices = (high ^ high[0])[:, (high | (part == part.min(0))).all(0)]
    if np.isin(rest, (0, 1)).all() or not choices.size:
        return rest[:, :0]
    x, choices = principal_axes(rest, basis_of(rest[:, :0])).numpy(), np.unique(choices, axis=1)
    guesses = np.zeros(choices.shape)
    for train in folds.train.numpy():
        for choice, guess in zip(choices.T, guesses.T, strict=True):
            if x.size and 0 < choice[train].mean() < 1:
                with warnings.catch_warnings(category=ConvergenceWarning, action="ignore"):
                    probe = LogisticRegression(C=100).fit(x[train], choice[train])
                guess[~train] = probe.predict(x[~train])
    return guesses
