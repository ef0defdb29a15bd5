"""The nested estimator's second model: the first one's logits, plus what more columns say.

Discriminants find a faint leak of a simple form, and a network finds a strong one of any form.
Their scores are added to the first model's logits, with the weights that predict best.

The *first model*, `first`, predicts the label from the *given* columns alone, which are usually the
true concepts. The *extra* columns are those that are tested for a leak. Their `axes` (rows, axes)
are the principal components, largest first, of what a linear fit to the given ones leaves of them.
These parts of the first model are used:

- `first.basis` (rows, terms) spans the given columns and a few functions of them.
- `first.inputs` (rows, columns) are the given columns as a network reads them.
- `first.switches` (rows, columns) are the given columns as booleans, or empty unless all are 0/1.
- `first.errors` (rows, classes) are the one-hot labels less its probabilities on unseen rows.

Every fit is made once for each fold of the rows. `folds.train` (folds, rows) masks the rows that
each is fitted on, and `folds.test` numbers the *unseen* rows that it leaves out. `folds.gather`
joins one result for each fold's test rows, in the rows' own order.

A *discriminant* is a fit of `Gaussians`: it models the axes as a linear function of the basis, plus
one or two Gaussian clusters for each class. Its `Scorer` maps row numbers to log likelihoods (rows,
classes). A *blend* is the log softmax of some logits plus a weighted sum of such scores.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cbmlib.measures.blending import best_weights, blended
from cbmlib.measures.columns import network_inputs
from cbmlib.measures.discriminants import Gaussians
from cbmlib.measures.first_model import SCREENED_ROWS, FirstModel
from cbmlib.measures.folds import FOLDS, Folds, Scorer, Scores
from cbmlib.measures.networks import boost

FIRST_AXES = 32  # a learned code says most along these, so they get models of their own
CLUSTER_AXES = 128  # the most that a model with two clusters a class reads


class SecondModel:
    """The fit of the label to the extra columns' `axes`. `log_p` is log p(y | given, axes)."""

    def __init__(self, first: FirstModel, axes: Tensor) -> None:
        folds = first.folds
        self.first = first
        self.extra = network_inputs(axes)
        self.discriminants = _fit_discriminants(first, axes)
        inputs = torch.cat([first.inputs, self.extra], 1)
        self.networks, added = boost(first.log_p.unseen, inputs, folds)

        scores = [folds.scores(scorers) for scorers in self.discriminants]
        # A network can memorise, so it gets no more credit on seen rows than on unseen ones.
        unseen = [score.unseen for score in scores] + [added]
        seen = [score.seen for score in scores] + [added]
        self.weights = _weights_by_fold(first.log_p.unseen, unseen, folds)
        self.log_p = Scores(
            _blended_by_fold(first.log_p.unseen, unseen, self.weights, folds),
            _blended_by_fold(first.log_p.seen, seen, self.weights, folds),
        )

    def swapped_probabilities(self) -> Tensor:
        """Return each row's mean probabilities when it is given other rows' extra columns.

        Those donors are training rows with its own pattern, or any if there are none.
        """
        folds = self.first.folds
        by_fold = []
        for fold in range(FOLDS):
            draws = folds.donors(fold, self.first.patterns)
            by_donor = [self._probabilities_with(donors, fold) for donors in draws]
            by_fold.append(torch.stack(by_donor).mean(0))
        return folds.gather(by_fold)

    def _probabilities_with(self, donors: Tensor, fold: int) -> Tensor:
        """Predict a fold's test rows from their given columns and the extra ones of `donors`.

        `donors` holds one row number for each test row. The result is probabilities (rows,
        classes).
        """
        rows = self.first.folds.test[fold]
        inputs = torch.cat([self.first.inputs[rows], self.extra[donors]], 1)
        scores = [scorers[fold](donors) for scorers in self.discriminants]
        scores.append(self.networks(inputs, fold))
        return blended(self.first.log_p.unseen[rows], scores, self.weights[fold]).exp()


