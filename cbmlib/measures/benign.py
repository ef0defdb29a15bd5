"""Benign leakage: Definition 5.1 of "In Defense of Information Leakage" (paper 2).

Each concept's representation Ĉ_i is an aligned part C̄_i, which an intervention overwrites, and a
residual R_i, which it leaves alone. The leakage is benign if both conditions hold:

    i.  Sufficiency    I(Y; R | C)             ≈  I(Y; X | C)
    ii. Localization   I(Y; C̄_i | R_i, Ĉ_-i)  ≈  I(Y; C_i | C_-i)

Each side is in nats, by the nested estimator. A group of concepts can take the place of concept i.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from cbmlib.device import small_fits
from cbmlib.measures import arrays
from cbmlib.measures.columns import principal_axes
from cbmlib.measures.estimators import conditional_entropy
from cbmlib.measures.first_model import FirstModel
from cbmlib.measures.folds import Folds
from cbmlib.measures.nested import Gain, gain
from cbmlib.measures.sample import Estimate

# The paper says "about equal" and gives no margin, so these are our own.
MARGIN = 0.05  # nats
SHORTFALL_SHARE = 0.2  # of the right side, where that is more than the margin


class Truth:
    """Some rows' true concepts C (rows, k) and labels Y, in the folds that every side shares."""

    @small_fits()
    def __init__(self, concepts: Any, labels: Any, groups: Any = None, seed: int = 0) -> None:
        self.y = arrays.class_indices(labels)
        self.c = arrays.ConceptStates.of(concepts, len(self.y))
        self.folds = Folds(self.y, arrays.group_indices(groups, len(self.y)), seed)

    @property
    def label_entropy(self) -> float:
        return conditional_entropy(self.y, np.zeros(len(self.y)))

    @cached_property
    def given_c(self) -> FirstModel:
        return FirstModel(self.c.indicators(), self.folds)

    @small_fits()
    def leakage(self, columns: np.ndarray) -> Gain:
        """Estimate I(Y; columns | C).

        For the residual R that is sufficiency's left side, and for the input X its right side.
        """
        return gain(self.given_c, columns)


@dataclass(frozen=True)
class Sides:
    """The two sides of a condition of Definition 5.1. It holds where they are about equal.

    Examples
    --------
    >>> sides = Sides(*(Estimate.around(nats, 0.1) for nats in (0.8, 0.5, 0.3)))
    >>> sides.verdict(only_shortfall=True), sides.verdict(only_shortfall=False)
    ('yes', 'no')
    """

    left: Estimate
    right: Estimate
    difference: Estimate  # left minus right

    def verdict(self, only_shortfall: bool) -> str:
        """Say whether the condition holds, as "yes", "no" or "unknown"."""
        if only_shortfall:
            allowed_shortfall = max(MARGIN, SHORTFALL_SHARE * self.right.estimate)
            return self.difference.lies_within(-allowed_shortfall, math.inf)
        return self.difference.lies_within(-MARGIN, MARGIN)


def paired_sides(left: Gain, right: Gain, folds: Folds) -> Sides:
    """Return both sides, with their difference paired by row.

    Its interval is widened by half of what unseen rows have not confirmed of either side.
    """
    gaps = left.values[0] - right.values[0]
    unconfirmed = abs(left.mean - left.held_out) + abs(right.mean - right.held_out)
    difference = Estimate.around(gaps.mean(), folds.margin(gaps) + unconfirmed / 2)
    return Sides(Estimate.of(left), Estimate.of(right), difference)


@dataclass(frozen=True)
class Localization:
    """What `localization` returns. Each side is estimated when it is first read."""

    truth: Truth
    names: Sequence[str]
    aligned: np.ndarray  # C̄_i
    rest: np.ndarray  # R_i and Ĉ_-i
    only_shortfall: bool
    sides_coincide: bool  # as they do with the true concepts in place and no residual

    @cached_property
    @small_fits()
    def left(self) -> Gain:
        """I(Y; C̄_i | R_i, Ĉ_-i), which is what the aligned part alone says about the label."""
        if self.sides_coincide:
            return self.right
        folds = self.truth.folds
        guesses = _guess_hard_choices(self.rest, self.aligned, folds)
        return gain(FirstModel(np.hstack([self.rest, guesses]), folds), self.aligned)

    @cached_property
    def right(self) -> Gain:
        return localization_right(self.truth, self.names)

    @property
    def sides(self) -> Sides:
        if self.sides_coincide:
            return Sides(Estimate.of(self.right), Estimate.of(self.right), Estimate(0.0, 0.0, 0.0))
        return paired_sides(self.left, self.right, self.truth.folds)

    @property
    def verdict(self) -> str:
        return self.sides.verdict(self.only_shortfall)


