"""Checks on whether columns depend on the concepts in more than a linear way.

A representation may have computed a function of the concepts which the first model has too few
rows to learn. Its gain is then no leak. Such a function shows long before it can be learned:

- A column is *bent* if it is alike in rows whose concepts are alike, beyond its linear fit.
- A column is *curved* if it goes with the cube of its own linear fit.

The linear fit is to the concepts and the label together, so a plain leak is neither.

`first` is the *first model*, which predicts the label from the true concepts alone. A
representation's *gain* is how much it improves on that prediction. These parts of it are used:

- `first.basis` (rows, terms) is an orthonormal basis of the concepts and of a few functions of
  them. `remainders` gives what a linear fit to a basis leaves of each column, scaled to the
  variance 1, and a mask of the columns that have anything left.
- `first.patterns` has a number for each row, which rows with equal concepts share.
- `first.similarities(rows)` is the cosine between the centred concepts of each two rows.
- `first.folds.blocks(independent=True)` gives a few random sets of row numbers, with at most one
  row of any group, such as a patient's.

A *standard score* is a statistic divided by its standard deviation under chance.
"""

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.nn import functional

from cbmlib.measures.columns import basis_of, constant_basis, linear_fit, remainders
from cbmlib.measures.first_model import FirstModel

BENT = 3.0  # a standard score, for all axes together
BENT_COLUMN = 3.5  # and for one of many columns


def straight_columns(first: FirstModel, columns: np.ndarray) -> np.ndarray:
    """Mark the columns that vary beyond their linear fit, and are neither bent nor curved."""
    x, varies = remainders(columns, first.basis)
    is_unbent = np.zeros(columns.shape[1], bool)
    is_unbent[varies.numpy()] = (_bends(first, x[:, varies]).amax(0) < BENT_COLUMN).numpy()
    return is_unbent & (_curvatures(first, columns) < BENT_COLUMN)


def is_curved(first: FirstModel, columns: np.ndarray) -> bool:
    """Return whether some column saturates, as a network's unit does.

    Unlike `is_bent`, this test needs no more rows as the concepts grow in number.
    """
    level = 0.001 / (2 * columns.shape[1])  # a column may curve either way
    return bool(_curvatures(first, columns).max() > scipy.stats.norm.isf(level))


def is_bent(first: FirstModel, axes: Tensor) -> bool:
    """Return whether the `axes` are bent as a whole, or in the directions that tell the label."""
    whitened = functional.normalize(axes, dim=0)
    directions, strengths, _ = torch.linalg.svd(whitened.T @ first.errors.double(), False)
    weights = strengths.square() / strengths.square().norm()
    scores = _bends(first, torch.cat([whitened, whitened @ directions], 1))
    count = axes.shape[1]
    as_a_whole = scores[:, :count].sum(1) / count**0.5
    where_telling = scores[:, count:] @ weights
    return bool(max(as_a_whole.max(), where_telling.max()) > BENT)


def _basis_with_labels(first: FirstModel, rows: Tensor) -> Tensor:
    """Return an orthonormal basis of the concepts and the one-hot label, on these rows."""
    return basis_of(torch.cat([first.basis[rows], first.folds.one_hot[rows]], 1).numpy())


def _curvatures(first: FirstModel, columns: np.ndarray) -> np.ndarray:
    """Return the size of a standard score for how each column goes with its linear fit's cube.

    It is 0 for a column that its fit explains wholly. Both the column and the cube lose their own
    linear fit first, so only a curve can join them.
    """
    rows = torch.cat(first.folds.blocks(independent=True))
    basis = _basis_with_labels(first, rows)
    remainder, varies = remainders(columns[rows], basis)
    # A fit to a constant takes out only the mean. A constant column comes out as NaN.
    standardised, _ = remainders(columns[rows], constant_basis(len(rows)))
    cube = linear_fit(standardised.nan_to_num(), basis) ** 3
    products = remainder * (cube - linear_fit(cube, basis))
    scores = products.sum(0).abs() / (products.norm(dim=0) + 1e-6)
    return scores.where(varies, 0).numpy()


def _bends(first: FirstModel, columns: Tensor) -> Tensor:
    """Return standard scores (3, columns) for how alike a column is in rows of like concepts.

    Each is the sum of x_a K_ab x_b over pairs of rows, divided by its standard deviation, where x
    is what a linear fit leaves of the column. The three kernels K look for products of two
    concepts, for products of three, and for any function at all.
    """
    sums = torch.zeros(3, columns.shape[1], dtype=torch.float64)
    variances = torch.full_like(sums, 1e-30)
    for rows in first.folds.blocks(independent=True):
        basis = _basis_with_labels(first, rows).float()
        x = columns[rows].float()
        x = functional.normalize(x - linear_fit(x, basis), dim=0) * len(rows) ** 0.5
        squares = x.square()
        # A row is never paired with itself, so every kernel gets a diagonal of 0.
        alike = first.similarities(rows).fill_diagonal_(0)
        same = (first.patterns[rows, None] == first.patterns[rows]).float().fill_diagonal_(0)
        for index, kernel in enumerate([alike.square(), alike.square().mul_(alike), same]):
            _project_out(kernel, basis)
            kernel.fill_diagonal_(0)
            sums[index] += ((kernel @ x) * x).sum(0)
            variances[index] += 2 * ((kernel.square_() @ squares) * squares).sum(0)
    return sums / variances**0.5


def _project_out(kernel: Tensor, basis: Tensor) -> None:
    """Turn a symmetric `kernel` K into (I - P) K (I - P) in place. P projects on the `basis`."""
    half = kernel @ basis
    half -= linear_fit(half, basis) / 2
    kernel.addmm_(torch.cat([half, basis], 1), torch.cat([basis, half], 1).T, alpha=-1)
