"""The nested, cross-fitted estimate of I(y; extra | given), in nats.

That information is H(y | given) - H(y | given, extra), and a classifier's log loss estimates an
entropy. But two separate classifiers err differently, and their difference can look like a leak.
Here the second model starts from the first one's logits and only adds to them, so the errors that
they share cancel. The estimate is the second model's gain in log likelihood on unseen rows, with
three amendments:

1. The second model may only have learned the given columns better. That gain remains when a row
   gets the extra columns of a twin, which is a row with the same given ones. The first model is
   credited with it.
2. A row without twins cannot be checked so. If such rows gain far more than those with few twins,
   their gain is set aside.
3. A fitted model loses about as much on unseen rows as it flatters on seen ones. So where there is
   a leak, the estimate moves midway between the two. The interval's lower end never does.

The first model predicts the label y from the `given` columns, usually the true concepts. The second
also reads the `extra` ones, as their principal *axes*. Both are fitted once for each of five folds,
and a row is *unseen* by the fit that left its fold out. `first.log_p.unseen` (rows, classes) holds
the first model's log probabilities from those fits. `folds.margin` gives half the width of the 95%
interval of a mean over rows.
"""

from dataclasses import dataclass

import numpy as np
import scipy  # its parts are slow to import, and load when they are first used
import torch
from torch import Tensor

from cbmlib.measures.blending import improved
from cbmlib.measures.columns import most_axes, principal_axes
from cbmlib.measures.first_model import FirstModel
from cbmlib.measures.sample import Sample
from cbmlib.measures.second_model import SecondModel

Z = 1.96  # standard errors in half a 95% interval
FEW_TWINS = 3
MIN_COMPARED = 40  # rows


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Gain(Sample):
    """The nested estimate in nats, with its own interval and with what an audit checks it by."""

    bounds: tuple[float, float]
    held_out: float  # the part of the mean that unseen rows have confirmed
    set_aside: float  # a gain that may come from `given` itself; only the upper bound has it
    entropy: np.ndarray  # H(y | given), by row
    axes: Tensor  # what the second model read
    reads_all: bool  # whether no axis had to be dropped
    among_twins: np.ndarray  # by row: its label's probability, less that with a twin's columns
    first_answers: np.ndarray  # by row: the class that the first model names
    second_answers: np.ndarray
    second_log_p: Tensor  # (rows, classes), on unseen rows

    @property
    def interval(self) -> tuple[float, float]:
        return self.bounds


@torch.no_grad()
def gain(first: FirstModel, extra: np.ndarray) -> Gain:
    """Estimate I(y; extra | given) for the columns `extra` (rows, d), given those of `first`."""
    folds = first.folds
    axes = principal_axes(extra, first.basis)
    varying_columns = int((extra != extra[0]).any(0).sum())
    axis_limit = most_axes(varying_columns, first.basis)

    log_p_first = log_p_second = first.log_p
    among_twins = np.zeros(len(folds.y))
    if axes.numel():  # otherwise `extra` is a linear function of what is given
        second = SecondModel(first, axes)
        log_p_second = second.log_p
        swapped = second.swapped_probabilities()
        log_p_first = improved(first.log_p, (swapped + 1e-12).log() - first.log_p.unseen, folds.y)
        rise = (log_p_second.unseen.exp() - swapped).gather(1, folds.y[:, None])[:, 0]
        among_twins = rise.double().numpy() * (first.twins > 0)

    first_losses = folds.losses(log_p_first.unseen)
    gains = first_losses - folds.losses(log_p_second.unseen)
    entropy = folds.losses(log_p_first.midway)
    adjustments = entropy - folds.losses(log_p_second.midway) - gains  # from unseen to midway
    adjustment = max(adjustments.mean(), 0.0)
    high = _upper_bound(first, gains, adjustment, axes.shape[1])

    set_aside = 0.0
    confirmed = _gains_without_lone_rows(gains, first_losses, first.twins)
    if confirmed is not None:
        set_aside = gains.mean() - confirmed.mean()
        gains = confirmed
        adjustments = adjustments * (first.twins > 0)

    held_out = gains.mean()
    margin = folds.margin(gains)
    # The adjustment rests on the models' form, so it needs a leak, and must stand out from noise.
    if held_out > margin and adjustments.mean() > 0:
        credit = adjustment**4 / (adjustment**4 + (margin / Z) ** 4)
        gains = gains + credit * adjustments
    return Gain(
        gains,
        folds.groups,
        bounds=(float(held_out - margin), high),
        held_out=float(held_out),
        set_aside=float(set_aside),
        entropy=entropy,
        axes=axes,
        reads_all=axis_limit == varying_columns or axes.shape[1] < axis_limit,
        among_twins=among_twins,
        first_answers=log_p_first.unseen.argmax(1).numpy(),
        second_answers=log_p_second.unseen.argmax(1).numpy(),
        second_log_p=log_p_second.unseen,
    )