def _weights_by_fold(logits: Tensor, scores: list[Tensor], folds: Folds) -> list[np.ndarray]:
    """Return each fold's weights for adding the `scores` to `logits`, fitted on the other folds.

    `logits` and each of the `scores` are (rows, classes), and the weights minimise the blend's log
    loss. The last score is the network's. If one of the others does about as well alone, it gets
    all the weight, since fitted weights add noise.
    """
    start = best_weights(logits, scores, folds.y)
    weights = [
        best_weights(logits[train], [score[train] for score in scores], folds.y[train], start)
        for train in folds.train
    ]
    losses_alone = np.array([folds.losses(logits + score) for score in scores[:-1]])
    best = losses_alone.mean(1).argmin()
    cost = losses_alone[best] - folds.losses(_blended_by_fold(logits, scores, weights, folds))
    # `cost` is each row's extra log loss with that score alone. The margin is half the width of its
    # mean's 95% interval, so half the margin is about one standard error.
    if cost.mean() < folds.margin(cost) / 2:
        return [np.eye(len(scores))[best]] * FOLDS
    return weights


def _blended_by_fold(
    logits: Tensor, scores: list[Tensor], weights: list[np.ndarray], folds: Folds
) -> Tensor:
    """Return the log probabilities of `logits` plus the `scores`, by each fold's own weights."""
    by_fold = [
        blended(logits[test], [score[test] for score in scores], fold_weights)
        for test, fold_weights in zip(folds.test, weights, strict=True)
    ]
    return folds.gather(by_fold)


def _fit_discriminants(first: FirstModel, axes: Tensor) -> list[list[Scorer]]:
    """Fit discriminants on the first few, more, and all `axes`. Each has a scorer for each fold.

    One cluster a class finds a leak that shifts the class means. Two find one whose sign flips from
    row to row, and the switched discriminant finds one that depends on a concept's state.
    """
    folds = first.folds
    count = axes.shape[1]
    models = []
    for width in sorted({min(count, FIRST_AXES), min(count, CLUSTER_AXES), count}):
        fits = first.gaussians(axes[:, :width])
        models.append([fit.one_cluster() for fit in fits])
        if width <= CLUSTER_AXES:
            models.append([fit.two_clusters() for fit in fits])
    if first.switches.numel():
        narrow = axes[:, :CLUSTER_AXES]
        models.append([_fit_switched(first, narrow, train) for train in folds.train])
    return models


def _fit_switched(first: FirstModel, axes: Tensor, train: Tensor) -> Scorer:
    """Fit one discriminant where some 0/1 concept is on, and another where it is off.

    The same direction of an embedding may point to different classes in the two states, which a
    single discriminant would miss. Both are fitted within the mask `train`, and the scorer that is
    returned gives each row the one for its own state.

    The concept is the one whose state most changes how the axes go with the first model's errors.
    """
    folds = first.folds
    rows = train.nonzero()[:SCREENED_ROWS, 0]  # a few thousand at most, to keep the search quick
    errors = first.errors[rows]
    x = functional.normalize(axes[rows], dim=0).float()
    signs = first.switches[rows].float()
    signs = functional.normalize(signs - signs.mean(0), dim=0)
    # A concept's sign is above 0 where it is on, and below where it is off. So each product (axes,
    # classes) compares the two states in how each axis goes with each class's errors.
    interactions = [((sign[:, None] * x).T @ errors).square().sum() for sign in signs.T]
    is_on = first.switches[:, torch.stack(interactions).argmax()]

    def fit_on(mask: Tensor) -> Scorer:
        # The fit spends a row's worth of freedom on each term, class and axis, and must have one
        # more left for each axis to estimate their covariance. Scores of 0 favour no class.
        if mask.sum() <= first.basis.shape[1] + folds.classes + 2 * axes.shape[1]:
            return lambda rows: torch.zeros(len(rows), folds.classes)  # too few rows to fit
        return Gaussians(axes, first.basis, folds, mask).one_cluster()

    when_on = fit_on(train & is_on)
    when_off = fit_on(train & ~is_on)
    return lambda rows: torch.where(is_on[rows, None], when_on(rows), when_off(rows))
