"""The nested, cross-fitted estimate of I(y; extra | given), in nats.

A first model predicts y from what is given. A second starts from its logits, and also reads the
extra columns. The estimate is the second one's gain in log likelihood.
"""

from dataclasses import dataclass
from functools import partial
from itertools import combinations
from math import comb

import numpy as np
import scipy  # its parts are slow to import, and load when they are first used
import torch
from torch import Tensor
from torch.nn import functional

from cbmlib.measures.arrays import pattern_ids
from cbmlib.measures.learners import (
    FOLDS,
    Folds,
    Gaussians,
    Networks,
    Scorer,
    Scores,
    basis_of,
    best_weights,
    blended,
    boosters,
    improved,
    most_axes,
    naive_bayes,
    network_inputs,
    principal_axes,
)
from cbmlib.measures.sample import Sample

# The first model: the label from what is given, as well as that can be done.

COMMON_ROWS = 30  # a pattern with this many rows gets a mean of its own
MAX_COMMON = 64
MAX_PARITIES_TRIED = 70_000  # all of 16 concepts, those of up to 5 of 25, or the pairs of 370
MAX_PARITIES_KEPT = 16
SCREENED_ROWS = 4000


class Condition:
    """`log_p` is the fitted log p(y | given). One condition serves any number of estimates."""

    def __init__(self, given: np.ndarray, folds: Folds) -> None:
        self.folds = folds
        given = given[:, (given != given[0]).any(0)].astype(float)
        self.patterns = torch.tensor(
            pattern_ids(given) if given.size else np.zeros(len(given), int)
        )
        counts = self.patterns.bincount()
        twins = self._labels_of_twins()
        self.twins = twins.sum(1).numpy()  # how many training rows share a row's pattern
        common = counts.argsort(descending=True, stable=True)[:MAX_COMMON]
        is_common = self.patterns[:, None] == common[counts[common] >= COMMON_ROWS]

        binary = bool(np.isin(given, (0, 1)).all())
        self.switches = torch.tensor(given[:, : given.shape[1] * binary] > 0)  # none if not 0/1
        self.log_p = self._smooth(given, binary)
        if binary and (parities := _missed_parities(given, self.errors, folds)).size:
            given = np.hstack([given, parities])
            self.log_p = self._smooth(given, binary)
        axes = principal_axes(given)
        self.basis = basis_of(np.hstack([given if binary else axes.numpy(), is_common]))
        self.inputs = torch.tensor(2 * given - 1).float() if binary else network_inputs(axes)
        if not is_common.any(1).all():  # otherwise counting is enough
            _, added = boosters(self.inputs, self.log_p.unseen, folds)
            self.log_p = improved(self.log_p, added, folds.y)
        self.log_p = self._with_counts(twins)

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

    def _labels_of_twins(self) -> Tensor:
        """(rows, classes): the labels of a row's fold's training rows that have its pattern."""
        folds, parts = self.folds, []
        for train, rows in zip(folds.train, folds.test, strict=True):
            table = torch.zeros(int(self.patterns.max()) + 1, folds.classes)
            cells = (self.patterns[train], folds.y[train])
            parts.append(table.index_put_(cells, torch.ones(()), True)[self.patterns[rows]])
        return folds.gather(parts)

    def _with_counts(self, counts: Tensor) -> Scores:
        """Adds the labels of those twins, as far as that helps."""
        folds, log_p = self.folds, self.log_p

        def updated(prior: Tensor, strength: float) -> Tensor:
            return (counts + strength * prior.exp() + 1e-12).log().log_softmax(1)

        strengths = [4.0**power for power in range(-3, 8)]
        best = min(strengths, key=lambda s: folds.losses(updated(log_p.unseen, s)).mean())
        return Scores(*(updated(own, best) for own in log_p))


def _missed_parities(x: np.ndarray, errors: Tensor, folds: Folds) -> np.ndarray:
    """The parities (rows, found) of 0/1 columns that go with `errors`, which networks miss."""
    k, order = x.shape[1], 1
    while order < k and sum(comb(k, size) for size in range(2, order + 2)) <= MAX_PARITIES_TRIED:
        order += 1
    subsets = [subset for size in range(2, order + 1) for subset in combinations(range(k), size)]
    if not subsets:
        return x[:, :0]
    members = torch.zeros(len(subsets), k)
    owners = [number for number, subset in enumerate(subsets) for _ in subset]
    members[owners, [column for subset in subsets for column in subset]] = 1

    rows = folds.shuffled(one_a_unit=True)[:SCREENED_ROWS]
    pattern, errors = pattern_ids(x[rows]), errors[rows] - errors[rows].mean(0)
    patterns = torch.tensor(x[rows][np.unique(pattern, return_index=True)[1]]).float()
    errors = errors / (errors.square().sum(0) + 1).sqrt()
    totals = errors.new_zeros(len(patterns), errors.shape[1])
    totals.index_add_(0, torch.tensor(pattern), errors)
    # A sum over odd rows is half the sum with signs, since the errors add up to 0.
    z = torch.cat([2 * (part @ patterns.T).fmod_(2) @ totals for part in members.split(512)])
    evidence = z.square().mean(1) * (freedom := errors.shape[1] - 1)
    best = evidence.argsort(descending=True)[:MAX_PARITIES_KEPT]
    found = best[evidence[best] > scipy.stats.chi2.isf(0.01 / len(subsets), freedom)]
    return x @ members[found].double().numpy().T % 2