def localization(
    truth: Truth,
    names: Sequence[str],
    aligned: Mapping[str, np.ndarray],
    residual: np.ndarray,
    *,
    concepts: Literal["true", "predicted"],
    only_shortfall: bool,
    others: Sequence[str] | None = None,
) -> Localization:
    """Test whether what the concepts `names` say about the label lies in their aligned part.

    The paper's claims take predicted concepts, and a gap of either sign counts against them. The
    audit puts the true concepts in place, and counts only a shortfall. The chain rule says why:

        I(Y; C_i | R, C_-i) = I(Y; C_i | C_-i) + I(R; C_i | Y, C_-i) - I(R; C_i | C_-i)

    The left side is thus the right side, plus a gain, minus a loss. The loss is the residual
    repeating the concept, which is the fault that we look for. The gain arises whenever the label
    depends on both, since it then ties them together. So a residual that knows nothing of the
    concepts lifts the left side above the right, and the model is not to blame.

    Parameters
    ----------
    truth : Truth
    names : list of str
        Concept i, or the members of a concept group.
    aligned : dict of arrays (rows, d)
        The aligned part as the model predicts it, for each concept that has one.
    residual : array (rows, d)
        The residual of all concepts.
    concepts : {"true", "predicted"}
        What fills the aligned parts. "true" overwrites them, as an intervention does.
    only_shortfall : bool
        Whether the verdict lets the left side exceed the right by any amount.
    others : list of str, optional
        The concepts of Ĉ_-i. By default they are all but `names`.

    Returns
    -------
    Localization
        With the `left` and `right` sides, both as `sides`, and the `verdict`.
    """
    if others is None:
        others = [name for name in aligned if name not in names]
    if concepts == "true":
        aligned = {name: truth.c.indicators([name]) for name in aligned}
    is_all_true = concepts == "true" and len(aligned) == len(truth.c.names)
    return Localization(
        truth,
        names,
        aligned=np.hstack([aligned[name] for name in names if name in aligned]),
        rest=np.hstack([residual, *(aligned[name] for name in others if name in aligned)]),
        only_shortfall=only_shortfall,
        sides_coincide=is_all_true and not residual.size,
    )


@small_fits()
def localization_right(truth: Truth, names: Sequence[str]) -> Gain:
    """Estimate I(Y; C_i | C_-i) for the concepts `names`. This side depends on no model."""
    others = truth.c.indicators([name for name in truth.c.names if name not in names])
    return gain(FirstModel(others, truth.folds), truth.c.indicators(names))


def _guess_hard_choices(rest: np.ndarray, aligned: np.ndarray, folds: Folds) -> np.ndarray:
    """Return cross-fitted guesses, from the columns `rest`, at the two-valued ones of `aligned`.

    Both are (rows, columns). `aligned` is the part that an intervention overwrites, and a column of
    it that takes two values is a *hard choice*. Each row's 0/1 guess comes from a logistic
    regression that was fitted on the other folds. There are no guesses if `rest` is all 0/1 itself.

    A hard choice is often a threshold on the rest. The model that predicts the label from the rest
    learns that poorly from labels, and without these guesses the choice would seem to say something
    new.
    """
    from sklearn.exceptions import ConvergenceWarning  # slow to import
    from sklearn.linear_model import LogisticRegression

    is_high = aligned == aligned.max(0)
    is_two_valued = (is_high | (aligned == aligned.min(0))).all(0)
    choices = (is_high ^ is_high[0])[:, is_two_valued]  # so that mirror images become equal
    if np.isin(rest, (0, 1)).all() or not choices.size:
        return rest[:, :0]
    choices = np.unique(choices, axis=1)
    x = principal_axes(rest).numpy()
    guesses = np.zeros(choices.shape)
    for train in folds.train.numpy():  # a mask of the rows outside one fold
        for column, choice in enumerate(choices.T):
            if x.size and 0 < choice[train].mean() < 1:
                with warnings.catch_warnings(category=ConvergenceWarning, action="ignore"):
                    # A large C is a weak penalty, which lets the threshold be sharp.
                    probe = LogisticRegression(C=100).fit(x[train], choice[train])
                guesses[~train, column] = probe.predict(x[~train])
    return guesses
