"""Whether a model reads a candidate: whether its scores vary with it among rows that are alike.

Rows with the same concepts and the same label form a *cell*. Inside a cell, a column that only goes
with the label or the concepts says nothing about the input, so no score of the input varies with
it. The test is Shah and Peters' generalised covariance: take each cell's mean out of both sides,
multiply what remains, and compare the products' sum with their spread over independent *units*,
which are groups of rows or else single rows.

Where most rows are alone in their cell, as with many or soft concepts, a linear fit to the concepts
and the label stands in for the cells' means. That is done only for a candidate which the fit suits.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy  # its parts are slow to import, and load when they are first used

from cbmlib.measures.candidates import Leak, design_of, remainder, totals_by

FEWEST_COMPARISONS = 20
MAX_AXES = 8  # of the scores' variation inside cells
HARDLY = 0.1  # the share of a candidate's variance that must lie inside cells, for a `no`
SLIGHT = 0.3  # standard deviations of a score, for one of the candidate: a `no` rules that out
FLOOR = 1e-3  # shared among the classes, since smaller probabilities change no answer
UNITS_PER_TERM = 3  # of a linear fit; with fewer, nothing is left in which to see a bend
NEIGHBOURS = 5
SEARCHED_ROWS = 2000

FEW_ALIKE = "too few rows share their concepts and label"
HARDLY_VARIES = "the concepts and the label all but fix it"
FEW_ROWS = "there are too few rows, or too few with one of its values"
NO_SCORES = "there is no leak or prediction to test"


class Reading(NamedTuple):
    answer: str  # "yes", "no" or "unknown"
    reason: str = ""  # for "unknown"


def as_scores(probabilities: np.ndarray) -> np.ndarray:
    """Return class probabilities (rows, classes) as logs that add up to 0 in each row."""
    logs = np.log(probabilities + FLOOR / probabilities.shape[1])
    return logs - logs.mean(1, keepdims=True)


class Reader:
    """The test on the rows of one `leak`, for any number of candidates.

    Each of the `scores` is a table (rows, classes). If there are none, the representation's `axes`
    are tested. Those may hold a candidate in too many ways to rule it out, so they give no `no`.
    """

    def __init__(self, leak: Leak, scores: list[np.ndarray], axes: np.ndarray) -> None:
        self.leak = leak
        self.scores = scores
        self.axes = axes
        self.cells = _Cells(leak)

    @cached_property
    def linear_fit(self) -> "_LinearFit":
        return _LinearFit(self.leak)

    def reading(self, columns: np.ndarray, level: float) -> Reading:
        """Test a candidate's `columns` (rows, any), with the chance `level` of a false `yes`."""
        alike: _Cells | _LinearFit = self.cells
        if not self.cells.are_mostly_shared and self.linear_fit.suits(columns):
            alike = self.linear_fit
        if alike.comparisons < FEWEST_COMPARISONS:
            return Reading("unknown", FEW_ALIKE)

        # A shortcut moves the scores towards the classes that it goes with. This fit of those,
        # which sees no input, gives one sharp test however many levels and classes there are.
        errors = self.leak.errors
        says = errors - remainder(errors, design_of(columns, self.leak.terms), ridge=1.0)
        says = alike.remainder(says) / np.sqrt(np.square(says).sum(1).mean() + 1e-12)
        inside = alike.remainder(columns / columns.std(0))
        shares_inside = np.square(inside).sum(0) / (1 - alike.leverage).sum()
        inside = inside[:, shares_inside > 1e-6]
        if not inside.size:
            return Reading("unknown", HARDLY_VARIES)

        tests = []
        for table in self.scores:
            scores = alike.remainder(table)
            tests.append(self._test_towards(scores, says, alike.leverage))
            tests.append(self._test_any_way(self._main_axes(scores), inside, alike.leverage))
        if not tests:
            tests.append(self._test_any_way(alike.remainder(self.axes), inside, alike.leverage))
        if min(test.p for test in tests) < level / len(tests):
            return Reading("yes")
        if shares_inside.min() < HARDLY:
            return Reading("unknown", HARDLY_VARIES)
        if not self.scores:
            return Reading("unknown", NO_SCORES)
        is_rare = _carriers(inside, self.leak.units) < FEWEST_COMPARISONS
        if is_rare or max(test.largest_slope for test in tests) >= SLIGHT:
            return Reading("unknown", FEW_ROWS)
        return Reading("no")

    def _test_towards(self, scores: np.ndarray, says: np.ndarray, leverage: np.ndarray) -> "_Test":
        """Test whether the `scores` move towards what the candidate `says` of the classes."""
        scores = scores / np.sqrt(np.square(scores).sum(1).mean() + 1e-12)
        products = (scores * says).sum(1, keepdims=True)
        total = products.sum()
        error = self._standard_errors(products, leverage)[0]
        largest_slope = (total + 1.645 * error) / (np.square(says).sum() + 1e-12)
        return _Test(scipy.special.ndtr(-total / error), largest_slope)

    def _main_axes(self, scores: np.ndarray) -> np.ndarray:
        """Return the principal axes of the `scores`, and then the true class's score.

        The last shows a candidate that favours no class, but blurs or sharpens the input.
        """
        rows, classes = scores.shape
        directions = np.linalg.eigh(scores.T @ scores).eigenvectors[:, ::-1]
        axes = scores @ directions[:, : min(MAX_AXES, classes - 1)]
        return np.column_stack([axes, scores[np.arange(rows), self.leak.y]])

    def _test_any_way(self, axes: np.ndarray, inside: np.ndarray, leverage: np.ndarray) -> "_Test":
        """Test each of the `axes` against each column that a candidate leaves `inside` cells."""
        # An axis that hardly varies is not blown up to the size of the largest.
        axes = axes / np.maximum(axes.std(0), axes.std(0).max() / 10 + 1e-6)
        totals = axes.T @ inside
        products = (axes[:, :, None] * inside[:, None]).reshape(len(axes), -1)
        errors = self._standard_errors(products, leverage).reshape(totals.shape)
        p = 2 * scipy.special.ndtr(-np.abs(totals / errors).max()) * totals.size
        squares = np.square(inside).sum(0)
        slopes = np.linalg.norm(totals / squares, axis=1)
        return _Test(p, (slopes + 1.645 * np.linalg.norm(errors / squares, axis=1)).max())

    def _standard_errors(self, products: np.ndarray, leverage: np.ndarray) -> np.ndarray:
        """Return the standard error of each column's sum, if its true mean is 0.

        A unit's `leverage` is its weight in the mean that was taken out of it. That shrank its
        products, so they are scaled back. The added 1 keeps rounding error from being significant.
        """
        restored = products / np.sqrt(np.where(leverage < 1, 1 - leverage, 1))[:, None]
        return np.sqrt(np.square(totals_by(self.leak.units, restored)).sum(0) + 1)