# The second model: the first one's logits, plus what more columns say about the label.

CLUSTER_AXES = 128


class SecondModel:
    """Discriminants and a network on `axes`. `log_p` is the fitted log p(y | given, axes)."""

    def __init__(self, condition: Condition, axes: Tensor) -> None:
        folds, self.first = condition.folds, condition.log_p
        self.given, self.extra = condition.inputs, network_inputs(axes)
        self.discriminants = _discriminants(condition, axes)
        scores = [folds.scores(scorers) for scorers in self.discriminants]
        inputs = torch.cat([self.given, self.extra], 1)
        self.networks, added = boosters(inputs, self.first.unseen, folds)
        scores.append(Scores(added, added))  # a network can memorise, so it is never credited more

        unseen, seen = [score.unseen for score in scores], [score.seen for score in scores]
        self.weights = _weights(folds, self.first.unseen, unseen)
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


# The estimate: the second model's log likelihood minus the first one's, with its interval.

Z = 1.96
FEW_TWINS = 3
MIN_COMPARED = 40  # rows


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Gain(Sample):
    """An estimate in nats. `held_out` is the part of it that unseen rows have confirmed."""

    held_out: float
    bounds: tuple[float, float]
    entropy: np.ndarray  # H(y | given), by row
    set_aside: float  # a gain that may come from `given` itself; only the upper bound has it
    axes: Tensor  # what the second model read
    reads_all: bool  # or else some axes were dropped
    among_twins: np.ndarray  # by row: its label's probability, less that with a twin's columns
    answers: np.ndarray  # (2, rows): the class that each model names

    @property
    def interval(self) -> tuple[float, float]:
        return self.bounds


@torch.no_grad()
def gain(condition: Condition, extra: np.ndarray) -> Gain:
    """I(y; extra | given), for the columns `extra` (rows, d)."""
    folds, axes = condition.folds, principal_axes(extra, condition.basis)
    first = second = condition.log_p
    among_twins = np.zeros(len(folds.y))
    if axes.numel():  # otherwise `extra` is a linear function of what is given
        model = SecondModel(condition, axes)
        second, borrowed = model.log_p, _borrowed(condition, model)
        # A gain that survives the swap is no leak, so the first model gets the credit for it.
        first = improved(first, (borrowed + 1e-12).log() - first.unseen, folds.y)
        rise = (second.unseen.exp() - borrowed).gather(1, folds.y[:, None])[:, 0]
        among_twins = rise.double().numpy() * (condition.twins > 0)
    varying = int((extra != extra[0]).any(0).sum())
    most = most_axes(varying, condition.basis)
    room = folds.losses(first.unseen)
    unseen = room - folds.losses(second.unseen)
    # Fitting costs as much on unseen rows as it flatters on seen ones, so the truth lies midway.
    entropy = folds.losses(first.midway)
    adjustment = entropy - folds.losses(second.midway) - unseen
    held_out, margin, size = unseen.mean(), folds.margin(unseen), max(adjustment.mean(), 0.0)
    wider = margin * (1 + size / max(held_out, margin)) ** 0.5  # the variance grows with the mean
    high = max(held_out, 0) + size + np.hypot(wider, Z * _noise(condition, axes.shape[1]))

    set_aside = 0.0
    if (confirmed := _without_lone_rows(condition, unseen, room)) is not None:
        set_aside = held_out - confirmed.mean()
        unseen, adjustment = confirmed, adjustment * (condition.twins > 0)
        held_out, margin = unseen.mean(), folds.margin(unseen)
    # The adjustment rests on the models' form, so it needs a leak, and must stand out from noise.
    credit = size**4 / (size**4 + (margin / Z) ** 4) if held_out > margin else 0.0
    return Gain(
        unseen + credit * (adjustment if adjustment.mean() > 0 else 0),
        folds.groups,
        held_out=float(held_out),
        bounds=(float(held_out - margin), float(high)),
        entropy=entropy,
        set_aside=float(set_aside),
        axes=axes,
        reads_all=most == varying or axes.shape[1] < most,
        among_twins=among_twins,
        answers=np.stack([own.unseen.argmax(1).numpy() for own in (first, second)]),
    )


