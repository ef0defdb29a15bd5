"""The first model: the label from what is given, as well as that can be done."""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cbmlib.measures.arrays import pattern_ids
from cbmlib.measures.nested.blend import best_weights, blended
from cbmlib.measures.nested.columns import basis_of, network_inputs, principal_axes
from cbmlib.measures.nested.discriminants import Gaussians, naive_bayes
from cbmlib.measures.nested.folds import FOLDS, Folds, Scores
from cbmlib.measures.nested.interactions import missed_parities
from cbmlib.measures.nested.network import boosters

COMMON_ROWS = 30  # a pattern with this many rows gets a mean of its own
MAX_COMMON = 64


class Condition:
    """`log_p` is the fitted log p(y | given). One condition serves any number of estimates."""

    def __init__(self, given: np.ndarray, folds: Folds) -> None:
        self.folds = folds
        given = given[:, (given != given[0]).any(0)].astype(float)
        self.patterns = torch.tensor(
            pattern_ids(given) if given.size else np.zeros(len(given), int)
        )
        counts = self.patterns.bincount()
        trained = [self.patterns[train].bincount(minlength=len(counts)) for train in folds.train]
        self.twins = folds.gather(  # how many of its fold's training rows share a row's pattern
            [met[self.patterns[rows]] for met, rows in zip(trained, folds.test, strict=True)]
        ).numpy()
        common = counts.argsort(descending=True, stable=True)[:MAX_COMMON]
        is_common = self.patterns[:, None] == common[counts[common] >= COMMON_ROWS]

        binary = bool(np.isin(given, (0, 1)).all())
        self.switches = torch.tensor(given[:, : given.shape[1] * binary] > 0)  # none if not 0/1
        self.log_p = self._smooth(given, binary)
        if binary and (parities := missed_parities(given, self.errors, folds.seed)).size:
            given = np.hstack([given, parities])
            self.log_p = self._smooth(given, binary)
        axes = principal_axes(given, basis_of(given[:, :0]))
        self.basis = basis_of(np.hstack([given if binary else axes.numpy(), is_common]))
        self.inputs = torch.tensor(2 * given - 1).float() if binary else network_inputs(axes)
        if not is_common.any(1).all():  # otherwise counting is enough
            self.log_p = self._boosted(self.log_p)
        self.log_p = self._with_counts(self.log_p)

    @property
    def errors(self) -> Tensor:
        """The one-hot labels, less their probabilities on unseen rows."""
        return functional.one_hot(self.folds.y, self.folds.classes) - self.log_p.unseen.exp()

    def _smooth(self, given: np.ndarray, binary: bool) -> Scores:
        folds, constant = self.folds, basis_of(given[:, :0])
        sizes = [folds.y[train].bincount(minlength=folds.classes) + 0.5 for train in folds.train]
        prior = folds.gather(
            [size.log().expand(len(rows), -1) for size, rows in zip(sizes, folds.test, strict=True)]
        )
        axes = principal_axes(given, constant)
        if not axes.numel():
            return Scores(prior.log_softmax(1), prior.log_softmax(1))
        fits = [Gaussians(axes, constant, folds.y, folds.classes, train) for train in folds.train]
        models = [folds.scores([fit.one_cluster() for fit in fits])]
        if binary:
            fit = partial(naive_bayes, torch.tensor(given).float(), folds.y, folds.classes)
            options = (
                folds.scores([fit(train, strength) for train in folds.train])
                for strength in (0.1, 1, 2, 4, 8, 32)
            )
            models.append(min(options, key=lambda model: folds.losses(prior + model.unseen).mean()))
        unseen, seen = zip(*models, strict=True)
        weights = best_weights(prior, unseen, folds.y)
        return Scores(blended(prior, unseen, weights), blended(prior, seen, weights))

    def _boosted(self, log_p: Scores) -> Scores:
        folds = self.folds
        networks = boosters(self.inputs, log_p.unseen, folds.y, folds.train, folds.stop, folds.seed)
        added = folds.gather([networks(self.inputs[folds.test[f]], f) for f in range(FOLDS)])
        weights = best_weights(log_p.unseen, [added], folds.y)
        return Scores(*(blended(own, [added], weights) for own in log_p))

    def _with_counts(self, log_p: Scores) -> Scores:
        """Adds the labels of training rows with the same pattern, as far as that helps."""
        folds, parts = self.folds, []
        for train, rows in zip(folds.train, folds.test, strict=True):
            table = torch.zeros(int(self.patterns.max()) + 1, folds.classes)
            cells = (self.patterns[train], folds.y[train])
            parts.append(table.index_put_(cells, torch.ones(()), True)[self.patterns[rows]])
        counts = folds.gather(parts)

        def updated(prior: Tensor, strength: float) -> Tensor:
            return (counts + strength * prior.exp() + 1e-12).log().log_softmax(1)

        strengths = [4.0**power for power in range(-3, 8)]
        best = min(strengths, key=lambda s: folds.losses(updated(log_p.unseen, s)).mean())
        return Scores(*(updated(own, best) for own in log_p))
