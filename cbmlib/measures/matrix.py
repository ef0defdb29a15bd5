"""Conditional dependence from kernel matrices (Eq. 17)."""

from collections.abc import Iterable

import numpy as np
import torch

from cbmlib.measures.arrays import pattern_ids
from cbmlib.models.information import factors, kernel

BLOCK = 600  # rows; the estimate depends on their number, and the paper's test sets have 600
CELLS = 2**22  # of a Gram matrix at a time: a huge group makes a huge block


def conditional_cs(strips: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> float:
    """Eq. 17, from the Gram matrices K of x, L of y and M of the condition z.

    It needs only sums along rows, so the three can come a few rows at a time.
    """
    sums = [[m.sum(1), (k * m).sum(1), (el * m).sum(1), (k * el * m).sum(1)] for k, el, m in strips]
    z, xz, yz, xyz = np.hstack(sums)
    cross, joint, product = (z * xz * yz).sum(), (xyz * z**2).sum(), ((xz * yz) ** 2 / xyz).sum()
    return float(np.log(joint) + np.log(product) - 2 * np.log(cross))


def dependence_by_block(
    concepts: np.ndarray,
    labels: np.ndarray,
    representation: np.ndarray,
    width: float,
    seed: int,
    permute: bool = False,
    groups: np.ndarray | None = None,
) -> np.ndarray:
    """Eq. 17 on each random block of about `BLOCK` rows. `groups` count from 0, and stay whole.

    Labels and concepts are discrete, so their kernels are the narrow limit: 1 if equal, else 0.
    `permute` shuffles the representation among rows with equal concepts, which removes any leak.
    """
    rng = np.random.default_rng(seed)
    patterns, values = pattern_ids(concepts), []
    units = np.arange(len(labels)) if groups is None else groups
    order = rng.permutation(units.max() + 1)
    rows = order.argsort()[units].argsort(kind="stable")
    for members in np.array_split(order, np.clip(len(labels) // BLOCK, 1, len(order))):
        block = rows[np.isin(units[rows], members)]
        c, y, source = patterns[block], labels[block], block.copy()
        if permute:
            source[np.argsort(c, kind="stable")] = block[np.lexsort((rng.random(len(c)), c))]
        read = torch.tensor(representation[source], dtype=torch.float64)
        left, right = factors(read, width, trimmed=False)  # most pairs of a hard code may be equal
        strips = np.array_split(np.arange(len(y)), 1 + len(y) ** 2 // CELLS)
        values.append(
            conditional_cs(
                (kernel(left[s], right).numpy(), y[s, None] == y, c[s, None] == c) for s in strips
            )
        )
    return np.array(values)
