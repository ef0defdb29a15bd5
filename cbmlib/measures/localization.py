"""The two sides of Definition 5.1's localization, for one concept or one group of them."""

import numpy as np

from cbmlib.measures.nested import Condition, Folds, Gain, gain
from cbmlib.measures.nested.probes import read_off


def in_model(aligned: np.ndarray, rest: np.ndarray, folds: Folds) -> Gain:
    """The left side: I(y; its aligned part | the rest of the representation)."""
    rest = np.hstack([rest, read_off(rest, aligned, folds)])
    return gain(Condition(rest, folds), aligned)


def in_truth(own: np.ndarray, others: np.ndarray, folds: Folds) -> Gain:
    """The right side: I(y; its true state | the other true states), given as indicators."""
    return gain(Condition(others, folds), own)
