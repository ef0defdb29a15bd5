"""Putting columns in a form that small models can learn from. Nothing here sees a label."""

import numpy as np
import torch
from scipy import stats
from sklearn.utils.extmath import randomized_svd
from torch import Tensor

MAX_AXES = 512
ROWS_PER_AXIS = 4
HEAVY_KURTOSIS = 10
ROUNDING = 1e-6  # what is smaller than this share of a column is float32's noise


def basis_of(columns: np.ndarray) -> Tensor:
    """An orthonormal basis of the columns and a constant."""
    design = torch.tensor(np.column_stack([np.ones(len(columns)), columns]))
    squares, axes = torch.linalg.eigh(design.T @ design)
    kept = squares > 1e-11 * squares[-1]
    return design @ (axes[:, kept] / squares[kept].sqrt())


def principal_axes(columns: np.ndarray, basis: Tensor) -> Tensor:
    """What `basis` leaves unexplained, standardised, along its principal axes: largest first."""
    if not columns.size:
        return basis[:, :0]
    columns = _unsquashed(columns)
    x, varies = _standardised_residuals(columns, basis)
    # A few huge values would hide the rest. Ranks keep all that a column says, and have no tails.
    if (heavy := varies & (x.square().square().mean(0) > HEAVY_KURTOSIS)).any():
        ranks = stats.rankdata(columns[:, heavy.numpy()], axis=0) / (len(columns) + 1)
        scores = _standardised_residuals(stats.norm.ppf(ranks), basis)[0]
        x[:, heavy] = scores.where(scores.square().square().mean(0) < HEAVY_KURTOSIS, x[:, heavy])
    x = x[:, varies]
    most = max(1, min(MAX_AXES, (len(x) - basis.shape[1]) // ROWS_PER_AXIS))
    if x.shape[1] > 2 * MAX_AXES:
        x = x @ torch.tensor(randomized_svd(x.numpy(), most, n_iter=2, random_state=0)[2].T.copy())
    variances, axes = torch.linalg.eigh(x.T @ x / len(x))
    return x @ axes[:, variances > (10 * ROUNDING) ** 2].flip(1)[:, :most]


def network_inputs(axes: Tensor) -> Tensor:
    """Scaled as a whole and not axis by axis, which would raise the noise to the signal."""
    return (axes / axes.square().mean().sqrt()).float()


def _standardised_residuals(columns: np.ndarray, basis: Tensor) -> tuple[Tensor, Tensor]:
    """They, and which of them are more than rounding error."""
    x = torch.tensor(columns)
    rounding = torch.where((x.float() == x).all(0), ROUNDING, ROUNDING**2)
    x /= x.abs().amax(0).clamp(min=1e-300)  # so that no square overflows
    size, own = x.square().mean(0).sqrt(), x.std(0)
    x -= x.mean(0)
    x -= basis @ (basis.T @ x)
    spread = x.square().mean(0).sqrt()
    return x / spread, (spread > rounding * size) & (spread > ROUNDING * own)


def _unsquashed(columns: np.ndarray) -> np.ndarray:
    """Saturated probabilities as logits, where 0.001 and 0.002 are as far apart as they matter."""
    columns = np.array(columns, dtype=float)
    edge = np.minimum(columns, 1 - columns)
    saturated = (edge >= 0).all(0) & (((edge > 0) & (edge < 0.1)).mean(0) > 0.25)
    p = columns[:, saturated]
    p = p.clip(p.min(0, where=p > 0, initial=1), p.max(0, where=p < 1, initial=0))
    columns[:, saturated] = np.log(p / (1 - p))
    return columns
