"""Leakage (Eq. 14), comparative leakage (Eq. 8) and their estimators, as paper 1 numbers them."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import scipy
import torch
from numpy.typing import ArrayLike
from torch.nn import functional

from cbmlib.data.base import places_in_class
from cbmlib.device import small_fits
from cbmlib.errors import CbmlibError, require_known
from cbmlib.measures import arrays, nested
from cbmlib.measures.first_model import FirstModel
from cbmlib.measures.folds import Folds, require_rows_for_classes
from cbmlib.measures.information import in_kernel_units, kernel
from cbmlib.measures.sample import Sample

ESTIMATORS = ("nested", "predictor", "predictor-converged", "matrix", "matrix-permuted")
BLOCK = 600  # rows; the estimate depends on their number, and the paper's test sets have 600
CELLS = 2**22  # of a Gram matrix at a time: a huge group makes a huge block


@small_fits()
def leakage(
    concepts: ArrayLike,
    labels: ArrayLike,
    representation: ArrayLike,
    *,
    estimator: str = "nested",
    width: float = 0.5,
    groups: ArrayLike | None = None,
    seed: int = 0,
) -> Sample:
    """Estimate Eq. 14: I(y; representation | c) = H(y | c) - H(y | c, representation).

    Parameters
    ----------
    concepts : array (rows, k)
        The true, discrete values, on rows that the model was not trained on.
    labels : array (rows,)
        Class numbers or names.
    representation : array (rows, ...)
        What the model's head reads.
    estimator : str
        "nested" is the audit's estimator. It gives nats, and needs 50 rows. The others are the
        first paper's. "predictor" (Eq. 18 and Eq. 19) gives nats too, but can report a leak that
        is not there, and "predictor-converged" fits its temperature to the end. "matrix" (Eq. 17)
        gives a divergence: read it against "matrix-permuted", its value with no leak.
    width : float
        The matrix estimator's kernel width, as a share of the typical distance between rows.
    groups : array (rows,), optional
        A patient or the like. Rows that share one are never split apart.
    seed : int
        Fixes the splits and the fits.

    Returns
    -------
    Sample
        With its `mean` and `interval`. It is never clipped at 0.

    Examples
    --------
    >>> c, y = np.random.default_rng(0).integers(2, size=(2, 400))
    >>> leakage(c, y, representation=y).mean > 0.6  # a copy of the label leaks ln 2 nats
    True
    """
    require_known("estimator", estimator, ESTIMATORS)
    y = arrays.class_indices(labels)
    c = arrays.numbers("concepts", concepts, len(y))
    r = arrays.numbers("representation", representation, len(y))
    group_ids = arrays.group_indices(groups, len(y))
    if not np.array_equal(c, c.round()):
        raise CbmlibError("concepts must be the true, discrete values, not probabilities.")

    if estimator == "nested":
        require_rows_for_classes(y)
        indicators = arrays.ConceptStates.of(c, len(y)).indicators()
        return nested.gain(FirstModel(indicators, Folds(y, group_ids, seed)), r)
    if estimator.startswith("predictor"):
        parts = split_rows(y, group_ids, seed)
        converge = estimator == "predictor-converged"
        without_r = held_out_log_loss(c, y, parts, seed=seed, converge=converge)
        with_r = held_out_log_loss(np.hstack([r, c]), y, parts, seed=seed, converge=converge)
        return Sample(without_r - with_r, None if group_ids is None else group_ids[parts[2]])
    if not width > 0:
        raise CbmlibError(f"width must be above 0, not {width!r}.")
    permute = estimator == "matrix-permuted"
    return Sample(dependence_by_block(c, y, r, group_ids, width=width, seed=seed, permute=permute))


def clm(
    concepts: ArrayLike,
    labels: ArrayLike,
    representation: ArrayLike,
    concept_probabilities: ArrayLike,
    *,
    estimator: str = "nested",
    width: float = 0.5,
    seed: int = 0,
) -> Sample:
    """Estimate Eq. 8: CLM = H(y | c, round(ĉ)) - H(y | c, representation).

    That is the representation's leakage minus that of the model's own rounded concepts.

    Parameters
    ----------
    concepts, labels, representation, estimator, width, seed
        As for `leakage`.
    concept_probabilities : array (rows, k)
        The model's predicted concepts, ĉ.

    Returns
    -------
    Sample

    Examples
    --------
    >>> c, y = np.random.default_rng(0).integers(2, size=(2, 400))
    >>> clm(c, y, representation=y, concept_probabilities=y).mean  # blind to a leak in round(ĉ)
    0.0
    """
    rows = len(arrays.class_indices(labels))
    rounded = arrays.numbers("concept_probabilities", concept_probabilities, rows) >= 0.5
    leakage_of = partial(leakage, concepts, labels, estimator=estimator, width=width, seed=seed)
    return leakage_of(representation) - leakage_of(rounded)


def conditional_entropy(labels: np.ndarray, concepts: np.ndarray) -> float:
    """Count H(y | c), the ceiling on leakage. It runs low where concept vectors are rare.

    Parameters
    ----------
    labels : array (rows,)
    concepts : array (rows, k)

    Returns
    -------
    float
        In nats.

    Examples
    --------
    >>> round(conditional_entropy([0, 1, 0, 1], [[0], [0], [1], [1]]), 3)
    0.693
    """
    return float(surprise_by_row(labels, concepts).mean())


def surprise_by_row(labels: np.ndarray, concepts: np.ndarray) -> np.ndarray:
    """Return -log p(y | c) for each row, by counting."""
    patterns = arrays.pattern_ids(np.asarray(concepts))
    classes = np.unique(labels, return_inverse=True)[1]
    pairs = arrays.pattern_ids(np.column_stack([patterns, classes]))
    return np.log(np.bincount(patterns)[patterns] / np.bincount(pairs)[pairs])


# The matrix estimator: conditional dependence from Gram matrices (Eq. 17).


def conditional_cs(strips: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> float:
    """Compute Eq. 17 from the Gram matrices K of x, L of y and M of the condition z.

    It needs only sums along rows, so the three can come in `strips` of a few rows at a time.
    """
    row_sums = [
        [M.sum(1), (K * M).sum(1), (L * M).sum(1), (K * L * M).sum(1)] for K, L, M in strips
    ]
    z, xz, yz, xyz = np.hstack(row_sums)
    joint = (xyz * z**2).sum()
    product = ((xz * yz) ** 2 / xyz).sum()
    cross = (z * xz * yz).sum()
    return float(np.log(joint) + np.log(product) - 2 * np.log(cross))


def dependence_by_block(
    concepts: np.ndarray,
    labels: np.ndarray,
    representation: np.ndarray,
    groups: np.ndarray | None,
    *,
    width: float,
    seed: int,
    permute: bool,
) -> np.ndarray:
    """Compute Eq. 17 on each random block of about `BLOCK` rows. `groups` stay whole.

    Labels and concepts are discrete, so their kernels are the narrow limit: 1 if equal, else 0.
    `permute` shuffles the representation among rows with equal concepts, which removes any leak.
    """
    rng = np.random.default_rng(seed)
    patterns = arrays.pattern_ids(concepts)
    values = []
    for block in _random_blocks(np.arange(len(labels)) if groups is None else groups, rng):
        c = patterns[block]
        y = labels[block]
        donors = block.copy()
        if permute:
            donors[np.argsort(c, kind="stable")] = block[np.lexsort((rng.random(len(c)), c))]
        x = torch.tensor(representation[donors], dtype=torch.float64)
        x = in_kernel_units(x, width, trimmed=False)  # most pairs of a hard code are equal
        strips = (
            (kernel(x[rows], x).numpy(), y[rows, None] == y, c[rows, None] == c)
            for rows in np.array_split(np.arange(len(y)), 1 + len(y) ** 2 // CELLS)
        )
        values.append(conditional_cs(strips))
    return np.array(values)


def _random_blocks(groups: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Deal the rows into a random block for every `BLOCK` of them. Return each block's rows.

    `groups` (rows,) numbers each row's group from 0, and a group is never split. The blocks get
    equally many groups, as near as can be.
    """
    shuffled_groups = rng.permutation(groups.max() + 1)
    rows = shuffled_groups.argsort()[groups].argsort(kind="stable")  # in their groups' new order
    count = np.clip(len(groups) // BLOCK, 1, len(shuffled_groups))
    return [
        rows[np.isin(groups[rows], members)] for members in np.array_split(shuffled_groups, count)
    ]


# The predictor estimator: an entropy as a calibrated classifier's log loss (Eq. 18 and Eq. 19).


def held_out_log_loss(
    inputs: np.ndarray, labels: np.ndarray, parts: list[np.ndarray], *, seed: int, converge: bool
) -> np.ndarray:
    """Return -log g(inputs)_y for each scored row. That is Eq. 18 or Eq. 19, by the `inputs`.

    The three `parts` are the rows that fit the classifier g, that calibrate it, and that score it.
    """
    from xgboost import XGBClassifier  # slow to import, and most runs measure no leakage

    fit, calibrate, score = parts
    # One thread: grids already fill the cores, and PyTorch brings a second OpenMP runtime.
    classifier = XGBClassifier(n_jobs=1, random_state=seed).fit(inputs[fit], labels[fit])
    log_p = torch.tensor(classifier.predict_proba(inputs)).double().clamp(min=1e-9).log()
    y = torch.tensor(labels)
    fit_temperature = _best_temperature if converge else _published_temperature
    temperature = fit_temperature(log_p[calibrate], y[calibrate])
    return functional.cross_entropy(log_p[score] / temperature, y[score], reduction="none").numpy()


def split_rows(labels: np.ndarray, groups: np.ndarray | None, seed: int) -> list[np.ndarray]:
    """Split each class, or else the groups, into 70, 15 and 15%. The first part has every class."""
    rng = np.random.default_rng(seed)
    places = places_in_class(labels, rng)  # from 0 to 1
    if groups is not None:
        group_places = rng.permutation(groups.max() + 1) / (groups.max() + 1)
        group_places[groups[places == 0]] = 0
        places = group_places[groups]
    part_of_row = np.digitize(places, [0.7, 0.85])
    parts = [np.flatnonzero(part_of_row == part) for part in range(3)]
    if min(map(len, parts)) < 2:
        raise CbmlibError(
            f"{len(labels)} rows in {labels.max() + 1} classes leave too few to calibrate and "
            "score a classifier. Give more rows."
        )
    return parts


def _best_temperature(log_p: torch.Tensor, y: torch.Tensor) -> float:
    """Return the temperature with the least log loss, within bounds that keep it away from 0.

    `log_p` (rows, classes) holds a classifier's log probabilities, which the temperature divides,
    and `y` the true classes. The bounds are on its log, and so allow about 0.37 to 55.
    """

    def loss(log_temperature: float) -> float:
        return functional.cross_entropy(log_p / np.exp(log_temperature), y).item()

    return float(np.exp(scipy.optimize.minimize_scalar(loss, bounds=(-1, 4), method="bounded").x))


@torch.enable_grad()
def _published_temperature(log_p: torch.Tensor, y: torch.Tensor) -> float:
    """Fit the temperature by Makonnen et al.'s short, slow schedule, which often stops early.

    The predictor estimator is theirs. The temperature divides a classifier's log probabilities
    `log_p` (rows, classes), and is moved from 1 towards the least log loss on the classes `y`.

    Run to convergence, the temperature would fall to 0 on separable rows, and one scoring error
    would then swamp the estimate.
    """
    temperature = torch.ones((), dtype=log_p.dtype, requires_grad=True)
    optimiser = torch.optim.LBFGS([temperature], lr=0.01, max_iter=50)

    def loss() -> torch.Tensor:
        optimiser.zero_grad()
        value = functional.cross_entropy(log_p / temperature, y)
        value.backward()
        return value

    optimiser.step(loss)
    return temperature.item()