def _without_lone_rows(
    condition: Condition, gains: np.ndarray, room: np.ndarray
) -> np.ndarray | None:
    """The gains, with rows of rare patterns standing in for lone rows, if those gain far more.

    A lone row has a pattern that no training row has, so no donor can expose a gain that only
    reflects `given`. A real leak would take about the same share of the first model's loss,
    `room`, where a pattern was met once or twice.
    """
    lone = condition.twins == 0
    rare = ~lone & (condition.twins <= FEW_TWINS)
    if min(lone.sum(), rare.sum()) < MIN_COMPARED or gains[lone].mean() <= Z * scipy.stats.sem(
        gains[lone]
    ):
        return None
    shortfall = gains[lone].sum() / room[lone].sum() * room[rare] / 2 - gains[rare]
    if shortfall.mean() <= 3 * scipy.stats.sem(shortfall) + 3 / rare.sum():
        return None
    return gains * (~lone + rare * room[lone].sum() / room[rare].sum())


def _borrowed(condition: Condition, model: SecondModel) -> Tensor:
    """The second model's probabilities, averaged over the extra columns of other rows.

    Those are training rows with the same pattern, or any training rows if there are none.
    """
    folds, parts = condition.folds, []
    for fold, rows in enumerate(folds.test):
        donors = folds.donors(fold, condition.patterns)
        parts.append(torch.stack([model.with_donors(fold, rows, own) for own in donors]).mean(0))
    return folds.gather(parts)


def _noise(condition: Condition, axes: int) -> float:
    """The standard error from fitting a centre per class and axis, which no single row shows.

    With m such parameters that the first model leaves open, it is sqrt(m / 2) / training rows.
    """
    p = condition.log_p.unseen.exp()
    shares = p.sum(0) + 1e-6
    doubt = (p.sum(0).diag() - p.T @ p) / (shares[:, None] * shares).sqrt()
    return float((axes * doubt.square().sum() / 2).sqrt() / condition.folds.train[0].sum())


# From concept to concept: I(c_j; concept i's columns | c_i).


@torch.no_grad()
def leaks_from(source: int, columns: np.ndarray, codes: np.ndarray, folds: Folds) -> np.ndarray:
    """Each unseen row's gain in log likelihood (rows, k), for the states `codes` (rows, k).

    Counts give p(c_j | c_source). One network for all j adds to them, so a row of the matrix
    costs one fit.
    """
    states, sizes = torch.tensor(codes), torch.tensor(codes.max(0) + 1)
    own = functional.one_hot(states[:, source])
    axes = principal_axes(columns, basis_of(own.numpy()))
    if not axes.numel():
        return np.zeros(codes.shape)
    x = torch.cat([own.float(), network_inputs(axes)], 1)

    # Every concept's states lie side by side on one axis.
    owner, targets = torch.repeat_interleave(sizes), states + sizes.cumsum(0) - sizes
    members = functional.one_hot(owner).float()
    present = torch.zeros(len(x), len(owner)).scatter_(1, targets, 1)
    prior = (present.sum(0) + 0.5) / len(x)  # counts for one row
    tables = [(own[train].T.float() @ present[train] + prior).log() for train in folds.train]
    offsets = torch.stack(tables)  # (folds, the source's states, all states)
    networks = Networks(FOLDS, (x.shape[1], 64, 32, len(owner)), folds.seed)

    def losses(logits: Tensor, rows: Tensor) -> Tensor:
        logits = logits.clamp(-40, 40)
        return (logits.exp() @ members).log() - logits.gather(-1, targets[rows])

    def loss(networks: Networks, rows: Tensor) -> Tensor:
        offset = offsets[torch.arange(FOLDS)[:, None], states[rows, source]]
        return losses(offset + networks(x[rows]), rows).sum(2).mean(1)

    networks.fit(loss, folds.train & ~folds.stop, folds.stop)
    parts = []
    for fold, rows in enumerate(folds.test):
        offset, donors = offsets[fold, states[rows, source]], folds.donors(fold, states[:, source])
        read, *swapped = (losses(offset + networks(x[r], fold), rows) for r in (rows, *donors))
        borrowed = np.log(len(swapped)) - (-torch.stack(swapped)).logsumexp(0)
        parts.append(torch.stack([read, losses(offset, rows), borrowed], 1))
    read, counted, borrowed = folds.gather(parts).double().unbind(1)
    # The network may only have mended the counts, which shows with other rows' columns too.
    return (counted.where(counted.mean(0) < borrowed.mean(0), borrowed) - read).numpy()
