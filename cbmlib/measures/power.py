"""Checks on an estimate that shows no gain. That means no leak only if a leak would have shown.

`first` is the model that predicts the label from the true concepts, and its `errors` are the
one-hot labels less its probabilities. The `axes` are the principal components of what a linear fit
to the concepts leaves of the representation. Where that leaks, rows that are alike in it err alike.
"""

import math
from bisect import bisect_left

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.nn import functional

from cbmlib.measures.blending import improved
from cbmlib.measures.columns import remainders
from cbmlib.measures.first_model import FirstModel
from cbmlib.measures.folds import BLOCK_ROWS, MAX_BLOCKS

SIZES = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)  # nats
MAX_SHIFT = 20  # standard deviations
SURELY = 1.4  # times the margin: a planted gain must clear it by more than luck
HINT = 2.5  # a standard score
LAGS = 8  # how many of the next rows along a column each row is compared with


def smallest_leak(first: FirstModel, axes: Tensor) -> float | None:
    """Return the smallest of `SIZES` that is found when it is planted beside the `axes`, or None.

    The planted columns are Gaussian noise, which each class shifts its own way. Only the linear
    discriminant is fitted again.
    """
    folds = first.folds
    first_losses = folds.losses(first.log_p.unseen)
    generator = torch.Generator().manual_seed(folds.seed)
    width = min(folds.classes - 1, axes.shape[1])
    centres = torch.randn(folds.classes, width, generator=generator).double()
    centres = functional.normalize(centres - centres.mean(0), dim=1)
    noise = torch.randn(len(axes), width, generator=generator).double()
    overlaps = (centres @ centres.T)[folds.y]
    noise_along_centres = noise @ centres.T

    def information(shift: float) -> float:
        """Return the nats that an ideal reader gains, averaged over both signs of the noise."""
        expected = first.log_p.unseen + shift**2 * overlaps
        logits = [expected + sign * shift * noise_along_centres for sign in (1, -1)]
        return float(np.mean([first_losses - folds.losses(ideal) for ideal in logits]))

    def is_found(size: float) -> bool:
        shift = scipy.optimize.brentq(lambda s: information(s) - size, 0, MAX_SHIFT, rtol=0.01)
        planted = torch.cat([axes, noise + shift * centres[folds.y]], 1)
        fits = first.gaussians(planted)
        added = folds.scores([fit.one_cluster() for fit in fits]).unseen
        gains = first_losses - folds.losses(improved(first.log_p, added, folds.y).unseen)
        return bool(gains.mean() > SURELY * folds.margin(gains))

    largest_possible = information(MAX_SHIFT)
    sizes = [size for size in SIZES if size < largest_possible]
    place = bisect_left(sizes, True, key=is_found)
    return sizes[place] if place < len(sizes) else None


def hints_at_more(first: FirstModel, axes: Tensor) -> bool:
    """Return whether the first model's errors go with the axes in a way that no fit has caught.

    Each of four kernel tests asks whether rows that are alike err alike, which needs far fewer
    rows than a classifier does.
    """
    sums = torch.zeros(4)
    variances = torch.full([4], 1e-30)
    for rows in first.folds.blocks(independent=False):
        z = (axes[rows] / axes.std(0)).float()
        shift = z @ z.T
        lengths = shift.diag()
        spread = shift.square().sub_(lengths).sub_(lengths[:, None]).add_(z.shape[1])
        alike = first.similarities(rows)
        signed_by_one_concept = shift * alike
        alike_in_pairs = alike.square()
        signed_by_two_concepts = alike_in_pairs.sub_(alike_in_pairs.mean()).mul_(shift)

        errors = first.errors[rows]
        err_alike = errors @ errors.T
        units = first.folds.units[rows]
        kernels = [shift, spread, signed_by_one_concept, signed_by_two_concepts]
        for index, kernel in enumerate(kernels):
            by_unit_and_row = _sum_by_unit(kernel.mul_(err_alike), units)
            by_pair_of_units = _sum_by_unit(by_unit_and_row.T, units).fill_diagonal_(0)
            sums[index] += by_pair_of_units.sum()
            variances[index] += 2 * by_pair_of_units.square_().sum()
    return bool((sums / variances.sqrt()).max() > HINT)


def has_stripes(first: FirstModel, columns: np.ndarray, axes: Tensor) -> bool:
    """Return whether rows err alike where they are neighbours along some column or axis.

    This sees a label that changes back and forth along it too often for any smooth fit. A column
    is tried both as it is and without its linear fit to the concepts.
    """
    remainder, varies = remainders(columns, first.basis)
    rows = torch.cat(first.folds.blocks(independent=True)).numpy()
    lines = np.hstack([columns, remainder[:, varies], axes])[rows].T
    errors = first.errors[rows].numpy()
    threshold = scipy.stats.norm.isf(0.01 / (len(lines) * LAGS))
    for line in lines:
        in_order = errors[line.argsort(stable=True)]
        total = variance = 0.0
        for lag in range(1, LAGS + 1):  # fine stripes show at the first lag, and faint ones later
            products = (in_order[:-lag] * in_order[lag:]).sum(1)
            total += products.sum()
            variance += products @ products
            if total > threshold * variance**0.5:
                return True
    return False


def would_hint(first: FirstModel, size: float, rows: int, axes: int) -> bool:
    """Return whether `hints_at_more` would notice a leak of `size` nats 19 times in 20.

    That is with so many `rows` and `axes`. Each of its tests is a chi-square, which a leak raises
    by twice the rows times the nats.
    """
    folds = first.folds
    rows = min(rows, BLOCK_ROWS * MAX_BLOCKS)
    blocks = math.ceil(rows / BLOCK_ROWS)
    concepts = first.inputs.shape[1]
    freedom = blocks * (folds.classes - 1) * axes * max((axes + 1) / 2, concepts)
    threshold = freedom + HINT * (2 * freedom) ** 0.5

    # Where a unit's errors go together, its rows count for fewer.
    errors = first.errors
    worth_of_a_row = float(errors.square().sum() / _sum_by_unit(errors, folds.units).square().sum())
    rise = 2 * size * rows * min(1.0, worth_of_a_row)
    return scipy.stats.ncx2.sf(threshold, freedom, rise) >= 0.95


def _sum_by_unit(values: Tensor, units: np.ndarray) -> Tensor:
    """Add up the rows of `values` that share a number in `units`. If none do, return `values`.

    `units` (rows,) says which rows were sampled together, as one patient's are. The result has a
    row for each unit.
    """
    distinct, unit_of_row = np.unique(units, return_inverse=True)
    if len(distinct) == len(units):
        return values
    sums = values.new_zeros(len(distinct), values.shape[1])
    return sums.index_add_(0, torch.tensor(unit_of_row), values.contiguous())
