"""The nested estimator's first model, which predicts the label from the given columns alone.

Whatever it fails to learn of them, the second model may seem to discover, and that would read as
a leak. So it is built in four steps, each of which mends the errors of the last:

1. It blends a linear discriminant with naive Bayes.
2. It searches for parities of 0/1 columns, which neither those nor a network would learn.
3. It adds a small network.
4. It adds the counted labels of a row's twins.

A *pattern* is one distinct row of the given columns. A row's *twins* are the training rows of its
fold that have its pattern. The *parity* of some 0/1 columns is their sum modulo 2, or XOR.

The given columns are usually the true concepts. The second model adds a representation to them,
and what it gains over this one is the estimate of leakage.

Every fit is made once for each of five `folds` of the rows. `folds.train` (folds, rows) masks the
rows that each is fitted on, `folds.test` numbers those that it leaves out, and `folds.y` holds the
labels. `folds.gather` joins one result for each fold's test rows, in the rows' own order. `Scores`
are two tables (rows, classes): `unseen` from the fit that left each row out, and `seen` from one
that did not. `folds.losses` gives each row's log loss.
"""

from functools import cached_property
from itertools import combinations
from math import comb

import numpy as np
import scipy  # its parts are slow to import, and load when they are first used
import torch
from torch import Tensor
from torch.nn import functional

from cbmlib.measures.arrays import pattern_ids
from cbmlib.measures.blending import best_weights, blended, improved
from cbmlib.measures.columns import basis_of, constant_basis, network_inputs, principal_axes
from cbmlib.measures.discriminants import Gaussians, inverse_gram, naive_bayes
from cbmlib.measures.folds import Folds, Scores
from cbmlib.measures.networks import boost

COMMON_ROWS = 30  # a pattern with this many rows gets a mean of its own
MAX_COMMON = 64
MAX_PARITIES_TRIED = 70_000  # all of 16 concepts, those of up to 5 of 25, or the pairs of 370
MAX_PARITIES_KEPT = 16
SCREENED_ROWS = 4000  # the most that a search among columns reads


class FirstModel:
    """The fit of the label to the columns `given`. One serves any number of estimates.

    Attributes
    ----------
    log_p : Scores
        The fitted log p(y | given).
    patterns : Tensor (rows,)
        The number of each row's pattern.
    twins : array (rows,)
        How many twins each row has.
    basis : Tensor (rows, terms)
        It spans the given columns, their parities, and an indicator of each common pattern.
    inputs : Tensor (rows, columns)
        The given columns as a network reads them.
    switches : Tensor (rows, columns)
        The given columns as booleans, if all are 0/1. Otherwise it has no columns.
    """

    def __init__(self, given: np.ndarray, folds: Folds) -> None:
        self.folds = folds
        given = given[:, (given != given[0]).any(0)].astype(float)
        is_binary = bool(np.isin(given, (0, 1)).all())
        no_columns = given[:, :0]
        self.switches = torch.tensor(given if is_binary else no_columns).bool()
        patterns = pattern_ids(given) if given.size else np.zeros(len(given), int)
        self.patterns = torch.tensor(patterns)
        pattern_rows = self.patterns.bincount()
        commonest = pattern_rows.argsort(descending=True, stable=True)[:MAX_COMMON]
        common = commonest[pattern_rows[commonest] >= COMMON_ROWS]
        in_common_pattern = self.patterns[:, None] == common  # (rows, common patterns)

        self.log_p = _blend_discriminants(given, is_binary, folds)
        if is_binary:
            parities = _missed_parities(given, self.errors, folds)
            if parities.size:
                given = np.hstack([given, parities])
                self.log_p = _blend_discriminants(given, is_binary, folds)
            self.inputs = torch.tensor(2 * given - 1).float()
            self.basis = basis_of(np.hstack([given, in_common_pattern]))
        else:
            axes = principal_axes(given)
            self.inputs = network_inputs(axes)
            self.basis = basis_of(np.hstack([axes.numpy(), in_common_pattern]))

        if not in_common_pattern.any(1).all():  # otherwise counting is enough
            _, added = boost(self.log_p.unseen, self.inputs, folds)
            self.log_p = improved(self.log_p, added, folds.y)

        label_counts = _count_labels_of_twins(self.patterns, folds)
        self.twins = label_counts.sum(1).numpy()
        self.log_p = _with_counts(self.log_p, label_counts, folds)

    @property
    def errors(self) -> Tensor:
        """The one-hot labels, less their probabilities on unseen rows."""
        return self.folds.one_hot - self.log_p.unseen.exp()

    @cached_property
    def inverses(self) -> list[Tensor]:
        """The `inverse_gram` of the basis in each fold's training rows."""
        return [inverse_gram(self.basis, train) for train in self.folds.train]

    def gaussians(self, axes: Tensor) -> list[Gaussians]:
        """Fit the `axes` to the basis and the class, once for each fold."""
        return [
            Gaussians(axes, self.basis, self.folds, train, inverse)
            for train, inverse in zip(self.folds.train, self.inverses, strict=True)
        ]

    def similarities(self, rows: Tensor) -> Tensor:
        """Return the cosine between the centred given columns of each two of the `rows`."""
        inputs = self.inputs[rows]
        directions = functional.normalize(inputs - inputs.mean(0), dim=1)
        return directions @ directions.T


