"""The estimate: the second model's log likelihood minus the first one's, with its interval."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.stats import sem

from cbmlib.measures.nested.blend import best_weights, blended
from cbmlib.measures.nested.columns import principal_axes
from cbmlib.measures.nested.condition import Condition
from cbmlib.measures.nested.folds import Scores
from cbmlib.measures.nested.second import SecondModel
from cbmlib.measures.sample import Sample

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

    @property
    def interval(self) -> tuple[float, float]:
        return self.bounds


@torch.no_grad()
def gain(condition: Condition, extra: np.ndarray) -> Gain:
    folds, axes = condition.folds, principal_axes(extra, condition.basis)
    first = second = condition.log_p
    if axes.numel():  # otherwise `extra` is a linear function of what is given
        model = SecondModel(condition, axes)
        first, second = _with_borrowed(condition, model), model.log_p
    room = folds.losses(first.unseen)
    unseen = room - folds.losses(second.unseen)
    # Fitting costs as much on unseen rows as it flatters on seen ones, so the truth lies midway.
    entropy = folds.losses(first.midway)
    correction = entropy - folds.losses(second.midway) - unseen
    held_out, margin, size = unseen.mean(), folds.margin(unseen), max(correction.mean(), 0.0)
    wider = margin * (1 + size / max(held_out, margin)) ** 0.5  # the variance grows with the mean
    high = max(held_out, 0) + size + np.hypot(wider, Z * _noise(condition, axes.shape[1]))

    set_aside = 0.0
    if (confirmed := _without_lone_rows(condition, unseen, room)) is not None:
        set_aside = held_out - confirmed.mean()
        unseen, correction = confirmed, correction * (condition.twins > 0)
        held_out, margin = unseen.mean(), folds.margin(unseen)
    # The correction rests on the models' form, so it needs a leak, and must stand out from noise.
    credit = size**4 / (size**4 + (margin / Z) ** 4) if held_out > margin else 0.0
    return Gain(
        unseen + credit * (correction if correction.mean() > 0 else 0),
        folds.groups,
        held_out=float(held_out),
        bounds=(float(held_out - margin), float(high)),
        entropy=entropy,
        set_aside=float(set_aside),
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
    if min(lone.sum(), rare.sum()) < MIN_COMPARED or gains[lone].mean() <= Z * sem(gains[lone]):
        return None
    shortfall = gains[lone].sum() / room[lone].sum() * room[rare] / 2 - gains[rare]
    if shortfall.mean() <= 3 * sem(shortfall) + 3 / rare.sum():
        return None
    return gains * (~lone + rare * room[lone].sum() / room[rare].sum())


def _with_borrowed(condition: Condition, model: SecondModel) -> Scores:
    """The first model, improved by whatever the second has learned about `given` alone.

    The second model is averaged over the extra columns of training rows with the same pattern, or
    of any training rows if there are none. A gain that survives this swap is not a leak.
    """
    folds, parts = condition.folds, []
    for fold, rows in enumerate(folds.test):
        donors = folds.donors(fold, condition.patterns)
        swapped = torch.stack([model.with_donors(fold, rows, drawn) for drawn in donors])
        parts.append((swapped.mean(0) + 1e-12).log())
    change = folds.gather(parts) - condition.log_p.unseen
    weights = best_weights(condition.log_p.unseen, [change], folds.y)
    return Scores(*(blended(own, [change], weights) for own in condition.log_p))


def _noise(condition: Condition, axes: int) -> float:
    """The standard error from fitting a centre per class and axis, which no single row shows.

    With m such parameters that the first model leaves open, it is sqrt(m / 2) / training rows.
    """
    p = condition.log_p.unseen.exp()
    shares = p.sum(0) + 1e-6
    doubt = (p.sum(0).diag() - p.T @ p) / (shares[:, None] * shares).sqrt()
    return float((axes * doubt.square().sum() / 2).sqrt() / condition.folds.train[0].sum())
