"""Checks for rows that are not independent, so that a model can recall one's label by another."""

import numpy as np
import scipy
import torch
from torch import Tensor

from cbmlib.data.copies import equal_rows, repeats_of
from cbmlib.measures.arrays import pattern_ids
from cbmlib.measures.folds import Folds

FEW_CODES = 10
CODED = 0.75  # if so few values cover this share of the rows, they are codes and not copies
NEIGHBOURS = 20
QUERIES = 1500  # rows whose neighbours are searched
GAP = 5  # times the later growth of the distance; a smooth cloud has about 2.6


def copies(c: np.ndarray, y: np.ndarray, representation: np.ndarray) -> np.ndarray:
    """Return a number for each row, which exact copies of one example share.

    A hard model gives different examples one representation too. A few of its values then cover
    most rows, or their labels differ at times, or the concepts just name the class. In each case no
    row counts as a copy.
    """
    rows = np.arange(len(y))
    counts = np.sort(np.bincount(equal_rows(representation)))
    if counts[-1] == 1 or counts[-FEW_CODES:].sum() >= CODED * len(y):
        return rows
    # A few hard units are equal by chance more often than they are with their concepts.
    repeats = repeats_of(np.column_stack([representation, c]))
    _, first_rows, repeat_of_row = np.unique(repeats, return_index=True, return_inverse=True)
    originals = first_rows[repeat_of_row]

    labels_differ = (y != y[originals])[originals != rows]
    differ_by_chance = 1 - np.square(np.bincount(y) / len(y)).sum()
    labels_agree = labels_differ.size and labels_differ.mean() < differ_by_chance / 10
    patterns = len(set(pattern_ids(c)))
    labelled_patterns = len(set(pattern_ids(np.column_stack([c, y]))))
    concepts_name_class = patterns == labelled_patterns <= 2 * len(set(y))
    return originals if labels_agree and not concepts_name_class else rows


def has_near_repeats(folds: Folds, errors: Tensor, axes: Tensor) -> bool:
    """Return whether rows have a few neighbours that are far closer than the rest, and err alike.

    In a smooth cloud, the distance grows about 2.6 times as much, in logs, from a row's first
    neighbour to its twentieth as from there to its eightieth. One patient's rows leave a gap.
    A leak also shows beyond that gap, and a patient's label does not.
    """
    class_size = int(folds.y.bincount().float().median())
    middle = min(NEIGHBOURS, class_size // 2, len(folds.y) // 10)
    if not axes.numel() or middle < 3:
        return False
    x = axes[:, :128].float()
    rows = torch.randperm(len(x), generator=torch.Generator().manual_seed(folds.seed))[:QUERIES]
    distances, neighbours = _nearest(x, rows, torch.tensor(folds.units), count=4 * middle)

    floor = 0.01 * x.square().sum(1).mean().sqrt()  # nearer rows are as good as equal
    to_first, to_middle, to_last = distances[:, [0, middle - 1, -1]].clamp(min=floor).log().T
    later_growth = to_last - to_middle
    typical_growth = float(later_growth[to_middle > floor.log()].mean().nan_to_num(1))
    has_gap = to_middle - to_first > GAP * later_growth.clamp(min=typical_growth)

    def agreement_with(others: Tensor) -> np.ndarray:
        return (errors[rows] * errors[others.T].mean(0)).sum(1).numpy()

    near = agreement_with(neighbours[:, :1])
    beyond = agreement_with(neighbours[:, middle - 1 : middle + 4])
    excess = (near - beyond)[has_gap.numpy()]
    if len(excess) < 20 or excess.mean() <= 4 * scipy.stats.sem(excess):
        return False
    return bool(beyond.mean() < max(near.mean() / 10, 4 * scipy.stats.sem(beyond)))


def _nearest(x: Tensor, rows: Tensor, units: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the distances and numbers of the `count` nearest rows in other units, for `rows`.

    `x` (all rows, d) holds the points, and `rows` numbers those to search from. `units` (all rows,)
    gives one number to rows that are known to belong together, as one patient's do. Both results
    are (len(rows), count), with the nearest first.
    """
    distances = []
    neighbours = []
    for batch in rows.split(100):  # which bounds the memory for the distances
        to_all = torch.cdist(x[batch], x).masked_fill(units[batch, None] == units, torch.inf)
        nearest = to_all.topk(count, largest=False)
        distances.append(nearest.values)
        neighbours.append(nearest.indices)
    return torch.cat(distances), torch.cat(neighbours)
