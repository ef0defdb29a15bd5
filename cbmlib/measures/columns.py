"""Columns in a form that small models can learn from. Nothing here sees a label.

A *basis* is an orthonormal (rows, terms) matrix, so `basis @ (basis.T @ x)` is the linear fit of x
to its terms. A *remainder* is what that fit leaves of x.
"""

import numpy as np
import scipy  # its parts are slow to import, and load when they are first used
import torch
from torch import Tensor

MAX_AXES = 512
ROWS_PER_AXIS = 4
ALL_AXES = 1024  # up to so many are all kept, given two rows for each: a leak may lie in the last
HEAVY_KURTOSIS = 10
ROUNDING = 1e-6  # what is smaller than this share of a column is float32's noise


def basis_of(columns: np.ndarray) -> Tensor:
    """Return an orthonormal basis of the columns and a constant."""
    design = torch.tensor(np.column_stack([np.ones(len(columns)), columns]))
    squares, axes = torch.linalg.eigh(design.T @ design)
    kept = squares > 1e-11 * squares[-1]
    return design @ (axes[:, kept] / squares[kept].sqrt())


def constant_basis(rows: int) -> Tensor:
    """Return the basis of a constant alone, whose linear fit is each column's mean."""
    return basis_of(np.empty((rows, 0)))


def linear_fit(x: Tensor, basis: Tensor) -> Tensor:
    """Return the least-squares fit of each column of `x` to the terms of `basis`."""
    return basis @ (basis.T @ x)


def principal_axes(columns: np.ndarray, basis: Tensor | None = None) -> Tensor:
    """Return the columns' standardised remainders along their principal axes, largest first.

    Without a `basis`, only each column's mean is taken out.
    """
    if basis is None:
        basis = constant_basis(len(columns))
    if not columns.size:
        return basis[:, :0]
    x, varies = remainders(columns, basis)
    x = x[:, varies]
    count = most_axes(x.shape[1], basis)
    if x.shape[1] > 2 * MAX_AXES:
        from sklearn.utils.extmath import randomized_svd  # slow to import

        _, _, directions = randomized_svd(x.numpy(), count, n_iter=2, random_state=0)
        x = x @ torch.tensor(directions.T.copy())
    variances, axes = torch.linalg.eigh(x.T @ x / len(x))
    return x @ axes[:, variances > (10 * ROUNDING) ** 2].flip(1)[:, :count]


def most_axes(columns: int, basis: Tensor) -> int:
    """Return how many principal axes of so many columns the rows can support."""
    free_rows = len(basis) - basis.shape[1]
    if columns <= min(ALL_AXES, free_rows // 2):
        return columns
    return max(1, min(MAX_AXES, free_rows // ROWS_PER_AXIS))


def remainders(columns: np.ndarray, basis: Tensor) -> tuple[Tensor, Tensor]:
    """Return what `basis` leaves of each column, standardised, and a mask of those that vary.

    A few huge values would hide the rest. So a column with heavy tails becomes the normal scores
    of its ranks, which keep all that it says, wherever that removes the tails.
    """
    columns = _with_logits(columns)
    x, varies = _standardised_remainders(columns, basis)
    heavy = varies & (_kurtosis(x) > HEAVY_KURTOSIS)
    if heavy.any():
        ranks = scipy.stats.rankdata(columns[:, heavy.numpy()], axis=0) / (len(columns) + 1)
        ranked, _ = _standardised_remainders(scipy.stats.norm.ppf(ranks), basis)
        x[:, heavy] = torch.where(_kurtosis(ranked) < HEAVY_KURTOSIS, ranked, x[:, heavy])
    return x, varies


def network_inputs(axes: Tensor) -> Tensor:
    """Scale the axes as a whole. To scale each alone would raise the noise to the signal."""
    return (axes / axes.square().mean().sqrt()).float()


def _kurtosis(standardised: Tensor) -> Tensor:
    """Return each standardised column's mean fourth power, which is 3 if it is Gaussian."""
    return standardised.square().square().mean(0)


def _standardised_remainders(columns: np.ndarray, basis: Tensor) -> tuple[Tensor, Tensor]:
    """Return what `basis` leaves of each column, and a mask of those above rounding error.

    Each remainder is scaled to the variance 1. Outside the mask, that gives magnified noise or NaN.
    A remainder must stand out from the column's size, by a share that depends on the column's
    precision, and also from the column's spread before the fit.
    """
    x = torch.tensor(columns)
    was_float32 = (x.float() == x).all(0)
    # float64 has about twice the digits of float32, so its share is the square.
    rounding = torch.where(was_float32, ROUNDING, ROUNDING**2)
    x /= x.abs().amax(0).clamp(min=1e-300)  # so that no square overflows
    size = x.square().mean(0).sqrt()
    spread_before = x.std(0)
    x -= x.mean(0)
    x -= linear_fit(x, basis)
    spread = x.square().mean(0).sqrt()
    return x / spread, (spread > rounding * size) & (spread > ROUNDING * spread_before)


def _with_logits(columns: np.ndarray) -> np.ndarray:
    """Turn the columns of saturated probabilities into logits, which part 0.001 from 0.002.

    A column counts as saturated if it lies from 0 to 1, and over a quarter of its values are within
    0.1 of an end without being on it. Other columns are copied as they are.
    """
    columns = np.array(columns, dtype=float)
    to_edge = np.minimum(columns, 1 - columns)
    is_probability = (to_edge >= 0).all(0)
    is_near_edge = (to_edge > 0) & (to_edge < 0.1)
    saturated = is_probability & (is_near_edge.mean(0) > 0.25)
    p = columns[:, saturated]
    # An exact 0 or 1 has no finite logit, so it takes the column's nearest other value.
    p = p.clip(p.min(0, where=p > 0, initial=1), p.max(0, where=p < 1, initial=0))
    columns[:, saturated] = np.log(p / (1 - p))
    return columns
