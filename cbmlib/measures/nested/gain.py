"""The estimate: the second model's log likelihood minus the first one's, with its interval."""

from dataclasses import dataclass

import numpy as np
import torch

from cbmlib.measures.nested.blend import best_weights, blended
from cbmlib.measures.nested.columns import principal_axes
from cbmlib.measures.nested.condition import Condition
from cbmlib.measures.nested.folds import Scores
from cbmlib.measures.nested.second import SecondModel
from cbmlib.measures.sample import Sample

DONORS = 8
Z = 1.96


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Gain(Sample):
    """An estimate in nats. `held_out` is the part of it that unseen rows have confirmed."""

    held_out: float
    bounds: tuple[float, float]
    entropy: np.ndarray  # H(y | given), by row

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
    unseen = folds.losses(first.unseen) - folds.losses(second.unseen)
    held_out, margin = unseen.mean(), folds.margin(unseen)

    # Fitting costs as much on unseen rows as it flatters on seen ones, so the truth lies midway.
    entropy = folds.losses(first.midway)
    correction = entropy - folds.losses(second.midway) - unseen
    size = max(correction.mean(), 0.0)
    # It rests on the models' form, so it needs a leak to correct, and must stand out from noise.
    credit = size**2 / (size**2 + (margin / Z) ** 2) if held_out > margin else 0.0
    values = unseen + credit * correction

    # A gain's variance grows in step with its mean.
    wider = margin * (1 + size / max(held_out, margin)) ** 0.5
    high = max(held_out, 0) + size + np.hypot(wider, Z * _noise(condition, axes.shape[1]))
    bounds = float(held_out - margin), float(high)
    return Gain(values, folds.groups, held_out=float(held_out), bounds=bounds, entropy=entropy)


def _with_borrowed(condition: Condition, model: SecondModel) -> Scores:
    """The first model, improved by whatever the second has learned about `given` alone.

    The second model is averaged over the extra columns of training rows with the same pattern, or
    of any training rows if there are none. A gain that survives this swap is not a leak.
    """
    folds, generator = condition.folds, torch.Generator().manual_seed(condition.folds.seed)
    parts = []
    for fold, rows in enumerate(folds.test):
        pool = folds.train[fold].nonzero()[:, 0]
        patterns, order = condition.patterns[pool].sort(stable=True)
        start, end = (
            torch.searchsorted(patterns, condition.patterns[rows], right=right)
            for right in (False, True)
        )
        start, count = start.where(end > start, 0), (end - start).where(end > start, len(pool))
        draws = start + torch.randint(2**31, (DONORS, len(rows)), generator=generator) % count
        swapped = torch.stack([model.with_donors(fold, rows, pool[order[draw]]) for draw in draws])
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
