"""Cross-fitting: which rows each of five models is fitted on, and which it is scored on.

A *unit* is what is sampled independently: a group of rows, such as a patient's, or else one row.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy  # its parts are slow to import, and load when they are first used
import torch
from torch import Tensor
from torch.nn import functional

from cbmlib.errors import CbmlibError

FOLDS = 5
DONORS = 8
MIN_ROWS = 50
MIN_GROUPS = 10
BLOCK_ROWS = 3000  # of one matrix over pairs of rows
MAX_BLOCKS = 3
Scorer = Callable[[Tensor], Tensor]  # a fitted model, from row numbers to scores (rows, classes)


class Scores(NamedTuple):
    """Class scores (rows, classes) from models that did not see each row, and that did."""

    unseen: Tensor
    seen: Tensor

    @property
    def midway(self) -> Tensor:
        return (self.unseen + self.seen) / 2


def require_rows_for_classes(labels: np.ndarray) -> None:
    """Stop unless the labels have three rows a class on average."""
    classes = len(set(labels))
    if len(labels) < 3 * classes:
        raise CbmlibError(
            f"{len(labels)} rows are too few for {classes} classes. Give 3 or more rows a class, "
            "and check that the labels are classes and not measurements."
        )


class Folds:
    """The rows, dealt into folds. `labels` count from 0, and each of the `groups` stays whole."""

    def __init__(self, labels: np.ndarray, groups: np.ndarray | None, seed: int) -> None:
        self.y = torch.tensor(labels)
        self.classes = int(labels.max()) + 1
        self.groups = groups
        self.seed = seed
        units = np.arange(len(labels)) if groups is None else groups
        _, first_rows, self.units = np.unique(units, return_index=True, return_inverse=True)
        self.unit_count = len(first_rows)
        if len(labels) < MIN_ROWS:
            raise CbmlibError(f"{len(labels)} rows are too few to audit. Give {MIN_ROWS} or more.")
        if self.unit_count < MIN_GROUPS:
            raise CbmlibError(
                f"{self.unit_count} groups are too few to audit. Give {MIN_GROUPS} or more, or "
                "none."
            )

        # Units are dealt in turn, class by class, so that each fold has its share of every class.
        tie_breaks = np.random.default_rng(seed).random(self.unit_count)
        order = np.lexsort((tie_breaks, labels[first_rows]))
        turn = torch.tensor(order.argsort()[self.units])
        fold = torch.arange(FOLDS)[:, None]
        self.train = turn % FOLDS != fold  # a mask (folds, rows)
        self.stop = self.train & (turn % (FOLDS + 1) == fold + 1)  # tells a network when to stop
        self.test = [(~train).nonzero()[:, 0] for train in self.train]  # row numbers

    @property
    def one_hot(self) -> Tensor:
        return functional.one_hot(self.y, self.classes)

    def shuffled(self, independent: bool) -> np.ndarray:
        """Return the rows in a random order. `independent` keeps only one row of each unit."""
        rows = np.random.default_rng(self.seed).permutation(len(self.y))
        if independent:
            first_places = np.unique(self.units[rows], return_index=True)[1]
            return rows[np.sort(first_places)]
        return rows

    def blocks(self, independent: bool) -> list[Tensor]:
        """Return random sets of rows, each small enough for a matrix over its pairs."""
        rows = self.shuffled(independent)[: BLOCK_ROWS * MAX_BLOCKS]
        if self.groups is not None:  # so that few groups are cut in two
            rows = rows[np.argsort(self.units[rows], stable=True)]
        count = math.ceil(len(rows) / BLOCK_ROWS)
        return [torch.tensor(block) for block in np.array_split(rows, count)]

    def gather(self, by_fold: Sequence[Tensor]) -> Tensor:
        """Join one tensor for each fold's test rows, and put the rows back in their order."""
        return torch.cat(list(by_fold))[torch.cat(self.test).argsort()]

    def scores(self, scorers: Sequence[Scorer]) -> Scores:
        """Score each row by its own fold's model, and by the next fold's, which has seen it."""
        unseen = [scorers[fold](rows) for fold, rows in enumerate(self.test)]
        seen = [scorers[(fold + 1) % FOLDS](rows) for fold, rows in enumerate(self.test)]
        return Scores(self.gather(unseen), self.gather(seen))

    def donors(self, fold: int, patterns: Tensor) -> Tensor:
        """Draw training rows (DONORS, test rows) that share each test row's number in `patterns`.

        A test row whose pattern is new draws from all training rows.
        """
        train = self.train[fold].nonzero()[:, 0]
        sorted_patterns, order = patterns[train].sort(stable=True)
        wanted = patterns[self.test[fold]]
        start = torch.searchsorted(sorted_patterns, wanted)
        end = torch.searchsorted(sorted_patterns, wanted, right=True)
        is_known = end > start
        count = torch.where(is_known, end - start, len(train))
        generator = torch.Generator().manual_seed(self.seed + fold)
        draws = torch.randint(2**31, (DONORS, len(wanted)), generator=generator)
        return train[order[torch.where(is_known, start, 0) + draws % count]]

    def losses(self, logits: Tensor) -> np.ndarray:
        """Return each row's log loss, in nats."""
        return functional.cross_entropy(logits, self.y, reduction="none").double().numpy()

    def margin(self, values: np.ndarray) -> float:
        """Return half the width of the 95% t interval of a mean over rows, by their units.

        Three nats in all are added, for losses too rare to have shown (the rule of three).
        """
        totals = np.bincount(self.units, values - values.mean())
        error = totals.std(ddof=1) * len(totals) ** 0.5 / len(values)
        return float(scipy.stats.t.ppf(0.975, len(totals) - 1) * error + 3 / len(values))