def _upper_bound(first: FirstModel, gains: np.ndarray, adjustment: float, axes: int) -> float:
    """Return the interval's upper end: the mean gain, all its `adjustment`, and two errors.

    `gains` (rows,) are the gains on unseen rows, `adjustment` is what the third amendment could add
    to their mean, and `axes` is the number of axes. A negative mean counts as 0.

    One error is the sampling of rows. The other comes from the second model's fitting a centre for
    each class and axis, and no single row shows it. With m such parameters that the first model
    leaves open, its standard deviation is sqrt(m / 2) / training rows.
    """
    margin = first.folds.margin(gains)
    # The variance grows with the mean, so the adjustment widens the margin.
    sampling_error = margin * (1 + adjustment / max(gains.mean(), margin)) ** 0.5

    p = first.log_p.unseen.exp()
    class_sizes = p.sum(0) + 1e-6
    # This is the one-hot label's covariance under the first model, scaled by the class sizes. Its
    # squares add up to classes - 1 if that model knows nothing, and to 0 if it is always sure.
    doubt = (p.sum(0).diag() - p.T @ p) / (class_sizes[:, None] * class_sizes).sqrt()
    open_parameters = axes * doubt.square().sum()
    fitting_error = Z * float((open_parameters / 2).sqrt() / first.folds.train[0].sum())
    return float(max(gains.mean(), 0) + adjustment + np.hypot(sampling_error, fitting_error))


def _gains_without_lone_rows(
    gains: np.ndarray, first_losses: np.ndarray, twins: np.ndarray
) -> np.ndarray | None:
    """Let rows with few twins stand in for those with none, if those gain suspiciously much.

    A lone row has no twin that could expose a gain which only reflects the given columns. A real
    leak would take about the same share of the first model's loss in rows with few twins. If those
    get clearly less than half that share, return the reweighted gains, and otherwise None.

    The arrays are (rows,): each row's gain, the first model's log loss on it, and its number of
    twins among the training rows. In the result, the lone rows have 0, and those with few twins are
    scaled up to cover the lone rows' loss as well as their own.
    """
    lone = twins == 0
    rare = ~lone & (twins <= FEW_TWINS)
    if min(lone.sum(), rare.sum()) < MIN_COMPARED:
        return None
    if gains[lone].mean() <= Z * scipy.stats.sem(gains[lone]):
        return None
    lone_share = gains[lone].sum() / first_losses[lone].sum()
    shortfall = lone_share * first_losses[rare] / 2 - gains[rare]
    # "Clearly" is by three standard errors, plus three nats in all for gains too rare to show.
    if shortfall.mean() <= 3 * scipy.stats.sem(shortfall) + 3 / rare.sum():
        return None
    weights = np.where(lone, 0.0, 1.0)
    weights[rare] += first_losses[lone].sum() / first_losses[rare].sum()
    return gains * weights
