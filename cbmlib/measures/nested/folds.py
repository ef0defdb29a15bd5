"""Which rows a model is fitted on and which it is scored on, with each group on one side."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from cbmlib.errors import CbmlibError

FOLDS = 5
DONORS = 8
MIN_ROWS = 50
MIN_GROUPS = 10
Scorer = Callable[[Tensor], Tensor]  # row numbers to class scores (rows, classes)


class Scores(NamedTuple):
    """Class scores (rows, classes) from models that did not see each row, and that did."""

    unseen: Tensor
    seen: Tensor

    @property
    def midway(self) -> Tensor:
        return (self.unseen + self.seen) / 2


class Folds:
    """`labels` count from 0. Rows that share a value in `groups` share a fold."""

    def __init__(self, labels: np.ndarray, groups: np.ndarray | None, seed: int) -> None:
        self.y, self.classes, self.seed = torch.tensor(labels), int(labels.max()) + 1, seed
        self.groups = groups
        units = np.arange(len(labels)) if groups is None else groups
        _, first, self.units = np.unique(units, return_index=True, return_inverse=True)
        if len(labels) < MIN_ROWS:
            raise CbmlibError(f"{len(labels)} rows are too few to audit. Give {MIN_ROWS} or more.")
        if len(first) < MIN_GROUPS:
            raise CbmlibError(
                f"{len(first)} groups are too few to audit. Give {MIN_GROUPS} or more, or none."
            )
        # Dealt in turn, class by class, so that each fold has its share of every class.
        order = np.lexsort((np.random.default_rng(seed).random(len(first)), labels[first]))
        turn, fold = torch.tensor(order.argsort()[self.units]), torch.arange(FOLDS)[:, None]
        self.train = turn % FOLDS != fold  # (folds, rows)
        self.stop = self.train & (turn % (FOLDS + 1) == fold + 1)  # tells a network when to stop
        self.test = [(~rows).nonzero()[:, 0] for rows in self.train]

    def gather(self, parts: Sequence[Tensor]) -> Tensor:
        """One tensor per fold's test rows, back in the order of the rows."""
        return torch.cat(list(parts))[torch.cat(self.test).argsort()]

    def scores(self, scorers: Sequence[Scorer]) -> Scores:
        """From one model per fold. A row is in the training rows of the next fold's model."""
        unseen, seen = (
            [scorers[(fold + shift) % FOLDS](rows) for fold, rows in enumerate(self.test)]
            for shift in (0, 1)
        )
        return Scores(self.gather(unseen), self.gather(seen))

    def donors(self, fold: int, patterns: Tensor) -> Tensor:
        """(DONORS, test rows): training rows with each row's pattern, or any if none has it."""
        pool, wanted = self.train[fold].nonzero()[:, 0], patterns[self.test[fold]]
        present, order = patterns[pool].sort(stable=True)
        start, end = (torch.searchsorted(present, wanted, right=right) for right in (False, True))
        start, count = start.where(end > start, 0), (end - start).where(end > start, len(pool))
        generator = torch.Generator().manual_seed(self.seed + fold)
        draws = torch.randint(2**31, (DONORS, len(wanted)), generator=generator)
        return pool[order[start + draws % count]]

    def losses(self, logits: Tensor) -> np.ndarray:
        return torch.nn.functional.cross_entropy(logits, self.y, reduction="none").double().numpy()

    def margin(self, values: np.ndarray) -> float:
        """Half the width of the 95% t interval of a mean over rows, with groups as the units.

        Three nats in all are added, for losses too rare to have shown (the rule of three).
        """
        totals = np.bincount(self.units, values - values.mean())
        error = totals.std(ddof=1) * len(totals) ** 0.5 / len(values)
        return float(stats.t.ppf(0.975, len(totals) - 1) * error + 3 / len(values))
