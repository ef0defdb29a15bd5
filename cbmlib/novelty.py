"""Marking inputs that are unlike a model's training rows.

Two squared distances are taken on the model's features: a table's numbers, or the embedding of an
image or a text. Each has a threshold from the validation rows, and passing either marks the row.

- The *overall* one is the Mahalanobis distance from all training rows. It finds wild inputs.
- The *relative* one is the Mahalanobis distance from the nearest class, less that from all rows
  (Ren et al., 2021). It finds inputs that look ordinary, but like none of the classes.

No row is stored, and no mean of fewer than `CROWD` units. A *unit* is a group of rows, such as a
patient's, or else a row.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save as to_bytes

from cbmlib.data import ConceptData
from cbmlib.environment import atomic_path
from cbmlib.errors import CbmlibError
from cbmlib.models import ConceptModel
from cbmlib.models.inputs import Inputs, as_inputs, batches
from cbmlib.models.wrapping import require_trained_on

FORMAT_VERSION = 1
VERSION_KEY = "cbmlib_novelty_format_version"  # in the file's header
ONE_IN = 20  # at most one in so many ordinary rows is marked, on average
OVERALL_SHARE = 0.2  # of those, by the overall distance
CROWD = 5
MOST_AXES = 256
MOST_WEIGHTS = 2**20  # features times axes, which bounds the file's size
MOST_ROWS = 10_000  # of each split
MOST_CELLS = 2**25  # rows times features, which bounds the memory
RIDGE = 0.01  # is added to the variance along every axis, of features whose own is 1
MARGIN = 1e-3  # above a threshold, so that rounding marks no copy of the row that set it


@dataclass(frozen=True)
class Novelty:
    """What `fit_novelty` learned of a model's training rows, with d features and r main axes."""

    centre: np.ndarray  # (d,)
    spread: np.ndarray  # (d,)
    axes: np.ndarray  # (r, d), of the standardised features
    variances: np.ndarray  # (r + 1,): along each axis, and last along any other direction
    whitening: np.ndarray  # (r, r), after which rows vary by 1 about their class's mean
    class_means: np.ndarray  # (classes, r), after that whitening
    medians: np.ndarray  # (2,): the validation rows' overall and relative distance
    thresholds: np.ndarray  # (2,)

    def scores(self, model: ConceptModel, x: Inputs) -> np.ndarray:
        """Return each row's novelty (rows,). A typical row has about 0, and above 1 is marked."""
        distances = np.vstack([self.distances(batch) for batch in _features(model, x)])
        return ((distances - self.medians) / (self.thresholds - self.medians)).max(1)

    def distances(self, features: np.ndarray) -> np.ndarray:
        """Return the overall and the relative distance (rows, 2) of `features` (rows, d)."""
        if features.shape[1] != len(self.centre):
            raise CbmlibError("This Novelty was fitted for another model. Call fit_novelty again.")
        standardised = (features.astype(float) - self.centre) / self.spread
        along = standardised @ self.axes.T
        across = standardised - along @ self.axes
        from_all = (np.square(along) / self.variances[:-1]).sum(1)
        overall = from_all + np.square(across).sum(1) / self.variances[-1]
        whitened = torch.tensor(along @ self.whitening)
        from_classes = torch.cdist(whitened, torch.tensor(self.class_means).double()).square()
        return np.column_stack([overall, from_classes.amin(1).numpy() - from_all])


def fit_novelty(model: ConceptModel, data: ConceptData) -> Novelty:
    """Learn what a model's training rows look like, so that other inputs can be marked.

    Parameters
    ----------
    model : ConceptModel
    data : ConceptData
        The dataset that it was trained on, with at least 19 validation rows.

    Returns
    -------
    Novelty
        Its `scores(model, x)` are above 1 for inputs that are unlike the training rows, and on
        average for at most 5% of ordinary ones.

    Examples
    --------
    >>> from cbmlib import data, models, training
    >>> xor = data.load("xor")  # its inputs lie from 0 to 1
    >>> model = training.train("cem", xor, models.Settings(max_steps=1))
    >>> (fit_novelty(model, xor).scores(model, [[0.3, 0.6], [0.3, 6]]) > 1).tolist()
    [False, True]
    """
    if not isinstance(model, ConceptModel) or not isinstance(data, ConceptData):
        raise CbmlibError("Give fit_novelty a cbmlib model, and the whole ConceptData of it.")
    require_trained_on(model, data)
    train_rows, features = _sample(model, data["train"].x)
    units = data["train"].units[train_rows]
    if len(data["val"]) < ONE_IN - 1 or len(set(units)) < 2 * CROWD:
        raise CbmlibError(
            f"Marking novel inputs takes {ONE_IN - 1} validation rows, and {2 * CROWD} training "
            "rows or groups. Give more data."
        )
    novelty = _fitted(features, data["train"].y[train_rows], units)
    distances = novelty.distances(_sample(model, data["val"].x)[1])
    return replace(novelty, medians=np.median(distances, 0), thresholds=_thresholds(distances))


@torch.no_grad()
def _features(model: ConceptModel, x: Inputs) -> Iterator[np.ndarray]:
    """Yield each batch's features (rows, d): what the model's encoder reads.

    Where the model trains some or all of its backbone, they are that backbone's output.
    """
    model.eval()
    for _, batch in batches(model, x):
        yield model.embed(batch)[1].numpy(force=True)


