"""Checks on the nested estimate: whether a gain is a leak, and whether no gain means no leak."""

from bisect import bisect_left
from collections.abc import Iterator

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.nn import functional

from cbmlib.data.copies import equal_rows, repeats_of
from cbmlib.measures.arrays import pattern_ids
from cbmlib.measures.learners import (
    Folds,
    Gaussians,
    basis_of,
    improved,
    residuals,
)
from cbmlib.measures.nested import Condition, Gain

BLOCK, BLOCKS = 3000, 3  # the rows of one kernel matrix, and how many matrices at most

# Rows that are not independent. A model that has seen one can recall another's label.

FEW_ROWS = 10
NEIGHBOURS, QUERIES, GAP = 20, 1500, 5


def copies(c: np.ndarray, y: np.ndarray, representation: np.ndarray) -> np.ndarray:
    """A number for each row, which exact copies share.

    A hard model gives many examples one representation too. Their labels then differ at times, or
    else the concepts name the class.
    """
    own = np.arange(len(y))
    if FEW_ROWS < len(set(equal_rows(representation))) < len(y):
        # A few hard units are equal by chance more often than they are with their concepts.
        ids = pattern_ids(repeats_of(np.column_stack([representation, c]))[:, None])
        first = np.unique(ids, return_index=True)[1][ids]
        differ = (y != y[first])[first != own]
        by_chance = 1 - np.square(np.bincount(y) / len(y)).sum()
        by_class = len(set(pattern_ids(np.column_stack([c, y])))) <= 2 * len(set(y))
        is_fixed = by_class and len(set(pattern_ids(c))) == len(set(pattern_ids(np.c_[c, y])))
        if differ.size and differ.mean() < by_chance / 10 and not is_fixed:
            return first
    return own


