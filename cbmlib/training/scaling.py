"""Standardising the inputs of a model, by their numbers alone and not by where they came from.

The setting `standardise` chooses how:

- True gives each column the mean 0 and the spread 1 on the training rows.
- "wide" gives columns the mean and the spread 0.25. An embedding's columns share one divisor.
- "floored" is like True, but divides no column by less than a tenth of the median spread.

A column's spread is its standard deviation. An embedding is a set of many correlated columns on one
scale, such as a network's features. A `sample` is (rows, columns), with at most `SAMPLE` rows.
"""

import numpy as np
import torch

from cbmlib.data import ConceptData
from cbmlib.data.base import blocks
from cbmlib.models import ConceptModel

WIDE = 64  # columns
WIDE_SPREAD = 0.25  # of wide inputs after scaling, which is about that of a ResNet's own features
SAMPLE = 1000  # rows, or columns, are enough to tell what kind of numbers these are
# What makes wide inputs an embedding.
MIN_DENSE = 16  # columns that vary in most rows
MAX_SPREAD_RATIO = 5  # nine in ten of those are within this factor of their median spread
MIN_REDUNDANCY = 0.003  # their mean squared correlation above chance; real ones have 0.014 to 0.1
OTHER_UNIT = 20  # a column whose spread is off the median by this factor has a unit of its own


def is_embedding(x: np.ndarray) -> bool:
    """Say whether `x` has many related columns on one scale, as a network's features or pixels."""
    if x.shape[1] < WIDE:
        return False
    sample = _sample(x[:, :: 1 + x.shape[1] // SAMPLE])
    dense = sample[:, _is_dense(sample)]
    if dense.shape[1] < MIN_DENSE:
        return False
    spread = dense.std(0)
    has_one_scale = np.quantile(spread, 0.9) < MAX_SPREAD_RATIO * np.median(spread)
    correlations = np.corrcoef(dense.T)[np.triu_indices(dense.shape[1], 1)]
    redundancy = np.square(correlations).mean() - 1 / (len(dense) - 1)
    return bool(has_one_scale and redundancy > MIN_REDUNDANCY)


def fit_scales(model: ConceptModel, data: ConceptData) -> None:
    """Set the centre and the spread of each input column from the training rows."""
    x = data["train"].features
    method = model.spec.settings.standardise
    centre = x.mean(0, dtype=float)
    spread = np.sqrt(sum(np.square(block - centre).sum(0) for block in blocks(x)) / len(x))
    # A floor keeps features that are nearly constant in training from exploding later.
    floored = spread.clip(min=0.1 * float(np.median(spread)) or 1.0)
    if method == "floored":
        spread = floored
    elif method == "wide" and is_embedding(x):
        spread = _shared_spread(_sample(x), spread)
    else:  # each column of a table has a unit of its own
        if is_embedding(x):
            spread = np.where(_is_dormant(_sample(x)), floored, spread)
        spread[np.ptp(x, axis=0) == 0] = 1
    if method == "wide":
        centre = centre - spread  # around a mean of 0, a CEM would gain little from interventions
        spread = spread / WIDE_SPREAD
    model.centre.copy_(torch.from_numpy(centre))
    model.spread.copy_(torch.from_numpy(spread))


def _shared_spread(sample: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Give an embedding's columns one spread, but for any in another unit, such as an added age.

    Its small columns are mostly noise, which a spread of their own would magnify. `spread` and the
    result are (columns,), and the shared value is a root mean square. A dormant column is small
    because it seldom fires, and not because of its unit, so it gets the shared value too.
    """
    typical = np.median(spread[_is_dense(sample)])
    is_larger = spread > typical * OTHER_UNIT
    is_smaller = (spread < typical / OTHER_UNIT) & ~_is_dormant(sample)
    has_own_unit = is_larger | is_smaller
    shared = np.sqrt(np.square(spread[~has_own_unit]).mean())
    return np.where(has_own_unit, spread, shared)


def _sample(x: np.ndarray) -> np.ndarray:
    """Take rows at even distances, since `x` may be too large to copy."""
    return x[:: 1 + len(x) // SAMPLE].astype(float)


def _is_dense(sample: np.ndarray) -> np.ndarray:
    """Mark the columns that vary among the middle half of their values."""
    low, high = np.quantile(sample, [0.25, 0.75], axis=0)
    return low < high


def _is_dormant(sample: np.ndarray) -> np.ndarray:
    """Mark the columns that behave like a network's unit that seldom or never fires.

    A rare flag or count is not among them, which its whole numbers show.
    """
    spread = sample.std(0)
    is_rounding_error = spread <= 1e-6 * np.median(spread)
    is_whole = (sample == sample.round()).all(0)
    return is_rounding_error | (~_is_dense(sample) & ~is_whole)