def _sample(model: ConceptModel, x: Inputs) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers of as many random rows as the bounds allow, and their features."""
    inputs = as_inputs(model, x)  # of the whole split, whose features are in the cache
    count = min(MOST_ROWS, MOST_CELLS // model.spec.inputs)
    rows = np.sort(np.random.default_rng(0).permutation(len(inputs))[:count])
    return rows, np.vstack(list(_features(model, inputs[rows])))


def _fitted(features: np.ndarray, labels: np.ndarray, units: np.ndarray) -> Novelty:
    """Return the `Novelty` of the training rows' `features` (rows, d), with no thresholds yet."""
    from sklearn.utils.extmath import randomized_svd  # slow to import

    spread = features.std(0, dtype=float)
    spread = spread.clip(min=0.1 * np.median(spread) or 1.0)  # for features that hardly ever vary
    clipped = _without_extremes(features, units)
    centre = clipped.mean(0, dtype=float)
    standardised = ((clipped - centre) / spread).astype(np.float32)

    # Far fewer axes than units, since as many would span the very rows.
    width = features.shape[1]
    count = min(width, MOST_AXES, MOST_WEIGHTS // width, len(set(units)) // CROWD)
    _, _, axes = randomized_svd(standardised, count, n_iter=2, random_state=0)
    along = (standardised @ axes.T).astype(float)
    variances, turn = np.linalg.eigh(along.T @ along / len(along))  # makes them uncorrelated
    axes = (turn.T @ axes).astype(np.float32)
    along = along @ turn
    left_over = standardised.var(0, dtype=float).sum() - variances.sum()
    variances = np.append(variances, left_over / max(1, width - count))

    classes = _crowded_classes(labels, units)
    class_means = pd.DataFrame(along).groupby(classes).mean().to_numpy()
    about_means = along - class_means[classes]
    within_variances, within_axes = np.linalg.eigh(about_means.T @ about_means / len(along))
    whitening = within_axes / np.sqrt(within_variances + RIDGE)
    return Novelty(
        centre=centre,
        spread=spread,
        axes=axes,
        variances=variances + RIDGE,
        whitening=whitening,
        class_means=class_means @ whitening,
        medians=np.zeros(2),
        thresholds=np.full(2, np.inf),
    )


def _without_extremes(features: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Clip each feature to the range of which `CROWD` units reach either end.

    A feature in which one row stands alone, such as a rare category, would otherwise have that
    row's other features as its covariances.
    """
    by_unit = pd.DataFrame(features).groupby(units, dropna=False)
    lowest = np.partition(by_unit.min().to_numpy(), CROWD - 1, axis=0)[CROWD - 1]
    highest = np.partition(by_unit.max().to_numpy(), -CROWD, axis=0)[-CROWD]
    return features.clip(lowest, highest)


def _crowded_classes(labels: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Number the rows' classes from 0, so that each has at least `CROWD` units.

    The smaller classes count as one. If that is still too small, it joins the largest.
    """

    def class_sizes(classes: np.ndarray) -> np.ndarray:
        """Return, for each row, the number of units in its class."""
        return pd.Series(units).groupby(classes).transform("nunique").to_numpy()

    classes = np.where(class_sizes(labels) < CROWD, -1, labels)
    sizes = class_sizes(classes)
    classes = np.where(sizes < CROWD, classes[sizes.argmax()], classes)
    return np.unique(classes, return_inverse=True)[1]


def _thresholds(distances: np.ndarray) -> np.ndarray:
    """Return the two thresholds, from the validation rows' `distances` (rows, 2).

    A new ordinary row lies beyond the j-th farthest of n such rows with the chance j / (n + 1),
    whatever their distribution. The two distances share as many ranks j as `ONE_IN` allows. With
    only one to give, the relative distance marks nothing.
    """
    ranks = (len(distances) + 1) // ONE_IN
    overall_rank = max(1, round(OVERALL_SHARE * ranks))
    farthest_first = np.vstack([np.full(2, np.inf), np.sort(distances, 0)[::-1]])
    return farthest_first[[overall_rank, ranks - overall_rank], [0, 1]] + MARGIN


def save_novelty(novelty: Novelty | None, path: str | Path) -> None:
    """Write a `Novelty` to a safetensors file. For None, the file holds no arrays.

    Examples
    --------
    >>> from cbmlib import data, models, training
    >>> xor = data.load("xor")
    >>> model = training.train("cem", xor, models.Settings(max_steps=1))
    >>> save_novelty(fit_novelty(model, xor), "novelty.safetensors")
    """
    arrays = vars(novelty) if novelty else {}
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    with atomic_path(Path(path)) as scratch:
        scratch.write_bytes(to_bytes(contiguous, {VERSION_KEY: str(FORMAT_VERSION)}))


def load_novelty(path: str | Path) -> Novelty | None:
    """Read what `save_novelty` wrote, such as a model folder's novelty.safetensors.

    Examples
    --------
    >>> from cbmlib import data, models, training
    >>> xor = data.load("xor")
    >>> model = training.train("cem", xor, models.Settings(max_steps=1))
    >>> save_novelty(fit_novelty(model, xor), "novelty.safetensors")
    >>> (load_novelty("novelty.safetensors").scores(model, [[0.3, 6]]) > 1).tolist()
    [True]
    """
    try:
        with safe_open(path, "np") as file:
            if int((file.metadata() or {})[VERSION_KEY]) > FORMAT_VERSION:
                raise CbmlibError(f"{path} was written by a newer cbmlib. Upgrade cbmlib.")
            if not file.keys():
                return None
            return Novelty(**{field.name: file.get_tensor(field.name) for field in fields(Novelty)})
    except CbmlibError:
        raise
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise CbmlibError(f"{path} is missing or damaged. Restore it, or train again.") from error