def _carriers(inside: np.ndarray, units: np.ndarray) -> float:
    """Return about how many units carry the variation of the column that has the fewest."""
    squares = totals_by(units, np.square(inside))
    return float((squares.sum(0) ** 2 / np.square(squares).sum(0)).min())


class _Test(NamedTuple):
    p: float
    largest_slope: float  # that the rows leave open, in the units of `SLIGHT`


class _Cells:
    """Compares each row with those of the very same concepts and label."""

    def __init__(self, leak: Leak) -> None:
        cells = leak.patterns * (leak.y.max() + 1) + leak.y
        _, self.cell_of_row, self.sizes = np.unique(cells, return_inverse=True, return_counts=True)
        # A member of a cell is all the rows that one unit has in it.
        members = leak.units * len(self.sizes) + self.cell_of_row
        _, member_of_row, member_sizes = np.unique(members, return_inverse=True, return_counts=True)
        self.comparisons = len(member_sizes) - len(self.sizes)
        self.are_mostly_shared = self.comparisons >= len(member_sizes) / 2
        self.leverage = member_sizes[member_of_row] / self.sizes[self.cell_of_row]

    def remainder(self, values: np.ndarray) -> np.ndarray:
        means = totals_by(self.cell_of_row, values) / self.sizes[:, None]
        return values - means[self.cell_of_row]


class _LinearFit:
    """Compares each row with a linear fit to its concepts, its label and that label's chance."""

    def __init__(self, leak: Leak) -> None:
        self.leak = leak
        log_chance = leak.without[np.arange(len(leak.y)), leak.y]
        labels = leak.one_hot[:, leak.one_hot.any(0)]
        self.design = np.column_stack([leak.terms, labels, log_chance, np.exp(log_chance)])
        self.first_rows = np.unique(leak.units, return_index=True)[1]  # one of each unit
        self.comparisons = len(self.first_rows) - UNITS_PER_TERM * self.design.shape[1]
        self.leverage = np.full(len(leak.y), self.design.shape[1] / len(self.first_rows))

    def remainder(self, values: np.ndarray) -> np.ndarray:
        return remainder(values, self.design)

    def suits(self, columns: np.ndarray) -> bool:
        """Say whether there are rows enough, and the fit leaves nothing that neighbours share.

        What they share would be a function of the concepts and the label. The scores may hold the
        same function, and would then seem to vary with the candidate.
        """
        if self.comparisons < FEWEST_COMPARISONS:
            return False
        rows, neighbours = self._neighbours
        left = self.remainder(columns)
        products = left[rows] * left[neighbours].mean(1)
        # Two rows are often each other's neighbours, which about doubles the variance.
        errors = np.sqrt(2 * np.square(products).sum(0) + 1e-12)
        return bool((products.sum(0) < 2 * errors).all())

    @cached_property
    def _neighbours(self) -> tuple[np.ndarray, np.ndarray]:
        """Some rows of different units, and the nearest of them in label and concepts."""
        rows = self.first_rows[:: len(self.first_rows) // SEARCHED_ROWS + 1]
        terms = self.leak.terms[rows].astype(np.float32)
        distances = np.square(terms).sum(1) - 2 * terms @ terms.T  # less a constant for each row
        distances[self.leak.y[rows, None] != self.leak.y[rows]] += np.ptp(distances)
        np.fill_diagonal(distances, np.inf)
        return rows, rows[np.argpartition(distances, NEIGHBOURS)[:, :NEIGHBOURS]]