def has_near_repeats(folds: Folds, errors: Tensor, axes: Tensor) -> bool:
    """Whether rows have a few neighbours that are far closer than the rest, and share their errors.

    In a smooth cloud, the distance grows about 2.6 times as much, in logs, from a row's first
    neighbour to its twentieth as from there to its eightieth. One patient's rows leave a gap.
    A leak also shows beyond that gap, and a patient's label does not.
    """
    far = min(NEIGHBOURS, int(folds.y.bincount().float().median()) // 2, len(folds.y) // 10)
    if not axes.numel() or far < 3:
        return False
    x, units = axes[:, :128].float(), torch.tensor(folds.units)
    rows = torch.randperm(len(x), generator=torch.Generator().manual_seed(folds.seed))[:QUERIES]
    nearest = [
        torch.cdist(x[some], x)
        .masked_fill(units[some, None] == units, torch.inf)
        .topk(4 * far, largest=False)
        for some in rows.split(100)
    ]
    distances, others = (torch.cat(parts) for parts in zip(*nearest, strict=True))
    floor = 0.01 * x.square().sum(1).mean().sqrt()  # nearer rows are as good as equal
    first, middle, last = distances[:, [0, far - 1, -1]].clamp(min=floor).log().T
    growth = (last - middle)[middle > floor.log()]
    close = middle - first > GAP * (last - middle).clamp(min=float(growth.mean().nan_to_num(1)))
    near, beyond = (
        (errors[rows] * errors[others[:, ranks].T].mean(0)).sum(1).numpy()
        for ranks in ([0], slice(far - 1, far + 4))
    )
    excess = (near - beyond)[close.numpy()]
    is_local = len(excess) >= 20 and excess.mean() > 4 * scipy.stats.sem(excess)
    return bool(is_local and beyond.mean() < max(near.mean() / 10, 4 * scipy.stats.sem(beyond)))


# A gain that the concepts could explain. A representation may have computed a function of them
# which the first model has too few rows to learn. Such a function shows long before it is learned.

BENT, BENT_COLUMN = 3.0, 3.5  # standard scores


def differs_among_twins(gain: Gain, folds: Folds) -> bool:
    """Whether it tells labels apart among rows with the very same concepts, which settles it."""
    return bool(gain.among_twins.mean() > folds.margin(gain.among_twins))


def straight_columns(condition: Condition, columns: np.ndarray) -> np.ndarray:
    """A mask of those that show no dependence on the concepts beyond a linear one."""
    left, varies = residuals(columns, condition.basis)
    straight = np.zeros(columns.shape[1], bool)
    straight[varies.numpy()] = (_bends(condition, left[:, varies]).amax(0) < BENT_COLUMN).numpy()
    return straight & (_curvatures(condition, columns) < BENT_COLUMN)


def is_curved(condition: Condition, columns: np.ndarray) -> bool:
    """Whether some column saturates, as a network's unit does. It needs no more rows as k grows."""
    chance = 0.002 / (4 * columns.shape[1])  # two powers, and either sign
    return bool(_curvatures(condition, columns).max() > scipy.stats.norm.isf(chance))


def _curvatures(condition: Condition, columns: np.ndarray) -> np.ndarray:
    """Standard scores: how a column goes with the square, or the cube, of its own linear fit."""
    folds = condition.folds
    rows = torch.cat(list(_blocks(folds, one_a_unit=True)))
    labels = functional.one_hot(folds.y[rows], folds.classes)
    basis = basis_of(torch.cat([condition.basis[rows], labels], 1).numpy())
    left, varies = residuals(columns[rows], basis)
    whole = residuals(columns[rows], basis_of(columns[rows, :0]))[0].nan_to_num()
    fit, scores = basis @ (basis.T @ whole), []
    for power in (fit**2, fit**3):
        products = left * (power - basis @ (basis.T @ power))
        scores.append(products.sum(0).abs() / (products.norm(dim=0) + 1e-6))
    return torch.maximum(*scores).where(varies, 0).numpy()


def is_bent(condition: Condition, axes: Tensor) -> bool:
    """Whether the `axes` as a whole so depend on the concepts, or their telling directions do."""
    white = functional.normalize(axes, dim=0)
    directions, strengths, _ = torch.linalg.svd(white.T @ condition.errors.double(), False)
    weights = strengths.square() / strengths.square().norm()
    whole, telling = _bends(condition, torch.cat([white, white @ directions], 1)).split(
        [white.shape[1], len(weights)], 1
    )
    return bool(max((whole.sum(1) / white.shape[1] ** 0.5).max(), (telling @ weights).max()) > BENT)


def _bends(condition: Condition, columns: Tensor) -> Tensor:
    """Standard scores (3, columns): how alike a column is in rows whose concepts are alike.

    The kernels look for products of two concepts, of three, and for anything at all. What is
    linear in the concepts and in the label is taken out first, so a plain leak scores 0.
    """
    folds, sums, variances = condition.folds, 0.0, 1e-30
    for rows in _blocks(folds, one_a_unit=True):
        c, patterns = condition.inputs[rows], condition.patterns[rows]
        labels = functional.one_hot(folds.y[rows], folds.classes)
        basis = basis_of(torch.cat([condition.basis[rows], labels], 1).numpy()).float()
        left = columns[rows].float() - basis @ (basis.T @ columns[rows].float())
        left = functional.normalize(left, dim=0) * len(rows) ** 0.5
        alike = functional.normalize(c - c.mean(0), dim=1)
        alike = (alike @ alike.T).fill_diagonal_(0)
        same = (patterns[:, None] == patterns).float().fill_diagonal_(0)
        found = []
        for kernel in (alike.square(), alike.square().mul_(alike), same):
            along = kernel @ basis
            along -= basis @ (basis.T @ along) / 2
            kernel.addmm_(torch.cat([along, basis], 1), torch.cat([basis, along], 1).T, alpha=-1)
            kernel.fill_diagonal_(0)
            total, squares = ((kernel @ left) * left).sum(0), left.square()
            found.append(torch.stack([total, 2 * ((kernel.square_() @ squares) * squares).sum(0)]))
        own_sums, own_variances = torch.stack(found, 1).double()
        sums, variances = sums + own_sums, variances + own_variances
    return torch.as_tensor(sums / variances**0.5)


def _blocks(folds: Folds, one_a_unit: bool = False) -> Iterator[Tensor]:
    """Random sets of rows."""
    rows = folds.shuffled(one_a_unit)[: BLOCK * BLOCKS]
    rows = rows[np.argsort(folds.units[rows], stable=True)] if folds.groups is not None else rows
    return map(torch.tensor, np.array_split(rows, -(-len(rows) // BLOCK)))


def _by_unit(values: Tensor, units: Tensor) -> Tensor:
    """The sums of each unit's rows. With a unit for each row, they keep their order."""
    if (count := int(units.max()) + 1) == len(units):
        return values
    return values.new_zeros(count, values.shape[1]).index_add_(0, units, values.contiguous())


# No gain. That means no leak only if a leak would have shown.

SIZES = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)  # nats
HINT = 2.5  # a standard score
SURELY = 1.4  # times the margin: a planted gain must clear it by more than luck


def smallest_leak(condition: Condition, axes: Tensor) -> float | None:
    """The smallest of `SIZES` that is found when it is planted beside the `axes`, or None.

    It is Gaussian noise, which each class shifts its own way. Only the linear discriminant is
    fitted again.
    """
    folds, first = condition.folds, condition.log_p
    generator, room = torch.Generator().manual_seed(folds.seed), folds.losses(first.unseen)
    width = min(folds.classes - 1, axes.shape[1])
    centres, noise = (
        torch.randn(count, width, generator=generator).double()
        for count in (folds.classes, len(axes))
    )
    centres = functional.normalize(centres - centres.mean(0), dim=1)
    overlaps, along = (centres @ centres.T)[folds.y], noise @ centres.T

    def information(strength: float) -> float:
        """What the shift adds to the concepts, in nats."""
        fits = (first.unseen + strength**2 * overlaps + sign * strength * along for sign in (1, -1))
        return float(np.mean([room - folds.losses(own) for own in fits]))

    def is_found(size: float) -> bool:
        strength = scipy.optimize.brentq(lambda own: information(own) - size, 0, 20, rtol=0.01)
        planted = torch.cat([axes, noise + strength * centres[folds.y]], 1)
        fits = [Gaussians(planted, condition.basis, folds.y, folds.classes, t) for t in folds.train]
        added = folds.scores([fit.one_cluster() for fit in fits]).unseen
        gains = room - folds.losses(improved(first, added, folds.y).unseen)
        return bool(gains.mean() > SURELY * folds.margin(gains))

    sizes = [size for size in SIZES if size < information(20)]
    return [*sizes, None][bisect_left(sizes, True, key=is_found)]


def hints_at_more(condition: Condition, axes: Tensor) -> bool:
    """Whether the first model's errors go with the axes in a way that no fit has caught.

    The kernels look for a shift, for a change of spread, and for a shift whose sign one or two
    concepts set. Such a test needs far fewer rows than a classifier does.
    """
    sums, variances = torch.zeros(4), torch.full([4], 1e-30)
    for rows in _blocks(condition.folds):
        units = torch.tensor(np.unique(condition.folds.units[rows], return_inverse=True)[1])
        z, c = (axes[rows] / axes.std(0)).float(), condition.inputs[rows]
        errors, c = condition.errors[rows], functional.normalize(c - c.mean(0), dim=1)
        agree, near, alike = errors @ errors.T, z @ z.T, c @ c.T
        lengths = near.diag()
        spread = near.square().sub_(lengths).sub_(lengths[:, None]).add_(z.shape[1])
        by_pairs = alike.square()
        kernels = near, spread, near * alike, by_pairs.sub_(by_pairs.mean()).mul_(near)
        for index, kernel in enumerate(kernels):
            pairs = _by_unit(_by_unit(kernel.mul_(agree), units).T, units).fill_diagonal_(0)
            sums[index] += pairs.sum()
            variances[index] += 2 * pairs.square_().sum()
    return bool((sums / variances.sqrt()).max() > HINT)


def would_hint(condition: Condition, axes: Tensor, size: float) -> bool:
    """Whether `hints_at_more` notices a leak of `size` nats 19 times in 20.

    Each of its tests is a chi-square, which a leak raises by twice the rows times the nats.
    """
    blocks, (_, d), k = list(_blocks(condition.folds)), axes.shape, condition.inputs.shape[1]
    freedom = len(blocks) * (condition.folds.classes - 1) * d * max((d + 1) / 2, k)
    errors = condition.errors  # where a unit's errors go together, its rows count for fewer
    together = _by_unit(errors, torch.tensor(condition.folds.units)).square().sum()
    rise = 2 * size * sum(map(len, blocks)) * min(1.0, float(errors.square().sum() / together))
    return scipy.stats.ncx2.sf(freedom + HINT * (2 * freedom) ** 0.5, freedom, rise) >= 0.95
