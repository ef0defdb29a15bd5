"""The second model: the first one's logits, plus what more columns say about the label."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cbmlib.measures.nested.blend import best_weights, blended
from cbmlib.measures.nested.columns import network_inputs
from cbmlib.measures.nested.condition import Condition
from cbmlib.measures.nested.discriminants import Gaussians
from cbmlib.measures.nested.folds import FOLDS, Folds, Scorer, Scores
from cbmlib.measures.nested.network import boosters

CLUSTER_AXES = 128
SCREENED_ROWS = 4000


class SecondModel:
    """Discriminants and a network on `axes`. `log_p` is the fitted log p(y | given, axes)."""

    def __init__(self, condition: Condition, axes: Tensor) -> None:
        folds, self.first = condition.folds, condition.log_p
        self.given, self.extra = condition.inputs, network_inputs(axes)
        self.discriminants = _discriminants(condition, axes)
        scores = [folds.scores(scorers) for scorers in self.discriminants]
        inputs = torch.cat([self.given, self.extra], 1)
        self.networks = boosters(
            inputs, self.first.unseen, folds.y, folds.train, folds.stop, folds.seed
        )
        added = folds.gather([self.networks(inputs[folds.test[f]], f) for f in range(FOLDS)])
        scores.append(Scores(added, added))  # a network can memorise, so it is never credited more

        unseen = [score.unseen for score in scores]
        self.weights = _weights(folds, self.first.unseen, unseen)
        helps = _helps(folds, self.first.unseen, unseen, np.mean(self.weights, 0))
        seen = [
            score.seen if yes else score.unseen for score, yes in zip(scores, helps, strict=True)
        ]
        self.log_p = Scores(
            _blended(folds, self.first.unseen, unseen, self.weights),
            _blended(folds, self.first.seen, seen, self.weights),
        )

    def with_donors(self, fold: int, rows: Tensor, donors: Tensor) -> Tensor:
        """The probabilities for `rows`, had they the extra columns of `donors`."""
        scores = [scorers[fold](donors) for scorers in self.discriminants]
        scores.append(self.networks(torch.cat([self.given[rows], self.extra[donors]], 1), fold))
        return blended(self.first.unseen[rows], scores, self.weights[fold]).exp()


def _weights(folds: Folds, offset: Tensor, scores: list[Tensor]) -> list[np.ndarray]:
    """Each fold's weights, from the other folds. One model stands alone if it does as well."""
    overall = best_weights(offset, scores, folds.y)
    fitted = [
        best_weights(offset[rows], [score[rows] for score in scores], folds.y[rows], overall)
        for rows in folds.train
    ]
    alone = np.array([folds.losses(offset + score) for score in scores[:-1]])
    best = alone.mean(1).argmin()
    cost = alone[best] - folds.losses(_blended(folds, offset, scores, fitted))
    return [np.eye(len(scores))[best]] * FOLDS if cost.mean() < folds.margin(cost) / 2 else fitted


def _blended(
    folds: Folds, offset: Tensor, scores: list[Tensor], weights: list[np.ndarray]
) -> Tensor:
    parts = zip(folds.test, weights, strict=True)
    return folds.gather([blended(offset[rows], [s[rows] for s in scores], w) for rows, w in parts])


def _discriminants(condition: Condition, axes: Tensor) -> list[list[Scorer]]:
    """Each model's scorer for each fold. A learned code says most along its first axes."""
    folds, count = condition.folds, axes.shape[1]
    clustered, models = min(count, CLUSTER_AXES), []
    for width in sorted({count, clustered, min(count, 32)}):
        fits = [
            Gaussians(axes[:, :width], condition.basis, folds.y, folds.classes, train)
            for train in folds.train
        ]
        models.append([fit.one_cluster() for fit in fits])
        if width <= clustered:
            models.append([fit.two_clusters() for fit in fits])
    if condition.switches.numel():
        models.append([_by_switch(condition, axes[:, :clustered], train) for train in folds.train])
    return models


def _by_switch(condition: Condition, axes: Tensor, train: Tensor) -> Scorer:
    """A discriminant for each state of one concept, since an embedding may mean two things.

    The concept is the one whose state most changes how the axes go with the first model's errors.
    """
    folds, rows = condition.folds, train.nonzero()[:SCREENED_ROWS, 0]
    errors = condition.errors[rows]
    x = functional.normalize(axes[rows], dim=0).float()
    signs = condition.switches[rows].float()
    signs = functional.normalize(signs - signs.mean(0), dim=0)
    evidence = [((sign[:, None] * x).T @ errors).square().sum() for sign in signs.T]
    on = condition.switches[:, torch.stack(evidence).argmax()]
    when_on, when_off = (
        Gaussians(axes, condition.basis, folds.y, folds.classes, train & state).one_cluster()
        if (train & state).sum() > condition.basis.shape[1] + folds.classes + 2 * axes.shape[1]
        else lambda rows: torch.zeros(len(rows), folds.classes)
        for state in (on, ~on)
    )
    return lambda rows: when_on(rows).where(on[rows, None], when_off(rows))


def _helps(
    folds: Folds, offset: Tensor, scores: Sequence[Tensor], weights: np.ndarray
) -> list[bool]:
    """Whether the blend is worse on unseen rows without each model, by a standard error."""
    loss = folds.losses(blended(offset, scores, weights))
    rises = [
        folds.losses(blended(offset, scores, weights * others)) - loss
        for others in 1 - np.eye(len(scores))
    ]
    return [rise.mean() > folds.margin(rise) / 2 for rise in rises]