def _blend_discriminants(given: np.ndarray, is_binary: bool, folds: Folds) -> Scores:
    """Return log p(y | given) by a linear discriminant, blended with naive Bayes if `is_binary`.

    `is_binary` says that all the columns are 0/1. The models' log likelihoods are added to the log
    of the class sizes, with the weights that predict unseen rows best.
    """
    log_sizes = []
    for train, test in zip(folds.train, folds.test, strict=True):
        # Half a row is added, so that a class without training rows has a finite log.
        class_sizes = folds.y[train].bincount(minlength=folds.classes) + 0.5
        log_sizes.append(class_sizes.log().expand(len(test), -1))
    prior = folds.gather(log_sizes)
    constant = constant_basis(len(given))
    # These are the principal components of the standardised columns, if any column varies.
    axes = principal_axes(given, constant)
    if not axes.numel():
        return Scores(prior.log_softmax(1), prior.log_softmax(1))

    # One Gaussian cluster a class, with a shared covariance, is a linear discriminant.
    linear = [Gaussians(axes, constant, folds, train).one_cluster() for train in folds.train]
    models = [folds.scores(linear)]
    if is_binary:
        x = torch.tensor(given).float()
        # Naive Bayes smooths each class's rates by `strength` rows of the overall rates.
        candidates = (
            folds.scores([naive_bayes(x, folds, train, strength) for train in folds.train])
            for strength in (0.1, 1, 2, 4, 8, 32)
        )
        models.append(min(candidates, key=lambda model: folds.losses(prior + model.unseen).mean()))
    unseen, seen = zip(*models, strict=True)
    weights = best_weights(prior, unseen, folds.y)
    return Scores(blended(prior, unseen, weights), blended(prior, seen, weights))


def _missed_parities(x: np.ndarray, errors: Tensor, folds: Folds) -> np.ndarray:
    """Return, as new columns, the parities of the 0/1 columns `x` that go with a model's `errors`.

    `errors` (rows, classes) are the one-hot labels less the model's probabilities. Each subset of
    columns gets a chi-square test, at a level of 1% for all of them together.
    """
    members = _small_subsets(x.shape[1])
    if not len(members):
        return x[:, :0]
    # The test needs independent rows, so it takes only one of any group, such as a patient's.
    rows = folds.shuffled(independent=True)[:SCREENED_ROWS]
    errors = errors[rows] - errors[rows].mean(0)
    # So scaled, a class's errors sum with random signs to about a standard normal. The added 1
    # keeps a class with hardly any error from looking significant.
    errors = errors / (errors.square().sum(0) + 1).sqrt()

    # Equal rows have equal parities, so their errors are summed first.
    distinct, pattern_of_row = np.unique(x[rows], axis=0, return_inverse=True)
    patterns = torch.tensor(distinct).float()
    totals = errors.new_zeros(len(patterns), folds.classes)
    totals.index_add_(0, torch.tensor(pattern_of_row.ravel()), errors)

    # The errors add up to 0, so their sum with a parity's signs is twice that over its odd rows.
    # `z` is (subsets, classes), and is computed 512 subsets at a time to bound the memory.
    z = torch.cat([2 * (subsets @ patterns.T).fmod_(2) @ totals for subsets in members.split(512)])
    freedom = folds.classes - 1  # since a row's errors add up to 0 over the classes too
    chi_squares = z.square().mean(1) * freedom
    best = chi_squares.argsort(descending=True)[:MAX_PARITIES_KEPT]
    significant = best[chi_squares[best] > scipy.stats.chi2.isf(0.01 / len(members), freedom)]
    return x @ members[significant].double().numpy().T % 2


def _small_subsets(k: int) -> Tensor:
    """Return a 0/1 row for each pair of k columns, each triple, and so on while they are few."""
    subsets: list[tuple[int, ...]] = []
    for size in range(2, k + 1):
        if len(subsets) + comb(k, size) > MAX_PARITIES_TRIED:
            break
        subsets += combinations(range(k), size)
    rows = [row for row, subset in enumerate(subsets) for _ in subset]
    columns = [column for subset in subsets for column in subset]
    members = torch.zeros(len(subsets), k)
    members[rows, columns] = 1
    return members


def _count_labels_of_twins(patterns: Tensor, folds: Folds) -> Tensor:
    """Count (rows, classes) the labels of the training rows that share each row's pattern.

    `patterns` (rows,) numbers each row's pattern from 0. A row's own label is never counted.
    """
    by_fold = []
    for train, test in zip(folds.train, folds.test, strict=True):
        table = torch.zeros(int(patterns.max()) + 1, folds.classes)
        table.index_put_((patterns[train], folds.y[train]), torch.ones(()), accumulate=True)
        by_fold.append(table[patterns[test]])
    return folds.gather(by_fold)


def _with_counts(log_p: Scores, label_counts: Tensor, folds: Folds) -> Scores:
    """Update `log_p` by the counted labels of each row's twins (rows, classes).

    Its probabilities are a Dirichlet prior, whose strength is the number of twins that it is worth.
    Of the strengths from 1/64 to 16,384, the one that predicts unseen rows best is taken.
    """

    def posterior(prior: Tensor, strength: float) -> Tensor:
        return (label_counts + strength * prior.exp() + 1e-12).log().log_softmax(1)

    strengths = [4.0**power for power in range(-3, 8)]
    losses = [folds.losses(posterior(log_p.unseen, strength)).mean() for strength in strengths]
    best = strengths[np.argmin(losses)]
    return Scores(posterior(log_p.unseen, best), posterior(log_p.seen, best))
